"""The steps of `ebtf triage` before and after grouping: rerun the failed tests, and review the proposed exclusions."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.labels import is_check
from ebtf.core.results import METADATA_DIRECTORY, RunResults
from ebtf.exclusions import edit
from ebtf.host.node import Node
from ebtf.report.redaction import redact_recursively
from ebtf.suite import triage
from ebtf.suite.model import Suite
from ebtf.suite.runner.local import RunOptions, TestKey, run_suite


def find_suite_prefix(run: RunResults) -> Path | None:
    """Return the directory that contains the stored test suite of `run`, or None if it no longer exists."""
    # An installation that failed has been moved together with its results, so `run.prefix` may be outdated.
    enclosing_prefix = run.output_directory.resolve().parent.parent
    for prefix in (enclosing_prefix, Path(run.prefix)):
        if (prefix / METADATA_DIRECTORY / "suite").is_dir():
            return prefix
    return None


def rerun_failures(
    run: RunResults, installation: Installation, suite: Suite, rerun_count: int, output_directory: Path
) -> list[RunResults]:
    """Rerun the failed tests of `run` `rerun_count` times, one test at a time, and return the results of each rerun.

    On a node with more than `MANY_CORES` cores, the tests that never passed are rerun as often on `FEW_CORES` cores.
    The results are saved in subdirectories of `output_directory`. Raise EbtfError if this node has another CPU type.
    """
    node = Node.detect()
    if (node.arch, node.microarchitecture) != (run.node.arch, run.node.microarchitecture):
        raise EbtfError(
            f"The tests failed on {run.node.microarchitecture}, but this node is {node.microarchitecture}. "
            "Run `ebtf triage` on a node of the same type, or pass --tries 0 to skip the reruns."
        )
    failed_keys = {record.key for record in run.failures if not is_check(record.label)}
    serial_settings = replace(suite.settings, job_count=1, use_fork_server=False)
    serial_suite = replace(suite, settings=serial_settings)

    def rerun_tests(keys: set[TestKey], rerun_node: Node, suffix: str) -> Iterator[RunResults]:
        for attempt in range(1, rerun_count + 1):
            directory = output_directory / f"try-{attempt}{suffix}"
            rerun = RunResults(build=installation.build, node=rerun_node, output_directory=directory)
            run_suite(serial_suite, installation, rerun, RunOptions(selected_keys=keys))
            redact_recursively(rerun).save()
            yield rerun

    reruns = list(rerun_tests(failed_keys, node, ""))
    for rerun in reruns:
        failed_keys &= {record.key for record in rerun.failures}
    if failed_keys and node.core_count > triage.MANY_CORES:
        with _limit_cpu_affinity(triage.FEW_CORES):
            limited_node = replace(node, core_count=triage.FEW_CORES)
            reruns += rerun_tests(failed_keys, limited_node, f"-on-{triage.FEW_CORES}-cores")
    return reruns


@contextlib.contextmanager
def _limit_cpu_affinity(core_count: int) -> Iterator[None]:
    """Restrict this thread, and the threads and processes that it starts within the block, to `core_count` cores."""
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(original_cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cores)


def review_group(group: triage.FailureGroup, run: RunResults, reason: str | None) -> None:
    """Update the `decision` and the proposed `entries` of `group`, a group of failures of `run`.

    If the group needs a reason and `reason` is given, its entries become safe to add. If the entries would not cover
    every failure of the group, they are withdrawn.
    """
    if reason and group.decision == triage.NEEDS_REASON:
        group.decision = triage.SAFE
        group.entries = [replace(entry, reason=reason) for entry in group.entries]
    if not group.entries:
        return
    all_entries = edit.preview_added_entries(group.entries)
    if uncovered_failures := triage.find_uncovered_failures(group, run, all_entries):
        group.decision = triage.REFUSED
        group.entries = []
        group.advice = (
            "A new exclusion would not cover this failure. "
            f"To see why, run: ebtf exclusions explain {uncovered_failures[0].label}"
        )
