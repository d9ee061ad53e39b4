import math

import pytest
import torch
from helpers import assert_close, generate_boxes, load_golden

from rotdet import models
from rotdet.models.checkpoint_import.keys import RenamedTensors
from rotdet.nn import GroupConv2d, InnerBatchNorm
from rotdet.nn.folding import optimize_for_inference
from rotdet.nn.steerable import compute_steerable_basis


@pytest.fixture(scope="module")
def golden():
    return load_golden("e2cnn_c8")


@pytest.mark.parametrize(("kernel_size", "fields"), [(1, 2), (3, 2), (7, 3)])
def test_basis_and_initialization_match_e2cnn(golden, kernel_size, fields):
    basis, stds = compute_steerable_basis(kernel_size, 8, lifting=kernel_size == 7)
    assert_close(basis, golden[f"conv{kernel_size}_basis"], atol=1e-6, rtol=0)
    assert_close(stds / math.sqrt(fields), golden[f"conv{kernel_size}_init_std"], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("conv7", (3, 16, 7, 2, False, 8, True)),
        ("conv1", (16, 24, 1)),
        ("conv3", (16, 24, 3)),
        ("conv3b", (16, 8, 3, 2, True)),
    ],
)
def test_convolutions_match_e2cnn(golden, name, arguments):
    layer, x = GroupConv2d(*arguments), golden[f"{name}_x"].requires_grad_()
    layer.coefficients.data = golden[f"{name}_coefficients"].view_as(layer.coefficients)
    if layer.bias is not None:
        layer.bias.data = golden[f"{name}_bias"]
    y = layer(x)
    y.backward(golden[f"{name}_dy"])
    assert_close(layer.expand_filters()[0], golden[f"{name}_filter"], atol=1e-6, rtol=0)
    for actual, key in [(y, "y"), (x.grad, "dx"), (layer.coefficients.grad.flatten(), "dcoefficients")]:
        assert_close(actual, golden[f"{name}_{key}"])


def test_inner_batch_norm_matches_e2cnn(golden):
    layer, x = InnerBatchNorm(24), golden["bn_x"].requires_grad_()
    layer.load_state_dict({key: golden[f"bn_{key}"] for key in ("weight", "bias", "running_mean", "running_var")})
    assert_close(layer.eval()(x), golden["bn_y_eval"])
    y = layer.train()(x)
    y.backward(golden["bn_dy"])
    assert_close(y, golden["bn_y_train"])
    assert_close(x.grad, golden["bn_dx_train"])
    assert_close(layer.running_mean, golden["bn_running_mean_after"])
    assert_close(layer.running_var, golden["bn_running_var_after"])


def test_reresnet_and_refpn_match_e2cnn(golden):
    model = models.redet(
        1, backbone_args={"width": 8, "blocks": (2, 1, 1, 1)}, channels=16, reference=True, freeze_stem=True
    )
    del model.head
    RenamedTensors({key[2:]: value for key, value in golden.items() if key.startswith("w/")}, two_stage=True).load_into(
        model, "golden"
    )
    for network in (model.eval(), optimize_for_inference(model)):
        feature_maps = network.backbone(golden["net_x"])
        for level, actual in enumerate(feature_maps):
            assert_close(actual, golden[f"net_backbone_{level}"])
        for level, actual in enumerate(network.neck(feature_maps)):
            assert_close(actual, golden[f"net_fpn_{level}"])
    for level, actual in enumerate(model.train().neck(model.backbone(golden["net_x"]))):
        assert_close(actual, golden[f"net_fpn_train_{level}"])


def rotate_features(feature_maps, orientations):
    return feature_maps.rot90(1, (2, 3)).unflatten(1, (-1, orientations)).roll(orientations // 4, 2).flatten(1, 2)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "depth", "orientations"),
    [("redet", 18, 8), ("redet", 50, 8), ("redet", 34, 4), ("redet", 101, 4), ("s2anet", 18, 8)],
)
def test_rotating_image_by_90_degrees_rotates_and_rolls_every_level(name, depth, orientations, training):
    torch.manual_seed(0)
    settings = {
        "backbone": f"re_resnet{depth}",
        "backbone_args": {"width": 16, "orientations": orientations},
        "channels": 16,
    }
    # Batch statistics of deep random networks amplify rounding errors, so training mode needs float64.
    dtype = torch.float64 if training else torch.float32
    model = getattr(models, name)(1, **settings).to(dtype).train(training)
    image = torch.rand(3, 129, 193 if name == "redet" else 257, dtype=dtype)
    results = []
    with torch.no_grad():
        for view in (image, image.rot90(1, (1, 2))):
            feature_maps = model.backbone(view[None])
            results.append([*feature_maps, *model.extract_features(view[None])])
    for unrotated, actual in zip(*results, strict=True):
        assert unrotated.std() > 1e-3
        assert_close(actual, rotate_features(unrotated, orientations), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("riroi", "invariant"), [(True, True), (False, False)])
def test_riroi_features_are_invariant_to_rotating_image_and_roi(riroi, invariant):
    torch.manual_seed(0)
    model = models.redet(1, 18, backbone_args={"width": 16}, channels=16, riroi=riroi).eval()
    image, boxes = torch.rand(3, 193, 257), generate_boxes(30, 190, (10, 300))
    x, y, w, h, angle = boxes.unbind(1)
    with torch.no_grad():
        unrotated = model.head.stages[1].pool(model.extract_features(image[None]), boxes[None])
        actual = model.head.stages[1].pool(
            model.extract_features(image.rot90(1, (1, 2))[None]),
            torch.stack([y, 257 - x, w, h, angle - math.pi / 2], 1)[None],
        )
    assert torch.allclose(actual, unrotated, atol=1e-4) == invariant
