"""A job that reads files of known size under Darshan, and compares the log with those sizes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ebtf.core.records import Status, TestResult
from ebtf.core.worker_process import describe_exit_code, run_worker
from ebtf.darshan.log import read_log
from ebtf.util.process import CommandTimeoutError
from ebtf.verify.checks import CHECK_TIMEOUT, get_device_environment

# The size in bytes of the file for each read method: tf.io.read_file, tf.data and Python's open(), in that order.
FILE_SIZES = {"read_file": 1_234_567, "dataset": 345_000, "python": 56_789}


def get_preloaded_libraries(env: Mapping[str, str]) -> list[str]:
    """Return the entries of LD_PRELOAD in `env`."""
    return [library for library in re.split("[: ]", env.get("LD_PRELOAD", "")) if library]


class DarshanJob:
    """A repeatable job that runs `python` in `env` with `library_path` preloaded, on files in `work_directory`."""

    def __init__(self, python: str, env: Mapping[str, str], library_path: Path, work_directory: Path) -> None:
        self.python = python
        self.env = env
        self.work_directory = work_directory
        self.import_roots: list[str] = []  # the directories that the last run imported from; empty if it wrote no log
        self._log_path = work_directory / "job.darshan"
        self._data_paths = {method: work_directory / f"{method}.dat" for method in FILE_SIZES}
        other_libraries = [library for library in get_preloaded_libraries(env) if "libdarshan" not in library]
        self._ld_preload = ":".join([str(library_path.absolute()), *other_libraries])
        for method, size in FILE_SIZES.items():
            self._data_paths[method].write_bytes(bytes(size))

    def run_check(
        self, label: str, read_methods: Sequence[str], extra_variables: Mapping[str, str] | None = None
    ) -> TestResult:
        """Read one file with each of `read_methods`, with `extra_variables` added to the environment.

        Return a result named `label` that passes if Darshan counted every byte and reached no record limit.
        """
        if error_message := self._run_worker(read_methods, extra_variables or {}):
            return TestResult(label=label, status=Status.FAILED, message=error_message)
        log = read_log(self._log_path, self.env)
        expected = {method: FILE_SIZES[method] for method in read_methods}
        actual = {method: log.bytes_read[str(self._data_paths[method])] for method in read_methods}

        message = f"Darshan {log.version} counted {sum(actual.values()):,} of {sum(expected.values()):,} bytes"
        if log.incomplete_modules:
            message += f", and {log.format_record_limit()} after {len(log.python_files):,} Python files"
        status = Status.PASSED if actual == expected and not log.incomplete_modules else Status.FAILED
        byte_counts = {method: {"read": expected[method], "counted": actual[method]} for method in read_methods}
        details = {"darshan": log.version, "bytes": byte_counts}
        return TestResult(label=label, status=status, message=message, details=details)

    def _run_worker(self, read_methods: Sequence[str], extra_variables: Mapping[str, str]) -> str:
        """Run the worker process under Darshan. Return an error message, or "" if it succeeded and wrote a log."""
        self.import_roots = []
        self._log_path.unlink(missing_ok=True)
        env = {
            **get_device_environment(self.env, gpu_id=""),
            **extra_variables,
            "LD_PRELOAD": self._ld_preload,
            "DARSHAN_ENABLE_NONMPI": "1",
            "DARSHAN_LOGFILE": str(self._log_path),
        }
        arguments = {"paths": {method: self._data_paths[method] for method in read_methods}}
        try:
            result = run_worker(self.python, "darshan.read_files", arguments, env=env, timeout=CHECK_TIMEOUT)
        except CommandTimeoutError:
            return f"the job timed out after {CHECK_TIMEOUT:g} s under Darshan"
        if result.error:
            return f"the job failed under Darshan: {result.error}"
        last_line = result.last_output_line
        if result.exit_code:  # Darshan writes its log at exit, after the worker has returned its result
            return f"under Darshan, the job {describe_exit_code(result.exit_code)}. {last_line}".strip()
        if not self._log_path.is_file():
            return f"Darshan wrote no log. A job without MPI requires Darshan 3.2 or later. {last_line}".strip()
        self.import_roots = result.value
        return ""
