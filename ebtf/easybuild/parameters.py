"""Define, read and validate the plugin's easyconfig parameters."""

import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ebtf.compile.cache.disk_cache import DiskCache
from ebtf.compile.context import BuildContext, Finding
from ebtf.compile.distributed import dispatch
from ebtf.compile.jobs import compute_job_count
from ebtf.core.errors import EbtfError, suggest_closest_match
from ebtf.core.results import BuildInfo
from ebtf.exclusions import Policy
from ebtf.host.node import Node
from ebtf.slurm.jobs import JobArray
from ebtf.suite.parameters import TestParameters
from ebtf.suite.settings import ExecutionSettings
from ebtf.util.process import expand_shell_arguments

MAX_BUILD_TASKS = 64
SOURCE_BUILD_PARAMETERS: dict[str, tuple[Any, str]] = {
    "test_targets": (None, "Bazel targets to test. Unset: the small tests of core, cc, c and python. Empty: none"),
    "test_tag_filters_cpu": (None, "Tag filter for the CPU tests. Unset: derived from the build. Empty: no CPU tests"),
    "test_tag_filters_gpu": (None, "Tag filter for the GPU tests. Unset: derived from the build. Empty: no GPU tests"),
    "test_fork": (None, "Run Python tests through the fork server. Unset: if a sample has equal results both ways"),
    "test_slurm_tasks": (0, "Number of tasks in the Slurm job array that runs the tests of the installation"),
    "test_slurm_options": ("", "Options for sbatch, such as '--partition=gpu --gres=gpu:1'"),
    "build_slurm_tasks": (None, "Slurm tasks for distributed compilation. Unset: $EBTF_BUILD_SLURM_TASKS"),
    "build_slurm_options": (None, "Options for sbatch, for those tasks. Unset: $EBTF_BUILD_SLURM_OPTIONS"),
    "verify_installation": (True, "Check the numerical results, libraries and files of the installation"),
    "max_slowdown": (None, "Fail if a workload takes this many times as long as with NumPy or on one core"),
    "with_librt": (None, "Link with -lrt. Unset: if the toolchain needs it"),
    "with_libdl": (None, "Link with -ldl. Unset: if the toolchain needs it"),
}
# A wheel's easyconfig compiles nothing, and lacks the parameters of EasyBuild's TensorFlow easyblock.
WHEEL_PARAMETERS: dict[str, tuple[Any, str]] = {
    **{
        name: SOURCE_BUILD_PARAMETERS[name]
        for name in SOURCE_BUILD_PARAMETERS
        if not name.startswith(("with_", "build_"))
    },
    "test_source": (None, "TensorFlow's source archive, for its Python tests: a name, or a dictionary as in sources"),
    "testopts_gpu": ("", "Options for `bazel test` on the GPU"),
    "test_max_parallel": (None, "Maximum number of tests that run in parallel"),
}


def read_test_parameters(cfg: Any, skipped: bool, ignore_failure: bool) -> TestParameters:
    """Return the test parameters of the easyconfig `cfg`. Raise `EbtfError` if a value is invalid.

    `skipped` and `ignore_failure` are the values of --skip-test-step and --ignore-test-failure.
    """
    for name in ("test_fork", "verify_installation"):
        if cfg[name] not in (None, True, False):
            raise EbtfError(f"{name} is {cfg[name]!r}. Set it to True or False, without quotes.")
    for name in ("test_max_parallel", "test_slurm_tasks"):
        if not str(cfg[name] or 0).isdecimal():
            raise EbtfError(f"{name} is {cfg[name]!r}. Set it to a non-negative integer.")
    max_slowdown = cfg["max_slowdown"]
    if max_slowdown is not None and (type(max_slowdown) not in (int, float) or not max_slowdown > 1):
        raise EbtfError(f"max_slowdown is {max_slowdown!r}. Set it to a number greater than 1, without quotes.")
    targets = cfg["test_targets"]
    tags = {device: cfg[f"test_tag_filters_{device}"] for device in ("cpu", "gpu")}
    skip_conditions = {
        "the test step is skipped": skipped,
        "test_targets is empty": targets is not None and not targets,
        "both tag filters are empty": all(text == "" for text in tags.values()),
    }
    return TestParameters(
        skip_reason=next((reason for reason, applies in skip_conditions.items() if applies), ""),
        targets=targets,
        tag_filters=tags,
        settings=ExecutionSettings(
            shell_prefix=cfg["pretestopts"],
            options={"cpu": cfg["testopts"], "gpu": cfg["testopts_gpu"]},
            job_count=int(cfg["test_max_parallel"] or 0) or None,
            use_fork_server=cfg["test_fork"],
        ),
        job_array=JobArray(int(cfg["test_slurm_tasks"] or 0), expand_shell_arguments(cfg["test_slurm_options"])),
        verify=is_verification_enabled(cfg),
        ignore_failure=ignore_failure,
        max_slowdown=max_slowdown,
    )


