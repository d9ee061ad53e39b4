"""The coder, assigner and losses that are alternatives to the paper's."""

import math

import numpy as np
import torch
from helpers import assert_close, generate_boxes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from torchvision.ops import sigmoid_focal_loss

from rotdet.models import pad_targets
from rotdet.models.assigners.nearest import assign_nearest
from rotdet.models.assigners.sampling import sample_anchors
from rotdet.models.coder import CODERS
from rotdet.models.losses.boxes import compute_gaussian_distance, gaussian_loss
from rotdet.models.losses.classification import quality_focal_loss
from rotdet.ops import BACKGROUND, IGNORED, box_iou_rotated

CODER = CODERS["continuous"]
few_examples = settings(derandomize=True, deadline=None, database=None, max_examples=10)
seeds = st.integers(0, 1 << 30)


def assign_one_image(anchors, boxes, count):
    targets = pad_targets([{"boxes": boxes, "labels": torch.zeros(len(boxes))}])
    return assign_nearest(anchors[None], targets, count)[0].tolist()


@few_examples
@given(seeds)
def test_decode_inverts_encode_for_either_order_of_sides(seed):
    anchors, boxes = generate_boxes(100, seed=seed).double(), generate_boxes(100, seed=seed + 1).double()
    deltas = CODER.encode(anchors, boxes)
    assert_close(box_iou_rotated(CODER.decode(anchors, deltas), boxes, aligned=True), torch.ones(100))
    swapped = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])
    assert_close(CODER.encode(anchors, swapped), deltas)


def test_only_the_continuous_coder_is_continuous_in_the_angle():
    boxes = torch.tensor([5.0, 3, 40, 10, 0]).repeat(700, 1)
    boxes[:, 4] = torch.arange(700) / 100
    anchors = torch.tensor([0.0, 0, 32, 32, 0]).expand(700, 5)
    jumps = {name: coder.encode(anchors, boxes).diff(dim=0).abs().max() for name, coder in CODERS.items()}
    assert jumps.pop("continuous") < 0.02 and min(jumps.values()) > 0.9


def test_square_has_a_finite_gradient():
    deltas, anchors = torch.zeros(1, 5, requires_grad=True), torch.tensor([[0.0, 0, 32, 32, 0]])
    gaussian_loss(CODER.decode(anchors, deltas), anchors).backward()
    assert deltas.grad.isfinite().all()


@few_examples
@given(seeds)
def test_gaussian_distance_matches_numerical_integration(seed):
    pair = generate_boxes(2, 10, (4, 20), seed).double()
    points = np.mgrid[-40:50:0.5, -40:50:0.5].reshape(2, -1).T
    densities = []
    for x, y, w, h, angle in pair.tolist():
        axes = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * [w, h]
        densities.append(multivariate_normal([x, y], axes @ axes.T / 12).pdf(points))
    coefficient = np.sqrt(densities[0] * densities[1]).sum() / 4
    assert_close(compute_gaussian_distance(*pair), -math.log(coefficient))
    assert_close(gaussian_loss(*pair), math.sqrt(1 - coefficient))


@few_examples
@given(seeds, st.sampled_from([1, 5, 150]), st.integers(1, 9))
def test_anchor_is_assigned_to_the_object_that_ranks_it_highest(seed, object_count, count):
    anchors, boxes = generate_boxes(200, seed=seed), generate_boxes(object_count, 150, seed=seed + 1)
    distances, expected = compute_gaussian_distance(boxes[:, None], anchors), {}
    for rank in distances.argsort(dim=1).T[:count].tolist():
        for index, anchor in enumerate(rank):
            if distances[index, anchor] < 5:
                expected.setdefault(anchor, index)
    assert assign_one_image(anchors, boxes, count) == [expected.get(anchor, BACKGROUND) for anchor in range(200)]


def test_degenerate_and_distant_boxes_are_not_matched():
    anchors = torch.tensor([[0.0, 0, 0, 0, 0], [8, 8, 32, 32, 0], [math.nan, 0, 32, 32, 0]])
    boxes = torch.tensor([[8.0, 8, 30, 0, 0], [900, 8, 30, 10, 0], [1, 1, 4, 2, 1]])
    assert assign_one_image(anchors, boxes, 9) == [BACKGROUND, 2, BACKGROUND]


def test_quality_loss_matches_focal_loss_at_0_and_1_and_is_minimal_at_its_target():
    logits = torch.linspace(-5, 5, 1001)
    for target in (torch.zeros(1001), torch.ones(1001)):
        assert_close(
            quality_focal_loss(logits[:, None], torch.ones(1001, 1), target)[:, 0],
            sigmoid_focal_loss(logits, target, alpha=-1),
        )
    assert_close(
        logits[quality_focal_loss(logits[:, None], torch.ones(1001, 1), torch.full((1001,), 0.7)).argmin()].sigmoid(),
        0.7,
        atol=3e-3,
    )


@few_examples
@given(seeds, st.integers(0, 40), st.integers(0, 40))
def test_sampling_takes_up_to_a_quarter_positives_and_fills_with_background(seed, positive_count, negative_count):
    torch.manual_seed(seed)
    classes = torch.tensor([2] * positive_count + [BACKGROUND] * negative_count + [IGNORED] * 9)
    classes = classes[torch.randperm(len(classes))]
    indices, mask = sample_anchors(classes[None], 32, 0.25)
    sampled, expected_positives = classes[indices[mask]].tolist(), min(positive_count, 8)
    assert sorted(sampled) == [BACKGROUND] * min(negative_count, 32 - expected_positives) + [2] * expected_positives
    assert len(indices[mask].unique()) == len(sampled)
