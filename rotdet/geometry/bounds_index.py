"""A spatial index of axis-aligned bounds."""

import numpy as np
from numpy.typing import ArrayLike

_MAX_LINEAR_SCAN = 256  # up to this many items, comparing with all of them is faster than a tree


class BoundsIndex:
    """Finds the items whose bounds (N, 4), as left, top, right, bottom, intersect or touch query bounds."""

    def __init__(self, bounds: np.ndarray) -> None:
        self._bounds, self._tree = bounds, None
        if len(bounds) > _MAX_LINEAR_SCAN:
            import shapely

            self._tree = shapely.STRtree(shapely.box(*bounds.T))

    def query(self, queries: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the query indices and item indices of all intersecting pairs, sorted by query and then by item."""
        queries = np.asarray(queries, np.float64).reshape(-1, 4)
        if self._tree is None:
            intersects = (queries[:, None, :2] <= self._bounds[:, 2:]) & (queries[:, None, 2:] >= self._bounds[:, :2])
            query_indices, item_indices = np.nonzero(intersects.all(axis=2))
            return query_indices, item_indices
        import shapely

        query_indices, item_indices = self._tree.query(shapely.box(*queries.T))
        order = np.lexsort((item_indices, query_indices))
        return query_indices[order], item_indices[order]
