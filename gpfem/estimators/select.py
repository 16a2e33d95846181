"""Select the problem model and the error estimator for a solved linear system."""

import logging

import numpy as np

from ..fem.curved import CurvedDomain, reconstruct_domain
from ..fem.field import get_member_bases
from ..fem.overlap import check_overlap
from ..fem.system import System
from ..fem.types import Basis, GeometrySpec, SystemFunction
from ..linalg.solvers import LinearSolver
from ..linalg.threads import limit_blas_threads
from ..problems.base import Problem
from ..problems.form import FormModel, MeshBoundError
from ..problems.identified import IdentifiedModel, UnrecognisedError
from ..problems.mesh_dependence import depends_on_mesh
from .base import ErrorEstimate
from .geometry import (
    add_geometry_error,
    estimate_on_domain,
    find_interface_domain,
    identify_curved_model,
)
from .h_refinement.estimate import estimate_by_refinement
from .hierarchical import HierarchicalEstimate, convert_to_nodal, is_hierarchical
from .p_enrichment.estimate import PEnrichmentEstimate
from .p_enrichment.preparation import get_space
from .scaling import RescaledEstimate, scale_function, scale_system, select_scale

logger = logging.getLogger(__name__)


@limit_blas_threads()
def estimate_error(
    basis: Basis,
    function: SystemFunction | None,
    system: System,
    solver: LinearSolver,
    u: np.ndarray,
    geometry: GeometrySpec = "mesh",
) -> ErrorEstimate:
    """Estimate the error of the solution `u`, from the user's `function` or else from `system`.

    Lagrange elements are enriched by one degree. Other elements, and equations that depend on the
    mesh size, are solved again on a finer mesh.
    """
    if (scale := select_scale(u)) != 1:
        function, system = function and scale_function(function, scale), scale_system(system, scale)
        return RescaledEstimate(
            estimate_error(basis, function, system, solver, u / scale, geometry), scale
        )
    mesh = get_member_bases(basis)[0].mesh
    if function is None and mesh.gdim() > mesh.dim():
        raise UnrecognisedError("the mesh is a curve or a surface in a space of higher dimension")
    domain = reconstruct_domain(mesh, geometry)
    if function is None and is_hierarchical(basis):
        problem, to_dofs = convert_to_nodal(basis, system, u)
        check_overlap(problem.space)
        logger.info("Estimator: p-enrichment of the identified problem, in a nodal basis")
        return HierarchicalEstimate(
            _estimate_on_exact_domain(problem, None, domain, geometry), to_dofs
        )
    try:
        space = get_space(basis) if hasattr(basis, "elem") else None
    except NotImplementedError:
        space = None
    if space is None:
        if function is None:
            raise UnrecognisedError("the basis is not one of continuous Lagrange elements")
        logger.info("Estimator: h-refinement, since the element is not a Lagrange element")
        return add_geometry_error(
            estimate_by_refinement(basis, function, system, solver, u), domain
        )
    check_overlap(space)
    problem = Problem(basis, space, system, solver, u)
    if function is None:
        logger.info("Estimator: p-enrichment of the problem identified from its matrices")
        return _estimate_on_exact_domain(problem, None, domain, geometry)
    if depends_on_mesh(function, problem):
        logger.info("Estimator: h-refinement, since the equations depend on the mesh size")
        return add_geometry_error(
            estimate_by_refinement(basis, function, system, solver, u), domain
        )
    try:
        logger.info("Estimator: p-enrichment of system(basis)")
        model = FormModel(function, problem, matrix_free=True)
        return _estimate_on_exact_domain(problem, model, domain, geometry)
    except MeshBoundError as error:
        logger.info("system(basis) fails on a refined mesh; identifying it from its matrices")
        try:
            return _estimate_on_exact_domain(problem, None, domain, geometry)
        except UnrecognisedError:
            raise error from error.__cause__


def _estimate_on_exact_domain(
    problem: Problem, form: FormModel | None, domain: CurvedDomain | None, geometry: GeometrySpec
) -> ErrorEstimate:
    """By p-enrichment of the `form`, or else of the identified problem."""

    def estimate_on(domain: CurvedDomain | None) -> ErrorEstimate:
        if form or domain is None:
            return estimate_on_domain(problem, form or IdentifiedModel(problem), domain)
        return estimate_on_domain(problem, identify_curved_model(problem, domain), domain)

    estimate = estimate_on(domain)
    enrichment = estimate.geometry.inner if estimate.geometry else estimate
    assert isinstance(enrichment, PEnrichmentEstimate)
    if domain := find_interface_domain(enrichment, geometry):
        logger.info("Estimating again, with the curved interfaces between materials")
        return estimate_on(domain)
    return estimate
