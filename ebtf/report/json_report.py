"""Test results as the `--json` option prints them."""

from typing import Any

from ebtf.core.records import Outcome
from ebtf.core.results import RunResults
from ebtf.report.comparison import diff_runs
from ebtf.report.overview import Overview
from ebtf.report.redaction import redact_recursively
from ebtf.util.serialization import to_json_object

FORMAT_VERSION = 1


def create_json_report(run: RunResults, previous_run: RunResults | None = None) -> dict[str, Any]:
    """Return the content of results.json for `run` plus derived values, redacted and ready for `encode_json`.

    If `previous_run` is given, the report also lists the tests whose outcome has changed.
    """
    counts = run.outcome_counts
    report = {
        "format": FORMAT_VERSION,
        "passed": run.verdict.passed,
        "counts": {outcome.value: counts[outcome] for outcome in Outcome},
        **to_json_object(run),
        "folder": str(run.output_directory.absolute()),
        "records": [{**to_json_object(record), "outcome": record.outcome} for record in run.records],
    }
    if previous_run:
        diff = diff_runs(run, previous_run)
        records_by_json_key = {
            "newly_failing": diff.newly_failing,
            "newly_passing": diff.newly_passing,
            "no_longer_run": diff.no_longer_run,
            "vanished": diff.removed,
        }
        for json_key, records in records_by_json_key.items():
            report[json_key] = [{"label": record.label, "device": record.device} for record in records]
    return redact_recursively(report)


def create_json_overview(overview: Overview) -> dict[str, Any]:
    """Return the report of each run of `overview`, compared with its previous run, and the list of changes."""
    return {
        "format": FORMAT_VERSION,
        "passed": overview.passed,
        "runs": [create_json_report(run, overview.get_previous_run(run)) for run in overview.runs],
        "changes": redact_recursively(overview.list_changes()),
    }
