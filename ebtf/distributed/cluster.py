"""Start one worker on each node, run phases on all of them in lockstep, and identify the worker at fault."""

import contextlib
import math
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebtf.core.errors import format_truncated_list
from ebtf.core.records import Status
from ebtf.core.worker_process import WorkerProcess, describe_exit_code, start_worker
from ebtf.slurm.commands import TERMINATION_TIMEOUT
from ebtf.slurm.steps import get_step_command, get_step_environment
from ebtf.util import logs
from ebtf.worker import protocol

TASK = "distributed.run_phase"
POLL_INTERVAL = 0.2  # seconds
# Seconds to wait for the other workers after a failure. srun may report a crash later than its effect on a peer.
FAILURE_GRACE_PERIOD = 5.0
HEARTBEAT_TIMEOUT = 5.0  # seconds
TRACEBACK_TIMEOUT = 1.0  # seconds for hung workers to log their tracebacks after SIGUSR1
# TensorFlow raises these in the other workers when one of them fails.
PEER_FAILURE_ERRORS = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")


@dataclass(frozen=True)
class Host:
    """A node on which a worker runs."""

    name: str
    address: str = "localhost"  # at which the other workers reach it
    uses_srun: bool = False
    gpu_count: int = 0  # that srun requests


@dataclass(frozen=True)
class Worker:
    """A running worker."""

    index: int
    host: Host
    connection: WorkerProcess
    log_path: Path

    @property
    def name(self) -> str:
        """The name of this worker in messages."""
        return f"worker {self.index} on {self.host.name}"


class WorkerFailure(Exception):
    """The training cannot continue because of `workers`. The message is their names, followed by `description`."""

    def __init__(self, workers: Sequence[Worker], description: str, status: Status = Status.FAILED) -> None:
        super().__init__(f"{format_truncated_list([worker.name for worker in workers])} {description}")
        self.workers = workers
        self.status = status


@dataclass
class _Response:
    """What one worker has sent in the current phase."""

    worker: Worker
    value: Any = None
    is_complete: bool = False
    error: str = ""  # the exception that the phase raised
    has_crashed: bool = False  # it exited prematurely or with a non-zero code, and reported no exception
    last_heartbeat_time: float = -math.inf

    @property
    def is_pending(self) -> bool:
        """Whether the worker is still in the phase."""
        return not (self.is_complete or self.error or self.has_crashed)

    @property
    def is_root_cause(self) -> bool:
        """Whether the worker has failed, and not merely because of a peer."""
        return self.has_crashed or bool(self.error and not self.error.startswith(PEER_FAILURE_ERRORS))


class Cluster:
    """The `workers` of one training. Each phase must end within `timeout` seconds. Create one with `start_cluster`."""

    def __init__(self, workers: list[Worker], timeout: float) -> None:
        self.workers = workers
        self._timeout = timeout

    def run_phase(self, phase: str, activity: str, arguments: Sequence[Mapping[str, Any]] = ()) -> list[Any]:
        """Run `phase` on all workers at once, each with its entry of `arguments`, and return their values.

        Raise WorkerFailure if one fails or hangs. `activity` describes the phase in its message: "creating the model".
        """
        for worker in self.workers:
            worker_arguments = arguments[worker.index] if arguments else {}
            worker.connection.send_request({"phase": phase, "arguments": worker_arguments, "timeout": self._timeout})
        return self._collect_values(activity, waits_for_exit=False)

    def shut_down(self) -> None:
        """Let the workers exit. Raise WorkerFailure if one crashes or hangs at exit."""
        for worker in self.workers:
            request = {"phase": "release_model", "arguments": {}, "timeout": self._timeout}
            worker.connection.send_request(request, is_last=True)
        self._collect_values("exiting", waits_for_exit=True)

    def _collect_values(self, activity: str, waits_for_exit: bool) -> list[Any]:
        """Return each worker's value for the pending request, after its exit if `waits_for_exit`."""
        responses = [_Response(worker) for worker in self.workers]
        self._wait_for_responses(responses, waits_for_exit)
        _raise_for_failure(responses, activity)
        if pending_responses := [response for response in responses if response.is_pending]:
            failure = _create_timeout_failure(
                pending_responses, f"timed out after {self._timeout:g} s while {activity}"
            )
            for response in pending_responses:
                response.worker.connection.process.send_signal(signal.SIGUSR1)  # srun forwards it
            time.sleep(TRACEBACK_TIMEOUT)
            raise failure
        return [response.value for response in responses]

    def _wait_for_responses(self, responses: list[_Response], waits_for_exit: bool) -> None:
        """Fill in `responses` until all are complete, the timeout expires, or the grace period of a failure ends."""
        deadline = time.monotonic() + self._timeout
        is_cancelled = threading.Event()
        with ThreadPoolExecutor(len(responses)) as executor:
            try:
                futures = {
                    executor.submit(_read_response, response, waits_for_exit, is_cancelled) for response in responses
                }
                while futures and time.monotonic() < deadline:
                    finished_futures, futures = wait(futures, POLL_INTERVAL, FIRST_COMPLETED)
                    for future in finished_futures:
                        future.result()  # raises the thread's exception
                    if any(response.is_root_cause for response in responses):
                        deadline = min(deadline, time.monotonic() + FAILURE_GRACE_PERIOD)
            finally:
                is_cancelled.set()


