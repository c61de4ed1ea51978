"""Atomic writes, directory removal, and JSON files with a format version."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ebtf.core.errors import EbtfError
from ebtf.util.serialization import (
    SchemaError,
    decode_json,
    encode_json,
    from_json_value,
    report_damaged_file,
    to_json_object,
)

WORKER_DIRECTORY = Path(__file__).resolve().parents[1] / "worker"  # code that runs in the tested Python


def write_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` so that readers see the old or the new content, even after a crash or on a full disk."""
    with prepare_atomic_write(path.resolve(), text) as commit_write:
        commit_write()


@contextlib.contextmanager
def prepare_atomic_write(path: Path, text: str) -> Iterator[Callable[[], object]]:
    """Write `text` to a temporary file, and yield a function that renames it to `path`, replacing a symlink there."""
    # Modules tools ignore a file whose name ends with ~.
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}~")
    try:
        with temporary_path.open("w", encoding="utf-8", newline="") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        yield lambda: temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 checksum of the file at `path`, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def remove_tree(path: Path) -> None:
    """Delete the directory `path` if it exists, even if parts are read-only, as in Bazel's output."""
    if not path.is_dir():
        return
    _make_writable(path)
    for parent, subdirectory_names, _ in os.walk(path):
        for name in subdirectory_names:
            _make_writable(Path(parent, name))
    shutil.rmtree(path)


def _make_writable(directory: Path) -> None:
    if not directory.is_symlink() and not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
        directory.chmod(0o700)


def move_to_trash(directory: Path, trash_path: Path) -> None:
    """Rename `directory` to `trash_path` plus a random suffix, then delete as much of it as permissions allow.

    The rename frees the name immediately, even if another user owns the directory.
    """
    if directory.exists():
        renamed_directory = directory.rename(f"{trash_path}-{os.urandom(4).hex()}")
        with contextlib.suppress(OSError):
            remove_tree(renamed_directory)


def save_json(path: Path, version: int, content: object) -> None:
    """Write `content`, a dict or an instance of a class with `@json_keys`, atomically and with its format `version`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    members = content if isinstance(content, dict) else to_json_object(content)
    write_atomically(path, encode_json({"format": version, **members}) + "\n")


def load_json[T](
    path: Path, version: int, description: str, cls: type[T], migrate: Callable[[dict[str, Any]], None] | None = None
) -> T:
    """Read the file that `save_json` wrote at `path`, in format `version` or an earlier one, as an instance of `cls`.

    `migrate` first edits the parsed object in place to match the keys of `cls`. `description` names the expected
    content in the error for a damaged file.
    """
    with report_damaged_file(path, description):
        content = decode_json(dict[str, Any], path.read_bytes())
        stored_version = content.pop("format", None)
        if type(stored_version) is not int or stored_version < 1:
            raise SchemaError("the key 'format' must be a positive integer")
        if stored_version > version:
            raise EbtfError(
                f"{path} has format {stored_version}, but this release reads only formats up to {version}. "
                "Upgrade easybuild-tensorflow."
            )
        if migrate:
            migrate(content)
        return from_json_value(cls, content)
