"""Fit the parameters left out of a kernel to the estimated error, not to the solution.

The likelihood of u_h is decided by its large scales, and says little of what the mesh misses.
"""

import numpy as np

from ...errors import EstimationError
from ...estimators.base import ErrorEstimate
from ...gp.fitting import SCALE_RANGE, maximize_likelihood
from ...gp.functions import evaluate_scalar
from ...gp.kernels import Kernel
from ...linalg.precision import EPS
from ..series import build_series_prior
from .model import KernelModel
from .stencils import Stencils, scatter_points

_POINT_RANGE = 4000, 20_000  # sample points, one per cell within this range
_STENCIL_COUNT = 1000  # of those points; each likelihood evaluation visits them all
_MIN_STENCIL_ERROR = 1e-4  # relative interpolation error; a smaller one's variance is rounding
_SOLUTION_WEIGHT = 0.01  # of the solution's likelihood; only separates scale from lengthscale
_INITIAL_LENGTHSCALES = 0.03, 0.3, 3  # of the domain's extent; the likelihood is multimodal
_LENGTHSCALE_RANGE = 1e4  # factor around the start; the likelihood is flat beyond it
_MAX_FIT_ITERATIONS = 6  # refits; one suffices if the scale is free
_FACTOR_TOLERANCE = 0.1  # a scale factor this close to 1 needs no refit
_SCALING_RTOL = 1e-3  # of the variance; detects that the free scales multiply the whole kernel
_TARGET_COVERAGE = 0.97  # of the estimated error; a margin over the nominal 95%
_EFFECTIVITY_RANGE = 1.1, 2  # ‖std‖ / ‖error‖; keeps outliers from setting the scale
_QUANTILE_95 = 1.96  # standard deviations in the half-width of a 95% interval
_MIN_STD = 1e-150  # keeps a ratio to a vanishing std finite


def fit_kernel(model: KernelModel, estimate: ErrorEstimate) -> Kernel:
    """The kernel of a `KernelModel`, filled in.

    The parameters maximise the pointwise likelihood of the hierarchical surplus ê - I_h ê, and with
    a small weight that of the solution. Pollution is in ê but not in the surplus, so the surplus
    is then scaled until the credible interval contains ê.
    """
    assert model.u is not None
    kernel, space, variance = model.kernel, model.field.space, model.estimate_variance
    cells, X = scatter_points(space, int(np.clip(space.mesh.nelements, *_POINT_RANGE)))
    rows, trial = estimate.field.build_cell_rows(cells, X), space.build_evaluation_matrix(cells, X)
    floor, names = EPS * abs(model.u).max() + 1e-100, kernel.missing
    error = (
        np.linalg.norm(
            rows @ build_series_prior(estimate.prolonged_solution, estimate.modes).modes, axis=1
        )
        + floor
    )
    surplus = rows @ estimate.modes.estimate - trial @ (
        estimate.field.build_rows(None) @ estimate.modes.estimate
    )
    x = space.geometry[cells].map_paired_points(X)
    solution_variance = (trial @ model.u).reshape(len(cells), -1) - evaluate_scalar(model.mean, x)[
        :, None
    ]
    solution_variance = np.mean(solution_variance**2) + np.mean(error**2)

    # On tiny cells a variance is lost to rounding, so there the stencil is magnified.
    subset, degree = slice(_STENCIL_COUNT), space.shapes.degree
    stencils, extent = (
        Stencils.from_points(space, cells[subset], X[:, subset]),
        np.ptp(x, axis=1).max(),
    )
    offsets = stencils.points - stencils.points[:, :1]
    magnification = np.maximum(
        1, extent * _MIN_STENCIL_ERROR ** (1 / (degree + 1)) / abs(offsets).max(axis=(0, 1))
    )
    stencils = Stencils(stencils.points[:, :1] + magnification * offsets, stencils.weights)
    surplus = (surplus.reshape(len(cells), -1)[subset] ** 2).mean(axis=1) + floor**2
    surplus *= magnification ** (2 * degree + 2)

    def fill_parameters(parameters: np.ndarray) -> Kernel:
        rest = iter(parameters)
        return kernel.fill_parameters(lambda _: next(rest))

    def fit_parameters(gain: float) -> np.ndarray:
        def compute_log_likelihood(parameters: np.ndarray) -> float:
            local, total = stencils.compute_variances(fill_parameters(parameters))
            terms = (
                gain**2 * surplus / local + np.log(local),
                solution_variance / total + np.log(total),
            )
            return -float(np.mean(terms[0] + _SOLUTION_WEIGHT * terms[1]))

        starts = [
            [extent * length if name == "lengthscale" else size for name in names]
            for length in _INITIAL_LENGTHSCALES
            for size in np.sqrt([solution_variance, gain**2 * surplus.mean()])
        ]
        search_bounds = [
            _LENGTHSCALE_RANGE if name == "lengthscale" else SCALE_RANGE for name in names
        ]
        return maximize_likelihood(
            compute_log_likelihood, np.array(starts), np.array(search_bounds)
        )

    gain, scales = 1.0, np.array(names) == "scale"
    volumes = np.repeat(space.volumes[cells], space.component_count)
    for _ in range(_MAX_FIT_ITERATIONS):
        parameters = fit_parameters(gain)
        trial_kernel = fill_parameters(parameters)
        factor = _compute_scale_factor(error, np.sqrt(variance(trial_kernel, cells, X)), volumes)
        # If the free scales multiply the whole kernel, they take the factor exactly.
        scaled = fill_parameters(parameters * np.where(scales, factor, 1))
        before, after = (k(x[:, :1]).item() for k in (trial_kernel, scaled))
        if np.isclose(after, factor**2 * before, rtol=_SCALING_RTOL, atol=0):
            return scaled
        if abs(factor - 1) < _FACTOR_TOLERANCE:
            return trial_kernel
        gain *= factor
    if factor < 1:  # the given parameters keep the interval wide, which is safe
        return trial_kernel
    raise EstimationError(
        f"No {' or '.join(sorted(set(names)))} makes the credible interval of {kernel} contain "
        f"the estimated error: it stays {factor:.2g} times too narrow. Leave out the scale too."
    )


def _compute_scale_factor(error: np.ndarray, std: np.ndarray, volumes: np.ndarray) -> float:
    """The factor on `std` that covers 97% of `error`, but keeps it 1.1 to 2 times its L2 norm."""
    std = np.maximum(std, _MIN_STD)
    norm_ratio = np.sqrt(volumes @ error**2 / (volumes @ std**2))
    covering = (
        np.quantile(error / std, _TARGET_COVERAGE, weights=volumes, method="inverted_cdf")
        / _QUANTILE_95
    )
    return float(np.clip(covering, *np.multiply(_EFFECTIVITY_RANGE, norm_ratio)))
