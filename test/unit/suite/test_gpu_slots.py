"""GPU slots under a site's memory limit, and on a file system with NFS's locking rule."""

import os
import subprocess
import sys
import threading

import pytest
from fakes import write_executable

from ebtf.core.installation import Installation
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.gpus import Gpu
from ebtf.host.node import Node
from ebtf.suite.model import Suite
from ebtf.suite.runner.device import DeviceTestRunner
from ebtf.suite.runner.gpu_slots import create_gpu_options
from ebtf.suite.settings import ExecutionSettings
from ebtf.util.files import WORKER_DIRECTORY

LIMIT_VARIABLE = "TF_PER_DEVICE_MEMORY_LIMIT_MB"
# flock(2): on NFS, an exclusive lock requires a descriptor that is open for writing.
NFS_FLOCK = """import fcntl, os, sys
descriptor = int(sys.argv[-1])
if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
    sys.exit(65)
fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


def test_gpu_slot_script_locks_distinct_slots_under_nfs_rule(tmp_path):
    write_executable(tmp_path / "flock", f"#!{sys.executable}\n{NFS_FLOCK}")
    create_gpu_options([Gpu("2"), Gpu("3")], tmp_path, [])
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "EBTF_GPU_SLOTS": next(tmp_path.glob("slots-*"))}
    wrapper = ["bash", WORKER_DIRECTORY / "suite/gpu_slot.sh", "sh", "-c", 'echo $CUDA_VISIBLE_DEVICES; "$@"', "sh"]
    result = subprocess.run([*wrapper, *wrapper, "true"], env=env, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["2", "3"]


@pytest.mark.parametrize(
    ("testopts", "shell_prefix", "expected_slot_count"),
    [
        ("", "", 5),
        (f"--test_env={LIMIT_VARIABLE}=4096", "", 3),
        (f"--test_env={LIMIT_VARIABLE}=4096 --test_env {LIMIT_VARIABLE}=1024", "", 7),
        (f"--test_env={LIMIT_VARIABLE}", f"export {LIMIT_VARIABLE}=4096 && ", 3),
        (f"--test_env={LIMIT_VARIABLE}", f"unset {LIMIT_VARIABLE} && ", 5),
        (f"--test_env={LIMIT_VARIABLE}=0", "", 1),
        (f"--test_env={LIMIT_VARIABLE}=4G", "", 1),
    ],
)
def test_slot_count_follows_site_memory_limit(tmp_path, testopts, shell_prefix, expected_slot_count):
    build = BuildInfo("2.4.0")
    settings = ExecutionSettings(shell_prefix=shell_prefix, options={"gpu": testopts})
    runner = DeviceTestRunner(
        device="gpu",
        job_count=64,
        suite=Suite(build=build, tests=[], search_patterns=[], discovered_labels=[], settings=settings),
        installation=Installation(tmp_path, build, {}),
        policy=None,
        run=RunResults(build, Node("node", "x86_64", gpus=[Gpu("0", memory_mb=16000)])),
        scratch_directory=tmp_path,
        cancelled=threading.Event(),
    )
    assert len(runner.allocate_gpu_slots()) == expected_slot_count


@pytest.mark.parametrize(
    ("test_env", "has_site_limit", "expected_limit"), [(LIMIT_VARIABLE, False, 2048), (f"{LIMIT_VARIABLE}=9", True, 9)]
)
def test_default_memory_limit_applies_unless_site_defines_one(tmp_path, test_env, has_site_limit, expected_limit):
    options = create_gpu_options([Gpu("0")] * 2, tmp_path, [f"--test_env={test_env}"], has_site_limit)
    limit_options = [option for option in options if LIMIT_VARIABLE in option]
    assert limit_options[-1] == f"--test_env={LIMIT_VARIABLE}={expected_limit}"
