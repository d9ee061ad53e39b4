import math

import pytest
import torch
from helpers import assert_close, load_golden

from rotdet.nn import ORAlign, ORConv2d, ORPooling


@pytest.mark.parametrize(("prefix", "features", "orientations"), [("arf18", 6, 1), ("arf88", 2, 8)])
def test_rotating_filters_match_mmrotate(prefix, features, orientations):
    golden = {
        key.removeprefix(f"{prefix}_"): value for key, value in load_golden("ops").items() if key.startswith(prefix)
    }
    layer, x = ORConv2d(features, 3, 3, orientations, padding=1, bias_per_rotation=True), golden["x"].requires_grad_()
    layer.load_state_dict({"weight": golden["weight"], "bias": golden["bias"]})
    y = layer(x)
    y.backward(golden["dy"])
    assert torch.equal(layer.expand_filters()[0], golden["filter"])
    for actual, key in [(y, "y"), (x.grad, "dx"), (layer.weight.grad, "dweight"), (layer.bias.grad, "dbias")]:
        assert_close(actual, golden[key])


def test_pooling_matches_mmrotate():
    golden = load_golden("ops")
    y = ORPooling()(golden["pool_x"].requires_grad_())
    y.backward(golden["pool_dy"])
    assert_close(y, golden["pool_y"])
    assert_close(golden["pool_x"].grad, golden["pool_dx"])


def test_bilinear_45_degree_rotation_has_expected_weights():
    layer = ORConv2d(1, 1, mode="bilinear")
    corner, edge = layer.rotation_matrices[1, 0], layer.rotation_matrices[1, 1]
    assert_close(corner, [0, 0, 0, 0.586, 0, 0, 0, 0, 0], atol=1e-3)
    assert_close(edge, [0.5, 0.207, 0, 0.207, 0.086, 0, 0, 0, 0], atol=1e-3)


def test_fractional_orientation_shift_changes_the_phase_of_a_cosine():
    layer, phases = ORConv2d(1, 1, 1, orientations=4, rotations=8), torch.arange(4) * math.pi / 2
    layer.weight.data = phases.cos().view(1, 1, 4, 1, 1)
    assert_close(layer.expand_filters()[0].view(8, 4), (phases - torch.arange(8)[:, None] * math.pi / 4).cos())


@pytest.mark.parametrize(
    ("kernel_size", "rotations", "mode"),
    [(3, 8, "index"), (3, 8, "bilinear"), (5, 12, None), (4, 4, None), ((1, 5), 16, None)],
)
def test_rotating_by_90_degrees_rolls_responses_and_preserves_encodings(kernel_size, rotations, mode):
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        ORConv2d(3, 4, kernel_size, 1, rotations, mode=mode),
        torch.nn.ReLU(),
        ORConv2d(4, 2, kernel_size, rotations, rotations, mode=mode),
    )
    network[0].bias.data.normal_()
    x = torch.randn(1, 3, 14, 14)
    y, rotated_back = network(x), network(x.rot90(-1, (2, 3))).rot90(1, (2, 3))
    assert_close(rotated_back, y.unflatten(1, (2, rotations)).roll(rotations // 4, 2).flatten(1, 2))
    for encoding in (ORPooling(rotations), ORAlign(rotations)):
        assert_close(encoding(rotated_back), encoding(y))


def test_align_moves_the_maximum_response_first():
    assert ORAlign(4)(torch.tensor([[1, 2, 9, 3, 5, 5, 0, 1]])).tolist() == [[9, 3, 1, 2, 5, 5, 0, 1]]


@pytest.mark.parametrize("kernel_size", [3, 5])
def test_gradients_match_finite_differences(kernel_size):
    torch.manual_seed(0)
    layer, x = (
        ORConv2d(1, 2, kernel_size, orientations=4).double(),
        torch.randn(1, 4, 5, 5, dtype=torch.float64, requires_grad=True),
    )

    def call(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    assert torch.autograd.gradcheck(call, (x, layer.weight, layer.bias))


def test_index_mode_raises_for_unsupported_kernel_size():
    with pytest.raises(ValueError, match="3 x 3"):
        ORConv2d(1, 1, 5, mode="index")
