"""The fields of a basis, and their derivatives at quadrature points as sparse matrices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.element import DiscreteField, ElementGlobal, ElementHcurl, ElementHdiv

from ...fem.field import get_member_bases
from ...fem.tabulation import get_field_bases
from ...fem.types import Basis
from ...meshes.geometry import Geometry

# The Sobolev space that an element approximates.
L2, H1, H2, HDIV, HCURL = "L2", "H1", "H2", "H(div)", "H(curl)"


@dataclass(frozen=True, eq=False)
class FieldBasis:
    """One field's own `basis`, and the `indices` of its DOFs among those of all fields.

    With an `axis`, that coordinate is the radius of an axisymmetric problem.
    """

    basis: skfem.CellBasis
    indices: np.ndarray
    axis: int | None = None
    _matrices: dict[str, sp.csr_matrix] = field(default_factory=dict)

    @cached_property
    def kind(self) -> str:
        element = self.basis.elem
        if element.interior_dofs == self.basis.Nbfun:
            return L2
        element = element.elem if isinstance(element, skfem.ElementVector) else element
        kinds = {ElementHdiv: HDIV, ElementHcurl: HCURL, ElementGlobal: H2}
        return next((kind for base, kind in kinds.items() if isinstance(element, base)), H1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one value."""
        return self.basis.basis[0][0].shape[:-2]

    @property
    def is_vector(self) -> bool:
        return self.shape == (self.basis.mesh.dim(),)

    @property
    def has_nodal_dofs(self) -> bool:
        """Whether the field is continuous, and its DOFs other than bubbles are values."""
        stems = {name.rstrip("^0123456789") for name in self.basis.elem.dofnames}
        return self.kind == H1 and stems - {"NA"} == {"u"}

    @cached_property
    def points(self) -> np.ndarray:
        """The quadrature points, (dim, cells, q)."""
        return np.asarray(self.basis.global_coordinates())

    @cached_property
    def weights(self) -> np.ndarray:
        """The quadrature weights, (cells, q)."""
        return self.basis.dx * (1 if self.axis is None else self.points[self.axis])

    @cached_property
    def norms(self) -> np.ndarray:
        """The L2 norm of each shape function, (n,), or 1 if the quadrature misses it."""
        values = self.get_matrix("value")
        squares = values.power(2).T @ np.resize(abs(self.weights), values.shape[0])
        return np.sqrt(np.where(squares > 0, squares, 1))

    def get_matrix(self, derivative: str) -> sp.csr_matrix:
        """The map from the DOFs to a `derivative` at the points, with rows (component, cell, q)."""
        if derivative not in self._matrices:
            self._matrices[derivative] = build_point_matrix(
                self.basis, lambda u: self._evaluate_derivative(u, derivative)
            )
        return self._matrices[derivative]

    def compute_dof_locations(self, mesh: skfem.Mesh) -> np.ndarray:
        """The positions of the DOFs, (dim, n), on this `mesh` with the same cells."""
        out = np.full((mesh.dim(), self.basis.N), np.nan)
        X = self.basis.elem.doflocs.T
        out[:, self.basis.element_dofs] = Geometry.from_mesh(mesh).map_points(X)
        return out

    def _evaluate_derivative(self, u: DiscreteField, name: str) -> np.ndarray:
        if name == "value":
            return np.asarray(u)
        if name in ("curl", "hess") or (name == "div" and self.kind == HDIV):
            return getattr(u, name)
        if name == "laplacian":
            return np.trace(u.hess)
        if name.isdecimal():  # the sum of the derivatives along these axes
            return u.grad[[int(axis) for axis in name]].sum(axis=0)
        gradient = u.grad
        if self.axis is not None and self.is_vector:  # the hoop strain is a third direction
            gradient = np.pad(gradient, [(0, 1), (0, 1), (0, 0), (0, 0)])
            gradient[-1, -1] = u[self.axis] / self.points[self.axis]
        if name == "div":
            return np.trace(gradient)
        return (gradient + gradient.swapaxes(0, 1)) / 2 if name == "strain" else gradient


def split_fields(basis: Basis, axis: int | None = None) -> list[FieldBasis]:
    """The fields of a basis, of a composite one, or of a tuple of them."""
    indices, offset = [], 0
    for member in get_member_bases(basis):
        is_mixed = isinstance(member.elem, skfem.ElementComposite)
        groups = member.split_indices() if is_mixed else [np.arange(member.N)]
        indices += [offset + group for group in groups]
        offset += member.N
    return [FieldBasis(b, i, axis) for b, i in zip(get_field_bases(basis), indices, strict=True)]


def build_point_matrix(
    basis: skfem.AbstractBasis, evaluate: Callable[[DiscreteField], np.ndarray]
) -> sp.csr_matrix:
    """The map from the DOFs to ``evaluate(u)``, with rows (component, cell or facet, q)."""
    values = np.stack([evaluate(function[0]) for function in basis.basis], axis=-1)
    columns = np.broadcast_to(basis.element_dofs.T[:, None], values.shape).flatten()
    starts = np.arange(0, values.size + 1, basis.Nbfun)
    matrix = sp.csr_matrix((values.ravel(), columns, starts), (len(starts) - 1, basis.N))
    matrix.eliminate_zeros()
    return matrix
