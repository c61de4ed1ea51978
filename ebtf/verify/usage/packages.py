"""The Python packages on the tested interpreter's search path, read from their files without importing them."""

import csv
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

# Directories that a wheel may ship by accident, and that several distributions then overwrite or remove.
_NON_PACKAGE_DIRECTORIES = frozenset({"__pycache__", "benchmarks", "doc", "docs", "examples", "test", "tests"})
# Several distributions share these namespaces, whose __init__.py is optional. EasyBuild deletes that of `google`.
_NAMESPACE_PATHS = frozenset({PurePosixPath("backports"), PurePosixPath("google")})


@dataclass(frozen=True)
class Distribution:
    """An installed distribution."""

    name: str  # canonical
    version: str
    location: Path  # the entry of the search path
    source: metadata.Distribution

    @cached_property
    def files(self) -> list[PurePosixPath]:
        """The installed files relative to `location`. Unlike in importlib.metadata, missing files are included."""
        rows = csv.reader((self.source.read_text("RECORD") or "").splitlines())
        return [PurePosixPath(row[0]) for row in rows if row and not row[0].endswith(".pyc")]

    @cached_property
    def import_names(self) -> list[str]:
        """The top-level modules and regular packages. A package in a namespace has a dotted name."""
        if not self.files:
            names = (self.source.read_text("top_level.txt") or "").split()
            return [name for name in names if is_importable_from(self.location, name)]
        package_paths = {path.parent for path in self.files if path.name == "__init__.py"} - _NAMESPACE_PATHS
        module_paths = {path.with_suffix("") for path in self.files if len(path.parts) == 1 and path.suffix == ".py"}
        top_level_paths = {path for path in package_paths if package_paths.isdisjoint(path.parents)} | module_paths
        return sorted(".".join(path.parts) for path in top_level_paths if path.parts and _is_package_path(path.parts))


def find_distributions(search_path: list[Path]) -> list[Distribution]:
    """Return the distributions in the directories `search_path`, in order. A name can occur more than once."""
    distributions = []
    for location in search_path:
        for source in metadata.distributions(path=[str(location)]):
            # An interrupted installation can leave a metadata directory without its main file.
            fields = source.metadata if source.read_text("METADATA") or source.read_text("PKG-INFO") else None
            if fields and (name := fields.get("Name")):
                distributions.append(Distribution(canonicalize_name(name), fields.get("Version", ""), location, source))
    return distributions


def is_importable_from(location: Path, import_name: str) -> bool:
    """Return whether the directory `location` contains the module or regular package `import_name`."""
    path = location.joinpath(*import_name.split("."))
    return os.path.isfile(path / "__init__.py") or os.path.isfile(f"{path}.py")


def find_native_packages(search_path: list[Path]) -> list[str]:
    """Return the sorted import names of the public packages in `search_path` that contain a shared library."""
    return sorted({name for location in search_path for name in _iter_native_packages(location, ())})


def _iter_native_packages(directory: Path, namespace: tuple[str, ...]) -> Iterator[str]:
    """Yield the native packages in `directory`, which holds the `namespace` package or is on the search path."""
    try:
        paths = list(directory.iterdir())
    except OSError:  # the search path can have archives and missing directories
        return
    for path in paths:
        parts = (*namespace, path.name.partition(".")[0])
        if path.name.startswith("_") or not _is_package_path(parts):
            continue
        if not namespace and path.suffix == ".so" and (path.suffixes[:-1] or not path.name.startswith("lib")):
            yield parts[0]
        elif "." in path.name:
            continue
        elif os.path.isfile(path / "__init__.py"):
            if next(path.rglob("*.so"), None):
                yield ".".join(parts)
        elif not namespace:
            yield from _iter_native_packages(path, parts)


def _is_package_path(parts: tuple[str, ...]) -> bool:
    return all(part.isidentifier() and part not in _NON_PACKAGE_DIRECTORIES for part in parts)
