"""Generate the --run_under target that detects crashes of build tree tests. It wraps any --run_under of the site."""

import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from ebtf.core import labels
from ebtf.suite.model import TestTarget
from ebtf.suite.starlark import format_starlark_call, write_file
from ebtf.util.files import WORKER_DIRECTORY

WATCHER_PACKAGE = "ebtf_watcher"
WATCHER_SCRIPTS = ("watch_build_tree_test.sh", "watch_test.sh", "sitecustomize.py")


def get_run_under(options: Sequence[str]) -> str:
    """Return the value of the effective (last) --run_under in `options`, or an empty string."""
    values = [option.partition("=")[2] for option in options if option.startswith("--run_under=")]
    return values[-1].strip() if values else ""


def get_wrapper_label(run_under: str) -> str:
    """Return the Bazel target that the --run_under value `run_under` starts with, or "" if it is a shell command."""
    match = re.match(r"""\s*['"]?((?://|@)[^\s'"]+)""", run_under)
    return match[1] if match else ""


def create_watcher(workspace: Path, tests: Sequence[TestTarget], run_under: str, wrapper_label: str) -> list[str]:
    """Write the watcher's package into `workspace`, and return the Bazel options that run `tests` under it.

    `run_under` is the wrapper command line between the watcher and the test. `wrapper_label` is the Bazel target that
    occurs in it, if any. Bazel resolves a target only as the first argument, so the watcher depends on it instead.
    """
    package_directory = workspace / WATCHER_PACKAGE
    package_directory.mkdir(exist_ok=True)
    for script_name in WATCHER_SCRIPTS:
        shutil.copyfile(WORKER_DIRECTORY / "suite" / script_name, package_directory / script_name)
    shutil.copyfile(Path(__file__).with_name("watcher.bzl"), package_directory / "watcher.bzl")
    python_binaries = [labels.get_file_path(test.label) for test in tests if test.rule_kind == "py_test"]
    write_file(package_directory / "python_tests", "\n".join(python_binaries) + "\n")

    attributes = {"name": "watcher", "srcs": [*WATCHER_SCRIPTS, "python_tests"], "testonly": 1, "tags": ["manual"]}
    watcher_command = f"//{WATCHER_PACKAGE}:watcher {shlex.quote(wrapper_label or '-')} {run_under}"
    options = [f"--run_under={watcher_command.rstrip()}"]
    if wrapper_label:
        attributes["wrapper"] = wrapper_label
        options.append("--nocheck_visibility")  # Bazel accepts a private target for --run_under, not as a dependency
    rule = format_starlark_call("test_watcher", **attributes)
    write_file(package_directory / "BUILD", f'load(":watcher.bzl", "test_watcher")\n{rule}')
    return options
