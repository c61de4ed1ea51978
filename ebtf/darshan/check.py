"""Check that Darshan records a TensorFlow job's reads, and search for a workaround if it does not."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo
from ebtf.core.versions import parse_version
from ebtf.darshan import workarounds
from ebtf.darshan.job import FILE_SIZES, DarshanJob, get_preloaded_libraries
from ebtf.darshan.log import find_parser
from ebtf.darshan.workarounds import CONFIG_FILENAME, Workaround
from ebtf.util.files import write_atomically
from ebtf.util.serialization import json_keys

BASELINE_LABEL = "//verify/darshan:plain"  # the job that does not import TensorFlow
TENSORFLOW_LABEL = "//verify/darshan:tensorflow"
MIN_DARSHAN_VERSION = (3, 2)  # the first that instruments programs without MPI


@json_keys(records="records", workaround="cure")
@dataclass
class DarshanCheckResult:
    """The results of the Darshan jobs, and a workaround if the job with TensorFlow failed."""

    records: list[TestResult]  # in the unmodified environment
    workaround: Workaround | None = None  # validated by an additional job


def check_new_installation(
    build: BuildInfo, env: Mapping[str, str], config_directory: Path
) -> tuple[list[TestResult], dict[str, str]]:
    """Run the Darshan checks for `build` in `env`, the environment of its module.

    Return the results, and the variables that the module file must set for those results to be valid. If the
    workaround needs a config file, it is written to `config_directory`.
    """
    try:
        _require_supported_version(env)
        result = check_darshan(build.python, env, find_library(env), config_directory / CONFIG_FILENAME)
    except EbtfError as error:
        message = f"Darshan was not checked. {error}"
        return [TestResult(label=TENSORFLOW_LABEL, status=Status.SKIPPED, message=message)], {}
    workaround = result.workaround
    if workaround is None:
        return result.records, {}

    baseline_record, tensorflow_record = result.records
    variable_names = ", ".join(workaround.variables)
    if workaround.overrides_variable(env):
        message = (
            f"{tensorflow_record.message}. The module file does not override {variable_names}, which is already set. "
            f"Change its value: {'; '.join(workaround.format_exports())}"
        )
        return [baseline_record, replace(tensorflow_record, message=message)], {}
    # Users get the workaround from the module file, so the job that validated it determines the status.
    message = f"every byte is counted with the module's {variable_names}; without it, {tensorflow_record.message}"
    return [baseline_record, replace(tensorflow_record, status=Status.PASSED, message=message)], workaround.variables


def find_library(env: Mapping[str, str]) -> Path:
    """Return libdarshan.so from the LD_PRELOAD, a Darshan module or the LD_LIBRARY_PATH of `env`, in that order.

    Raise EbtfError if none of them has it.
    """
    candidate_paths = [Path(library) for library in get_preloaded_libraries(env) if "libdarshan" in library]
    directories = []
    for name, root in env.items():
        if name.startswith("EBROOTDARSHAN"):
            directories += [Path(root, "lib"), Path(root, "lib64")]
    directories += [Path(directory) for directory in env.get("LD_LIBRARY_PATH", "").split(":") if directory]
    candidate_paths += [directory / "libdarshan.so" for directory in directories]
    for path in candidate_paths:
        if path.is_file():
            return path
    raise EbtfError("Cannot find libdarshan.so. Load the Darshan module, or pass the path to `ebtf io --library`.")


def check_darshan(python: str, env: Mapping[str, str], library_path: Path, config_path: Path) -> DarshanCheckResult:
    """Read files of known size with `python` in `env`, with Darshan's `library_path` preloaded.

    `config_path` is written only if the returned workaround needs a config file. Raise EbtfError if there is no log
    parser, or no directory for the files.
    """
    find_parser(env)  # fail before the slow jobs
    with tempfile.TemporaryDirectory(prefix="ebtf-io-", dir=_find_instrumented_directory(env)) as work_directory:
        job = DarshanJob(python, env, library_path, Path(work_directory))
        baseline_record = job.run_check(BASELINE_LABEL, ["python"])
        if baseline_record.status is not Status.PASSED:
            return DarshanCheckResult([baseline_record])
        tensorflow_record = job.run_check(TENSORFLOW_LABEL, list(FILE_SIZES))
        if tensorflow_record.status is Status.PASSED or not job.import_roots:
            return DarshanCheckResult([baseline_record, tensorflow_record])
        workaround = _find_effective_workaround(job)

    if workaround is None:
        message = f"{tensorflow_record.message}. No known workaround is effective"
        tensorflow_record = replace(tensorflow_record, message=message)
    elif workaround.config_text:
        workaround = workarounds.create_config_workaround(config_path.absolute(), env)
        config_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(config_path, workaround.config_text)
    return DarshanCheckResult([baseline_record, tensorflow_record], workaround)


def _require_supported_version(env: Mapping[str, str]) -> None:
    """Raise EbtfError if a Darshan module in `env` is older than MIN_DARSHAN_VERSION."""
    module_versions = [value for name, value in env.items() if name.startswith("EBVERSIONDARSHAN")]
    for module_version in module_versions:
        version = parse_version(module_version)
        if version and version < MIN_DARSHAN_VERSION:
            raise EbtfError(f"The check requires Darshan 3.2 or later, but the loaded module is {module_version}.")


def _find_effective_workaround(job: DarshanJob) -> Workaround | None:
    """Repeat `job` with each known workaround, and return the first with which it passes, or None."""
    temporary_config_path = job.work_directory / CONFIG_FILENAME
    config_workaround = workarounds.create_config_workaround(temporary_config_path, job.env)
    temporary_config_path.write_text(config_workaround.config_text)
    candidates = [config_workaround, workarounds.create_directory_workaround(job.import_roots, job.env)]
    # Prefer a workaround that overrides none of the user's variables.
    candidates.sort(key=lambda workaround: workaround.overrides_variable(job.env))
    for workaround in candidates:
        record = job.run_check(TENSORFLOW_LABEL, list(FILE_SIZES), workaround.variables)
        if record.status is Status.PASSED:
            return workaround
    return None


def _find_instrumented_directory(env: Mapping[str, str]) -> str:
    """Return a writable directory that Darshan does not exclude in `env`, or raise EbtfError."""
    # Include the defaults, because DARSHAN_EXCLUDE_DIRS has no effect after Darshan 3.5.0.
    excluded_directories = workarounds.get_excluded_directories(env) + workarounds.get_excluded_directories({})
    candidates = dict.fromkeys(os.path.realpath(path) for path in (tempfile.gettempdir(), "/tmp", "."))
    for directory in candidates:
        if not f"{directory}/".startswith(excluded_directories) and os.access(directory, os.W_OK):
            return directory
    raise EbtfError(
        f"Cannot create the test files: each of {', '.join(candidates)} is read-only or excluded by Darshan. "
        "Set TMPDIR to a writable directory that Darshan instruments."
    )
