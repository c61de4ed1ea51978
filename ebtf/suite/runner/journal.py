"""Write each test result to disk as it arrives, so that an interrupted run retains its completed results."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ebtf.core.records import Status, TestResult
from ebtf.core.results import JOURNAL_FILENAME, RunResults
from ebtf.report.redaction import redact_recursively
from ebtf.suite.model import TestTarget
from ebtf.util.serialization import encode_json


class Journal:
    """An append-only file of test results, which override the placeholders in results.json. Thread-safe."""

    def __init__(self, run: RunResults, *, placeholders: Iterable[TestResult]) -> None:
        """Create a journal for `run`, whose results.json contains `placeholders`."""
        self._run = run
        self._lock = threading.Lock()
        self._pending = {record.key: record for record in placeholders}

    def add_result(self, record: TestResult) -> None:
        """Add `record` to the run, and append it to the journal file."""
        journal_path = self._run.output_directory / JOURNAL_FILENAME
        with self._lock, journal_path.open("a", encoding="utf-8") as stream:
            stream.write(encode_json(redact_recursively(record)) + "\n")
            self._run.records.append(record)
            self._pending.pop(record.key, None)

    def close(self) -> None:
        """Add the placeholders of the tests that are still pending to the run, and sort its results."""
        with self._lock:
            self._run.records += self._pending.values()
            self._run.records.sort(key=lambda record: record.key)


@contextlib.contextmanager
def open_journal(run: RunResults, scheduled_tests: Iterable[tuple[TestTarget, str]]) -> Iterator[Journal]:
    """Save placeholders for `scheduled_tests`, and yield a journal for `run` that is closed after the `with` block."""
    journal = Journal(run, placeholders=save_placeholders(run, scheduled_tests))
    try:
        yield journal
    finally:
        journal.close()


def save_placeholders(run: RunResults, scheduled_tests: Iterable[tuple[TestTarget, str]]) -> list[TestResult]:
    """Write results.json with the results of `run`, and a placeholder for each (test, device) in `scheduled_tests`.

    Return the placeholders. `run` is not modified.
    """
    placeholders = [create_pending_result(test, device) for test, device in scheduled_tests]
    redact_recursively(replace(run, records=[*run.records, *placeholders])).save()
    return placeholders


def create_pending_result(test: TestTarget, device: str) -> TestResult:
    """Return the placeholder for `test` on `device`, which has no result yet."""
    return TestResult(
        test.label,
        Status.NOT_RUN,
        device=device,
        tested_against=test.tested_against,
        message="The run was interrupted before this test finished.",
        details={"pending": True},
    )
