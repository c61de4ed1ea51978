"""Read a Darshan log with darshan-parser or PyDarshan."""

import functools
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.worker_process import run_worker
from ebtf.util.process import run_command

PARSE_TIMEOUT = 3600.0  # seconds
PYDARSHAN_IMPORT_TIMEOUT = 300.0
_PYTHON_FILE = re.compile(r"\.pyc?$|/(site|dist)-packages/|/lib(64)?/python\d")
_READ_COUNTERS = ("POSIX_BYTES_READ", "STDIO_BYTES_READ")


@dataclass
class DarshanLog:
    """The files that a Darshan log lists, and whether it is complete."""

    version: str = ""  # of the Darshan library that wrote the log
    incomplete_modules: list[str] = field(default_factory=list)  # POSIX or STDIO, if it reached its record limit
    bytes_read: Counter[str] = field(default_factory=Counter)  # by path, for every listed file
    job: dict[str, int] = field(default_factory=dict)  # the header's uid, jobid, start_time and end_time

    @property
    def python_files(self) -> list[str]:
        """The paths that belong to Python or its packages."""
        return [path for path in self.bytes_read if _PYTHON_FILE.search(path)]

    @property
    def data_files(self) -> dict[str, int]:
        """The number of bytes read from each other absolute path, in descending order."""
        return {
            path: byte_count
            for path, byte_count in self.bytes_read.most_common()
            if path.startswith("/") and not _PYTHON_FILE.search(path)
        }

    def format_record_limit(self) -> str:
        """Return the phrase for messages that names `incomplete_modules`."""
        return f"reached its limit of {' and '.join(self.incomplete_modules)} records"

    @classmethod
    def parse(cls, lines: Iterable[str]) -> DarshanLog:
        """Parse `lines`, the output of darshan-parser."""
        log = cls()
        for line in lines:
            columns = line.rstrip("\n").split("\t")  # module, rank, record ID, counter, value, path, ...
            if len(columns) > 5 and columns[3] in _READ_COUNTERS:
                value, path = columns[4:6]
                log.bytes_read[path] += max(int(value), 0)
            elif match := re.match(r"#.*The (POSIX|STDIO) module contains incomplete data", line):
                log.incomplete_modules.append(match[1])
            elif match := re.match(r"# metadata: lib_ver = (\S+)", line):
                log.version = match[1]
            elif match := re.match(r"# (uid|jobid|start_time|end_time): (\d+)$", line):
                log.job[match[1]] = int(match[2])
        return log

    @classmethod
    def merge(cls, logs: Sequence[DarshanLog]) -> DarshanLog:
        """Return the sum of `logs`, with the version and the header of the first."""
        bytes_read: Counter[str] = Counter()
        for log in logs:
            bytes_read.update(log.bytes_read)  # unlike +, this keeps the files with 0 bytes
        incomplete_modules = sorted({module for log in logs for module in log.incomplete_modules})
        return cls(logs[0].version, incomplete_modules, bytes_read, logs[0].job)


def find_parser(env: Mapping[str, str]) -> str | None:
    """Return darshan-parser from the PATH of `env`, or None if only PyDarshan is available.

    Raise EbtfError if neither is available.
    """
    parser = shutil.which("darshan-parser", path=env.get("PATH"))
    if not parser and not _can_import_pydarshan():
        raise EbtfError("Cannot find a parser for Darshan logs. Add darshan-parser, from darshan-util, to PATH.")
    return parser


def read_log(log_path: Path, env: Mapping[str, str]) -> DarshanLog:
    """Parse `log_path` with the darshan-parser of `env` or, if that fails, with the slower PyDarshan.

    Raise EbtfError if the file is missing or neither can parse it.
    """
    if not log_path.is_file():
        raise EbtfError(f"Darshan log {log_path} does not exist or is not a file. Pass the path of a .darshan file.")
    parser = find_parser(env)
    log = _read_with_parser(parser, log_path, env) if parser else None
    if log is None and _can_import_pydarshan():
        log = _read_with_pydarshan(log_path)
    if log is None:
        raise EbtfError(
            f"Cannot parse Darshan log {log_path}: it is damaged, or a newer Darshan wrote it. "
            "Check the file, or add a newer darshan-parser to PATH."
        )
    return log


def _read_with_parser(parser: str, log_path: Path, env: Mapping[str, str]) -> DarshanLog | None:
    """Run the program `parser` on `log_path` in `env`. Return None if it fails."""
    # Old versions reject --show-incomplete, and print incomplete logs without it.
    for options in (["--show-incomplete"], []):
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            completed = run_command([parser, *options, log_path.absolute()], PARSE_TIMEOUT, env, stdout=output)
            if completed.returncode == 0:
                output.seek(0)
                return DarshanLog.parse(output)
    return None


def _read_with_pydarshan(log_path: Path) -> DarshanLog | None:
    """Parse `log_path` in a worker process, because PyDarshan aborts on a damaged log. Return None if it fails."""
    result = run_worker(sys.executable, "darshan.dump_log", {"path": log_path}, env=None, timeout=PARSE_TIMEOUT)
    if result.error or result.exit_code:
        return None
    return DarshanLog.parse(result.value)


@functools.cache
def _can_import_pydarshan() -> bool:
    """Return whether PyDarshan can be imported. If pip finds no wheel, it installs PyDarshan without its C library."""
    completed = run_command([sys.executable, "-P", "-c", "import darshan"], PYDARSHAN_IMPORT_TIMEOUT)
    return completed.returncode == 0
