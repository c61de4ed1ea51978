"""Select the bundled libraries of TensorFlow that the easyconfig's dependencies replace (TF_SYSTEM_LIBS)."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ebtf.compile.context import BuildContext, Dependency, Finding
from ebtf.core import labels
from ebtf.core.source import SourceTree

# The keys of both tables are TensorFlow's repository names without `_archive`, a suffix that only some releases use.
EASYBUILD_MODULES = {
    "com_github_grpc_grpc": ["gRPC"],
    "com_google_absl": ["Abseil"],
    "com_google_protobuf": ["protobuf"],
    "com_googlesource_code_re2": ["RE2"],
    "curl": ["cURL"],
    "double_conversion": ["double-conversion"],
    "flatbuffers": ["flatbuffers"],
    "gif": ["giflib"],
    "grpc": ["gRPC"],
    "hwloc": ["hwloc"],
    "icu": ["ICU"],
    "jemalloc": ["jemalloc"],
    "jpeg": ["libjpeg-turbo"],
    "jsoncpp_git": ["JsonCpp"],
    "libjpeg_turbo": ["libjpeg-turbo"],
    "lmdb": ["LMDB"],
    "nasm": ["NASM"],
    "nsync": ["nsync"],
    "org_sqlite": ["SQLite"],
    "pcre": ["PCRE"],
    "png": ["libpng"],
    "pybind11": ["pybind11"],
    "snappy": ["snappy"],
    "swig": ["SWIG"],
    "zlib": ["zlib", "zlib-ng"],
}
PYTHON_PACKAGES = {
    "absl_py": "absl",
    "com_google_protobuf": "google.protobuf",
    "enum34": "enum",
    "functools32": "functools",
    **{name: name for name in ("astor", "astunparse", "cython", "dill", "gast", "keras_applications", "opt_einsum")},
    **{name: name for name in ("pasta", "six", "tblib", "termcolor", "typing_extensions", "wrapt")},
}
NO_BUILD_FILE_REASON = "this release has no BUILD file for the system library"
_OPENSSL_DEPENDENTS = frozenset({"curl", "grpc", "com_github_grpc_grpc"})
_JSONCPP_BUILD_FILE = "third_party/systemlibs/jsoncpp.BUILD"
# A call of the rule itself, or of `maybe` with the rule as its first argument.
_ARCHIVE_CALL = re.compile(
    r"(?ms)\b(?:(?:tf|third_party)_http_archive\(|maybe\(\s*(?:repo_rule = )?tf_http_archive,)(.*?)^ {0,4}\)"
)
_PRINT_IMPORTABLE_SCRIPT = """
import sys
for name in sys.argv[1:]:
    try:
        __import__(name)
        print(name)
    except Exception:
        pass
