"""`diagnose_log` finds the root-cause error in the output of real Bazel, EasyBuild, GCC, binutils and protoc."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import get_tool_path, run_ebtf, run_offline

from ebtf.diagnose.diagnosis import diagnose_log

pytestmark = pytest.mark.xdist_group("real_errors")

RULE_NAMES = "cc_binary cc_library cc_toolchain cc_toolchain_suite java_binary java_import java_runtime java_toolchain"
NATIVE_RULE_WRAPPERS = "".join(f"def {rule}(**kwargs): native.{rule}(**kwargs)\n" for rule in RULE_NAMES.split())
WORKSPACE_FILES = {
    "WORKSPACE": """
load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")
local_repository(name = "rules_cc", path = "rules")
local_repository(name = "rules_java", path = "rules")
http_archive(name = "remote", urls = ["http://127.0.0.1:9/remote.tar.gz"], sha256 = "1" * 64)
""",
    **dict.fromkeys(["rules/WORKSPACE", "rules/cc/BUILD", "rules/java/BUILD"], ""),
    **dict.fromkeys(["rules/cc/defs.bzl", "rules/java/defs.bzl"], NATIVE_RULE_WRAPPERS),
    "BUILD": """
cc_library(name = "error_codes", srcs = ["error.cc"], copts = ["-Werror=return-type"])
cc_library(name = "syntax", srcs = ["syntax.cc"])
cc_library(name = "header", srcs = ["header.cc"])
cc_library(name = "linked", srcs = ["linked.cc"])
cc_binary(name = "link", srcs = ["link.cc"], deps = [":error_codes"])
genrule(name = "python", outs = ["p"], cmd = "echo 'a: error: never printed' >$@\\n{python} -c 'import absent'")
genrule(name = "killed", outs = ["k"], cmd = "kill -9 $$$$")
""",
    "starlark/BUILD": 'load(":a.bzl", "f")\nf()',
    "starlark/a.bzl": 'def f():\n    fail("""\nThe first line.\n\nThe cause.""")',
    "error.cc": '#warning "error: harmless"\n',
    "syntax.cc": '#include <cstddef>\n#warning "error: harmless"\nint f() { return missing; }\n',
    "header.cc": "#include <absent.h>\n",
    "linked.cc": '#include "{root}/apps/site.h"\n',
    "link.cc": 'extern "C" int absent(); int main() { return absent(); }\n',
    "real/site.h": "",
}
# For each argument of `bazel build`: the ID of the failure signature, and a pattern that the diagnosis must match.
EXPECTED_DIAGNOSES = {
    ":syntax": ("", r"syntax.cc:3:18: error: .missing. was not declared"),
    ":header": ("missing-header", "absent.h"),
    ":link": ("", "undefined reference to .absent"),
    ":linked": ("undeclared-inclusion", r"/apps is a symbolic link to \S+/real\."),
    ":python": ("python-package", "No module named 'absent'"),
    ":killed": ("compiler-killed", "Executing genrule //:killed"),
    "starlark:all": ("", "Error in fail: .*The cause"),
    ":gone": ("no-such-target", "has no //:gone"),
    "--bogus": ("bazel-option", "does not support the option --bogus"),
}


@pytest.fixture(scope="module")
def bazel_log_directory(tmp_path_factory):
    """A directory with ARGUMENT.log, the output of `bazel build ARGUMENT`, for each argument. One server runs all."""
    workspace = tmp_path_factory.mktemp("bazel")
    for relative_path, template in WORKSPACE_FILES.items():
        path = workspace / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(template.replace("{root}", str(workspace)).replace("{python}", sys.executable))
    (workspace / "apps").symlink_to("real")
    bazel = get_tool_path("bazel-4-warm/bin/bazel")
    script = """
        bazel=("$0" --ignore_all_rc_files --output_user_root="$PWD/../bazel-root" --max_idle_secs=20)
        for argument; do "${bazel[@]}" build --subcommands --verbose_failures "$argument" &> "./$argument.log"; done
        http_proxy=me:s3cret@127.0.0.1:x "${bazel[@]}" build @remote//:all &> proxy.log
        "${bazel[@]}" shutdown
    """
    build_arguments = [":error_codes", *EXPECTED_DIAGNOSES]
    run_offline("bash", "-c", script, bazel, *build_arguments, cwd=workspace, env={"JAVA_HOME": bazel.parents[1]})
    return workspace


@pytest.fixture(scope="module")
def easybuild_directory(bazel_log_directory, tmp_path_factory):
    """The directory of an `eb` run in which two commands print a Bazel error, and only the second command fails.

    It contains EasyBuild's log, and the console output in console.log.
    """
    directory = tmp_path_factory.mktemp("easybuild")
    commands = [f"cat {bazel_log_directory}/:header.log", f"cat {bazel_log_directory}/:link.log; false"]
    (directory / "toy.eb").write_text(
        "easyblock = 'Bundle'\nname = 'toy'\nversion = '1'\nhomepage = description = 'x'\ntoolchain = SYSTEM\n"
        f"postinstallcmds = {commands}\n"
    )
    result = run_offline("eb", "toy.eb", f"--prefix={directory}", f"--tmpdir={directory}", cwd=directory)
    (directory / "console.log").write_text(result.stdout + result.stderr)
    return directory


@pytest.mark.parametrize("argument", EXPECTED_DIAGNOSES)
def test_failed_bazel_build_yields_signature_error_and_line_number(bazel_log_directory, argument):
    expected_signature_id, expected_pattern = EXPECTED_DIAGNOSES[argument]
    diagnosis = diagnose_log(bazel_log_directory / f"{argument}.log")
    assert diagnosis.signature_id == expected_signature_id
    assert re.search(expected_pattern, " ".join([diagnosis.error, *diagnosis.context_lines, diagnosis.cause]))
    log_lines = Path(diagnosis.log_path).read_text().split("\n")
    reported_line = log_lines[diagnosis.line_number - 1]
    assert diagnosis.error in " ".join(reported_line.split())


def test_successful_bazel_build_has_no_diagnosis(bazel_log_directory):
    log_path = bazel_log_directory / ":error_codes.log"
    assert "error: harmless" in log_path.read_text()
    assert diagnose_log(log_path) is None


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["text", "json"])
def test_command_redacts_proxy_password_printed_by_bazel(bazel_log_directory, options):
    log_path = bazel_log_directory / "proxy.log"
    assert "s3cret" in log_path.read_text()
    result = run_ebtf("diagnose", *options, log_path)
    assert result.returncode == 1
    assert "Proxy address ***@" in result.stdout
    assert "s3cret" not in result.stdout


def test_easybuild_log_yields_error_of_failed_command(easybuild_directory):
    (log_path,) = easybuild_directory.glob("eb-*/easybuild-toy-*.log")
    assert "undefined reference" in diagnose_log(log_path).error


def test_easybuild_console_output_matches_console_only_signature(easybuild_directory):
    assert diagnose_log(easybuild_directory / "console.log").signature_id == "console-only"


EMPTY_PROGRAM = "int main() { return 0; }"
PROTOC_COMMAND = "mv a.c a.proto; protoc --cpp_out=. a.proto"


@pytest.mark.parametrize(
    ("source_code", "command", "expected_error", "expected_signature_id"),
    [
        (EMPTY_PROGRAM, "gcc a.c -fuse-ld=gold -Wl,--bogus", "--bogus: unknown option", ""),
        (EMPTY_PROGRAM, "gcc a.c -Wl,--bogus", "unrecognized option '--bogus'", ""),
        (EMPTY_PROGRAM, "gcc a.c absent.o", "cannot find absent.o", ""),
        (EMPTY_PROGRAM, "gcc a.c -labsent", "cannot find -labsent", "missing-library"),
        (EMPTY_PROGRAM, "gcc a.c a.c", "multiple definition of", ""),
        ("int a; int f() { return a; }", "gcc -fno-pic -shared a.c", "recompile with -fPIC", "not-pic"),
        ('asm("bogus");', "gcc -c a.c", "bogus", None),  # the signature depends on the CPU architecture
        ("#include <string>\nstd::text a;", "g++ -c a.c", "does not name a type", ""),
        ("uint32_t a;", "g++ -c a.c", "uint32_t", "missing-cstdint"),
        pytest.param(
            'syntax = "proto3"; message A { B b = 1; }', PROTOC_COMMAND, "is not defined", "", marks=pytest.mark.system
        ),
        pytest.param(
            'syntax = "proto3"; import "b.proto";', PROTOC_COMMAND, "File not found", "", marks=pytest.mark.system
        ),
    ],
)
def test_failed_tool_yields_its_error_line(tmp_path, source_code, command, expected_error, expected_signature_id):
    (tmp_path / "a.c").write_text(source_code)
    result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    (tmp_path / "log").write_text(f"ERROR: /b/BUILD:1:1: Linking a failed: (Exit 1)\n{result.stderr}")
    diagnosis = diagnose_log(tmp_path / "log")
    assert expected_error in diagnosis.error
    if expected_signature_id is not None:
        assert diagnosis.signature_id == expected_signature_id
