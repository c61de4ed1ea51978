"""Check that TensorFlow's shared libraries and the easyconfig's extensions load."""

import ctypes
import importlib
import os
import sys
from typing import Dict, List

import tensorflow  # noqa: F401 (its libraries define the symbols that the others need)

from ebtf.worker.usage.cases import Result, run_forked_case


def check_extensions(location: str, libraries: List[str], import_names: Dict[str, List[str]]) -> Result:
    """Load each of `libraries`, which are relative to `location`, and import each extension's `import_names`."""
    cases = [run_forked_case(path, _load_library, location, path) for path in libraries]
    cases += [run_forked_case(name, _import_extension, names) for name, names in import_names.items()]
    return {"cases": cases}


def _load_library(location: str, relative_path: str) -> None:
    """Open the library at `relative_path` below `location`, and import it if it is a Python extension module."""
    path = os.path.join(location, relative_path)
    directory, filename = os.path.split(relative_path)
    module_name = filename.partition(".")[0]
    if hasattr(ctypes.CDLL(path), "PyInit_" + module_name) and not _is_imported(module_name, path):
        importlib.import_module(".".join([*directory.split(os.sep), module_name]))


def _is_imported(module_name: str, path: str) -> bool:
    """Return whether `path` is imported as `module_name` in any package. From 1.15 to 2.1, a package has two names."""
    modules = [module for name, module in list(sys.modules.items()) if name.rpartition(".")[2] == module_name]
    return any(os.path.realpath(getattr(module, "__file__", "")) == os.path.realpath(path) for module in modules)


def _import_extension(import_names: List[str]) -> None:
    for name in import_names:
        exec("import " + name, {})  # as in EasyBuild's sanity check: a modulename can be any text after `import`
