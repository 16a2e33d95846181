"""Solve a linear system that has uncertain inputs."""

from collections.abc import Callable, Mapping

from ..fem.space import Space
from ..fem.types import Basis
from ..inputs.kinds import Coefficient, Parameter
from ..inputs.model import UncertainInputModel, check_inputs
from ..inputs.parametric.forward import LinearModel
from ..inputs.parametric.model import ParametricModel
from .arguments import Arguments, call_system_function, validate_linear_arguments
from .request import PosteriorRequest
from .solution import LazyPosterior, Solution, attach_posterior

_UNSUPPORTED = (
    "inputs= needs basis= and one load, with a matrix from condense, enforce or penalize. Leave "
    "out solver=, prior= and projection=."
)


def solve_with_inputs(
    arguments: Arguments,
    request: PosteriorRequest,
    inputs: dict,
    solver: Callable | None,
    options: Mapping[str, object],
) -> Solution:
    """Solve for the means of the `inputs`. `arguments` may start with the user's function."""
    check_inputs(inputs)
    basis, function = request.basis, request.function
    if solver or basis is None or request.prior is not None or request.projection != "galerkin":
        raise TypeError(_UNSUPPORTED)
    keywords = [name for name, each in inputs.items() if isinstance(each, Parameter | Coefficient)]
    if keywords and function is None:
        raise TypeError(
            f"Input {keywords[0]!r} needs a function to pass its values to, and assembled matrices "
            "have none: gpfem.solve(system, basis=basis, inputs=...), with "
            f"system(basis, {keywords[0]})."
        )
    if function is not None and inputs and (keywords or not _is_lagrange(basis)):
        forward = LinearModel(function, basis, inputs, request.geometry)
        parametric = ParametricModel.from_inputs(inputs, basis, forward)
        return attach_posterior(
            parametric.solved.u.copy(), LazyPosterior(parametric.build_posterior)
        )
    if function is not None:
        arguments = call_system_function(function, arguments.b, basis)
    arguments = validate_linear_arguments(arguments, basis, solver, options)
    if not arguments.is_plain or arguments.is_underdetermined:
        raise TypeError(_UNSUPPORTED)
    model = UncertainInputModel.from_system(
        inputs, basis, function, arguments.build_system(), request.geometry
    )
    return attach_posterior(model.compute_mean_solution(), LazyPosterior(model.build_posterior))


def _is_lagrange(basis: Basis) -> bool:
    try:
        return hasattr(basis, "elem") and bool(Space.from_basis(basis))
    except NotImplementedError:
        return False
