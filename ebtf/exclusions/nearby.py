"""Find the entry that covers a failure in another TensorFlow release."""

from collections.abc import Sequence
from dataclasses import replace

from ebtf.core import labels
from ebtf.core.records import Outcome, TestResult
from ebtf.core.results import RunResults
from ebtf.core.versions import get_range_bounds, parse_version
from ebtf.exclusions.entry import Entry
from ebtf.exclusions.policy import Policy


def find_closest_version_entry(
    entries: Sequence[Entry], run: RunResults, record: TestResult
) -> tuple[Entry, Entry] | None:
    """Return the one of `entries` that covers `record` in the closest release, and a copy for the release of `run`."""
    version = parse_version(run.build.version)[:2]
    candidates = [
        entry
        for entry in entries
        if entry.expect != "pass" and "tensorflow" in entry.when
        if any(labels.is_same_test(target, record.label) for target in entry.targets)
        if not _is_applicable(entry, run, record)
    ]
    for entry in sorted(candidates, key=lambda entry: _get_version_distance(entry, version)):
        when = {**entry.when, "tensorflow": [".".join(map(str, version))]}
        adapted_entry = replace(entry, targets=[record.label], when=when, layer="site", origin="")
        result = Policy.from_entries([adapted_entry], run.build, run.get_node(record)).apply_exclusions(record)
        if result.exclusion and (result.outcome is not Outcome.FAILED or adapted_entry.expect == "flaky"):
            return entry, adapted_entry
    return None


def _is_applicable(entry: Entry, run: RunResults, record: TestResult) -> bool:
    """Return whether `entry` already applies to `record` of `run`."""
    policy = Policy.from_entries([entry], run.build, run.get_node(record))
    return bool(policy.get_matching_entries(record.label, record.device))


def _get_version_distance(entry: Entry, version: tuple[int, ...]) -> int:
    """Return the number of minor releases between `version` and the range of `entry`. A major release counts 100."""

    def get_ordinal(components: tuple[int, ...]) -> int:
        major, minor = (*components, 0, 0)[:2]
        return 100 * major + minor

    bounds = [bound for text in entry.when["tensorflow"] for bound in get_range_bounds(text)]
    return min(abs(get_ordinal(bound) - get_ordinal(version)) for bound in bounds)
