"""Crash detection for tests in the build tree. The tests run once for each combination of Bazel and wrapper."""

import os
import sys

import fakes
import pytest
import support
from sites import Site, make_unittest_source

from ebtf.bazel.client import Bazel, get_query_startup_options
from ebtf.bazel.flags import get_workspace_options
from ebtf.core.installation import Installation
from ebtf.core.records import Outcome, Status
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.gpus import Gpu
from ebtf.host.node import Node
from ebtf.suite.model import Suite, TestTarget
from ebtf.suite.runner import local
from ebtf.suite.runner.device import BuildTree
from ebtf.suite.settings import ExecutionSettings

pytestmark = pytest.mark.xdist_group("build-tree")
FAILED_CASE = """import os, subprocess, sys, unittest
report = '<testsuite><testcase classname="T" name="test_known"><failure message="known"/></testcase></testsuite>'
with open(os.environ["XML_OUTPUT_FILE"], "w") as stream:
    stream.write(report)
"""
CRASHES = {
    "exception_test": FAILED_CASE + "raise KeyError('late')",
    "silent_exception_test": FAILED_CASE + "sys.excepthook = lambda *_: None\nraise KeyError",
    "immediate_exit_test": FAILED_CASE + "os._exit(1)",
    "abort_test": FAILED_CASE + "os.abort()",
}
LIT_OUTPUT = "print('-- Testing: 1 tests, 1 workers --\\n{}: MLIR :: a.mlir (1 of 1)\\n\\nTesting Time: 0.02s')"
SOURCES = {
    **CRASHES,
    "expected_failure_test": FAILED_CASE + "subprocess.call([sys.executable, '-c', 'raise KeyError'])\nsys.exit(1)",
    "lit_test": "import unittest\n" + LIT_OUTPUT.format("PASS"),
    "unsupported_lit_test": LIT_OUTPUT.format("UNSUPPORTED"),
    "program_test": "assert 1 + 1 == 2",
    "skipped_test": make_unittest_source(a="self.skipTest('no SciPy')"),
    "no_main_test": make_unittest_source(a="self.fail()").replace("unittest.main()", ""),
    "environment_test": make_unittest_source(
        a="assert sys.site_hook_ran\nassert os.environ['WRAPPED'] == os.environ['EXPECTED']"
    ),
}
WRAPPER = '#!/bin/sh\nexport WRAPPED="$1 $(cat tools/data)"\nshift\nexec "$@"\n'
RUN_UNDER_OPTIONS = {
    "none": "--test_env=WRAPPED= --test_env=EXPECTED=",
    "command": "--run_under='env WRAPPED=\"a b\"' --test_env=EXPECTED='a b'",
    "target": "--run_under='//tools:wrapper \"a b\"' --test_env=EXPECTED='a b runfile'",
}


def create_site(root):
    site = Site(root)
    for name, source in SOURCES.items():
        site.add_test(name, source.replace("import tensorflow\n", ""), tags=["no_pip"], deps=[])
    tools_directory = site.source_directory / "tools"
    fakes.write_file(tools_directory / "BUILD", 'sh_binary(name = "wrapper", srcs = ["wrapper.sh"], data = ["data"])')
    fakes.write_file(tools_directory / "data", "runfile")
    fakes.write_executable(tools_directory / "wrapper.sh", WRAPPER)
    fakes.write_file(root / "python/sitecustomize.py", "import sys\nsys.site_hook_ran = True")
    targets = [f"//tensorflow/python:{name}" for name in [*CRASHES, "expected_failure_test"]]
    entry = f'[[test]]\ntargets = {targets}\nexpect = "fail"\ncases = ["T.test_known"]\nreason = "Known."'
    fakes.write_file(site.exclusions / "common.toml", f"format = 1\n{entry}")
    return site


def create_build_tree(site, bazel_version):
    env = {**os.environ, "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": str(site.root / "python")}
    tool_name = "bazel-4-warm" if bazel_version == 4 else f"bazel-{bazel_version}"
    bazel = Bazel(
        site.source_directory,
        site.root / "bazel",
        env,
        executable=str(support.get_tool_path(f"{tool_name}/bin/bazel")),
        startup_options=get_query_startup_options(bazel_version),
    )
    return BuildTree(bazel, ["--action_env=PYTHONPATH", *get_workspace_options(bazel_version)])


@pytest.fixture(
    scope="module",
    params=[(4, "none", "cpu"), (4, "target", "gpu"), (6, "command", "cpu"), (7, "target", "cpu")],
    ids=lambda parameters: "-".join(map(str, parameters)),
)
def records(request, tmp_path_factory):
    bazel_version, wrapper, device = request.param
    root = tmp_path_factory.mktemp("tree")
    site = create_site(root)
    build = BuildInfo("2.4.0", python=sys.executable, location=str(root))
    tests = [
        TestTarget(f"//tensorflow/python:{name}", [device], build_tree_reason="no_pip", rule_kind="py_test")
        for name in SOURCES
    ]
    settings = ExecutionSettings(options={device: RUN_UNDER_OPTIONS[wrapper]})
    suite = Suite(build=build, tests=tests, search_patterns=[], discovered_labels=[], settings=settings)
    node = Node("node", "x86_64", gpus=[Gpu("0", memory_mb=8000)])
    run = RunResults(build, node, output_directory=root / "results")
    options = local.RunOptions(build_tree=create_build_tree(site, bazel_version))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("EBTF_EXCLUSIONS", str(site.exclusions))
        monkeypatch.setattr(local, "_detect_gpu_problem", lambda *_: None)
        local.run_suite(suite, Installation(root, build, {}), run, options)
    return {record.label.rpartition(":")[2]: record for record in run.records}


@pytest.mark.parametrize("name", CRASHES)
def test_crash_after_expected_case_failure_fails(records, name):
    assert (records[name].status, records[name].crashed) == (Status.FAILED, True)
    assert records[name].outcome is Outcome.FAILED


def test_exception_in_child_process_is_not_a_crash(records):
    assert records["expected_failure_test"].outcome is Outcome.EXPECTED_FAILURE


@pytest.mark.parametrize("name", ["lit_test", "program_test"])
def test_python_test_without_unittest_cases_passes(records, name):
    assert records[name].status is Status.PASSED


@pytest.mark.parametrize("name", ["unsupported_lit_test", "skipped_test"])
def test_unreported_test_that_skips_every_case_is_empty(records, name):
    assert records[name].status is Status.EMPTY


def test_unittest_file_that_never_runs_its_cases_fails(records):
    assert records["no_main_test"].status is Status.FAILED


def test_watcher_preserves_site_wrapper_and_sitecustomize(records):
    assert records["environment_test"].status is Status.PASSED, records["environment_test"].message
