"""Create the results of usage checks."""

from collections.abc import Iterable
from dataclasses import replace

from ebtf.core.records import CaseResult, Status, TestResult


def create_case(name: str, error: str) -> CaseResult:
    """Return the case `name`, which failed with the message `error` or passed if that is ""."""
    return CaseResult(name, Status.FAILED if error else Status.PASSED, message=error)


def create_result(status: Status, message: str = "") -> TestResult:
    """Return a result with `status` and `message`. The caller of the check sets its label."""
    return TestResult(label="", status=status, message=message)


def add_cases(result: TestResult, cases: Iterable[CaseResult]) -> TestResult:
    """Return `result` with the additional `cases`. If one of them failed, it fails with the first such message."""
    result = replace(result, cases=[*result.cases, *cases])
    if result.status is Status.PASSED and result.failed_cases:
        return replace(result, status=Status.FAILED, message=result.failed_cases[0].message)
    return result
