"""Data that are smooth on each patch of the mesh, reconstructed from nodal values or moments."""

from itertools import combinations_with_replacement

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, bicgstab
from scipy.spatial import cKDTree

from ...fem.space import Space
from ...fem.types import MatrixLike
from ...linalg.scatter import find_touching_cells, sum_by_index

_PERIOD_RTOL = 1e-6  # of the longest period; an axis with a shorter one is not periodic
_MAX_ITERATIONS = 100  # for a mass matrix; five times what it needs
_FLAT_RTOL = 1e-10  # a stencil with less of its variance along an axis has no extent there
_RIDGES = 1e-14, 1e-11  # on the lower terms and on the highest, which are thus dropped first
_MAX_AMPLIFICATION = 10  # of noise by a fit, for each degree
_MAX_BIAS = 0.01  # a larger error on linear data is a lack of sources, not a rounding error


class Patches:
    """Cells or facets in groups. A node has a copy in each group, so fields may jump between them.

    Parameters
    ----------
    space
        Of one component.
    nodes
        The nodes of each cell or facet, (n, cells).
    groups
        The group of each, (cells,).

    Attributes
    ----------
    cells
        `nodes`, numbered by copy.
    nodes, labels, points
        The node, the group and the position of each copy.
    shared
        A mask of the copies that are not the only one of their node.
    """

    def __init__(self, space: Space, nodes: np.ndarray, groups: np.ndarray) -> None:
        self.space, self.groups, size = space, groups.astype(int), space.size
        if nodes is space.cells and not groups.any():  # a single material needs no sort
            copies, self.cells = np.arange(size), nodes
        else:
            copies, cells = np.unique(self.groups * size + nodes, return_inverse=True)
            self.cells = cells.reshape(nodes.shape).astype(np.int32)
        self.labels, self.nodes = np.divmod(copies, size)
        self.points = space.points.take(self.nodes, 1)
        self.shared = np.bincount(self.nodes, minlength=size)[self.nodes] > 1

    def sum_copies(self, values: np.ndarray) -> np.ndarray:
        """Add the copies' values up at their nodes."""
        return sum_by_index(self.nodes, values, self.space.size)

    def compute_offsets(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The vectors between copies, (dim, ...); on a periodic mesh, their shortest images."""
        space, offsets = self.space, self.points.take(end, 1) - self.points.take(start, 1)
        if space.mesh.elem.nodal_dofs == 0:
            distances = space.geometry.map_points(space.shapes.nodes) - space.points[:, space.cells]
            for coordinates, period in zip(offsets, abs(distances).max(axis=(1, 2)), strict=True):
                if period > _PERIOD_RTOL * abs(distances).max():
                    coordinates -= period * np.round(coordinates / period)
        return offsets

    def build_neighbourhoods(self, targets: np.ndarray, rings: int) -> sp.csr_matrix:
        """Weights that fall off over some rings of cells around each target, (targets, copies)."""
        cells, reached = self.cells, np.bincount(targets, minlength=len(self.nodes)) > 0
        for _ in range(rings):  # on a large mesh, most cells are out of reach
            cells = self.cells[:, find_touching_cells(self.cells, reached)]
            reached[cells] = True
        owners = build_incidence_matrix(cells, len(self.nodes))
        members = owners.T.tocsr()
        near = owners[targets] @ members
        for _ in range(rings - 1):
            near = near @ owners @ members
        return near

    def build_extrapolation(self, known: np.ndarray, degree: int) -> sp.csr_matrix:
        """Extrapolate from the `known` copies (a mask) to the others, as (others, known)."""
        sources, targets = np.flatnonzero(known), np.flatnonzero(~known)
        rings = 3 if len(self.points) < 3 and self.space.shapes.degree < 3 else 2
        near = self.build_neighbourhoods(targets, rings)[:, sources]
        # Thin parts take the nearest known value of their group.
        far = np.flatnonzero(
            (near.getnnz(axis=1) == 0) & np.isin(self.labels[targets], self.labels[sources])
        )
        if len(far):
            separated = np.vstack([self.points, 4 * np.ptp(self.points) * self.labels]).T
            nearest = cKDTree(separated[sources], balanced_tree=False).query(
                separated[targets[far]]
            )[1]
            near = near + sp.csr_matrix((np.ones(len(far)), (far, nearest)), near.shape)
        offsets = self.compute_offsets(
            np.repeat(targets, near.getnnz(axis=1)), sources[near.indices]
        )
        near.data = fit_local_polynomials(near, offsets, degree, with_gradients=False)[0]
        return near


def build_incidence_matrix(nodes: np.ndarray, size: int) -> sp.csr_matrix:
    """Ones where a node belongs to a cell, (size, cells), from the `nodes` (n, cells)."""
    starts = len(nodes) * np.arange(nodes.shape[1] + 1)
    entries = np.ones(nodes.size), nodes.T.ravel(), starts
    return sp.csc_matrix(entries, (size, nodes.shape[1])).tocsr()


class MomentInverter:
    """Finds the nodal field whose moments are given at the `known` copies, and smooth beyond.

    Those are the copies of the nodes in the mask `is_known` that lie in one patch only.
    """

    def __init__(self, patches: Patches, mass: MatrixLike, is_known: np.ndarray) -> None:
        self.patches, self.mass = patches, mass
        self.known = known = is_known[patches.nodes] & ~patches.shared
        degree = patches.space.shapes.degree
        extension = patches.build_extrapolation(known, degree + (patches.space.mesh.dim() < 3))
        # The iteration's vectors hold all copies, with zeros at the `_others`.
        entries = extension.data, np.flatnonzero(known)[extension.indices], extension.indptr
        self._others = np.flatnonzero(~known)
        self._extension = sp.csr_matrix(entries, (len(self._others), len(known)))
        self._scale = known / np.where(known, mass.diagonal(), 1)
        # With linear elements, dividing by the lumped mass is a close initial guess.
        self._guess = known / (self._compute_moments(1.0 * known) + ~known) if degree == 1 else 0

    def __call__(self, moments: np.ndarray, rtol: float) -> np.ndarray:
        b = self._scale * moments
        size = abs(b).max(initial=0)  # the iteration's tests for breakdown are absolute
        if size:
            operator, b = (
                LinearOperator((len(b),) * 2, self._compute_moments, dtype=b.dtype),
                b / size,
            )
            b = size * bicgstab(operator, b, self._guess * b, rtol=rtol, maxiter=_MAX_ITERATIONS)[0]
        return self._extrapolate_values(b)

    def _extrapolate_values(self, values: np.ndarray) -> np.ndarray:
        out = values.copy()
        out[self._others] = self._extension @ values
        return out

    def _compute_moments(self, values: np.ndarray) -> np.ndarray:
        return self._scale * (self.mass @ self._extrapolate_values(values))


def fit_local_polynomials(
    near: sp.csr_matrix, offsets: np.ndarray, degree: int, with_gradients: bool
) -> np.ndarray:
    """Weighted least-squares polynomials around many targets.

    Parameters
    ----------
    near
        A row for each target, holding the weights of its sources.
    offsets
        The sources' positions from their target, (dim, near.nnz).
    degree
        Lowered for a target whose sources would amplify noise.

    Returns
    -------
    What each source adds to its target's value and any `with_gradients`, (1 or 1 + dim, near.nnz).
    """
    dim, counts = len(offsets), near.getnnz(axis=1)
    summation = sp.csr_matrix(
        (near.data, np.arange(near.nnz), near.indptr), (len(counts), near.nnz)
    )
    summation.data = weights = near.data / np.repeat(summation @ np.ones(near.nnz), counts)

    def compute_gram(columns: np.ndarray) -> np.ndarray:
        out = np.empty((len(counts), len(columns), len(columns)))
        for i, j in combinations_with_replacement(range(len(columns)), 2):
            out[:, i, j] = out[:, j, i] = summation @ (columns[i] * columns[j])
        return out

    def apply_matrices(matrices: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Each target's matrix, (targets, in, out), applied to the columns of its sources."""
        return np.array(
            [np.einsum("is,is->s", np.repeat(m, counts, axis=1), columns) for m in matrices.T]
        )

    # Whiten each stencil, so that stretched cells and units do not matter.
    variances, axes = np.linalg.eigh(compute_gram(offsets))
    flat = variances <= _FLAT_RTOL * variances[:, -1:]
    whiten = axes * np.where(flat, 0, np.where(flat, 1, variances) ** -0.5)[:, None]
    whiten = whiten[:, :, min(flat.all(axis=0).sum(), dim - 1) :]
    y = apply_matrices(whiten, offsets)
    powers = [p for k in range(degree + 1) for p in combinations_with_replacement(range(len(y)), k)]
    monomials = np.ones((len(powers), near.nnz))
    for index, power in enumerate(powers[1:], 1):
        np.multiply(monomials[powers.index(power[:-1])], y[power[-1]], out=monomials[index])
    order = np.array([len(p) for p in powers])
    # Where sources leave the polynomial open, the ridge drops its highest terms first.
    normal, ridge = compute_gram(monomials), np.diag(np.where(order < order.max(), *_RIDGES))
    output_count = 1 + len(y) * with_gradients
    inverse = np.tile(np.eye(len(powers), output_count), (len(counts), 1, 1))
    for n in map(int, np.cumsum(np.bincount(order))[1:]):
        trial = np.linalg.solve(normal[:, :n, :n] + ridge[:n, :n], np.eye(n, output_count))
        amplification = np.einsum("tik,tik->tk", trial, normal[:, :n, :n] @ trial)
        is_stable = amplification.max(axis=1) < (_MAX_AMPLIFICATION * (1 + degree)) ** 2
        inverse[is_stable, :n] = trial[is_stable]
    out, n = apply_matrices(inverse, monomials), 1 + len(y)
    # The ridge and rounding leave a bias, which must not touch linear data.
    sums = [[summation @ (row * m) for m in monomials[:n]] for row in out]
    bias = np.eye(n, output_count) - np.transpose(sums)
    change = np.linalg.solve(normal[:, :n, :n] + ridge[:n, :n], bias * (abs(bias) < _MAX_BIAS))
    out = (out + apply_matrices(change, monomials[:n])) * weights
    return (
        np.vstack([out[:1], apply_matrices(whiten.swapaxes(1, 2), out[1:])])
        if with_gradients
        else out
    )
