"""The Dirichlet data of one component, between the nodes where they are known."""

from dataclasses import replace

import numpy as np

from ...fem.embedding import Embedding
from ...linalg.scatter import find_touching_cells
from .boundary import SmoothPieces
from .errors import UnrecognisedError

# The uncertainty of each inferred part of the data, as a fraction of it: the curvature along the
# boundary, the change across a chord, and the curvature on a piece with too few nodes to show one.
_TANGENTIAL_UNCERTAINTY, _NORMAL_UNCERTAINTY, _UNRESOLVED_UNCERTAINTY = 0.2, 0.5, 1.5
# The error between nodes over the misfit at them: for smooth data, and at a step, which is a misfit
# of the last fraction of the data's range.
_SMOOTH_MISFIT_FACTOR, _STEP_MISFIT_FACTOR, _STEP_FRACTION = 0.06, 1.5, 0.1
_POWERS = np.linspace(0, 0.99, 100)  # candidate exponents of a cusp
_CUSP_MISFIT_RATIO = 0.1  # a power must fit this much better than a cubic
_CUSP_RTOL = 1e-6  # of the data; a cubic that fits to this needs no cusp
_NODE_ATOL = 1e-12  # a weight or a relative distance below this is a rounded zero
_WEIGHT_ATOL = 1e-9  # the same for sums of interpolation weights