def _read_response(response: _Response, waits_for_exit: bool, is_cancelled: threading.Event) -> None:
    """Read messages into `response` until `is_cancelled` is set or the phase ends."""
    connection = response.worker.connection
    has_result = False
    while not is_cancelled.is_set():
        try:
            message = connection.read_message(math.inf, is_cancelled)
        except InterruptedError:
            break
        if message is None:
            response.is_complete = has_result and connection.process.returncode == 0
            response.has_crashed = not response.is_complete
            break
        response.last_heartbeat_time = time.monotonic()
        if message.kind == protocol.ERROR:
            response.error = message.payload["message"]
            break
        if message.kind == protocol.RESULT:
            response.value = message.payload
            has_result = True
            if not waits_for_exit:
                response.is_complete = True
                break


def _raise_for_failure(responses: list[_Response], activity: str) -> None:
    """Raise WorkerFailure for the root cause, if any of `responses` has a crash or an error during `activity`."""
    if crashed_workers := [response.worker for response in responses if response.has_crashed]:
        exit_description = describe_exit_code(crashed_workers[0].connection.process.returncode)
        error_line = logs.read_error_line(crashed_workers[0].log_path)
        raise WorkerFailure(
            crashed_workers, f"exited unexpectedly while {activity} ({exit_description}): {error_line}".rstrip(": ")
        )
    failures = [response for response in responses if response.error]
    root_causes = [response for response in failures if response.is_root_cause]
    has_pending_worker = any(response.is_pending for response in responses)
    # Otherwise TensorFlow has aborted because of a hung peer, which the timeout identifies.
    if failures := root_causes or ([] if has_pending_worker else failures):
        error = logs.format_single_line(failures[0].error.removeprefix("CheckFailedError: "))
        workers = [response.worker for response in failures]
        prefix = f"in {workers[0].name}, " if len(workers) > 1 else ""
        raise WorkerFailure(workers, f"failed while {activity}: {prefix}{error}")


def _list_silent_workers(responses: list[_Response]) -> list[Worker]:
    """Return the workers of `responses` that sent no heartbeat at all, or else those that sent none recently."""
    unacknowledged_workers = [response.worker for response in responses if response.last_heartbeat_time == -math.inf]
    oldest_valid_time = time.monotonic() - HEARTBEAT_TIMEOUT
    return unacknowledged_workers or [
        response.worker for response in responses if response.last_heartbeat_time < oldest_valid_time
    ]


def _create_timeout_failure(pending_responses: list[_Response], description: str) -> WorkerFailure:
    """Return the failure with `description` for the workers of `pending_responses` that the others are waiting for."""
    if silent_workers := _list_silent_workers(pending_responses):
        return WorkerFailure(silent_workers, f"{description}, and sent no heartbeat", Status.TIMED_OUT)
    return WorkerFailure([response.worker for response in pending_responses], description, Status.TIMED_OUT)


@contextlib.contextmanager
def start_cluster(
    hosts: Sequence[Host], python: str, env: Mapping[str, str], log_directory: Path, timeout: float
) -> Iterator[Cluster]:
    """Start a worker in `python` with `env` on each of `hosts`, and terminate all of them at the end of the block.

    Each writes a log in `log_directory`. `timeout` limits each phase, in seconds.
    """
    log_directory.mkdir(parents=True, exist_ok=True)
    workers: list[Worker] = []
    with contextlib.ExitStack() as stack:
        for index, host in enumerate(hosts):
            log_path = log_directory / f"worker-{index}.log"
            log_path.touch()
            stack.callback(logs.redact_file, log_path)
            connection = stack.enter_context(
                start_worker(
                    python,
                    TASK,
                    env=get_step_environment(env) if host.uses_srun else env,
                    log_path=log_path,
                    new_process_group=not host.uses_srun,  # `python` may be a wrapper script
                    launcher=get_step_command(host.name, host.gpu_count) if host.uses_srun else (),
                )
            )
            workers.append(Worker(index, host, connection, log_path))
        stack.callback(_cancel_steps, workers)
        yield Cluster(workers, timeout)


def _cancel_steps(workers: Sequence[Worker]) -> None:
    """Make srun kill the remote processes of `workers`, and wait until it has."""
    processes = [worker.connection.process for worker in workers if worker.host.uses_srun]
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + TERMINATION_TIMEOUT
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
