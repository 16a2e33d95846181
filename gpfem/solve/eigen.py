"""Solve an eigenproblem as scikit-fem does, and record it for its posteriors."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.sparse.linalg import LinearOperator

from ..errors import EstimationError
from ..estimators.eigen import EigenEstimator, Pencil, ShiftedSolver, build_eigen_estimator
from ..fem.field import count_dofs
from ..fem.system import as_matrix
from ..linalg.solvers import create_solver
from ..posterior import Posterior, PosteriorSequence, build_posterior
from .arguments import Arguments
from .request import PosteriorRequest
from .solution import LazyPosterior, Solution, attach_posterior

_DEFAULT_SHIFT = 10  # that of skfem.utils.solver_eigen_scipy


def solve_eigenproblem(
    arguments: Arguments,
    request: PosteriorRequest,
    solver: Callable | None,
    options: Mapping[str, object],
) -> tuple[Solution, Solution]:
    """The eigenvalues and the modes, from the user's `solver` or from scikit-fem's default one."""
    known = None
    if solver is None:
        options, known = _add_inverse(arguments, request.dim, options)
    values, modes = map(np.asarray, skfem.solve(*arguments, solver, **options))
    if refusal := _find_refusal(arguments, request, modes):
        lazy = LazyPosterior.from_refusal(refusal)
        return attach_posterior(values, lazy), attach_posterior(modes, lazy)
    copies = Arguments(*(part.copy() if hasattr(part, "copy") else part for part in arguments))
    stored = modes.copy()
    estimator = LazyPosterior(
        partial(_build_estimator, request, copies, values.copy(), stored, known)
    )
    build = partial(_build_mode_posterior, estimator, request, stored)
    sequence = PosteriorSequence(build, len(values))
    return (
        attach_posterior(values, LazyPosterior(partial(_build_value_posterior, estimator))),
        attach_posterior(modes, LazyPosterior(lambda: sequence)),
    )


def _add_inverse(
    arguments: Arguments, dim: int | None, options: Mapping[str, object]
) -> tuple[Mapping[str, object], ShiftedSolver | None]:
    """Give ARPACK gpfem's factorisation, and a fixed start so that results repeat."""
    K, M, shift = arguments.A, arguments.b, options.get("sigma", _DEFAULT_SHIFT)
    if not (sp.issparse(K) and isinstance(shift, int | float)) or "OPinv" in options:
        return options, None
    shifted = as_matrix(K - shift * M)
    options = {"v0": np.random.default_rng(0).uniform(-1, 1, K.shape[0]), **options}
    with suppress(np.linalg.LinAlgError):  # the shift is an eigenvalue, which SciPy tolerates
        solver = create_solver(shifted, dim)
        options["OPinv"] = LinearOperator(shifted.shape, solver.solve, dtype=shifted.dtype)
        return options, ShiftedSolver(shift, solver)
    return options, None


def _find_refusal(arguments: Arguments, request: PosteriorRequest, modes: np.ndarray) -> str | None:
    if request.basis is None:
        return "A posterior needs the basis: gpfem.solve(K, M, x, I, basis=basis)."
    if request.prior is not None:
        return "An eigenproblem has error bars under the default prior only. Leave out prior=."
    if isinstance(arguments.I, tuple) or isinstance(arguments.A, LinearOperator):
        return (
            "Error bars for an eigenproblem need assembled matrices from condense, enforce or "
            "penalize. For periodic conditions, use a periodic mesh."
        )
    if len(modes) != count_dofs(request.basis):
        return (
            f"The modes have {len(modes)} DOFs, but basis= has {count_dofs(request.basis)}. Pass "
            "all that condense returns: gpfem.solve(*condense(K, M, D=D), basis=basis)."
        )
    return None


def _build_estimator(
    request: PosteriorRequest,
    arguments: Arguments,
    values: np.ndarray,
    modes: np.ndarray,
    known: ShiftedSolver | None,
) -> EigenEstimator:
    pencil = Pencil.from_arguments(*arguments)
    if not (np.isfinite(values).all() and np.isfinite(modes).all()):
        raise EstimationError("The solver returned NaN or infinite eigenvalues. Change sigma=.")
    if (
        pencil.K.shape != arguments.A.shape
        or np.iscomplexobj(arguments.A)
        or np.iscomplexobj(arguments.b)
    ):
        known = None
    return build_eigen_estimator(
        request.basis, request.function, pencil, values, modes, request.geometry, known
    )


def _get_estimator(lazy: LazyPosterior) -> EigenEstimator:
    estimator = lazy.get_posterior()
    assert isinstance(estimator, EigenEstimator)
    return estimator


def _build_value_posterior(lazy: LazyPosterior) -> object:
    from scipy.stats import norm

    estimator = _get_estimator(lazy)
    errors = estimator.estimate_values()
    if errors.is_reordered.any():
        warnings.warn(
            f"The mesh has missed or reordered modes: those at indices "
            f"{np.flatnonzero(errors.is_reordered).tolist()} have another rank in the exact "
            "spectrum. Each interval covers both the eigenvalue of that mode and the eigenvalue of "
            "that rank. Refine the mesh to separate them.",
            RuntimeWarning,
            stacklevel=4,
        )
    return norm(estimator.problem.values.copy(), errors.std)


def _build_mode_posterior(
    lazy: LazyPosterior, request: PosteriorRequest, modes: np.ndarray, index: int
) -> Posterior:
    estimator = _get_estimator(lazy)
    mode = modes[:, index].copy()
    mode = mode if np.iscomplexobj(estimator.problem.modes) else mode.real
    return build_posterior(estimator.estimate_mode(index), mode, request.projection)
