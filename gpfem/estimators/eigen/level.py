"""The eigenpairs on one enriched space, matched with the user's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import polar

from ...errors import EstimationError, TooCoarseError
from ...fem.system import System
from ...linalg.davidson import (
    IndefinitePencilError,
    Operator,
    RitzPairs,
    ShiftedPencil,
    Tolerances,
)
from ...linalg.precision import TINY
from .pencil import NOT_SYMMETRIC, Eigenproblem

MODE_TOLERANCES = Tolerances(rtol=0.003)  # a neighbour's small gap amplifies a residual tenfold
_MAX_RESIDUAL = 0.06  # of the first; a larger one, above its tolerance, leaves the error unknown
_EXTRA_COUNTS = 2, 0  # pairs followed beyond the block: those that enter it from above
_CONVERGED_RESIDUAL = 0.05  # below this, a Ritz pair that nothing asked for is an eigenpair
_MIN_WEIGHT = 0.6  # of a mode in its cluster; with less, its shape is not resolved
_MIN_TOTAL_WEIGHT = 0.5  # of a mode in all pairs; with less, it is an artefact of the mesh
# Two eigenvalues count as one if their gap is below this fraction of their errors, plus a fraction
# of the difference of their errors, which each estimator sets, plus this multiple of rounding.
_CLUSTER_FRACTION, _ROUNDING_MARGIN = 0.03, 10
_MIXING_FRACTION = 0.5  # of their errors; one level does not resolve the modes of a smaller gap
_MAX_FLOOR_FRACTION = 0.1  # of the energy error; bounds the next order on a coarse mesh
_SOLVER_RTOL = 1e-6  # of the largest eigenvalue: the accuracy that the user's solver has at least
_KERNEL_RTOL = 0.01  # of the largest eigenvalue; a smaller Ritz value may belong to the kernel
_REORDER_FRACTION = 0.25  # of the error; eigenvalues that cross by less are a split cluster


class Continuation(NamedTuple):
    """What one level passes to the next, with vectors on all DOFs.

    Attributes
    ----------
    vectors, values
        Its eigenpairs, (N, m) and (m,).
    trial_values
        The eigenvalue of each on the user's mesh; NaN if it has none there.
    modes
        The user's modes, (N, k).
    """

    vectors: np.ndarray
    values: np.ndarray
    trial_values: np.ndarray
    modes: np.ndarray

    @classmethod
    def from_problem(cls, problem: Eigenproblem) -> Continuation:
        block, constraints = problem.block, problem.pencil.constraints
        return cls(
            constraints.expand_vector(block.vectors), block.values, block.values, problem.modes
        )

    def select_pairs(self, mask: np.ndarray) -> Continuation:
        return Continuation(
            self.vectors[:, mask], self.values[mask], self.trial_values[mask], self.modes
        )

    def prolong_vectors(self, prolongation: sp.csr_matrix) -> Continuation:
        return self._replace(vectors=prolongation @ self.vectors, modes=prolongation @ self.modes)


@dataclass(frozen=True, eq=False)
class EigenLevel:
    """The eigenpairs of the `problem` on an enriched space, where K - σM is `system`.A.

    Attributes
    ----------
    overlaps
        Of the `pairs` with the user's modes, normalised, (m, k).
    origins
        The fraction of each vector of the previous level in each of the `pairs`, (m, previous m).
    previous_values, trial_values
        For each of the `pairs`, its eigenvalue on the previous level and on the user's, or NaN.
    energies
        For each, the squared energy norm of its change since the previous level.
    splitting
        The fraction of a difference between two errors that this level still has.
    """

    problem: Eigenproblem
    system: System
    M: Operator
    pairs: RitzPairs
    overlaps: np.ndarray
    origins: np.ndarray
    previous_values: np.ndarray
    trial_values: np.ndarray
    energies: np.ndarray
    splitting: float

    @classmethod
    def from_continuation(
        cls,
        problem: Eigenproblem,
        system: System,
        M: Operator,
        continuation: Continuation,
        precondition: Callable[[np.ndarray], np.ndarray],
        splitting: float,
        tolerances: Tolerances = MODE_TOLERANCES,
    ) -> EigenLevel:
        """Follow the eigenpairs of the previous level to this one."""
        reduce = system.constraints.reduce_vector
        previous, modes = reduce(continuation.vectors), reduce(continuation.modes)
        # A multiplier has no mass, and its constraint holds only in the range of A⁻¹M.
        start = previous if M.diagonal().all() else precondition(M @ previous)
        pencil = ShiftedPencil(system.A, M, problem.shift, problem.uses_mass)
        try:
            pairs = pencil.follow_vectors(start, modes, precondition, tolerances, _EXTRA_COUNTS)
        except IndefinitePencilError:
            raise EstimationError(NOT_SYMMETRIC) from None
        if np.any(pairs.residuals > max(_MAX_RESIDUAL / tolerances.rtol, 1) * pairs.thresholds):
            raise _build_coarse_error("its modes do not converge to those of an enriched space")
        origins = (pairs.duals.T @ previous) ** 2
        totals = origins.sum(axis=1, keepdims=True)
        weights = origins / np.where(totals > _MIN_TOTAL_WEIGHT, totals, np.nan)
        trial_values = continuation.trial_values[weights.argmax(axis=1)] + 0 * weights[:, 0]
        history = weights @ continuation.values, trial_values, pairs.start_values - pairs.values
        return cls(problem, system, M, pairs, pairs.duals.T @ modes, origins, *history, splitting)

    def build_continuation(self, modes: np.ndarray) -> Continuation:
        """For the next level. `modes` are the user's, on this one."""
        vectors = self.system.constraints.expand_vector(self.pairs.vectors)
        return Continuation(vectors, self.pairs.values, self.trial_values, modes)

    @cached_property
    def matches(self) -> np.ndarray:
        """The index of the pair that continues each of the user's modes, (k,)."""
        from scipy.optimize import linear_sum_assignment

        matches = linear_sum_assignment(self._cluster_weights.T + self._weights.T, True)[1]
        if len(matches) < self.overlaps.shape[1]:
            raise EstimationError("The solver returned eigenvectors that are linearly dependent.")
        if np.any(self._weights.sum(axis=0) < _MIN_TOTAL_WEIGHT):
            raise _build_coarse_error("one of its modes has no counterpart on an enriched space")
        return matches

    @property
    def values(self) -> np.ndarray:
        """The eigenvalues that continue the user's, (k,)."""
        return self.pairs.values[self.matches]

    @cached_property
    def ranked_values(self) -> np.ndarray:
        """The eigenvalues that have the same rank in the spectrum as the user's, (k,)."""
        pairs, user, values = self.pairs, self.problem.values, self.values
        is_other = ~np.isin(np.arange(len(pairs.values)), self.matches)
        is_other &= pairs.residuals < _CONVERGED_RESIDUAL
        # On the user's mesh, each other pair lies below or above the user's. A new one lay above.
        block, size = self.problem.block.values, abs(user).max()
        margin = self._margin + _SOLVER_RTOL * size
        is_new = np.isnan(self.trial_values)
        is_new &= (block[0] > user.min() - margin) | (pairs.values > values.min())
        if abs(block).min() < _KERNEL_RTOL * size:  # a finer mesh has more gradients in H(curl)
            is_new &= abs(pairs.values) > _KERNEL_RTOL * size
        is_above = is_new | (self.trial_values > user.max() - margin)
        is_other &= is_above | (self.trial_values < user.min() + margin)
        origins = np.append(user, np.where(is_above, np.inf, -np.inf)[is_other])
        ranks = np.argsort(np.argsort(origins, kind="stable"))[: len(user)]
        return np.sort(np.append(values, pairs.values[is_other]))[ranks]

    @property
    def rounding(self) -> np.ndarray:
        """The rounding error of the `values`, (k,)."""
        return self.pairs.rounding[self.matches] + TINY

    @property
    def floor(self) -> np.ndarray:
        """The least uncertainty of the `values`: rounding, and the next order of the error.

        The leading order can cancel, unless the method is conforming.
        """
        energies = abs(np.nan_to_num(self.energies[self.matches]))
        fractions = energies / (abs(self.values - self.problem.shift) + TINY)
        return self.rounding + energies * np.minimum(fractions, _MAX_FLOOR_FRACTION)

    @property
    def is_reordered(self) -> np.ndarray:
        """A mask of the user's modes whose rank in the spectrum changes on this level."""
        errors = abs(np.array([self.values, self.ranked_values]) - self.problem.values)
        margin = _REORDER_FRACTION * errors.max(axis=0) + self._margin
        return abs(self.ranked_values - self.values) > margin

    def find_cluster(self, index: int) -> np.ndarray:
        """The vectors of the previous level that may mix with the mode with this `index`."""
        values, labels = self.pairs.values, self._clusters
        errors = abs(np.nan_to_num(self.previous_values - values))
        is_near = abs(values[:, None] - values) <= _MIXING_FRACTION * np.maximum.outer(
            errors, errors
        )
        is_own = labels == labels[self.matches[index]]
        is_member = np.isin(labels, labels[is_own | is_near[is_own].any(axis=0)])
        weights = self.origins[is_member].sum(axis=0)
        indices = np.sort(np.argsort(-weights)[: is_member.sum()])
        is_complete = len(indices) == 1 or weights[indices].min() >= _MIN_WEIGHT
        if self._weights[is_member, index].sum() < _MIN_WEIGHT or not is_complete:
            raise _build_coarse_error(
                f"mode {index} is a mixture of exact modes whose eigenvalues differ by less than "
                "their errors"
            )
        return indices

    def compute_cluster_matrix(self) -> np.ndarray:
        """The operator on the span that continues the modes of a cluster, in their basis."""
        return self._frame.T @ (self.pairs.values[:, None] * self._frame)

    def build_source_system(self, coefficients: np.ndarray) -> System:
        """The system whose solution continues ``problem.modes @ coefficients``.

        Each mode is projected onto its cluster, and scaled to the user's mass.
        """
        pairs, problem = self.pairs, self.problem
        if problem.is_cluster:
            c, mass = self._frame @ coefficients, problem.masses @ abs(coefficients) ** 2
            c = c * np.sqrt(mass / abs(pairs.masses @ abs(c) ** 2))
        else:
            C = self.overlaps * (self._clusters[:, None] == self._clusters[self.matches])
            c = (
                C
                * np.sqrt(problem.masses / (abs(pairs.masses @ abs(C) ** 2) + TINY))
                @ coefficients
            )
        u = pairs.vectors @ ((pairs.values - problem.shift) * c)
        x = np.zeros(len(self.system.x), u.dtype)
        return System(self.system.A, self.M @ u, x, self.system.constraints)

    @cached_property
    def _frame(self) -> np.ndarray:
        """The orthonormal combinations of k of the pairs that are nearest to the modes, (m, k)."""
        frame = np.zeros_like(self.overlaps)
        rows = np.argsort(-self._weights.sum(axis=1))[: frame.shape[1]]
        frame[rows] = polar(self.overlaps[rows])[0]
        return frame

    @property
    def _margin(self) -> float:
        return _ROUNDING_MARGIN * self.rounding.max()

    @cached_property
    def _weights(self) -> np.ndarray:
        """The fraction of each mode in each pair, (m, k)."""
        problem = self.problem
        modes = problem.pencil.constraints.reduce_vector(problem.modes)
        norms = np.sum(abs(problem.block.duals.T @ modes) ** 2, axis=0)
        return abs(self.overlaps) ** 2 / norms

    @cached_property
    def _clusters(self) -> np.ndarray:
        """A label for each pair. Only the span of a cluster is determined."""
        values, rounding = self.pairs.values, self.pairs.rounding
        errors = np.nan_to_num(self.previous_values - values)
        resolution = (
            self.splitting * abs(np.diff(errors))
            + _CLUSTER_FRACTION * np.maximum(abs(errors[1:]), abs(errors[:-1]))
            + _ROUNDING_MARGIN * (rounding[1:] + rounding[:-1])
        )
        return np.cumsum(np.append(0, np.diff(values) > resolution))

    @cached_property
    def _cluster_weights(self) -> np.ndarray:
        return (self._clusters[:, None] == self._clusters) @ self._weights


def _build_coarse_error(cause: str) -> TooCoarseError:
    return TooCoarseError(
        f"The mesh is too coarse for error bars on this eigenproblem: {cause}. Refine the mesh, or "
        "ask for fewer modes."
    )
