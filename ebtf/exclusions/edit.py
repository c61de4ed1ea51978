"""Edit the site's exclusion files. Only the affected entry is rewritten; all other bytes are preserved."""

import fcntl
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebtf.core import labels
from ebtf.core.errors import EbtfError
from ebtf.exclusions import store
from ebtf.exclusions.entry import COMMON_ARCHITECTURE, Entry, normalize_architecture
from ebtf.util.files import write_atomically
from ebtf.util.names import make_unique_name

_HEADER = re.compile(r"""[ \t]*\[\[[ \t]*["']?test["']?[ \t]*\]\][ \t]*(#.*)?\s*""")


def render_entry(entry: Entry) -> str:
    """Return `entry` as the TOML text of a [[test]] table."""
    import tomlkit  # slow to import, and only edits need it

    def format_value(value: Any) -> str:
        item = tomlkit.item(value)
        if isinstance(value, list) and len(item.as_string()) > 100:
            return item.multiline(True).as_string()
        return item.as_string()

    values = {key: getattr(entry, key) for key in ("id", "targets", "expect", "cases", "reason", "link")}
    lines = [f"{key} = {format_value(value)}" for key, value in values.items() if value]
    for key, value in entry.when.items():
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        lines.append(f"when.{key} = {format_value(value)}")
    return "\n".join(["[[test]]", *lines, ""])


def add_entries(*entries: Entry) -> list[Entry]:
    """Append `entries` to the first site directory. Return them as stored, without targets that were present."""
    added = []
    with _lock_site_directory() as directory:
        arch_by_path = store.find_exclusion_files(directory)
        for arch in dict.fromkeys(entry.arch for entry in entries):
            path = next((path for path in arch_by_path if arch_by_path[path] == arch), directory / f"{arch}.toml")
            added += _append_entries(path, arch, [entry for entry in entries if entry.arch == arch])
    return added


