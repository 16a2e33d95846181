"""Eigenpairs of Lagrange elements, from a space of one degree more."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from ...errors import EstimationError
from ...fem.curved import CurvedDomain
from ...fem.embedding import Embedding
from ...fem.space import Space
from ...fem.system import System
from ...linalg.davidson import Operator, Tolerances
from ...linalg.matrix_free import MatrixFreeOperator
from ...linalg.memo import RecentCache, compute_digest
from ...linalg.solvers import create_solver
from ...linalg.threads import map_in_threads
from ...linalg.two_level import TwoLevelSolver
from ...meshes.refine import Refinement
from ...problems.base import Perturbation, Problem, UnconstrainedSystem
from ...problems.form import FormModel
from ...problems.identified import FitOptions, IdentifiedModel
from ..base import ErrorEstimate
from ..geometry import estimate_on_domain
from ..tracking import compute_mesh_key
from .level import MODE_TOLERANCES, Continuation, EigenLevel
from .models import CACHED_LEVELS, LevelRecord
from .pencil import Eigenproblem, Pencil

_MAX_DIRECT_UNKNOWNS = {1: np.inf, 2: 100_000, 3: 8000}  # by dimension; iterating is faster above
# By dimension, for the spaces of higher degree that resolve a cluster; larger ones take minutes.
_MAX_CLUSTER_UNKNOWNS, _MAX_CLUSTER_DEGREE = {1: 1e5, 2: 3e5, 3: 2.5e5}, {1: 8, 2: 6, 3: 4}
_CLUSTER_TOLERANCES = Tolerances(rtol=3e-4)  # an eigenvalue's error is then known to its square
_VALUE_RTOL = 0.15  # of a residual; an eigenvalue's error is then known to its square
_FINE_NODES_PER_MODE = 2500  # with more, the errors of the lowest eigenvalues are below 1%
_NEIGHBOUR_RTOL = 0.05  # of a shifted eigenvalue; on such a mesh, a farther one has no effect
_PROBE_RTOL = 0.015  # of the solve that measures the preconditioner
_SPLITTING = 0.1  # one more degree leaves less than this of an eigenvalue's error
_REMAINDER = 0.1  # of the error: what V⁺ misses on a coarse mesh, or at a mild singularity


class PencilModel(Protocol):
    """The continuous eigenproblem."""

    def assemble_pencil(self, embedding: Embedding) -> tuple[System, Operator]:
        """The system of K - σM on the enriched space, and M between its unknowns."""


@dataclass(frozen=True, eq=False)
class FormPencil:
    """A `PencilModel` from the `model` of a `PackedFunction`."""

    model: FormModel
    shift: float

    def assemble_pencil(self, embedding: Embedding) -> tuple[System, Operator]:
        pencil = Pencil.from_packed_system(self.model.assemble_system(embedding)[0])
        return pencil.build_shifted_system(self.shift), pencil.M


class IdentifiedPencil:
    """A `PencilModel` that is identified from the matrices of the `problem`."""

    def __init__(self, problem: Eigenproblem, space: Space) -> None:
        system, lumped = problem.system, problem.pencil.is_lumped
        shifted = Problem(problem.basis, space, system, problem.solver, system.x)
        mass = replace(shifted, system=replace(system, A=problem.pencil.M))
        self._mass = IdentifiedModel(mass, FitOptions(is_mass=True, lumped=lumped))
        self._shifted = IdentifiedModel(shifted, FitOptions(lumped=lumped))

    def assemble_pencil(self, embedding: Embedding) -> tuple[System, Operator]:
        system = self._shifted.assemble_system(embedding)[0]
        M = self._mass.assemble_matrix(embedding)
        return system, M.extract_submatrix(system.constraints.free_dofs)


@dataclass(frozen=True, eq=False)
class EnrichingEstimator:
    """A `ModeEstimator` for the `problem` on the Lagrange `space`."""

    problem: Eigenproblem
    space: Space
    model: PencilModel
    domain: CurvedDomain | None
    _cache: RecentCache[EigenLevel] = field(default_factory=lambda: RecentCache(CACHED_LEVELS))

    def replace_problem(self, problem: Eigenproblem) -> EnrichingEstimator:
        return EnrichingEstimator(problem, self.space, self.model, self.domain)

    def solve_first_level(self, is_for_values: bool) -> EigenLevel:
        embedding = Embedding(self.space, Refinement.identity(self.space.mesh))
        return self.solve_level(embedding, is_for_values)

    def iterate_levels(self) -> Iterator[EigenLevel]:
        mesh, identity = self.space.mesh, Refinement.identity(self.space.mesh)
        max_degree, space = _MAX_CLUSTER_DEGREE[mesh.dim()], self.space.enrich_on_mesh(mesh)
        curved = self.domain and self.domain.build_curved_mesh(identity, max_degree)
        while True:
            embedding = Embedding(self.space, identity, space)
            yield self.solve_level(embedding.move_to_mesh(curved) if curved else embedding, False)
            if space.shapes.degree >= max_degree:
                return
            space = space.enrich_on_mesh(mesh)
            if space.size * space.component_count > _MAX_CLUSTER_UNKNOWNS[mesh.dim()]:
                return

    def estimate_combination(
        self, coefficients: np.ndarray, is_for_values: bool
    ) -> tuple[ErrorEstimate, list[LevelRecord]]:
        system, u = self.problem.build_source_system(coefficients)
        problem = Problem(self.problem.basis, self.space, system, self.problem.solver, u)
        model = _SourceModel(self, coefficients, is_for_values)
        return estimate_on_domain(problem, model, self.domain), model.records

    def solve_level(self, embedding: Embedding, is_for_values: bool) -> EigenLevel:
        space = embedding.space
        is_large = space.size * space.component_count > _MAX_DIRECT_UNKNOWNS[space.mesh.dim()]
        is_rough = is_large and is_for_values
        key = compute_digest(space.geometry.nodes), space.shapes.degree, is_rough
        return self._cache.get_entry(
            key, partial(self._compute_level, embedding, is_large, is_rough)
        )

    def _compute_level(self, embedding: Embedding, is_large: bool, is_rough: bool) -> EigenLevel:
        problem, (system, M) = self.problem, self.model.assemble_pencil(embedding)
        start = Continuation.from_problem(problem)
        # On a fine mesh, the errors are far smaller than the gaps between clusters.
        is_fine = is_rough and self.space.size > _FINE_NODES_PER_MODE * len(start.values)
        if is_fine:
            gaps = abs(start.values[:, None] - problem.values).min(axis=1)
            start = start.select_pairs(gaps < _NEIGHBOUR_RTOL * abs(start.values - problem.shift))
        start = start.prolong_vectors(embedding.prolongation)
        tolerances = _CLUSTER_TOLERANCES if problem.is_cluster else MODE_TOLERANCES
        if is_large and M.diagonal().all():
            solver, gain = _build_two_level_solver(problem, embedding, system, M, start)
            precondition = partial(_apply_to_columns, solver.solve_approximately, gain)
            if is_rough:
                is_smooth = solver.is_cycle_accurate and not embedding.is_refined.any()
                is_single_step = is_fine and is_smooth and problem.uses_mass
                tolerances = Tolerances(_VALUE_RTOL, is_single_step=is_single_step)
        else:
            system, M = replace(system, A=system.A.tocsr()), M.tocsr()
            precondition = partial(create_solver(system.A, self.space.mesh.dim()).solve)
        return EigenLevel.from_continuation(
            problem, system, M, start, precondition, _SPLITTING, tolerances
        )


@dataclass(frozen=True, eq=False)
class _SourceModel:
    """The `ProblemModel` whose solution is a combination of the exact modes."""

    estimator: EnrichingEstimator
    coefficients: np.ndarray
    is_for_values: bool
    records: list[LevelRecord] = field(default_factory=list)

    def assemble_system(self, embedding: Embedding) -> tuple[System, list[Perturbation]]:
        level = self.estimator.solve_level(embedding, self.is_for_values)
        mesh = embedding.refinement.mesh
        is_curved = embedding.space.mesh is not mesh
        # As for a field, the last refinement of V⁺ stands for all further ones.
        earlier = [record.values for record in self.records if not record.is_curved]
        change = level.values - earlier[-1] if earlier and not is_curved else 0 * level.values
        remainder = _REMAINDER * (level.values - level.problem.values)
        self.records.append(
            LevelRecord.from_level(level, compute_mesh_key(mesh), is_curved, remainder, change)
        )
        return level.build_source_system(self.coefficients), []

    def assemble_unconstrained(self, embedding: Embedding) -> UnconstrainedSystem:
        raise EstimationError("A mode has no reactions. Use functional() with the boundary flux.")

    def prepare_next_level(self) -> _SourceModel:
        return replace(self, records=[])


def _build_two_level_solver(
    problem: Eigenproblem, embedding: Embedding, system: System, M: Operator, start: Continuation
) -> tuple[TwoLevelSolver, float]:
    """A solver that knows whether one cycle is enough, from a typical residual.

    Also returns the energy of that residual's solution, over the energy that one cycle finds.
    """
    space, A = embedding.space, MatrixFreeOperator.from_matrix(system.A)
    tests = system.constraints.reduce_matrix(embedding.prolongation, problem.system.constraints)
    refined_dofs = np.repeat(embedding.refined_nodes, space.component_count)
    block = np.flatnonzero(system.constraints.reduce_vector(refined_dofs))
    rows = aslinearoperator(tests.T) @ aslinearoperator(A)
    solver = TwoLevelSolver(A, tests, rows, problem.solver, block, space.mesh.dim())
    vectors = system.constraints.reduce_vector(start.vectors)
    residual = A @ vectors.sum(axis=1) - M @ (vectors @ (start.values - problem.shift))
    energy = residual @ solver.solve(residual, _PROBE_RTOL)
    if not (solver.is_cycle_accurate and energy):
        return solver, 1.0
    return solver, energy / (residual @ solver.solve_approximately(residual))


def _apply_to_columns(
    solve: Callable[[np.ndarray], np.ndarray], gain: float, block: np.ndarray
) -> np.ndarray:
    return gain * np.transpose(map_in_threads(solve, list(np.ascontiguousarray(block.T))))
