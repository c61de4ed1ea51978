"""Read what a source tree links for each system library, from its system BUILD files."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ebtf.compile.syslibs import find_system_build_files
from ebtf.core.source import SourceTree


@dataclass(frozen=True, kw_only=True)
class SystemLibraryUsage:
    """How a source tree uses one system library."""

    link_names: list[str]  # as in -lNAME
    copies_headers: bool  # a genrule takes them from a directory of its own, not from the compiler's search path


def read_system_library_usage(source: SourceTree, names: Collection[str]) -> dict[str, SystemLibraryUsage]:
    """Return the usage of each library in `names` that has a system BUILD file and that the tree depends on."""
    build_files = {name: path for name, path in find_system_build_files(source).items() if path and name in names}
    referenced_targets = _find_referenced_targets(source, build_files) if build_files else {}
    usage = {}
    for name, targets in referenced_targets.items():
        starlark = source.read_code(str(build_files[name]))
        copies_headers = "$(INCLUDEDIR)" in starlark and '.h"' in starlark
        usage[name] = SystemLibraryUsage(link_names=parse_link_names(starlark, targets), copies_headers=copies_headers)
    return usage


def parse_link_names(starlark: str, targets: Collection[str]) -> list[str]:
    """Return the libraries that `targets` and their dependencies in `starlark` link outside any select()."""
    rules = {}
    for attributes in re.findall(r"(?ms)^cc_library\((.*?)^\)", starlark):
        if name := re.search(r'\bname\s*=\s*"([^"]+)"', attributes):
            rules[name[1]] = re.sub(r"(?s)select\(\{.*?\}\)", "", attributes)
    link_names = set()
    pending = list(targets)
    while pending:
        attributes = rules.pop(pending.pop(), "")
        link_names.update(re.findall(r'"-l([\w+.-]+)"', attributes))
        pending += re.findall(r'":([^"]+)"', attributes)
    return sorted(link_names)


def _find_referenced_targets(source: SourceTree, repositories: Collection[str]) -> dict[str, set[str]]:
    """Return `{repository: targets}` for the labels in `source` that lead into one of `repositories`."""
    pattern = re.compile(rf'"@({"|".join(map(re.escape, repositories))})(?://([^"]*))?"')
    targets: dict[str, set[str]] = {}
    for file in _iter_starlark_files(source.root):
        for repository, target in pattern.findall(source.read_code(str(file))):
            if not re.search("LICEN[CS]E|COPYING", target):
                targets.setdefault(repository, set()).add(target.removeprefix(":") or repository)
    return targets


def _iter_starlark_files(root: Path) -> Iterator[Path]:
    """Yield the BUILD files and macros below `root`. Those of bundled libraries (NAME.BUILD) may not be in use."""
    for parent, _, names in os.walk(root):
        yield from (Path(parent, name) for name in names if name == "BUILD" or name.endswith(".bzl"))
