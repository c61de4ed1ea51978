"""Run Slurm's commands, and build the arguments that jobs and job steps share."""

import os
import re
import subprocess
import sys
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.util.process import run_command

SLURM_COMMAND_TIMEOUT = 1800.0  # seconds; Slurm's commands retry for a long time while the controller is busy
TERMINATION_TIMEOUT = 20.0  # seconds for cancelled tasks to stop writing files
# Variables that describe the submitting node, and user defaults that would hide the job or make sbatch block.
NON_INHERITED_VARIABLES = re.compile(
    r"CUDA_VISIBLE_DEVICES|SLURM_(JOB_GPUS|GPUS_ON_NODE|SHARDS_ON_NODE|MEM_PER_\w+)|TMPDIR|TMP|TEMP"
    r"|SQUEUE_\w+|SCANCEL_\w+|SBATCH_WAIT"
)


def get_python_command(**variables: str) -> list[str]:
    """Return a command line that starts the current interpreter with the environment variables `variables`.

    The command also sets the search paths, so that a task can import ebtf under sbatch --export=NONE.
    """
    env = {
        "PYTHONPATH": ":".join(filter(None, sys.path)),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        **variables,
    }
    assignments = [f"{name}={value}" for name, value in env.items() if value]
    return ["env", *assignments, sys.executable]


def escape_output_path(path: Path) -> str:
    """Return `path` escaped for Slurm's --output option, in which % starts a replacement symbol."""
    return str(path).replace("%", "%%")


def count_other_nodes() -> int:
    """Return the number of nodes in the current job, excluding this node."""
    raw_value = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if not raw_value.isdecimal():
        return 0
    node_count = int(raw_value)
    is_on_job_node = "SLURMD_NODENAME" in os.environ
    return node_count - 1 if is_on_job_node else node_count


def _get_slurm_environment() -> dict[str, str]:
    """Return the current environment without NON_INHERITED_VARIABLES."""
    return {name: value for name, value in os.environ.items() if not NON_INHERITED_VARIABLES.fullmatch(name)}


def run_slurm_command(
    *argv: str, stdin: str = "", timeout: float = SLURM_COMMAND_TIMEOUT
) -> subprocess.CompletedProcess[str]:
    """Run the Slurm command `argv` with the input `stdin`, for at most `timeout` seconds, and capture its output."""
    try:
        return run_command(argv, timeout, _get_slurm_environment(), stdin)
    except FileNotFoundError:
        raise EbtfError(f"{argv[0]} is not on PATH. Run this command on a node that can submit Slurm jobs.") from None
