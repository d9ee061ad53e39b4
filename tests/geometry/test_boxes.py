import re

import numpy as np
import pytest
import shapely

from rotdet import geometry
from rotdet.geometry.bounds_index import BoundsIndex


@pytest.mark.parametrize("shape", [(5, 6), (5, 8), (10,), (5, 1), (0, 6), ()])
def test_boxes_of_wrong_shape_raise(shape):
    with pytest.raises(ValueError, match=re.escape(f"(N, 5), got {shape}")):
        geometry.boxes_to_quads(np.ones(shape))


@pytest.mark.parametrize(
    "function", [geometry.quads_to_boxes, geometry.quad_areas, geometry.quad_bounds, geometry.untangle]
)
@pytest.mark.parametrize("shape", [(8, 5), (8, 9), (16,), (8, 2), (3, 2, 4)])
def test_quads_of_wrong_shape_raise(function, shape):
    with pytest.raises(ValueError, match=re.escape(f"(N, 8), got {shape}")):
        function(np.ones(shape))


def test_single_rows_corner_arrays_and_empty_lists_are_accepted():
    box = [20, 5, 40, 10, 0]
    quads = geometry.boxes_to_quads(box)
    for shape in [(8,), (1, 8), (4, 2), (1, 4, 2)]:
        np.testing.assert_allclose(geometry.quads_to_boxes(quads.reshape(shape)), [box], atol=1e-9)
    assert (geometry.boxes_to_quads([]).shape, geometry.quads_to_boxes([]).shape) == ((0, 8), (0, 5))


@pytest.mark.parametrize("count", [0, 40, 1000])
def test_bounds_index_matches_shapely_intersects(count):
    rng = np.random.default_rng(0)
    items, queries = (
        np.sort(rng.integers(0, 60, (n, 2, 2)), axis=1).reshape(-1, 4) + np.array([0, 0, 1, 1.0]) for n in (count, 30)
    )
    expected = np.nonzero(shapely.intersects(shapely.box(*queries.T)[:, None], shapely.box(*items.T)))
    np.testing.assert_array_equal(BoundsIndex(items).query(queries), expected)
