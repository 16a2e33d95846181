"""The joint prior of a solution and its parametric inputs, linearised to suit the readings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.sparse.linalg import aslinearoperator

from ...conditioning.conditioned import Conditioned
from ...conditioning.joint import Joint
from ...conditioning.observations import Observations
from ...conditioning.state import ConditioningState, JointPrior
from ...errors import EstimationError
from ...estimators.base import ErrorEstimate
from ...fem.embedding import Embedding
from ...fem.field import Field, get_member_bases
from ...fem.space import Space
from ...fem.types import Basis
from ...fem.views import SOLUTION, FieldSet
from ...gp.distribution import Distribution
from ...gp.gaussian import MESH, Gaussian
from ...linalg.chunks import check_array_size
from ...meshes.refine import Refinement
from ...posterior import Posterior, get_series_inference
from ...quantities.enrichment import find_enrichment
from ...quantities.reactions import Names, estimate_reaction
from ..fields import build_input_field, lift_field
from ..kinds import Coefficient, Distributed, Input, Parameter
from ..system import build_selection_matrix
from .calibration import STEP_TOLERANCE, Estimate, LeastSquaresProblem
from .expansions import Coordinates, get_input_nodes
from .forward import ForwardModel, IndefiniteError, SolvedModel, SolvedSystem
from .linearization import Linearization, compute_jacobian, compute_moments, linearize_statistically

_MAX_ROUNDS = 6  # of estimating the numerical error again at the new minimum; two are usual
_ROUND_TOLERANCE = 5 * STEP_TOLERANCE  # posterior std; over this, that error changes negligibly
_TAIL_Z = 3.1  # the operator must keep its sign up to here, which leaves a probability of 0.1%
_LINEAR_ELEMENTS = {"Line": "P1", "Tri": "P1", "Quad": "1", "Tet": "P1", "Hex": "1"}


@dataclass(frozen=True, eq=False)
class ParametricModel:
    """An `InputModel` whose `inputs` enter the `forward` model in any way.

    Attributes
    ----------
    nodal_field
        Quadratic Lagrange functions on the user's mesh, in which the inputs' fields are reported.
    xi, solved
        Where the numerical error is estimated: coordinates, or None for the inputs' means; and the
        solution there.
    level
        The number of calls of `corrected` that led here.
    posterior
        After calibration, the mean of the coordinates and a square root of their covariance.
    """

    inputs: Mapping[str, Input]
    forward: ForwardModel
    coordinates: Coordinates
    nodal_field: Any  # a `Field`, or None if no input is a field
    xi: np.ndarray | None
    solved: SolvedModel
    level: int = 0
    posterior: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def from_inputs(
        cls, inputs: Mapping[str, Input], basis: Basis, forward: ForwardModel
    ) -> ParametricModel:
        """Solve for the means of the `inputs`."""
        has_fields = any(isinstance(each, Distributed | Coefficient) for each in inputs.values())
        nodal_field: Any = (
            _build_nodal_field(get_member_bases(basis)[0].mesh) if has_fields else None
        )
        coordinates = Coordinates.from_inputs(inputs, nodal_field and nodal_field.space)
        solved = forward(coordinates.compute_values(None))
        return cls(dict(inputs), forward, coordinates, nodal_field, None, solved)

    @property
    def scales(self) -> Mapping[str, float]:
        return {}

    @property
    def bounded_names(self) -> list[str]:
        return []

    def build_posterior(self) -> Posterior:
        """The distribution of the solution and the inputs, before any observation."""
        size = self.coordinates.size
        check_array_size(4 * size * len(self.solved.u), "Use a coarser mesh, or smoother kernels.")
        self._check_inputs()
        inference = get_series_inference(self.solved.build_posterior())
        prior = self._join_prior(inference.state.prior, np.zeros(size), self._linearize_prior())
        return Posterior(type(inference)(ConditioningState(prior)))

    def rebuild_prior(self, scales: Mapping[str, float]) -> JointPrior:
        raise NotImplementedError("A parametric model has no scales to fit.")

    def relinearize_prior(
        self, prior: JointPrior, observations: tuple[Observations, ...]
    ) -> JointPrior:
        model, base = self, prior.base
        assert base is not None
        xi = np.zeros(self.coordinates.size) if self.xi is None else self.xi
        solved = (
            self.solved
            if self.xi is not None
            else self.forward(self.coordinates.compute_values(xi))
        )
        for _ in range(_MAX_ROUNDS):
            estimate = model._build_least_squares(base, observations).find_minimum(xi, solved)
            if model.xi is not None and estimate.measure_distance(model.xi) < _ROUND_TOLERANCE:
                model = replace(model, posterior=(estimate.xi, estimate.root))
                return model._join_prior(base, estimate.xi, model._linearize_posterior(estimate))
            xi, solved = estimate.xi, estimate.solved
            model = replace(model, xi=xi, solved=solved)
            base = model._build_base_prior()
        raise EstimationError(
            f"The inputs {[*self.inputs]} and the numerical error did not converge together. "
            "Refine the mesh, or check the readings and noise_std."
        )

    def rescale_prior(self, prior: JointPrior, conditioned: Conditioned) -> JointPrior:
        return prior  # `relinearize_prior` has estimated the error at the calibrated inputs

    def estimate_reaction(
        self, prior: JointPrior, distribution: Distribution, boundary: Names, component: int | None
    ) -> tuple[float, float]:
        """That at `xi`, plus a regression of its change over the range of the coordinates."""
        value, std = estimate_reaction(prior.estimate, boundary, component)
        assert isinstance(self.solved, SolvedSystem)  # a simulation has been refused
        compute_reaction = self.solved.build_reaction_function(boundary, component)
        start = compute_reaction(self.solved.values)

        def compute_change(xi: np.ndarray) -> np.ndarray:
            values = map(self.coordinates.compute_values, xi.T)
            return np.array([[compute_reaction(each) - start for each in values]])

        size = self.coordinates.size
        centre, root = self.posterior or (np.zeros(size), np.eye(size))
        offset, spread = compute_moments(compute_change, centre, root)
        return value + offset, np.hypot(std, spread)

    @property
    def _is_linear(self) -> bool:
        return not any(isinstance(each, Parameter | Coefficient) for each in self.inputs.values())

    def _check_inputs(self) -> None:
        """Refuse an input that has no effect, or whose tails make the operator indefinite."""
        means = self.coordinates.compute_values(None)
        for name, expansion in self.coordinates.expansions.items():
            direction = np.ones(expansion.size) / np.sqrt(expansion.size)
            tails = (
                means | {name: expansion.compute_value(s * _TAIL_Z * direction)} for s in (1, -1)
            )
            try:
                is_used = [self.solved.is_affected(values) for values in tails]
            except IndefiniteError as error:
                raise _build_indefinite_error([name]) from error
            if not any(is_used):
                raise EstimationError(
                    f"Input {name!r} has no effect: the function does not use it, or it acts only "
                    "on constrained DOFs. Use its value in the problem, or leave it out of inputs=."
                )

    def _solve_nearby(self, solved: SolvedModel, xi: np.ndarray) -> np.ndarray:
        """u at each column of `xi`, less that of this model: (N, k)."""
        try:
            changes = solved.solve_nearby([*map(self.coordinates.compute_values, xi.T)])
        except IndefiniteError as error:
            names = [n for n, i in self.inputs.items() if getattr(i, "positive", True) is False]
            raise _build_indefinite_error(names or [*self.inputs]) from error
        return changes if solved is self.solved else changes + (solved.u - self.solved.u)[:, None]

    def _linearize_prior(self) -> Linearization:
        xi = np.zeros(self.coordinates.size)

        def get_jacobian() -> np.ndarray:
            return compute_jacobian(
                self.forward(self.coordinates.compute_values(xi)), self.coordinates, xi
            )

        if self._is_linear:
            return _build_tangent(0 * self.solved.u, get_jacobian())
        return linearize_statistically(
            partial(self._solve_nearby, self.solved), get_jacobian, xi, np.eye(len(xi))
        )

    def _linearize_posterior(self, estimate: Estimate) -> Linearization:
        if self._is_linear:
            return _build_tangent(estimate.solved.u - self.solved.u, estimate.jacobian)
        solve = partial(self._solve_nearby, estimate.solved)
        return linearize_statistically(solve, lambda: estimate.jacobian, estimate.xi, estimate.root)

    def _build_base_prior(self) -> JointPrior:
        """The distribution of the solution for exactly known inputs."""
        prior = get_series_inference(self.solved.build_posterior()).state.prior
        prolongation = _get_prolongation(prior.estimate)
        for _ in range(self.level):
            if find_enrichment(prior.estimate) is None:
                raise EstimationError("With these inputs, corrected() needs Lagrange elements.")
            prior = prior.build_corrected()
            step = _get_prolongation(prior.estimate)
            prolongation = step @ prolongation[: step.shape[1]]
        return replace(prior, lift=prolongation)

    def _build_least_squares(
        self, base: JointPrior, observations: tuple[Observations, ...]
    ) -> LeastSquaresProblem:
        size = self.coordinates.size
        prior = self._join_prior(
            base,
            np.zeros(size),
            _build_tangent(0 * self.solved.u, np.zeros((len(self.solved.u), size))),
        )
        rows = sp.vstack([group.build_rows(prior.fields) for group in observations], "csr")
        blocks, parts = prior.distribution.split_rows(rows), prior.distribution.parts
        on_solution = blocks[next(iter(self.inputs))][:, : len(self.solved.u)]
        values = np.concatenate([group.values for group in observations])
        return LeastSquaresProblem(
            self.forward,
            self.coordinates,
            observations,
            values - prior.distribution.compute_mean(rows) + on_solution @ self.solved.u,
            on_solution,
            np.hstack([blocks[name] @ parts[name].modes for name in self.inputs]),
            sum(parts[n].drop_modes().compute_covariance(blocks[n]) for n in self.inputs)
            + parts[MESH].compute_covariance(blocks[MESH]),
        )

    def _join_prior(
        self, base: JointPrior, centre: np.ndarray, linear: Linearization
    ) -> JointPrior:
        """Each input's part has the response of the solution, (N,), then its own latent values."""
        error, size = base.distribution.parts[MESH], len(self.solved.u)
        prolongation = _get_prolongation(base.estimate) if base.lift is None else base.lift
        offset = linear.offset - linear.jacobian @ centre
        parts = {MESH: replace(error, mean=error.mean + prolongation @ offset)}
        lifts, columns, nodes = [sp.eye(len(error.mean), format="csr")], {}, {}
        space = self.nodal_field and self.nodal_field.space
        for name, part in self.coordinates.slices.items():
            nodes[name] = get_input_nodes(self.inputs[name], space)
            points = space.points[:, nodes[name]] if len(nodes[name]) else np.zeros((0, 0))
            mean, modes, stds = self.coordinates.expansions[name].tabulate_latent(points)
            fractions = linear.owners[part].sum(axis=0)
            residual = (linear.residual * np.sqrt(fractions))[:, fractions > 0]
            modes = np.block(
                [
                    [linear.jacobian[:, part], residual],
                    [modes, np.zeros((len(mean), residual.shape[1]))],
                ]
            )
            noise = sp.diags(stds, -size, (size + len(mean), len(mean)), format="csr")
            parts[name] = Gaussian(np.append(np.zeros(size), mean), modes, aslinearoperator(noise))
            lifts += [prolongation, sp.csr_matrix((len(error.mean), len(mean)))]
            end = sum(lift.shape[1] for lift in lifts)
            columns[name] = np.arange(end - len(mean), end)
        lift = sp.hstack(lifts, "csr")
        rows = {n: build_selection_matrix(c, lift.shape[1]).T.tocsr() for n, c in columns.items()}
        fields = {SOLUTION: lift_field(base.fields.solution, lift)}
        for name, input in self.inputs.items():
            if isinstance(input, Distributed | Coefficient):
                values = build_selection_matrix(nodes[name], space.size) @ rows.pop(name)
                fields[name] = build_input_field(self.nodal_field, input, values)
        field_set = FieldSet(
            fields,
            rows,
            frozenset(n for n, each in self.inputs.items() if isinstance(each, Parameter)),
            frozenset(n for n, each in self.coordinates.expansions.items() if each.is_logarithmic),
        )
        correct = partial(replace(self, level=self.level + 1)._build_corrected, centre, linear)
        return JointPrior(base.estimate, field_set, Joint(parts), correct, (), self, lift, base)

    def _build_corrected(self, centre: np.ndarray, linear: Linearization) -> JointPrior:
        return self._join_prior(self._build_base_prior(), centre, linear)


def _get_prolongation(estimate: ErrorEstimate) -> sp.csr_matrix:
    return estimate.build_projection("galerkin").prolongation


def _build_tangent(offset: np.ndarray, jacobian: np.ndarray) -> Linearization:
    return Linearization(offset, jacobian, jacobian[:, :0], np.zeros((jacobian.shape[1], 0)))


def _build_indefinite_error(names: list[str]) -> EstimationError:
    return EstimationError(
        f"The prior of input {' or '.join(map(repr, names))} makes the operator indefinite with a "
        "probability of 0.1% or more. Pass positive=True, or give a smaller std."
    )


def _build_nodal_field(mesh: skfem.Mesh) -> Field:
    """Quadratic functions on `mesh`, whose DOFs are the vertices."""
    cell = mesh.refdom.__name__.removeprefix("Ref")
    basis = skfem.Basis(mesh, getattr(skfem, f"Element{cell}{_LINEAR_ELEMENTS[cell]}")())
    embedding = Embedding(Space.from_basis(basis), Refinement.identity(mesh))
    spaces = embedding.trial, embedding.space, embedding.refinement
    weights: Callable = np.asarray  # `build_input_field` supplies its own
    return Field(basis, *spaces, embedding.restriction, weights)
