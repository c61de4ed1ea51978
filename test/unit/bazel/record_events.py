"""Record the build events of real Bazel versions, for the unit tests in this directory.

Usage: python test/unit/bazel/record_events.py MAJOR_VERSION...

Each recording, recordings/bazel-MAJOR_VERSION.json, contains the events of one `bazel test`, the files that they
refer to, and Bazel's console output. The scratch directory is replaced with ROOT_PLACEHOLDER.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ebtf.bazel import client, flags

REPOSITORY = Path(__file__).resolve().parents[3]
TOOLS_DIRECTORY = Path(os.environ.get("EBTF_TOOLS", REPOSITORY / ".tools"))
RECORDINGS_DIRECTORY = Path(__file__).with_name("recordings")
ROOT_PLACEHOLDER = "/RECORDING_ROOT"

RULES = """
def _script_test(ctx):
    if ctx.attr.analysis_error:
        fail(ctx.attr.analysis_error)
    ctx.actions.write(ctx.outputs.executable, "#!/bin/bash\\n" + ctx.attr.script, is_executable = True)
    return [DefaultInfo(runfiles = ctx.runfiles(files = ctx.files.deps))]

script_test = rule(
    _script_test,
    test = True,
    attrs = {"script": attr.string(), "deps": attr.label_list(allow_files = True), "analysis_error": attr.string()},
)

def _library(ctx):
    if ctx.attr.analysis_error:
        fail(ctx.attr.analysis_error)
    output = ctx.actions.declare_file(ctx.label.name + ".o")
    ctx.actions.run_shell(outputs = [output], command = ctx.attr.command)
    return [DefaultInfo(files = depset([output]))]

