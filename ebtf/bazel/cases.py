"""Parsing the test cases in a test.xml."""

import re
from pathlib import Path
from xml.etree import ElementTree

from ebtf.core.records import NON_TEST_METHODS, CaseResult, Status
from ebtf.util import logs, redaction

MAX_REPORT_BYTES = 64 << 20  # only Bazel's fallback report, which embeds the whole log, is this large
MAX_MESSAGE_LENGTH = 2000
# The class of the case that the test launcher reports, instead of running the test, if it imports another TensorFlow.
WRONG_INSTALLATION_CLASS = "ebtf.WrongCopy"


def read_cases(path: Path) -> list[CaseResult] | None:
    """Return the cases in the test.xml at `path`, or None if the test wrote no report itself, as after a crash."""
    try:
        if path.stat().st_size > MAX_REPORT_BYTES:
            return None
        elements = list(ElementTree.parse(path).iter("testcase"))
    except OSError, ElementTree.ParseError:
        return None
    # For a test without a report, Bazel writes one with a single case that has the target's name and no class.
    is_fallback_report = len(elements) == 1 and "classname" not in elements[0].attrib
    if is_fallback_report:
        return None
    return [_parse_case(element) for element in elements]


def _parse_case(element: ElementTree.Element) -> CaseResult:
    """Return the result that the <testcase> `element` describes."""
    class_name = element.get("classname", "").removeprefix("__main__.")
    name = f"{class_name}.{element.get('name')}"
    duration_seconds = float(element.get("time") or 0)
    failure_messages = [_format_failure(child) for child in element if child.tag in ("failure", "error")]
    if failure_messages:
        message = redaction.redact("\n".join(failure_messages))
        if len(message) >= MAX_MESSAGE_LENGTH:
            message = f"{message[:1500]} ... {message[-500:]}"
        status = Status.WRONG_INSTALLATION if class_name == WRONG_INSTALLATION_CLASS else Status.FAILED
        return CaseResult(name, status, duration_seconds, message)
    if element.get("name") in NON_TEST_METHODS:
        return CaseResult(name, Status.SKIPPED, duration_seconds)
    skip_element = element.find("skipped")
    if skip_element is not None:
        skip_reason = logs.format_single_line(skip_element.get("message", ""))
        return CaseResult(name, Status.SKIPPED, duration_seconds, skip_reason)
    has_run = element.get("status") != "notrun" and element.get("result") != "skipped"
    return CaseResult(name, Status.PASSED if has_run else Status.SKIPPED, duration_seconds)


def _format_failure(element: ElementTree.Element) -> str:
    """Return the message of the <failure> or <error> `element`, prefixed with its exception as in a traceback."""
    message = (element.get("message") or element.text or "").strip()
    if exception_match := re.fullmatch(r"<class '([\w.]+)'>", element.get("type", "")):
        return f"{exception_match[1]}: {message}"
    is_googletest_failure = element.get("type") == ""
    return f"Failure: {message}" if is_googletest_failure else message
