"""The `when` table of an entry: a fixed set of conditions, all of which must be met."""

import operator
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

from ebtf.core.errors import EbtfError, suggest_closest_match
from ebtf.core.results import BuildInfo
from ebtf.core.versions import get_range_bounds, is_in_ranges
from ebtf.host.node import Node

DEVICES = ("cpu", "gpu")
Facts = dict[str, Any]  # an absent fact is unknown, and contradicts no condition


def parse_string_list(value: Any) -> list[str]:
    """Return `value`, a string or a list of strings, as a list of unique strings."""
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if not items or not all(isinstance(item, str) and item.strip() for item in items):
        raise EbtfError(f"{value!r} must be a non-empty string in quotes, or a list of such strings.")
    return list(dict.fromkeys(item.strip() for item in items))


def parse_choice(raw_value: Any, choices: Collection[str], description: str) -> str:
    """Return `raw_value` in lower case. Raise `EbtfError` with `description` unless it is one of `choices`."""
    name = str(raw_value).strip().lower()
    if name not in choices:
        hint = f" Choose from: {', '.join(sorted(choices))}." if 0 < len(choices) < 20 else ""
        raise EbtfError(f"{raw_value!r} is not {description}.{suggest_closest_match(name, choices)}{hint}")
    return name


@cache
def _get_cpus(arch: str) -> dict[str, Any]:
    """Return archspec's microarchitectures for `arch`, by name."""
    import archspec.cpu  # slow to import, and few entries need it

    return {name: cpu for name, cpu in archspec.cpu.TARGETS.items() if arch in ("common", cpu.family.name)}


@cache
def _get_feature_aliases() -> set[str]:
    from archspec.cpu.alias import FEATURE_ALIASES

    return set(FEATURE_ALIASES)


@cache
def _get_known_features(arch: str) -> set[str]:
    cpus = _get_cpus(arch).values()
    features = {feature for cpu in cpus for feature in cpu.features}
    return features | {alias for alias in _get_feature_aliases() if any(alias in cpu for cpu in cpus)}


def _has_feature(node: Node, feature: str) -> bool:
    """Return whether the CPU of `node` has `feature`, which may be an archspec alias."""
    if feature in node.features:
        return True
    return feature in _get_feature_aliases() and feature in _get_cpus("common").get(node.microarchitecture, ())


def _parse_ranges(value: Any, arch: str) -> list[str]:
    """Return `value` as a list of version ranges. Raise `EbtfError` if one is malformed."""
    ranges = parse_string_list(value)
    for text in ranges:
        get_range_bounds(text)
    return ranges


def _parse_microarchitectures(value: Any, arch: str) -> list[str]:
    return [
        parse_choice(name, _get_cpus(arch), f"a CPU that archspec knows for {arch}")
        for name in parse_string_list(value)
    ]


def _parse_features(value: Any, arch: str) -> list[str]:
    return [
        parse_choice(name, _get_known_features(arch), f"a feature that archspec knows for {arch}")
        for name in parse_string_list(value)
    ]


def _matches_module(patterns: list[str], module_name: str) -> bool:
    """Return whether a glob in `patterns` matches `module_name`, with or without the directories of a hierarchy."""
    return bool(module_name) and any(
        fnmatchcase(module_name, pattern) or fnmatchcase(module_name, f"*/{pattern}") for pattern in patterns
    )


def _parse_boolean(value: Any, arch: str) -> bool:
    if not isinstance(value, bool):
        raise EbtfError(f"{value!r} must be true or false, without quotes.")
    return value


class _ConditionType(NamedTuple):
    """How to parse the value of one key of `when`, and how to evaluate it against the fact named `fact`."""

    parse: Callable[[Any, str], Any]  # validates and normalizes a value, given the architecture of its file
    fact: str
    is_met: Callable[[Any, Any], bool]  # takes the parsed value and the fact


