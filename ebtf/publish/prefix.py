"""The top level of a prefix: the links that make it look like a flat installation, and EasyBuild's logs."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ebtf.publish import builds, permissions
from ebtf.publish.builds import BuildState
from ebtf.publish.layout import BUILDS_DIRECTORY, CURRENT_LINK, LATEST_LINK, InstallLayout, list_entries
from ebtf.util.files import remove_tree


@dataclass(frozen=True, kw_only=True)
class PrefixUpdate:
    """New top-level entries for a prefix, ready to be renamed into it."""

    layout: InstallLayout
    skeleton: Path  # holds the new entries
    previous_directory: Path | None  # of the build that users had; the prefix itself for a flat installation

    def apply(self, archive_logs: bool, keep_forever: bool) -> None:
        """Move the new entries into the prefix, and remove the links that the build does not need.

        A flat installation becomes a superseded build, unless `keep_forever` is true. Of any other content, only what
        has the name of a new link is moved, and it is never deleted.
        """
        layout = self.layout
        is_flat = self.previous_directory == layout.prefix
        backup_directory = builds.generate_build_directory(layout)
        new_names = {entry.name for entry in list_entries(self.skeleton)}
        (self.skeleton / CURRENT_LINK).replace(layout.prefix / CURRENT_LINK)
        for entry in list_entries(layout.prefix):
            if entry == layout.log_directory:
                if archive_logs:
                    owner = backup_directory if is_flat else self.previous_directory or backup_directory
                    permissions.move_entry(entry, builds.get_archived_log_directory(owner))
            elif _is_prefix_link(entry):
                if entry.name not in new_names:
                    entry.unlink()
            elif is_flat or entry.name in new_names:
                backup_directory.mkdir(exist_ok=True)
                permissions.move_entry(entry, backup_directory / entry.name)
                self._add_entry(entry.name)
        for name in new_names:
            self._add_entry(name)
        if is_flat and not keep_forever:
            builds.get_marker_file(backup_directory, BuildState.SUPERSEDED).touch()

    def _add_entry(self, name: str) -> None:
        """Move the skeleton's entry `name` into the prefix, if the one has it and the other does not."""
        if os.path.lexists(self.skeleton / name) and not os.path.lexists(self.layout.prefix / name):
            (self.skeleton / name).rename(self.layout.prefix / name)


@contextlib.contextmanager
def prepare_update(layout: InstallLayout, build_directory: Path, with_logs: bool) -> Iterator[PrefixUpdate]:
    """Yield the update that links the prefix to `build_directory`. Its log directory is included if `with_logs`."""
    skeleton = layout.builds_directory / f".skeleton-{os.urandom(4).hex()}"
    try:
        create_skeleton(layout, build_directory, skeleton, with_logs)
        yield PrefixUpdate(layout=layout, skeleton=skeleton, previous_directory=builds.find_published_directory(layout))
    finally:
        with contextlib.suppress(OSError):
            remove_tree(skeleton)


def create_skeleton(layout: InstallLayout, build_directory: Path, skeleton: Path, with_logs: bool) -> None:
    """Create in the new directory `skeleton` the entries that the prefix needs for `build_directory`."""
    (skeleton / BUILDS_DIRECTORY).mkdir(parents=True)
    (skeleton / CURRENT_LINK).symlink_to(build_directory.name)
    for entry in list_entries(build_directory):
        if entry.name != layout.log_directory_name:
            (skeleton / entry.name).symlink_to(Path(CURRENT_LINK, entry.name))
        elif with_logs:
            shutil.copytree(entry, skeleton / entry.name, symlinks=True)
            permissions.copy_access(entry, skeleton / entry.name)


def create_package_skeleton(layout: InstallLayout, build_directory: Path, skeleton: Path) -> None:
    """Create in the new directory `skeleton` all that a package of the prefix holds besides `build_directory`."""
    create_skeleton(layout, build_directory, skeleton, with_logs=True)
    builds.get_marker_file(skeleton / BUILDS_DIRECTORY / build_directory.name, BuildState.PUBLISHED).touch()
    # After --skip, the files that were copied can contain the path of an earlier build.
    for older_build in set(layout.builds_directory.glob(builds.ID_PATTERN)) - {build_directory}:
        (skeleton / BUILDS_DIRECTORY / older_build.name).symlink_to(Path(CURRENT_LINK).name)
    for directory in (skeleton, skeleton / BUILDS_DIRECTORY):
        permissions.copy_access(build_directory, directory)


def is_linked_to(layout: InstallLayout, build_directory: Path) -> bool:
    """Return whether the prefix shows every entry of `build_directory`. A killed commit can leave that undone."""
    entries = (entry for entry in list_entries(build_directory) if entry.name != layout.log_directory_name)
    return all((layout.prefix / entry.name).resolve() == entry.resolve() for entry in entries)


def check_updatable(layout: InstallLayout) -> None:
    """Raise an error if permissions would stop `PrefixUpdate.apply`."""
    permissions.check_writable(layout.prefix)
    for link in (CURRENT_LINK, LATEST_LINK):
        permissions.check_replaceable(layout.prefix / link)
    is_flat = builds.find_published_directory(layout) == layout.prefix
    for entry in list_entries(layout.prefix):
        if is_flat or entry == layout.log_directory:
            permissions.check_replaceable(entry)
            if entry.is_dir(follow_symlinks=False) and entry.stat().st_uid != os.geteuid():
                permissions.check_writable(entry)


def _is_prefix_link(entry: Path) -> bool:
    """Return whether the top-level `entry` of a prefix is a link that `create_skeleton` made."""
    return entry.is_symlink() and entry.readlink() == Path(CURRENT_LINK, entry.name)
