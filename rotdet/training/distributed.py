"""Collective operations that also work without a process group."""

from collections.abc import Callable
from typing import Any

from torch import distributed as dist


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this worker's rank, and the number of workers."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def run_on_leader[Result](function: Callable[[], Result]) -> Result:
    """Call function on the first worker, and return its result on every worker. The others wait for it."""
    rank, world_size = get_rank_and_world_size()
    results: list[Any] = [function() if rank == 0 else None]
    if world_size > 1:
        dist.broadcast_object_list(results)
    return results[0]


def gather_all(value: Any) -> list[Any]:
    """Return every worker's value, by rank."""
    values = [value] * get_rank_and_world_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
