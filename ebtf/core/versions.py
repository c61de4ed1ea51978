"""Parsing the version numbers of TensorFlow, CUDA and Python, and matching them against ranges."""

import re
import reprlib
from functools import cache
from typing import Annotated

from packaging.specifiers import SpecifierSet

from ebtf.core.errors import EbtfError
from ebtf.util.serialization import SchemaError

_RANGE_CLAUSE = re.compile(r"\s*(==|!=|<=|>=|<|>|)\s*(\d+(?:\.\d+)*)(?:\.\*)?\s*", re.ASCII)
MAX_DIGIT_COUNT = 64  # in one component of a version; int() raises ValueError above 4,300
_OVERSIZED_NUMBER = re.compile(rf"\d{{{MAX_DIGIT_COUNT + 1}}}")


def _validate_version(version: str) -> None:
    if _OVERSIZED_NUMBER.search(version):
        raise SchemaError(f"the version has a number of more than {MAX_DIGIT_COUNT} digits")


VersionString = Annotated[str, _validate_version]  # for the fields of stored classes


def parse_version(version: str) -> tuple[int, ...]:
    """Return the leading numbers of `version`: (2, 4, 0) for "2.4.0-rc1", and (9, 0) for compute capability "9.0a".

    Return () if `version` starts with no number, or if one of its numbers has more than MAX_DIGIT_COUNT digits.
    """
    match = re.match(r"v?(\d+(?:\.\d+)*)", version.strip())
    if not match or _OVERSIZED_NUMBER.search(match[1]):
        return ()
    return tuple(map(int, match[1].split(".")))


@cache
def _parse_range(version_range: str) -> list[tuple[str, tuple[int, ...]]]:
    """Return the operator and the bound of each clause of `version_range`, or raise EbtfError."""
    if _OVERSIZED_NUMBER.search(version_range):
        shortened_range = reprlib.repr(version_range)
        raise EbtfError(f"The version range {shortened_range} has a number of more than {MAX_DIGIT_COUNT} digits.")
    matches = [_RANGE_CLAUSE.fullmatch(clause) for clause in version_range.split(",")]
    if not all(matches):
        raise EbtfError(
            f'{version_range!r} is not a range of versions. Use numbers without suffixes, as in "2.4" or ">=2.4,<2.9".'
        )
    return [(match[1] or "==", parse_version(match[2])) for match in matches if match]


@cache
def _create_specifier_set(version_range: str) -> SpecifierSet:
    """Translate `version_range` for `packaging`. In a range, 2.4 means all of 2.4.x: ==2.4 and <=2.4 include 2.4.1."""
    specifiers = []
    for operator, bound in _parse_range(version_range):
        version = _format_version(bound)
        next_version = _format_version(_increment_version(bound))
        translations = {
            "==": f"=={version}.*",
            "!=": f"!={version}.*",
            "<=": f"<{next_version}",
            ">": f">={next_version}",
        }
        specifiers.append(translations.get(operator, operator + version))
    return SpecifierSet(",".join(specifiers))


def _format_version(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _increment_version(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return (*numbers[:-1], numbers[-1] + 1)


def is_in_ranges(ranges: list[str], version: str) -> bool:
    """Return whether `version` is in at least one of `ranges`."""
    return any(_is_in_range(version_range, version) for version_range in ranges)


@cache
def _is_in_range(version_range: str, version: str) -> bool:
    numbers = parse_version(version)
    return bool(numbers) and _format_version(numbers) in _create_specifier_set(version_range)


@cache
def is_empty_range(version_range: str) -> bool:
    """Return whether `version_range` contains no version."""
    # A range that contains any version also contains 0, one of its bounds, or the successor of a bound.
    bounds = get_range_bounds(version_range)
    candidates = [(0,), *bounds, *map(_increment_version, bounds)]
    return not any(_is_in_range(version_range, _format_version(candidate)) for candidate in candidates)


def get_range_bounds(version_range: str) -> list[tuple[int, ...]]:
    """Return the versions that appear in `version_range`."""
    return [bound for _, bound in _parse_range(version_range)]


def is_supported_python(version: str) -> bool:
    """Return whether the checks and the test launcher can run on Python `version`."""
    return parse_version(version) >= (3, 6)
