"""Progress of a test run: a live bar on a terminal, and periodic log lines otherwise."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from ebtf.core.records import Outcome, TestResult
from ebtf.report.summary import format_duration
from ebtf.util import logs
from ebtf.util.periodic import call_periodically

if TYPE_CHECKING:
    import rich.progress

LOG_INTERVAL_SECONDS = 120.0
MAX_LOGGED_FAILURES = 10  # printed as they occur; the final summary lists all failures


class ProgressReporter:
    """A context manager that displays the progress of a test run. Its methods are thread-safe."""

    def __init__(self, test_count: int, title: str, log_message: Callable[[str], None] | None = None) -> None:
        """Prepare to report on `test_count` tests under `title`.

        Lines go to `log_message` if it is given, and to stderr otherwise. The bar appears only on stderr, if that is
        a terminal.
        """
        self._test_count = test_count
        self._title = title
        self._finished_count = 0
        self._failure_count = 0
        use_bar = log_message is None and sys.stderr.isatty()
        self._bar = _create_progress_bar(title, test_count) if use_bar else None
        self._log_message = log_message or _print_to_stderr
        self._printed_messages: set[str] = set()
        self._lock = threading.Lock()
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._start_time = time.monotonic()
        if self._bar:
            self._exit_stack.enter_context(self._bar)
        else:
            self._log_message(f"{self._title}: {self._test_count:,} to run")
            # Log even if no test finishes, so that a slow test does not look like a hung job.
            self._exit_stack.enter_context(call_periodically(self._log_progress, LOG_INTERVAL_SECONDS))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
        self._log_progress()

    def add_result(self, record: TestResult) -> None:
        """Count `record` as finished, and print it if it is one of the first `MAX_LOGGED_FAILURES` failures."""
        with self._lock:
            self._finished_count += 1
            if record.outcome is Outcome.FAILED:
                self._failure_count += 1
                if self._failure_count <= MAX_LOGGED_FAILURES:
                    message = f"{record.label} ({record.device}) {record.status.value}"
                    self._log_message(logs.format_single_line(message))
            if self._bar:
                failure_text = f"{self._failure_count:,} failed" if self._failure_count else ""
                self._bar.update(self._bar.task_ids[0], completed=self._finished_count, failure_text=failure_text)

    def print_once(self, message: str) -> None:
        """Print `message`, unless it has been printed before."""
        with self._lock:
            if message not in self._printed_messages:
                self._printed_messages.add(message)
                self._log_message(logs.format_single_line(message))

    def _log_progress(self) -> None:
        """Log one line with the current counts and the elapsed time."""
        with self._lock:
            elapsed_time = format_duration(time.monotonic() - self._start_time)
            counts = f"{self._finished_count:,} of {self._test_count:,} done, {self._failure_count:,} failed"
            self._log_message(f"{self._title}: {counts}, after {elapsed_time}")


def _print_to_stderr(line: str) -> None:
    """Print `line` to the current `sys.stderr`, which a live bar replaces so that lines appear above it."""
    print(line, file=sys.stderr, flush=True)


def _create_progress_bar(title: str, test_count: int) -> rich.progress.Progress:
    """Return a progress bar on stderr, not yet started, with one task named `title` of `test_count` steps."""
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[failure_text]}", style="red"),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        redirect_stdout=False,
        refresh_per_second=2,
        transient=True,
    )
    bar.add_task(title, total=test_count, failure_text="")
    return bar
