"""Helpers that write the generated Bazel workspaces and packages."""

import json
from pathlib import Path


def format_starlark_call(function: str, **arguments: object) -> str:
    """Return a line of Starlark that calls `function` with the keyword `arguments`.

    The values are encoded as JSON, whose strings, numbers and lists are also valid Starlark.
    """
    formatted_arguments = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items()]
    return f"{function}({', '.join(formatted_arguments)})\n"


def write_file(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, and create missing parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
