"""Run the tests of one device with `bazel test`, against the installation or in the build tree."""

import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from ebtf.bazel import flags
from ebtf.bazel.client import Bazel, get_query_startup_options
from ebtf.bazel.events import BuildEventParser
from ebtf.bazel.options import remove_repeated_options
from ebtf.core.installation import Installation
from ebtf.core.records import Outcome, Status, TestResult
from ebtf.core.results import RunResults
from ebtf.exclusions import Policy
from ebtf.host.gpus import Gpu
from ebtf.suite.model import Suite, TestTarget
from ebtf.suite.runner import dependencies, fork_server, gpu_slots, watcher, workspace
from ebtf.suite.runner.environment import SUPPLIED_PACKAGES_DIRECTORY, DeviceEnvironment
from ebtf.suite.runner.retry import retry_in_isolation
from ebtf.util.names import make_unique_name

MAX_ATTEMPTS = 3
MAX_TMPDIR_LENGTH = 75  # a socket's path has at most 107 bytes, and multiprocessing appends 32 to TMPDIR
# These follow the site's options and override them, because the verdict depends on them.
MANDATORY_OPTIONS = [
    *(f"--{kind}_filters=" for kind in ("build_tag", "test_tag", "test_size", "test_timeout", "test_lang")),
    "--keep_going",
    "--test_keep_going",
    "--nocache_test_results",
    "--test_output=summary",
]
_INHERITED_STARTUP_OPTION = re.compile(r"--(no)?batch$|--(\w+_timeout_secs|host_jvm_args|server_javabase)=")


@dataclass
class BuildTree:
    """The Bazel workspace in which TensorFlow was compiled. Tests that cannot use an installation run there."""

    bazel: Bazel
    options: list[str]  # the options of the build, so that nothing is recompiled
    lock: threading.Lock = field(default_factory=threading.Lock)  # an output base runs one command at a time
    parsed_options: list[str] = field(default_factory=list)  # `options` as Bazel expands them, with every bazelrc

    def with_variables(self, variables: dict[str, str]) -> BuildTree:
        """Return this build tree with `variables` added to Bazel's environment."""
        bazel = replace(self.bazel, env={**self.bazel.env, **variables})
        return replace(self, bazel=bazel)


