"""A Lagrange element of any degree that does not depend on the order of a cell's vertices."""

import numpy as np
import skfem
from skfem.element import DiscreteField, ElementH1
from skfem.refdom import Refdom

from ..errors import EstimationError
from ..meshes.geometry import is_curved_copy
from ..meshes.shapes import get_lagrange_shapes, list_local_entities


class ElementLagrange(ElementH1):
    """The continuous element of `degree` on the reference cell `refdom`.

    scikit-fem numbers the DOFs of an edge or face in each cell's own order, so two cells can
    disagree about them. Here they follow the global numbers of the vertices.

    An element that `is_curved` refuses a straight mesh, which a function would take from its
    closure instead of its argument.
    """

    def __init__(self, refdom: Refdom, degree: int, is_curved: bool = False) -> None:
        self._is_curved = is_curved
        self.refdom, self.shapes = refdom, get_lagrange_shapes(refdom, degree)
        self.maxdeg = degree * (1 if refdom.nnodes == refdom.dim() + 1 else refdom.dim())
        self.doflocs = self.shapes.nodes.T
        self._weights = np.rint(
            get_lagrange_shapes(refdom, 1).evaluate_values(self.shapes.nodes) * degree**3
        )
        owners = [set(np.flatnonzero(w)) for w in self._weights.T]
        self._members = [
            (vertices, np.flatnonzero([owner == set(vertices) for owner in owners]))
            for vertices in list_local_entities(refdom)
        ]
        counts = [len(members) for _, members in self._members]
        self.nodal_dofs, self.interior_dofs = 1, counts[-1]
        self.edge_dofs = counts[refdom.nnodes] if refdom.dim() == 3 else 0
        self.facet_dofs = counts[-2] if refdom.dim() > 1 else 0
        self.dofnames = ["u"] * (1 + self.edge_dofs + self.facet_dofs + self.interior_dofs)
        self._shared = [entity for entity in self._members[:-1] if len(entity[1]) > 1]

    def order_dofs_by_node(self, element_dofs: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Reorder scikit-fem's `element_dofs` so that row i holds the DOF at reference node i."""
        out = element_dofs.copy()
        for vertices, members in self._shared:
            nodes = self._find_reference_nodes(vertices, members, t)
            np.put_along_axis(out, nodes, element_dofs[members], axis=0)
        return out

    def _find_reference_nodes(
        self, vertices: list[int], members: np.ndarray, t: np.ndarray
    ) -> np.ndarray:
        """The reference node of each DOF of one edge or face, (len(members), cells)."""
        ranks = (t[vertices][:, None] > t[vertices]).sum(axis=1)
        keys = self._weights[vertices][:, members].T @ (self.shapes.degree**3 + 1.0) ** ranks
        return members[np.argsort(keys, axis=0)]

    def lbasis(self, X: np.ndarray, i: int) -> tuple[np.ndarray, np.ndarray]:
        one = type(self.shapes)(self.refdom, self.shapes.degree, self.shapes.nodes[:, [i]])
        flat = X.reshape(len(X), -1)
        return one.evaluate_values(flat).reshape(X.shape[1:]), one.evaluate_gradients(flat).reshape(
            X.shape
        )

    def gbasis(
        self, mapping: skfem.Mapping, X: np.ndarray, i: int, tind: np.ndarray | None = None
    ) -> tuple[DiscreteField]:
        if self._is_curved and not is_curved_copy(mapping.mesh):
            raise EstimationError(
                "A basis was built on the original mesh, so it misses the curved boundary. Build "
                "it on basis.mesh, or pass geometry='mesh' if the straight cells are the domain."
            )
        t = mapping.mesh.t if tind is None else mapping.mesh.t[:, tind]
        shape = (t.shape[1], X.shape[-1])
        value, gradient = (a[..., None, :] if X.ndim == 2 else a for a in self.lbasis(X, i))
        for vertices, members in self._shared:
            if i in members:
                nodes = self._find_reference_nodes(vertices, members, t)[i - members[0], :, None]
                for other in np.unique(nodes[nodes != i]):
                    phi, dphi = self.lbasis(X, other)
                    value = np.where(nodes == other, phi, value)
                    gradient = np.where(
                        nodes == other, dphi[:, None] if X.ndim == 2 else dphi, gradient
                    )
        # An affine map has one Jacobian a cell; asking for it at every point is most of the cost.
        inverse = mapping.invDF(X[..., :1] if mapping.mesh.affine else X, tind)
        grad = map_gradients(inverse, gradient)
        return (DiscreteField(value=np.broadcast_to(value, shape), grad=grad),)


def map_gradients(inverse: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """From reference `gradients` (dim, ..., cells, q) to physical ones, (gdim, ..., cells, q).

    `inverse` is ∂X/∂x, (dim, gdim, cells, q). Its q and the cells of `gradients` may be 1.
    """
    if inverse.shape[-1] > 1 or gradients.shape[-2] > 1:
        return np.einsum("ijcq,i...cq->j...cq", inverse, gradients, order="C")
    rows = np.moveaxis(inverse[..., 0], 0, -1)
    rows = np.expand_dims(rows, tuple(range(1, gradients.ndim - 2)))
    return rows @ np.moveaxis(gradients[..., 0, :], 0, -2)
