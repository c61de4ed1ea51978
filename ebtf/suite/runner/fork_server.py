"""Start and validate the fork server: a process that imports TensorFlow once, and forks a child for each test."""

import contextlib
import itertools
import math
import random
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ebtf.core.probe import IMPORT_TIMEOUT
from ebtf.core.records import Status, TestResult
from ebtf.core.worker_process import get_module_command
from ebtf.suite.filters import TEST_SIZES
from ebtf.suite.model import TestTarget
from ebtf.util import logs
from ebtf.util.process import CommandTimeoutError, poll_process, start_process

# Seconds for each of Bazel's timeout categories. A test that hangs only when it is forked must not use up the one-hour
# timeout of a new process.
MAX_FORKED_TIMEOUTS = (300, 900, 3600, 3600)
FAILURE_STATUSES = set(Status) - {Status.PASSED, Status.FLAKY, Status.EMPTY}
# The sample runs both forked and in new processes. Its size is proportional to the number of forkable tests.
TESTS_PER_SAMPLED_TEST = 40
MIN_SAMPLE_SIZE = 3
MAX_SAMPLE_SIZE = 8
SHUTDOWN_TIMEOUT = 30.0  # seconds
TRACEBACK_TIMEOUT = 2.0  # seconds for a hung server to print its traceback after SIGTERM


def choose_sample(tests: Sequence[TestTarget], seed: str) -> list[TestTarget]:
    """Return a sample of the forkable `tests`, chosen at random with `seed`. Small, unsharded tests are preferred."""
    candidates = [test for test in tests if test.forkable]
    if len(candidates) <= MAX_SAMPLE_SIZE:  # forking the others would save less time than the sample costs
        return candidates
    candidates.sort(key=lambda test: test.label)
    random.Random(seed).shuffle(candidates)
    candidates.sort(key=lambda test: (TEST_SIZES.index(test.size), test.shard_count > 1))
    proportional_size = math.ceil(len(candidates) / TESTS_PER_SAMPLED_TEST)
    return candidates[: min(max(proportional_size, MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)]


def get_timeout_option(site_options: Sequence[str]) -> str:
    """Return the --test_timeout of forked tests: MAX_FORKED_TIMEOUTS, unless `site_options` set shorter timeouts."""
    timeouts = list(MAX_FORKED_TIMEOUTS)
    if site_values := re.findall(r"(?m)^--test_timeout=([-\d,]+)$", "\n".join(site_options)):
        site_timeouts = [int(number) for number in re.findall(r"-?\d+", site_values[-1])]  # one value, or four
        pairs = zip(timeouts, itertools.cycle(site_timeouts))
        timeouts = [site_timeout if 0 < site_timeout < limit else limit for limit, site_timeout in pairs]
    return f"--test_timeout={','.join(map(str, timeouts))}"


def find_discrepancy(forked_records: Sequence[TestResult], new_process_records: Sequence[TestResult]) -> str:
    """Compare `forked_records` with `new_process_records` of the same tests. Return why forking is unsafe, or ""."""
    forked_by_label = {record.label: record for record in forked_records}
    forked_only_failure_count = 0
    for record in new_process_records:
        forked_record = forked_by_label[record.label]
        if forked_record.status in FAILURE_STATUSES:
            if record.status not in FAILURE_STATUSES:
                forked_only_failure_count += 1
        elif record.status in FAILURE_STATUSES:
            return f"{record.label} fails in a new process, but not when forked"
        elif _count_passed_cases(forked_record) != _count_passed_cases(record):
            return f"{record.label} passes a different number of test cases when forked"
    if forked_only_failure_count > len(new_process_records) / 2:
        return "most of the sampled tests failed only when forked"
    return ""


def _count_passed_cases(record: TestResult) -> int:
    """Return the number of test cases in `record` that passed."""
    return sum(case.status is Status.PASSED for case in record.cases)


@contextlib.contextmanager
def start_fork_server(
    python: str, env: Mapping[str, str], scratch_directory: Path, log_path: Path, cancelled: threading.Event
) -> Iterator[list[str] | None]:
    """Run a fork server with the interpreter `python` and the environment `env`, in `scratch_directory`.

    Yield the Bazel options that send tests to the server. Yield an empty list if the server exits during startup or
    `cancelled` is set, and None if its import of TensorFlow times out. In those cases its output is in `log_path`.
    """
    # mkdtemp uses mode 0700, so other users cannot connect to the socket.
    server_directory = Path(tempfile.mkdtemp(dir=scratch_directory, prefix="fork-"))
    argv = get_module_command(python, "ebtf.worker.suite.forkserver", str(server_directory))
    with (server_directory / "log").open("w+b") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        with start_process(argv, env=env, cwd=server_directory, start_new_session=True, **streams) as process:
            has_timed_out = not _wait_for_startup(process, server_directory / "socket", cancelled)
            if has_timed_out or process.poll() is not None or cancelled.is_set():
                logs.write_redacted_log(output, log_path)
                yield None if has_timed_out else []
                return
            try:
                yield [f"--test_env=EBTF_FORK_SERVER={server_directory}"]
            finally:
                # The server kills its children and exits when its stdin closes, so also if this process is killed.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=SHUTDOWN_TIMEOUT)


def _wait_for_startup(process: subprocess.Popen, socket_path: Path, cancelled: threading.Event) -> bool:
    """Wait until `process` creates `socket_path` or exits, or until `cancelled` is set, and return True.

    After IMPORT_TIMEOUT, terminate `process` and return False.
    """
    try:
        for _ in poll_process(process, IMPORT_TIMEOUT, lambda: None, interval=0.02):
            if socket_path.exists() or cancelled.is_set():
                break
    except CommandTimeoutError:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(TRACEBACK_TIMEOUT)
        return False
    return True
