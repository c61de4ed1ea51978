"""Read the easyconfig of an installed module, whichever easyblock installed it, and unpack the source that it names."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ebtf.core.environment import get_module_variables, merge_environment
from ebtf.core.errors import EbtfError, UnsupportedEasyconfigError
from ebtf.core.modules import EASYBUILD_DIRECTORY, BrokenModuleError, LoadedModule, ModulesTool
from ebtf.core.results import BuildInfo
from ebtf.core.source import SourceTree
from ebtf.easybuild import driver
from ebtf.suite.parameters import TestParameters

# Nothing is built, so neither this node's packages nor the age of the toolchain matter.
_READ_ONLY_OPTIONS = (
    "--ignore-osdeps",
    "--consider-archived-easyconfigs",
    "--silence-deprecation-warnings=toolchain,easyconfig",
    "--local-var-naming-check=log",
    driver.ALLOW_ROOT_OPTION,
)
# The module is loaded already, so its easyconfig can be read without the site's modules tool and naming scheme.
_NO_MODULES_OPTIONS = ("--fetch", "--module-naming-scheme=EasyBuildMNS", "--disable-minimal-toolchains")
_CHECKSUM_ERROR = re.compile(r"Checksum verification for (?:extension \w+ )?(.+?) (?:using .* )?failed")


@dataclass(frozen=True, kw_only=True)
class InstalledEasyconfig:
    """What the easyconfig of an installed module specifies."""

    build: BuildInfo
    parameters: TestParameters
    source: SourceTree | None  # unpacked and patched


def load_module_of_easyconfig(easyconfig: str, eb_options: list[str]) -> LoadedModule:
    """Load the module that `easyconfig` has installed under `eb_options`.

    Raise BrokenModuleError if it cannot be loaded, and EbtfError if it does not exist.
    """
    with driver.hide_output(), driver.load_easyblock(easyconfig, [*_READ_ONLY_OPTIONS, *eb_options]) as app:
        from easybuild.tools.build_log import EasyBuildError

        name = app.full_mod_name
        if not app.modules_tool.exist([name], skip_avail=True)[0]:
            raise EbtfError(f"Module {name} was not found. Install it, or add its directory with `module use`.")
        try:
            app.load_module(verbose=False)
        except EasyBuildError as error:
            raise BrokenModuleError(f"Module {name} cannot be loaded: {error.msg}") from None
        environment = dict(os.environ)
        variables = get_module_variables(app.initial_environ, environment)
        path = Path(app.cfg.path)
    return LoadedModule(
        name=name, base_environment=dict(os.environ), environment=environment, variables=variables, easyconfig=path
    )


@contextlib.contextmanager
def read_installed_easyconfig(
    module: LoadedModule,
    eb_options: list[str],
    *,
    with_source: bool,
    select_bazel: Callable[[str], None] | None = None,
) -> Iterator[InstalledEasyconfig]:
    """Yield the content of the easyconfig of `module` under `eb_options`, with its source if `with_source`.

    `select_bazel` is called before the slow steps, with the version of the Bazel build dependency or "".
    Only temporary files are written. Raise UnsupportedEasyconfigError if `module` has no easyconfig that ebtf knows.
    """
    if not (easyconfig := module.find_easyconfig()):
        location = f"in {module.prefix / EASYBUILD_DIRECTORY}" if module.prefix else "as it is not from EasyBuild"
        raise UnsupportedEasyconfigError(f"Module {module.name} has no easyconfig {location}.")
    with tempfile.TemporaryDirectory(prefix="ebtf-") as build_path:
        options = [f"--buildpath={build_path}", *_READ_ONLY_OPTIONS, *eb_options, *_NO_MODULES_OPTIONS]
        with driver.hide_output(), driver.load_easyblock(str(easyconfig), options, resolve_dependencies=False) as app:
            app.builddir = os.path.join(build_path, "source")
            app.post_init()
            app.update_config_template_run_step()
            bazel_versions = [entry["version"] for entry in app.cfg.builddependencies() if entry["name"] == "Bazel"]
            if select_bazel:
                select_bazel(next(iter(bazel_versions), ""))
            source = _unpack_source(app, module) if with_source else None
            os.environ.update(merge_environment(os.environ, module.variables))
            content = InstalledEasyconfig(
                build=replace(app.annotate_build(app.tensorflow.get_expected_build()), module=module.name),
                parameters=app.tensorflow.get_test_parameters(),
                source=source,
            )
        yield content


def _unpack_source(app: Any, module: LoadedModule) -> SourceTree:
    """Unpack the source of the easyblock `app`. The patches in the prefix of `module` are those that were applied."""
    from easybuild.tools.build_log import EasyBuildError

    from ebtf.easybuild import compat

    obtain_file = app.obtain_file
    obtained_paths: dict[str, str] = {}

    def obtain_installed_file(filename: str, *args: Any, **kwargs: Any) -> str:
        path = module.prefix and module.prefix / EASYBUILD_DIRECTORY / os.path.basename(filename)
        obtained_path = str(path) if path and path.is_file() else obtain_file(filename, *args, **kwargs)
        obtained_paths[os.path.basename(filename)] = obtained_path
        return obtained_path

    with compat.patch_attribute(app, "obtain_file", obtain_installed_file):
        try:
            return app.unpack_test_source()
        except EasyBuildError as error:
            if not (match := _CHECKSUM_ERROR.search(error.msg)):
                raise
            raise EbtfError(
                f"{obtained_paths.get(match[1], match[1])} does not match its checksum in {app.cfg.path}. "
                "Replace it by the file from which the module was built, or pass a source tree with --source."
            ) from None


def load_bazel_variables(module: LoadedModule, bazel_version: str) -> dict[str, str]:
    """Return the variables of `module` with a module of Bazel `bazel_version`, or {} if none can be loaded."""
    tool = ModulesTool(module.environment)
    pattern = re.compile(rf"Bazel/\.?{re.escape(bazel_version)}(-.*)?", re.IGNORECASE)
    compiler_version = module.environment.get("EBVERSIONGCCCORE", "")
    names = filter(pattern.fullmatch, tool.list_modules(include_hidden=True))
    for name in sorted(names, key=lambda name: not name.endswith(compiler_version)):
        with contextlib.suppress(BrokenModuleError):
            return get_module_variables(module.base_environment, tool.load_additional_module(name))
    return {}
