"""The discrete problem D̂ c = f̂, with its constraints in one form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..linalg.solvers import LinearSolver
from .constraints import ConstraintMap
from .types import Index, MatrixLike

_PENALTY_RTOL = 1e-9  # off-diagonal sum over the diagonal; `penalize` leaves about 1e-10
_REASSEMBLY_RTOL = 1e-13  # the rounding error between two assemblies of one problem


@dataclass(frozen=True, eq=False)
class System:
    """``A @ c = b``, whose solution on all DOFs is ``constraints.expand_vector(c, x)``.

    `A` is sparse; on an enriched space it may be a `MatrixFreeOperator`. Systems that differ
    only in `b` and `x` may share a `cache` of what is computed from the rest.
    """

    A: MatrixLike
    b: np.ndarray
    x: np.ndarray
    constraints: ConstraintMap
    cache: dict[str, Any] | None = None

    @classmethod
    def from_arguments(
        cls, A: MatrixLike, b: np.ndarray, x: np.ndarray | None = None, I: Index = None
    ) -> System:
        """Copy the arguments of `skfem.solve`, from `condense`, `enforce`, `penalize` or none."""
        A, b = as_matrix(A), np.array(b)
        if A.shape[0] != A.shape[1] or b.shape[:1] != A.shape[:1]:
            raise ValueError(
                f"A has shape {A.shape} and b has shape {b.shape}. A must be square, with a row "
                "for each entry of b: assemble and condense them together."
            )
        check_finite(A=A.data, b=b, x=x)
        dtype = np.result_type(A.dtype, b, *([] if x is None else [x]))
        if x is not None and I is not None:
            free_dofs = np.arange(len(x))[I]
            if len(free_dofs) != len(b):
                raise ValueError(
                    f"I selects {len(free_dofs)} DOFs, but A has {len(b)} rows. Pass all that "
                    "condense returns: gpfem.solve(*condense(A, b, D=D), basis=basis)."
                )
            x = np.array(x, dtype)
            x[free_dofs] = 0
            return cls(A, b, x, ConstraintMap(len(x), free_dofs))
        diagonal, x = A.diagonal(), np.zeros(b.shape, dtype)
        mask = find_isolated_rows(A, diagonal)
        x[mask] = (b[mask].T / diagonal[mask]).T
        return cls.from_dirichlet_data(A, b, mask, x)

    @classmethod
    def from_dirichlet_data(
        cls, A: sp.csr_matrix, b: np.ndarray, mask: np.ndarray, x: np.ndarray
    ) -> System:
        """Condense the equations of all DOFs, given the values `x` at the DOFs in the `mask`."""
        constraints, x = ConstraintMap.from_dirichlet_mask(mask), (x.T * mask).T
        if not mask.any():
            return cls(A, b, x, constraints)
        reduced = constraints.reduce_matrix(A, constraints)
        return cls(reduced, constraints.reduce_vector(b - A @ x), x, constraints)

    def split_multipliers(self, dof_count: int) -> System:
        """The same system, with its unknowns past the first `dof_count` DOFs as multipliers."""
        if len(self.x) <= dof_count:
            return self
        order = np.argsort(self.constraints.free_dofs)
        free_dofs = self.constraints.free_dofs[order]
        count = np.searchsorted(free_dofs, dof_count)
        constraints = ConstraintMap(dof_count, free_dofs[:count], len(free_dofs) - int(count))
        A = as_matrix(self.A[order][:, order])
        return System(A, self.b[order], self.x[:dof_count], constraints)

    @property
    def dirichlet_mask(self) -> np.ndarray:
        """The constrained DOFs, (N,)."""
        return self.constraints.dirichlet_mask

    def compute_solution(self, solver: LinearSolver) -> np.ndarray:
        """The solution on all DOFs, (N,), by a `solver` of `A`."""
        return self.constraints.expand_vector(solver.solve(self.b), self.x)

    def compute_residual(self, u: np.ndarray) -> np.ndarray:
        """``b - A @ c``, (n,), where c holds the unknowns of `u` (N,)."""
        return self.b - self.A @ self.constraints.reduce_vector(u)

    def find_difference(self, other: System, rtol: float = _REASSEMBLY_RTOL) -> str | None:
        """The name of a part in which the two systems differ by more than rounding errors."""
        if self.x.shape != other.x.shape or not np.array_equal(
            self.constraints.free_dofs, other.constraints.free_dofs
        ):
            return "the set of constrained DOFs"
        probe = np.random.default_rng(0).uniform(1, 2, len(self.b))
        if np.any(abs(self.A @ probe - other.A @ probe) > rtol * (abs(self.A) @ probe)):
            return "the matrix A"
        for name, old, new in (
            ("the Dirichlet data x", self.x, other.x),
            ("the load vector b", self.b, other.b),
        ):
            if np.any(abs(old - new) > rtol * abs(old).max(initial=0)):
                return name
        return None


def find_isolated_rows(rows: sp.csr_matrix, diagonal: np.ndarray) -> np.ndarray:
    """A mask of the `rows` with negligible off-diagonal entries, as after enforce or penalize."""
    return abs(rows) @ np.ones(rows.shape[1]) < (1 + _PENALTY_RTOL) * abs(diagonal)


def as_matrix(A: MatrixLike) -> sp.csr_matrix:
    """A double-precision copy of a sparse, dense or `COOData` matrix."""
    A = sp.csr_matrix(A.tocsr() if hasattr(A, "tocsr") else A)
    A = A.astype(np.result_type(A.dtype, float))
    A.sum_duplicates()
    return A


def check_finite(**arrays: np.ndarray | None) -> None:
    """Refuse NaN and infinity, by the name of the argument that holds them."""
    for name, values in arrays.items():
        if values is not None and not np.isfinite(values).all():
            raise ValueError(
                f"{name} holds NaN or infinite values, {np.sum(~np.isfinite(values))} in all. "
                "Check the coefficients, loads and boundary data, and that no cell has zero size."
            )
