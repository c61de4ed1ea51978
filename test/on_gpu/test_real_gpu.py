"""Tests with a real GPU, driver, nvidia-smi and nvcc, and a fake TensorFlow. CI has no GPU: `pytest test/on_gpu`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fakes
import pytest
from sites import make_unittest_source

from ebtf.compile import cuda
from ebtf.compile.context import BuildContext, Dependency
from ebtf.core.errors import EbtfError
from ebtf.core.records import Status
from ebtf.core.source import SourceTree
from ebtf.host.gpus import get_visible_gpus
from ebtf.preflight import check_cuda
from ebtf.suite.runner.gpu_slots import allocate_gpu_slots

DRIVER_SCRIPT = Path(__file__).with_name("driver.py")
DEVICE_LIB = """
import driver, types
def list_local_devices():
    return [types.SimpleNamespace(device_type="GPU") for _ in driver.list_device_uuids()]
"""
VISIBLE_DEVICES_TEMPLATES = [
    *("0", "", "-1", "0,-1", "-1,0", "0,99", "99,0", "0,0", "0,", ",0", " 0", "0 ", "00", "+0", "0abc", "0 1", "all"),
    *("NoDevFiles", "{uuid}", "{uuid:.8}", "GPU-", "{uuid},0", "0,{uuid}", "{uuid},{uuid}", "{upper}", " {uuid}"),
    *("-0", "0x0", "0, 0", "0,00", "0,-1,0", "0,{uuid},0", "{uuid},0,{uuid}", "{uuid},{uuid:.8}", "{uuid}, {uuid}"),
    *("{uuid} ", "{uuid}x", "{uuid:.8} ", "{uuid:.8}x", "{lower}", "{undashed}", "{uuid:.5}", "{uuid:.13}", "MIG-"),
]
# Allocate the whole memory limit for 20 seconds, and log the number of tests that are doing the same.
OP_BODY = """import driver
driver.allocate_memory(int(os.environ['TF_PER_DEVICE_MEMORY_LIMIT_MB']))
marker = '{root}/running/%d' % os.getpid()
os.mkdir(marker)
time.sleep(20)
open('{root}/running-counts', 'a').write('%d ' % len(os.listdir('{root}/running')))
os.rmdir(marker)"""
# In the first attempt, wait until other tests have allocated memory.
LARGE_MEMORY_BODY = """import driver
while 'TF_PER_DEVICE_MEMORY_LIMIT_MB' in os.environ and len(os.listdir('{root}/running')) < 3:
    time.sleep(1)
