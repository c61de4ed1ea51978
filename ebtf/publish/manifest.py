"""The files of a build as they were tested, so that nothing else is published under its results."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ebtf.core.results import METADATA_DIRECTORY, RunResults
from ebtf.host import limits
from ebtf.publish import builds
from ebtf.publish.layout import InstallLayout, list_entries
from ebtf.util.files import compute_sha256, load_json, save_json
from ebtf.util.serialization import json_keys

FORMAT = 1
FILE = Path(METADATA_DIRECTORY, "files.json")
BLOCK_SIZE = 1 << 20
MTIME_TOLERANCE_SECONDS = 60


@json_keys(digests="digests", replaces="replaces")
@dataclass(frozen=True)
class Manifest:
    """The checksums of a tested build, and the installation that it is to replace."""

    digests: dict[str, str]  # by relative path
    replaces: str  # the result of `compute_signature` when the build was tested

    @classmethod
    def load(cls, directory: Path) -> Manifest | None:
        """Read the manifest of the build in `directory`, or return None if it has none."""
        file = directory / FILE
        return load_json(file, FORMAT, "a list of files", cls) if file.exists() else None

    def save(self, directory: Path) -> None:
        """Write this manifest into the build in `directory`."""
        save_json(directory / FILE, FORMAT, self)


def compute_digests(directory: Path, layout: InstallLayout) -> dict[str, str]:
    """Return the checksum of each installed file in `directory`, or the target of a link, by relative path."""

    def compute_digest(path: Path) -> str:
        return f"-> {os.readlink(path)}" if path.is_symlink() else compute_sha256(path)

    paths = {name: path for name, path in _iter_counted_files(directory, layout) if not _is_metadata(name)}
    with ThreadPoolExecutor(min(8, limits.get_core_count())) as pool:
        return dict(zip(paths, pool.map(compute_digest, paths.values()), strict=True))


def compare_digests(expected: Mapping[str, str], actual: Mapping[str, str]) -> list[str]:
    """Return the files that were changed, removed or added between `expected` and `actual`."""
    names = (name for name in {*expected, *actual} if not _is_metadata(name))
    return sorted(name for name in names if expected.get(name) != actual.get(name))


def find_files_modified_after(run: RunResults, directory: Path, layout: InstallLayout) -> list[str]:
    """Return the files in `directory` that are newer than `run`. Results of format 1 have no manifest."""
    end_time = datetime.fromisoformat(run.start_time).timestamp() + run.duration_seconds + MTIME_TOLERANCE_SECONDS
    files = _iter_counted_files(directory, layout)
    return sorted(name for name, path in files if not _is_metadata(name) and path.lstat().st_mtime > end_time)


def compute_signature(layout: InstallLayout) -> str:
    """Return a value that changes whenever anyone installs into the prefix. It is empty if nothing is published."""
    if not layout.is_published:
        return ""
    directory = builds.find_published_directory(layout)
    listing = []
    for name, path in _iter_counted_files(directory, layout) if directory else []:
        status = path.lstat()
        listing.append((name, status.st_size, int(status.st_mtime)))
    return hashlib.sha256(ascii(sorted(listing)).encode()).hexdigest()


def is_successor(directory: Path, layout: InstallLayout) -> bool:
    """Return whether the build in `directory` was tested to replace exactly what users have now."""
    manifest = Manifest.load(directory)
    return manifest is not None and manifest.replaces == compute_signature(layout)


def find_files_with_secrets(directory: Path, secrets: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    """Yield the variable and the file for each value of `secrets` that a file in `directory` contains."""
    if not secrets:
        return
    encoded_secrets = {name: os.fsencode(value) for name, value in secrets.items()}
    overlap = max(map(len, encoded_secrets.values()))
    for path in iter_files(directory):
        if path.is_symlink():
            continue
        names: set[str] = set()
        with path.open("rb") as stream:
            window = b""
            while block := stream.read(BLOCK_SIZE):
                window = window[-overlap:] + block
                names.update(name for name, value in encoded_secrets.items() if value in window)
        yield from ((name, path) for name in sorted(names))


def iter_files(directory: Path) -> Iterator[Path]:
    """Yield every regular file and symbolic link of the installation in `directory`."""
    stack = list_entries(directory)
    while stack:
        path = stack.pop()
        mode = path.lstat().st_mode
        if stat.S_ISDIR(mode):
            stack += path.iterdir()
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield path


def _iter_counted_files(directory: Path, layout: InstallLayout) -> Iterator[tuple[str, Path]]:
    """Yield the relative and the full path of each file, except logs, results, the manifest and bytecode."""
    # Release 0.2.0 kept its unpublished builds in .next and .ebtf.* if it could not rename the prefix.
    ignored_prefixes = (
        f"{layout.log_directory_name}/",
        f"{METADATA_DIRECTORY}/results/",
        str(FILE),
        ".next/",
        ".ebtf.",
    )
    for path in iter_files(directory):
        name = str(path.relative_to(directory))
        if not name.startswith(ignored_prefixes) and path.suffix != ".pyc":
            yield name, path


def _is_metadata(name: str) -> bool:
    """Return whether the relative path `name` describes the tests, and so does not affect the installed software."""
    return name.startswith(
        tuple(f"{METADATA_DIRECTORY}/{entry}" for entry in ("installation.json", "speed/", "suite/"))
    )
