"""A workspace in which TensorFlow's BUILD files load without downloads and without changes to the source tree.

The workspace consists of symbolic links into the source tree, and of a stub for every .bzl file that is loaded from an
external repository. The stubs forward native rules to Bazel, so the tests and their attributes are unchanged.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ebtf.core.source import SourceTree
from ebtf.suite.starlark import write_file

STUB_LIBRARY = Path(__file__).with_suffix(".bzl")
STUBBED_TEST_TAG = "ebtf-unlisted-test"  # also defined in STUB_LIBRARY
BUILTIN_REPOSITORIES = ("bazel_tools", "org_tensorflow")
_WORKSPACE_FILES = ("WORKSPACE", "tensorflow/workspace.bzl", "tensorflow/workspace2.bzl", "tensorflow/workspace3.bzl")

_EXTERNAL_LOAD = re.compile(r"""^load\(\s*["']@([\w.-]+)//([^"':]*):([^"']+)["']([^)]*)\)""", re.MULTILINE)
_LOADED_SYMBOL = re.compile(r"""(?:(\w+) *= *)?["'](\w+)["']""")
_VENDORED_REPOSITORY = re.compile(
    r"""(?:tf_vendored|local_repository)\(\s*name = "(\w+)",\s*(?:rel)?path = "([\w/.-]+)\""""
)
_COMMENT = re.compile(r"(?:^|\s)#[^\"'\n]*$|^ *#.*", re.MULTILINE)
_DELETED_PACKAGES_OPTION = re.compile(r"^(?:build|common|query) +--deleted_packages=(\S+)", re.MULTILINE)
_REPO_ENV_OPTION = re.compile(r"^(?:build|common) +--repo_env=(\w+)=\"?([^\s\"]*)", re.MULTILINE)
_NATIVE_RULE = re.compile(r"(?:cc|py|sh)_(?:binary|library|test)|cc_import|proto_library|py_runtime")

# Symbols that STUB_LIBRARY implements under their own names, because their return values affect the tests.
_IMPLEMENTED_SYMBOLS = (
    "collections",
    "dicts",
    "gpu_test_tags",
    "paths",
    "requirement",
    "selects",
    "sets",
    "if_system_lib",
    "if_not_system_lib",
)
# The function of STUB_LIBRARY that replaces any other function, by name pattern. The first match applies.
_STUB_BY_NAME_PATTERN = {
    r"if_not_\w+": "if_enabled",
    r"if_\w+": "if_disabled",
    r"(?:is|has|use)_\w+(?<!toolchain)": "return_false",
    r"\w+_aspect": "empty_aspect",
    r"(?!build_test|diff_test)\w+_(?:tests?|test_suite)": "declare_stubbed_test",  # those two run no Python code
}
_DEFAULT_STUB = "declare_empty_target"

# The symbols that are loaded from one .bzl file, each with the struct members that are called on it.
type _Symbols = dict[str, set[str]]


def write_workspace(source: SourceTree, directory: Path, python_version: str) -> set[str]:
    """Write the stub workspace for `source` and `python_version` to `directory`/workspace.

    Return the names of the repositories that are vendored in `source`, and are therefore not stubs.
    """
    vendored_repositories = _find_vendored_repositories(source)
    symbols_by_file = _find_loaded_symbols(source, {*vendored_repositories, *BUILTIN_REPOSITORIES})
    constants = _get_repository_constants(source, python_version)

    repositories_directory = directory / "repositories"
    for (repository, package, file_name), symbols in symbols_by_file.items():
        package_directory = repositories_directory / repository / package
        write_file(package_directory / "BUILD", "")
        # TensorFlow itself provides some top-level files of external repositories.
        bundled_text = "" if package else source.read_text(f"third_party/{repository}/{file_name}")
        write_file(package_directory / file_name, bundled_text or _render_stub_file(symbols, constants))
    for repository, path in vendored_repositories.items():
        _link_tree(path, repositories_directory / repository)
    write_file(repositories_directory / "ebtf" / "BUILD", "")
    shutil.copyfile(STUB_LIBRARY, repositories_directory / "ebtf" / STUB_LIBRARY.name)

    declarations = ['workspace(name = "org_tensorflow")']
    for repository_directory in sorted(repositories_directory.iterdir()):
        name = repository_directory.name
        write_file(repository_directory / "WORKSPACE", "")
        declarations.append(f'local_repository(name = "{name}", path = "../repositories/{name}")')
    _link_tree(source.root, directory / "workspace")
    write_file(directory / "workspace" / "WORKSPACE", "\n".join([*declarations, ""]))
    return set(vendored_repositories)


