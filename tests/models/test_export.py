import json
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import REAL_DATA, ROOT, assert_same_detections, create_tiny_model, run_command

from rotdet import Detections, Detector, ModelMetadata
from rotdet.data.raster.images import write_image
from rotdet.data.sources.generated import generate_scene
from rotdet.models.export import export_onnx

pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for this Python")


@pytest.mark.parametrize(
    ("name", "settings", "scales"),
    [
        ("s2anet", {}, (1.0,)),
        ("s2anet", {"angles": "continuous"}, (0.5, 1.0)),
        ("redet", {"strides": (4, 8, 16, 32, 64), "backbone_args": {"width": 16}}, (1.0,)),
        ("redet", {"reference": True, "proposals": 3000}, (0.5,)),
    ],
)
def test_onnx_runtime_detections_match_torch(name, settings, scales, tmp_path):
    scene, path = REAL_DATA / "dota-scenes/images/P1888.png", tmp_path / "model.onnx"
    if not scene.exists():
        write_image(scene := tmp_path / "scene.png", generate_scene("", 600, np.random.default_rng(0))[0])
    model = create_tiny_model(name, **settings)
    with torch.no_grad():  # so that scores and angles vary, as a trained model's do
        for key, value in model.named_parameters():
            if key.endswith(("regress.weight", "classify.weight", "output.weight", "objectness.weight")):
                value *= 30 if "stages" in key and "regress" in key else 4
    options = {"size": 256, "gap": 32, "scales": scales, "merge": "official", "nms_iou": 0.15}
    metadata = ModelMetadata.from_options("0123", score=0.015 if name == "s2anet" else 0.2, **options)
    export_onnx(model, metadata, path)
    exported = onnx.load(path)
    assert {node.domain for node in exported.graph.node} == {""} and not exported.functions
    assert str(ROOT).encode() not in path.read_bytes()

    expected = Detector(model, **metadata.get_options())(scene)
    assert len(expected) > 20
    assert_same_detections(Detector.load(path)(scene), expected)
    if scales == (1.0,):
        rows = list(
            map(
                json.loads,
                run_command(sys.executable, ROOT / "examples/onnx_detect.py", path, scene).stdout.splitlines(),
            )
        )
        columns = ([row[key] for row in rows] for key in ("box", "score", "class"))
        assert_same_detections(Detections(*columns), expected)
