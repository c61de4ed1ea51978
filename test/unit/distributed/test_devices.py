"""The validation of what the workers report about their TensorFlow and their GPUs."""

from dataclasses import replace
from pathlib import Path

import pytest

from ebtf.core.results import BuildInfo
from ebtf.distributed.cluster import Host, Worker, WorkerFailure
from ebtf.distributed.devices import WorkerInfo, validate_workers
from ebtf.host.gpus import Gpu
from ebtf.host.node import Node
from ebtf.slurm.steps import get_step_environment

BUILD = BuildInfo("2.18.1", location="/software")
LOGIN_NODE = Node("login", "x86_64")
WORKERS = [Worker(index, Host(name, uses_srun=True), None, Path()) for index, name in enumerate("ab")]
TWO_GPUS = WorkerInfo(
    version="2.18.1",
    location="/software",
    has_cuda=True,
    devices=["GPU:0", "GPU:1"],
    visible_devices="2,3",
    slurm_gpu_count="2",
    port=1,
)


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"devices": ["CPU:0"]}, "sees 0 of its 2 GPUs"),
        ({"devices": ["GPU:0"], "slurm_gpu_count": ""}, "sees 1 of its 2 GPUs"),
        ({"devices": ["CPU:0"], "visible_devices": ""}, "sees 0 of its 2 GPUs"),
        ({"devices": ["GPU:0"], "visible_devices": "0", "slurm_gpu_count": "1"}, "has the devices GPU:0, but"),
        ({"location": "/home/user"}, "imported TensorFlow from /home/user"),
        ({"version": "2.20.0"}, "imported TensorFlow 2.20.0"),
    ],
)
def test_worker_that_differs_from_the_job_is_named(changes, expected_text):
    with pytest.raises(WorkerFailure, match=f"^worker 1 on b {expected_text}"):
        validate_workers(WORKERS, [TWO_GPUS, replace(TWO_GPUS, **changes)], BUILD, LOGIN_NODE)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"devices": ["CPU:0"], "has_cuda": False},
        {"devices": ["CPU:0"], "visible_devices": "NoDevFiles", "slurm_gpu_count": ""},
        {"devices": ["GPU:0"], "visible_devices": "MIG-a,MIG-b"},
    ],
)
def test_workers_with_every_usable_gpu_are_accepted(changes):
    assert validate_workers(WORKERS, [replace(TWO_GPUS, **changes)] * 2, BUILD, LOGIN_NODE) is None


def test_local_worker_that_misses_a_gpu_of_the_node_is_named():
    node = Node("a", "x86_64", gpus=[Gpu("GPU-a"), Gpu("GPU-b"), Gpu("GPU-c")])
    with pytest.raises(WorkerFailure, match="sees 2 of its 3 GPUs"):
        validate_workers([Worker(0, Host("a"), None, Path())], [TWO_GPUS], BUILD, node)


def test_step_does_not_inherit_task_layout_or_gpus_of_this_node(monkeypatch):
    monkeypatch.setenv("SLURM_CONF", "/etc/conf")
    names = [
        "SLURM_GPUS",
        "SLURM_GPUS_PER_TASK",
        "SLURM_CPUS_PER_TASK",
        "SLURM_NTASKS_PER_NODE",
        "CUDA_VISIBLE_DEVICES",
    ]
    env = get_step_environment(dict.fromkeys([*names, "SLURM_JOB_ID", "NCCL_DEBUG"], "1"))
    assert env.keys() == {"SLURM_CONF", "SLURM_JOB_ID", "NCCL_DEBUG", "SLURM_OVERLAP", "SLURM_WHOLE"}
