import sys

import pytest
from helpers import run_command

FORK_AFTER_THREADS = """
import os, signal, sys, warnings
import numpy as np, torch
warnings.simplefilter("ignore")

def sum_iou():
    from rotdet import geometry
    boxes = np.tile([0.0, 0, 4, 2, 0], (5000, 1))
    return geometry.iou(boxes, boxes, aligned=True).sum()

torch.set_num_threads(2)
sum_iou() if sys.argv[1] == "rotdet" else torch.ones(1 << 20).exp()
if os.fork() == 0:
    signal.alarm(10)
    os._exit(int(sum_iou() != 5000))
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.parametrize("pool_creator", ["rotdet", "torch"])
def test_kernels_do_not_hang_in_a_child_forked_after_openmp_started(pool_creator):
    assert run_command(sys.executable, "-c", FORK_AFTER_THREADS, pool_creator).returncode == 0
