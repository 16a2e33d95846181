"""The boundary of the user's mesh in smooth pieces, and their facets on a refined mesh."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.sparse.csgraph import connected_components

from ...meshes.refine import Refinement
from ...meshes.shapes import get_lagrange_shapes
from ...meshes.topology import ensure_topology
from ..identified.operator import label_groups
from .fields import FieldBasis

_MIN_SMOOTH_COSINE = np.cos(np.radians(35))  # a sharper bend between two facets is a corner
_FLAT_ATOL = 1e-9  # normals that differ by less are equal


@dataclass(frozen=True, eq=False)
class Boundary:
    """The `facets` on the boundary of `mesh`, with a unit normal of each, (dim, facets)."""

    mesh: skfem.Mesh
    facets: np.ndarray
    normals: np.ndarray

    @classmethod
    def from_mesh(cls, mesh: skfem.Mesh) -> Boundary:
        facets = ensure_topology(mesh).boundary_facets()
        if not len(facets):
            return cls(mesh, facets, np.zeros((mesh.dim(), 0)))
        normals = skfem.FacetBasis(mesh, mesh.elem(), facets=facets, intorder=2).normals
        return cls(mesh, facets, np.asarray(normals)[..., 0])

    def find_pieces(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each facet's piece, and a mask of the flat pieces. None spans two `labels` or names."""
        mesh, vertices = self.mesh, self.mesh.facets[:, self.facets]
        names = label_groups(mesh.boundaries, mesh.nfacets)[self.facets]
        regions = label_groups(mesh.subdomains, mesh.nelements)[mesh.f2t[0, self.facets]]
        starts = len(vertices) * np.arange(len(self.facets) + 1)
        shape = len(self.facets), mesh.nvertices
        incidence = sp.csr_matrix((np.ones(vertices.size), vertices.T.ravel(), starts), shape)
        i, j = (incidence @ incidence.T).nonzero()
        cosines = np.sum(self.normals[:, i] * self.normals[:, j], axis=0)
        keys = np.array([labels, names, regions])
        kept = (cosines > _MIN_SMOOTH_COSINE) & (keys[:, i] == keys[:, j]).all(axis=0)
        graph = sp.csr_matrix((kept[kept], (i[kept], j[kept])), (len(self.facets),) * 2)
        count, pieces = connected_components(graph, directed=False)
        is_bent = kept & (cosines < 1 - _FLAT_ATOL)
        return pieces, np.bincount(pieces[i[is_bent]], minlength=count) == 0

    def find_children(self, refinement: Refinement) -> tuple[np.ndarray, np.ndarray]:
        """The boundary facets of the refined mesh, and their parents' indices in `facets`."""
        mesh = ensure_topology(refinement.mesh)
        sides, cells = np.nonzero((mesh.f2t[1] < 0)[mesh.t2f])
        local = np.array(mesh.refdom.facets)
        centres = refinement.corners[:, local[sides].T, cells].mean(axis=1)
        weights = get_lagrange_shapes(mesh.refdom, 1).evaluate_values(centres)
        parents = self.mesh.t2f[
            weights[local].sum(axis=1).argmax(axis=0), refinement.parents[cells]
        ]
        return mesh.t2f[sides, cells], np.searchsorted(self.facets, parents)


def get_facet_dofs(field: FieldBasis, facets: np.ndarray) -> np.ndarray:
    """The DOFs of the `field` on the closure of each of the `facets`, (n, facets)."""
    basis, mesh = field.basis, field.basis.mesh
    parts = [np.zeros((0, len(facets)), int)]
    if basis.nodal_dofs.size:
        parts += list(basis.nodal_dofs[:, mesh.facets[:, facets]])
    if basis.edge_dofs.size:
        parts += list(basis.edge_dofs[:, mesh.f2e[:, facets]])
    if basis.facet_dofs.size:
        parts.append(basis.facet_dofs[:, facets])
    return np.vstack(parts)


def label_dofs(field: FieldBasis) -> np.ndarray:
    """For each DOF, (n,), a number for its name, such as "u^1" or "u_n"."""
    basis, labels = field.basis, np.zeros(field.basis.N, int)
    names = iter(np.unique(basis.elem.dofnames, return_inverse=True)[1])
    for rows in basis.nodal_dofs, basis.facet_dofs, basis.edge_dofs, basis.interior_dofs:
        for dofs in rows if rows.size else ():
            labels[dofs] = next(names, -1)
    return labels


def has_adjacent_vertices(field: FieldBasis, mask: np.ndarray) -> bool:
    """Whether the DOFs in the `mask` are anything but those of isolated vertices."""
    basis = field.basis
    if not basis.nodal_dofs.size:
        return bool(mask.any())
    at_vertices = mask[basis.nodal_dofs]
    counts = at_vertices.any(axis=0)[basis.mesh.t].sum(axis=0)
    return bool(at_vertices.sum() < mask.sum() or counts.max() > 1)
