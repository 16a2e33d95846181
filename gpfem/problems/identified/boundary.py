"""Smooth pieces of the boundary and of material interfaces."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from ...fem.facets import Facets
from ...fem.space import Space
from .patches import Patches, build_incidence_matrix, fit_local_polynomials

_MIN_SMOOTH_COSINE = np.cos(np.radians(35))  # a sharper bend between two facets is a corner
_JUMP_RTOL = 0.02  # of the sum of two neighbours' Robin coefficients; a larger difference is a jump


class SmoothPieces(Patches):
    """Facets joined into smooth pieces, within one of the `labels` and where `h` does not jump.

    Differences in `h` up to its `noise` are no jumps.
    """

    def __init__(
        self, facets: Facets, labels: np.ndarray, h: np.ndarray | None = None, noise: float = 0
    ) -> None:
        self.facets, members = facets, build_incidence_matrix(facets.nodes, facets.space.size)
        i, j = (members.T @ members).nonzero()
        smooth = np.sum(facets.normals[:, i] * facets.normals[:, j], axis=0) > _MIN_SMOOTH_COSINE
        keep = smooth & (labels[i] == labels[j])
        if h is not None:
            keep &= abs(h[i] - h[j]) <= _JUMP_RTOL * abs(h[i] + h[j]) + noise
        graph = sp.csr_matrix((keep[keep], (i[keep], j[keep])), (len(facets.cells),) * 2)
        super().__init__(facets.space, facets.nodes, connected_components(graph, False)[1])

    @classmethod
    def find_interfaces(cls, space: Space, regions: np.ndarray) -> SmoothPieces:
        """The interfaces between the `regions` of the cells."""
        cell_regions, other = regions, regions[space.mesh.f2t[:, space.mesh.t2f]].min(axis=0)
        sides, cells = np.nonzero((cell_regions > other) & (space.mesh.f2t[1, space.mesh.t2f] >= 0))
        return cls(
            Facets(space, sides, cells), cell_regions[cells] * len(regions) + other[sides, cells]
        )

    @cached_property
    def normals(self) -> np.ndarray:
        """At the copies, (dim, copies)."""
        normals = (build_incidence_matrix(self.cells, len(self.nodes)) @ self.facets.normals.T).T
        return normals / np.linalg.norm(normals, axis=0)

    def fit_jets(self, values: np.ndarray) -> np.ndarray:
        """Fit a polynomial around each copy: its misfit and gradient there, (1 + dim, copies)."""
        near, rows, weights = self._stencils
        differences = weights * (values[near.indices] - values[rows])
        return np.add.reduceat(differences, near.indptr[:-1], axis=1)

    @cached_property
    def _stencils(self) -> tuple[sp.csr_matrix, np.ndarray, np.ndarray]:
        near = self.build_neighbourhoods(np.arange(len(self.nodes)), 2)
        rows = np.repeat(np.arange(len(self.nodes)), near.getnnz(axis=1))
        offsets, normals = self.compute_offsets(rows, near.indices), self.normals[:, rows]
        offsets -= normals * np.sum(normals * offsets, axis=0)
        return (
            near,
            rows,
            fit_local_polynomials(near, offsets, self.space.shapes.degree + 1, with_gradients=True),
        )

    def build_evaluation_matrix(self, facets: np.ndarray, X: np.ndarray) -> sp.csr_matrix:
        """The map from the copies to points on these facets, at `X` in their cells."""
        shapes = self._evaluate_shapes(facets, X)
        starts = len(shapes) * np.arange(len(facets) + 1)
        entries = (shapes.T.ravel(), self.cells[:, facets].T.ravel(), starts)
        return sp.csr_matrix(entries, (len(facets), len(self.nodes)))

    def compute_curvature_correction(
        self, gradients: np.ndarray, facets: np.ndarray, X: np.ndarray
    ) -> np.ndarray:
        """What `evaluation` misses of a field with these gradients (dim, copies).

        Σ φᵢ(x) ∇f(xᵢ)·(x - xᵢ) / (degree + 1) is exact for polynomials of one degree more.
        """
        shapes, copies = self._evaluate_shapes(facets, X), self.cells[:, facets]
        nodes = self.compute_offsets(copies[:1], copies)
        steps = np.einsum("dnk,nk->dk", nodes, shapes)[:, None] - nodes
        total = np.einsum("nk,dnk,dnk->k", shapes, gradients[:, copies], steps)
        return total / (self.space.shapes.degree + 1)

    def _evaluate_shapes(self, facets: np.ndarray, X: np.ndarray) -> np.ndarray:
        shapes = self.space.shapes
        return shapes.evaluate_values(X)[
            shapes.on_facets[self.facets.sides[facets]].T, np.arange(len(facets))
        ]
