"""Hyperparameters by maximum marginal likelihood."""

from collections.abc import Callable

import numpy as np

from .conditioning import ContradictionError
from .prior import Data, Prior

SCALE_RANGE = 1e8  # factor around the start; the scale of a smooth kernel varies this widely
_LENGTHSCALE_RANGE = 1e3  # factor around the start; the likelihood is flat beyond it
_INITIAL_LENGTHSCALES = 0.01, 0.1, 0.3, 1.0  # of the data's extent; the likelihood is multimodal
_INITIAL_NOISE = 0.1  # of the rms residual; between interpolation and pure noise
_LOG_TOLERANCE = 1e-3  # in log parameters; far below their statistical uncertainty
_INFEASIBLE_LOSS = 1e300  # finite, since Nelder-Mead subtracts losses


def maximize_likelihood(
    log_likelihood: Callable[[np.ndarray], float], starts: np.ndarray, search_bounds: np.ndarray
) -> np.ndarray:
    """Find `p` positive parameters, from the best of the ``(k, p)`` `starts`.

    Each stays within a factor of `search_bounds`, ``(p,)``, of its start. The search uses no
    gradients: differences of a nearly singular determinant are mostly rounding.
    """
    from scipy.optimize import minimize

    def compute_loss(logs: np.ndarray) -> float:
        try:
            return -log_likelihood(np.exp(logs))
        except ContradictionError:  # the kernel is too smooth for the data
            return _INFEASIBLE_LOSS

    start = min(np.log(starts), key=compute_loss)
    log_likelihood(np.exp(start))  # data that contradict every start are at fault themselves
    simplex = np.vstack([start, start + np.eye(len(start))])
    result = minimize(
        compute_loss,
        start,
        method="Nelder-Mead",
        bounds=np.transpose([start - np.log(search_bounds), start + np.log(search_bounds)]),
        options={"initial_simplex": simplex, "xatol": _LOG_TOLERANCE, "fatol": np.inf},
    )
    if not result.success:
        raise ValueError(f"Fitting {len(start)} parameters did not converge. Give some of them.")
    return np.exp(result.x)


def guess_parameters(prior: Prior, data: tuple[Data, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Guess the missing parameters, in the units of the data, and their search bounds."""
    names = [name for kernel in prior.kernels for name in kernel.missing]
    residuals = [d.values - prior.compute_mean(d.functionals) for d in data]
    if sum(map(len, residuals)) <= len(names) or not any(r.any() for r in residuals):
        raise ValueError(
            f"Too few observations differ from the prior mean to fit {names or 'noise_std'}. "
            "Give these parameters, or condition on more data first."
        )
    sizes = [np.sqrt(np.mean(r**2)) for r in residuals]
    noises = [
        _INITIAL_NOISE * (s or max(sizes))
        for s, d in zip(sizes, data, strict=True)
        if d.noise is None
    ]
    axes: dict[int, list[float]] = {}
    for part in (part for d in data for part in d.functionals.parts):
        for axis, coordinates in enumerate(part.points):
            axes.setdefault(axis, []).extend(coordinates)
    extent = max(np.ptp(coordinates) for coordinates in axes.values()) or 1.0
    starts = []
    for length in extent * np.array(_INITIAL_LENGTHSCALES):
        guess = {"lengthscale": length, "scale": 1.0}
        unit = prior.fill_parameters(guess.__getitem__)
        spreads = [np.sqrt(np.abs(unit.compute_variance(d.functionals)).mean()) for d in data]
        guess["scale"] = max(s / (spread or 1.0) for s, spread in zip(sizes, spreads, strict=True))
        starts.append([guess[name] for name in names] + noises)
    search_bounds = [
        _LENGTHSCALE_RANGE if name == "lengthscale" else SCALE_RANGE for name in names
    ] + [SCALE_RANGE] * len(noises)
    return np.array(starts), np.array(search_bounds)
