"""A kernel's process w, split along a projection, with exact and dense covariances."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import lapack

from ...gp.conditioning import EPS, Conditioning, add_noise, require_memory
from ...gp.functionals import Functionals, at
from ...gp.functions import Function, evaluate_scalar
from ...gp.kernels import Kernel
from ...linalg.chunks import split_into_chunks
from ...mwr.projections import SampledProjection
from .near import NearField
from .rows import Rows

_BATCH_SIZE = 512  # rows; each batch forms a dense square block
_SMOOTH_KERNEL_ORDER = 5  # derivatives; smoother kernels need no near-field quadrature
_MIN_ROUNDING = 8 * EPS  # relative; the rounding error of one covariance entry
_RANK_MARGIN = 4  # times the rounding error; smaller pivots are dropped


@dataclass(frozen=True, eq=False, kw_only=True)
class ProjectedProcess:
    """The sum over `terms` (a, b) of independent copies of a w + b P w, for a centred w.

    That is all that Proposition 5 can make of w. The mean is the trial function with the DOFs
    `mean`, plus `drift` in each component.
    """

    projection: SampledProjection
    mean: np.ndarray
    drift: Function = 0.0
    terms: tuple[tuple[int, int], ...] = ((1, 0),)

    def mapped(self, projection: SampledProjection) -> Self:
        """The image under P, or its complement."""
        values = evaluate_scalar(self.drift, projection.points)[:, None]
        parts = (
            projection.compute_coefficients(values, c)
            for c in range(projection.space.component_count)
        )
        drift = np.sum(list(parts), axis=0)[:, 0] if values.any() else np.zeros_like(self.mean)
        if projection.is_projection:
            terms = tuple((0, a + b) for a, b in self.terms)
            return replace(self, mean=self.mean + drift, drift=0.0, terms=terms)
        return replace(self, mean=-drift, terms=tuple((a, -a) for a, _ in self.terms))

    def centred(self) -> Self:
        """The same covariance around zero."""
        return replace(self, mean=np.zeros_like(self.mean), drift=0.0)

    def __add__(self, other: Self) -> Self:
        """The sum with an independent process that has no drift."""
        return replace(self, mean=self.mean + other.mean, terms=self.terms + other.terms)

    def compute_mean(self, rows: Rows) -> np.ndarray:
        """The mean of each row."""
        if rows.projected:
            return rows.trial @ self.mapped(self.projection).mean
        drifts = rows.functionals.values() if callable(self.drift) or self.drift else ()
        return rows.trial @ self.mean + sum(L(self.drift).ravel() for L in drifts)

    @property
    def sketch(self) -> Self:
        """What `KernelField.compute_squared_norms` integrates the variance of."""
        return self


@dataclass(frozen=True, eq=False)
class KernelMoments:
    """Covariances of w, whose components are independent, and of the DOFs c of P w."""

    kernel: Kernel
    projection: SampledProjection

    @cached_property
    def gram(self) -> np.ndarray:
        """Of c, (N, N)."""
        P, total = self.projection, np.zeros(())
        for c in range(P.space.component_count):
            half = np.empty((P.points.shape[1], P.space.size * P.space.component_count))
            for part in split_into_chunks(len(half), 4 * len(half)):
                half[part] = P.compute_coefficients(
                    self._compute_point_covariance(at(P.points[:, part])), c
                ).T
            total = total + P.compute_coefficients(half, c)
        if self._near and P.solver:
            total = total + P.solver.solve(P.solver.solve(self._near.gram.toarray()).T)
        return (total + np.transpose(total)) / 2

    def compute_cross(self, rows: Rows) -> np.ndarray:
        """Of c with L w, (N, n)."""
        out = np.zeros(rows.shape[::-1])
        for part in split_into_chunks(
            rows.shape[0] * bool(rows.weights), self.projection.points.shape[1]
        ):
            for c, L in rows[part].functionals.items():
                out[:, part] += self.projection.compute_coefficients(
                    self._compute_point_covariance(L), c
                )
        if self._near and self.projection.solver and rows.points.size:
            out += self.projection.solver.solve(self._near.compute_cross(rows))
        return out

    def compute_direct(self, rows: Rows, other: Rows) -> np.ndarray:
        """Of L w with M w, (n, m)."""
        out = np.zeros((rows.shape[0], other.shape[0]))
        for c in rows.functionals.keys() & other.functionals.keys():
            rows.functionals[c].add_covariance(self.kernel, other.functionals[c], out, False)
        return out

    @cached_property
    def _near(self) -> NearField | None:
        P = self.projection
        rough = self.kernel.smoothness < _SMOOTH_KERNEL_ORDER
        return NearField(self.kernel, P.space, P.rule) if P.rule and rough else None

    def _compute_point_covariance(self, L: Functionals) -> np.ndarray:
        """Of w at the projection's points with L w, (Q, n)."""
        out = np.zeros((self.projection.points.shape[1], len(L)))
        at(self.projection.points).add_covariance(self.kernel, L, out, False)
        return out


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseProcess(ProjectedProcess):
    """A `ProjectedProcess` conditioned on `data`: rows, each with its covariance with c."""

    moments: KernelMoments
    data: tuple[tuple[Rows, np.ndarray], ...] = ()
    conditioning: Conditioning = field(default_factory=Conditioning)

    def add_observations(
        self, rows: Rows, values: np.ndarray, noise: np.ndarray | None = None
    ) -> DenseProcess:
        """Observe `rows`, with noise as from `validate_noise`, or none."""
        require_memory(len(self.conditioning) + rows.shape[0])
        new = rows, self.moments.compute_cross(rows)
        gram = self._compute_prior_covariance(new, new)
        if noise is not None:
            add_noise(gram, noise)
        residual = values - ProjectedProcess.compute_mean(self, rows)
        conditioning = self.conditioning.add_observations(
            self._compute_data_covariance(new),
            gram,
            residual,
            self._compute_prior_variances(new)[1],
        )
        return replace(self, data=(*self.data, new), conditioning=conditioning)

    def compute_mean(self, rows: Rows) -> np.ndarray:
        out = super().compute_mean(rows)
        for part in self._split_batches(rows) if self.conditioning.residual.any() else ():
            out[part] += self.conditioning.weights @ self._compute_data_covariance(
                self._pair_with_cross(rows[part])
            )
        return out

    def compute_variance(self, rows: Rows) -> np.ndarray:
        """The variance of each row, never below its rounding error."""
        out = np.empty(rows.shape[0])
        for part in self._split_batches(rows):
            pair = self._pair_with_cross(rows[part])
            prior, size = self._compute_prior_variances(pair)
            out[part] = np.maximum(
                self.conditioning.compute_variance(prior, self._compute_data_covariance(pair)),
                EPS * size,
            )
        return out

    def compute_covariance(self, rows: Rows) -> np.ndarray:
        """The covariance of the rows, (n, n)."""
        root = self._compute_root(rows)
        return root @ root.T

    def draw_samples(self, rows: Rows, size: int, rng: np.random.Generator) -> np.ndarray:
        """Joint draws, (size, n)."""
        if not size:
            return np.empty((0, rows.shape[0]))
        root = self._compute_root(rows)
        return self.compute_mean(rows) + rng.standard_normal((size, root.shape[1])) @ root.T

    def _compute_root(self, rows: Rows) -> np.ndarray:
        """A pivoted Cholesky factor. It leaves out what is only rounding, and may be negative."""
        if not rows.shape[0]:
            return np.empty((0, 0))
        require_memory(2 * rows.shape[0])
        pair = self._pair_with_cross(rows)
        whitened = self.conditioning.whiten_vectors(self._compute_data_covariance(pair))
        cov, size = (
            self._compute_prior_covariance(pair, pair) - whitened.T @ whitened,
            self._compute_prior_variances(pair)[1],
        )
        scale = np.sqrt(np.where(size > 0, size, 1))
        cov /= np.outer(scale, scale)
        # Rounding shows in negative variances, and in the two triangles' disagreement.
        noise = max(_MIN_ROUNDING, -cov.diagonal().min(), abs(cov - cov.T).max())
        factor, order, rank, _ = lapack.dpstrf(cov, tol=_RANK_MARGIN * noise, lower=True)
        rank *= cov.diagonal().max() > _RANK_MARGIN * noise
        return scale[:, None] * np.tril(factor[:, :rank])[np.argsort(order)]

    def _split_batches(self, rows: Rows) -> list[slice]:
        return [slice(start, start + _BATCH_SIZE) for start in range(0, rows.shape[0], _BATCH_SIZE)]

    def _pair_with_cross(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        return rows, self.moments.compute_cross(rows)

    def _compute_term_weights(self, rows: Rows, other: Rows) -> np.ndarray:
        """The weights of cov(x, y), for x of `rows` and y of `other`, each w or P w."""
        terms = np.array(self.terms)
        left, right = (terms @ [[0, 1], [0, 1]] if r.projected else terms for r in (rows, other))
        return left.T @ right

    def _compute_prior_covariance(
        self, left: tuple[Rows, np.ndarray], right: tuple[Rows, np.ndarray]
    ) -> np.ndarray:
        (rows, cross), (other, other_cross), moments = left, right, self.moments
        (ww, wp), (pw, pp) = self._compute_term_weights(rows, other)
        return (
            ww * moments.compute_direct(rows, other) + wp * (other.trial @ cross).T
        ) + rows.trial @ (pw * other_cross + pp * (other.trial @ moments.gram).T)

    def _compute_data_covariance(self, pair: tuple[Rows, np.ndarray]) -> np.ndarray:
        parts = [self._compute_prior_covariance(old, pair) for old in self.data]
        return np.vstack([np.empty((0, pair[0].shape[0])), *parts])

    def _compute_prior_variances(
        self, pair: tuple[Rows, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Before any data; and the size of the terms that they are a difference of."""
        rows, cross = pair
        (ww, wp), (_, pp) = self._compute_term_weights(rows, rows)
        direct = ww * self.moments.compute_direct(rows, rows).diagonal()
        mixed, trial = (
            np.ravel(rows.trial.multiply(matrix).sum(axis=1))
            for matrix in (cross.T, rows.trial @ self.moments.gram)
        )
        return direct + 2 * wp * mixed + pp * trial, direct + pp * abs(trial)
