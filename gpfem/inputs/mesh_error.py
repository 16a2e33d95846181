"""The mesh error of a problem whose loads are uncertain.

It is measured on the mean load and on samples of the inputs, so it is not zero where the mean is.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from ..estimators.base import ErrorEstimate, ErrorMode
from ..estimators.geometry import GEOMETRY, CurvedEnrichment, GeometryEstimate
from ..estimators.p_enrichment.estimate import PEnrichmentEstimate
from ..fem.embedding import Embedding
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis
from ..gp.gaussian import Gaussian
from ..priors.series import condition_series_prior
from ..problems.base import Perturbation, ProblemModel, UnconstrainedSystem
from ..quantities.enrichment import find_enrichment
from .kinds import Dirichlet, Input, Level
from .priors import draw_pilot_sample
from .system import DiscretizedInput, InputSystem, InputValues, discretize_inputs

_PILOT_WEIGHT = 0.3  # of a sample, added to the mean so that V⁺ is refined for both


class PilotSampleModel:
    """A `ProblemModel` for the mean `inputs` plus a fraction of a pilot sample.

    `trial` is the problem on the user's `basis`, and `base` is the model without the inputs.
    """

    def __init__(
        self, inputs: dict[str, Input], trial: InputSystem, basis: Basis, base: ProblemModel
    ) -> None:
        self.inputs, self._basis, self._base = inputs, basis, base
        self._systems: dict[Space, InputSystem] = {}
        self._space, rng = trial.space, np.random.default_rng(0)
        self._samples = {
            name: draw_pilot_sample(inputs[name], trial.space.points[:, each.nodes], rng)
            for name, each in trial.inputs.items()
        }
        self._pilot: tuple[InputSystem | None, InputValues] = None, {}

    def prepare_next_level(self) -> PilotSampleModel:
        self._base = self._base.prepare_next_level()
        return self

    def assemble_system(self, embedding: Embedding) -> tuple[System, list[Perturbation]]:
        (system, perturbations), space = self._base.assemble_system(embedding), embedding.space
        get_basis = cache(partial(space.build_basis, at_least=self._basis.quadrature))
        fine = InputSystem(self.inputs, space, get_basis, system)
        if space.parent is None:  # the curved copies of a space follow it
            self._systems.clear()
        self._systems = dict([*self._systems.items()][:1]) | {space: fine}
        return self.add_pilot_loads(fine, system), [*map(fine.condense_perturbation, perturbations)]

    def assemble_unconstrained(self, embedding: Embedding) -> UnconstrainedSystem:
        system, space = self._base.assemble_unconstrained(embedding), embedding.space
        loads = self.discretize_loads(space)
        values = self._evaluate_samples(loads, space)
        added = sum(each.loads @ (each.mean + values[name]) for name, each in loads.items())
        return system._replace(b=system.b + added)

    def discretize_loads(self, space: Space) -> dict[str, DiscretizedInput]:
        """The inputs that are loads, on the trial space or on any enriched one."""
        loads = {n: i for n, i in self.inputs.items() if not isinstance(i, Dirichlet | Level)}
        get_basis = partial(space.build_basis, at_least=self._basis.quadrature)
        mask = np.zeros(space.size * space.component_count, bool)
        return discretize_inputs(
            loads, space, (lambda: self._basis) if space is self._space else get_basis, mask
        )

    def get_input_system(self, estimate: PEnrichmentEstimate) -> InputSystem:
        """The problem on the enriched space of `estimate`."""
        if estimate.space not in self._systems:
            self.assemble_system(estimate.problem.embed_user_space(estimate.embedding))
        return self._systems[estimate.space]

    def add_pilot_loads(self, system: InputSystem, base: System) -> System:
        """The `base` system with this model's values of the inputs."""
        pilot = self.evaluate_pilot(system)
        return system.build_system({n: mean + pilot[n] for n, mean in system.means.items()}, base)

    def evaluate_pilot(self, system: InputSystem) -> InputValues:
        """What is added to each input's mean, at the nodes of `system`."""
        if self._pilot[0] is not system:
            self._pilot = system, self._evaluate_samples(system.inputs, system.space)
        return self._pilot[1]

    def _evaluate_samples(self, inputs: dict[str, DiscretizedInput], space: Space) -> InputValues:
        pairs = inputs.items()
        return {n: _PILOT_WEIGHT * self._samples[n](space.points[:, i.nodes]) for n, i in pairs}


