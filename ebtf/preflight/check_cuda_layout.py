"""Preflight check of the directories from which TensorFlow 2.18 and later take CUDA, cuDNN and NCCL.

Their Bazel rules replace a missing library with an empty target, so the error would be a missing header, hours later.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from ebtf.compile import cuda
from ebtf.compile.cache.option_inputs import BAZELRC
from ebtf.compile.context import BuildContext, Finding
from ebtf.util.process import expand_shell_arguments

_TOOLKIT_LIBRARIES = ("cudart", "cublas", "cufft", "cupti", "curand", "cusolver", "cusparse")
_TOOLKIT_HEADERS = ("cuda", "cublas_api", "cufft", "cupti", "curand", "cusolver_common", "cusparse")
# For each module, the glob patterns that must match. The rules search neither lib64 nor extras/CUPTI.
REQUIRED_FILES = {
    "CUDA": [
        "bin/nvcc",
        "nvvm/libdevice/libdevice.10.bc",
        *(f"include/{name}.h" for name in _TOOLKIT_HEADERS),
        *(f"lib/lib{name}.so.*" for name in _TOOLKIT_LIBRARIES),
    ],
    "cuDNN": ["include/cudnn.h", "lib/libcudnn.so.*"],
    "NCCL": ["include/nccl.h", "lib/libnccl.so.*"],
}


def check_local_paths(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding for each of LOCAL_CUDA_PATH, LOCAL_CUDNN_PATH and LOCAL_NCCL_PATH that lacks a required file."""
    if not context.get_dependency_root("CUDA") or not cuda.is_hermetic(context.source):
        return
    for module_name, patterns in REQUIRED_FILES.items():
        variable = f"LOCAL_{module_name.upper()}_PATH"
        root = _get_local_path(context, variable, module_name)
        if not root:
            continue
        missing_patterns = [pattern for pattern in patterns if not any(map(Path.exists, root.glob(pattern)))]
        if not missing_patterns:
            continue
        remedy = f"Reinstall {module_name} with a current EasyBuild, or add the files there."
        if (root / "extras/CUPTI").is_dir() and any("cupti" in pattern for pattern in missing_patterns):
            remedy += " That links those in extras/CUPTI into include and lib."
        yield Finding(f"{module_name} files", f"{variable}, {root}, has no {', '.join(missing_patterns)}.", remedy)


def _get_local_path(context: BuildContext, variable: str, module_name: str) -> Path | None:
    """Return the value that Bazel gets for `variable`, or None if it is unset or depends on shell text yet to run."""
    pattern = rf"""--repo_env[ =]{variable}="?([^"\s]+)"""
    is_configured = bool(context.source.read_text(BAZELRC))
    if not is_configured and variable in f"{context.shell_prefix} {context.buildopts}":
        return None  # the easyconfig may also create the directory; this check runs again before the analysis
    buildopts = expand_shell_arguments(context.buildopts, context.env) if variable in context.buildopts else []
    values = re.findall(pattern, " ".join([context.source.read_code(BAZELRC), *buildopts]))
    return Path(values[-1]) if values else context.get_dependency_root(module_name)
