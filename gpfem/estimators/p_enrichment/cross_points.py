"""Find where stiff materials touch only at a vertex or an edge, as on a checkerboard.

The mesh joins them there, and the exact solution barely does. Such a singularity can hold
most of the error while the estimate shows almost none of it, so it is detected in the matrix.
"""

import numpy as np

from ...fem.norms import estimate_stiffness
from ...fem.space import Space
from ...fem.system import System
from ...linalg.precision import TINY
from ...meshes.topology import ensure_topology

_MIN_CONTRAST = 2.5  # about 5 in truth, where u goes as √r on a checkerboard, as at a crack


def estimate_material_stiffness(space: Space, system: System) -> np.ndarray:
    """Each cell's stiffness. On the stiffer side of an interface, it comes out at about half."""
    k = np.fmin.reduce(estimate_stiffness(space, system))
    least = space.partition.reduce_min(np.fmin.reduce(k, initial=np.inf))
    return np.fmax(k, np.nan_to_num(least, posinf=0) + TINY)


def compute_stiffness_ranges(t: np.ndarray, k: np.ndarray) -> np.ndarray:
    """The least and the greatest stiffness at each vertex, or zeros if they are alike."""
    out = np.zeros((2, t.max() + 1))
    if k.max() > _MIN_CONTRAST * k.min():
        out[0] = k.max()
        np.minimum.at(out[0], t.ravel(), np.tile(k, len(t)))
        np.maximum.at(out[1], t.ravel(), np.tile(k, len(t)))
        out *= out[1] > _MIN_CONTRAST * out[0]
    return out


def find_cross_points(
    space: Space, dirichlet_mask: np.ndarray, k: np.ndarray
) -> tuple[np.ndarray, float]:
    """The vertices, and a low estimate of the least α of their u ~ r^α, from the stiffness `k`."""
    contrasts = space.partition.evaluate_at_vertices(_compute_contrasts, space, dirichlet_mask, k)
    found, largest = contrasts > _MIN_CONTRAST, space.partition.reduce_max(contrasts.max())
    # Kellogg's exponent is 4/π/√contrast, and half that if one pair of his materials is unequal.
    exponent = 2 / np.pi / np.sqrt(largest) if largest > _MIN_CONTRAST else np.inf
    return np.flatnonzero(found), exponent


def _compute_contrasts(space: Space, dirichlet_mask: np.ndarray, k: np.ndarray) -> np.ndarray:
    """At each vertex, the largest ratio of a cell's stiffness to that of the path that joins it."""
    mesh = ensure_topology(space.mesh)
    low, high = compute_stiffness_ranges(mesh.t, k)
    contrasts = np.zeros(len(high))
    if mesh.dim() == 1 or not high.any():
        return contrasts

    # Around a vertex, facets link cells. Each end of a link is a cell at that vertex.
    corner, facet = np.nonzero(high[mesh.facets])
    sides = mesh.f2t[:, facet]
    keys = mesh.facets[corner, facet] * np.int64(len(k)) + np.where(sides < 0, sides[0], sides)
    keys, links = np.unique(keys, return_inverse=True)
    links, (vertex, cell) = links.reshape(sides.shape), np.divmod(keys, len(k))

    # From a Dirichlet facet, or else the stiffest cell, find the stiffest path to each other cell.
    is_dirichlet = np.zeros(len(high), bool)
    is_dirichlet[mesh.t] = dirichlet_mask.reshape(space.size, -1).sum(axis=1)[
        space.cells[: len(mesh.t)]
    ]
    start = np.zeros(len(keys), bool)
    start[links[0, (sides[1] < 0) & is_dirichlet[mesh.facets[:, facet]].all(axis=0)]] = True
    order = np.lexsort((-k[cell], ~start, vertex))
    start[order[np.unique(vertex[order], return_index=True)[1]]] = True
    bottleneck, previous = k[cell] * start, np.zeros(0)
    while not np.array_equal(bottleneck, previous):
        previous = bottleneck.copy()
        np.maximum.at(bottleneck, links, np.minimum(previous[links[::-1]], k[cell[links]]))

    np.maximum.at(contrasts, vertex, k[cell] / np.maximum(bottleneck, low[vertex]))
    return contrasts
