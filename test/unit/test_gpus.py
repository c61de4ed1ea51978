"""GPU detection and slot allocation, with a fake nvidia-smi."""

import fakes
import pytest

from ebtf.host.gpus import Gpu, get_missing_gpu_reason, get_visible_gpus
from ebtf.suite.runner.gpu_slots import allocate_gpu_slots, create_gpu_options

FAKE_GPU_NAME = "Fake GPU"
MIG_UUIDS = ["MIG-aa", "MIG-GPU-0a0b/2/0"]


@pytest.fixture
def detect_gpus(tmp_path, monkeypatch):
    """Return a function that detects the GPUs of a fake node. A `visible_devices` of None unsets the variable."""

    def detect_fake_gpus(visible_devices, memory_sizes_mb=(16000,) * 4, is_slurm_job=False, **driver_options):
        monkeypatch.setenv("PATH", str(fakes.create_nvidia_smi(tmp_path, memory_sizes_mb, **driver_options)))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("SLURM_JOB_ID", raising=False)
        if visible_devices is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
        if is_slurm_job:
            monkeypatch.setenv("SLURM_JOB_ID", "7")
        return get_visible_gpus()

    return detect_fake_gpus


def list_ids(gpus):
    return [gpu.id for gpu in gpus]


@pytest.mark.parametrize(
    ("visible_devices", "expected_ids"),
    [
        (None, ["GPU-0a0b", "GPU-1a1b", "GPU-2a2b", "GPU-3a3b"]),
        ("2,3", ["2", "3"]),
        ("3, 1", ["3", "1"]),
        ("+1,2abc,3 0", ["1", "2", "3"]),
        ("1,1", []),
        ("1,-1,1", ["1"]),
        ("0,GPU-1a1b", ["0"]),
        ("GPU-1a1b,0", ["GPU-1a1b"]),
        ("GPU-1a1b,GPU-1", []),
        ("GPU-1A1B", ["GPU-1A1B"]),
        (" GPU-1a1b", []),
        ("0,2,-1,1", ["0", "2"]),
        ("0,7,1", ["0"]),
        ("GPU-2a2b,GPU-1", ["GPU-2a2b", "GPU-1"]),
        ("GPU-", []),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_visible_gpus_follow_cuda_visible_devices(detect_gpus, visible_devices, expected_ids):
    assert list_ids(detect_gpus(visible_devices)) == expected_ids


def test_partitioned_gpu_is_replaced_by_its_mig_instances(detect_gpus):
    assert list_ids(detect_gpus(None, [80000, 80000], mig_uuids=MIG_UUIDS)) == [*MIG_UUIDS, "GPU-1a1b"]


def test_mig_instance_has_own_memory_and_capability_of_its_gpu(detect_gpus):
    (gpu,) = detect_gpus(MIG_UUIDS[1], [80000], mig_uuids=MIG_UUIDS)
    assert gpu == Gpu(MIG_UUIDS[1], name=FAKE_GPU_NAME, memory_mb=10000, capability="8.0")


def test_partitioned_gpu_selected_by_index_has_memory_of_one_instance(detect_gpus):
    assert detect_gpus("0", [80000], mig_uuids=["MIG-aa"])[0].memory_mb == 10000


def test_slurm_job_without_gpu_allocation_has_no_gpus(detect_gpus):
    assert detect_gpus(None, is_slurm_job=True) == []


def test_driver_without_capability_query_still_lists_gpus(detect_gpus):
    assert detect_gpus("0", reports_capability=False) == [Gpu("0", name=FAKE_GPU_NAME, memory_mb=16000)]


@pytest.mark.parametrize(
    ("visible_devices", "expected_reason"),
    [
        *((value, f"is '{value}', which selects no") for value in ("7", "MIG-x", "0,0", " GPU-0a0b")),
        (None, "Slurm allocated a GPU"),
    ],
)
def test_allocated_gpu_that_is_not_found_is_error(detect_gpus, monkeypatch, visible_devices, expected_reason):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    assert detect_gpus(visible_devices, is_slurm_job=True) == []
    assert expected_reason in get_missing_gpu_reason()


@pytest.mark.parametrize("visible_devices", ["", "-1"])
def test_explicitly_hidden_gpus_are_no_error(detect_gpus, monkeypatch, visible_devices):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    assert detect_gpus(visible_devices, is_slurm_job=True) == []
    assert get_missing_gpu_reason() == ""


def test_gpu_in_exclusive_mode_has_one_slot(detect_gpus):
    gpus = detect_gpus("0,1", compute_mode="Exclusive_Process")
    assert list_ids(allocate_gpu_slots(gpus, 8, "2.4.0")) == ["0", "1"]


def test_slurm_gpu_shard_has_one_slot_with_memory_limit(detect_gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_SHARDS_ON_NODE", "1")
    slots = allocate_gpu_slots(detect_gpus("0", [80000]), 8, "2.4.0")
    assert len(slots) == 1
    assert "--test_env=TF_PER_DEVICE_MEMORY_LIMIT_MB=2048" in create_gpu_options(slots, tmp_path, [])


def test_tensorflow_without_memory_limit_has_one_slot_per_gpu(detect_gpus):
    assert len(allocate_gpu_slots(detect_gpus("0"), 8, "1.11.0")) == 1


@pytest.mark.parametrize(("job_count", "expected_ids"), [(64, ["big", "small", "big", "big"]), (2, ["big", "small"])])
def test_slots_are_limited_by_memory_and_spread_over_gpus(job_count, expected_ids):
    gpus = [Gpu("big", memory_mb=10000), Gpu("small", memory_mb=2000)]
    assert list_ids(allocate_gpu_slots(gpus, job_count, "2.4.0")) == expected_ids


@pytest.mark.parametrize(
    ("run_under", "expected_suffix"), [("//a:parallel_gpu_execute", "gpu_slot.sh"), ("nice -5", ".sh nice -5")]
)
def test_slot_script_replaces_tensorflow_wrapper_and_wraps_site_wrapper(tmp_path, run_under, expected_suffix):
    options = create_gpu_options([Gpu("0")], tmp_path, [f"--run_under={run_under}"])
    (run_under_option,) = [option for option in options if "run_under" in option]
    assert run_under_option.endswith(expected_suffix)


def test_slot_directory_is_private(tmp_path):
    create_gpu_options([Gpu("0")], tmp_path, [])
    assert next(tmp_path.iterdir()).stat().st_mode & 0o77 == 0