"""


@dataclass(kw_only=True)
class SystemLibs:
    """The system libraries of a build with their search paths, and the libraries that remain bundled."""

    used: list[str] = field(default_factory=list)  # the value of TF_SYSTEM_LIBS
    bundled: dict[str, str] = field(default_factory=dict)  # {name: reason}
    include_dirs: list[str] = field(default_factory=list)
    library_dirs: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)  # extra variables for ./configure

    def describe_selection(self, configured_names: Collection[str]) -> list[str]:
        """Return the console lines for `configured_names`, the value of TF_SYSTEM_LIBS after ./configure."""
        reasons = self.bundled | dict.fromkeys(self.used, "the easyconfig sets TF_SYSTEM_LIBS without it")
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in reasons.items():
            if name not in configured_names:
                names_by_reason.setdefault(reason, []).append(name)
        return [
            f"system libraries: {', '.join(configured_names) or 'none'}",
            *(f"bundled: {', '.join(names)} ({reason})" for reason, names in names_by_reason.items()),
        ]


def select_system_libs(context: BuildContext) -> SystemLibs:
    """Select the system library or the bundled one for each name that `context.source` allows in TF_SYSTEM_LIBS."""
    python_packages = dict(PYTHON_PACKAGES)
    if re.search("flatbuffers [>~]", context.source.setup_py):
        python_packages["flatbuffers"] = "flatbuffers"
    importable_modules = _find_importable_modules(context, python_packages.values())
    names_without_build_file = find_libs_without_build_file(context.source)

    system_libs = SystemLibs()
    # boringssl is last, because its selection depends on the others.
    for name in sorted(context.source.system_libs, key=lambda name: name == "boringssl"):
        table_key = name.removesuffix("_archive")
        dependency = _find_dependency(context, table_key)
        if name in names_without_build_file:
            bundled_reason = NO_BUILD_FILE_REASON
        elif name == "boringssl":
            uses_openssl = dependency or _OPENSSL_DEPENDENTS.intersection(system_libs.used)
            bundled_reason = "" if uses_openssl else "no dependency uses OpenSSL"
        elif table_key not in EASYBUILD_MODULES and table_key not in python_packages:
            bundled_reason = "no EasyBuild module is known for it"
        elif table_key in EASYBUILD_MODULES and not dependency:
            bundled_reason = f"{EASYBUILD_MODULES[table_key][0]} is not a dependency"
        elif table_key in python_packages and python_packages[table_key] not in importable_modules:
            bundled_reason = f"Python cannot import {python_packages[table_key]}"
        else:
            bundled_reason = _describe_conflict(context, name, names_without_build_file)

        if bundled_reason:
            system_libs.bundled[name] = bundled_reason
            continue
        system_libs.used.append(name)
        if dependency:
            _add_search_paths(context, system_libs, dependency)
    system_libs.used.sort()
    if libxcrypt := context.dependencies.get("libxcrypt"):  # Python.h includes crypt.h before Python 3.11
        _add_search_paths(context, system_libs, libxcrypt)
    return system_libs


def get_requested_names(context: BuildContext, libs: SystemLibs) -> list[str]:
    """Return TF_SYSTEM_LIBS as the easyconfig of `context` sets it, or else the selection in `libs`."""
    return parse_system_libs(context.shell_prefix) if "TF_SYSTEM_LIBS=" in context.shell_prefix else libs.used


def validate_system_libs(names: Collection[str], source: SourceTree) -> list[Finding]:
    """Return the errors in `names`, a value of TF_SYSTEM_LIBS for `source` that an easyconfig may have set."""
    check_name = "system libraries"
    unset_remedy = "Remove TF_SYSTEM_LIBS from the easyconfig, so that the easyblock sets it."
    findings = []
    valid_names = source.system_libs
    if unknown_names := sorted(set(names) - set(valid_names)):
        cause = f"TF_SYSTEM_LIBS contains {', '.join(unknown_names)}, which this release does not support."
        findings.append(Finding(check_name, cause, f"Valid names: {', '.join(valid_names) or 'none'}."))
    if names and (unusable_names := sorted(find_libs_without_build_file(source).intersection(names))):
        cause = f"TF_SYSTEM_LIBS contains {', '.join(unusable_names)}, but {NO_BUILD_FILE_REASON}."
        findings.append(Finding(check_name, cause, unset_remedy))
    if "curl" in names and "boringssl" not in names:
        cause = "TF_SYSTEM_LIBS contains curl without boringssl. OpenSSL and BoringSSL in one process corrupt memory."
        findings.append(Finding(check_name, cause, unset_remedy))
    return findings


def parse_system_libs(shell_text: str) -> list[str]:
    """Return the names in the last assignment to TF_SYSTEM_LIBS in `shell_text`, or [] if it has none."""
    assignments = re.findall(r"""\bTF_SYSTEM_LIBS=(?:"([\w, ]*)"|'([\w, ]*)'|([\w,]*))(?=[\s;&]|$)""", shell_text)
    if not assignments:
        return []
    value = "".join(assignments[-1])  # one group for each style of quoting, of which only one matches
    return re.findall(r"\w+", value)


def find_libs_without_build_file(source: SourceTree) -> set[str]:
    """Return the names that `source` allows in TF_SYSTEM_LIBS, but whose archive has no usable system_build_file."""
    build_files = find_system_build_files(source)
    return {name for name in source.system_libs if name in build_files and not build_files[name]}


def find_system_build_files(source: SourceTree) -> dict[str, Path | None]:
    """Return `{archive: system_build_file or None}` for `source`. A path in another repository need not exist."""
    build_files: dict[str, Path | None] = {}
    for pattern in ("tensorflow/workspace*.bzl", "third_party/**/workspace*.bzl"):
        for workspace_file in sorted(source.root.glob(pattern)):
            for name, label in _iter_archives(source.read_code(str(workspace_file))):
                # A label is relative to its repository, which may be XLA's inside the tree.
                relative_path = labels.get_file_path(label)
                candidate_paths = (directory / relative_path for directory in workspace_file.parents)
                default_path = source.root / relative_path if labels.get_repository(label) else None
                path = next(filter(Path.is_file, candidate_paths), default_path)
                build_files.setdefault(name, path)  # Bazel uses the first declaration
    return build_files


def _iter_archives(starlark: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the system_build_file label (or "") of each archive that `starlark` declares."""
    for arguments in _ARCHIVE_CALL.findall(starlark):
        name_match = re.search(r'\bname\s*=\s*"(\w+)"', arguments)
        label_match = re.search(r'\bsystem_build_file\s*=[^"]*"([^"]+)"', arguments)
        if name_match:
            yield name_match[1], label_match[1] if label_match else ""


