"""Find exclusion entries that are ineffective, redundant or contradictory."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ebtf.core import labels, versions
from ebtf.core.errors import suggest_closest_match
from ebtf.exclusions import conditions
from ebtf.exclusions.entry import COMMON_ARCHITECTURE, Entry
from ebtf.exclusions.policy import Policy
from ebtf.util.serialization import json_keys

_MAX_SUGGESTIONS = 100  # fuzzy matching is slow, and this many hints fill a screen


@json_keys(kind="kind", message="message", file="file", id="id", target="target")
@dataclass(kw_only=True)
class LintProblem:
    """One problem with an entry or an exclusion file."""

    kind: str  # invalid, misspelt, contradictory, shadowed, stale or partial
    message: str
    file: str = ""
    id: str = ""
    target: str = ""


@dataclass
class TestInventory:
    """The test labels of one TensorFlow release, from its source tree or a stored test suite."""

    labels: Collection[str]
    scope: Sequence[str]  # the patterns that were searched
    version: str
    system_libs: Collection[str] = ()  # the valid names, where they are known
    skip_patterns: Sequence[str] = ()  # the negative test_targets of its easyconfig

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The labels by the stem of their name, and the names by package."""
        by_name = defaultdict(list)
        by_package = defaultdict(list)
        for label in self.labels:
            package, name = labels.split_label(label)
            by_name[labels.strip_device_suffix(name)].append(label)
            by_package[package].append(name)
        return by_name, by_package

    def suggest_replacement(self, target: str, match_fuzzily: bool = True) -> str:
        """Return a sentence that suggests a label for the missing `target`, or "".

        Similar names are considered only if `match_fuzzily` is true.
        """
        by_name, by_package = self._index
        package, name = labels.split_label(target)
        namesakes = by_name.get(labels.strip_device_suffix(name), [])
        candidates = [label for label in namesakes if labels.split_label(label)[0] == package] or namesakes
        if candidates:
            return f" It may now be {' or '.join(sorted(candidates)[:4])}."
        if not match_fuzzily:
            return ""
        if package in by_package:
            return suggest_closest_match(name, by_package[package])
        return suggest_closest_match(package.removesuffix("/..."), by_package)


def find_lint_problems(
    entries: Sequence[Entry], checked_entries: Sequence[Entry], tests: TestInventory | None = None
) -> list[LintProblem]:
    """Return the problems of `checked_entries` among all `entries`, for any architecture and, if given, for `tests`."""
    facts = {"tensorflow": tests.version} if tests else {}
    policies = {arch: Policy(entries, arch, facts) for arch in dict.fromkeys(entry.arch for entry in entries)}
    problems = [problem for entry in checked_entries for problem in _check_entry(entry)]
    applicable_entries = [entry for entry in checked_entries if not conditions.find_unmet_keys(entry.when, facts)]
    for entry in applicable_entries:
        related_policies = list(policies.values()) if entry.arch == COMMON_ARCHITECTURE else [policies[entry.arch]]
        for target in entry.targets:
            problems += _check_precedence(entry, target, policies[entry.arch], related_policies)
    if tests and applicable_entries:
        problems += _check_against_inventory(tests, applicable_entries, policies)
    return problems


def _create_problem(kind: str, entry: Entry, message: str, target: str = "") -> LintProblem:
    return LintProblem(kind=kind, message=message, file=entry.origin, id=entry.id, target=target)


def _check_entry(entry: Entry) -> Iterator[LintProblem]:
    """Yield the impossible conditions and misspelled labels of `entry`."""
    for key in ("tensorflow", "cuda", "gpu_capability", "cores"):
        for text in filter(versions.is_empty_range, entry.when.get(key, ())):
            remedy = 'A comma means "and"; for "or", write a list of ranges.'
            yield _create_problem("contradictory", entry, f"No version matches when.{key} {text!r}. {remedy}")
    for feature in sorted({*entry.when.get("cpu_has", ())} & {*entry.when.get("cpu_lacks", ())}):
        yield _create_problem(
            "contradictory", entry, f"No CPU both has and lacks {feature}. Remove one of the conditions."
        )
    for target in entry.targets:
        top_package = labels.split_label(target)[0].partition("/")[0]
        if top_package in ("tensorflow", "verify"):
            continue
        if hint := suggest_closest_match(top_package.lower(), ["tensorflow"]):
            yield _create_problem("misspelt", entry, f"{target} starts with {top_package!r}.{hint}", target)


