"""The library works without Ray, MLflow and DVC, and in part without torch."""

import json
import os
import signal
import sys
import zipfile

import cv2
import geopandas
import nbclient
import nbformat
import numpy as np
import pytest
import torch
from helpers import GOLDEN, ROOT, assert_same_detections, run_command, write_scene
from shape_scenes import draw_boxes

import rotdet
from rotdet import Detector, InputError
from rotdet.data.raster.images import write_image
from rotdet.models.export import export_onnx
from rotdet.models.weights import Weights

PIPELINE_MODULES = ["ray", "mlflow", "dvc"]
SHORT_RUN = {
    "data.generated": {"train_scenes": 2, "val_scenes": 2, "side": 256},
    "train.steps": 4,
    "train.validations": 1,
    "augment.photometric": {},
}


def block_imports(directory, names):
    """Return the environment variables of a process in which these modules cannot be imported."""
    (directory / "site").mkdir()
    (directory / "site/sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({names}))\n")
    return {"PYTHONPATH": f"{directory / 'site'}:{ROOT / 'tests'}"}


def test_notebook_trains_an_accurate_model_without_pipeline_libraries(tmp_path, monkeypatch):
    for name, value in block_imports(tmp_path, PIPELINE_MODULES).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    summary = (
        "import json, sys\nprint(json.dumps([run.metrics['map'], metrics['map'], len(detections), sys.modules['ray']]))"
    )
    notebook.cells.append(nbformat.v4.new_code_cell(summary))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    validation_map, evaluated_map, detection_count, ray_module = json.loads(notebook.cells[-1].outputs[0].text)
    assert validation_map > 0.45 and evaluated_map == pytest.approx(validation_map, abs=1e-4) and ray_module is None
    assert len(geopandas.read_file(tmp_path / "ships.gpkg")) == detection_count > 0
    assert (
        sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])) == 2
    )


WITHOUT_TORCH = """
import rotdet
from shape_scenes import detect_shapes
detector = rotdet.Detector(detect_shapes, ["ship"])
detector("scenes/images/a.png").save("detections")
print(rotdet.evaluate("scenes", detector)["map"])
"""


def test_scoring_conversion_and_prediction_need_no_torch(tmp_path):
    options = {"cwd": tmp_path, "variables": block_imports(tmp_path, ["torch", *PIPELINE_MODULES])}
    write_scene(tmp_path / "scenes", "a", "10 10 50 10 50 30 10 30 ship 0\n", (64, 64))
    write_image(tmp_path / "scenes/images/a.png", draw_boxes(np.zeros((64, 64, 3), np.uint8), [[30, 20, 40, 20, 0]]))
    assert float(run_command(sys.executable, "-c", WITHOUT_TORCH, **options).stdout) == pytest.approx(1)
    run_command("rotdet", "convert", "scenes", "labels.json", **options)
    result = run_command(
        "rotdet", "evaluate", "--truth", "labels.json", "--detections", "detections", "--json", **options
    )
    assert json.loads(result.stdout)["map"] == pytest.approx(1)
    assert (
        run_command("rotdet", "doctor", expect_failure=True, **options).stderr
        == "error: this command needs torch, which is not installed\n"
    )
    pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for this Python")
    model_path = zipfile.ZipFile(GOLDEN / "workspace_b581ec9.zip").extract("expected/retinanet.onnx", tmp_path)
    run_command("rotdet", "predict", model_path, "scenes", "--out", "out.json", "--score", 0, **options)
    assert json.loads((tmp_path / "out.json").read_text())["detections"]


def test_commands_that_need_ray_fail_with_one_line_without_it(tmp_path):
    options = {"cwd": tmp_path, "variables": block_imports(tmp_path, ["ray"]), "expect_failure": True}
    (tmp_path / "params.yaml").write_text("run: {workers: 2}")
    for command in ("train", "sweep ablation", "cluster submit"):
        (line,) = run_command("rotdet", *command.split(), **options).stderr.splitlines()
        assert " needs ray, which " in line


def test_train_restores_the_state_of_its_process(tmp_path):
    def get_state():
        handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
        return torch.get_num_threads(), cv2.getNumThreads(), handlers, torch.get_rng_state().tolist(), dict(os.environ)

    thread_count, states = torch.get_num_threads(), []
    torch.set_num_threads(3)
    before = get_state()
    overrides = SHORT_RUN | {"run.cpus": 1}
    rotdet.train("generated", None, tmp_path, overrides, on_report=lambda rows: states.append(get_state()))
    after = get_state()
    torch.set_num_threads(thread_count)
    assert after == before and all(during != initial for during, initial in zip(states[0][:4], before, strict=False))


def test_changed_prediction_setting_revalidates_without_retraining(tmp_path):
    first, rows = rotdet.train("generated", None, tmp_path, SHORT_RUN), []
    changes = {"predict.score": 0.001, "predict.nms_iou": 0.4, "evaluate.metric": "area"}
    second = rotdet.train("generated", None, tmp_path, SHORT_RUN | changes, on_report=rows.extend)
    assert (second.identity, rows, first.metrics["metric"]) == (first.identity, [], "voc07")
    detector = Detector.load(second.weights_path)
    expected = rotdet.evaluate(tmp_path / "data/source/val", detector, metric="area", coco=False)
    assert detector.metadata.predict.nms_iou == 0.4 and second.metrics["classes"] == expected["classes"]
    assert second.metrics["classes"] != first.metrics["classes"] and second.metrics["scored_on_validation_scenes"]


def test_plugin_parts_train_and_export(tmp_path):
    parts = {"neck": "LateralNeck", "assigner": "assign_by_center", "class_loss": "varifocal_loss"}
    overrides = SHORT_RUN | {f"model.{key}": f"example:{name}" for key, name in parts.items()}
    overrides |= {"train.steps": 30, "train.warmup_steps": 0}
    plugins = [ROOT / "plugins/example.py"]
    result = rotdet.train("generated", None, tmp_path, overrides, plugins=plugins)
    for name in ("loss_fam_reg", "loss_odm_reg"):
        assert 0 < result.history[-1][name] < result.history[0][name]
    weights = Weights.load(result.weights_path, plugins)
    assert type(weights.model.neck).__name__ == "LateralNeck"
    export_onnx(weights.model, weights.metadata, tmp_path / "model.onnx")
    pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for this Python")
    scene = tmp_path / "data/source/val/images/val0000.png"
    expected = Detector.load(result.weights_path, plugins=plugins, score=0.02)(scene)
    assert_same_detections(Detector.load(tmp_path / "model.onnx", score=0.02)(scene), expected)


def test_train_does_not_overwrite_user_params_file(tmp_path):
    (tmp_path / "params.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"params\.yaml exists"):
        rotdet.train("generated", None, tmp_path, SHORT_RUN)
    assert (tmp_path / "params.yaml").read_text() == "mine"
