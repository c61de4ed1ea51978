"""The table of usage checks, and running them in parallel."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo
from ebtf.core.worker_process import run_worker
from ebtf.host import limits
from ebtf.verify.runner import LABEL_PREFIX, attach_log
from ebtf.verify.usage.extensions import check_extensions
from ebtf.verify.usage.import_order import check_import_order
from ebtf.verify.usage.inventory import TENSORFLOW_PACKAGES, Inventory
from ebtf.verify.usage.launcher import Launcher
from ebtf.verify.usage.metadata_checks import check_requirements, check_shadowing
from ebtf.verify.usage.results import create_result
from ebtf.verify.usage.scripts import check_scripts
from ebtf.verify.usage.virtual_environment import check_virtual_environment
from ebtf.worker.verify.events import get_log_filename

MAX_PARALLEL_CHECKS = 4
MEMORY_PER_CHECK_MB = 1500  # TensorFlow and the C++ compiler
LEGACY_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"


def check_keras(inventory: Inventory, launcher: Launcher) -> TestResult:
    """Fit, save and load a model with the default implementation of tf.keras."""
    is_bundled = any((inventory.location / name / "python/keras/api").is_dir() for name in TENSORFLOW_PACKAGES)
    if not is_bundled and not inventory.expects_package("keras"):
        return create_result(Status.SKIPPED, "Keras is neither required nor installed")
    launcher = launcher.with_variables(KERAS_BACKEND="tensorflow", **{LEGACY_KERAS_VARIABLE: "0"})
    return launcher.run_function("keras_model.check_keras")


def check_legacy_keras(inventory: Inventory, launcher: Launcher) -> TestResult:
    """Fit, save and load a model with tf_keras, if the environment selects or has it."""
    value = inventory.legacy_keras_setting
    is_selected = value in ("1", "true", "True")  # the values that TensorFlow accepts
    if not is_selected and not inventory.expects_package("tf_keras"):
        return create_result(Status.SKIPPED, f"{LEGACY_KERAS_VARIABLE} is not set, and tf_keras is not installed")
    result = launcher.with_variables(**{LEGACY_KERAS_VARIABLE: "1"}).run_function("keras_model.check_keras")
    if result.status is Status.FAILED and not inventory.expects_package("tf_keras"):
        message = f"{LEGACY_KERAS_VARIABLE}={value} selects tf_keras, which is not installed, so tf.keras fails"
        return replace(result, message=message)
    return result


def check_tensorboard(inventory: Inventory, launcher: Launcher) -> TestResult:
    """Write a summary and a profile, and read them with TensorBoard."""
    return launcher.run_function(
        "summaries.check_summaries",
        has_tensorboard=inventory.expects_package("tensorboard"),
        has_profile_plugin=any(map(inventory.expects_package, ("tensorboard_plugin_profile", "xprof"))),
    )


# Each key is part of a label, //verify/usage:KEY, and must not change. The slowest checks start first.
CHECKS: dict[str, Callable[[Inventory, Launcher], TestResult]] = {
    "custom_op": lambda _, launcher: launcher.run_function("custom_op.check_custom_op"),
    "import_order": check_import_order,
    "keras": check_keras,
    "tf_keras": check_legacy_keras,
    "tensorboard": check_tensorboard,
    "scripts": check_scripts,
    "extensions": check_extensions,
    "venv": check_virtual_environment,
    "requirements": lambda inventory, _: check_requirements(inventory),
    "shadowing": lambda inventory, _: check_shadowing(inventory),
}


def run_usage_checks(
    build: BuildInfo,
    env: Mapping[str, str],
    output_directory: Path,
    log_directory: Path,
    timeout: float,
    is_skipped: Callable[[str], bool],
) -> list[TestResult]:
    """Run CHECKS on the TensorFlow that `build.python` imports in `env`, and return a result for each.

    `timeout` limits each step of a check, in seconds. `log_directory` is relative to `output_directory`. A check
    does not run if `is_skipped` returns true for its label.
    """
    (output_directory / log_directory).mkdir(parents=True, exist_ok=True)
    cancelled = threading.Event()

    def run_check(name: str) -> TestResult:
        log_path = log_directory / get_log_filename(f"usage:{name}")
        (output_directory / log_path).unlink(missing_ok=True)
        if is_skipped(_get_label(name)):
            return TestResult(label=_get_label(name), status=Status.SKIPPED)
        launcher = Launcher(
            python=build.python, env=env, log_path=output_directory / log_path, timeout=timeout, cancelled=cancelled
        )
        start_time = time.monotonic()
        try:
            result = CHECKS[name](inventory, launcher)
        except (EbtfError, OSError, ValueError) as error:  # such as an unreadable or damaged metadata file
            result = create_result(Status.FAILED, f"{type(error).__name__}: {error}")
        duration = round(time.monotonic() - start_time, 3)
        result = replace(result, label=_get_label(name), duration_seconds=duration)
        return attach_log(result, output_directory, log_path)

    try:
        inventory = read_inventory(build, env, timeout)
    except EbtfError as error:
        return [TestResult(label=_get_label(name), status=Status.NOT_RUN, message=str(error)) for name in CHECKS]
    memory_slot_count = limits.get_memory_limit_mb() // MEMORY_PER_CHECK_MB
    with ThreadPoolExecutor(max(1, min(MAX_PARALLEL_CHECKS, limits.get_core_count(), memory_slot_count))) as executor:
        try:
            return list(executor.map(run_check, CHECKS))
        finally:
            cancelled.set()  # the workers have their own process groups, so Ctrl-C does not reach them


def read_inventory(build: BuildInfo, env: Mapping[str, str], timeout: float) -> Inventory:
    """Return the inventory of `build.python` in `env`. Raise EbtfError if it does not respond within `timeout`."""
    result = run_worker(build.python, "usage.describe_interpreter", {}, env=env, timeout=timeout)
    if result.error:
        raise EbtfError(f"Cannot read the search path of {build.python}: {result.error}")
    return Inventory(
        build=build,
        env=env,
        search_path=[Path(path) for path in dict.fromkeys(result.value["search_path"])],
        user_directories=[Path(path) for path in result.value["user_directories"]],
        is_virtual_environment=result.value["is_virtual_environment"],
        legacy_keras_setting=result.value["legacy_keras_setting"],
        markers=result.value["markers"],
    )


def _get_label(check_name: str) -> str:
    return f"{LABEL_PREFIX}usage:{check_name}"
