import os
import platform
import signal
import subprocess
import sys

import pytest

from ebtf.core.errors import EbtfError
from ebtf.host import mounts
from ebtf.publish.lock import acquire_lock

HOLD_LOCK = """
import pathlib, sys
from ebtf.publish.lock import acquire_lock
with acquire_lock(pathlib.Path(sys.argv[1])) as lock:
    lock.write_owner(pathlib.Path(sys.argv[2]))
    print(flush=True)
    input()
"""


def test_lock_is_held_while_suspended_and_released_after_kill(tmp_path, monkeypatch):
    file, easybuild_lock = tmp_path / "lock", tmp_path / "easybuild.lock"
    easybuild_lock.mkdir()
    with subprocess.Popen([sys.executable, "-c", HOLD_LOCK, file, easybuild_lock], stdin=-1, stdout=-1) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(EbtfError, match=f"process {owner.pid} on"), acquire_lock(file):
                pass
        finally:
            owner.kill()
    with monkeypatch.context() as patch:
        patch.setattr(platform, "node", lambda: "another node")
        patch.setattr(mounts, "find_mount", lambda path: mounts.Mount(path, "lustre", ["localflock"]))
        with pytest.raises(EbtfError, match="are not shared between nodes"), acquire_lock(file):
            pass
    with acquire_lock(file) as lock:
        assert lock.is_stale_easybuild_lock(easybuild_lock)
        os.utime(easybuild_lock, (1, 1))  # as if EasyBuild's easyblock had taken it since
        assert not lock.is_stale_easybuild_lock(easybuild_lock)
    assert not file.exists()
