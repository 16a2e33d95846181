"""Lagrange shape functions of any degree, on any reference cell."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import product

import numpy as np
from skfem.quadrature import get_quadrature
from skfem.refdom import Refdom, RefTri

_MAX_TRIANGLE_ORDER = 19  # the end of scikit-fem's table of quadrature rules
_LATTICE_DECIMALS = 9  # reference coordinates of lattice nodes are exact to far more than these
_LATTICE_ATOL = 10.0**-_LATTICE_DECIMALS
_MAX_TABLE_COUNT, _MAX_TABLE_SIZE = 256, 2000  # cached tables of shapes, and values in each: 12 MB

type Rule = tuple[np.ndarray, np.ndarray]  # quadrature points (dim, q) and weights (q,)


@cache
def _get_facet_planes(refdom: Refdom) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and offsets of the functions that are 0 on one facet and 1 farthest from it."""
    heights = refdom.normals @ refdom.p
    top, bottom = heights.max(axis=1), heights.min(axis=1)
    return -refdom.normals / (top - bottom)[:, None], top / (top - bottom)


def compute_barycentric(refdom: Refdom, X: np.ndarray) -> np.ndarray:
    """Scaled distances of `X` (dim, n) from the facets, (facets, n); negative outside."""
    derivatives, offsets = _get_facet_planes(refdom)
    return derivatives @ X + offsets[:, None]


@cache
def get_quadrature_rule(refdom: Refdom, order: int) -> tuple[np.ndarray, np.ndarray]:
    """A rule that is exact to `order`."""
    if refdom is not RefTri or order <= _MAX_TRIANGLE_ORDER:
        return get_quadrature(refdom, order)
    # Past the end of its tables, collapse a cube of Gauss points onto the simplex.
    dim = refdom.dim()
    x, w = np.polynomial.legendre.leggauss((order + dim + 1) // 2)
    index = np.indices([len(x)] * dim).reshape(dim, -1)
    X, W = (x[index] + 1) / 2, (w[index] / 2).prod(axis=0)
    for axis in range(1, dim):
        extent = 1 - X[:axis].sum(axis=0)
        X[axis], W = X[axis] * extent, W * extent
    return X, W


@dataclass(frozen=True, eq=False)
class Shapes:
    """The polynomials that are 1 at one of the equally spaced `nodes` (dim, n) and 0 at others."""

    refdom: Refdom
    degree: int
    nodes: np.ndarray

    def __len__(self) -> int:
        return self.nodes.shape[1]

    @cached_property
    def steps(self) -> np.ndarray:
        """How many lattice steps each node is from each facet, (facets, n)."""
        return np.rint(self.degree * compute_barycentric(self.refdom, self.nodes)).astype(int)

    @cached_property
    def on_facets(self) -> np.ndarray:
        """The nodes on each facet, (facets, nodes a facet)."""
        return np.array([np.flatnonzero(steps == 0) for steps in self.steps])

    def evaluate_values(self, X: np.ndarray) -> np.ndarray:
        """Values at `X` (dim, q), as (n, q)."""
        return self._tabulate_shapes(Shapes._compute_values, X)

    def evaluate_gradients(self, X: np.ndarray) -> np.ndarray:
        """Gradients at `X` (dim, q), as (dim, n, q)."""
        return self._tabulate_shapes(Shapes._compute_gradients, X)

    def _tabulate_shapes(self, compute: Callable, X: np.ndarray) -> np.ndarray:
        """Each tile of cells asks for the same few points, so those tables are cached."""
        if len(self) * X.shape[1] > _MAX_TABLE_SIZE:
            return compute(self, X)
        nodes, points = (np.asarray(x, float).tobytes() for x in (self.nodes, X))
        return _compute_table(compute, self.refdom, self.degree, nodes, points).copy()

    def _compute_values(self, X: np.ndarray) -> np.ndarray:
        factors, _ = self._evaluate_factors(X, derivatives=False)
        out = np.ones((len(self), X.shape[1]))
        for facet, node in zip(*np.nonzero(self.steps), strict=True):
            out[node] *= factors[self.steps[facet, node]][facet]
        return out

    def _compute_gradients(self, X: np.ndarray) -> np.ndarray:
        facets = np.arange(len(self.steps))
        factors, derivatives = (
            np.array(t)[self.steps, facets[:, None]] for t in self._evaluate_factors(X, True)
        )
        partial = [derivatives[f] * factors[facets != f].prod(axis=0) for f in facets]
        return np.tensordot(_get_facet_planes(self.refdom)[0].T, partial, 1)

    def _evaluate_factors(
        self, X: np.ndarray, derivatives: bool
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Per facet, the polynomials that vanish on its first 0, 1, ... lattice planes."""
        s = self.degree * compute_barycentric(self.refdom, X)
        f, df = [np.ones_like(s)], [np.zeros_like(s)]
        for m in range(self.degree):
            if derivatives:
                df.append((df[m] * (s - m) + self.degree * f[m]) / (m + 1))
            f.append(f[m] * (s - m) / (m + 1))
        return f, df


@lru_cache(_MAX_TABLE_COUNT)
def _compute_table(
    compute: Callable, refdom: Refdom, degree: int, nodes: bytes, points: bytes
) -> np.ndarray:
    node_array, X = (np.frombuffer(x).reshape(refdom.dim(), -1) for x in (nodes, points))
    return compute(Shapes(refdom, degree, node_array), X)


@cache
def get_lagrange_shapes(refdom: Refdom, degree: int) -> Shapes:
    """Shapes in scikit-fem's order: vertices, edges, facets, interior."""
    if degree == 1:
        return Shapes(refdom, 1, refdom.p)
    grid = np.array(list(product(range(degree + 1), repeat=refdom.dim()))).T / degree
    nodes = grid[:, (compute_barycentric(refdom, grid) > -_LATTICE_ATOL).all(axis=0)]
    weights = get_lagrange_shapes(refdom, 1).evaluate_values(nodes).round(_LATTICE_DECIMALS)
    owners = [set(entity) for entity in list_local_entities(refdom)]
    owner = [owners.index(set(np.flatnonzero(w))) for w in weights.T]
    return Shapes(refdom, degree, nodes[:, np.lexsort([*weights, owner])])


def list_local_entities(refdom: Refdom) -> list[list[int]]:
    """The vertices of each vertex, edge and facet, and of the cell."""
    vertices = list(range(refdom.nnodes))
    facets = refdom.facets if refdom.dim() > 1 else []
    return [[v] for v in vertices] + (refdom.edges or []) + facets + [vertices]
