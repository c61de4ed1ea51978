"""The adapter between EasyBuild's steps and the installation's pipeline and transaction."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from easybuild.base import fancylogger
from easybuild.framework.easyblock import EasyBlock
from easybuild.tools.build_log import EasyBuildError, print_warning
from easybuild.tools.config import build_option, build_path, log_path
from easybuild.tools.filetools import copy_file, det_lock_path, mkdir, remove_dir
from easybuild.tools.hooks import MODULE_STEP, PACKAGE_STEP, PERMISSIONS_STEP, SANITYCHECK_STEP, TESTCASES_STEP

from ebtf import pipeline
from ebtf.compile.cache import resume
from ebtf.core.errors import EbtfError
from ebtf.easybuild import compat, parameters
from ebtf.pipeline import Step
from ebtf.publish import manifest, permissions
from ebtf.publish.layout import InstallLayout
from ebtf.publish.transaction import InstallMode, InstallTransaction
from ebtf.util import logs, redaction
from ebtf.util import process as commands


class StagedInstallation(EasyBlock):
    """An easyblock that installs into a build directory of its own, and publishes that in its last step.

    Not for use in an easyconfig: see TestedTensorFlow and TensorFlowBundle.
    """

    builddir: str
    installdir: str
    resume_directory: resume.ResumeDirectory
    transaction: InstallTransaction | None = None  # None unless this run may write a module
    _pipeline: Iterator[Step]

    @cached_property
    def mode(self) -> InstallMode:
        """What this run does with the installation."""
        if self.dry_run or self.cfg["stop"] in ("cfg", "fetch"):
            return InstallMode.DRY_RUN
        if build_option("sanity_check_only"):
            return InstallMode.SANITY_CHECK
        if build_option("module_only") or self.cfg["module_only"]:
            return InstallMode.MODULE_ONLY
        skips_installed = self.cfg["skip"] and self.modules_tool.exist([self.full_mod_name], skip_avail=True)[0]
        return InstallMode.UPDATE if skips_installed or self.cfg["keeppreviousinstall"] else InstallMode.BUILD

    def print_message(self, text: str) -> None:
        """Print and log `text`. print_msg would fold long lines, and with them the paths that users need to copy."""
        text = logs.sanitize_text(text)
        self.log.info("%s", text)
        if not build_option("silent"):
            print(f"== {text}", flush=True)

    def print_warning(self, text: str) -> None:
        """Print and log the warning `text`."""
        print_warning("%s", logs.sanitize_text(text), log=self.log)

    def _init_log(self) -> None:
        """Hide secrets in the log, which is published and holds the environment and all that Bazel prints."""
        redaction.register_secrets(os.environ)
        redaction.register_by_name_variables(parameters.collect_bazel_option_texts(self.cfg), os.environ)
        super()._init_log()
        for handler in fancylogger.getLogger(fname=False, clsname=False).handlers:
            handler.addFilter(logs.redact_log_record)

    @contextlib.contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Convert the plugin's errors and those of the operating system into EasyBuild's."""
        try:
            yield
        except (EbtfError, OSError) as error:
            headline, _, details = logs.sanitize_text(str(error)).partition("\n")
            if details:
                self.print_message(str(error))
            raise self.logged_error(headline, details) from None

    def logged_error(self, headline: str, details: str) -> EasyBuildError:
        """Return an error with `details` in the log alone. `ebtf diagnose` finds it there by this method's name."""
        error = EasyBuildError("%s", f"{headline}\n{details}".strip())
        error.msg = f"{headline} (see above)" if details else headline
        return error

    @staticmethod
    def get_steps(*args: Any, **kwargs: Any) -> list[tuple]:
        """Return EasyBuild's steps, and those in which the pipeline continues."""
        steps = EasyBlock.get_steps(*args, **kwargs)
        names = [step[0] for step in steps]
        insertions = [
            (len(names), Step.COMMIT, "publishing"),
            (names.index(MODULE_STEP) + 1, Step.MODULE_CHECK, "checking the module"),
            (names.index(SANITYCHECK_STEP), Step.VERDICT, "validating the installation"),
        ]
        for index, name, description in insertions:
            steps.insert(index, (name.value, description, [lambda app, name=name: getattr(app, f"{name}_step")], False))
        return steps

    def run_all_steps(self, *args: Any, **kwargs: Any) -> bool:
        """Run the steps, in a transaction if they may change the installation."""
        redaction.unregister_secrets(f"{self.installdir} {self.builddir} {self.mod_filepath}")
        compat.hide_secrets_in_test_report(dict(os.environ))
        with self.convert_errors(), commands.log_commands(self.log.info), contextlib.ExitStack() as stack:
            if self.mode not in (InstallMode.DRY_RUN, InstallMode.SANITY_CHECK):
                self._reject_multi_deps()
                stack.enter_context(self._open_transaction())
            return super().run_all_steps(*args, **kwargs)

    def _reject_multi_deps(self) -> None:
        """Raise an error if the easyconfig iterates over dependencies: only the last build would be tested."""
        build_dependencies = self.cfg.get_ref("builddependencies")
        if len(build_dependencies) > 1 and all(isinstance(item, list) for item in build_dependencies):
            raise EbtfError(
                "multi_deps is not supported, because only one of its builds would be tested. "
                "Write one easyconfig for each version, with a versionsuffix."
            )

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[None]:
        """Set `transaction`, and hold its lock and a resume directory for the duration of the block."""
        log_directory = Path(log_path(ec=self.cfg))
        layout = InstallLayout(
            prefix=Path(self.installdir),
            module_file=Path(self.mod_filepath),
            log_directory_name="easybuild" if log_directory.is_absolute() else log_directory.parts[0],
        )
        self.transaction = transaction = InstallTransaction(
            layout,
            create_directory=lambda directory: mkdir(str(directory), parents=True),
            print_warning=self.print_warning,
            is_read_only=bool(build_option("read_only_installdir")),
            keeps_old_builds=not self.cfg["cleanupoldinstall"],
        )
        self.cfg["cleanupoldinstall"] = True  # or EasyBuild backs up the new, empty build directory
        wait_limit = build_option("wait_on_lock_limit") or 0
        timeout = math.inf if wait_limit < 0 else wait_limit
        with contextlib.ExitStack() as stack:
            stack.callback(self.set_install_directory, layout.prefix)  # where EasyBuild then puts its logs
            stack.enter_context(transaction.acquire_lock(timeout, is_optional=self.mode is InstallMode.MODULE_ONLY))
            if transaction.lock:
                if transaction.lock.is_stale_easybuild_lock(self._get_easybuild_lock()):
                    self.print_message("an earlier run was killed; removing its lock")
                    remove_dir(str(self._get_easybuild_lock()))
                transaction.lock.write_owner()
                self.use_resume_directory(
                    stack.enter_context(resume.acquire_build_directory(Path(self.builddir), Path(build_path())))
                )
                stack.callback(self._finish_transaction, transaction)
            yield

    def _finish_transaction(self, transaction: InstallTransaction) -> None:
        """Discard the resume directory after a commit, or say where the unpublished build is."""
        directory = transaction.build_directory
        if not transaction.is_new:
            return
        if transaction.is_committed:
            if build_option("cleanup_builddir"):
                self.resume_directory.mark_for_removal()
        elif self.cfg["stop"]:
            self.print_message(f"what was installed so far is in {directory}")
        elif (directory / manifest.FILE).exists():
            self._store_log_and_patches(directory / transaction.layout.log_directory_name)
            if not build_option("read_only_installdir"):  # so that another maintainer can finish it
                with contextlib.suppress(EasyBuildError):
                    super().permissions_step()
            if transaction.layout.is_published:
                self.print_message(f"Users keep the previous installation. The unpublished build is in {directory}")

    def _store_log_and_patches(self, log_directory: Path) -> None:
        """Copy the log and the patches to `log_directory`, for a later --module-only run, which has neither."""
        if self.mode is InstallMode.MODULE_ONLY or os.path.isabs(log_path(ec=self.cfg)):  # outside any prefix
            return
        permissions.set_owner_write(log_directory)
        with contextlib.suppress(EasyBuildError):
            for file in (self.logfile, *compat.list_patch_files(self)):
                copy_file(file, log_directory / os.path.basename(file))

    def _get_easybuild_lock(self) -> Path:
        """Return the lock that EasyBuild takes on the prefix, while `installdir` is still the prefix."""
        return Path(det_lock_path(self.installdir.replace("/", "_")))

    def use_resume_directory(self, resume_directory: resume.ResumeDirectory) -> None:
        """Build in the build directory that `resume_directory` belongs to."""
        self.resume_directory = resume_directory
        self.builddir = str(resume_directory.builddir)

    def set_install_directory(self, directory: Path) -> None:
        """Set `installdir` to `directory`, for the extensions and the templates too."""
        self.installdir = str(directory)
        for extension in self.ext_instances:
            extension.installdir = self.installdir
        self.update_config_template_run_step()

    def post_init(self) -> None:
        """Start the pipeline. EasyBuild has locked the prefix by now, also against its own easyblock."""
        if transaction := self.transaction:
            if transaction.lock:
                transaction.lock.write_owner(None if build_option("ignore_locks") else self._get_easybuild_lock())
            self._pipeline = pipeline.run_installation(cast(pipeline.Installer, self), transaction, self.mode)
            next(self._pipeline)
            self.set_install_directory(transaction.build_directory)
        super().post_init()

    def skip_step(self, step: str, skippable: bool) -> bool:
        """Return whether to skip `step`. --module-only skips no check of a build that users do not have yet."""
        if step in Step:
            return step != Step.VERDICT and not self.transaction
        if self.mode is InstallMode.MODULE_ONLY and self.transaction and self.transaction.is_new:
            if step == SANITYCHECK_STEP:
                return bool(build_option("skip_sanity_check")) or step in self.cfg["skipsteps"]
            if step in (PERMISSIONS_STEP, PACKAGE_STEP, TESTCASES_STEP):
                return False
        return super().skip_step(step, skippable)

    def run_step(self, step: str, step_methods: list) -> None:
        """Run one step, and report the plugin's errors as EasyBuild's."""
        with self.convert_errors():
            super().run_step(step, step_methods)

    def run_post_install_commands(self, commands: list[str] | None = None) -> None:
        """Run `commands`, by default postinstallcmds, and keep the links that they make from leading to this build."""
        try:
            super().run_post_install_commands(commands)
        finally:
            if self.transaction:
                self.transaction.redirect_external_links(commands or self.cfg["postinstallcmds"] or [])

    def verdict_step(self) -> None:
        """Continue the pipeline: validate what this run has installed."""
        next(self._pipeline)

    def modulecheck_step(self) -> None:
        """Continue the pipeline: make sure that the module sets the environment that was tested."""
        next(self._pipeline)

    def commit_step(self) -> None:
        """Finish the pipeline: publish the build and its module."""
        next(self._pipeline, None)
