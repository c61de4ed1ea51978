"""Measure the duration of one step of a workload. Importing this module does not import NumPy or TensorFlow."""

import functools
import importlib
import os
import time
from typing import Any, Callable, Dict, Optional, Set

from ebtf.worker.affinity import describe_pinning, list_threads
from ebtf.worker.memory_maps import list_loaded_libraries

IMPORT_WORKLOAD = "import"
MIN_SAMPLE_SECONDS = 0.06
OPENMP_LIBRARIES = ("libiomp", "libgomp", "libomp")
WORKLOAD_MODULES = {
    "numpy": "ebtf.worker.speed.numpy_workloads",
    "tensorflow": "ebtf.worker.speed.tensorflow_workloads",
}
_threads_after_import: Set[int] = set()


def measure_workload(library: str, workload: str, cpu_index: Optional[int] = None) -> Dict[str, Any]:
    """Return the "wall" and "cpu" seconds of one step of `workload` in `library`, a key of WORKLOAD_MODULES.

    The first request must be for IMPORT_WORKLOAD. Its result also has "openmp": whether an OpenMP runtime is loaded.
    Other results also have "pinning": an error message if the library's threads are pinned to one core, or else "".
    `cpu_index` pins the process to that CPU, and must be passed before the library starts its threads.
    """
    if cpu_index is not None:
        os.sched_setaffinity(0, [cpu_index])
    if workload == IMPORT_WORKLOAD:
        return _measure_import(library)
    step = _prepare_step(library, workload)
    # The first step warms up thread pools and caches, so it is a valid sample only if it is long.
    sample = _measure_steps(step, min_seconds=0.0)
    if sample["wall"] < MIN_SAMPLE_SECONDS:
        sample = _measure_steps(step, MIN_SAMPLE_SECONDS)
    return {**sample, "pinning": describe_pinning(_threads_after_import)}


def _measure_import(library: str) -> Dict[str, Any]:
    sample = _measure_steps(lambda: importlib.import_module(library), min_seconds=0.0)
    _threads_after_import.update(list_threads())
    importlib.import_module(WORKLOAD_MODULES[library])
    has_openmp = any(name in path for path in list_loaded_libraries() for name in OPENMP_LIBRARIES)
    return {**sample, "openmp": has_openmp}


@functools.lru_cache(maxsize=None)
def _prepare_step(library: str, workload: str) -> Callable[[], Any]:
    """Set up `workload` in `library`, and return the function that runs one step."""
    module = importlib.import_module(WORKLOAD_MODULES[library])
    step = module.WORKLOADS[workload]()
    step()  # the first run optimises the graph and selects kernels
    return step


def _measure_steps(step: Callable[[], Any], min_seconds: float) -> Dict[str, float]:
    """Call `step` at least once and for at least `min_seconds`. Return the mean "wall" and "cpu" seconds per call."""
    step_count = 0
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    while step_count == 0 or time.perf_counter() - wall_start < min_seconds:
        step()
        step_count += 1
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = time.process_time() - cpu_start
    return {"wall": wall_seconds / step_count, "cpu": cpu_seconds / step_count}
