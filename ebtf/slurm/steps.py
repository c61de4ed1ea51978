"""Start job steps on the nodes of the current Slurm job."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.slurm.commands import (
    NON_INHERITED_VARIABLES,
    TERMINATION_TIMEOUT,
    count_other_nodes,
    run_slurm_command,
)
from ebtf.util.process import start_process

# Variables that srun reads as options. They would divide a node's resources among tasks, or redirect a task's streams.
TASK_LAYOUT_VARIABLES = re.compile(
    r"SLURM_(NTASKS\w*|NPROCS|CPUS_PER_(TASK|GPU)|TRES_PER_TASK|GPUS|GPUS_PER_\w+|(CPU|GPU|MEM|TRES)_BIND\w*|HINT"
    r"|DISTRIBUTION|EXACT|EXCLUSIVE|HOSTFILE|LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE)"
    r"|SRUN_(CPUS_PER_TASK|INPUT|OUTPUT|ERROR)"
)


@contextlib.contextmanager
def run_on_other_nodes(max_tasks: int, srun_arguments: Sequence[str], log_path: Path) -> Iterator[None]:
    """Run one task on each of up to `max_tasks` other nodes of the current job, until the `with` block ends.

    `srun_arguments` holds additional srun options, followed by the task's command line. srun's own errors are written
    to `log_path`.
    """
    task_count = min(max_tasks, count_other_nodes())
    placement_options = [f"--nodes={task_count}", f"--ntasks={task_count}", "--ntasks-per-node=1", "--cpu-bind=none"]
    if current_node := os.environ.get("SLURMD_NODENAME"):
        placement_options.append(f"--exclude={current_node}")
    isolation_options = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--export=ALL"]
    # Without --gres, the step inherits the job's --gpus, which its fewer nodes cannot provide.
    argv = ["srun", *placement_options, "--gres=none", *isolation_options, *srun_arguments]
    with (
        log_path.open("wb") as log_file,
        start_process(argv, env=get_step_environment(os.environ), stdout=subprocess.DEVNULL, stderr=log_file) as srun,
    ):
        try:
            yield
        finally:
            # srun forwards SIGUSR1, so that the tasks can clean up. On SIGTERM it kills them.
            for signal_number in (signal.SIGUSR1, signal.SIGTERM):
                srun.send_signal(signal_number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    srun.wait(TERMINATION_TIMEOUT)


def get_job_node_addresses() -> dict[str, str]:
    """Return `{name: network address}` for the nodes of the current job, or {} if it has none besides this node."""
    if not count_other_nodes():
        return {}
    node_list = os.environ.get("SLURM_JOB_NODELIST", "")
    result = run_slurm_command("scontrol", "show", "hostnames", node_list)
    names = result.stdout.split()
    if result.returncode or not names:
        raise EbtfError(f"scontrol cannot expand SLURM_JOB_NODELIST={node_list}: {result.stderr.strip()}")
    # A site may hide its node records from users. The address then defaults to the name, as it does in Slurm.
    node_records = run_slurm_command("scontrol", "--oneliner", "show", "node", node_list).stdout
    addresses = dict(re.findall(r"^NodeName=(\S+).* NodeAddr=(\S+)", node_records, re.MULTILINE))
    return {name: addresses.get(name, name) for name in names}


def count_gpus_per_node() -> int:
    """Return the number of GPUs that the current job has on each of its nodes. Raise EbtfError if they differ."""
    job_id = os.environ.get("SLURM_JOB_ID", "")
    result = run_slurm_command("scontrol", "--details", "--oneliner", "show", "job", job_id)
    # The ID of a job array or of a heterogeneous job also selects its other members.
    record = re.search(rf"^JobId={re.escape(job_id)} .*", result.stdout, re.MULTILINE)
    if not record:
        raise EbtfError(f"scontrol cannot show SLURM_JOB_ID={job_id}: {result.stderr.strip()}")
    gpu_counts = {
        sum(map(int, re.findall(r"(?:^|,)gpu(?::[^,(]+)?:(\d+)\(", resources)))  # such as gpu:a100:2(IDX:0,2)
        for resources in re.findall(r" Mem=\d+ GRES=(\S*)", record[0])
    }
    if len(gpu_counts) > 1:
        raise EbtfError(
            f"The nodes of job {job_id} have between {min(gpu_counts)} and {max(gpu_counts)} GPUs. "
            "Request equal nodes, with --gpus-per-node."
        )
    return max(gpu_counts, default=0)


def get_step_command(node_name: str, gpu_count: int) -> list[str]:
    """Return the srun command that starts one task with `gpu_count` GPUs on the node `node_name`.

    Run it in `get_step_environment`.
    """
    srun = shutil.which("srun")
    if not srun:
        raise EbtfError("srun is not on PATH. Run this command on a node that can start Slurm job steps.")
    placement_options = ["--nodes=1", "--ntasks=1", f"--nodelist={node_name}", "--cpu-bind=none"]
    if gpu_count:  # otherwise the step inherits the job's request, such as --gpus-per-task, or none under --exclusive
        placement_options.append(f"--gres=gpu:{gpu_count}")
    return [srun, "--job-name=ebtf", *placement_options, "--mpi=none", "--export=ALL"]


def get_step_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` for a step whose single task gets all cores that the job has on its node."""
    excluded_patterns = (NON_INHERITED_VARIABLES, TASK_LAYOUT_VARIABLES)
    names = [name for name in env if not any(pattern.fullmatch(name) for pattern in excluded_patterns)]
    step_env = {name: env[name] for name in names}
    if "SLURM_CONF" in os.environ:  # a module may have set it, and `env` may have other modules loaded
        step_env["SLURM_CONF"] = os.environ["SLURM_CONF"]
    # An older srun rejects the options --overlap and --whole, but ignores the equivalent variables.
    return {**step_env, "SLURM_OVERLAP": "1", "SLURM_WHOLE": "1"}
