"""The statistics of `ebtf speed`, and its choice of settings to test."""

import random

import pytest

from ebtf.speed import causes, ratios

RATIO_FUNCTIONS = [ratios.compute_paired_ratio, ratios.compute_unpaired_ratio]
TRIAL_COUNT = 2000


def generate_noisy_times(generator, median_seconds):
    """Return eight times with a spread of 10%. Each has a 10% chance of being up to five times as long."""
    times = []
    for _ in range(8):
        delay_factor = generator.uniform(1, 5) if generator.random() < 0.1 else 1
        times.append(median_seconds * generator.lognormvariate(0, 0.1) * delay_factor)
    return times


def count_slower_verdicts(compute_ratio, true_ratio):
    generator = random.Random(0)
    verdicts = []
    for _ in range(TRIAL_COUNT):
        tested_times = generate_noisy_times(generator, true_ratio)
        baseline_times = generate_noisy_times(generator, 1)
        ratio = compute_ratio("baseline", tested_times, baseline_times, ratios.DEFAULT_LIMIT, is_node_busy=False)
        verdicts.append(ratio.verdict)
    return verdicts.count(ratios.SLOWER)


@pytest.mark.parametrize("compute_ratio", RATIO_FUNCTIONS)
def test_ratio_of_equal_noisy_times_is_never_slower(compute_ratio):
    assert count_slower_verdicts(compute_ratio, true_ratio=1) == 0


@pytest.mark.parametrize("compute_ratio", RATIO_FUNCTIONS)
def test_ratio_of_fourfold_noisy_times_is_slower_in_90_percent_of_trials(compute_ratio):
    assert count_slower_verdicts(compute_ratio, true_ratio=4) > 0.9 * TRIAL_COUNT


def test_ratio_on_busy_node_is_inconclusive():
    ratio = ratios.compute_paired_ratio("baseline", [9] * 8, [1] * 8, limit=1.25, is_node_busy=True)
    assert ratio.verdict == ratios.INCONCLUSIVE


def test_candidate_settings_unset_existing_variable_instead_of_exporting_it():
    changes = causes.get_candidate_settings({"OMP_NUM_THREADS": "1"}, uses_openmp=True)
    commands = [str(change) for change in changes]
    assert commands[0] == "unset OMP_NUM_THREADS"
    assert "export OMP_NUM_THREADS=1" not in commands
