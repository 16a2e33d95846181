"""A scikit-fem mesh whose cells are curved to any degree.

It has the class, vertices and groups of a straight mesh, so that a user's function selects the same
facets and DOFs on both. Only its mapping differs.
"""

from dataclasses import field, fields, make_dataclass
from functools import cache

import numpy as np
import skfem
from skfem.mapping import MappingManifold

from ..geometry import Geometry, invert_jacobians
from ..shapes import get_lagrange_shapes
from ..topology import ensure_topology


def curve_mesh(mesh: skfem.Mesh, geometry: Geometry) -> skfem.Mesh:
    """Return a copy of `mesh` whose cells are those of `geometry`."""
    curved = object.__new__(_get_curved_class(mesh.__class__))
    vars(curved).update(vars(ensure_topology(mesh)), affine=False, curved_geometry=geometry)
    return curved


@cache
def _get_curved_class(base: type[skfem.Mesh]) -> type[skfem.Mesh]:
    """A dataclass field survives `with_boundaries` and the like, which an attribute would not."""

    def get_mapping(mesh: skfem.Mesh) -> skfem.Mapping:
        if "curved_mapping" not in vars(mesh):
            geometry = mesh.curved_geometry
            if geometry is None or geometry.nodes.shape[-1] != mesh.nelements:
                raise NotImplementedError("A curved mesh cannot be refined or restricted.")
            kind = _CurvedManifoldMapping if geometry.is_embedded else _CurvedMapping
            mesh.curved_mapping = kind(mesh, mesh.elem(), mesh.bndelem)
        return mesh.curved_mapping

    def reduce_mesh(mesh: skfem.Mesh) -> tuple:
        straight = object.__new__(base)
        vars(straight).update({f.name: getattr(mesh, f.name) for f in fields(base)})
        return curve_mesh, (straight, mesh.curved_geometry)

    namespace = {"mapping": get_mapping, "__reduce__": reduce_mesh}
    extra = [("curved_geometry", object, field(default=None))]
    return make_dataclass(base.__name__, extra, bases=(base,), namespace=namespace, repr=False)


class _CurvedMapping(skfem.MappingIsoparametric):
    """scikit-fem's mapping interface. `X` is (dim, q), or (dim, cells, q) for points by cell."""

    _last: tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...]] | None = None

    def F(self, X: np.ndarray, tind: np.ndarray | None = None) -> np.ndarray:
        geometry = self._get_cells(tind)
        values = geometry.shapes.evaluate_values(X.reshape(len(X), -1))
        return _combine_nodes(geometry.nodes, values.reshape(-1, *X.shape[1:]))

    def invF(self, x: np.ndarray, tind: np.ndarray | None = None, **_: float) -> np.ndarray:
        cells = np.arange(self.mesh.nelements) if tind is None else np.asarray(tind)
        x = np.broadcast_to(x, (len(x), len(cells), x.shape[-1]))
        X = self._get_cells(np.repeat(cells, x.shape[-1])).invert_points(x.reshape(len(x), -1))
        return np.nan_to_num(X, nan=-1).reshape(-1, *x.shape[1:])

    def J(self, i: int, j: int, X: np.ndarray, tind: np.ndarray | None = None) -> np.ndarray:
        return self.DF(X, tind)[i, j]

    def DF(self, X: np.ndarray, tind: np.ndarray | None = None) -> np.ndarray:
        return self._compute_metric(X, tind)[0]

    def invDF(self, X: np.ndarray, tind: np.ndarray | None = None) -> np.ndarray:
        return self._compute_metric(X, tind)[1]

    def detDF(self, X: np.ndarray, tind: np.ndarray | None = None) -> np.ndarray:
        return self._compute_metric(X, tind)[2]

    def G(self, X: np.ndarray, find: np.ndarray | None = None) -> np.ndarray:
        cells, Y, _ = self._map_facets(X, find)
        return self.F(Y, cells)

    def detDG(self, X: np.ndarray, find: np.ndarray | None = None) -> np.ndarray:
        cells, Y, tangents = self._map_facets(X, find)
        if not tangents.shape[1]:
            return np.ones(Y.shape[1:])
        return invert_jacobians(np.einsum("ijcq,jkcq->ikcq", self.DF(Y, cells), tangents))[1]

    def _get_cells(self, tind: np.ndarray | None) -> Geometry:
        geometry = self.mesh.curved_geometry
        return geometry if tind is None else geometry[tind]

    def _compute_metric(self, X: np.ndarray, tind: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """The Jacobian, its inverse and its determinant. Each shape function asks for them."""
        last, cells = self._last, np.asarray(-1 if tind is None else tind)
        if last is None or not (np.array_equal(last[0], X) and np.array_equal(last[1], cells)):
            geometry = self._get_cells(tind)
            nodes = geometry.nodes - geometry.nodes[:, :1]
            gradients = geometry.shapes.evaluate_gradients(X.reshape(len(X), -1))
            J = np.stack([_combine_nodes(nodes, g.reshape(-1, *X.shape[1:])) for g in gradients], 1)
            with np.errstate(divide="ignore", invalid="ignore"):  # at a vertex of angle π
                self._last = last = X.copy(), cells, (J, *invert_jacobians(J))
        return last[2]

    def _map_facets(self, X: np.ndarray, find: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """A cell of each facet, the points `X` in it, (dim, n, q), and ∂/∂X, (dim, k, n, q)."""
        selection = slice(None) if find is None else find
        vertices, cells = self.mesh.facets[:, selection], self.mesh.f2t[0, selection]
        local = np.argmax(self.mesh.t[:, None, cells] == vertices, axis=0)
        corners = self.mesh.refdom.p[:, local]
        if len(vertices) == 1:
            Y = np.repeat(corners[:, 0, :, None], X.shape[-1], axis=2)
            return cells, Y, Y[:, None][:, :0]
        shapes = get_lagrange_shapes(self.mesh.brefdom, 1)
        Y = np.einsum("dvn,vq->dnq", corners, shapes.evaluate_values(X))
        return cells, Y, np.einsum("dvn,kvq->dknq", corners, shapes.evaluate_gradients(X))


class _CurvedManifoldMapping(_CurvedMapping, MappingManifold):
    """The same for a curve or a surface, whose forms also get ``w.n`` and ``w.t``."""


def _combine_nodes(nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`nodes` (gdim, n, cells) with `weights` (n, q) or (n, cells, q), as (gdim, cells, q)."""
    if weights.ndim == 2:
        return nodes.swapaxes(1, 2) @ weights
    return np.einsum("dnc,ncq->dcq", nodes, weights)
