"""Preflight checks for Bazel. Its executable is also a zip archive, so they do not need to start a JVM."""

import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ebtf.compile.context import BuildContext, Finding
from ebtf.compile.storage import find_nearest_directory
from ebtf.core.source import SourceTree
from ebtf.core.versions import parse_version

VERSION_PATTERN = r"(\d+\.\d+\.\d+)"
IGNORE_MAX_VERSION_VARIABLE = "TF_IGNORE_MAX_BAZEL_VERSION"
HELPER_NAMES = ("process-wrapper", "build-runfiles")


def check_bazel_version(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding if Bazel is not on the $PATH of `context`, or if TensorFlow does not support its version."""
    # preconfigopts and prebuildopts can select another Bazel, or edit the version limits in configure.py.
    is_conclusive = not re.search(r"\bPATH=|configure\.py", context.shell_prefix)
    executable = _find_bazel(context)
    if not executable:
        yield Finding("Bazel", "bazel was not found on $PATH.", "Add Bazel to builddependencies.", fatal=is_conclusive)
        return
    match = re.search(VERSION_PATTERN, _read_version_text(context, executable))
    if not match:
        return  # a development build, which ./configure also accepts
    version = match[1]
    min_version, max_version = read_supported_range(context.source)
    pinned_version = context.source.search_file(".bazelversion", rf"^\s*{VERSION_PATTERN}")
    is_too_old = min_version and parse_version(version) < parse_version(min_version)
    is_too_new = max_version and parse_version(version) > parse_version(max_version)
    if is_too_old or (is_too_new and not _is_max_version_ignored(context)):
        supported_range = f"{min_version} to {max_version}" if max_version else f"{min_version} or later"
        cause = f"TensorFlow {context.version} requires Bazel {supported_range}, but {executable} is version {version}."
        remedy = f"Use Bazel {pinned_version or min_version} in builddependencies."
        if is_too_new and context.source.has_configure_variable(IGNORE_MAX_VERSION_VARIABLE):
            remedy += f" To try {version} anyway, add `export {IGNORE_MAX_VERSION_VARIABLE}=1 && ` to preconfigopts."
        yield Finding("Bazel", cause, remedy, fatal=is_conclusive)
    elif pinned_version and not max_version and version != pinned_version:
        cause = (
            f"TensorFlow {context.version} specifies Bazel {pinned_version} in .bazelversion, "
            f"but {executable} is version {version}."
        )
        remedy = f"If the build fails with a Starlark error, use Bazel {pinned_version} in builddependencies."
        yield Finding("Bazel", cause, remedy, fatal=False)


def check_bazel_helpers(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding if a helper program of the Bazel in `context` starts only with $LD_LIBRARY_PATH.

    Bazel starts its helpers with an empty environment: https://github.com/bazelbuild/bazel/issues/12579
    """
    executable = _find_bazel(context)
    parent_directory = find_nearest_directory(context.builddir)
    if not executable or not zipfile.is_zipfile(executable) or not os.access(parent_directory, os.W_OK):
        return
    with zipfile.ZipFile(executable) as archive, tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        for member in archive.namelist():
            helper = Path(directory, Path(member).name)
            if helper.name not in HELPER_NAMES:
                continue
            extracted_path = archive.extract(member, Path(directory, "zip"))
            # Copy the file in a subprocess. A process forked by another check can inherit the descriptor that this
            # process writes to, and a file that is open for writing cannot be executed.
            context.run_command("install", extracted_path, helper)
            try:
                loader_error = _find_loader_error(replace(context, env={}), helper)
            except PermissionError:
                return  # the check of the build directory reports this
            # A helper that fails in the build environment too may only work inside Bazel's install base.
            if loader_error and not _find_loader_error(context, helper):
                cause = (
                    f"{helper.name} in {executable} starts only with $LD_LIBRARY_PATH, which Bazel unsets: "
                    f"{loader_error}. Tests would fail with 'generate-xml.sh failed'."
                )
                yield Finding("Bazel's helpers", cause, "Rebuild Bazel with `static = True`, or with RPATH.")
                return


def _find_bazel(context: BuildContext) -> Path | None:
    """Return the Bazel executable on the $PATH of `context`, or None."""
    path = shutil.which("bazel", path=context.env.get("PATH", ""))
    if not path:
        return None
    wrapped_executable = Path(path).resolve().with_name("bazel-real")  # Bazel's installer makes `bazel` a wrapper
    return wrapped_executable if wrapped_executable.is_file() else Path(path)


def _read_version_text(context: BuildContext, executable: Path) -> str:
    """Return text with the version of `executable`, from its zip archive, `--version` or its module in `context`."""
    if zipfile.is_zipfile(executable):
        with zipfile.ZipFile(executable) as archive:
            if "build-label.txt" in archive.namelist():
                return archive.read("build-label.txt").decode()
    else:
        output = context.run_command(executable, "--version").stdout
        if match := re.search(r"^bazel .*", output, re.MULTILINE):
            return match[0]
    dependency = context.dependencies.get("Bazel")
    return dependency.version if dependency else ""


def read_supported_range(source: SourceTree) -> tuple[str, str]:
    """Return the minimum and maximum Bazel version that `source` declares. An undeclared limit is ""."""
    literal = rf"""['"]{VERSION_PATTERN}['"]"""
    min_versions = [
        source.search_file("configure.py", rf"(?:^_TF_MIN_BAZEL_VERSION\s*=|check_bazel_version\()\s*{literal}"),
        source.search_file("WORKSPACE", rf"^check_bazel_version_at_least\({literal}"),
    ]
    min_version = max(filter(None, min_versions), key=parse_version, default="")
    max_version_pattern = rf"""(?:^_TF_MAX_BAZEL_VERSION\s*=|check_bazel_version\([\d.'"]+,)\s*{literal}"""
    return min_version, source.search_file("configure.py", max_version_pattern)


def _is_max_version_ignored(context: BuildContext) -> bool:
    """Return whether `context` sets TF_IGNORE_MAX_BAZEL_VERSION, and its configure script reads that variable."""
    variable = IGNORE_MAX_VERSION_VARIABLE
    is_set = variable in context.env or f"{variable}=" in context.shell_prefix
    return is_set and context.source.has_configure_variable(variable)


def _find_loader_error(context: BuildContext, helper: Path) -> str:
    """Run `helper` in the environment of `context`, and return the dynamic loader's error message, or ""."""
    output = context.run_command(helper).stdout
    match = re.search(r"error while loading shared libraries.*|version `.*' not found", output)
    return match[0] if match else ""
