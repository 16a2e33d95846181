"""Reduce a system with a subdomain, multipliers or multipoint constraints to one for an estimator.

Standard operators on elements other than Lagrange ones are identified here too.
"""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import EstimationError
from ..fem.constraints import Ties
from ..fem.curved import CurvedDomain, reconstruct_domain
from ..fem.field import count_dofs, get_member_bases
from ..fem.space import Space
from ..fem.system import System
from ..fem.tabulation import find_common_shapes
from ..fem.types import Basis, GeometrySpec, SystemFunction
from ..linalg.solvers import LinearSolver, create_solver
from ..meshes.refine import Refinement
from ..problems.form import BASIS_MISMATCH_ERRORS
from ..problems.identified import UnrecognisedError
from ..problems.multipoint import GalerkinFunction
from ..problems.standard import StandardProblem
from .base import ErrorEstimate
from .geometry import add_geometry_error
from .h_refinement.estimate import estimate_by_refinement
from .h_refinement.levels import LevelPair, MeshLevel
from .hierarchical import is_hierarchical
from .offset import OffsetEstimate
from .select import estimate_error
from .subdomain import Subdomain, is_assembled_by, is_on_subdomain
from .tracking import AssemblingModel, estimate_by_tracking

logger = logging.getLogger(__name__)

_MAX_DATA_FRACTION = 0.7  # of the mesh error; an unexplained load with more effect is refused
# b may hold the moments of f or of its interpolant. With this fraction of the difference as std,
# a 95% interval covers both.
_NODAL_UNCERTAINTY = 0.6
_MAX_TIE_VIOLATION = 0.02  # of the solution; more is not the interpolation error of varying weights


def estimate_system_error(
    basis: Basis,
    function: SystemFunction | None,
    system: System,
    solver: LinearSolver,
    u: np.ndarray,
    geometry: GeometrySpec,
    ties: Ties | None = None,
) -> ErrorEstimate:
    """As `estimate_error`, for any `system` of `gpfem.solve`; `ties` are those of ``mpc``."""
    if is_on_subdomain(basis) and not (ties or system.constraints.multiplier_count):
        subdomain = Subdomain.from_basis(basis)
        constraints = subdomain.restrict_constraints(system.constraints)
        system = replace(system, x=system.x[subdomain.dofs], constraints=constraints)
        if function and not is_assembled_by(function, subdomain.basis, system):
            function = None
        return subdomain.extend_estimate(
            estimate_system_error(
                subdomain.basis, function, system, solver, u[subdomain.dofs], geometry
            )
        )
    mesh = get_member_bases(basis)[0].mesh
    if function and ties:
        return _estimate_tied(basis, function, u, reconstruct_domain(mesh, geometry))
    if function and system.constraints.multiplier_count:
        logger.info("Estimator: h-refinement, since the system has multipliers")
        inner = estimate_by_refinement(
            basis, partial(_split_multipliers, function), system, solver, u
        )
        return add_geometry_error(inner, reconstruct_domain(mesh, geometry))
    refusal = None
    if function or not (ties or system.constraints.multiplier_count):
        try:
            return estimate_error(basis, function, system, solver, u, geometry)
        except UnrecognisedError as error:
            if function:
                raise
            refusal = error if is_hierarchical(basis) or find_lagrange_space(basis) else None
    domain = reconstruct_domain(mesh, geometry)
    problem = StandardProblem(basis, system, domain is not None, ties, refusal)
    logger.info("Estimator: h-refinement of the standard problem identified from its matrices")
    return _estimate_standard(basis, problem, system, solver, u, domain, ties)


def find_lagrange_space(basis: Basis) -> Space | None:
    """The space of a basis of continuous Lagrange elements; None for any other."""
    try:
        return Space.from_basis(basis) if hasattr(basis, "elem") else None
    except NotImplementedError:
        return None


def _estimate_standard(
    basis: Basis,
    problem: StandardProblem,
    system: System,
    solver: LinearSolver,
    u: np.ndarray,
    domain: CurvedDomain | None,
    ties: Ties | None,
) -> ErrorEstimate:
    loads = np.column_stack([problem.misfit, _NODAL_UNCERTAINTY * problem.nodal_change])
    effects = system.constraints.expand_vector(solver.solve(loads))
    data_effect, nodal_effect = (effects + ties.weights @ effects if ties else effects).T
    if ties:
        mesh = get_member_bases(basis)[0].mesh
        system = problem.assemble_system(basis, Refinement.identity(mesh))
        solver = create_solver(system.A, mesh.dim())
    fitted = system.compute_solution(solver) if ties else u - data_effect
    model = AssemblingModel(problem.assemble_system, problem.assemble_unconstrained)
    inner = estimate_by_tracking(basis, model, system, solver, fitted, domain)
    estimate = OffsetEstimate(inner, u - fitted, data_effect, (nodal_effect,))
    if estimate.data_fraction > _MAX_DATA_FRACTION:
        raise UnrecognisedError("no polynomial load fits b to the accuracy of the mesh")
    return estimate


def _estimate_tied(
    basis: Basis, function: SystemFunction, u: np.ndarray, domain: CurvedDomain | None
) -> ErrorEstimate:
    """The error of the Galerkin solution, plus its difference from scikit-fem's solution `u`."""
    logger.info("Estimator: h-refinement of the Galerkin form of mpc")
    galerkin, mesh = GalerkinFunction(function), get_member_bases(basis)[0].mesh
    system = galerkin(basis)
    solver = create_solver(system.A, mesh.dim())
    solution = system.compute_solution(solver)
    coarse = MeshLevel.from_system(basis, find_common_shapes(basis), system, solver, solution)
    model = AssemblingModel(partial(_assemble_tied, galerkin, coarse))
    inner = estimate_by_tracking(basis, model, system, solver, solution, domain)
    return OffsetEstimate(inner, u - solution, np.zeros(len(u)))


def _assemble_tied(
    function: GalerkinFunction, coarse: MeshLevel, basis: Basis, refinement: Refinement
) -> System:
    """Check that the function pairs the right DOFs: the user's solution must satisfy its ties."""
    is_uniform = np.ptp(np.bincount(refinement.parents)) == 0
    try:
        system, ties = function.assemble_with_ties(basis)
        if len(system.x) != count_dofs(basis):
            raise ValueError("system(basis) ignores its argument.")
        if get_member_bases(basis)[0].mesh is refinement.mesh:
            fine = MeshLevel(basis, coarse.shapes, system.x, system.x, system.dirichlet_mask)
            _check_ties(ties, LevelPair(coarse, fine, refinement).prolongation @ coarse.u)
    except EstimationError:
        raise
    except BASIS_MISMATCH_ERRORS as error:
        if not is_uniform:  # the two sides no longer match; the estimator then refines all cells
            raise np.linalg.LinAlgError(str(error)) from error
        raise EstimationError(
            f"system(basis) failed on a refined mesh: {error!r}. Build S and M from the argument, "
            "and pair them by position, with np.argsort on basis.doflocs."
        ) from error
    return system


def _check_ties(ties: Ties, u: np.ndarray) -> None:
    violations = abs(ties.weights @ u + ties.offsets - u)[ties.slave_mask]
    if violations.max(initial=0) > _MAX_TIE_VIOLATION * abs(u).max():
        raise ValueError("The multipoint constraints pair other points than on the user's mesh.")


def _split_multipliers(function: SystemFunction, basis: Basis) -> Any:
    return System.from_arguments(*function(basis)).split_multipliers(count_dofs(basis))
