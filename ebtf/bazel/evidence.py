"""What the log of a test without a test.xml shows about the cases that it ran."""

import re

_UNITTEST_SUMMARY = re.compile(r"^Ran (\d+) tests? in .*\n\n(?:OK|NO TESTS RAN)(?:.*skipped=(\d+))?", re.MULTILINE)
_LIT_RESULT = re.compile(r"^(PASS|FLAKYPASS|XFAIL|UNSUPPORTED|SKIPPED|EXCLUDED): .* \(\d+ of \d+\)$", re.MULTILINE)
_LIT_SUMMARY = re.compile(r"^Testing Time: ", re.MULTILINE)
_NO_UNITTEST = "ebtf: the program ran to completion and did not import unittest"  # from sitecustomize.py


def has_python_test_completed(log_text: str) -> bool:
    """Return whether `log_text` shows that unittest, LLVM's lit or a program that uses neither ran to completion."""
    return bool(_UNITTEST_SUMMARY.search(log_text) or _LIT_SUMMARY.search(log_text) or _NO_UNITTEST in log_text)


def has_run_no_case(log_text: str) -> bool:
    """Return whether unittest or lit reports in `log_text` that it found no case, or skipped every case."""
    if summaries := _UNITTEST_SUMMARY.findall(log_text):
        return all(int(case_count) <= int(skip_count or 0) for case_count, skip_count in summaries)
    lit_results = set(_LIT_RESULT.findall(log_text))
    return bool(lit_results) and lit_results <= {"UNSUPPORTED", "SKIPPED", "EXCLUDED"}
