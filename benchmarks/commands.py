"""Times whole commands, start-up included, beside dotadevkit and MMRotate's splitter, and checks that they agree."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import timing
from processes import create_parser
from timing import THREADS, measure_median_seconds, print_header, print_speedup

from rotdet.data.formats.task1 import read_task1, write_task1
from rotdet.data.raster.reader import Raster
from rotdet.data.tiles.store import TileStore
from rotdet.geometry import boxes_to_quads
from rotdet.structures.detections import ClassDetections
from rotdet.structures.names import DOTA_CLASSES

ROTDET = Path(sys.executable).with_name("rotdet")


def time_command(*command, output=None):
    """Return the median time and the standard output. The directory output is moved away before each run."""

    def call():
        environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
        return subprocess.run(
            list(map(str, command)), check=True, capture_output=True, text=True, env=environment
        ).stdout

    def call_with_empty_output():
        if output and output.exists():
            output.rename(tempfile.mkdtemp(dir=output.parent))
        return call()

    return measure_median_seconds(call_with_empty_output, budget_seconds=3)


def compare_evaluate(peers, dota, directory):
    for name, archive in (
        ("labels", "dota-v1.0-val-labels/labelTxt.zip"),
        ("detections", "dota-v1.0-val-detections/detections.zip"),
    ):
        zipfile.ZipFile(dota / archive).extractall(directory / name)
    (directory / "images.txt").write_text("".join(f"{path.stem}\n" for path in (directory / "labels").iterdir()))
    seconds, actual = time_command(
        ROTDET, "evaluate", "--truth", directory / "labels", "--detections", directory / "detections", "--json"
    )
    patterns = directory / "detections/Task1_{:s}.txt", directory / "labels/{:s}.txt"
    peer_seconds, reference = time_command(
        peers / "bin/dotadevkit", "evaluate", *patterns, directory / "images.txt", "1.0"
    )
    np.testing.assert_allclose(json.loads(actual)["map"], float(re.search(r"map: (\S+)", reference)[1]), atol=1e-6)
    print_speedup("`rotdet evaluate`, 74,636 real detections", seconds, {"dotadevkit": peer_seconds})


def generate_tile_detections(count=200_000):
    """Return detections in 100 scenes of 3,496 x 3,496, repeated by every tile that contains their center."""
    rng, origins = np.random.default_rng(0), [(x, y) for x in range(0, 2500, 824) for y in range(0, 2500, 824)]
    boxes = timing.generate_boxes(count, 3496, (20, 100))
    rows = [
        (row, x, y)
        for x, y in origins
        for row in np.flatnonzero(((boxes[:, :2] >= (x, y)) & (boxes[:, :2] < (x + 1024, y + 1024))).all(1))
    ]
    rows = np.array(sorted(rows)[:count])
    quads = boxes_to_quads(boxes[rows[:, 0]]) - np.tile(rows[:, 1:], 4) + rng.normal(0, 0.5, (count, 8))
    names, scores = (
        np.array([f"P{row % 100:04d}__1__{x}___{y}" for row, x, y in rows]),
        (rng.permutation(count) + 1) / count,
    )
    weights = 1 / np.arange(1, 16) ** 1.5  # a few classes hold most objects, as in DOTA
    labels = rng.choice(15, count, p=weights / weights.sum())[rows[:, 0]]
    return {
        name: ClassDetections(names[labels == n].tolist(), scores[labels == n], quads[labels == n])
        for n, name in enumerate(DOTA_CLASSES["dota-v1.0"])
    }


def compare_merge(peers, _, directory):
    write_task1(generate_tile_detections(), directory / "tiles")
    (directory / "devkit").mkdir()
    seconds, _ = time_command(ROTDET, "merge", directory / "tiles", directory / "rotdet")
    peer_seconds, _ = time_command(
        peers / "bin/dotadevkit", "merge", directory / "tiles", directory / "devkit", THREADS, 0.1
    )
    actual, reference = (
        np.sort(np.concatenate([detections.scores for detections in read_task1(directory / name).values()]))
        for name in ("rotdet", "devkit")
    )
    np.testing.assert_array_equal(actual, reference)
    print_speedup("`rotdet merge`, 200,000 tile detections", seconds, {"dotadevkit": peer_seconds})


def compare_tile(peers, dota, directory, copies):
    source, rotdet_directory, devkit_directory, mmrotate_directory = (
        directory / name for name in ("scenes", "rotdet", "devkit", "mmrotate")
    )
    for path in (dota / "dota-scenes").glob("*/*"):
        (source / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            shutil.copyfile(path, source / path.parent.name / f"{path.stem}c{copy}{path.suffix}")
    splitter = next(peers.glob("lib/*/site-packages/mmrotate/.mim/tools/data/dota/split/img_split.py"))
    options = (
        "--img-dirs",
        source / "images",
        "--ann-dirs",
        source / "labelTxt",
        "--sizes",
        1024,
        "--gaps",
        200,
        "--nproc",
        THREADS,
    )
    devkit_directory.mkdir()
    seconds, _ = time_command(ROTDET, "tile", source, rotdet_directory, "--background", 1, output=rotdet_directory)
    peer_seconds = {
        "MMRotate": time_command(
            peers / "bin/python", splitter, *options, "--save-dir", mmrotate_directory, output=mmrotate_directory
        )[0],
        "dotadevkit": time_command(peers / "bin/dotadevkit", "split", source, devkit_directory, THREADS, 1024, 200)[0],
    }
    store = TileStore(rotdet_directory)
    assert len(store) == len(list((mmrotate_directory / "images").iterdir()))
    for index in range(0, len(store), copies):
        name = store.get_name(index).replace("__1__", "__1024__")
        tile = store.read_tile(index)
        scene = store.scenes[store.tiles[index, 0]]
        on_scene = np.s_[: scene.height, : scene.width]  # the two pad with different colors
        np.testing.assert_array_equal(
            tile.pixels[on_scene], Raster(mmrotate_directory / "images" / f"{name}.png").read()[on_scene]
        )
        assert (tile.visible >= 0.7).sum() == len(
            (mmrotate_directory / "annfiles" / f"{name}.txt").read_text().splitlines()
        )
    print_speedup(f"`rotdet tile`, {10 * copies} real scenes", seconds, peer_seconds)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--dota", type=Path, required=True, help="the real files: see docs/performance.md")
    arguments = parser.parse_args()
    print_header("work", "rotdet", "speed-up", "peers, fastest first")
    for benchmark, *extra in [(compare_evaluate,), (compare_merge,), (compare_tile, 1), (compare_tile, 8)]:
        with tempfile.TemporaryDirectory() as directory:
            benchmark(arguments.peers, arguments.dota, Path(directory), *extra)
