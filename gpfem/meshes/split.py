"""Subdivision of cells: connectivity only, with no geometry and no groups.

A pattern is a (dim, nvertices_per_cell, nchildren) array of reference coordinates. Each is the
midpoint of two of the cell's vertices, whose numbers give it one key in every cell that shares it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product

import numpy as np
from skfem.refdom import Refdom, RefTet

from .topology import rank_keys


@dataclass(frozen=True)
class Cells:
    """Children of a mesh's cells; see `Refinement` for `parents` and `corners`.

    Vertices from `nvertices` upwards have provisional keys, until `number_vertices` is called.
    """

    refdom: Refdom
    nvertices: int
    t: np.ndarray
    parents: np.ndarray
    corners: np.ndarray

    def __getitem__(self, mask: np.ndarray | np.bool) -> Cells:
        t, parents, corners = (a.compress(mask, -1) for a in (self.t, self.parents, self.corners))
        return replace(self, t=t, parents=parents, corners=corners)

    def number_vertices(self) -> Cells:
        """Give the new vertices the next free numbers."""
        t, new = self.t.copy(), self.t >= self.nvertices
        ranks, count = rank_keys(t[new])
        t[new] = self.nvertices + ranks
        return replace(self, t=t, nvertices=self.nvertices + count)

    def compute_midpoint(self, i: int, j: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the key and the position of the point between local vertices `i` and `j`."""
        low, high = np.minimum(self.t[i], self.t[j]), np.maximum(self.t[i], self.t[j])
        key = low if i == j else (low + 1) * self.nvertices + high
        return key, (self.corners[:, i] + self.corners[:, j]) / 2


def join_cells(parts: Iterable[Cells]) -> Cells:
    """Return the cells of all `parts`."""
    parts = list(parts)
    return Cells(
        parts[0].refdom,
        max(part.nvertices for part in parts),
        np.concatenate([part.t for part in parts], axis=-1),
        np.concatenate([part.parents for part in parts]),
        np.concatenate([part.corners for part in parts], axis=-1),
    )


def is_simplex(refdom: Refdom) -> bool:
    """Return whether `refdom` is a line, a triangle or a tetrahedron."""
    return refdom.nnodes == refdom.dim() + 1


def get_local_edges(refdom: Refdom) -> np.ndarray:
    """Return the (nedges, 2) local vertices of a cell's edges."""
    return np.array({1: [[0, 1]], 2: refdom.facets, 3: refdom.edges}[refdom.dim()])


def subdivide_cells(cells: Cells, pattern: np.ndarray) -> Cells:
    """Cut every cell into the children of `pattern`."""
    p = cells.refdom.p
    points, which = np.unique(pattern.reshape(len(p), -1), axis=1, return_inverse=True)
    keys, positions = [], []
    for point in points.T:
        # The centre of a face lies on two diagonals; its cells agree on the lower key.
        pairs = np.argwhere(np.triu(np.all(p.T[:, None] + p.T == 2 * point, axis=-1)))
        midpoints = [cells.compute_midpoint(i, j) for i, j in pairs.tolist()]
        keys.append(np.min([key for key, _ in midpoints], axis=0))
        positions.append(midpoints[0][1])
    nodes = which.reshape(pattern.shape[1:])
    return replace(
        cells,
        t=np.array(keys)[nodes].reshape(len(nodes), -1),
        parents=np.tile(cells.parents, pattern.shape[2]),
        corners=np.stack(positions, axis=1).take(nodes, axis=1).reshape(len(p), len(nodes), -1),
    )


def bisect_cells(cells: Cells, priority: np.ndarray) -> Cells:
    """Halve the edges of simplices whose (nedges, ncells) `priority` is positive, highest first.

    The result conforms if an edge has one priority in all its cells, and no two edges tie.
    """
    edges = get_local_edges(cells.refdom)
    finished = [cells[~priority.any(axis=0)]]
    while priority.any():
        choice = np.where(priority.any(axis=0), priority.argmax(axis=0), -1)
        halves, remaining = [], []
        for number, edge in enumerate(edges):
            for end in edge:
                half, rest = cells[choice == number], priority[:, choice == number]
                half.t[end], half.corners[:, end] = half.compute_midpoint(*edge)
                rest[(edges == end).any(axis=1)] = 0
                halves.append(half)
                remaining.append(rest)
        cells, priority = join_cells(halves), np.hstack(remaining)
        finished.append(cells[~priority.any(axis=0)])
    return join_cells(finished)


@cache
def get_uniform_pattern(refdom: Refdom, diagonal: int = 0) -> np.ndarray:
    """Return the pattern that halves every edge.

    A tetrahedron's inner octahedron is cut along the line from the middle of its edge
    ``(0, diagonal + 1)`` to the middle of the opposite edge.
    """
    p = refdom.p
    children = [(p + vertex[:, None]) / 2 for vertex in p.T]
    if refdom.nnodes == 3:
        children.append((1 - p) / 2)
    if refdom is RefTet:
        a, (b, c, d) = 0, np.roll([1, 2, 3], -diagonal)  # even permutations keep the orientation
        ring = [(a, c), (a, d), (b, d), (b, c)]
        for k in range(4):
            children.append(p[:, [(a, b), (c, d), ring[k - 1], ring[k]]].mean(axis=-1))
    return np.stack(children, axis=-1)


@cache
def get_graded_patterns(refdom: Refdom) -> dict[int, np.ndarray]:
    """Return the patterns of a quadrilateral or hexahedron that halve the edges with one mark.

    Bit i of a key says that local vertex i is marked. Marks with no pattern are absent.
    """
    p, dim = refdom.p, refdom.dim()
    patterns = {}
    for count in range(dim + 1):
        for axes in map(list, combinations(range(dim), count)):
            boxes = []
            for ends in product((0, 1), repeat=count):
                # The marks fill a vertex, an edge or a face: a box there, and a layer around it.
                target = np.array(ends)[:, None]
                box = _contract_points(p, axes, target)
                layer = []
                for axis, end in zip(axes, ends, strict=True):
                    far = p.copy()
                    far[axis] = 1 - end
                    layer.append(np.where(p[axis] == end, _contract_points(far, axes, target), far))
                patterns[encode_marks((p[axes] == target).all(axis=0))] = np.stack(
                    [box, *layer], axis=-1
                )
                boxes.append(box)
            # The marks alternate along these axes: halve the cell along each.
            patterns[encode_marks(p[axes].sum(axis=0) % 2 == 1)] = np.stack(boxes, axis=-1)
    # Swapping marked and unmarked vertices cuts the same edges.
    full = 2**refdom.nnodes - 1
    return {int(k): pattern for key, pattern in patterns.items() for k in (key, full - key)}


def encode_marks(marks: np.ndarray) -> np.ndarray:
    """Return the keys of `get_graded_patterns` for (nvertices_per_cell, ...) marks."""
    return 2 ** np.arange(len(marks)) @ marks


def _contract_points(points: np.ndarray, axes: list[int], target: np.ndarray) -> np.ndarray:
    """Move `points` half way to `target` along `axes`."""
    points = points.copy()
    points[axes] = (points[axes] + target) / 2
    return points
