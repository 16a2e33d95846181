"""Linearise the solution in the inputs' coordinates, over a Gaussian range of them.

A tangent gives too narrow an interval even for u = 1/k with k known to 30%. So the slope, the
offset and the residual are those of a regression over the range (statistical linearisation).
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...linalg.precision import TINY
from .expansions import Coordinates
from .forward import SolvedModel

logger = logging.getLogger(__name__)

_SIGMA_STEP = 3**0.5  # standard deviations: the three-point Gauss-Hermite rule
_MAX_SIGMA_COORDINATES = 12  # with more, pairs of them interact too much for that rule
# Limits for that rule, over the linear term: its quadratic term, which is 0.42 for u = 1/k at
# 30%; and its error in a check at two further points.
_MAX_CURVATURE, _MAX_CHECK_ERROR = 0.45, 0.15
_SAMPLE_PAIRS = 64  # antithetic; their 128 solves give a standard deviation to a few per cent
_Z95 = ndtri(0.975)


class Linearization(NamedTuple):
    """u ≈ u₀ + `offset` + `jacobian` (ξ - centre) + `residual` η, with η standard normal.

    Attributes
    ----------
    offset, jacobian, residual
        Shapes (N,), (N, m) and (N, r).
    owners
        For each column of `residual`, the fraction due to each coordinate, (m, r).
    """

    offset: np.ndarray
    jacobian: np.ndarray
    residual: np.ndarray
    owners: np.ndarray


def compute_jacobian(solved: SolvedModel, coordinates: Coordinates, xi: np.ndarray) -> np.ndarray:
    """∂u/∂ξ, (N, m), where `solved` is the solution at `xi`."""
    steps = xi + solved.difference_step * np.eye(len(xi))
    values = [coordinates.compute_values(step) for step in steps]
    return solved.compute_first_order(values) / solved.difference_step


def linearize_statistically(
    solve: Callable[[np.ndarray], np.ndarray],
    get_jacobian: Callable[[], np.ndarray],
    centre: np.ndarray,
    root: np.ndarray,
) -> Linearization:
    """Over ξ = `centre` + `root` η. `get_jacobian` is at the centre.

    `solve` maps k values of ξ, (m, k), to u - u₀, (N, k).
    """
    if len(centre) <= _MAX_SIGMA_COORDINATES:
        result = _fit_sigma_points(lambda eta: solve(centre[:, None] + root @ eta), root)
        if result is not None:
            logger.info("Linearised the inputs with %d sigma points", 2 * len(centre) + 1)
            return result
    logger.info("Linearised the inputs with %d samples", 2 * _SAMPLE_PAIRS)
    eta = _draw_antithetic_normals(len(centre))
    samples = solve(centre[:, None] + root @ eta)
    offset = samples.mean(axis=1)
    samples -= offset[:, None]
    if len(centre) <= _MAX_SIGMA_COORDINATES:
        slopes = np.linalg.lstsq(eta.T, samples.T)[0].T
    else:  # too many for a regression, so only the tangent's size is fitted
        slopes = get_jacobian() @ root
        predicted = slopes @ eta
        slopes *= np.vdot(predicted, samples) / (np.vdot(predicted, predicted) + TINY)
    residual = (samples - slopes @ eta) / np.sqrt(eta.shape[1] - 1)
    # A skewed or heavy-tailed response needs more than its variance for a 95% interval.
    linear, nonlinear = ((a**2).sum(axis=1) for a in (slopes, residual))
    is_varied = linear + nonlinear > 0
    if is_varied.any():
        z = abs(samples[is_varied]) / np.sqrt(linear + nonlinear)[is_varied, None]
        missing = max(np.quantile(z, 0.95) / _Z95, 1) ** 2 - 1
        residual *= np.sqrt(1 + missing * (linear + nonlinear).sum() / (nonlinear.sum() + TINY))
    jacobian = slopes @ np.linalg.inv(root)
    weights = (jacobian**2).sum(axis=0) * (root**2).sum(axis=1) + TINY
    return Linearization(
        offset, jacobian, residual, np.outer(weights / weights.sum(), np.ones(eta.shape[1]))
    )


def compute_moments(
    evaluate: Callable[[np.ndarray], np.ndarray], centre: np.ndarray, root: np.ndarray
) -> tuple[float, float]:
    """The mean of one number, (1, k), over ξ = `centre` + `root` η, and its std."""
    no_tangent = partial(np.zeros, (1, len(centre)))  # the samples alone give a variance
    linear = linearize_statistically(evaluate, no_tangent, centre, root)
    return linear.offset.item(), np.linalg.norm(
        np.append(linear.jacobian @ root, linear.residual)
    ).item()


def _fit_sigma_points(
    solve: Callable[[np.ndarray], np.ndarray], root: np.ndarray
) -> Linearization | None:
    """A quadratic along each column of `root`; None if the response is not close to their sum."""
    count, axes = len(root), _SIGMA_STEP * np.eye(len(root))
    # Two corners of the range show the interactions; one coordinate has none.
    corners = np.array([np.ones(count), np.resize([-1.0, 1.0], count)])[: 2 * (count > 1)].T
    changes = solve(np.hstack([np.zeros((count, 1)), axes, -axes, corners]))
    centre, plus, minus, checks = np.split(changes, 1 + count * np.arange(3), axis=1)
    slopes = (plus - minus) / (2 * _SIGMA_STEP)
    curvatures = (plus + minus - 2 * centre) / (2 * _SIGMA_STEP**2)
    size, residual = np.linalg.norm(slopes), np.sqrt(2) * curvatures
    if np.linalg.norm(residual) > _MAX_CURVATURE * size:
        return None
    errors = checks - centre - slopes @ corners - curvatures @ corners**2
    if np.any(np.linalg.norm(errors, axis=0) > _MAX_CHECK_ERROR * size * np.sqrt(count)):
        return None
    owners = root**2 / (root**2).sum(axis=0)
    return Linearization(
        centre[:, 0] + curvatures.sum(axis=1), slopes @ np.linalg.inv(root), residual, owners
    )


def _draw_antithetic_normals(dim: int) -> np.ndarray:
    """Scrambled Sobol points and their negatives, (dim, 2 * pairs)."""
    from scipy.stats import qmc

    half = ndtri(qmc.Sobol(dim, rng=0).random(_SAMPLE_PAIRS)).T
    return np.hstack([half, -half])
