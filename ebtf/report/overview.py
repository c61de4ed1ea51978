"""The table of modules by node type, with the changes since the previous runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ebtf.core.errors import format_truncated_list
from ebtf.core.records import TestResult
from ebtf.core.results import RunResults
from ebtf.report import comparison, history, summary


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The runs of one command on one module and node type. The cell passes only if all of them do."""

    runs: list[RunResults]
    change: str  # a few words, or "" if nothing changed
    change_details: list[str]

    @property
    def worst_run(self) -> RunResults | None:
        """The first run that failed or else the first run, or None if only the previous runs had this cell."""
        return min(self.runs, key=lambda run: run.verdict.passed, default=None)

    @property
    def verdict_text(self) -> str:
        """The verdict, such as "passed" or "FAILED (3)" with the number of failures."""
        if not (run := self.worst_run):
            return "no result"
        if run.verdict.passed or run.verdict.is_inconclusive:
            return summary.get_verdict_name([run])
        return f"FAILED ({run.verdict.failure_count:,})" if run.verdict.failure_count else "FAILED"


@dataclass(frozen=True, kw_only=True)
class Overview:
    """Runs by module and node type."""

    runs: Sequence[RunResults]
    previous_runs: dict[history.RunKey, RunResults]
    node_types: list[str]
    rows: dict[str, list[Cell | None]]  # by module, with one cell for each of `node_types`

    @property
    def passed(self) -> bool:
        """Whether every run passed."""
        return all(run.verdict.passed for run in self.runs)

    def get_previous_run(self, run: RunResults) -> RunResults | None:
        """Return the run that `run` is compared with."""
        return self.previous_runs.get(history.get_key(run))

    def list_cells(self) -> list[tuple[str, Cell]]:
        """Return each cell with its name, such as "TensorFlow/2.15.1 on zen3"."""
        return [
            (f"{module} on {node_type}", cell)
            for module, cells in self.rows.items()
            for node_type, cell in zip(self.node_types, cells, strict=True)
            if cell
        ]

    def list_changes(self) -> list[str]:
        """Return one line for each change since the previous runs."""
        return [f"{name}: {detail}" for name, cell in self.list_cells() for detail in cell.change_details]

    def format_changes_title(self) -> str:
        """Return the heading of `list_changes()`, or a sentence that says why that list is empty."""
        if not self.previous_runs:
            return "There is no previous run to compare with."
        dates = sorted({run.start_time[:10] for run in self.previous_runs.values()})
        since_text = f"since the last run ({' to '.join(dict.fromkeys([dates[0], dates[-1]]))})"
        return f"Changes {since_text}:" if self.list_changes() else f"Nothing has changed {since_text}."

    def format_module_counts(self) -> str:
        """Return how many modules passed in all of their runs, such as "2 of 3 modules passed"."""
        modules = {run.subject for run in self.runs}
        failed_modules = {run.subject for run in self.runs if not run.verdict.passed}
        return f"{len(modules - failed_modules)} of {len(modules)} module{'s' * (len(modules) != 1)} passed"


def create_overview(runs: Sequence[RunResults], previous_runs: Sequence[RunResults] = ()) -> Overview:
    """Return the overview of `runs`. Each is compared with the newest of `previous_runs` that has its key."""
    previous_by_key = history.index_newest_runs(previous_runs)
    runs_by_key = defaultdict(list)
    for run in runs:
        runs_by_key[history.get_key(run)].append(run)
    keys = sorted({*runs_by_key, *previous_by_key})
    node_types = sorted({key.node_type for key in keys})
    has_several_commands = len({key.command for key in keys}) > 1

    rows: dict[str, list[Cell | None]] = defaultdict(lambda: [None] * len(node_types))
    for key in keys:
        row_name = f"{key.module} ({key.command or 'eb'})" if has_several_commands else key.module
        change, details = _describe_change(runs_by_key[key], previous_by_key.get(key)) if previous_runs else ("", [])
        cell = Cell(runs=runs_by_key[key], change=change, change_details=details)
        rows[row_name][node_types.index(key.node_type)] = cell
    return Overview(runs=runs, previous_runs=previous_by_key, node_types=node_types, rows=dict(rows))


def _describe_change(runs: list[RunResults], previous_run: RunResults | None) -> tuple[str, list[str]]:
    """Return how `runs` differ from `previous_run`, as `Cell.change` and `Cell.change_details`."""
    if not previous_run:
        return "new", ["not in the last run"]
    previous_verdict = summary.get_verdict_name([previous_run])
    if not runs:
        return f"previously {previous_verdict}", [f"no result in this run; previously {previous_verdict}"]

    diffs = [comparison.diff_runs(run, previous_run) for run in runs]
    records_by_title = {
        "newly failing": [record for diff in diffs for record in diff.newly_failing],
        "newly passing": [record for diff in diffs for record in diff.newly_passing],
        "no longer run": [record for diff in diffs for record in diff.no_longer_run],
    }
    names_by_title = {title: _list_names(records) for title, records in records_by_title.items() if records}
    details = [f"{title}: {format_truncated_list(names)}" for title, names in names_by_title.items()]
    worst_run = min(runs, key=lambda run: run.verdict.passed)
    if worst_run.verdict.passed != previous_run.verdict.passed:
        verdict_change = f"previously {previous_verdict}, now {summary.format_verdict(worst_run)}"
        return f"previously {previous_verdict}", [verdict_change, *details]
    return ", ".join(f"{len(names):,} {title}" for title, names in names_by_title.items()), details


def _list_names(records: list[TestResult]) -> list[str]:
    """Return the distinct labels of `records`, each with its device unless that is the CPU."""
    return sorted({record.label + (f" ({record.device})" if record.device != "cpu" else "") for record in records})
