"""Every patch of EasyBuild, for the behaviour that has no method to override.

The checks here are of behaviour. The test suite checks EasyBuild's source for what the plugin relies on.
"""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easybuild.framework import easyblock
from easybuild.framework.easyconfig import easyconfig as easyconfig_module
from easybuild.tools import testing
from easybuild.tools.config import build_option, update_build_option
from easybuild.tools.filetools import write_file
from easybuild.tools.package import utilities as package_utilities
from easybuild.tools.run import run_shell_cmd
from easybuild.tools.version import VERSION

from ebtf.compile.context import Finding
from ebtf.core.errors import EbtfError
from ebtf.core.results import RunResults
from ebtf.report import markdown
from ebtf.util import redaction

TENSORFLOW_EASYBLOCK = "easybuild.easyblocks.tensorflow"
# The attributes that the plugin overrides or patches, by module.
REQUIRED_UPSTREAM_API = {
    TENSORFLOW_EASYBLOCK: [
        "run_shell_cmd",
        "EB_TensorFlow.setup_build_dirs",
        "EB_TensorFlow.verify_system_libs_info",
        "EB_TensorFlow.get_system_libs",
        "EB_TensorFlow.handle_jemalloc",
    ],
    easyblock.__name__: ["write_file", "EasyBlock.post_init", "EasyBlock.remove_module_file", "EasyBlock.skip_step"],
    package_utilities.__name__: ["run_shell_cmd"],
}
# Modules that the plugin imports only after the compile, with their packages.
LAZY_IMPORTS = {"archspec.cpu": "archspec", "elftools.elf.elffile": "pyelftools", "jinja2": "Jinja2"}
UPGRADE_REMEDY = "Upgrade easybuild-tensorflow, or use an earlier EasyBuild."

_runs_by_module: dict[str, RunResults] = {}
_create_upstream_test_report = testing.create_test_report


@dataclass(frozen=True)
class ShellCommand:
    """A call of `run_shell_cmd` that was recorded instead of executed."""

    text: str
    env: dict[str, str]
    working_directory: str


def find_incompatibilities() -> Iterator[Finding]:
    """Yield what this EasyBuild or Python lacks, which would otherwise fail only after the compilation."""
    for module_name, attribute_paths in REQUIRED_UPSTREAM_API.items():
        for attribute_path in attribute_paths:
            value: object = importlib.import_module(module_name)
            for name in attribute_path.split("."):
                value = getattr(value, name, None)
            if value is None:
                cause = f"In EasyBuild {VERSION}, {module_name} has no {attribute_path}, which this plugin requires."
                yield Finding("EasyBuild", cause, UPGRADE_REMEDY)
    for module_name, package in LAZY_IMPORTS.items():
        try:
            importlib.import_module(module_name)
        except ImportError as error:
            remedy = f"Install {package} for the Python that runs EasyBuild."
            yield Finding("easybuild-tensorflow", f"Cannot import {module_name}: {error}.", remedy)


def create_incompatibility_error(observation: str) -> EbtfError:
    """Return the error for an `observation` that shows EasyBuild to behave other than this plugin expects."""
    return EbtfError(f"In EasyBuild {VERSION}, {observation}, so nothing was compiled. {UPGRADE_REMEDY}")


