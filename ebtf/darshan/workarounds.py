"""Darshan settings that exclude Python's module files, so that imports do not exhaust the record limit."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ebtf.core.versions import parse_version
from ebtf.darshan.log import DarshanLog
from ebtf.util.serialization import json_keys

CONFIG_PATH_VARIABLE = "DARSHAN_CONFIG_PATH"
EXCLUDE_DIRS_VARIABLE = "DARSHAN_EXCLUDE_DIRS"
CONFIG_FILENAME = "darshan.conf"
PYTHON_EXCLUDE_RULE = r"NAME_EXCLUDE \.pyc$,\.py$ *"
MIN_VERSION_FOR_CONFIG_FILE = (3, 4)
DEFAULT_EXCLUDE_DIRS = "/etc/,/dev/,/usr/,/bin/,/boot/,/lib/,/opt/,/sbin/,/sys/,/proc/,/var/"  # built into Darshan
WORKER_PROCESS_ADVICE = (
    "If worker processes read the data, their logs are missing. Unset DARSHAN_LOGFILE, so that each process has its "
    "own log. Workers of Python's multiprocessing write one only with Darshan 3.4.5 or later and its exit "
    "wrapper, and only if they are not terminated."
)
_IMPORT_ROOT = re.compile(r".*?/(python\d[\d.]*|\w+-packages)/")


@json_keys(variables="settings", config_text="config")
@dataclass
class Workaround:
    """Environment variables, and optionally a config file, that make Darshan ignore Python's imports."""

    variables: dict[str, str]
    config_text: str = ""  # the content of the file at DARSHAN_CONFIG_PATH

    def format_exports(self) -> list[str]:
        """Return a shell `export` command for each variable."""
        return [f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()]

    def overrides_variable(self, env: Mapping[str, str]) -> bool:
        """Return whether `env` already sets one of the variables."""
        return any(name in env for name in self.variables)


def create_config_workaround(config_path: Path, env: Mapping[str, str]) -> Workaround:
    """Return a workaround that excludes Python files by name, in a config file to be written to `config_path`.

    Darshan reads only one config file, so the new one starts with the content of the file that `env` selects.
    """
    current_path = Path(env.get(CONFIG_PATH_VARIABLE, ""))
    current_lines = current_path.read_text(errors="replace").splitlines() if current_path.is_file() else []
    config_text = "\n".join([*current_lines, PYTHON_EXCLUDE_RULE, ""])
    return Workaround({CONFIG_PATH_VARIABLE: str(config_path)}, config_text)


def create_directory_workaround(import_roots: Iterable[str], env: Mapping[str, str]) -> Workaround:
    """Return a workaround that excludes the directories `import_roots`.

    The variable replaces Darshan's built-in list, so its value starts with the directories excluded in `env`.
    """
    excluded_directories = get_excluded_directories(env)
    additional_directories = [root for root in import_roots if not root.startswith(excluded_directories)]
    return Workaround({EXCLUDE_DIRS_VARIABLE: ",".join([*excluded_directories, *additional_directories])})


def get_excluded_directories(env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the directories that Darshan does not instrument in `env`."""
    directories = env.get(EXCLUDE_DIRS_VARIABLE, DEFAULT_EXCLUDE_DIRS).split(",")
    return tuple(directory for directory in directories if directory not in ("", "none"))


def explain_log(log: DarshanLog) -> tuple[str, Workaround | None]:
    """Return a description of whether `log` is complete, and a workaround if imports made it incomplete."""
    if not log.bytes_read:
        return "The log lists no file. Darshan ignores memory-mapped files and directories such as /opt and /var.", None
    python_file_count = len(log.python_files)
    data_file_count = len(log.data_files)
    file_counts = f"{python_file_count:,} Python files and {data_file_count:,} data files"
    if not log.incomplete_modules and not any(log.data_files.values()):
        return f"The log lists {file_counts}, but no byte read from a data file. {WORKER_PROCESS_ADVICE}", None
    if not log.incomplete_modules:
        return f"The log is complete. It lists {file_counts}.", None
    summary = f"Darshan {log.format_record_limit()}, so files opened later are missing. The log lists {file_counts}."
    if python_file_count < data_file_count:
        remedy = "Increase MAX_RECORDS in a config file (Darshan 3.4 or later)."
        return f"{summary} Python imports are not the main cause. {remedy}", None
    return f"{summary} Python imports used most of the records.", _suggest_workaround(log)


def _suggest_workaround(log: DarshanLog) -> Workaround:
    """Return a workaround that the Darshan version of `log` supports."""
    if parse_version(log.version) >= MIN_VERSION_FOR_CONFIG_FILE:
        return create_config_workaround(Path(CONFIG_FILENAME).absolute(), env={})
    import_roots = {match[0] for path in log.python_files if (match := _IMPORT_ROOT.match(path))}
    return create_directory_workaround(sorted(import_roots), env={})
