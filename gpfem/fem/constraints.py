"""The map between the unknowns of a constrained system and the DOFs of its basis."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from .types import MatrixLike

_MAX_CHAIN_LENGTH = 3  # of slaves whose masters are slaves, as at a corner that is periodic in 3D


@dataclass(frozen=True, eq=False)
class ConstraintMap:
    """T in u = T c + x, where c holds the unknowns and x the Dirichlet data.

    Attributes
    ----------
    dof_count
        N, the size of u.
    free_dofs
        The DOF of each of the n unknowns, (n,).
    multiplier_count
        Further unknowns, which come last and belong to no DOF.
    """

    dof_count: int
    free_dofs: np.ndarray
    multiplier_count: int = 0

    @classmethod
    def from_dirichlet_mask(cls, mask: np.ndarray) -> ConstraintMap:
        """The map that leaves every DOF outside the (N,) `mask` free."""
        return cls(len(mask), np.flatnonzero(~mask))

    @cached_property
    def dirichlet_mask(self) -> np.ndarray:
        """The constrained DOFs, (N,)."""
        mask = np.ones(self.dof_count, bool)
        mask[self.free_dofs] = False
        return mask

    def reduce_vector(self, values: MatrixLike) -> MatrixLike:
        """Tᵀ `values`: from (N, ...) to (n, ...)."""
        return self.append_multipliers(values[self.free_dofs])

    def append_multipliers(self, rows: MatrixLike) -> MatrixLike:
        """The `rows` of the free DOFs, and a zero row for each multiplier."""
        if not (count := self.multiplier_count):
            return rows
        if sp.issparse(rows):
            return sp.vstack([rows, sp.csr_matrix((count, rows.shape[1]))], "csr")
        return np.concatenate([rows, np.zeros((count, *rows.shape[1:]))])

    def reduce_matrix(self, matrix: sp.csr_matrix, columns: ConstraintMap) -> sp.csr_matrix:
        """Tᵀ `matrix` T', where T' is the map of the `columns`."""
        return matrix[self.free_dofs][:, columns.free_dofs]

    def expand_vector(self, unknowns: np.ndarray, x: np.ndarray | float = 0.0) -> np.ndarray:
        """From (n, ...) to (N, ...), with the values of `x` at the constrained DOFs."""
        u = np.empty((self.dof_count, *unknowns.shape[1:]), np.result_type(unknowns, x))
        u[:], u[self.free_dofs] = x, unknowns[: len(self.free_dofs)]
        return u


@dataclass(frozen=True, eq=False)
class Ties:
    """Multipoint constraints: ``u = weights @ u + offsets`` at each slave DOF.

    A slave is a DOF whose row of `weights`, (N, N), has entries. Its masters may be slaves too.
    """

    weights: sp.csr_matrix
    offsets: np.ndarray

    @classmethod
    def from_rows(
        cls, size: int, slaves: np.ndarray, masters: np.ndarray, T: MatrixLike, g: np.ndarray
    ) -> Ties:
        """For ``u[slaves] = T @ u[masters] + g``, as in `skfem.utils.mpc`."""
        T, offsets = sp.coo_matrix(T), np.zeros(size, np.result_type(g, float))
        offsets[slaves] = g
        weights = sp.csr_matrix((T.data, (slaves[T.row], masters[T.col])), (size, size))
        weights.eliminate_zeros()
        return cls(weights, offsets)

    @cached_property
    def slave_mask(self) -> np.ndarray:
        return self.weights.getnnz(axis=1) > 0

    def build_galerkin_equations(
        self, A: sp.csr_matrix, b: np.ndarray, dirichlet_mask: np.ndarray
    ) -> tuple[sp.csr_matrix, np.ndarray]:
        """Add each slave's equation to those of its masters, and put its constraint in its place.

        `A` and `b` hold the equations of all N DOFs. Those in `dirichlet_mask` are not slaves.
        """
        is_slave = self.slave_mask & ~dirichlet_mask
        others, weights = sp.diags(1.0 * ~is_slave), sp.diags(1.0 * is_slave) @ self.weights
        tests = others
        for _ in range(_MAX_CHAIN_LENGTH):
            tests = others + weights @ tests
        diagonal = abs(A.diagonal())
        scale = sp.diags(is_slave * np.where(diagonal > 0, diagonal, diagonal.max()))
        constraint_rows = scale @ (sp.eye(len(b)) - weights)
        adjoint = sp.csr_matrix(tests.conj().T)
        return adjoint @ A + constraint_rows, adjoint @ b + scale @ self.offsets
