"""Whenever a rebuild dies, the module names one complete, tested build."""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

import fakes
import pytest

from ebtf.core.errors import EbtfError
from ebtf.publish import builds, links, manifest, migration, permissions
from ebtf.publish.builds import BuildState
from ebtf.publish.layout import InstallLayout
from ebtf.publish.manifest import Manifest

MUTATING_CALLS = ("rename", "replace", "unlink", "rmdir", "mkdir", "fsync", "symlink", "chmod")


@contextlib.contextmanager
def create_tested_build(transaction, content, names=("lib/a", "lib/b", "bin/c", "easybuild/devel")):
    with transaction.acquire_lock(timeout=0):
        transaction.create_build()
        for name in names:
            fakes.write_file(transaction.build_directory / name, content)
        Manifest({}, manifest.compute_signature(transaction.layout)).save(transaction.build_directory)
        yield transaction.build_directory


def publish_build(transaction, content, **options):
    """Publish a build whose module file contains the path of its directory."""
    with create_tested_build(transaction, content, **options) as directory:
        transaction.commit(str(directory))
    return directory


def create_flat_installation(layout):
    for name in ("lib/a", "lib/b", "bin/c", "share/d", "easybuild/log"):
        fakes.write_file(layout.prefix / name, "old")
    fakes.write_file(layout.module_file, str(layout.prefix))


def read_files(directory):
    return [(directory / name).read_text() for name in ("lib/a", "lib/b", "bin/c")]


def read_files_through_module(layout):
    return read_files(Path(layout.module_file.read_text()))


def expire_superseded_builds(layout):
    timestamp = time.time() - builds.RETENTION_PERIOD.total_seconds()
    for marker_file in layout.builds_directory.glob("*.superseded"):
        os.utime(marker_file, (timestamp, timestamp))


def run_until_killed(function, call_index):
    """Call `function` in a child that is killed before its mutating call `call_index`. Return whether it was."""
    if pid := os.fork():
        status = os.waitpid(pid, 0)[1]
        assert status in (0, signal.SIGKILL)
        return bool(status)
    counter = itertools.count()

    def wrap_call(call):
        return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(counter) == call_index else call(*a, **k)

    exit_code = 1
    try:
        for name in MUTATING_CALLS:
            setattr(os, name, wrap_call(getattr(os, name)))
        function()
        exit_code = 0
    finally:
        os._exit(exit_code)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_flat", [False, True])
def test_kill_at_any_call_leaves_complete_build_and_next_rebuild_succeeds(tmp_path, create_transaction, is_flat):
    for call_index in itertools.count():
        root = tmp_path / str(call_index)
        layout = create_transaction(root).layout
        if is_flat:
            create_flat_installation(layout)
        else:
            publish_build(create_transaction(root), "old")
        if not run_until_killed(lambda root=root: publish_build(create_transaction(root), "new"), call_index):
            break
        assert read_files_through_module(layout) in (["old"] * 3, ["new"] * 3)
        loaded_directory = Path(layout.module_file.read_text())
        loaded_files = read_files(loaded_directory)

        publish_build(create_transaction(root), "newest")
        assert read_files_through_module(layout) == read_files(layout.prefix) == ["newest"] * 3
        assert loaded_directory == layout.prefix or read_files(loaded_directory) == loaded_files
    assert call_index > 20
    assert read_files_through_module(layout) == read_files(layout.prefix) == ["new"] * 3
    assert os.listdir(layout.prefix.parent) == [layout.prefix.name]
    assert sorted(os.listdir(layout.prefix)) == [".builds", "bin", "easybuild", "ebtf", "lib"]


def test_commit_without_new_build_repairs_missing_link(tmp_path, create_transaction):
    directory = publish_build(create_transaction(tmp_path), "new")
    transaction = create_transaction(tmp_path)
    (transaction.layout.prefix / "lib").unlink()
    with transaction.acquire_lock(timeout=0):
        transaction.commit(str(directory))
    assert read_files(transaction.layout.prefix) == ["new"] * 3


def test_full_disk_stops_commit_before_any_change(tmp_path, create_transaction, monkeypatch):
    publish_build(create_transaction(tmp_path), "old")
    transaction = create_transaction(tmp_path)
    with create_tested_build(transaction, "new") as directory:
        monkeypatch.setattr(os, "fsync", lambda _: Path("/dev/full").write_bytes(b"x"))
        with pytest.raises(OSError, match="No space left"):
            transaction.commit(str(directory))
    assert read_files_through_module(transaction.layout) == read_files(transaction.layout.prefix) == ["old"] * 3
    assert transaction.find_unpublished_build() == directory


def test_superseded_build_stays_until_it_expires_and_then_links_to_published_build(tmp_path, create_transaction):
    first_directory = publish_build(create_transaction(tmp_path), "1")
    publish_build(create_transaction(tmp_path), "2")
    third_directory = publish_build(create_transaction(tmp_path), "3")
    assert read_files(first_directory) == ["1"] * 3

    layout = create_transaction(tmp_path).layout
    expire_superseded_builds(layout)
    publish_build(create_transaction(tmp_path), "4")
    assert read_files(first_directory) == ["4"] * 3
    assert builds.find_builds(layout, BuildState.SUPERSEDED) == [third_directory]
    assert [path.stem for path in layout.builds_directory.glob("*.logs")] == [third_directory.name]


