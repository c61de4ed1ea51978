"""Test results as plain text, for a terminal or a batch log."""

from collections.abc import Iterator, Sequence

from ebtf.core.records import INSTALLED, Outcome, Status, TestResult
from ebtf.core.results import RunResults
from ebtf.report import comparison, speed, summary
from ebtf.report.overview import Cell, Overview
from ebtf.util import logs

type Section = list[str]  # consecutive lines; an empty section is omitted

SCREEN_HEIGHT = 40  # lines
MAX_DETAILED_FAILURES = 8  # with more failures than this, each gets a single line
MAX_DIAGNOSED_GROUPS = 8
MAX_LISTED_CASES = 3
MAX_COMPARED_MODULES = 2  # a table of tests by run is too wide for more

# Section titles for the displayed statuses that do not fail a run but need a reader's attention.
NOTABLE_STATUS_TITLES = {
    summary.EXPECTED_FAILURE_TEXT: "Expected failures",
    summary.IGNORED_FAILURE_TEXT: "Untested: failed, but a skip exclusion applies",
    summary.UNEXPECTED_PASS_TEXT: "Passed, although an exclusion expects a failure",
    Status.FLAKY.value: "Flaky: failed, then passed",
    Status.EMPTY.value: "Untested: ran no test case",
}


def format_run(run: RunResults, previous_run: RunResults | None = None) -> str:
    """Return the verdict, counts and failures of `run` as text, with the changes since `previous_run` if given."""
    verdict_line = summary.format_verdict(run)
    header = [
        [verdict_line, _format_run_description(run)],
        _format_outcome_table(run),
        summary.format_case_summary(run),
        _format_table(*speed.create_timing_table(run)),
    ]
    failures = list(_format_failure_sections(run))
    notable_results = list(_format_notable_sections(run))
    footer = _format_change_sections(run, previous_run) if previous_run else []
    footer.append([f"Note: {note}" for note in run.notes])
    footer.append([f"WARNING: {warning}" for warning in run.warnings])

    text = _join_sections([*header, *failures, *notable_results, *footer])
    if text.count("\n") < SCREEN_HEIGHT:
        return text
    # The first lines will scroll off the screen, so print the failures late and repeat the verdict.
    return _join_sections([*header, *notable_results, *failures, *footer, [verdict_line]])


def format_comparison(runs: Sequence[RunResults]) -> str:
    """Return `runs` as text, one column each, listing the tests that failed in any run or whose status differs."""
    headings = summary.get_run_headings(runs)
    runs_by_heading = dict(zip(headings, runs, strict=True))
    has_many_modules = len({run.build.module for run in runs}) > MAX_COMPARED_MODULES
    verdict_rows = [[heading, summary.format_verdict(run)] for heading, run in runs_by_heading.items()]
    first_column = "run" if any(run.build.module for run in runs) else "node type"
    sections = [_format_table([first_column, "verdict"], verdict_rows)]
    if not has_many_modules:
        sections += _format_test_differences(runs, headings)
    for heading, run in runs_by_heading.items():
        lines = [line for section in _format_failure_sections(run) for line in section]
        lines += [f"Note: {note}" for note in run.notes]
        if lines:
            sections.append([f"On {heading}:", *_indent_lines(lines)])
    return _join_sections(sections)


def _format_test_differences(runs: Sequence[RunResults], headings: list[str]) -> list[Section]:
    """Return the table of tests by `runs` with `headings`, and the tests that the last version no longer runs."""
    test_table = _format_table(["test", "device", *headings], _create_comparison_rows(runs))
    sections = [test_table or ["No test failed, and no test's status differs between the runs."]]
    last_version = runs[-1].build.version
    if runs[0].build.version != last_version:
        diff = comparison.diff_runs(runs[-1], runs[0])
        for title, records in [("No longer run", diff.no_longer_run), ("Removed", diff.removed)]:
            test_names = [_format_test_name(record) for record in records]
            sections.append(_format_section(f"{title} in {last_version}", test_names))
    return sections


