"""Polynomials of a total degree on a box, in the Chebyshev basis."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from ...linalg.chunks import split_into_chunks

_FLAT_RTOL = 1e-9  # of the largest extent; points are flat in a direction with a smaller one


@dataclass(frozen=True, eq=False)
class Polynomials:
    """Of a total `degree` in the coordinates ``axes @ x - offset``, which lie in [-1, 1]."""

    axes: np.ndarray
    offset: np.ndarray
    degree: int

    @classmethod
    def from_points(cls, x: np.ndarray, degree: int) -> Polynomials:
        """On the line, plane or space that the points `x`, (dim, n), span."""
        centred = x - x.mean(axis=1, keepdims=True)
        axes = np.linalg.eigh(centred @ centred.T)[1].T
        extents = np.ptp(axes @ x, axis=1)
        is_spanned = extents > _FLAT_RTOL * max(extents.max(), abs(x).max())
        axes = np.eye(len(x)) if is_spanned.all() else axes[is_spanned]
        y = axes @ x
        low, high = y.min(axis=1, keepdims=True), y.max(axis=1, keepdims=True)
        return cls(2 * axes / (high - low), (low + high) / (high - low), degree)

    def __len__(self) -> int:
        return self._powers.shape[1] if len(self.axes) else 1

    def evaluate_basis(self, x: np.ndarray) -> np.ndarray:
        """At points (dim, n), as (n, len(self))."""
        factors = chebvander(self.axes @ x - self.offset, self.degree)
        columns = (values[:, powers] for values, powers in zip(factors, self._powers, strict=True))
        return reduce(np.multiply, columns, np.ones((x.shape[1], 1)))

    def evaluate_series(self, coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The combination with `coefficients`, (len(self), ...), at points (dim, n): (n, ...)."""
        chunks = split_into_chunks(x.shape[1], len(self)) or [slice(0, 0)]
        return np.concatenate([self.evaluate_basis(x[:, part]) @ coefficients for part in chunks])

    @cached_property
    def _powers(self) -> np.ndarray:
        powers = np.indices([self.degree + 1] * len(self.axes))
        return powers[:, powers.sum(axis=0) <= self.degree] if len(self.axes) else np.zeros((0, 1))
