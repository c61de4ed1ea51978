"""The compiler's search paths in Bazel's actions, which are not those that the modules set."""

import os
import re
from dataclasses import replace

from ebtf.compile.context import BuildContext
from ebtf.compile.syslibs import SystemLibs

_DROPPED_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH")  # Bazel converts CPLUS_INCLUDE_PATH to -I options
_SEARCH_PATH_SETTING = re.compile(r"\b(?:CPATH|\w+_INCLUDE_PATH|LIBRARY_PATH)\b|opt[= ]['\"]?-(?:I|L|isystem)")


def create_probe_context(context: BuildContext, libs: SystemLibs) -> BuildContext:
    """Return `context` with only the search paths of `libs`, as in an action, and with untranslated messages."""
    include_directories = list(libs.include_dirs)
    if abseil_root := context.get_dependency_root("Abseil"):  # for protobuf and gRPC, Bazel may supply its own copy
        include_directories.append(str(abseil_root / "include"))
    search_paths = {"CPATH": include_directories, "LIBRARY_PATH": libs.library_dirs}
    env = {name: value for name, value in context.env.items() if name not in _DROPPED_VARIABLES}
    env |= {name: os.pathsep.join(directories) for name, directories in search_paths.items() if directories}
    return replace(context, env={**env, "LC_ALL": "C"})


def may_add_search_paths(context: BuildContext) -> bool:
    """Return whether the easyconfig of `context` may give the actions more search paths than a probe has."""
    return bool(_SEARCH_PATH_SETTING.search(f"{context.shell_prefix} {context.buildopts}"))
