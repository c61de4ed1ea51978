"""Notes for the report of a verification run."""

from collections.abc import Iterable

from ebtf.core.records import Status, TestResult

EXPORTED_SYMBOLS_LABEL = "//verify/audit:exported_symbols"


def list_notes(records: Iterable[TestResult]) -> list[str]:
    """Return the messages in `records` that a reader needs although nothing failed, such as why no GPU was checked."""
    return [record.message for record in records if record.message and _is_notable(record)]


def _is_notable(record: TestResult) -> bool:
    if record.label == EXPORTED_SYMBOLS_LABEL:
        return record.status is Status.PASSED
    return record.status is Status.SKIPPED and "runtime:" in record.label
