"""Inspecting a Python interpreter and its TensorFlow in a subprocess."""

import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.core.errors import EbtfError, TensorFlowNotFoundError
from ebtf.core.results import BuildInfo
from ebtf.core.worker_process import run_worker
from ebtf.util import logs
from ebtf.util.process import run_command
from ebtf.util.serialization import SchemaError, from_json_value

IMPORT_TIMEOUT = 900.0  # seconds; reading TensorFlow's thousands of files from a network file system can take minutes
_PRINT_MISSING_MODULES_SCRIPT = """
import importlib.util, sys
for name in sys.argv[1:]:
    if not name.isidentifier() or (name not in sys.modules and not importlib.util.find_spec(name)):
        print(name)
"""


@dataclass
class ProbeResult:
    """The information obtained by importing TensorFlow."""

    build: BuildInfo
    python_version: str
    gpu_count: int


def detect_build(python: str, env: Mapping[str, str]) -> BuildInfo:
    """Import TensorFlow with the interpreter `python` in the environment `env`, and return its build information."""
    return probe_tensorflow(python, env).build


def probe_tensorflow(python: str, env: Mapping[str, str]) -> ProbeResult:
    """Import TensorFlow with `python`, which may be a wrapper script, in the environment `env`.

    Raise TensorFlowNotFoundError if TensorFlow is not installed, and EbtfError if the import fails otherwise.
    """
    executable = shutil.which(python, path=env.get("PATH"))
    if not executable:
        raise EbtfError(f"{python} was not found or is not executable. Specify the Python that has TensorFlow.")
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        result = run_worker(executable, "probes.identify", {}, env=env, timeout=IMPORT_TIMEOUT, log_path=log_path)
        if result.error or result.exit_code:
            error_line = logs.read_error_line(log_path) or f"exit code {result.exit_code}"
            if "No module named 'tensorflow'" in error_line:
                raise TensorFlowNotFoundError(python)
            raise EbtfError(f"{python} cannot import TensorFlow: {error_line}")
    response = result.value
    python_version = response.pop("python_version")
    gpu_count = response.pop("gpus")
    try:
        build = from_json_value(BuildInfo, {**response, "python": os.path.abspath(executable)})
    except SchemaError as error:
        raise EbtfError(f"The TensorFlow in {python} reports invalid build information: {error}") from None
    return ProbeResult(build, python_version, gpu_count)


def get_python_version(python: str, env: Mapping[str, str]) -> str:
    """Return the version, such as "3.11", of the interpreter `python` in the environment `env`."""
    script = "import sys; print('%d.%d' % sys.version_info[:2])"
    return run_command([python, "-c", script], IMPORT_TIMEOUT, env).stdout.strip()


def find_missing_modules(python: str, env: Mapping[str, str], names: Collection[str]) -> set[str]:
    """Return the top-level modules in `names` that `python` cannot find in the environment `env`. None is imported."""
    if not names:
        return set()
    result = run_command([python, "-c", _PRINT_MISSING_MODULES_SCRIPT, *names], IMPORT_TIMEOUT, env, cwd="/")
    if result.returncode:
        raise EbtfError(f"{python} does not start: {logs.format_single_line(result.stderr)}")
    return set(result.stdout.split()) & set(names)


def validate_import_location(build: BuildInfo, imported_build: BuildInfo, prefix: Path) -> BuildInfo:
    """Return `build` with the interpreter, the location and any missing version taken from `imported_build`.

    Raise EbtfError if `imported_build` was imported from outside `prefix`.
    """
    relative_location = Path(os.path.relpath(imported_build.location, prefix.resolve()))
    if ".." in relative_location.parts:
        raise EbtfError(
            f"With the module loaded, Python imports TensorFlow from {imported_build.location}, not from {prefix}. "
            "Remove the other TensorFlow from Python's search path."
        )
    return replace(
        build,
        version=build.version or imported_build.version,
        python=imported_build.python,
        location=str(prefix / relative_location),
    )
