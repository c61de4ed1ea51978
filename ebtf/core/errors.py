"""Exceptions that are shown to the user as a message without a traceback, and helpers for those messages."""

import difflib
from collections.abc import Iterable, Sequence

MAX_LISTED_NAMES = 3


class EbtfError(Exception):
    """An error that the user can fix. The message names the parameter or file, the value and the remedy."""


class TensorFlowNotFoundError(EbtfError):
    """TensorFlow is not installed for the interpreter `python`. An installation that fails to import is not this."""

    def __init__(self, python: str) -> None:
        super().__init__(
            f"{python} has no TensorFlow installed. Load a TensorFlow module, or select another Python with --python."
        )


class UnsupportedEasyconfigError(EbtfError):
    """There is no easyconfig that one of the plugin's easyblocks can interpret."""


def suggest_closest_match(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `valid_names` closest to `name`, or "" if none is close.

    The sentence starts with a space, so that it can be appended to a message.
    """
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def format_truncated_list(names: Sequence[str]) -> str:
    """Return the first MAX_LISTED_NAMES of `names` separated by commas, followed by the number of omitted ones."""
    listed_names = ", ".join(names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
