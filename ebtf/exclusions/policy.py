"""Select the exclusion entry that applies to a test."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from ebtf.core import labels as bazel_labels
from ebtf.core import versions
from ebtf.core.labels import is_check
from ebtf.core.records import AppliedExclusion, Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.exclusions import conditions, store
from ebtf.exclusions.conditions import DEVICES, Facts
from ebtf.exclusions.entry import ARCHITECTURE_ALIASES, COMMON_ARCHITECTURE, EXPECTATIONS, LAYERS, Entry
from ebtf.host.node import Node

SUITES_SINCE = "2.13"  # from here on foo_test is a suite of foo_test_cpu and foo_test_gpu; in 2.4 it is a test


class Policy:
    """The entries of all layers that apply to one architecture and one set of facts."""

    def __init__(self, entries: Sequence[Entry], arch: str, facts: Facts) -> None:
        self.arch = arch
        self.facts = facts
        self.entries = [
            entry
            for entry in entries
            if self.matches_architecture(entry) and not conditions.find_unmet_keys(entry.when, facts)
        ]
        self._file_ranks = {
            origin: rank for rank, origin in enumerate(dict.fromkeys(entry.origin for entry in entries))
        }
        self._has_suites = versions.is_in_ranges([f">={SUITES_SINCE}"], facts.get("tensorflow", ""))
        self._entries_by_target: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            for target in entry.targets:
                self._entries_by_target[target].append(entry)
        self._case_entries_by_test_name: dict[str, list[tuple[str, Entry]]] = defaultdict(list)
        for entry in self.entries:
            if entry.cases:
                for target in entry.targets:
                    self._case_entries_by_test_name[_get_test_name(target)].append((target, entry))

    @classmethod
    def load(
        cls, build: BuildInfo, node: Node, easyconfig: Sequence[str] = (), command_line: Sequence[str] = ()
    ) -> Policy:
        """Load all exclusions for `build` on `node`, and skip the patterns in `easyconfig` and `command_line`."""
        entries = [
            *create_skip_entries(command_line, "command line"),
            *create_skip_entries(easyconfig, "easyconfig"),
            *store.load_entries(),
        ]
        return cls.from_entries(entries, build, node)

    @classmethod
    def from_entries(cls, entries: Sequence[Entry], build: BuildInfo, node: Node) -> Policy:
        """Return the policy of `entries` for `build` on `node`."""
        arch = ARCHITECTURE_ALIASES.get(node.arch.lower(), node.arch)
        return cls(entries, arch, {**conditions.get_build_facts(build), "node": node})

    def matches_architecture(self, entry: Entry) -> bool:
        """Return whether `entry` is for this architecture or for all."""
        return entry.arch in (COMMON_ARCHITECTURE, self.arch)

    def get_matching_patterns(self, label: str) -> list[str]:
        """Return every target pattern that matches `label`, the most specific first."""
        patterns = bazel_labels.list_enclosing_patterns(label)
        if is_check(label):
            return patterns[:-1]  # //... must not exclude the numerical checks
        if label.endswith("_cpu") or (self._has_suites and label.endswith("_gpu")):
            patterns.insert(1, label[:-4])
        return patterns

    def get_matching_entries(self, label: str, device: str) -> list[Entry]:
        """Return the entries that apply to the test `label` on `device`, in decreasing precedence."""
        named_entries = self._get_entries_by_pattern(label, device)
        moved_entries = [
            entry
            for entry in self.get_moved_test_entries(label)
            if entry not in named_entries and _is_for_device(entry, device)
        ]
        return named_entries + moved_entries

    def get_moved_test_entries(self, label: str) -> list[Entry]:
        """Return the entries that name the test `label` in the package that it has in another release.

        Only entries with `cases` qualify: a test of the same name is often another test, unless its cases match too.
        """
        if is_check(label):
            return []
        candidates = self._case_entries_by_test_name.get(_get_test_name(label), [])
        return list(dict.fromkeys(entry for target, entry in candidates if _has_moved(target, label)))

    def _get_entries_by_pattern(self, label: str, device: str) -> list[Entry]:
        """Return the entries for `device` with a target that matches `label`, in decreasing precedence."""
        patterns = [name for name in self.get_matching_patterns(label) if name in self._entries_by_target]
        named_entries = [entry for name in patterns for entry in self._entries_by_target[name]]
        entries = dict.fromkeys(entry for entry in named_entries if _is_for_device(entry, device))
        if len(entries) < 2:
            return list(entries)

        def get_sort_key(entry: Entry) -> tuple[int, ...]:
            distance = next(index for index, name in enumerate(patterns) if entry in self._entries_by_target[name])
            tiebreakers = self._file_ranks[entry.origin], bool(entry.cases), EXPECTATIONS.index(entry.expect)
            return -LAYERS.index(entry.layer), distance, *tiebreakers

        return sorted(entries, key=get_sort_key)

    def get_effective_entries(self, label: str, device: str) -> list[Entry]:
        """Return the entry for `label` on `device` with the highest precedence.

        If it has `cases`, also return the lower entries with `cases`, down to the first "pass" entry.
        """
        matching_entries = self.get_matching_entries(label, device)
        if not matching_entries or not matching_entries[0].cases:
            return matching_entries[:1]
        return [entry for entry in takewhile(lambda entry: entry.expect != "pass", matching_entries) if entry.cases]

    def resolve_exclusion(self, label: str, device: str) -> AppliedExclusion | None:
        """Return the exclusion for `label` on `device`, or None if it must pass. Entries with `cases` are merged."""
        entries = self.get_effective_entries(label, device)
        if not entries or entries[0].expect == "pass":
            return None
        if len(entries) == 1:
            return entries[0].exclusion
        return AppliedExclusion(
            id=", ".join(entry.id for entry in entries),
            expect="fail",
            reason=" ".join(dict.fromkeys(entry.reason for entry in entries)),
            link=next((entry.link for entry in entries if entry.link), ""),
            cases=list(dict.fromkeys(case for entry in entries for case in entry.cases)),
            origin=", ".join(dict.fromkeys(entry.origin for entry in entries)),
        )

    def must_pass(self, label: str, devices: Iterable[str]) -> bool:
        """Return whether the installation fails if the test `label` cannot start on one of `devices`."""
        for device in devices:
            exclusion = self.resolve_exclusion(label, device)
            if not exclusion or exclusion.expect not in ("skip", "fail") or exclusion.cases:
                return True
        return False

    def is_skipped_on_cpu(self, label: str) -> bool:
        """Return whether a `skip` exclusion applies to `label` on the CPU."""
        exclusion = self.resolve_exclusion(label, "cpu")
        return exclusion is not None and exclusion.expect == "skip"

    def apply_exclusions(self, record: TestResult) -> TestResult:
        """Return a copy of `record` with the exclusion that applies to it. Its status is unchanged."""
        return replace(record, exclusion=self.resolve_exclusion(record.label, record.device))

    def find_stale_exclusions(
        self, labels: Collection[str], search_patterns: Sequence[str]
    ) -> list[tuple[str, AppliedExclusion]]:
        """Return the site's targets that match none of `labels`, the tests found under `search_patterns`."""
        site_entries = (entry for entry in self.entries if entry.layer == "site")
        return [
            (target, entry.exclusion)
            for target, entry in self.find_unmatched_targets(site_entries, labels, search_patterns)
        ]

    def find_unmatched_targets(
        self, entries: Iterable[Entry], labels: Collection[str], search_patterns: Sequence[str]
    ) -> list[tuple[str, Entry]]:
        """Return each target of `entries` within `search_patterns` that matches none of `labels`, with its entry."""
        matched_patterns = {name for label in labels for name in self.get_matching_patterns(label)}
        searched_patterns = set(search_patterns)

        def matches_moved_test(target: str, entry: Entry) -> bool:
            """Return whether `entry` matches the test `target` in another package."""
            others = labels if entry.cases else matched_patterns.intersection(entry.targets)
            return any(_has_moved(target, other) for other in others if _get_test_name(target) in other)

        missing = []
        for entry in entries:
            for target in entry.targets:
                if target in matched_patterns or is_check(target):
                    continue
                was_searched = searched_patterns.intersection(bazel_labels.list_enclosing_patterns(target))
                if was_searched and not matches_moved_test(target, entry):
                    missing.append((target, entry))
        return missing

    def partition_by_precedence(self, entry: Entry, target: str) -> tuple[list[Entry], list[Entry]]:
        """Return the entries that apply to `target` whenever `entry` does: those above it, and those below it."""

        def is_implied(other: Entry) -> bool:
            undetermined_keys = conditions.find_undetermined_keys(other.when, self.facts)
            return all(other.when[key] == entry.when.get(key) for key in undetermined_keys)

        device = entry.when.get("device", DEVICES[0])
        matching_entries = [
            other for other in self.get_matching_entries(target, device) if other is entry or is_implied(other)
        ]
        index = matching_entries.index(entry)
        return matching_entries[:index], matching_entries[index + 1 :]

    def find_overriding_entry(self, entry: Entry, target: str) -> Entry | None:
        """Return the entry that always overrides `entry` for `target`, or None."""
        higher_entries, _ = self.partition_by_precedence(entry, target)
        if (
            entry.cases and higher_entries and higher_entries[0].cases
        ):  # cases are merged, unless overridden or already listed
            return next(
                (other for other in higher_entries if other.expect == "pass" or {*entry.cases} <= {*other.cases}), None
            )
        return higher_entries[0] if higher_entries else None


