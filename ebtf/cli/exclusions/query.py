"""The read-only actions of `ebtf exclusions`: list, explain, export and lint."""

import argparse
import os
import platform
import reprlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ebtf.cli import ExitCode
from ebtf.cli.exclusions.text import format_entry, print_result, read_labels
from ebtf.core import labels
from ebtf.core.errors import EbtfError, suggest_closest_match
from ebtf.core.versions import parse_version
from ebtf.exclusions import Entry, Policy, conditions, render_entry, sharing, store
from ebtf.exclusions.entry import ARCHITECTURE_ALIASES, normalize_architecture
from ebtf.exclusions.explain import EntryMatch, explain_entries
from ebtf.exclusions.lint import LintProblem, TestInventory, find_lint_problems
from ebtf.exclusions.policy import create_skip_entries
from ebtf.host.node import Node
from ebtf.util.files import remove_tree
from ebtf.util.serialization import to_json_object


def list_entries(args: argparse.Namespace) -> ExitCode:
    """Print the entries that apply to `args.arch` and `args.tensorflow`, marking the targets that are overridden."""
    policy = Policy(store.load_entries(), _get_architecture(args), _create_version_facts(args.tensorflow))
    entry_objects = []
    lines = []
    for entry in dict.fromkeys(policy.entries):
        overriding_ids = _find_overriding_ids(policy, entry)
        entry_objects.append({**to_json_object(entry), "overruled": overriding_ids})
        lines.append(f"{format_entry(entry, overriding_ids)}\n")
    scope = f"{policy.arch}, TensorFlow {args.tensorflow}" if args.tensorflow else policy.arch
    lines.append(f"Entries for {scope}: {len(entry_objects)}")
    print_result(args, {"arch": policy.arch, "tensorflow": args.tensorflow, "entries": entry_objects}, lines)
    return ExitCode.SUCCESS


def _find_overriding_ids(policy: Policy, entry: Entry) -> dict[str, str]:
    """Return `{target: entry ID}` for the targets of `entry` for which another entry of `policy` takes precedence."""
    overriding_ids = {}
    for target in entry.targets:
        if overriding_entry := policy.find_overriding_entry(entry, target):
            overriding_ids[target] = overriding_entry.id
    return overriding_ids


def explain_tests(args: argparse.Namespace) -> ExitCode:
    """Print which entry applies to each of `args.labels`, and why the other matching entries do not."""
    requested_labels = read_labels(args.labels)
    inventory, facts = _load_test_inventory(args)
    skip_patterns = inventory.skip_patterns if inventory else ()
    arch = _get_architecture(args)
    if args.easyconfig:
        version, skip_patterns = _read_easyconfig(args.easyconfig, requested_labels)
        facts.update(_create_version_facts(version))
    facts.update(_create_version_facts(args.tensorflow))
    if args.module:
        facts["module"] = args.module
    if arch == platform.machine():
        facts["node"] = Node.detect()
    entries = create_skip_entries(skip_patterns, "easyconfig") + store.load_entries()
    policy = Policy(entries, arch, facts)

    test_objects = []
    lines = []
    for label in requested_labels:
        device = args.device or ("gpu" if label.endswith("gpu") else "cpu")
        exclusion = policy.resolve_exclusion(label, device)
        matches = explain_entries(policy, entries, label, device)
        note = _describe_missing_test(label, inventory)
        test_objects.append(
            {"label": label, "device": device, "exclusion": exclusion, "entries": matches, "note": note}
        )

        expectation = exclusion.expect if exclusion else "runs and must pass"
        if _has_undetermined_conditions(matches, {**facts, "device": device}):
            expectation += ", if the conditions below hold"
        lines.append(f"{label} on {arch}, {device}: {expectation}")
        if note:
            lines.append(note)
        lines += _format_matches(matches)
    print_result(args, {"arch": arch, "tests": test_objects}, lines)
    return ExitCode.SUCCESS


def _read_easyconfig(path: Path, requested_labels: list[str]) -> tuple[str, list[str]]:
    """Return the TensorFlow version of the easyconfig at `path`, and those of `requested_labels` that it excludes."""
    from ebtf.easybuild.driver import find_easyconfig
    from ebtf.exclusions.easyconfig import Easyconfig  # slow to import

    easyconfig = Easyconfig(find_easyconfig(path))
    candidates = [name for label in requested_labels for name in (label, labels.strip_device_suffix(label))]
    return easyconfig.version, [label for label in candidates if easyconfig.is_excluded(label)]


def _describe_missing_test(label: str, inventory: TestInventory | None) -> str:
    """Return a note if `label` names a single test that is not in `inventory`, and "" otherwise."""
    if not inventory or labels.is_pattern(label) or label in inventory.labels:
        return ""
    suggestion = inventory.suggest_replacement(label)
    return f"This label is not among the tests found in TensorFlow {inventory.version}.{suggestion}"


def _has_undetermined_conditions(matches: Sequence[EntryMatch], facts: conditions.Facts) -> bool:
    """Return whether an effective entry among `matches` has a condition that `facts` cannot evaluate."""
    return any(conditions.find_undetermined_keys(match.entry.when, facts) for match in matches if match.is_effective)


def _format_matches(matches: Sequence[EntryMatch]) -> list[str]:
    """Return one paragraph for each of `matches`, with the entry and why it applies or does not."""
    if not matches:
        return ["No entry matches this label."]
    return [f"\n{format_entry(match.entry)}\n  -> {match.explanation}" for match in matches]


