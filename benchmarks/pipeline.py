"""Measures the pipeline's overhead and the scaling of training. The argument is a directory of real scenes."""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from timing import format_duration, measure_median_seconds, print_header, print_row

from rotdet.config.training import AugmentSettings
from rotdet.data.raster.images import encode_image
from rotdet.data.tiles.store import TileStore
from rotdet.training.dataset import TileSamples


def time_command(*command, cwd=None):
    """Return the elapsed seconds and the standard output."""
    started = time.perf_counter()
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - started, process.stdout


def init_workspace(directory, recipe, *settings):
    time_command("rotdet", "init", directory, "--recipe", recipe, *(f"--set={setting}" for setting in settings))
    return directory


def measure_at_dota_scale(directory, _):
    """Use DOTA's counts: 1,900 small scenes, each with 12 tiles and 100 objects."""
    rng, (images, labels) = np.random.default_rng(0), (directory / "scenes" / name for name in ("images", "labelTxt"))
    for subdirectory in (images, labels):
        subdirectory.mkdir(parents=True)
    for index in range(1900):
        (images / f"{index}.png").write_bytes(encode_image(rng.integers(0, 256, (96, 128, 3), np.uint8), ".png"))
        rows = [
            f"{x} {y} {x + 9} {y} {x + 9} {y + 5} {x} {y + 5} ship 0\n" for x, y in rng.integers(0, (119, 91), (100, 2))
        ]
        (labels / f"{index}.txt").write_text("".join(rows))
    settings = "tile={size: 32, gap: 0, predict_size: 128}", "train.steps=1", "data.val_fraction=0.02"
    workspace = init_workspace(directory / "work", "quickstart", f"data.source={images.parent}", *settings)
    time_command("dvc", "repro", cwd=workspace)
    seconds, output = time_command("dvc", "repro", cwd=workspace)
    assert "Running stage" not in output
    print_row("an idle `dvc repro`, 1,900 scenes", format_duration(seconds))
    seconds, samples = measure_median_seconds(
        lambda: TileSamples(TileStore(workspace / "data/tiles"), AugmentSettings())
    )
    print_row(f"opening the loader, {len(samples):,} tiles", format_duration(seconds))


def measure_trial_overhead(directory, _):
    """Time ten additional sequential trials, each of one step and one small scene."""
    workspace = init_workspace(
        directory / "work", "quickstart", "data.generated={train_scenes: 2, val_scenes: 1, side: 256}", "train.steps=1"
    )
    time_command("dvc", "repro", "tile", cwd=workspace)
    seconds = []
    for name, seeds in (("first", [0]), ("one", [1]), ("more", list(range(2, 13)))):
        (workspace / f"{name}.yaml").write_text(f"seeds: {seeds}\nresources: {{cpus: {len(os.sched_getaffinity(0))}}}")
        seconds.append(time_command("rotdet", "sweep", f"{name}.yaml", cwd=workspace)[0])
    print_row(
        "a sweep: its start and report; each trial beyond its work",
        f"{format_duration(seconds[1])}; {format_duration((seconds[2] - seconds[1]) / 10)}",
    )


def measure_loader(directory, scenes):
    time_command("rotdet", "tile", scenes, directory)
    cv2.setNumThreads(0)
    for name, rotation in (("flips", 0.0), ("flips and any angle", 1.0)):
        settings = AugmentSettings(rotation=rotation, photometric={"RandomBrightnessContrast": {"p": 0.5}})
        samples = TileSamples(TileStore(directory), settings)
        seconds, _ = measure_median_seconds(
            lambda samples=samples: [samples.load_sample(n, [n]) for n in range(len(samples))]
        )
        print_row(
            f"the loader on one core, real 1024 x 1024 tiles, brightness, {name}",
            f"{len(samples) / seconds:.0f} tiles/s",
        )


def measure_worker_scaling(directory, scenes):
    settings = "model.pretrained=false", "train.steps=40", "train.batch_size=8", "train.validations=0", "run.cpus=1"
    settings += "model.freeze_stem=true", "model.freeze_norm=true"  # as with its pretrained backbone
    workspace, rates = init_workspace(directory / "work", "dota-cpu", f"data.source={scenes}", *settings), []
    time_command("dvc", "repro", "tile", cwd=workspace)
    for count in (1, 2):
        time_command("rotdet", "train", f"--set=run.workers={count}", f"--set=train.seed={count}", cwd=workspace)
        rows = list(csv.DictReader((workspace / "results/plots/training.csv").read_text().splitlines()))
        rates.append(statistics.fmean(float(row["tiles_per_second"]) for row in rows[1:]))
    print_row(
        "`dota-cpu` at batch 8: one and two one-core workers",
        f"{rates[0]:.1f} and {rates[1]:.1f} tiles/s, {rates[1] / rates[0]:.2f}x",
    )


if __name__ == "__main__":
    print_header("work", "result")
    for benchmark in (measure_loader, measure_worker_scaling, measure_at_dota_scale, measure_trial_overhead):
        with tempfile.TemporaryDirectory() as directory:
            benchmark(Path(directory), Path(sys.argv[1]).resolve())
