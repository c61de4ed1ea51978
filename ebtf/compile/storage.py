"""Check the features and the free space of the file systems that a build writes to."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ebtf.compile.context import BuildContext, Finding

MB_PER_SOURCE_FILE = 3  # an estimate of the objects, dependencies, libraries and tests for each C++ file in the tree
LOCAL_DISK_REMEDY = "Set --buildpath to a directory on a local disk."


def estimate_build_size_mb(context: BuildContext) -> int:
    """Return the estimated final size of `context.builddir`."""
    return MB_PER_SOURCE_FILE * count_source_files(context)


def count_source_files(context: BuildContext) -> int:
    """Return the number of C++ source files in `context.source`."""
    return sum(name.endswith(".cc") for _, _, names in os.walk(context.source.root) for name in names)


def get_file_system_type(context: BuildContext, path: Path) -> str:
    """Return the type of the file system that contains `path`, such as nfs or tmpfs. `path` need not exist."""
    return context.run_command("stat", "--file-system", "--format=%T", find_nearest_directory(path)).stdout.strip()


def find_nearest_directory(path: Path) -> Path:
    """Return `path` if it is a directory, or else its nearest existing parent."""
    absolute_path = path.absolute()
    return next(directory for directory in (absolute_path, *absolute_path.parents) if directory.is_dir())


def check_builddir(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding if Bazel cannot work in `context.builddir`, if it has too little space, or if it is on NFS."""
    check_name = "build directory"
    builddir = context.builddir
    for operation, error in _find_unsupported_operations(find_nearest_directory(builddir)):
        cause = f"Bazel must {operation} in {builddir}, and cannot: {error.strerror}."
        yield Finding(check_name, cause, LOCAL_DISK_REMEDY)
    yield from _check_free_space(check_name, builddir, estimate_build_size_mb(context), "--buildpath")
    if get_file_system_type(context, builddir) == "nfs":
        cause = f"{builddir} is on NFS, where Bazel is slow and can fail with '.nfs...: Device or resource busy'."
        yield Finding(check_name, cause, LOCAL_DISK_REMEDY, fatal=False)


def check_installdir(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding if `context.installdir` cannot be created, or has too little space."""
    check_name = "installation directory"
    directory = find_nearest_directory(context.installdir)
    # Only a warning: EasyBuild reverts --read-only-installdir itself, and the check may run as another user.
    if not os.access(directory, os.W_OK) and directory != context.installdir:
        remedy = "Set --installpath to a writable directory."
        yield Finding(check_name, f"{directory} is not writable.", remedy, fatal=False)
    else:
        installation_size_mb = estimate_build_size_mb(context) // 10
        yield from _check_free_space(check_name, context.installdir, installation_size_mb, "--installpath")


def _find_unsupported_operations(directory: Path) -> Iterator[tuple[str, OSError]]:
    """Yield each file operation that Bazel needs and that fails in `directory`, with its error."""
    try:
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            script = Path(temporary_directory, "probe")
            script.write_text("#!/bin/sh\n")
            script.chmod(0o700)
            probes = {
                "run programs (is it mounted noexec?)": lambda: _probe_execution(script),
                "create symbolic links": lambda: script.with_name("link").symlink_to(script),
                "lock files": lambda: _probe_locking(script.with_name("lock")),
            }
            for operation, run_probe in probes.items():
                try:
                    run_probe()
                except OSError as error:
                    yield operation, error
    except OSError as error:
        yield "write files", error


def _probe_execution(script: Path) -> None:
    """Raise PermissionError if `script` may not be executed."""
    # The script is not run: a process that a concurrent check forks can hold it open for writing, causing ETXTBSY.
    if not os.access(script, os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def _probe_locking(file: Path) -> None:
    """Create `file`, and raise OSError if it cannot be locked."""
    with file.open("w") as stream:
        fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _check_free_space(check_name: str, path: Path, required_mb: int, path_option: str) -> Iterator[Finding]:
    """Yield a finding if `path`, which EasyBuild's `path_option` sets, lacks `required_mb` or one inode per MB.

    `required_mb` is an estimate, so a finding is fatal only if less than a tenth of it is available.
    """
    usage = os.statvfs(find_nearest_directory(path))
    free_mb = (usage.f_bavail * usage.f_frsize) >> 20
    free_inode_count = usage.f_favail
    remedy = f"Delete files there, or set {path_option} to another file system."
    if usage.f_blocks and free_mb < required_mb:
        cause = f"{path} has {free_mb} MB free, but needs about {required_mb} MB."
        yield Finding(check_name, cause, remedy, fatal=free_mb < required_mb / 10)
    if usage.f_files and free_inode_count < required_mb:
        cause = f"{path} has only {free_inode_count} free inodes."
        yield Finding(check_name, cause, remedy, fatal=free_inode_count < required_mb / 10)
