"""The error that SciPy's iterative solvers and integrators leave in a simulation.

A loose tolerance cannot be seen in the results, because every rerun has it. So one rerun is
observed: each call of a solver is repeated here with a tighter tolerance, and the results are
compared. The observed call and its result are not changed.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from traceback import walk_stack
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

from ...linalg.precision import TINY
from ...monitoring import monitor_events

_TOLERANCE_FACTOR, _MIN_RTOL = 1e-3, 1e-11  # the tighter tolerance; less is below rounding errors
_MINRES_RTOL = 1e-14  # its test divides by the norms of A and x, so it stops far earlier
_IVP_TOLERANCES = {"rtol": 1e-3, "atol": 1e-6}  # the defaults of solve_ivp
_MAX_NEWTON_STEPS = 50  # from a returned root; bounds the cost where rounding stalls the residual
_SOLVER_NAMES = {
    "scipy.integrate": ("solve_ivp",),
    "scipy.optimize": ("anderson", "broyden1", "broyden2", "newton_krylov", "root"),
    "scipy.sparse.linalg": tuple(
        ["bicg", "bicgstab", "cg", "cgs", "gcrotmk", "gmres", "lgmres", "minres", "qmr", "tfqmr"]
    ),
}


class SolverError(NamedTuple):
    """The sum of the relative errors of a solver's calls, and their loosest `tolerances`."""

    name: str
    relative_error: float
    tolerances: dict[str, float]

    def format_remedy(self, factor: float) -> str:
        """The arguments that reduce the error by about this `factor`."""
        values = {key: factor * value for key, value in self.tolerances.items()}
        if self.name == "minres":
            values["rtol"] = min(values["rtol"], _MINRES_RTOL)
        arguments = " and ".join(f"{key}={value:.1g}" for key, value in values.items())
        limit = "" if self.name == "solve_ivp" else ", with a maxiter that lets it converge"
        return f"Pass {arguments} or less{limit}."


@contextmanager
def measure_solver_errors() -> Iterator[dict[str, SolverError]]:
    """Collect the error of each solver that this thread calls, by its name."""
    solvers = list_scipy_solvers()
    calls: dict[FrameType, dict] = {}
    errors: dict[str, SolverError] = {}

    def record_call(code: CodeType, _: int) -> None:
        if not is_inner_solver(frame := sys._getframe(2)):
            calls[frame] = dict(frame.f_locals)

    def record_return(code: CodeType, _: int, result: object) -> None:
        if (arguments := calls.pop(sys._getframe(2), None)) is None:
            return
        solver, measure = solvers[code]
        error, tolerances = measure(solver, arguments, result)
        previous = errors.get(name := code.co_name, SolverError(name, 0.0, tolerances))
        loosest = {key: max(value, previous.tolerances[key]) for key, value in tolerances.items()}
        errors[name] = SolverError(name, previous.relative_error + error, loosest)

    events = sys.monitoring.events
    callbacks: dict[int, Callable] = {events.PY_START: record_call, events.PY_RETURN: record_return}
    with monitor_events(callbacks, dict.fromkeys(callbacks, solvers)):
        yield errors


@cache
def list_scipy_solvers() -> dict[CodeType, tuple[Callable, Callable]]:
    """Each solver by its code, and the function that measures its error."""
    measures: tuple[Callable, ...] = (
        _measure_integrator_error,
        _measure_root_error,
        _measure_krylov_error,
    )
    return {
        inspect.unwrap(solver).__code__: (solver, measure)
        for (module, names), measure in zip(_SOLVER_NAMES.items(), measures, strict=True)
        for solver in (getattr(import_module(module), name) for name in names)
    }


def is_inner_solver(frame: FrameType) -> bool:
    """Whether a nonlinear solver or gpfem's own made this call, and so controls its error."""
    for caller, _ in walk_stack(frame.f_back):
        module = caller.f_globals.get("__name__", "")
        if module.startswith(("scipy.optimize", "gpfem.linalg")):
            return True
        if not module.startswith("scipy."):
            break
    return False


def _measure_krylov_error(
    solver: Callable, arguments: dict, result: tuple[np.ndarray, int]
) -> tuple[float, dict[str, float]]:
    x = result[0]
    tolerances = {key: float(arguments[key]) for key in ("rtol", "atol") if key in arguments}
    keys = arguments.keys() & {"M", "M1", "M2", "restart", "shift"}
    options = {key: arguments[key] for key in keys} | _tighten_tolerances(tolerances)
    if solver.__name__ == "minres":
        options["rtol"] = _MINRES_RTOL
    reference = solver(arguments["A"], arguments["b"], x.copy(), **options)[0]
    return _compute_relative_error(x, reference), tolerances


def _measure_integrator_error(
    solver: Callable, arguments: dict, result: dict
) -> tuple[float, dict[str, float]]:
    options = _IVP_TOLERANCES | arguments["options"]
    tolerances = {key: float(np.max(options[key])) for key in _IVP_TOLERANCES}
    is_history = arguments["t_eval"] is not None or arguments["dense_output"]
    times, start = result["t"][0 if is_history else -1 :], arguments["t_span"][0]
    if not len(times) or times[-1] == start:
        return 0.0, tolerances
    options |= _tighten_tolerances({key: np.asarray(options[key]) for key in _IVP_TOLERANCES})
    options |= {key: arguments[key] for key in ("method", "vectorized", "args")}
    options.pop("first_step", None)  # it may exceed the shortened interval
    tight = solver(arguments["fun"], (start, times[-1]), arguments["y0"], t_eval=times, **options)
    if not tight.success:
        return np.inf, tolerances
    states = result["y"].T[-len(times) :]
    return max(map(_compute_relative_error, states, tight.y.T, strict=True)), tolerances


def _measure_root_error(
    solver: Callable, arguments: dict, result: np.ndarray | dict
) -> tuple[float, dict[str, float]]:
    """Continue from the returned root, by Newton's method."""
    optimize = import_module("scipy.optimize")
    is_root = isinstance(result, dict)
    x = np.array(result["x"] if isinstance(result, dict) else result)

    def compute_residual(u: np.ndarray) -> np.ndarray:
        if not is_root:
            return arguments["F"](u)
        extra = arguments["args"]
        value = arguments["fun"](u, *(extra if isinstance(extra, tuple) else (extra,)))
        return value[0] if arguments["jac"] is True else value

    norm, iterates = float(np.abs(compute_residual(x.copy())).max()), [x]
    # Both exceptions occur when the residual has reached its rounding error.
    with suppress(optimize.NoConvergence, ValueError):
        optimize.newton_krylov(
            compute_residual,
            x.copy(),
            inner_M=arguments.get("inner_M"),
            f_tol=_TOLERANCE_FACTOR * norm,
            maxiter=_MAX_NEWTON_STEPS,
            callback=lambda u, _: iterates.append(u),
        )
    key = "options['fatol']" if is_root else "f_tol"
    return _compute_relative_error(x.ravel(), iterates[-1].ravel()), {key: norm}


def _tighten_tolerances(tolerances: dict) -> dict:
    tighter = {key: _TOLERANCE_FACTOR * value for key, value in tolerances.items()}
    return tighter | {"rtol": np.maximum(tighter["rtol"], _MIN_RTOL)}


def _compute_relative_error(x: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(x - reference) / (np.linalg.norm(reference) + TINY))
