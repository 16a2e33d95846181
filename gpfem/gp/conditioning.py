"""Gaussian conditioning (Theorem 1) on Gram blocks, with a Cholesky factor that grows.

This is the only place that solves with a Gram matrix. It knows nothing of kernels or meshes:
callers supply prior covariances and residuals, and get back the changes to their prior.
"""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import blas, lapack, solve_triangular

from ..linalg.precision import EPS
from .kernels import require_covariance

_MIN_NUGGET = 8 * EPS  # relative to the variance; the rounding error of a Gram entry
_MAX_NUGGET = 1e-6  # relative; a matrix that needs more is indefinite beyond rounding
_NUGGET_GROWTH = 8  # factor between attempts; bounds them at about ten
_MIN_PIVOT = 32 * EPS  # relative; without a nugget, a smaller pivot is rounding error
_WARNING_MISFIT = 5  # rounding errors; above it, the nugget acts as observation noise
_MAX_MISFIT = 100  # rounding errors; above it, the observations are inconsistent
_PROBE_COUNT = 16  # random vectors; enough for the magnitude of the rounding error
_GRAM_COPIES = 3  # matrices held at once: the Gram matrix, its Schur complement and the factor
_MAX_BYTES = 2**40  # the memory limit where the system reports none

REMEDY = "Check the data or give a noise_std; else use a rougher kernel or a shorter lengthscale."


class ContradictionError(ValueError):
    """Exact observations that no function under the prior satisfies."""


