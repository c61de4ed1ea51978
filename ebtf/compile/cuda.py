"""Parse CUDA compute capabilities, validate them against nvcc and TensorFlow, and format them for ./configure."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ebtf.compile.context import BuildContext
from ebtf.core.errors import EbtfError
from ebtf.core.source import SourceTree
from ebtf.core.versions import parse_version
from ebtf.host.gpus import get_visible_gpus

CLASSIC_VARIABLE = "TF_CUDA_COMPUTE_CAPABILITIES"
HERMETIC_VARIABLE = "HERMETIC_CUDA_COMPUTE_CAPABILITIES"
FALLBACK_CAPABILITIES = ("3.5", "5.0", "6.0", "7.0", "8.0", "9.0")  # probed if `nvcc --help` lists none
RUNTIME_MODULES = ("CUDA", "CUDAcore", "cuDNN", "NCCL", "TensorRT")
CAPABILITIES_REMEDY = "Set --cuda-compute-capabilities, or cuda_compute_capabilities in the easyconfig"


class Capability(NamedTuple):
    """A CUDA compute capability, such as 7.0 or 9.0a."""

    major: int
    minor: int
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> Capability:
        """Parse `text` in any common format, such as 7.0, sm_70 or compute_90a. Raise EbtfError if it is invalid."""
        match = re.fullmatch(r"(?:sm_?|compute_?)?([0-9]{1,2})\.?([0-9])([af]?)", text.lower())
        if not match:
            remedy = f"{CAPABILITIES_REMEDY}, to values such as 7.0 or 9.0."
            raise EbtfError(f"{text!r} is not a CUDA compute capability. {remedy}")
        return cls(int(match[1]), int(match[2]), match[3])

    @property
    def code(self) -> str:
        """The capability in the format of nvcc, such as 90a."""
        return f"{self.major}{self.minor}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"


def select_capabilities(context: BuildContext) -> list[str]:
    """Return the capabilities to build `context` for, lowest first. Raise EbtfError if nvcc or TensorFlow rejects one.

    The list is empty for a build without CUDA, because sites set --cuda-compute-capabilities for all software.
    """
    if not context.get_dependency_root("CUDA"):
        return []
    requested = parse_requested_capabilities(context)
    errors = []
    if rejected := [capability for capability in requested if not _is_supported_by_nvcc(context, capability)]:
        cuda_version = context.dependencies["CUDA"].version
        errors.append(f"CUDA {cuda_version} cannot compile for {_format_list(rejected)}.")
    if rejected := [capability for capability in requested if not _is_supported_by_tensorflow(context, capability)]:
        errors.append(f"TensorFlow {context.version} cannot be built for {_format_list(rejected)}.")
        replacements = sorted({capability._replace(suffix="") for capability in rejected if capability.suffix})
        if replacements and all(_is_supported_by_tensorflow(context, capability) for capability in replacements):
            errors.append(f"It does not support the suffix: use {_format_list(replacements)}, for the same GPUs.")
    if errors:
        supported = _format_list(_list_supported_capabilities(context))
        raise EbtfError(f"{' '.join(errors)} Compute capabilities that both CUDA and TensorFlow support: {supported}.")
    return [str(capability) for capability in requested or _select_default_capabilities(context)]


def get_configure_variables(context: BuildContext) -> dict[str, str]:
    """Return the variable that passes the capabilities of `context` to ./configure, or {} without CUDA."""
    capabilities = [Capability.parse(text) for text in select_capabilities(context)]
    if not capabilities:
        return {}
    variable = HERMETIC_VARIABLE if is_hermetic(context.source) else CLASSIC_VARIABLE
    return {variable: _format_configure_value(context.source, capabilities)}


def list_rpath_directories(context: BuildContext) -> list[Path]:
    """Return the library directories of the CUDA modules in `context` that do not set LD_LIBRARY_PATH.

    That is the effect of --filter-env-vars. EasyBuild's RPATH wrappers miss them, since TensorFlow uses dlopen.
    """
    search_path = [Path(entry) for entry in context.env.get("LD_LIBRARY_PATH", "").split(":")]
    directories = []
    for root in filter(None, map(context.get_dependency_root, RUNTIME_MODULES)):
        if not any(entry.is_relative_to(root) for entry in search_path):
            directories += [(root / name).resolve() for name in ("lib", "lib64", "extras/CUPTI/lib64")]
    return list(filter(Path.is_dir, dict.fromkeys(directories)))


def parse_requested_capabilities(context: BuildContext) -> list[Capability]:
    """Return the parsed `context.capabilities`, lowest first and without duplicates."""
    raw_value = " ".join(map(str, context.capabilities))
    tokens = re.findall(r"[^\s,;\ufeff]+", raw_value)
    return sorted({Capability.parse(token) for token in tokens})


def detect_gpu_capabilities() -> list[Capability]:
    """Return the capabilities of the visible GPUs, lowest first."""
    return sorted({Capability.parse(gpu.capability) for gpu in get_visible_gpus() if gpu.capability[:1].isdigit()})


def is_hermetic(source: SourceTree) -> bool:
    """Return whether `source` configures CUDA with Bazel's hermetic rules."""
    return source.has_configure_variable(HERMETIC_VARIABLE)


