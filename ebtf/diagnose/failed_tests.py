"""Extract the output of a failed test from Bazel's console output, where it follows a "Test output for" line."""

import re

from ebtf.diagnose.log_parser import LogSection

_TEST_OUTPUT = re.compile(
    rb"^(?:\x1b\[[\d;]*[a-zA-Z])*={20} Test output for (?P<label>\S+?)(?: \([^\n)]*\))?:\r?\n"
    rb"(?P<output>.*?)(?:^={80}\r?$|\Z)",
    re.MULTILINE | re.DOTALL,
)
# "FAIL: LABEL" and "TIMEOUT: LABEL" when an attempt ends, and "LABEL  STATUS" in the summary.
_FAILED_ATTEMPT = re.compile(rb"(?:FAIL|TIMEOUT): (?:\x1b\[\d*m)?(@*//\S+)")
_SUMMARY_STATUS = re.compile(rb"(?<!\S)(@*//\S+) +(?:\(\S*cached\) )?(?:\x1b\[[\d;]*m)*(FAILED|TIMEOUT|FLAKY|PASSED)")
_TEST_ERROR = re.compile(rb".*ERROR: .* Testing @*//\S+ .*failed")


def extract_failed_test_output(section: LogSection) -> tuple[str, LogSection] | None:
    """Return the label and the output of the first test that failed in `section`.

    Return None if Bazel printed no such output, or if the first ERROR line of `section` is an error of the build.
    """
    if section.error_output:
        data = section.before_error + section.error_output
        first_line_number = section.error_line_number - section.before_error.count(b"\n")
    else:
        data = section.tail
        first_line_number = section.end_line_number - data.count(b"\n")
    if b"Test output for" not in data:
        return None
    matches = list(_TEST_OUTPUT.finditer(data))
    if section.error_output and not _TEST_ERROR.match(section.error_output):
        error_offset = len(section.before_error)
        if not any(match.start() < error_offset < match.end() for match in matches):  # unittest prints "ERROR: " too
            return None

    statuses = dict.fromkeys(_FAILED_ATTEMPT.findall(data), b"FAILED")
    statuses.update(_SUMMARY_STATUS.findall(data + section.tail))
    for match in matches:
        if statuses.get(match["label"]) in (b"FAILED", b"TIMEOUT") and match["output"].strip():
            output_section = LogSection(
                first_line_number=first_line_number + data.count(b"\n", 0, match.start("output")),
                line_count=match["output"].count(b"\n"),
                tail=match["output"],
            )
            return match["label"].decode(errors="replace"), output_section
    return None
