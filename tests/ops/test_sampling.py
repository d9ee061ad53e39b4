import math

import pytest
import torch
from helpers import assert_close, generate_boxes, load_golden
from torch.nn import functional as F

from rotdet import ops
from rotdet.nn import AlignConv


@pytest.mark.parametrize(("prefix", "stride"), [("align", 8), ("align_small", 128)])
def test_align_conv_matches_mmrotate(prefix, stride):
    golden = load_golden("ops")
    x, layer = golden[f"{prefix}_x"].requires_grad_(), AlignConv(8, 8)
    layer.load_state_dict({"weight": golden[f"{prefix}_weight"]})
    y = layer(x, golden[f"{prefix}_anchors"].unflatten(1, x.shape[2:]), stride)
    y.backward(golden[f"{prefix}_dy"])
    assert_close(y, golden[f"{prefix}_y"])
    assert_close(x.grad, golden[f"{prefix}_dx"])
    assert_close(layer.weight.grad, golden[f"{prefix}_dweight"])


@pytest.mark.parametrize(("kernel_size", "channels"), [(1, 5), (3, 75), (5, 43)])
def test_align_conv_with_axis_aligned_anchors_matches_conv2d(kernel_size, channels):
    torch.manual_seed(0)  # the inputs span several chunks, and no channel count is a multiple of the vector width
    x, weight = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(2, channels, 40, 50), (6, channels, kernel_size, kernel_size)]
    )
    cells = torch.cartesian_prod(torch.arange(40.0), torch.arange(50.0)).flip(1).view(1, 40, 50, 2)
    anchors = F.pad(F.pad(4 * cells, (0, 2), value=4.0 * kernel_size), (0, 1)).expand(2, -1, -1, -1)
    actual, expected = ops.align_conv(x, anchors, weight, 4), F.conv2d(x, weight, padding=kernel_size // 2)
    assert_close(actual, expected, atol=1e-9)
    for actual_gradient, expected_gradient in zip(
        *(torch.autograd.grad(y.square().sum(), (x, weight)) for y in (actual, expected)), strict=True
    ):
        assert_close(actual_gradient, expected_gradient, atol=1e-7)


@pytest.mark.parametrize("case", ["aligned", "unaligned", "horizontal"])
def test_roi_align_matches_mmcv(case):
    golden = load_golden("ops")
    x, rois, corners = golden["roi_x"].requires_grad_(), golden["roi_rois"], golden["roi_hrois"]
    if case == "horizontal":
        rois = F.pad(
            torch.cat([corners[:, :1], (corners[:, 1:3] + corners[:, 3:]) / 2, corners[:, 3:] - corners[:, 1:3]], 1),
            (0, 1),
        )
    y = ops.roi_align_rotated(x, rois, 7, 1 / 4, 0 if case == "horizontal" else 2, aligned=case != "unaligned")
    y.backward(golden["roi_dy"])
    assert_close(y, golden[f"roi_{case}_y"])
    assert_close(x.grad, golden[f"roi_{case}_dx"])


@pytest.mark.parametrize("orientations", [4, 8])
@pytest.mark.parametrize(("reference", "neighbor"), [(False, 1), (True, -1)])
def test_riroi_align_interpolates_two_rolls_of_roi_align(orientations, reference, neighbor):
    torch.manual_seed(0)
    x, rois = torch.randn(1, 24, 16, 16), F.pad(generate_boxes(20, 60), (1, 0))
    outputs = ops.riroi_align(x, rois, 3, 1 / 4, orientations=orientations, reference=reference)
    for actual, unshifted, angle in zip(
        outputs, ops.roi_align_rotated(x, rois, 3, 1 / 4), rois[:, 5].tolist(), strict=True
    ):
        steps, fraction = divmod(angle * orientations / (2 * math.pi), 1)
        fields = unshifted.unflatten(0, (-1, orientations))
        assert_close(
            actual,
            ((1 - fraction) * fields.roll(int(steps), 1) + fraction * fields.roll(int(steps) + neighbor, 1)).flatten(
                0, 1
            ),
        )


def test_riroi_align_is_continuous_across_45_degrees_and_the_reference_is_not():
    torch.manual_seed(0)
    x = torch.randn(1, 16, 16, 16)
    for eighths in range(-4, 5):
        rois = torch.tensor([[0, 8, 8, 6, 3, eighths * math.pi / 4 + sign * 1e-5] for sign in (-1, 1)])
        assert_close(*ops.riroi_align(x, rois, 7, 1), atol=1e-3)
        assert ops.riroi_align(x, rois, 7, 1, reference=True).diff(dim=0).abs().max() > 1


def test_gradients_match_finite_differences():
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 8, 3, 4), (2, 8, 3, 3)])
    anchors, rois = (
        generate_boxes(24, 16, (2, 16)).view(2, 3, 4, 5),
        F.pad(generate_boxes(4, 16, (2, 16)), (1, 0), value=1),
    )
    assert torch.autograd.gradcheck(lambda x, weight: ops.align_conv(x, anchors, weight, 4), (x, weight))
    assert torch.autograd.gradcheck(lambda x: ops.roi_align_rotated(x, rois, (2, 3), 1 / 4, 0), x)
    assert torch.autograd.gradcheck(lambda x: ops.riroi_align(x, rois, 2, 1 / 4), x)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e25, -1e25])
@pytest.mark.parametrize("column", range(6))
def test_extreme_box_values_do_not_read_out_of_bounds(column, value):
    x, rois = torch.ones(1, 8, 4, 4, requires_grad=True), torch.tensor([[0, 2, 2, 2, 2, 0.5]])
    rois[0, column] = value
    means = [ops.riroi_align(x, rois, 2, 1, ratio, aligned) for ratio in (0, 2) for aligned in (False, True)]
    means.append(ops.align_conv(x, rois[:, 1:].expand(1, 4, 4, 5), torch.full((1, 8, 3, 3), 1 / 72), 1))
    for y in means:
        assert ((y >= 0) & (y <= 1.001)).all()
        assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_backward_does_not_depend_on_the_thread_count():
    torch.manual_seed(0)
    x, rois = torch.randn(1, 104, 16, 16, requires_grad=True), F.pad(generate_boxes(50, 60), (1, 0))
    thread_count, gradients = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        gradients.append(torch.autograd.grad(ops.riroi_align(x, rois, 7, 1 / 4).square().sum(), x)[0])
    torch.set_num_threads(thread_count)
    assert torch.equal(*gradients)
