"""Evaluate a function on curved cells at the points of the straight ones, and the reverse."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import skfem
from numpy.typing import ArrayLike

from ...linalg.chunks import split_into_tiles
from ...meshes.curved.models import COORDINATE_RTOL
from ...meshes.geometry import Geometry
from ...meshes.locate import Locator
from ...meshes.shapes import compute_barycentric
from ...meshes.topology import ensure_topology
from ..space import Space

# Barycentric coordinates: how far outside a cell its polynomial is used, before a Taylor term or a
# neighbour takes over; and how far inside its Jacobian is taken, which may vanish at a vertex.
_MAX_OVERHANG, _JACOBIAN_DEPTH = 0.25, 0.05
_MAX_STEPS = 40  # of Newton's method, and across cells
_STEP_RTOL = 1e-3  # of the first step, and of a cell: the step that ends the iteration
_POINT_MARGIN = 0.02  # of a cell; covers the gap between a reconstructed and an exact boundary


def find_moved_cells(source: Geometry, target: Geometry) -> np.ndarray:
    """The indices of the cells that differ between two geometries with the same topology."""
    X = max(source.shapes, target.shapes, key=len).nodes
    gaps = abs(source.map_points(X) - target.map_points(X)).max(axis=(0, 1))
    return np.flatnonzero(gaps > COORDINATE_RTOL * abs(source.nodes).max())


def evaluate_displaced(
    space: Space, source: Geometry, target: Geometry, local: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """A function on the `source` cells, at the positions of `space`'s nodes in `target`'s `cells`.

    The function is given by its `local` values, (len(shapes), fields, all cells), and is
    extrapolated beyond the source. The result is (len(shapes), fields, len(cells)).
    """
    shapes, out = space.shapes, local[..., cells].copy()
    x = target[cells].map_points(shapes.nodes)
    gaps = abs(x - source[cells].map_points(shapes.nodes)).max(axis=0)
    all_nodes, all_columns = np.nonzero(gaps > COORDINATE_RTOL * abs(x).max(initial=0))
    for part in split_into_tiles(len(all_nodes), len(shapes)):
        nodes, columns = all_nodes[part], all_columns[part]
        found, X = _follow_points(
            space, source, cells[columns], shapes.nodes[:, nodes], x[:, nodes, columns]
        )
        near = _clamp_points(space, X, -_MAX_OVERHANG)
        weights = shapes.evaluate_values(near)
        if (is_far := (near != X).any(axis=0)).any():
            slopes = shapes.evaluate_gradients(near[:, is_far])
            weights[:, is_far] += np.einsum("dsn,dn->sn", slopes, (X - near)[:, is_far])
        out[nodes, :, columns] = np.einsum("sn,sfn->nf", weights, local[..., found])
    return out


def _clamp_points(space: Space, X: np.ndarray, depth: float) -> np.ndarray:
    """Move `X` towards the center of the cell until no barycentric coordinate is below `depth`."""
    refdom = space.mesh.refdom
    center = refdom.p.mean(axis=1, keepdims=True)
    top, least = compute_barycentric(refdom, center)[0], compute_barycentric(refdom, X).min(axis=0)
    factors = (top - depth) / (top - np.minimum(least, depth))
    return np.where(least < depth, center + factors * (X - center), X)


def _follow_points(
    space: Space, geometry: Geometry, cells: np.ndarray, X: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The cells and reference coordinates of `x`, from a nearby start; they may lie outside."""
    mesh, cells, X = ensure_topology(space.mesh), cells.copy(), X.copy()
    pending, tolerances = np.arange(len(cells)), np.zeros(0)
    inverses = geometry[cells].compute_inverse_jacobians(_clamp_points(space, X, _JACOBIAN_DEPTH))
    for iteration in range(_MAX_STEPS):
        start = _clamp_points(space, X[:, pending], -_MAX_OVERHANG)
        residuals = x[:, pending] - geometry[cells[pending]].map_paired_points(start)
        Y = start + np.einsum("ijn,jn->in", inverses[..., pending], residuals)
        steps, X[:, pending] = abs(Y - X[:, pending]).max(axis=0), Y
        if not iteration:
            tolerances = _STEP_RTOL * steps.clip(max=1)
        depths = compute_barycentric(mesh.refdom, Y)
        neighbors = mesh.f2t[:, mesh.t2f[:, cells[pending]]].sum(axis=0) - cells[pending]
        depths[neighbors < 0] = 0
        is_leaving = (depths.min(axis=0) < -_MAX_OVERHANG) & (mesh.elem.nodal_dofs > 0)
        if iteration < _MAX_STEPS - 2 and is_leaving.any():
            leaving, center = pending[is_leaving], mesh.refdom.p.mean(axis=1, keepdims=True)
            cells[leaving] = neighbors[depths.argmin(axis=0), np.arange(len(pending))][is_leaving]
            X[:, leaving] = center
            inverses[..., leaving] = geometry[cells[leaving]].compute_inverse_jacobians(
                X[:, leaving]
            )
        pending = pending[is_leaving | (steps > tolerances[pending])]
        if not len(pending):
            break
    return cells, X


@dataclass(frozen=True, eq=False)
class DomainLocator:
    """Locates points in a `space`, and those that only its curved cells hold by extrapolation."""

    space: Space
    build_curved_mesh: Callable[[], skfem.Mesh]

    def __call__(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        straight = self.space.locate_points
        x = straight.validate_points(points)
        cells, X = straight.find_cells(x)
        if len(outside := np.flatnonzero(cells < 0)):
            found, Y = self._curved_locator.find_cells(x[:, outside], stop_at_miss=True)
            if (found < 0).any():
                raise straight.build_outside_error(x, int(outside[np.argmin(found)]))
            if not self.space.geometry.is_embedded:
                found, Y = _follow_points(self.space, self.space.geometry, found, Y, x[:, outside])
            cells[outside], X[:, outside] = found, Y
        return cells, X

    @cached_property
    def _curved_locator(self) -> Locator:
        curved = Geometry.from_mesh(self.build_curved_mesh())
        margins = np.zeros(self.space.mesh.nelements)
        margins[find_moved_cells(self.space.geometry, curved)] = _POINT_MARGIN
        return Locator(self.space.mesh, curved, margins)
