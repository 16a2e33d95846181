"""Exceedance probabilities and sensor placement."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from ..conditioning.observations import stack_rows
from ..gp.checks import compute_excess, compute_positive_probability
from ..gp.conditioning import validate_noise
from ..gp.distribution import Distribution
from ..linalg.chunks import split_into_chunks
from ..linalg.precision import TINY
from ..random_field import RandomField

_MAX_CANDIDATES = 5000  # each costs two solves
_NEGLIGIBLE_Z = 8  # standard deviations below the threshold at which a row cannot reach it
_KNOWN_VARIANCE_RTOL = 1e-10  # of the largest variance; a candidate below it offers only rounding


def compute_exceedance(field: RandomField, rows: sp.csr_matrix, threshold: float) -> np.ndarray:
    """The probability that each of the Gaussian `rows` is above `threshold`, (n,)."""
    excess = compute_excess(field.distribution.compute_mean(rows), threshold)
    return compute_positive_probability(excess, field.compute_std(rows))


def sample_exceedance(
    field: RandomField,
    rows: sp.csr_matrix,
    threshold: float,
    anywhere: bool,
    size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The same from `size` samples; with `anywhere`, for the maximum of the `rows`, ()."""
    excess = compute_excess(field.distribution.compute_mean(rows), threshold)
    if anywhere:
        rows = rows[excess > -_NEGLIGIBLE_Z * field.compute_std(rows)]
    counts = np.zeros(() if anywhere else rows.shape[0])
    for chunk in split_into_chunks(size, rows.shape[0]) if rows.shape[0] else ():
        above = field.distribution.draw_samples(rows, chunk.stop - chunk.start, rng) > threshold
        counts += (above.any(axis=1) if anywhere else above).sum(axis=0)
    return counts / size


def select_sensor(
    distribution: Distribution,
    candidates: sp.csr_matrix,
    count: int,
    noise_std: ArrayLike,
    targets: sp.csr_matrix | None,
) -> int:
    """The index of the candidate that removes the most variance from the `targets`.

    `candidates` holds the rows of `count` locations, component by component. They are also the
    default targets.
    """
    if not count:
        raise ValueError("Give at least one candidate.")
    rows = candidates if targets is None else stack_rows([candidates, targets])
    if rows.shape[0] > _MAX_CANDIDATES:
        raise ValueError(
            f"There are {rows.shape[0]:,} candidates and targets, and each costs two solves; the "
            f"limit is {_MAX_CANDIDATES:,}. Search coarsely first, and then near the best."
        )
    cov = distribution.compute_covariance(rows)
    indices = np.arange(candidates.shape[0]).reshape(-1, count).T
    floor = _KNOWN_VARIANCE_RTOL * cov.diagonal()[indices].real.max() + TINY
    noise = (validate_noise(count, noise_std) + floor)[:, None, None] * np.eye(indices.shape[1])
    grams = cov[indices[:, :, None], indices[:, None]] + noise
    cross = cov[:, 0 if targets is None else candidates.shape[0] :][indices]
    return int(np.argmax(np.einsum("cit,cit->c", cross.conj(), np.linalg.solve(grams, cross)).real))
