"""Estimate the error of a linear problem by assembling and solving it on finer meshes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ...errors import EstimationError
from ...fem.constraints import ConstraintMap
from ...fem.system import System
from ...fem.tabulation import find_common_shapes, rebuild_basis
from ...fem.types import Basis, PointFunction, SystemFunction
from ...linalg.precision import TINY
from ...linalg.solvers import LinearSolver, create_solver
from ...meshes.refine import Refinement
from ...mwr.galerkin import GalerkinProjection
from ...problems.base import Problem
from ...problems.form import FormModel
from ..base import EnrichedOperator
from .convergence import ConvergedLevels, refine_until_converged
from .levels import MeshLevel
from .two_mesh import REMAINING_FRACTION, TwoMeshEstimate

_NESTING_RTOL = 1e-6  # relative interpolation error below which two spaces count as nested


def estimate_by_refinement(
    basis: Basis, function: SystemFunction, system: System, solver: LinearSolver, u: np.ndarray
) -> HRefinementEstimate:
    """Estimate the error of the solution `u` by calling `function` on finer meshes."""
    level = MeshLevel.from_system(basis, find_common_shapes(basis), system, solver, u)
    problem = Problem(basis, level.space, system, solver, u)
    model = FormModel(function, problem)
    return HRefinementEstimate(_solve_on_finer_meshes(level, model), None, problem, model)


@dataclass(frozen=True, eq=False)
class HRefinementEstimate(TwoMeshEstimate):
    """An `ErrorEstimate` of the `problem`, whose `model` was solved on each of the `levels`."""

    problem: Problem
    model: FormModel

    @property
    def operator(self) -> EnrichedOperator:
        return self

    def estimate_next_level(self) -> HRefinementEstimate:
        fine, model = self.levels.whole.fine, self.model.prepare_next_level()
        solver = create_solver(fine.get_system().A, fine.mesh.dim())
        problem = Problem(self.problem.basis, fine.space, fine.get_system(), solver, fine.u)
        levels = _solve_on_finer_meshes(fine, model)
        return HRefinementEstimate(levels, self._user_pair, problem, model)

    def compute_energies(self, estimates: np.ndarray, noise: np.ndarray) -> np.ndarray:
        self._check_nested()
        fine = self.levels.whole.fine
        A, constraints = fine.get_system().A, fine.get_system().constraints
        estimate_terms, noise_terms = (
            (c.conj() * (A @ c)).real.sum(axis=1)
            for c in (self._summation @ estimates, self._summation @ noise)
        )
        # Noise as large as what u⁺ misses can have far more energy than that, above all in H(curl).
        change = constraints.reduce_vector(self._last_change)
        remaining = REMAINING_FRACTION * abs(np.vdot(change, A @ change))
        noise_terms *= min(1, remaining / max(abs(noise_terms.sum()), TINY))
        terms = constraints.expand_vector(estimate_terms + noise_terms)
        weights = (abs(terms) / fine.dof_valences)[fine.tables[0].dofs]
        weights = np.bincount(self.field.refinement.parents, weights.sum(axis=1))
        return abs(terms.sum()) * weights / max(weights.sum(), TINY)

    def compute_adjoint_residual(self, weights: np.ndarray) -> np.ndarray:
        trial, size = self.problem.system.constraints, len(self.prolonged_solution)
        tests = trial.reduce_vector(self._prolongation.T.tocsr()) @ self._summation.T
        equations = tests @ self.levels.whole.fine.get_system().A @ self._summation
        transfers = self._prolongation, self._restriction
        constraints = trial, ConstraintMap(size, np.arange(size))
        projection = GalerkinProjection(*transfers, equations, self.problem.solver, *constraints)
        return projection.compute_adjoint_residual(weights)

    def interpolate_function(self, function: PointFunction) -> None:
        return None

    @cached_property
    def _summation(self) -> sp.csr_matrix:
        """From the two functions to the fine mesh's unknowns of their sum."""
        pair = self.levels.whole
        both = sp.hstack([sp.eye(len(pair.fine.u)), pair.prolongation], "csr")
        return pair.fine.get_system().constraints.reduce_vector(both)

    def _check_nested(self) -> None:
        pair, probe = self.levels.whole, np.random.default_rng(0).normal(size=len(self.problem.u))
        expected = pair.coarse_tables[0].evaluate_field(probe)
        error = abs(pair.fine.tables[0].evaluate_field(pair.prolongation @ probe) - expected).max()
        if len(pair.fine.tables) > 1 or error > _NESTING_RTOL * abs(expected).max():
            raise EstimationError(
                "There is no energy norm for a mixed problem, or for an element whose spaces are "
                "not nested, as with Crouzeix-Raviart or Morley. Use 'L2' or 'H1'."
            )


def _solve_on_finer_meshes(start: MeshLevel, model: FormModel) -> ConvergedLevels:
    def solve_level(coarse: MeshLevel, step: Refinement) -> MeshLevel:
        basis = rebuild_basis(coarse.basis, step.mesh)
        system = model.assemble_on_basis(basis)
        solver = create_solver(system.A, step.mesh.dim())
        return MeshLevel.from_system(basis, coarse.shapes, system, solver)

    return refine_until_converged(start, solve_level)
