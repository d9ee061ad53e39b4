import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from helpers import TINY_SETTINGS, assert_close, create_tiny_model

from rotdet import ModelMetadata, models
from rotdet.models.initialization import build_initial_model
from rotdet.models.weights import Weights, save_backbone
from rotdet.utils.errors import InputError

METADATA = ModelMetadata.from_options(
    list("abcd"), size=96, gap=40, scales=(0.5, 1), bands=(3, 2, 1), nms_iou=0.3, thresholds=[0.1, None, 0.3, 0.4]
)
IMAGES = torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", TINY_SETTINGS)
def test_weight_file_restores_predictions_and_metadata(name, training, tmp_path):
    model = create_tiny_model(name).train(training)
    Weights(model, METADATA).save(tmp_path / "model.safetensors")
    loaded = Weights.load(tmp_path / "model.safetensors")
    assert loaded.metadata == METADATA
    assert_close(loaded.model.predict_candidates(IMAGES).boxes, model.eval().predict_candidates(IMAGES).boxes)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({"model": {"name": "s2anet", "backbone": "hf-hub:someone/model"}}, "no hub prefix"),
        ({"model": {"name": "s2anet", "backbone_args": {"checkpoint_path": "x"}}}, "cannot hold"),
        ({"model": {"name": "s2anet", "backbone": "resnet10t"}}, "does not hold the model"),
    ],
)
def test_invalid_weight_file_raises(header, message, tmp_path):
    metadata = {"rotdet weights": json.dumps({"version": 2, "classes": ["a"]} | header)}
    safetensors.torch.save_file({}, tmp_path / "model.safetensors", metadata)
    with pytest.raises(InputError, match=message):
        Weights.load(tmp_path / "model.safetensors")


def predict_class_scores(model):
    """Return the logits (anchors, classes), or ReDet's log scores."""
    feature_maps = model.eval().extract_features(IMAGES)
    if isinstance(model.head, models.DenseHead):
        return torch.cat(model.head.predict_levels(feature_maps).logits, dim=1)[0]
    return model.head.predict_rois(feature_maps, torch.tensor([[96.0, 96]]))[1][0, :10].log()


@pytest.mark.parametrize("name", TINY_SETTINGS)
def test_fine_tuning_keeps_class_outputs_by_name(name, tmp_path):
    source = create_tiny_model(name)
    Weights(source, METADATA).save(tmp_path / "source.safetensors")
    model = build_initial_model(create_tiny_model().settings, ["D", "new", "a", "b"], tmp_path / "source.safetensors")
    actual, expected = predict_class_scores(model), predict_class_scores(source)
    # A softmax shifts all log scores of a RoI by one constant.
    offset = actual[:, :1] - expected[:, 3:] if name == "redet" else 0
    assert_close(actual[:, [0, 2, 3]] - offset, expected[:, [3, 0, 1]], atol=1e-6)
    assert not torch.allclose(actual[:, 1:2] - offset, expected[:, 2:3], atol=1e-5)


def test_only_pretrained_layers_are_frozen_by_default(tmp_path):
    def count_frozen(model):
        norms = [layer for layer in model.train().modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        return sum(not x.requires_grad for x in model.parameters()), sum(not layer.training for layer in norms)

    settings = replace(create_tiny_model().settings, freeze_stem=None, freeze_norm=None)
    random_model = build_initial_model(settings, ["a"])
    assert count_frozen(random_model) == count_frozen(models.s2anet(1, backbone="resnet10t")) == (0, 0)
    save_backbone(tmp_path / "backbone.safetensors", random_model.backbone.state_dict())
    assert min(count_frozen(build_initial_model(settings, ["a"], tmp_path / "backbone.safetensors"))) > 0
