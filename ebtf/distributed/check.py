"""Train on all devices of the job, compare each step with NumPy, and measure the scaling."""

import contextlib
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo
from ebtf.distributed.cluster import Cluster, Host, WorkerFailure, start_cluster
from ebtf.distributed.devices import WorkerInfo, count_allocated_gpus, list_hosts, validate_workers
from ebtf.host import gpus
from ebtf.host.node import Node
from ebtf.verify.checks import get_device_environment

LABEL = "//verify/distributed:training"
LOG_DIRECTORY = Path("logs", "distributed")  # relative to the output directory
CHECKED_STEP_COUNT = 5
WARM_UP_STEP_COUNT = 3
MEASUREMENT_COUNT = 5
MEASUREMENT_SECONDS = 0.3
# gRPC would send the traffic between the workers to the site's web proxy.
PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


def verify_distributed_training(
    build: BuildInfo, node: Node, env: Mapping[str, str], output_directory: Path, timeout: float
) -> list[TestResult]:
    """Train with the TensorFlow that `build.python` imports in `env`, on the current job or else on `node`.

    Logs are written below `output_directory`. `timeout` limits each phase, in seconds. Return the single result.
    """
    start_time = time.monotonic()
    check = _TrainingCheck(build, node, _get_worker_environment(env), output_directory, timeout)
    try:
        record = check.run_trainings(list_hosts(node))
    except WorkerFailure as failure:
        check.details["failed_workers"] = [worker.name for worker in failure.workers]
        log_path = failure.workers[0].log_path.relative_to(output_directory)
        record = TestResult(LABEL, failure.status, message=str(failure), log_path=str(log_path))
    duration_seconds = time.monotonic() - start_time
    return [replace(record, device=check.device_type, duration_seconds=duration_seconds, details=check.details)]


def list_scaling_notes(records: Sequence[TestResult]) -> list[str]:
    """Return the accuracy and the scaling of the distributed training, if it is among `records` and passed."""
    return [record.message for record in records if record.label == LABEL and record.status is Status.PASSED]


@dataclass
class _TrainingCheck:
    """The settings of `verify_distributed_training`, and what it has found so far."""

    build: BuildInfo
    node: Node
    env: dict[str, str]
    output_directory: Path
    timeout: float
    device_type: str = "cpu"
    details: dict[str, Any] = field(default_factory=dict)

    def run_trainings(self, hosts: Sequence[Host]) -> TestResult:
        """Run the training on `hosts` and then the baseline, and return the result. Raise WorkerFailure on a fault."""
        with self._start_cluster(hosts, "training") as cluster:
            infos = self._import_tensorflow(cluster)
            devices = infos[0].devices
            if reason := _get_not_run_reason(infos):
                return TestResult(LABEL, Status.NOT_RUN, message=reason)
            self.device_type = devices[0].partition(":")[0].lower()
            self.details.update(workers=[worker.name for worker in cluster.workers], devices_per_worker=len(devices))
            _create_model(cluster, infos, devices)
            max_error = self.details["max_relative_error"] = _run_checked_steps(cluster)
            throughput = _measure_throughput(cluster)
            cluster.shut_down()

        baseline_devices = devices if len(hosts) > 1 else devices[:1]
        with self._start_cluster(hosts[:1], "baseline") as cluster:
            _create_model(cluster, self._import_tensorflow(cluster), baseline_devices)
            baseline_throughput = _measure_throughput(cluster)
            cluster.shut_down()

        replica_count = len(hosts) * len(devices)
        speedup = throughput / baseline_throughput
        efficiency = speedup * len(baseline_devices) / replica_count
        self.details.update(
            samples_per_second=throughput,
            baseline_samples_per_second=baseline_throughput,
            speedup=speedup,
            efficiency=efficiency,
        )
        message = (
            f"Training on {replica_count} {self.device_type.upper()} devices of "
            f"{len(hosts)} node{'s' if len(hosts) > 1 else ''} matches NumPy to {max_error:.1e}. "
            f"Scaling: {throughput:,.0f} samples/s, {speedup:.2f} times the {baseline_throughput:,.0f} of one "
            f"{'worker' if len(hosts) > 1 else 'device'} ({efficiency:.0%} efficiency)."
        )
        if self.device_type == "cpu" and count_allocated_gpus(infos[0], hosts[0], self.node):
            message += " The job's GPUs were not used: this build has no CUDA support."
        return TestResult(LABEL, Status.PASSED, message=message)

    def _start_cluster(self, hosts: Sequence[Host], name: str) -> contextlib.AbstractContextManager[Cluster]:
        """Start workers on `hosts`, with their logs in the subdirectory `name`."""
        log_directory = self.output_directory / LOG_DIRECTORY / name
        return start_cluster(hosts, self.build.python, self.env, log_directory, self.timeout)

    def _import_tensorflow(self, cluster: Cluster) -> list[WorkerInfo]:
        """Import TensorFlow in the workers of `cluster`, and return their validated descriptions."""
        arguments = [{"worker_count": len(cluster.workers)}] * len(cluster.workers)
        values = cluster.run_phase("import_tensorflow", "starting and importing TensorFlow", arguments)
        infos = [WorkerInfo(**value) for value in values]
        validate_workers(cluster.workers, infos, self.build, self.node)
        return infos


