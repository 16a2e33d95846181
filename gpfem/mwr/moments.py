"""Apply what was assembled on polynomials to any continuous function, through point values.

On a cell, a weak form with a polynomial test function is, by parts, a sum of integrals of w over
the cell and its facets. So it cannot tell w from the polynomial with the same moments there.
Gauss rules give those moments from values alone, and converge far faster on a rough kernel than
they would on its derivatives.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.special import roots_jacobi
from skfem.assembly import Dofs
from skfem.refdom import Refdom, RefTri

from ..fem.element import ElementLagrange
from ..fem.embedding import Embedding
from ..fem.space import Space
from ..fem.types import Basis
from ..meshes.refine import Refinement
from ..meshes.shapes import (
    Rule,
    compute_barycentric,
    get_lagrange_shapes,
    get_quadrature_rule,
    list_local_entities,
)

_ASSEMBLY = 1e8  # values of a form that are worth a higher degree
_CALL_OVERHEAD = 3000  # the cost of calling a form, in values
_MAX_CELL_POINTS = {2: 10, 3: 6}  # Gauss points along an edge inside a cell, by dimension
_MAX_SYMMETRIC_POINTS = 10  # the same on a triangle, up to which scikit-fem has symmetric rules
_FACET_ATOL = 1e-9  # barycentric; a closer point lies on the facet
_ZERO_RTOL = 1e-12  # a weight below this fraction of its row has cancelled


@cache
def get_gauss_rule(dim: int, simplex: bool, n: int) -> Rule:
    """A rule of degree 2n - 1 with positive weights; on small triangles, a symmetric one."""
    if dim == 2 and simplex and n <= _MAX_SYMMETRIC_POINTS:
        return get_quadrature_rule(RefTri, 2 * n - 1 + (n in (1, 2, 4)))
    X, W = np.empty((0, 1)), np.ones(1)
    for axis in range(dim):  # collapse the cube onto the simplex, an axis at a time
        t, w = roots_jacobi(n, axis * simplex, 0)
        t, w = (t + 1) / 2, w / 2 ** (1 + axis * simplex)
        rest = X[..., None] * (1 - t * simplex)
        X = np.vstack([rest.reshape(axis, len(W) * n), np.tile(t, len(W))])
        W = np.outer(W, w).ravel()
    return X, W


def get_cell_rule(refdom: Refdom, n: int) -> Rule:
    """`gauss` on a reference cell."""
    return get_gauss_rule(refdom.dim(), refdom.nnodes == refdom.dim() + 1, n)


@cache
def _build_moment_interpolation(
    refdom: Refdom, degree: int, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Points X, and the map from values there to the polynomial with the same moments."""
    shapes, points, moments = get_lagrange_shapes(refdom, degree), [], []
    for vertices in list_local_entities(refdom):
        corners = refdom.p[:, vertices]
        off = (
            compute_barycentric(refdom, corners).max(axis=1) > _FACET_ATOL
        )  # facets that do not hold it
        nodes = np.flatnonzero(((shapes.steps > 0) == off[:, None]).all(axis=0))
        if not len(nodes):
            continue
        edges = (corners - corners[:, :1])[:, 1:]
        dim = int(np.linalg.matrix_rank(edges)) if edges.size else 0
        # A cell has far more points than a facet, and its integral matters less.
        max_points = max(degree, min(n, _MAX_CELL_POINTS.get(dim, n))) if dim == refdom.dim() else n
        Y, W = get_gauss_rule(dim, len(vertices) == dim + 1, min(n, max_points))
        X = corners[:, :1] + edges[:, np.argsort(abs(edges).sum(axis=0))[:dim]] @ Y
        block = np.zeros((len(shapes), len(W)))
        # A node's shape is the entity's bubble times a polynomial. Those polynomials are the tests.
        block[nodes] = (
            W * shapes.evaluate_values(X)[nodes] / compute_barycentric(refdom, X)[off].prod(axis=0)
        )
        points.append(X)
        moments.append(block)
    X, L = np.hstack(points), np.hstack(moments)
    return X, np.linalg.solve(L @ shapes.evaluate_values(X).T, L)


class _ElementBroken(ElementLagrange):
    """Joined at the vertices only. To scikit-fem the other DOFs are interior, so stay free."""

    def __init__(self, refdom: Refdom, degree: int) -> None:
        super().__init__(refdom, degree)
        self.edge_dofs = self.facet_dofs = 0
        self.interior_dofs, self._shared = len(self.shapes) - refdom.nnodes, []
        self.dofnames = ["u"] * (1 + self.interior_dofs)


