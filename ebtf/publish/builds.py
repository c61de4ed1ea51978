"""The builds of one prefix and their states. A directory without a marker file is never deleted."""

import contextlib
import glob
import os
import time
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path

from ebtf.core.results import METADATA_DIRECTORY
from ebtf.publish.layout import CURRENT_LINK, InstallLayout, list_entries
from ebtf.util.files import move_to_trash, remove_tree

ID_FORMAT = "%Y%m%d-%H%M%S"
ID_PATTERN = f"{'[0-9]' * 8}-{'[0-9]' * 6}"
# Longer than the wall time limit of a job, which keeps using the build that it loaded.
RETENTION_PERIOD = timedelta(days=30)


class BuildState(StrEnum):
    """The state of a build, which is the suffix of its marker file."""

    PENDING = "pending"  # no module names it; the next attempt uses the same ID
    PUBLISHED = "published"
    SUPERSEDED = "superseded"  # since the modification time of the marker file


def get_marker_file(build_directory: Path, state: BuildState) -> Path:
    """Return the file whose existence says that the build in `build_directory` is in `state`."""
    return build_directory.with_suffix(f".{state}")


def change_state(build_directory: Path, old_state: BuildState, new_state: BuildState) -> None:
    """Move the build in `build_directory` from `old_state` to `new_state`, atomically."""
    get_marker_file(build_directory, old_state).rename(get_marker_file(build_directory, new_state))


def find_builds(layout: InstallLayout, *states: BuildState) -> list[Path]:
    """Return the directories of the builds that are in one of `states`, the oldest first."""
    directories = []
    for state in states:
        marker_files = layout.builds_directory.glob(f"{ID_PATTERN}.{state}")
        directories += [marker_file.with_suffix("") for marker_file in marker_files]
    return sorted(directories)


def find_published_directory(layout: InstallLayout) -> Path | None:
    """Return the directory of the published build, the prefix if it holds a flat installation, or None."""
    if published_builds := find_builds(layout, BuildState.PUBLISHED):
        return published_builds[-1]
    if os.path.lexists(layout.prefix / CURRENT_LINK):  # the prefix links to a build that failed
        return None
    is_recognized = (layout.prefix / METADATA_DIRECTORY).is_dir() or layout.is_published
    return layout.prefix if is_recognized and list_entries(layout.prefix) else None


def generate_build_directory(layout: InstallLayout) -> Path:
    """Return an unused path for a build. Its ID sorts after all others, also if the nodes' clocks differ."""
    timestamp = datetime.now(UTC).replace(tzinfo=None)
    for entry in layout.builds_directory.glob(f"{ID_PATTERN}*"):
        with contextlib.suppress(ValueError):
            timestamp = max(timestamp, datetime.strptime(entry.stem, ID_FORMAT) + timedelta(seconds=1))
    return layout.builds_directory / timestamp.strftime(ID_FORMAT)


def allocate_pending_build(layout: InstallLayout) -> Path:
    """Return the directory of the pending build, and create its marker file if there is none.

    A retry gets the ID of the failed attempt, so that Bazel does not link everything again.
    """
    if pending_builds := find_builds(layout, BuildState.PENDING):
        return pending_builds[-1]
    build_directory = generate_build_directory(layout)
    get_marker_file(build_directory, BuildState.PENDING).touch()
    return build_directory


def get_preserved_directory(build_directory: Path) -> Path:
    """Return the path that holds a tested, unpublished build while a retry uses `build_directory`."""
    return build_directory.with_suffix(".failed")


def get_archived_log_directory(build_directory: Path) -> Path:
    """Return the path that holds EasyBuild's logs of the superseded build in `build_directory`."""
    return build_directory.with_suffix(".logs")


def supersede_builds(layout: InstallLayout, published_directory: Path, keep_forever: bool) -> None:
    """Start the retention period of every published build other than `published_directory`.

    With `keep_forever`, their marker files are removed instead, so that they never expire.
    """
    for build_directory in find_builds(layout, BuildState.PUBLISHED):
        if build_directory == published_directory:
            continue
        if not keep_forever:
            get_marker_file(build_directory, BuildState.SUPERSEDED).touch()
        get_marker_file(build_directory, BuildState.PUBLISHED).unlink()


def delete_expired_builds(layout: InstallLayout) -> None:
    """Replace each build whose retention period has ended with a link to the published build.

    The link keeps valid the paths that dependents have recorded, such as an RPATH.
    """
    for build_directory in find_builds(layout, BuildState.SUPERSEDED):
        marker_file = get_marker_file(build_directory, BuildState.SUPERSEDED)
        if time.time() - marker_file.stat().st_mtime < RETENTION_PERIOD.total_seconds():
            continue
        if not build_directory.is_symlink():
            discard_directory(layout, build_directory)
            build_directory.symlink_to(Path(CURRENT_LINK).name)
        discard_directory(layout, get_archived_log_directory(build_directory))
        marker_file.unlink()


def discard_directory(layout: InstallLayout, directory: Path) -> None:
    """Free the path `directory` at once, even if another maintainer owns it, and delete what may be deleted."""
    move_to_trash(directory, directory.with_name(f".{layout.resolved_prefix.name}.trash"))


def empty_trash(layout: InstallLayout) -> list[Path]:
    """Delete what `discard_directory` could not, and return the directories that still remain."""
    pattern = glob.escape(f".{layout.resolved_prefix.name}.trash-") + "*"
    directories = [*layout.builds_directory.glob(pattern), *layout.resolved_prefix.parent.glob(pattern)]
    for directory in directories:
        with contextlib.suppress(OSError):
            remove_tree(directory)
    return [directory for directory in directories if directory.exists()]
