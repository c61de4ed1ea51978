"""Monitor a compilation through Bazel's build events: report its progress, and find the target that failed."""

import contextlib
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ebtf.bazel.build_errors import get_event_label
from ebtf.compile.remaining_time import ProgressSample, estimate_remaining_seconds
from ebtf.report import progress, summary
from ebtf.util.periodic import call_periodically

TERMINAL_INTERVAL_SECONDS = 30.0  # between progress lines, if stdout is a terminal
_ACTION_COUNTS = re.compile(rb"\[(\d[\d,]*) / (\d[\d,]*)\]")
_CACHE_HITS = re.compile(rb"\d+ process(?:es)?: [\w ,-]*?(\d+) (?:disk|remote) cache hit")  # "remote" before Bazel 5

type ObjectCounter = Callable[[], tuple[int, int]]  # returns the numbers of compiled and of all object files


class BuildMonitor:
    """A reader of the build events that Bazel writes to `event_file`. `count_objects` enables a time estimate."""

    def __init__(self, event_file: Path, count_objects: ObjectCounter | None = None) -> None:
        self.event_file = event_file
        self._count_objects = count_objects
        self._read_offset = 0
        self._action_counts: tuple[int, int] | None = None
        self._samples: list[ProgressSample] = []

    @property
    def bazel_option(self) -> str:
        """The option that makes Bazel write its events to `event_file`."""
        return f"--build_event_json_file={self.event_file}"

    def describe_progress(self, elapsed_seconds: float) -> str:
        """Return the progress at `elapsed_seconds`, and the remaining time if it can be estimated.

        While object files are pending, they are counted. Bazel's own total only includes the actions that it has
        discovered so far, and stays just above the number of completed ones for most of a large build.
        """
        elapsed_text = f"after {summary.format_duration(elapsed_seconds)}"
        action_counts = self._read_action_counts()
        if not action_counts:
            return f"loading, {elapsed_text}"
        compiled_count, object_count = self._count_objects() if self._count_objects else (0, 0)
        if compiled_count >= object_count:
            completed_count, discovered_count = action_counts
            return f"{completed_count:,} actions done, {discovered_count:,} discovered, {elapsed_text}"
        self._samples.append(
            ProgressSample(elapsed_seconds=elapsed_seconds, completed_count=compiled_count, total_count=object_count)
        )
        text = f"{compiled_count:,} of {object_count:,} object files done, {elapsed_text}"
        if remaining_seconds := estimate_remaining_seconds(self._samples):
            text += f"; about {_format_estimate(remaining_seconds)} left"
        return text

    def find_failed_label(self) -> str:
        """Return the label of the target of the first failed action, or "" if no action failed."""
        with self.event_file.open("rb") as stream:
            for line in stream:
                if line.startswith(b'{"id":{"actionCompleted"') and line.endswith(b"\n"):
                    event = json.loads(line.decode(errors="replace"))
                    if not event["action"].get("success") and get_event_label(event):
                        return event["id"]["actionCompleted"]["label"]
        return ""

    def count_cache_hits(self) -> int:
        """Return the number of actions that the finished command took from the disk cache."""
        with self.event_file.open("rb") as stream:
            counts = [match[1] for line in stream if b"cache hit" in line and (match := _CACHE_HITS.search(line))]
        return int(counts[-1]) if counts else 0

    def _read_action_counts(self) -> tuple[int, int] | None:
        """Return the latest numbers of completed and of discovered actions, or None before the first action."""
        with self.event_file.open("rb") as stream:
            if self._read_offset > self.event_file.stat().st_size:  # a new Bazel command has truncated the file
                self._read_offset = 0
                self._action_counts = None
            stream.seek(self._read_offset)
            for line in stream:
                if not line.endswith(b"\n"):  # Bazel is still writing it
                    break
                self._read_offset += len(line)
                for completed, total in _ACTION_COUNTS.findall(line):
                    self._action_counts = _parse_count(completed), _parse_count(total)
        return self._action_counts


@contextlib.contextmanager
def monitor_build(
    directory: Path, title: str, print_message: Callable[[str], None], count_objects: ObjectCounter | None = None
) -> Iterator[BuildMonitor]:
    """Yield a monitor with an event file in `directory`, and periodically print its progress after `title`."""
    interval = TERMINAL_INTERVAL_SECONDS if sys.stdout.isatty() else progress.LOG_INTERVAL_SECONDS
    start_time = time.monotonic()

    def print_progress() -> None:
        with contextlib.suppress(OSError):
            print_message(f"{title}: {monitor.describe_progress(time.monotonic() - start_time)}")

    # Only the owner can read a temporary file. That is required, because the events contain the environment.
    with tempfile.NamedTemporaryFile(dir=directory) as event_file:
        monitor = BuildMonitor(Path(event_file.name), count_objects)
        # Counting the object files can be slow, so the build does not wait for a running call.
        with call_periodically(print_progress, interval, wait_on_exit=False):
            yield monitor


def _parse_count(text: bytes) -> int:
    """Parse `text`, an integer with thousands separators."""
    return int(text.replace(b",", b""))


def _format_estimate(seconds: float) -> str:
    """Return `seconds` rounded down to minutes or, from one hour, to ten minutes."""
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours} h {minutes // 10 * 10} min" if hours else f"{minutes} min"
