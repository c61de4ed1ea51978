"""One [[test]] table of an exclusion file, validated and normalized."""

import re
from dataclasses import dataclass, field
from typing import Any

from ebtf.core import labels
from ebtf.core.errors import EbtfError
from ebtf.core.records import AppliedExclusion, normalize_case_name
from ebtf.exclusions import conditions
from ebtf.exclusions.conditions import parse_choice, parse_string_list
from ebtf.util.serialization import json_keys

COMMON_ARCHITECTURE = "common"
LAYERS = ("shipped", "site", "easyconfig", "command line")  # in increasing precedence
EXPECTATIONS = ("pass", "skip", "fail", "flaky")  # in decreasing precedence within one file
_SIMPLE_LABEL = re.compile(
    r"//tensorflow(?:/\w+)*:\w+"
)  # matches nearly every target, and avoids the slower extract_labels
_KEYS = ("id", "targets", "expect", "cases", "reason", "link", "when")
_ARCHITECTURES = {
    COMMON_ARCHITECTURE: ("all", "any"),
    "x86_64": ("x86-64", "amd64", "x64"),
    "aarch64": ("arm64", "arm"),
    "ppc64le": ("ppc64el", "power", "powerpc64le"),
    "riscv64": (),
}
ARCHITECTURE_ALIASES = {alias: name for name, aliases in _ARCHITECTURES.items() for alias in (name, *aliases)}


def normalize_architecture(raw_name: str) -> str:
    """Return the canonical form of `raw_name`, such as x86_64 for amd64. Raise `EbtfError` if it is unknown."""
    return ARCHITECTURE_ALIASES[parse_choice(raw_name, ARCHITECTURE_ALIASES, "an architecture")]


@json_keys(
    id="id",
    targets="targets",
    expect="expect",
    reason="reason",
    link="link",
    cases="cases",
    when="when",
    arch="arch",
    layer="layer",
    origin="origin",
)
@dataclass(eq=False, kw_only=True)
class Entry:
    """The expected result of the tests in `targets` under the conditions `when`, with its reason."""

    id: str
    targets: list[str]
    expect: str
    reason: str
    link: str = ""
    cases: list[str] = field(default_factory=list)
    when: dict[str, Any] = field(default_factory=dict)
    arch: str = COMMON_ARCHITECTURE
    layer: str = "site"
    origin: str = ""  # its file, or its layer

    @classmethod
    def create(cls, targets: list[str], reason: str, arch: str = COMMON_ARCHITECTURE, **optional: Any) -> Entry:
        """Return a validated entry. `optional` takes expect, cases, when, link and id; empty values are ignored."""
        values = {key: value for key, value in optional.items() if value}
        return cls.parse({"targets": targets, "reason": reason, **values}, normalize_architecture(arch))

    @classmethod
    def parse(cls, table: dict[str, Any], arch: str, layer: str = "site", origin: str = "") -> Entry:
        """Return the entry for the [[test]] table `table`. Raise `EbtfError` if it is invalid."""
        table = _normalize_keys(table)
        if not table.get("targets"):
            raise EbtfError('`targets` is missing or empty. Add targets = ["//package:name"].')
        all_labels = [label for text in parse_string_list(table["targets"]) for label in _parse_labels(text)]
        targets = list(dict.fromkeys(all_labels))
        cases = [_parse_case_name(text) for text in parse_string_list(table["cases"])] if "cases" in table else []
        default = "fail" if cases else "skip"
        expect = parse_choice(table.get("expect", default), EXPECTATIONS, "a value of `expect`")
        if cases and expect != "fail":
            raise EbtfError(f'`cases` requires expect = "fail", not "{expect}". Change `expect`, or remove `cases`.')
        name = _get_string(table, "id")
        reason = _get_string(table, "reason")
        link = _get_string(table, "link")
        if not reason:
            raise EbtfError('`reason` is missing or empty. Add reason = "what goes wrong, and why".')
        when = conditions.parse_conditions(table.get("when", {}), arch)
        return cls(
            id=name or _derive_id(targets[0]),
            targets=targets,
            expect=expect,
            reason=reason,
            link=link,
            cases=cases,
            when=when,
            arch=arch,
            layer=layer,
            origin=origin,
        )

    @property
    def exclusion(self) -> AppliedExclusion:
        """The part of this entry that is stored with a test result."""
        return AppliedExclusion(
            self.id, self.expect, self.reason, link=self.link, cases=list(self.cases), origin=self.origin
        )

    def __str__(self) -> str:
        return f"{self.id} ({self.origin})"


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with lower-case keys. Raise `EbtfError` for an unknown, misplaced or repeated key."""
    normalized_table = {}
    for raw_name, value in table.items():
        if raw_name in conditions.CONDITION_TYPES:
            raise EbtfError(f"{raw_name!r} is a condition. Write when.{raw_name}.")
        if raw_name == "arch":
            raise EbtfError("`arch` is not a key: the file name sets the architecture. Move the entry to that file.")
        key = parse_choice(raw_name, _KEYS, "a key of an entry")
        if key in normalized_table:
            raise EbtfError(f"`{key}` is set twice. Remove one.")
        normalized_table[key] = value
    return normalized_table


def _parse_labels(text: str) -> list[str]:
    return [text] if _SIMPLE_LABEL.fullmatch(text) else labels.extract_labels(text)


def _parse_case_name(text: str) -> str:
    name = normalize_case_name(text)
    if "." not in name or name.endswith("*"):
        raise EbtfError(f"{text!r} is not the name of one case. Write Class.method, as in test.xml.")
    return name


def _get_string(table: dict[str, Any], key: str) -> str:
    value = table.get(key, "")
    if not isinstance(value, str):
        raise EbtfError(f"`{key}` must be a string in quotes.")
    return " ".join(value.split())


def _derive_id(target: str) -> str:
    """Return a default id: the last component of `target` that is not a wildcard."""
    components = [part for part in re.split(r"[/:]", target) if part not in ("", "...", "all")]
    return components[-1] if components else "everything"
