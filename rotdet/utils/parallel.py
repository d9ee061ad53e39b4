"""The number of usable cores, and threads for work that releases the GIL."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Like ``map``, but compute up to ``threads`` results ahead of the consumer."""
    if sys.version_info < (3, 14):  # on a GPU test machine, whose Executor.map has no buffersize
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as executor:
        yield from executor.map(function, items, buffersize=threads)


def get_cpu_count() -> int:
    """Return the number of usable cores, limited by affinity, the cgroup quota and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(limit) if limit.isdigit() else cores, _read_cpu_quota() or cores))


@cache
def _read_cpu_quota() -> int | None:
    path = Path("/sys/fs/cgroup/cpu.max")
    quota, period = path.read_text().split() if path.exists() else ("max", "")
    return -(-int(quota) // int(period)) if quota.isdigit() else None
