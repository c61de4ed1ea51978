"""Take interleaved timing samples from several worker processes. All but the measured process are suspended."""

import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ebtf.core.errors import EbtfError
from ebtf.core.probe import IMPORT_TIMEOUT
from ebtf.core.worker_process import WorkerError, WorkerProcess, start_worker
from ebtf.util.logs import format_single_line
from ebtf.util.process import CommandTimeoutError

IMPORT_WORKLOAD = "import"
NUMPY_WORKLOADS = ("matmul", "convolution", "elementwise", "reduction")
WORKLOADS = (*NUMPY_WORKLOADS, "small_step", "large_step", "recurrent", "input_pipeline")

MAX_EXTERNAL_LOAD = 0.2  # if other processes use a larger fraction of the cores, the times are unreliable
SAMPLING_BUDGET_SECONDS = 6.0  # per variant and workload. Steps this long vary little, so two samples suffice.
MAX_SINGLE_CORE_STEP_SECONDS = 1.0  # a longer step runs on one core only if it has no other baseline
_PROC_STAT_BUSY_COLUMNS = (1, 2, 3, 8)  # user, nice, system and steal


@dataclass(frozen=True, kw_only=True)
class BenchmarkVariant:
    """A Python, environment and library with which to run the workloads."""

    name: str
    python: str
    env: Mapping[str, str]
    library: str = "tensorflow"  # or "numpy"
    is_single_core: bool = False

    def supports_workload(self, workload: str) -> bool:
        """Return whether `workload` is implemented for this variant's library."""
        return self.library == "tensorflow" or workload in NUMPY_WORKLOADS


@dataclass
class Measurements:
    """The samples of one benchmark: seconds per step, keyed by `(variant name, workload)`."""

    wall_times: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    cpu_times: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    is_paired: bool = True  # the samples with the same index were taken consecutively, under the same load
    external_load: float = 0.0  # the fraction of the cores that other processes used
    uses_openmp: bool = False  # the first variant loaded an OpenMP runtime
    pinning_messages: dict[str, str] = field(default_factory=dict)  # by variant name; see worker/affinity.py

    @property
    def is_node_busy(self) -> bool:
        """Whether `external_load` makes the times unreliable."""
        return self.external_load > MAX_EXTERNAL_LOAD

    def add_sample(self, variant: BenchmarkVariant, workload: str, sample: Mapping[str, Any]) -> None:
        """Store the wall time, the CPU time and any pinning error of `sample` for `variant` and `workload`."""
        self.pinning_messages[variant.name] = sample.get("pinning", "")
        self.wall_times[variant.name, workload].append(sample["wall"])
        self.cpu_times[variant.name, workload].append(sample["cpu"])


def measure_interleaved(
    variants: Sequence[BenchmarkVariant],
    workloads: Sequence[str],
    process_count: int,
    samples_per_process: int,
    log_path: Path,
    is_exclusive: bool = False,
) -> Measurements:
    """Measure `workloads` and the import with each of `variants`, the first of which is the tested TensorFlow.

    Speed varies between processes, so each variant is started `process_count` times for `samples_per_process` samples
    each. If the device `is_exclusive` to one process, whole processes are interleaved instead of samples. The workers'
    output is appended to `log_path`. Raise EbtfError if a worker fails or times out.
    """
    measurements = Measurements(is_paired=not is_exclusive)
    variant_groups = [[variant] for variant in variants] if is_exclusive else [variants]
    for variant_group in variant_groups * process_count:
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(_start_benchmark_worker(variant, log_path)) for variant in variant_group]
            for worker in workers:
                measurements.add_sample(worker.variant, IMPORT_WORKLOAD, worker.import_sample)
                if worker.variant is variants[0]:
                    measurements.uses_openmp = worker.import_sample["openmp"]
            with _measure_external_load(workers, measurements):
                for sample_index in range(samples_per_process):
                    ordered_workers = workers[::-1] if sample_index % 2 else workers
                    for workload in workloads:
                        _sample_workload(ordered_workers, workload, variants[0], measurements)
    return measurements


