"""Follow approximate eigenvectors of a real symmetric pencil to exact ones, by block Davidson."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import eigh

from .matrix_free import MatrixFreeOperator
from .precision import EPS, TINY

_MAX_ITERATIONS = 14  # about three times what a resolved mode needs
_MAX_NUMBERS = 4e7  # in the search space, before a restart; it and its images take 1 GB
_RANK_RTOL = 1e-10  # eigenvalues of a normalised Gram matrix below this are zeros
_SPAN_RTOL = 1e-9  # of a vector; a smaller part outside the search space is a rounding error
_INDEFINITE_ATOL = 1e-4  # a more negative eigenvalue of that matrix is not a rounding error
_MIN_WEIGHT = 0.05  # of a Ritz vector in the span of the references, for it to need converging
_NEIGHBOUR_RTOL = 0.02  # of a shifted eigenvalue; a closer one may mix with it, so converges too
_EXACT_RTOL = 10 * EPS  # of |A| |v|; a smaller residual needs no solve to be measured
_ROUNDING_MARGIN = 10  # on the rounding error of a residual, below which it is not reduced

type Operator = MatrixFreeOperator | sp.csr_matrix


class IndefinitePencilError(ArithmeticError):
    """The matrix B of a pencil does not define an inner product."""


class Tolerances(NamedTuple):
    """For the preconditioned residual of a unit Ritz vector.

    Attributes
    ----------
    rtol, atol
        For those that follow the references; `rtol` is relative to the first residual.
    extra
        For the others. With None they are improved only until the former have converged.
    is_single_step
        Whether the errors are so small, and the preconditioner so accurate, that first-order
        perturbation theory is enough. The inner product must be M.
    """

    rtol: float
    atol: float = 0.0
    extra: float | None = None
    is_single_step: bool = False


class RitzPairs(NamedTuple):
    """m approximate eigenpairs, by ascending eigenvalue.

    Attributes
    ----------
    values, vectors
        λ, (m,), and vectors (n, m) that are orthonormal in the inner product B.
    duals
        B times the vectors.
    masses
        vᵀ M v for each vector v.
    residuals, thresholds
        The norm of each preconditioned residual, and its tolerance: infinite if it has none.
    rounding
        The rounding error of each eigenvalue.
    start_values
        The Ritz value of each before the first iteration; NaN if it is new.
    """

    values: np.ndarray
    vectors: np.ndarray
    duals: np.ndarray
    masses: np.ndarray
    residuals: np.ndarray
    thresholds: np.ndarray
    rounding: np.ndarray
    start_values: np.ndarray


@dataclass(frozen=True, eq=False)
class ShiftedPencil:
    """K x = λ M x, stored as ``A = K - shift M`` and `M`.

    The inner product B is M if it `uses_mass`, and otherwise K.
    """

    A: Operator
    M: Operator
    shift: float
    uses_mass: bool

    def follow_vectors(
        self,
        start: np.ndarray,
        references: np.ndarray,
        precondition: Callable[[np.ndarray], np.ndarray],
        tolerances: Tolerances,
        extra_counts: tuple[int, int],
        seeds: np.ndarray | None = None,
    ) -> RitzPairs:
        """The eigenpairs that lie closest to the span of `start`, (n, m), wherever their values.

        Parameters
        ----------
        references
            Vectors (n, k) in about that span. The eigenpairs near them must converge.
        precondition
            Applies about A⁻¹ to a block of vectors.
        extra_counts
            How many further pairs to follow: below the largest eigenvalue, and above it.
        seeds
            Further search directions.
        """
        space = _SearchSpace(self)
        return _run_iteration(
            space, start, references, precondition, tolerances, extra_counts, seeds
        )


class _SearchSpace:
    """A basis V with its images under A and M, orthonormal in M or in K."""

    def __init__(self, pencil: ShiftedPencil) -> None:
        self.pencil = pencil
        self._weights = abs(pencil.M.diagonal())
        self.V = self.AV = self.MV = np.empty((pencil.A.shape[0], 0))

    @property
    def duals(self) -> np.ndarray:
        return self._combine_images(self.AV, self.MV)

    def compute_norms(self, W: np.ndarray) -> np.ndarray:
        """Cheap stand-ins for the norms of the columns, from the diagonal of M."""
        return np.sqrt(np.einsum("i,ij,ij->j", self._weights, W, W))

    def add_vectors(self, W: np.ndarray) -> int:
        """Extend the basis by the independent part of `W`, and return the size of that part."""
        W = np.asfortranarray(W)
        duals, norms = self.duals, self.compute_norms(W)
        for _ in range(2 * bool(self.V.size)):
            W = W - _combine_columns(self.V, duals.T @ W)
        W = W[:, self.compute_norms(W) > _SPAN_RTOL * norms]
        if not W.size:
            return 0
        AW, MW = self.pencil.A @ W, self.pencil.M @ W
        gram = W.T @ self._combine_images(AW, MW)
        scale = 1 / np.sqrt(abs(gram.diagonal()) + TINY)
        sizes, Q = eigh(scale[:, None] * gram * scale)
        if sizes[0] < -_INDEFINITE_ATOL:
            raise IndefinitePencilError
        kept = sizes > _RANK_RTOL
        Q = scale[:, None] * Q[:, kept] / np.sqrt(sizes[kept])
        self.V, self.AV, self.MV = (
            np.hstack([old, _combine_columns(new, Q)]) if old.size else _combine_columns(new, Q)
            for old, new in ((self.V, W), (self.AV, AW), (self.MV, MW))
        )
        return Q.shape[1]

    def restrict_to(self, Q: np.ndarray) -> None:
        self.V, self.AV, self.MV = (
            _combine_columns(each, Q) for each in (self.V, self.AV, self.MV)
        )

    def compute_ritz_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues less the shift, ascending, and the coefficients of their vectors."""
        A, M = ((H + H.T) / 2 for H in (self.V.T @ self.AV, self.V.T @ self.MV))
        try:
            if self.pencil.uses_mass:
                return eigh(A, M)
            inverses, C = eigh(M, A + self.pencil.shift * M)
        except np.linalg.LinAlgError as error:
            raise IndefinitePencilError from error
        values = 1 / np.where(inverses, inverses, EPS * abs(inverses).max()) - self.pencil.shift
        order = np.argsort(values)
        return values[order], C[:, order]

    def _combine_images(self, AW: np.ndarray, MW: np.ndarray) -> np.ndarray:
        return MW if self.pencil.uses_mass else AW + self.pencil.shift * MW


