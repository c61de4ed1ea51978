"""Parsing, normalizing and matching Bazel labels and target patterns."""

import re
from collections.abc import Iterator
from functools import cache

from ebtf.core.errors import EbtfError

_TARGET_PATTERN = re.compile(r"//(?P<package>[\w.+/-]*)(?::(?P<name>[^\s:]+))?")
_WILDCARD_NAMES = ("all", "*", "all-targets")
_LABEL_IN_TEXT = re.compile(r"(?<![^\s'\"`‘“(\[,=])[-–]?@{0,2}(//(?:[^\s'\"`’”,()\[\]]|,(?=\w))*)")  # noqa: RUF001
_RELATIVE_LABEL = re.compile(r"-?(?:\./)?((?:bazel_pip/)?tensorflow[/:]\S+)")
_PARTIAL_WILDCARD = re.compile(r"[^:]\*|\*.")
_TRAILING_PUNCTUATION = re.compile(r"(?<=\w)[.:;]$")
# A word that follows a label in Bazel's test summary.
SUMMARY_TOKEN = re.compile(r"FAILED|FLAKY,?|TIMEOUT|NO|STATUS|TO|BUILD|failed|in|out|of|[\d.]+s?|\\?\s*")
# A line of Bazel's test summary that names no failure: a passed or skipped test, a log path, statistics, or blank.
_IGNORED_SUMMARY_LINE = re.compile(r" (PASSED|SKIPPED)\b|^\s+(/[^/]|Stats over)|^\s*$")
_SYNTAX_HINT = "Write //package:name, //package:all or //package/..."


def normalize_label(text: str) -> str:
    """Return the label or pattern `text` as //package:name, //package:all or //package/..., or raise EbtfError."""
    match = _TARGET_PATTERN.fullmatch(text)
    if not match or not (match["package"].strip("/") or match["name"]):
        raise EbtfError(f"{text!r} is not a Bazel label. {_SYNTAX_HINT}")
    package = match["package"].rstrip("/")
    last_component = package.rpartition("/")[2]
    name = match["name"]
    if last_component == "...":
        if name and name not in _WILDCARD_NAMES:
            raise EbtfError(f"{text!r} is not a Bazel pattern: a target name cannot follow '...'.")
        return f"//{package}"
    if name in _WILDCARD_NAMES:
        name = "all"
    return f"//{package}:{name or last_component}"


def extract_labels(text: str) -> list[str]:
    """Return the normalized labels in `text`, or raise EbtfError if it contains none.

    A label may be quoted, follow a '-', be part of Bazel's test summary, or start with //bazel_pip/.
    """
    labels = _LABEL_IN_TEXT.findall(text)
    relative_match = _RELATIVE_LABEL.fullmatch(text.strip().strip("'\","))
    if relative_match and not labels:
        labels = [f"//{relative_match[1]}"]
    if any(_PARTIAL_WILDCARD.search(label) for label in labels):
        raise EbtfError(f"{text!r} is not a Bazel pattern: * cannot match part of a name. List the tests instead.")
    # A full stop or colon after a label belongs to the surrounding sentence.
    labels = [_TRAILING_PUNCTUATION.sub("", label) for label in labels]
    return [normalize_label(re.sub("^//bazel_pip/", "//", label)) for label in labels or [text.strip()]]


def parse_label_arguments(arguments: list[str]) -> list[str]:
    """Return the distinct labels in the command-line `arguments`, or raise EbtfError if there are none.

    `arguments` may contain Bazel's test summary, quoted or not. Tests that passed in it are ignored.
    """
    lines = []
    for argument in arguments:
        if not SUMMARY_TOKEN.fullmatch(argument):
            lines += argument.splitlines()
    if len(lines) > 1:
        lines = [line for line in lines if not _IGNORED_SUMMARY_LINE.search(line)]
    if not lines:
        raise EbtfError(f"No label was given. {_SYNTAX_HINT}")
    labels = [label for line in lines for label in extract_labels(line)]
    return list(dict.fromkeys(labels))


def split_label(label: str) -> tuple[str, str]:
    """Return the package and the target name of the normalized `label`."""
    package, _, name = label.partition("//")[2].partition(":")
    return package, name


def get_repository(label: str) -> str:
    """Return the repository of `label`: "pypi_six" for @pypi_six//:pkg, and "" for TensorFlow's own."""
    return label.partition("//")[0].lstrip("@")


def get_file_path(label: str) -> str:
    """Return the path of the source file `label`, relative to its repository."""
    return "/".join(filter(None, split_label(label)))


def strip_device_suffix(label: str) -> str:
    """Return `label` without the _cpu or _gpu that TensorFlow's macros append."""
    return label.rpartition("_")[0] if label.endswith(("_cpu", "_gpu")) else label


def iter_matching_patterns(label: str) -> Iterator[str]:
    """Yield every normalized pattern that matches `label`, the most specific first."""
    package, _ = split_label(label)
    yield label
    yield from _list_wildcard_patterns(package)


def matches_pattern(pattern: str, label: str) -> bool:
    """Return whether the normalized `pattern` matches `label`."""
    return pattern in iter_matching_patterns(label)


def list_enclosing_patterns(pattern: str) -> list[str]:
    """Return every normalized pattern that matches all targets of `pattern`, the most specific first."""
    package, name = split_label(pattern)
    if not name:  # //package/..., which //package:all does not enclose
        root_package = package.removesuffix("...").rstrip("/")
        return list(_list_wildcard_patterns(root_package)[1:])
    wildcard_patterns = list(_list_wildcard_patterns(package))
    return wildcard_patterns if name == "all" else [pattern, *wildcard_patterns]


@cache
def _list_wildcard_patterns(package: str) -> tuple[str, ...]:
    """Return the patterns that match every target in `package`, the most specific first."""
    patterns = [f"//{package}:all"]
    while package:
        patterns.append(f"//{package}/...")
        package = package.rpartition("/")[0]
    return (*patterns, "//...")


def is_pattern(text: str) -> bool:
    """Return whether the normalized `text` is a wildcard pattern rather than a single label."""
    return text.endswith((":all", "/..."))


def is_check(label: str) -> bool:
    """Return whether `label` names an installation check rather than one of TensorFlow's tests."""
    return label.startswith(("//verify/", "//verify:"))


def is_same_test(first_label: str, second_label: str) -> bool:
    """Return whether `first_label` and `second_label` may name the same test in two TensorFlow releases.

    TensorFlow moves tests into subpackages, and adds the suffix _cpu.
    """
    first_package, first_name = split_label(first_label)
    second_package, second_name = split_label(second_label)
    outer_package, inner_package = sorted([first_package, second_package], key=len)
    is_nested = f"{inner_package}/".startswith(f"{outer_package}/")
    has_same_name = first_name.removesuffix("_cpu") == second_name.removesuffix("_cpu")
    return is_nested and has_same_name and not is_pattern(first_label)
