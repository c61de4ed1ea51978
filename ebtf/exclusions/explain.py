"""Explain which entry applies to a test, and why the others do not."""

from collections.abc import Sequence
from dataclasses import dataclass

from ebtf.exclusions import conditions
from ebtf.exclusions.entry import Entry
from ebtf.exclusions.policy import SUITES_SINCE, Policy
from ebtf.util.serialization import json_keys


@json_keys(entry="entry", is_effective="decides", explanation="why")
@dataclass
class EntryMatch:
    """Whether `entry` is the one that applies to a test, with an explanation."""

    entry: Entry
    is_effective: bool
    explanation: str


def explain_entries(policy: Policy, entries: Sequence[Entry], label: str, device: str) -> list[EntryMatch]:
    """Return a match for each of `entries` that names the test `label`, the effective ones for `device` first."""
    patterns = policy.get_matching_patterns(label)
    related_targets = {*patterns, label.removesuffix("_gpu")}
    matching_entries = policy.get_matching_entries(label, device)
    effective_entries = policy.get_effective_entries(label, device)
    facts = {**policy.facts, "device": device}

    def format_keys(entry: Entry, keys: list[str]) -> str:
        return conditions.format_conditions({key: entry.when[key] for key in keys})

    def get_distance(entry: Entry) -> int:
        """Return how specific the closest target of `entry` is: 0 for the label itself."""
        return min((patterns.index(target) for target in entry.targets if target in patterns), default=len(patterns))

    def explain_entry(entry: Entry) -> str:
        if entry in effective_entries:
            undetermined_keys = conditions.find_undetermined_keys(entry.when, facts)
            return f"applies if: {format_keys(entry, undetermined_keys)}" if undetermined_keys else "applies"
        if not policy.matches_architecture(entry):
            return f"is for {entry.arch}"
        if unmet_keys := conditions.find_unmet_keys(entry.when, facts):
            return f"requires: {format_keys(entry, unmet_keys)}"
        if entry not in matching_entries:
            return f"names {label[:-4]}, which includes this test only from TensorFlow {SUITES_SINCE} on"
        winner = matching_entries[0]
        if winner.cases and entry.cases:
            return f"is overridden by {next(other.id for other in matching_entries if other.expect == 'pass')}"
        if get_distance(entry) == len(patterns):
            return f"is overridden by {winner.id}, because it names this test in another package"
        if winner.layer != entry.layer:
            return f"is overridden by {winner.id}, whose layer ({winner.layer}) takes precedence"
        if get_distance(winner) != get_distance(entry):
            return f"is overridden by {winner.id}, whose target is more specific"
        tiebreak = "`expect`" if winner.origin == entry.origin else "file"
        return f"is overridden by {winner.id}, whose {tiebreak} takes precedence"

    related_entries = [entry for entry in entries if related_targets.intersection(entry.targets)]
    ordered_entries = dict.fromkeys([*effective_entries, *matching_entries, *related_entries])
    return [EntryMatch(entry, entry in effective_entries, explain_entry(entry)) for entry in ordered_entries]
