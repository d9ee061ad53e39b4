import math

import pytest
import torch
from helpers import assert_close, generate_boxes, load_golden

from rotdet import ops
from rotdet.models.losses.boxes import rotated_iou_loss

# Pairs from other libraries' bug reports, with shapely's IoU.
REPORTED_PAIRS = {
    "thin boxes side by side": ([160, 153, 230, 23, 0.6457718232], [190, 127, 80, 21, 0.8028514559], 0),
    "nearly equal, taller": (
        [296.6620178, 458.7388306, 23.5157299, 47.6770020, -0.001535046],
        [296.66201, 458.73882, 23.51573, 47.67702, -0.0015350345],
        0.99999889,
    ),
    "nearly equal": (
        [296.6620178, 458.7388306, 23.5157299, 47.6770020, -0.001535046],
        [296.66201, 458.73882, 23.51573, 47.677, -0.0015350345],
        0.99999889,
    ),
    "very large coordinates": (
        [160, 153, 230, 23, 0.6457718232],
        [-1.1174076e17, 1.3858420e18, 1000.00006, 1000.00006, -28.1347075],
        0,
    ),
    "identical and long": (
        [672.4067, 290.7776, 791.0275, 38.9333, -0.5959496544],
        [672.4067, 290.7776, 791.0275, 38.9333, -0.5959496544],
        1,
    ),
    "long and shifted by 0.1": (
        [672.4067, 290.7776, 791.0275, 38.9333, -0.5959496544],
        [672.3, 290.7776, 791.0275, 38.9333, -0.5959496544],
        0.99670595,
    ),
    "small with sides swapped": ([46.83, 44.03, 3.9, 1.63, 0], [46.83, 44.03, 1.63, 3.9, 1.45], 0.85483367),
    "large with sides swapped": ([4683, 4403, 390, 163, 0], [4683, 4403, 163, 390, 1.45], 0.85483367),
    "sharing an edge": ([0, 0, 2, 2, 0], [0, 2, 2, 2, 0], 0),
    "negative angles rotate counter-clockwise": (
        [1010.5, 860.000122, 12.206555, 48.826225, -0.960070372],
        [1022, 870.499939, 10.816651, 43.266609, -0.98279366],
        0.36875866,
    ),
    "positive angles rotate clockwise": (
        [1010.5, 860.000122, 12.206555, 48.826225, 0.960070372],
        [1022, 870.499939, 10.816651, 43.266609, 0.98279366],
        0,
    ),
}


@pytest.mark.parametrize("case", REPORTED_PAIRS)
def test_iou_of_reported_pairs_matches_shapely(case):
    a, b, expected = REPORTED_PAIRS[case]
    a, b = torch.tensor([a], dtype=torch.float32), torch.tensor([b], dtype=torch.float32)
    assert_close(ops.box_iou_rotated(a, b), [[expected]], atol=1e-5)
    assert_close(ops.box_iou_rotated(b, a, aligned=True), [expected], atol=1e-5)


def test_nms_suppresses_only_above_the_threshold():
    boxes = torch.tensor(
        [[50, 50, 100, 100, 0], [60, 60, 100, 100, 0], [50, 50, 100, 100, -math.pi / 4], [200, 200, 100, 100, 0]]
    )
    assert_close(ops.box_iou_rotated(boxes[:1], boxes), [[1, 0.68067227, 0.70710678, 0]], atol=1e-6)
    assert ops.nms_rotated(boxes, torch.tensor([0.99, 0.88, 0.66, 0.77]), 0.7).tolist() == [0, 1, 3]


@pytest.mark.parametrize("second", [[5.0, 5, 100, 100, 0], [100.0, 100, 100, 100, 0], [-101.0, -1, 100, 100, 0]])
def test_classes_never_suppress_each_other(second):
    boxes = torch.tensor([[100, 100, 100, 100, 0], second])
    assert ops.nms_rotated(boxes, torch.tensor([0.9, 0.8]), 0.1, torch.tensor([0, 1])).tolist() == [0, 1]


