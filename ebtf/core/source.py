"""Properties of a TensorFlow release, read from its source tree so that no table of versions needs maintenance."""

import re
from dataclasses import dataclass
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.versions import parse_version

PIP_PACKAGE = "tensorflow/tools/pip_package"


def get_wheel_target(version: str) -> str:
    """Return the label of the target that EasyBuild's easyblock builds for TensorFlow `version`."""
    parsed_version = parse_version(version)
    if parsed_version < (2, 16):
        name = "build_pip_package"
    elif parsed_version < (2, 17):
        name = "v2/wheel"
    else:
        name = "wheel"
    return f"//{PIP_PACKAGE}:{name}"


@dataclass(frozen=True)
class SourceTree:
    """A TensorFlow source tree. Each `path` parameter is relative to `root`."""

    root: Path

    def __post_init__(self) -> None:
        if not (self.root / "configure.py").is_file() or not (self.root / "tensorflow").is_dir():
            raise EbtfError(
                f"{self.root} is not the root of a TensorFlow source tree: configure.py or tensorflow/ is missing."
            )

    def read_text(self, path: str) -> str:
        """Return the content of the file at `path`, or "" if this release has no such file."""
        file = self.root / path
        return file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""

    def read_code(self, path: str) -> str:
        """Return the content of the script at `path`, without its comment lines."""
        return re.sub(r"(?m)^\s*#.*", "", self.read_text(path))

    def search_file(self, path: str, pattern: str) -> str:
        """Return group 1 of the first match of `pattern` in the file at `path`, or "" if there is no match."""
        match = re.search(pattern, self.read_text(path), re.MULTILINE | re.DOTALL)
        return match[1] if match else ""

    @property
    def version(self) -> str:
        """The TensorFlow version that the source declares, or ""."""
        starlark_version = self.search_file("tensorflow/tf_version.bzl", r'^TF_VERSION = "(.+?)"')
        return starlark_version or self.search_file(f"{PIP_PACKAGE}/setup.py", r"""^_VERSION = ['"](.+?)['"]""")

    @property
    def setup_py(self) -> str:
        """The content of the wheel's setup.py, or of the template from which later releases generate it."""
        return self.read_text(f"{PIP_PACKAGE}/setup.py") or self.read_text(f"{PIP_PACKAGE}/setup.py.tpl")

    @property
    def system_libs(self) -> list[str]:
        """The names that are valid in TF_SYSTEM_LIBS."""
        list_text = self.search_file("third_party/systemlibs/syslibs_configure.bzl", r"^VALID_LIBS\s*=\s*\[(.*?)\]")
        uncommented_text = re.sub(r"#.*", "", list_text)
        return re.findall(r"""['"](\w+)['"]""", uncommented_text)

    def has_config(self, name: str) -> bool:
        """Return whether .bazelrc defines --config=`name`."""
        return bool(self.search_file(".bazelrc", rf"^(?:build|common):({name})\s"))

    def has_configure_variable(self, variable: str) -> bool:
        """Return whether ./configure reads the environment variable `variable`."""
        return bool(self.search_file("configure.py", rf"\b({variable})\b"))
