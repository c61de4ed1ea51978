"""The actions of `ebtf exclusions` that edit the site's exclusion files: add, import and remove."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ebtf.cli import ExitCode
from ebtf.cli.exclusions.text import format_entry, print_result, read_labels
from ebtf.core import labels
from ebtf.core.errors import EbtfError, suggest_closest_match
from ebtf.exclusions import Entry, conditions, edit, sharing, store
from ebtf.exclusions.entry import COMMON_ARCHITECTURE, normalize_architecture
from ebtf.exclusions.lint import find_lint_problems

MAX_SUGGESTION_CANDIDATES = 2000  # fuzzy matching is slow


def add_entry(args: argparse.Namespace) -> ExitCode:
    """Add the entry that `args` describes to the site's exclusion files."""
    condition_arguments = list(args.when)
    if args.tensorflow:
        condition_arguments.append(f"tensorflow={args.tensorflow}")
    when = conditions.parse_condition_arguments(condition_arguments)
    entry = Entry.create(
        read_labels(args.labels),
        args.reason,
        args.arch,
        expect=args.expect,
        cases=args.case,
        when=when,
        link=args.link,
        id=args.id,
    )
    _save_and_print_entries(args, [entry])
    return ExitCode.SUCCESS


def import_files(args: argparse.Namespace) -> ExitCode:
    """Add the entries of the exclusion files in `args.files`, and the negative `test_targets` of its easyconfigs.

    Return FAILURE if a target of an easyconfig could not be imported.
    """
    from ebtf.easybuild.driver import find_easyconfig
    from ebtf.exclusions.easyconfig import Easyconfig  # slow to import

    arch = args.arch and normalize_architecture(args.arch)
    entries = []
    warnings = []
    for path in args.files:
        if path.suffix.lower() == ".toml":
            if args.tensorflow:
                raise EbtfError(
                    f"--tensorflow applies only to easyconfigs: the entries in {path} specify their own versions. "
                    "Omit the option."
                )
            entries += sharing.read_exclusion_file(path, arch)
        else:
            easyconfig = Easyconfig(find_easyconfig(path))
            entries += easyconfig.create_entries(arch or COMMON_ARCHITECTURE, args.tensorflow)
            warnings += [f"Not imported: {warning}" for warning in easyconfig.import_warnings]
    entries, conflict_notes = _remove_conflicting_skips(entries)
    _save_and_print_entries(args, entries, [*conflict_notes, *warnings])
    return ExitCode.FAILURE if warnings else ExitCode.SUCCESS


def _remove_conflicting_skips(entries: list[Entry]) -> tuple[list[Entry], list[str]]:
    """Remove the targets from `entries` that would skip a test which currently runs under an existing entry.

    Return the entries that still have a target, and notes that list the removed targets.
    """
    existing_entries = store.load_entries(lambda _error: None)
    remaining_entries = []
    notes = []
    for entry in entries:
        conflicts = sharing.find_conflicting_skips(entry, existing_entries)
        for target, existing_entry in conflicts.items():
            notes.append(f'Not skipped: {target} runs under {existing_entry.id} ("{existing_entry.expect}").')
        if targets := [target for target in entry.targets if target not in conflicts]:
            remaining_entries.append(replace(entry, targets=targets))
    if notes:
        notes.append("To skip these tests anyway, use `ebtf exclusions add`.")
    return remaining_entries, notes


def _save_and_print_entries(args: argparse.Namespace, entries: list[Entry], notes: Sequence[str] = ()) -> None:
    """Add `entries` to the site's exclusion files unless `args.dry_run` is set. Print them, followed by `notes`."""
    if not entries:
        lines = ["Found nothing to import."]
    elif args.dry_run:
        lines = [edit.render_entry(entry) for entry in entries]
    else:
        entries = edit.add_entries(*entries)
        lines = [f"Added {format_entry(entry)}" for entry in entries]
        lines = lines or ["Nothing to add: an equivalent entry already exists."]
        notes = [*notes, *_lint_added_entries(entries)]
    print_result(args, {"added": entries, "notes": list(notes)}, [*lines, *notes])


def _lint_added_entries(added_entries: list[Entry]) -> list[str]:
    """Reload the exclusion files. Return a note for each load error and each lint problem of `added_entries`."""
    load_errors: list[EbtfError] = []
    stored_entries = store.load_entries(load_errors.append)
    added_keys = {(entry.origin, entry.id) for entry in added_entries}
    checked_entries = [entry for entry in stored_entries if (entry.origin, entry.id) in added_keys]
    messages = [str(error) for error in load_errors]
    messages += [problem.message for problem in find_lint_problems(stored_entries, checked_entries)]
    return [f"Note: {message}" for message in messages]


def remove_entries(args: argparse.Namespace) -> ExitCode:
    """Remove the entries and targets in `args.names` from the first site directory.

    Raise EbtfError, and remove nothing, if that directory does not contain one of them.
    """
    entries = store.load_entries()
    names = _parse_names(args.names, entry_ids={entry.id for entry in entries})
    editable_directories = store.get_site_directories()[:1]
    editable_entries = [entry for entry in entries if Path(entry.origin).parent in editable_directories]
    valid_names = set()
    for entry in editable_entries:
        if entry.arch == normalize_architecture(args.arch or entry.arch):
            valid_names.update([entry.id, *entry.targets])
    for name in names:
        if name not in valid_names:
            raise EbtfError(_explain_unremovable_name(name, entries, valid_names))

    removed_entries = edit.remove_entries(names, args.arch)
    lines = [f"Removed {format_entry(entry)}" for entry in removed_entries]
    print_result(args, {"removed": removed_entries}, lines)
    return ExitCode.SUCCESS


def _parse_names(arguments: list[str], entry_ids: set[str]) -> list[str]:
    """Return the IDs and normalized labels in `arguments`. One of `entry_ids` is never interpreted as anything else.

    Tokens such as FAILED, which are part of a line pasted from Bazel's test summary, are ignored.
    """
    tokens = [
        argument.strip()
        for argument in arguments
        if argument in entry_ids or not labels.SUMMARY_TOKEN.fullmatch(argument)
    ]
    names = []
    for token in tokens or arguments:
        is_label = "/" in token and token not in entry_ids
        names += read_labels([token]) if is_label else [token]
    return names


def _explain_unremovable_name(name: str, entries: list[Entry], valid_names: set[str]) -> str:
    """Return the error message for `name`, a label or ID that is not among the removable `valid_names`.

    If one of `entries` covers it, the message gives the command that overrides that entry.
    """
    enclosing_patterns = set(labels.list_enclosing_patterns(name)) if name.startswith("//") else set()
    for entry in entries:
        covers_name = entry.id == name or enclosing_patterns.intersection(entry.targets)
        if covers_name and entry.expect != "pass":
            targets = name if enclosing_patterns else " ".join(entry.targets)
            return (
                f"{name} has no entry of its own in the editable exclusion files; it comes from {entry}. "
                f"To override that entry: ebtf exclusions add {targets} --expect pass --arch {entry.arch} --reason TEXT"
            )
    suggestion = suggest_closest_match(name, sorted(valid_names)[:MAX_SUGGESTION_CANDIDATES])
    return f"No entry has the ID or target {name}.{suggestion}"
