"""Refinement of the mesh, for models that must know where each finer mesh lies in the user's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import skfem

from ..errors import EstimationError
from ..fem.curved import CurvedDomain
from ..fem.field import get_member_bases
from ..fem.system import System
from ..fem.tabulation import find_common_shapes, rebuild_basis
from ..fem.types import Basis
from ..linalg.memo import compute_digest
from ..linalg.solvers import LinearSolver, create_solver
from ..meshes.refine import Refinement
from ..problems.base import USE_FUNCTIONAL, Problem, UnconstrainedSystem
from .base import ErrorEstimate
from .geometry import add_geometry_error
from .h_refinement.convergence import refine_until_converged
from .h_refinement.estimate import HRefinementEstimate
from .h_refinement.levels import MeshLevel


class TrackingModel(Protocol):
    """A problem that is carried from mesh to mesh."""

    def solve_level(self, coarse: MeshLevel, step: Refinement) -> MeshLevel:
        """Solve on a refinement of a level that was solved before, or of the user's."""

    def assemble_on_basis(self, basis: Basis) -> System:
        """Assemble on a curved copy of the mesh of such a level."""

    def assemble_all_rows(self, basis: Basis) -> UnconstrainedSystem:
        """The same, on any of these meshes, with the rows of the constrained DOFs."""


@dataclass(frozen=True, eq=False)
class _TrackedEstimate(HRefinementEstimate):
    model: TrackingModel  # type: ignore[assignment]

    def estimate_next_level(self) -> _TrackedEstimate:
        fine, system = self.levels.whole.fine, self.levels.whole.fine.get_system()
        solver = create_solver(system.A, fine.mesh.dim())
        problem = Problem(self.problem.basis, fine.space, system, solver, fine.u)
        levels = refine_until_converged(fine, self.model.solve_level)
        return _TrackedEstimate(levels, self._user_pair, problem, self.model)


def estimate_by_tracking(
    basis: Basis,
    model: TrackingModel,
    system: System,
    solver: LinearSolver,
    u: np.ndarray,
    domain: CurvedDomain | None,
) -> ErrorEstimate:
    """Estimate the error of the solution `u` of `system` by solving `model` on finer meshes."""
    level = MeshLevel.from_system(basis, find_common_shapes(basis), system, solver, u)
    problem = Problem(basis, level.space, system, solver, u)
    levels = refine_until_converged(level, model.solve_level)
    return add_geometry_error(_TrackedEstimate(levels, None, problem, model), domain)


def compute_mesh_key(mesh: skfem.Mesh) -> bytes:
    """A digest of the cells and their vertices' order; a curved copy of `mesh` has the same."""
    return compute_digest(mesh.t)


@dataclass(frozen=True, eq=False)
class AssemblingModel:
    """A `TrackingModel`. It assembles on a basis, given its mesh as a refinement of the user's."""

    assemble_system: Callable[[Basis, Refinement], System]
    assemble_unconstrained: Callable[[Basis, Refinement], UnconstrainedSystem] | None = None
    _refinements: dict[bytes, Refinement] = field(default_factory=dict)

    def solve_level(self, coarse: MeshLevel, step: Refinement) -> MeshLevel:
        path = self._refinements.get(compute_mesh_key(coarse.mesh))
        self._refinements[compute_mesh_key(step.mesh)] = path.then(step) if path else step
        basis = rebuild_basis(coarse.basis, step.mesh)
        system = self.assemble_on_basis(basis)
        solver = create_solver(system.A, step.mesh.dim())
        return MeshLevel.from_system(basis, coarse.shapes, system, solver)

    def assemble_on_basis(self, basis: Basis) -> System:
        key = compute_mesh_key(get_member_bases(basis)[0].mesh)
        return self.assemble_system(basis, self._refinements[key])

    def assemble_all_rows(self, basis: Basis) -> UnconstrainedSystem:
        if self.assemble_unconstrained is None:
            raise EstimationError(f"Multipoint constraints share the reaction. {USE_FUNCTIONAL}")
        refinement = self._refinements.get(compute_mesh_key(basis.mesh))
        return self.assemble_unconstrained(basis, refinement or Refinement.identity(basis.mesh))
