"""Resolve the paths in compiler and linker arguments to the files that the tools may read."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ebtf.compile.cache.arguments import PathKind, PathReference, find_nested_references, find_path_references

MAX_TEXT_BYTES = 16 << 20
# A larger directory in an unknown option is treated as an installation prefix, as in --gcc-toolchain=/usr.
MAX_UNKNOWN_DIRECTORY_FILES = 2000
_VIRTUAL_FILE_SYSTEMS = ("/proc/", "/sys/")
_FILE_NAMES = {
    PathKind.INCLUDE_DIRECTORY: re.compile(r"[^.]+|.*\.(?:h|hh|hpp|hxx|H|cuh|inc|inl|ipp|tcc|tpp|def|gch|pch|s|S)"),
    PathKind.LIBRARY_DIRECTORY: re.compile(r".*\.(?:a|o|so)"),
    PathKind.PROGRAM_DIRECTORY: re.compile(r".*\.(?:a|o|so)|(?:.*-)?(?:as|ld|ld\.\w+|cc1\w*|collect2|lto1|specs)"),
    PathKind.PROFILE: re.compile(r".*\.(?:gcda|afdo|profdata|prof)"),
    PathKind.UNKNOWN: re.compile(r".*", re.DOTALL),
}
_SYSROOT_DIRECTORIES = {
    PathKind.INCLUDE_DIRECTORY: ("include", "usr/include"),
    PathKind.LIBRARY_DIRECTORY: ("lib*", "usr/lib*", "lib/*-linux-*", "usr/lib/*-linux-*", "lib/gcc/*/*"),
    PathKind.PROGRAM_DIRECTORY: ("bin",),
}


@dataclass(kw_only=True)
class ScanResult:
    """The inputs of one list of arguments."""

    files: set[str] = field(default_factory=set)
    missing_files: set[str] = field(default_factory=set)  # named by an absolute path or as a response file
    directories: dict[tuple[str, PathKind], list[str]] = field(default_factory=dict)  # with the inputs in each


@dataclass(frozen=True, kw_only=True)
class InputScanner:
    """Resolves the arguments of one build."""

    workspace: str  # Bazel runs the tools in a directory that mirrors it
    search_directories: Sequence[str]  # where the tools look for a relative name by default
    excluded_directories: Sequence[str]  # real paths of the build's own directories and caches, never traversed
    env: Mapping[str, str]

    def scan_groups(self, groups: Mapping[str, list[str]]) -> dict[str, ScanResult]:
        """Return the inputs of each list of arguments in `groups`. A -L or -B in one also applies to the others."""
        references = {key: list(find_path_references(arguments, self._read_text)) for key, arguments in groups.items()}
        directories = [*self.search_directories, *self._get_search_directories(itertools.chain(*references.values()))]
        return {key: self._scan_references(group, directories) for key, group in references.items()}

    def _get_search_directories(self, references: Iterable[PathReference]) -> list[str]:
        """Return the directories in `references` that are searched for a file with a relative name."""
        kinds = (PathKind.LIBRARY_DIRECTORY, PathKind.PROGRAM_DIRECTORY, PathKind.INCLUDE_DIRECTORY)
        paths = (os.path.join(self.workspace, reference.path) for reference in references if reference.kind in kinds)
        return list(dict.fromkeys(paths))

    def _scan_references(self, references: list[PathReference], search_directories: list[str]) -> ScanResult:
        """Resolve `references`, and transitively the references inside the files that they name."""
        result = ScanResult()
        pending = [(reference, tuple(search_directories)) for reference in dict.fromkeys(references)]
        parsed_files = set()
        while pending:
            reference, directories = pending.pop()
            for file, may_name_files in self._resolve_reference(reference, directories, result):
                result.files.add(file)
                if may_name_files and (real_path := os.path.realpath(file)) not in parsed_files:
                    parsed_files.add(real_path)
                    nested = find_nested_references(self._read_text(file), self.env, self._read_text)
                    added = [os.path.dirname(file), *self._get_search_directories(nested)]
                    nested_directories = tuple(dict.fromkeys([*directories, *added]))
                    pending += [(item, nested_directories) for item in dict.fromkeys(nested)]
        return result

    def _resolve_reference(
        self, reference: PathReference, search_directories: Sequence[str], result: ScanResult
    ) -> Iterator[tuple[str, bool]]:
        """Yield each file of `reference`, and whether it may name others. Add what is not a file to `result`."""
        path = os.path.join(self.workspace, reference.path)
        kind = reference.kind
        if not reference.path or "\0" in path or path.startswith(_VIRTUAL_FILE_SYSTEMS):
            return
        if kind in (PathKind.FILE, PathKind.RESPONSE_FILE, PathKind.UNKNOWN) and not os.path.isdir(path):
            is_explicit = os.path.isabs(reference.path) or kind is PathKind.RESPONSE_FILE
            alternatives = [] if is_explicit else [os.path.join(base, reference.path) for base in search_directories]
            files = filter(os.path.isfile, [path, *alternatives])
            yield from ((file, kind is not PathKind.RESPONSE_FILE) for file in files)
            if is_explicit and not os.path.exists(path):
                result.missing_files.add(path)
        elif os.path.isfile(path):
            yield path, False
        elif kind not in (PathKind.FILE, PathKind.RESPONSE_FILE) and not self._is_tracked_by_bazel(path, kind):
            if kind is PathKind.PROFILE and not os.path.exists(path):
                result.missing_files.add(path)
            if (path, kind) not in result.directories:
                result.directories[path, kind] = list_input_files(path, kind, self.excluded_directories)
                yield from ((file, file.endswith((".so", ".a", "/specs"))) for file in result.directories[path, kind])

    def _is_tracked_by_bazel(self, path: str, kind: PathKind) -> bool:
        """Return whether `path` is an include directory in the workspace, whose headers must be declared to Bazel."""
        return kind is PathKind.INCLUDE_DIRECTORY and Path(os.path.normpath(path)).is_relative_to(self.workspace)

    def _read_text(self, path: str) -> str:
        """Return the content of the file `path`, or "" if it is unreadable or binary. A thin archive counts as text."""
        path = os.path.join(self.workspace, path)
        if not os.path.isfile(path):
            return ""
        try:
            with open(path, "rb") as stream:
                header = stream.read(512)
                is_binary = header.startswith(b"!<arch>") or (b"\0" in header and not header.startswith(b"!<thin>"))
                return "" if is_binary else os.fsdecode(header + stream.read(MAX_TEXT_BYTES))
        except OSError:
            return ""


def list_input_files(directory: str, kind: PathKind, excluded_directories: Sequence[str]) -> list[str]:
    """Return the files in `directory` that a tool may read, given its `kind`."""
    if kind is PathKind.UNKNOWN:
        files = _iter_files(directory, kind, excluded_directories)
        first_files = list(itertools.islice(files, MAX_UNKNOWN_DIRECTORY_FILES + 1))
        if len(first_files) <= MAX_UNKNOWN_DIRECTORY_FILES:
            return first_files
    elif kind is not PathKind.SYSROOT:
        return list(_iter_files(directory, kind, excluded_directories))
    return [
        file
        for subdirectory_kind, patterns in _SYSROOT_DIRECTORIES.items()
        for pattern in patterns
        for subdirectory in Path(directory).glob(pattern)
        for file in _iter_files(str(subdirectory), subdirectory_kind, excluded_directories)
    ]


def _iter_files(directory: str, kind: PathKind, excluded_directories: Sequence[str]) -> Iterator[str]:
    """Yield the files below `directory` whose names match `kind`, with the links in their directories resolved."""
    is_recursive = kind not in (PathKind.LIBRARY_DIRECTORY, PathKind.PROGRAM_DIRECTORY)
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        real_parent = os.path.realpath(parent)
        is_excluded = real_parent in excluded_directories or f"{real_parent}/".startswith(_VIRTUAL_FILE_SYSTEMS)
        # The top level of an excluded directory can hold a header, a library or a profile that an easyconfig put there.
        if real_parent not in visited and not (is_excluded and (parent != directory or kind is PathKind.UNKNOWN)):
            files = (os.path.join(real_parent, name) for name in names if _FILE_NAMES[kind].fullmatch(name))
            yield from filter(os.path.isfile, files)
        if is_excluded or real_parent in visited or not is_recursive:
            subdirectories.clear()
        visited.add(real_parent)
    if kind is PathKind.PROGRAM_DIRECTORY:
        yield from _iter_files(os.path.join(directory, "include"), PathKind.INCLUDE_DIRECTORY, excluded_directories)
