"""Test results as Markdown, for EasyBuild's test report."""

from ebtf.core.records import Outcome, Status, TestResult
from ebtf.core.results import RunResults
from ebtf.report import summary
from ebtf.util import logs

MAX_LISTED_RESULTS = 50  # under each heading


def render_section(title: str, run: RunResults) -> str:
    """Return a Markdown section named `title` with the verdict of `run` and all results except ordinary passes."""
    records_by_heading = {
        "Failed": run.failures,
        "Expected failures": [record for record in run.records if record.outcome is Outcome.EXPECTED_FAILURE],
        "Flaky": [record for record in run.records if record.status is Status.FLAKY],
        "Untested": [record for record in run.records if record.outcome is Outcome.UNTESTED],
    }
    lines = [summary.format_verdict(run), *summary.format_case_summary(run)]
    for heading, records in records_by_heading.items():
        if records:
            lines += ["", *_format_results(heading, records)]
    lines += [f"Note: {note}" for note in run.notes]
    lines += [f"WARNING: {warning}" for warning in run.warnings]

    text = logs.sanitize_text("\n".join(lines))
    # Indent the text as a code block, so that no test message is interpreted as markup.
    code_block = "\n".join(f"    {line}".rstrip() for line in text.splitlines())
    return f"#### {title}\n\n{code_block}\n"


def _format_results(heading: str, records: list[TestResult]) -> list[str]:
    """Return `heading` and one line for each of the first `MAX_LISTED_RESULTS` of `records`."""
    lines = [f"{heading} ({len(records):,}):"]
    lines += [f"  {_format_result(record)}" for record in records[:MAX_LISTED_RESULTS]]
    if unlisted_records := records[MAX_LISTED_RESULTS:]:
        lines.append(f"  and {len(unlisted_records):,} more")
    return lines


def _format_result(record: TestResult) -> str:
    """Return one line with the label, device, status and reason of `record`."""
    if record.exclusion and record.outcome is not Outcome.FAILED:
        reason = summary.format_exclusion(record.exclusion)
    else:
        reason = summary.get_reason(record)
    return logs.format_single_line(f"{record.label} ({record.device}) {summary.format_status(record)}: {reason}")
