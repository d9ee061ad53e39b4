"""Times whole detectors beside MMRotate's, with the same weights, and checks that the results agree.

Each library runs each row in its own process, whose peak memory is reported. A training step includes the optimizer.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timing
import torch
from processes import call_in_process, create_parser
from timing import THREADS, format_duration, print_header, print_row

from rotdet import Detector, geometry
from rotdet.config.training import TrainSettings
from rotdet.data.sources.generated import generate_scene
from rotdet.models.importer import import_weights
from rotdet.models.weights import Weights
from rotdet.training.batches import Sample, collate_samples
from rotdet.training.step import TrainingStep
from rotdet.utils.memory import reuse_freed_memory

torch.set_num_threads(THREADS)
CANDIDATES_PER_MEGAPIXEL = 2000  # above the score threshold


class Row(NamedTuple):
    model: str
    depth: int
    size: int
    batch: int = 1
    object_count: int = 0  # 0 selects inference

    def __str__(self):
        work = f"training step, {self.object_count} objects" if self.object_count else "inference"
        name = {"s2anet": "S2A-Net R", "redet": "ReDet Re"}[self.model]
        return f"{name}{self.depth}, {self.batch} x {self.size}, {work}"


ROWS = [
    *(Row("s2anet", 50, 1024, 1, object_count) for object_count in (0, 50, 500)),
    *(Row("redet", 50, 1024, 1, object_count) for object_count in (0, 50)),
    *(Row("s2anet", 50, 512, batch, object_count) for batch in (1, 4) for object_count in (0, 50)),
    *(Row("s2anet", 18, 1024, 1, object_count) for object_count in (0, 50)),
    *(Row("redet", 50, 512, batch, object_count) for batch in (1, 4) for object_count in (0, 50)),
]


def generate_batch(row):
    """Yield the pixels, boxes and labels of each image.

    The boxes are too large to be inside several anchors, which would tie, and MMCV's rounding breaks such ties.
    Their long side is w, and their angle is in the model's range.
    """
    for index in range(row.batch):
        boxes = timing.generate_boxes(row.object_count, row.size, (40, 50), index)
        boxes[:, 3] = boxes[:, 2] * 0.6
        boxes[:, 4] += np.pi * (boxes[:, 4] < -np.pi / 4) * (row.model == "s2anet")
        pixels = generate_scene("", row.size, np.random.default_rng(index))[0]
        yield pixels, boxes.astype(np.float32), np.arange(row.object_count) % 15


def calibrate_weights(row, directory):
    """Shift the classifier's bias in peer.pth so that it passes as few candidates as a trained one, and import it."""
    checkpoint = torch.load(directory / "peer.pth")
    import_weights(directory / "peer.pth", directory / "rotdet.safetensors")
    model, state = Weights.load(directory / "rotdet.safetensors").model, checkpoint["state_dict"]
    image = torch.from_numpy(next(generate_batch(row._replace(size=512)))[0])
    with torch.no_grad():
        features = model.extract_features(image.permute(2, 0, 1)[None] / 255)
        if row.model == "s2anet":
            logits = torch.cat(model.head.predict_levels(features).logits, dim=1).flatten()
            excess = logits.topk(CANDIDATES_PER_MEGAPIXEL // 4).values[-1] - torch.tensor(0.05).logit()
            state["bbox_head_refine.0.retina_cls.bias"] -= excess
        else:  # a RoI's classes compete with the background, whose logit is the mean of two stages'
            scores = model.head.predict_rois(features, torch.tensor([[512.0, 512]]))[1][0].double()
            odds = (0.95 * scores / 0.05 - (scores.sum(1, keepdim=True) - scores)) / (1 - scores.sum(1, keepdim=True))
            state["roi_head.bbox_head.1.fc_cls.bias"][-1] += 2 * odds.flatten().topk(1000).values[-1].log()
    torch.save(checkpoint, directory / "peer.pth")
    import_weights(directory / "peer.pth", directory / "rotdet.safetensors")


def time_model(weights_path, batch, is_training):
    if is_training:
        settings = TrainSettings(batch_size=len(batch), micro_batch=len(batch))
        training_step = TrainingStep(Weights.load(weights_path).model, settings)
        samples = [Sample(*map(torch.from_numpy, sample)) for sample in batch]
        with reuse_freed_memory():  # as train() does
            return timing.time_model_call(
                lambda: training_step.run(0, 1e-9, [(0, collate_samples(samples))])["loss"].item()
            )
    detector = Detector.load(weights_path, "cpu")

    def predict():
        detections, *_ = [detector(pixels) for pixels, _, _ in batch]
        return np.column_stack([detections.boxes, detections.scores, detections.labels])

    return timing.time_model_call(predict)


def compare_results(row, actual, expected):
    """Return a description, and whether they agree. ReDet samples RoIs at random, so its losses are only close."""
    if row.object_count:
        return f"loss {actual:.4f}, {expected:.4f}", abs(actual / expected - 1) < (
            1e-3 if row.model == "s2anet" else 0.1
        )
    actual, expected = np.array(actual), np.array(expected)
    same = (geometry.iou(expected[:, :5], actual[:, :5]) > 0.99) & (expected[:, 6:] == actual[:, 6])
    matched = (same & (np.abs(expected[:, 5:6] - actual[:, 5]) < 1e-3)).any(axis=1).sum()
    return f"{matched} of {len(expected)} detections", matched >= 0.99 * max(len(actual), len(expected)) > 10


def compare_row(row, directory, peers):
    """Print the row, and return True if the results agree."""
    if not directory.exists():
        directory.mkdir()
        call_in_process(
            "peer_models:save_random_weights", row.model, row.depth, directory / "peer.pth", environment=peers
        )
        calibrate_weights(row, directory)
    work = list(generate_batch(row)), row.object_count > 0
    seconds, peak, actual = call_in_process("models:time_model", directory / "rotdet.safetensors", *work)
    peer_seconds, peer_peak, expected = call_in_process(
        "peer_models:time_model", row.model, row.depth, directory / "peer.pth", *work, environment=peers
    )
    text, agrees = compare_results(row, actual, expected)
    ratio = f"**{peer_seconds / seconds:.1f}x**"
    print_row(row, format_duration(seconds), format_duration(peer_seconds), ratio, f"{peak:.2f}, {peer_peak:.2f}", text)
    return agrees


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=range(len(ROWS)), help="row indices; by default all")
    arguments = parser.parse_args()
    print_header("work", "rotdet", "MMRotate", "speed-up", "peak GB: rotdet, MMRotate", "same answers")
    with tempfile.TemporaryDirectory() as root:
        rows = [ROWS[index] for index in arguments.rows]
        results = [compare_row(row, Path(root, f"{row.model}{row.depth}"), arguments.peers) for row in rows]
    sys.exit(0 if all(results) else "the results differ")
