"""Keeps parallel test processes from competing for cores."""

import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "passive"  # an idle thread that spins takes a core from another process
    import torch

    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that the processes finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_sweeps.py", "test_repro.py", "test_standalone.py"))