def _sample_workload(
    workers: Sequence[_BenchmarkWorker], workload: str, tested_variant: BenchmarkVariant, measurements: Measurements
) -> None:
    """Add one sample of `workload` from each of `workers` to `measurements`, unless the sampling budget is used up."""
    eligible_workers = [worker for worker in workers if worker.variant.supports_workload(workload)]
    for worker in eligible_workers:
        wall_times = measurements.wall_times[worker.variant.name, workload]
        if len(wall_times) > 1 and sum(wall_times) > SAMPLING_BUDGET_SECONDS:
            return
    has_single_baseline = len(eligible_workers) == 2
    for worker in eligible_workers:
        tested_times = measurements.wall_times[tested_variant.name, workload]
        is_long_step = min(tested_times, default=0) > MAX_SINGLE_CORE_STEP_SECONDS
        if worker.variant.is_single_core and is_long_step and not has_single_baseline:
            continue
        measurements.add_sample(worker.variant, workload, worker.take_sample(workload))


class _BenchmarkWorker:
    """The worker process of one variant. It is suspended between samples, because idle OpenMP threads busy-wait."""

    def __init__(self, variant: BenchmarkVariant, worker_process: WorkerProcess) -> None:
        self.variant = variant
        self._worker_process = worker_process
        self._pid = worker_process.process.pid
        affinity = {"cpu_index": min(os.sched_getaffinity(0))} if variant.is_single_core else {}
        self.import_sample = self.take_sample(IMPORT_WORKLOAD, **affinity)

    def take_sample(self, workload: str, **extra_arguments: int) -> dict[str, Any]:
        """Resume the process, measure `workload` once, and suspend the process. Return the worker's response."""
        arguments = {"library": self.variant.library, "workload": workload, **extra_arguments}
        description = f"Workload {workload} in {self.variant.python}"
        self._send_signal(signal.SIGCONT)
        try:
            sample = self._worker_process.call(arguments, IMPORT_TIMEOUT)
        except CommandTimeoutError:
            raise EbtfError(f"{description} timed out after {IMPORT_TIMEOUT:g} s.") from None
        except WorkerError as error:
            raise EbtfError(f"{description} failed: {format_single_line(str(error))}") from None
        self._send_signal(signal.SIGSTOP)
        return sample

    def get_cpu_seconds(self) -> float:
        """Return the CPU time that the process and its descendants have used."""
        parent = psutil.Process(self._pid)
        total_seconds = 0.0
        for process in [parent, *parent.children(recursive=True)]:
            times = process.cpu_times()
            total_seconds += times.user + times.system + times.children_user + times.children_system
        return total_seconds

    def _send_signal(self, signal_number: int) -> None:
        """Send `signal_number` to the worker's process group, if it still exists."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal_number)


@contextlib.contextmanager
def _start_benchmark_worker(variant: BenchmarkVariant, log_path: Path) -> Iterator[_BenchmarkWorker]:
    """Start the worker of `variant` with its output appended to `log_path`, and kill it at the end of the block."""
    # The new process group stays in this session, so the kernel sends it SIGHUP if ebtf dies while it is suspended.
    with start_worker(
        variant.python, "speed.measure", env=variant.env, log_path=log_path, new_process_group=True
    ) as worker_process:
        yield _BenchmarkWorker(variant, worker_process)


@contextlib.contextmanager
def _measure_external_load(workers: Sequence[_BenchmarkWorker], measurements: Measurements) -> Iterator[None]:
    """Update `measurements.external_load` with the CPU usage during the block that is not due to `workers`.

    This includes steal time, which goes to other virtual machines.
    """
    cpu_indices = os.sched_getaffinity(0)

    def get_external_cpu_seconds() -> float:
        return _read_busy_seconds(cpu_indices) - sum(worker.get_cpu_seconds() for worker in workers)

    initial_seconds = get_external_cpu_seconds()
    start_time = time.monotonic()
    yield
    external_seconds = get_external_cpu_seconds() - initial_seconds
    available_seconds = (time.monotonic() - start_time) * len(cpu_indices)
    measurements.external_load = max(measurements.external_load, external_seconds / available_seconds)


def _read_busy_seconds(cpu_indices: set[int]) -> float:
    """Return the total time since boot for which the CPUs in `cpu_indices` were busy."""
    # psutil omits the CPU indices, which have gaps if some CPUs are offline.
    row_names = {f"cpu{index}" for index in cpu_indices}
    tick_count = 0
    for line in Path("/proc/stat").read_text().splitlines():
        columns = line.split()
        if columns[0] in row_names:
            tick_count += sum(int(columns[index]) for index in _PROC_STAT_BUSY_COLUMNS)
    return tick_count / os.sysconf("SC_CLK_TCK")
