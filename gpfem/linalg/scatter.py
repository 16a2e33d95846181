"""Gather and scatter through an array of indices whose last axis, usually the cells, is long."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import iadd

import numpy as np
import scipy.sparse as sp

from .chunks import split_into_tiles
from .threads import map_groups_in_threads, map_in_threads

type TileFunction = Callable[[slice, np.ndarray], Sequence]  # see `sum_tiles`
type RowFunction = Callable[[np.ndarray], np.ndarray]  # from indices to a new array ``X[indices]``


def sum_tiles(index: np.ndarray, size: int, width: int, compute: TileFunction) -> np.ndarray:
    """Add fields that are computed tile by tile into `size` entries, (fields, size).

    Parameters
    ----------
    index
        The entry that each value adds to, (..., count).
    width
        The numbers in a temporary array of `compute`, for each of those `count` items.
    compute
        From a slice of the items, and ``index[..., tile]``, to fields that broadcast to that.
    """

    def sum_group(tiles: Sequence[slice]) -> np.ndarray:
        out = None
        for tile in tiles:
            entries = index[..., tile].astype(np.intp)
            fields = compute(tile, entries)
            if out is None:
                out = np.zeros((len(fields), size), np.result_type(float, *fields))
            for total, values in zip(out, fields, strict=True):
                if np.shape(values) != entries.shape:
                    values = np.broadcast_to(values, entries.shape)
                # NumPy is fast at this only with flat arrays of exactly these types.
                np.add.at(total, entries.ravel(), np.ascontiguousarray(values, out.dtype).ravel())
        return out

    tiles = split_into_tiles(index.shape[-1], width) or [slice(0)]
    return reduce(iadd, map_groups_in_threads(sum_group, tiles))


def sum_by_index(index: np.ndarray, values: np.ndarray | float, size: int) -> np.ndarray:
    """Add real or complex `values`, which broadcast to the `index`, into `size` entries."""
    values = np.broadcast_to(values, index.shape)
    return sum_tiles(index, size, index[..., :1].size, lambda tile, _: [values[..., tile]])[0]


def join_tiles(
    count: int, width: int, compute: Callable[[slice], np.ndarray], order: str = "C"
) -> np.ndarray:
    """The arrays (..., tile) that `compute` gives for slices of `count` items, as (..., count)."""
    tiles = split_into_tiles(count, width)
    if len(tiles) < 2:
        return compute(slice(0, count))
    sample = compute(slice(0, 1))  # it also fills any cache, which threads would each compute
    out = np.empty((*sample.shape[:-1], count), sample.dtype, order)
    map_in_threads(lambda tile: np.copyto(out[..., tile], compute(tile)), tiles)
    return out


def stack_tiles(count: int, width: int, compute: Callable[[slice], np.ndarray]) -> np.ndarray:
    """As `join_tiles`, but along the first axis: (tile, ...) as (count, ...)."""
    return join_tiles(count, width, lambda tile: compute(tile).T, "F").T


def stack_rows(get_rows: RowFunction, index: np.ndarray, column_count: int) -> np.ndarray:
    """``get_rows(index)``, tile by tile."""
    return stack_tiles(len(index), column_count // 2, lambda tile: get_rows(index[tile]))


def find_distinct(index: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct entries of `index`, all below `size`, unsorted; and each entry's index there."""
    flat, positions = index.astype(np.intp, order="C").ravel(), np.arange(index.size, dtype="i4")
    slots = np.empty(size, np.int32)
    slots[flat] = positions
    distinct = flat[slots.take(flat) == positions]
    slots[distinct] = positions[: len(distinct)]
    return distinct, slots.take(flat).reshape(index.shape)


def take_columns(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """``values[..., index]``, for an `index` (..., count)."""
    width = values[..., :1].size * index[..., :1].size
    return join_tiles(index.shape[-1], width, lambda tile: values.take(index[..., tile], -1))


def take_scaled_rows(values: np.ndarray, scales: np.ndarray, index: np.ndarray) -> np.ndarray:
    """``(scales[:, None] * values)[index]``, without the other rows."""
    return scales.take(index)[:, None] * values.take(index, axis=0)


def multiply_gathered(matrix: sp.csr_matrix, get_rows: RowFunction) -> np.ndarray:
    """``matrix @ X``, for a `matrix` with few entries and an X that is too large to form."""
    entries = matrix.data, np.arange(matrix.nnz, dtype=matrix.indptr.dtype), matrix.indptr
    return sp.csr_matrix(entries, (matrix.shape[0], matrix.nnz)) @ get_rows(matrix.indices)


def find_touching_cells(cells: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A mask of the `cells`, given by their nodes (n, count), that hold a node of the `mask`."""
    if not mask.any():
        return np.zeros(cells.shape[1], bool)
    return join_tiles(cells.shape[1], 1, lambda tile: mask.take(cells[:, tile]).any(axis=0))
