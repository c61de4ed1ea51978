"""Convert an easyconfig's negative test_targets to entries. The file is parsed, not run, to preserve its comments."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from ebtf.core import labels
from ebtf.core.errors import EbtfError
from ebtf.core.versions import parse_version
from ebtf.exclusions.entry import Entry

_PARAMETER = "test_targets"
_CONTAINER_NODES = (ast.List, ast.Tuple, ast.Starred, ast.Load, ast.Add)


@dataclass
class _Target:
    label: str
    negative: bool
    line: int


class Easyconfig:
    """The version and the test_targets of the easyconfig at `path`, as far as static analysis determines them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.import_warnings: list[str] = []  # values that cannot be determined without running the file
        if not path.exists():
            raise EbtfError(f"File {path} does not exist. Pass the easyconfig's path, which `eb --search` prints.")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # written for an older Python
                self._tree = ast.parse(text)
        except (SyntaxError, ValueError) as error:
            raise EbtfError(f"{path} is not a valid easyconfig: {error}.") from None
        self._lines = text.split("\n")
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        comments = (token for token in tokens if token.type == tokenize.COMMENT)
        self._comments = {token.start[0]: token.string.lstrip("#").strip() for token in comments}
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}
        self.version = self._find_version()
        self._targets = list(self._filter_effective_targets(list(self._iter_targets())))

    def is_excluded(self, label: str) -> bool:
        """Return whether test_targets excludes the test `label`. The last matching target takes precedence."""
        for target in reversed(self._targets):
            if target.label in labels.list_enclosing_patterns(label):
                return target.negative
        return False

    def create_entries(self, arch: str, versions: str = "") -> list[Entry]:
        """Return entries for `arch` and the range `versions`: one for each group of targets with the same comment."""
        versions = versions or ".".join(map(str, parse_version(self.version)))
        if self._targets and not versions:
            raise EbtfError(f"Cannot determine the TensorFlow version in {self.path}. Pass --tensorflow.")
        entries = []
        for (negative, comment), group in groupby(self._targets, self._get_group_key):
            link = re.search(r"https?://\S*[\w/]", comment)
            action = "Excluded" if negative else "Included again"
            reason = comment or f"{action} by {self.path.name}, which gives no reason."
            optional = {"expect": "skip" if negative else "pass", "link": link and link[0]}
            entries.append(
                Entry.create([item.label for item in group], reason, arch, when={"tensorflow": versions}, **optional)
            )
        return entries

    def _get_group_key(self, target: _Target) -> tuple[bool, str]:
        """Return the sign and the comment of `target`. Adjacent targets with equal keys form one entry."""
        return target.negative, self._find_comment(target.line)

    def _iter_assigned_values(self, name: str) -> Iterator[ast.AST]:
        """Yield each value that is assigned or appended to the variable or dictionary key `name`."""
        for node in self._parents:
            if isinstance(node, (ast.Assign, ast.AugAssign)):
                assigned = node.targets if isinstance(node, ast.Assign) else [node.target]
                if any(_is_reference_to(target, name) for target in assigned):
                    yield node.value
            elif (
                isinstance(node, ast.Call)
                and isinstance(node.func, ast.Attribute)
                and _is_reference_to(node.func.value, name)
            ):
                yield node
            elif name == _PARAMETER and isinstance(node, ast.Dict):
                yield from (
                    value for key, value in zip(node.keys, node.values, strict=True) if _get_string(key) == name
                )
            elif name == _PARAMETER and isinstance(node, ast.keyword) and node.arg == name:
                yield node.value

    def _resolve_string(self, node: ast.AST) -> str:
        """Return the value of `node`, a string literal or a variable whose first value is one."""
        if isinstance(node, ast.Name):
            return next((_get_string(value) for value in self._iter_assigned_values(node.id)), "")
        return _get_string(node)

    def _find_version(self) -> str:
        """Return the version of TensorFlow, as an extension or as the main software, or ""."""
        extensions = [node.elts for node in self._parents if isinstance(node, ast.Tuple) and len(node.elts) == 3]
        candidates = [
            *(elements[:2] for elements in extensions if isinstance(elements[2], ast.Dict)),
            (ast.Name("name"), ast.Name("version")),
        ]
        for name, version in candidates:
            if self._resolve_string(name).lower() == "tensorflow":
                return self._resolve_string(version)
        return ""

    def _collect_strings(self, name: str, visited: frozenset[str] = frozenset()) -> list[ast.Constant]:
        """Return the string literals in the variable `name`, in order. Add a warning for each computed value."""

        def visit_node(node: ast.AST) -> Iterator[ast.Constant]:
            if isinstance(node, ast.Name):
                if node.id not in {name, *visited}:
                    yield from self._collect_strings(node.id, visited | {name})
            elif isinstance(node, ast.Constant):
                yield node
            elif isinstance(node, _CONTAINER_NODES) or _is_sum_of_whole_labels(node):
                for child in ast.iter_child_nodes(node):
                    yield from visit_node(child)
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("append", "extend"):
                yield from visit_node(node.args[0])
            else:
                self._add_warning(node, "is computed")

        strings: list[ast.Constant] = []
        for value in sorted(self._iter_assigned_values(name), key=lambda node: getattr(node, "lineno", 0)):
            if self._is_conditional(value):
                self._add_warning(value, "is conditional")
                continue
            uses_old_value = any(_is_reference_to(node, name) for node in ast.walk(value))
            if isinstance(self._parents[value], ast.Assign) and not uses_old_value:
                strings = []
            strings += visit_node(value)
        return strings

    def _is_conditional(self, node: ast.AST) -> bool:
        """Return whether `node` is inside an `if` or a `for` statement."""
        parent = self._parents.get(node)
        return parent is not None and (isinstance(parent, (ast.If, ast.For)) or self._is_conditional(parent))

    def _add_warning(self, node: ast.AST, reason: str) -> None:
        """Add to `import_warnings` that `node` cannot be imported, for `reason`."""
        location = f"{self.path}:{getattr(node, 'lineno', 0)}"
        self.import_warnings.append(f"{location}: {ast.unparse(node)} {reason}. Add it with `ebtf exclusions add`.")

    def _iter_targets(self) -> Iterator[_Target]:
        """Yield every target in test_targets, in order."""
        for node in self._collect_strings(_PARAMETER):
            for token in _get_string(node).split():
                try:
                    for label in labels.extract_labels(token):
                        yield _Target(label, token.startswith("-"), node.lineno)
                except EbtfError:
                    self._add_warning(node, "is not a label")

    @staticmethod
    def _filter_effective_targets(targets: list[_Target]) -> Iterator[_Target]:
        """Yield the negative `targets` that remain in effect, and the positive ones that include part of one again.

        Bazel applies patterns in order: a later one cancels all or part of an earlier one.
        """
        for index, target in enumerate(targets):
            enclosing_targets = [item for item in targets if item.label in labels.list_enclosing_patterns(target.label)]
            is_cancelled = any(
                later in enclosing_targets and later.negative != target.negative for later in targets[index + 1 :]
            )
            if is_cancelled:
                continue
            if target.negative or any(earlier in enclosing_targets and earlier.negative for earlier in targets[:index]):
                yield target

    def _find_comment(self, line: int) -> str:
        """Return the comment on `line`, or else the comment above its group of negative targets."""
        if line in self._comments:
            return self._comments[line]
        line -= 1
        while line and re.match(r"""\s*(#\s*)?['"]-""", self._lines[line - 1]):  # also targets that are commented out
            line -= 1
        block: list[str] = []
        while line and re.match(r"""\s*#(?!\s*['"]-?//)""", self._lines[line - 1]):
            block.insert(0, self._comments.get(line, ""))
            line -= 1
        return " ".join(block).strip()


def _get_string(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _is_reference_to(node: ast.AST, name: str) -> bool:
    """Return whether `node` is the variable `name`, or a subscript with that key."""
    return getattr(node, "id", None) == name or (isinstance(node, ast.Subscript) and _get_string(node.slice) == name)


def _is_sum_of_whole_labels(node: ast.AST) -> bool:
    """Return whether `node` concatenates lists, or strings that a space separates.

    Any other concatenation may build one label from several strings.
    """
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)):
        return False
    left = _get_string(node.left.right if isinstance(node.left, ast.BinOp) else node.left)
    right = _get_string(node.right)
    return not (left or right) or left.endswith(" ") or right.startswith(" ")
