"""Run all checks of an installation, on the CPU and on each GPU."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ebtf.core.records import Outcome, Status, TestResult
from ebtf.core.results import BuildInfo
from ebtf.host import gpus
from ebtf.host.node import Node
from ebtf.verify.features import audit_features
from ebtf.verify.instructions import audit_cpu_support, audit_instructions, read_cpu_flags
from ebtf.verify.reference import skip_unreliable_failures
from ebtf.verify.runner import IMPORT_CHECK, LABEL_PREFIX, run_checks

CHECK_TIMEOUT = 300.0  # seconds per check. The first check on a GPU may have to compile all of TensorFlow's PTX.
LOG_DIRECTORY = Path("logs", "verify")  # relative to the output directory


def verify_installation(
    build: BuildInfo,
    node: Node,
    env: Mapping[str, str],
    output_directory: Path,
    timeout: float = CHECK_TIMEOUT,
    is_skipped: Callable[[str], bool] = lambda _: False,
) -> list[TestResult]:
    """Check the TensorFlow that `build.python` imports in `env`, on the CPU and on each GPU of `node`.

    Logs are written below `output_directory`. `timeout` limits each check, in seconds. Return one result for each
    check and device type. A usage check does not run if `is_skipped` returns true for its label.
    """
    from ebtf.verify.audit import audit_libraries  # pyelftools is slow to import
    from ebtf.verify.usage.checks import run_usage_checks

    def run_on_device(gpu_id: str, device_name: str) -> list[TestResult]:
        device_env = get_device_environment(env, gpu_id)
        device_records = run_checks(build.python, device_env, output_directory, LOG_DIRECTORY / device_name, timeout)
        return _process_import_details(device_records, build)

    records = run_on_device("", "cpu")
    import_record = records[0]
    loaded_paths = import_record.details.pop("loaded", [])
    records += audit_libraries(build, env, loaded_paths)
    import_log = output_directory / import_record.log_path
    records.append(audit_cpu_support(build, read_cpu_flags(node), records, import_log))
    if import_record.status is Status.PASSED:
        records.append(audit_instructions(build, node, import_log))
        records += audit_features(build, import_record.details.pop("features", {}))
    if import_record.status is Status.PASSED and build.location:
        cpu_env = get_device_environment(env, "")
        records += run_usage_checks(build, cpu_env, output_directory, LOG_DIRECTORY / "usage", timeout, is_skipped)

    if node.gpus and build.cuda:
        records_by_gpu = {gpu.id: run_on_device(gpu.id, f"gpu{index}") for index, gpu in enumerate(node.gpus)}
        records += _merge_gpu_results(records_by_gpu)
    elif node.gpus or build.cuda:
        records.append(_create_untested_gpu_result(build))
    return skip_unreliable_failures(records)


def get_device_environment(env: Mapping[str, str], gpu_id: str) -> dict[str, str]:
    """Return `env` with the variables that restrict a worker process to `gpu_id`, or to the CPU if that is ""."""
    return {
        **env,
        "CUDA_VISIBLE_DEVICES": gpu_id,
        "EBTF_VERIFY_DEVICE": "gpu" if gpu_id else "cpu",
        "TF_CPP_MIN_LOG_LEVEL": "0",  # audit_instructions() reads an INFO message
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        # Reduced precision that a user has enabled must not be reported as a defect of the build.
        "NVIDIA_TF32_OVERRIDE": "0",
        "DNNL_DEFAULT_FPMATH_MODE": "STRICT",
        "ONEDNN_DEFAULT_FPMATH_MODE": "STRICT",
        "TF_SET_ONEDNN_FPMATH_MODE": "",
    }


def _process_import_details(records: list[TestResult], build: BuildInfo) -> list[TestResult]:
    """Consume the details of the import check, which is the first of `records`, and add the op coverage to them.

    Return `records`, or a single failure if the worker imported a TensorFlow outside `build.location`.
    """
    import_record = records[0]
    actual_location = import_record.details.pop("location", "")
    float_ops = import_record.details.pop("float_ops", [])
    if float_ops:
        import_record.details["coverage"] = _format_op_coverage(records, float_ops)
    if actual_location and build.location and Path(actual_location).resolve() != Path(build.location).resolve():
        message = f"imported TensorFlow from {actual_location} instead of {build.location}"
        return [replace(import_record, status=Status.WRONG_INSTALLATION, message=message)]
    return records


def _format_op_coverage(records: list[TestResult], float_ops: list[str]) -> str:
    """Return a sentence with the number of `float_ops` that the checks in `records` cover."""
    checked_ops = set()
    for record in records:
        if "/ops:" in record.label and record.status is not Status.SKIPPED:
            checked_ops.add(record.label.rpartition(":")[2])
    covered_count = len(checked_ops.intersection(float_ops))
    return (
        f"Ops: {len(checked_ops)} checks cover {covered_count} of the {len(float_ops)} ops "
        "that have a float kernel for the CPU."
    )


def _create_untested_gpu_result(build: BuildInfo) -> TestResult:
    """Return the result that explains why no check of `build` ran on a GPU. It fails if the job should have a GPU."""
    label = LABEL_PREFIX + IMPORT_CHECK
    if build.cuda and (missing_gpu_reason := gpus.get_missing_gpu_reason()):
        return TestResult(label=label, status=Status.NOT_RUN, device="gpu", message=missing_gpu_reason)
    reason = "this node has no visible GPU" if build.cuda else "this build has no CUDA support"
    return TestResult(label=label, status=Status.SKIPPED, device="gpu", message=f"No check ran on a GPU: {reason}.")


def _merge_gpu_results(records_by_gpu: dict[str, list[TestResult]]) -> list[TestResult]:
    """Return one result per check from `records_by_gpu`, which maps each GPU ID to the results on that GPU."""
    records_by_label: dict[str, dict[str, TestResult]] = {}
    for gpu_id, records in records_by_gpu.items():
        for record in records:
            records_by_label.setdefault(record.label, {})[gpu_id] = record
    return [_merge_check_results(record_by_gpu) for record_by_gpu in records_by_label.values()]


def _merge_check_results(record_by_gpu: dict[str, TestResult]) -> TestResult:
    """Merge the results of one check in `record_by_gpu`, based on the first failure or else on the first result."""
    failures = {gpu_id: record for gpu_id, record in record_by_gpu.items() if record.outcome is Outcome.FAILED}
    merged = next(iter((failures or record_by_gpu).values()))
    if failures:
        # Include the failed cases of every GPU, so that an expected failure on one does not hide a failure on another.
        failed_cases = [case for record in failures.values() for case in record.failed_cases]
        unique_cases = list(dict.fromkeys([*merged.cases, *failed_cases]))
        crashed = any(record.crashed or not record.failed_cases for record in failures.values())
        message = f"GPU {', '.join(failures)}: {merged.message}"
        merged = replace(merged, message=message, cases=unique_cases, crashed=crashed)
    details = {key: value for key, value in merged.details.items() if key != "loaded"}
    details["gpus"] = {gpu_id: record.status.value for gpu_id, record in record_by_gpu.items()}
    return replace(merged, device="gpu", details=details)
