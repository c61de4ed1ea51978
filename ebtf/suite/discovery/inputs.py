"""Determine whether a test can run outside the build tree, and which input files it then requires."""

import re
import shlex
from collections.abc import Iterator

from ebtf.bazel.query import Rule
from ebtf.core import labels
from ebtf.suite.discovery.graph import DEPENDENCY_ATTRIBUTES, GROUP_RULES, DependencyGraph
from ebtf.suite.discovery.imports import imports_tensorflow_first
from ebtf.suite.model import TestTarget

# Libraries that the wheel contains, and files from the select() branches for Windows or for dynamically loaded kernels.
_IGNORED_DEPENDENCY = re.compile(r"libtensorflow_framework|libtfkernel_|win_pip_package_marker|\.pyd$")
_LOCATION_VARIABLE = re.compile(r"\$\((?:location|rootpath)s? ([^)]+)\)")


def resolve_test_inputs(test: TestTarget, rule: Rule, graph: DependencyGraph) -> None:
    """Set the files, arguments and environment of `test` from its `rule` and its dependencies in `graph`.

    If the test cannot run against an installation, set `test.build_tree_reason` instead.
    """
    test.rule_kind = rule.rule_class
    test.build_tree_reason = _get_build_tree_reason(rule, graph)
    if test.build_tree_reason:
        return

    test.main_file = _find_main_file(rule, graph)
    dependencies = _expand_labels(graph, rule.get_values(*DEPENDENCY_ATTRIBUTES))
    test.files = sorted(filter(None, map(graph.get_source_path, dependencies)))
    test.args = _expand_arguments(rule, graph)
    test.env = rule.attributes.get("env", {})
    main_path = graph.source.root / test.main_file
    test.forkable = not test.env and imports_tensorflow_first(main_path.read_bytes())


def _get_build_tree_reason(rule: Rule, graph: DependencyGraph) -> str:
    """Return why the test `rule` in `graph` must run in the build tree, or "" if it can run against an installation."""
    if rule.rule_class != "py_test":
        return f"it is a {rule.rule_class}"
    if {"no_pip", "nopip"} & set(rule.get_values("tags")):
        return "it is tagged no_pip"
    if not _find_main_file(rule, graph):
        return "its main file is generated"
    if generated_label := next(_iter_generated_dependencies(rule, graph), ""):
        return f"it depends on the build output {generated_label}"
    if any("$(" in _LOCATION_VARIABLE.sub("", argument) for argument in rule.get_values("args")):
        return "its arguments contain Bazel's Make variables"
    return ""


def _iter_generated_dependencies(rule: Rule, graph: DependencyGraph) -> Iterator[str]:
    """Yield the dependencies of the test `rule` in `graph` that are neither source files nor available in the wheel."""
    # A test locates its data relative to its own file, so data in the wheel does not satisfy the dependency.
    data_labels = _expand_labels(graph, rule.get_values("data"))
    code_labels = _expand_labels(graph, rule.get_values("srcs", "deps"))
    missing_code = [label for label in code_labels if not graph.is_in_wheel(label) and not graph.is_downloaded(label)]
    for label in [*data_labels, *missing_code]:
        if not graph.get_source_path(label) and not _IGNORED_DEPENDENCY.search(label):
            yield label


def _expand_arguments(rule: Rule, graph: DependencyGraph) -> list[str]:
    """Return the tokenized `args` of `rule`, with each $(location LABEL) replaced by its source paths in `graph`."""
    package, _ = labels.split_label(rule.label)

    def expand_location(match: re.Match[str]) -> str:
        label = match[1]
        if not label.startswith("//"):
            label = f"//{package}:{label.lstrip(':')}"
        return " ".join(map(graph.get_source_path, _expand_labels(graph, [label])))

    arguments = []
    for text in rule.get_values("args"):
        arguments += shlex.split(_LOCATION_VARIABLE.sub(expand_location, text))
    return arguments


def _expand_labels(graph: DependencyGraph, target_labels: list[str], visited: set[str] | None = None) -> Iterator[str]:
    """Yield `target_labels`, recursively replacing each expandable rule in `graph` by its contents.

    `visited` holds the labels that the recursion has already processed.
    """
    visited = set() if visited is None else visited
    for label in target_labels:
        if label in visited:
            continue
        visited.add(label)
        rule = graph.rules.get(label)
        if rule and _is_expandable(rule, graph):
            yield from _expand_labels(graph, rule.get_values(*DEPENDENCY_ATTRIBUTES), visited)
        else:
            yield label


def _is_expandable(rule: Rule, graph: DependencyGraph) -> bool:
    """Return whether `rule` is a file group or alias of TensorFlow, or a library that is not in `graph`'s wheel."""
    if labels.get_repository(rule.label):
        return False
    if rule.rule_class in GROUP_RULES:
        return True
    return rule.rule_class == "py_library" and not graph.is_in_wheel(rule.label)


def _find_main_file(rule: Rule, graph: DependencyGraph) -> str:
    """Return the path of the main file of the test `rule`, or "" if it is not a source file in `graph`."""
    # The `main` attribute need not be a file's label: Bazel matches it against the path suffixes of `srcs`.
    main_label = rule.attributes.get("main") or f"{rule.label}.py"
    _, path_suffix = labels.split_label(main_label)
    for path in map(graph.get_source_path, rule.get_values("srcs")):
        if f"/{path}".endswith(f"/{path_suffix}"):
            return path
    return ""
