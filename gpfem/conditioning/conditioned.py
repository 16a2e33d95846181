"""A `Joint` Gaussian conditioned on observations."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..estimators.base import RemainderFractions
from ..gp.gaussian import (
    ALTERNATIVE,
    ESTIMATE,
    MESH,
    Gaussian,
    compute_squared_norms,
    factorize_covariance,
)
from ..linalg.chunks import split_into_chunks
from ..linalg.precision import EPS
from .joint import CrossCovariance, Joint, build_mixing_matrix, compute_cross_covariances
from .update import Update, select_nugget

NOISE = "noise"  # the sensors' key in a split of the variance

# The remainder outside V⁺ as a fraction of the noise, and of every unsigned mode. Such a
# mode stands for errors of many shapes, so no number of sensors determines it.
_UNCERTAINTY_FRACTION = 0.35
_ROUNDING_ULPS = 16  # the rounding error of one evaluation, in units of the last place
_ROW_HASH_RTOL = 1e-11  # rows whose hashes agree to this observe the same functional


@dataclass(frozen=True, eq=False)
class Remainder:
    """The exact solution's part outside V⁺: the numerical `error`, scaled down."""

    error: Gaussian
    mode_factors: np.ndarray
    noise_factor: float

    @classmethod
    def from_error(cls, error: Gaussian, estimate_fraction: float, scale: float = 1.0) -> Remainder:
        fractions = np.full(error.modes.shape[1], _UNCERTAINTY_FRACTION)
        for kind in (ESTIMATE, ALTERNATIVE):
            fractions[error.select_modes(kind)] = estimate_fraction
        return cls(error, scale * fractions, scale * _UNCERTAINTY_FRACTION)

    @cached_property
    def gaussian(self) -> Gaussian:
        error = self.error
        return Gaussian(
            0 * error.mean, self.mode_factors * error.modes, self.noise_factor * error.noise
        )

    def compute_variance(
        self, rows: sp.csr_matrix, error_variance: np.ndarray | None = None
    ) -> np.ndarray:
        """Of `rows`, from the variance of their whole error; by default, from its sketch."""
        modes = rows @ self.error.modes
        total = self.error.compute_variance(rows) if error_variance is None else error_variance
        noise = (total - compute_squared_norms(modes)).clip(0)
        return compute_squared_norms(self.mode_factors * modes) + self.noise_factor**2 * noise


