"""Preflight checks for the CUDA toolkit, its libraries and the GPU driver."""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ebtf.compile import cuda
from ebtf.compile.context import BuildContext, Finding
from ebtf.compile.cuda import CAPABILITIES_REMEDY, Capability
from ebtf.core.errors import EbtfError
from ebtf.core.versions import parse_version
from ebtf.core.worker_process import run_worker
from ebtf.host import gpus

DRIVER_QUERY_TIMEOUT = 300  # seconds
# For each module, a header that it must contain. TensorFlow's variables use the module name in upper case.
LIBRARY_HEADERS = {"cuDNN": "cudnn.h", "NCCL": "nccl.h", "TensorRT": "NvInfer.h"}
INCLUDE_DIRECTORIES = ("", "include", "include/cuda", "include/*-linux-gnu")
CUPTI_DIRECTORIES = ("extras/CUPTI/include", "include/cuda/CUPTI", "local/cuda/extras/CUPTI/include")
LIBDEVICE_DIRECTORIES = ("nvvm/libdevice", "share/cuda", "lib/nvidia-cuda-toolkit/libdevice")
# For each module, the stem of TensorFlow's stub files, which are named STEM_MAJOR_MINOR.inc.
STUB_STEMS = {"CUDA": "cuda_runtime", "cuDNN": "cudnn"}
STUB_DIRECTORIES = (
    "tensorflow/stream_executor/cuda",
    "tensorflow/tsl/cuda",
    "tensorflow/compiler/xla/stream_executor/cuda",
)
FIND_CUDA_CONFIG_SCRIPT = "third_party/gpus/find_cuda_config.py"
# Variables that make TensorFlow search other directories, or for other versions, than those of the modules.
CUDA_OVERRIDE_VARIABLE = re.compile(r"(TF_CUDA_PATHS|_INSTALL_PATH|CUDA_TOOLKIT_PATH|LOCAL_\w+_PATH|TF_\w+_VERSION)=")
MAX_OUTPUT_LENGTH = 400


def check_compute_capabilities(context: BuildContext) -> Iterator[Finding]:
    """Yield a fatal finding if the compute capabilities of `context` cannot be built, and warn about doubtful ones."""
    check_name = "compute capabilities"
    try:
        capabilities = [Capability.parse(text) for text in cuda.select_capabilities(context)]
    except EbtfError as error:
        yield Finding(check_name, str(error), f"{CAPABILITIES_REMEDY}; or use another CUDA version.")
        return
    if not capabilities:
        return
    capability_list = ", ".join(map(str, capabilities))
    if not cuda.parse_requested_capabilities(context):
        cause = f"No compute capability is configured, so the build is for {capability_list}."
        yield Finding(check_name, cause, f"{CAPABILITIES_REMEDY}.", fatal=False)
    if "CUDA_COMPUTE_CAPABILITIES=" in context.shell_prefix:
        cause = f"preconfigopts or prebuildopts overrides {capability_list} with a value that is not checked."
        remedy = f"{CAPABILITIES_REMEDY}, and remove the variable from preconfigopts and prebuildopts."
        yield Finding(check_name, cause, remedy, fatal=False)

    highest_capability = capabilities[-1]
    for gpu_capability in cuda.detect_gpu_capabilities():
        if any(_is_binary_compatible(capability, gpu_capability) for capability in capabilities):
            continue
        if gpu_capability > highest_capability and not highest_capability.suffix:
            consequence = "TensorFlow must compile PTX at start-up, which probably exceeds the verification timeout"
        else:
            consequence = "TensorFlow and its GPU tests will fail with 'device kernel image is invalid'"
        cause = (
            f"The build is for {capability_list}, but this node has a GPU with compute capability {gpu_capability}. "
            f"On that GPU, {consequence}."
        )
        remedy = (
            f"Add {gpu_capability} to the compute capabilities, or hide the GPU with an empty CUDA_VISIBLE_DEVICES."
        )
        yield Finding(check_name, cause, remedy, fatal=False)