def get_enrichment(estimate: ErrorEstimate) -> PEnrichmentEstimate:
    """The p-enrichment of a `PilotSampleModel`, which `estimate` is or adds a geometry error to."""
    enrichment = find_enrichment(estimate)
    assert enrichment is not None
    return enrichment


def build_mesh_error(
    estimate: ErrorEstimate,
    model: PilotSampleModel,
    trial: InputSystem,
    samples: list[InputValues],
    fraction: float,
) -> Gaussian:
    """The solution for the mean inputs, with the errors of their deviations as further modes.

    `trial` is the problem that `estimate` enriches. The outer products of the `samples` sum to the
    inputs' covariance. Their geometry errors count in full, and their mesh errors by `fraction`.
    """
    enrichment = get_enrichment(estimate)
    fine = model.get_input_system(enrichment)
    scaled = [{name: fraction * values for name, values in sample.items()} for sample in samples]
    systems = (fine.build_system(s) for s in (model.evaluate_pilot(fine), *scaled) if s)
    residuals = [_solve_on_trial_space(enrichment, system)[1] for system in systems]
    u = trial.build_system(trial.means, trial.base).compute_solution(enrichment.problem.solver)
    mean, modes = enrichment.embedding.prolongation @ u, enrichment.build_modes(residuals)
    if geometry := estimate.geometry:
        changes = _compute_geometry_errors(geometry, model, fine, samples)
        further = (ErrorMode(change, "data", GEOMETRY) for change in changes)
        modes = replace(modes, low_rank=(*modes.low_rank, *further))
        mean, modes = geometry.extend_mean(mean), geometry.extend_modes(modes)
    error = condition_series_prior(mean, modes, estimate.build_projection("galerkin"))
    if not fine.has_constant_null_space:
        return error
    selection = aslinearoperator(sp.eye(len(fine.base.x), len(mean), format="csr"))
    others = aslinearoperator(sp.diags(1.0 * (np.arange(len(mean)) >= len(fine.base.x))))
    return error.mapped(selection.T @ fine.centering_operator @ selection + others)


def _compute_geometry_errors(
    geometry: GeometryEstimate,
    model: PilotSampleModel,
    fine: InputSystem,
    samples: list[InputValues],
) -> Iterator[np.ndarray]:
    """How the response to each of the `samples` changes on the curved domain, (N⁺,)."""
    straight = get_enrichment(geometry)
    curved = CurvedEnrichment(straight, geometry.domain, geometry.curved.degree)
    inputs = model.get_input_system(curved.estimate)
    for sample in samples:
        u, residual = _solve_on_trial_space(straight, fine.build_system(sample))
        u += straight.solve_correction(straight.system.x - residual.x, residual.b)
        yield curved.solve_system(inputs.build_system(sample), u)[1] - u


def _solve_on_trial_space(
    estimate: PEnrichmentEstimate, system: System
) -> tuple[np.ndarray, Perturbation]:
    """The trial space's Galerkin solution of a `system` on V⁺, and the data that it misses."""
    problem, prolongation = estimate.problem, estimate.embedding.prolongation
    c = estimate.embedding.restriction @ system.x
    load = estimate.test_functions.T @ system.compute_residual(prolongation @ c)
    u = prolongation @ (c + problem.system.constraints.expand_vector(problem.solver.solve(load)))
    return u, Perturbation(
        system.compute_residual(u), np.where(system.dirichlet_mask, system.x - u, 0)
    )
