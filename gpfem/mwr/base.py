"""Projections of an enriched space V⁺ onto the trial space, as linear operators."""

from abc import ABC, abstractmethod

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator


class TrialProjection(LinearOperator, ABC):
    """P = Π C, where C gives coefficients in the trial basis and Π is the `prolongation`.

    Attributes
    ----------
    prolongation
        Shape (N⁺, N).
    dirichlet_rows
        The values at the Dirichlet nodes, (count, N⁺), if P does not preserve them.
    preserves_modes
        Whether the prior's low-rank component passes into the posterior unprojected. Its part in
        the trial space is then u_h's quadrature and solver error, which the equations leave open.
    """

    dirichlet_rows: sp.csr_matrix | None = None
    preserves_modes = True

    def __init__(self, prolongation: sp.csr_matrix, dtype: np.dtype | type = float) -> None:
        super().__init__(dtype, (prolongation.shape[0],) * 2)
        self.prolongation = prolongation

    @abstractmethod
    def compute_coefficients(self, w: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """C diag(`scales`) `w`, (N, k), for `scales` (N⁺,) and `w` (N⁺, k), by one solve."""

    @abstractmethod
    def _apply_adjoint(self, coefficients: np.ndarray) -> np.ndarray:
        """Cᴴ, from (N, k) to (N⁺, k)."""

    def relax_accuracy(self) -> TrialProjection:
        """This projection to about 1%, if that is cheaper."""
        return self

    @property
    def complement(self) -> LinearOperator:
        """I - P, onto the kernel of P."""
        return _Complement(self)

    def _matmat(self, w: np.ndarray) -> np.ndarray:
        return self.prolongation @ self.compute_coefficients(w, np.ones(len(w)))

    def _rmatmat(self, v: np.ndarray) -> np.ndarray:
        return self._apply_adjoint(self.prolongation.T @ v)


class OperatorProjection(TrialProjection):
    """The projection whose C is a real `operator`."""

    def __init__(self, prolongation: sp.csr_matrix, operator: LinearOperator) -> None:
        super().__init__(prolongation)
        self._operator = operator

    def compute_coefficients(self, w: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return self._operator.matmat(scales[:, None] * w)

    def _apply_adjoint(self, coefficients: np.ndarray) -> np.ndarray:
        return self._operator.rmatmat(coefficients)


class _Complement(LinearOperator):
    """I - P, which allocates no array but the result."""

    def __init__(self, projection: LinearOperator) -> None:
        super().__init__(projection.dtype, projection.shape)
        self._projection = projection

    def _matmat(self, w: np.ndarray) -> np.ndarray:
        out = self._projection.matmat(w)
        return np.subtract(w, out, out=out)

    def _rmatmat(self, v: np.ndarray) -> np.ndarray:
        return v - self._projection.rmatmat(v)
