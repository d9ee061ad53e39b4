"""glibc's handling of freed memory. Unless it is reused, large tensors spend a third of their time in page faults."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEFAULT_MAX_MMAP_THRESHOLD = 32 << 20


@contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process for the duration of the block."""
    _set_thresholds(1 << 30, (1 << 31) - 1)
    try:
        yield
    finally:
        # glibc cannot turn its dynamic thresholds back on; these are the values that they reach in a torch process.
        _set_thresholds(_DEFAULT_MAX_MMAP_THRESHOLD, 2 * _DEFAULT_MAX_MMAP_THRESHOLD)
        release_freed_memory()


def release_freed_memory() -> None:
    """Return the free pages of the heap to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _set_thresholds(mmap_threshold: int, trim_threshold: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, trim_threshold)
