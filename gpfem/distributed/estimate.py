"""The p-enrichment estimate on a distributed mesh, and the refusal of what it cannot estimate."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from petsc4py import PETSc
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from ..errors import SERIAL_ROUTE, EstimationError
from ..estimators.geometry.materials import label_materials
from ..estimators.p_enrichment.convergence import estimate_by_enrichment
from ..estimators.p_enrichment.estimate import PEnrichmentEstimate
from ..estimators.scaling import select_scale
from ..fem.embedding import Embedding
from ..fem.overlap import check_overlap
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis, SystemFunction
from ..meshes.refine import refine
from ..problems.base import Perturbation, Problem, ProblemModel, UnconstrainedSystem
from ..problems.form import (
    BASIS_MISMATCH_ERRORS,
    OTHER_CONSTRAINTS,
    has_same_constraints,
    hide_dofs,
)
from ..problems.mesh_dependence import depends_on_mesh
from .assembly import MeshAssembler
from .calls import call_in_lockstep
from .curvature import check_boundaries, check_material_interfaces
from .matrix import convert_system
from .meshes import copy_basis, copy_mesh
from .partition import build_local_mesh, get_mesh_partition
from .solvers import EnrichedSolver, MultigridSolver

logger = logging.getLogger(__name__)

# By dimension. A smaller part may have no equations away from its cuts, so it is refined first.
_MIN_SAMPLED_VERTICES = {2: 60, 3: 400}


class DistributedEstimate(PEnrichmentEstimate):
    """The estimate whose matrices are in PETSc."""

    @cached_property
    def _equations(self) -> LinearOperator:
        return aslinearoperator(self.test_functions.T) @ self.system.A

    @cached_property
    def _solver(self) -> EnrichedSolver:  # type: ignore[override]
        problem = self.problem
        assert isinstance(problem.solver, MultigridSolver)
        patch = np.repeat(self.embedding.refined_nodes, self.space.component_count)
        matrices = self.system.A, problem.system.A
        return EnrichedSolver(*matrices, self.test_functions, problem.solver, patch)


@dataclass(frozen=True, eq=False)
class DistributedModel:
    """A `ProblemModel` that calls the user's `function`, `by_chunks` or else collectively."""

    function: SystemFunction
    assembler: MeshAssembler
    solved: System
    by_chunks: bool

    @classmethod
    def from_function(
        cls, function: SystemFunction, assembler: MeshAssembler, solved: System
    ) -> DistributedModel:
        """Select the kind of call that reproduces the `solved` system."""
        try:
            if not _find_difference(solved, assembler.assemble_system(function, None, True)):
                return cls(function, assembler, solved, by_chunks=True)
        except MemoryError:
            raise
        except Exception as error:  # a chunk lacks parts of the domain
            logger.debug("system(basis) fails on a chunk of cells: %r", error)
        logger.info("system(basis) is not a sum over cells, so it is called on the whole mesh")
        if changed := _find_difference(solved, assembler.assemble_system(function, None, False)):
            raise EstimationError(
                f"system(basis) no longer returns the problem that was solved: {changed} has "
                "changed. Read u.posterior before changing what system uses."
            )
        return cls(function, assembler, solved, by_chunks=False)

    def assemble_system(self, embedding: Embedding) -> tuple[System, list[Perturbation]]:
        try:
            system = self.assembler.assemble_system(self.function, embedding, self.by_chunks)
        except (*BASIS_MISMATCH_ERRORS, PETSc.Error) as cause:
            raise EstimationError(
                f"system(basis) failed on an enriched basis: {cause!r}. Inside system(basis), "
                "build everything from the argument, with groups chosen by name or by position."
            ) from cause
        if not has_same_constraints(self.solved.dirichlet_mask, system.dirichlet_mask, embedding):
            raise EstimationError(OTHER_CONSTRAINTS)
        return system, []

    def assemble_unconstrained(self, embedding: Embedding) -> UnconstrainedSystem:
        refusal = EstimationError(
            "On a distributed mesh, a reaction needs a system(basis) that takes all its "
            f"constrained DOFs from basis.get_dofs(...). {SERIAL_ROUTE}"
        )
        target = None if embedding.space is self.assembler.trial else embedding
        try:
            system = self.assembler.assemble_system(
                lambda basis: self.function(hide_dofs(basis)), target, self.by_chunks
            )
        except (*BASIS_MISMATCH_ERRORS, KeyError, TypeError, AttributeError) as cause:
            raise refusal from cause
        if embedding.space.partition.reduce_any(system.dirichlet_mask.any()):
            raise refusal
        return UnconstrainedSystem(system.A, system.b, [])

    def prepare_next_level(self) -> ProblemModel:
        """Check that the function still returns the solved problem."""
        return self.from_function(self.function, self.assembler, self.solved)


