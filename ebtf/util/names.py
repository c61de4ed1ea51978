"""Unique names for files, directories and identifiers, made by appending a number."""

import itertools
from collections.abc import Callable, Iterator


def iter_name_candidates(base_name: str, *, always_numbered: bool = False) -> Iterator[str]:
    """Yield `base_name`, `base_name`-2, `base_name`-3 and so on. If `always_numbered`, the first is `base_name`-1.

    Use this where testing a name and taking it must be one step, as with `mkdir` or a lock.
    """
    yield f"{base_name}-1" if always_numbered else base_name
    for number in itertools.count(2):
        yield f"{base_name}-{number}"


def make_unique_name(base_name: str, is_taken: Callable[[str], bool], *, always_numbered: bool = False) -> str:
    """Return the first name of `iter_name_candidates(base_name, always_numbered)` for which `is_taken` is false."""
    candidates = iter_name_candidates(base_name, always_numbered=always_numbered)
    return next(name for name in candidates if not is_taken(name))
