"""A problem with uncertain loads and boundary values."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from ..conditioning.conditioned import Conditioned
from ..conditioning.observations import Observations
from ..conditioning.state import ConditioningState, JointPrior
from ..errors import EstimationError
from ..estimators.geometry import estimate_on_domain, identify_curved_model
from ..fem.curved import reconstruct_domain
from ..fem.overlap import check_overlap
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis, GeometrySpec, SystemFunction
from ..gp.distribution import Distribution
from ..linalg.precision import TINY
from ..linalg.solvers import LinearSolver, create_solver
from ..posterior import Posterior
from ..posterior.series_inference import SeriesInference
from ..problems.base import Problem, ProblemModel
from ..problems.form import FormModel
from ..problems.identified import IdentifiedModel
from ..problems.mesh_dependence import depends_on_mesh
from ..quantities.reactions import Names, Support, build_unconstrained_error
from .joint_prior import build_joint_prior
from .kinds import (
    Amplitudes,
    Coefficient,
    Distributed,
    Input,
    Level,
    Parameter,
    check_parametric_input,
)
from .mesh_error import PilotSampleModel, get_enrichment
from .priors import compute_total_variance
from .system import InputSystem, build_selection_matrix

_MAX_DEVIATION = 2  # times the size for which the numerical error was estimated, which covers it
_RESERVED_NAMES = "u", "mesh", "geometry", "noise", "noise_std"  # keys of the results' dicts


@dataclass(frozen=True, eq=False)
class UncertainInputModel:
    """An `InputModel`: the user's problem with its `inputs`.

    Attributes
    ----------
    trial, mean_system, solver
        The problem on the user's basis, its system for the inputs' means, and that one's solver.
    scales
        The current value of each kernel's scale that is left to be fitted.
    level
        The number of calls of `corrected` that led here.
    error_scale
        The size of the inputs' deviations, in prior standard deviations, for the numerical error.
    """

    inputs: dict[str, Input]
    basis: Basis
    function: SystemFunction | None
    trial: InputSystem
    mean_system: System
    solver: LinearSolver
    scales: Mapping[str, float]
    geometry: GeometrySpec
    level: int = 0
    error_scale: float = 1.0

    @classmethod
    def from_system(
        cls,
        inputs: dict[str, Input],
        basis: Basis,
        function: SystemFunction | None,
        system: System,
        geometry: GeometrySpec,
    ) -> UncertainInputModel:
        """Validate the `inputs`, and factorise the user's `system` with their constraints."""
        space = _get_space(basis, system)
        check_overlap(space)
        trial = InputSystem(inputs, space, lambda: basis, system)
        bounded = _list_bounded(inputs)
        if trial.has_constant_null_space and bounded:
            raise ValueError(
                "A Level conditions the loads on their balance, and only Gaussian priors can be "
                f"conditioned. Give input {bounded[0]!r} a gpfem.Parametric kernel."
            )
        scales = {
            n: 1.0 for n, i in inputs.items() if isinstance(i, Distributed) and i.kernel.missing
        }
        mean_system = trial.build_system(trial.means, system)
        solver = create_solver(trial.A, basis.mesh.dim())
        return cls(dict(inputs), basis, function, trial, mean_system, solver, scales, geometry)

    @property
    def bounded_names(self) -> list[str]:
        return _list_bounded(self.inputs)

    def compute_mean_solution(self) -> np.ndarray:
        """The finite-element solution for the inputs' means, (N,)."""
        level = sum(each.mean for each in self.inputs.values() if isinstance(each, Level))
        return self.trial.subtract_average(self.mean_system.compute_solution(self.solver)) + level

    def build_posterior(self) -> Posterior:
        """The distribution of the solution and the inputs, before any observation."""
        return Posterior(SeriesInference.from_state(ConditioningState(self.build_prior())))

    def rebuild_prior(self, scales: Mapping[str, float]) -> JointPrior:
        return replace(self, scales=scales).build_prior()

    def relinearize_prior(
        self, prior: JointPrior, observations: tuple[Observations, ...]
    ) -> JointPrior:
        return prior

    def rescale_prior(self, prior: JointPrior, conditioned: Conditioned) -> JointPrior:
        """The numerical error grows with an input that the readings put far from its mean."""
        fine, ratio = _get_fine_system(prior), 0.0
        for name, input in self._fill_scales().items():
            if (each := fine.inputs.get(name)) is not None:
                deviation = _build_input_rows(prior, name) @ conditioned.mean - each.mean
                variance = compute_total_variance(input, fine.space.points[:, each.nodes])
                ratio = max(ratio, np.linalg.norm(deviation) / np.sqrt(variance + TINY))
        if ratio <= _MAX_DEVIATION * self.error_scale:
            return prior
        return replace(self, error_scale=ratio).build_prior()

    def estimate_reaction(
        self, prior: JointPrior, distribution: Distribution, boundary: Names, component: int | None
    ) -> tuple[float, float]:
        """That of the pilot sample, plus a linear function of the difference from that sample."""
        if self.trial.has_constant_null_space:
            raise build_unconstrained_error(boundary, component)
        estimate, fields = prior.estimate, prior.fields
        enrichment = get_enrichment(estimate)
        support, model = Support(enrichment, boundary, component), enrichment.model
        assert isinstance(model, PilotSampleModel)
        assert fields.solution.lift is not None
        mean = distribution.compute_mean(sp.eye(fields.solution.lift.shape[1], format="csr"))
        A, z, fine = support.fine.A, support.enriched_z, model.get_input_system(enrichment)
        row = (A.T @ z) @ fields.solution.lift
        change = A @ (fields.solution.lift @ mean - estimate.prolonged_solution[: len(z)])
        for name, pilot in model.evaluate_pilot(fine).items():
            each, rows = fine.inputs[name], _build_input_rows(prior, name)
            row -= z @ each.loads @ rows
            change -= each.loads @ (rows @ mean - each.mean - pilot)
        value, std = support.estimate_reaction(estimate.geometry)
        variance = distribution.compute_covariance(sp.csr_matrix(row)).item()
        return value + z @ change - support.estimate_leak(change)[0], np.sqrt(std**2 + variance)

    def build_prior(self) -> JointPrior:
        trial, base = self.trial, self.trial.base
        current = InputSystem(self.inputs, trial.space, lambda: self.basis, base)
        if self.mean_system.find_difference(current.build_system(current.means, base)):
            raise EstimationError(
                "The mean or the loads of an input have changed since the solve. Read u.posterior "
                "first, or bind the values that they use, as with functools.partial."
            )
        u = self.mean_system.compute_solution(self.solver)
        problem, function = Problem(self.basis, trial.space, base, self.solver, u), self.function
        domain = reconstruct_domain(self.basis.mesh, self.geometry)
        known: ProblemModel
        if function is not None:
            known = FormModel(function, problem, matrix_free=True)
        else:
            known = identify_curved_model(problem, domain) if domain else IdentifiedModel(problem)
        if function is not None and depends_on_mesh(function, problem):
            raise NotImplementedError(
                "Uncertain inputs need equations that do not depend on the mesh size, as "
                "stabilised ones do. Leave out inputs=, or the stabilisation."
            )
        model = PilotSampleModel(self._fill_scales(), trial, self.basis, known)
        system = model.add_pilot_loads(trial, base)
        problem = replace(problem, system=system, u=system.compute_solution(self.solver))
        estimate = estimate_on_domain(problem, model, domain)
        for _ in range(self.level):
            trial = model.get_input_system(get_enrichment(estimate))
            estimate = estimate.estimate_next_level()
        build_corrected = replace(self, level=self.level + 1).build_prior
        prior = build_joint_prior(estimate, model, trial, build_corrected, self.error_scale)
        return replace(prior, inputs=self)

    def _fill_scales(self) -> dict[str, Input]:
        inputs = dict(self.inputs)
        for name, scale in self.scales.items():
            each = inputs[name]
            assert isinstance(each, Distributed)
            inputs[name] = replace(each, kernel=each.kernel.fill_parameters(lambda _, s=scale: s))
        return inputs