def estimate_distributed_error(
    function: SystemFunction,
    basis: Basis,
    A: PETSc.Mat,
    b: PETSc.Vec,
    u: np.ndarray,
    may_be_curved: bool,
) -> tuple[PEnrichmentEstimate, DistributedModel]:
    """Estimate the error of this rank's part `u` of the solution of ``A, b = function(basis)``."""
    local_basis = copy_basis(basis, build_local_mesh(basis.mesh))
    space = _build_space(local_basis)
    partition = get_mesh_partition(space)
    if select_scale(np.array(partition.reduce_max(abs(u).max()))) != 1:
        raise EstimationError(
            "The solution is so large or so small that its square is out of range. Choose units "
            f"in which it is nearer to 1. {SERIAL_ROUTE}"
        )
    partition.evaluate_at_vertices(_check_overlap_at_vertices, space, np.zeros(len(u), bool))
    if may_be_curved:
        check_boundaries(space)
    system = convert_system(space, A, b)
    model = DistributedModel.from_function(function, MeshAssembler(basis, space), system)
    problem = Problem(local_basis, space, system, MultigridSolver(system.A), u)
    _check_mesh_independence(function, problem)
    logger.info("Estimator: p-enrichment of system(basis) on %d ranks", partition.communicator.size)
    estimate = estimate_by_enrichment(problem, model, estimate_type=DistributedEstimate)
    has_labels = bool(space.mesh.subdomains)
    if may_be_curved and not has_labels and (materials := label_materials(estimate)) is not None:
        check_material_interfaces(space, materials)
    return estimate, model


def _build_space(basis: Basis) -> Space:
    mesh = basis.mesh
    if mesh.dim() == 1 or mesh.gdim() > mesh.dim() or PETSc.ScalarType is not np.float64:
        raise EstimationError(
            "A distributed mesh has error bars for a 2D or 3D domain, with a PETSc that is built "
            f"for real double precision. {SERIAL_ROUTE}"
        )
    try:
        return Space.from_basis(basis)
    except NotImplementedError:
        raise EstimationError(
            f"A distributed mesh has error bars for continuous Lagrange elements and vectors of "
            f"them, not for {type(basis.elem).__name__}. {SERIAL_ROUTE}"
        ) from None


def _check_overlap_at_vertices(space: Space, _: np.ndarray) -> np.ndarray:
    check_overlap(space)
    return np.zeros(space.mesh.nvertices, bool)


def _check_mesh_independence(function: SystemFunction, problem: Problem) -> None:
    """Each rank samples its own part, as a serial mesh."""
    mesh, partition = copy_mesh(problem.space.mesh), get_mesh_partition(problem.space)
    basis, space = copy_basis(problem.basis, mesh), replace(problem.space, mesh=mesh)
    while space.mesh.nvertices < _MIN_SAMPLED_VERTICES[mesh.dim()]:
        space = problem.space.enrich_on_mesh(refine(space.mesh).mesh)
    task = partial(depends_on_mesh, problem=replace(problem, basis=basis, space=space))
    try:
        is_dependent = call_in_lockstep(partition.communicator, task, function)
    except (*BASIS_MISMATCH_ERRORS, AttributeError, TypeError) as cause:
        raise EstimationError(
            f"system(basis) failed on a serial submesh: {cause!r}. gpfem checks there that the "
            "equations do not depend on the size of the cells, so build everything from the "
            "argument, with operations that SciPy's matrices have too, such as A + B. "
            + SERIAL_ROUTE
        ) from cause
    if partition.reduce_any(is_dependent):
        raise EstimationError(
            "The equations depend on the size of the cells, as with stabilisation, a penalty, or "
            "data that are projected onto a fixed element. Their error needs a solve on a finer "
            f"mesh, which a distributed mesh does not support. {SERIAL_ROUTE}"
        )


def _find_difference(system: System, other: System) -> str | None:
    """`System.find_difference`, with the same result on all ranks."""
    communicator = system.A.layout.communicator
    if communicator.reduce_value((system.dirichlet_mask != other.dirichlet_mask).any(), np.maximum):
        return "the set of constrained DOFs"
    return next(filter(None, communicator.gather_values(system.find_difference(other))), None)
