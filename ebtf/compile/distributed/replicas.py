"""Replicate node-local directories of the main build on a task's node, at the paths that the compile commands use."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.util.files import compute_sha256, remove_tree

LOCK_FILE = ".ebtf-replica.lock"  # exists only in a replica, and never in a directory of the main build


@contextlib.contextmanager
def replicate_directory(source_directory: Path, target_path: Path) -> Iterator[None]:
    """Copy `source_directory` to `target_path`, unless that exists, and hold a shared lock on it during the block.

    The last task to release the lock deletes the replica. Raise EbtfError if `target_path` belongs to another build.
    """
    _remove_unused_replica(target_path)  # a killed task leaves one behind
    missing_parents = [parent for parent in target_path.parents if not parent.exists()]
    try:
        with contextlib.ExitStack() as lock_stack:
            while not _lock_replica(target_path, lock_stack):
                _create_replica(source_directory, target_path)
            has_other_owner = target_path.stat().st_uid != os.geteuid()
            expected_executables = _hash_executables(source_directory)
            if has_other_owner or (expected_executables and _hash_executables(target_path) != expected_executables):
                raise EbtfError(
                    f"{target_path} already exists on the task's node, with another owner or other executables."
                )
            yield
    finally:
        _remove_unused_replica(target_path)
        with contextlib.suppress(OSError):
            for parent in missing_parents:
                parent.rmdir()


def _lock_replica(directory: Path, lock_stack: contextlib.ExitStack) -> bool:
    """Hold a shared lock on `directory` until `lock_stack` closes. Return False if `directory` does not exist."""
    try:
        lock_file = lock_stack.enter_context((directory / LOCK_FILE).open())
        fcntl.flock(lock_file, fcntl.LOCK_SH)
    except OSError:  # also if the directory is the main build's own, or if the file system does not support locks
        return directory.exists()
    return os.fstat(lock_file.fileno()).st_nlink > 0  # another task may have deleted it while this one waited


def _create_replica(source_directory: Path, target_path: Path) -> None:
    """Copy `source_directory` to `target_path` atomically, and add LOCK_FILE."""
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = Path(tempfile.mkdtemp(dir=target_path.parent))
    try:
        shutil.copytree(source_directory, temporary_path, symlinks=True, dirs_exist_ok=True)
        (temporary_path / LOCK_FILE).touch()
        temporary_path.rename(target_path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # these mean that another task created it first
            raise
    finally:
        remove_tree(temporary_path)


def _remove_unused_replica(directory: Path) -> None:
    """Delete `directory` if it is a replica and no task holds its lock."""
    with contextlib.suppress(OSError), (directory / LOCK_FILE).open("r+") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_tree(directory)


def _hash_executables(directory: Path) -> dict[str, str]:
    """Return `{file name: checksum}` for the executable files in `directory`."""
    executables = (file for file in directory.iterdir() if file.is_file() and os.access(file, os.X_OK))
    return {file.name: compute_sha256(file) for file in executables}
