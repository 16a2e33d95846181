"""Solve a linear system as scikit-fem does, and record it for its posterior."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import skfem
from scipy.sparse.linalg import LinearOperator

from ..estimators.p_enrichment.preparation import prepare_enrichment
from ..fem.system import System
from ..fem.types import MatrixLike
from ..linalg.cache import solver_cache
from ..posterior import Posterior
from ..problems.multipoint import convert_reduced_system
from .arguments import Arguments
from .columns import build_column_posteriors
from .request import PosteriorRequest
from .solution import LazyPosterior, Solution, attach_posterior

_SIMULATION_ROUTE = "Or solve inside simulate(basis), and use gpfem.run_simulation."


def solve_linear(
    arguments: Arguments,
    request: PosteriorRequest,
    solver: Callable | None,
    options: Mapping[str, object],
) -> Solution:
    """Solve with the user's `solver` and its `options`, or by default with a cached direct one."""
    if arguments.is_underdetermined and solver is None:
        return _solve_underdetermined(arguments, request)
    A, b, x, I = arguments
    if solver is None and isinstance(A, LinearOperator):
        raise TypeError("A LinearOperator cannot be factorised: pass solver=solver_iter_pcg().")
    refusal = _find_refusal(arguments, request)
    # A condensed matrix is solved as it is; any other may hold rows from enforce or penalize.
    is_condensed = I is not None and not isinstance(I, tuple)
    load = b.ravel() if b.size == len(b) else b
    system = None if refusal else System.from_arguments(A, load, *(x, I) * is_condensed)

    is_enriched = system is not None and request.prior is None
    idle_task = partial(prepare_enrichment, request.basis) if is_enriched else None

    def solve_directly(A: MatrixLike, b: np.ndarray, **_: object) -> np.ndarray:
        nonlocal system
        reduced = system or System.from_arguments(A, load, *(0 * load, ...) * is_condensed)
        entry = solver_cache.get_entry(reduced.A, request.dim, request, idle_task)
        system = system and replace(system, A=entry.A)  # the steps of a loop share one copy
        if is_condensed:
            return entry.solver.solve(reduced.b)
        return reduced.compute_solution(entry.solver)

    u = np.asarray(skfem.solve(*arguments, solver or solve_directly, **options))
    if not np.isfinite(u).all():
        raise np.linalg.LinAlgError(
            "The solver returned NaN or infinite values: the system is singular, or the solver "
            "does not suit it. Leave out solver= to have the cause named."
        )
    if system is None:
        lazy = LazyPosterior.from_refusal(str(refusal))
    elif isinstance(I, tuple):
        lazy = LazyPosterior(partial(_build_tied_posterior, request, system, I, u.flatten()))
    elif load.ndim > 1:
        lazy = LazyPosterior(partial(build_column_posteriors, request, system, u.copy()))
    else:
        lazy = LazyPosterior(partial(request.build_posterior, system, u.flatten()))
    return attach_posterior(u, lazy)


def _solve_underdetermined(arguments: Arguments, request: PosteriorRequest) -> Solution:
    if not arguments.is_plain or request.basis is None or request.prior is None:
        raise ValueError(
            f"A must be square, and has shape {arguments.shape}. With fewer tests than "
            "unknowns a prior decides the rest: pass basis=, a kernel as prior=, and "
            "projection='l2'."
        )
    posterior = request.build_posterior(arguments.build_system(), None)
    return attach_posterior(posterior.mean(), LazyPosterior(lambda: posterior))


def _find_refusal(arguments: Arguments, request: PosteriorRequest) -> str | None:
    """Why the system can have no posterior, whatever its entries."""
    A, b, x, I = arguments
    if request.basis is None:
        return "A posterior needs the basis: gpfem.solve(A, b, x, I, basis=basis)."
    if isinstance(A, LinearOperator):
        return (
            f"Error bars need the entries of A, which a LinearOperator lacks. {_SIMULATION_ROUTE}"
        )
    if isinstance(I, tuple) and (b.size > len(b) or x.any()):
        return f"Error bars for mpc need one load, and the x that it returned. {_SIMULATION_ROUTE}"
    return None


def _build_tied_posterior(
    request: PosteriorRequest, reduced: System, I: tuple, u: np.ndarray
) -> Posterior:
    system, ties = convert_reduced_system(reduced, *I)
    return request.build_posterior(system, u, ties=ties)
