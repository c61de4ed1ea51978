"""Find stored runs in a directory tree, and the previous run of each module."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from ebtf.core.errors import EbtfError
from ebtf.core.results import RunResults
from ebtf.host.node import Node
from ebtf.report.summary import format_node_type

MAX_SEARCH_DEPTH = 4  # as in DATE/COMMAND/PARTITION/MODULE
MAX_RECENT_DIRECTORIES = 50


class RunKey(NamedTuple):
    """What two runs must have in common to be compared."""

    module: str
    command: str
    node_type: str


def create_key(module_name: str, command: str, node: Node) -> RunKey:
    """Return the key of a run of `command` on `module_name` and `node`."""
    return RunKey(module_name, command, format_node_type(node))


def get_key(run: RunResults) -> RunKey:
    """Return the key of `run`."""
    return create_key(run.subject, run.command, run.node)


def iter_run_paths(path: Path, max_depth: int = MAX_SEARCH_DEPTH) -> Iterator[Path]:
    """Yield `path` if it has results, and otherwise the directories with results up to `max_depth` levels below it."""
    if RunResults.find_file(path):
        yield path
    elif max_depth and path.is_dir():
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.is_symlink():
                yield from iter_run_paths(child, max_depth - 1)


def load_runs(path: Path) -> list[RunResults]:
    """Return the runs in or below `path`. Raise EbtfError if there is none, or if one is damaged."""
    return [RunResults.load(run_path) for run_path in list(iter_run_paths(path)) or [path]]


def load_previous_runs(path: Path, excluded_runs: Sequence[RunResults] = ()) -> list[RunResults]:
    """Return the runs in or below `path`, for --since. In a tree, `excluded_runs` and damaged runs are skipped."""
    if RunResults.find_file(path) or not (run_paths := list(iter_run_paths(path))):
        return [RunResults.load(path)]
    excluded_directories = {run.output_directory.resolve() for run in excluded_runs}
    runs = []
    for run_path in run_paths:
        try:
            runs.append(RunResults.load(run_path))
        except EbtfError as error:
            print(f"--since skips a run: {error}", file=sys.stderr)
    return [run for run in runs if run.output_directory.resolve() not in excluded_directories]


def index_newest_runs(runs: Iterable[RunResults]) -> dict[RunKey, RunResults]:
    """Return the newest of `runs` for each key."""
    return {get_key(run): run for run in sorted(runs, key=_parse_start_time)}


def _parse_start_time(run: RunResults) -> datetime:
    try:
        return datetime.fromisoformat(run.start_time).astimezone(UTC)
    except ValueError, OverflowError:
        return datetime.min.replace(tzinfo=UTC)


def select_comparable_runs(
    stored_runs: Iterable[RunResults], runs: Sequence[RunResults], *, include_other_modules: bool
) -> list[RunResults]:
    """Return the `stored_runs` with the key of one of `runs` or, if `include_other_modules`, with another module."""
    keys = {get_key(run) for run in runs}
    if not include_other_modules:
        return [run for run in stored_runs if get_key(run) in keys]
    scopes = {(key.command, key.node_type) for key in keys}
    return [run for run in stored_runs if run.build.module and (run.command, format_node_type(run.node)) in scopes]


def load_recent_runs(root: Path, runs: Sequence[RunResults], *, include_other_modules: bool) -> list[RunResults]:
    """Return the newest finished run in the timestamped directories of `root` for the key of each of `runs`.

    If `include_other_modules`, also return the other modules of the newest directory that has several.
    """
    own_directories = {os.path.abspath(run.output_directory) for run in runs}
    missing_keys = {get_key(run) for run in runs}
    recent_runs: list[RunResults] = []
    for directory in sorted(root.iterdir(), key=_get_creation_order, reverse=True)[:MAX_RECENT_DIRECTORIES]:
        stored_runs = []
        for path in iter_run_paths(directory, max_depth=1):
            if os.path.abspath(path) not in own_directories:
                with contextlib.suppress(EbtfError):
                    stored_runs.append(RunResults.load(path))
        stored_runs = [run for run in stored_runs if not any(record.is_pending for record in run.records)]
        stored_runs = select_comparable_runs(stored_runs, runs, include_other_modules=True)
        if include_other_modules and len(stored_runs) > 1:
            include_other_modules = False
            recent_runs += stored_runs
        else:
            recent_runs += [run for run in stored_runs if get_key(run) in missing_keys]
        missing_keys -= {get_key(run) for run in stored_runs}
        if not missing_keys and not include_other_modules:
            break
    return recent_runs


def _get_creation_order(directory: Path) -> tuple[str, int, str]:
    """Return a sort key for a `directory` that is named DATE-TIME, or DATE-TIME-NUMBER if that name was taken."""
    return directory.name[: len("20250105-100000")], len(directory.name), directory.name
