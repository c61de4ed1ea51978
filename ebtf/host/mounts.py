"""Finding the mounted file system that contains a path."""

from dataclasses import dataclass
from pathlib import Path

import psutil

# File systems whose POSIX locks are visible on every node, unless one of _LOCAL_LOCK_OPTIONS is set.
_SHARED_LOCK_TYPES = {
    "btrfs",
    "ceph",
    "ext3",
    "ext4",
    "gpfs",
    "lustre",
    "nfs",
    "nfs4",
    "overlay",
    "tmpfs",
    "xfs",
    "zfs",
}
_LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock"}


@dataclass(frozen=True)
class Mount:
    """A mounted file system."""

    mount_point: Path
    filesystem_type: str
    options: list[str]

    @property
    def has_shared_locks(self) -> bool:
        """Whether a POSIX lock on this file system is visible to every process that can access the file."""
        return self.filesystem_type in _SHARED_LOCK_TYPES and _LOCAL_LOCK_OPTIONS.isdisjoint(self.options)


def find_mount(path: Path) -> Mount:
    """Return the mount that contains `path`. Unlike os.path.ismount, this also detects bind mounts."""
    partitions = {Path(partition.mountpoint): partition for partition in psutil.disk_partitions(all=True)}
    path = path.resolve()
    for directory in (path, *path.parents):
        if partition := partitions.get(directory):
            return Mount(directory, partition.fstype, partition.opts.split(","))
    return Mount(Path("/"), "", [])  # in a chroot
