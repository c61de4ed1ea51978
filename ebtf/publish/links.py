"""Replacing symbolic links, and finding those that lead into a build."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_SHELL_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>"'])+""")


def replace_link(link: Path, target: str | Path) -> None:
    """Point the symbolic link `link` at `target`, with one rename."""
    if link.is_symlink() and link.readlink() == Path(target):
        return
    temporary_link = link.with_name(f".{link.name}.{os.urandom(4).hex()}~")
    temporary_link.symlink_to(target)
    temporary_link.replace(link)


def retarget_links(links: Iterable[Path], old_roots: Iterable[Path], new_root: Path) -> None:
    """Point each of `links` whose absolute target is below one of `old_roots` at the same path below `new_root`."""
    roots = list(old_roots)
    for link in links:
        target = link.readlink()
        if root := next((root for root in roots if target.is_relative_to(root)), None):
            replace_link(link, new_root / target.relative_to(root))


def iter_links_named_by(commands: Iterable[str]) -> Iterator[Path]:
    """Yield the symbolic links at the absolute paths that the shell `commands` name, or directly below them."""
    for word in _SHELL_WORD.findall("\n".join(commands)):
        unquoted_word = re.sub("[\"']", "", word)
        path = os.path.expanduser(os.path.expandvars(unquoted_word))
        if os.path.isabs(path):
            candidate_paths = [path, *glob.glob(f"{glob.escape(path)}/*", include_hidden=True)]
            yield from (Path(candidate) for candidate in candidate_paths if os.path.islink(candidate))
