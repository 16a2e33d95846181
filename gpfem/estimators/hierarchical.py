"""Treat scikit-fem's hierarchical elements as the Lagrange elements that span the same space."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.assembly import Dofs

from ..fem.constraints import ConstraintMap
from ..fem.element import ElementLagrange
from ..fem.field import Field
from ..fem.space import Space
from ..fem.system import System
from ..fem.tabulation import tabulate_fields
from ..fem.types import Basis
from ..linalg.solvers import create_solver
from ..meshes.geometry import Geometry
from ..meshes.topology import ensure_topology, find_first_occurrences
from ..problems.base import Problem
from ..problems.identified import UnrecognisedError
from .base import EstimateWrapper

_ELEMENTS = skfem.ElementLinePp, skfem.ElementTriP, skfem.ElementQuadP, skfem.ElementTetP
_ZERO_ATOL = 1e-12  # entries of a change of basis are of order one; smaller ones are rounded zeros


def is_hierarchical(basis: Basis) -> bool:
    """Whether `basis` has such an element, scalar or vector, on the whole of its mesh."""
    element = getattr(basis, "elem", None)
    element = element.elem if isinstance(element, skfem.ElementVector) else element
    is_whole = isinstance(basis, skfem.CellBasis) and basis.nelems == basis.mesh.nelements
    return is_whole and type(element) in _ELEMENTS


def convert_to_nodal(basis: Basis, system: System, u: np.ndarray) -> tuple[Problem, sp.csr_matrix]:
    """The same problem in nodal values, and the map from those to the DOFs of `basis`."""
    mesh, is_vector = ensure_topology(basis.mesh), isinstance(basis.elem, skfem.ElementVector)
    scalar = basis.with_element(basis.elem.elem) if is_vector else basis
    degree = scalar.elem.facet_dofs + 1 if mesh.dim() == 2 else scalar.elem.maxdeg
    element = ElementLagrange(mesh.refdom, degree)
    cells = element.order_dofs_by_node(Dofs(mesh, element).element_dofs, mesh.t)
    components = basis.elem.dim if is_vector else None
    space = Space(mesh, Geometry.from_mesh(mesh), element.shapes, cells, components)

    table = tabulate_fields(scalar, element.shapes)[0]
    values, identity = table.values[:, :, 0], sp.eye(space.component_count)
    to_nodal = sp.kron(_assemble_transfer(values, cells.T, table.dofs), identity, "csr")
    to_dofs = sp.kron(
        _assemble_transfer(np.linalg.inv(values), table.dofs, cells.T), identity, "csr"
    )

    constraints = ConstraintMap.from_dirichlet_mask(abs(to_nodal) @ ~system.dirichlet_mask == 0)
    if len(constraints.free_dofs) != len(system.b):
        raise UnrecognisedError("its constrained DOFs are not all those of some facets or vertices")
    T = system.constraints.reduce_matrix(to_dofs, constraints)
    x = np.where(constraints.dirichlet_mask, to_nodal @ system.x, 0)
    A = sp.csr_matrix(T.T @ system.A @ T)
    nodal = System(A, T.T @ system.compute_residual(to_dofs @ x), x, constraints)
    return Problem(basis, space, nodal, create_solver(A, mesh.dim()), to_nodal @ u), to_dofs


@dataclass(frozen=True, eq=False)
class HierarchicalEstimate(EstimateWrapper):
    """The estimate for the nodal problem, with `to_dofs` from `convert_to_nodal`."""

    to_dofs: sp.csr_matrix

    @cached_property
    def field(self) -> Field:
        return replace(self.inner.field, restriction=self.to_dofs @ self.inner.field.restriction)


def _assemble_transfer(local: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> sp.csr_matrix:
    """A square matrix from `local` ones (cells, n, n) that agree on their shared rows."""
    size, n = rows.max() + 1, rows.shape[1]
    first = find_first_occurrences(rows.ravel(), size)
    values = local.reshape(-1, n)[first]
    values[abs(values) < _ZERO_ATOL] = 0
    matrix = sp.csr_matrix((values.ravel(), columns[first // n].ravel(), n * np.arange(size + 1)))
    matrix.eliminate_zeros()
    return matrix
