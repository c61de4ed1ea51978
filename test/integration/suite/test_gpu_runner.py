"""GPU tests share the job's GPUs. Real Bazel, fake TensorFlow and fake GPUs."""

import os
from collections import Counter

import fakes
import pytest
from sites import make_unittest_source

from ebtf.core.records import Status

pytestmark = pytest.mark.xdist_group("gpu-runner")
OP_TESTS = [f"op{index}_test" for index in range(6)]
# Wait until all four slots (two on each GPU) have been occupied, and log the GPUs of the tests that are running.
OP_BODY = """marker = '{root}/running/%s.%d' % (os.environ['CUDA_VISIBLE_DEVICES'], os.getpid())
os.mkdir(marker)
deadline = time.monotonic() + 60
while True:
    running = os.listdir('{root}/running')
    if len(running) >= 4 or os.path.exists('{root}/snapshots') or time.monotonic() > deadline:
        break
    time.sleep(0.05)
with open('{root}/snapshots', 'a') as stream:
    stream.write(' '.join(name.partition('.')[0] for name in running) + '\\n')
os.rmdir(marker)"""


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    root = tmp_path_factory.mktemp("gpu")
    (root / "running").mkdir()
    installation = fakes.FakeInstallation(root)
    for name in OP_TESTS:
        installation.add_test(name, make_unittest_source(a=OP_BODY.format(root=root)), "gpu")
    installation.add_test("killed_test", make_unittest_source(a="os.kill(os.getpid(), 9)"), "gpu")
    body = "assert 'TF_PER_DEVICE_MEMORY_LIMIT_MB' not in os.environ, 'CUDA_ERROR_OUT_OF_MEMORY'"
    installation.add_test("large_memory_test", make_unittest_source(a=body), "gpu")
    installation.save_suite("--run_under=//tensorflow/tools/ci_build/gpu_build:parallel_gpu_execute")
    bin_directory = fakes.create_nvidia_smi(root / "bin", [7000] * 4)
    installation.env.update(PATH=f"{bin_directory}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="2,3")
    return installation


@pytest.fixture(scope="module")
def records(installation):
    _, records = installation.run_tests("--jobs", "8")
    return records


def test_concurrent_tests_fill_exactly_the_slots_of_visible_gpus(installation, records):
    peak_counts = Counter()
    for snapshot in (installation.root / "snapshots").read_text().splitlines():
        peak_counts |= Counter(snapshot.split())
    assert peak_counts == {"2": 2, "3": 2}
    assert {records[name].status for name in OP_TESTS} == {Status.PASSED}


def test_killed_test_fails(records):
    assert records["killed_test"].status is Status.FAILED
    assert "SIGKILL" in records["killed_test"].message


def test_out_of_memory_failure_is_rerun_on_unshared_gpu_without_limit(records):
    assert records["large_memory_test"].status is Status.FLAKY


@pytest.mark.parametrize(
    ("env", "expected_message"),
    [
        ({"FAKE_NO_GPU_DETECTED": 1}, "the installed TensorFlow does not detect it"),
        ({"CUDA_VISIBLE_DEVICES": 9}, "CUDA_VISIBLE_DEVICES"),
    ],
    ids=["undetected-by-tensorflow", "unknown-to-nvidia-smi"],
)
def test_unusable_gpu_fails_the_run_without_running_tests(installation, env, expected_message):
    result, records = installation.run_tests(**env)
    assert result.returncode == 1
    assert {record.status for record in records.values()} == {Status.NOT_RUN}
    assert expected_message in records["op0_test"].message
