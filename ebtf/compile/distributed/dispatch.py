"""Distribute a compilation over Slurm tasks, through Bazel's disk cache.

The object files are partitioned into shards. The main build, which is the `eb` process, compiles one shard into
the cache, and each task compiles another. The main build then builds as usual, and compiles whatever the cache does
not contain yet. It therefore never waits for a task, and any task may fail.
"""

import contextlib
import os
import pickle
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.bazel.client import Bazel
from ebtf.compile import downloads, rules
from ebtf.compile.analysis import Analysis
from ebtf.compile.cache.option_inputs import OptionInputs
from ebtf.compile.cache.resume import ResumeDirectory
from ebtf.compile.config import BuildConfig
from ebtf.core.errors import EbtfError
from ebtf.slurm.commands import escape_output_path, get_python_command
from ebtf.slurm.jobs import JobArray
from ebtf.slurm.steps import run_on_other_nodes
from ebtf.util import logs, process, redaction
from ebtf.util.files import remove_tree

TASK_MODULE = "ebtf.compile.distributed.task"
LOCAL_SHARD_INDEX = 0  # task N compiles shard N + 1
# The contents of the shared directory, apart from the disk cache and the task logs.
SPEC_FILE = "spec.pickle"
SOURCE_ARCHIVE = "source.tar"
REPLICA_DIRECTORY = "replicas"
TIMES_SUFFIX = ".times.json"  # follows the index of a shard
STATUS_PREFIX = "ebtf: "  # starts each line in a task's log that reports its status
_DIRECTORY_VARIABLES = (
    "PATH",
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "LD_LIBRARY_PATH",
    "TMPDIR",
)
_TAR_TIMEOUT = 1800.0
_SRUN_LOG_NAME = "srun.out"  # in the shared directory
_MAX_LOG_BYTES = 1 << 16


@dataclass(frozen=True, kw_only=True)
class CompileTaskSpec:
    """The data with which a task runs exactly the same compiler commands as the main build."""

    config: BuildConfig
    bazel: Bazel
    options: list[str]
    targets: list[str]
    replicated_directories: list[Path]  # those in the build and resume directories that the commands refer to
    option_inputs: OptionInputs
    # Secrets and variables that are passed to Bazel by name. A task reads them from its own environment.
    omitted_variables: list[str]

    @property
    def cache_options(self) -> list[str]:
        """The option that selects the disk cache to which the tasks write. Bazel uses the last such option."""
        return [option for option in self.options if option.startswith("--disk_cache=")][-1:]

    def list_shard_options(self, shard_index: int) -> list[list[str]]:
        """Return the options of each Bazel command that compiles a part of the shard `shard_index`, in order.

        The object files of the code generators come first. Every node needs all of those for its remaining files, and
        then finds the other shards' in the cache.
        """
        options = [*self.options, "--keep_going", f"--aspects={rules.SHARD_ASPECT}"]
        return [[*options, f"--output_groups={prefix}{shard_index}"] for prefix in rules.SHARD_GROUP_PREFIXES]


@contextlib.contextmanager
def distribute_compilation(
    config: BuildConfig,
    analysis: Analysis,
    resume_directory: ResumeDirectory,
    shared_directory: Path,
    print_message: Callable[[str], None],
) -> Iterator[CompileTaskSpec | None]:
    """Start the Slurm tasks of `config` on the targets of `analysis`, and cancel them at the end of the block.

    Yield their specification, or None if there are no tasks or they cannot be started. `shared_directory` must be on
    a file system that all nodes mount. It is created with mode 0700, and deleted afterwards.
    """
    task_count = config.context.job_array.task_count
    if not task_count:
        yield None
        return
    with contextlib.ExitStack() as cleanup_stack:
        try:
            remove_tree(shared_directory)  # a killed build leaves objects there whose inputs were never checked
            shared_directory.mkdir(mode=0o700)
            cleanup_stack.callback(_remove_shared_directory, shared_directory)
            task_spec = _write_task_inputs(config, analysis, resume_directory, shared_directory)
            cleanup_stack.callback(_print_task_statuses, shared_directory, task_count, print_message)
            # prebuildopts may have set these, so this process's own environment is not sufficient.
            with _export_variables({name: analysis.tree.bazel.env[name] for name in task_spec.omitted_variables}):
                location = _start_tasks(config, shared_directory, cleanup_stack)
            print_message(f"distributing the compilation to {location}")
        except (EbtfError, OSError) as error:
            print_message(f"compiling on this node only: {error}")
            task_spec = None
        yield task_spec


def add_core_count(job_array: JobArray, core_count: int) -> JobArray:
    """Return `job_array` with `core_count` cores for each task, unless its own options override that.

    The shards are equal, so a task should have as many cores as the main build.
    """
    return replace(job_array, options=[f"--cpus-per-task={core_count}", *job_array.options])


def run_tar(*arguments: str | Path) -> None:
    """Run tar with `arguments`, and raise EbtfError with its error output if it fails."""
    result = process.run_command(["tar", *arguments], _TAR_TIMEOUT)
    if result.returncode:
        raise EbtfError(result.stderr.strip())


