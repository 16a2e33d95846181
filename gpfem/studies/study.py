"""Solve one problem on a sequence of meshes."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future, as_completed
from functools import partial
from numbers import Real
from traceback import clear_frames
from typing import Any

import numpy as np
import skfem

from ..fem.field import get_assembler
from ..fem.types import Basis, Form, GeometrySpec
from ..progress import create_progress_bar
from .level import EIGENVALUE, LevelTask, StudyLevel
from .problem import Discretization, RefinableProblem, get_mesh
from .report import Study

_RESERVED_NAMES = "L2", "energy", "solution"
_MAX_CELLS = 5_000_000  # in the finest level; more would take minutes and gigabytes


def study(
    system: Callable,
    basis: Basis,
    *,
    levels: int | Iterable = 3,
    functionals: Mapping[str, Form] | None = None,
    quantities: Mapping[str, Callable] | None = None,
    eigenvalue: int | None = None,
    exact: Callable | tuple | Mapping | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    geometry: GeometrySpec = "auto",
    solver: Callable | None = None,
    steps: Mapping[str, float] | None = None,
    warm_start: str | None = None,
) -> Study:
    """Solve on several meshes, and tabulate each one's error bars beside the GCI.

    A level that fails, or Ctrl-C, gives a warning and a study of the levels that finished.

    Parameters
    ----------
    system, basis
        As for `gpfem.solve` or `gpfem.run_simulation`.
    levels : int or sequence of skfem.Mesh
        This many meshes, from that of `basis` by uniform refinement; or the meshes themselves,
        which need not be nested, and take the element and quadrature of `basis`.
    functionals
        Quantities of interest by name, each as for `Posterior.functional`.
    quantities
        Others, as functions of the posterior that return a peak, a reaction or the like.
    eigenvalue
        For an eigenproblem, the index of the one to tabulate as "eigenvalue"; by default 0.
    exact : callable or dict, optional
        The exact solution, from points (dim, n) to values; a tuple of them for a mixed problem.
        Or a dict with that as ``"solution"``, and true values under the functionals' names.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Runs the levels, and is left open.
    progress
        Show a progress bar when the work takes long.
    geometry, solver
        As for `gpfem.solve`. Uniform refinement puts new boundary nodes on the exact boundary.
    steps, warm_start
        As for `gpfem.run_simulation`. Uniform refinement also halves the steps.
    """
    functionals, quantities = _validate_functionals(functionals), dict(quantities or {})
    for name, function in quantities.items():
        if not callable(function) or name in (*functionals, *_RESERVED_NAMES):
            raise ValueError(
                f"Quantity {name!r} needs a name of its own, and a function of the posterior."
            )
    if not (executor is None or hasattr(executor, "submit")):
        raise TypeError(f"executor must be one such as ProcessPoolExecutor(), not {executor!r}.")
    problem = RefinableProblem.from_arguments(
        system, basis, geometry, steps, warm_start, solver, eigenvalue
    )
    names = [*functionals, *quantities, *[EIGENVALUE] * (problem.eigenvalue is not None)]
    task = LevelTask(problem, functionals, quantities, _validate_exact(exact, names))
    meshes = _build_levels(get_mesh(basis), levels, geometry, steps)

    cells = [int(level.mesh.nelements) for level in meshes]
    with create_progress_bar(progress, "Study", len(meshes)) as bar:
        outcomes = _run_levels(task, meshes, executor, bar.update)
    done = [level for level in outcomes if isinstance(level, StudyLevel)]
    errors = {i: error for i, error in enumerate(outcomes) if not isinstance(error, StudyLevel)}
    if not done:
        raise next((e for e in errors.values() if isinstance(e, KeyboardInterrupt)), errors[0])

    failures = [f"The mesh of {cells[i]:,} cells is left out: {errors[i]!r}" for i in errors]
    report = Study(tuple(sorted(done, key=lambda level: -level.h)), tuple(failures))
    for message in (*report.failures, *report.conflicts):
        warnings.warn(message, stacklevel=2)
    return report


def _run_levels(
    task: LevelTask, meshes: list, executor: Executor | None, report_progress: Callable[[], object]
) -> list[StudyLevel | BaseException]:
    """Each mesh's level, or what prevented it."""
    outcomes: list[Any] = [None] * len(meshes)
    futures: dict[Future, int] = {}
    if executor and hasattr(executor, "get_executor"):  # a Dask client has futures of its own kind
        executor = executor.get_executor()

    def store_outcome(i: int, result: Callable[[], StudyLevel]) -> None:
        try:
            outcomes[i] = result()
        except Exception as error:
            clear_frames(error.__traceback__)  # after a MemoryError, they hold the memory
            outcomes[i] = error
        report_progress()

    try:
        for i, mesh in enumerate(meshes):
            if executor is None:
                store_outcome(i, partial(task, mesh))
            else:
                futures[executor.submit(task, mesh)] = i
        for future in as_completed(futures):
            store_outcome(futures[future], future.result)
    except KeyboardInterrupt as interrupt:
        for future, i in futures.items():
            if not future.cancel() and future.done():
                outcomes[i] = future.exception() or future.result()
        return [interrupt if outcome is None else outcome for outcome in outcomes]
    return outcomes


