"""The convert stage's report, in which a wrong convention shows before any training."""

from pathlib import Path

import numpy as np

from rotdet.api.workspace import Workspace
from rotdet.data.raster.images import write_image
from rotdet.data.raster.reader import Raster
from rotdet.data.statistics import DatasetStats
from rotdet.inference.drawing import draw_objects
from rotdet.pipeline.reports.formatting import create_plot, escape_markdown, format_markdown_table, save_plot
from rotdet.structures.dataset import Dataset, Scene, count_objects_by_class
from rotdet.utils.atomic import write_atomically
from rotdet.utils.logging import log_message

_SAMPLE_COUNT, _MIN_SIZE, _MAX_SIZE = 6, 1024, 4096


def write_data_report(workspace: Workspace, dataset: Dataset, notes: list[str]) -> None:
    """Write results/data: counts, sizes, angles, drawn samples and the reader's notes."""
    with workspace.open_output(workspace.results / "data").stage(["*"]) as staged:
        _write_report(workspace, dataset, notes, staged)


def _write_report(workspace: Workspace, dataset: Dataset, notes: list[str], directory: Path) -> None:
    stats, model = DatasetStats(dataset), workspace.params.model
    min_stride = min(getattr(model, "strides", ()), default=None)
    advice = stats.advice(workspace.params.tile, min_stride, getattr(model, "anchor_scale", 0))
    angles = create_plot("angle of the long side (degrees, clockwise)", "objects")
    angles.hist(np.degrees(stats.boxes[:, 4]), bins=36, range=(-90, 90))
    image_paths = [save_plot(angles, directory / "angles.png")]
    with_objects = [scene for scene in dataset.scenes if len(scene.quads)]
    for index, scene in enumerate(with_objects[:: max(1, len(with_objects) // _SAMPLE_COUNT)][:_SAMPLE_COUNT], 1):
        image_paths.append(directory / f"sample-{index}.jpg")
        write_image(image_paths[-1], _draw_sample(workspace.source / scene.image, scene, dataset))
    page = [
        "# The data",
        *(f"**{escape_markdown(line)}**" for line in advice),
        format_markdown_table(count_objects_by_class(dataset)),
        "Sizes are in pixels:",
        format_markdown_table(stats.sizes()),
        *map(escape_markdown, stats.imagery()),
        *(f"![]({path.name})" for path in image_paths),
        "## Dropped or doubtful",
        "\n".join(f"- {escape_markdown(note)}" for note in notes) or "Nothing.",
    ]
    write_atomically(directory / "report.md", "\n\n".join(page) + "\n")
    log_message("\n".join([*advice, "see results/data/report.md for sizes, angles and drawn samples"]))


def _draw_sample(path: Path, scene: Scene, dataset: Dataset) -> np.ndarray:
    """Return the part of the scene around one of its objects, with the labels drawn."""
    corners, size = scene.quads[len(scene.quads) // 2].reshape(4, 2), np.array([scene.width, scene.height])
    crop_size = np.minimum(size, int(np.clip(2 * np.ptp(corners, axis=0).max(), _MIN_SIZE, _MAX_SIZE)))
    origin = np.clip(corners.mean(axis=0) - crop_size / 2, 0, size - crop_size).astype(int)
    (left, top), (width, height) = origin.tolist(), crop_size.tolist()
    with Raster(path, dataset.imagery) as raster:
        pixels = raster.read((left, top, width, height))
    return draw_objects(pixels, scene.quads - np.tile(origin, 4), scene.labels, dataset.classes, f"| {scene.name}")
