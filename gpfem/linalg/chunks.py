"""Process large arrays in chunks: allocating memory costs more than the arithmetic done in it."""

import numpy as np

type Selection = slice | np.ndarray  # of items: a slice, indices or a mask

CHUNK_SIZE = 4_000_000  # numbers in one temporary array: 32 MB
MAX_ARRAY_SIZE = 500_000_000  # numbers in one result: 4 GB
_TILES_PER_CHUNK = 64  # so that a tile's temporaries stay in the CPU cache
_MIN_TILE_LENGTH = 1024  # items; NumPy's call overhead dominates below this


def split_into_chunks(count: int, width: int) -> list[slice]:
    """Split `count` items of `width` numbers each into slices of bounded memory."""
    step = max(1, CHUNK_SIZE // max(width, 1))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def split_into_tiles(count: int, width: int) -> list[slice]:
    """As `split_into_chunks`, but small enough for the cache, if the slices stay long."""
    cache_width = min(_TILES_PER_CHUNK * width, CHUNK_SIZE // _MIN_TILE_LENGTH)
    return split_into_chunks(count, max(width, cache_width))


def check_array_size(size: int, remedy: str) -> None:
    """Refuse a computation that would hold more than `MAX_ARRAY_SIZE` numbers."""
    if size > MAX_ARRAY_SIZE:
        raise ValueError(f"The result would take {8e-9 * size:,.0f} GB; the limit is 4. {remedy}")
