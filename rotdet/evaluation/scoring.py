"""Computes and formats the metrics of detections against ground truth."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rotdet.config.prediction import EvaluateSettings
from rotdet.evaluation.coco import compute_coco_ap
from rotdet.evaluation.curves import F1_KEYS, PrecisionRecallCurve
from rotdet.evaluation.matching import GroundTruth
from rotdet.evaluation.voc import compute_voc_curve
from rotdet.structures.dataset import Dataset
from rotdet.structures.detections import ClassDetections
from rotdet.structures.names import normalize_class_name, normalize_scene_name
from rotdet.utils.errors import InputError

METRIC_NAMES = {
    "voc07": "VOC07 11-point, IoU 0.5",
    "area": "area under the curve, IoU 0.5",
    "coco": "COCO, IoU 0.50:0.95",
}
TRAINED_ON_WARNING = "scored on scenes that were trained on: a check of fit, not of accuracy"
VALIDATION_WARNING = "a validation score: these scenes also chose the checkpoint and thresholds"


@dataclass
class Scores:
    """The result of score_detections."""

    metrics: dict[str, Any]  # the content of metrics.json
    curves: dict[str, PrecisionRecallCurve]  # for the classes that have ground truth


def score_detections(
    ground_truth: Dataset, detections: dict[str, ClassDetections], settings: EvaluateSettings
) -> Scores:
    """Score detections, given by class name. A class without ground truth has AP None and is not in the mean."""
    table, scene_indices = GroundTruth(ground_truth.scenes, ground_truth.count_difficult), _SceneIndices(ground_truth)
    detections_by_key = {normalize_class_name(name): value for name, value in detections.items()}
    class_keys = set(map(normalize_class_name, ground_truth.classes))
    extra_classes = [name for name in detections if normalize_class_name(name) not in class_keys]
    with_coco = settings.coco or settings.metric == "coco"
    ap_names = ["voc07", "area", *(["coco", "coco_50", "coco_75"] if with_coco else [])]
    class_metrics: dict[str, dict[str, Any]] = {}
    curves = {}
    for label, name in enumerate(ground_truth.classes + extra_classes):
        predicted = detections_by_key.get(normalize_class_name(name), ClassDetections.empty())
        overlaps = table.find_overlaps(label, scene_indices.look_up(predicted), predicted.scores, predicted.quads)
        aps: dict[str, float | None] = dict.fromkeys(ap_names)
        if overlaps.ground_truth_count:
            curves[name] = compute_voc_curve(overlaps)
            aps.update(voc07=curves[name].compute_voc07_ap(), area=curves[name].compute_area_ap())
            if with_coco:
                coco_aps = compute_coco_ap(overlaps)
                aps.update(coco=sum(coco_aps) / len(coco_aps), coco_50=coco_aps[0], coco_75=coco_aps[5])
        class_metrics[name] = {
            "ap": aps[settings.metric],
            **{f"ap_{ap_name}": ap for ap_name, ap in aps.items()},
            **(curves[name].find_best_f1() if name in curves else dict.fromkeys(F1_KEYS)),
            "truths": overlaps.ground_truth_count,
            "detections": len(predicted.scores),
        }

    def compute_mean(key: str) -> float | None:
        return float(np.mean([class_metrics[name][key] for name in curves])) if curves else None

    metrics = {
        "map": compute_mean("ap"),
        **{f"map_{ap_name}": compute_mean(f"ap_{ap_name}") for ap_name in ap_names},
        "metric": settings.metric,
        "difficult": "counted" if ground_truth.count_difficult else "ignored",
        "scenes": len(ground_truth.scenes),
        "classes": class_metrics,
    }
    return Scores(metrics, curves)


class _SceneIndices:
    """Maps the image names in detections to indices into a data set's scenes."""

    def __init__(self, dataset: Dataset) -> None:
        self._by_key: dict[str, int] = {}
        for index, scene in enumerate(dataset.scenes):
            if self._by_key.setdefault(normalize_scene_name(scene.name), index) != index:
                raise InputError(f"two of the scenes to score are named {scene.name}; score one split at a time")

    def look_up(self, detections: ClassDetections) -> np.ndarray:
        by_name = {name: self._by_key.get(normalize_scene_name(name), -1) for name in set(detections.images)}
        indices = np.fromiter(map(by_name.__getitem__, detections.images), np.int64, len(detections.images))
        for row in np.flatnonzero(indices < 0)[:1].tolist():
            name = detections.images[row]
            hint = "; merge detections on tiles with `rotdet merge` first" if "___" in name else ""
            raise InputError(
                f"{detections.path}: detection {row + 1} is in the image {name!r}, which has no label file{hint}"
            )
        return indices


def create_class_table(metrics: dict[str, Any]) -> list[list[object]]:
    """Return a header and one row per class. Precision, recall and F1 are taken at the class's best F1."""
    ap_keys = [key for key in ("ap_voc07", "ap_area", "ap_coco") if f"m{key}" in metrics]
    columns = ["truths", "detections", *ap_keys, "precision", "recall", "f1"]
    return [["class", *columns], *([name, *(row[key] for key in columns)] for name, row in metrics["classes"].items())]


def format_headline(metrics: dict[str, Any]) -> str:
    """Return one line with the mAP and how it was computed."""
    if metrics["map"] is None:
        return "no mAP: no labelled object was scored"
    method = f"{METRIC_NAMES[metrics['metric']]}; {metrics['scenes']} scenes; difficult objects {metrics['difficult']}"
    return ", ".join(filter(None, [f"mAP {metrics['map']:.4f} ({method})", get_caveat(metrics)]))


def get_caveat(metrics: dict[str, Any]) -> str:
    """Return why the score may be too high, or "" for scenes that training did not use."""
    if metrics.get("scored_on_training_scenes"):
        return TRAINED_ON_WARNING
    return VALIDATION_WARNING if metrics.get("scored_on_validation_scenes") else ""
