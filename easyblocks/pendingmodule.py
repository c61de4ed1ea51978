"""A module that is written, loaded and packaged outside the module tree until the installation is committed."""

import contextlib
import os
import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from easybuild.framework.easyblock import StopException
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option, install_path
from easybuild.tools.environment import setvar
from easybuild.tools.filetools import copy_file, mkdir
from easybuild.tools.hooks import MODULE_STEP
from easybuild.tools.modules import get_software_root_env_var_name

from easybuild.easyblocks.generic.stagedinstallation import StagedInstallation
from ebtf.core.errors import EbtfError
from ebtf.easybuild import compat
from ebtf.pipeline import Step
from ebtf.publish import builds, links, modulefile, prefix
from ebtf.publish.builds import BuildState
from ebtf.publish.layout import BUILDS_DIRECTORY
from ebtf.publish.transaction import InstallTransaction
from ebtf.util import logs
from ebtf.util.files import remove_tree


class PendingModule(StagedInstallation):
    """A staged installation whose module step writes to a temporary module tree.

    Not for use in an easyconfig: see TestedTensorFlow and TensorFlowBundle.
    """

    _loads_fake_module = False

    @cached_property
    def _pending_tree(self) -> Path:
        """The directory that takes the place of --installpath-modules until the commit."""
        return Path(tempfile.mkdtemp(prefix="modules-"))

    @property
    def pending_module_file(self) -> Path:
        """The file to which the module step writes the module."""
        assert self.transaction
        return self._pending_tree / os.path.relpath(self.transaction.layout.module_file, install_path("mod"))

    def run_all_steps(self, *args: Any, **kwargs: Any) -> bool:
        """Run the steps, and delete the pending module, which a later installation in this process could load."""
        try:
            return super().run_all_steps(*args, **kwargs)
        finally:
            remove_tree(self._pending_tree)

    def run_step(self, step: str, step_methods: list) -> None:
        """Run one step. From the module step to the commit, it and its hooks see the pending module tree."""
        is_pending = bool(self.transaction) and (step == MODULE_STEP or self.pending_module_file.exists())
        try:
            with contextlib.ExitStack() as stack:
                if is_pending and step != Step.COMMIT:
                    stack.enter_context(compat.redirect_module_tree(self, self._pending_tree))
                super().run_step(step, step_methods)
        except StopException:
            if is_pending:  # a --stop at or after the module step still gives a module
                if step == MODULE_STEP:
                    self.modulecheck_step()
                    self.permissions_step()
                self.commit_step()
            raise

    def remove_module_file(self) -> None:
        """Leave the module to its users until the commit replaces it."""

    def make_module_step(self, fake: bool = False) -> str:
        """Write the module. Its search paths name the build directory, and its root variable the prefix."""
        if fake or not (transaction := self.transaction):
            return super().make_module_step(fake=fake)

        def rewrite_text(path: str, text: str) -> str:
            if path == self.mod_filepath:
                return self._adapt_module_text(text, transaction)
            is_devel_module = Path(path).is_relative_to(self.installdir)  # it has the build's variables
            return logs.sanitize_text(text) if is_devel_module else text

        if transaction.is_new:
            mkdir(os.path.join(self.installdir, transaction.layout.log_directory_name))
        with compat.filter_written_files(rewrite_text):
            return super().make_module_step()

    def _adapt_module_text(self, text: str, transaction: InstallTransaction) -> str:
        """Return the published form of `text`, the module that EasyBuild composed for the build directory."""
        layout = transaction.layout
        directory = transaction.build_directory
        if directory == layout.prefix:
            return text
        generator = self.module_generator
        root_variable = get_software_root_env_var_name(self.name)
        text = text.replace(
            generator.set_environment(root_variable, "", relpath=True),
            generator.set_environment(root_variable, str(layout.prefix)),
        )
        published_directory = builds.find_published_directory(layout)
        old_directories = {published_directory, *builds.find_builds(layout, BuildState.SUPERSEDED)} - {directory}
        text += modulefile.render_unload_statements(text, sorted(filter(None, old_directories)), generator.SYNTAX)
        return modulefile.render_root(text, layout.prefix, directory, generator.SYNTAX)

    def load_fake_module(self, *args: Any, **kwargs: Any) -> tuple[str, dict[str, str]]:
        """Load EasyBuild's fake module, and neither the pending nor the published one."""
        fake_directory = os.path.join(self.module_generator.get_modules_path(fake=True), self.mod_subdir)
        with compat.patch_attribute(self, "_loads_fake_module", True), self._prefer_module_directory(fake_directory):
            directory, environment = super().load_fake_module(*args, **kwargs)
        if self.transaction:
            self._reload_module_from(fake_directory)
        return directory, environment

    def load_module(self, mod_paths: list | None = None, *args: Any, **kwargs: Any) -> None:
        """Load the module. Between the module step and the commit, that is the pending one."""
        transaction = self.transaction
        if self._loads_fake_module or not transaction or not self.pending_module_file.exists():
            super().load_module(mod_paths, *args, **kwargs)
            return
        directory = os.path.join(self._pending_tree, build_option("suffix_modules_path"), self.mod_subdir)
        with self._prefer_module_directory(directory):
            super().load_module([*(mod_paths or []), directory], *args, **kwargs)
        self._reload_module_from(directory)
        self._replace_prefix_in_environment(transaction)

    def _prefer_module_directory(self, directory: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which EasyBuild searches `directory` first for the last module of each load.

        In a hierarchy, the toolchain's module prepends the directory of the published module, which may no longer load.
        """
        if not self.mod_subdir:
            return contextlib.nullcontext()
        load_modules = self.modules_tool.load

        def load_in_two_calls(names: list[str], mod_paths: list | None = None, **options: Any) -> None:
            if len(names) > 1:
                load_modules(names[:-1], mod_paths=mod_paths, **options)
                mod_paths, options = [], {}
            load_modules(names[-1:], mod_paths=[*(mod_paths or []), directory], **options)

        return compat.patch_attribute(self.modules_tool, "load", load_in_two_calls)

    def _replace_prefix_in_environment(self, transaction: InstallTransaction) -> None:
        """Replace the prefix with the build's directory in each variable. It leads there only after the commit."""
        prefix_pattern = rf"{re.escape(str(transaction.layout.prefix))}(?![^/:\s])(?!/{re.escape(BUILDS_DIRECTORY)}/)"
        for name, value in list(os.environ.items()):
            new_value = re.sub(prefix_pattern, lambda _: str(transaction.build_directory), value)
            if new_value != value:
                setvar(name, new_value, verbose=False)

    def _reload_module_from(self, directory: str) -> None:
        """Make sure that the loaded module is the one in `directory`, even if the published one was loaded before."""

        def is_loaded() -> bool:
            loaded_files = filter(None, os.getenv("_LMFILES_", "").split(os.pathsep))
            return any(Path(file).resolve().is_relative_to(Path(directory).resolve()) for file in loaded_files)

        if not is_loaded():
            self.modules_tool.unload([self.short_mod_name])
            self.modules_tool.prepend_module_path(directory)
            self.modules_tool.load([self.short_mod_name])
        if not is_loaded():
            raise EbtfError(
                f"The modules tool does not load {self.short_mod_name} from {directory}, so it is not tested."
            )

    def package_step(self) -> None:
        """Package the prefix and the module as the commit will leave them, without any other build."""
        transaction = self.transaction
        if not transaction or not transaction.is_pending or not build_option("package"):
            super().package_step()
            return
        layout = transaction.layout
        skeleton = Path(tempfile.mkdtemp(), "prefix")
        prefix.create_package_skeleton(layout, transaction.build_directory, skeleton)
        replacements = {  # fpm reads SOURCE=DESTINATION
            self.installdir: [f"{skeleton}/={layout.prefix}", self.installdir],
            self.mod_filepath: [f"{self.mod_filepath}={layout.module_file}"],
        }
        with compat.replace_package_sources(replacements):
            super().package_step()

    def commit_step(self) -> None:
        """Publish the build and its module, and then do what EasyBuild does once a module file is in place."""
        assert self.transaction
        old_module_file = None
        if os.path.isfile(self.mod_filepath) and not os.path.islink(self.mod_filepath):  # a link is another's alias
            old_module_file = os.path.join(tempfile.mkdtemp(), os.path.basename(self.mod_filepath))
            copy_file(self.mod_filepath, old_module_file)
        post_install_commands = self.cfg["postinstallcmds"] or []
        super().commit_step()
        self.set_install_directory(self.transaction.layout.prefix)
        try:
            self.transaction.redirect_external_links(post_install_commands)  # those of a first installation
            self._register_module()
            if old_module_file:  # EasyBuild deals with another prefix that it named
                with compat.patch_attribute(self, "mod_filepath", old_module_file):
                    super().remove_module_file()
        except (EasyBuildError, OSError) as error:
            self.print_warning(f"The module is published, but a later action failed: {error}")

    def _register_module(self) -> None:
        """Copy the pending tree's links, such as the module class's, set the default version, and update caches."""
        module_tree = Path(install_path("mod"))
        for pending_link in filter(Path.is_symlink, self._pending_tree.rglob("*")):
            link = module_tree / pending_link.relative_to(self._pending_tree)
            mkdir(str(link.parent), parents=True)
            links.replace_link(link, str(pending_link.readlink()).replace(str(self._pending_tree), str(module_tree)))
        if self.set_default_module:
            self._set_module_as_default()
        self.invalidate_module_caches(self.module_generator.get_modules_path())
        self.modules_tool.update()
