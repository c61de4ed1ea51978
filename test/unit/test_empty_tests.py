"""The verdict on suites in which tests run no case."""

import pytest

from ebtf.cli import main
from ebtf.core.records import BUILD_TREE, CaseResult, Status, TestResult
from ebtf.core.verdict import compute_verdict
from ebtf.exclusions import apply_current_exclusions
from ebtf.report import junit


def make_records(count, status, **fields):
    return [TestResult(f"//{status.name.lower()}:test_{index}", status, **fields) for index in range(count)]


def make_empty_records(count, reason="No module named SciPy", **fields):
    cases = [CaseResult("T.test_a", Status.SKIPPED, message=reason), CaseResult("T.test_session", Status.SKIPPED)]
    return make_records(count, Status.EMPTY, cases=cases, **fields)


@pytest.mark.parametrize(
    ("empty_count", "total_count", "expected"),
    [(8, 11, False), (4, 11, False), (2, 5, False), (4, 12, True), (42, 383, True), (1, 2, True), (0, 1, True)],
)
def test_suite_passes_only_if_at_most_a_third_ran_no_case(empty_count, total_count, expected):
    records = make_empty_records(empty_count) + make_records(total_count - empty_count, Status.PASSED)
    assert compute_verdict(records).allows_module is expected


def test_triage_fails_run_whose_tests_are_mostly_empty(make_run, capsys):
    run = make_run(*make_empty_records(8), *make_records(3, Status.PASSED))
    run.save()
    assert main(["triage", str(run.output_directory)]) == 1
    assert "The run still does not pass: 8 of 11" in capsys.readouterr().out


def test_failure_names_most_common_reason(make_run):
    run = make_run(*make_empty_records(2, "Too slow"), *make_empty_records(6), *make_records(3, Status.PASSED))
    assert run.verdict.missing_evidence_reason.startswith("8 of 11 ")
    assert 'in 6 of them, is "No module named SciPy"' in run.verdict.missing_evidence_reason
    assert "No module named SciPy&quot;; fix" in junit.render_document([run])


@pytest.mark.parametrize(
    "other_records",
    [
        make_records(700, Status.PASSED, tested_against=BUILD_TREE),
        make_records(700, Status.PASSED, device="gpu"),
        make_records(700, Status.SKIPPED),
        [TestResult(f"//verify/ops:Op{index}", Status.PASSED) for index in range(700)],
    ],
    ids=["build tree", "other device", "skipped", "checks"],
)
def test_other_records_do_not_hide_empty_python_tests(other_records):
    assert not compute_verdict(make_empty_records(8) + make_records(3, Status.PASSED) + other_records).passed


def test_empty_build_tree_tests_count_in_whole_suite():
    assert not compute_verdict(make_empty_records(8, tested_against=BUILD_TREE) + make_records(3, Status.PASSED)).passed


@pytest.mark.parametrize(
    ("reason", "device", "expected"),
    [("No GPU available", "cpu", True), ("No GPU available", "gpu", False), ("Cannot import cuda", "cpu", False)],
)
def test_gpu_only_tests_are_not_counted_on_cpu(reason, device, expected):
    records = make_empty_records(8, reason, device=device) + make_records(3, Status.PASSED, device=device)
    assert compute_verdict(records).passed is expected


def test_gpu_tests_on_cpu_node_are_not_counted():
    assert compute_verdict(make_records(8, Status.SKIPPED, device="gpu") + make_records(3, Status.PASSED)).passed


def test_later_skip_exclusion_removes_empty_tests_from_count(make_run, tmp_path, monkeypatch):
    run = make_run(*make_empty_records(8), *make_records(3, Status.PASSED))
    monkeypatch.setenv("EBTF_EXCLUSIONS", str(tmp_path))
    assert not apply_current_exclusions(run).verdict.passed
    (tmp_path / "common.toml").write_text('format = 1\n[[test]]\ntargets = "//empty:all"\nreason = "No SciPy."')
    assert apply_current_exclusions(run).verdict.passed
