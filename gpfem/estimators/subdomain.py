"""Treat a basis on some cells of a mesh as a basis on the mesh of those cells."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import skfem

from ..errors import EstimationError
from ..fem.constraints import ConstraintMap
from ..fem.field import Field
from ..fem.system import System
from ..fem.tabulation import rebuild_basis
from ..fem.types import Basis, SystemFunction
from ..meshes.refine import extract_submesh
from ..problems.form import BASIS_MISMATCH_ERRORS
from .base import ErrorEstimate, EstimateWrapper


def is_on_subdomain(basis: Basis) -> bool:
    """Whether `basis` was built with ``elements=``, and leaves out cells."""
    return isinstance(basis, skfem.CellBasis) and basis.nelems < basis.mesh.nelements


def is_assembled_by(function: SystemFunction, basis: skfem.CellBasis, system: System) -> bool:
    """False if the function needs the cells outside its subdomain, or their numbers."""
    try:
        return system.find_difference(System.from_arguments(*function(basis))) is None
    except (*BASIS_MISMATCH_ERRORS, KeyError):
        return False


@dataclass(frozen=True, eq=False)
class Subdomain:
    """The `user_basis`, the same `basis` on the submesh, and the user's number of its `dofs`."""

    user_basis: skfem.CellBasis
    basis: skfem.CellBasis
    dofs: np.ndarray

    @classmethod
    def from_basis(cls, user_basis: skfem.CellBasis) -> Subdomain:
        cells = np.unique(user_basis.tind)
        basis = rebuild_basis(user_basis, extract_submesh(user_basis.mesh, cells)[0])
        dofs = np.zeros(basis.N, int)
        dofs[basis.element_dofs] = user_basis.dofs.element_dofs[:, cells]
        return cls(user_basis, basis, dofs)

    def restrict_constraints(self, constraints: ConstraintMap) -> ConstraintMap:
        """The same unknowns, by their DOFs on the submesh."""
        indices = np.full(constraints.dof_count, -1)
        indices[self.dofs] = np.arange(len(self.dofs))
        if np.any(indices[constraints.free_dofs] < 0):
            raise EstimationError(
                "The system has unknowns outside the cells of basis=. If it is the sum of parts "
                "that were assembled on several subdomains, pass a Basis on the whole mesh."
            )
        return replace(
            constraints, dof_count=len(self.dofs), free_dofs=indices[constraints.free_dofs]
        )

    def extend_estimate(self, inner: ErrorEstimate) -> ErrorEstimate:
        """The estimate for the user's DOFs. Those outside the subdomain have no error."""
        return _SubdomainEstimate(inner, self)


@dataclass(frozen=True, eq=False)
class _SubdomainEstimate(EstimateWrapper):
    subdomain: Subdomain

    @cached_property
    def field(self) -> Field:
        field, basis = self.inner.field, self.subdomain.user_basis
        extension = sp.eye(basis.N, format="csc")[:, self.subdomain.dofs].tocsr()
        return replace(field, basis=basis, restriction=extension @ field.restriction)
