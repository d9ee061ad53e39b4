import copy
import shutil
import subprocess

import pytest
import torch
from helpers import ROOT, TINY_SETTINGS, assert_close, create_tiny_model, generate_boxes
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

from rotdet import models
from rotdet.geometry import native
from rotdet.nn.folding import optimize_for_inference, optimize_for_training
from rotdet.nn.fused import FusedBottleneck
from rotdet.ops import onednn, winograd
from rotdet.ops.dispatch import as_channels_last

pytestmark = pytest.mark.skipif(not onednn.supports_tensor(torch.ones(1)), reason="needs a torch with oneDNN")


def assert_forward_and_backward_match(function, reference, shapes):
    """Compare the output and gradients with those of reference in float64, to a relative error of 1e-5."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    actual, expected = function(*inputs), reference(*(tensor.double() for tensor in inputs))
    upstream = torch.randn(actual.shape)
    pairs = zip(
        *([out, *torch.autograd.grad(out, inputs, upstream.to(out))] for out in (actual, expected)), strict=True
    )
    assert all((a - b).norm() <= 1e-5 * b.norm() for a, b in pairs)


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(
    st.integers(1, 3), st.integers(1, 70), st.integers(1, 70), st.sampled_from([8, 72, 256]), st.sampled_from([16, 64])
)
def test_winograd_matches_conv2d(batch, height, width, channels, out_channels):
    shapes = (batch, channels, height, width), (out_channels, channels, 3, 3), (out_channels,)
    assert_forward_and_backward_match(winograd.convolve, lambda *inputs: F.conv2d(*inputs, padding=1), shapes)
    feature_maps = torch.randn(batch, channels + 3, height, width)
    assert torch.equal(as_channels_last(feature_maps), feature_maps.permute(0, 2, 3, 1))


def test_fused_relu_propagates_nan():
    x = torch.full((1, 8, 4, 4), torch.nan)
    assert winograd.Filters(torch.ones(8, 8, 3, 3))(x, None, relu=True).isnan().all()


def test_winograd_filters_serve_inputs_of_any_size():
    weight = torch.randn(256, 256, 3, 3) / 48
    filters = winograd.Filters(weight)
    for size in (32, 64, 40, 32):  # oneDNN chooses several weight layouts for these
        x = torch.randn(1, 256, size, size)
        assert_close(filters(x), F.conv2d(x, weight, padding=1), atol=1e-3)


@pytest.mark.parametrize("name", ["s2anet", "redet"])
def test_results_are_the_same_without_torchs_private_operators(name, monkeypatch):
    model, images = create_tiny_model(name, channels=64), torch.rand(1, 3, 256, 256)
    expected = optimize_for_inference(model).predict_candidates(images).scores.sort().values
    monkeypatch.setattr(onednn, "_AVAILABLE", False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert_close(optimize_for_inference(model).predict_candidates(images).scores.sort().values, expected)


def test_onednn_linear_matches_torch():
    assert_forward_and_backward_match(onednn.linear, F.linear, [(37, 50), (9, 50), (9,)])


@pytest.mark.parametrize("backbone", ["resnet18", "resnet26d", "re_resnet18", "efficientnet_b0", "regnety_002"])
def test_fused_layers_match_unfused_outputs_and_gradients(backbone):
    torch.manual_seed(0)
    model = models.s2anet(
        3,
        backbone=backbone,
        channels=64,
        strides=(8, 16),
        head_init="he",
        tower_depth=1,
        freeze_stem=True,
        freeze_norm=True,
    ).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.3, 0.9)
    images, targets = torch.rand(1, 3, 256, 256), [{"boxes": generate_boxes(9, 256), "labels": torch.arange(9) % 3}]
    reference = copy.deepcopy(model)
    for network in (optimize_for_training(model), reference):
        sum(network(images, targets).values()).backward()
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (
            actual.grad is expected.grad is None or (actual.grad - expected.grad).norm() <= 1e-2 * expected.grad.norm()
        ), name
    frozen = optimize_for_inference(model)
    for network in (frozen, copy.deepcopy(frozen)):
        assert_close(*(net.extract_features(images)[0] for net in (network, reference.eval())), atol=1e-3)


@pytest.mark.parametrize(
    ("backbone", "arguments", "fused_count"),
    [
        ("resnet26", {}, 8),
        ("resnetblur50", {"layers": (2, 1, 1, 1)}, 5),
        ("seresnext26t_32x4d", {}, 0),
        ("re_resnet50", {"width": 16, "blocks": (2, 2, 1, 1)}, 6),
    ],
)
def test_fused_bottlenecks_preserve_the_output_of_every_stage(backbone, arguments, fused_count):
    torch.manual_seed(0)
    network = models.s2anet(3, backbone=backbone, backbone_args=arguments, strides=(4, 8, 16, 32)).eval().backbone
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.3, 0.9)
    frozen, images = optimize_for_inference(network), torch.rand(2, 3, 65, 97)
    assert sum(isinstance(layer, FusedBottleneck) for layer in frozen.modules()) == fused_count
    for actual, expected in zip(frozen(images), network(images), strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_frozen_model_compiles_as_one_graph():
    model = optimize_for_inference(models.s2anet(3, backbone="resnet18", channels=64, strides=(8, 16)))

    def predict_logits(images):
        return model.head.predict_levels(model.extract_features(images)).logits

    images = torch.rand(1, 3, 64, 64)
    assert_close(
        torch.compile(predict_logits, fullgraph=True, backend="aot_eager")(images)[0], predict_logits(images)[0]
    )


@pytest.mark.parametrize("name", TINY_SETTINGS)
def test_fused_model_compiles_as_one_graph_with_same_gradients(name):
    images, targets = torch.rand(2, 3, 64, 64), [{"boxes": generate_boxes(3, 64), "labels": torch.arange(3)}] * 2
    graphs, gradients = CompileCounterWithBackend("aot_eager"), []
    for compiled in (False, True):
        optimized = optimize_for_training(model := create_tiny_model(name).train())
        compute_losses = torch.compile(
            optimized.compute_losses, fullgraph=True, dynamic=False, backend=graphs, disable=not compiled
        )
        sum(compute_losses(images, models.pad_targets(targets)).values()).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert graphs.frame_count == 1
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang_build_without_openmp_accepts_unaligned_input(tmp_path, monkeypatch):
    sources = sorted((ROOT / "rotdet/csrc").glob("cpu_*.cpp"))
    flags = "-std=c++17", "-O1", "-fopenmp-simd", "-pthread", "-shared", "-fPIC"
    subprocess.run(["clang++", *flags, *sources, "-o", tmp_path / "kernels.so"], check=True)
    monkeypatch.setattr(native, "load_cpu_kernels", lambda: native.Kernels(tmp_path / "kernels.so"))
    x, weight = torch.randn(1 + 9 * 9 * 16)[1:].view(1, 9, 9, 16).permute(0, 3, 1, 2), torch.randn(8, 16, 3, 3)
    assert_close(winograd.Filters(weight)(x), F.conv2d(x, weight, padding=1), atol=1e-3)
