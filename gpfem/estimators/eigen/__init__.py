"""The errors of the eigenvalues and modes of K x = λ M x.

A mode x solves the source problem (K - σM) u = (λ - σ) M x. On each enriched space, the eigenpairs
that continue the user's give that problem its load, and the linear estimators do the rest.
"""

from .pencil import Eigenproblem, Pencil, ShiftedSolver
from .select import EigenEstimator, build_eigen_estimator

__all__ = ["EigenEstimator", "Eigenproblem", "Pencil", "ShiftedSolver", "build_eigen_estimator"]
