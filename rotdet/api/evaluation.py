"""``evaluate()``: scores a detector, or its stored detections, on labelled scenes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rotdet.config.prediction import EvaluateSettings, Metric
from rotdet.data.formats.task1 import read_task1
from rotdet.data.reader import DatasetReader
from rotdet.evaluation.scoring import METRIC_NAMES, score_detections
from rotdet.structures.dataset import Dataset
from rotdet.structures.detections import group_by_class
from rotdet.structures.names import normalize_class_name
from rotdet.utils.errors import InputError, require
from rotdet.utils.logging import log_message

if TYPE_CHECKING:
    from rotdet.inference.detector import Detector


def evaluate(
    truth: str | os.PathLike[str],
    detections: "Detector | str | os.PathLike[str]",
    *,
    split: str | None = None,
    metric: Metric = "voc07",
    difficult: Literal["auto", "ignore", "count"] = "auto",
    coco: bool = True,
) -> dict[str, Any]:
    """Score on whole scenes as the official DOTA benchmark does, and return a mapping with the keys of metrics.json.

    Its two ``scored_on_`` keys are None, since this function does not know which scenes the model was trained on.

    Args:
        truth: labels in any format that rotdet reads, with their images if detections is a Detector.
        detections: a ``Detector``, or a directory or zip of Task1 files.
        split: the split to score. By default the only one with labels, or else "test", or else "val".
        metric: which AP is called ``map``: "voc07", "area" or "coco".
        difficult: "ignore" or "count" the objects marked as difficult; "auto" counts them for DOTA v1.5.
        coco: also compute COCO-style AP.
    """
    require(metric in METRIC_NAMES, "metric", f"must be one of {', '.join(METRIC_NAMES)}")
    require(difficult in ("auto", "ignore", "count"), "difficult", "must be auto, ignore or count")
    is_stored = isinstance(detections, str | os.PathLike)
    reader = DatasetReader(images=not is_stored, need_images=not is_stored)
    dataset = _select_split(reader.read(Path(truth).expanduser()), split, truth)
    if difficult != "auto":
        dataset.count_difficult = difficult == "count"
    if isinstance(detections, str | os.PathLike):
        by_class = read_task1(Path(detections).expanduser())
    else:
        from rotdet.inference.files import detect_files

        for note in reader.notes:
            log_message(note)
        if dataset.classes and not {*map(normalize_class_name, dataset.classes)} & {
            *map(normalize_class_name, detections.classes)
        }:
            raise InputError(
                f"the classes in {truth} are {dataset.classes}, but the detector's are {detections.classes}"
            )
        images = {scene.name: reader.layout.root / scene.image for scene in dataset.scenes}
        by_class = group_by_class(detect_files(detections, images).require_complete(), detections.classes)
    metrics = score_detections(dataset, by_class, EvaluateSettings(metric=metric, coco=coco)).metrics
    return metrics | {"scored_on_training_scenes": None, "scored_on_validation_scenes": None}


def _select_split(dataset: Dataset, split: str | None, path: object) -> Dataset:
    names = sorted({scene.split for scene in dataset.scenes if scene.labelled})
    if not names:
        raise InputError(f"{path} holds no labels")
    if split is None and len(names) > 1 and (split := next((name for name in ("test", "val") if name in names), None)):
        log_message(f"scoring the split {split} of {path}")
    if split not in names and (split or len(names) > 1):
        raise InputError(f"{path} holds the splits {', '.join(map(repr, names))}; name one with --split")
    return replace(
        dataset, scenes=[scene for scene in dataset.scenes if scene.labelled and scene.split == (split or names[0])]
    )