@pytest.mark.parametrize(("suffix", "threshold"), [("01", 0.1), ("05", 0.5)])
def test_nms_matches_mmcv(suffix, threshold):
    golden = load_golden("ops")
    assert torch.equal(
        ops.nms_rotated(golden["nms_boxes"], golden["nms_scores"], threshold), golden[f"nms_keep_{suffix}"]
    )
    assert torch.equal(
        ops.nms_rotated(golden["nms_boxes"], golden["nms_scores"], threshold, golden["nms_labels"]),
        golden[f"nms_keep_by_class_{suffix}"],
    )


def test_assignment_matches_mmrotate_and_skips_objects_without_overlap():
    golden = load_golden("coders")
    assert_close(ops.box_iou_rotated(golden["assign_gt"], golden["anchors"]), golden["assign_iou"])
    assert torch.equal(ops.assign_max_iou(golden["anchors"], golden["assign_gt"]) + 1, golden["assign_index"])
    assert torch.equal(ops.assign_max_iou(golden["anchors"], golden["orphan_gt"]) + 1, golden["assign_index"])


@pytest.mark.parametrize("rescue", [0.0, 0.3, None])
def test_assignment_matches_dense_iou_matrix_reference(rescue):
    anchors, objects = generate_boxes(3000, 400, (20, 50)), generate_boxes(200, 400, (3, 60), seed=1)
    overlaps = ops.box_iou_rotated(objects, anchors)
    max_ious, max_indices = overlaps.max(dim=0)
    expected = torch.where(max_ious >= 0.5, max_indices, torch.where(max_ious < 0.4, ops.BACKGROUND, ops.IGNORED))
    for index, row in enumerate(overlaps):
        if rescue is not None and row.max() > 0 and row.max() >= rescue:
            expected[row == row.max()] = index
    assert torch.equal(ops.assign_max_iou(anchors, objects, rescue=rescue), expected)


def test_degenerate_and_non_finite_shapes_have_zero_iou():
    valid = torch.tensor([[10.0, 10, 20, 20, 0.3]])
    invalid = [
        valid.index_fill(1, torch.tensor(column), value)
        for column in range(5)
        for value in (math.nan, math.inf, -math.inf, 3e38)
    ]
    invalid = torch.cat(
        [*invalid, torch.tensor([[10, 10, 0, 20, 0.0], [10, 10, 0, 0, 0], [10, 10, -5, -5, 0]])]
    ).requires_grad_()
    all_boxes = torch.cat([valid, invalid])
    assert not ops.box_iou_rotated(invalid, all_boxes).any()
    overlaps = ops.box_iou_rotated(invalid, valid.expand_as(invalid), aligned=True)
    assert not overlaps.any() and not torch.autograd.grad(overlaps.sum(), invalid)[0].any()
    scores = torch.tensor([1.0, math.nan] * 12)
    assert sorted(ops.nms_rotated(all_boxes, scores, 0).tolist()) == list(range(24))
    assert ops.assign_max_iou(all_boxes, all_boxes).tolist() == [0] + [ops.BACKGROUND] * 23
    quads = torch.tensor(
        [[0, 0, 9, 0, 9, 9, 0, 9], [0, 0, 9, 0, math.nan, 9, 0, 9], [0, 0, math.inf, 0, 9, 9, 0, 9], [1.0] * 8]
    )
    assert_close(ops.quad_iou(quads, quads), torch.diag(torch.tensor([1, 0, 0, 0])))


def test_iou_gradient_matches_finite_differences():
    a, b = (generate_boxes(60, 30, seed=seed).double().requires_grad_() for seed in (0, 1))
    assert torch.autograd.gradcheck(lambda a, b: ops.box_iou_rotated(a, b, aligned=True), (a, b), eps=1e-4, atol=1e-4)


def test_minimizing_iou_loss_converges_to_target():
    box, target = torch.tensor([[3.0, 2, 20, 20, 0.2]], requires_grad=True), torch.tensor([[0.0, 0, 30, 10, 0.6]])
    optimizer = torch.optim.Adam([box], 0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    for _ in range(300):
        optimizer.zero_grad()
        rotated_iou_loss(box, target).backward()
        optimizer.step()
        schedule.step()
    assert ops.box_iou_rotated(box, target) > 0.99
