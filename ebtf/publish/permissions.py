"""The permissions that publishing needs, and those that the prefix takes from its build."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from ebtf.core.errors import EbtfError


def set_owner_write(path: Path, enabled: bool = True, recursive: bool = False) -> None:
    """Add or, if `enabled` is false, remove the owner's write permission. Other users' files stay as they are."""
    for entry in _iter_tree(path) if recursive else [path]:
        with contextlib.suppress(OSError):
            mode = entry.stat().st_mode
            new_mode = mode | stat.S_IWUSR if enabled else mode & ~stat.S_IWUSR
            if new_mode != mode:
                entry.chmod(new_mode)


def move_entry(source: Path, target: Path) -> None:
    """Move `source` to `target` in another directory, which needs write permission on a `source` directory."""
    if not source.is_symlink():
        set_owner_write(source)
    shutil.move(source, target)  # copies where a container cannot rename a directory of its image


def copy_access(source: Path, target: Path) -> None:
    """Give the directory `target` the group and the mode of `source`, and leave it writable for its owner."""
    status = source.stat()
    with contextlib.suppress(PermissionError):  # another maintainer owns it, and has set them
        os.chown(target, -1, status.st_gid)
    with contextlib.suppress(PermissionError):
        target.chmod(status.st_mode | stat.S_IWUSR)


def check_writable(directory: Path) -> None:
    """Raise an error if entries cannot be created in `directory`."""
    if not os.access(directory, os.W_OK | os.X_OK):
        raise EbtfError(
            f"Directory {directory} is not writable, so the installation could not be published. "
            "Its owner can run `chmod -R g+w` on it; --group-writable-installdir does that for each installation."
        )


def check_replaceable(path: Path) -> None:
    """Raise an error if a rename could not replace or move `path`."""
    check_writable(path.parent)
    if not os.path.lexists(path):
        return
    parent_status = path.parent.stat()
    privileged_users = (0, parent_status.st_uid, path.lstat().st_uid)
    if parent_status.st_mode & stat.S_ISVTX and os.geteuid() not in privileged_users:
        raise EbtfError(
            f"{path} cannot be replaced: another user owns it, and its directory has the sticky bit. "
            f"Run eb as that user, or have the owner of {path.parent} run `chmod -t` on it."
        )


def _iter_tree(root: Path) -> Iterator[Path]:
    """Yield `root` and every directory and file below it, without symbolic links."""
    yield root
    for parent, directory_names, file_names in root.walk():
        entries = (parent / name for name in [*directory_names, *file_names])
        yield from (entry for entry in entries if not entry.is_symlink())