library = rule(_library, attrs = {"command": attr.string(), "analysis_error": attr.string()})
"""
PASSED_CASE = '<testcase classname="__main__.T" name="test_a" time="0.25"/>'
FAILED_CASE = (
    '<testcase classname="__main__.T" name="test_b">'
    '<failure message="1 != 2" type="&lt;class &apos;AssertionError&apos;&gt;"/></testcase>'
)
SKIPPED_CASE = '<testcase classname="__main__.T" name="test_c"><skipped message="No GPU available"/></testcase>'
WRONG_IMPORT_CASE = '<testcase classname="ebtf.WrongCopy" name="import"><error message="imported /other"/></testcase>'


def make_report_command(*cases: str) -> str:
    """Return a shell command that writes a test.xml with the <testcase> elements `cases`."""
    return f"echo '<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>' > $XML_OUTPUT_FILE"


def make_flaky_script(name: str, second_attempt: str) -> str:
    """Return a script for the test `name` that fails once, and then runs the command `second_attempt`."""
    return f"if mkdir $STATE_DIRECTORY/{name} 2>/dev/null; then {FAIL}; fi; {second_attempt}"


PASS = make_report_command(PASSED_CASE)
FAIL = f"{make_report_command(PASSED_CASE, FAILED_CASE)}; echo 'AssertionError: 1 != 2'; exit 1"
SHARD = "touch $TEST_SHARD_STATUS_FILE; [ $TEST_SHARD_INDEX = 1 ] && {{ {second}; exit; }}; {first}"
LIBRARIES = {
    "uncompilable": {"command": "echo \"a.cc:1:2: error: 'x' was not declared\" >&2; exit 1"},
    "silent": {"command": "exit 3"},
    "misconfigured": {"analysis_error": "the library needs CUDA"},
}
TESTS = {
    "pass": {"script": PASS},
    "fail": {"script": FAIL},
    "flaky": {"script": make_flaky_script("flaky", PASS), "flaky": 1},
    "flaky_then_empty": {"script": make_flaky_script("empty", make_report_command()), "flaky": 1},
    "timeout": {"script": "echo started; exec sleep 60", "timeout": "short"},
    "crash": {"script": "echo 'Fatal Python error: Segmentation fault'; exit 139"},
    "premature_exit": {"script": f"{PASS}; touch $TEST_PREMATURE_EXIT_FILE"},
    "failed_case_exit_0": {"script": make_report_command(PASSED_CASE, FAILED_CASE)},
    "wrong_import": {"script": f"{make_report_command(WRONG_IMPORT_CASE)}; exit 1"},
    "shards_pass": {"script": SHARD.format(first=PASS, second=make_report_command()), "shard_count": 2},
    "shards_fail": {"script": SHARD.format(first=PASS, second=FAIL), "shard_count": 2},
    "shards_crash": {"script": SHARD.format(first=FAIL, second="exit 139"), "shard_count": 2},
    "no_cases": {"script": make_report_command()},
    "all_skipped": {"script": make_report_command(SKIPPED_CASE)},
    "no_report": {"script": "echo done"},
    "no_report_unittest": {"script": r"printf 'Ran 2 tests in 0.1s\n\nOK\n'"},
    "no_report_no_cases": {"script": r"printf 'Ran 0 tests in 0.0s\n\nOK\n'"},
    "build_failure": {"deps": [":uncompilable"]},
    "silent_build_failure": {"deps": [":silent"]},
    "missing_input": {"deps": ["absent.txt"]},
    "analysis_failure": {"analysis_error": "the test needs TensorRT"},
    "dependency_analysis_failure": {"deps": [":misconfigured"]},
    "missing_target": {"deps": ["//other:absent"]},
    "missing_package": {"deps": ["//absent:library"]},
    "invisible_dependency": {"deps": ["//other:private"]},
}
RECORDED_EVENT_KINDS = {
    "actionCompleted",
    "configuredLabel",
    "targetCompleted",
    "targetConfigured",
    "testResult",
    "testSummary",
    "unconfiguredLabel",
}
JVM_WARNING = re.compile(r"OpenJDK|WARNING: .*(java\.lang|sun\.misc|com\.google|[Rr]estricted method|native-access)")
# Large or machine-specific members that the parser does not read.
REMOVED_KEYS = re.compile(
    r"commandLine|configuration|hostname|importantOutput|outputGroup|tag|timingBreakdown|\w*(Start|Stop)\w*|\w+Time"
)


def format_rules(rule_name: str, targets: dict[str, dict]) -> str:
    """Return a Starlark call of `rule_name` for each entry `name: attributes` of `targets`."""
    calls = []
    for name, attributes in targets.items():
        arguments = ", ".join(f"{key} = {json.dumps(value)}" for key, value in {"name": name, **attributes}.items())
        calls.append(f"{rule_name}({arguments})\n")
    return "".join(calls)


def write_workspace(directory: Path) -> None:
    """Create a workspace with TESTS in `directory`. It has stubs for the coverage tools, so it needs no download."""
    coverage_tool = {"srcs": ["BUILD"], "visibility": ["//visibility:public"]}
    load = 'load("//:rules.bzl", "library", "script_test")\n'
    files = {
        "WORKSPACE": 'local_repository(name = "remote_coverage_tools", path = "coverage")\n',
        "coverage/WORKSPACE": "",
        "coverage/BUILD": format_rules(
            "filegroup", {"coverage_report_generator": coverage_tool, "lcov_merger": coverage_tool}
        ),
        "BUILD": "",
        "rules.bzl": RULES,
        "other/BUILD": 'filegroup(name = "private")\n',
        "pkg/BUILD": load + format_rules("library", LIBRARIES) + format_rules("script_test", TESTS),
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def trim_value(value: object) -> object:
    """Return the JSON `value` without the members that match REMOVED_KEYS."""
    if isinstance(value, list):
        return [trim_value(item) for item in value]
    if isinstance(value, dict):
        return {key: trim_value(item) for key, item in value.items() if not REMOVED_KEYS.fullmatch(key)}
    return value


def iter_referenced_files(events: list[dict]) -> Iterator[Path]:
    """Yield the existing files that `events` refer to, and the premature-exit markers next to them."""
    for name in re.findall(r'"file://([^"]+)"', json.dumps(trim_value(events))):
        candidates = [Path(name), Path(name).with_name("test.exited_prematurely")]
        yield from filter(Path.is_file, candidates)


def record_events(major_version: int, scratch_directory: Path) -> str:
    """Run TESTS with Bazel `major_version` in `scratch_directory`, and return the recording as JSON text."""
    workspace = scratch_directory / "workspace"
    console_log = scratch_directory / "console.log"
    write_workspace(workspace)
    bazel = client.Bazel(
        workspace=workspace,
        output_user_root=scratch_directory / "bazel",
        env=dict(os.environ),
        executable=str(TOOLS_DIRECTORY / f"bazel-{major_version}/bin/bazel"),
        startup_options=["--batch", *client.get_query_startup_options(major_version)],
        common_options=flags.get_workspace_options(major_version),
    )
    options = [
        "--keep_going",
        "--spawn_strategy=standalone",
        "--test_strategy=standalone",
        "--test_timeout=3,300,300,300",
        "--noshow_progress",
        f"--test_env=STATE_DIRECTORY={scratch_directory}",
    ]
    all_events = bazel.stream_events("test", options, [f"//pkg:{name}" for name in TESTS], console_log)
    events = [event for event in all_events if event["id"].keys() <= RECORDED_EVENT_KINDS]
    files = {str(path): path.read_text() for path in iter_referenced_files(events)}

    event_lines = ",\n".join(json.dumps(trim_value(event)) for event in events)
    console_lines = [line for line in console_log.read_text().splitlines() if not JVM_WARNING.match(line)]
    console_text = json.dumps(console_lines, indent=0)
    files_text = json.dumps(files, indent=0, sort_keys=True)
    text = f'{{"events": [\n{event_lines}\n],\n"console": {console_text},\n"files": {files_text}}}\n'
    text = re.sub(r"/bazel/[\da-f]{32}/", "/output_base/", text)
    text = re.sub(r"execroot/\w+/bazel-out/\w+-fastbuild/", "", text)
    return text.replace(str(scratch_directory), ROOT_PLACEHOLDER)


def main() -> None:
    """Write a recording for each major version on the command line."""
    RECORDINGS_DIRECTORY.mkdir(exist_ok=True)
    for major_version in map(int, sys.argv[1:]):
        with client.create_scratch_directory() as scratch_directory:
            recording = record_events(major_version, scratch_directory)
        (RECORDINGS_DIRECTORY / f"bazel-{major_version}.json").write_text(recording)


if __name__ == "__main__":
    main()
