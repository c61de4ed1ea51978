"""Select the nodes of the training, and validate what their workers report."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.records import Status
from ebtf.core.results import BuildInfo
from ebtf.distributed.cluster import Host, Worker, WorkerFailure
from ebtf.host.node import Node
from ebtf.slurm.steps import count_gpus_per_node, get_job_node_addresses


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """What a worker reports after it has imported TensorFlow."""

    version: str
    location: str
    has_cuda: bool
    devices: list[str]  # such as GPU:0; empty if this TensorFlow is too old
    visible_devices: str  # $CUDA_VISIBLE_DEVICES
    slurm_gpu_count: str  # $SLURM_GPUS_ON_NODE
    port: int


def list_hosts(node: Node) -> list[Host]:
    """Return the nodes of the current Slurm job, or only `node` if the job has no other or there is no job."""
    task_count = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if task_count.isdecimal() and int(task_count) > 1:
        raise EbtfError(
            f"--distributed was started in a job step of {task_count} tasks, but it starts its own workers. "
            "Run it once, without srun."
        )
    addresses = get_job_node_addresses()
    if not addresses:
        return [Host(node.name)]
    gpu_count = count_gpus_per_node()
    return [Host(name, address, uses_srun=True, gpu_count=gpu_count) for name, address in addresses.items()]


def count_allocated_gpus(info: WorkerInfo, host: Host, node: Node) -> int:
    """Return how many GPUs the worker with `info` on `host` should see. `node` is the node of this process."""
    if not host.uses_srun and node.gpus:
        gpu_ids = [gpu.id for gpu in node.gpus]
    elif host.uses_srun:
        gpu_ids = re.findall(r"(?:^|,)\s*((?:\d|GPU-|MIG-)[^,]*)", info.visible_devices)
    else:
        gpu_ids = []
    if any(gpu_id.startswith("MIG-") for gpu_id in gpu_ids):
        return 1  # CUDA may show a process only one MIG instance
    return len(gpu_ids) or (int(info.slurm_gpu_count) if info.slurm_gpu_count.isdecimal() else 0)


def validate_workers(workers: Sequence[Worker], infos: Sequence[WorkerInfo], build: BuildInfo, node: Node) -> None:
    """Raise WorkerFailure unless the `infos` of `workers` show `build`, every allocated GPU, and equal devices."""
    for worker, info in zip(workers, infos, strict=True):
        if build.location and Path(info.location).resolve() != Path(build.location).resolve():
            description = f"imported TensorFlow from {info.location} instead of {build.location}"
            raise WorkerFailure([worker], description, Status.WRONG_INSTALLATION)
        if info.version != infos[0].version:
            description = f"imported TensorFlow {info.version}, but {workers[0].name} imported {infos[0].version}"
            raise WorkerFailure([worker], description, Status.WRONG_INSTALLATION)
        allocated_count = count_allocated_gpus(info, worker.host, node)
        visible_count = sum(device.startswith("GPU") for device in info.devices)
        if info.has_cuda and info.devices and visible_count < allocated_count:
            raise WorkerFailure(
                [worker],
                f"sees {visible_count} of its {allocated_count} GPUs: a CUDA library, the driver or a GPU is missing",
            )
    for worker, info in zip(workers, infos, strict=True):
        if info.devices != infos[0].devices:
            description = (
                f"has the devices {', '.join(info.devices)}, but {workers[0].name} has {', '.join(infos[0].devices)}. "
                "Request equal nodes, with --gpus-per-node."
            )
            raise WorkerFailure([worker], description, Status.NOT_RUN)