def get_deleted_packages_options(source: SourceTree) -> list[str]:
    """Return the --deleted_packages option with which the .bazelrc of `source` hides packages that fail to load."""
    package_lists = _DELETED_PACKAGES_OPTION.findall(source.read_text(".bazelrc"))
    return [f"--deleted_packages={','.join(package_lists)}"] if package_lists else []


def _find_loaded_symbols(source: SourceTree, ignored_repositories: set[str]) -> dict[tuple[str, str, str], _Symbols]:
    """Return the symbols that `source` loads from external repositories other than `ignored_repositories`.

    Each key is the repository, the package and the name of a .bzl file.
    """
    symbols_by_file: dict[tuple[str, str, str], _Symbols] = defaultdict(lambda: defaultdict(set))
    for text in _read_starlark_files(source.root):
        for repository, package, file_name, arguments in _EXTERNAL_LOAD.findall(text):
            if repository in ignored_repositories:
                continue
            for alias, symbol in _LOADED_SYMBOL.findall(arguments):
                members = re.findall(rf"\b{alias or symbol}\.(\w+)\(", text) if symbol.islower() else []
                symbols_by_file[repository, package, file_name][symbol].update(members)
    return symbols_by_file


def _find_vendored_repositories(source: SourceTree) -> dict[str, Path]:
    """Return the directory of each repository that is part of `source`, such as XLA, by name."""
    directories = {}
    for workspace_file in _WORKSPACE_FILES:
        for name, relative_path in _VENDORED_REPOSITORY.findall(source.read_text(workspace_file)):
            directories[name] = source.root / relative_path
    return {name: directory for name, directory in directories.items() if directory.is_dir()}


def _read_starlark_files(root: Path) -> Iterator[str]:
    """Yield the text of each BUILD and .bzl file below the directory `root`, without comments."""
    for directory, _, file_names in os.walk(root):
        for file_name in file_names:
            if file_name in ("BUILD", "BUILD.bazel") or file_name.endswith(".bzl"):
                path = Path(directory, file_name)
                text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
                yield _COMMENT.sub("", text)


def _get_repository_constants(source: SourceTree, python_version: str) -> dict[str, str]:
    """Return the constants that repository rules would read from the environment, for `source` and `python_version`."""
    constants = dict(_REPO_ENV_OPTION.findall(source.read_text(".bazelrc")))
    return {**constants, "HERMETIC_PYTHON_VERSION": python_version, "TF_PYTHON_VERSION": python_version}


def _render_stub_file(symbols: _Symbols, constants: dict[str, str]) -> str:
    """Return the text of a .bzl file that defines `symbols`. `constants` holds the values that are known."""
    library_symbols = [_DEFAULT_STUB, *_STUB_BY_NAME_PATTERN.values(), *_IMPLEMENTED_SYMBOLS]
    aliases = ", ".join(f'_{name} = "{name}"' for name in library_symbols)
    lines = [f'load("@ebtf//:{STUB_LIBRARY.name}", {aliases})']
    for symbol, members in symbols.items():
        if _NATIVE_RULE.fullmatch(symbol):
            lines.append(f"def {symbol}(**kwargs):\n    native.{symbol}(**kwargs)")
        else:
            lines.append(f"{symbol} = {_render_stub_value(symbol, members, constants)}")
    return "\n".join([*lines, ""])


def _render_stub_value(symbol: str, members: set[str], constants: dict[str, str]) -> str:
    """Return a Starlark expression for `symbol`: a struct of `members`, its value in `constants`, or a placeholder.

    The type is inferred from the name, according to Bazel's naming conventions.
    """
    if symbol in _IMPLEMENTED_SYMBOLS:
        return f"_{symbol}"
    if symbol in constants:
        return json.dumps(constants[symbol])
    if symbol.isupper():
        if symbol.endswith("S"):  # a plural
            return "[]"
        is_version = "VERSION" in symbol and "SUFFIX" not in symbol
        return '"0"' if is_version else '""'
    if symbol[0].isupper():
        return "provider()"
    if members:
        fields = ", ".join(f"{member} = _{_DEFAULT_STUB}" for member in sorted(members))
        return f"struct({fields})"
    for pattern, stub in _STUB_BY_NAME_PATTERN.items():
        if re.fullmatch(pattern, symbol):
            return f"_{stub}"
    return f"_{_DEFAULT_STUB}"


def _link_tree(source_directory: Path, link_directory: Path) -> None:
    """Link the entries of `source_directory` into `link_directory`, except Bazel's workspace and rc files."""
    link_directory.mkdir(parents=True)
    for entry in source_directory.iterdir():
        if not entry.name.startswith((".", "bazel-", "WORKSPACE", "MODULE.")):
            (link_directory / entry.name).symlink_to(entry.absolute())
