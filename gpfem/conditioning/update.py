"""The linear algebra in the space of the observations, and the test that they fit the model.

The exact solution has a remainder outside V⁺, which accurate and dense sensors observe. It is then
added to their noise, as a nugget that sensors at the same location share.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.special import chdtri

from ..gp.conditioning import Conditioning, ContradictionError

# The model is rejected by any of these; each has a false alarm rate below 1e-6 for one value.
_MIN_P_VALUE = 1e-7  # of the χ² statistic
_MAX_SENSOR_Z, _MAX_MODE_Z = 6.0, 5.0  # standard deviations of one reading, and of one mode
_REMAINDER_SCALES = 1.5 ** np.arange(10)  # the candidates; the likelihood selects one
_OUTLYING_SCALE_COUNT = 4  # the candidates that remain if the readings are outside the prior's band
_BAND_Z, _BAND_FRACTION = 3, 0.9  # they are inside if this fraction is within this many std
# No nugget is needed while the remainder, over what other sensors leave unknown, is below the
# first at every sensor, and above 1 at fewer sensors than the second.
_MAX_REMAINDER_RATIO, _MAX_DENSE_SENSORS = 2, 3
_IMAGINARY_UNIT = np.array([[0.0, -1.0], [1.0, 0.0]])


@dataclass(frozen=True, eq=False)
class Update:
    """`Conditioning` on real or complex observations; complex errors are circularly symmetric.

    Attributes
    ----------
    gram, residual
        The observations' prior covariance with their noise, (n, n), and their innovations, (n,).
    nugget
        The root of a further covariance, (n, n) and sparse.
    remainder_scale
        The size of the remainder outside V⁺, as a multiple of the expected one.
    """

    gram: np.ndarray
    residual: np.ndarray
    nugget: sp.csr_matrix
    remainder_scale: float = 1.0

    @cached_property
    def conditioning(self) -> Conditioning:
        gram, residual = self.gram + (self.nugget @ self.nugget.T).toarray(), self.residual
        if self._is_complex:
            gram = (np.kron(gram.real, np.eye(2)) + np.kron(gram.imag, _IMAGINARY_UNIT)) / 2
            residual = np.column_stack([residual.real, residual.imag]).ravel()
        try:
            return Conditioning().add_observations(gram[:0], gram, residual)
        except ContradictionError as error:
            message = str(error).split(". ")[0]
            if self._is_complex:
                message = re.sub(r"(?<=bservation )\d+", lambda i: str(int(i[0]) // 2), message)
            raise ContradictionError(f"{message}. Check the data, or give a noise_std.") from None

    @cached_property
    def whitening(self) -> np.ndarray:
        """W, (n, n), with ``Wᴴ W`` the inverse of the whole covariance."""
        W = self.conditioning.whiten_vectors(np.eye(len(self.conditioning)))
        return (W[::2, ::2] + 1j * W[1::2, ::2]) / np.sqrt(2) if self._is_complex else W

    @cached_property
    def weights(self) -> np.ndarray:
        """The representer weights, (n,)."""
        weights = self.conditioning.weights
        return (weights[::2] + 1j * weights[1::2]) / 2 if self._is_complex else weights

    @cached_property
    def leave_one_out(self) -> np.ndarray:
        """The error of predicting each reading from the rest, in standard deviations, (n,)."""
        return self.weights / np.linalg.norm(self.whitening, axis=0)

    def is_plausible(self, modes: np.ndarray) -> bool:
        """Test the observations against the prior, whose low-rank component is `modes` (n, k)."""
        chi_squared = (1 + self._is_complex) * np.vdot(self.residual, self.weights).real
        stds = np.linalg.norm(self.whitening @ modes, axis=0)
        amplitudes = modes.conj().T @ self.weights / np.maximum(stds, 1e-100)
        return bool(
            chi_squared <= chdtri(len(self.conditioning), _MIN_P_VALUE)
            and abs(self.leave_one_out).max() <= _MAX_SENSOR_Z
            and abs(amplitudes).max(initial=0) <= _MAX_MODE_Z
        )

    def compute_log_likelihood(self, constraint_count: int) -> float:
        """The log density of the observations after the first `constraint_count`, given those."""
        total, given = self.conditioning.log_marginal_likelihood, slice(constraint_count)
        if not constraint_count:
            return total
        constraints = Update(self.gram[given, given], self.residual[given], self.nugget[given])
        return total - constraints.conditioning.log_marginal_likelihood

    @property
    def _is_complex(self) -> bool:
        return np.iscomplexobj(self.residual)


def select_nugget(
    gram: np.ndarray,
    residual: np.ndarray,
    remainder: sp.csr_matrix,
    modes: np.ndarray,
    constraint_count: int,
) -> Update:
    """Condition exactly where that is safe, and otherwise with the `remainder`'s root as a nugget.

    The first `constraint_count` observations are constraints of the model, not the user's.

    Raises
    ------
    ContradictionError
        If the observations reject the model with every nugget.
    """
    with suppress(ValueError):
        exact = Update(gram, residual, 0 * remainder)
        ratios = np.linalg.norm(exact.whitening @ remainder, axis=0)
        is_sparse = ratios.max() < _MAX_REMAINDER_RATIO and np.sum(ratios > 1) < _MAX_DENSE_SENSORS
        if is_sparse and exact.is_plausible(modes):
            return exact
    # Where the readings lie in the prior's band, only its fine structure can be wrong.
    in_band = np.mean(abs(residual) ** 2 <= _BAND_Z**2 * gram.diagonal().real) >= _BAND_FRACTION
    best, max_likelihood = None, -np.inf
    for scale in _REMAINDER_SCALES[: None if in_band else _OUTLYING_SCALE_COUNT]:
        update = Update(gram, residual, scale * remainder, scale)
        likelihood = update.conditioning.log_marginal_likelihood
        if best is not None and likelihood < max_likelihood:
            break
        if update.is_plausible(modes):
            best, max_likelihood = update, likelihood
    if best is not None:
        return best
    errors = Update(gram, residual, remainder).leave_one_out[constraint_count:]
    if not len(errors):
        raise ContradictionError(
            "There is no steady state: the inputs are too certain to balance the loads. With a "
            "Level, the sources and fluxes must be able to sum to zero."
        )
    worst = np.argmax(abs(errors))
    error = ContradictionError(
        f"The readings contradict the model, so no interval would be true. Sensor {worst} has the "
        f"largest error, {abs(errors[worst]):.3g} standard deviations from what the others "
        "predict. Leave out a faulty sensor, give a larger noise_std (None fits one), or declare "
        "what is uncertain in the model with gpfem.solve(..., inputs=...)."
    )
    error.leave_one_out = errors  # type: ignore[attr-defined]
    raise error
