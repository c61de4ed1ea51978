"""Test results of one or more runs as a self-contained HTML page.

The template page.html refers to Python functions and attributes by name. Type checkers and rename tools do not see
those references; test/unit/report/test_html.py renders every section of the page to cover them.
"""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ebtf.core.records import AppliedExclusion, Outcome, TestResult
from ebtf.core.results import RunResults
from ebtf.report import chart, comparison, speed, summary
from ebtf.report.overview import Overview
from ebtf.util import logs

TEMPLATE_DIRECTORY = Path(__file__).parent
MAX_TOTAL_LOG_BYTES = 6_000_000
MAX_SLOWEST_TESTS = 10
OUTCOME_SORT_ORDER = [Outcome.FAILED, Outcome.EXPECTED_FAILURE, Outcome.PASSED, Outcome.UNTESTED]
DIFFERS_TAG = "differs"


@dataclass(kw_only=True)
class TableRow:
    """One test in the "All tests" table."""

    records: list[TestResult | None]  # one for each run
    worst_record: TestResult  # the first by `OUTCOME_SORT_ORDER`
    tags: list[str]  # the values of the filter's radio buttons that select this row
    tested_against: str


def render_page(runs: Sequence[RunResults], overview: Overview | None = None) -> str:
    """Return the HTML report of `runs`, starting with their `overview` if given. Its style and script are inlined."""
    runs_with_headings = list(zip(summary.get_run_headings(runs), runs, strict=True))
    records_with_headings = [(heading, record) for heading, run in runs_with_headings for record in run.records]
    records = [record for _, record in records_with_headings]
    traced_records = [(heading, record) for heading, record in records_with_headings if record.details.get("trace")]
    # Indexed by identity, because different runs can contain equal results.
    anchors = {id(item): f"r{index}" for index, item in enumerate([*records, *runs])}

    script = (TEMPLATE_DIRECTORY / "page.js").read_text(encoding="utf-8")
    script_digest = hashlib.sha256(script.encode()).digest()
    template = _create_environment().get_template("page.html")
    return template.render(
        runs=runs_with_headings,
        has_several_runs=len(runs) > 1,
        failed_run_count=sum(not run.verdict.passed for run in runs),
        title=_format_title(runs),
        overview=overview,
        rows=_create_table_rows(runs),
        exclusions=_group_by_exclusion(records),
        traced_records=traced_records,
        slowest_records=_find_slowest_records(records_with_headings),
        max_log_bytes=summary.get_log_size_limit(runs, MAX_TOTAL_LOG_BYTES),
        get_anchor=lambda record_or_run: anchors[id(record_or_run)],
        style_sheet=(TEMPLATE_DIRECTORY / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(script_digest).decode(),
    )


def _format_title(runs: Sequence[RunResults]) -> str:
    """Return the module of `runs`, the number of their modules, or else their TensorFlow versions."""
    subjects = {run.subject for run in runs}
    if any(run.build.module for run in runs):
        return subjects.pop() if len(subjects) == 1 else f"{len(subjects)} TensorFlow modules"
    return f"TensorFlow {', '.join(dict.fromkeys(run.build.version for run in runs))}"


def _create_environment() -> jinja2.Environment:
    """Return a Jinja environment that escapes and sanitizes all values, with the helpers that page.html uses."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        finalize=_sanitize_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        thousands="{:,}".format,
        single_line=logs.format_single_line,
        css_class=_get_css_class,
        split_code_spans=_split_code_spans,
    )
    environment.globals.update(
        summary=summary,
        chart=chart,
        speed=speed,
        Outcome=Outcome,
        OUTCOME_SORT_ORDER=OUTCOME_SORT_ORDER,
        DIFFERS_TAG=DIFFERS_TAG,
    )
    return environment


def _sanitize_value(value: object) -> object:
    """Return `value` without secrets or control characters if it is plain text, and unchanged otherwise."""
    # Not `isinstance`: Jinja's rendered markup is a subclass of str, and must stay unchanged.
    return logs.sanitize_text(value) if type(value) is str else value


def _split_code_spans(text: str) -> list[str]:
    """Return the spans of `text`. Those at odd indexes were between backticks."""
    return re.split(r"`([^`']+)`", logs.sanitize_text(text))  # sanitized first, since a secret may contain backticks


def _get_css_class(outcome: Outcome) -> str:
    """Return the CSS class of `outcome`, such as "expected-failure". It is also the outcome's filter tag."""
    return summary.format_outcome(outcome).replace(" ", "-")


def _get_sort_index(record: TestResult) -> int:
    """Return the index of the outcome of `record` in `OUTCOME_SORT_ORDER`."""
    return OUTCOME_SORT_ORDER.index(record.outcome)


def _create_table_rows(runs: Sequence[RunResults]) -> list[TableRow]:
    """Return a row for each test of `runs`, failures first."""
    rows = []
    for aligned_records in comparison.align_results(runs).values():
        records = [record for record in aligned_records if record]
        tags = sorted({_get_css_class(record.outcome) for record in records})
        if comparison.has_different_statuses(records):
            tags.append(DIFFERS_TAG)
        row = TableRow(
            records=aligned_records,
            worst_record=min(records, key=_get_sort_index),
            tags=tags,
            tested_against=", ".join(sorted({record.tested_against for record in records})),
        )
        rows.append(row)
    return sorted(rows, key=lambda row: _get_sort_index(row.worst_record))


def _find_slowest_records(records_with_headings: list[tuple[str, TestResult]]) -> list[tuple[str, TestResult]]:
    """Return the `MAX_SLOWEST_TESTS` pairs of `records_with_headings` with the longest non-zero duration."""
    pairs = [(heading, record) for heading, record in records_with_headings if record.duration_seconds]
    pairs.sort(key=lambda pair: pair[1].duration_seconds, reverse=True)
    return pairs[:MAX_SLOWEST_TESTS]


def _group_by_exclusion(records: list[TestResult]) -> list[tuple[AppliedExclusion, list[TestResult]]]:
    """Return each exclusion that applies to any of `records` together with those records, sorted by ID."""
    exclusions: dict[tuple[str, str, str], AppliedExclusion] = {}
    groups = defaultdict(list)
    for record in records:
        if exclusion := record.exclusion:
            key = (exclusion.id, exclusion.origin, exclusion.reason)
            exclusions.setdefault(key, exclusion)
            groups[key].append(record)
    return [(exclusions[key], groups[key]) for key in sorted(groups)]