def _get_worker_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the precision settings of the other checks, all of its GPUs, and no web proxy."""
    worker_env = get_device_environment(env, env.get("CUDA_VISIBLE_DEVICES", ""))
    removed_names = {*PROXY_VARIABLES, *({"CUDA_VISIBLE_DEVICES"} - env.keys())}
    return {name: value for name, value in worker_env.items() if name not in removed_names}


def _get_not_run_reason(infos: Sequence[WorkerInfo]) -> str:
    """Return why the workers with `infos` cannot train together, or "" if they can."""
    info = infos[0]
    if not info.devices:
        return f"Distributed training was not tested: it requires TensorFlow 2.4 or later, not {info.version}."
    if len(infos) * len(info.devices) > 1:
        return ""
    cause = gpus.get_missing_gpu_reason() if info.has_cuda else "This build has no CUDA support."
    remedy = "Run it in a Slurm job with several nodes, or with several GPUs."
    return " ".join(
        filter(None, [f"Distributed training was not tested: the only device is {info.devices[0]}.", cause, remedy])
    )


def _create_model(cluster: Cluster, infos: Sequence[WorkerInfo], devices: list[str]) -> None:
    """Connect the workers of `cluster`, which reported `infos`, and create the model on the `devices` of each."""
    endpoints = [
        {"name": worker.name, "host": worker.host.address, "port": info.port}
        for worker, info in zip(cluster.workers, infos, strict=True)
    ]
    peer_arguments = [{"peers": [peer for peer in endpoints if peer is not endpoint]} for endpoint in endpoints]
    cluster.run_phase("connect_to_peers", "connecting to the other workers", peer_arguments)
    addresses = [
        f"[{worker.host.address}]:{info.port}" if ":" in worker.host.address else f"{worker.host.address}:{info.port}"
        for worker, info in zip(cluster.workers, infos, strict=True)
    ]
    arguments = [{"addresses": addresses, "worker_index": index, "devices": devices} for index in range(len(infos))]
    cluster.run_phase("create_model", "creating the strategy and the model", arguments)


def _run_checked_steps(cluster: Cluster) -> float:
    """Train on `cluster`, and return the largest relative error. Raise WorkerFailure at the first wrong result."""
    max_error = 0.0
    for step in range(1, CHECKED_STEP_COUNT + 1):
        for phase, verb in [("compute_gradients", "computing"), ("apply_gradients", "all-reducing")]:
            summaries = cluster.run_phase(phase, f"{verb} the gradients of step {step}")
            if wrong_workers := [worker for worker in cluster.workers if summaries[worker.index]["mismatch"]]:
                mismatch = summaries[wrong_workers[0].index]["mismatch"]
                raise WorkerFailure(wrong_workers, f"computed a wrong result in step {step}: {mismatch}")
            max_error = max(max_error, *(summary["max_error"] for summary in summaries))
    return max_error


def _measure_throughput(cluster: Cluster) -> float:
    """Return the median number of samples per second on which all workers of `cluster` together train."""

    def run_steps(step_count: int) -> tuple[float, int]:
        arguments = [{"step_count": step_count}] * len(cluster.workers)
        timings = cluster.run_phase("measure_throughput", "measuring the throughput", arguments)
        return max(timing["seconds"] for timing in timings), sum(timing["sample_count"] for timing in timings)

    run_steps(1)  # traces and optimises the graph
    warm_up_seconds, _ = run_steps(WARM_UP_STEP_COUNT)
    step_count = max(WARM_UP_STEP_COUNT, math.ceil(WARM_UP_STEP_COUNT * MEASUREMENT_SECONDS / warm_up_seconds))
    measurements = [run_steps(step_count) for _ in range(MEASUREMENT_COUNT)]
    return statistics.median(sample_count / seconds for seconds, sample_count in measurements)
