"""Find the cell of each point, in time and memory linear in their number."""

from functools import cached_property
from itertools import chain

import numpy as np
import skfem
from numpy.typing import ArrayLike
from scipy.spatial import cKDTree

from .geometry import Geometry, get_geometry_in_parents
from .refine import Refinement
from .shapes import compute_barycentric
from .topology import ensure_topology

_BATCH_SIZE = 50_000  # points; bounds the temporary arrays
_SEARCH_BATCH_SIZE = 1000  # points; each has some 50 candidate cells
_MAX_WALK_STEPS = 50  # cells crossed before the search takes over
# How far outside its cell rounding can put a point on the boundary: in reference coordinates, and
# relative to the size of its coordinates.
_REFERENCE_ATOL, _COORDINATE_RTOL = 1e-9, 1e-14
_BULGE_FACTOR = 1.25  # on the radius of a cell's nodes, since a curved cell extends past them


class Locator:
    """Walks from the nearest cell towards each point, and searches where the walk is blocked.

    A cell holds the points within its `margins`, in reference coordinates, besides rounding.
    """

    def __init__(
        self, mesh: skfem.Mesh, geometry: Geometry, margins: np.ndarray | float = 0.0
    ) -> None:
        self._mesh, self._geometry = ensure_topology(mesh), geometry
        self._centres = geometry.nodes.mean(axis=1).T
        self._tree = cKDTree(self._centres, balanced_tree=False, compact_nodes=False)
        offsets = geometry.nodes - self._centres.T[:, None]
        self._radii = np.sqrt((offsets**2).sum(axis=0).max(axis=0))
        self._tolerances = (
            margins + _REFERENCE_ATOL + _COORDINATE_RTOL * abs(self._centres).max() / self._radii
        )

    def __call__(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The cells (n,) and reference coordinates (dim, n) of `points` (dim, n)."""
        x = self.validate_points(points)
        cells, X = self.find_cells(x, stop_at_miss=True)
        if (cells < 0).any():
            raise self.build_outside_error(x, int(np.argmin(cells)))
        return cells, X

    def build_outside_error(self, x: np.ndarray, index: int) -> ValueError:
        low, high = self._mesh.p.min(axis=1), self._mesh.p.max(axis=1)
        return ValueError(
            f"Point {index}, {x[:, index]}, is outside the mesh, which lies between {low} "
            f"and {high}. Leave it out, or check that points are (dim, n) in mesh units."
        )

    def find_cells(
        self, x: np.ndarray, stop_at_miss: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for validated points `x`, with the cell -1 for those outside the mesh."""
        cells, X = np.empty(x.shape[1], int), np.empty((self._mesh.dim(), x.shape[1]))
        for start in range(0, len(cells), _BATCH_SIZE):
            part = slice(start, start + _BATCH_SIZE)
            cells[part], X[:, part] = self.walk_to_points(x[:, part])
        missing = np.flatnonzero(cells < 0)
        for start in range(0, len(missing), _SEARCH_BATCH_SIZE):
            batch = missing[start : start + _SEARCH_BATCH_SIZE]
            cells[batch], X[:, batch] = self._search_candidates(x[:, batch])
            if stop_at_miss and (cells[batch] < 0).any():
                break
        return cells, X

    def validate_points(self, points: ArrayLike) -> np.ndarray:
        x, dim = np.asarray(points), self._mesh.gdim()
        if x.ndim == 1 and (dim == 1 or len(x) == dim):
            x = x.reshape(dim, -1)
        if x.ndim != 2 or len(x) != dim:
            transposed = x.ndim == 2 and x.shape[1] == dim
            hint = "They look transposed: pass points.T." if transposed else "Give a column each."
            raise ValueError(f"Points must have shape ({dim}, n), not {x.shape}. {hint}")
        if x.dtype.kind not in "fiu" or not np.isfinite(x).all():
            raise ValueError("Points must be finite real numbers. Remove NaN and infinite ones.")
        return x.astype(float)

    def walk_to_points(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found, X = np.full(x.shape[1], -1), np.zeros((self._mesh.dim(), x.shape[1]))
        pending, cells = np.arange(x.shape[1]), self._tree.query(x.T, eps=1)[1]
        for _ in range(_MAX_WALK_STEPS):
            geometry = self._geometry[cells]
            X[:, pending] = geometry.invert_points(x[:, pending])
            distances = compute_barycentric(self._mesh.refdom, X[:, pending])
            depths = _limit_depths(distances.min(axis=0), geometry, X[:, pending], x[:, pending])
            inside = depths >= -self._tolerances[cells]
            found[pending[inside]] = cells[inside]
            pending, cells, exits = (
                pending[~inside],
                cells[~inside],
                distances[:, ~inside].argmin(axis=0),
            )
            cells = self._mesh.f2t[:, self._mesh.t2f[exits, cells]].sum(axis=0) - cells
            pending, cells = pending[cells >= 0], cells[cells >= 0]
            if not len(pending):
                break
        return found, X

    def _search_candidates(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Try every cell whose bounding ball holds the point."""
        points, cells = [], []
        for members, tree, radius in self._size_classes:
            near = tree.query_ball_point(x.T, radius)
            points.append(np.repeat(np.arange(len(near)), [len(n) for n in near]))
            cells.append(members[np.fromiter(chain(*near), int)])
        return _select_deepest(
            self._geometry, x, np.hstack(points), np.hstack(cells), self._tolerances
        )

    @cached_property
    def _size_classes(self) -> list[tuple[np.ndarray, cKDTree, float]]:
        """A tree for each size of cell, so that a graded mesh yields few candidates."""
        sizes = np.ceil(np.log2(_BULGE_FACTOR * self._radii))
        groups = [(np.flatnonzero(sizes == size), 2.0**size) for size in np.unique(sizes)]
        return [(members, cKDTree(self._centres[members]), radius) for members, radius in groups]


def locate_in_children(
    refinement: Refinement, cells: np.ndarray, X: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Transfer points, given by cell and reference coordinates, into a refinement of their mesh."""
    counts = np.bincount(refinement.parents, minlength=cells.max(initial=0) + 1)
    points = np.repeat(np.arange(len(cells)), counts[cells])
    shift = np.cumsum(counts)[cells] - np.cumsum(counts[cells])
    children = np.argsort(refinement.parents, kind="stable")[shift[points] + np.arange(len(points))]
    # A child's bounding box rules most points out, far more cheaply than Newton's method.
    low, high = (
        refinement.corners.min(axis=1) - _REFERENCE_ATOL,
        refinement.corners.max(axis=1) + _REFERENCE_ATOL,
    )
    inside = np.clip(X, 0, 1)[:, points]
    near = ((inside >= low[:, children]) & (inside <= high[:, children])).all(axis=0)
    points, children = points[near], children[near]
    return _select_deepest(
        get_geometry_in_parents(refinement), X, points, children, np.ones(len(refinement.parents))
    )


def _limit_depths(
    depths: np.ndarray, geometry: Geometry, X: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """In an embedded cell, a point `x` off the surface is outside by its distance from `X`."""
    if not geometry.is_embedded:
        return depths
    sizes = np.linalg.norm(np.ptp(geometry.nodes, axis=1), axis=0)
    return np.minimum(depths, -np.linalg.norm(geometry.map_paired_points(X) - x, axis=0) / sizes)


def _select_deepest(
    geometry: Geometry, x: np.ndarray, points: np.ndarray, cells: np.ndarray, tolerances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of the candidate pairs (points, cells), keep the cell that each point is deepest in."""
    Y = geometry[cells].invert_points(x[:, points])
    depth = compute_barycentric(geometry.shapes.refdom, Y).min(axis=0)
    if geometry.is_embedded:
        depth = _limit_depths(depth, geometry[cells], Y, x[:, points])
    depth = np.nan_to_num(depth, nan=-np.inf)
    best = np.full(x.shape[1], -np.inf)
    np.maximum.at(best, points, depth)
    keep = (depth == best[points]) & (depth >= -tolerances[cells])
    found, X = np.full(x.shape[1], -1), np.zeros((len(Y), x.shape[1]))
    found[points[keep]], X[:, points[keep]] = cells[keep], Y[:, keep]
    return found, X