def read_build_job_array(cfg: Any) -> JobArray:
    """Return the job array for distributed compilation, from `cfg` or else from $EBTF_BUILD_SLURM_*."""
    tasks = _get_parameter_or_variable(cfg, "build_slurm_tasks")
    options = _get_parameter_or_variable(cfg, "build_slurm_options")
    count = str(tasks).strip() or "0"
    if not count.isdecimal() or int(count) > MAX_BUILD_TASKS:
        raise EbtfError(f"build_slurm_tasks is {tasks!r}. Set it to an integer from 0 to {MAX_BUILD_TASKS}.")
    return JobArray(int(count), expand_shell_arguments(options))


def _get_parameter_or_variable(cfg: Any, name: str) -> Any:
    """Return the parameter `name` of `cfg` or, if it is unset, the variable $EBTF_<NAME>."""
    return os.environ.get(f"EBTF_{name.upper()}", "") if cfg[name] is None else cfg[name]


def collect_bazel_option_texts(cfg: Any) -> list[str]:
    """Return the shell text of each parameter that applies options for Bazel, in `cfg` and in its extensions."""
    names = ("buildopts", "testopts", "testopts_gpu")
    tables = [{name: cfg.get_ref(name) for name in names if name in cfg}, cfg.get_ref("exts_default_options")]
    tables += [item[2] for item in cfg.get_ref("exts_list") if not isinstance(item, str) and len(item) > 2]
    values = [table[name] for table in tables for name in names if table.get(name)]
    return [value if isinstance(value, str) else " ".join(value) for value in values]


def is_verification_enabled(cfg: Any) -> bool:
    """Return whether `verify_installation` is true or unset in `cfg`."""
    return cfg["verify_installation"] is None or bool(cfg["verify_installation"])


def check_site_configuration(
    context: BuildContext,
    get_parameters: Callable[[], TestParameters],
    unknown_names: Collection[str],
    valid_names: Collection[str],
) -> Iterator[Finding]:
    """Yield the errors in the test parameters, the exclusions, and the Slurm and cache settings.

    They would otherwise appear only after the compilation. `unknown_names` are extension options that EasyBuild does
    not know; each is reported if it resembles one of `valid_names`.
    """
    for name in unknown_names:  # EasyBuild ignores these silently
        if name not in ("modulename", "nosource", "source_tmpl") and (hint := suggest_closest_match(name, valid_names)):
            yield Finding("easyconfig", f"The TensorFlow extension has no option {name!r}.", hint.strip(), fatal=False)
    build = BuildInfo(context.version)
    checks = {
        "test parameters": lambda: get_parameters().create_filter(build, ""),
        "exclusions": lambda: Policy.load(build, Node.detect()),
        "Slurm": lambda: _check_test_slurm(get_parameters()),
        "Slurm for the compile": lambda: _check_build_slurm(context),
        "cache": lambda: DiskCache.from_environment(context.env),
    }
    reported_messages = set()
    for name, check in checks.items():
        try:
            check()
        except EbtfError as error:
            if str(error) not in reported_messages:
                reported_messages.add(str(error))
                yield Finding(name, str(error), "Fix this setting, and run the same command again.")


def _check_test_slurm(parameters: TestParameters) -> None:
    """Raise `EbtfError` if Slurm would reject the job array that `parameters` request for the tests."""
    if parameters.job_array.task_count and not parameters.skip_reason:
        parameters.job_array.validate()


def _check_build_slurm(context: BuildContext) -> None:
    """Raise `EbtfError` if Slurm would reject the job array for distributed compilation."""
    if context.job_array.task_count and not context.job_array.runs_in_allocation:
        dispatch.add_core_count(context.job_array, compute_job_count(context)).validate()
