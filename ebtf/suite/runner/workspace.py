"""Generate a Bazel workspace in which the stored tests have their original labels, and run against the installation."""

import shlex
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ebtf.core import labels
from ebtf.suite.model import TestTarget
from ebtf.suite.starlark import format_starlark_call, write_file
from ebtf.util.files import WORKER_DIRECTORY

COVERAGE_TOOLS = ("coverage_report_generator", "lcov_merger")
# Around Bazel 0.26, the default generator is a Java program that requires a download.
BAZEL_OPTIONS = ["--coverage_report_generator=@remote_coverage_tools//:coverage_report_generator"]


def write_workspace(
    directory: Path, tests: Sequence[TestTarget], files_directory: Path, variables: Mapping[str, str]
) -> None:
    """Replace the contents of `directory` by a workspace for `tests`, whose files are in `files_directory`.

    The script of each test sets the environment variables `variables`.
    """
    _clear_directory(directory)
    label_by_path = _write_files_package(directory / "ebtf", tests, files_directory)
    _write_workspace_file(directory)

    rules_by_package = defaultdict(list)
    for test in tests:
        package, name = labels.split_label(test.label)
        rule = format_starlark_call(
            "installed_test",
            name=name,
            script=_render_test_script(test, variables),
            paths=test.files,
            srcs=[label_by_path[path] for path in test.files],
            size=test.size,
            tags=test.tags,
            shard_count=test.shard_count if test.shard_count > 1 else 0,
            flaky=int(test.flaky),
        )
        rules_by_package[package].append(rule)
    for package, rules in rules_by_package.items():
        write_file(directory / package / "BUILD", 'load("//ebtf:rule.bzl", "installed_test")\n' + "".join(rules))


def _clear_directory(directory: Path) -> None:
    """Delete the contents of `directory`. Deleting the directory itself would make Bazel restart its server."""
    for path in directory.glob("*"):
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path)


def _write_files_package(package_directory: Path, tests: Sequence[TestTarget], files_directory: Path) -> dict[str, str]:
    """Create //ebtf in `package_directory`: rule.bzl, and links to the files of `tests` in `files_directory`.

    Return the label of each file by its relative path. The links are numbered, because the original file names, such
    as BUILD, could have a special meaning to Bazel.
    """
    relative_paths = dict.fromkeys(path for test in tests for path in test.files)
    link_names = {path: str(index) for index, path in enumerate(relative_paths)}
    package_directory.mkdir(parents=True)
    for path, link_name in link_names.items():
        (package_directory / link_name).symlink_to(files_directory / path)
    shutil.copyfile(Path(__file__).with_name("rule.bzl"), package_directory / "rule.bzl")
    write_file(package_directory / "BUILD", format_starlark_call("exports_files", srcs=list(link_names.values())))
    return {path: f"//ebtf:{link_name}" for path, link_name in link_names.items()}


def _write_workspace_file(directory: Path) -> None:
    """Write WORKSPACE in `directory`, with stubs for the coverage tools, which Bazel would download for any test."""
    declarations = [
        format_starlark_call("workspace", name="org_tensorflow"),
        format_starlark_call("local_repository", name="remote_coverage_tools", path="coverage"),
    ]
    write_file(directory / "WORKSPACE", "".join(declarations))
    stub_rules = [
        format_starlark_call("filegroup", name=name, srcs=["BUILD"], visibility=["//visibility:public"])
        for name in COVERAGE_TOOLS
    ]
    write_file(directory / "coverage" / "WORKSPACE", "")
    write_file(directory / "coverage" / "BUILD", "".join(stub_rules))


def _render_test_script(test: TestTarget, variables: Mapping[str, str]) -> str:
    """Return the shell script that starts `test`, with `variables` and the test's own `env` attribute."""
    launch_mode = "fork" if test.forkable else "exec"
    argv = ["/bin/bash", str(WORKER_DIRECTORY / "suite/run_test.sh"), launch_mode, test.main_file, *test.args]
    assignments = [f"{name}={value}" for name, value in {**variables, **test.env}.items()]
    if assignments:
        argv = ["env", *assignments, *argv]
    return f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n'
