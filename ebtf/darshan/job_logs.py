"""Find all Darshan logs of a job. Without MPI, each process writes its own, including each worker process."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.darshan.log import DarshanLog, read_log

# Without a scheduler the job ID is a process ID, which is reused. A log this far outside the job is another job's.
MAX_GAP_SECONDS = 24 * 3600
MAX_JOB_DAYS = 14
_JOB_ID = re.compile(r"_id(\d+)[-_]")  # in USER_PROGRAM_idJOB-PID_DATE.darshan


def read_job_logs(paths: Sequence[Path], env: Mapping[str, str]) -> dict[Path, DarshanLog]:
    """Return the logs at `paths`, those in any directories among them, and the other logs of the same jobs.

    The parser is looked up in `env`. Raise EbtfError if a log is unreadable, or a directory has none.
    """
    logs = {path: read_log(path, env) for path in _expand_directories(paths)}
    examined_paths = set(logs)
    for path, log in list(logs.items()):
        for candidate_path in _find_logs_with_same_job_id(path):
            if candidate_path not in examined_paths:
                examined_paths.add(candidate_path)
                candidate = read_log(candidate_path, env)
                if _is_same_job(log, candidate):
                    logs[candidate_path] = candidate
    return logs


def _expand_directories(paths: Sequence[Path]) -> list[Path]:
    """Return the resolved `paths` without duplicates, with each directory replaced by the logs below it."""
    log_paths = []
    for path in paths:
        contents = sorted(path.rglob("*.darshan")) if path.is_dir() else [path]
        if not contents:
            raise EbtfError(f"Directory {path} contains no .darshan file.")
        log_paths += contents
    return list(dict.fromkeys(path.resolve() for path in log_paths))


def _find_logs_with_same_job_id(path: Path) -> Iterator[Path]:
    """Yield the logs whose names have the user and the job ID of `path`, in its directory or those of nearby days."""
    match = _JOB_ID.search(path.name)
    if not match:
        return
    user_prefix = path.name.partition("_")[0] + "_"
    pattern = f"*_id{match[1]}[-_]*.darshan"
    is_dated_directory = re.search(r"/\d{4}/\d\d?/\d\d?$", str(path.parent))  # YEAR/MONTH/DAY, by a process's start
    directories = _list_adjacent_days(path.parent) if is_dated_directory else []
    for directory in dict.fromkeys([path.parent, *directories]):
        for candidate_path in sorted(directory.glob(pattern)):
            if candidate_path.name.startswith(user_prefix):
                yield candidate_path.resolve()


def _list_adjacent_days(day_directory: Path) -> list[Path]:
    """Return the existing directories from MAX_JOB_DAYS before `day_directory`, YEAR/MONTH/DAY, to as many after."""
    root = day_directory.parents[2]
    try:
        day = date(*map(int, day_directory.parts[-3:]))
    except ValueError:
        return []
    days = [day + timedelta(offset) for offset in range(-MAX_JOB_DAYS, MAX_JOB_DAYS + 1)]
    return [directory for other in days if (directory := root / f"{other.year}/{other.month}/{other.day}").is_dir()]


def _is_same_job(log: DarshanLog, candidate: DarshanLog) -> bool:
    """Return whether the headers of `log` and `candidate` have the same user and job ID, and nearby times."""
    if any(log.job.get(key) != candidate.job.get(key) for key in ("uid", "jobid")):
        return False
    latest_start = max(log.job.get("start_time", 0), candidate.job.get("start_time", 0))
    earliest_end = min(log.job.get("end_time", 0), candidate.job.get("end_time", 0))
    return latest_start - earliest_end <= MAX_GAP_SECONDS
