"""Which worker a failure is attributed to. The workers are real processes, whose phase executes a test's code."""

import contextlib
import os
import socket
import sys

import psutil
import pytest
from fakes import write_executable
from support import REPO

from ebtf.core.records import Status
from ebtf.distributed import cluster as cluster_module
from ebtf.distributed.cluster import Host, WorkerFailure, start_cluster

WORKER_SCRIPT = f"""#!{sys.executable} -S
import atexit, faulthandler, os, signal, sys, time
sys.path.insert(0, {str(REPO)!r})
from ebtf.worker import protocol
from ebtf.worker.distributed import phases
class UnavailableError(Exception): pass
faulthandler.register(signal.SIGUSR1)
phases.HEARTBEAT_INTERVAL = 0.05
phases.Phases.execute = lambda self, code: exec(code, globals())
protocol.serve_requests(sys.argv[-1])
"""
HANG = "time.sleep(600)"
PEER_ERROR = "raise UnavailableError('socket closed')"


@pytest.fixture
def start_workers(tmp_path, monkeypatch):
    """A function that returns a context manager for a cluster of two started workers, with a short timeout."""
    monkeypatch.setattr(cluster_module, "HEARTBEAT_TIMEOUT", 1.5)
    write_executable(tmp_path / "python", WORKER_SCRIPT)

    @contextlib.contextmanager
    def start():
        with start_cluster([Host("a"), Host("b")], str(tmp_path / "python"), os.environ, tmp_path, 60) as cluster:
            execute_code(cluster, "", "")
            yield cluster_module.Cluster(cluster.workers, timeout=3)

    return start


def execute_code(cluster, *codes):
    cluster.run_phase("execute", "testing", [{"code": code} for code in codes])


def get_failure(start_workers, *codes):
    with pytest.raises(WorkerFailure) as error_info, start_workers() as cluster:
        execute_code(cluster, *codes)
    return error_info.value


def test_hung_worker_is_named_and_logs_its_traceback(start_workers):
    failure = get_failure(start_workers, "", HANG)
    assert (failure.status, str(failure)) == (Status.TIMED_OUT, "worker 1 on b timed out after 3 s while testing")
    assert "in run_phase" in failure.workers[0].log_path.read_text()


def test_workers_that_all_hang_with_heartbeats_are_all_named(start_workers):
    assert str(get_failure(start_workers, HANG, HANG)).startswith("worker 0 on a, worker 1 on b timed out")


@pytest.mark.parametrize(
    ("code", "expected_text"),
    [
        (
            "time.sleep(0.5); os.kill(os.getpid(), signal.SIGKILL)",
            "exited unexpectedly while testing (crashed: Killed)",
        ),
        ("os._exit(0)", "exited unexpectedly while testing (ended with exit code 0)"),
        ("time.sleep(0.5); raise MemoryError('out of memory')", "failed while testing: MemoryError: out of memory"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "timed out after 3 s while testing, and sent no heartbeat"),
        (HANG, "timed out after 3 s while testing"),
    ],
)
def test_root_cause_is_named_instead_of_peer_that_lost_its_connection(start_workers, code, expected_text):
    assert str(get_failure(start_workers, PEER_ERROR, code)).startswith(f"worker 1 on b {expected_text}")


def test_crash_at_exit_fails(start_workers):
    with start_workers() as cluster:
        execute_code(cluster, "", "atexit.register(os._exit, 3)")
        with pytest.raises(
            WorkerFailure, match=r"^worker 1 on b exited unexpectedly while exiting \(ended with exit code 3\)"
        ):
            cluster.shut_down()


def test_unreachable_peer_is_named(start_workers):
    with socket.socket() as closed_port, start_workers() as cluster:
        closed_port.bind(("127.0.0.1", 0))
        peer = {"name": "worker 1 on b", "host": "127.0.0.1", "port": closed_port.getsockname()[1]}
        with pytest.raises(WorkerFailure, match=r"^worker 0 on a .* cannot connect to worker 1 on b at 127.0.0.1"):
            cluster.run_phase("connect_to_peers", "connecting", [{"peers": [peer]}, {"peers": []}])


def test_interrupt_kills_every_worker(start_workers):
    with pytest.raises(KeyboardInterrupt), start_workers() as cluster:
        execute_code(cluster, "", "atexit.register(time.sleep, 600)")
        process_ids = [worker.connection.process.pid for worker in cluster.workers]
        cluster.run_phase("execute", "testing", [{"code": "os.kill(os.getppid(), signal.SIGINT)"}, {"code": HANG}])
    assert not list(filter(psutil.pid_exists, process_ids))
