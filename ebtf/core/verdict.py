"""The verdict: a pure function of the results and their exclusions. `eb`, every command and every report use it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ebtf.core.labels import is_check
from ebtf.core.records import INSTALLED, Outcome, Status, TestResult

MIN_EMPTY_TEST_COUNT = 2  # a single test without cases never fails a run, however few tests were selected
BUSY_NODE_REASON = "the node was too busy to measure the speed; repeat the run on an idle node"
_ACCELERATOR = re.compile(r"(?<![a-z])(gpu|tpu|cuda|rocm|tensorrt)s?(?![a-z])", re.IGNORECASE)
_MISSING_SOFTWARE = re.compile(r"module|import|install|package|librar", re.IGNORECASE)


@dataclass(frozen=True)
class Verdict:
    """Whether a run passes. It fails if it has failures, or if it has no evidence that the installation works."""

    record_count: int
    failure_count: int
    missing_evidence_reason: str  # why a run without failures does not pass, or ""

    @property
    def passed(self) -> bool:
        """Whether nothing failed and the results show that the installation works."""
        return not self.failure_count and not self.missing_evidence_reason

    @property
    def is_inconclusive(self) -> bool:
        """Whether the run is a benchmark that neither passed nor failed, because its node was busy."""
        return self.missing_evidence_reason == BUSY_NODE_REASON

    @property
    def allows_module(self) -> bool:
        """Whether the module file may be written: the run passed, or it has no records.

        There are no records only if the site has disabled both the tests and the checks.
        """
        return self.passed or not self.record_count


def compute_verdict(records: Sequence[TestResult]) -> Verdict:
    """Return the verdict on `records`. They pass if none failed and they show that the installation works."""
    failure_count = sum(record.outcome is Outcome.FAILED for record in records)
    missing_evidence_reason = "" if failure_count else _get_missing_evidence_reason(records)
    return Verdict(len(records), failure_count, missing_evidence_reason)


def are_inconclusive(verdicts: Iterable[Verdict]) -> bool:
    """Return whether some of `verdicts` are inconclusive, and all others passed."""
    return {verdict.is_inconclusive for verdict in verdicts if not verdict.passed} == {True}


def _get_missing_evidence_reason(records: Sequence[TestResult]) -> str:
    """Return why `records`, of which none failed, do not show that the installation works, or "" if they do."""
    tests = [record for record in records if not is_check(record.label)]
    installation_records = [record for record in records if record.tested_against == INSTALLED]
    installation_tests = [test for test in tests if test.tested_against == INSTALLED]
    if reason := _check_empty_test_ratio(tests):
        return reason
    if all(record.outcome is Outcome.UNTESTED for record in records):
        return BUSY_NODE_REASON if records and all(map(_is_unreliable_timing, records)) else "nothing was tested"
    if not any(map(_is_evidence, installation_records)):
        return "nothing passed on the installation"
    # Checks that passed do not substitute for the requested tests.
    if tests and not any(map(_is_evidence, tests)):
        return "no test passed"
    has_empty_test = any(test.status is Status.EMPTY for test in installation_tests)
    if has_empty_test and not any(map(_is_evidence, installation_tests)):
        return "no test passed on the installation"
    return ""


def _is_unreliable_timing(record: TestResult) -> bool:
    """Return whether `record` is a workload that was measured, and then skipped because of the load or the noise."""
    return "speed" in record.details and record.status is Status.SKIPPED


def _check_empty_test_ratio(tests: Sequence[TestResult]) -> str:
    """Return an error message if over a third of the executed `tests` ran no case, or else an empty string.

    The installation's tests are also counted alone, by device, so that C++ tests or the other device cannot hide them.
    """
    executed_tests = [test for test in tests if test.outcome is not Outcome.UNTESTED or _is_unexpectedly_empty(test)]
    installation_tests = [test for test in executed_tests if test.tested_against == INSTALLED]
    groups = {
        "CPU tests of the installation": [test for test in installation_tests if test.device == "cpu"],
        "GPU tests of the installation": [test for test in installation_tests if test.device == "gpu"],
        "tests": executed_tests,
    }
    for description, group in groups.items():
        empty_tests = [test for test in group if test.status is Status.EMPTY]
        if len(empty_tests) >= MIN_EMPTY_TEST_COUNT and 3 * len(empty_tests) > len(group):
            reason_counts = Counter(reason for test in empty_tests for reason in _list_skip_reasons(test))
            reason, test_count = reason_counts.most_common(1)[0]
            return (
                f"{len(empty_tests)} of {len(group)} {description} ran no case, which is over a third; "
                f'the most common reason, in {test_count} of them, is "{reason}"; fix that, or exclude those tests'
            )
    return ""


def _is_unexpectedly_empty(test: TestResult) -> bool:
    """Return whether `test` ran no case, unless a `skip` exclusion covers it or it needs a GPU and had none."""
    if test.status is not Status.EMPTY or (test.exclusion and test.exclusion.expect == "skip"):
        return False
    needs_accelerator = all(
        _ACCELERATOR.search(reason) and not _MISSING_SOFTWARE.search(reason) for reason in _list_skip_reasons(test)
    )
    return not (needs_accelerator and test.device == "cpu")


def _list_skip_reasons(test: TestResult) -> list[str]:
    """Return the distinct reasons for which the cases of `test` were skipped, or else its own message."""
    case_reasons = {case.message for case in test.cases if case.message}
    return sorted(case_reasons) or [test.message or "no reason given"]


def _is_evidence(record: TestResult) -> bool:
    """Return whether `record` passed or, if it is an expected failure, whether one of its cases passed."""
    if record.outcome is Outcome.EXPECTED_FAILURE:
        return any(case.status is Status.PASSED for case in record.cases)
    return record.outcome is Outcome.PASSED
