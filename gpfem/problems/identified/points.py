"""Point loads, separated from the rest of the load vector."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from ...fem.embedding import Embedding
from ...fem.space import Space
from ...linalg.scatter import find_touching_cells, sum_by_index
from ...meshes.locate import locate_in_children
from ...meshes.shapes import compute_barycentric
from .loads import integrate_shapes
from .patches import build_incidence_matrix

_SHAPE_ATOL = 1e-6  # the misfit of a point load's shape values, and of its reference coordinates
_ROUNDING_RTOL = 1e-9  # a smaller load, or distance outside a cell, is a rounding error
_MIN_MASS_FRACTION = 1e-3  # of the largest; a node with less, as in P2, says nothing of a source
_NOISE_MARGIN = 10  # a node is loaded above this multiple of its noise
_PEAK_MARGIN = 50  # a point load has a node above this multiple of that threshold
_MAX_LOADED_FRACTION = 0.6  # of the nodes; with more there is a distributed source
_MIN_PEAK_FRACTION = 0.01  # of the largest load; the threshold on top of such a source


class PointLoads:
    """Isolated loads, each on the nodes of one cell; see `loads`.

    `rule` holds the user's quadrature points, (dim, q).
    """

    def __init__(self, space: Space, load: np.ndarray, noise: np.ndarray, rule: np.ndarray) -> None:
        self._cells, local = _find_isolated_loads(space, load, noise)
        self.moments = np.zeros_like(load)
        if not len(self._cells):
            return
        # Shape functions sum to one, and their moments are the point's position.
        sizes = local.sum(axis=0)
        fractions = local / np.where(sizes, sizes, np.inf)
        X = (space.shapes.nodes @ fractions).real
        is_point = abs(space.shapes.evaluate_values(X) - fractions).max(axis=0) < _SHAPE_ATOL
        is_point &= (compute_barycentric(space.mesh.refdom, X) > -_ROUNDING_RTOL).all(axis=0)
        # A narrow source that one or two quadrature points caught looks the same.
        is_point &= (
            cKDTree((rule.T[:, None] + rule.T).reshape(-1, len(X)) / 2).query(X.T)[0] > _SHAPE_ATOL
        )
        # So does a constant flux on one facet.
        loaded = (local != 0).sum(axis=0)
        outer = ((local != 0) & space.on_boundary[space.cells[:, self._cells]]).sum(axis=0)
        is_point &= (
            (loaded == 1)
            | (outer < loaded)
            | (abs(fractions).max(axis=0) * loaded > 1 + _SHAPE_ATOL)
        )
        self._cells, self._X, self._sizes = self._cells[is_point], X[:, is_point], sizes[is_point]
        self.moments = sum_by_index(space.cells[:, self._cells], local[:, is_point], space.size)

    def assemble_on_embedding(self, embedding: Embedding, may_be_nodal: bool) -> list[np.ndarray]:
        if not len(self._cells):
            return []
        points = locate_in_children(embedding.refinement, self._cells, self._X)
        return [embedding.space.build_evaluation_matrix(*points).T @ self._sizes]


def _find_isolated_loads(
    space: Space, load: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cells that hold a whole cluster of loaded nodes, and their loads, (len(shapes), cells)."""
    masses, known = space.sum_at_nodes(integrate_shapes(space)), np.isfinite(noise)
    interior = np.flatnonzero(
        known & ~space.on_boundary & (abs(masses) > abs(masses).max() * _MIN_MASS_FRACTION)
    )
    residual = known * (
        load - (np.median(load[interior] / masses[interior]) if len(interior) else 0) * masses
    )
    floor, max_nodes = (
        _NOISE_MARGIN * noise + _ROUNDING_RTOL * abs(residual).max(),
        len(space.shapes),
    )
    if np.sum(abs(residual) > floor) >= _MAX_LOADED_FRACTION * known.sum():
        # On any other source, only a large load on one node stands out.
        floor, max_nodes = floor + _MIN_PEAK_FRACTION * abs(residual).max(), 1
    active = abs(residual) > floor
    if not 0 < active.sum() < _MAX_LOADED_FRACTION * known.sum():
        return interior[:0], residual[:0]
    cells = np.flatnonzero(find_touching_cells(space.cells, active))
    nodes, cluster = space.cells[:, cells], np.full(space.size, -1)
    members = build_incidence_matrix(nodes, space.size)[active]
    cluster[active] = connected_components(members @ members.T, directed=False)[1]
    of_cell = cluster[nodes].max(axis=0)
    counts = active[nodes].sum(axis=0)
    is_contained = (counts == np.bincount(cluster[active])[of_cell]) & (counts <= max_nodes)
    is_contained &= (abs(residual) > _PEAK_MARGIN * floor)[nodes].any(axis=0)
    cells = cells[is_contained][np.unique(of_cell[is_contained], return_index=True)[1]]
    return cells, (residual * active)[space.cells[:, cells]]
