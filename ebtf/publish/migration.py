"""A build that release 0.2.0 tested and did not publish. Its files contain the path of a staging directory."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.publish import links, manifest, permissions
from ebtf.publish.layout import InstallLayout


def find_legacy_failed_build(layout: InstallLayout) -> Path | None:
    """Return the directory in which release 0.2.0 left a build that failed its tests, if there is one."""
    for directory in _list_failed_directories(layout.resolved_prefix):
        if not directory.is_symlink() and (directory / manifest.FILE).is_file():
            return directory
    return None


def compute_legacy_digests(layout: InstallLayout, directory: Path, expected: Mapping[str, str]) -> dict[str, str]:
    """Return the digests of the failed build in `directory`, for comparison with those in its manifest, `expected`.

    Release 0.2.0 hashed each file as if the prefix had replaced the staging path in it.
    """
    prefix = layout.resolved_prefix
    staging_path = _get_staging_path(prefix, directory)
    if staging_path.parent == prefix:
        old_text, new_text = f"{prefix.name}/{staging_path.name}", prefix.name
    else:
        start = f"{prefix.parent.name}/" if prefix.parent.resolve().name == prefix.parent.name else "/"
        old_text, new_text = start + staging_path.name, start + prefix.name
    old_bytes, new_bytes = os.fsencode(old_text), os.fsencode(new_text)
    digests = manifest.compute_digests(directory, layout)
    for name in manifest.compare_digests(expected, digests):
        path = directory / name
        if path.is_symlink():
            digests[name] = digests[name].replace(old_text, new_text)
        elif path.exists():
            content = path.read_bytes()
            padding = b"/." * ((len(old_bytes) - len(new_bytes)) // 2) if b"\0" in content else b""
            digests[name] = hashlib.sha256(content.replace(old_bytes, new_bytes + padding)).hexdigest()
    return digests


def list_staging_paths(layout: InstallLayout) -> list[Path]:
    """Return the paths that the files of an adopted build can contain in place of the build's directory."""
    prefix = layout.resolved_prefix
    return [_get_staging_path(prefix, directory) for directory in _list_failed_directories(prefix)]


def adopt_legacy_failed_build(layout: InstallLayout, source: Path, build_directory: Path) -> None:
    """Move the build in `source` to `build_directory`, and make its staging path a link to it.

    No file is rewritten, so the path that the files contain has to stay valid.
    """
    staging_path = _get_staging_path(layout.resolved_prefix, source)
    if staging_path.is_dir() and not staging_path.is_symlink():
        raise EbtfError(
            f"{staging_path} is left from an interrupted run of release 0.2.0. Remove it to finish {source}."
        )
    permissions.move_entry(source, build_directory)
    if staging_path.parent == layout.resolved_prefix:
        (build_directory / staging_path.name).symlink_to(".")  # the prefix gets a link for each entry of the build
    links.replace_link(staging_path, os.path.relpath(build_directory.resolve(), staging_path.parent.resolve()))


def _list_failed_directories(prefix: Path) -> list[Path]:
    """Return where release 0.2.0 kept a failed build: beside `prefix`, or inside one that it could not rename."""
    return [prefix.with_name(f".{prefix.name}.failed"), prefix / ".ebtf.failed"]


def _get_staging_path(prefix: Path, failed_directory: Path) -> Path:
    """Return the path at which release 0.2.0 installed the build that is now in `failed_directory`."""
    if failed_directory.parent == prefix:
        return prefix / ".next"
    length = len(os.fsencode(prefix.name))
    name = ".new-" if length > 10 else "."
    name += hashlib.shake_128(os.fsencode(prefix.name)).hexdigest(length)
    return prefix.with_name(name[:length])
