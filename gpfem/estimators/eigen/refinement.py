"""Eigenpairs of any element, from finer meshes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...errors import EstimationError
from ...fem.curved import CurvedDomain
from ...fem.field import count_dofs, get_member_bases
from ...fem.system import System
from ...fem.tabulation import find_common_shapes, rebuild_basis
from ...fem.types import Basis
from ...linalg.memo import RecentCache, compute_digest
from ...linalg.solvers import LinearSolver, create_solver
from ...meshes.geometry import Geometry
from ...meshes.refine import Refinement, refine
from ...problems.base import UnconstrainedSystem
from ..base import ErrorEstimate
from ..geometry import build_solution_mesh
from ..h_refinement.convergence import compute_size_limit
from ..h_refinement.levels import LevelPair, MeshLevel
from ..tracking import compute_mesh_key, estimate_by_tracking
from .level import Continuation, EigenLevel
from .models import CACHED_LEVELS, LevelRecord
from .pencil import Eigenproblem, Pencil

# Of the last change. It makes the estimate 0.75 times the error at first order, 1.1 times at second
# order, and at most 1.5 times at any higher one.
_REMAINDER = 0.5
_SPLITTING = 0.5  # of the last change, at most, that a double eigenvalue's splitting still has
# By dimension, for the meshes that resolve a cluster; a larger factorisation takes minutes.
_MAX_CLUSTER_UNKNOWNS = {1: 1e4, 2: 2e5, 3: 6e4}

# Assembles on a basis whose mesh is, or is a curved copy of, that refinement of the user's.
type PencilAssembler = Callable[[Basis, Refinement], Pencil]


class _SolvedMesh(NamedTuple):
    """The eigenpairs on one `refinement` of the user's mesh, and the `start` that they continue."""

    basis: Basis
    refinement: Refinement
    start: Continuation
    level: EigenLevel
    solver: LinearSolver


