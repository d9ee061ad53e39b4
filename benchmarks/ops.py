"""Times the ops beside MMCV, torchvision, powerboxes and OpenCV, and checks that the results agree.

Each library gets its input in its own format before the timing. Feature maps are contiguous NCHW for all.
"""

import sys

import numpy as np
import timing
import torch
from processes import call_in_process, create_parser
from timing import format_duration, print_header, print_row, time_calls, time_passes

from rotdet import ops

torch.set_num_threads(timing.THREADS)


def time_iou(a, b):
    a, b = torch.from_numpy(a), torch.from_numpy(b)
    return time_calls({"rotdet": lambda: ops.box_iou_rotated(a, b)})


def time_nms(boxes, scores):
    boxes, scores = torch.from_numpy(boxes), torch.from_numpy(scores)
    return time_calls({"rotdet": lambda: ops.nms_rotated(boxes, scores, 0.1)})


def time_align_conv(*arrays):
    x, weight, anchors = map(torch.from_numpy, arrays)
    return time_passes({"rotdet": lambda: ops.align_conv(x, anchors, weight, 8)}, [x, weight])


def time_roi_align(*arrays):
    x, rois = map(torch.from_numpy, arrays)
    calls = {"rotdet": ops.roi_align_rotated, "RiRoIAlign": ops.riroi_align}
    return time_passes({name: lambda op=op: op(x, rois, 7, 1 / 4) for name, op in calls.items()}, [x])


def is_same_iou(actual, reference, _):
    """The peers are wrong on a few pairs in a million."""
    return np.mean(~(np.abs(actual - reference) < 1e-3)) < 1e-5


def is_same_selection(actual, reference, peer_name):
    """OpenCV's NMS counts a box inside another as an IoU of 1, so its result is not compared."""
    return peer_name == "OpenCV" or len({*actual.tolist()} ^ {*reference.tolist()}) <= len(actual) / 100


def are_same_arrays(actual, reference, _):
    return all(np.abs(a - b).max() <= 1e-3 * np.abs(b).max() for a, b in zip(actual, reference, strict=True))


class Comparison:
    """Prints a row for each case, and collects the cases whose results differ."""

    def __init__(self, peers):
        self.peers, self.disagreements = peers, []

    def measure(self, function_name, inputs, *peer_options):
        actual = call_in_process(f"ops:{function_name}", *inputs)
        return actual, call_in_process(f"peer_ops:{function_name}", *inputs, *peer_options, environment=self.peers)

    def report(self, work, results, peer_results, is_same):
        seconds, actual = results["rotdet"]
        self.disagreements += [
            f"{work}: {name}" for name, (_, reference) in peer_results.items() if not is_same(actual, reference, name)
        ]
        timing.print_speedup(work, seconds, {name: result[0] for name, result in peer_results.items()})

    def compare_iou(self):
        for count in (50, 500):
            results = self.measure("time_iou", (timing.create_anchors(), timing.generate_boxes(count)), True)
            self.report(f"IoU, 21,824 anchors x {count} objects", *results, is_same_iou)
        results = self.measure("time_iou", [timing.generate_boxes(2000, 30, (60, 120), seed) for seed in (0, 1)], False)
        self.report("IoU, 2,000 x 2,000 overlapping boxes", *results, is_same_iou)

    def compare_nms(self):
        for work, count in (("NMS, 2,000 boxes", 2000), ("NMS, 100,000 boxes over a large scene", 100_000)):
            detections = call_in_process("peer_ops:find_supported_detections", count, environment=self.peers)
            self.report(work, *self.measure("time_nms", detections, count <= 2000), is_same_selection)

    def compare_align_conv(self):
        x, weight = generate_array(1, 256, 128, 128), 0.01 * generate_array(256, 256, 3, 3)
        results, peer_results = self.measure("time_align_conv", (x, weight, timing.generate_refined_anchors(128, 8)))
        for direction in results:
            work = f"AlignConv, 256 channels at 128 x 128, {direction}"
            self.report(work, results[direction], peer_results[direction], are_same_arrays)

    def compare_roi_align(self):
        results, peer_results = self.measure(
            "time_roi_align", (generate_array(1, 256, 256, 256), timing.generate_rois())
        )
        for direction in results:
            work = f"RoIAlignRotated, 512 RoIs x 256 channels at 256 x 256, {direction}"
            self.report(work, results[direction], peer_results[direction], are_same_arrays)
        for direction, result in results.items():
            seconds = result["RiRoIAlign"][0]
            note = f"none runs on a CPU; {seconds / result['rotdet'][0]:.2f} of our RoIAlignRotated's time"
            print_row(f"RiRoIAlign, the same, {direction}", format_duration(seconds), "", note)


def generate_array(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("ops", nargs="*", default=["iou", "nms", "align_conv", "roi_align"])
    arguments = parser.parse_args()
    comparison = Comparison(arguments.peers)
    print_header("work", "rotdet", "speed-up", "peers, fastest first")
    for op_name in arguments.ops:
        getattr(comparison, f"compare_{op_name}")()
    sys.exit(f"the results differ: {'; '.join(comparison.disagreements)}" if comparison.disagreements else 0)
