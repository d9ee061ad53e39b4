"""SIGTERM handling: sets stop_requested, so that training saves a checkpoint and exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

stop_requested = threading.Event()


class TrainingStopped(KeyboardInterrupt):
    """Training was asked to stop, and has saved a checkpoint."""


def install_sigterm_handler() -> None:
    """Make SIGTERM set stop_requested. Only the main thread can; in another this does nothing."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Install the handler for the duration of the block."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous_handler is None:
        yield  # None is a handler that was installed from C, which could not be restored
        return
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        stop_requested.clear()