class Conditioned:
    """A `Distribution`, by pathwise conditioning: z becomes z + gain (values - H z - noise).

    The gain is exact. The parts' sketches pass through the same formula, so they remain estimates
    of marginal variances, and never replace a covariance.

    Conditioning in V⁺ could leave less variance than the exact solution has outside V⁺. Away from
    the sensors, the variance is raised to that of the `Remainder`.
    """

    def __init__(
        self,
        prior: Joint,
        sensors: tuple[CrossCovariance, ...],
        values: np.ndarray,
        noise: np.ndarray,
        constraint_count: int,
        fractions: RemainderFractions,
    ) -> None:
        self.prior, self._sensors = prior, sensors
        self._rows = rows = sp.vstack([group.rows for group in sensors], "csr")
        self._hashes = self._hash_rows(rows)
        grams = compute_cross_covariances(prior, sensors, rows)
        gram = np.sum(list(grams.values()), axis=0)
        error, error_rows = prior.parts[MESH], prior.split_rows(rows)[MESH]
        sizes = abs(error_rows) @ np.full(len(error.mean), abs(error.mean).max())
        rounding = _ROUNDING_ULPS * EPS * (sizes + abs(rows) @ abs(prior.mean) + abs(values))
        matches = self._match_sensors(rows)
        gram = (gram + gram.conj().T) / 2 + noise + (matches @ matches.T).toarray() * rounding**2

        remainder = Remainder.from_error(error, fractions.dense_sensors)
        variances = remainder.compute_variance(error_rows, grams[MESH].diagonal().real)
        nugget, residual = sp.diags(np.sqrt(variances)) @ matches, values - prior.compute_mean(rows)
        self.update: Update = select_nugget(
            gram, residual, nugget, error_rows @ error.modes, constraint_count
        )
        self._has_nugget = bool(self.update.nugget.data.any())
        fraction = fractions.dense_sensors if self._has_nugget else fractions.sparse_sensors
        self._remainder = Remainder.from_error(error, fraction, self.update.remainder_scale)

        is_diagonal = np.count_nonzero(noise) == np.count_nonzero(noise.diagonal())
        self._noise_root = (
            np.diag(np.sqrt(noise.diagonal())) if is_diagonal else factorize_covariance(noise)
        )

    @cached_property
    def mean(self) -> np.ndarray:
        return self.prior.mean + self._apply_cross_covariance(self.update.weights[:, None])[:, 0]

    @cached_property
    def sketch(self) -> np.ndarray:
        prior, W = self.prior.sketch, self.update.whitening
        errors = np.hstack([self._noise_root, self.update.nugget.toarray()])
        errors = errors @ build_mixing_matrix(errors.shape[1], len(prior))
        observed = np.hstack([self._rows @ prior, errors])
        sketch = self._apply_cross_covariance(W.conj().T @ (W @ observed))
        sketch[:, : prior.shape[1]] -= prior
        remainder = self._remainder.gaussian.sketch
        if len(self.prior.parts) == 1:  # as in `_build_remainder_rows`, for each coefficient
            variances = compute_squared_norms(sketch), compute_squared_norms(remainder)
            remainder = remainder * _compute_deficit_factors(*variances)[:, None]
        return np.hstack([sketch, np.pad(remainder, [(0, len(sketch) - len(remainder)), (0, 0)])])

    def split_variance(self, rows: sp.csr_matrix) -> dict[str, np.ndarray]:
        """The variance of each row, by its source; the sensors' own is "noise"."""
        variances = self._split_enriched_variance(rows)
        total = np.sum(list(variances.values()), axis=0)
        variances[MESH] += (self._compute_variance_floor(rows) - total).clip(0)
        return variances

    def compute_mean(self, rows: sp.csr_matrix) -> np.ndarray:
        nugget = self.update.nugget
        at_sensors = self._match_sensors(rows) @ (nugget @ (nugget.T @ self.update.weights))
        return rows @ self.mean + at_sensors

    def compute_variance(self, rows: sp.csr_matrix) -> np.ndarray:
        return np.sum(list(self.split_variance(rows).values()), axis=0)

    def compute_covariance(self, rows: sp.csr_matrix) -> np.ndarray:
        whitened = self._compute_gain(rows)[1]
        nugget = self._match_sensors(rows) @ self.update.nugget
        out = self.prior.compute_covariance(rows) + (nugget @ nugget.T).toarray()
        out = out - whitened @ whitened.conj().T
        out[np.diag_indices(len(out))] = variance = out.diagonal().real.clip(0)
        remainder = self._build_remainder_rows(rows, variance)
        return (
            out + self._remainder.gaussian.compute_covariance(remainder) if remainder.nnz else out
        )

    def draw_samples(self, rows: sp.csr_matrix, size: int, rng: np.random.Generator) -> np.ndarray:
        both, n = sp.vstack([self._rows, rows], "csr"), len(self._hashes)
        samples = (self.prior.draw_samples(both, size, rng) - self.prior.compute_mean(both)).T
        nugget = self.update.nugget @ rng.standard_normal((n, size))
        observed = samples[:n] + nugget + self._noise_root @ rng.standard_normal((n, size))
        out = samples[n:] + self._match_sensors(rows) @ nugget
        for chunk in split_into_chunks(len(out), n):
            out[chunk] -= self._compute_gain(rows[chunk])[0] @ observed
        variance = np.sum(list(self._split_enriched_variance(rows).values()), axis=0)
        remainder = self._build_remainder_rows(rows, variance)
        if remainder.nnz:
            out += self._remainder.gaussian.draw_samples(remainder, size, rng).T
        return out.T + self.compute_mean(rows)

    def _split_enriched_variance(self, rows: sp.csr_matrix) -> dict[str, np.ndarray]:
        """`split_variance` within V⁺, without the remainder."""
        parts, sources = self.prior.parts, self.prior.error_sources
        names = [*parts, *sources, NOISE]
        table = np.zeros((len(names), rows.shape[0]))
        out = dict(zip(names, table, strict=True))
        observed = {n: b @ parts[n].sketch for n, b in self.prior.split_rows(self._rows).items()}
        width = sum(Z.shape[1] for Z in observed.values()) + len(self._hashes)
        for chunk in split_into_chunks(rows.shape[0], width):
            gain, before = self._compute_gain(rows[chunk])[0], np.zeros(chunk.stop - chunk.start)
            for name, block in self.prior.split_rows(rows[chunk]).items():
                values = block @ parts[name].sketch
                before += compute_squared_norms(values)
                values = values - gain @ observed[name]
                for source, columns in sources.items() if name == MESH else ():
                    out[source][chunk] = compute_squared_norms(values[:, columns])
                    values[:, columns] = 0
                out[name][chunk] = compute_squared_norms(values)
            out[NOISE][chunk] = compute_squared_norms(gain @ self._noise_root)
            if self._has_nugget:
                gain = gain - self._match_sensors(rows[chunk]).toarray()
                out[MESH][chunk] += compute_squared_norms(gain @ self.update.nugget)
            else:  # observations cannot add variance; only the sketch's sampling error could
                after = table[:, chunk].sum(axis=0)
                table[:, chunk] *= np.divide(
                    before, after, np.ones_like(after), where=after > before
                )
        return out

    def _compute_gain(self, rows: sp.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
        """The Kalman gain of `rows`, and their whitened covariance with the observations."""
        nugget, whitening = self.update.nugget, self.update.whitening
        cross = np.sum(
            [*compute_cross_covariances(self.prior, self._sensors, rows).values()], axis=0
        )
        if self._has_nugget:
            cross = cross + (self._match_sensors(rows) @ nugget @ nugget.T).toarray()
        whitened = cross @ whitening.conj().T
        return whitened @ whitening, whitened

    def _apply_cross_covariance(self, weights: np.ndarray) -> np.ndarray:
        """The covariance of all coefficients with the sensors, times `weights` (n, k)."""
        parts = self.prior.parts
        out = np.zeros((len(self.prior.mean), weights.shape[1]), weights.dtype)
        blocks = np.split(out, np.cumsum([len(part.mean) for part in parts.values()])[:-1])
        groups = np.split(weights, np.cumsum([s.rows.shape[0] for s in self._sensors])[:-1])
        for sensors, group in zip(self._sensors, groups, strict=True):
            for name, block in zip(parts, blocks, strict=True):
                if name in sensors.parts:
                    block += sensors.parts[name] @ group
        return out

    def _build_remainder_rows(self, rows: sp.csr_matrix, variance: np.ndarray) -> sp.csr_matrix:
        """Rows on the remainder that raise `variance` to the floor."""
        factors = _compute_deficit_factors(variance, self._compute_variance_floor(rows))
        return (sp.diags(factors) @ self.prior.split_rows(rows)[MESH]).tocsr()

    def _compute_variance_floor(self, rows: sp.csr_matrix) -> np.ndarray:
        """The remainder's variance, except where a sensor has observed it."""
        block, sensors = (self.prior.split_rows(each)[MESH] for each in (rows, self._rows))
        unobserved = 1.0 * (self._match_sensors(rows).getnnz(axis=1) == 0)
        if not self._has_nugget and block.nnz:  # an isolated sensor observes part of it nearby
            products = _normalize_rows(block) @ _normalize_rows(sensors).conj().T
            unobserved *= (1 - abs(products).max(axis=1).toarray().ravel() ** 2).clip(0)
        return unobserved * self._remainder.compute_variance(block)

    @cached_property
    def _hash_weights(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((len(self.prior.mean), 2))

    def _hash_rows(self, rows: sp.csr_matrix) -> np.ndarray:
        """A complex number for each row, equal only for equal rows."""
        return (rows @ self._hash_weights) @ np.array([1, 1j])

    def _match_sensors(self, rows: sp.csr_matrix) -> sp.csr_matrix:
        """For each of `rows`, a one at a sensor with the same row, if any: (len(rows), n)."""
        hashes, order = self._hash_rows(rows), np.argsort(self._hashes.real, kind="stable")
        tolerance = _ROW_HASH_RTOL * abs(hashes)
        indices = np.searchsorted(self._hashes.real[order], hashes.real - tolerance)
        nearest = order[indices.clip(max=len(order) - 1)]
        found = np.flatnonzero(abs(self._hashes[nearest] - hashes) <= tolerance)
        entries = np.ones(len(found)), (found, nearest[found])
        return sp.csr_matrix(entries, (len(hashes), len(order)))


def _compute_deficit_factors(variance: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """The factors f with ``variance + f² floor = max(variance, floor)``."""
    return np.sqrt(1 - np.divide(variance, floor, np.ones_like(floor), where=floor > variance))


def _normalize_rows(rows: sp.csr_matrix) -> sp.csr_matrix:
    lengths = sp.linalg.norm(rows, axis=1)
    return sp.diags(1 / np.where(lengths > 0, lengths, 1)) @ rows
