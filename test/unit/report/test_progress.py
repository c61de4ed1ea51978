"""The progress display of a test run."""

import io
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

from ebtf.core.records import Status, TestResult
from ebtf.report import progress
from ebtf.report.progress import ProgressReporter

SHOW_CURSOR = "\x1b[?25h"


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def test_reporter_without_terminal_logs_first_failures_and_totals(capsys):
    records = [TestResult(f"//a:t{index}", Status.PASSED if index % 10 else Status.FAILED) for index in range(3000)]
    with ProgressReporter(3000, "Tests") as reporter, ThreadPoolExecutor(4) as pool:
        list(pool.map(reporter.add_result, records))
    captured = capsys.readouterr()
    first_line, *failure_lines, last_line = captured.err.splitlines()
    assert not captured.out
    assert first_line == "Tests: 3,000 to run"
    assert len(failure_lines) == progress.MAX_LOGGED_FAILURES
    assert last_line.startswith("Tests: 3,000 of 3,000 done, 300 failed")


def test_reporter_with_callback_logs_periodically_while_no_test_finishes(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.01)
    lines = queue.Queue()
    with ProgressReporter(2, "Tests", lines.put):
        assert lines.get(timeout=30) == "Tests: 2 to run"
        assert lines.get(timeout=30).startswith("Tests: 0 of 2 done")
    assert capsys.readouterr() == ("", "")


def test_reporter_on_terminal_draws_bar_and_restores_cursor(monkeypatch):
    terminal = FakeTerminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    # The square brackets must not be interpreted as Rich markup.
    with ProgressReporter(2, "Tests [/cpu]") as reporter:
        reporter.add_result(TestResult("//a:b[/x]", Status.FAILED))
    for expected_text in ("Tests [/cpu]", "1/2", "1 failed", "(cpu) failed", SHOW_CURSOR):
        assert expected_text in terminal.getvalue()
