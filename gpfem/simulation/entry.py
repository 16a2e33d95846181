"""`gpfem.run_simulation`."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
import skfem

from ..errors import EstimationError
from ..estimators.simulation.column import Column
from ..estimators.simulation.combined import estimate_simulation_error
from ..estimators.simulation.function import SimulationFunction, copy_as_columns
from ..estimators.simulation.hierarchy import MeshHierarchy
from ..estimators.simulation.reruns import Reruns
from ..fem.curved import check_geometry
from ..fem.types import Basis, GeometrySpec
from ..gp.gaussian import MESH
from ..inputs.kinds import Input
from ..posterior import Posterior, PosteriorSequence
from ..solve.solution import LazyPosterior, attach_posterior
from .inference import build_simulation_posterior
from .uncertain import simulate_with_inputs

_RESERVED_NAMES = MESH, "geometry", "noise"  # the other keys of Posterior.variance_split


def run_simulation(
    simulate: Callable,
    *,
    basis: Basis,
    steps: Mapping[str, float] | None = None,
    warm_start: str | None = None,
    inputs: dict[str, Input] | None = None,
    geometry: GeometrySpec = "auto",
    executor: Executor | None = None,
    progress: bool = True,
) -> Any:
    """Call ``simulate(basis, **steps)``, and attach the posterior of the exact solution.

    The first use of the posterior calls `simulate` again, with smaller steps and on finer meshes.

    Parameters
    ----------
    simulate
        Any repeatable computation that builds its problem from its arguments. It returns DOFs of
        `basis`: shape (N,), or (N, n) for n output times that do not depend on the steps.
    basis : skfem.CellBasis or tuple of them
        With a tuple, whose meshes may differ, `simulate` takes and returns tuples.
    steps : dict, optional
        By keyword, each discretisation parameter that tends to zero, such as ``{"dt": 0.01}``.
        gpfem divides them by integers.
    warm_start : str, optional
        A keyword through which `simulate` accepts a starting guess: None at first, and then a
        solution on the basis that it is given.
    inputs : dict of gpfem.inputs.Parameter or Coefficient, optional
        Uncertain values that `simulate` takes by keyword. It must then return one vector.
    geometry : {"auto", "mesh"} or dict
        As for `gpfem.solve`.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Runs the reruns, and is left open.
    progress
        Show a progress bar when the reruns take long.

    Returns
    -------
    Solution or tuple of them
        What `simulate` returns, with ``.posterior``; for column i, ``.posterior[i]``.
    """
    is_tuple = isinstance(basis, tuple)
    bases, steps = basis if is_tuple else (basis,), {} if steps is None else steps
    _check_arguments(simulate, bases, steps, warm_start, executor)
    _check_geometry(geometry, bases)
    if inputs is not None:
        run = partial(
            run_simulation,
            basis=basis,
            steps=steps,
            warm_start=warm_start,
            geometry=geometry,
            executor=executor,
            progress=progress,
        )
        return simulate_with_inputs(run, simulate, basis, inputs)
    if executor is not None and hasattr(executor, "get_executor"):  # Dask has futures of its own
        executor = executor.get_executor()
    function = SimulationFunction(simulate, dict(steps), warm_start, is_tuple)
    undivided = (1,) * len(steps)
    result = function.call_function(bases, undivided)
    try:
        arrays = function.check_result(result, bases, undivided)
    except EstimationError as error:
        return _attach_refusal(result, error)
    function = replace(function, column_shapes=tuple(array.shape[1:] for array in arrays))
    solutions = copy_as_columns(arrays)

    @cache
    def get_reruns() -> Reruns:
        return Reruns(function, MeshHierarchy(bases, geometry), solutions, executor, progress)

    def build_posterior(member: int, index: int) -> Posterior:
        column = Column(get_reruns(), member, index)
        return build_simulation_posterior(estimate_simulation_error(column), column.solution)

    def build_posteriors(member: int) -> Posterior | PosteriorSequence:
        if not function.column_shapes[member]:
            return build_posterior(member, 0)
        return PosteriorSequence(partial(build_posterior, member), solutions[member].shape[1])

    results = tuple(
        attach_posterior(array, LazyPosterior(partial(build_posteriors, member)))
        for member, array in enumerate(arrays)
    )
    return results if is_tuple else results[0]


def _attach_refusal(result: object, error: EstimationError) -> object:
    """Return a result of the wrong shape all the same, since it may have taken long."""
    if isinstance(result, tuple):
        return tuple(_attach_refusal(member, error) for member in result)
    try:
        array = np.asarray(result)
    except ValueError:  # a ragged list
        raise error from None
    if array.dtype.kind not in "biufc":
        raise error
    return attach_posterior(array, LazyPosterior.from_refusal(str(error)))


def _check_geometry(geometry: GeometrySpec, bases: tuple[Basis, ...]) -> None:
    """Each named boundary must belong to one of the meshes."""
    check_geometry(geometry, None)
    if isinstance(geometry, Mapping):
        known = {name for basis in bases for name in basis.mesh.boundaries or {}}
        check_geometry({k: v for k, v in geometry.items() if k not in known}, bases[0])


def _check_arguments(
    simulate: object, bases: tuple, steps: object, warm_start: object, executor: object
) -> None:
    if not callable(simulate):
        raise TypeError(f"simulate must be a function of a basis, not a {type(simulate).__name__}.")
    if not bases or not all(isinstance(basis, skfem.CellBasis) for basis in bases):
        raise TypeError(f"basis= must be a skfem.Basis or a tuple of them, not {bases!r}.")
    if not isinstance(steps, Mapping):
        raise TypeError(f"steps= must be a dict such as {{'dt': 0.01}}, not {steps!r}.")
    for name, step in steps.items():
        if not (isinstance(step, Real) and 0 < float(step) < np.inf):
            raise ValueError(f"steps[{name!r}] must be a positive number, not {step!r}.")
        if name in (*_RESERVED_NAMES, warm_start):
            raise ValueError(f"The name {name!r} has another use. Rename that key of steps=.")
    if not (warm_start is None or isinstance(warm_start, str)):
        raise TypeError(f"warm_start= must name a keyword of simulate, not {warm_start!r}.")
    if not (executor is None or hasattr(executor, "submit")):
        raise TypeError(f"executor must be one such as ProcessPoolExecutor(), not {executor!r}.")