def format_overview(overview: Overview) -> str:
    """Return the table of modules by node type, the cause of each failure, the changes and the verdict as text."""
    rows = [[module, *map(_format_cell, cells)] for module, cells in overview.rows.items()]
    failure_lines = [
        f"{name}: {summary.format_failure_summary(run)}"
        for name, cell in overview.list_cells()
        if (run := cell.worst_run) and not run.verdict.passed
    ]
    sections = [
        _format_table(["module", *overview.node_types], rows),
        _format_section("Failed", failure_lines),
        [overview.format_changes_title(), *_indent_lines(overview.list_changes())],
        [f"{summary.get_verdict_name(overview.runs).upper()}: {overview.format_module_counts()}"],
    ]
    return _join_sections(sections)


def _format_cell(cell: Cell | None) -> str:
    """Return the verdict of `cell`, followed by its change."""
    return ", ".join(filter(None, [cell.verdict_text, cell.change])) if cell else "-"


def _create_comparison_rows(runs: Sequence[RunResults]) -> list[list[str]]:
    """Return a table row for each test that failed in any of `runs` or whose status differs between them."""
    rows = []
    for (label, device), aligned_records in comparison.align_results(runs).items():
        records = [record for record in aligned_records if record]
        has_failure = any(record.outcome is Outcome.FAILED for record in records)
        if has_failure or comparison.has_different_statuses(records):
            statuses = [summary.format_status(record) if record else "-" for record in aligned_records]
            rows.append([label, device, *statuses])
    return rows


def _join_sections(sections: list[Section]) -> str:
    """Return the non-empty `sections`, separated by empty lines, without secrets or control characters."""
    paragraphs = ["\n".join(section) for section in sections if section]
    return logs.sanitize_text("\n\n".join(paragraphs))


def _indent_lines(lines: list[str]) -> list[str]:
    """Return `lines` indented by one level."""
    return [f"  {line}" for line in lines]


def _format_section(title: str, items: list[str]) -> Section:
    """Return `title` with the item count, followed by the indented `items`. The section is empty if `items` is."""
    if not items:
        return []
    return [f"{title} ({len(items):,}):", *_indent_lines(items)]


def _format_table(header: list[str], rows: list[list[str]]) -> Section:
    """Return `header` and `rows` with aligned columns. The section is empty if `rows` is."""
    if not rows:
        return []
    columns = zip(header, *rows, strict=True)
    widths = [max(map(len, column)) for column in columns]
    lines = []
    for row in [header, *rows]:
        cells = map(str.ljust, row, widths, strict=True)
        lines.append("  ".join(cells).rstrip())
    return lines


def _format_run_description(run: RunResults) -> str:
    """Return one line with the module or the TensorFlow version, the node and the duration of `run`."""
    node_type = summary.format_node_type(run.node)
    description = f"{run.subject} on {run.node.name} ({node_type})"
    if run.duration_seconds:
        description += f", in {summary.format_duration(run.duration_seconds)}"
    return description


def _format_outcome_table(run: RunResults) -> Section:
    """Return a table with the outcome counts of `run`, by device and by what the tests ran against."""
    header = ["device", "tested against", *map(summary.format_outcome, Outcome)]
    rows = []
    for (device, tested_against), counts in summary.count_outcomes_by_group(run).items():
        count_cells = [f"{counts[outcome]:,}" for outcome in Outcome]
        rows.append([device, tested_against, *count_cells])
    return _format_table(header, rows)


def _format_test_name(record: TestResult) -> str:
    """Return the label of `record`, followed by its `device` and `tested_against` unless they are the defaults."""
    qualifiers = [value for value in (record.device, record.tested_against) if value not in ("cpu", INSTALLED)]
    return f"{record.label} ({', '.join(qualifiers)})" if qualifiers else record.label


def _format_failure_sections(run: RunResults) -> Iterator[Section]:
    """Yield a section for each status among the failures of `run`, with the tests grouped by error message."""
    failures = [record for record in run.failures if not record.is_pending or record.log_path]
    if pending_count := len(run.failures) - len(failures):
        yield [f"Did not run, because the run was interrupted: {pending_count:,}"]

    verbose = len(failures) <= MAX_DETAILED_FAILURES
    group_count = 0
    for status in Status:
        records = [record for record in failures if record.status is status]
        if not records:
            continue
        lines = []
        for reason, group in summary.group_by_reason(records):
            group_count += 1
            lines += _format_failure_group(run, reason, group, verbose)
            if group_count <= MAX_DIAGNOSED_GROUPS:
                lines += _indent_lines(_format_advice(run, group[0]))
        yield [f"{status.value.capitalize()} ({len(records):,}):", *_indent_lines(lines)]


