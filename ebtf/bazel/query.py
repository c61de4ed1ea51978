"""Running `bazel query` and parsing the rules in its XML output."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from ebtf.bazel.client import Bazel
from ebtf.core.errors import EbtfError


@dataclass(kw_only=True)
class Rule:
    """A target that a BUILD file declares with a rule."""

    label: str
    rule_class: str  # such as py_test
    attributes: dict[str, Any]  # each value is a string, a list or a dictionary
    inputs: list[str]  # the labels in all of its attributes
    build_file: Path

    def get_values(self, *attribute_names: str) -> list[str]:
        """Return the values of the attributes `attribute_names` as one flat list."""
        values = []
        for name in attribute_names:
            value = self.attributes.get(name, [])
            if isinstance(value, str):
                values.append(value)
            else:
                values.extend(value)
        return values


def format_target_set(patterns: Iterable[str]) -> str:
    """Return the query expression for the union of `patterns`."""
    quoted_patterns = " ".join(f'"{pattern}"' for pattern in patterns)
    return f"set({quoted_patterns})"


def query_rules(bazel: Bazel, expression: str, log_path: Path) -> tuple[dict[str, Rule], bool]:
    """Return `{label: rule}` for the query `expression`, and whether `bazel` could load every package in it.

    Bazel's messages are written to `log_path`.
    """
    rules = {}
    with tempfile.TemporaryFile(dir=log_path.parent) as output:
        is_complete = bazel.run_query(expression, output, log_path)
        if output.tell():
            output.seek(0)
            try:
                rules = {rule.label: rule for rule in _parse_rules(output)}
            except ElementTree.ParseError as error:
                raise EbtfError(
                    f"The output of `bazel query` is not XML ({error}). "
                    f"If {bazel.executable} is a wrapper script, make it print nothing to standard output."
                ) from None
    return rules, is_complete


def _parse_rules(stream: IO[bytes]) -> Iterator[Rule]:
    """Yield the rules in `stream`, the XML output of a query."""
    for _, element in ElementTree.iterparse(stream):
        if element.tag != "rule":
            continue
        attribute_elements = [child for child in element if not child.tag.startswith("rule-")]
        location = element.get("location", "")  # PATH:LINE:COLUMN
        yield Rule(
            label=_normalize_repository(element.attrib["name"]),
            rule_class=element.attrib["class"],
            attributes={child.get("name", ""): _parse_value(child) for child in attribute_elements},
            inputs=[_normalize_repository(child.attrib["name"]) for child in element.findall("rule-input")],
            build_file=Path(re.sub(r"(:\d+)+$", "", location)),
        )
        element.clear()


def _parse_value(element: ElementTree.Element) -> Any:
    """Return the value of the attribute `element` as a string, a list or a dictionary."""
    if element.tag == "list":
        return [_parse_value(child) for child in element]
    if element.tag == "dict":
        return {_parse_value(pair[0]): _parse_value(pair[1]) for pair in element}
    value = element.get("value", "")
    return _normalize_repository(value) if element.tag == "label" else value


def _normalize_repository(label: str) -> str:
    """Return `label` as //package:name if it is in TensorFlow's repository, or else as @repository//package:name."""
    label = re.sub("^@@", "@", label)
    return re.sub(r"^@(org_tensorflow)?//", "//", label)
