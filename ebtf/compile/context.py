"""The inputs of one build as plain values, so that it can be configured and tested without EasyBuild."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from ebtf.core.source import SourceTree
from ebtf.slurm.jobs import JobArray
from ebtf.util import process
from ebtf.util.serialization import json_keys


@dataclass(frozen=True)
class Dependency:
    """An environment module that the build depends on."""

    name: str  # the software name in EasyBuild
    version: str = ""
    root: Path | None = None  # None if its module sets no $EBROOT variable
    is_direct: bool = True  # listed in the easyconfig, and not only loaded by another module


@dataclass(frozen=True)
class Extension:
    """A Python package other than TensorFlow in the easyconfig's exts_list."""

    name: str
    version: str
    modules: list[str]  # import names
    precedes_tensorflow: bool  # it is installed before TensorFlow is compiled


@dataclass(kw_only=True)
class BuildContext:
    """The source tree, environment and easyconfig parameters of a build, from which a BuildConfig is derived."""

    source: SourceTree  # unpacked and patched
    version: str  # of TensorFlow
    env: dict[str, str]  # the build environment, with every module loaded
    builddir: Path
    installdir: Path
    dependencies: dict[str, Dependency] = field(default_factory=dict)
    # Python modules that preceding extensions will install, and that cannot be imported yet.
    pending_modules: list[str] = field(default_factory=list)
    python: str = "python"
    cc: str = "gcc"  # the compiler itself, never an MPI wrapper
    cxx: str = "g++"
    capabilities: list[str] = field(default_factory=list)  # CUDA compute capabilities, not yet parsed
    patches: set[str] = field(default_factory=set)  # file names of the applied patches, without ".patch"
    robot_path: list[Path] = field(default_factory=list)  # where a diagnosis searches for other patches
    with_jemalloc: bool | None = None
    with_librt: bool | None = None
    with_libdl: bool | None = None
    jvm_max_memory: int | None = 4096  # Bazel's maximum heap, in MB
    debug: bool = False  # the toolchain option
    jobs: int = 1  # EasyBuild's `parallel`
    has_explicit_job_count: bool = False  # the user passed --parallel
    job_array: JobArray = field(default_factory=lambda: JobArray(0))  # the tasks for distributed compilation
    verify_installation: bool = True  # if true, the verification will use the GPUs of this job
    shell_prefix: str = ""  # preconfigopts and prebuildopts, which can change the environment of the tools
    buildopts: str = ""
    extensions: list[Extension] = field(default_factory=list)
    # The environment after loading the module, with the extensions that are installed so far.
    runtime_environment: dict[str, str] = field(default_factory=dict)
    sanity_pip_check: bool = True
    unversioned_packages: list[str] = field(default_factory=list)  # these may have version 0.0.0
    pip_downloads_requirements: bool = False  # EasyBuild's easyblock allows this if there is no exts_list

    def get_dependency_root(self, name: str) -> Path | None:
        """Return the installation directory of the dependency `name`, or None if no module provides it."""
        return self.dependencies[name].root if name in self.dependencies else None

    def is_direct_dependency(self, name: str) -> bool:
        """Return whether the easyconfig itself lists the dependency `name`."""
        return name in self.dependencies and self.dependencies[name].is_direct

    def run_command(self, *argv: str | Path, stdin: str = "", timeout: float = 300) -> subprocess.CompletedProcess[str]:
        """Run `argv` in the build environment for at most `timeout` seconds. The result's stdout includes stderr."""
        return process.run_command(argv, timeout, self.env, stdin, stderr=subprocess.STDOUT)


@json_keys(check="check", cause="cause", remedy="cure", fatal="fatal")
@dataclass(frozen=True)
class Finding:
    """A problem that the preflight check named `check` found, with its cause and its remedy."""

    check: str
    cause: str
    remedy: str
    fatal: bool = True  # otherwise it is a warning

    def __str__(self) -> str:
        return f"{self.check}: {self.cause}\n    {self.remedy}"
