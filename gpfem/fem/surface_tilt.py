"""The change of a tangential gradient from the cells of an embedded mesh to the exact surface."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..meshes.geometry import Geometry
from .space import Space


@dataclass(frozen=True, eq=False)
class SurfaceTilt:
    """The tilt of the gradient of `values`, DOFs of `space`, on the `curved` cells.

    It is added once for each of the coefficients in `columns`, the weights of curved domains.
    """

    space: Space
    curved: Geometry
    values: np.ndarray
    columns: np.ndarray

    def build_rows(
        self, factors: np.ndarray, cells: np.ndarray, X: np.ndarray, width: int
    ) -> sp.csr_matrix:
        """For the weights `factors`, (components, gdim, size, n), on the gradient."""
        straight, curved = self.space.geometry[cells], self.curved[cells]
        nodes = straight.map_points(curved.shapes.nodes)
        inverse = straight.compute_inverse_jacobians(X)
        jacobian = np.einsum("dnc,inc->dic", straight.nodes, straight.shapes.evaluate_gradients(X))
        # A displacement along the surface is in the values already.
        along = np.einsum("dic,ijc,jnc->dnc", jacobian, inverse, curved.nodes - nodes)
        tilted = Geometry(curved.shapes, curved.nodes - along).compute_inverse_jacobians(X)
        local = self.space.gather_local(self.values, cells)
        slopes = np.einsum("isn,sfn->ifn", self.space.shapes.evaluate_gradients(X), local)
        changes = np.einsum("fjon,ijn,ifn->no", factors, tilted - inverse, slopes).reshape(-1, 1)
        count = len(self.columns)
        selection = sp.csr_matrix((np.ones(count), self.columns, [0, count]), (1, width))
        return sp.csr_matrix(changes) @ selection
