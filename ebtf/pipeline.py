"""One installation, from an empty build directory to a published module.

EasyBuild owns the order of its steps, so `run_installation` is a generator: the easyblock resumes it in three steps of
its own, and EasyBuild's steps run in between.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from ebtf import report, validation
from ebtf.core.errors import EbtfError, format_truncated_list
from ebtf.core.records import Status, TestResult
from ebtf.core.results import METADATA_DIRECTORY, BuildInfo, RunResults
from ebtf.exclusions import apply_current_exclusions
from ebtf.publish import builds, manifest, migration
from ebtf.publish.layout import InstallLayout
from ebtf.publish.manifest import Manifest
from ebtf.publish.transaction import InstallMode, InstallTransaction
from ebtf.util.files import remove_tree
from ebtf.validation import ValidationConfig

UNCHANGED_LABEL = "//verify:unchanged"


class Step(StrEnum):
    """The steps that the easyblock adds to EasyBuild's."""

    VERDICT = "verdict"  # before the sanity check
    MODULE_CHECK = "modulecheck"  # after the module step
    COMMIT = "commit"  # last


class Installer(Protocol):
    """What the pipeline needs from an easyblock."""

    version: str

    @property
    def pending_module_file(self) -> Path:
        """The file to which the module step writes the module, outside every module path."""

    def use_runtime_environment(self, load_pending_module: bool = False) -> AbstractContextManager[ValidationConfig]:
        """Leave the build environment, and yield the configuration for validating with the fake or pending module."""

    def validate_new_tensorflow(self) -> RunResults | None:
        """Validate TensorFlow if this run has installed it, and return None otherwise."""

    def report_verdict(self, run: RunResults) -> None:
        """Print the verdict on `run`, and raise an error unless it allows a module."""

    def print_message(self, text: str) -> None:
        """Print and log `text`."""


def run_installation(installer: Installer, transaction: InstallTransaction, mode: InstallMode) -> Iterator[Step]:
    """Take one installation through its stages, and yield the step in which to continue after each."""
    if mode is InstallMode.MODULE_ONLY:
        needs_validation = _resume_tested_build(installer, transaction)
    else:
        transaction.create_build(copy_published=mode is InstallMode.UPDATE)
        needs_validation = True
    directory = transaction.build_directory
    layout = transaction.layout

    yield Step.VERDICT  # EasyBuild fetches, configures, compiles and installs
    if needs_validation:
        run = installer.validate_new_tensorflow() or _revalidate_in_place(installer, directory)
        installer.report_verdict(run)
    stored_manifest = Manifest.load(directory) if needs_validation else None
    tested_digests = stored_manifest.digests if stored_manifest else manifest.compute_digests(directory, layout)

    yield Step.MODULE_CHECK  # EasyBuild runs the sanity check, and writes the module to `pending_module_file`
    module_text = installer.pending_module_file.read_text(encoding="utf-8")
    store_revalidation = _revalidate_if_environment_changed(installer, transaction)
    if transaction.is_new:  # before EasyBuild sets the permissions of its files
        store_revalidation()

    yield Step.COMMIT  # EasyBuild sets the permissions, makes the package, and runs the easyconfig's `tests`
    changed_files = manifest.compare_digests(tested_digests, manifest.compute_digests(directory, layout))
    if installer.pending_module_file.read_text(encoding="utf-8") != module_text:
        changed_files.append("the module file")
    if changed_files:
        raise EbtfError(
            f"Changed since the tests: {format_truncated_list(changed_files)}. Nothing was published.\n"
            f"A test, a sanity check command or a hook has written to {directory}. "
            "Make that change before the tests: in postinstallcmds, or in a post_postproc or module_write hook."
        )
    transaction.commit(module_text, keep_logs=mode is InstallMode.UPDATE)
    if not transaction.is_new:
        with contextlib.suppress(OSError):  # another maintainer's build is validated again next time
            store_revalidation()


def _resume_tested_build(installer: Installer, transaction: InstallTransaction) -> bool:
    """Choose the build that gets the module, and fail without any change unless its stored results allow that.

    Return whether the build has to be validated again, because it has moved.
    """
    layout = transaction.layout
    unpublished_directory = transaction.find_unpublished_build() if transaction.lock else None
    directory = unpublished_directory or builds.find_published_directory(layout)
    if not directory:
        raise EbtfError(f"{layout.prefix} holds no finished installation: eb ended before the tests. Run eb again.")
    transaction.check_module_file()
    if unpublished_directory and layout.is_published:
        installer.print_message(
            f"evaluating the unpublished build in {directory}; remove it to write a module for the published one"
        )
    if not (directory / METADATA_DIRECTORY).exists():  # another easyblock installed it; the module check validates it
        return False
    has_moved = directory == migration.find_legacy_failed_build(layout)
    run = apply_current_exclusions(RunResults.load(directory))
    if changed_files := _find_changed_files(directory, run, transaction.layout):
        message = (
            f"Changed since the tests: {format_truncated_list(changed_files)}. Rebuild, so that these files are tested."
        )
        run.records.append(TestResult(UNCHANGED_LABEL, Status.WRONG_INSTALLATION, message=message))
    installer.report_verdict(run)
    if unpublished_directory:
        transaction.resume_build(unpublished_directory)
    elif directory == layout.prefix and not layout.is_published and transaction.lock:
        transaction.resume_flat_installation()
    if transaction.is_new:  # store the exclusions that let it be published
        run.output_directory = transaction.build_directory / METADATA_DIRECTORY / "results"
        report.save_reports(run)
    return has_moved


def _find_changed_files(directory: Path, run: RunResults, layout: InstallLayout) -> list[str]:
    """Return the files in `directory` that differ from those that `run` tested."""
    stored_manifest = Manifest.load(directory)
    if not stored_manifest:
        return manifest.find_files_modified_after(run, directory, layout)
    if directory == migration.find_legacy_failed_build(layout):
        current_digests = migration.compute_legacy_digests(layout, directory, stored_manifest.digests)
    else:
        current_digests = manifest.compute_digests(directory, layout)
    return manifest.compare_digests(stored_manifest.digests, current_digests)


def _revalidate_in_place(installer: Installer, directory: Path) -> RunResults:
    """Validate the pending build in `directory`, whose TensorFlow an earlier run installed."""
    with installer.use_runtime_environment() as config:
        return validation.revalidate_build(directory, BuildInfo(installer.version), config, output_directory=directory)


def _revalidate_if_environment_changed(installer: Installer, transaction: InstallTransaction) -> Callable[[], None]:
    """Validate the build with the pending module, unless that sets the variables with which it was validated.

    Return a function that stores the new results with the build.
    """
    directory = transaction.build_directory
    with installer.use_runtime_environment(load_pending_module=True) as config:
        if not (names := validation.find_untested_variables(directory, config.module_variables)):
            return lambda: None
        installer.print_message(
            f"validating the installation, as the module sets untested values of {format_truncated_list(names)}"
        )
        if config.parameters.job_array.task_count and transaction.lock:  # the tasks need a shared file system
            output_directory = transaction.layout.get_auxiliary_path("validation")
            remove_tree(output_directory)
        else:
            output_directory = Path(tempfile.mkdtemp(prefix="ebtf-"))
        run = validation.revalidate_build(directory, BuildInfo(installer.version), config, output_directory)
    installer.report_verdict(run)

    def store_revalidation() -> None:
        if transaction.lock:
            validation.store_results(run, directory, config.module_variables)
        remove_tree(output_directory)

    return store_revalidation
