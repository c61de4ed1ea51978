"""Replicas of the main build's directories on a task's node."""

import errno
import shutil

import pytest

from ebtf.compile.distributed import replicas


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/file").write_text("content")
    return tmp_path / "source"


def test_replica_is_recreated_if_other_task_deletes_it_before_lock(tmp_path, source_directory, monkeypatch):
    create_replica = replicas._create_replica

    def create_and_lose_replica(source, target):
        create_replica(source, target)
        replicas._remove_unused_replica(target)
        monkeypatch.undo()

    monkeypatch.setattr(replicas, "_create_replica", create_and_lose_replica)
    target_path = tmp_path / "node/replica"
    with replicas.replicate_directory(source_directory, target_path):
        replicas._remove_unused_replica(target_path)
        assert (target_path / "file").read_text() == "content"
    assert not target_path.parent.exists()


def test_failed_copy_leaves_no_directory(tmp_path, source_directory, monkeypatch):
    def fail_copy(*_, **__):
        raise OSError(errno.ENOSPC, "disk full")

    monkeypatch.setattr(shutil, "copytree", fail_copy)
    target_path = tmp_path / "node/replica"
    with pytest.raises(OSError, match="disk full"), replicas.replicate_directory(source_directory, target_path):
        pass
    assert not target_path.parent.exists()