def _is_for_device(entry: Entry, device: str) -> bool:
    """Return whether `entry` is for `device` or for all devices."""
    return entry.when.get("device", device) == device


def _get_test_name(label: str) -> str:
    return label.rpartition(":")[2].removesuffix("_cpu")


def _has_moved(target: str, label: str) -> bool:
    """Return whether `target` and `label` name the same test in different packages."""
    target_package, _ = bazel_labels.split_label(target)
    label_package, _ = bazel_labels.split_label(label)
    return target_package != label_package and bazel_labels.is_same_test(target, label)


def apply_current_exclusions(run: RunResults) -> RunResults:
    """Return a copy of `run` with the current exclusions applied to each result that failed or ran no case."""
    policies = {id(node): Policy.load(run.build, node) for node in run.nodes or [run.node]}
    final_statuses = (Status.PASSED, Status.FLAKY, Status.SKIPPED)
    records = []
    for record in run.records:
        if record.status in final_statuses:
            records.append(record)
        else:
            policy = policies[id(run.get_node(record))]
            records.append(policy.apply_exclusions(record))
    return replace(run, records=records)


def create_skip_entries(patterns: Sequence[str], layer: str) -> list[Entry]:
    """Return an entry of `layer` that skips `patterns`, in a list that is empty if there are none."""
    reason = "Excluded by test_targets." if layer == "easyconfig" else "Excluded on the command line."
    table = {"id": layer.replace(" ", "-"), "targets": patterns, "reason": reason}
    return [Entry.parse(table, COMMON_ARCHITECTURE, layer, layer)] if patterns else []
