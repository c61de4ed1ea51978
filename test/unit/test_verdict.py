"""The verdict as a pure function."""

from dataclasses import FrozenInstanceError

import pytest

from ebtf.core.records import BUILD_TREE, AppliedExclusion, CaseResult, Status, TestResult
from ebtf.core.verdict import compute_verdict

FAIL_EXCLUSION = AppliedExclusion("id", "fail", "reason")
SKIP_EXCLUSION = AppliedExclusion("id", "skip", "reason")
PASSED_CHECK = TestResult("//verify/ops:Add", Status.PASSED)
PASSED_CPP_TEST = TestResult("//a:cc", Status.PASSED, tested_against=BUILD_TREE)
EMPTY_RESULT = TestResult("//a:py", Status.EMPTY)
MIXED_CASES = [CaseResult("T.a", Status.PASSED), CaseResult("T.b", Status.FAILED)]


@pytest.mark.parametrize(
    ("records", "expected_reason"),
    [
        ([], "nothing was tested"),
        ([TestResult("//a:py", Status.FAILED, exclusion=SKIP_EXCLUSION)], "nothing was tested"),
        ([PASSED_CHECK, TestResult("//a:py", Status.FAILED, exclusion=SKIP_EXCLUSION)], "no test passed"),
        (
            [EMPTY_RESULT, TestResult("//a:cc", Status.FAILED, tested_against=BUILD_TREE, exclusion=FAIL_EXCLUSION)],
            "nothing passed on the installation",
        ),
        ([PASSED_CPP_TEST], "nothing passed on the installation"),
        ([PASSED_CHECK, PASSED_CPP_TEST, EMPTY_RESULT], "no test passed on the installation"),
        ([PASSED_CHECK], ""),
        ([PASSED_CHECK, PASSED_CPP_TEST, TestResult("//a:py", Status.SKIPPED)], ""),
        ([TestResult("//a:py", Status.FAILED, cases=MIXED_CASES, exclusion=FAIL_EXCLUSION)], ""),
    ],
)
def test_verdict_passes_only_with_evidence(records, expected_reason):
    verdict = compute_verdict(records)
    assert verdict.missing_evidence_reason == expected_reason
    assert verdict.passed is (not expected_reason)


@pytest.mark.parametrize("status", [Status.NOT_RUN, Status.WRONG_INSTALLATION])
@pytest.mark.parametrize("exclusion", [FAIL_EXCLUSION, SKIP_EXCLUSION])
def test_exclusion_does_not_cover_test_without_valid_result(status, exclusion):
    assert (
        compute_verdict(
            [PASSED_CHECK, PASSED_CPP_TEST, TestResult("//a:py", status, exclusion=exclusion)]
        ).failure_count
        == 1
    )


def test_result_is_immutable():
    with pytest.raises(FrozenInstanceError):
        EMPTY_RESULT.status = Status.PASSED
