"""A reference mapping that can be inverted on cells that are small or far from the origin."""

import numpy as np
from skfem import MappingIsoparametric, Mesh
from skfem.mapping import MappingManifold

# Rounding error of a mapped point, relative to its largest coordinate: a sum over up to 27 nodes.
_COORDINATE_RTOL = 100 * np.finfo(float).eps
# Reference coordinate of a point inside every reference cell, where the Jacobian is sampled.
_INTERIOR_COORDINATE = 0.25


def attach_mapping(mesh: Mesh) -> Mesh:
    """Make ``FacetBasis`` converge on a non-affine or embedded `mesh`, and return `mesh`."""
    if mesh.gdim() > mesh.dim():
        mesh._cached_mapping = _ManifoldMapping(mesh, mesh.elem(), mesh.bndelem)
    elif not mesh.affine:
        mesh._cached_mapping = _IsoparametricMapping(mesh, mesh.elem(), mesh.bndelem)
    return mesh


class _IsoparametricMapping(MappingIsoparametric):
    """scikit-fem's mapping, with Newton's tolerance no tighter than the points' rounding error."""

    def invF(
        self,
        x: np.ndarray,
        tind: np.ndarray | None = None,
        newton_max_iters: int = 50,
        newton_tol: float = 1e-12,
    ) -> np.ndarray:
        inverse = self.invDF(np.full((self.dim, 1), _INTERIOR_COORDINATE), tind)
        scale = np.abs(inverse).max(axis=(0, 1, 3)) * np.abs(x).max(axis=(0, 2))
        return super().invF(x, tind, newton_max_iters, newton_tol + _COORDINATE_RTOL * scale)


class _ManifoldMapping(_IsoparametricMapping, MappingManifold):
    """The same tolerance, for a curve or a surface in a space of higher dimension."""