def _find_importable_modules(context: BuildContext, modules: Collection[str]) -> set[str]:
    """Return the `modules` that the Python of `context` can import, and those that preceding extensions install."""
    result = context.run_command(context.python, "-c", _PRINT_IMPORTABLE_SCRIPT, *modules)
    return {*context.pending_modules, *result.stdout.split()}


def _find_dependency(context: BuildContext, table_key: str) -> Dependency | None:
    """Return the dependency in `context` that replaces the library `table_key`. Only OpenSSL may be indirect."""
    if table_key == "boringssl":
        return context.dependencies.get("OpenSSL")
    for module_name in EASYBUILD_MODULES.get(table_key, []):
        if context.is_direct_dependency(module_name):
            return context.dependencies[module_name]
    return None


def _describe_conflict(context: BuildContext, name: str, names_without_build_file: set[str]) -> str:
    """Return why the system library `name` would not work with `context.source`, or "" if it would."""
    valid_names = context.source.system_libs
    if name == "curl" and ("boringssl" not in valid_names or "boringssl" in names_without_build_file):
        return "this release cannot replace BoringSSL, which conflicts with cURL's OpenSSL"
    if name == "com_googlesource_code_re2" and ("com_google_absl" in valid_names or "Abseil" in context.dependencies):
        return "RE2 and TensorFlow would have to use the same Abseil"
    if name == "jsoncpp_git" and " /usr/include/" in context.source.read_text(_JSONCPP_BUILD_FILE):
        return "this release searches for its headers only in /usr/include"
    return ""


def _add_search_paths(context: BuildContext, system_libs: SystemLibs, dependency: Dependency) -> None:
    """Add to `system_libs` the directories and variables with which the build finds `dependency`."""
    root = dependency.root
    if not root:
        return
    source = context.source
    include_directory = root / "include"
    _append_directories(system_libs.include_dirs, include_directory)
    _append_directories(system_libs.library_dirs, root / "lib", root / "lib64")
    if dependency.name == "JsonCpp" and "include/json/" in source.read_text(_JSONCPP_BUILD_FILE):
        # The header is included as "include/json/json.h": https://github.com/tensorflow/tensorflow/issues/42303
        _append_directories(system_libs.include_dirs, root)
    if dependency.name == "protobuf":
        # Bazel symlinks the .proto files from this directory: https://github.com/tensorflow/tensorflow/issues/37835
        variable = "PROTOBUF_INCLUDE_PATH" if source.has_configure_variable("PROTOBUF_INCLUDE_PATH") else "INCLUDEDIR"
        system_libs.env[variable] = str(include_directory)


def _append_directories(search_path: list[str], *directories: Path) -> None:
    """Append to `search_path` each of `directories` that exists and is not in it yet."""
    for directory in directories:
        if directory.is_dir() and str(directory) not in search_path:
            search_path.append(str(directory))
