"""The report stage: a page with the scores, curves and sample images of a run, which also go to MLflow."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from rotdet.api.prepared import get_scored_splits, load_splits
from rotdet.api.stamps import check_earlier_stages
from rotdet.api.workspace import Workspace
from rotdet.config.prediction import EvaluateSettings
from rotdet.data.formats.task1 import read_task1
from rotdet.data.raster.images import write_image
from rotdet.data.raster.reader import Raster
from rotdet.evaluation.scoring import create_class_table, format_headline, get_caveat, score_detections
from rotdet.inference.drawing import draw_objects
from rotdet.pipeline.reports.formatting import create_plot, escape_markdown, format_markdown_table, save_plot
from rotdet.pipeline.stages.evaluate import CURVE_RECALLS
from rotdet.pipeline.tracking.tracker import Tracker, select_tracked_metrics
from rotdet.utils.atomic import write_atomically
from rotdet.utils.logging import log_message

_IMAGE_COUNT, _IMAGE_SIZE = 10, 1600


def run_report_stage(workspace: Workspace) -> None:
    """Write results/report, and log the scores and its files to MLflow."""
    check_earlier_stages(workspace, "evaluate")
    metrics = json.loads(workspace.require_stage_output("evaluate", workspace.metrics).read_text())
    record = json.loads(workspace.require_stage_output("train", workspace.run_record).read_text())
    directory = workspace.results / "report"
    note = get_caveat(metrics)
    with workspace.open_output(directory).stage(["*"]) as staged:
        images = [directory / path.name for path in _write_page(workspace, record, metrics, staged, note)]

    tracker = Tracker(workspace, record["identity"])
    tracker.log_results(select_tracked_metrics(metrics))
    tracker.set_tags(
        {key: metrics.get(key) for key in ("scored_on_training_scenes", "scored_on_validation_scenes")}
        | {"mlflow.note.content": escape_markdown(format_headline(metrics))}
    )
    tracker.log_files(directory / "report.md", workspace.metrics, *images)
    tracker.end("FINISHED")
    log_message(f"{format_headline(metrics)}\nthe report is results/report/report.md; `rotdet ui` opens MLflow")


def _write_page(
    workspace: Workspace, record: dict[str, Any], metrics: dict[str, Any], directory: Path, note: str
) -> list[Path]:
    images = _write_images(workspace, metrics, directory, note)
    page = [
        f"# Run {record['identity']}",
        escape_markdown(format_headline(metrics)),
        format_markdown_table(create_class_table(metrics)),
        "Precision, recall and F1 are those at each class's best F1. The images use the same thresholds.",
        *(f"![]({path.name})" for path in images),
    ]
    write_atomically(directory / "report.md", "\n\n".join(page) + "\n")
    return images


def _write_images(workspace: Workspace, metrics: dict[str, Any], directory: Path, note: str) -> list[Path]:
    dataset, detections = load_splits(workspace, get_scored_splits(workspace)), read_task1(workspace.detections)
    scores = score_detections(dataset, detections, EvaluateSettings(coco=False))
    axes = create_plot("recall", "precision", note)
    legend = []
    for name, curve in scores.curves.items():
        (line,) = axes.plot(CURVE_RECALLS, curve.precision_at(CURVE_RECALLS))
        legend.append((f"{name} ({metrics['classes'][name]['ap']:.3f})", line.get_color()))
    paths = [save_plot(axes, directory / "precision_recall.png", legend)]

    visible = []
    for name, class_detections in detections.items():
        threshold = metrics["classes"].get(name, {}).get("f1_score_threshold") or 0.5
        visible.append(
            (
                np.array(class_detections.images)[class_detections.scores >= threshold],
                class_detections.quads[class_detections.scores >= threshold],
            )
        )
    for index, scene in enumerate(dataset.scenes[:: max(1, len(dataset.scenes) // _IMAGE_COUNT)][:_IMAGE_COUNT], 1):
        by_class = [quads[images == scene.name] for images, quads in visible]
        labels = np.repeat(np.arange(len(by_class)), [len(quads) for quads in by_class])
        caption = f"| {scene.name}" + f", {note}" * bool(note)
        with Raster(workspace.source / scene.image, dataset.imagery) as raster:
            pixels, scale = raster.read_overview(_IMAGE_SIZE)
        image = draw_objects(pixels, np.concatenate(by_class) * scale, labels, list(detections), caption)
        paths.append(directory / f"detections-{index:02d}.jpg")
        write_image(paths[-1], image)
    return paths