@dataclass(frozen=True, eq=False)
class RefiningEstimator:
    """A `ModeEstimator` that solves the `problem` again on finer meshes."""

    problem: Eigenproblem
    assemble_pencil: PencilAssembler
    domain: CurvedDomain | None
    cache: RecentCache[_SolvedMesh] = field(default_factory=lambda: RecentCache(CACHED_LEVELS))

    def replace_problem(self, problem: Eigenproblem) -> RefiningEstimator:
        return RefiningEstimator(problem, self.assemble_pencil, self.domain)

    def solve_first_level(self, is_for_values: bool) -> EigenLevel:
        start = self._build_user_level()
        return self.solve_refined(start, None, refine(start.mesh)).level

    def iterate_levels(self) -> Iterator[EigenLevel]:
        coarse, solved, dim = self._build_user_level(), None, self.problem.dim
        while True:
            solved = self.solve_refined(coarse, solved, refine(coarse.mesh))
            if self.domain:
                mesh = build_solution_mesh(solved.basis, self.domain, solved.refinement)
                yield self.solve_curved(solved, rebuild_basis(solved.basis, mesh)).level
            else:
                yield solved.level
            if 2**dim * count_dofs(solved.basis) > _MAX_CLUSTER_UNKNOWNS[dim]:
                return
            system = solved.level.system
            coarse = MeshLevel.from_system(
                solved.basis, coarse.shapes, system, solved.solver, system.x
            )

    def estimate_combination(
        self, coefficients: np.ndarray, is_for_values: bool
    ) -> tuple[ErrorEstimate, list[LevelRecord]]:
        problem, model = self.problem, _SourceModel(self, coefficients)
        system, u = problem.build_source_system(coefficients)
        estimate = estimate_by_tracking(
            problem.basis, model, system, problem.solver, u, self.domain
        )
        return estimate, model.records

    def solve_refined(
        self, coarse: MeshLevel, parent: _SolvedMesh | None, step: Refinement
    ) -> _SolvedMesh:
        """Follow the eigenpairs of the `coarse` level, which without a `parent` is the user's."""

        def compute_entry() -> _SolvedMesh:
            basis = rebuild_basis(coarse.basis, step.mesh)
            refinement = parent.refinement.then(step) if parent else step
            pencil = self.assemble_pencil(basis, refinement)
            zeros = np.zeros(pencil.constraints.dof_count)
            fine = MeshLevel(basis, coarse.shapes, zeros, zeros, pencil.constraints.dirichlet_mask)
            if parent:
                start = parent.level.build_continuation(parent.start.modes)
            else:
                start = Continuation.from_problem(self.problem)
            start = start.prolong_vectors(LevelPair(coarse, fine, step).prolongation)
            return self._solve_pencil(basis, refinement, start, pencil)

        key = compute_mesh_key(coarse.mesh), compute_digest(step.mesh.t, step.mesh.p)
        return self.cache.get_entry(key, compute_entry)

    def solve_curved(self, straight: _SolvedMesh, basis: Basis) -> _SolvedMesh:
        """Solve again with the `basis` on a curved copy of the mesh."""

        def compute_entry() -> _SolvedMesh:
            pencil = self.assemble_pencil(basis, straight.refinement)
            return self._solve_pencil(basis, straight.refinement, straight.start, pencil)

        key = compute_digest(Geometry.from_mesh(get_member_bases(basis)[0].mesh).nodes)
        return self.cache.get_entry(key, compute_entry)

    def _build_user_level(self) -> MeshLevel:
        problem, system = self.problem, self.problem.system
        shapes = find_common_shapes(problem.basis)
        level = MeshLevel.from_system(problem.basis, shapes, system, problem.solver, system.x)
        compute_size_limit(level)
        return level

    def _solve_pencil(
        self, basis: Basis, refinement: Refinement, start: Continuation, pencil: Pencil
    ) -> _SolvedMesh:
        system = pencil.build_shifted_system(self.problem.shift)
        solver = create_solver(system.A, refinement.mesh.dim())
        level = EigenLevel.from_continuation(
            self.problem, system, pencil.M, start, solver.solve, _SPLITTING
        )
        return _SolvedMesh(basis, refinement, start, level, solver)


@dataclass(frozen=True, eq=False)
class _SourceModel:
    """The `TrackingModel` whose solution is a combination of the exact modes."""

    estimator: RefiningEstimator
    coefficients: np.ndarray
    records: list[LevelRecord] = field(default_factory=list)
    _solved: dict[bytes, _SolvedMesh] = field(default_factory=dict)

    def solve_level(self, coarse: MeshLevel, step: Refinement) -> MeshLevel:
        parent = self._solved.get(compute_mesh_key(coarse.mesh))
        solved = self.estimator.solve_refined(coarse, parent, step)
        self._solved[compute_mesh_key(step.mesh)] = solved
        system = self._record_level(solved, is_curved=False, is_repeated=parent is not None)
        basis = rebuild_basis(coarse.basis, step.mesh)  # the cached one has an equal, other mesh
        return MeshLevel.from_system(basis, coarse.shapes, system, solved.solver)

    def assemble_on_basis(self, basis: Basis) -> System:
        straight = self._solved[compute_mesh_key(get_member_bases(basis)[0].mesh)]
        return self._record_level(self.estimator.solve_curved(straight, basis), is_curved=True)

    def assemble_all_rows(self, basis: Basis) -> UnconstrainedSystem:
        raise EstimationError("A mode has no reactions. Use functional() with the boundary flux.")

    def _record_level(
        self, solved: _SolvedMesh, is_curved: bool, is_repeated: bool = False
    ) -> System:
        level, key = solved.level, compute_mesh_key(solved.refinement.mesh)
        remainder = _REMAINDER * np.nan_to_num(level.values - level.previous_values[level.matches])
        # After several rounds, the remainder need not have the sign of the last change.
        uncertainty = is_repeated * remainder
        self.records.append(LevelRecord.from_level(level, key, is_curved, remainder, uncertainty))
        return level.build_source_system(self.coefficients)
