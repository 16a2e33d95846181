"""Quadrature on a set of facets."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..meshes.shapes import compute_barycentric, get_lagrange_shapes, get_quadrature_rule
from .embedding import Embedding
from .space import Space

_ON_FACET_ATOL = 1e-13  # barycentric; refinement gives exact dyadic fractions


class Facets:
    """Side `sides[i]` of cell `cells[i]`, with a quadrature rule.

    Attributes
    ----------
    points
        The cell (facets * q,) and reference coordinates (dim, facets * q) of the rule's points.
    weights
        (facets * q,).
    area_vectors
        The weights times the outward normals there, (dim, facets * q).
    normals
        Outward, (dim, facets).
    """

    def __init__(self, space: Space, sides: np.ndarray, cells: np.ndarray) -> None:
        self.space, self.sides, self.cells = space, sides, cells
        self.nodes = space.get_facet_nodes(sides, cells)
        refdom, dim = space.mesh.refdom, space.mesh.dim()
        Y, W = get_quadrature_rule(refdom.brefdom, 2 * space.shapes.degree + 2)
        X = np.empty((dim, len(cells), len(W)))
        area = np.empty((space.mesh.gdim(), *X.shape[1:]))
        for side, vertices in enumerate(refdom.facets):
            corners, mask = refdom.p[:, vertices], sides == side
            weights = (
                get_lagrange_shapes(refdom.brefdom, 1).evaluate_values(Y)
                if dim > 1
                else np.ones((1, 1))
            )
            X[:, mask] = (corners @ weights)[:, None]
            inverse, det = space.geometry[cells[mask]].compute_metric(corners @ weights)
            # Nanson's formula: each reference normal is as long as its side is large.
            area[:, mask] = np.einsum("i,ijqc,qc->jcq", refdom.normals[side], inverse, det)
        self.points = np.repeat(cells, len(W)), X.reshape(dim, -1)
        self.weights = (np.linalg.norm(area, axis=0) * W).ravel()
        self.area_vectors = (area * W).reshape(len(area), -1)
        self.normals = area @ W / np.linalg.norm(area @ W, axis=0)
        self.owners = np.repeat(np.arange(len(cells)), len(W))

    @cached_property
    def values(self) -> sp.csr_matrix:
        """The map from nodal values to the rule's points."""
        return self.space.scalar.build_evaluation_matrix(*self.points)

    def assemble_mass(self, density: np.ndarray | float = 1.0) -> sp.csr_matrix:
        """∫ density u v between the nodes, with the density at the rule's points."""
        return (self.values.T @ sp.diags(density * self.weights) @ self.values).tocsr()

    def find_subfacets(self, embedding: Embedding) -> tuple[Facets, np.ndarray]:
        """The facets of V⁺ that make these up, and the one of these that each lies on."""
        space, parents = embedding.space, embedding.refinement.parents
        if space.mesh is self.space.mesh:
            return Facets(space, self.sides, self.cells), np.arange(len(self.cells))
        indices = np.full((len(space.shapes.steps), self.space.mesh.nelements), -1)
        indices[self.sides, self.cells] = np.arange(len(self.cells))
        sides, cells = np.nonzero(np.tile(indices.max(axis=0)[parents] >= 0, (len(indices), 1)))
        centres = space.shapes.nodes[:, space.shapes.on_facets].mean(axis=2)[:, sides]
        trial, X = embedding.map_to_trial(cells, centres)
        on = abs(compute_barycentric(space.mesh.refdom, X)) < _ON_FACET_ATOL
        owners = np.where(on, indices[:, trial], -1).max(axis=0)
        return Facets(space, sides[owners >= 0], cells[owners >= 0]), owners[owners >= 0]