driver.allocate_memory({size_mb})"""
KERNEL_PROGRAM = "__global__ void k() {}\nint main() { k<<<1, 1>>>(); return cudaGetLastError() != cudaSuccess; }"


def query_driver_uuids(visible_devices):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": visible_devices}
    return subprocess.check_output([sys.executable, DRIVER_SCRIPT], env=env).split()


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return get_visible_gpus()[0]


@pytest.mark.parametrize("template", VISIBLE_DEVICES_TEMPLATES)
def test_get_visible_gpus_parses_device_list_like_the_driver(gpu, monkeypatch, template):
    visible_devices = template.format(
        uuid=gpu.id, upper=gpu.id.upper(), lower=gpu.id.lower(), undashed="GPU-" + gpu.id[4:].replace("-", "")
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    actual_uuids = [uuid for visible_gpu in get_visible_gpus() for uuid in query_driver_uuids(visible_gpu.id)]
    assert actual_uuids == query_driver_uuids(visible_devices)


def test_gpu_runs_one_test_per_slot_and_reruns_out_of_memory_test_unshared(gpu, tmp_path):
    slot_count = len(allocate_gpu_slots([gpu], 1000, "2.4.0"))
    installation = fakes.FakeInstallation(tmp_path)
    shutil.copy(DRIVER_SCRIPT, installation.package_directory.parent)
    fakes.write_file(installation.package_directory / "python/client/device_lib.py", DEVICE_LIB)
    (tmp_path / "running").mkdir()
    bodies = {f"op{index}_test": OP_BODY.format(root=tmp_path) for index in range(2 * slot_count)}
    bodies["killed_test"] = "import driver\ndriver.allocate_memory(2048)\nos.kill(os.getpid(), 9)"
    bodies["large_memory_test"] = LARGE_MEMORY_BODY.format(root=tmp_path, size_mb=gpu.memory_mb - 3000)
    for name, body in bodies.items():
        installation.add_test(name, make_unittest_source(a=body), "gpu")
    installation.add_test("cpu_test", make_unittest_source(a="import driver\nassert not driver.list_device_uuids()"))
    installation.save_suite()

    _, records = installation.run_tests("--jobs", 2 * slot_count, CUDA_VISIBLE_DEVICES=gpu.id)
    assert max(map(int, (tmp_path / "running-counts").read_text().split())) == slot_count
    other_statuses = {name: record.status for name, record in records.items() if record.status is not Status.PASSED}
    assert other_statuses == {"killed_test": Status.FAILED, "large_memory_test": Status.FLAKY}


def create_context(directory, cuda_dependency, **env):
    (directory / "tensorflow").mkdir()
    (directory / "configure.py").write_text("# (sm|compute)")
    return BuildContext(
        source=SourceTree(directory),
        version="2.4.0",
        env={**os.environ, **env},
        builddir=directory,
        installdir=directory,
        dependencies={"CUDA": cuda_dependency},
    )


@pytest.fixture
def context(gpu, tmp_path):
    toolkit_root = Path(shutil.which("nvcc")).resolve().parents[1]
    return create_context(tmp_path, Dependency("CUDA", "", toolkit_root))


def can_run_kernel(context, capability):
    """Compile a kernel for `capability`, and return whether the GPU runs it."""
    source_path = context.builddir / "kernel.cu"
    source_path.write_text(KERNEL_PROGRAM)
    program_path = context.builddir / "kernel"
    target = f"arch=compute_{capability.code},code=sm_{capability.code}"
    exit_code, output = cuda.run_nvcc(context, "-gencode", target, source_path, "-o", program_path)
    assert exit_code == 0, output
    return subprocess.call([program_path]) == 0


def test_default_capability_is_that_of_the_gpu(gpu, context):
    assert cuda.select_capabilities(context) == [gpu.capability]


def test_host_compiler_check_accepts_working_nvcc(context):
    assert list(check_cuda.check_host_compiler(context)) == []


def test_capability_check_accepts_exactly_the_capabilities_that_the_gpu_runs(context):
    capabilities = cuda._list_supported_capabilities(context)
    assert capabilities
    for capability in capabilities:
        context.capabilities = [str(capability)]
        findings = list(check_cuda.check_compute_capabilities(context))
        assert can_run_kernel(context, capability) == (not findings), capability


def test_capability_that_nvcc_does_not_support_is_rejected(context):
    context.capabilities = ["9.9"]
    with pytest.raises(EbtfError, match=r"cannot compile for 9\.9"):
        cuda.select_capabilities(context)


def get_fatal_driver_findings(directory, toolkit_version, **env):
    context = create_context(directory, Dependency("CUDA", toolkit_version, directory), **env)
    return [finding for finding in check_cuda.check_gpu_driver(context) if finding.fatal]


@pytest.mark.usefixtures("gpu")
def test_driver_check_accepts_older_toolkit(tmp_path):
    assert get_fatal_driver_findings(tmp_path, "11.1") == []


@pytest.mark.usefixtures("gpu")
def test_driver_check_rejects_toolkit_newer_than_driver(tmp_path):
    (finding,) = get_fatal_driver_findings(tmp_path, "99.0")
    assert "cannot run code built with CUDA 99.0" in finding.cause


@pytest.mark.usefixtures("gpu")
def test_driver_check_reports_driver_error(tmp_path):
    (finding,) = get_fatal_driver_findings(tmp_path, "11.1", CUDA_VISIBLE_DEVICES="")
    assert "CUDA_ERROR_NO_DEVICE" in finding.cause