def run_nvcc(context: BuildContext, *arguments: str | Path) -> tuple[int, str]:
    """Run the nvcc of the CUDA module in `context` with `arguments`, and return its exit code and output."""
    nvcc_path = f"{context.get_dependency_root('CUDA')}/bin/nvcc"
    try:
        result = context.run_command(nvcc_path, *arguments)
    except OSError as error:
        raise EbtfError(f"Cannot run {nvcc_path}: {error.strerror}. Reinstall the CUDA module.") from None
    return result.returncode, result.stdout


def _select_default_capabilities(context: BuildContext) -> list[Capability]:
    """Return the capabilities of the visible GPUs if `context` supports them all, or else one for each generation.

    TensorFlow's own default, 3.5 and 7.0, does not compile with CUDA 12, and omits most GPUs with earlier versions.
    """
    supported = [capability for capability in _list_supported_capabilities(context) if not capability.suffix]
    gpu_capabilities = detect_gpu_capabilities()
    if not supported:
        cause = "No compute capability is set, and none was found that both nvcc and TensorFlow support."
        raise EbtfError(f"{cause} {CAPABILITIES_REMEDY}.")
    if gpu_capabilities and set(gpu_capabilities) <= set(supported):
        return gpu_capabilities
    # Code for X.Y also runs on the later GPUs of generation X.
    lowest_by_generation: dict[int, Capability] = {}
    for capability in supported:
        lowest_by_generation.setdefault(capability.major, capability)
    return list(lowest_by_generation.values())


def _list_supported_capabilities(context: BuildContext) -> list[Capability]:
    """Return the capabilities that both the nvcc and the TensorFlow of `context` support, lowest first."""
    # --list-gpu-code is not used: old toolkits do not have it, and it omits 9.0a.
    _, help_text = run_nvcc(context, "--help")
    allowed_values = "".join(re.findall(r"Allowed values for this option:[^.]*", help_text))
    candidates = {Capability.parse(code) for code in re.findall(r"'sm_(\d+[af]?)'", allowed_values)}
    if not candidates:
        fallbacks = map(Capability.parse, FALLBACK_CAPABILITIES)
        candidates = {capability for capability in fallbacks if _is_supported_by_nvcc(context, capability)}
    return [capability for capability in sorted(candidates) if _is_supported_by_tensorflow(context, capability)]


def _is_supported_by_nvcc(context: BuildContext, capability: Capability) -> bool:
    """Return whether the nvcc of `context` accepts `capability` in a dry run."""
    gencode = f"arch=compute_{capability.code},code=sm_{capability.code}"
    exit_code, output = run_nvcc(context, "-dryrun", "-c", "-gencode", gencode, "empty.cu")
    # Any other failure, such as a missing host compiler, is unrelated to the capability.
    rejection_pattern = rf"(?i)unsupported gpu architecture|'(compute|sm)_{capability.code}'"
    return exit_code == 0 or not re.search(rejection_pattern, output)