def _write_task_inputs(
    config: BuildConfig, analysis: Analysis, resume_directory: ResumeDirectory, shared_directory: Path
) -> CompileTaskSpec:
    """Write the configured source, the replicated directories and the returned specification to `shared_directory`."""
    bazel = analysis.tree.bazel
    env = redaction.remove_secret_variables(bazel.env)
    for name, config_path in analysis.download_variables.items():
        env[name] = str(Path(config_path).copy_into(shared_directory))
    replicated_directories = _list_replicated_directories(resume_directory, env)
    for index, directory in enumerate(replicated_directories):
        replica_source = shared_directory / REPLICA_DIRECTORY / str(index)
        if directory == Path(env.get("TMPDIR", "")):
            replica_source.mkdir(parents=True)  # a task needs only its path
        else:
            shutil.copytree(directory, replica_source, symlinks=True)
    run_tar("-cf", shared_directory / SOURCE_ARCHIVE, "-C", bazel.workspace, ".")

    options = list(analysis.tree.options)
    if not config.cache:
        options.append(f"--disk_cache={shared_directory / 'cache'}")
    context_env = redaction.remove_secret_variables(config.context.env)
    context = replace(config.context, env=context_env, runtime_environment={})
    task_spec = CompileTaskSpec(
        config=replace(config, context=context),
        bazel=replace(bazel, env=env),
        options=options,
        targets=analysis.targets,
        replicated_directories=replicated_directories,
        option_inputs=analysis.option_inputs,
        omitted_variables=sorted(bazel.env.keys() - env.keys()),
    )
    (shared_directory / SPEC_FILE).write_bytes(pickle.dumps(task_spec))
    return task_spec


def _list_replicated_directories(resume_directory: ResumeDirectory, env: dict[str, str]) -> list[Path]:
    """Return the directories that a task needs from `resume_directory` and its build directory, which may be local.

    These are the directories there that `env` names, Bazel's home directory and the fallback download cache.
    """
    candidate_paths = [
        *(Path(entry) for name in _DIRECTORY_VARIABLES for entry in env.get(name, "").split(os.pathsep)),
        resume_directory.path / "home",
        resume_directory.path / downloads.CACHE_DIRECTORY,
    ]
    local_roots = {resume_directory.path, resume_directory.builddir}
    return [path for path in dict.fromkeys(candidate_paths) if local_roots.intersection(path.parents) and path.is_dir()]


@contextlib.contextmanager
def _export_variables(variables: dict[str, str]) -> Iterator[None]:
    """Add `variables` to the environment that Slurm passes to the tasks started in the block."""
    original_env = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(original_env)


def _start_tasks(config: BuildConfig, shared_directory: Path, cleanup_stack: contextlib.ExitStack) -> str:
    """Start the tasks of `config`, add their cancellation to `cleanup_stack`, and return where they run, as text."""
    job_array = config.context.job_array
    argv = [*get_python_command(), "-m", TASK_MODULE, str(shared_directory)]
    log_directory = escape_output_path(shared_directory)
    if job_array.runs_in_allocation:
        srun_arguments = ["--chdir=/", f"--output={log_directory}/%t.log", *argv, "SLURM_PROCID"]
        srun_log = shared_directory / _SRUN_LOG_NAME
        cleanup_stack.enter_context(run_on_other_nodes(job_array.task_count, srun_arguments, srun_log))
        return "the other nodes of this job"
    script = f"#!/bin/sh\nexec {shlex.join(argv)} SLURM_ARRAY_TASK_ID\n"
    job = add_core_count(job_array, config.job_count).submit(script, "--chdir=/", f"--output={log_directory}/%a.log")
    cleanup_stack.callback(job.cancel_and_wait)
    return f"Slurm job {job.job_id}"


def _print_task_statuses(shared_directory: Path, task_count: int, print_message: Callable[[str], None]) -> None:
    """Print the status of each task from its log in `shared_directory`, so that the user can fix a failing one."""
    for task_index in range(task_count):
        status = _read_task_status(shared_directory / f"{task_index}.log")
        print_message(f"compile task {task_index} {status}")


def _read_task_status(log_file: Path) -> str:
    """Return the last status in a task's `log_file`, or its error if it has none."""
    if not log_file.exists():
        srun_log = log_file.with_name(_SRUN_LOG_NAME)
        srun_output = logs.read_excerpt(srun_log, _MAX_LOG_BYTES) if srun_log.exists() else ""
        srun_error = re.search(r"^srun: error: (.+)", srun_output, re.MULTILINE)
        return f"did not start: {srun_error[1]}" if srun_error else "did not start"
    for line in reversed(logs.read_excerpt(log_file, _MAX_LOG_BYTES).splitlines()):
        if line.startswith(STATUS_PREFIX):
            return line.removeprefix(STATUS_PREFIX)
    return f"failed: {logs.read_error_line(log_file)}"


def _remove_shared_directory(shared_directory: Path) -> None:
    with contextlib.suppress(OSError):
        remove_tree(shared_directory)
