"""Compare the requirements of the new release's wheel with the extensions and the dependencies of the draft."""

import ast
import re
import sys
import tempfile
from dataclasses import dataclass

from packaging.requirements import Requirement

from ebtf.core.errors import format_truncated_list
from ebtf.core.source import SourceTree
from ebtf.core.worker_process import run_worker
from ebtf.easybuild.upgrading import EasyconfigValues, Module, get_package_name
from ebtf.preflight.check_wheel import SETUP_SCRIPT_TIMEOUT, satisfies_requirement
from ebtf.upgrade.context import UpgradeContext
from ebtf.upgrade.dependencies import format_dependency, list_alternatives, replace_dependency

TOPIC = "requirements"


class _SetupScriptError(Exception):
    """The setup.py of a release cannot be executed."""


@dataclass(frozen=True)
class _Provider:
    """The extension or the direct dependency of the draft that provides `version` of a Python package."""

    version: str
    name: str
    dependency: Module | None = None  # None for an extension


def compare_requirements(context: UpgradeContext) -> None:
    """Satisfy the requirements of the patched `context.source` with modules where possible, and mark the others."""
    try:
        requirements = _read_requirements(context.source, context.values)
    except _SetupScriptError as error:
        message = f"The requirements were not checked, because executing it failed: {error}"
        context.add_decision(TOPIC, "setup.py", "unchecked", message)
        return
    # Replacements come first, because a newer module may also provide a package that is missing.
    for requirement in sorted(requirements, key=lambda item: not _find_provider(context, item.name)):
        if not _is_met(context, requirement):
            _select_module(context, requirement)
    unmet_requirements = [requirement for requirement in requirements if not _is_met(context, requirement)]
    for requirement in unmet_requirements:
        _mark_unmet_requirement(context, requirement)
    met_count = len(requirements) - len(unmet_requirements)
    status = "unmet" if unmet_requirements else "met"
    context.add_note(TOPIC, "setup.py", status, f"The draft meets {met_count} of {len(requirements)} requirements.")
    _mark_dropped_requirements(context, requirements)


def _read_requirements(source: SourceTree, values: EasyconfigValues) -> list[Requirement]:
    """Return the requirements of the wheel of `source` on this platform, for the Python dependency of `values`."""
    if "install_requires" not in source.setup_py:
        return []
    with tempfile.TemporaryDirectory() as directory:
        arguments = {"setup_source": source.setup_py, "empty_directory": directory}
        probe = run_worker(sys.executable, "probes.requirements", arguments, env=None, timeout=SETUP_SCRIPT_TIMEOUT)
    if probe.error:
        raise _SetupScriptError(probe.error)
    markers = {}
    if python := values.get_dependency("Python"):
        markers = {"python_version": ".".join(python.version.split(".")[:2]), "python_full_version": python.version}
    requirements = map(Requirement, probe.value["requirements"])
    return [
        requirement for requirement in requirements if not requirement.marker or requirement.marker.evaluate(markers)
    ]


def _find_provider(context: UpgradeContext, package: str) -> _Provider | None:
    """Return what provides `package` when the draft's module is loaded, or None."""
    package = get_package_name(package)
    for name, version in context.values.extensions.items():
        if get_package_name(name) == package:
            return _Provider(version, name)
    dependencies = [module for module in reversed(context.values.dependencies) if not module.is_build_only]
    for module in dependencies:
        if get_package_name(module.name) == package:
            packages = context.easybuild.list_python_packages(module) if module.path else {package: module.version}
            if package in packages:
                return _Provider(packages[package], module.name, module)
    for module in dependencies:
        if version := context.easybuild.list_python_packages(module).get(package, ""):
            return _Provider(version, module.name, module)
    return None


def _is_met(context: UpgradeContext, requirement: Requirement) -> bool:
    provider = _find_provider(context, requirement.name)
    return provider is not None and satisfies_requirement(provider.version, requirement)