@dataclass(frozen=True, eq=False)
class BrokenSpace:
    """Polynomials of `degree` on the cells of `trial`, joined at the vertices only.

    Condensing a system on them loses no column between the Dirichlet nodes.
    """

    trial: Space
    degree: int

    @classmethod
    def from_trial_space(cls, trial: Space) -> BrokenSpace:
        """Of a degree that is exact for constant diffusion; where cheap, for lower terms too."""
        mesh, p = trial.mesh, trial.shapes.degree
        least = p + max(1, mesh.dim() - 1)
        for degree in range(p + 4, least, -1):
            size = trial.component_count * len(get_lagrange_shapes(mesh.refdom, degree))
            points = len(cls(trial, degree).rule[1])
            if size**2 * (points * mesh.nelements + _CALL_OVERHEAD) < _ASSEMBLY:
                return cls(trial, degree)
        return cls(trial, least)

    @cached_property
    def embedding(self) -> Embedding:
        trial, element = self.trial, _ElementBroken(self.trial.mesh.refdom, self.degree)
        cells = Dofs(trial.mesh, element).element_dofs
        space = Space(trial.mesh, trial.geometry, element.shapes, cells, trial.components)
        return Embedding(trial, Refinement.identity(trial.mesh), space)

    @property
    def rule(self) -> Rule:
        """Exact for products with the trial functions, and a little more."""
        return get_cell_rule(
            self.trial.mesh.refdom, (self.degree + self.trial.shapes.degree + 3) // 2
        )

    def build_basis(self, inwards: float = 0.0) -> Basis:
        """A scikit-fem basis, with its `doflocs` drawn `inwards` off the cells' boundaries."""
        space, mesh = self.embedding.space, self.trial.mesh
        element = _ElementBroken(mesh.refdom, self.degree)
        if space.components:
            element = skfem.ElementVector(element, space.components)
        basis = skfem.Basis(mesh, element, quadrature=self.rule, disable_doflocs=True)
        points, selected = space.points.copy(), space.cells[mesh.refdom.nnodes :]
        points[:, selected] += inwards * (
            space.geometry.nodes.mean(axis=1)[:, None] - points[:, selected]
        )
        basis.doflocs = np.repeat(points, space.component_count, axis=1)
        return basis

    def count_samples(self, n: int, inside: bool = True) -> int:
        """About how many points `sample_rows` takes, with or without those `inside` the cells."""
        refdom = self.trial.mesh.refdom
        inner = (
            compute_barycentric(refdom, _build_moment_interpolation(refdom, self.degree, n)[0]).min(
                axis=0
            )
            > _FACET_ATOL
        )
        return self.trial.mesh.nelements * int((~inner).sum() / refdom.dim() + inside * inner.sum())

    def sample_rows(
        self, rows: sp.csr_matrix, n: int
    ) -> tuple[np.ndarray, np.ndarray, sp.csr_matrix]:
        """Turn `rows` on this space into weights on values, with `n` Gauss points along an edge.

        Returns
        -------
        cells, X
            The Q points, (Q,) and (dim, Q). None is a vertex: the weights are for functions that
            vanish there.
        weights
            Shape (len(rows), Q * width).
        """
        space, mesh = self.embedding.space, self.trial.mesh
        X, local = _build_moment_interpolation(mesh.refdom, self.degree, n)
        corners = mesh.refdom.nnodes
        X, local = X[:, corners:], local[corners:, corners:]
        # A point on a facet belongs to two cells. A hash of its vertices' weights identifies it.
        marks = np.random.default_rng(0).random((2, mesh.nvertices))[:, mesh.t.T]
        keys = np.rint(
            2**30 * marks @ get_lagrange_shapes(mesh.refdom, 1).evaluate_values(X)
        ).astype(np.int64)
        _, first, point = np.unique(keys[0] << 31 | keys[1], return_index=True, return_inverse=True)
        point = point.reshape(mesh.nelements, -1)
        weights = []
        for c in range(space.component_count):
            selected = rows[:, space.component_count * space.cells[corners:].T.ravel() + c]
            selected = sp.bsr_matrix(selected, blocksize=(1, len(local)))
            owners = np.repeat(np.arange(selected.shape[0]), np.diff(selected.indptr) * X.shape[1])
            columns = space.component_count * point[selected.indices].ravel() + c
            entries = (selected.data[:, 0] @ local).ravel(), (owners, columns)
            weights.append(
                sp.csr_matrix(entries, (selected.shape[0], space.component_count * len(first)))
            )
        total = sum(weights[1:], weights[0])
        # Most weights often cancel, as all inside a cell do for linear elements and a Laplacian.
        sizes = np.repeat(abs(rows) @ np.ones(rows.shape[1]), np.diff(total.indptr))
        total.data[abs(total.data) < _ZERO_RTOL * sizes] = 0
        total.eliminate_zeros()
        used = np.flatnonzero(np.bincount(total.indices // space.component_count))
        used = used[np.argsort(first[used])]  # cell by cell, for the cache
        cells, index = np.divmod(first[used], X.shape[1])
        columns = (space.component_count * used[:, None] + np.arange(space.component_count)).ravel()
        return cells, X[:, index], total[:, columns]