@dataclass(frozen=True, eq=False)
class Conditioning:
    """The factorized Gram matrix of `n` ordered observations. ``Conditioning()`` has none.

    If the Gram matrix is singular to rounding, each diagonal entry is raised by the least
    relative `nugget` that outweighs the rounding. That tends to the paper's pseudo-inverse,
    keeps the order of the observations, and can only widen an interval.
    """

    factor: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (n, n), lower
    residual: np.ndarray = field(default_factory=lambda: np.empty(0))  # values - prior means
    magnitude: np.ndarray = field(default_factory=lambda: np.empty(0))  # what rounding scales with
    nugget: float = 0.0

    def __len__(self) -> int:
        return len(self.residual)

    def add_observations(
        self,
        cross: np.ndarray,
        gram: np.ndarray,
        residual: np.ndarray,
        magnitude: ArrayLike = 0.0,
    ) -> Conditioning:
        """Add `m` observations. All covariances are the prior's.

        Parameters
        ----------
        cross : (n, m) array
            Covariance of the old observations with the new.
        gram : (m, m) array
            Covariance of the new ones, noise included. Only its lower triangle is read.
        residual : (m,) array
            Observations minus their prior means.
        magnitude : float or (m,) array
            Where a variance is a small difference of large terms, or may vanish: their size.

        Raises
        ------
        ContradictionError
            If an exact observation is determined by earlier ones and disagrees with them.
        """
        if not len(residual):
            return self
        n, size = len(self), np.maximum(gram.diagonal(), magnitude)
        size = np.concatenate([self.magnitude, np.where(size > 0, size, 1.0)])
        nugget = self.nugget
        factor = _extend_cholesky(self.factor, cross, gram, size[n:], nugget)
        if factor is None:  # the old block needs the larger nugget too, so start again
            full_gram = np.block([[self.factor @ self.factor.T, cross], [cross.T, gram]])
            while factor is None:
                nugget = max(_NUGGET_GROWTH * nugget, _MIN_NUGGET)
                if nugget > _MAX_NUGGET:
                    raise ValueError("The Gram matrix is indefinite: the prior is no covariance.")
                factor = _extend_cholesky(np.empty((0, 0)), full_gram[:0], full_gram, size, nugget)
        new = Conditioning(factor, np.concatenate([self.residual, residual]), size, nugget)
        if new._normalized_misfit > _MAX_MISFIT:
            raise new._build_contradiction_error(first=n)
        return new

    def whiten_vectors(self, cross: np.ndarray) -> np.ndarray:
        """Map the ``(n, p)`` covariance of the observations with `p` quantities to W.

        Conditioning lowers the covariance of the quantities by ``W.T @ W``.
        """
        return solve_triangular(self.factor, cross, lower=True, check_finite=False)

    def compute_variance(self, prior: np.ndarray, cross: np.ndarray) -> np.ndarray:
        """The ``(p,)`` posterior variances from the prior ones; never below their rounding."""
        if self._normalized_misfit > _WARNING_MISFIT:
            message = (
                f"The prior can barely fit the exact data, so its interval is too narrow. {REMEDY}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        whitened = self.whiten_vectors(cross)
        rounding = EPS / 4 * (np.abs(prior) + np.mean((self._probes.T @ whitened) ** 2, axis=0))
        return np.maximum(prior - np.einsum("ij,ij->j", whitened, whitened), rounding)

    @cached_property
    def weights(self) -> np.ndarray:
        """The ``(n,)`` representer weights: conditioning adds ``weights @ cross`` to a mean."""
        return solve_triangular(self.factor.T, self._innovations, check_finite=False)

    @cached_property
    def log_marginal_likelihood(self) -> float:
        """The log density of the observations under the prior. An exact repeat counts once."""
        terms = self._innovations**2 + np.log(2 * np.pi * self.factor.diagonal() ** 2)
        candidates = np.flatnonzero(
            self.factor.diagonal() ** 2 < _NUGGET_GROWTH * self.nugget * self.magnitude
        )
        rows = self.factor[candidates] @ self.factor.T
        norms = np.linalg.norm(self.factor, axis=1)
        is_duplicate = np.abs(rows) >= (1 - _NUGGET_GROWTH * self.nugget) * np.outer(
            norms[candidates], norms
        )
        repeats = candidates[
            (is_duplicate & (np.arange(len(self)) < candidates[:, None])).any(axis=1)
        ]
        return -0.5 * float(np.delete(terms, repeats).sum())

    def leave_one_out(self) -> np.ndarray:
        """The ``(n,)`` leave-one-out prediction errors, in standard deviations."""
        return self.weights / np.linalg.norm(self.whiten_vectors(np.eye(len(self))), axis=0)

    @cached_property
    def _innovations(self) -> np.ndarray:
        """The standardized prediction error of each observation, given the earlier ones."""
        return self.whiten_vectors(self.residual)

    @cached_property
    def _probes(self) -> np.ndarray:
        """Random errors in the observations, whitened, to see how far a query amplifies them."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(self), _PROBE_COUNT))
        return self.whiten_vectors(np.sqrt(self.magnitude)[:, None] * signs)

    @cached_property
    def _normalized_misfit(self) -> float:
        """The largest misfit of an exact observation, in rounding errors; usually below 1."""
        # A prior whose scale is merely too small makes every innovation large; allow for that.
        sizes = np.sqrt(self.magnitude)
        typical_residual = np.max(np.abs(self.residual) / sizes, initial=1.0)
        misfit = np.sqrt(max(self.nugget, _MIN_NUGGET)) * sizes * np.abs(self.weights)
        return float(misfit.max(initial=0.0) / typical_residual)

    def _build_contradiction_error(self, first: int) -> ContradictionError:
        """Name the largest innovation from index `first` on, and its main predictor."""
        i = first + int(np.argmax(np.abs(self._innovations[first:])))
        coefficients = solve_triangular(self.factor[:i, :i].T, self.factor[i, :i])
        other = "the prior"
        if coefficients.any():
            j = int(np.argmax(np.abs(coefficients) * np.sqrt(self.magnitude[:i])))
            other = f"observation {j - first}" if j >= first else f"earlier observation {j}"
        return ContradictionError(
            f"Observation {i - first} contradicts {other}: it is already determined, but "
            f"differs by {self._innovations[i] * self.factor[i, i]:.3g}. {REMEDY}"
        )


def _extend_cholesky(
    factor: np.ndarray, cross: np.ndarray, gram: np.ndarray, size: np.ndarray, nugget: float
) -> np.ndarray | None:
    """The Cholesky factor with one more block, or None if rounding outweighs the nugget."""
    n, m = cross.shape
    side = solve_triangular(factor, cross, lower=True, check_finite=False)
    # LAPACK works in place on the upper triangle of the transpose.
    schur = np.array(gram, dtype=float, order="C").T
    if n:
        schur = blas.dsyrk(-1.0, side, beta=1.0, c=schur, trans=1, overwrite_c=True)
    schur[np.diag_indices(m)] += nugget * size
    corner, failed = lapack.dpotrf(schur, overwrite_a=True)
    if failed or not (corner.diagonal() ** 2 >= (nugget / 2 or _MIN_PIVOT) * size).all():
        return None
    grown = np.zeros((n + m, n + m))
    grown[:n, :n], grown[n:, :n], grown[n:, n:] = factor, side.T, corner.T
    return grown


def validate_values(values: ArrayLike, count: int, name: str = "values") -> np.ndarray:
    """Return a ``(count,)`` copy of `values`, or raise for a wrong shape or a non-finite entry."""
    array = np.asarray(values)
    if np.iscomplexobj(array) or array.shape not in ((), (count,), (1, count), (count, 1)):
        raise ValueError(
            f"{name} must be one real number or {count} of them, not {array.dtype} of shape "
            f"{array.shape}. Points are (dim, n) arrays."
        )
    array = np.full(count, array.ravel(), dtype=float)
    if not np.isfinite(array).all():
        index = np.argmin(np.isfinite(array))
        raise ValueError(f"Observation {index} has {array[index]} in {name}. Remove or correct it.")
    return array


def validate_noise(count: int, std: ArrayLike, cov: ArrayLike | None = None) -> np.ndarray:
    """Return the noise's ``(count,)`` variances, or its ``(count, count)`` covariance."""
    std = validate_values(std, count, "noise_std")
    if (std < 0).any():
        raise ValueError(
            f"Observation {np.argmin(std)} has noise_std {std.min()}; it must be >= 0."
        )
    if cov is None:
        return std**2
    cov = np.array(cov, dtype=float)
    if std.any() or cov.shape != (count, count):
        raise ValueError(f"Give either noise_std or a noise_cov of shape {(count, count)}.")
    require_covariance(cov, "noise_cov")
    return cov


def add_noise(gram: np.ndarray, noise: np.ndarray) -> None:
    """Add what `validate_noise` returns to `gram`, in place."""
    gram[np.diag_indices(len(gram)) if noise.ndim == 1 else ...] += noise


def require_memory(count: int) -> None:
    """Refuse at once a dense covariance of `count` quantities that cannot be factorised here."""
    limits = [_MAX_BYTES]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):  # a container's limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    size = 8 * count**2
    if _GRAM_COPIES * size > min(limits):
        raise MemoryError(
            f"A {count:,} × {count:,} Gram matrix takes {size / 1e9:,.1f} GB, and factorising it "
            f"three times that; there are {min(limits) / 1e9:,.1f} GB. Use fewer points, or the "
            "finite-element route, gpfem.solve, which forms no dense matrix."
        )
