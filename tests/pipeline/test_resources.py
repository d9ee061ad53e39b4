import pytest

from rotdet.pipeline.resources import Machine, WorkerResources, allocate_resources
from rotdet.utils.errors import InputError


@pytest.mark.parametrize(
    ("workers", "gpus", "machine", "expected"),
    [
        (1, None, (2, 0), (1, 0, 2)),
        (1, None, (32, 4), (8, 1, 4)),
        (1, 0.4, (16, 2), (4, 0.4, 4)),
        (2, None, (2, 0), (1, 0, 1)),
        (4, None, (64, 8), (8, 1, 2)),
    ],
)
def test_concurrent_trials_share_the_machine(workers, gpus, machine, expected):
    assert allocate_resources([Machine(*machine)], "resources", workers, None, gpus, True) == WorkerResources(*expected)


@pytest.mark.parametrize(("workers", "gpus", "machine"), [(3, None, (2, 0)), (1, 0.5, (2, 0)), (3, None, (16, 2))])
def test_unsatisfiable_request_raises(workers, gpus, machine):
    with pytest.raises(InputError, match=f"is {workers}, .* available: {machine[0]} CPUs, {machine[1]} GPUs"):
        allocate_resources([Machine(*machine)], "run", workers, None, gpus)


def test_workers_get_the_largest_cpu_count_that_fits_the_nodes():
    assert allocate_resources([Machine(0, 0), Machine(32, 4), Machine(8, 2)], "run", 6, None) == WorkerResources(4, 1)
    assert allocate_resources([Machine(16, 0), Machine(6, 0)], "run", 4, None) == WorkerResources(5, 0)
