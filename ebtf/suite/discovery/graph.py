"""The Python part of TensorFlow's BUILD graph: the contents of the wheel, and the other dependencies of the tests."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from ebtf.bazel.query import Rule
from ebtf.core import labels
from ebtf.core.source import SourceTree

GROUP_RULES = ("filegroup", "alias", "bind")
TRANSITIVE_RULES = (*GROUP_RULES, "py_library", "py_binary", "py_test")  # they forward dependencies to dependents
DEPENDENCY_ATTRIBUTES = ("srcs", "data", "deps", "actual")


class DependencyGraph:
    """The transitive dependencies of a set of tests and of the wheel.

    Bazel's deps() function would download every repository that any branch of a select() refers to. This class loads
    only the packages that are reachable through Python rules.
    """

    def __init__(
        self,
        source: SourceTree,
        wheel_label: str,
        tests: Iterable[Rule],
        query_patterns: Callable[[list[str]], dict[str, Rule]],
    ):
        """Load the dependencies of `tests` and of `wheel_label` in `source`.

        `query_patterns(patterns)` must return the rules that the target patterns match, by label.
        """
        self.source = source
        self.wheel_label = wheel_label
        self.rules = {test.label: test for test in tests}
        self.get_source_path = cache(self._find_source_path)
        test_labels = list(self.rules)
        queried_patterns: set[str] = set()
        while test_labels:
            patterns = set(self._iter_unloaded_patterns([wheel_label, *test_labels])) - queried_patterns
            if not patterns:
                break
            queried_patterns |= patterns
            self.rules.update(query_patterns(sorted(patterns)))
        self.test_dependencies = self._compute_closure(test_labels)
        self._wheel_dependencies = self._compute_closure([wheel_label])

    def is_in_wheel(self, label: str) -> bool:
        """Return whether the wheel contains the target `label`."""
        if self.wheel_label in self.rules:
            return label in self._wheel_dependencies
        # The wheel's package may fail to load in a source tree in which ./configure has not run.
        return label not in self.rules or self.rules[label].attributes.get("testonly") != "true"

    def is_downloaded(self, label: str) -> bool:
        """Return whether `label` is in an external repository that is not vendored in the source tree, as XLA is."""
        if not labels.get_repository(label):
            return label.startswith("//external:") and label not in self.rules
        if label not in self.rules:
            return True
        package_directory = self.get_package_directory(label).resolve()
        return self.source.root.resolve() not in package_directory.parents

    def find_unloaded_dependencies(self) -> list[str]:
        """Return the dependencies of the tests that are in repositories that Bazel could not fetch."""
        fetched_repositories = {"", *map(labels.get_repository, self.rules)}
        return sorted(
            label for label in self.test_dependencies if labels.get_repository(label) not in fetched_repositories
        )

    def get_package_directory(self, label: str) -> Path:
        """Return the directory of the BUILD file that declares the rule `label`."""
        return self.rules[label].build_file.parent

    def _find_source_path(self, label: str) -> str:
        """Return the relative path of `label` if it is one of TensorFlow's source files, or "" otherwise."""
        if labels.get_repository(label):
            return ""
        path = labels.get_file_path(label)
        is_source_file = (self.source.root / path).is_file() and label not in self.rules
        return path if is_source_file else ""

    def _compute_closure(self, root_labels: Iterable[str]) -> set[str]:
        """Return `root_labels` and their transitive dependencies."""
        visited = set(root_labels)
        stack = list(visited)
        while stack:
            new_labels = set(self._get_direct_dependencies(stack.pop())) - visited
            visited |= new_labels
            stack += new_labels
        return visited

    def _get_direct_dependencies(self, label: str) -> list[str]:
        """Return the targets that `label` forwards to its dependents. External targets count only as Python deps."""
        rule = self.rules.get(label)
        if not rule:
            return []
        if labels.get_repository(label):
            return rule.get_values("deps", "actual") if rule.rule_class in TRANSITIVE_RULES else []
        if rule.rule_class in TRANSITIVE_RULES:
            return _remove_external_labels(rule.get_values("srcs", "data")) + rule.get_values("deps", "actual")
        package, _ = labels.split_label(label)
        wheel_package, _ = labels.split_label(self.wheel_label)
        if package == wheel_package:  # its rule classes differ between TensorFlow versions
            return _remove_external_labels(rule.inputs)
        return []

    def _iter_unloaded_patterns(self, root_labels: Iterable[str]) -> Iterator[str]:
        """Yield patterns for the dependencies of `root_labels` that are not loaded yet.

        The patterns match whole packages, which reduces the number of Bazel queries.
        """
        for label in self._compute_closure(root_labels):
            if label in self.rules or self.get_source_path(label):
                continue
            package = label.partition(":")[0]
            yield label if package == "//external" else f"{package}:all"


def _remove_external_labels(target_labels: Iterable[str]) -> list[str]:
    """Return those of `target_labels` that are in TensorFlow's own repository."""
    return [label for label in target_labels if not labels.get_repository(label)]
