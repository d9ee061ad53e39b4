"""Files of earlier releases still load: settings, labels, tiles, weights, exports and interrupted runs."""

import zipfile

import numpy as np
import pytest
import torch
from helpers import GOLDEN, assert_close

from rotdet import Detector, train
from rotdet.api.runs import Run
from rotdet.api.workspace import Workspace
from rotdet.config.params import load_params
from rotdet.data.tiles.store import TileStore
from rotdet.models.weights import Weights
from rotdet.structures.dataset import Dataset

MODEL_NAMES = ["s2anet", "retinanet", "redet", "plugin"]
SCENE = "data/raw/val/images/val0000.png"


def extract_workspace(commit, directory, params_name="params.yaml"):
    with zipfile.ZipFile(GOLDEN / f"workspace_{commit}.zip") as archive:
        archive.extractall(directory)
    if not (directory / "data/source").exists():
        (directory / "data/source").symlink_to("raw")
    return Workspace(directory, load_params(directory / params_name))


def resume_run(workspace, expected_path):
    """Run the last step, and return the actual parameters and the release's final parameters."""
    run, rows, plugins = Run.from_workspace(workspace), [], workspace.get_plugin_files()
    assert run.store.exists("checkpoints/step-000000011.safetensors")
    result = train(run, on_report=rows.extend, save_weights=False)
    assert [row["step"] for row in rows] == [12] == [result.history[-1]["step"]]
    models = run.load_weights().model, Weights.load(expected_path, plugins).model
    return [torch.nn.utils.parameters_to_vector(x.contiguous() for x in model.parameters()) for model in models]


def test_weights_of_5484647_give_the_same_scores_on_its_tiles(tmp_path):
    workspace = extract_workspace("v1", tmp_path)
    tiles = TileStore(workspace.tiles)
    assert Dataset.load(workspace.labels).classes == tiles.classes
    detections = Detector.load(workspace.weights, "cpu", score=0.0, nms_iou=1.0)(tiles.read_tile(0).pixels)
    assert_close(detections.scores[:20], np.loadtxt(workspace.results / "scores.txt"), atol=1e-6)


def test_interrupted_run_of_5484647_ends_with_the_same_weights(tmp_path):
    workspace = extract_workspace("v1", tmp_path)
    assert_close(*resume_run(workspace, workspace.weights))


@pytest.mark.parametrize("name", [*(f"{name}.safetensors" for name in MODEL_NAMES), "retinanet.onnx"])
def test_weights_of_b581ec9_give_the_same_boxes(name, tmp_path):
    model_name, suffix = name.split(".")
    if suffix == "onnx":
        pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for this Python")
    plugins = extract_workspace("b581ec9", tmp_path, f"params-{model_name}.yaml").get_plugin_files()
    actual = Detector.load(tmp_path / "expected" / name, "cpu", plugins, score=0.0)(tmp_path / SCENE)
    expected = np.load(tmp_path / "expected/detections.npz")[model_name]
    assert len(expected) > 5
    assert_close(np.column_stack([actual.boxes, actual.scores, actual.labels]), expected, atol=1e-3)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_interrupted_run_of_b581ec9_ends_with_the_same_weights(name, tmp_path):
    workspace = extract_workspace("b581ec9", tmp_path, f"params-{name}.yaml")
    # ReDet draws another random sample of RoIs in its last step.
    assert_close(
        *resume_run(workspace, tmp_path / f"expected/{name}.safetensors"), atol=5e-3 if name == "redet" else 1e-5
    )
