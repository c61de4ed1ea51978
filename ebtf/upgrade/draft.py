"""Edit the text of an easyconfig at the positions of its syntax tree, which preserves its comments and layout.

Each edit parses the text again, so a node is valid only until the next edit.
"""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator

MARKER = "TODO(ebtf)"
MAX_LINE_LENGTH = 120
DEPENDENCY_PARAMETERS = ("builddependencies", "dependencies")


class Draft:
    """The easyconfig `text`. The `find_` methods return None for a value that is computed instead of literal."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._tree = _parse_text(text)

    def find_parameter(self, name: str) -> ast.expr | None:
        """Return the value of TensorFlow's parameter `name`: an option of its extension, if it has one."""
        extension = self.find_extension("TensorFlow")
        if not extension:
            return self._find_assigned_value(name)
        options = extension.elts[-1]
        items = zip(options.keys, options.values, strict=True) if isinstance(options, ast.Dict) else []
        return next((value for key, value in items if self._get_string(key) == name), None)

    def find_list_item(self, parameter: str, index: int, expected_length: int) -> ast.expr | None:
        """Return item `index` of TensorFlow's `parameter`, if that is a literal list with `expected_length` items."""
        value = self.find_parameter(parameter)
        is_literal = isinstance(value, ast.List) and len(value.elts) == expected_length
        return value.elts[index] if isinstance(value, ast.List) and is_literal else None

    def find_dependency(self, name: str) -> ast.Tuple | None:
        """Return the tuple of the dependency or build dependency `name`."""
        return self._find_tuple(name, *DEPENDENCY_PARAMETERS)

    def find_extension(self, name: str) -> ast.Tuple | None:
        """Return the tuple of the extension `name`."""
        return self._find_tuple(name, "exts_list")

    def find_string(self, word: str) -> ast.expr | None:
        """Return the first string literal that contains `word` between whitespace or the ends of the string."""
        literals = (node for node in ast.walk(self._tree) if isinstance(node, ast.Constant))
        return next((node for node in literals if word in self._get_string(node).split()), None)

    def replace_node(self, node: ast.expr, code: str) -> None:
        """Replace `node` with `code`. A line break in `code` continues at the indentation of `node`."""
        start, end = self._get_span(node)
        self._replace_span(start, end, code.replace("\n", "\n" + " " * node.col_offset))

    def remove_item(self, node: ast.expr) -> None:
        """Remove the list item `node` and its comma, and also its line if no other code is on it."""
        start, end = self._get_span(node)
        if comma := re.compile(r"(?:\s|#.*\n)*, *").match(self.text, end):
            end = comma.end()
        line_start = self.text.rfind("\n", 0, start) + 1
        line_rest = re.compile(r" *(#.*)?\n").match(self.text, end)
        if line_rest and not self.text[line_start:start].strip():
            start, end = line_start, line_rest.end()
        self._replace_span(start, end, "")

    def append_dependency(self, code: str) -> bool:
        """Append the tuple `code` to `dependencies`. Return False if that is not a literal list with items."""
        value = self._find_assigned_value("dependencies")
        if not isinstance(value, ast.List) or not value.elts:
            return False
        last_item = value.elts[-1]
        _, end = self._get_span(last_item)
        if line_rest := re.compile(r", *(#.*)?\n").match(self.text, end):
            self._replace_span(line_rest.end(), line_rest.end(), f"{' ' * last_item.col_offset}{code},\n")
        else:
            self._replace_span(end, end, f", {code}")
        return True

    def add_marker(self, node: ast.expr | None, message: str) -> None:
        """Insert a comment with `MARKER` and `message` above `node`, or above the first statement if it is None."""
        line_start = self._get_line_start((node or self._tree.body[0]).lineno)
        line = self.text[line_start:]
        prefix = line[: len(line) - len(line.lstrip(" "))] + "# "
        lines = textwrap.wrap(
            f"{MARKER}: {message}",
            MAX_LINE_LENGTH,
            initial_indent=prefix,
            subsequent_indent=prefix + "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        marked_text = self.text[:line_start] + "\n".join([*lines, line])
        if node and not _is_same_code(self._tree, marked_text):  # the line continues a string or a statement
            self.add_marker(None, message)
        else:
            self._replace_span(0, len(self.text), marked_text)

    def _find_tuple(self, name: str, *parameters: str) -> ast.Tuple | None:
        """Return the first tuple that starts with `name` in the lists that are assigned to `parameters`."""
        values = (value for parameter in parameters for value in self._iter_assigned_values(parameter))
        for value in values:
            for item in (item for node in ast.walk(value) if isinstance(node, ast.List) for item in node.elts):
                if isinstance(item, ast.Tuple) and len(item.elts) > 1 and self._get_string(item.elts[0]) == name:
                    return item
        return None

    def _iter_assigned_values(self, name: str) -> Iterator[ast.expr]:
        """Yield the values that top-level statements assign or add to the variable `name`."""
        for statement in self._tree.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=target)]) | ast.AugAssign(target=ast.Name(id=target)):
                    if target == name:
                        yield statement.value

    def _find_assigned_value(self, name: str) -> ast.expr | None:
        return next(self._iter_assigned_values(name), None)

    def _get_string(self, node: ast.expr | None) -> str:
        """Return the value of `node` if it is a string literal or the easyconfig's name, and "" otherwise."""
        match node:
            case ast.Name(id="name") | ast.Constant(value="%(name)s"):
                return self._get_string(self._find_assigned_value("name"))
            case ast.Constant(value=str(value)):
                return value
        return ""

    def _get_line_start(self, line_number: int) -> int:
        return sum(len(line) + 1 for line in self.text.split("\n")[: line_number - 1])

    def _get_span(self, node: ast.expr) -> tuple[int, int]:
        """Return the indices in `text` of the start and the end of `node`, whose columns count UTF-8 bytes."""

        def get_index(line_number: int, column: int) -> int:
            line_start = self._get_line_start(line_number)
            return line_start + len(self.text[line_start:].encode()[:column].decode())

        return get_index(node.lineno, node.col_offset), get_index(node.end_lineno or 0, node.end_col_offset or 0)

    def _replace_span(self, start: int, end: int, code: str) -> None:
        self.text = self.text[:start] + code + self.text[end:]
        self._tree = _parse_text(self.text)


def _parse_text(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # written for an older Python
        return ast.parse(text)


def _is_same_code(tree: ast.Module, text: str) -> bool:
    """Return whether `text` is valid, and differs from `tree` only in comments and layout."""
    try:
        return ast.compare(tree, _parse_text(text))
    except SyntaxError:
        return False
