"""Input and output that the actions of `ebtf exclusions` share."""

import argparse
import re
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from ebtf.core import labels
from ebtf.exclusions import Entry, conditions, store
from ebtf.util.serialization import encode_json

_LINE_WITH_LABEL = re.compile(r"""\s*['"]?-?@*//""")


def read_labels(arguments: list[str]) -> list[str]:
    """Return the labels in `arguments` or, if that is `["-"]`, those in Bazel's test summary on stdin."""
    if arguments == ["-"]:
        arguments = [line for line in sys.stdin if _LINE_WITH_LABEL.match(line)]
    return labels.parse_label_arguments(arguments)


def format_entry(entry: Entry, overriding_ids: Mapping[str, str] | None = None) -> str:
    """Return `entry` as text. `overriding_ids` maps a target to the ID of the entry that takes precedence for it."""
    lines = []
    for target in entry.targets:
        overriding_id = (overriding_ids or {}).get(target)
        lines.append(f"{target}  (overridden by {overriding_id})" if overriding_id else target)
    if entry.cases:
        lines.append(f"cases: {', '.join(entry.cases)}")
    if entry.when:
        lines.append(f"when: {conditions.format_conditions(entry.when)}")
    lines += filter(None, [entry.reason, entry.link])
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{entry.id}: {entry.expect} ({entry.layer}, {entry.origin})\n{body}"


def print_result(args: argparse.Namespace, json_fields: dict[str, Any], lines: list[str]) -> None:
    """Print `json_fields` as a JSON object if `args.json` is set, and `lines` otherwise."""
    if args.json:
        print(encode_json({"format": store.FORMAT, **json_fields}))
    else:
        print("\n".join(lines))
