"""The evaluate stage."""

import json
from typing import Any

import numpy as np

from rotdet.api.prepared import get_scored_splits, load_splits, overlaps_training, overlaps_validation
from rotdet.api.stamps import check_earlier_stages, record_stamp
from rotdet.api.workspace import Workspace
from rotdet.data.formats.task1 import read_task1
from rotdet.evaluation.scoring import Scores, get_caveat, score_detections
from rotdet.utils.atomic import write_atomically
from rotdet.utils.tables import write_csv

CURVE_RECALLS = np.arange(101) / 100


def run_evaluate_stage(workspace: Workspace) -> dict[str, Any]:
    """Score the stored detections, write metrics.json and the plots' tables, and return the metrics."""
    check_earlier_stages(workspace, "predict")
    params, detections = workspace.params, read_task1(workspace.require_stage_output("predict", workspace.detections))
    splits = get_scored_splits(workspace)
    scores = score_detections(load_splits(workspace, splits), detections, params.evaluate)
    scores.metrics["splits"] = list(splits)
    scores.metrics["scored_on_training_scenes"] = overlaps_training(workspace, splits)
    scores.metrics["scored_on_validation_scenes"] = overlaps_validation(workspace, splits)
    write_atomically(workspace.metrics, json.dumps(scores.metrics, indent=2) + "\n")
    _write_plots(workspace, scores)
    record_stamp(workspace, "evaluate")
    return scores.metrics


def _write_plots(workspace: Workspace, scores: Scores) -> None:
    note = get_caveat(scores.metrics) or "held-out scenes"
    rows = [{"class": name, "ap": scores.metrics["classes"][name]["ap"], "note": note} for name in scores.curves]
    write_csv(workspace.results / "plots" / "ap.csv", rows)
    rows = [
        {"class": name, "recall": recall, "precision": precision, "note": note}
        for name, curve in scores.curves.items()
        for recall, precision in zip(
            CURVE_RECALLS.tolist(), curve.precision_at(CURVE_RECALLS).round(5).tolist(), strict=True
        )
    ]
    write_csv(workspace.results / "plots" / "precision_recall.csv", rows)