def _run_iteration(
    space: _SearchSpace,
    start: np.ndarray,
    references: np.ndarray,
    precondition: Callable[[np.ndarray], np.ndarray],
    tolerances: Tolerances,
    extra_counts: tuple[int, int],
    seeds: np.ndarray | None,
) -> RitzPairs:
    count = space.add_vectors(start)
    # The Ritz vectors of the start that span the references; their residuals set the tolerances.
    first_values, first = space.compute_ritz_pairs()
    overlaps = abs(first.T @ (space.duals.T @ references)) ** 2
    is_reference = (overlaps / overlaps.sum(axis=0)).sum(axis=1) > _MIN_WEIGHT
    origin = _combine_columns(space.duals, first)
    if seeds is not None:
        space.add_vectors(seeds)
    row_sums = MatrixFreeOperator.from_matrix(space.pencil.A).get_absolute_row_sums()
    first_residuals, previous = None, np.empty((0, 0))
    for iteration in range(_MAX_ITERATIONS + 1):
        values, C = space.compute_ritz_pairs()
        weights = (C.T @ (space.V.T @ origin)) ** 2
        selected = _select_pairs(values, weights.sum(axis=1), count, extra_counts)
        values, C, weights = values[selected], C[:, selected], weights[selected]
        U, MU = _combine_columns(space.V, C), _combine_columns(space.MV, C)
        masses = np.einsum("ij,ij->j", U, MU)
        rounding = EPS * np.einsum("i,ij,ij->j", row_sums, U, U) / (abs(masses) + TINY)
        W = _combine_columns(space.AV, C) - MU * values
        if tolerances.is_single_step:
            steps = precondition(W)
            values, Q = eigh(np.diag(values) - ((E := W.T @ steps) + E.T) / 2)
            U, MU, weights = (
                _combine_columns(U - steps, Q),
                _combine_columns(MU, Q),
                Q.T**2 @ weights,
            )
            residuals, thresholds = np.full((2, len(values)), np.inf)
            break
        is_inexact = np.einsum("ij,ij->j", W, W) > _EXACT_RTOL**2 * np.einsum(
            "i,ij,ij->j", row_sums**2, U, U
        )
        if is_inexact.all():
            W = precondition(W)
        elif is_inexact.any():
            W[:, is_inexact] = precondition(W[:, is_inexact])
        W[:, ~is_inexact] = 0
        residuals = space.compute_norms(W) / (space.compute_norms(U) + TINY)
        overlaps = weights[:, is_reference]
        if first_residuals is None:
            first_residuals = residuals[overlaps.argmax(axis=0)]
        floors = tolerances.atol + _ROUNDING_MARGIN * rounding / (abs(values) + TINY)
        thresholds = (
            _compute_thresholds(values, overlaps, tolerances.rtol * first_residuals) + floors
        )
        is_required = np.isfinite(thresholds)
        limits = np.where(is_required, thresholds, floors + (tolerances.extra or 0))
        is_active = residuals > limits
        is_pending = is_active & (is_required | (tolerances.extra is not None))
        if not is_pending.any() or iteration == _MAX_ITERATIONS:
            break
        if space.V.size > _MAX_NUMBERS and len(C) > 2 * C.shape[1]:
            previous = np.pad(previous, ((0, len(C) - len(previous)), (0, 0)))
            Q = np.linalg.qr(np.hstack([C, previous]))[0]
            space.restrict_to(Q)
            C = Q.T @ C
        previous = C
        space.add_vectors(W[:, is_active])
    totals, shift = weights.sum(axis=1), space.pencil.shift
    start_values = weights @ first_values / np.where(totals > _MIN_WEIGHT, totals, np.nan) + shift
    duals = MU if space.pencil.uses_mass else space.duals @ C
    return RitzPairs(
        values + shift, U, duals, masses, residuals, thresholds, rounding, start_values
    )


def _combine_columns(V: np.ndarray, C: np.ndarray) -> np.ndarray:
    """``V @ C`` with contiguous columns, which are cheap to append, to select and to apply."""
    return (C.T @ V.T).T


def _select_pairs(
    values: np.ndarray, weights: np.ndarray, count: int, extra_counts: tuple[int, int]
) -> np.ndarray:
    """A mask of the `count` pairs with the largest `weights`, and of their nearest neighbours."""
    selected = np.zeros(len(values), bool)
    selected[np.argsort(-weights)[:count]] = True
    others, last = np.flatnonzero(~selected), np.flatnonzero(selected)[-1]
    selected[others[others < last][::-1][: extra_counts[0]]] = True
    selected[others[others > last][: extra_counts[1]]] = True
    return selected


def _compute_thresholds(
    values: np.ndarray, overlaps: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """The `targets` of the references, for the pairs that overlap them and those next to these."""
    weights = overlaps.sum(axis=1)
    own = np.where(weights > _MIN_WEIGHT, overlaps @ targets / (weights + TINY), np.inf)
    is_near = abs(values[:, None] - values) <= _NEIGHBOUR_RTOL * abs(values)
    return np.where(np.isfinite(own), own, np.where(is_near, own, np.inf).min(axis=1))
