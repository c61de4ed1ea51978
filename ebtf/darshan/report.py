"""The verdict and the report of `ebtf io`, for a Darshan check or for an existing Darshan log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebtf.core.records import Status
from ebtf.darshan.check import BASELINE_LABEL, TENSORFLOW_LABEL, DarshanCheckResult
from ebtf.darshan.job_logs import read_job_logs
from ebtf.darshan.log import DarshanLog
from ebtf.darshan.workarounds import Workaround, explain_log
from ebtf.util.serialization import to_json_object

MAX_LISTED_FILES = 10
JOB_TITLES = {BASELINE_LABEL: "Without TensorFlow", TENSORFLOW_LABEL: "With TensorFlow"}


@dataclass(frozen=True, kw_only=True)
class DarshanReport:
    """Whether Darshan recorded all I/O, with the details in both output formats."""

    passed: bool
    json_fields: dict[str, Any]
    lines: list[str]


def create_check_report(result: DarshanCheckResult, env: Mapping[str, str]) -> DarshanReport:
    """Return the report of `result`, which was measured with the environment variables `env`."""
    lines = [f"{JOB_TITLES[record.label]}: {record.status.value}: {record.message}" for record in result.records]
    if result.workaround:
        lines += ["", "In a repeated run, Darshan counted every byte with this workaround:"]
        lines += _format_workaround(result.workaround)
    if "DARSHAN_ENABLE_NONMPI" not in env:
        lines += ["", "A job without MPI also needs DARSHAN_ENABLE_NONMPI=1, which was set for this check."]
    passed = all(record.status is Status.PASSED for record in result.records)
    return DarshanReport(passed=passed, json_fields=to_json_object(result), lines=lines)


def create_log_report(log_paths: Sequence[Path], env: Mapping[str, str]) -> DarshanReport:
    """Return the report of the merged Darshan logs of the job that `log_paths` belong to, with the parser of `env`."""
    logs_by_path = read_job_logs(log_paths, env)
    log = DarshanLog.merge(list(logs_by_path.values()))
    explanation, workaround = explain_log(log)
    bytes_by_file = log.data_files
    title = f"{log_paths[0]}: Darshan {log.version}"
    lines = [f"{title}, {len(logs_by_path):,} logs merged" if len(logs_by_path) > 1 else title, explanation]
    if bytes_by_file:
        lines += ["", "Most bytes read:"]
        for path in list(bytes_by_file)[:MAX_LISTED_FILES]:
            lines.append(f"  {bytes_by_file[path]:>15,}  {path}")
    if workaround:
        lines += ["", "Try this workaround, or run `ebtf io` without --log to find and validate one:"]
        lines += _format_workaround(workaround)

    json_fields = {
        "explanation": explanation,
        "darshan": log.version,
        "full": log.incomplete_modules,
        "python_files": len(log.python_files),
        "bytes_read": bytes_by_file,
        "cure": workaround,
        "logs": [str(path) for path in logs_by_path],
    }
    passed = any(bytes_by_file.values()) and not log.incomplete_modules
    return DarshanReport(passed=passed, json_fields=json_fields, lines=lines)


def _format_workaround(workaround: Workaround) -> list[str]:
    """Return the shell commands that apply `workaround`, and the content of its configuration file if it has one."""
    lines = [f"  {command}" for command in workaround.format_exports()]
    if workaround.config_text:
        lines.append("where that file contains:")
        lines += [f"  {line}" for line in workaround.config_text.splitlines()]
    return lines
