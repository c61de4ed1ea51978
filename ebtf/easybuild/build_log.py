"""The settings with which EasyBuild's easyblock compiled an installed TensorFlow, read from the installation's log.

The easyconfig does not have them: --optarch and --cuda-compute-capabilities are options of the `eb` that ran then.
"""

import bz2
import gzip
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ebtf.compile.cuda import CLASSIC_VARIABLE, HERMETIC_VARIABLE, Capability
from ebtf.util.process import run_command
from ebtf.verify import instructions

COMPILER_TIMEOUT = 120.0  # seconds
# If the log does not name the build node's CPU, -march=native is assumed to have enabled what every x86 cluster has.
FALLBACK_MICROARCHITECTURE = "sandybridge"
_OPEN_FUNCTIONS: dict[str, Callable[..., Any]] = {".log": open, ".bz2": bz2.open, ".gz": gzip.open}
_ASSIGNMENT = re.compile(r"Environment variable (CC_OPT_FLAGS|TF_NEED_CUDA|\w+_CAPABILITIES) set to (.*?) \(previous")
_MICROARCHITECTURE = re.compile(r"'cpu_arch_name'[:,] '(\w+)'")


@dataclass
class BuildLog:
    """The variables that were set for ./configure, and the build node's CPU. All are empty if there is no log."""

    variables: dict[str, str] = field(default_factory=dict)
    microarchitecture: str = ""

    @classmethod
    def load(cls, prefix: Path) -> BuildLog:
        """Read the newest log in the installation `prefix` that has a configure step, unlike that of --module-only."""
        for path in sorted(prefix.glob("easybuild/easybuild-*.log*"), reverse=True):
            log = cls._parse_file(path)
            if "CC_OPT_FLAGS" in log.variables:
                return log
        return cls()

    @classmethod
    def _parse_file(cls, path: Path) -> BuildLog:
        """Parse the log at `path`, which may be compressed. The result is empty if the file is unreadable."""
        log = cls()
        try:
            with _OPEN_FUNCTIONS.get(path.suffix, open)(path, "rt", errors="replace") as lines:
                for line in lines:
                    if match := _ASSIGNMENT.search(line):
                        log.variables[match[1]] = match[2]
                    elif "Build stats:" in line and (match := _MICROARCHITECTURE.search(line)):
                        log.microarchitecture = match[1]
        except OSError, EOFError:
            return cls()
        return log

    def get_capabilities(self) -> list[str]:
        """Return the CUDA compute capabilities that were passed to ./configure."""
        value = self.variables.get(HERMETIC_VARIABLE) or self.variables.get(CLASSIC_VARIABLE, "")
        return [str(Capability.parse(text)) for text in re.findall(r"\d+\.?\d[af]?", value)]

    def get_instructions(self, bazel_options: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """Return the extensions that the logged flags and `bazel_options` enable, according to the GCC of `env`."""
        compiler = shutil.which("gcc", path=env.get("PATH"))
        logged_flags = [flag for flag in self.variables.get("CC_OPT_FLAGS", "").split() if flag.startswith("-m")]
        if not compiler or not logged_flags:
            return []
        flags = [*logged_flags, *instructions.find_machine_flags(bazel_options)]
        portable_flags = [flag for flag in flags if not flag.endswith("=native")]
        if "-march=native" in flags and not any(flag.startswith("-march=") for flag in portable_flags):
            portable_flags[:0] = self._list_native_flags()
        argv = [compiler, *portable_flags, "-dM", "-E", "-xc", os.devnull]
        return instructions.get_enabled_instructions(run_command(argv, COMPILER_TIMEOUT, env).stdout)

    def _list_native_flags(self) -> list[str]:
        """Return the x86 flags that -march=native stood for on the build node, which may differ from this node."""
        from archspec.cpu import TARGETS  # slow to import

        cpu = TARGETS.get(self.microarchitecture) or TARGETS[FALLBACK_MICROARCHITECTURE]
        names = instructions.INSTRUCTIONS_BY_MACRO.values()
        return [f"-m{name.lower()}" for name in names if instructions.get_cpu_flag(name) in cpu.features]
