"""Query Bazel for TensorFlow's test targets, and create a suite of those that match a filter."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ebtf.bazel import query
from ebtf.bazel.client import Bazel, PackageLoadError
from ebtf.core import labels
from ebtf.core.errors import EbtfError, format_truncated_list
from ebtf.core.results import BuildInfo
from ebtf.core.source import SourceTree, get_wheel_target
from ebtf.suite.discovery.graph import DependencyGraph
from ebtf.suite.discovery.inputs import resolve_test_inputs
from ebtf.suite.discovery.packages import TestPackages
from ebtf.suite.filters import TestFilter
from ebtf.suite.model import Suite, TestTarget
from ebtf.util import logs

# Bazel's defaults for a test without a `size` or `timeout` attribute.
DEFAULT_SIZE = "medium"
DEFAULT_TIMEOUT_BY_SIZE = {"small": "short", "medium": "moderate", "large": "long", "enormous": "eternal"}


@dataclass
class Selection:
    """The result of test selection: a suite that is not stored yet, and the Python dependencies of its tests."""

    suite: Suite
    packages: TestPackages
    unloaded_dependencies: list[str]  # labels in repositories that Bazel could not fetch
    missing_imports: dict[str, list[TestTarget]] = field(default_factory=dict)  # unavailable module -> its importers


def select_tests(
    bazel: Bazel,
    source: SourceTree,
    test_filter: TestFilter,
    build: BuildInfo,
    log_path: Path,
    loadable_repositories: Collection[str] | None = None,
) -> Selection:
    """Return the tests in `source` that match `test_filter`, as a suite for `build`, with their inputs resolved.

    The output of `bazel` goes to `log_path`. If `loadable_repositories` is not None, all other external repositories
    are stubs and are not queried.
    """
    rules = query_tests(bazel, test_filter.search_patterns, log_path)
    suite = _create_suite(bazel, rules, test_filter, build, log_path)
    suite.files_directory = source.root

    def is_loadable(label: str) -> bool:
        if loadable_repositories is None:
            return True
        return labels.get_repository(label) in ("", *loadable_repositories) and not label.startswith("//external:")

    def query_patterns(patterns: list[str]) -> dict[str, query.Rule]:
        loadable_patterns = list(filter(is_loadable, patterns))
        if not loadable_patterns:
            return {}
        matching_rules, _ = query.query_rules(bazel, query.format_target_set(loadable_patterns), log_path)
        return matching_rules

    python_tests = [rules[test.label] for test in suite.tests if rules[test.label].rule_class == "py_test"]
    graph = DependencyGraph(source, get_wheel_target(build.version), python_tests, query_patterns)
    for test in suite.tests:
        resolve_test_inputs(test, rules[test.label], graph)

    unloaded_dependencies = list(filter(is_loadable, graph.find_unloaded_dependencies()))
    if unloaded_dependencies:
        query_patterns(unloaded_dependencies)  # writes the error to the log
        suite.notes.append(
            f"Tests may fail because Bazel cannot load their dependencies "
            f"{format_truncated_list(unloaded_dependencies)}: {logs.read_error_line(log_path)}"
        )
    return Selection(suite, TestPackages.from_graph(graph), unloaded_dependencies)


def query_tests(bazel: Bazel, patterns: list[str], log_path: Path) -> dict[str, query.Rule]:
    """Return the rule of every test that `patterns` match, by label. The output of `bazel` goes to `log_path`.

    Raise PackageLoadError if a package fails to load, because its tests would otherwise be omitted silently.
    """
    rules, is_complete = query.query_rules(bazel, f"tests({query.format_target_set(patterns)})", log_path)
    if is_complete:
        return rules
    matched_patterns = {pattern for label in rules for pattern in labels.iter_matching_patterns(label)}
    unmatched_patterns = [pattern for pattern in patterns if pattern not in matched_patterns]
    raise PackageLoadError(
        f"Bazel cannot load all of {format_truncated_list(unmatched_patterns or patterns)}: "
        f"{logs.read_error_line(log_path)}\n    Log: {log_path}"
    )


def _create_suite(
    bazel: Bazel, rules: dict[str, query.Rule], test_filter: TestFilter, build: BuildInfo, log_path: Path
) -> Suite:
    """Return a suite for `build` of the `rules` that match `test_filter`. Raise EbtfError if none does."""

    @cache
    def get_test_suites() -> dict[str, query.Rule]:
        search_expression = query.format_target_set(test_filter.search_patterns)
        return query.query_rules(bazel, f"kind(test_suite, {search_expression})", log_path)[0]

    expanded_filter = test_filter
    if any(pattern.startswith("-") for pattern in test_filter.patterns):
        expanded_filter = _expand_test_suites(bazel, test_filter, get_test_suites(), log_path)
    suite = Suite(
        build=build,
        tests=[],
        search_patterns=test_filter.search_patterns,
        discovered_labels=sorted(rules),
        skip_patterns=expanded_filter.get_skip_patterns(rules),
    )
    devices_by_label = {
        label: test_filter.get_matching_devices(_get_filter_values(rules[label])) for label in suite.discovered_labels
    }
    # As in Bazel, a wildcard pattern does not select a test that is tagged `manual`.
    excluded_labels = {label for label, devices in devices_by_label.items() if devices and _is_manual(rules[label])}
    if excluded_labels:
        excluded_labels -= _query_explicit_tests(bazel, test_filter, get_test_suites(), log_path)

    for label, devices in devices_by_label.items():
        if devices and label not in excluded_labels:
            suite.tests.append(_create_test_target(rules[label], devices))
        elif label in test_filter.search_patterns:
            size = _get_size(rules[label])
            suite.notes.append(f"{label} was requested, but the filters exclude its tags or its size ({size}).")
    if not suite.tests:
        raise _create_empty_selection_error(test_filter, len(rules))
    for device in test_filter.filters:
        if not any(device in test.devices for test in suite.tests):
            suite.notes.append(f"No {device.upper()} test is selected.")
    return suite


def _create_test_target(rule: query.Rule, devices: list[str]) -> TestTarget:
    """Return the target for the test `rule` on `devices`. Its inputs are not resolved yet."""
    shard_count = int(rule.attributes.get("shard_count") or 1)
    return TestTarget(
        rule.label,
        devices,
        size=_get_size(rule),
        shard_count=max(1, shard_count),
        tags=rule.get_values("tags"),
        flaky=rule.attributes.get("flaky") == "true",
    )


def _create_empty_selection_error(test_filter: TestFilter, test_count: int) -> EbtfError:
    """Return the error for a `test_filter` that excludes all `test_count` tests that its patterns match."""
    descriptions = [
        f"{device}: tags {filters['tag']}, sizes {filters['size']}" for device, filters in test_filter.filters.items()
    ]
    patterns = format_truncated_list(test_filter.search_patterns)
    return EbtfError(
        f"No test is selected: the filters exclude all {test_count} tests in {patterns}. "
        f"Change the target patterns or the filters.\nFilters: {'; '.join(descriptions)}."
    )


def _get_size(rule: query.Rule) -> str:
    """Return the size of the test `rule`."""
    return rule.attributes.get("size", DEFAULT_SIZE)


def _is_manual(rule: query.Rule) -> bool:
    """Return whether `rule` is tagged `manual`."""
    return "manual" in rule.get_values("tags")


def _get_filter_values(rule: query.Rule) -> dict[str, list[str]]:
    """Return the values of the test `rule` that filters are applied to, by filter kind."""
    size = _get_size(rule)
    timeout = rule.attributes.get("timeout") or DEFAULT_TIMEOUT_BY_SIZE.get(size, "")
    language = rule.rule_class.removesuffix("_test")
    return {"tag": rule.get_values("tags"), "size": [size], "timeout": [timeout], "lang": [language]}


def _expand_test_suites(
    bazel: Bazel, test_filter: TestFilter, test_suites: Collection[str], log_path: Path
) -> TestFilter:
    """Return `test_filter` with each pattern that is one of `test_suites` replaced by its tests, as Bazel does."""
    patterns = []
    for pattern in test_filter.patterns:
        label = pattern.removeprefix("-")
        members = sorted(query_tests(bazel, [label], log_path)) if label in test_suites else [label]
        patterns += [pattern.removesuffix(label) + member for member in members]
    return replace(test_filter, patterns=patterns)


def _query_explicit_tests(
    bazel: Bazel, test_filter: TestFilter, test_suites: dict[str, query.Rule], log_path: Path
) -> set[str]:
    """Return the tests that `test_filter` requests by label, directly or through one of `test_suites`."""
    skip_patterns = set(test_filter.get_skip_patterns(test_suites))
    explicit_labels = [pattern for pattern in test_filter.search_patterns if not labels.is_pattern(pattern)]
    for label, rule in test_suites.items():
        if not _is_manual(rule) and skip_patterns.isdisjoint(labels.iter_matching_patterns(label)):
            explicit_labels.append(label)
    if not explicit_labels:
        return set()
    tests, _ = query.query_rules(bazel, f"tests({query.format_target_set(explicit_labels)})", log_path)
    return set(tests)
