"""The stages of a compilation, in order: `configure_build`, `analyse_build`, `plan_shards` and `compile_wheel`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ebtf.compile import compiler_heap, objects, rules, storage
from ebtf.compile.analysis import Analysis, run_analysis
from ebtf.compile.cache.resume import ResumeDirectory
from ebtf.compile.config import BuildConfig, create_build_config
from ebtf.compile.context import BuildContext
from ebtf.compile.distributed import balance, compile_times
from ebtf.compile.distributed.dispatch import LOCAL_SHARD_INDEX, TIMES_SUFFIX, CompileTaskSpec, distribute_compilation
from ebtf.compile.monitor import ObjectCounter, monitor_build
from ebtf.core.errors import EbtfError, format_truncated_list
from ebtf.suite.parameters import TestParameters
from ebtf.suite.runner.device import BuildTree

# A smaller source tree is compiled before the first estimate of the remaining time, so the query for it is skipped.
MIN_SOURCE_COUNT_FOR_ESTIMATE = 100

type BuildRunner = Callable[[list[str]], None]  # runs EasyBuild's build commands with extra Bazel arguments


def configure_build(
    context: BuildContext, rpath_settings: str, buildopts: str, print_message: Callable[[str], None]
) -> BuildConfig:
    """Print and return the configuration for `context`, and add the plugin's Bazel package to its source tree.

    `rpath_settings` and `buildopts` are passed to `compute_fingerprint`.
    """
    config = create_build_config(context, rpath_settings, buildopts)
    for note in config.notes:
        print_message(note)
    if config.cache and config.build.cuda:
        ResumeDirectory(context.builddir).launcher_scripts.patch_nvcc_wrappers(context.source.root)
    rules.write_package(context.source.root)
    compiler_heap.write_script(context.source.root)
    return config


@dataclass(frozen=True, kw_only=True)
class Compilation:
    """One compilation of TensorFlow. Its public methods are listed in the order in which they run."""

    config: BuildConfig
    resume_directory: ResumeDirectory
    log_file: Path  # for the output of the Bazel commands that do not run through EasyBuild
    print_message: Callable[[str], None]

    @property
    def times_file(self) -> Path:
        """The compile times of this build's attempts and of earlier installations, to be stored with this one."""
        return self.resume_directory.path / compile_times.FILE_NAME

    def validate_outputs(self) -> None:
        """Delete the outputs of an earlier attempt, unless they were built under the fingerprint of `config`."""
        if resume_message := self.resume_directory.validate_fingerprint(self.config.fingerprint):
            self.print_message(resume_message)

    def analyse_build(self, tree: BuildTree, parameters: TestParameters, download_caches: list[Path]) -> Analysis:
        """Select the tests that `parameters` request, and analyse them and the wheel in `tree`, or raise EbtfError."""
        return run_analysis(self.config, tree, parameters, download_caches, self.log_file)

    def plan_shards(self, analysis: Analysis, prefix: Path) -> None:
        """Load the compile times of the installations in and next to `prefix`, and balance the shards of `analysis`."""
        compile_times.add_times(self.times_file, compile_times.load_times(compile_times.find_installed_files(prefix)))
        context = self.config.context
        if not context.job_array.task_count:
            return
        tree = analysis.tree.with_variables(analysis.download_variables)
        summaries = objects.list_compile_actions(tree, analysis.query_targets, self.log_file)
        actions = [balance.CompileAction.parse(description, label) for description, label in summaries]
        times = compile_times.load_times([self.times_file])
        shard_count = context.job_array.task_count + 1  # one for each Slurm task, and one for this node
        shard_by_key = balance.assign_shards(actions, times, shard_count)
        rules.write_shard_aspect(context.source.root, shard_count, shard_by_key, context.version)
        recorded_count = sum(action.source in times for action in actions)
        self.print_message(f"compile actions with a recorded time: {recorded_count:,} of {len(actions):,}")

    def compile_wheel(self, analysis: Analysis, run_build: BuildRunner, shared_directory: Path) -> None:
        """Compile the targets of `analysis` and package the wheel. Raise EbtfError if an input changes meanwhile.

        `run_build(extra_arguments)` runs the commands of EasyBuild's build step. Slurm tasks read their input from
        `shared_directory`.
        """
        with (
            self.track_inputs() as modified_files,
            distribute_compilation(
                self.config, analysis, self.resume_directory, shared_directory, self.print_message
            ) as task_spec,
        ):
            cache_options = []
            if task_spec:
                self._compile_local_shard(analysis, task_spec)
                cache_options = task_spec.cache_options
            cache_hit_count = self._build_wheel_and_tests(analysis, run_build, cache_options)
            if task_spec:
                task_times = compile_times.load_times(shared_directory.glob(f"*{TIMES_SUFFIX}"))
                compile_times.add_times(self.times_file, task_times)
        if task_spec:
            self.print_message(f"actions taken from the cache of the compile tasks: {cache_hit_count:,}")
        if self.config.cache:
            self.print_message(self.resume_directory.launcher_scripts.describe_hits(cache_hit_count))
        if modified_files:
            file_list = format_truncated_list(modified_files)
            raise EbtfError(f"{file_list} changed during the compilation. Run the same command again.")

    def track_inputs(self) -> contextlib.AbstractContextManager[list[str]]:
        """Return the context manager inside which Bazel may compile. See `ResumeDirectory.track_inputs`."""
        return self.resume_directory.track_inputs(self.config.fingerprint, self.config.cache, self.print_message)

    def _compile_local_shard(self, analysis: Analysis, task_spec: CompileTaskSpec) -> None:
        """Compile the shard of `task_spec` that no Slurm task compiles. An error recurs in the final build."""
        bazel = analysis.tree.with_variables(analysis.download_variables).bazel
        with monitor_build(self.resume_directory.path, "Compiling the local shard", self.print_message) as monitor:
            for options in task_spec.list_shard_options(LOCAL_SHARD_INDEX):
                with self._record_times():
                    bazel.build_targets([*options, monitor.bazel_option], task_spec.targets, self.log_file)

    @contextlib.contextmanager
    def _record_times(self) -> Iterator[None]:
        """Add the compile times of the last Bazel command in the block to `times_file`, even if it fails."""
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a full disk must not hide Bazel's error
                compile_times.add_times(self.times_file, compile_times.read_profile(self.resume_directory.bazel_root))

    def _build_wheel_and_tests(self, analysis: Analysis, run_build: BuildRunner, options: list[str]) -> int:
        """Call `run_build` with `options` and the tests of `analysis`, which use the cores that the wheel leaves idle.

        If a target fails that the wheel does not depend on, repeat the call without the tests. Return the number of
        disk cache hits.
        """
        tree = analysis.tree.with_variables(analysis.download_variables)
        wheel_label, *test_targets = analysis.targets
        count_objects = self._create_object_counter(tree, analysis.query_targets)
        cache_hit_count = 0
        with monitor_build(self.resume_directory.path, "Compiling", self.print_message, count_objects) as monitor:
            try:
                with self._record_times():
                    run_build([*options, monitor.bazel_option, *test_targets])
            except EbtfError:
                failed_label = monitor.find_failed_label() if test_targets else ""
                if not failed_label:
                    raise
                if tree.bazel.may_depend_on(wheel_label, failed_label, tree.options, self.log_file):
                    raise
                self.print_message(f"{failed_label} does not build. Only tests need it, so the build continues.")
                cache_hit_count = monitor.count_cache_hits()
                with self._record_times():
                    run_build([*options, monitor.bazel_option])
            return cache_hit_count + monitor.count_cache_hits()

    def _create_object_counter(self, tree: BuildTree, targets: list[str]) -> ObjectCounter | None:
        """Return a counter of the object files of `targets` in `tree`, or None if no time estimate is shown."""
        if storage.count_source_files(self.config.context) < MIN_SOURCE_COUNT_FOR_ESTIMATE:
            return None
        action_count = len(objects.list_compile_actions(tree, targets, self.log_file))
        if not action_count:
            return None
        self.print_message(f"compile actions: {action_count:,}")
        return lambda: (objects.count_object_files(tree.bazel.output_user_root), action_count)