def check_inputs(inputs: object) -> None:
    """Refuse anything but a dict of inputs under names that are not reserved."""
    kinds = Distributed | Amplitudes | Level | Parameter | Coefficient
    if not isinstance(inputs, dict) or not all(isinstance(v, kinds) for v in inputs.values()):
        raise TypeError(f"inputs= takes a dict such as {{'f': Source(kernel)}}, not {inputs!r}.")
    for name in inputs:
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise ValueError(f"An input cannot be named {name!r}. Choose another string.")
        if isinstance(inputs[name], Parameter | Coefficient):
            check_parametric_input(name, inputs[name])
    if sum(isinstance(each, Level) for each in inputs.values()) > 1:
        raise ValueError("A problem has one Level. Leave out the others.")


def _get_fine_system(prior: JointPrior) -> InputSystem:
    enrichment = get_enrichment(prior.estimate)
    assert isinstance(enrichment.model, PilotSampleModel)
    return enrichment.model.get_input_system(enrichment)


def _build_input_rows(prior: JointPrior, name: str) -> sp.csr_matrix:
    """From the `prior`'s coefficients to those of an input on V⁺."""
    if name in prior.fields.parameters:
        return prior.fields.parameters[name]
    fine = _get_fine_system(prior)
    nodes = build_selection_matrix(fine.inputs[name].nodes, fine.space.size).T.tocsr()
    return prior.fields.fields[name].lift_rows(nodes)


def _list_bounded(inputs: dict[str, Input]) -> list[str]:
    return [name for name, each in inputs.items() if isinstance(each, Distributed) and each.bounded]


def _get_space(basis: Basis, system: System) -> Space:
    if hasattr(basis, "elem") and not np.iscomplexobj(system.x):
        with suppress(NotImplementedError):
            return Space.from_basis(basis)
    raise NotImplementedError(
        "inputs= needs a real problem; and a system function, unless the elements are continuous "
        "Lagrange ones. Sensors work without it: leave out inputs=, and call posterior.condition."
    )
