"""Find the corners and edges whose shape lets the solution be too singular for V⁺ to follow."""

import numpy as np

from ...fem.space import Space
from ...linalg.scatter import find_touching_cells, sum_by_index
from ...meshes.geometry import invert_jacobians
from ...meshes.split import get_local_edges
from .cross_points import compute_stiffness_ranges

_MAX_MISSED_FRACTION = (
    0.3  # the fraction of the pollution that V⁺ may miss; a 95% interval holds up to a half
)
_MAX_EXPONENT = 0.9  # of u ~ r^α; a weaker singularity is not worth grading


def find_sharp_corners(space: Space, dirichlet_mask: np.ndarray, k: np.ndarray) -> np.ndarray:
    """A mask of such vertices, on the boundary or between materials of stiffness `k`."""
    t, degree = space.mesh.t, space.shapes.degree
    (low, high), size, vertices = compute_stiffness_ranges(t, k), t.max() + 1, space.cells[: len(t)]
    if space.mesh.dim() == 1:
        return np.zeros(size, bool)
    node_mask, nodes = (
        dirichlet_mask.reshape(space.size, -1),
        space.get_facet_nodes(*space.boundary),
    )
    natural, ends = nodes[:, ~node_mask[nodes].all(axis=(0, 2))], np.zeros(space.size, bool)
    ends[natural] = node_mask[natural].any(axis=2)
    is_near = find_touching_cells(vertices, space.on_boundary) | find_touching_cells(t, high > 0)
    cells = np.flatnonzero(is_near)
    t, vertices, angles = t[:, cells], vertices[:, cells], _compute_angles(space, cells)
    outer, between, stiff = (
        space.on_boundary[vertices],
        high[t] > 0,
        k[cells] ** 2 > (low * high)[t],
    )
    turns = np.maximum(
        sum_by_index(t, angles * stiff, size), sum_by_index(t, angles * ~stiff, size)
    )[t]
    # A wedge of angle ω has u ~ r^α, with α = π/ω, or half that if its two sides differ in kind.
    exponent = 1 / (2 * turns * (1 + (ends[vertices] | outer & between)))
    missed = (1 - 1 / degree) ** (4 * exponent)
    return (
        sum_by_index(
            t,
            (missed > _MAX_MISSED_FRACTION) & (exponent < _MAX_EXPONENT) & (outer | between),
            size,
        )
        > 0
    )


def _compute_angles(space: Space, cells: np.ndarray) -> np.ndarray:
    """The fraction of a full (solid) angle at each vertex of the `cells`, (vertices, cells)."""
    refdom, x = space.mesh.refdom, space.geometry.nodes.take(cells, -1)
    edges, out = get_local_edges(refdom), []
    for vertex in range(refdom.nnodes):
        rays = x.take(edges[:, ::-1][edges == vertex], 1) - x[:, vertex, None]
        rays /= np.sqrt(np.einsum("drc,drc->rc", rays, rays))
        cosines = np.einsum("drc,drc->c", rays, np.roll(rays, 1, axis=1))
        # In 3D, by the formula of Van Oosterom and Strackee.
        base = cosines / 2 if refdom.dim() == 2 else 1 + cosines
        with np.errstate(divide="ignore", invalid="ignore"):  # a straight angle has no inverse
            out.append(np.arctan2(np.nan_to_num(abs(invert_jacobians(rays)[1])), base))
    return np.array(out) / (2 * np.pi)
