"""Find the test targets of an easyconfig, and the exclusions, that moved or vanished in the new release."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ebtf.core import labels
from ebtf.core.errors import EbtfError
from ebtf.core.source import SourceTree
from ebtf.core.versions import is_in_ranges
from ebtf.exclusions import conditions, store
from ebtf.exclusions.entry import COMMON_ARCHITECTURE, Entry
from ebtf.exclusions.lint import TestInventory
from ebtf.exclusions.policy import Policy
from ebtf.suite.discovery.source_tree import TestDiscovery
from ebtf.upgrade.context import UpgradeContext

SCOPE = "//tensorflow/..."
_RULE_NAME = re.compile(r'\bname\s*=\s*"([^"\s:]+)"')
_TEST_SOURCE = re.compile(r'"([\w/]+_test)\.cc"')  # tf_cc_tests defines a test for each of its sources


def compare_targets(context: UpgradeContext, bazel: str | None, log_path: Path) -> None:
    """Record the missing test targets and exclusions. `bazel`, if given, lists the tests and logs to `log_path`."""
    entries = store.load_entries()
    patterns = {text: pattern for text in context.values.test_targets if (pattern := _parse_pattern(text))}
    referenced_labels = [*patterns.values(), *(target for entry in entries for target in entry.targets)]
    rule_labels = set(_iter_declared_labels(context.unpatched_source))
    if bazel:
        discovery = TestDiscovery(
            source=context.unpatched_source, bazel_executable=bazel, env=os.environ, log_path=log_path
        )
        test_labels = set(discovery.list_test_labels())
    else:
        generated_labels = {label for label in referenced_labels if _may_be_generated(context, label, rule_labels)}
        test_labels = rule_labels | generated_labels
    inventory = TestInventory(labels=test_labels, scope=[SCOPE], version=context.values.version)
    existing_patterns = {item for label in rule_labels | test_labels for item in labels.iter_matching_patterns(label)}
    missing_count = 0
    for text, pattern in patterns.items():
        if pattern not in existing_patterns:
            missing_count += 1
            status, message = _describe_missing_target(context, inventory, pattern)
            context.add_decision("test targets", text, status, message, context.draft.find_string(text))
    if patterns and not missing_count:
        context.add_note("test targets", "test_targets", "exists", f"All {len(patterns)} targets exist.")
    _compare_exclusions(context, entries, inventory)


def _compare_exclusions(context: UpgradeContext, entries: list[Entry], inventory: TestInventory) -> None:
    """Record the `entries` of the old release that do not cover the new one, or whose tests `inventory` lacks."""
    old_facts = {"tensorflow": context.old_values.version}
    old_entries = [entry for entry in entries if not conditions.find_unmet_keys(entry.when, old_facts)]
    policy = Policy([], COMMON_ARCHITECTURE, {"tensorflow": inventory.version})
    for target, entry in policy.find_unmatched_targets(old_entries, inventory.labels, inventory.scope):
        status, message = _describe_missing_target(context, inventory, target)
        context.add_note("exclusions", target, status, f"{message} The entry is {entry}.")
    for entry in old_entries:
        if "tensorflow" in entry.when and not is_in_ranges(entry.when["tensorflow"], inventory.version):
            version_ranges = " or ".join(entry.when["tensorflow"])
            message = (
                f"It applies only to {version_ranges}. If its tests still fail, extend it. It is in {entry.origin}."
            )
            context.add_note("exclusions", entry.id, "expired", message)


def _describe_missing_target(context: UpgradeContext, inventory: TestInventory, target: str) -> tuple[str, str]:
    """Return the status and the message for `target`, which is not in `inventory`."""
    suggestion = "" if labels.is_pattern(target) else inventory.suggest_replacement(target, match_fuzzily=False)
    return "moved" if suggestion else "vanished", f"{context.release_name} has no such target.{suggestion}"


def _parse_pattern(text: str) -> str:
    """Return the item `text` of test_targets as a normalized pattern, or "" if it is not within `SCOPE`."""
    try:
        pattern = labels.normalize_label(text.removeprefix("-"))
    except EbtfError:
        return ""
    return pattern if SCOPE in labels.list_enclosing_patterns(pattern) else ""


def _iter_declared_labels(source: SourceTree) -> Iterator[str]:
    """Yield the labels whose names are literals in the BUILD files of `source`, within `SCOPE`."""
    for directory, _, filenames in (source.root / "tensorflow").walk():
        package = directory.relative_to(source.root)
        for filename in {"BUILD", "BUILD.bazel"}.intersection(filenames):
            code = source.read_code(str(package / filename))
            for name in [*_RULE_NAME.findall(code), *(path.replace("/", "_") for path in _TEST_SOURCE.findall(code))]:
                yield f"//{package}:{name}"


def _may_be_generated(context: UpgradeContext, label: str, declared_labels: Collection[str]) -> bool:
    """Return whether a macro may derive `label` from one of `declared_labels`, or from a file of `context.source`.

    The macros append suffixes such as _cpu, _gpu and _2gpu to a test's name, and lit appends .test to a file's.
    """
    if labels.is_pattern(label):
        return False
    stem, separator, _ = label.rpartition("_test_")
    if labels.strip_device_suffix(label) in declared_labels or (separator and f"{stem}_test" in declared_labels):
        return True
    return label.endswith(".test") and labels.get_file_path(label.removesuffix(".test")) in context.source_paths
