"""With enough jobs, the checks of an installation run during its tests."""

import os
import sys
import time

import fakes
import psutil
import pytest
from sites import make_unittest_source

from ebtf import validation
from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.exclusions import apply_current_exclusions
from ebtf.publish.layout import InstallLayout
from ebtf.slurm.jobs import JobArray
from ebtf.suite.parameters import TestParameters
from ebtf.suite.runner.journal import open_journal
from ebtf.suite.settings import ExecutionSettings

# Appended to the fake TensorFlow. The worker of the checks records its process ID, and waits for the test.
WAIT_FOR_TEST = """
import pathlib, time
root = pathlib.Path(__file__).parents[3]
if "EBTF_VERIFY_DEVICE" in os.environ:
    (root / "worker").symlink_to(str(os.getpid()))
    while not (root / "test-started").exists():
        time.sleep(0.1)
    raise ImportError("the test has started")
"""


@pytest.fixture
def installation(tmp_path, monkeypatch):
    installation = fakes.FakeInstallation(tmp_path)
    monkeypatch.setenv("EBTF_EXCLUSIONS", str(tmp_path / "exclusions"))
    with (installation.package_directory / "__init__.py").open("a") as file:
        file.write(WAIT_FOR_TEST)
    installation.add_test("marker_test", make_unittest_source(marker="(tensorflow.root / 'test-started').touch()"))
    installation.save_suite(use_fork_server=False)
    return installation


def validate_installation(installation):
    """Validate the fake `installation` in place, with enough jobs for concurrent checks."""
    parameters = TestParameters(
        skip_reason="",
        targets=None,
        tag_filters={},
        settings=ExecutionSettings(),
        job_array=JobArray(0),
        verify=True,
        ignore_failure=False,
    )
    config = validation.ValidationConfig(
        layout=InstallLayout(prefix=installation.prefix, module_file=installation.root / "module"),
        parameters=parameters,
        module_variables={
            "PYTHONPATH": str(installation.package_directory.parent),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath]),
        },
        build_variables={},
        log_message=print,
        max_parallel_tests=validation.MIN_JOB_COUNT_FOR_CONCURRENT_CHECKS,
    )
    return validation.revalidate_build(installation.prefix, BuildInfo("2.4.0"), config, installation.prefix)


def test_check_that_fails_during_passing_tests_is_stored(installation):
    validate_installation(installation)
    records = fakes.load_results_by_name(installation.prefix)
    assert records["marker_test"].status is Status.PASSED
    assert not any(record.is_pending for record in records.values())
    assert any("the test has started" in record.message for record in RunResults.load(installation.prefix).failures)


def test_interrupt_after_tests_kills_checks_and_allows_no_module(installation, monkeypatch):
    worker_link = installation.root / "worker"

    def pass_tests_and_interrupt(suite, _installation, run, _options):
        with open_journal(run, [(suite.tests[0], "cpu")]) as journal:
            journal.add_result(TestResult(suite.tests[0].label, Status.PASSED))
        deadline = time.monotonic() + 300
        while not worker_link.is_symlink() and time.monotonic() < deadline:
            time.sleep(0.1)
        raise KeyboardInterrupt

    monkeypatch.setattr(validation, "run_suite", pass_tests_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        validate_installation(installation)
    assert not psutil.pid_exists(int(os.readlink(worker_link)))
    entry = f'id = "all"\ntargets = ["{validation.UNFINISHED_LABEL}"]\nexpect = "skip"\nreason = "On purpose."\n'
    fakes.write_file(installation.root / "exclusions/common.toml", f"format = 1\n[[test]]\n{entry}")
    run = apply_current_exclusions(RunResults.load(installation.prefix))
    assert [(record.label, record.exclusion.id) for record in run.failures] == [(validation.UNFINISHED_LABEL, "all")]
    assert not run.verdict.allows_module
