"""Compare the results of several runs, which may be of different TensorFlow versions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ebtf.core import labels
from ebtf.core.records import INSTALLED, Outcome, TestResult
from ebtf.core.results import RunResults
from ebtf.report.summary import format_status

type ResultKey = tuple[str, str]  # label and device


@dataclass(frozen=True, kw_only=True)
class RunDiff:
    """The tests whose outcome changed between a previous run and the current one."""

    newly_failing: list[TestResult]
    newly_passing: list[TestResult]
    no_longer_run: list[TestResult]  # tested in the previous run, untested in the current one
    removed: list[TestResult]  # results of the previous run for tests that the current version does not have


def find_renamed_tests(previous_run: RunResults, run: RunResults) -> dict[ResultKey, ResultKey]:
    """Return `{old key: new key}` for tests whose label differs between the versions of `previous_run` and `run`.

    Ambiguous matches are omitted. The result is empty if both runs are of the same TensorFlow version.
    """
    if previous_run.build.version == run.build.version:
        return {}
    old_keys = {record.key for record in previous_run.records}
    new_keys = {record.key for record in run.records}

    added_labels = defaultdict(list)
    for new_label, device in new_keys - old_keys:
        added_labels[_get_base_name(new_label), device].append(new_label)

    matches = []
    for old_label, device in old_keys - new_keys:
        for new_label in added_labels[_get_base_name(old_label), device]:
            if labels.is_same_test(old_label, new_label):
                matches.append(((old_label, device), (new_label, device)))

    match_counts = Counter(key for match in matches for key in match)
    return {old_key: new_key for old_key, new_key in matches if match_counts[old_key] == match_counts[new_key] == 1}


def _get_base_name(label: str) -> str:
    """Return the target name of `label` without its device suffix."""
    _, name = labels.split_label(label)
    return labels.strip_device_suffix(name)


def align_results(runs: Sequence[RunResults]) -> dict[ResultKey, list[TestResult | None]]:
    """Return, for each test, its result in each of `runs`, or None where a run does not have it.

    A renamed test is listed under its label in the last run. If one run has two results for a test, a failure wins.
    """
    rows: dict[ResultKey, list[TestResult | None]] = defaultdict(lambda: [None] * len(runs))
    for index, run in enumerate(runs):
        renamed_keys = find_renamed_tests(run, runs[-1])
        failures_last = sorted(run.records, key=lambda record: record.outcome is Outcome.FAILED)
        for record in failures_last:
            key = renamed_keys.get(record.key, record.key)
            rows[key][index] = record
    return dict(sorted(rows.items()))


def has_different_statuses(records: Iterable[TestResult]) -> bool:
    """Return whether `records` have more than one displayed status."""
    return len({format_status(record) for record in records}) > 1


def index_previous_results(previous_run: RunResults, run: RunResults) -> dict[ResultKey, TestResult]:
    """Return the results of `previous_run`, indexed by the keys that their tests have in `run`."""
    renamed_keys = find_renamed_tests(previous_run, run)
    return {renamed_keys.get(record.key, record.key): record for record in previous_run.records}


def get_compared_outcome(record: TestResult | None) -> Outcome:
    """Return the outcome of `record`, or `UNTESTED` if it is None or its run was interrupted before it finished."""
    return record.outcome if record and not record.is_pending else Outcome.UNTESTED


def diff_runs(run: RunResults, previous_run: RunResults) -> RunDiff:
    """Return the tests whose outcome in `run` differs from their outcome in `previous_run`."""
    previous_results = index_previous_results(previous_run, run)
    # A rerun of the same version omits tests on purpose, and never runs those that need the build tree.
    is_upgrade = run.build.version != previous_run.build.version

    diff = RunDiff(newly_failing=[], newly_passing=[], no_longer_run=[], removed=[])
    for record in run.records:
        previous_result = previous_results.get(record.key)
        if record.is_pending:
            continue
        previous_outcome = get_compared_outcome(previous_result)
        match record.outcome:
            case Outcome.FAILED if previous_outcome is not Outcome.FAILED:
                diff.newly_failing.append(record)
            case Outcome.PASSED if previous_outcome in (Outcome.FAILED, Outcome.EXPECTED_FAILURE):
                diff.newly_passing.append(record)
            case Outcome.UNTESTED if previous_outcome is not Outcome.UNTESTED:
                if is_upgrade or record.tested_against == INSTALLED:
                    diff.no_longer_run.append(record)

    if is_upgrade:
        removed_keys = previous_results.keys() - {record.key for record in run.records}
        diff.removed.extend(previous_results[key] for key in sorted(removed_keys))
    return diff
