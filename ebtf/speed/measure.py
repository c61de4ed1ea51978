"""Benchmark an installed TensorFlow against NumPy, another TensorFlow or a stored run."""

import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host import limits
from ebtf.host.gpus import Gpu
from ebtf.host.node import Node
from ebtf.speed import causes, ratios, timing
from ebtf.speed.ratios import Ratio
from ebtf.speed.timing import IMPORT_WORKLOAD, WORKLOADS, BenchmarkVariant, Measurements
from ebtf.util import logs
from ebtf.util.serialization import from_json_value, to_json_object

type Baseline = BenchmarkVariant | RunResults | None

LABEL_PREFIX = "//verify/speed:"
AFFINITY_LABEL = LABEL_PREFIX + "affinity"  # present only if it fails. It does not depend on the load of the node.
RESULTS_SUBDIRECTORY = "speed"  # in the metadata directory of an installation

# Names of the variants. Those of the baselines are stored in results.json.
TESTED_VARIANT = "this"
NUMPY_VARIANT = "NumPy"
SINGLE_CORE_VARIANT = "one core"
DEFAULT_SETTINGS_VARIANT = "default settings"

# The highest acceptable ratio of the tested TensorFlow's time to that of a baseline.
NUMPY_LIMITS = {"matmul": 1.6, "convolution": 3.0, "elementwise": 3.0, "reduction": 3.0}
SINGLE_CORE_LIMIT = 3.0  # on many cores, thread overhead dominates small steps
STORED_RUN_LIMIT = 1.5
IMPORT_LIMIT = 2.0

SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}


@dataclass(frozen=True, kw_only=True)
class BenchmarkProfile:
    """The workloads to measure, and the number of samples."""

    workloads: tuple[str, ...]
    process_count: int  # per variant
    samples_per_process: int
    is_thorough: bool  # also measure the GPUs and the default settings, and search for the cause of a slowdown


FULL_PROFILE = BenchmarkProfile(workloads=WORKLOADS, process_count=2, samples_per_process=4, is_thorough=True)
SHORT_PROFILE = BenchmarkProfile(
    workloads=("matmul", "elementwise", "small_step"), process_count=1, samples_per_process=5, is_thorough=False
)


