"""The ratio of two series of times, with bounds that assume no particular distribution of the noise."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ebtf.util.serialization import json_keys

# The values of Ratio.verdict, which are stored in results.json.
SLOWER = "slower"
NOT_SLOWER = "not slower"
INCONCLUSIVE = "too busy to tell"

DEFAULT_LIMIT = 1.25  # two processes of the same TensorFlow can differ by almost this factor
MIN_SAMPLES_FOR_TRIMMING = 7  # from this many samples on, the bounds ignore the minimum and the maximum


@json_keys(
    baseline_name="against",
    median="median",
    lower_bound="low",
    upper_bound="high",
    limit="limit",
    is_node_busy="busy",
)
@dataclass(frozen=True, kw_only=True)
class Ratio:
    """The time of the tested TensorFlow divided by the time of a baseline."""

    baseline_name: str
    median: float
    lower_bound: float
    upper_bound: float
    limit: float  # the highest acceptable ratio
    is_node_busy: bool = False  # other processes used the cores during the measurement

    @property
    def verdict(self) -> str:
        """SLOWER, NOT_SLOWER or INCONCLUSIVE. SLOWER requires that `lower_bound` exceeds `limit`."""
        if self.is_node_busy:
            return INCONCLUSIVE
        if self.lower_bound > self.limit:
            return SLOWER
        is_noisy = self.upper_bound > 2 * self.lower_bound
        if is_noisy and self.median > self.limit:
            return INCONCLUSIVE
        return NOT_SLOWER

    def format_bounds(self) -> str:
        """Return the bounds as text for a message."""
        return f"bounds: {self.lower_bound:.1f} to {self.upper_bound:.1f}"


def compute_median_bounds(samples: Sequence[float]) -> tuple[float, float]:
    """Return a confidence interval for the median of `samples`. With four or more, its level is at least 87%."""
    sorted_samples = sorted(samples)
    if len(sorted_samples) >= MIN_SAMPLES_FOR_TRIMMING:
        return sorted_samples[1], sorted_samples[-2]
    return sorted_samples[0], sorted_samples[-1]


def compute_paired_ratio(
    baseline_name: str, tested_times: Sequence[float], baseline_times: Sequence[float], limit: float, is_node_busy: bool
) -> Ratio:
    """Return the ratio of `tested_times` to `baseline_times`, which were interleaved: each pair had the same load."""
    pair_ratios = [tested / baseline for tested, baseline in zip(tested_times, baseline_times, strict=False)]
    lower_bound, upper_bound = compute_median_bounds(pair_ratios)
    return Ratio(
        baseline_name=baseline_name,
        median=statistics.median(pair_ratios),
        lower_bound=lower_bound,
        upper_bound=upper_bound,
        limit=limit,
        is_node_busy=is_node_busy,
    )


def compute_unpaired_ratio(
    baseline_name: str, tested_times: Sequence[float], baseline_times: Sequence[float], limit: float, is_node_busy: bool
) -> Ratio:
    """Return the ratio of `tested_times` to `baseline_times`, which were measured in separate runs."""
    tested_lower, tested_upper = compute_median_bounds(tested_times)
    baseline_lower, baseline_upper = compute_median_bounds(baseline_times)
    return Ratio(
        baseline_name=baseline_name,
        median=statistics.median(tested_times) / statistics.median(baseline_times),
        lower_bound=tested_lower / baseline_upper,
        upper_bound=tested_upper / baseline_lower,
        limit=limit,
        is_node_busy=is_node_busy,
    )
