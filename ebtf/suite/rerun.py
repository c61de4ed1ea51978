"""Relate a run of a test suite to a previous run: select its failures, reuse its results, and detect lost tests."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ebtf.core.records import NON_TEST_METHODS, Status, TestResult
from ebtf.core.results import RunResults
from ebtf.report.comparison import find_renamed_tests
from ebtf.suite.model import Suite
from ebtf.suite.runner.local import TestKey, list_selected_tests

MAX_COPIED_LOG_BYTES = 1 << 20


def find_failed_tests(suite: Suite, previous_run: RunResults) -> set[TestKey]:
    """Return the keys of the tests that failed in `previous_run`, under the labels that they have in `suite`."""
    placeholders = [
        TestResult(label=test.label, status=Status.NOT_RUN, device=device)
        for test, device in list_selected_tests(suite, None)
    ]
    planned_run = RunResults(build=suite.build, node=previous_run.node, records=placeholders)
    return {record.key for record in _update_labels(previous_run, planned_run).failures}


def carry_over_results(
    previous_run: RunResults, rerun_keys: Collection[TestKey], output_directory: Path
) -> list[TestResult]:
    """Return the results of `previous_run` except those in `rerun_keys`, and copy their logs to `output_directory`.

    Return an empty list unless `previous_run` was interrupted: only then does the rerun complete it.
    """
    if not any(record.is_pending for record in previous_run.records):
        return []
    records = [record for record in previous_run.records if record.key not in rerun_keys]
    return [_copy_log(previous_run, record, output_directory) for record in records]


def _copy_log(previous_run: RunResults, record: TestResult, output_directory: Path) -> TestResult:
    """Copy the log of `record` from `previous_run` to `output_directory`. Return `record` with the new `log_path`."""
    if not record.log_path:
        return record
    # Results may come from another user, so their paths must not escape from the output directory.
    log_path = f"logs/earlier/{record.log_path.removeprefix('logs/')}".replace("..", "")
    destination = output_directory / log_path
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(previous_run.read_log_excerpt(record, MAX_COPIED_LOG_BYTES), encoding="utf-8")
    return replace(record, log_path=log_path)


def mark_lost_tests(run: RunResults, previous_run: RunResults, required_keys: Collection[TestKey]) -> list[TestResult]:
    """Return the results of `run`, with the status `NOT_RUN` for each untested test that should have run.

    That is a test that ran no case although it did in `previous_run`, or a test in `required_keys` that was skipped
    without a `skip` exclusion. `required_keys` are previous failures: skipping one does not show that it is fixed.
    """
    previous_records = _update_labels(previous_run, run).records
    keys_with_cases = {record.key for record in previous_records if _has_real_cases(record)}
    records = []
    for record in run.records:
        is_excluded = record.exclusion is not None and record.exclusion.expect == "skip"
        if record.status is Status.EMPTY and record.key in keys_with_cases:
            message = f"The test ran cases in the previous run, but none in this run. {record.message}"
            records.append(replace(record, status=Status.NOT_RUN, message=message))
        elif record.status is Status.SKIPPED and record.key in required_keys and not is_excluded:
            records.append(replace(record, status=Status.NOT_RUN))
        else:
            records.append(record)
    return records


def _update_labels(previous_run: RunResults, run: RunResults) -> RunResults:
    """Return a copy of `previous_run` in which renamed tests have the labels that they have in `run`."""
    renamed_keys = find_renamed_tests(previous_run, run)
    records = []
    for record in previous_run.records:
        label, _ = renamed_keys.get(record.key, record.key)
        records.append(replace(record, label=label))
    return replace(previous_run, records=records)


def _has_real_cases(record: TestResult) -> bool:
    """Return whether `record` shows that its test has cases other than skipped ones and inherited helper methods."""
    if record.status is Status.NOT_RUN:  # it has cases only if `mark_lost_tests` set that status in the previous run
        return bool(record.cases)
    if not record.cases:
        return record.status not in (Status.EMPTY, Status.SKIPPED)
    executed_names = [case.name for case in record.cases if case.status is not Status.SKIPPED]
    return any(name.rpartition(".")[2] not in NON_TEST_METHODS for name in executed_names)
