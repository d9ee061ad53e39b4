"""Checks that ten times the input takes at most 15 times the CPU time in each data job, and COCO AP's peak memory."""

import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
import timing
from processes import call_in_process
from rasterio.transform import Affine
from timing import format_duration, print_header, print_row

from rotdet.config.data import TileSettings
from rotdet.config.prediction import EvaluateSettings
from rotdet.data.reader import DatasetReader
from rotdet.data.splits import has_training_overlap, hold_out_validation
from rotdet.data.tiles.store import TileStore
from rotdet.data.tiles.writer import write_tiles
from rotdet.evaluation.scoring import score_detections
from rotdet.geometry import boxes_to_quads
from rotdet.structures.dataset import Dataset, Scene
from rotdet.structures.detections import ClassDetections, Detections, group_by_class

MAX_TIME_RATIO, MAX_COCO_GB = 15, 3
PIXELS_PER_OBJECT = 50 * 50
REPEAT_COUNT = 3


def create_scene(object_count):
    """Return a square scene whose object density does not depend on object_count."""
    size, zeros = round(math.sqrt(object_count * PIXELS_PER_OBJECT)), np.zeros(object_count, np.int64)
    quads = boxes_to_quads(timing.generate_boxes(object_count, size, (10, 60)))
    return Scene("scene", quads, zeros, zeros, image="scene.tif", width=size, height=size)


def write_raster(path, pixels, left=0):
    height, width, _ = pixels.shape
    transform = Affine(0.5, 0, 400_000 + left / 2, 0, -0.5, 5_750_000)
    with rasterio.open(path, "w", None, width, height, 3, "EPSG:32631", transform, "uint8") as file:
        file.write(pixels.transpose(2, 0, 1))


def prepare_scoring(object_count, metric):
    scene, rng = create_scene(object_count), np.random.default_rng(1)
    quads = np.repeat(scene.quads, 2, axis=0) + np.tile(rng.normal(0, 1.5, (2 * object_count, 2)), 4)
    detections = {"ship": ClassDetections([scene.name] * len(quads), rng.random(len(quads)), quads)}
    return lambda: score_detections(Dataset(["ship"], [scene]), detections, EvaluateSettings(metric=metric, coco=False))


def prepare_voc(object_count, _):
    return prepare_scoring(object_count, "voc07")


def prepare_coco(object_count, _):
    return prepare_scoring(object_count, "coco")


def write_chips(count, directory):
    """Write the worst case: adjacent TIFFs with one file size and equal labels, which differ in one pixel."""
    for index in range(count):
        pixels = np.zeros((64, 64, 3), np.uint8)
        pixels[-1, -1, :2] = divmod(index, 256)
        write_raster(directory / f"{index}.tif", pixels, 64 * index)
        (directory / f"{index}.txt").write_text("10 10 50 10 50 30 10 30 ship 0\n")
    return DatasetReader().read(directory)


def prepare_overlap_check(scene_count, directory):
    scenes = write_chips(scene_count, directory).scenes
    assert not has_training_overlap(scenes[::2], scenes[1::2], directory)
    return lambda: has_training_overlap(scenes[::2], scenes[1::2], directory)


def prepare_holdout(scene_count, directory):
    dataset = write_chips(scene_count, directory)

    def hold_out():
        for scene in dataset.scenes:
            scene.split = ""
        hold_out_validation(dataset, 0.2)

    return hold_out


def prepare_reading(scene_count, directory):
    write_chips(scene_count, directory)
    return lambda: DatasetReader().read(directory)


def prepare_epoch(object_count, directory):
    scene = create_scene(object_count)
    write_raster(directory / scene.image, np.ones((scene.height, scene.width, 3), np.uint8))
    write_tiles(Dataset(["ship"], [scene]), directory, directory / "tiles", TileSettings(size=256, gap=64))

    def read_epoch():
        store = TileStore(directory / "tiles")
        for index in range(len(store)):
            store.read_tile(index, np.eye(3))

    return read_epoch


def prepare_grouping(scene_count, _):
    """The number of classes grows with that of the scenes, so that a cost in their product shows."""
    classes, rng = [f"class-{index}" for index in range(scene_count // 2)], np.random.default_rng(0)
    boxes = timing.generate_boxes(100, 1000, (10, 60))
    scenes = {
        str(index): Detections(boxes, rng.random(100), rng.integers(len(classes), size=100))
        for index in range(scene_count)
    }
    return lambda: group_by_class(scenes, classes)


JOBS = [
    ("VOC score of one scene", prepare_voc, 10_000, "objects"),
    ("COCO AP of one scene", prepare_coco, 10_000, "objects"),
    ("check for trained-on scenes", prepare_overlap_check, 200, "TIFFs"),
    ("validation split", prepare_holdout, 200, "TIFFs"),
    ("reading a data set", prepare_reading, 200, "TIFFs"),
    ("one epoch of tiles from one scene", prepare_epoch, 5_000, "objects"),
    ("grouping detections by class", prepare_grouping, 1000, "scenes"),
]


def measure_cpu_seconds(prepare, size):
    """Return the minimum CPU time of the function that prepare returns."""
    with tempfile.TemporaryDirectory() as directory:
        job, times = prepare(size, Path(directory)), []
        for _ in range(REPEAT_COUNT):
            start = time.process_time()
            job()
            times.append(time.process_time() - start)
    return min(times)


def measure_coco_peak_gb(object_count):
    prepare_scoring(object_count, "coco")()
    return timing.read_peak_memory_gb()


def main():
    os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, which would count as CPU time
    print_header("job", "input", "CPU time", "with ten times the input", "ratio")
    ratios = []
    for name, prepare, size, unit in JOBS:
        small, large = (measure_cpu_seconds(prepare, count) for count in (size, 10 * size))
        ratios.append(large / small)
        print_row(name, f"{size:,} {unit}", format_duration(small), format_duration(large), f"{ratios[-1]:.1f}x")
    peak_gb = call_in_process("complexity:measure_coco_peak_gb", 20_000)
    print(f"\nCOCO AP of one scene of 20,000 objects: {peak_gb:.2f} GB of peak process memory")
    if max(ratios) > MAX_TIME_RATIO or peak_gb > MAX_COCO_GB:
        sys.exit(f"a ratio exceeds {MAX_TIME_RATIO}x, or the memory exceeds {MAX_COCO_GB} GB")


if __name__ == "__main__":
    main()
