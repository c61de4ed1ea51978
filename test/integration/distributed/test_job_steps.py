"""The resources of job steps for each way to request GPUs, on a real two-node Slurm cluster with fake GPUs."""

import shlex
import sys

import pytest
import support
from fakes import write_file

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("job-steps")]
CLUSTER_SCRIPT = support.REPO / "test/integration/suite/cluster.sh"
EQUAL_REQUESTS = [
    "--gpus-per-node=2",
    "--gres=gpu:a100:2",
    "--gpus=4",
    "--gpus-per-task=1 --ntasks-per-node=2",
    "--exclusive",
    "--gpus-per-node=2 --array=0-1",
]
UNEQUAL_REQUEST = "--gpus=3"
DIVIDED_CORES_REQUEST = "--ntasks-per-node=4 --cpus-per-task=1"
JOB_SOURCE = """
import os, subprocess, time
from pathlib import Path
from ebtf.slurm.steps import get_step_command, get_step_environment, run_on_other_nodes
from ebtf.distributed.devices import list_hosts
from ebtf.host.node import Node

os.environ["SRUN_CPUS_PER_TASK"] = "1"
output = Path(os.environ["SLURM_JOB_ID"] + ".cores")
with run_on_other_nodes(1, ["sh", "-c", f"echo $SLURM_CPUS_ON_NODE >{output}"], output.with_suffix(".srun")):
    deadline = time.monotonic() + 30
    while not (output.exists() and output.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
print("compile cores:", output.read_text(), flush=True)
for host in list_hosts(Node("left", "x86_64")):
    command = [*get_step_command(host.name, host.gpu_count), "sh", "-c", "echo GPUs: $CUDA_VISIBLE_DEVICES."]
    subprocess.run(command, env=get_step_environment(os.environ))
"""


@pytest.fixture(scope="module")
def job_outputs(tmp_path_factory):
    """Return the output of JOB_SOURCE in a two-node job, by its sbatch options."""
    root = tmp_path_factory.mktemp("steps")
    write_file(root / "job", f"#!{sys.executable}\n{JOB_SOURCE}")
    requests = [*EQUAL_REQUESTS, UNEQUAL_REQUEST, DIVIDED_CORES_REQUEST]
    script = "".join(
        f"sbatch --nodes=2 {request} --output={shlex.quote(str(root))}/{index}.out job\n"
        for index, request in enumerate(requests)
    )
    script += "while squeue --noheader | grep -q .; do sleep 0.2; done"
    command = [CLUSTER_SCRIPT, root / "slurm", "bash", "-ec", script]
    result = support.run_offline(*command, env={"FAKE_GPUS": "1"}, cwd=root, timeout=600)
    assert result.returncode == 0, result.stderr
    return {request: (root / f"{index}.out").read_text() for index, request in enumerate(requests)}


@pytest.mark.parametrize("sbatch_options", EQUAL_REQUESTS)
def test_worker_step_gets_every_gpu_of_its_node(job_outputs, sbatch_options):
    assert job_outputs[sbatch_options].count("GPUs: 0,1.") == 2, job_outputs[sbatch_options]


def test_worker_step_starts_in_job_without_gpus(job_outputs):
    assert job_outputs[DIVIDED_CORES_REQUEST].count("GPUs: .") == 2


def test_job_with_unequal_gpu_counts_is_rejected(job_outputs):
    assert "have between 1 and 2 GPUs" in job_outputs[UNEQUAL_REQUEST]


def test_compile_step_starts_in_job_that_requests_total_gpu_count(job_outputs):
    assert "compile cores: 1" in job_outputs["--gpus=4"]


def test_compile_step_gets_every_core_of_its_node(job_outputs):
    assert "compile cores: 4" in job_outputs[DIVIDED_CORES_REQUEST]
