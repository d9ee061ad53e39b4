"""Saves checkpoints with the real MMRotate, imports them, and compares the final detections of both.

The weights are random, scaled so that detections vary. MMCV has no RiRoIAlign for the CPU, so both sides use
RoIAlignRotated.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from processes import call_in_process, create_parser
from timing import print_header, print_row

from rotdet import Detector, geometry
from rotdet.models.importer import import_weights


def compare_checkpoint(name, is_version_0, directory, peers):
    """Print a row, and return True if the detections agree."""
    pixels, boxes, scores, labels = call_in_process(
        "peer_checkpoints:save_and_predict", name, is_version_0, directory / "peer.pth", environment=peers
    )
    import_weights(directory / "peer.pth", directory / "rotdet.safetensors")
    actual = Detector.load(directory / "rotdet.safetensors", "cpu")(pixels)
    overlaps = geometry.iou(boxes, actual.boxes) * (labels[:, None] == actual.labels)
    min_iou, score_error = overlaps.max(axis=1).min(), np.abs(scores - actual.scores[overlaps.argmax(axis=1)]).max()
    # Rounding may decide NMS either way for a box whose IoU with a kept one is at the threshold.
    at_threshold = (np.abs(overlaps[:, overlaps.max(axis=0) < 0.99] - 0.1) < 1e-4).any(axis=0)
    title = f"{name} {'0.x' if is_version_0 else '1.x'}"
    print_row(title, len(boxes), len(actual), at_threshold.sum(), f"{min_iou:.4f}", f"{score_error:.0e}")
    return len(boxes) > 10 and at_threshold.all() and min_iou > 0.99 and score_error < 1e-4


if __name__ == "__main__":
    peers = create_parser(__doc__).parse_args().peers
    print_header(
        "checkpoint",
        "MMRotate's detections",
        "rotdet's",
        "extra, at the NMS threshold",
        "lowest IoU of a pair",
        "largest score difference",
    )
    with tempfile.TemporaryDirectory() as directory:
        results = [
            compare_checkpoint(name, is_version_0, Path(directory), peers)
            for name in ("s2anet", "redet")
            for is_version_0 in (False, True)
        ]
    sys.exit(0 if all(results) else "the detections differ")
