"""Tiles a very large GeoTIFF and predicts it to GeoJSON, with an exact shape detector and with a small network.

The scene is noise with no empty window, deflated in blocks. Shapes are in adjacent pairs, some on window edges.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from rasterio import warp
from scipy.spatial import KDTree
from timing import format_duration, print_header, print_row

from rotdet import geometry

sys.path.append(str(Path(__file__).parents[1] / "tests"))
STRIP, STEP = 2048, 824


def write_shape_scene(path, size, georeference):
    """Write the scene and its DOTA labels, and return the corners (N, 4, 2) of its shapes."""
    from shape_scenes import draw_boxes

    rng = np.random.default_rng(0)
    centers = np.mgrid[200 : size - 200 : STEP // 4, 200 : size - 200 : STEP // 4].reshape(2, -1).T
    lengths, angles = rng.uniform(30, 170, len(centers)), rng.uniform(-1.5, 1.5, len(centers))
    offsets = 12 * np.stack([-np.sin(angles), np.cos(angles)], axis=1)
    boxes = np.concatenate(
        [np.column_stack([centers + sign * offsets, lengths, 0 * angles + 19, angles]) for sign in (-1, 1)]
    )
    noise = rng.integers(20, 60, (STRIP, size, 3), np.uint8)
    options = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "yes", "num_threads": "all_cpus"}
    with (
        rasterio.Env(GDAL_CACHEMAX=256),
        rasterio.open(path, "w", None, size, size, 3, *georeference, "uint8", **options) as file,
    ):
        for top in range(0, size, STRIP):
            strip = draw_boxes(noise[: size - top].copy(), boxes - [0, top, 0, 0, 0])
            file.write(strip.transpose(2, 0, 1), window=((top, top + len(strip)), (0, size)))
    quads = geometry.boxes_to_quads(boxes)
    path.with_suffix(".txt").write_text("".join(f"{' '.join(map(str, quad))} ship 0\n" for quad in quads.tolist()))
    return quads.reshape(-1, 4, 2)


def run_shape_detector(image, output_path):
    from shape_scenes import detect_shapes

    from rotdet import Detector

    started = time.perf_counter()
    Detector(detect_shapes, ["ship"])(image).save(output_path)
    output_path.with_suffix(".seconds").write_text(str(time.perf_counter() - started))


def measure_command(*command):
    """Return the time and peak memory of a Python command, as text."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{format_duration(time.perf_counter() - started)}, {usage.ru_maxrss / 2**20:.2f} GB"


def measure_max_corner_error(path, expected, georeference):
    rings = np.array(
        [feature["geometry"]["coordinates"][0][:4] for feature in json.loads(path.read_text())["features"]]
    )
    corners = np.transpose(
        ~georeference[1] @ tuple(np.array(warp.transform("EPSG:4326", georeference[0], *rings.reshape(-1, 2).T)))
    )
    corners = corners.reshape(-1, 4, 2)
    nearest = KDTree(corners.mean(axis=1)).query(expected.mean(axis=1))[1]
    assert len(corners) == len(expected) == len(set(nearest)), "a shape is missing or duplicated"
    return np.linalg.norm(expected[:, :, None] - corners[nearest, None], axis=3).min(axis=2).max()


def main():
    from helpers import create_tiny_model
    from shape_scenes import DEGREES, UTM

    from rotdet import ModelMetadata
    from rotdet.models.weights import Weights

    print_header("scene", "`tile`", "`predict`, tiny network", "finder", "a window, with it", "shapes", "worst corner")
    for size, georeference in ((15_000, DEGREES), (30_000, UTM)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, image = Path(temporary_directory), Path(temporary_directory, "in/scene.tif")
            image.parent.mkdir()
            subprocess.run(
                [sys.executable, __file__, "write", image, str(size), str(int(georeference is UTM))], check=True
            )
            expected = np.loadtxt(image.with_suffix(".txt"), usecols=range(8)).reshape(-1, 4, 2)
            Weights(create_tiny_model(), ModelMetadata(tuple("abcd"))).save(directory / "w.safetensors")
            tiling = measure_command("-m", "rotdet", "tile", image.parent, directory / "tiles")
            network = measure_command(
                "-m", "rotdet", "predict", directory / "w.safetensors", image, "--out", directory / "net.geojson"
            )
            shape_detection = measure_command(__file__, "detect", image, directory / "shapes.geojson")
            window_seconds = float((directory / "shapes.seconds").read_text()) / (-(-(size - 200) // STEP)) ** 2
            corner_error = measure_max_corner_error(directory / "shapes.geojson", expected, georeference)
            print_row(
                f"{size:,} a side, {georeference[0]}",
                tiling,
                network,
                shape_detection,
                format_duration(window_seconds),
                len(expected),
                f"{corner_error:.1f} px",
            )
            assert (
                corner_error < 2
                and subprocess.run(
                    ["ogrinfo", "-so", "-al", directory / "shapes.geojson"], capture_output=True
                ).returncode
                == 0
            )


if __name__ == "__main__":
    if not sys.argv[1:]:
        main()
    elif sys.argv[1] == "detect":
        run_shape_detector(*map(Path, sys.argv[2:]))
    else:
        from shape_scenes import DEGREES, UTM

        write_shape_scene(Path(sys.argv[2]), int(sys.argv[3]), (DEGREES, UTM)[int(sys.argv[4])])
