"""Defects outside TensorFlow's kernels, on a real wheel: each must be named, and no other check may fail."""

import os
import subprocess
from pathlib import Path

import pytest

from ebtf.core.records import Outcome, Status
from ebtf.core.results import BuildInfo
from ebtf.host.node import Node
from ebtf.speed import measure, timing
from ebtf.verify import verify_installation

pytestmark = pytest.mark.xdist_group("faulty-environment")
PINNING_VARIABLES = {"LD_PRELOAD": "libgomp.so.1", "OMP_PROC_BIND": "true"}


def count_job_cores():
    topology_paths = [f"/sys/devices/system/cpu/cpu{index}/topology" for index in os.sched_getaffinity(0)]
    return len({Path(path, "thread_siblings_list").read_text() for path in topology_paths})


needs_several_cores = pytest.mark.skipif(count_job_cores() == 1, reason="pinning has no effect on one core")


@pytest.fixture(scope="module")
def records(tensorflow_2_4_python, tmp_path_factory):
    """The results, by name, with a faulty BLAS, pinned threads, and a request for XLA and NCCL."""
    directory = tmp_path_factory.mktemp("faulty")
    library = directory / "wrong_blas.so"
    source = Path(__file__).with_name("wrong_blas.c")
    subprocess.run(["gcc", source, "-o", library, "-shared", "-fPIC", "-ldl"], check=True)
    (location,) = tensorflow_2_4_python.parents[1].glob("lib/python3.*/site-packages")
    (real_blas,) = location.glob("numpy.libs/libopenblas*")
    env = {**os.environ, **PINNING_VARIABLES, "LD_PRELOAD": f"{library}:libgomp.so.1", "REAL_BLAS": str(real_blas)}
    build = BuildInfo("2.4.0", python=str(tensorflow_2_4_python), location=str(location), features=["xla", "nccl"])
    results = verify_installation(build, Node.detect(), env, directory, is_skipped=lambda _: True)  # no usage checks
    return {result.label.removeprefix("//verify/"): result for result in results if result.device == "cpu"}


def test_only_checks_of_injected_defects_fail(records):
    failed_names = {name for name, record in records.items() if record.outcome is Outcome.FAILED}
    assert failed_names - {"runtime:affinity"} == {"numpy:blas", "audit:nccl"}


def test_faulty_blas_names_numpy_type_and_library(records):
    message = records["numpy:blas"].message
    assert message.startswith("The BLAS of NumPy 1.19.5 computes an incorrect float64 product")
    assert "libopenblas" in message


def test_faulty_blas_skips_check_that_depends_on_it(records):
    assert records["models:dense"].status is Status.SKIPPED
    assert "//verify/numpy:blas failed" in records["models:dense"].message


def test_requested_feature_passes_if_built_in(records):
    assert records["audit:xla"].status is Status.PASSED


def test_missing_feature_names_its_request(records):
    assert records["audit:nccl"].message == "TensorFlow was built without NCCL, which the NCCL dependency requests"


@needs_several_cores
def test_verify_names_variable_that_pins_threads(records):
    assert records["runtime:affinity"].status is Status.FAILED
    assert "Remedy: `unset OMP_PROC_BIND`" in records["runtime:affinity"].message


@needs_several_cores
def test_benchmark_on_busy_node_names_variable_that_pins_threads(tensorflow_2_4_python, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "MAX_EXTERNAL_LOAD", -1)
    monkeypatch.setattr(measure, "_create_cpu_baselines", lambda *_: [])  # each would import TensorFlow again
    profile = measure.BenchmarkProfile(workloads=("matmul",), process_count=1, samples_per_process=1, is_thorough=False)
    build = BuildInfo("2.4.0", python=str(tensorflow_2_4_python))
    run = measure.run_benchmark(build, {**os.environ, **PINNING_VARIABLES}, tmp_path, profile)
    (failure,) = run.failures
    assert failure.label == "//verify/speed:affinity"
    assert "OMP_PROC_BIND=true" in failure.message
