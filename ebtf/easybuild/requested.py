"""The optional features and the Python extensions that an easyconfig requests, which its module must provide."""

import platform
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ebtf.core.versions import parse_version

_CUDA_FEATURES = {"cudnn": "cuDNN", "nccl": "NCCL", "tensorrt": "TensorRT"}  # with the dependency that enables each
_TENSORFLOW_NAME = re.compile(r"tensorflow([-_](cpu|gpu|cpu.aws))?", re.IGNORECASE)


def list_features(cfg: Any, version: str) -> list[str]:
    """Return the values of `BuildInfo.features` for TensorFlow `version` with the easyconfig `cfg`."""
    if "with_xla" not in cfg:  # a wheel, whose features do not depend on the easyconfig
        return []
    dependencies = cfg.dependency_names()
    uses_mkl = cfg["with_mkl_dnn"]
    if uses_mkl is None:  # the default of EasyBuild's easyblock
        uses_mkl = parse_version(version) < (2, 4) and platform.machine() == "x86_64"
    is_requested = {
        "xla": cfg["with_xla"],
        "mkl": uses_mkl or "mkl-dnn" in dependencies,
        **{feature: name in dependencies for feature, name in _CUDA_FEATURES.items()},
    }
    return [feature for feature, value in is_requested.items() if value]


def get_import_names(extensions: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return `{name: import names}` for `extensions`, as `collect_exts_file_info` lists them, except TensorFlow.

    `modulename = False` gives an empty list.
    """
    import_names = {}
    for extension in extensions:
        name = extension["name"]
        modules = extension.get("options", {}).get("modulename", name.lower().replace("-", "_")) or []
        if not _TENSORFLOW_NAME.fullmatch(name):
            import_names[name] = [modules] if isinstance(modules, str) else list(modules)
    return import_names
