"""A simulation whose function takes uncertain parameters and coefficients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..fem.types import Basis
from ..inputs.kinds import Coefficient, Input, Parameter
from ..inputs.model import check_inputs
from ..inputs.parametric.expansions import Values
from ..inputs.parametric.forward import bind_keywords
from ..inputs.parametric.model import ParametricModel
from ..posterior import Posterior
from ..solve.solution import LazyPosterior, Solution, attach_posterior

_DIFFERENCE_STEP = 1e-3  # in ξ; far above the effect of a nonlinear solver's tolerance


def simulate_with_inputs(
    run: Callable[[Callable], Solution], simulate: Callable, basis: Basis, inputs: dict[str, Input]
) -> Solution:
    """Simulate for the means of the `inputs`. `run` is a partial `run_simulation`."""
    check_inputs(inputs)
    for name, input in inputs.items():
        if not isinstance(input, Parameter | Coefficient):
            raise TypeError(
                f"Input {name!r} is a {type(input).__name__}, which gpfem cannot add to a "
                "simulation. Pass it to simulate as a Parameter or a Coefficient."
            )
    model = ParametricModel.from_inputs(inputs, basis, _SimulationModel(run, simulate, inputs))
    return attach_posterior(model.solved.u.copy(), LazyPosterior(model.build_posterior))


@dataclass(frozen=True, eq=False)
class _SimulationModel:
    """A `ForwardModel`."""

    run: Callable[[Callable], Solution]
    simulate: Callable
    inputs: Mapping[str, Input]

    def __call__(self, values: Values) -> _SolvedSimulation:
        solution = self.run(bind_keywords(self.simulate, self.inputs, values))
        if not isinstance(solution, np.ndarray) or solution.ndim != 1:
            raise ValueError("With inputs=, simulate must return one vector of DOFs, of one basis.")
        return _SolvedSimulation(self, values, np.array(solution))


@dataclass(frozen=True, eq=False)
class _SolvedSimulation:
    """A `SolvedModel` that runs the simulation again for every query."""

    model: _SimulationModel
    values: Values
    u: np.ndarray

    difference_step = _DIFFERENCE_STEP

    def solve_nearby(self, others: Sequence[Values]) -> np.ndarray:
        return np.transpose([self.model(values).u - self.u for values in others])

    compute_first_order = solve_nearby

    def is_affected(self, values: Values) -> bool:
        return bool(self.solve_nearby([values]).any())

    def build_posterior(self) -> Posterior:
        model = self.model
        return model.run(bind_keywords(model.simulate, model.inputs, self.values)).posterior