@contextlib.contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of `owner` to `value` for the duration of the block."""
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


def skip_subtoolchain_search() -> contextlib.AbstractContextManager[None]:
    """Parse easyconfigs without searching for each dependency's toolchain, which needs the toolchain's easyconfigs."""
    return patch_attribute(easyconfig_module, "robot_find_subtoolchain_for_dep", lambda *args, **kwargs: None)


def capture_commands(build_step: Callable[[], object]) -> list[ShellCommand]:
    """Call `build_step` of EasyBuild's TensorFlow easyblock, and return its shell commands without running them."""
    commands = []

    def record_command(text: str, *args: Any, env: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        commands.append(ShellCommand(text, dict(env or os.environ), kwargs.get("work_dir") or os.getcwd()))

    with patch_attribute(importlib.import_module(TENSORFLOW_EASYBLOCK), "run_shell_cmd", record_command):
        build_step()
    return commands


@contextlib.contextmanager
def filter_written_files(rewrite_text: Callable[[str, str], str]) -> Iterator[None]:
    """Make EasyBuild's module step write `rewrite_text(path, text)` in place of each `text`."""

    def write_rewritten_file(path: str, text: str, **options: Any) -> None:
        write_file(path, rewrite_text(path, text), **options)

    with patch_attribute(easyblock, "write_file", write_rewritten_file):
        yield


@contextlib.contextmanager
def redirect_module_tree(app: Any, directory: Path) -> Iterator[None]:
    """Make the easyblock `app`, and the hooks that ask it, use `directory` in place of --installpath-modules."""
    generator = app.module_generator
    get_upstream_modules_path = generator.get_modules_path

    def get_modules_path(fake: bool = False, mod_path_suffix: str | None = None) -> str:
        if fake:
            return get_upstream_modules_path(fake=True, mod_path_suffix=mod_path_suffix)
        suffix = build_option("suffix_modules_path") if mod_path_suffix is None else mod_path_suffix
        return os.path.join(directory, suffix)

    with (
        patch_attribute(generator, "get_modules_path", get_modules_path),
        patch_attribute(app, "mod_filepath", generator.get_module_filepath()),
        patch_attribute(app, "set_default_module", False),  # it writes to the real tree in any case
    ):
        yield


def use_real_search_paths(app: Any) -> contextlib.AbstractContextManager[None]:
    """Give the fake module of `app` the real one's search paths. EasyBuild 5.0 also adds those that do not exist."""
    make_module_req = app.make_module_req
    return patch_attribute(app, "make_module_req", lambda *args, **kwargs: make_module_req())


@contextlib.contextmanager
def replace_package_sources(replacements: Mapping[str, list[str]]) -> Iterator[None]:
    """Make EasyBuild's package step give fpm the arguments `replacements[argument]` in place of each `argument`."""

    def run_fpm(argv: list[str], **options: Any) -> object:
        if missing_arguments := replacements.keys() - set(argv):
            raise EbtfError(f"In EasyBuild {VERSION}, fpm is not given {min(missing_arguments)}. {UPGRADE_REMEDY}")
        return run_shell_cmd([new for old in argv for new in replacements.get(old, [old])], **options)

    with patch_attribute(package_utilities, "run_shell_cmd", run_fpm):
        yield


def hide_secrets_in_test_report(env: dict[str, str]) -> None:
    """Add the variables of `env` that hold secrets to the filter of EasyBuild's test report.

    EasyBuild writes the whole environment into a report in the prefix, and its own filter misses logins in URLs.
    Secrets in the rest of the report, which includes the command line, are masked.
    """
    _replace_test_report_function()
    if names := sorted(env.keys() - redaction.remove_secret_variables(env).keys()):
        patterns = [f"^{re.escape(name)}$" for name in names]
        if site_filter := build_option("test_report_env_filter"):
            patterns.insert(0, site_filter.pattern)
        update_build_option("test_report_env_filter", re.compile("|".join(patterns)))


def add_to_test_report(module_name: str, run: RunResults) -> None:
    """Add `run` to every test report of EasyBuild's that covers the module `module_name`."""
    _runs_by_module[module_name] = run
    _replace_test_report_function()


def _replace_test_report_function() -> None:
    """Make EasyBuild call `_create_test_report` instead of its own function."""
    for name in (testing.__name__, "easybuild.main", "__main__"):
        if getattr(sys.modules.get(name), "create_test_report", None) is _create_upstream_test_report:
            sys.modules[name].create_test_report = _create_test_report  # type: ignore[attr-defined]


def _create_test_report(message: str, results: list[tuple[dict, dict]], *args: Any, **kwargs: Any) -> dict[str, str]:
    """Create EasyBuild's test report, with a section for each module that was passed to `add_to_test_report`."""
    report = _create_upstream_test_report(message, results, *args, **kwargs)
    for easyconfig, _ in results:
        if run := _runs_by_module.get(easyconfig.get("full_mod_name", "")):
            section = markdown.render_section(f"Tests of {easyconfig['full_mod_name']}", run)
            start, heading, rest = report["full"].partition("#### Time info")
            report["full"] = f"{start}{section}\n{heading}{rest}"
            report["overview"] += f"\n{section}"
    return {key: redaction.redact(text) for key, text in report.items()}


def list_patch_files(app: easyblock.EasyBlock) -> list[str]:
    """Return the patches that EasyBuild stores with the log of `app`. Release 5.0 omits those of the extensions."""
    return sorted(getattr(app, "all_patches_paths", [patch["path"] for patch in app.patches]))