def _find_module(context: UpgradeContext, requirement: Requirement) -> Module | None:
    """Return the newest module for the draft's toolchain that is named after `requirement` and satisfies it."""
    package = get_package_name(requirement.name)
    for name in context.easybuild.find_software_names(package):
        dependency = context.values.get_dependency(name)
        if dependency:
            modules = [
                module for module in list_alternatives(context, dependency) if module.suffix == dependency.suffix
            ]
        else:
            modules = context.easybuild.list_modules(name, context.values.toolchain)
            modules = [module for module in modules if "CUDA" not in module.suffix]
        for module in modules:
            version = context.easybuild.list_python_packages(module).get(package)
            if version and satisfies_requirement(version, requirement):
                return module
    return None


def _select_module(context: UpgradeContext, requirement: Requirement) -> None:
    """Add a dependency that satisfies `requirement`, or change its version, if the robot path has one."""
    provider = _find_provider(context, requirement.name)
    module = _find_module(context, requirement)
    # A second module with the same package would conflict with the one that another dependency loads.
    if not module or (provider and (not provider.dependency or provider.name != module.name)):
        return
    if provider and provider.dependency:
        if not replace_dependency(context, provider.dependency, module):
            return
        context.add_change(TOPIC, str(requirement), "replaced", f"{module} replaces {provider.dependency.version}.")
    elif context.draft.append_dependency(format_dependency(module)):
        context.add_change(TOPIC, str(requirement), "added", f"{module} was added to the dependencies.")
    context.evaluate_draft()


def _mark_unmet_requirement(context: UpgradeContext, requirement: Requirement) -> None:
    """Mark `requirement` at the extension or dependency that provides another version, or at the top of the draft."""
    provider = _find_provider(context, requirement.name)
    if provider:
        source_name = f"The dependency {provider.dependency}" if provider.dependency else "The extension"
        sentences = [f"{source_name} provides {requirement.name} {provider.version}."]
    else:
        sentences = ["No extension or dependency provides it."]
        unknown_modules = [
            str(item) for item in context.values.dependencies if not item.path and not item.is_build_only
        ]
        if unknown_modules:
            sentences.append(f"Not examined, for lack of an easyconfig: {format_truncated_list(unknown_modules)}.")
    if module := _find_module(context, requirement):
        sentences.append(f"The module {module} satisfies it.")
    elif version := _read_locked_version(context, requirement):
        sentences.append(f"TensorFlow's lock file has {version}.")
    for parameter, command in context.values.shell_commands.items():
        if "setup.py" in command and requirement.name in command:
            sentences.append(f"{parameter} may remove the requirement; it was not run.")
    context.add_decision(TOPIC, str(requirement), "unmet", " ".join(sentences), _find_node(context, provider))


def _read_locked_version(context: UpgradeContext, requirement: Requirement) -> str:
    """Return the version in the lock file of `context.source` for the draft's Python, if it meets `requirement`."""
    python = context.values.get_dependency("Python")
    python_version = "_".join(python.version.split(".")[:2]) if python else ""
    lock_text = context.source.read_text(f"requirements_lock_{python_version}.txt")
    versions = {get_package_name(name): version for name, version in re.findall(r"(?m)^([\w.-]+)==(\S+)", lock_text)}
    version = versions.get(get_package_name(requirement.name), "")
    return version if version and satisfies_requirement(version, requirement) else ""


def _mark_dropped_requirements(context: UpgradeContext, requirements: list[Requirement]) -> None:
    """Mark the extensions and dependencies that the old release required, and that are not in `requirements`."""
    try:
        old_requirements = _read_requirements(context.old_source, context.old_values) if context.old_source else []
    except _SetupScriptError as error:
        context.add_note(TOPIC, "old setup.py", "unchecked", f"Executing it failed: {error}")
        return
    required_packages = {get_package_name(requirement.name) for requirement in requirements}
    for package in sorted({get_package_name(item.name) for item in old_requirements} - required_packages):
        provider = _find_provider(context, package)
        if provider and get_package_name(provider.name) == package:
            message = f"{context.release_name} no longer requires it. Remove it, unless another package does."
            context.add_decision(TOPIC, provider.name, "dropped", message, _find_node(context, provider))


def _find_node(context: UpgradeContext, provider: _Provider | None) -> ast.expr | None:
    """Return the tuple of `provider` in the draft. For None, return TensorFlow's extension."""
    if provider and provider.dependency:
        return context.draft.find_dependency(provider.name)
    return context.draft.find_extension(provider.name if provider else "TensorFlow")
