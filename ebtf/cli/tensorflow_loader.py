"""Resolve the command-line arguments that select the TensorFlow under test and the Bazel that tests it."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.cli.targets import load_prefix
from ebtf.core.errors import EbtfError, TensorFlowNotFoundError
from ebtf.core.installation import Installation
from ebtf.core.modules import BrokenModuleError, LoadedModule
from ebtf.core.probe import ProbeResult, detect_build, probe_tensorflow, validate_import_location
from ebtf.core.results import BuildInfo


@dataclass(frozen=True)
class SelectedTensorFlow:
    """The interpreter and environment variables with which a command imports TensorFlow."""

    python: str
    env: dict[str, str]
    known_build: BuildInfo | None = None  # None if only importing TensorFlow can tell

    def get_build(self) -> BuildInfo:
        """Return `known_build`, or else import TensorFlow to detect it. Raise EbtfError if the import fails."""
        return self.known_build or detect_build(self.python, self.env)


class ImportFailedError(BrokenModuleError):
    """The module has a TensorFlow, but importing it fails."""


def select_tensorflow(prefix: Path | None, python: str | None) -> SelectedTensorFlow:
    """Return the installation in `prefix` if given, else the TensorFlow of `python`, else that of the Python on PATH.

    Raise EbtfError if the installation or the interpreter does not exist.
    """
    return select_target_tensorflow(load_prefix(prefix) if prefix else None, python)


def select_target_tensorflow(target: LoadedModule | Installation | None, python: str | None) -> SelectedTensorFlow:
    """Return the TensorFlow of `target` if given, else that of `python`, else that of the Python on PATH."""
    if isinstance(target, LoadedModule):
        build = probe_module(target, load_stored_build(target)).build
        return SelectedTensorFlow(build.python, get_module_environment(target), build)
    if target:
        return SelectedTensorFlow(target.build.python, target.get_environment(), target.build)
    executable = shutil.which(python) if python else shutil.which("python") or shutil.which("python3")
    if not executable:
        raise EbtfError(
            f"Cannot find the executable {python or 'python'}. "
            "Pass a Python interpreter that can import TensorFlow to --python."
        )
    return SelectedTensorFlow(os.path.abspath(executable), dict(os.environ))


def load_stored_build(module: LoadedModule) -> BuildInfo:
    """Return the build that is stored in the prefix of `module`, or an empty one if another easyblock installed it."""
    if module.prefix and Installation.exists_in(module.prefix):
        try:
            return Installation.load(module.prefix).build
        except EbtfError as error:
            raise BrokenModuleError(str(error)) from None
    return BuildInfo("")


def load_expected_build(module: LoadedModule, eb_options: list[str]) -> tuple[BuildInfo, EbtfError | None]:
    """Return the build that `module` should contain, and the error if its easyconfig is needed and cannot be read."""
    from ebtf.easybuild.installed import read_installed_easyconfig  # slow to import

    stored_build = load_stored_build(module)
    if stored_build.module:  # since format 3, it includes what the easyconfig requests
        return stored_build, None
    try:
        with read_installed_easyconfig(module, eb_options, with_source=False) as easyconfig:
            build = easyconfig.build
    except EbtfError as error:
        return stored_build, error
    if stored_build.version:
        build = replace(stored_build, features=build.features, extensions=build.extensions)
    return build, None


def get_module_environment(module: LoadedModule) -> dict[str, str]:
    """Return the environment in which the TensorFlow of `module` is examined."""
    return Installation(Path(), BuildInfo(""), module.variables).get_environment(module.base_environment)


def find_module_python(module: LoadedModule) -> str:
    """Return the path of the Python that `module` puts on PATH, or raise BrokenModuleError."""
    search_paths = [module.variables.get("PATH"), module.environment.get("PATH")]
    executables = (shutil.which(name, path=path) for path in search_paths if path for name in ("python", "python3"))
    if not (executable := next(filter(None, executables), None)):
        raise BrokenModuleError(f"There is no python on PATH after loading module {module.name}.")
    return executable


def probe_module(module: LoadedModule, expected_build: BuildInfo) -> ProbeResult:
    """Import the TensorFlow of `module`. Return the result with `expected_build`, completed by what was detected.

    Raise BrokenModuleError if that fails, or if TensorFlow comes from outside the module's prefix.
    """
    python = find_module_python(module)
    try:
        result = probe_tensorflow(python, get_module_environment(module))
    except TensorFlowNotFoundError:
        raise BrokenModuleError(f"With module {module.name} loaded, {python} finds no package tensorflow.") from None
    except EbtfError as error:
        raise ImportFailedError(str(error)) from None
    try:
        build = validate_import_location(expected_build, result.build, module.prefix or Path("/"))
    except EbtfError as error:
        raise BrokenModuleError(str(error)) from None
    return replace(result, build=replace(build, module=module.name, cuda=build.cuda or result.build.cuda))


def select_bazel(installation: Installation, requested_bazel: str | None) -> None:
    """Set `installation.bazel` to `requested_bazel` if given, or to `bazel` on PATH if it no longer exists."""
    if requested_bazel and requested_bazel != installation.bazel:
        installation.bazel = os.path.abspath(shutil.which(requested_bazel) or requested_bazel)
        installation.bazel_variables = {}
    elif not shutil.which(installation.bazel):  # Bazel is a build dependency, so the site may have removed it
        installation.bazel = "bazel"
        installation.bazel_variables = {}