def preview_added_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Return all entries as they would be after `add_entries(*entries)`, in their order of precedence."""
    directory = next(iter(store.get_site_directories()), Path("site"))
    arch_by_path = store.find_exclusion_files(directory) if directory.is_dir() else {}
    files = {arch: path for path, arch in arch_by_path.items()}
    new_entries = []
    for entry in entries:
        path = files.get(entry.arch, directory / f"{entry.arch}.toml")
        new_entries.append(replace(entry, origin=str(path)))
    edited_entries = [entry for entry in store.load_entries() if Path(entry.origin).parent == directory]
    other_entries = [entry for entry in store.load_entries() if Path(entry.origin).parent != directory]
    return [
        *sorted([*edited_entries, *new_entries], key=lambda entry: entry.arch == COMMON_ARCHITECTURE),
        *other_entries,
    ]


def remove_entries(names: Collection[str], arch: str | None = None) -> list[Entry]:
    """Remove the entries and targets in `names` from the first site directory, and return what was removed.

    A name is an id or a label. If `arch` is given, only the file for that architecture is edited.
    """
    arch = arch and normalize_architecture(arch)
    removed = []
    texts = {}
    with _lock_site_directory() as directory:
        for path, file_arch in store.find_exclusion_files(directory).items():
            if not arch or arch == file_arch:
                texts[path], file_entries = _remove_from_text(path, file_arch, names)
                removed += file_entries
        for name in names:
            matches = [str(entry) for entry in removed if entry.id == name]
            if len(matches) > 1:
                raise EbtfError(f"{name!r} is the id of {' and '.join(matches)}. Pass --arch, or a label.")
        for path in dict.fromkeys(Path(entry.origin) for entry in removed):
            _write_exclusion_file(path, texts[path])
    return removed


@contextmanager
def _lock_site_directory() -> Iterator[Path]:
    """Lock the first site directory against other editors, and yield it."""
    directories = store.get_site_directories()
    if not directories:
        raise EbtfError(f"No site directory is set. Run: export {store.SITE_DIRECTORIES_VARIABLE}=/path/to/exclusions")
    lock = directories[0] / ".lock"
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        # NFS locks only a file that is open for writing, and every maintainer must be able to open this one.
        create_flag = 0 if lock.exists() else os.O_CREAT
        descriptor = os.open(lock, os.O_RDWR | os.O_NOFOLLOW | create_flag, 0o666)
    except OSError as error:
        raise EbtfError(
            f"Cannot edit {lock.parent}: {error}. Put a writable directory first in ${store.SITE_DIRECTORIES_VARIABLE}."
        ) from None
    with os.fdopen(descriptor, "r+") as stream:
        if os.fstat(descriptor).st_uid == os.geteuid():
            os.fchmod(descriptor, _get_shared_mode(lock))
        fcntl.flock(stream, fcntl.LOCK_EX)
        yield lock.parent


def _get_shared_mode(path: Path) -> int:
    """Return a mode for `path` that grants the same access as its directory, regardless of the umask."""
    return path.parent.stat().st_mode & 0o664


def _write_exclusion_file(path: Path, text: str) -> None:
    try:
        is_new = not path.exists()
        write_atomically(path, text)
        if is_new:
            path.chmod(_get_shared_mode(path))
    except OSError as error:
        raise EbtfError(f"Cannot write {path}: {error.strerror}. It is unchanged.") from None


def _get_effect(entry: Entry) -> str:
    """Return a comparable value for the effect of `entry` on its targets."""
    return repr((entry.expect, sorted(entry.cases), sorted(entry.when.items())))


def _append_entries(path: Path, arch: str, entries: list[Entry]) -> list[Entry]:
    """Append the new targets of `entries` to the file `path`, under unique ids. Return the entries as stored."""
    text = store.read_text(path) if path.exists() else ""
    existing_entries = store.parse_entries(text, path, arch)
    ids = {entry.id for entry in existing_entries}
    existing_effects: set[tuple[str, str]] = set()
    for entry in existing_entries:
        effect = _get_effect(entry)
        existing_effects.update((target, effect) for target in entry.targets)
    added = []
    for entry in entries:
        targets = [target for target in entry.targets if (target, _get_effect(entry)) not in existing_effects]
        if targets:
            name = make_unique_name(entry.id, ids.__contains__)
            added.append(replace(entry, id=name, targets=targets, origin=str(path)))
            ids.add(name)
            existing_effects.update((target, _get_effect(entry)) for target in targets)
    if added:
        tail = "\n" if text and not text.endswith("\n") else ""
        if not re.search(r"(?m)^\ufeff?[ \t]*[^#\s\ufeff]", text):  # nothing but comments so far
            tail += f"format = {store.FORMAT}\n"
        tail += "".join(f"\n{render_entry(entry)}" for entry in added)
        text += tail.replace("\n", "\r\n") if "\r\n" in text else tail
        _check_entry_count(text, path, len(existing_entries) + len(added))
        _write_exclusion_file(path, text)
    return added


def _remove_from_text(path: Path, arch: str, names: Collection[str]) -> tuple[str, list[Entry]]:
    """Return the text of the file `path` without the entries and targets in `names`, and what was removed."""
    text = store.read_text(path)
    entries = store.parse_entries(text, path, arch)
    removals = []  # for each entry, the targets to remove
    for entry in entries:
        removals.append([target for target in entry.targets if entry.id in names or target in names])
    if not any(removals):
        return text, []
    head, *blocks = _split_blocks(text)
    if len(blocks) != len(entries):
        raise _create_unsupported_layout_error(path)
    remaining_blocks = []
    for block, entry, removed_targets in zip(blocks, entries, removals, strict=True):
        if removed_targets == entry.targets:
            remaining_blocks.append(_get_detached_comments(block))
        elif removed_targets:
            remaining_blocks.append(_remove_targets(block, removed_targets))
        else:
            remaining_blocks.append(block)
    text = head + "".join(remaining_blocks)
    _check_entry_count(
        text,
        path,
        sum(removed_targets != entry.targets for entry, removed_targets in zip(entries, removals, strict=True)),
    )
    return text, [
        replace(entry, targets=removed_targets)
        for entry, removed_targets in zip(entries, removals, strict=True)
        if removed_targets
    ]


def _split_blocks(text: str) -> list[str]:
    """Split `text` into its header and its entries, each with its adjacent comments and the empty line above."""
    lines = re.findall(r".*\n|.+", text)
    starts = []
    for start, line in enumerate(lines):
        if _HEADER.fullmatch(line):
            while lines[start - 1].lstrip().startswith("#"):
                start -= 1
            starts.append(start if lines[start - 1].strip() else start - 1)
    return ["".join(lines[start:end]) for start, end in zip([0, *starts], [*starts, len(lines)], strict=True)]


def _get_detached_comments(block: str) -> str:
    """Return the comments at the end of `block` that follow an empty line. They belong to no entry."""
    match = re.search(r"(?m)^[ \t\r]*\n[ \t]*#.*(?:\n[ \t\r]*(?:#.*)?)*\Z", block)
    return match[0] if match else ""


def _remove_targets(block: str, removed_targets: list[str]) -> str:
    """Return the entry text `block` without `removed_targets`. tomlkit is too slow to parse a whole long file."""
    import tomlkit

    document: Any = tomlkit.parse(block)
    table = document["test"][0]
    key = next(key for key in table if key.strip().lower() == "targets")
    if isinstance(table[key], str):
        table[key] = [table[key]]
    targets = table[key]
    for index in reversed(range(len(targets))):
        item_labels = labels.extract_labels(str(targets[index]))
        remaining_labels = [label for label in item_labels if label not in removed_targets]
        if not remaining_labels:
            del targets[index]
        elif remaining_labels != item_labels:
            targets[index] = " ".join(remaining_labels)
    return document.as_string()


def _check_entry_count(text: str, path: Path, expected: int) -> None:
    """Raise `EbtfError` unless `text`, the new content of `path`, is valid and has `expected` entries.

    TOML has layouts that removing and appending lines would damage, such as test = [{...}].
    """
    try:
        if len(store.parse_tables(text, path)) == expected:
            return
    except EbtfError:
        pass
    raise _create_unsupported_layout_error(path)


def _create_unsupported_layout_error(path: Path) -> EbtfError:
    return EbtfError(
        f"{path} is unchanged: it can be edited only if a line [[test]] starts each entry. Edit it by hand."
    )
