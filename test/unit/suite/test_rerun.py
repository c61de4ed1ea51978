"""How a run of a test suite uses the results of a previous run."""

import pytest

from ebtf.core.records import AppliedExclusion, CaseResult, Status, TestResult
from ebtf.suite import rerun

LABEL = "//a:b"
KEY = (LABEL, "cpu")


@pytest.mark.parametrize(
    ("previous_case", "expected_status"),
    [
        (CaseResult("T.test_sum", Status.PASSED), Status.NOT_RUN),
        (CaseResult("T.test_sum", Status.SKIPPED), Status.EMPTY),
        (CaseResult("T.test_session", Status.PASSED), Status.EMPTY),
    ],
    ids=["executed case", "skipped case", "inherited helper"],
)
def test_mark_lost_tests_fails_empty_test_only_if_it_had_real_cases(make_run, previous_case, expected_status):
    previous_run = make_run(TestResult(LABEL, Status.PASSED, cases=[previous_case]))
    run = make_run(TestResult(LABEL, Status.EMPTY))
    (record,) = rerun.mark_lost_tests(run, previous_run, required_keys=set())
    assert record.status is expected_status


@pytest.mark.parametrize(
    ("required_keys", "exclusion", "expected_status"),
    [
        ({KEY}, None, Status.NOT_RUN),
        ({KEY}, AppliedExclusion("known", "skip", "Hangs."), Status.SKIPPED),
        (set(), None, Status.SKIPPED),
    ],
    ids=["required", "required but excluded", "not required"],
)
def test_mark_lost_tests_fails_skipped_test_only_if_required(make_run, required_keys, exclusion, expected_status):
    previous_run = make_run(TestResult(LABEL, Status.FAILED))
    run = make_run(TestResult(LABEL, Status.SKIPPED, exclusion=exclusion))
    (record,) = rerun.mark_lost_tests(run, previous_run, required_keys)
    assert record.status is expected_status


def test_carry_over_results_of_interrupted_run_copies_finished_tests_and_logs(make_run, tmp_path):
    previous_run = make_run(
        TestResult("//a:finished", Status.PASSED, log_path="finished.log"),
        TestResult(LABEL, Status.NOT_RUN, details={"pending": True}),
    )
    (previous_run.output_directory / "finished.log").write_text("test output")
    (record,) = rerun.carry_over_results(previous_run, {KEY}, tmp_path / "rerun")
    assert record.label == "//a:finished"
    assert (tmp_path / "rerun" / record.log_path).read_text() == "test output"


def test_carry_over_results_of_complete_run_returns_nothing(make_run, tmp_path):
    previous_run = make_run(TestResult("//a:finished", Status.PASSED), TestResult(LABEL, Status.FAILED))
    assert rerun.carry_over_results(previous_run, {KEY}, tmp_path / "rerun") == []
