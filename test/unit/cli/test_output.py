"""The output directory and the report files of a command."""

import argparse
import json

import pytest

from ebtf.cli import ExitCode, options, output
from ebtf.core.errors import EbtfError
from ebtf.core.records import Status, TestResult
from ebtf.core.results import RunResults


def parse_output_options(*arguments):
    parser = argparse.ArgumentParser()
    options.add_output_options(parser)
    return parser.parse_args(map(str, arguments))


def test_create_output_directory_within_one_second_returns_distinct_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(output.time, "strftime", lambda _format: "20250105-100000")
    directories = [output.create_output_directory(None) for _ in range(3)]
    assert [path.name for path in directories] == ["20250105-100000", "20250105-100000-2", "20250105-100000-3"]
    assert sorted((tmp_path / "ebtf-results").iterdir()) == directories


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--output", "."], "Output directory . is not empty"),
        (["--output", "existing"], "Cannot create output directory existing"),
        (["--html", "existing"], "--html existing exists and is not an ebtf report"),
        (["--junit", "."], "--junit . is a directory"),
        (["--junit", "new", "--html", "new"], "--junit and --html are both set to new"),
    ],
)
def test_prepare_output_with_invalid_path_raises_and_changes_nothing(
    tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing").write_text("<html>unrelated")
    with pytest.raises(EbtfError, match=expected_message):
        output.prepare_output(parse_output_options(*arguments))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<html>unrelated"]


def test_save_and_print_results_with_previous_run_prints_changes(mixed_status_run, make_run, capsys):
    previous_run = make_run(TestResult("//a:passed", Status.FAILED), name="previous")
    exit_code = output.save_and_print_results(mixed_status_run, parse_output_options("--json"), previous_run)
    assert exit_code == ExitCode.FAILURE
    assert json.loads(capsys.readouterr().out)["newly_passing"] == [{"label": "//a:passed", "device": "cpu"}]


def test_save_and_print_results_redacts_secrets_in_every_format(mixed_status_run, capsys, tmp_path):
    junit_path = tmp_path / "new/junit.xml"
    output.save_and_print_results(mixed_status_run, parse_output_options("--json", "--junit", junit_path))
    saved_paths = [mixed_status_run.output_directory / name for name in ("results.json", "junit.xml", "report.html")]
    for text in [capsys.readouterr().out, *(path.read_text() for path in [junit_path, *saved_paths])]:
        assert "@proxy" in text
        assert "s3cret" not in text


def test_save_and_print_results_stores_loadable_results(mixed_status_run):
    output.save_and_print_results(mixed_status_run, parse_output_options())
    loaded_records = RunResults.load(mixed_status_run.output_directory).records
    record_count = len(Status)  # the later records contain secrets, which are redacted
    assert loaded_records[:record_count] == mixed_status_run.records[:record_count]


def test_save_and_print_results_prints_verdict_if_saving_fails(mixed_status_run, capsys):
    mixed_status_run.output_directory /= "log"  # a regular file
    with pytest.raises((FileExistsError, NotADirectoryError), match="run/log"):
        output.save_and_print_results(mixed_status_run, parse_output_options())
    assert capsys.readouterr().out.startswith("FAILED")
