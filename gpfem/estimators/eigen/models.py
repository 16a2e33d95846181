"""What the two eigenvalue estimators share: their interface, and a record of their results."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ..base import ErrorEstimate
from .level import EigenLevel
from .pencil import Eigenproblem

CACHED_LEVELS = 4  # a straight and a curved one, for two meshes


class LevelRecord(NamedTuple):
    """The eigenvalues of one level, (k,) each, ordered like the user's.

    Attributes
    ----------
    mesh_key, is_curved
        Identify the level.
    values, ranked_values, is_reordered
        As in `EigenLevel`.
    remainder
        The estimated difference between the exact eigenvalues and `values`.
    uncertainty
        The standard deviation of that estimate.
    """

    mesh_key: bytes
    is_curved: bool
    values: np.ndarray
    ranked_values: np.ndarray
    is_reordered: np.ndarray
    remainder: np.ndarray
    uncertainty: np.ndarray

    @classmethod
    def from_level(
        cls,
        level: EigenLevel,
        mesh_key: bytes,
        is_curved: bool,
        remainder: np.ndarray,
        uncertainty: np.ndarray,
    ) -> LevelRecord:
        spectrum = level.values, level.ranked_values, level.is_reordered
        return cls(mesh_key, is_curved, *spectrum, remainder, np.hypot(uncertainty, level.floor))


class ModeEstimator(Protocol):
    """Estimates the error of any combination of the user's modes."""

    @property
    def problem(self) -> Eigenproblem: ...

    def replace_problem(self, problem: Eigenproblem) -> ModeEstimator:
        """The same estimator for other modes of the same pencil."""

    def solve_first_level(self, is_for_values: bool) -> EigenLevel:
        """The eigenpairs on the first enriched space, which every combination needs."""

    def iterate_levels(self) -> Iterator[EigenLevel]:
        """Ever more accurate levels on the exact domain, while they are affordable."""

    def estimate_combination(
        self, coefficients: np.ndarray, is_for_values: bool
    ) -> tuple[ErrorEstimate, list[LevelRecord]]:
        """The estimate for ``modes @ coefficients``, and each level that it solved, in order."""
