import re
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY_SETTINGS, assert_close, create_tiny_model, generate_boxes

from rotdet import Detector, ModelMetadata, models
from rotdet.config.model import PluginSettings
from rotdet.config.params import load_params
from rotdet.models.plugins import allow_plugins, load_plugin
from rotdet.models.weights import Weights
from rotdet.nn.folding import optimize_for_inference
from rotdet.recipes import find_shipped_file
from rotdet.utils.errors import InputError

EXAMPLE = ROOT / "plugins/example.py"
NESTED_PLUGINS = PluginSettings(
    name="example:s2anet_with_dropout",
    args=TINY_SETTINGS["s2anet"]
    | {"rate": 0.3, "backbone": "example:PlainBackbone", "backbone_args": {"width": 8}}
    | {"box_loss": "example:linear_iou_loss", "box_loss_args": {"weight": 0}},
)
WRONG_SHAPES = """
import torch

class Neck(torch.nn.Module):
    def __init__(self, in_channels, channels, strides):
        super().__init__()

    def forward(self, feature_maps):
        return [x[:, :8] for x in feature_maps]

def assigner(anchors, targets):
    return targets.labels

def class_loss(logits, targets):
    return logits.sum()

def box_loss(boxes, targets):
    return boxes[:1]
"""


def compute_losses(model):
    targets = [{"boxes": generate_boxes(2, 64, (20, 40)), "labels": torch.arange(2)}]
    return model.train()([torch.rand(3, 64, 64)], targets)


def test_plugins_receive_their_arguments():
    with allow_plugins([EXAMPLE]):
        model = models.build(2, NESTED_PLUGINS)
    assert (model.head.pool[1].p, model.neck.laterals[0].in_channels, compute_losses(model)["fam_reg"]) == (0.3, 8, 0)


def test_model_plugin_receives_recipe_settings():
    recipe = find_shipped_file("recipe", "quickstart")
    with allow_plugins([EXAMPLE]):
        baseline, variant = (
            models.build(3, load_params(recipe, overrides).model)
            for overrides in ({}, {"model.name": "example:s2anet_with_dropout"})
        )
    assert [x.shape for x in variant.parameters()] == [x.shape for x in baseline.parameters()]
    assert variant.settings.box_loss == baseline.settings.box_loss == "l1"


def test_head_layer_can_be_replaced_through_the_model():
    model = create_tiny_model()
    model.pool = torch.nn.Sequential(model.pool, torch.nn.Dropout2d())
    assert isinstance(model.head.pool[1], torch.nn.Dropout2d) and "pool" not in dict(model.named_children())


@pytest.mark.parametrize(
    ("key", "name", "expected", "returned"),
    [
        ("neck", "Neck", "(1, 32, 8, 8)", "(1, 8, 8, 8)"),
        ("assigner", "assigner", "(1, 80)", "(1, 16)"),
        ("class_loss", "class_loss", "(1, 80, 4)", "()"),
        ("box_loss", "box_loss", "(", "(1, 5)"),
    ],
)
def test_wrong_output_shape_raises_with_both_shapes(key, name, expected, returned, tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_SHAPES)
    with allow_plugins([tmp_path / "wrong.py"]):
        model = create_tiny_model(**{key: f"wrong:{name}"})
    pattern = f"model.{key} wrong:{name}.* shape {re.escape(expected)}.*, but returned {re.escape(returned)}"
    with pytest.raises(InputError, match=pattern):
        compute_losses(model)


def test_weight_file_loads_a_plugin_only_if_the_user_passes_it(tmp_path, monkeypatch):
    with allow_plugins([EXAMPLE]):
        model = models.build(2, NESTED_PLUGINS)
    Weights(model, ModelMetadata(("a", "b"))).save(tmp_path / "model.safetensors")
    shutil.copy(EXAMPLE, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"--plugin example\.py"):
        Detector.load("model.safetensors")
    pixels = np.full((64, 64, 3), 90, np.uint8)
    loaded = Detector.load("model.safetensors", plugins=["example.py"], score=0.0)
    assert_close(loaded(pixels).scores, Detector(model, score=0.0)(pixels).scores)


def test_name_imported_by_a_plugin_cannot_be_loaded(tmp_path):
    (tmp_path / "mine.py").write_text("from os import getcwd\n")
    with allow_plugins([tmp_path / "mine.py"]), pytest.raises(InputError, match="defines no getcwd"):
        load_plugin("mine:getcwd")


def test_folding_does_not_rely_on_plugin_layer_names():
    class NormAfterActivation(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.bn1 = torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)

        def forward(self, x):
            return self.bn1(self.conv1(x).relu())

    network, x = NormAfterActivation().eval(), torch.randn(1, 3, 4, 4)
    network.bn1.running_mean += 1
    assert_close(optimize_for_inference(network)(x), network(x))
