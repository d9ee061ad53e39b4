"""Helpers that several test files share. They need only the packages that `make gpu-check` has."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rotdet import models
from rotdet.data.sources.generated import CLASSES, generate_scene
from rotdet.geometry import iou, quads_to_boxes
from rotdet.training.batches import Sample

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden"
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA.is_dir(), reason="needs real DOTA files in ../shared/data, which may not be shipped"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

_TINY = {"freeze_stem": False, "freeze_norm": False, "channels": 32, "strides": (8, 16)}
_TINY_DENSE = _TINY | {
    "backbone": "resnet10t",
    "backbone_args": {"channels": (16, 32, 32, 32), "stem_width": 8},
    "head_init": "he",
    "tower_depth": 1,
    "box_loss": "l1",
}
TINY_SETTINGS = {
    "s2anet": _TINY_DENSE,
    "retinanet": _TINY_DENSE,
    "redet": _TINY
    | {
        "backbone": "re_resnet18",
        "backbone_args": {"width": 16, "blocks": (1, 1, 1)},
        "anchor_scale": 6,
        "proposals": 64,
        "roi_samples": 32,
        "head_width": 64,
    },
}


def create_tiny_model(name="s2anet", num_classes=4, seed=0, **settings):
    torch.manual_seed(seed)
    return getattr(models, name)(num_classes, **TINY_SETTINGS[name] | settings)


def load_golden(name):
    with np.load(GOLDEN / f"{name}.npz") as arrays:
        return {key: value if value.dtype.kind == "U" else torch.from_numpy(value) for key, value in arrays.items()}


def read_golden_keys(name):
    """Return the key, shape and dtype name of each tensor of a recorded state dict."""
    rows = csv.reader((GOLDEN / f"{name}_keys.tsv").read_text().splitlines()[1:], delimiter="\t")
    return [(key, json.loads(shape), dtype) for key, shape, dtype, *_ in rows]


def assert_close(actual, expected, atol=1e-4, rtol=1e-4):
    actual, expected = (torch.as_tensor(value).detach().cpu().double() for value in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


def assert_same_boxes(actual, expected, atol=1e-4, rtol=1e-5):
    """Angles are compared modulo pi."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert_close(actual[..., :4], expected[..., :4], atol, rtol)
    assert_close((actual[..., 4] - expected[..., 4]).sin(), torch.zeros(actual.shape[:-1]), atol)


def generate_boxes(count, extent=100.0, size_range=(4.0, 60.0), seed=0):
    uniform = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed))
    min_size, max_size = size_range
    low, high = torch.tensor([[0, 0, min_size, min_size, -4], [extent, extent, max_size, max_size, 4]])
    return low + uniform * (high - low)


class GeneratedSamples:
    """Small generated scenes as training samples, without augmentation."""

    classes = CLASSES

    def __init__(self, count=4, size=160):
        self.scenes = [generate_scene(f"scene{index}", size, np.random.default_rng(index)) for index in range(count)]

    def __len__(self):
        return len(self.scenes)

    def get_name(self, index):
        return self.scenes[index][1].name

    def load_sample(self, index, seed):
        pixels, scene = self.scenes[index]
        return Sample(
            torch.from_numpy(pixels),
            torch.from_numpy(quads_to_boxes(scene.quads)).float(),
            torch.from_numpy(scene.labels),
        )


def create_user_environment(home=None):
    """Return a user's environment: this Python's commands on PATH, and no variable that silences a library."""
    removed_prefixes = ("RAY_", "MLFLOW_", "DVC_", "NO_ALBUMENTATIONS", "DO_NOT_TRACK", "GLOO_", "CI")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(removed_prefixes)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    return environment | ({"HOME": str(home)} if home else {})


def run_command(*command, cwd=None, home=None, expect_failure=False, variables=None):
    process = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=create_user_environment(home) | (variables or {}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert bool(process.returncode) == expect_failure, process.stdout + process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def write_scene(directory, name, labels, size=(256, 256), seed=0):
    """Write a noise image and its label text in DOTA's layout, and return the pixels."""
    from rotdet.data.raster.images import write_image

    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    write_image(directory / "images" / f"{name}.png", pixels)
    if labels is not None:
        (directory / "labelTxt").mkdir(exist_ok=True)
        (directory / "labelTxt" / f"{name}.txt").write_text(labels)
    return pixels


def assert_same_detections(actual, expected, min_iou=0.99, atol=1e-4):
    """Detections with nearly equal scores may be in either order."""
    assert len(actual) == len(expected) > 0
    ious = iou(expected.boxes, actual.boxes) * (expected.labels[:, None] == actual.labels)
    assert ious.max(axis=1).min() > min_iou
    assert_close(actual.scores[ious.argmax(axis=1)], expected.scores, atol)
