import queue
import threading

import pytest

from ebtf.util.periodic import call_periodically

TIMEOUT = 60


def test_callback_is_called_repeatedly_until_block_ends():
    calling_threads = queue.Queue()
    with call_periodically(lambda: calling_threads.put(threading.current_thread()), 0.001):
        calling_threads.get(timeout=TIMEOUT)
        thread = calling_threads.get(timeout=TIMEOUT)
    assert not thread.is_alive()


def test_block_that_raises_before_first_interval_gets_no_call():
    calls = []
    with pytest.raises(ValueError, match="in block"), call_periodically(lambda: calls.append(1), TIMEOUT):
        raise ValueError("in block")
    assert calls == []


def test_exit_without_waiting_returns_while_callback_blocks():
    started = threading.Event()
    released = threading.Event()
    finished = threading.Event()

    def block_until_released():
        started.set()
        released.wait(TIMEOUT)
        finished.set()

    with call_periodically(block_until_released, 0.001, wait_on_exit=False):
        assert started.wait(TIMEOUT)
    assert not finished.is_set()
    released.set()