def export_entries(args: argparse.Namespace) -> ExitCode:
    """Print the site's entries in `args.ids` (default: all) as TOML, with what each lacks to be shipped with ebtf."""
    exports = [sharing.sanitize_for_export(entry) for entry in _select_site_entries(args.ids, args.arch)]
    lines = [f"format = {store.FORMAT}"]
    for arch in dict.fromkeys(entry.arch for entry, _ in exports):
        lines.append(f"\n# For exclusions/{arch}.toml")
        for entry, missing_fields in exports:
            if entry.arch == arch:
                comment = f"# This needs {' and '.join(missing_fields)}.\n" if missing_fields else ""
                lines.append(f"\n{comment}{render_entry(entry).rstrip()}")
    entry_objects = [{**to_json_object(entry), "lacks": missing_fields} for entry, missing_fields in exports]
    print_result(args, {"entries": entry_objects}, lines)
    return ExitCode.SUCCESS


def _select_site_entries(requested_ids: list[str], arch: str | None) -> list[Entry]:
    """Return the site's entries, restricted to `requested_ids` and `arch` where given.

    Raise EbtfError if an ID does not exist or no entry is selected.
    """
    entries = [entry for entry in store.load_entries() if entry.layer == "site"]
    entries = [entry for entry in entries if entry.arch == normalize_architecture(arch or entry.arch)]
    valid_ids = {entry.id for entry in entries}
    for entry_id in requested_ids:
        if entry_id not in valid_ids:
            suggestion = suggest_closest_match(entry_id, valid_ids)
            raise EbtfError(f"The site's exclusion files have no entry {entry_id}.{suggestion}")
    if not entries:
        raise EbtfError(
            "The site's exclusion files have no entry to export. "
            f"Check --arch, and the directories in ${store.SITE_DIRECTORIES_VARIABLE}."
        )
    return [entry for entry in entries if not requested_ids or entry.id in requested_ids]


def lint_entries(args: argparse.Namespace) -> ExitCode:
    """Print the problems of the site's entries, or of all entries if `args.shipped`. Return FAILURE if any exist."""
    load_errors: list[EbtfError] = []
    entries = store.load_entries(load_errors.append)
    checked_entries = [entry for entry in entries if args.shipped or entry.layer == "site"]
    inventory, _ = _load_test_inventory(args)
    easyconfig_entries = create_skip_entries(inventory.skip_patterns if inventory else (), "easyconfig")
    problems = [LintProblem(kind="invalid", message=str(error)) for error in load_errors]
    problems += find_lint_problems(easyconfig_entries + entries, checked_entries, inventory)

    lines = []
    for problem in problems:
        location = f"{problem.file} ({problem.id}): " if problem.file else ""
        lines.append(f"{problem.kind}: {location}{problem.message}")
    lines.append(f"Entries examined: {len(checked_entries)}. Problems: {len(problems)}.")
    if not inventory:
        lines.append("Pass --source or --suite to check that the tests exist.")
    json_fields = {"examined": len(checked_entries), "labels_checked": bool(inventory), "findings": problems}
    print_result(args, json_fields, lines)
    return ExitCode.FAILURE if problems else ExitCode.SUCCESS


def _load_test_inventory(args: argparse.Namespace) -> tuple[TestInventory | None, conditions.Facts]:
    """Return the tests of `args.suite` or `args.source`, and the facts about that TensorFlow for evaluating conditions.

    Return `(None, {})` if neither option is set.
    """
    if args.suite:
        return _load_suite_inventory(args.suite)
    if args.source:
        return _query_source_inventory(args.source)
    return None, {}


def _load_suite_inventory(prefix: Path) -> tuple[TestInventory, conditions.Facts]:
    """Return the tests that were discovered for the installation in `prefix`, and the facts about its build."""
    from ebtf.suite.model import Suite  # slow to import

    suite = Suite.load(prefix)
    inventory = TestInventory(
        labels=suite.discovered_labels,
        scope=suite.search_patterns,
        version=suite.build.version,
        skip_patterns=suite.skip_patterns,
    )
    return inventory, conditions.get_build_facts(suite.build)


def _query_source_inventory(source_directory: Path) -> tuple[TestInventory, conditions.Facts]:
    """Return the tests that `bazel query` finds in `source_directory`, and its TensorFlow version as a fact."""
    from ebtf.core.source import SourceTree
    from ebtf.suite.discovery.source_tree import TestDiscovery  # slow to import

    source = SourceTree(source_directory)
    log_directory = Path(tempfile.mkdtemp(prefix="ebtf-"))
    log_path = log_directory / "query.log"
    discovery = TestDiscovery(source=source, bazel_executable="bazel", env=os.environ, log_path=log_path)
    test_labels = discovery.list_test_labels()
    remove_tree(log_directory)  # only on success: if Bazel fails, the error message refers to the log
    inventory = TestInventory(
        labels=test_labels, scope=["//tensorflow/..."], version=source.version, system_libs=source.system_libs
    )
    return inventory, _create_version_facts(source.version)


def _get_architecture(args: argparse.Namespace) -> str:
    """Return the canonical name of `args.arch`, or of this machine's architecture if it is not set."""
    if args.arch:
        return normalize_architecture(args.arch)
    machine = platform.machine()
    return ARCHITECTURE_ALIASES.get(machine, machine)


def _create_version_facts(version: str | None) -> conditions.Facts:
    """Return the facts that state the TensorFlow `version`, if given. Raise EbtfError if it is not a version number."""
    if not version:
        return {}
    if not parse_version(version):
        raise EbtfError(f"{reprlib.repr(version)} is not a version of TensorFlow. Use the form 2.4.0.")
    return {"tensorflow": version}
