"""Test results as JUnit XML: one <testsuite> per run and device, and one <testcase> per result.

The document contains a <failure> or <error> element if and only if the verdict of a run is FAILED.
"""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ebtf.core import labels
from ebtf.core.records import Outcome, Status, TestResult
from ebtf.core.results import RunResults
from ebtf.report import summary
from ebtf.util import logs

MAX_TOTAL_LOG_BYTES = 4_000_000  # CI servers reject large files
MAX_LISTED_CASES = 10
VERDICT_LABEL = "//ebtf:verdict"


def render_document(runs: Sequence[RunResults]) -> str:
    """Return the JUnit XML document of `runs`."""
    root = Element("testsuites", name="ebtf")
    max_log_bytes = summary.get_log_size_limit(runs, MAX_TOTAL_LOG_BYTES)
    for heading, run in zip(summary.get_run_headings(runs), runs, strict=True):
        records = _list_reported_results(run)
        for device in sorted({record.device for record in records}):
            qualifier = device
            if len(runs) > 1:
                qualifier += f", {heading.removeprefix(f'{run.build.module}, ')}"
            device_records = [record for record in records if record.device == device]
            _add_test_suite(root, run, device_records, qualifier, max_log_bytes)
    _set_totals(root)
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _list_reported_results(run: RunResults) -> list[TestResult]:
    """Return the results of `run`, plus a synthetic failure if the verdict is FAILED although no test failed."""
    reason = run.verdict.missing_evidence_reason
    if not reason:
        return run.records
    verdict_result = TestResult(label=VERDICT_LABEL, status=Status.NOT_RUN, message=summary.format_sentence(reason))
    return [*run.records, verdict_result]


def _add_element(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    """Append a `tag` element to `parent`, with sanitized `text` and `attributes`, and return it."""
    sanitized_attributes = {name: logs.sanitize_text(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, sanitized_attributes)
    element.text = logs.sanitize_text(text)
    return element


def _add_test_suite(
    root: Element, run: RunResults, records: list[TestResult], qualifier: str, max_log_bytes: int
) -> None:
    """Append a <testsuite> for the `records` of `run` to `root`. `qualifier` makes its name unique."""
    suite = _add_element(
        root,
        "testsuite",
        name=f"{run.subject} ({qualifier})",
        hostname=run.node.name,
        timestamp=run.start_time[:19],  # without the time zone
    )
    case_qualifier = f"{qualifier}, {run.build.module}" if run.build.module else qualifier
    for record in records:
        _add_test_case(suite, run, record, case_qualifier, max_log_bytes)
    if run.notes:
        _add_element(suite, "system-out", "\n".join(run.notes))
    _set_totals(suite)
    skipped_count = len(suite.findall("testcase/skipped"))
    suite.set("skipped", str(skipped_count))


def _add_test_case(suite: Element, run: RunResults, record: TestResult, qualifier: str, max_log_bytes: int) -> None:
    """Append a <testcase> for `record` to `suite`. A failure includes at most `max_log_bytes` of its log."""
    # CI servers identify a test by `classname` and `name` alone, and build a tree from the dots in `classname`.
    package, target_name = labels.split_label(record.label)
    test_case = _add_element(
        suite,
        "testcase",
        classname=package.replace("/", "."),
        name=f"{target_name} [{qualifier}]",
        time=f"{record.duration_seconds:.3f}",
    )
    if record.outcome is Outcome.PASSED:
        _add_element(test_case, "system-out", _format_status_line(record))
    elif record.outcome is Outcome.FAILED:
        tag = "failure" if record.status is Status.FAILED else "error"
        text = _format_failure_text(run, record, max_log_bytes)
        message = summary.get_reason(record) or record.status.value
        _add_element(test_case, tag, text, message=message, type=record.status.value)
    else:
        _add_element(test_case, "skipped", message=_format_skip_message(record))


def _format_status_line(record: TestResult) -> str:
    """Return the status of `record` and what the test ran against."""
    return f"{summary.format_status(record)} (tested against: {record.tested_against})"


def _format_failure_text(run: RunResults, record: TestResult, max_log_bytes: int) -> str:
    """Return the status and failed cases of `record`, followed by at most `max_log_bytes` of its log in `run`."""
    lines = [f"{record.label} {_format_status_line(record)}"]
    for case in record.failed_cases[:MAX_LISTED_CASES]:
        lines.append(logs.format_single_line(f"{case.name}: {case.message}"))
    lines += ["", run.read_log_excerpt(record, max_log_bytes)]
    return "\n".join(lines).strip()


def _format_skip_message(record: TestResult) -> str:
    """Return the status and reason of `record`, which is untested or an expected failure."""
    reason = summary.get_reason(record)
    if record.outcome is Outcome.EXPECTED_FAILURE and record.exclusion:
        reason = record.exclusion.reason or reason
    status_text = summary.format_status(record)
    return f"{status_text}: {reason}" if reason else status_text


def _set_totals(element: Element) -> None:
    """Set the attributes `tests`, `failures`, `errors` and `time` of `element` from its descendants."""
    for attribute, tag in {"tests": "testcase", "failures": "failure", "errors": "error"}.items():
        count = len(element.findall(f".//{tag}"))
        element.set(attribute, str(count))
    total_seconds = sum(float(test_case.attrib["time"]) for test_case in element.iter("testcase"))
    element.set("time", f"{total_seconds:.3f}")