def check_gpu_driver(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding if the CUDA toolkit of `context` cannot use the GPUs of this job.

    Without this check, the problem would appear only after compilation, in the verification and the tests.
    """
    if not context.get_dependency_root("CUDA"):
        return
    remedy = "Use another node, or hide the GPUs with an empty CUDA_VISIBLE_DEVICES and run `ebtf test` later."
    if not gpus.get_visible_gpus():
        if reason := gpus.get_missing_gpu_reason():
            yield Finding("GPU", reason, remedy, fatal=context.verify_installation)
        return
    # Isolated, because PYTHONPATH in the build environment is for another Python.
    probe = run_worker(
        sys.executable, "probes.cuda_driver", {}, env=context.env, timeout=DRIVER_QUERY_TIMEOUT, isolated=True
    )
    driver_error = probe.error or probe.value["error"]
    toolkit_version = context.dependencies["CUDA"].version
    if driver_error:
        cause = f"CUDA cannot use the GPU of this job: {_shorten_output(driver_error)}"
        is_driver_error = driver_error.startswith("CUDA_ERROR")
        yield Finding("GPU", cause, remedy, fatal=context.verify_installation and is_driver_error)
    elif parse_version(probe.value["cuda_version"])[:1] < parse_version(toolkit_version)[:1]:
        cause = (
            f"The NVIDIA driver on this node supports CUDA {probe.value['cuda_version']}, "
            f"and cannot run code built with CUDA {toolkit_version}."
        )
        yield Finding("GPU", cause, remedy, fatal=context.verify_installation)


def check_host_compiler(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding if nvcc does not accept `context.cc` as its host compiler."""
    if not context.get_dependency_root("CUDA") or _is_compiler_check_disabled(context):
        return
    try:
        exit_code, output = cuda.run_nvcc(
            context, "-E", "-ccbin", context.cc, "-x", "cu", "/dev/null", "-o", "/dev/null"
        )
    except EbtfError:
        return  # `check_compute_capabilities` reports an nvcc that does not start
    if not exit_code:
        return
    toolkit = f"CUDA {context.dependencies['CUDA'].version}"
    if rejection := re.search(r"(?i)unsupported \w+ (version|configuration)![^!\n]*!?", output):
        cause = f"{toolkit} rejects {context.cc}: {rejection[0]}"
        yield Finding("host compiler", cause, "Use an older compiler or a newer CUDA.")
    else:
        cause = f"nvcc of {toolkit} cannot preprocess an empty file with {context.cc}: {_shorten_output(output)}"
        yield Finding("host compiler", cause, "Check the CUDA and compiler modules.", fatal=False)


def check_cuda_files(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding for each file that TensorFlow requires and the CUDA modules of `context` lack."""
    cuda_root = context.get_dependency_root("CUDA")
    if not cuda_root:
        return
    findings: list[Finding] = []
    if not cuda.is_hermetic(context.source):  # otherwise `check_local_paths` applies
        findings += [*_check_libdevice(context, cuda_root), *_check_library_headers(context)]
        findings = findings or _run_find_cuda_config(context, cuda_root) or list(_check_cupti(cuda_root))
    has_overrides = CUDA_OVERRIDE_VARIABLE.search(context.shell_prefix)
    for finding in findings:
        yield replace(finding, fatal=False) if has_overrides else finding
    if not context.get_dependency_root("cuDNN"):
        cause = "A build with CUDA requires cuDNN, but no cuDNN module is loaded."
        yield Finding("cuDNN", cause, "Add cuDNN to the dependencies.")


def check_cuda_versions(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding if the CUDA or cuDNN of `context` is too new for its TensorFlow version.

    Up to 2.14, TensorFlow contains stubs that declare these APIs. They conflict with a later major version's headers.
    """
    if not context.get_dependency_root("CUDA"):
        return
    for module_name, stem in STUB_STEMS.items():
        stub_versions = list_stub_major_versions(context.source.root, stem)
        if not stub_versions or not context.get_dependency_root(module_name):
            continue
        max_major_version = max(stub_versions)
        version = context.dependencies[module_name].version
        if parse_version(version)[:1] > (max_major_version,):
            cause = (
                f"TensorFlow {context.version} supports {module_name} up to {max_major_version}.x, "
                f"and does not compile with {version}."
            )
            remedy = f"Use {module_name} {max_major_version}.x or older, or build a later TensorFlow version."
            yield Finding(module_name, cause, remedy)


def list_stub_major_versions(source_root: Path, stem: str) -> list[int]:
    """Return the major versions of the stub files under `source_root` whose names start with `stem`."""
    major_versions = []
    for directory in STUB_DIRECTORIES:
        for path in source_root.glob(f"{directory}/{stem}_[0-9]*.inc"):
            major_version = path.stem.removeprefix(f"{stem}_").partition("_")[0]
            major_versions.append(int(major_version))
    return major_versions


def _is_binary_compatible(code_capability: Capability, gpu_capability: Capability) -> bool:
    """Return whether machine code for `code_capability` runs on a GPU with `gpu_capability`."""
    if code_capability.major != gpu_capability.major:
        return False
    if code_capability.suffix == "a":  # architecture-specific code
        return code_capability.minor == gpu_capability.minor
    return code_capability.minor <= gpu_capability.minor


def _is_compiler_check_disabled(context: BuildContext) -> bool:
    """Return whether the easyconfig or the source tree of `context` passes -allow-unsupported-compiler to nvcc."""
    wrapper_paths = context.source.root.glob("third_party/gpus/crosstool/clang/bin/*")
    paths = [".bazelrc", *map(str, wrapper_paths)]
    texts = [context.shell_prefix, *map(context.source.read_text, paths)]
    return any("allow-unsupported-compiler" in text for text in texts)


def _check_libdevice(context: BuildContext, cuda_root: Path) -> Iterator[Finding]:
    """Yield a finding if `cuda_root` has none of the libdevice files that `context.source` accepts."""
    configure_rules = context.source.read_text("third_party/gpus/cuda_configure.bzl")
    filenames = re.findall(r"\blibdevice[\w.*]*\.bc", configure_rules)
    if filenames and not _has_any_file(cuda_root, LIBDEVICE_DIRECTORIES, filenames):
        cause = (
            f"TensorFlow {context.version} requires {filenames[0]}, which is missing from {cuda_root}. "
            "This is unrelated to the GPU driver."
        )
        yield Finding("libdevice", cause, "Use a complete toolkit of CUDA 9.0 or later, which has libdevice.10.bc.")


def _check_cupti(cuda_root: Path) -> Iterator[Finding]:
    """Yield a finding if `cuda_root` lacks the header of CUPTI, which TensorFlow's profiler includes."""
    if not _has_any_file(cuda_root, (*INCLUDE_DIRECTORIES, *CUPTI_DIRECTORIES), ["cupti.h"]):
        yield Finding("CUPTI", f"{cuda_root} has no cupti.h.", "Reinstall CUDA, including CUPTI.")


def _check_library_headers(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding for each dependency of `context` that lacks its header in `LIBRARY_HEADERS`."""
    for module_name, header in LIBRARY_HEADERS.items():
        root = context.get_dependency_root(module_name)
        if root and not _has_any_file(root, INCLUDE_DIRECTORIES, [header]):
            remedy = f"Reinstall {module_name}, including its development files."
            yield Finding(module_name, f"{root} has no include/{header}.", remedy)


def _run_find_cuda_config(context: BuildContext, cuda_root: Path) -> list[Finding]:
    """Run TensorFlow's find_cuda_config.py on `cuda_root` and the libraries of `context`. Return its error, if any.

    ./configure also runs this script, but then repeats its prompt ten times, which obscures the error.
    """
    if not context.source.read_text(FIND_CUDA_CONFIG_SCRIPT):
        return []
    variables = {
        "TF_CUDA_PATHS": str(cuda_root),
        "CUDA_TOOLKIT_PATH": str(cuda_root),
        "TF_CUDA_VERSION": _get_configure_version(context, "CUDA"),
    }
    libraries = ["cuda"]
    for module_name in LIBRARY_HEADERS:
        if root := context.get_dependency_root(module_name):
            libraries.append(module_name.lower())
            variables[f"{module_name.upper()}_INSTALL_PATH"] = str(root)
            variables[f"TF_{module_name.upper()}_VERSION"] = _get_configure_version(context, module_name)
    script = context.source.root / FIND_CUDA_CONFIG_SCRIPT
    script_context = replace(context, env={**context.env, **variables})
    result = script_context.run_command(context.python, "-Wignore", script, *libraries)
    if not result.returncode:
        return []
    without_subdirectory_list = re.sub(r"(?s) in any subdirectory:.*?\nof:", " under", result.stdout)
    cause = f"TensorFlow's {script.name} failed: {_shorten_output(without_subdirectory_list)}"
    remedy = "Reinstall the module that should contain the file, or correct its version."
    is_known_error = bool(re.search(r"^(Could not find any|Inconsistent CUDA)", result.stdout, re.MULTILINE))
    return [Finding("CUDA files", cause, remedy, fatal=is_known_error)]


def _get_configure_version(context: BuildContext, module_name: str) -> str:
    """Return the version of the dependency `module_name` as EasyBuild's easyblock passes it to ./configure."""
    version = context.dependencies[module_name].version
    match module_name:
        case "CUDA":
            return ".".join(version.split(".")[:2])
        case "cuDNN":
            return ".".join(version.split(".")[:3])
        case "NCCL":
            return version.partition("-")[0]
        case _:
            return version


def _has_any_file(root: Path, directories: tuple[str, ...], filenames: list[str]) -> bool:
    """Return whether one of `directories` under `root` contains one of `filenames`. Both can be glob patterns."""
    patterns = [str(Path(directory, filename)) for directory in directories for filename in filenames]
    return any(path.exists() for pattern in patterns for path in root.glob(pattern))


def _shorten_output(output: str) -> str:
    """Return the last `MAX_OUTPUT_LENGTH` characters of `output` as a single line."""
    return " ".join(output.split())[-MAX_OUTPUT_LENGTH:]