def _build_levels(
    mesh: skfem.Mesh,
    levels: int | Iterable,
    geometry: GeometrySpec,
    steps: Mapping[str, float] | None,
) -> list[Discretization]:
    if isinstance(levels, Iterable) and not isinstance(levels, skfem.Mesh):
        meshes = list(levels)
        if not meshes or any(getattr(m, "refdom", None) is not mesh.refdom for m in meshes):
            raise ValueError(
                "levels must list at least one mesh, each with the same kind of cell as the "
                f"basis's {type(mesh).__name__}, not {[type(m).__name__ for m in meshes]}."
            )
        return [Discretization(each, geometry, steps or {}) for each in meshes]
    if not isinstance(levels, int | np.integer) or levels < 1:
        raise ValueError(f"levels must be a count such as 3, or a list of meshes, not {levels!r}.")
    max_levels = 1 + max(0, int(np.log2(_MAX_CELLS / mesh.nelements) / mesh.dim()))
    if levels > max_levels:
        raise ValueError(
            f"levels={levels} would refine past {_MAX_CELLS:,} cells. Take at most {max_levels} "
            "levels or a coarser mesh, or pass your own meshes, which have no limit."
        )
    sequence = [Discretization.from_mesh(mesh, geometry, steps)]
    while len(sequence) < levels:
        sequence.append(sequence[-1].refine_cells().halve_steps(*steps or {}))
    return sequence


def _validate_functionals(functionals: object) -> dict[str, Form]:
    if functionals is None:
        return {}
    if not isinstance(functionals, Mapping):
        raise TypeError('Name each functional, as in functionals={"mean": form}.')
    for name, form in functionals.items():
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise ValueError(
                f"Rename the functional {name!r}: use a string other than 'L2', 'energy' and "
                "'solution'."
            )
        get_assembler(form)
    return dict(functionals)


def _validate_exact(exact: Any, functionals: list[str]) -> dict[str, Any]:
    if exact is None:
        return {}
    exact = dict(exact) if isinstance(exact, Mapping) else {"solution": exact}
    if callable(exact.get("solution")):
        exact["solution"] = (exact["solution"],)
    for name, value in exact.items():
        if not (
            isinstance(value, tuple | list) and all(map(callable, value))
            if name == "solution"
            else name in functionals and isinstance(value, Real)
        ):
            raise ValueError(
                "exact= takes a function of points, or a dict with one as 'solution' and numbers "
                f"for the functionals {list(functionals)}. It cannot use {name!r}: {value!r}."
            )
    return exact