def _is_supported_by_tensorflow(context: BuildContext, capability: Capability) -> bool:
    """Return whether the TensorFlow source of `context` can be built for `capability`."""
    # ./configure replaces any value below 3.0 with its default.
    # For 3.5, see https://github.com/tensorflow/tensorflow/pull/25767
    minimum = (3, 5) if parse_version(context.version) >= (1, 12, 1) else (3, 0)
    if (capability.major, capability.minor) < minimum:
        return False
    if capability.suffix and _requires_integer_capabilities(context):
        return False
    configure_value = _format_configure_value(context.source, [capability])
    return _is_accepted_by_repository_rule(context.source, configure_value)


def _requires_integer_capabilities(context: BuildContext) -> bool:
    """Return whether the source of `context` compiles the capabilities as C++ integers, which `{90a}` is not.

    Its repository rule accepts a suffix nevertheless. A patch to that rule or to the C++ source has effect.
    """
    source = context.source
    if re.search(r"gpu_device\.cc|cuda_configure\.bzl", context.shell_prefix):
        return False  # the easyconfig may edit them
    if f"{{{CLASSIC_VARIABLE}}}" not in source.read_text("tensorflow/core/common_runtime/gpu/gpu_device.cc"):
        return False
    has_downloaded_rule = source.search_file("WORKSPACE", r'"(@rules_ml_toolchain//[^"]*cuda_configure\.bzl)"')
    return bool(has_downloaded_rule or _search_repository_rule(source, r'(\.split\("_"\)\[1\])\s+for '))


def _search_repository_rule(source: SourceTree, pattern: str) -> str:
    """Return group 1 of the first match of `pattern` in the cuda_configure.bzl of `source`, or ""."""
    directory = "third_party/gpus/cuda/hermetic" if is_hermetic(source) else "third_party/gpus"
    path = f"{directory}/cuda_configure.bzl"
    return source.search_file(path, pattern) or source.search_file(f"third_party/xla/{path}", pattern)


def _is_accepted_by_repository_rule(source: SourceTree, configure_value: str) -> bool:
    """Return whether the function `compute_capabilities` in the cuda_configure.bzl of `source` accepts the value.

    That Starlark function is also valid Python. It is executed on `configure_value`, so a site's patch has effect.
    """
    signature_and_body = _search_repository_rule(source, r"^def _?compute_capabilities(\(.*?)(?=^\S|\Z)")

    def raise_error(message: str) -> None:
        raise EbtfError(message)

    namespace: dict[str, Any] = {
        "auto_configure_fail": raise_error,
        "_auto_configure_fail": raise_error,
        "fail": raise_error,
        f"_{CLASSIC_VARIABLE}": CLASSIC_VARIABLE,
        f"_{HERMETIC_VARIABLE}": HERMETIC_VARIABLE,
        "get_host_environ": lambda *_: configure_value,
    }
    repository_context = SimpleNamespace(os=SimpleNamespace(environ={CLASSIC_VARIABLE: configure_value}))
    try:
        exec(f"def validate_capabilities{signature_and_body}", namespace)
        namespace["validate_capabilities"](repository_context)
    except EbtfError:
        return False
    except Exception:
        return True  # the function is missing or is not valid Python; Bazel validates the value during its analysis
    return True


def _format_configure_value(source: SourceTree, capabilities: list[Capability]) -> str:
    """Return the sorted `capabilities` in the format that the ./configure of `source` accepts."""
    if "(sm|compute)" not in source.read_text("configure.py"):
        return ",".join(map(str, capabilities))
    # Binary code for each capability, and PTX for the highest, which newer GPUs compile at run time.
    *lower_capabilities, highest = capabilities
    binary_targets = [f"sm_{capability.code}" for capability in lower_capabilities]
    return ",".join([*binary_targets, f"compute_{highest.code}"])


def _format_list(capabilities: list[Capability]) -> str:
    return ", ".join(map(str, capabilities)) or "none"
