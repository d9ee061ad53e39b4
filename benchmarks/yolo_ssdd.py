"""Trains YOLO11n-OBB from scratch on SSDD for 20 minutes, and scores and times it beside rotdet's weight files.

python yolo_ssdd.py SSDD DIRECTORY WEIGHTS..., in an environment with both. Ultralytics uses its defaults, at size 384.
DIRECTORY keeps YOLO's run, and a second call does not train again.
"""

import os
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from timing import THREADS, format_duration, print_header, print_row

from rotdet import Detector
from rotdet.config.params import load_params
from rotdet.config.prediction import EvaluateSettings
from rotdet.data.formats.yolo import write_yolo
from rotdet.data.raster.reader import Raster
from rotdet.data.reader import DatasetReader
from rotdet.evaluation.scoring import score_detections
from rotdet.recipes import find_shipped_file
from rotdet.structures.detections import Detections, group_by_class

SIZE = 384
MINUTES = 20


def train_yolo(dataset, source, directory):
    from ultralytics import YOLO, settings

    settings.update(mlflow=False, dvc=False, raytune=False, sync=False)
    scenes = [
        replace(scene, quads=scene.quads.clip(0, [scene.width, scene.height] * 4))
        for scene in dataset.select_splits(["train"])
    ]
    # Ultralytics requires validation scenes, and scores them after each epoch. Two take negligible time.
    scenes += [replace(scene, split="val") for scene in scenes[:2]]
    write_yolo(replace(dataset, scenes=scenes), directory, directory / "data.yaml")
    for scene in scenes:
        (directory / "images" / scene.split).mkdir(parents=True, exist_ok=True)
        (directory / "images" / scene.split / Path(scene.image).name).symlink_to(source / scene.image)
    model = YOLO("yolo11n-obb.yaml")
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(THREADS))  # its default idles a core
    model.train(
        data=directory / "data.yaml", imgsz=SIZE, time=MINUTES / 60, device="cpu", project=directory, plots=False
    )


def create_yolo_detector(weights):
    from ultralytics import YOLO

    model = YOLO(weights)

    def detect(pixels):
        torch.set_num_threads(THREADS)
        result = model.predict(pixels[..., ::-1], imgsz=SIZE, conf=0.001, verbose=False)[0].obb
        return Detections(result.xywhr.numpy(), result.conf.numpy(), result.cls.long().numpy())

    return detect


def main(source, directory, weight_files):
    directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(directory), OMP_NUM_THREADS=str(THREADS))
    dataset, yolo_weights = DatasetReader().read(source), directory / "train" / "weights" / "last.pt"
    if not yolo_weights.exists():
        train_yolo(dataset, source, directory)
    test = replace(dataset, scenes=dataset.select_splits(["test"]))
    images = {scene.name: Raster(source / scene.image).read() for scene in test.scenes}
    predict_options = asdict(load_params(find_shipped_file("recipe", "ssdd-cpu")).predict)
    detectors = {"YOLO11n-OBB": create_yolo_detector(yolo_weights)} | {
        path: Detector.load(path, "cpu", **predict_options) for path in weight_files
    }
    print_header("model", "mAP", "an image")
    for name, detect in detectors.items():
        detections, times = {}, []
        for scene, pixels in images.items():
            started = time.perf_counter()
            detections[scene] = detect(pixels)
            times.append(time.perf_counter() - started)
        mean_ap = score_detections(
            test, group_by_class(detections, test.classes), EvaluateSettings(coco=False)
        ).metrics["map"]
        print_row(name, f"{mean_ap:.3f}", format_duration(np.median(times)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