class DirichletData:
    """What the nodal values `u` miss of the data on the `pieces`: steps, cusps and curvature."""

    def __init__(self, pieces: SmoothPieces, u: np.ndarray) -> None:
        self._pieces, values = pieces, u[pieces.nodes]
        self._steps = _find_steps(pieces, values)
        values = values + self._steps
        first = np.unique(pieces.labels, return_index=True)[1]
        varies = np.bincount(pieces.labels, values != values[first][pieces.labels]) > 0
        self._varies = varies.any()
        if not self._varies:
            return
        self._cusps = _find_cusps(pieces, values) if len(pieces.points) == 2 else []
        self._singular = self._evaluate_cusps(pieces.labels, pieces.points)
        self._jets = pieces.fit_jets(values - self._singular)
        # On a polygon that stands for a curve, a formula for the data is read at the chords too.
        # The solution's gradient estimates how it changes inwards; a constant does not.
        space = pieces.space
        cells = find_touching_cells(space.cells, pieces.sum_copies(np.ones(len(values))) > 0)
        layer = replace(space, geometry=space.geometry[cells], cells=space.cells[:, cells])
        vertex_gradients = layer.compute_node_gradients(u[: layer.size])[0][:, pieces.nodes]
        normal = pieces.normals * np.sum(pieces.normals * vertex_gradients, axis=0)
        self._normal = varies[pieces.labels] * normal
        # A piece may have too few nodes to show a curvature. The solution's estimates its size.
        small = varies & (
            np.bincount(pieces.labels) <= len(pieces.cells) * (len(vertex_gradients) - 1)
        )
        self._unresolved = small[pieces.labels] * vertex_gradients
        # Where polynomials miss the nodes, as at a step, they miss what lies between by more.
        misfits = abs(self._jets[0])
        jumps = np.minimum(misfits / _STEP_FRACTION / abs(values - values[0]).max(), 1)
        self._misfit_errors = misfits * (_SMOOTH_MISFIT_FACTOR + _STEP_MISFIT_FACTOR * jumps**4)

    def assemble_on_embedding(self, embedding: Embedding) -> tuple[np.ndarray, ...]:
        """The nodes of V⁺ on the pieces, the data that V_h misses there, and their uncertainty."""
        pieces, shapes = self._pieces, embedding.space.shapes
        facets, owners = pieces.facets.find_subfacets(embedding)
        nodes, first = np.unique(facets.nodes.T, return_index=True)
        which, local = np.divmod(first, len(facets.nodes))
        X = shapes.nodes[:, shapes.on_facets[facets.sides[which], local]]
        owners, (cells, X) = owners[which], embedding.map_to_trial(facets.cells[which], X)
        values = pieces.build_evaluation_matrix(owners, X)
        steps = (abs(values) @ ~pieces.shared > _NODE_ATOL) * (values @ self._steps)
        if not self._varies:
            return nodes, steps, 0 * steps
        gradients = self._jets[1:], self._normal, self._unresolved
        tangential, normal, unresolved = (
            pieces.compute_curvature_correction(g, owners, X) for g in gradients
        )
        if self._cusps:
            x = pieces.space.geometry[cells].map_paired_points(X)
            tangential += self._evaluate_cusps(pieces.groups[owners], x) - values @ self._singular
        between = abs(values.data.reshape(len(nodes), -1) - 1).min(axis=1) > _NODE_ATOL
        uncertainty = between * self._misfit_errors[pieces.cells[:, owners]].max(axis=0)
        uncertainty += _TANGENTIAL_UNCERTAINTY * abs(tangential) + _NORMAL_UNCERTAINTY * abs(normal)
        uncertainty += _UNRESOLVED_UNCERTAINTY * abs(unresolved)
        return nodes, steps + tangential + normal, uncertainty

    def _evaluate_cusps(self, labels: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The sum of the cusps at points `x` on the pieces `labels`."""
        total = np.zeros(len(labels), self._steps.dtype)
        for end, length, size, power in self._cusps:
            here = labels == self._pieces.labels[end]
            s = np.linalg.norm(x[:, here] - self._pieces.points[:, [end]], axis=0) / length
            total[here] += size * (s > _NODE_ATOL) * s**power
        return total


def _find_steps(pieces: SmoothPieces, values: np.ndarray) -> np.ndarray:
    """Where a piece is constant except at its ends, the values there belong to its neighbours."""
    inner, count = ~pieces.shared, pieces.labels.max() + 1
    level = np.zeros(count, values.dtype)
    level[pieces.labels[inner]] = values[inner]
    steps = level[pieces.labels] - values
    flat = np.bincount(pieces.labels, inner & (steps != 0)) == 0
    return steps * (flat & (np.bincount(pieces.labels, inner) > 2))[pieces.labels]


def _find_cusps(pieces: SmoothPieces, values: np.ndarray) -> list[tuple]:
    """Ends of curves where the data go as size (s / length)^power, as along a crack."""
    ends = np.flatnonzero(np.bincount(pieces.cells[:2].ravel()) == 1)
    ends = ends[np.bincount(pieces.labels)[pieces.labels[ends]] > 4]
    if not len(ends):
        return []
    near = pieces.build_neighbourhoods(ends, -(-4 // pieces.space.shapes.degree))
    rows = np.repeat(ends, near.getnnz(axis=1))
    distances = np.linalg.norm(pieces.compute_offsets(rows, near.indices), axis=0)
    nearest = np.lexsort([distances, rows])[near.indptr[:-1, None] + np.arange(1, 5)]
    lengths = distances[nearest[:, 0]]
    s, y = distances[nearest] / lengths[:, None], values[near.indices[nearest]] - values[ends, None]

    def remove_component(vectors: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coefficient = np.sum(vectors * other, axis=-1) / np.sum(other * other, axis=-1)
        return vectors - coefficient[..., None] * other, coefficient

    # Both models have three parameters: a cubic, and a line plus a power.
    cubic = abs(np.sum(np.linalg.svd(s[..., None] ** [1, 2, 3])[0][..., -1] * y, axis=1))
    residuals, sizes = remove_component(
        remove_component(y, s)[0], remove_component(s ** _POWERS[:, None, None], s)[0]
    )
    misfits = np.linalg.norm(residuals, axis=-1)
    best = misfits.argmin(axis=0)
    found = (misfits.min(axis=0) < _CUSP_MISFIT_RATIO * cubic) & (
        cubic > _CUSP_RTOL * abs(values).max()
    )
    return [
        (ends[i], lengths[i], sizes[best[i], i], _POWERS[best[i]]) for i in np.flatnonzero(found)
    ]


def find_interior_constraints(embedding: Embedding, free: np.ndarray, u: np.ndarray) -> np.ndarray:
    """A mask of V⁺'s pinned nodes, and of electrodes inside the domain, which must be constant."""
    prolongation = embedding.prolongation
    constrained = np.flatnonzero(abs(prolongation @ free) < _WEIGHT_ATOL)
    constrained = constrained[abs(prolongation[constrained]) @ free < _WEIGHT_ATOL]
    rows = prolongation[constrained]
    inner = abs(rows) @ ~embedding.trial.on_boundary > _WEIGHT_ATOL
    if np.any(abs(rows @ u**2 - (rows @ u) ** 2)[inner] > _WEIGHT_ATOL * abs(u).max() ** 2):
        raise UnrecognisedError("it has varying Dirichlet data inside the domain")
    fixed = np.zeros(prolongation.shape[0], bool)
    fixed[constrained[inner | ((abs(rows) > _WEIGHT_ATOL).getnnz(axis=1) == 1)]] = True
    return fixed
