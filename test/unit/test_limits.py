import os

import pytest

from ebtf.host import limits

GB = 1 << 30
# Each layout is the content of /proc/self/cgroup and the end of a line of /proc/self/mountinfo.
CGROUP_V2 = ("0::/slurm/job/step", "/ {} rw - cgroup2 cgroup2 rw")
CGROUP_V1 = (
    "5:cpuset:/other\n4:cpu,cpuacct,memory,pids:/slurm/job",
    "/ {} rw shared:1 - cgroup cgroup rw,cpu,memory,pids",
)
CONTAINER = ("4:memory:/docker/abc", "/docker/abc {} rw - cgroup cgroup rw,memory")


@pytest.fixture
def configure_node(tmp_path, monkeypatch):
    """Return a function that sets the cgroups and Slurm variables of a fake node with 64 cores and 256 GB."""

    def write_configuration(layout=None, cgroup_files=(), **slurm_variables):
        files = {f"cgroup/{name}": text for name, text in dict(cgroup_files).items()}
        if layout:
            membership, mount = layout
            files["self/cgroup"] = membership
            files["self/mountinfo"] = "1 2 0:3 " + mount.format(tmp_path / "cgroup")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in slurm_variables.items()})

    monkeypatch.setattr(limits, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GB}.get)
    return write_configuration


@pytest.mark.parametrize(
    ("layout", "cgroup_files", "expected_cores", "expected_gb"),
    [
        (None, {}, 64, 256),
        (CGROUP_V2, {"slurm/job/step/memory.max": "max", "slurm/job/step/cpu.max": "max 100000"}, 64, 256),
        (CGROUP_V2, {"slurm/job/step/memory.max": 64 * GB, "slurm/job/memory.max": 32 * GB}, 64, 32),
        (CGROUP_V2, {"slurm/memory.high": 16 * GB, "slurm/job/cpu.max": "250000 100000"}, 3, 16),
        (CGROUP_V2, {"slurm/neighbour/memory.max": GB}, 64, 256),
        (CGROUP_V1, {"slurm/job/memory.limit_in_bytes": 8 * GB, "other/memory.limit_in_bytes": GB}, 64, 8),
        (CGROUP_V1, {"slurm/cpu.cfs_quota_us": 400000, "slurm/cpu.cfs_period_us": 100000}, 4, 256),
        (CGROUP_V1, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000, "memory.limit_in_bytes": 1 << 63}, 64, 256),
        (CONTAINER, {"memory.limit_in_bytes": 2 * GB}, 64, 2),
    ],
)
def test_lowest_limit_of_cgroup_and_its_ancestors_applies(
    configure_node, layout, cgroup_files, expected_cores, expected_gb
):
    configure_node(layout, cgroup_files)
    assert (limits.get_core_count(), limits.get_memory_limit_mb()) == (expected_cores, expected_gb * 1024)


@pytest.mark.parametrize(
    ("slurm_variables", "expected"),
    [
        ({"CPUS_ON_NODE": 8, "MEM_PER_NODE": 32768}, (8, 32768)),
        ({"CPUS_ON_NODE": 8, "MEM_PER_CPU": 1000}, (8, 8000)),
        ({"CPUS_ON_NODE": 128, "MEM_PER_NODE": 0}, (64, 262144)),
        ({"CPUS_ON_NODE": "", "MEM_PER_NODE": "lots"}, (64, 262144)),
    ],
)
def test_slurm_allocation_applies_without_cgroups(configure_node, slurm_variables, expected):
    configure_node(**slurm_variables)
    assert (limits.get_core_count(), limits.get_memory_limit_mb()) == expected


@pytest.mark.parametrize(
    ("parent_limit", "expected"), [({}, None), ({"slurm/pids.max": 512, "slurm/pids.current": 12}, 500)]
)
def test_available_thread_count_is_limit_minus_current_count(configure_node, monkeypatch, parent_limit, expected):
    monkeypatch.setattr(os, "getuid", lambda: 0)
    configure_node(CGROUP_V2, {"slurm/job/pids.max": "max", "slurm/job/pids.current": 12, **parent_limit})
    assert limits.get_available_thread_count() == expected


def test_core_count_follows_cpu_affinity():
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(original_affinity)])
    try:
        assert limits.get_core_count() == 1
    finally:
        os.sched_setaffinity(0, original_affinity)


def test_list_processes_includes_current_process():
    assert os.getpid() in [process.pid for process in limits.list_processes("cmdline")]


def test_list_processes_with_empty_proc_returns_empty_list(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.PROCFS_PATH", str(tmp_path))
    assert limits.list_processes("cmdline") == []
