"""The Slurm client, with fake Slurm commands."""

import os
import subprocess

import pytest
from fakes import write_executable

from ebtf.core.errors import EbtfError
from ebtf.slurm import jobs

PERMANENT_REASONS = """QOSMinGRES QOSMinCpuNotSatisfied InvalidAccount InvalidQOS AccountNotAllowed QOSNotAllowed
MaxMemPerLimit QOSMaxWallDurationPerJobLimit AssocMaxGRESPerNode QOSMaxCpuPerNode PartitionTimeLimit
DependencyNeverSatisfied ReservationDeleted JobHoldMaxRequeue"""
TEMPORARY_REASONS = """BadConstraints PartitionNodeLimit PartitionDown Priority Resources Dependency JobHeldUser
AssocGrpGRES QOSMaxJobsPerUserLimit QOSMaxNodePerUserLimit AssocMaxJobsLimit MaxGRESPerAccount"""


def poll_job(job, *reasons, hours=0, partition_and_qos="gpu normal"):
    """Return `job.is_active()` at the time `hours`, when squeue lists one task for each of `reasons`."""
    output = "".join(f"7_{index} {partition_and_qos} {reason}\n" for index, reason in enumerate(reasons))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "run_slurm_command", lambda *argv, **_: subprocess.CompletedProcess(argv, 0, output, ""))
        patch.setattr(jobs.time, "monotonic", lambda: hours * 3600)
        return job.is_active()


@pytest.fixture
def job():
    return jobs.Job("7", [])


@pytest.mark.parametrize(
    "reason", [*PERMANENT_REASONS.split(), "launch failed requeued held", "user env retrieval failed requeued held"]
)
def test_job_with_permanent_reason_is_blocked(job, reason):
    assert not poll_job(job, reason)
    assert reason in job.blocked_reason


@pytest.mark.parametrize("reason", [*TEMPORARY_REASONS.split(), "ReqNodeNotAvail, UnavailableNodes:n1"])
def test_job_with_temporary_reason_stays_active(job, reason):
    assert poll_job(job, reason)
    assert poll_job(job, reason, hours=1)
    assert job.pending_reasons == [reason]


def test_job_with_running_task_stays_active_despite_permanent_reason_of_another(job):
    assert poll_job(job, "None", "InvalidAccount")


@pytest.mark.parametrize(
    ("reason", "partition_and_qos"),
    [
        ("BadConstraints", "gpu normal"),
        ("job requeued in held state", "gpu normal"),
        ("PartitionTimeLimit", "gpu,gpu-short normal"),
        ("QOSMaxWallDurationPerJobLimit", "gpu short,long"),
    ],
)
def test_job_with_ambiguous_reason_is_blocked_only_after_uninterrupted_timeout(job, reason, partition_and_qos):
    timeout_hours = jobs.AMBIGUOUS_REASON_TIMEOUT_HOURS
    assert poll_job(job, reason, partition_and_qos=partition_and_qos)
    assert poll_job(job, "Priority", hours=1)
    assert poll_job(job, reason, hours=timeout_hours + 1, partition_and_qos=partition_and_qos)
    assert not poll_job(job, reason, hours=2 * timeout_hours + 2, partition_and_qos=partition_and_qos)
    assert reason in job.blocked_reason


def test_job_with_failed_dependency_is_blocked_despite_several_partitions(job):
    assert not poll_job(job, "DependencyNeverSatisfied", partition_and_qos="gpu,gpu-short normal")


@pytest.fixture
def command_log(tmp_path, monkeypatch):
    """Put fake commands on PATH that submit to the cluster `remote`. A real one would need an accounting database."""
    log_path = tmp_path / "commands"
    for name, output in {"sbatch": "7;remote", "squeue": "CLUSTER: remote", "scancel": ""}.items():
        write_executable(tmp_path / name, f'#!/bin/sh\necho {name} "$@" >>{log_path}\necho "{output}"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return log_path


def test_job_on_another_cluster_is_polled_and_cancelled_there(command_log):
    job = jobs.JobArray(1, ["-M", "remote"]).submit("")
    assert not job.is_active()
    job.cancel()
    _, *later_commands = command_log.read_text().splitlines()
    command_prefixes = [command.split()[:2] for command in later_commands]
    assert command_prefixes == [["squeue", "--clusters=remote"], ["scancel", "--clusters=remote"]]


def test_submit_with_reserved_option_is_rejected_before_sbatch_runs(command_log):
    with pytest.raises(EbtfError, match="sbatch option --wait is not supported"):
        jobs.JobArray(1, ["--wait"]).submit("")
    assert not command_log.exists()
