"""The reaction at a support, from the residual of its constrained equations.

With z the discrete adjoint solution that is 1 on the support, the reaction is B[u, z] - f[z]. It
is in equilibrium with the load, and its error is a product of the errors of u and z.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from ..estimators.base import ErrorEstimate
from ..estimators.geometry import GeometryEstimate
from ..estimators.p_enrichment.estimate import PEnrichmentEstimate
from ..fem.embedding import Embedding
from ..fem.facets import Facets
from ..fem.regions import get_region_facets
from ..fem.space import Space
from ..fem.types import Basis, MatrixLike
from ..gp.gaussian import ESTIMATE
from ..linalg.matrix_free import MatrixFreeOperator
from ..linalg.precision import EPS, TINY
from ..meshes.refine import Refinement
from ..priors.series import condition_series_prior
from ..problems.base import USE_FUNCTIONAL, UnconstrainedSystem
from .enrichment import find_enrichment, find_refinement
from .refined_reactions import (
    ROUNDING_ULPS,
    Names,
    build_unconstrained_error,
    estimate_refined_reaction,
    validate_component,
)

_CORRECTED_GEOMETRY_FRACTION = 0.1  # of the geometry error; what may remain once it is in the mean


def estimate_reaction(
    estimate: ErrorEstimate, boundary: Names, component: int | None
) -> tuple[float, float]:
    """The mean and the standard deviation of the force that `boundary` applies to the body."""
    if not np.iscomplexobj(estimate.prolonged_solution):
        if enrichment := find_enrichment(estimate):
            return Support(enrichment, boundary, component).estimate_reaction(estimate.geometry)
        if inner := find_refinement(estimate):
            return estimate_refined_reaction(estimate, inner, boundary, component)
    raise EstimationError(
        f"A reaction needs one real linear system on the whole mesh. {USE_FUNCTIONAL}"
    )


class Support:
    """A `component` of the constraints on a `boundary`, for Lagrange elements.

    Attributes
    ----------
    trial, fine
        The equations at all DOFs of the trial space and of V⁺.
    z, enriched_z
        The adjoint solution in both spaces.
    """

    def __init__(
        self, enrichment: PEnrichmentEstimate, boundary: Names, component: int | None
    ) -> None:
        problem, embedding, model = enrichment.problem, enrichment.embedding, enrichment.model
        space, constraints = problem.space, problem.system.constraints
        self._enrichment, self._boundary = enrichment, boundary
        self._component = validate_component(space.component_count, component)
        indicator = _build_indicator(space, boundary, self._component) * constraints.dirichlet_mask
        if not space.partition.reduce_any(indicator.any()):
            raise build_unconstrained_error(boundary, component)
        same_space = Embedding(space, Refinement.identity(space.mesh), space)
        self.trial = model.assemble_unconstrained(problem.embed_user_space(same_space))
        self.fine = model.assemble_unconstrained(problem.embed_user_space(embedding))
        load = constraints.reduce_vector(self.trial.A.T @ indicator)
        z = constraints.expand_vector(-problem.solver.solve(load, transpose=True), indicator)
        # The equations may be negated.
        self._sign = np.sign(space.partition.compute_quantile(problem.system.A.diagonal(), 0.5))
        self.z, self.enriched_z = self._sign * z, self._sign * (embedding.prolongation @ z)

    def estimate_reaction(self, geometry: GeometryEstimate | None) -> tuple[float, float]:
        """The mean and the standard deviation, with the error of any curved `geometry`."""
        enrichment, trial, fine = self._enrichment, self.trial, self.fine
        u, z, enriched_z = enrichment.problem.u, self.z, self.enriched_z
        partition = enrichment.problem.space.partition
        value = partition.reduce_sum(z @ (trial.A @ u - trial.b))
        residual = fine.A @ (enrichment.prolonged_solution + enrichment.error) - fine.b
        enriched_value = partition.reduce_sum(enriched_z @ residual)
        leak, leak_std = self.estimate_leak(residual)
        A = MatrixFreeOperator(trial.A) if sp.issparse(trial.A) else trial.A
        sizes = A.get_absolute_row_sums() * partition.reduce_max(abs(u).max())
        rounding = ROUNDING_ULPS * EPS * partition.reduce_sum(abs(z) @ (sizes + abs(trial.b)))
        stds = [leak_std, rounding, _compute_uncertainty(enrichment, fine, enriched_z)]
        error, loads = enriched_value - value, fine.load_perturbations
        if geometry:
            (best, *others), loads = _evaluate_on_curved_domains(geometry, enrichment, enriched_z)
            change = best - enriched_value
            stds += [other - best for other in others]
            if geometry.previous:
                value += change
                stds.append(_CORRECTED_GEOMETRY_FRACTION * change)
            else:  # the interval also holds the value on the polygon
                error = max(error, error + change, key=abs)
        stds += [enriched_z @ load for load in loads]
        return float(value - leak), float(np.linalg.norm([error, *stds]))

    def estimate_leak(self, residual: np.ndarray) -> tuple[float, float]:
        """The part of an adjacent support's reaction that z includes, and its standard deviation.

        `residual`, (N⁺,), is that of `fine`. A node on both supports is divided by extrapolating
        the other support's traction to it.
        """
        enrichment, boundary, component = self._enrichment, self._boundary, self._component
        z, sign, residual = self.enriched_z, self._sign, self._sign * residual
        space, dofs = (
            enrichment.space.scalar,
            slice(component, None, enrichment.space.component_count),
        )
        is_dirichlet, residual = enrichment.system.dirichlet_mask[dofs], residual[dofs]
        is_own = _build_indicator(space, boundary, 0) > 0
        is_other = is_dirichlet & ~is_own
        partition, layout = space.partition, space.layout
        leak = sign * partition.reduce_sum(z[dofs][is_other] @ residual[is_other])
        sides, cells = space.boundary
        nodes = space.get_facet_nodes(sides, cells)
        is_support = is_dirichlet[nodes].all(axis=0) & is_other[nodes].any(axis=0)
        if not partition.reduce_any(is_own[nodes[:, is_support]].any()):
            return leak, 0.0
        facets = Facets(space, sides[is_support], cells[is_support])
        masses = is_own * (facets.values.T @ facets.weights)
        shared = np.intersect1d(facets.nodes, np.flatnonzero(is_own))
        terms = is_other * layout.sum_shared(np.array([residual, facets.values.T @ facets.weights]))
        neighbours = sp.csr_matrix(abs(facets.assemble_mass()) > 0, dtype=float)

        def compute_traction(ring: sp.csr_matrix) -> np.ndarray:
            sums = np.zeros_like(terms)
            sums[:, shared] = (ring @ terms.T).T
            forces, areas = layout.sum_shared(sums)
            return forces / np.maximum(areas, TINY)

        near = compute_traction(neighbours[shared])
        far = compute_traction((neighbours[shared] @ neighbours > 0).astype(float))
        share, std = masses @ (2 * near - far), abs(masses) @ abs(near - far)
        return leak + partition.reduce_sum(share), partition.reduce_sum(std)


def _build_indicator(space: Space, boundary: Names, component: int) -> np.ndarray:
    """Ones at the DOFs of that `component` on `boundary`, (N,)."""
    indicator = np.zeros((space.size, space.component_count))
    indicator[space.get_facet_nodes(*get_region_facets(space, boundary)), component] = 1
    return space.layout.max_shared(indicator.T).T.ravel()


def _compute_uncertainty(
    enrichment: PEnrichmentEstimate, system: UnconstrainedSystem, z: np.ndarray
) -> float:
    """The standard deviation from every part of the posterior but the estimated error."""
    projection = enrichment.build_projection("galerkin")
    error = condition_series_prior(enrichment.prolonged_solution, enrichment.modes, projection)
    weights = system.A.T @ z
    space, noise = enrichment.space, error.noise.rmatmat(weights[:, None])
    modes = space.partition.reduce_sum(weights @ error.modes)
    noise = space.layout.sum_shared(noise.reshape(space.size, -1).T)
    noise_std = np.sqrt(space.layout.compute_sum(noise**2))
    return float(np.linalg.norm([*np.delete(modes, error.select_modes(ESTIMATE)), noise_std]))


def _apply_transpose(A: MatrixLike, z: np.ndarray, basis: Basis) -> np.ndarray:
    """The assembler of u ↦ z A u, for the one `basis` that `A` is on."""
    return A.T @ z


def _evaluate_on_curved_domains(
    geometry: GeometryEstimate, enrichment: PEnrichmentEstimate, z: np.ndarray
) -> tuple[list[float], list[np.ndarray]]:
    """The reaction on each reconstruction of the domain; and the best one's load perturbations."""
    values, systems, refinement = [], [], enrichment.field.refinement
    for index, solution in enumerate(geometry.solutions):
        mesh = geometry.domain.build_curved_mesh(refinement, geometry.curved.degree, index > 0)
        embedding = enrichment.problem.embed_user_space(enrichment.embedding.move_to_mesh(mesh))
        systems.append(system := enrichment.model.assemble_unconstrained(embedding))
        value = solution.evaluate_functional(partial(_apply_transpose, system.A, z), None)
        values.append(value.real - z @ system.b)
    return values, systems[0].load_perturbations
