"""A pass requires evidence that the test ran to completion. Real Bazel, fake TensorFlow."""

import shutil

import fakes
import pytest
import support
from sites import make_unittest_source

from ebtf.core.records import Outcome, Status

PASSING_TEST = make_unittest_source(a="pass")
FAILING_TEST = make_unittest_source(a="self.fail()")
FAILURE_REPORT = '<testsuite><testcase classname="T" name="test_a"><failure message="wrong"/></testcase></testsuite>'
FAILURES = {
    "early_exit_test": make_unittest_source(a="self.fail()", b="import ctypes\nctypes.CDLL(None).exit(0)"),
    "fixture_exit_test": PASSING_TEST.replace(
        "unittest.main()", "class U(T):\n    setUpClass = sys.exit\nunittest.main()"
    ),
    "report_test": make_unittest_source(a=f"open(os.environ['XML_OUTPUT_FILE'], 'w').write({FAILURE_REPORT!r})"),
    "no_exit_test": FAILING_TEST.replace("main()", "main(exit=False)"),
    "late_error_test": FAILING_TEST.replace("main()", "main(exit=False)\nraise KeyError"),
    # 5 is also unittest's exit code for a run without test cases.
    "exit_code_5_test": "import sys\nsys.exit(5)\n",
    "absl_fixture_error_test": PASSING_TEST.replace(
        "unittest.main()", "T.setUpClass = lambda: 1 / 0\nunittest.main(exit=False)\nsys.exit(5)"
    ),
}
EMPTY_TESTS = {
    "no_cases_test": make_unittest_source(),
    "inherited_case_test": make_unittest_source(session="pass", gpu="self.skipTest('no GPU')"),
}


@pytest.fixture(scope="module", params=[("--fork", 4), ("--no-fork", 7)], ids=["forked", "new-process"])
def records(request, tmp_path_factory):
    fork_option, bazel_version = request.param
    installation = fakes.FakeInstallation(tmp_path_factory.mktemp("evidence"))
    for name, code in {"passing_test": PASSING_TEST, **FAILURES, **EMPTY_TESTS}.items():
        installation.add_test(name, code)
    installation.save_suite()
    # An exclusion of the failed case must not cover the crash that follows it.
    crashing_labels = ["//tensorflow/python:early_exit_test", "//tensorflow/python:late_error_test"]
    result = installation.run_ebtf("exclusions", "add", *crashing_labels, "--case", "T.test_a", "--reason", "one case")
    assert result.returncode == 0, result.stderr

    bazel = support.get_tool_path(f"bazel-{bazel_version}/bin/bazel")
    result, records = installation.run_tests(fork_option, "--bazel", bazel)
    assert result.returncode == 1
    return records


@pytest.mark.xdist_group("evidence")
class TestEvidence:
    def test_complete_test_passes(self, records):
        assert records["passing_test"].status is Status.PASSED

    @pytest.mark.parametrize("name", FAILURES)
    def test_failed_or_incomplete_test_fails_regardless_of_exit_code(self, records, name):
        assert (records[name].status, records[name].outcome) == (Status.FAILED, Outcome.FAILED)

    @pytest.mark.parametrize("name", EMPTY_TESTS)
    def test_test_without_real_cases_is_empty(self, records, name):
        assert records[name].status is Status.EMPTY

    def test_premature_exit_is_named_in_message(self, records):
        assert "before it reached its end" in records["early_exit_test"].message

    def test_failure_in_report_is_named_in_message(self, records):
        assert "T.test_a failed: wrong" in records["report_test"].message


@pytest.mark.parametrize("fork_option", ["--fork", "--no-fork"])
def test_test_that_imports_another_installation_fails_the_run(tmp_path, fork_option):
    installation = fakes.FakeInstallation(tmp_path)
    installation.add_test("passing_test", PASSING_TEST)
    shutil.copytree(installation.package_directory, tmp_path / "other/tensorflow")
    installation.save_suite(f"--test_env=PYTHONPATH={tmp_path / 'other'}")
    result, records = installation.run_tests(fork_option)
    assert result.returncode == 1
    assert records["passing_test"].status is Status.WRONG_INSTALLATION
    assert f"Python imports TensorFlow from {tmp_path / 'other'}" in records["passing_test"].message


def test_wrapper_that_does_not_start_the_test_gives_no_pass(tmp_path):
    installation = fakes.FakeInstallation(tmp_path)
    installation.add_test("passing_test", PASSING_TEST)
    installation.save_suite("--run_under=/bin/true")
    result, records = installation.run_tests("--fork")
    assert (result.returncode, records["passing_test"].status) == (1, Status.NOT_RUN)
    assert "pretestopts and --run_under would not apply to forked tests" in result.stdout


def test_test_that_ran_cases_before_and_now_skips_all_is_newly_failing(tmp_path):
    installation = fakes.FakeInstallation(tmp_path)
    installation.add_test("passing_test", PASSING_TEST)
    body = f"if os.path.exists('{tmp_path}/scipy-removed'):\n    self.skipTest('no SciPy')"
    installation.add_test("scipy_test", make_unittest_source(a=body))
    installation.save_suite()
    result, _ = installation.run_tests("--no-fork")
    assert result.returncode == 0

    (tmp_path / "scipy-removed").touch()
    result, records = installation.run_tests("--no-fork", "--since", installation.output_directory)
    assert (result.returncode, records["scipy_test"].status) == (1, Status.NOT_RUN)
    assert "no SciPy" in result.stdout
    assert "scipy_test" in result.stdout.partition("Newly failing")[2]
