"""Rerun failed tests in isolation, to detect failures that the fork server or concurrent tests have caused."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from ebtf.core.records import Status, TestResult
from ebtf.suite.model import TestTarget


def retry_in_isolation(
    records: Iterable[TestResult],
    tests: Sequence[TestTarget],
    should_retry: Callable[[TestResult], bool],
    rerun_tests: Callable[[Sequence[TestTarget]], Iterable[TestResult]],
    isolation_description: str,
) -> Iterator[TestResult]:
    """Yield the final result of each of `tests`, whose first results are `records`.

    The failures and timeouts for which `should_retry(record)` is true are passed to `rerun_tests`. A test that then
    passes is flaky. Its message contains `isolation_description`, such as "in a new process".
    """
    first_failures = {}
    for record in records:
        if record.status in (Status.FAILED, Status.TIMED_OUT) and should_retry(record):
            first_failures[record.label] = record
        else:
            yield record
    for rerun in rerun_tests([test for test in tests if test.label in first_failures]):
        first_failure = first_failures[rerun.label]
        if rerun.status in (Status.PASSED, Status.FLAKY):
            message = f"Passed when rerun {isolation_description}. First attempt: {first_failure.message}"
            yield replace(rerun, status=Status.FLAKY, message=message, log_path=first_failure.log_path)
        elif rerun.status is Status.EMPTY:  # a rerun without any test case does not refute the failure
            yield first_failure
        else:
            yield rerun