CONDITION_TYPES = {
    "tensorflow": _ConditionType(_parse_ranges, "tensorflow", is_in_ranges),
    "module": _ConditionType(lambda value, _: parse_string_list(value), "module", _matches_module),
    "cuda": _ConditionType(_parse_ranges, "cuda", is_in_ranges),
    "gpu_capability": _ConditionType(
        _parse_ranges, "node", lambda expected, node: any(is_in_ranges(expected, gpu.capability) for gpu in node.gpus)
    ),
    "device": _ConditionType(lambda value, _: parse_choice(value, DEVICES, "a device"), "device", operator.eq),
    "microarchitecture": _ConditionType(
        _parse_microarchitectures, "node", lambda expected, node: node.microarchitecture in expected
    ),
    "cpu_has": _ConditionType(
        _parse_features, "node", lambda expected, node: all(_has_feature(node, name) for name in expected)
    ),
    "cpu_lacks": _ConditionType(
        _parse_features, "node", lambda expected, node: not any(_has_feature(node, name) for name in expected)
    ),
    "system_libs": _ConditionType(
        lambda value, _: [name.lower() for name in parse_string_list(value)],
        "system_libs",
        lambda expected, system_libs: {*expected} <= {*system_libs},
    ),
    "cores": _ConditionType(
        _parse_ranges,
        "node",
        lambda expected, node: node.core_count > 0 and is_in_ranges(expected, str(node.core_count)),
    ),
    "root": _ConditionType(_parse_boolean, "node", lambda expected, node: expected == node.is_root_user),
}


def parse_conditions(table: Any, arch: str) -> dict[str, Any]:
    """Return the normalized form of the `when` table `table`, from the file for `arch`.

    Raise `EbtfError` for an invalid key or value.
    """
    if not isinstance(table, dict):
        raise EbtfError('`when` must be a table, as in when.tensorflow = ">=2.4".')
    when = {}
    for raw_key, value in table.items():
        key = parse_choice(raw_key, CONDITION_TYPES, "a key of `when`")
        if key in when:
            raise EbtfError(f"when.{key} is set twice. Remove one.")
        try:
            when[key] = CONDITION_TYPES[key].parse(value, arch)
        except EbtfError as error:
            raise EbtfError(f"when.{key}: {error}") from None
    return when


def parse_condition_arguments(texts: list[str]) -> dict[str, Any]:
    """Return an unvalidated `when` table from the KEY=VALUE strings `texts`. A repeated key gives a list."""
    when: dict[str, Any] = {}
    for text in texts:
        match = re.fullmatch(r"\s*(?:when\.)?(\w+)\s*(?:=(?!=\d)|(?=[<>!=]))(.*)", text)
        if not match:
            raise EbtfError(f"{text!r} is not KEY=VALUE. Write, for example, cpu_lacks=avx512f.")
        when.setdefault(match[1].lower(), []).append(match[2].strip())
    for key, values in when.items():
        if len(values) == 1:
            when[key] = {"true": True, "false": False}.get(values[0].lower(), values[0])
    return when


def get_build_facts(build: BuildInfo) -> Facts:
    """Return the facts about `build` that conditions can test."""
    return {"tensorflow": build.version, "module": build.module, "cuda": build.cuda, "system_libs": build.system_libs}


def find_unmet_keys(when: dict[str, Any], facts: Facts) -> list[str]:
    """Return the keys of `when` that `facts` contradict."""
    unmet_keys = []
    for key, expected in when.items():
        condition = CONDITION_TYPES[key]
        if condition.fact in facts and not condition.is_met(expected, facts[condition.fact]):
            unmet_keys.append(key)
    return unmet_keys


def find_undetermined_keys(when: dict[str, Any], facts: Facts) -> list[str]:
    """Return the keys of `when` that cannot be evaluated with `facts`."""
    return [key for key in when if CONDITION_TYPES[key].fact not in facts]


def format_conditions(when: dict[str, Any]) -> str:
    """Return the table `when` as one line of text."""

    def format_value(key: str, value: Any) -> str:
        separator = " and " if key in ("cpu_has", "cpu_lacks", "system_libs") else " or "
        return separator.join(value) if isinstance(value, list) else str(value).lower()

    return "; ".join(f"{key} {format_value(key, value)}" for key, value in when.items())
