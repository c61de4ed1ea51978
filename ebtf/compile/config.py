"""The configuration of one compilation, derived from a BuildContext before ./configure runs."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ebtf.compile import compiler_heap, cuda, libc, syslibs
from ebtf.compile.cache.disk_cache import DiskCache
from ebtf.compile.cache.fingerprint import Fingerprint, compute_fingerprint
from ebtf.compile.cache.option_inputs import BAZELRC
from ebtf.compile.context import BuildContext
from ebtf.compile.jobs import compute_job_count
from ebtf.core.errors import EbtfError
from ebtf.core.probe import get_python_version
from ebtf.core.results import BuildInfo
from ebtf.core.versions import parse_version
from ebtf.host.node import Node
from ebtf.verify import instructions

# Shared libraries always use position-independent objects. With this option tools and tests link the same objects,
# so each source file is compiled once. It changes no command that builds a part of the wheel.
FORCE_PIC_OPTION = "--force_pic"
# An assembly file without a stack note would make its library request an executable stack, which the audit rejects.
NO_EXECUTABLE_STACK_OPTION = "--linkopt=-Wl,-z,noexecstack"
CUDA_TOOLCHAIN_OPTION = "--crosstool_top=@local_config_cuda//crosstool:toolchain"  # its compiler is nvcc's wrapper


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """The settings with which the build in `context` is compiled on `node`."""

    context: BuildContext
    node: Node
    system_libs: syslibs.SystemLibs
    workarounds: libc.Workarounds
    build: BuildInfo
    python_version: str
    job_count: int  # Bazel's --jobs
    cache: DiskCache | None
    fingerprint: Fingerprint

    @property
    def notes(self) -> list[str]:
        """The console lines that describe this configuration."""
        notes = list(self.workarounds.notes)
        if self.build.cuda:
            notes.append(f"CUDA compute capabilities: {', '.join(self.build.capabilities)}")
        if self.cache:
            notes.append(self.cache.describe_writers())
        return notes

    @property
    def bazel_options(self) -> list[str]:
        """The options for `bazel build` that apply this configuration."""
        options = []
        if self.context.source.has_config("clang_local"):
            # Without this option, recent releases download Clang and a C library, and ignore the toolchain and its
            # modules. The latest version of EasyBuild's easyblock passes it too; the repetition is harmless.
            options.append("--config=clang_local")
            if self.build.cuda:  # otherwise Bazel's default toolchain passes the CUDA sources to the host compiler
                options.append(CUDA_TOOLCHAIN_OPTION)
        options += self.workarounds.bazel_options
        options += compiler_heap.BAZEL_OPTIONS
        # LIBRARY_PATH is not sufficient: a GCC that is configured as a cross compiler ignores it.
        for directory in self.system_libs.library_dirs:
            options += libc.format_link_options(f"-L{directory}")
        options += [f"--linkopt=-Wl,-rpath,{directory}" for directory in cuda.list_rpath_directories(self.context)]
        return [*options, NO_EXECUTABLE_STACK_OPTION, FORCE_PIC_OPTION, *self._cache_options]

    @property
    def _cache_options(self) -> list[str]:
        """The options for a build with a disk cache: $EBTF_CACHE, or the temporary cache of the Slurm tasks."""
        if not self.cache and not self.context.job_array.task_count:
            return []
        options = [f"--disk_cache={self.cache.get_partition(self.fingerprint)}"] if self.cache else []
        bazel_dependency = self.context.dependencies.get("Bazel")
        bazel_version = parse_version(bazel_dependency.version) if bazel_dependency else ()
        if bazel_version >= (1,):
            # The cache would restore a genrule's symlink to a module's protoc as a regular file, which then cannot
            # find the other files of that module.
            uncached_mnemonics = ["Genrule"]
            if not self.cache:
                uncached_mnemonics += ["CppLink", "CppArchive"]  # linked tests would only fill the temporary cache
            options.append(f"--modify_execution_info=({'|'.join(uncached_mnemonics)})=+no-cache")
        if bazel_version >= (7,):
            # By default Bazel 7 leaves objects in the cache, which may evict them, and holds .d files in memory.
            options += ["--remote_download_outputs=all", "--noexperimental_inmemory_dotd_files"]
        return options


def create_build_config(context: BuildContext, rpath_settings: str, buildopts: str) -> BuildConfig:
    """Probe the toolchain and the dependencies of `context`, without modifying anything, and return the result.

    `rpath_settings` and `buildopts` are passed to `compute_fingerprint`.
    """
    node = Node.detect()
    system_libs = syslibs.select_system_libs(context)
    cuda_version = context.dependencies["CUDA"].version if context.get_dependency_root("CUDA") else ""
    workarounds = libc.select_workarounds(context)
    build = BuildInfo(
        version=context.version,
        python=context.python,
        cuda=cuda_version,
        capabilities=cuda.select_capabilities(context),
        system_libs=system_libs.used,
    )
    return BuildConfig(
        context=context,
        node=node,
        system_libs=system_libs,
        workarounds=workarounds,
        build=build,
        python_version=get_python_version(context.python, context.env),
        job_count=compute_job_count(context),
        cache=DiskCache.from_environment(context.env),
        fingerprint=compute_fingerprint(context, system_libs, node, rpath_settings, buildopts),
    )


def update_environment(config: BuildConfig, env: dict[str, str]) -> BuildConfig:
    """Return `config` with the environment `env`, and the fingerprint of the compiler and files that `env` selects."""
    context = replace(config.context, env=env)
    for attribute, variable in (("cc", "CC"), ("cxx", "CXX")):
        compiler = env.get(variable, "")
        if compiler != config.context.env.get(variable, "") and shutil.which(compiler, path=env.get("PATH")):
            setattr(context, attribute, compiler)
    old = config.fingerprint
    fingerprint = compute_fingerprint(context, config.system_libs, config.node, old.rpath_settings, old.buildopts)
    return replace(config, context=context, fingerprint=fingerprint)


def get_requested_instructions(context: BuildContext, bazel_options: Sequence[str]) -> list[str]:
    """Return the vector instructions that $CXXFLAGS in `context` and the -m flags in `bazel_options` enable.

    The list is empty if $CXXFLAGS may not be in effect: in a debug build, or if the easyconfig sets CC_OPT_FLAGS.
    """
    if not bazel_options or context.debug or "CC_OPT_FLAGS" in context.shell_prefix:
        return []
    flags = [*shlex.split(context.env.get("CXXFLAGS", "")), *instructions.find_machine_flags(bazel_options)]
    macros = context.run_command(context.cxx, *flags, "-dM", "-E", "-xc++", os.devnull).stdout
    return instructions.get_enabled_instructions(macros)


def read_configure_results(config: BuildConfig) -> tuple[BuildConfig, dict[str, str]]:
    """Return `config` updated from the output of ./configure, and its variables, which `bazel query` needs too.

    Raise EbtfError if the resulting TF_SYSTEM_LIBS is invalid.
    """
    context = config.context
    bazelrc = context.source.read_text(BAZELRC)
    assignments = re.findall(r'^build --(?:action|repo)_env[ =](\w+)="?(.*?)"?$', bazelrc, re.MULTILINE)
    variables = {name: value for name, value in assignments if name != "LD_LIBRARY_PATH"}
    build = config.build
    # preconfigopts can override the list, and ./configure does not write an empty one.
    if "TF_SYSTEM_LIBS" in variables or "TF_SYSTEM_LIBS" in context.shell_prefix:
        variables.setdefault("TF_SYSTEM_LIBS", "")
        build = replace(build, system_libs=re.findall(r"\w+", variables["TF_SYSTEM_LIBS"]))
    if findings := syslibs.validate_system_libs(build.system_libs, context.source):
        raise EbtfError("\n".join(map(str, findings)))
    return replace(config, build=build), variables
