"""Time and peak memory of NMS and assignment as their inputs grow tenfold. Each row runs in a separate process."""

import resource
import subprocess
import sys

import numpy as np
import timing
from timing import THREADS, format_duration, measure_median_seconds, print_header, print_row

ROWS = {"NMS, boxes": (100_000, 1_000_000), "assignment to 21,824 anchors, objects": (1000, 10_000)}


def measure_row(work, count):
    import torch

    from rotdet import ops

    torch.set_num_threads(THREADS)
    if work.startswith("NMS"):
        function, inputs = (lambda *tensors: ops.nms_rotated(*tensors, 0.1)), timing.generate_detections(count)
    else:
        cells = [(10 * (n % 100) + 10, 10 * (n // 100) + 10, 8, 4, 0) for n in range(count)]
        function, inputs = ops.assign_max_iou, (timing.create_anchors(), np.array(cells, np.float32))
    tensors = list(map(torch.from_numpy, inputs))
    seconds, _ = measure_median_seconds(lambda: function(*tensors))
    print_row(
        f"{work}: {count:,}",
        format_duration(seconds),
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB",
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_row(sys.argv[1], int(sys.argv[2]))
    else:
        print_header("work", "time", "peak memory of the whole process")
        for work, counts in ROWS.items():
            for count in counts:
                subprocess.run([sys.executable, __file__, work, str(count)], check=True)
