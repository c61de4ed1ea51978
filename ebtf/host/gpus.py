"""Detecting the GPUs that are allocated to this job."""

import os
import re
import shutil
from dataclasses import KW_ONLY, dataclass, replace
from itertools import takewhile

from ebtf.core.versions import VersionString
from ebtf.util.process import CommandTimeoutError, run_command
from ebtf.util.serialization import json_keys

NVIDIA_SMI_TIMEOUT = 60  # seconds
UUID_PREFIXES = ("GPU-", "MIG-")


@json_keys(id="id", name="name", memory_mb="memory_mb", capability="capability", is_exclusive="exclusive")
@dataclass(frozen=True)
class Gpu:
    """A physical GPU, or one MIG instance of it."""

    id: str  # a value for CUDA_VISIBLE_DEVICES that selects only this device
    _: KW_ONLY
    name: str = ""
    memory_mb: int = 0
    capability: VersionString = ""
    is_exclusive: bool = False  # its compute mode allows only one process


def get_visible_gpus() -> list[Gpu]:
    """Return the GPUs that this job may use, interpreting CUDA_VISIBLE_DEVICES as CUDA does."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None and "SLURM_JOB_ID" in os.environ:
        return []  # any GPU on this node may belong to another job
    physical_gpus, mig_instances = _detect_gpus()
    if visible_devices is None:
        devices = []
        for physical_gpu in physical_gpus:
            devices += mig_instances.get(physical_gpu.id) or [physical_gpu]
        return devices
    all_instances = [instance for instances in mig_instances.values() for instance in instances]
    gpus_by_uuid: dict[str, Gpu] = {}
    for device_id in _parse_device_list(visible_devices):
        gpu = _resolve_device_id(device_id, physical_gpus, all_instances)
        if not gpu:
            break  # CUDA also ignores everything from the first invalid entry on
        if gpu.id in gpus_by_uuid:
            return []  # the driver reports no device if one is listed twice
        gpus_by_uuid[gpu.id] = replace(gpu, id=device_id)
    return list(gpus_by_uuid.values())


def get_missing_gpu_reason() -> str:
    """Return why an empty `get_visible_gpus()` is an error, or "" if no GPU is allocated to the job."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        has_allocation = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_GPUS_ON_NODE", "").strip("0")
        if has_allocation:
            return "Slurm allocated a GPU to this job, but did not say which. Set CUDA_VISIBLE_DEVICES."
        return ""
    has_driver = shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")
    if has_driver and re.match(r"\s*(\+?\d|GPU-|MIG-)", visible_devices, re.IGNORECASE):
        return (
            f"CUDA_VISIBLE_DEVICES is {visible_devices!r}, which selects no device. List devices that `nvidia-smi -L` "
            "shows, each once and without spaces, or set it to an empty string."
        )
    return ""


def _parse_device_list(visible_devices: str) -> list[str]:
    """Return the device IDs in `visible_devices`, which are all UUID prefixes or all indices, like the first one.

    As in the CUDA driver, an index is the number at the start of an entry, and an entry without one ends the list.
    """
    entries = visible_devices.split(",")
    if visible_devices.startswith(UUID_PREFIXES):
        return list(takewhile(lambda entry: entry.startswith(UUID_PREFIXES), entries))
    indices = []
    for entry in entries:
        match = re.match(r"\s*\+?([0-9]+)", entry)
        if not match:
            break
        indices.append(match[1])
    return indices


def _resolve_device_id(device_id: str, physical_gpus: list[Gpu], mig_instances: list[Gpu]) -> Gpu | None:
    """Return the entry of `physical_gpus` or `mig_instances` that `device_id`, an index or a UUID prefix, selects."""
    if device_id.isdecimal():
        index = int(device_id)
        if index >= len(physical_gpus):
            return None
        # CUDA orders GPUs by speed and nvidia-smi by PCI bus, so on a mixed node assume the most restrictive one.
        min_memory_mb = min(gpu.memory_mb for gpu in physical_gpus)
        is_exclusive = any(gpu.is_exclusive for gpu in physical_gpus)
        return replace(physical_gpus[index], memory_mb=min_memory_mb, is_exclusive=is_exclusive)
    matches = [gpu for gpu in physical_gpus + mig_instances if gpu.id.lower().startswith(device_id.lower())]
    return matches[0] if len(matches) == 1 else None


def _detect_gpus() -> tuple[list[Gpu], dict[str, list[Gpu]]]:
    """Return the physical GPUs, and `{GPU UUID: MIG instances}`. Each `Gpu.id` is a UUID."""
    gpus_by_uuid = _query_physical_gpus()
    mig_instances = _query_mig_instances(gpus_by_uuid) if gpus_by_uuid else {}
    # A process that selects a partitioned GPU gets only one of its instances.
    for uuid, instances in mig_instances.items():
        min_memory_mb = min(instance.memory_mb for instance in instances)
        gpus_by_uuid[uuid] = replace(gpus_by_uuid[uuid], memory_mb=min_memory_mb)
    return list(gpus_by_uuid.values()), mig_instances


def _query_physical_gpus() -> dict[str, Gpu]:
    """Return `{UUID: GPU}` for the physical GPUs that nvidia-smi lists."""
    format_option = "--format=csv,noheader,nounits"
    query_option = "--query-gpu=uuid,name,memory.total,compute_mode"
    rows = _run_nvidia_smi(format_option, f"{query_option},compute_cap")
    if not rows:  # drivers before 510 do not support compute_cap
        rows = _run_nvidia_smi(format_option, query_option)
    gpus_by_uuid = {}
    for row in rows:
        if not row.startswith("GPU-"):
            continue
        uuid, name, memory, compute_mode, *capability = row.split(", ")
        gpus_by_uuid[uuid] = Gpu(
            uuid,
            name=name,
            memory_mb=int(memory) if memory.isdecimal() else 0,
            capability="".join(capability),
            is_exclusive=compute_mode.startswith("Exclusive"),
        )
    return gpus_by_uuid


def _query_mig_instances(gpus_by_uuid: dict[str, Gpu]) -> dict[str, list[Gpu]]:
    """Return `{GPU UUID: MIG instances}` for the partitioned GPUs in `gpus_by_uuid`."""
    mig_instances: dict[str, list[Gpu]] = {}
    parent_gpu = Gpu("")
    for line in _run_nvidia_smi("-L"):
        if match := re.search(r"^GPU .*UUID: (GPU-[^)]+)", line):
            parent_gpu = gpus_by_uuid[match[1]]
        elif match := re.search(r"MIG .*?(\d+)gb.*UUID: (MIG-[^)]+)", line):
            instance = replace(parent_gpu, id=match[2], memory_mb=int(match[1]) * 1000)
            mig_instances.setdefault(parent_gpu.id, []).append(instance)
    return mig_instances


def _run_nvidia_smi(*arguments: str) -> list[str]:
    """Return the output lines of nvidia-smi with `arguments`, or [] if it is missing, fails or times out."""
    try:
        result = run_command(["nvidia-smi", *arguments], timeout=NVIDIA_SMI_TIMEOUT)
    except OSError, CommandTimeoutError:
        return []
    return [] if result.returncode else result.stdout.splitlines()
