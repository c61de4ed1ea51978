"""One execution of one shard of a test, as a testResult build event describes it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from ebtf.bazel.cases import read_cases
from ebtf.core.records import CaseResult, Status
from ebtf.util import logs

MAX_LOG_BYTES = 1 << 20


@dataclass(frozen=True)
class Attempt:
    """One attempt of one shard. Its files are read on first use."""

    event_id: dict  # the testResult member of the event's id
    payload: dict  # the testResult member of the event

    @property
    def number(self) -> int:
        """The position among the attempts of its shard, starting at 1."""
        return self.event_id.get("attempt", 1)

    @property
    def shard_key(self) -> tuple[int | None, int | None]:
        """The run number (see --runs_per_test) and the shard number."""
        return self.event_id.get("run"), self.event_id.get("shard")

    @property
    def duration_ms(self) -> int:
        """The wall time in milliseconds."""
        return int(self.payload.get("testAttemptDurationMillis", 0))

    @property
    def is_reported_as_passed(self) -> bool:
        """Whether Bazel reports a pass, which shows only that the exit code was 0."""
        return self.payload.get("status") == "PASSED"

    @property
    def is_cached(self) -> bool:
        """Whether Bazel took the result from a cache instead of running the test."""
        return bool(self.payload.get("cachedLocally") or self.payload.get("executionInfo", {}).get("cachedRemotely"))

    @cached_property
    def cases(self) -> list[CaseResult] | None:
        """The cases in its test.xml, or None if it wrote no report."""
        return read_cases(self._get_output_path("test.xml"))

    @cached_property
    def has_exited_prematurely(self) -> bool:
        """Whether it left its TEST_PREMATURE_EXIT_FILE behind, which older Bazel versions ignore."""
        return (self._get_output_path("test.log").parent / "test.exited_prematurely").exists()

    @property
    def has_failed_case(self) -> bool:
        """Whether its report contains a failed case."""
        return any(case.status is Status.FAILED for case in self.cases or [])

    @property
    def has_failed(self) -> bool:
        """Whether its exit code, a premature exit or one of its cases shows a failure."""
        return not self.is_reported_as_passed or self.has_exited_prematurely or self.has_failed_case

    @property
    def has_crashed(self) -> bool:
        """Whether it failed in a way that its failed cases do not explain."""
        return self.has_exited_prematurely or (self.has_failed and not self.has_failed_case)

    def read_log(self) -> str:
        """Return up to MAX_LOG_BYTES of its test.log, or "" if there is none."""
        log_path = self._get_output_path("test.log")
        return logs.read_excerpt(log_path, MAX_LOG_BYTES) if log_path.is_file() else ""

    def _get_output_path(self, name: str) -> Path:
        """Return the path of the output file `name`, such as test.log, or an empty path if there is none."""
        for file in self.payload.get("testActionOutput", []):
            if file["name"] == name:
                return get_local_path(file)
        return Path()


def get_local_path(file: dict) -> Path:
    """Return the path in `file`, a File message of the Build Event Protocol."""
    return Path(unquote(file.get("uri", "").removeprefix("file://")))
