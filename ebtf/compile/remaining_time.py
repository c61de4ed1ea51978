"""Estimate the remaining time of a build from samples of how many of its object files exist."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

MIN_INTERVAL_SECONDS = 120.0  # long enough that most intervals complete a compile action on each core
MIN_INTERVAL_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class ProgressSample:
    """The numbers of completed and of all compile actions, `elapsed_seconds` after the monitor started."""

    elapsed_seconds: float
    completed_count: int
    total_count: int


def estimate_remaining_seconds(samples: Sequence[ProgressSample]) -> float | None:
    """Return the time from the last of `samples` until its pending actions are complete, or None if it is unknown."""
    updates = _find_updates(samples)
    intervals = _split_into_intervals(updates)
    if len(intervals) < MIN_INTERVAL_COUNT:
        return None
    pending_count = samples[-1].total_count - samples[-1].completed_count
    seconds_since_update = samples[-1].elapsed_seconds - updates[-1].elapsed_seconds
    remaining_seconds = pending_count / _compute_median_rate(intervals) - seconds_since_update
    return remaining_seconds if remaining_seconds >= MIN_INTERVAL_SECONDS else None


def _find_updates(samples: Sequence[ProgressSample]) -> list[ProgressSample]:
    """Return the `samples` of the current Bazel command in which `completed_count` has increased."""
    updates: list[ProgressSample] = []
    for sample in samples:
        if not updates or sample.completed_count < updates[-1].completed_count:
            updates = [sample]
        elif sample.completed_count > updates[-1].completed_count:
            updates.append(sample)
    return updates


def _split_into_intervals(updates: Sequence[ProgressSample]) -> list[tuple[float, float]]:
    """Return `(actions per second, seconds)` for consecutive intervals that end at the last of `updates`."""
    boundaries = list(updates[-1:])
    for update in reversed(updates):
        if boundaries[-1].elapsed_seconds - update.elapsed_seconds >= MIN_INTERVAL_SECONDS:
            boundaries.append(update)
    intervals = []
    for end, start in itertools.pairwise(boundaries):
        seconds = end.elapsed_seconds - start.elapsed_seconds
        intervals.append(((end.completed_count - start.completed_count) / seconds, seconds))
    return intervals


def _compute_median_rate(intervals: list[tuple[float, float]]) -> float:
    """Return the median rate of `intervals`, weighted by time, which ignores bursts of cached or trivial actions."""
    rates, durations = zip(*sorted(intervals), strict=True)
    half_duration = sum(durations) / 2
    cumulative_durations = itertools.accumulate(durations)
    return next(rate for rate, seconds in zip(rates, cumulative_durations, strict=True) if seconds >= half_duration)
