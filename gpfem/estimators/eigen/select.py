"""Select the estimator of an eigenproblem, and turn its levels into the errors of eigenvalues."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ...fem.constraints import ConstraintMap
from ...fem.curved import CurvedDomain, reconstruct_domain
from ...fem.field import get_member_bases
from ...fem.overlap import check_overlap
from ...fem.space import Space
from ...fem.types import Basis, GeometrySpec, SystemFunction
from ...linalg.memo import RecentCache
from ...linalg.precision import TINY
from ...meshes.refine import Refinement
from ...problems.base import Problem
from ...problems.form import FormModel
from ...problems.identified import UnrecognisedError
from ...problems.mesh_dependence import depends_on_mesh
from ...problems.standard import Equations, StandardMatrices
from ..base import ErrorEstimate
from ..subdomain import Subdomain, is_assembled_by, is_on_subdomain
from ..systems import find_lagrange_space
from ..tracking import compute_mesh_key
from .clusters import ClusterSpectrum, estimate_clustered_mode, resolve_cluster
from .enrichment import EnrichingEstimator, FormPencil, IdentifiedPencil
from .models import ModeEstimator
from .pencil import Eigenproblem, PackedFunction, Pencil, ShiftedSolver
from .refinement import RefiningEstimator

logger = logging.getLogger(__name__)

# On the smaller of the mesh error and the geometry error, so that the interval also covers the
# polygon's eigenvalue: 1.96² ((e + g)² + 0.6² min(e, g)²) exceeds e² always.
_POLYGON_WEIGHT = 0.6
_ROUNDING_MARGIN = 100  # a mode whose error is below this multiple of rounding needs no refinement
_CACHED_CLUSTERS = 2  # each holds its enriched levels


class EigenvalueErrors(NamedTuple):
    """The standard deviation of each eigenvalue, and a mask of those whose rank changes: (k,)."""

    std: np.ndarray
    is_reordered: np.ndarray


@dataclass(frozen=True, eq=False)
class EigenEstimator:
    """The errors of the eigenvalues and of each mode of the `problem`."""

    problem: Eigenproblem
    estimator: ModeEstimator
    subdomain: Subdomain | None = None
    _clusters: RecentCache[tuple[ModeEstimator, ClusterSpectrum]] = field(
        default_factory=lambda: RecentCache(_CACHED_CLUSTERS)
    )

    def estimate_mode(self, index: int) -> ErrorEstimate:
        """The error of column `index` of the modes."""
        problem = self.problem
        cluster = self.estimator.solve_first_level(is_for_values=False).find_cluster(index)
        if len(cluster) > 1:
            resolved = self._clusters.get_entry(
                tuple(cluster), partial(self._resolve_cluster, cluster)
            )
            estimate = estimate_clustered_mode(
                *resolved, problem.modes[:, index], problem.masses[index]
            )
        else:
            coefficients = np.eye(len(problem.values))[index]
            estimate = self.estimator.estimate_combination(coefficients, is_for_values=False)[0]
        return self.subdomain.extend_estimate(estimate) if self.subdomain else estimate

    def estimate_values(self) -> EigenvalueErrors:
        """Refine for all modes at once, through a sum in which their errors have equal energy."""
        problem, first = self.problem, self.estimator.solve_first_level(is_for_values=True)
        errors = abs(first.values - problem.values)
        is_inexact = errors > _ROUNDING_MARGIN * first.rounding
        sizes = np.where(is_inexact, errors, np.inf) * problem.masses if is_inexact.any() else 1
        weights = np.random.default_rng(0).uniform(1, 2, len(errors)) / np.sqrt(sizes + TINY)
        weights /= abs(problem.modes @ weights).max()
        estimate, records = self.estimator.estimate_combination(weights, is_for_values=True)

        key = compute_mesh_key(estimate.field.refinement.mesh)
        straight = [r for r in records if r.mesh_key == key and not r.is_curved][-1]
        best, *others = [r for r in records if r.mesh_key == key and r.is_curved] or [straight]
        mesh_error = straight.values + straight.remainder - problem.values
        geometry_error = best.values - straight.values
        totals = np.array([best.values, best.ranked_values]) + straight.remainder - problem.values
        terms = [
            abs(totals).max(axis=0),
            straight.uncertainty,
            _POLYGON_WEIGHT * np.minimum(abs(mesh_error), abs(geometry_error)),
            *(other.values - best.values for other in others),
        ]
        return EigenvalueErrors(np.hypot.reduce(terms), best.is_reordered)

    def _resolve_cluster(self, indices: np.ndarray) -> tuple[ModeEstimator, ClusterSpectrum]:
        estimator = self.estimator.replace_problem(self.problem.select_cluster(indices))
        return estimator, resolve_cluster(estimator)


def build_eigen_estimator(
    basis: Basis,
    function: SystemFunction | None,
    pencil: Pencil,
    values: np.ndarray,
    modes: np.ndarray,
    geometry: GeometrySpec,
    known: ShiftedSolver | None = None,
) -> EigenEstimator:
    """For the eigenpairs `values` (k,) and `modes` (N, k) of the `pencil`.

    Lagrange elements are enriched by one degree. Other elements, and equations that depend on the
    mesh size, are solved again on finer meshes.
    """
    if is_on_subdomain(basis):
        subdomain = Subdomain.from_basis(basis)
        basis, modes = subdomain.basis, modes[subdomain.dofs]
        pencil = pencil._replace(constraints=subdomain.restrict_constraints(pencil.constraints))
        if function and not is_assembled_by(
            PackedFunction(function), basis, pencil.build_packed_system()
        ):
            function = None
        inner = build_eigen_estimator(basis, function, pencil, values, modes, geometry, known)
        return replace(inner, subdomain=subdomain)
    mesh = get_member_bases(basis)[0].mesh
    if function is None and mesh.gdim() > mesh.dim():
        raise UnrecognisedError("the mesh is a curve or a surface in a space of higher dimension")
    if space := find_lagrange_space(basis):
        check_overlap(space)
    domain = reconstruct_domain(mesh, geometry)
    problem = Eigenproblem.from_solution(basis, pencil, values, modes, known)
    if function is None:
        return EigenEstimator(problem, _identify_estimator(problem, space, domain))

    packed, system = PackedFunction(function), pencil.build_packed_system()
    solved = Problem(basis, space, system, problem.solver, system.x)  # type: ignore[arg-type]
    model = FormModel(packed, solved)
    # A lumped mass has no counterpart at a higher degree.
    if space is None or pencil.is_lumped or depends_on_mesh(packed, solved):
        logger.info("Eigenvalue estimator: h-refinement of system(basis)")
        assemble = partial(_assemble_with_model, model)
        return EigenEstimator(problem, RefiningEstimator(problem, assemble, domain))
    logger.info("Eigenvalue estimator: p-enrichment of system(basis)")
    return EigenEstimator(
        problem, EnrichingEstimator(problem, space, FormPencil(model, problem.shift), domain)
    )


def _identify_estimator(
    problem: Eigenproblem, space: Space | None, domain: CurvedDomain | None
) -> ModeEstimator:
    refusal = None
    if space:
        try:
            logger.info("Eigenvalue estimator: p-enrichment of the identified problem")
            return EnrichingEstimator(problem, space, IdentifiedPencil(problem, space), domain)
        except UnrecognisedError as error:
            refusal = error
    K, M, constraints = problem.pencil
    rows, size = constraints.free_dofs, constraints.dof_count
    equations = [Equations(A, rows, sp.eye(size, format="csc")[:, rows].tocsr()) for A in (K, M)]
    data = constraints.dirichlet_mask, np.zeros(size), domain is not None
    matrices = StandardMatrices(problem.basis, equations, *data, refusal)
    logger.info("Eigenvalue estimator: h-refinement of the identified standard operators")
    return RefiningEstimator(problem, partial(_assemble_standard, matrices), domain)


def _assemble_standard(matrices: StandardMatrices, basis: Basis, refinement: Refinement) -> Pencil:
    (K, M), mask, _ = matrices.assemble_matrices(matrices.split_fields(basis), refinement)
    constraints = ConstraintMap.from_dirichlet_mask(mask)
    K, M = (constraints.reduce_matrix(A, constraints) for A in (K, M))
    return Pencil(K, M, constraints)


def _assemble_with_model(model: FormModel, basis: Basis, _: Refinement) -> Pencil:
    return Pencil.from_packed_system(model.assemble_on_basis(basis))
