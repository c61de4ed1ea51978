"""How the results of two attempts are combined: reruns in isolation, and the fork server's sample."""

import pytest

from ebtf.core.records import CaseResult, Status, TestResult
from ebtf.suite.model import TestTarget
from ebtf.suite.runner.fork_server import find_discrepancy
from ebtf.suite.runner.retry import retry_in_isolation

LABEL = "//a:test"


def retry_test(first_status, rerun_status, should_retry=True):
    first_record = TestResult(LABEL, first_status, message="first")

    def rerun_tests(tests):
        return [TestResult(test.label, rerun_status, message="rerun") for test in tests]

    tests = [TestTarget(LABEL, ["cpu"])]
    (record,) = retry_in_isolation([first_record], tests, lambda _: should_retry, rerun_tests, "serially")
    return record.status, record.message


@pytest.mark.parametrize("first_status", [Status.FAILED, Status.TIMED_OUT])
def test_retry_that_passes_is_flaky(first_status):
    expected = (Status.FLAKY, "Passed when rerun serially. First attempt: first")
    assert retry_test(first_status, Status.PASSED) == expected


def test_retry_that_fails_replaces_first_result():
    assert retry_test(Status.TIMED_OUT, Status.FAILED) == (Status.FAILED, "rerun")


def test_retry_without_test_cases_retains_first_failure():
    assert retry_test(Status.FAILED, Status.EMPTY) == (Status.FAILED, "first")


def test_failure_that_predicate_rejects_is_not_retried():
    assert retry_test(Status.FAILED, Status.PASSED, should_retry=False) == (Status.FAILED, "first")


def test_wrong_installation_is_not_retried():
    assert retry_test(Status.WRONG_INSTALLATION, Status.PASSED) == (Status.WRONG_INSTALLATION, "first")


@pytest.mark.parametrize(
    ("forked_statuses", "new_process_statuses", "expected"),
    [
        (["passed", "failed"], ["passed", "failed"], ""),
        (["passed", "failed"], ["passed", "passed"], ""),
        (["failed", "failed"], ["passed", "passed"], "most of the sampled tests failed only when forked"),
        (["passed", "passed"], ["passed", "failed"], "//a:1 fails in a new process, but not when forked"),
    ],
)
def test_find_discrepancy_compares_statuses(forked_statuses, new_process_statuses, expected):
    def create_records(statuses):
        return [TestResult(f"//a:{index}", Status(status)) for index, status in enumerate(statuses)]

    assert find_discrepancy(create_records(forked_statuses), create_records(new_process_statuses)) == expected


def test_find_discrepancy_reports_different_number_of_passed_cases():
    case = CaseResult("T.test_a", Status.PASSED)
    forked_record = TestResult(LABEL, Status.PASSED, cases=[case])
    new_process_record = TestResult(LABEL, Status.PASSED, cases=[case, case])
    assert "different number of test cases" in find_discrepancy([forked_record], [new_process_record])
