"""Periodic callbacks in a background thread, such as progress messages."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def call_periodically(callback: Callable[[], object], interval: float, *, wait_on_exit: bool = True) -> Iterator[None]:
    """Call `callback` in a background thread every `interval` seconds, until the `with` block ends.

    The first call is made after `interval` seconds. If `wait_on_exit` is true, leaving the block waits for a call that
    is in progress. Pass false if `callback` can block for a long time.
    """
    stop_event = threading.Event()

    def call_until_stopped() -> None:
        while not stop_event.wait(interval):
            callback()

    thread = threading.Thread(target=call_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        if wait_on_exit:
            thread.join()
