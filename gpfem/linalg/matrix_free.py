"""A finite-element matrix that is applied cell by cell: assembling it would cost 50 products."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from .chunks import CHUNK_SIZE, Selection, split_into_chunks
from .scatter import (
    RowFunction,
    TileFunction,
    find_distinct,
    stack_rows,
    sum_tiles,
    take_columns,
)
from .threads import map_in_threads

_RANK_RTOL = 1e-12  # singular values below this fraction of the largest are rounding errors
_BLOCK_ENTRY_SIZE = 16  # the numbers in temporary arrays for each entry, in a product with a block
_BATCH_CHUNKS = 12  # whose results are held at once; a multiple of each thread count
# For a product with a block, forming the cells' matrices pays:
_MIN_BLOCK_COLUMNS = 6  # from this many columns;
_MAX_BLOCK_DENSITY = 25  # up to this many entries for each of their rows and columns;
_FORMING_SPEEDUP = 6  # and, if factors vary in a cell, from one column for this many derivatives
MAX_STORED_ENTRIES = 1.25e8  # of cell matrices; with its copies and factors, their sum takes 8 GB


@dataclass(frozen=True, eq=False)
class CellMatrices:
    """Cell c's entry (n, i), (m, j) is Σ tests[a, q, n] factors[i, a, j, b, q, c] trials[b, q, m].

    n and m are nodes, i and j components, a and b derivatives, and q quadrature points. The
    factors' q axis may have length 1.
    """

    tests: np.ndarray
    factors: np.ndarray
    trials: np.ndarray

    def compute_local_matrices(self, cells: Selection = slice(None)) -> np.ndarray:
        """The matrices of these cells, (n, i, m, j, cells)."""
        return (self._tensors @ self._get_factor_rows(cells)[:, :, None]).transpose(2, 0, 3, 1, 4)

    def compute_diagonal_blocks(self, cells: Selection) -> np.ndarray:
        """The entries of these cells' matrices with n = m, (i, j, n, cells)."""
        return np.einsum("nnk->nk", self._tensors) @ self._get_factor_rows(cells)

    def compute_absolute_row_sums(self, cells: slice) -> np.ndarray:
        """Of these cells' matrices, (i, n, cells)."""
        factors = self._get_factor_rows(cells)
        out = np.empty((len(factors), len(self._tensors), factors.shape[-1]))
        for node, tensor in enumerate(self._tensors):  # all at once would not fit in the cache
            np.sum(abs(tensor @ factors), axis=(1, 2), out=out[:, node])
        return out

    def is_cheaper_to_form(self, column_count: int) -> bool:
        """Whether these matrices are better formed than applied to each of that many columns."""
        width, orders, *_, point_count, _ = self.factors.shape
        n, m = width * self.tests.shape[-1], width * self.trials.shape[-1]
        min_count = max(_MIN_BLOCK_COLUMNS, (point_count > 1) * orders * n / _FORMING_SPEEDUP)
        return column_count >= min_count and n * m <= _MAX_BLOCK_DENSITY * (n + m)

    def _get_factor_rows(self, cells: Selection) -> np.ndarray:
        """(i, j, the last axis of `_tensors`, cells)."""
        factors, count = self.factors[..., cells].swapaxes(1, 2), self._tensors.shape[-1]
        return factors.reshape(len(factors), len(factors), count, factors.shape[-1])

    def apply_to_values(self, values: np.ndarray, cells: slice) -> np.ndarray:
        """The products of these cells' matrices with `values` (j, m, cells), as (i, n, cells)."""
        tests, trials = self._reduced_shapes
        if self.factors[..., 0].size == 1:  # as in a mass matrix: one number scales each cell's
            return self._tensors[..., 0] @ (values * self.factors.ravel()[cells])
        jets = trials.reshape(-1, trials.shape[-1]) @ values
        jets = jets.reshape(len(values), *trials.shape[:2], -1)
        fluxes = np.einsum("iajbqc,jbqc->iaqc", self.factors[..., cells], jets)
        fluxes = fluxes.reshape(len(values), -1, jets.shape[-1])
        return tests.reshape(-1, tests.shape[-1]).T @ fluxes

    @property
    def T(self) -> CellMatrices:
        return CellMatrices(self.trials, self.factors.transpose(2, 3, 0, 1, 4, 5), self.tests)

    @cached_property
    def _tensors(self) -> np.ndarray:
        is_constant = self.factors.shape[-2] == 1
        tensors = np.einsum("aqn,bqm->nmab" + "q" * (not is_constant), self.tests, self.trials)
        return tensors.reshape(*tensors.shape[:2], -1)

    @cached_property
    def _reduced_shapes(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the factors are the same at all points, the fewest combinations of points."""
        tests, trials = self.tests, self.trials
        for side in range(2 * (self.factors.shape[-2] == 1)):
            U, sizes, _ = np.linalg.svd(np.hstack(list((tests, trials)[side])), full_matrices=False)
            kept = U[:, sizes > _RANK_RTOL * sizes[0]].T
            tests, trials = kept @ tests, kept @ trials
        return tests, trials


@dataclass(frozen=True, eq=False)
class MatrixFreeOperator:
    """The sum of a `stored` sparse matrix and, if there are any, the matrices of `cells`.

    `rows` and `columns`, (components, nodes, cells), are the DOFs of those; an index one past the
    end discards an entry. `order` holds the cells' numbers in their mesh.
    """

    stored: sp.csr_matrix
    cells: Any = None
    rows: Any = None
    columns: Any = None
    order: Any = None

    @classmethod
    def from_matrix(cls, A: MatrixFreeOperator | sp.csr_matrix) -> MatrixFreeOperator:
        return A if isinstance(A, MatrixFreeOperator) else cls(A)

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self.stored.dtype, self.cells.factors if self.cells else float)

    @property
    def T(self) -> MatrixFreeOperator:
        return MatrixFreeOperator(
            self.stored.T, self.cells and self.cells.T, self.columns, self.rows
        )

    def __matmul__(self, x: np.ndarray) -> np.ndarray:
        if not self.cells:
            return self.stored @ x
        if x.ndim > 1:
            return self.apply_to_rows(x.__getitem__, x.shape[1])
        out = self._apply_cells(x)
        return out + self.stored @ x if self.stored.nnz else out

    def apply_to_rows(self, get_rows: RowFunction, column_count: int) -> np.ndarray:
        """``A @ X``, where `get_rows` computes rows of X, which need not be formed."""
        if not (self.cells and self.cells.is_cheaper_to_form(column_count)):
            X = stack_rows(get_rows, np.arange(self.shape[1]), column_count)
            return np.transpose([self @ x for x in X.T]) if self.cells else self.stored @ X
        width = self.rows[..., 0].size * self.columns[..., 0].size * _BLOCK_ENTRY_SIZE
        chunks = split_into_chunks(self.rows.shape[-1], width)
        dtype = np.result_type(self.dtype, get_rows(np.zeros(1, int)))
        out = np.zeros((self.shape[0] + 1, column_count), dtype)
        for batch in batched(chunks, _BATCH_CHUNKS, strict=False):
            for rows, sums in map_in_threads(partial(self._apply_chunk, get_rows), batch):
                out[rows] += sums
        if self.stored.nnz:
            used = np.flatnonzero(self.stored.getnnz(axis=0))
            out[:-1] += self.stored[:, used] @ stack_rows(get_rows, used, column_count)
        return out[:-1]

    def _apply_cells(self, x: np.ndarray) -> np.ndarray:
        padded = np.append(x, 0) if self._discards_columns else np.ascontiguousarray(x)

        def apply_tile(tile: slice, rows: np.ndarray) -> list[np.ndarray]:
            columns = rows if self.columns is self.rows else self.columns[..., tile].astype(np.intp)
            return [self.cells.apply_to_values(padded.take(columns), tile)]

        return self._sum_at_rows(apply_tile)

    def _apply_chunk(self, get_rows: RowFunction, cells: slice) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the matrices of some `cells` add to, and their products with X."""
        (rows, i), (columns, j) = (
            find_distinct(dofs[..., cells].swapaxes(0, 1), size + 1)
            for dofs, size in zip((self.rows, self.columns), self.shape, strict=True)
        )
        X = get_rows(np.minimum(columns, self.shape[1] - 1))
        X[columns == self.shape[1]] = 0
        # A hierarchical surplus vanishes at the vertices.
        is_used = (abs(X) @ np.ones(X.shape[1]) != 0).take(j).any(axis=(1, 2))
        local = self.cells.compute_local_matrices(cells)[:, :, is_used]
        i, j = (a.ravel() for a in np.broadcast_arrays(i[:, :, None, None], j[is_used]))
        return rows, sp.coo_array((local.ravel(), (i, j)), (len(rows), len(X))) @ X

    def matvec(self, x: np.ndarray) -> np.ndarray:
        """The product, under the name that `scipy.sparse.linalg.aslinearoperator` looks for."""
        return self @ x

    def __add__(self, other: sp.csr_matrix) -> MatrixFreeOperator:
        return replace(self, stored=self.stored + other)

    def extract_submatrix(self, kept: np.ndarray) -> MatrixFreeOperator | sp.csr_matrix:
        """``A[kept][:, kept]``, of a matrix with the same `rows` as `columns`."""
        stored = self.stored[kept][:, kept] if self.stored.nnz else sp.csr_matrix((len(kept),) * 2)
        if not self.cells:
            return stored
        dofs = renumber_dofs(self.rows, kept, self.shape[0])
        return replace(self, stored=stored, rows=dofs, columns=dofs)

    def apply_test_functions(
        self, tests: sp.csr_matrix, values: np.ndarray, rows: np.ndarray
    ) -> MatrixFreeOperator:
        """``tests.T @ A``, where on each cell the test functions `rows` have nodal `values`."""
        used = np.flatnonzero(np.diff(self.stored.indptr))
        stored = tests[used].T.tocsr() @ self.stored[used]
        cells = replace(self.cells, tests=self.cells.tests @ values.T)
        return MatrixFreeOperator(stored, cells, rows, self.columns)

    def diagonal(self) -> np.ndarray:
        return self._diagonal

    def get_absolute_row_sums(self) -> np.ndarray:
        """No less than the sum of each row's absolute values."""
        return self._absolute_row_sums

    def tocsr(self) -> sp.csr_matrix:
        if not self.cells:
            return self.stored
        cells = np.arange(self.rows.shape[-1])
        return self.stored + assemble_cell_matrices(self.cells, cells, self.rows, self.shape[0])

    @cached_property
    def _discards_columns(self) -> bool:
        return self.columns.max() == self.shape[1]

    @cached_property
    def _diagonal(self) -> np.ndarray:
        def compute_diagonals(tile: slice, _: np.ndarray) -> list[np.ndarray]:
            return [np.einsum("iinc->inc", self.cells.compute_diagonal_blocks(tile))]

        stored = self.stored.diagonal() if self.stored.nnz else np.zeros(self.shape[0])
        return stored + self._sum_at_rows(compute_diagonals) if self.cells else stored

    @cached_property
    def _absolute_row_sums(self) -> np.ndarray:
        A, out = self.stored, np.zeros(self.shape[0])
        for chunk in split_into_chunks(A.shape[0], 4 * A.nnz // A.shape[0] + 1) if A.nnz else ():
            out[chunk] = abs(A[chunk]) @ np.ones(A.shape[1])
        if self.cells:
            out += self._sum_at_rows(lambda tile, _: [self.cells.compute_absolute_row_sums(tile)])
        return out

    def _sum_at_rows(self, compute: TileFunction) -> np.ndarray:
        """The sum of one field, (i, n, cells); see `sum_tiles`."""
        return sum_tiles(self.rows, self.shape[0] + 1, self.columns[..., 0].size, compute)[0, :-1]


def renumber_dofs(dofs: np.ndarray, kept: np.ndarray, size: int) -> np.ndarray:
    """The index of each of the `dofs` among those `kept` of `size`, or else one past the last."""
    indices = np.full(size, len(kept), np.int32)
    indices[kept] = np.arange(len(kept))
    return take_columns(indices, dofs)


def assemble_cell_matrices(
    matrices: CellMatrices, cells: np.ndarray, dofs: np.ndarray, size: int
) -> sp.csr_matrix:
    """Sum the `matrices` of some `cells` at their `dofs` (i, n, all cells) below `size`."""
    entry_count = len(cells) * (dofs.shape[0] * dofs.shape[1]) ** 2
    if entry_count > MAX_STORED_ENTRIES:
        raise EstimationError(
            f"The error estimate needs a matrix of {entry_count:.2g} entries; the limit is "
            f"{MAX_STORED_ENTRIES:.2g}. Use fewer cells, or elements of a lower degree."
        )
    if not entry_count:
        return sp.csr_matrix((size, size), dtype=matrices.factors.dtype)
    if entry_count <= CHUNK_SIZE or len(cells) == 1:
        return assemble_local_matrices(
            matrices.compute_local_matrices(cells), dofs[..., cells], size
        )
    first, second = (
        assemble_cell_matrices(matrices, c, dofs, size) for c in np.array_split(cells, 2)
    )
    return first + second


def assemble_local_matrices(local: np.ndarray, dofs: np.ndarray, size: int) -> sp.csr_matrix:
    """Sum `local` matrices (n, i, m, j, cells) at their `dofs` (i, n, cells) below `size`."""
    dofs = dofs.T.reshape(dofs.shape[-1], dofs.shape[0] * dofs.shape[1])
    count, n = dofs.size, dofs.shape[1]
    columns = np.repeat(np.minimum(dofs, size - 1), n, axis=0).ravel()
    values = np.moveaxis(local, -1, 0).reshape(-1, n, n) * (dofs < size)[:, None]
    rows = sp.csr_matrix((values.ravel(), columns, n * np.arange(count + 1)), (count, size))
    # A sparse product adds the duplicates faster than a sort does.
    owners = sp.csc_matrix((np.ones(count), dofs.ravel(), np.arange(count + 1)), (size + 1, count))
    return owners.tocsr()[:size] @ rows
