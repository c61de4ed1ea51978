"""Detect that TensorFlow's threads are all pinned to one core.

With OMP_PROC_BIND, an OpenMP runtime pins the main thread when it is loaded, and later threads inherit that affinity.
"""

import contextlib
import os
from typing import Set

BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def list_threads() -> Set[int]:
    """Return the IDs of this process's threads."""
    return set(map(int, os.listdir("/proc/self/task")))


def describe_pinning(earlier_threads: Set[int]) -> str:
    """Return an error message if the threads other than `earlier_threads` share one core, or else "".

    That is not an error if the parent process, which represents the job, has only that core too.
    """
    cpu_indices: Set[int] = set()
    for thread_id in list_threads() - earlier_threads:
        with contextlib.suppress(ProcessLookupError):
            cpu_indices |= os.sched_getaffinity(thread_id)
    if not cpu_indices:
        return ""
    job_cpu_indices = os.sched_getaffinity(os.getppid())
    if _count_cores(cpu_indices) > 1 or _count_cores(job_cpu_indices) == 1:
        return ""
    message = (
        f"All of TensorFlow's threads are pinned to one core (CPU {', '.join(map(str, sorted(cpu_indices)))}), "
        f"although the job has {len(job_cpu_indices)} CPUs."
    )
    variable_names = [name for name in BINDING_VARIABLES if name in os.environ]
    if not variable_names:
        return f"{message} A wrapper script or a library has changed the CPU affinity."
    settings = " ".join(f"{name}={os.environ[name]}" for name in variable_names)
    return f"{message} The environment has {settings}. Remedy: `unset {' '.join(variable_names)}`."


def _count_cores(cpu_indices: Set[int]) -> int:
    """Return the number of physical cores that the logical CPUs in `cpu_indices` belong to."""
    cores = set()
    for index in cpu_indices:
        try:
            with open(f"/sys/devices/system/cpu/cpu{index}/topology/thread_siblings_list") as stream:
                cores.add(stream.read())
        except OSError:
            cores.add(str(index))
    return len(cores)
