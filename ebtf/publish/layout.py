"""The paths of one installation.

PREFIX/.builds/ID/           %(installdir)s of one build, for as long as that build exists
PREFIX/.builds/ID.STATE      an empty marker file: the build is pending, published or superseded
PREFIX/.builds/current       a link to the published build
PREFIX/.builds/latest        a link to the build that was started last, so that Bazel's commands contain no ID
PREFIX/bin, lib, ...         links through `current`
PREFIX/easybuild/            EasyBuild's logs

A *flat* installation, by EasyBuild's easyblock or by release 0.2.0 or earlier, has its files directly in the prefix.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ebtf.host import mounts

BUILDS_DIRECTORY = ".builds"
CURRENT_LINK = f"{BUILDS_DIRECTORY}/current"
LATEST_LINK = f"{BUILDS_DIRECTORY}/latest"


@dataclass(frozen=True, kw_only=True)
class InstallLayout:
    """The prefix and the module file of one installation, and the paths that derive from them."""

    prefix: Path
    module_file: Path
    log_directory_name: str = "easybuild"  # the top-level directory that holds EasyBuild's logs

    @property
    def builds_directory(self) -> Path:
        """The directory that holds every build."""
        return self.prefix / BUILDS_DIRECTORY

    @property
    def log_directory(self) -> Path:
        """The directory of EasyBuild's logs. Only a published installation has it."""
        return self.prefix / self.log_directory_name

    @property
    def is_published(self) -> bool:
        """Whether users may be loading this prefix. Its module file can be in another module tree."""
        return self.module_file.exists() or self.log_directory.is_dir()

    @cached_property
    def resolved_prefix(self) -> Path:
        """The prefix or, if it is a symbolic link, its target."""
        return self.prefix.resolve() if self.prefix.is_symlink() else self.prefix

    def get_auxiliary_path(self, role: str) -> Path:
        """Return the hidden path `.NAME.ROLE`, where `role` is for example "lock" or "failed"."""
        return self._auxiliary_directory / f".{self.resolved_prefix.name}.{role}"

    @cached_property
    def _auxiliary_directory(self) -> Path:
        """The prefix's parent, unless it is read-only or the prefix is a mount point, as under `eb --bwrap`."""
        parent = self.resolved_prefix.parent
        is_read_only = parent.exists() and not os.access(parent, os.W_OK)
        is_mount_point = mounts.find_mount(self.prefix).mount_point == self.prefix.resolve()
        return self.builds_directory if is_read_only or is_mount_point else parent


def list_entries(directory: Path) -> list[Path]:
    """Return the top-level entries of a prefix or a build `directory`, without the directory of builds."""
    if not directory.is_dir():
        return []
    return sorted(entry for entry in directory.iterdir() if entry.name != BUILDS_DIRECTORY)
