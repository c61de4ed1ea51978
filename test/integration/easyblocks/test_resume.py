"""Neither a resumed build nor the shared cache uses an object whose inputs have changed."""

import re
import shutil
import signal
import subprocess

import pytest
from sites import STANDALONE_EASYCONFIG, Site, make_unittest_source

from ebtf.core.records import Status


def write_archive(directory, number):
    command = "gcc -fPIC -c -xc - -o x.o && rm -f libx.a && ar rcs libx.a x.o"
    code = f"int archived(void) {{ return {number}; }}"
    subprocess.run(command, shell=True, cwd=directory, input=code, text=True, check=True)


@pytest.mark.parametrize(
    ("linkopt", "bazel"),
    [("--linkopt=$OUTSIDE/libx.a", "4-warm"), ("--linkopt=-L$OUTSIDE --linkopt=-lx", "7-warm")],
    ids=["by path", "by search"],
)
def test_changed_archive_is_linked_again(tmp_path, linkopt, bazel):
    site = Site(tmp_path, bazel)
    site.env.update(OUTSIDE=tmp_path, EBTF_CACHE=tmp_path / "cache")
    write_archive(tmp_path, 1)
    site.append_to_source(
        "tensorflow/core/arithmetic.cc", 'extern "C" int archived();\nextern "C" int x() { return archived(); }'
    )
    site.set_parameters(buildopts=linkopt, test_targets=["//tensorflow/python:all"])
    site.add_test("new_test", make_unittest_source(archive="self.assertEqual(tensorflow.kernels.x(), 2)"))
    site.assert_rejected(
        "1 != 2",
    )

    write_archive(tmp_path, 2)
    resumed = site.assert_success()
    assert site.get_compiled_sources(resumed) == set()

    write_archive(tmp_path, 3)
    site.assert_rejected("3 != 2", "--rebuild")  # a rebuild has only the shared cache


def test_rebuild_with_cache_recompiles_after_response_file_changes(tmp_path):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    site.env.update(OUTSIDE=tmp_path, EBTF_CACHE=tmp_path / "cache")
    site.append_to_source("tensorflow/core/arithmetic.cc", 'extern "C" int x() { return VALUE; }')
    site.append_to_source(".bazelrc", f"build:site --per_file_copt=arithmetic[.]cc@@{tmp_path}/flags\n")
    site.append_to_source(".bazelrc", f"test --per_file_copt=value_test@@{tmp_path}/test-flags\n")
    site.add_test("value_test", "int main() { return EXIT_CODE; }")
    site.set_parameters(
        buildopts="--config=site --linkopt=-Wl,-Map=$OUTSIDE/link.map", test_targets=["//tensorflow/core:value_test"]
    )
    (tmp_path / "flags").write_text(f"@{tmp_path}/nested-flags")
    (tmp_path / "nested-flags").write_text("-DVALUE=1")
    (tmp_path / "test-flags").write_text("-DEXIT_CODE=0")
    site.assert_success()

    (tmp_path / "nested-flags").write_text("-DVALUE=2")
    (tmp_path / "test-flags").write_text("-DEXIT_CODE=1")
    result = site.assert_success("--rebuild", "--ignore-test-failure")
    assert site.evaluate_expression("tf.kernels.x()") == "2"
    assert site.load_records()["value_test"].status == "failed"
    assert re.search(r"\d+ (?:remote|disk) cache hit", site.read_log(result))


def test_cache_does_not_replace_symbolic_link_output_with_copy(tmp_path):
    """TensorFlow links to the system's protoc in this way, and protoc looks for files beside its resolved path."""
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    site.env["EBTF_CACHE"] = tmp_path / "cache"
    program = tmp_path / "program"
    program.write_text('#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/beside"\n')
    program.chmod(0o755)
    (tmp_path / "beside").touch()
    rules = f'genrule(name = "link", outs = ["link.bin"], cmd = "ln -s {program} $@")\n'
    rules += 'genrule(name = "use", srcs = ["input", "link.bin"], outs = ["made"], cmd = "$(location link.bin) >$@")\n'
    build = site.source_directory / "tensorflow/BUILD"
    build.write_text(build.read_text().replace("data = [", 'data = ["made", ') + rules)
    site.set_parameters(test_targets=[])
    for _ in range(2):
        site.append_to_source("tensorflow/input", "more\n")
        site.assert_success("--rebuild")


@pytest.mark.parametrize("killed", [False, True], ids=["exited", "killed"])
def test_header_changed_and_restored_during_compilation_is_recompiled(tmp_path, killed):
    site = Site(tmp_path)
    site.env["EBTF_CACHE"] = tmp_path / "cache"
    header, original = site.snappy / "include/snappy.h", tmp_path / "original.h"
    shutil.copy2(header, original)
    # snappy's header changes before the compilation, and is restored after it.
    site.wrap_bazel(f"""
[[ -e {original} && ${{@: -1}} = *:build_pip_package && $* != *--nobuild* ]] || exec $BAZEL "$@"
sed -i 's/EDITION 1/EDITION 7/' {header}
$BAZEL "$@"
mv {original} {header}
{"kill -9 $EB_PID" if killed else ""}
""")
    site.launcher = ("bash", "-c", 'EB_PID=$$ exec "$@"', "-")
    site.set_parameters(test_targets=["//tensorflow/python:all"])
    if killed:
        assert site.run_eb().returncode == -signal.SIGKILL
    else:
        site.assert_rejected("snappy.h changed during the compilation")
    site.assert_success()
    assert site.evaluate_expression("tf.kernels.snappy_header()") == "1"


def test_compile_error_is_printed(tmp_path):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    site.append_to_source("tensorflow/core/arithmetic.cc", "int broken = missing_name;\n")
    site.set_parameters(buildopts="--keep_going", test_targets=[])
    result = site.assert_rejected("The build failed")
    assert re.search(r".missing_name. was not declared", result.stdout)


def test_build_killed_during_tests_resumes_without_compiling(tmp_path):
    site = Site(tmp_path, bazel=4, form=STANDALONE_EASYCONFIG)
    site.set_parameters(jvm_max_memory=1234)
    servers = "(line for line in os.popen('ps -ww -eo args') if line.startswith('bazel(cpu)'))"
    site.add_test(
        "startup_test", make_unittest_source(heap_limit=f"assert any(' -Xmx1234m ' in line for line in {servers})")
    )
    with site.start_eb(until=site.latest_build / "ebtf/suite") as eb:
        eb.kill()
        assert eb.wait() == -signal.SIGKILL
    result = site.run_eb("--module-only")
    assert re.search("holds no finished installation|did not run", result.stdout)  # by the moment of the kill
    assert not site.module_file.exists()

    result = site.assert_success()
    assert site.get_compiled_sources(result) == set()
    assert site.load_records()["startup_test"].status is Status.PASSED
    assert not site.list_bazel_processes()
