import math

import numpy as np
import pytest
import shapely
from helpers import generate_boxes, load_golden
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rotdet import geometry
from rotdet.geometry import native
from rotdet.geometry.overlap import argsort_descending

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
# Coarse grids make shared edges, shared corners and equal boxes common.
angles = st.integers(-8, 8).map(lambda eighths: eighths * math.pi / 4) | st.floats(-7, 7)
lengths = st.integers(1, 8).map(float) | st.floats(0.01, 1000)
coordinates = st.integers(-4, 4).map(float) | st.floats(-50, 50)
boxes = st.tuples(coordinates, coordinates, lengths, lengths, angles)
quads = st.tuples(*[st.integers(0, 6).map(float) | st.floats(0, 100).map(lambda value: round(value, 3))] * 8)


def compute_shapely_iou(a, b):
    a, b = (shapely.polygons(np.reshape(quad, (-1, 4, 2))) for quad in (a, b))
    # On a fine grid, because shapely's floating-point overlay can itself fail on nearly equal edges.
    intersection = shapely.area(shapely.intersection(a, b, grid_size=1e-9))
    return intersection / (shapely.area(a) + shapely.area(b) - intersection)


@pytest.fixture(params=["widest", "baseline"])
def kernel_build(request, monkeypatch):
    if request.param == "baseline":
        kernels = native.Kernels(native.find_installed_file("lib/librotdet_cpu.so"))
        monkeypatch.setattr(native, "load_cpu_kernels", lambda: kernels)


@pytest.mark.parametrize("as_quads", [False, True])
def test_hard_pairs_match_shapely(kernel_build, as_quads):
    pairs = load_golden("iou_hard_pairs")
    a, b = (geometry.boxes_to_quads(pairs[key]) if as_quads else pairs[key].numpy() for key in "ab")
    np.testing.assert_allclose(geometry.iou(a, b, aligned=True), pairs["iou"], atol=1e-6)
    diagonals = [
        geometry.iou(a[start : start + 100], b[start : start + 100]).diagonal() for start in range(0, len(a), 100)
    ]
    np.testing.assert_allclose(np.concatenate(diagonals), pairs["iou"], atol=1e-6)


@seeded
@given(boxes, boxes, st.sampled_from([0, 30000]))
def test_any_two_boxes_match_shapely(a, b, offset):
    expected = compute_shapely_iou(geometry.boxes_to_quads(a), geometry.boxes_to_quads(b))[0]
    both = np.array([a, b]) + np.array([offset, offset, 0, 0, 0])
    np.testing.assert_allclose(geometry.iou(both, both), [[1, expected], [expected, 1]], atol=1e-6)


@seeded
@given(quads, quads)
def test_any_two_simple_quadrilaterals_match_shapely(a, b):
    both = geometry.untangle([a, b])
    polygons = shapely.polygons(both.reshape(2, 4, 2))
    assume(shapely.is_valid(polygons).all() and shapely.area(polygons).min() > 0.01)
    expected = compute_shapely_iou(*both)[0]
    np.testing.assert_allclose(geometry.iou(both, both), [[1, expected], [expected, 1]], atol=1e-6)


def test_matrix_finds_every_overlap_among_mixed_sizes(kernel_build):
    shapes = np.concatenate([generate_boxes(700, 1000), generate_boxes(30, 1000, (1, 900), seed=1)])
    expected = geometry.iou(np.repeat(shapes, len(shapes), axis=0), np.tile(shapes, (len(shapes), 1)), aligned=True)
    np.testing.assert_allclose(geometry.iou(shapes, shapes).ravel(), expected, atol=1e-9)


@pytest.mark.parametrize("as_quads", [False, True])
@pytest.mark.parametrize("threshold", [0, 0.1, 0.5])
def test_nms_matches_greedy_reference_on_shapely_ious(as_quads, threshold):
    rng = np.random.default_rng(0)
    shapes = generate_boxes(300, 300).double().numpy()
    corners, scores, labels = geometry.boxes_to_quads(shapes), rng.integers(0, 20, 300) / 20, rng.integers(-1, 2, 300)
    kept = []
    for index in sorted(range(300), key=lambda index: -scores[index]):
        same_label_indices = [other for other in kept if labels[other] == labels[index]]
        if not (compute_shapely_iou(corners[index], corners[same_label_indices]) > threshold + 1e-10).any():
            kept.append(index)
    assert geometry.nms(corners if as_quads else shapes, scores.astype(np.float32), threshold, labels).tolist() == kept


def test_an_iou_equal_to_the_threshold_does_not_suppress():
    assert geometry.nms([[0, 0, 30, 10, 0.7], [0, 0, 100, 10, 0.7]], [0.9, 0.8], 0.3).tolist() == [0, 1]


@seeded
@given(st.lists(st.floats(width=32) | st.sampled_from([0.0, -0.0, 0.5]), max_size=30))
def test_argsort_descending_is_stable(scores):
    scores = np.array(scores, np.float32)
    with np.errstate(invalid="ignore"):
        assert argsort_descending(scores).tolist() == np.argsort(-scores, kind="stable").tolist()


@seeded
@given(quads)
def test_fitted_box_encloses_corners_with_shapely_minimum_area(quad):
    points = shapely.multipoints(np.reshape(quad, (4, 2)))
    box = geometry.quads_to_boxes(quad)[0]
    assert box[2] * box[3] == pytest.approx(shapely.oriented_envelope(points).area, abs=1e-6)
    assert box[2] >= box[3] and -math.pi / 2 <= box[4] <= math.pi / 2
    assert shapely.Polygon(geometry.boxes_to_quads(box + np.array([0, 0, 1e-6, 1e-6, 0])).reshape(4, 2)).covers(points)


@pytest.mark.parametrize("start", range(4))
@pytest.mark.parametrize("winding", [1, -1])
def test_fitted_box_does_not_depend_on_the_first_corner_or_winding(start, winding):
    corners = np.array([[1, 1, 1, 10, 10, 10, 10, 1], [0, 0, 0, 10, 40, 10, 40, 0]]).reshape(2, 4, 2)
    square, oblong = geometry.quads_to_boxes(np.roll(corners, start, axis=1)[:, ::winding])
    np.testing.assert_allclose([*square[:4], math.sin(2 * square[4])], [5.5, 5.5, 9, 9, 0], atol=1e-9)
    np.testing.assert_allclose(oblong, [20, 5, 40, 10, 0], atol=1e-9)


@pytest.mark.parametrize("threshold", [0.0, 0.3])
def test_nms_on_dense_scene_matches_greedy_reference(threshold):
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform([0, 0, 5, 5, -2], [2500, 2500, 60, 20, 2], (40_000, 5)), rng.random(40_000)
    boxes[:20, 2] = 2000
    shapes, rank = shapely.polygons(geometry.boxes_to_quads(boxes).reshape(-1, 4, 2)), np.argsort(np.argsort(-scores))
    first, second = shapely.STRtree(shapes).query(shapes, "intersects")
    suppresses = (rank[first] < rank[second]) & (geometry.iou(boxes[first], boxes[second], aligned=True) > threshold)
    kept = np.isin(np.arange(len(boxes)), geometry.nms(boxes, scores, threshold))
    assert np.array_equal(~kept, np.isin(np.arange(len(boxes)), second[suppresses & kept[first]]))
