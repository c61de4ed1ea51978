"""Resolve module names, prefixes, --easyconfig and --all to the installations that a command examines."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.modules import EASYBUILD_DIRECTORY, LoadedModule, ModulesTool, load_module_of_prefix


@dataclass(frozen=True)
class Target:
    """One installation on the command line. `load` returns its module, or an installation that needs no module."""

    name: str  # as the user wrote it
    load: Callable[[], LoadedModule | Installation]


def select_targets(names: Sequence[str], args: argparse.Namespace) -> list[Target]:
    """Return the distinct targets in `names`, `args.easyconfig` and `args.all`. The list may be empty.

    Raise EbtfError if `args.python` is set as well, or if --all finds no module.
    """
    if args.python and (names or args.easyconfig or args.all):
        raise EbtfError("--python cannot be combined with MODULE, PREFIX, --easyconfig or --all. Omit one of them.")
    get_tool = cache(partial(ModulesTool, dict(os.environ)))
    targets = [create_target(name, args.eb_option, get_tool) for name in names]
    targets += [Target(name, partial(_load_easyconfig, name, args.eb_option)) for name in args.easyconfig]
    if args.all:
        if not (module_names := get_tool().list_tensorflow_modules()):
            raise EbtfError(
                f"--all found no TensorFlow module on MODULEPATH={os.environ.get('MODULEPATH', '')}. Add the "
                "directory with `module use` or, in a module hierarchy, load the toolchain."
            )
        targets += [Target(name, partial(get_tool().load_module, name)) for name in module_names]
    return list({target.name: target for target in targets}.values())


def create_target(
    name: str, eb_options: list[str], get_tool: Callable[[], ModulesTool] = lambda: ModulesTool(os.environ)
) -> Target:
    """Return the target for `name`: an installation directory, an easyconfig, or else a module of `get_tool()`."""
    path = Path(name)
    if name.endswith(".eb") and not path.is_dir():
        return Target(name, partial(_load_easyconfig, name, eb_options))
    if Installation.exists_in(path) or (path / EASYBUILD_DIRECTORY).is_dir() or name.startswith(("/", ".")):
        return Target(name, partial(load_prefix, path))
    if path.is_dir() and not _has_module(name, get_tool):
        return Target(name, partial(load_prefix, path))
    return Target(name, partial(get_tool().load_module, name))


def load_prefix(prefix: Path) -> LoadedModule | Installation:
    """Return the installation in `prefix` if this plugin made it, and otherwise the module that EasyBuild wrote."""
    if not Installation.exists_in(prefix) and (prefix / EASYBUILD_DIRECTORY).is_dir():
        return load_module_of_prefix(prefix)
    return Installation.load(prefix)


def _has_module(name: str, get_tool: Callable[[], ModulesTool]) -> bool:
    """Return whether there is a modules tool, and it lists the module `name` or a version of it."""
    try:
        return any(f"{candidate}/".startswith(f"{name}/") for candidate in get_tool().list_modules())
    except EbtfError:
        return False


def _load_easyconfig(easyconfig: str, eb_options: list[str]) -> LoadedModule:
    from ebtf.easybuild.installed import load_module_of_easyconfig  # slow to import

    return load_module_of_easyconfig(easyconfig, eb_options)