def run_benchmark(
    build: BuildInfo,
    env: Mapping[str, str],
    output_directory: Path,
    profile: BenchmarkProfile,
    baseline: Baseline = None,
) -> RunResults:
    """Measure the workloads of `profile` with `build` in `env`, and compare them with `baseline` (default: NumPy).

    Return a run with one result per workload and device, which fails if the workload is significantly slower than a
    baseline. The workers' output is written to speed.log in `output_directory`.
    """
    start_time = time.monotonic()
    run = RunResults(build=build, node=Node.detect(), output_directory=output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    log_path = output_directory / "speed.log"
    tested_variant = BenchmarkVariant(name=TESTED_VARIANT, python=build.python, env=env)
    gpus_by_device: dict[str, Gpu | None] = {"cpu": None}
    if build.cuda and profile.is_thorough:
        gpus_by_device |= {f"gpu{index}": gpu for index, gpu in enumerate(run.node.gpus)}
    try:
        for device, gpu in gpus_by_device.items():
            variants = _create_variants(tested_variant, baseline, profile, gpu.id if gpu else "")
            _measure_device(run, device, variants, baseline, profile, log_path, bool(gpu and gpu.is_exclusive))
    finally:
        if log_path.exists():
            logs.redact_file(log_path)
    run.duration_seconds = time.monotonic() - start_time
    return run


def get_ratios(record: TestResult) -> list[Ratio]:
    """Return the ratios that are stored in `record`, which has none unless it is the result of a workload."""
    decoded_ratios = []
    for stored_ratio in record.details.get("speed", {}).get("ratios", []):
        members = {key: value for key, value in stored_ratio.items() if key != "verdict"}
        decoded_ratios.append(from_json_value(Ratio, members))
    return decoded_ratios


def find_worst_slowdown(record: TestResult) -> Ratio | None:
    """Return the ratio of `record` that exceeds its limit by the largest factor, or None if none is SLOWER."""
    slowdowns = [ratio for ratio in get_ratios(record) if ratio.verdict == ratios.SLOWER]
    return max(slowdowns, key=lambda ratio: ratio.lower_bound / ratio.limit, default=None)


def _create_variants(
    tested_variant: BenchmarkVariant, baseline: Baseline, profile: BenchmarkProfile, gpu_id: str
) -> list[BenchmarkVariant]:
    """Return `tested_variant` and then the variants to compare it with, all on `gpu_id`, or on the CPU if it is ""."""
    variants = [tested_variant]
    if isinstance(baseline, BenchmarkVariant):
        variants.append(baseline)
    if not gpu_id:
        variants += _create_cpu_baselines(tested_variant, baseline, profile)
    device_variables = {
        "CUDA_VISIBLE_DEVICES": gpu_id,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_CPP_MIN_LOG_LEVEL": "0",  # read_unused_instructions() reads an INFO message
    }
    return [replace(variant, env={**variant.env, **device_variables}) for variant in variants]


def _create_cpu_baselines(
    tested_variant: BenchmarkVariant, baseline: Baseline, profile: BenchmarkProfile
) -> Iterator[BenchmarkVariant]:
    """Yield the baselines that are derived from `tested_variant`. NumPy is used only if `baseline` is None."""
    if baseline is None:
        yield replace(tested_variant, name=NUMPY_VARIANT, library="numpy")
    if limits.get_core_count() > 1:
        single_thread_env = {**tested_variant.env, **SINGLE_THREAD_VARIABLES}
        yield replace(tested_variant, name=SINGLE_CORE_VARIANT, env=single_thread_env, is_single_core=True)
    tuning_variables = causes.find_tuning_variables(tested_variant.env)
    if profile.is_thorough and tuning_variables:
        change = causes.EnvironmentChange(unset_variables=tuning_variables)
        yield replace(change.create_variant(tested_variant), name=DEFAULT_SETTINGS_VARIANT)


def _measure_device(
    run: RunResults,
    device: str,
    variants: list[BenchmarkVariant],
    baseline: Baseline,
    profile: BenchmarkProfile,
    log_path: Path,
    is_exclusive: bool,
) -> None:
    """Measure `variants` on `device`, which `is_exclusive` to one process or not. Add the first's results to `run`."""
    is_cpu = device == "cpu"
    workloads = [name for name in profile.workloads if is_cpu or name != "input_pipeline"]
    measurements = timing.measure_interleaved(
        variants, workloads, profile.process_count, profile.samples_per_process, log_path, is_exclusive
    )
    slowdowns = {}
    for workload in [*workloads, IMPORT_WORKLOAD] if is_cpu else workloads:
        workload_ratios = list(_compare_with_variants(workload, variants[1:], measurements))
        if isinstance(baseline, RunResults):
            workload_ratios += _compare_with_stored_run(workload, device, measurements, baseline)
        record = _create_result(workload, device, measurements, workload_ratios)
        run.records.append(record)
        slowdown = find_worst_slowdown(record)
        if slowdown and workload != IMPORT_WORKLOAD:  # no setting affects the import time
            slowdowns[workload] = slowdown
    if is_cpu and (pinning_message := measurements.pinning_messages.get(TESTED_VARIANT)):
        run.records.append(TestResult(AFFINITY_LABEL, Status.FAILED, message=pinning_message))
    if measurements.is_node_busy:
        load = measurements.external_load
        run.notes.append(f"The node is too busy for reliable timing: other processes used {load:.0%} of the cores.")
    if slowdowns and profile.is_thorough and is_cpu:
        run.notes += causes.explain_slowdown(variants[0], slowdowns, measurements.uses_openmp, log_path)


def _compare_with_variants(
    workload: str, baseline_variants: list[BenchmarkVariant], measurements: Measurements
) -> Iterator[Ratio]:
    """Yield the ratio for `workload` to each of `baseline_variants` that has samples in `measurements`."""
    tested_times = measurements.wall_times[TESTED_VARIANT, workload]
    compute_ratio = ratios.compute_paired_ratio if measurements.is_paired else ratios.compute_unpaired_ratio
    for variant in baseline_variants:
        if workload == IMPORT_WORKLOAD and variant.name in (SINGLE_CORE_VARIANT, DEFAULT_SETTINGS_VARIANT):
            continue  # these import the same TensorFlow
        baseline_times = measurements.wall_times[variant.name, workload]
        if baseline_times and variant.supports_workload(workload):
            limit = _get_ratio_limit(variant, workload)
            yield compute_ratio(variant.name, tested_times, baseline_times, limit, measurements.is_node_busy)


def _compare_with_stored_run(
    workload: str, device: str, measurements: Measurements, stored_run: RunResults
) -> Iterator[Ratio]:
    """Yield the ratio of `measurements` to `stored_run`, if that run measured `workload` on `device`."""
    start_date = stored_run.start_time[:10]
    baseline_name = f"{stored_run.build.version} on {start_date}"
    tested_times = measurements.wall_times[TESTED_VARIANT, workload]
    limit = IMPORT_LIMIT if workload == IMPORT_WORKLOAD else STORED_RUN_LIMIT
    for record in stored_run.records:
        stored_details = record.details.get("speed")
        if stored_details and record.key == (LABEL_PREFIX + workload, device):
            is_node_busy = measurements.is_node_busy or stored_details["busy"]
            baseline_times = stored_details["wall"]
            yield ratios.compute_unpaired_ratio(baseline_name, tested_times, baseline_times, limit, is_node_busy)


def _get_ratio_limit(baseline_variant: BenchmarkVariant, workload: str) -> float:
    """Return the highest acceptable ratio to `baseline_variant` for `workload`."""
    if baseline_variant.name == NUMPY_VARIANT:
        return NUMPY_LIMITS[workload]
    if baseline_variant.name == SINGLE_CORE_VARIANT:
        return SINGLE_CORE_LIMIT
    return IMPORT_LIMIT if workload == IMPORT_WORKLOAD else ratios.DEFAULT_LIMIT


def _create_result(workload: str, device: str, measurements: Measurements, workload_ratios: list[Ratio]) -> TestResult:
    """Return the result of `workload` on `device`, with the status that `workload_ratios` imply."""
    wall_times = measurements.wall_times[TESTED_VARIANT, workload]
    speed_details = {
        "wall": wall_times,
        "cpu": statistics.median(measurements.cpu_times[TESTED_VARIANT, workload]),
        "busy": measurements.is_node_busy,
        "ratios": [{**to_json_object(ratio), "verdict": ratio.verdict} for ratio in workload_ratios],
    }
    record = TestResult(
        label=LABEL_PREFIX + workload,
        status=Status.PASSED,
        device=device,
        duration_seconds=sum(wall_times),
        details={"speed": speed_details},
    )
    if slowdown := find_worst_slowdown(record):
        message = (
            f"Slow: takes {slowdown.median:.1f} times as long as the baseline "
            f"'{slowdown.baseline_name}' ({slowdown.format_bounds()})."
        )
        return replace(record, status=Status.FAILED, message=message)
    if measurements.is_node_busy or any(ratio.verdict == ratios.INCONCLUSIVE for ratio in workload_ratios):
        return replace(record, status=Status.SKIPPED, message="The node is too busy for reliable timing.")
    return record
