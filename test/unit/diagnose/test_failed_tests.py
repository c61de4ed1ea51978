"""`diagnose_log` shows the output of a failed test, which Bazel prints after its own message."""

import pytest

from ebtf.diagnose.diagnosis import diagnose_log

FAIL_LINE = "FAIL: //a:sum_test (see /b/testlogs/a/sum_test/test.log)\n"
COMPARISON = """\
Traceback (most recent call last):
  File "sum_test.py", line 9, in testSum
    self.assertAllClose(a, b)
AssertionError:
not close lhs = [0.25]
not close rhs = [0.75]
"""


def format_output(label, output):
    """Return `output` as Bazel prints it for the test `label`."""
    return f"INFO: From Testing {label}:\n{'=' * 20} Test output for {label}:\n{output}{'=' * 80}\n"


def diagnose_text(tmp_path, text):
    (tmp_path / "log").write_text(text)
    return diagnose_log(tmp_path / "log")


@pytest.mark.parametrize(
    "preceding_text",
    [
        "",
        "ERROR: /b/a/BUILD:1:2: Testing //a:sum_test failed: Test failed, aborting\n",
        format_output("//a:passing_test", "ERROR: logged\na.cc:1:2: error: expected by the test\n"),
    ],
    ids=["nothing", "aborted build", "errors of a passing test"],
)
def test_values_of_failed_comparison_are_shown(tmp_path, preceding_text):
    text = preceding_text + FAIL_LINE + format_output("//a:sum_test (shard 1 of 2)", COMPARISON)
    diagnosis = diagnose_text(tmp_path, text)
    assert text.splitlines()[diagnosis.line_number - 1] == diagnosis.error == "AssertionError:"
    assert diagnosis.context_lines == ["not close lhs = [0.25]", "not close rhs = [0.75]"]
    assert diagnosis.failed_action == "Testing //a:sum_test"


def test_output_without_known_error_line_is_shown(tmp_path):
    diagnosis = diagnose_text(tmp_path, FAIL_LINE + format_output("//a:sum_test", "expected 3\nactual 4\n"))
    assert (diagnosis.line_number, diagnosis.error, diagnosis.context_lines) == (4, "expected 3", ["actual 4"])


def test_output_of_flaky_test_is_ignored(tmp_path):
    flaky_text = FAIL_LINE.replace("sum", "flaky") + format_output("//a:flaky_test", "KeyError: 1\n")
    summary = "//a:flaky_test   FLAKY, failed in 1 out of 2 in 1.0s\n"
    diagnosis = diagnose_text(tmp_path, flaky_text + FAIL_LINE + format_output("//a:sum_test", COMPARISON) + summary)
    assert diagnosis.failed_action == "Testing //a:sum_test"


def test_build_error_has_precedence(tmp_path):
    build_error = "ERROR: /b/BUILD:1:1: Compiling a.cc failed: (Exit 1)\na.cc:1:2: error: first\nINFO: done\n"
    diagnosis = diagnose_text(tmp_path, build_error + FAIL_LINE + format_output("//a:sum_test", COMPARISON))
    assert diagnosis.error == "a.cc:1:2: error: first"
