"""Submit, poll and cancel a Slurm job array."""

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ebtf.core.errors import EbtfError
from ebtf.slurm.commands import (
    SLURM_COMMAND_TIMEOUT,
    TERMINATION_TIMEOUT,
    count_other_nodes,
    run_slurm_command,
)

RESERVED_SBATCH_OPTIONS = re.compile(r"-[QW]|--(quiet|wait|wrap)(=.*)?")

# Pending reasons are documented at https://slurm.schedmd.com/job_reason_codes.html
# The job can no longer be scheduled, or Slurm holds it after a failed launch.
PERMANENT_PENDING_REASONS = re.compile(
    r"DependencyNeverSatisfied|DeadLine|ReservationDeleted|JobHoldMaxRequeue|.*failed.requeued.held"
)
# The request is invalid for one partition or QOS, or violates a per-job limit there. Slurm accepts such jobs, also with
# --test-only. Per-user, per-account and group limits are absent: they clear when other jobs end.
INVALID_REQUEST_REASONS = re.compile(
    r"(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+|MaxMemPerLimit|Partition(TimeLimit|Config)"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
)
# An unsatisfiable request causes the first two, but so do drained nodes. An administrator can release a held job.
AMBIGUOUS_PENDING_REASONS = re.compile(r"BadConstraints|PartitionNodeLimit|job.requeued.in.held.state")
AMBIGUOUS_REASON_TIMEOUT_HOURS = 12

_EMPTY_SCRIPT = "#!/bin/sh\n"


@dataclass
class JobArray:
    """The specification of a Slurm job array, before submission."""

    task_count: int
    options: Sequence[str] = ()  # the site's sbatch options

    @property
    def runs_in_allocation(self) -> bool:
        """Whether the tasks can be a step of the current job: it has other nodes, and `options` is empty."""
        return not self.options and count_other_nodes() > 0

    def validate(self) -> None:
        """Submit and cancel an empty job. Raise EbtfError if Slurm rejects `options` or can never start the job."""
        self._run_sbatch(_EMPTY_SCRIPT, "--test-only")
        # --hold would hide the pending reason. --begin hides it too, but only from the next scheduling cycle.
        job = self.submit(_EMPTY_SCRIPT, "--begin=now+1hour", "--mail-type=NONE", "--output=/dev/null")
        try:
            job.is_active()  # sets blocked_reason
        finally:
            job.cancel()
        if job.blocked_reason:
            raise EbtfError(job.blocked_reason)

    def submit(self, script: str, *extra_options: str) -> Job:
        """Submit the text `script` as this array, with `extra_options` after the site's options. Return the job."""
        output = self._run_sbatch(script, "--parsable", *extra_options)
        last_line = output.strip().rpartition("\n")[2]
        job_id, _, cluster = last_line.partition(";")
        cluster_options = [f"--clusters={cluster}"] if cluster else []
        return Job(job_id, cluster_options)

    def _run_sbatch(self, script: str, *extra_options: str) -> str:
        """Run sbatch with `extra_options` and with `script` on its standard input. Return its standard output."""
        for option in self.options:
            if RESERVED_SBATCH_OPTIONS.fullmatch(option):
                raise EbtfError(
                    f"sbatch option {option} is not supported: it prevents tracking the job. "
                    "Remove it from the sbatch options."
                )
        array_option = f"--array=0-{self.task_count - 1}"
        arguments = ["--job-name=ebtf", *self.options, array_option, *extra_options]
        result = run_slurm_command("sbatch", *arguments, stdin=script)
        if result.returncode:
            raise EbtfError(f"Slurm rejected the job: {result.stderr.strip()}")
        return result.stdout


@dataclass(frozen=True)
class _QueuedTask:
    """One line of squeue's output."""

    reason: str
    has_alternatives: bool  # it has several partitions or QOS, and `reason` applies to only one of them

    @property
    def is_blocked(self) -> bool:
        """Whether Slurm can never start the task."""
        is_invalid = INVALID_REQUEST_REASONS.fullmatch(self.reason) and not self.has_alternatives
        return bool(is_invalid or PERMANENT_PENDING_REASONS.fullmatch(self.reason))

    @property
    def may_be_blocked(self) -> bool:
        """Whether `reason` can be permanent."""
        patterns = (PERMANENT_PENDING_REASONS, INVALID_REQUEST_REASONS, AMBIGUOUS_PENDING_REASONS)
        return any(pattern.fullmatch(self.reason) for pattern in patterns)


@dataclass
class Job:
    """A submitted Slurm job."""

    job_id: str
    cluster_options: list[str]  # --clusters=NAME, if the job was submitted to another cluster
    blocked_reason: str = field(default="", init=False)  # an error message, if Slurm can never start the job
    pending_reasons: list[str] = field(default_factory=list, init=False)  # at the last poll
    # The time.monotonic() value since which every task has had a permanent or ambiguous pending reason.
    blocked_since: float | None = field(default=None, init=False)

    def is_active(self, timeout: float = SLURM_COMMAND_TIMEOUT) -> bool:
        """Poll squeue, for at most `timeout` seconds, and return whether the job is pending or running.

        If Slurm can never start the job, set `blocked_reason` and return False.
        """
        arguments = [*self.cluster_options, "--noheader", "--format=%i %P %q %r", f"--jobs={self.job_id}"]
        result = run_slurm_command("squeue", *arguments, timeout=timeout)
        if result.returncode:  # an unresponsive controller does not imply that the job has ended
            return "Invalid job id" not in result.stderr
        rows = re.findall(r"^\d\S* (\S* \S*) (.*)", result.stdout, re.MULTILINE)
        tasks = [_QueuedTask(reason, has_alternatives="," in partition_and_qos) for partition_and_qos, reason in rows]
        self.pending_reasons = sorted({task.reason for task in tasks} - {"None"})
        self._detect_blocked_job(tasks)
        return bool(tasks) and not self.blocked_reason

    def _detect_blocked_job(self, tasks: Sequence[_QueuedTask]) -> None:
        """Set `blocked_reason` if all remaining `tasks` are blocked, or have possibly been blocked for too long."""
        other_reasons = [task.reason for task in tasks if not task.is_blocked]
        if not tasks or not all(task.may_be_blocked for task in tasks):
            self.blocked_since = None
        elif not other_reasons:
            self.blocked_reason = (
                f"Slurm can never start the job (pending reason: {tasks[0].reason}). Change the sbatch options."
            )
        elif self.blocked_since is None:
            self.blocked_since = time.monotonic()
        elif time.monotonic() - self.blocked_since > AMBIGUOUS_REASON_TIMEOUT_HOURS * 3600:
            self.blocked_reason = (
                f"Slurm did not start the job within {AMBIGUOUS_REASON_TIMEOUT_HOURS} hours "
                f"(pending reason: {other_reasons[0]}). Check the partition's nodes and the sbatch options."
            )

    def cancel(self) -> None:
        """Cancel all tasks of the job."""
        run_slurm_command("scancel", *self.cluster_options, self.job_id)

    def cancel_and_wait(self) -> None:
        """Cancel the job, and wait up to TERMINATION_TIMEOUT for it to end. Ignore an unresponsive controller."""
        deadline = time.monotonic() + TERMINATION_TIMEOUT
        with contextlib.suppress(EbtfError):
            run_slurm_command("scancel", *self.cluster_options, self.job_id, timeout=3 * TERMINATION_TIMEOUT)
            while time.monotonic() < deadline and self.is_active(TERMINATION_TIMEOUT):
                time.sleep(0.5)