@pytest.mark.parametrize("is_flat", [False, True])
def test_old_build_never_expires_if_easyconfig_keeps_it(tmp_path, create_transaction, is_flat):
    layout = create_transaction(tmp_path).layout
    if is_flat:
        create_flat_installation(layout)
    else:
        publish_build(create_transaction(tmp_path), "old")
    publish_build(create_transaction(tmp_path, keeps_old_builds=True), "new")
    expire_superseded_builds(layout)
    publish_build(create_transaction(tmp_path), "newest")
    assert "old" in [file.read_text() for file in layout.builds_directory.glob("*/lib/a")]


def test_unrecognized_directories_are_never_deleted(tmp_path, create_transaction):
    layout = create_transaction(tmp_path).layout
    directories = [layout.prefix / "lib", layout.prefix / "notes", layout.builds_directory / "20200101-000000"]
    directories.append(layout.get_auxiliary_path("failed"))
    for directory in directories:
        fakes.write_file(directory / "site-file", "")
    for content in ("1", "2", "3"):
        publish_build(create_transaction(tmp_path), content)
        expire_superseded_builds(layout)
    assert len(list(tmp_path.rglob("site-file"))) == len(directories)


def test_link_is_removed_when_new_build_lacks_its_entry(tmp_path, create_transaction):
    publish_build(create_transaction(tmp_path), "old")
    transaction = create_transaction(tmp_path)
    publish_build(transaction, "new", names=["lib/a"])
    assert sorted(os.listdir(transaction.layout.prefix)) == [".builds", "ebtf", "lib"]


def test_retry_reuses_id_and_preserves_tested_build(tmp_path, create_transaction):
    publish_build(create_transaction(tmp_path), "old")
    with create_tested_build(create_transaction(tmp_path), "failed") as failed_directory:
        pass
    retry = create_transaction(tmp_path)
    with retry.acquire_lock(timeout=0):
        retry.create_build()
        fakes.write_file(retry.build_directory / "lib/a", "incomplete")
    assert retry.build_directory == failed_directory
    assert read_files(retry.layout.get_auxiliary_path("failed")) == ["failed"] * 3

    finish = create_transaction(tmp_path)
    with finish.acquire_lock(timeout=0):
        finish.resume_build(finish.find_unpublished_build())
        finish.commit(str(finish.build_directory))
    assert read_files(failed_directory) == read_files_through_module(finish.layout) == ["failed"] * 3


def test_attempt_that_installs_nothing_leaves_no_trace(tmp_path, create_transaction):
    transaction = create_transaction(tmp_path)
    with transaction.acquire_lock(timeout=0):
        transaction.create_build()
    assert list(transaction.layout.prefix.parent.rglob("*")) == [transaction.layout.prefix]


def test_failed_build_does_not_replace_later_installation(tmp_path, create_transaction):
    transaction = create_transaction(tmp_path)
    create_flat_installation(transaction.layout)
    with create_tested_build(transaction, "failed") as directory:
        pass
    assert transaction.find_unpublished_build() == directory
    fakes.write_file(transaction.layout.prefix / "lib/a", "by another easyblock")
    assert transaction.find_unpublished_build() is None


def test_sticky_directory_of_another_user_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "module").touch()
    tmp_path.chmod(0o1777)
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    with pytest.raises(EbtfError, match="has the sticky bit"):
        permissions.check_replaceable(tmp_path / "module")


@pytest.mark.parametrize(
    ("failed_path", "staging_path"),
    [(".2.4.0-miniature.failed", ".new-26414373fa"), ("2.4.0-miniature/.ebtf.failed", "2.4.0-miniature/.next")],
)
def test_adopted_build_of_release_0_2_0_is_reachable_at_its_staging_path(tmp_path, failed_path, staging_path):
    layout = InstallLayout(prefix=tmp_path / "2.4.0-miniature", module_file=tmp_path / "module")
    layout.builds_directory.mkdir(parents=True)
    Manifest({}, "").save(tmp_path / failed_path)
    directory = builds.allocate_pending_build(layout)
    migration.adopt_legacy_failed_build(layout, migration.find_legacy_failed_build(layout), directory)
    assert (tmp_path / staging_path / manifest.FILE).resolve() == directory / manifest.FILE


@pytest.mark.parametrize("template", ["ln -sfn x {}/a", "ln -s x '{}'/a&&true", 'ln -s x "{}/"', "ln -s x $SITE/a;"])
def test_link_is_found_however_command_names_it(tmp_path, monkeypatch, template):
    (tmp_path / "a").symlink_to("x")
    monkeypatch.setenv("SITE", str(tmp_path))
    assert set(links.iter_links_named_by([template.format(tmp_path)])) == {tmp_path / "a"}


def test_secret_across_block_boundary_is_found(tmp_path):
    (tmp_path / "file").write_bytes(bytes(manifest.BLOCK_SIZE - 4) + b"0123456789abcdef")
    assert list(manifest.find_files_with_secrets(tmp_path, {"T": "0123456789abcdef"})) == [("T", tmp_path / "file")]
