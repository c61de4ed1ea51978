"""One change to an installation: its lock, its build directory, and its commit or rollback.

The commit is one rename of the module file, which names the build's own directory. Until then nothing that users load
changes, so a killed run needs no rollback.
"""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from pathlib import Path

from ebtf.publish import builds, links, manifest, migration, modulefile, permissions, prefix
from ebtf.publish.builds import BuildState
from ebtf.publish.layout import CURRENT_LINK, LATEST_LINK, InstallLayout, list_entries
from ebtf.publish.lock import Lock, acquire_lock
from ebtf.util.files import prepare_atomic_write, remove_tree


class InstallMode(Enum):
    """What one run of `eb` does with the installation."""

    DRY_RUN = auto()  # also a run that stops before it unpacks anything
    SANITY_CHECK = auto()
    MODULE_ONLY = auto()
    UPDATE = auto()  # --skip or keeppreviousinstall: the new build starts as a copy of the published one
    BUILD = auto()


class InstallTransaction:
    """The steps, in order, are `acquire_lock`, `create_build` or `resume_build`, and `commit`."""

    def __init__(
        self,
        layout: InstallLayout,
        *,
        create_directory: Callable[[Path], None],
        print_warning: Callable[[str], None],
        is_read_only: bool = False,
        keeps_old_builds: bool = False,
    ) -> None:
        """`create_directory` creates a directory and its parents with the site's set-gid and sticky bits."""
        self.layout = layout
        self.lock: Lock | None = None
        self.build_directory = builds.find_published_directory(layout) or layout.prefix
        self.is_new = False  # whether `build_directory` holds a build that users do not have yet
        self.is_committed = False
        self._create_directory = create_directory
        self._print_warning = print_warning
        self._is_read_only = is_read_only
        self._keeps_old_builds = keeps_old_builds

    @property
    def is_pending(self) -> bool:
        """Whether `build_directory` is a new build in a directory of its own, as opposed to a flat installation."""
        return self.is_new and self.build_directory != self.layout.prefix

    @contextlib.contextmanager
    def acquire_lock(self, timeout: float, is_optional: bool = False) -> Iterator[None]:
        """Hold the prefix's lock, after waiting up to `timeout` seconds. Roll back if the block does not commit.

        If `is_optional`, a user who may not write the lock file runs without it, and so can only write a module file.
        """
        lock_file = self.layout.get_auxiliary_path("lock")
        if is_optional and not os.access(lock_file.parent, os.W_OK):
            yield
            return
        self._create_directory(self.layout.resolved_prefix.parent)
        if lock_file.parent == self.layout.builds_directory:
            self._create_builds_directory()
        try:
            with acquire_lock(lock_file, timeout) as self.lock:
                self.build_directory = builds.find_published_directory(self.layout) or self.layout.prefix
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        self._roll_back()
                    for directory in builds.empty_trash(self.layout):
                        self._print_warning(f"Cannot delete all of the unused directory {directory}. Its owner can.")
        finally:
            if self.lock and self._is_read_only and self.layout.is_published:  # EasyBuild made it writable
                permissions.set_owner_write(self.layout.prefix, enabled=False, recursive=True)

    def check_module_file(self) -> None:
        """Create the module file's directory, and raise an error if the commit could not write that file."""
        self._create_directory(self.layout.module_file.parent)
        permissions.check_replaceable(self.layout.module_file)

    def create_build(self, copy_published: bool = False) -> None:
        """Set `build_directory` to a new build, which is empty or, with `copy_published`, a copy of the published one.

        A tested build that an earlier attempt left there is preserved until one of the two is published.
        """
        published_directory = builds.find_published_directory(self.layout)
        self._start_pending_build()
        if manifest.is_successor(self.build_directory, self.layout):
            preserved_directory = builds.get_preserved_directory(self.build_directory)
            builds.discard_directory(self.layout, preserved_directory)
            self.build_directory.rename(preserved_directory)
            self._link_failed_build(preserved_directory)
        builds.discard_directory(self.layout, self.build_directory)
        links.replace_link(self.stable_build_path, self.build_directory.name)
        self._create_directory(self.build_directory)
        if copy_published and published_directory:
            self._copy_build(published_directory)

    @property
    def stable_build_path(self) -> Path:
        """A link to the new `build_directory` whose own path is the same for every build."""
        return self.layout.prefix / LATEST_LINK

    def find_unpublished_build(self) -> Path | None:
        """Return the directory of a tested build that is newer than the published one, if there is one."""
        candidate_paths: list[Path] = []
        for build_directory in builds.find_builds(self.layout, BuildState.PENDING):
            candidate_paths += [build_directory, builds.get_preserved_directory(build_directory)]
        candidate_paths += filter(None, [migration.find_legacy_failed_build(self.layout)])
        return next((path for path in candidate_paths if manifest.is_successor(path, self.layout)), None)

    def resume_build(self, directory: Path) -> None:
        """Make `directory`, a result of `find_unpublished_build`, the build that `commit` publishes."""
        self._start_pending_build()
        if directory != self.build_directory:
            builds.discard_directory(self.layout, self.build_directory)
            if directory == builds.get_preserved_directory(self.build_directory):
                directory.rename(self.build_directory)
            else:
                migration.adopt_legacy_failed_build(self.layout, directory, self.build_directory)
        permissions.set_owner_write(self.build_directory, recursive=True)

    def resume_flat_installation(self) -> None:
        """Publish in place the first installation that an earlier release left in the prefix without a module."""
        permissions.set_owner_write(self.layout.prefix, recursive=True)
        self.is_new = True

    def redirect_external_links(self, commands: Iterable[str]) -> None:
        """Point at the prefix the links that the shell `commands` made from outside it into the pending build.

        A site's link such as /site/current would otherwise lead users to a build that has not passed its tests.
        """
        if not self.is_pending or not self.layout.is_published:
            return
        resolved_prefix = self.layout.prefix.resolve()
        named_links = set(links.iter_links_named_by(commands))
        external_links = [link for link in named_links if not link.parent.resolve().is_relative_to(resolved_prefix)]
        links.retarget_links(external_links, [self.build_directory], self.layout.prefix)

    def commit(self, module_text: str, keep_logs: bool = False) -> None:
        """Publish `build_directory` with a module file that contains `module_text`.

        EasyBuild's logs of the previous build are archived beside that build, unless `keep_logs` is true.
        """
        layout = self.layout
        self.check_module_file()
        with contextlib.ExitStack() as stack:
            # Everything that needs disk space comes before the first change.
            replace_module_file = stack.enter_context(prepare_atomic_write(layout.module_file, module_text))
            update = None
            if self.is_pending or (self.lock and not prefix.is_linked_to(layout, self.build_directory)):
                self._create_builds_directory()
                update = stack.enter_context(prefix.prepare_update(layout, self.build_directory, with_logs=True))
            stack.enter_context(_defer_signals())
            self._switch_module(replace_module_file)
            try:
                if update:
                    update.apply(archive_logs=self.is_pending and not keep_logs, keep_forever=self._keeps_old_builds)
            except OSError as error:
                self._print_warning(
                    f"The module is published, but updating the links in {layout.prefix} failed: {error}. "
                    "Fix that, and run eb with --module-only --rebuild."
                )
        if self.is_pending:
            with contextlib.suppress(OSError):
                self._delete_obsolete_builds()
                for module_file in modulefile.find_outdated_variants(layout.module_file, self.build_directory):
                    self._print_warning(f"{module_file} still loads an earlier build. Remove it, or write it again.")

    def _switch_module(self, replace_module_file: Callable[[], object]) -> None:
        """Call `replace_module_file`. The build is marked as published first, so that no later run can reuse it."""
        if self.is_pending:
            builds.change_state(self.build_directory, BuildState.PENDING, BuildState.PUBLISHED)
        try:
            if self.is_pending:
                permissions.copy_access(self.build_directory, self.layout.builds_directory)
                permissions.copy_access(self.build_directory, self.layout.prefix)
            replace_module_file()
        except OSError:
            if self.is_pending:
                builds.change_state(self.build_directory, BuildState.PUBLISHED, BuildState.PENDING)
            raise
        self.is_committed = True

    def _delete_obsolete_builds(self) -> None:
        """Delete the failed builds that the commit has made obsolete, and the builds that have expired."""
        layout = self.layout
        builds.supersede_builds(layout, self.build_directory, self._keeps_old_builds)
        builds.discard_directory(layout, builds.get_preserved_directory(self.build_directory))
        self._remove_failed_link()
        builds.delete_expired_builds(layout)

    def _start_pending_build(self) -> None:
        """Set `build_directory` to the pending build's, after checking that its commit would be permitted."""
        layout = self.layout
        self._create_builds_directory()
        self.check_module_file()
        prefix.check_updatable(layout)
        self.build_directory = builds.allocate_pending_build(layout)
        permissions.check_replaceable(builds.get_marker_file(self.build_directory, BuildState.PENDING))
        self.is_new = True

    def _create_builds_directory(self) -> None:
        """Create the prefix and the directory of builds, and make both writable."""
        layout = self.layout
        permissions.set_owner_write(layout.prefix)
        if not os.access(layout.prefix, os.W_OK):
            with contextlib.suppress(OSError):
                layout.prefix.rmdir()  # an empty one, which another maintainer's `eb --fetch` created
        self._create_directory(layout.prefix)
        if not layout.builds_directory.exists():
            permissions.check_writable(layout.prefix)
            layout.builds_directory.mkdir()
            permissions.copy_access(layout.prefix, layout.builds_directory)
        permissions.set_owner_write(layout.builds_directory)
        permissions.check_writable(layout.builds_directory)

    def _copy_build(self, source: Path) -> None:
        """Copy the installation in `source` into `build_directory`, without its logs and its manifest."""
        layout = self.layout
        target = self.build_directory
        for entry in list_entries(source):
            if entry.name == layout.log_directory_name:
                continue
            if entry.is_dir(follow_symlinks=False):
                shutil.copytree(entry, target / entry.name, symlinks=True)
            else:
                shutil.copy2(entry, target, follow_symlinks=False)
        permissions.set_owner_write(target, recursive=True)
        (target / manifest.FILE).unlink(missing_ok=True)
        # Whatever is installed through an absolute link into the source would change the published build.
        copied_links = [path for path in manifest.iter_files(target) if path.is_symlink()]
        older_builds = layout.builds_directory.glob(builds.ID_PATTERN)
        roots = [*older_builds, *migration.list_staging_paths(layout), layout.prefix / CURRENT_LINK, layout.prefix]
        links.retarget_links(copied_links, [*roots, *(root.resolve() for root in roots)], target)

    def _roll_back(self) -> None:
        """Keep an unpublished build where a maintainer can find it, or remove its traces if it is empty."""
        if not self.is_pending or self.is_committed:
            return
        directory = self.build_directory
        if not list_entries(directory):
            remove_tree(directory)
            with contextlib.suppress(FileNotFoundError):
                builds.get_preserved_directory(directory).rename(directory)
        if not directory.exists():
            builds.get_marker_file(directory, BuildState.PENDING).unlink()
            self.stable_build_path.unlink(missing_ok=True)
            self.layout.builds_directory.rmdir()
        elif manifest.is_successor(directory, self.layout):
            self._link_failed_build(directory)

    def _link_failed_build(self, directory: Path) -> None:
        """Make the tested build in `directory` reachable as `.NAME.failed` or, if nothing is published, as PREFIX."""
        layout = self.layout
        self._remove_failed_link()
        if not layout.is_published:
            for path in (layout.builds_directory, layout.prefix):
                permissions.copy_access(directory, path)
            with prefix.prepare_update(layout, directory, with_logs=False) as update:
                update.apply(archive_logs=False, keep_forever=self._keeps_old_builds)
        elif not (failed_link := layout.get_auxiliary_path("failed")).exists():
            failed_link.symlink_to(os.path.relpath(directory.resolve(), failed_link.parent.resolve()))

    def _remove_failed_link(self) -> None:
        """Remove `.NAME.failed`: a link, or a failed build of release 0.2.0. Anything else stays."""
        if (failed_link := self.layout.get_auxiliary_path("failed")).is_symlink():
            failed_link.unlink()
        if legacy_directory := migration.find_legacy_failed_build(self.layout):
            builds.discard_directory(self.layout, legacy_directory)


@contextlib.contextmanager
def _defer_signals() -> Iterator[None]:
    """Deliver the signals that would terminate this process only at the end of the block."""
    received_signals: list[int] = []

    def record_signal(number: int, frame: object) -> None:
        received_signals.append(number)

    numbers = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
    handlers = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received_signal in received_signals:
            signal.raise_signal(received_signal)