def _check_precedence(
    entry: Entry, target: str, policy: Policy, related_policies: list[Policy]
) -> Iterator[LintProblem]:
    """Yield a problem if `target` of `entry` is overridden, redundant, or a "pass" that overrides nothing."""
    higher_entries, lower_entries = policy.partition_by_precedence(entry, target)
    if higher_entries and (winner := policy.find_overriding_entry(entry, target)):
        is_conflict = winner.origin == entry.origin and winner.expect != entry.expect
        message = (
            f'{target} is "{entry.expect}" here, but {winner} always overrides it with "{winner.expect}". Remove one.'
        )
        yield _create_problem("contradictory" if is_conflict else "shadowed", entry, message, target)
    elif entry.expect == "pass":
        if not labels.is_pattern(target) and not _is_excluded_anywhere(target, related_policies):
            message = f"No entry excludes {target}, so this `pass` entry has no effect. Remove it."
            yield _create_problem("stale", entry, message, target)
    elif lower_entries and (target not in lower_entries[0].targets or lower_entries[0].when != entry.when):
        broader_entry = lower_entries[0]
        if (broader_entry.layer, broader_entry.expect, broader_entry.cases) == (entry.layer, entry.expect, entry.cases):
            yield _create_problem("shadowed", entry, f"{broader_entry} already covers {target}. Remove one.", target)


def _is_excluded_anywhere(target: str, policies: list[Policy]) -> bool:
    """Return whether one of `policies` excludes `target`, or its _cpu or _gpu variant."""
    for policy in policies:
        for name in (target, f"{target}_cpu", f"{target}_gpu"):
            for device in conditions.DEVICES:
                if any(entry.expect != "pass" for entry in policy.get_matching_entries(name, device)):
                    return True
    return False


def _check_against_inventory(
    tests: TestInventory, entries: list[Entry], policies: dict[str, Policy]
) -> Iterator[LintProblem]:
    """Yield the missing tests, unknown libraries and unexcluded _gpu variants of `entries`, according to `tests`."""
    # A label exists or not whatever the architecture, so one search serves them all.
    unmatched = next(iter(policies.values())).find_unmatched_targets(entries, tests.labels, tests.scope)
    for index, (target, entry) in enumerate(unmatched):
        remedy = (
            tests.suggest_replacement(target, index < _MAX_SUGGESTIONS)
            or " Remove it, or limit it with when.tensorflow."
        )
        yield _create_problem(
            "stale", entry, f"{target} matches no test of TensorFlow {tests.version}.{remedy}", target
        )
    existing_labels = set(tests.labels)
    for entry in entries:
        for name in entry.when.get("system_libs", ()):
            if tests.system_libs and name not in tests.system_libs:
                hint = suggest_closest_match(name, tests.system_libs)
                yield _create_problem(
                    "misspelt", entry, f"TensorFlow {tests.version} has no system library {name!r}.{hint}"
                )
        if entry.expect == "pass" or "device" in entry.when:
            continue
        for target in entry.targets:
            if target not in existing_labels:
                continue
            gpu_label = f"{labels.strip_device_suffix(target)}_gpu"
            if gpu_label in existing_labels and not policies[entry.arch].get_matching_entries(gpu_label, "gpu"):
                remedy = 'Add it, or set when.device = "cpu".'
                yield _create_problem(
                    "partial", entry, f"{target} is excluded, but {gpu_label} is not. {remedy}", target
                )
