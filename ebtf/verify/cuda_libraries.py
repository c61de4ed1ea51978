"""Check that a CUDA build can load the CUDA libraries.

TensorFlow loads them only when it detects a GPU, so no other check covers them on a node without one.
"""

import mmap
import re
from collections.abc import Mapping
from pathlib import Path

from ebtf.core.probe import IMPORT_TIMEOUT
from ebtf.core.records import Status
from ebtf.core.results import BuildInfo
from ebtf.core.versions import parse_version
from ebtf.core.worker_process import describe_exit_code, run_worker
from ebtf.verify.elf import SharedLibrary

# The version in each library's soname, by the first CUDA version that uses it.
SONAME_VERSIONS = {
    (10, 1): {"cudart": "10.1", "cublas": "10", "cufft": "10", "cusolver": "10", "cusparse": "10"},
    (10, 2): {"cudart": "10.2", "cublas": "10", "cufft": "10", "cusolver": "10", "cusparse": "10"},
    (11, 0): {"cudart": "11.0", "cublas": "11", "cufft": "10", "cusolver": "10", "cusparse": "11"},
    (11, 1): {"cudart": "11.0", "cublas": "11", "cufft": "10", "cusolver": "11", "cusparse": "11"},
    (12, 0): {"cudart": "12", "cublas": "12", "cufft": "11", "cusolver": "11", "cusparse": "12"},
}
NCCL_FUNCTION = b"ncclAllReduce"
STATIC_NCCL_MARKER = b"NCCL_SOCKET_IFNAME"  # NCCL contains it, but TensorFlow's stub with the same functions does not


def check_cuda_libraries(
    build: BuildInfo, libraries: list[SharedLibrary], env: Mapping[str, str]
) -> tuple[Status, str]:
    """Load each CUDA library that `build` requires in its Python, and return the status and the message.

    The search path is the one that TensorFlow's `libraries` have in `env`. No GPU driver is required.
    """
    versions = _read_cuda_versions(build, env)
    if not parse_version(versions["cuda"]):
        return Status.SKIPPED, "the CUDA version of this build is unknown"
    sonames = _list_sonames(build, libraries, versions)
    probe_env = {**env, "LD_LIBRARY_PATH": _get_library_search_path(libraries, env)}
    probe_env.pop("LIBRARY_PATH", None)  # EasyBuild can patch ctypes to search it, but TensorFlow's dlopen does not
    arguments = {"names": sonames, "fallbacks": {name: "libcupti.so" for name in sonames if "cupti" in name}}
    probe = run_worker(build.python, "probes.open_libraries", arguments, env=probe_env, timeout=IMPORT_TIMEOUT)
    loader_errors = probe.error or "; ".join(probe.value)
    if probe.exit_code and not loader_errors:
        loader_errors = f"the process {describe_exit_code(probe.exit_code)}"
    if not loader_errors:
        return Status.PASSED, f"loads {', '.join(sonames)}"
    is_gpu_usable = probe.value and all(re.search("libcupti|libnccl", message) for message in probe.value)
    consequence = "could not use the profiler or NCCL" if is_gpu_usable else "would not use their GPUs"
    return Status.FAILED, f"CUDA libraries cannot be loaded, so jobs {consequence}: {loader_errors}"


def _list_sonames(build: BuildInfo, libraries: list[SharedLibrary], versions: Mapping[str, str]) -> list[str]:
    """Return the sonames that the `libraries` of `build` load on demand, given `versions` of `_read_cuda_versions`."""
    sonames = {}
    for soname in get_required_sonames(versions["cuda"], versions["cudnn"]):
        sonames[soname.removeprefix("lib").partition(".")[0]] = soname
    for name in SONAME_VERSIONS[12, 0]:
        if name in versions:
            sonames[name] = f"lib{name}.so.{versions[name]}"
    cuda_version = parse_version(versions["cuda"])
    default_cupti_version = ".".join(map(str, cuda_version[: 1 if cuda_version >= (12,) else 2]))
    sonames["cupti"] = f"libcupti.so.{versions.get('cupti', default_cupti_version)}"
    # The installed headers are the same for a static and a dynamic NCCL.
    uses_nccl = "nccl" in build.features or ("nccl" in versions and _contains_bytes(libraries, NCCL_FUNCTION))
    if uses_nccl and not _contains_bytes(libraries, STATIC_NCCL_MARKER):
        sonames["nccl"] = "libnccl.so.2"
    return list(sonames.values())


def _contains_bytes(libraries: list[SharedLibrary], marker: bytes) -> bool:
    """Return whether the file of any of `libraries` contains `marker`."""
    for library in libraries:
        with library.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(marker) >= 0:
                return True
    return False


def get_required_sonames(cuda_version: str, cudnn_version: str) -> list[str]:
    """Return the sonames that TensorFlow loads if built with `cuda_version` and `cudnn_version` ("" if unknown)."""
    major, minor = (*parse_version(cuda_version), 0)[:2]
    oldest_listed = min(SONAME_VERSIONS)
    newest_listed_major = max(SONAME_VERSIONS)[0]
    if (major, minor) < oldest_listed:
        soname_versions = dict.fromkeys(SONAME_VERSIONS[oldest_listed], f"{major}.{minor}")
    elif major > newest_listed_major:
        soname_versions = dict.fromkeys(("cudart", "cublas"), str(major))
    else:
        closest_listed = max(version for version in SONAME_VERSIONS if version <= (major, minor))
        soname_versions = SONAME_VERSIONS[closest_listed]
    sonames = [f"lib{name}.so.{version}" for name, version in soname_versions.items()]
    if cudnn_components := parse_version(cudnn_version):
        sonames.append(f"libcudnn.so.{cudnn_components[0]}")
    return sonames


def _get_library_search_path(libraries: list[SharedLibrary], env: Mapping[str, str]) -> str:
    """Return the LD_LIBRARY_PATH of `env`, followed by the RUNPATH of those `libraries` that load CUDA."""
    framework_libraries = [library for library in libraries if library.path.name.startswith("libtensorflow_framework")]
    loading_libraries = framework_libraries or libraries[:1]
    # Bazel repeats a RUNPATH entry for each dependency, and Linux limits an environment variable to 128 KiB.
    unique_run_paths = dict.fromkeys(path for library in loading_libraries for path in library.run_paths)
    return ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), *unique_run_paths]))


def _read_cuda_versions(build: BuildInfo, env: Mapping[str, str]) -> dict[str, str]:
    """Return the versions that `build` uses in `env`, under "cuda", "cudnn" and the name of any other known library.

    From TensorFlow 2.22 on, only the installed headers have them. Except for "cuda", a header has the soname's version.
    """

    def read_files(pattern: str) -> str:
        return "".join(path.read_text(errors="replace") for path in Path(build.location).glob(f"tensorflow*/{pattern}"))

    header_text = read_files("include/third_party/gpus/cuda/cuda_config.h")
    header_text += read_files("include/external/*nccl*/nccl_config.h")
    definitions = re.findall(r'#define TF_(\w+)_VERSION "([\d.]+)"', header_text)
    build_info_text = read_files("python/platform/build_info.py")
    recorded_versions = re.findall(r"'(cuda|cudnn)_version'[:,] '([\d.]+)'", build_info_text)
    return {
        "cuda": build.cuda,
        "cudnn": env.get("EBVERSIONCUDNN", ""),
        **{name.lower(): version for name, version in definitions},
        **dict(recorded_versions),
    }