@dataclass(kw_only=True)
class DeviceTestRunner:
    """Runs the tests of one device: "cpu" or "gpu"."""

    device: str
    job_count: int  # the maximum number of concurrent tests
    suite: Suite
    installation: Installation
    policy: Policy
    run: RunResults
    scratch_directory: Path
    cancelled: threading.Event
    build_startup_options: Sequence[str] = ()  # Bazel startup options of the build; they suit the site's file systems

    @cached_property
    def _environment(self) -> DeviceEnvironment:
        return DeviceEnvironment(
            device=self.device,
            job_count=self.job_count,
            suite=self.suite,
            installation=self.installation,
            scratch_directory=self.scratch_directory,
        )

    def allocate_gpu_slots(self) -> list[Gpu]:
        """Return a GPU for each test that can run concurrently under the effective memory limit."""
        memory_limit_mb = gpu_slots.get_memory_limit(self._environment.site_variables)
        return gpu_slots.allocate_gpu_slots(self.run.node.gpus, self.job_count, self.run.build.version, memory_limit_mb)

    def resolve_dependencies(self, tests: Sequence[TestTarget]) -> dict[str, list[str]]:
        """Supply the test-only modules that ebtf has. Return, by label, the others that each of `tests` lacks."""
        installation_tests = [test for test in tests if not test.build_tree_reason]
        if not installation_tests:
            return {}
        missing_modules = dependencies.resolve_test_dependencies(
            self.suite,
            installation_tests,
            self.installation.build.python,
            self._environment.get_test_variables(),
            self.scratch_directory / SUPPLIED_PACKAGES_DIRECTORY,
        )
        return {} if self._has_run_under() else missing_modules  # the wrapper may provide them

    def run_in_build_tree(self, tests: Sequence[TestTarget], build_tree: BuildTree) -> Iterator[TestResult]:
        """Run `tests` in `build_tree`, and yield their results.

        A failed test gets two more attempts, serially, because it cannot be rerun after the build tree is deleted.
        """
        bazel = replace(build_tree.bazel, shell_prefix=self.suite.settings.shell_prefix)
        plugin_options = [*build_tree.options, "--nosubcommands"]
        build_options = [*build_tree.options, *build_tree.parsed_options]
        test_options = remove_repeated_options(self._environment.site_options, build_options)

        def rerun_serially(failed_tests: Sequence[TestTarget]) -> Iterator[TestResult]:
            retry_options = ["--local_test_jobs=1", f"--flaky_test_attempts={MAX_ATTEMPTS - 1}"]
            site_options = [*test_options, *retry_options]
            return self._run_bazel_test(bazel, failed_tests, plugin_options, site_options, exclusive_gpu=True)

        with build_tree.lock:
            records = self._run_bazel_test(bazel, tests, plugin_options, test_options)
            yield from retry_in_isolation(records, tests, self._should_retry_in_build_tree, rerun_serially, "serially")

    def run_on_installation(self, tests: Sequence[TestTarget]) -> Iterator[TestResult]:
        """Run `tests` against the installation, through the fork server if that is safe, and yield their results."""
        if not self._may_use_fork_server():
            records = self._run_in_workspace(tests)
            rerun_tests = partial(self._run_in_workspace, exclusive_gpu=True)
            yield from retry_in_isolation(records, tests, self._is_gpu_out_of_memory, rerun_tests, "on an unshared GPU")
            return

        log_path = self._get_new_log_path("fork-server")
        python = self.installation.build.python
        env = self._environment.get_test_variables()
        with fork_server.start_fork_server(python, env, self.scratch_directory, log_path, self.cancelled) as options:
            if options is None:  # in new processes, each test would hang until its own timeout
                message = f"Importing TensorFlow timed out after {fork_server.IMPORT_TIMEOUT:g} s."
                relative_log_path = str(log_path.relative_to(self.run.output_directory))
                for test in tests:
                    yield TestResult(test.label, Status.NOT_RUN, message=message, log_path=relative_log_path)
            elif options:
                yield from self._run_with_fork_server(tests, options)
            else:
                self._add_no_fork_note("the fork server could not import TensorFlow")
                yield from self._run_in_workspace(tests)

    def _run_with_fork_server(self, tests: Sequence[TestTarget], fork_options: Sequence[str]) -> Iterator[TestResult]:
        """Run `tests` and yield their results. `fork_options` are the Bazel options that select the fork server.

        Unless the settings force forking, a sample first runs both forked and in new processes, and its new-process
        results are recorded. The remaining tests are forked only if the two sets of results are consistent.
        """
        sample = [] if self.suite.settings.use_fork_server else fork_server.choose_sample(tests, self.run.build.version)
        remaining_tests = [test for test in tests if test not in sample]
        forkable_labels = {test.label for test in remaining_tests if test.forkable}
        if not forkable_labels:
            yield from self._run_in_workspace(tests)
            return

        forked_records = list(self._run_forked(sample, fork_options))
        new_process_records = []
        for record in self._run_in_workspace(sample):
            new_process_records.append(record)
            yield record
        if discrepancy := fork_server.find_discrepancy(forked_records, new_process_records):
            self._add_no_fork_note(discrepancy)
            yield from self._run_in_workspace(remaining_tests)
            return

        def should_retry(record: TestResult) -> bool:
            # A test that was not forkable has still had the shorter timeout of forked tests.
            return record.label in forkable_labels or record.status is Status.TIMED_OUT

        records = self._run_forked(remaining_tests, fork_options)
        yield from retry_in_isolation(
            records, remaining_tests, should_retry, self._run_in_workspace, "in a new process"
        )

    def _run_forked(self, tests: Sequence[TestTarget], fork_options: Sequence[str]) -> Iterator[TestResult]:
        """Run `tests` with `fork_options`, and yield their results. A small test gets at most `job_count` shards."""
        # Each shard has a startup cost. Larger tests gain little from fewer shards, and some of them then fail.
        resharded_tests = []
        for test in tests:
            if test.size == "small" and test.forkable:
                test = replace(test, shard_count=min(test.shard_count, self.job_count))
            resharded_tests.append(test)
        timeout_option = fork_server.get_timeout_option(self._environment.site_options)
        return self._run_in_workspace(resharded_tests, [*fork_options, timeout_option])

    def _may_use_fork_server(self) -> bool:
        """Return whether tests may be forked. If the site's wrappers prevent that, add a note to the run."""
        settings = self.suite.settings
        if settings.use_fork_server is False or self.device == "gpu":  # a CUDA context is invalid after fork()
            return False
        if settings.shell_prefix.strip() or self._has_run_under():
            self._add_no_fork_note("pretestopts and --run_under would not apply to forked tests")
            return False
        return True

    def _has_run_under(self) -> bool:
        """Return whether the site wraps the tests that run against the installation with --run_under."""
        return any(option.startswith("--run_under=") for option in self._environment.get_portable_site_options())

    def _add_no_fork_note(self, reason: str) -> None:
        """Add a note to the run that says that the fork server was not used, for `reason`."""
        self.run.notes.append(f"Tests ran in new processes, because {reason}.")

    def _should_retry_in_build_tree(self, record: TestResult) -> bool:
        """Return whether `record` is a failure that no exclusion covers, or was caused by a lack of GPU memory.

        Other timeouts are not retried, because each attempt would take another hour.
        """
        if record.status is Status.FAILED and self.policy.apply_exclusions(record).outcome is Outcome.FAILED:
            return True
        return self._is_gpu_out_of_memory(record)

    def _is_gpu_out_of_memory(self, record: TestResult) -> bool:
        """Return whether the log of `record` suggests that concurrent tests left too little GPU memory."""
        if self.device != "gpu":
            return False
        log_text = (self.run.output_directory / record.log_path).read_text(encoding="utf-8")
        return bool(gpu_slots.OUT_OF_MEMORY_ERROR.search(log_text))

    def _run_in_workspace(
        self, tests: Sequence[TestTarget], extra_options: Sequence[str] = (), exclusive_gpu: bool = False
    ) -> Iterator[TestResult]:
        """Generate a workspace for `tests`, run them against the installation with `extra_options`, and yield results.

        `extra_options` override the site's. If `exclusive_gpu` is true, each GPU runs one test at a time.
        """
        if not tests:
            return
        environment = self._environment
        variables = environment.get_test_variables()
        bazel_env = dict(environment.bazel_env)
        if len(variables["TMPDIR"]) <= MAX_TMPDIR_LENGTH:  # Bazel ignores --test_env=TMPDIR, and passes on its own
            bazel_env["TMPDIR"] = variables["TMPDIR"]
        # Values that are passed by name reach the tests through Bazel's environment, never through an option or script.
        for name in environment.list_by_name_variables():
            value = variables.pop(name, None)
            if value is not None and value != environment.site_variables.get(name):
                bazel_env[name] = value
        # Bazel corrupts non-ASCII characters in options, so such values are written into each test's script.
        script_variables = {name: value for name, value in variables.items() if not value.isascii()}
        option_variables = {name: value for name, value in variables.items() if value.isascii()}

        workspace_directory = self.scratch_directory / self.device
        workspace.write_workspace(workspace_directory, tests, self.suite.files_directory, script_variables)
        bazel = self._create_bazel_client(workspace_directory, bazel_env)
        plugin_options = [
            "--spawn_strategy=standalone",
            "--test_strategy=standalone",
            f"--jobs={self.job_count}",
            *workspace.BAZEL_OPTIONS,
            *_format_test_env_options(option_variables),
        ]
        site_options = [*environment.get_portable_site_options(), *extra_options]
        if "PYTHONPATH" in variables:  # repeated last, because it combines the site's value with the suite's packages
            site_options.append(f"--test_env=PYTHONPATH={variables['PYTHONPATH']}")
        yield from self._run_bazel_test(bazel, tests, plugin_options, site_options, exclusive_gpu)

    def _create_bazel_client(self, workspace_directory: Path, env: dict[str, str]) -> Bazel:
        """Return a client that runs Bazel in the generated `workspace_directory` with the environment `env`."""
        bazel = Bazel(
            workspace=workspace_directory,
            output_user_root=self.scratch_directory / "bazel",
            env=env,
            executable=self.installation.bazel,
            shell_prefix=self.suite.settings.shell_prefix,
        )
        bazel_version = bazel.get_major_version()
        inherited_options = filter(_INHERITED_STARTUP_OPTION.match, self.build_startup_options)
        bazel.startup_options = [*get_query_startup_options(bazel_version), *inherited_options]
        bazel.common_options = flags.get_workspace_options(bazel_version)
        return bazel

    def _run_bazel_test(
        self,
        bazel: Bazel,
        tests: Sequence[TestTarget],
        plugin_options: list[str],
        site_options: list[str],
        exclusive_gpu: bool = False,
    ) -> Iterator[TestResult]:
        """Run `bazel test` once, and yield a result for each of `tests`.

        `site_options` follow `plugin_options` and override them. If `exclusive_gpu` is true, each GPU runs one test
        at a time.
        """
        if not tests or self.cancelled.is_set():
            return
        options = ["--test_timeout=3600", *plugin_options]
        options += [f"--local_test_jobs={self.job_count}", "--flaky_test_attempts=1"]
        options += _format_test_env_options(self._environment.get_isolation_variables())
        for test in filter(self._is_flaky, tests):
            options.append(f"--flaky_test_attempts=^{_escape_label(test.label)}$@{MAX_ATTEMPTS}")

        # This resolves the site's variables before any test runs, which also registers their values for redaction.
        has_site_limit = gpu_slots.MEMORY_LIMIT_VARIABLE in self._environment.site_variables
        wrapper_label = watcher.get_wrapper_label(watcher.get_run_under([*plugin_options, *site_options]))
        if self.device == "gpu":
            slots = self.run.node.gpus if exclusive_gpu else self.allocate_gpu_slots()
            site_options = gpu_slots.create_gpu_options(slots, self.scratch_directory, site_options, has_site_limit)
        options += site_options
        if tests[0].build_tree_reason:  # in the generated workspace, run_test.sh detects crashes
            run_under = watcher.get_run_under([*plugin_options, *site_options])
            if wrapper_label not in run_under:  # gpu_slot.sh has replaced it
                wrapper_label = ""
            options += watcher.create_watcher(bazel.workspace, tests, run_under, wrapper_label)
        options += MANDATORY_OPTIONS

        test_labels = [test.label for test in tests]
        console_log = self._get_new_log_path(f"bazel-{self.device}")
        parser = BuildEventParser(
            output_directory=self.run.output_directory,
            device=self.device,
            tested_against=tests[0].tested_against,
            console_log=console_log,
            python_labels={test.label for test in tests if test.rule_kind == "py_test"},
        )
        events = bazel.stream_events("test", options, test_labels, console_log)
        yield from parser.iter_results(events, test_labels)

    def _is_flaky(self, test: TestTarget) -> bool:
        """Return whether `test` gets MAX_ATTEMPTS, because its BUILD file or an exclusion marks it as flaky."""
        exclusion = self.policy.resolve_exclusion(test.label, self.device)
        return test.flaky or (exclusion is not None and exclusion.expect == "flaky")

    def _get_new_log_path(self, base_name: str) -> Path:
        """Return the first unused path of the form logs/`base_name`-N.log in the output directory, for N = 1, 2, ..."""
        log_directory = self.run.output_directory / "logs"
        log_directory.mkdir(parents=True, exist_ok=True)
        name = make_unique_name(base_name, lambda name: (log_directory / f"{name}.log").exists(), always_numbered=True)
        return log_directory / f"{name}.log"


def _format_test_env_options(variables: dict[str, str]) -> list[str]:
    """Return a --test_env option for each of `variables`."""
    return [f"--test_env={name}={value}" for name, value in variables.items()]


def _escape_label(label: str) -> str:
    """Return a regular expression for `label` that contains no "," or "@", at which Bazel splits the option's value."""
    return re.escape(label).replace(",", r"\x2c").replace("@", r"\x40")
