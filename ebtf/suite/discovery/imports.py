"""Static analysis of the import statements in Python files."""

import ast
import warnings
from collections.abc import Collection
from functools import cache
from pathlib import Path


def imports_tensorflow_first(code: bytes) -> bool:
    """Return whether `code` imports TensorFlow before it executes anything except imports and docstrings.

    If so, the fork server's earlier import of TensorFlow cannot change the behaviour of the test.
    """
    for statement in _parse_statements(code):
        if module_names := _get_imported_modules(statement):
            if any(name.partition(".")[0] == "tensorflow" for name in module_names):
                return True
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            break
    return False


def find_required_modules(root: Path, main_file: str, files: Collection[str]) -> set[str]:
    """Return the modules that `main_file` imports unconditionally, directly or through helper modules in `files`.

    `main_file` and `files` are relative to the directory `root`.
    """
    required_modules: set[str] = set()
    stack = [main_file]
    while stack:
        new_modules = _read_unconditional_imports(root / stack.pop()) - required_modules
        required_modules |= new_modules
        for name in new_modules:
            path = name.replace(".", "/") + ".py"
            if path in files:
                stack.append(path)
    return required_modules


@cache
def _read_unconditional_imports(path: Path) -> frozenset[str]:
    """Return the modules that the top-level statements of the file at `path` import."""
    statements = _parse_statements(path.read_bytes())
    return frozenset(name for statement in statements for name in _get_imported_modules(statement))


def _get_imported_modules(statement: ast.stmt) -> list[str]:
    """Return the modules that `statement` imports. `from a import b` gives a and a.b, because b may be a module."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        submodules = [f"{statement.module}.{alias.name}" for alias in statement.names]
        return [str(statement.module), *submodules]
    return []


def _parse_statements(code: bytes) -> list[ast.stmt]:
    """Return the top-level statements of `code`, or an empty list if it has a syntax error."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # the code targets an older Python
            return ast.parse(code).body
    except SyntaxError, ValueError:
        return []
