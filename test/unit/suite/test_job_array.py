"""The partitioning of tests into Slurm tasks, and the evaluation of results from several nodes."""

import random

import pytest
from fakes import write_file

from ebtf import exclusions
from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.suite.runner.job_array import COMPLETION_MARKER, _Task, partition_tests


@pytest.mark.parametrize("task_count", [1, 3, 16, 500])
def test_partition_tests_assigns_each_test_once_and_balances_durations(task_count):
    generator = random.Random(2)
    durations = {(f"//a:{index}", "cpu"): generator.expovariate(0.1) for index in range(100)}
    partitions = partition_tests(durations, task_count)
    loads = [sum(durations[key] for key in keys) for keys in partitions]
    assert sorted(key for keys in partitions for key in keys) == sorted(durations)
    assert len(partitions) == min(task_count, len(durations))
    assert all(partitions)
    assert max(loads) - min(loads) <= max(durations.values())


def test_current_exclusions_are_resolved_for_the_node_of_each_result(tmp_path, monkeypatch):
    nodes = [Node("build", "x86_64"), Node("arm", "aarch64"), Node("power", "ppc64le")]
    records = [TestResult(f"//a:{node.name}", Status.FAILED, details={"node": node.name}) for node in nodes[1:]]
    records.append(TestResult("//a:build", Status.FAILED))
    RunResults(BuildInfo("2.4.0"), nodes[2], records, output_directory=tmp_path, nodes=nodes).save()
    for node in nodes:
        entry = f'[[test]]\nid = "{node.name}"\ntargets = ["//a:all"]\nexpect = "fail"\nreason = "Known."'
        write_file(tmp_path / "site" / f"{node.arch}.toml", f"format = 1\n{entry}")
    monkeypatch.setenv("EBTF_EXCLUSIONS", str(tmp_path / "site"))

    run = exclusions.apply_current_exclusions(RunResults.load(tmp_path))
    entry_ids = {record.label: record.exclusion.id for record in run.records}
    assert entry_ids == {f"//a:{node.name}": node.name for node in nodes}


@pytest.mark.parametrize(
    ("log_text", "is_expected_complete"),
    [
        (f"PASSED\n{COMPLETION_MARKER}\n", True),
        (f"FAILED\n{COMPLETION_MARKER}\nslurmstepd: error: Detected 1 oom_kill event\n", True),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED DUE TO JOB REQUEUE ***\nThe run was interrupted.\n", False),
    ],
)
def test_task_with_report_is_complete_only_if_its_script_finished(tmp_path, log_text, is_expected_complete):
    task = _Task(0, tmp_path, {})
    write_file(task.output_directory / "report.html", "")
    write_file(task.log_path, log_text)
    assert task.is_complete() == is_expected_complete
