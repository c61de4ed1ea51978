"""`ebtf report`."""

import json

import pytest
from support import run_ebtf

from ebtf.cli import main
from ebtf.core.records import Status, TestResult
from ebtf.report import save_reports


@pytest.fixture
def passed_run_directory(make_run):
    run = make_run(TestResult("//a:failed", Status.PASSED), name="passed", cpu="power9")
    save_reports(run)
    return str(run.output_directory)


@pytest.fixture
def failed_run_directory(mixed_status_run):
    save_reports(mixed_status_run)
    return str(mixed_status_run.output_directory)


def test_report_of_passed_run_exits_with_0(passed_run_directory):
    process = run_ebtf("report", passed_run_directory)
    assert process.returncode == 0
    assert process.stdout.splitlines()[0] == "PASSED: 1 passed"


def test_report_with_one_failed_run_exits_with_1(passed_run_directory, failed_run_directory, capsys):
    assert main(["report", passed_run_directory, failed_run_directory, "--json"]) == 1
    assert [run["passed"] for run in json.loads(capsys.readouterr().out)["runs"]] == [True, False]


def test_report_without_results_exits_with_2(tmp_path):
    process = run_ebtf("report", tmp_path / "missing")
    assert process.returncode == 2
    assert f"No results in {tmp_path / 'missing'}" in process.stderr


@pytest.mark.parametrize("option", ["--html", "--junit"])
def test_report_overwrites_earlier_report(passed_run_directory, failed_run_directory, tmp_path, option):
    report_path = tmp_path / "report"
    assert main(["report", passed_run_directory, option, str(report_path)]) == 0
    assert main(["report", passed_run_directory, failed_run_directory, option, str(report_path)]) == 1
    assert "zen3" in report_path.read_text()