def _format_failure_group(run: RunResults, reason: str, records: list[TestResult], verbose: bool) -> list[str]:
    """Return the error message `reason`, followed by the `records` of `run` that share it."""
    heading = reason or "No message."
    if len(records) > 1:
        heading += f"  [{len(records):,} tests]"
    lines = [heading]
    for record in records:
        lines += _indent_lines(_format_failure(run, record, verbose))
    return lines


def _format_failure(run: RunResults, record: TestResult, verbose: bool) -> list[str]:
    """Return the name and log path of `record` in one line or, if `verbose`, in several with its failed cases."""
    test_name = _format_test_name(record)
    details = []
    if verbose and record.unexpected_failed_cases:
        details.append(_format_failed_cases(record))
    if record.log_path:
        details.append(str(run.output_directory.absolute() / record.log_path))
    if verbose:
        return [test_name, *_indent_lines(details)]
    return ["  ".join([test_name, *details])]


def _format_failed_cases(record: TestResult) -> str:
    """Return one line that names the first `MAX_LISTED_CASES` unexpected failed cases of `record`."""
    case_names = [case.name for case in record.unexpected_failed_cases]
    line = f"in {', '.join(case_names[:MAX_LISTED_CASES])}"
    if unlisted_names := case_names[MAX_LISTED_CASES:]:
        line += f" and {len(unlisted_names):,} more"
    return logs.format_single_line(line)


def _format_advice(run: RunResults, record: TestResult) -> list[str]:
    """Return the cause and remedy lines for the failure `record` of `run`, or none if no signature matches."""
    from ebtf.diagnose.failure import assess_failure, load_diagnosis_context  # slow to import, and most runs pass

    advice = assess_failure(run, record, load_diagnosis_context(run)).advice
    if not advice:
        return []
    remedy_lines = [f"Remedy: {advice.remedy}"] if advice.remedy else []
    return [f"Cause: {advice.cause}", *remedy_lines]


def _format_notable_sections(run: RunResults) -> Iterator[Section]:
    """Yield a section with the results of `run` for each entry of `NOTABLE_STATUS_TITLES`."""
    for status_text, title in NOTABLE_STATUS_TITLES.items():
        records = [record for record in run.records if summary.format_status(record) == status_text]
        yield _format_section(title, [_format_notable_result(record) for record in records])


def _format_notable_result(record: TestResult) -> str:
    """Return the name of `record` with its exclusion or, if it has none, its message."""
    if record.exclusion:
        reason = logs.format_single_line(summary.format_exclusion(record.exclusion))
    else:
        reason = summary.get_reason(record)
    return f"{_format_test_name(record)}  {reason}".rstrip()


def _format_change_sections(run: RunResults, previous_run: RunResults) -> list[Section]:
    """Return the sections that list the tests whose outcome in `run` differs from that in `previous_run`."""
    previous_date = previous_run.start_time[:10]
    since_text = f"since the run of {previous_date} on {previous_run.node.name}"
    previous_results = comparison.index_previous_results(previous_run, run)
    tested_keys = {
        key
        for key, record in previous_results.items()
        if comparison.get_compared_outcome(record) is not Outcome.UNTESTED
    }

    diff = comparison.diff_runs(run, previous_run)
    records_by_title = {
        "Newly failing": diff.newly_failing,
        "Newly passing": diff.newly_passing,
        "No longer run": diff.no_longer_run,
        "Removed": diff.removed,
    }
    sections = []
    for title, records in records_by_title.items():
        items = []
        for record in records:
            suffix = "" if record.key in tested_keys else "  previously untested"
            items.append(_format_test_name(record) + suffix)
        sections.append(_format_section(f"{title} {since_text}", items))
    if not any(sections):
        return [[f"No test is newly failing or newly passing {since_text}."]]
    return sections
