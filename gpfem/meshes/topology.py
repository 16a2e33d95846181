"""Facets and edges in scikit-fem's numbering, from integer keys.

scikit-fem finds them with ``np.unique(axis=1)``, which compares records byte by byte and takes
longer than assembling a matrix. Sorting one integer per entity gives the same order.
"""

from collections.abc import Sequence
from operator import call

import numpy as np
from skfem import Mesh
from skfem.refdom import RefHex

from ..linalg.threads import map_in_threads


def ensure_topology(mesh: Mesh) -> Mesh:
    """Fill the connectivity that `mesh` caches lazily, where it is missing, and return `mesh`."""
    cache, refdom = vars(mesh), mesh.refdom

    def build_edges() -> None:
        mesh._edges, mesh._t2e = build_entities(mesh.t, refdom.edges)

    def build_facets() -> None:
        ensure_facets(mesh)
        if "_f2e" not in cache and refdom.edges is not None and mesh.bndelem is not None:
            mesh._f2e = build_entities(mesh.facets, refdom.brefdom.facets)[1]

    has_edges = "_edges" in cache or refdom.edges is None
    map_in_threads(call, [build_facets] if has_edges else [build_facets, build_edges])
    return mesh


def ensure_facets(mesh: Mesh) -> Mesh:
    """Do as `ensure_topology`, but leave out the edges of a 3D mesh."""
    cache, refdom = vars(mesh), mesh.refdom
    if "_facets" not in cache:
        # A hexahedron's faces keep their cyclic order, which its facet mapping needs.
        mesh._facets, mesh._t2f = build_entities(mesh.t, refdom.facets, sort=refdom is not RefHex)
    if "_f2t" not in cache:
        mesh._f2t = _find_adjacent_cells(mesh.t2f)
    return mesh


def build_entities(
    t: np.ndarray, local: Sequence[Sequence[int]], *, sort: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct edges or facets of cells, as ``Mesh.build_entities`` does.

    Parameters
    ----------
    t : (nvertices_per_cell, ncells) array
    local : (nlocal, k) nested list
        The local vertices of each entity of a cell.
    sort : bool
        Whether an entity's vertices are ascending, or as its first cell lists them.

    Returns
    -------
    vertices : (k, nentities) array
    numbers : (nlocal, ncells) array
    """
    columns = t[np.transpose(local)].reshape(len(local[0]), -1)
    numbers, count = rank_keys(compute_sort_keys(columns))
    vertices = columns.take(find_first_occurrences(numbers, count), axis=1)
    return np.array(sort_columns(vertices)) if sort else vertices, numbers.reshape(len(local), -1)


def find_entities(entities: np.ndarray, queries: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the column of the (k, n) `entities` with the vertices of each query column, or -1."""
    comparable = [query for query in queries if len(query) == len(entities)]
    columns = np.hstack([entities[:, :0], *comparable])
    member = np.zeros(max(entities.max(), columns.max(initial=0)) + 1, dtype=bool)
    member[columns] = True
    candidates = np.flatnonzero(member[entities[0]])
    candidates = candidates[member[entities[:, candidates]].all(axis=0)]
    ranks, count = rank_keys(compute_sort_keys(np.hstack([entities[:, candidates], columns])))
    entity_of = np.full(count, -1)
    entity_of[ranks[: len(candidates)]] = candidates
    ends = np.cumsum([query.shape[1] for query in comparable], dtype=int)
    matches = iter(np.split(entity_of[ranks[len(candidates) :]], ends))
    return [next(matches) if len(q) == len(entities) else np.full(q.shape[1], -1) for q in queries]


def compute_sort_keys(columns: np.ndarray) -> np.ndarray:
    """Return (n,) integers that order the (k, n) vertex sets lexicographically."""
    rows = sort_columns(columns)
    base = int(rows[-1].max(initial=0)) + 1
    key, bound = rows[0].astype(np.int64), base
    for row in rows[1:]:
        if bound * base > np.iinfo(np.int64).max:
            key, bound = rank_keys(key)
        key *= base
        key += row
        bound *= base
    return key


def rank_keys(key: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each key's rank among the distinct keys, and how many are distinct."""
    bits = len(key).bit_length()
    if key.dtype.kind == "i" and 0 <= key.min(initial=0) <= key.max(initial=0) < 1 << (63 - bits):
        # Sorting values is faster than argsort, so each key carries its index in its low bits.
        ordered = np.left_shift(key, bits, dtype=np.int64)
        ordered |= np.arange(len(key))
        ordered.sort()
        order = ordered & ((1 << bits) - 1)
        ordered >>= bits
    else:
        order = np.argsort(key)
        ordered = key[order]
    ranks = np.zeros(len(key), dtype=np.intp)
    sorted_ranks = (ordered[1:] != ordered[:-1]).astype(np.intp)
    ranks[order[1:]] = np.cumsum(sorted_ranks, out=sorted_ranks)
    return ranks, int(ranks[order[-1]]) + 1 if len(key) else 0


def find_first_occurrences(numbers: np.ndarray, count: int) -> np.ndarray:
    """Return where each of ``range(count)`` first occurs in the (n,) `numbers`, or n."""
    indices = np.full(count, len(numbers))
    np.minimum.at(indices, numbers, np.arange(len(numbers)))
    return indices


def sort_columns(columns: np.ndarray) -> list[np.ndarray]:
    """Sort short columns by exchanging rows, many times faster than ``np.sort(axis=0)``."""
    rows = list(columns)
    for end in range(1, len(rows)):
        for i in range(end, 0, -1):
            low, high = rows[i - 1], rows[i]
            rows[i - 1], rows[i] = np.minimum(low, high), np.maximum(low, high)
    return rows


def _find_adjacent_cells(t2f: np.ndarray) -> np.ndarray:
    """Return the (2, nfacets) cells adjacent to each facet, with -1 outside the mesh."""
    facets = t2f.ravel()
    count = facets.max() + 1
    ends = [
        find_first_occurrences(facets, count),
        len(facets) - 1 - find_first_occurrences(facets[::-1], count),
    ]
    f2t = (np.array(ends) % t2f.shape[1]).astype(np.int32)
    f2t[1, f2t[0] == f2t[1]] = -1
    return f2t
