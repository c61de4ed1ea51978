"""Preflight: the Python that the build uses, and protobuf, whose three parts must be one release."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ebtf.compile.context import BuildContext, Finding
from ebtf.compile.syslibs import select_system_libs
from ebtf.core.versions import parse_version
from ebtf.util import logs

COMMON = "google/protobuf/stubs/common.h"
INCLUDE = "import sysconfig; print('\\n' + sysconfig.get_paths()['include'])"
PROTOBUF_VERSION = "import google.protobuf as p; print('version ' + p.__version__)"


def check_interpreter(plan: BuildContext) -> Iterator[Finding]:
    """Check that Python starts, and has NumPy and Python.h if the build needs them."""
    try:
        result = plan.run_command(plan.python, "-c", INCLUDE)
    except OSError as error:
        yield Finding("Python", f"Cannot run {plan.python}: {error.strerror}.", "Add Python to the dependencies.")
        return
    if result.returncode:
        yield Finding("Python", f"{plan.python} does not start: {_last_line(result.stdout)}", "Reinstall its module.")
        return
    if "numpy" not in plan.source.read_text("third_party/py/python_configure.bzl"):
        return  # Bazel brings a Python and a NumPy of its own
    if "numpy" not in plan.pending_modules:
        numpy = plan.run_command(plan.python, "-c", "import numpy")
        if numpy.returncode:
            cause = f"The build needs NumPy's headers, and {plan.python} says: {_last_line(numpy.stdout)}"
            certain = "PYTHON" not in plan.shell_prefix
            yield Finding("Python", cause, "Add SciPy-bundle, or numpy, to the dependencies.", certain)
    header = Path(_last_line(result.stdout), "Python.h")
    if not header.exists():
        yield Finding("Python", f"{header} is missing.", "Use a Python that has its development files.", fatal=False)
        return
    result = plan.run_command(
        plan.cxx, "-fsyntax-only", "-xc++", f"-I{header.parent}", "-", stdin="#include <Python.h>\n"
    )
    if result.returncode:
        match = logs.find_primary_error(result.stdout)
        cause = f"{plan.cxx} cannot compile {header}: "
        cause += logs.format_single_line(match[0]) if match else _last_line(result.stdout)
        remedy = "Add the dependency that provides a missing header (libxcrypt for crypt.h), or use another Python."
        yield Finding("Python", cause, remedy, fatal=not plan.shell_prefix)


def check_protobuf_versions(plan: BuildContext) -> Iterator[Finding]:
    """Check that protoc, protobuf's headers and its Python package suit each other and this TensorFlow."""
    package = (
        "" if "google.protobuf" in plan.pending_modules else _version_from(plan, plan.python, "-c", PROTOBUF_VERSION)
    )
    pattern = r'strip_prefix = "protobuf-(\d+\.\d+\.\d+)"'
    bundled = "".join(
        plan.source.search_file(f"tensorflow/{name}.bzl", pattern) for name in ("workspace", "workspace2")
    )
    if not plan.is_direct_dependency("protobuf") or "com_google_protobuf" not in select_system_libs(plan).used:
        if package and bundled and _series(bundled) < 19 and _series(package) >= 21:
            cause = f"Python's protobuf {package} rejects the code that the bundled protoc {bundled} writes."
            yield Finding("protobuf", cause, "Depend on protobuf-python 3.20 or older.", fatal=False)
        return

    if not shutil.which("protoc", path=plan.env.get("PATH", "")):
        yield Finding("protobuf", "It is a dependency, but there is no protoc on $PATH.", "Reinstall protobuf.")
        return
    parts = {
        "protoc": _version_from(plan, "protoc", "--version"),
        "the headers": _version_of_headers(plan),
        "the Python package": package,
    }
    known = {part: version for part, version in parts.items() if version}
    releases = {_series(version) for version in known.values()}
    if len(releases) > 1:
        cause = "Its parts disagree: " + ", ".join(f"{version} for {part}" for part, version in known.items()) + "."
        cure = "Depend on one version of protobuf and protobuf-python, and remove others from $PATH and $PYTHONPATH."
        yield Finding("protobuf", cause, cure)
    elif releases and bundled and min(releases) < _series(bundled):
        cause = f"TensorFlow {plan.version} is written for {bundled}, and may not compile with an older one."
        yield Finding("protobuf", cause, f"Depend on protobuf {bundled} or later.", fatal=False)
    elif releases and min(releases) >= 16 and _uses_old_status(plan):
        cause = f"TensorFlow {plan.version} uses protobuf's Status class as it was before 3.16, and may not compile."
        yield Finding("protobuf", cause, "Depend on protobuf 3.15 or older, or patch the source.", fatal=False)


def _uses_old_status(plan: BuildContext) -> bool:
    patched = "status.message()" in plan.source.read_text("tensorflow/core/kernels/example_parsing_ops.cc")
    return parse_version(plan.version) < (2, 7) and not patched


def _series(version: str) -> int:
    """Return the number that all parts of a protobuf release share, such as 23.

    One release is 23.0 to protoc and 4.23.0 to C++ and Python, and the first number differs between those two.
    """
    numbers = parse_version(version)
    return numbers[1 if len(numbers) > 2 else 0]


def _version_of_headers(plan: BuildContext) -> str:
    """Return the version of the protobuf headers that the compiler finds, or nothing.

    Without a module, only the compiler knows where they are: under --sysroot it does not look in /usr.
    """
    root = plan.get_dependency_root("protobuf")
    include = [f"-I{root}/include"] if root else []
    text = plan.run_command(plan.cxx, *include, "-E", "-dM", "-xc++", "-include", COMMON, os.devnull).stdout
    match = re.search(r"#define GOOGLE_PROTOBUF_VERSION (\d+)(\d{3})(\d{3})", text)
    return ".".join(str(int(number)) for number in match.groups()) if match else ""


def _version_from(plan: BuildContext, *command: str) -> str:
    """Run a command, and return the protobuf version that it prints, or nothing."""
    match = re.search(r"^(?:libprotoc|version) (\d+(?:\.\d+)+)", plan.run_command(*command).stdout, re.MULTILINE)
    return match[1] if match else ""


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]
