"""Distribute concurrent tests over the job's GPUs. A slot is the right to run one test on a specific GPU."""

import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ebtf.core.versions import parse_version
from ebtf.host.gpus import Gpu
from ebtf.suite.runner.watcher import get_run_under
from ebtf.util.files import WORKER_DIRECTORY

DEFAULT_MEMORY_LIMIT_MB = 2048  # for each test
CUDA_CONTEXT_MB = 1024  # what each test process uses in addition to its limit
MEMORY_LIMIT_VARIABLE = "TF_PER_DEVICE_MEMORY_LIMIT_MB"
MEMORY_LIMIT_MIN_VERSION = (1, 12)  # earlier TensorFlow versions ignore MEMORY_LIMIT_VARIABLE
OUT_OF_MEMORY_ERROR = re.compile(
    r"OUT_OF_MEMORY|[Oo]ut of memory|OOM when allocating|STATUS_ALLOC_FAILED|ResourceExhausted"
    r"|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_INTERNAL_ERROR"  # these libraries fail to initialize without memory
)
_FORWARDED_VARIABLE = re.compile(r"CUDA_(CACHE_\w+|MPS_\w+|(FORCE|DISABLE)_PTX_JIT|DEVICE_ORDER)")


def get_memory_limit(test_variables: Mapping[str, str]) -> int:
    """Return the GPU memory limit of one test in MB: the value in `test_variables`, or the default. 0 is unlimited."""
    raw_value = test_variables.get(MEMORY_LIMIT_VARIABLE, str(DEFAULT_MEMORY_LIMIT_MB)).strip()
    return int(raw_value) if raw_value.isdecimal() else 0


def allocate_gpu_slots(
    gpus: Sequence[Gpu], max_slots: int, tensorflow_version: str, memory_limit_mb: int = DEFAULT_MEMORY_LIMIT_MB
) -> list[Gpu]:
    """Return up to `max_slots` slots on `gpus`, in round-robin order, for tests that each use `memory_limit_mb`.

    A GPU has one slot if it is in exclusive mode, if other jobs may use it, or if there is no effective memory limit
    under `tensorflow_version`.
    """
    has_memory_limit = parse_version(tensorflow_version) >= MEMORY_LIMIT_MIN_VERSION and memory_limit_mb != 0
    allows_concurrency = has_memory_limit and not _are_gpus_shared_with_other_jobs()
    capacities = []
    for gpu in gpus:
        if allows_concurrency and not gpu.is_exclusive:
            capacities.append(max(1, gpu.memory_mb // (memory_limit_mb + CUDA_CONTEXT_MB)))
        else:
            capacities.append(1)
    slots = []
    for round_index in range(max(capacities)):
        slots += [gpu for gpu, capacity in zip(gpus, capacities, strict=True) if round_index < capacity]
    return slots[:max_slots]


def create_gpu_options(
    slots: Sequence[Gpu], scratch_directory: Path, site_options: Sequence[str], has_site_limit: bool = False
) -> list[str]:
    """Create a lock file in `scratch_directory` for each of `slots`. Return `site_options`, adapted to use the slots.

    gpu_slot.sh wraps the site's --run_under, or replaces it if it is TensorFlow's parallel_gpu_execute. Tests that
    share a GPU get the default memory limit, unless `has_site_limit` says that `site_options` define one.
    """
    slot_directory = Path(tempfile.mkdtemp(dir=scratch_directory, prefix="slots-"))
    for index, gpu in enumerate(slots):
        (slot_directory / f"{index:04}").write_text(gpu.id)

    options = [f"--test_env={name}" for name in os.environ if _FORWARDED_VARIABLE.fullmatch(name)]
    options += [option for option in site_options if not option.startswith("--run_under=")]
    is_gpu_shared = len(set(slots)) < len(slots) or _are_gpus_shared_with_other_jobs()
    if is_gpu_shared and not has_site_limit:
        options.append(f"--test_env={MEMORY_LIMIT_VARIABLE}={DEFAULT_MEMORY_LIMIT_MB}")

    site_wrapper = get_run_under(site_options)
    if "parallel_gpu_execute" in site_wrapper:
        site_wrapper = ""
    slot_script = shlex.quote(str(WORKER_DIRECTORY / "suite/gpu_slot.sh"))
    return [
        *options,
        f"--test_env=EBTF_GPU_SLOTS={slot_directory}",
        f"--run_under=/bin/bash {slot_script} {site_wrapper}".rstrip(),
        f"--local_test_jobs={len(slots)}",
    ]


def _are_gpus_shared_with_other_jobs() -> bool:
    """Return whether Slurm has allocated only a fraction of a GPU (shards or MPS), without isolating its memory."""
    return "SLURM_SHARDS_ON_NODE" in os.environ or "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ
