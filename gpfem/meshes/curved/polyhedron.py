"""A surface of triangles or quadrilaterals, and the flat faces that its facets make up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from ..topology import compute_sort_keys, find_first_occurrences, rank_keys
from .models import compute_angles, compute_flat_angles, normalize_vectors

_ANGLE_SUM_ATOL = 5e-3  # radians; a face's angles at a vertex that is no corner sum to π or 2π


@dataclass(frozen=True, eq=False)
class Polyhedron:
    """`facets`, (3 or 4, n), list indices of `points` (3, m) in cyclic order, in either direction.

    A *face* is a maximal set of connected coplanar facets, so subdividing a mesh changes no face.
    Half-edge k n + f runs from vertex k of facet f to its next vertex.
    """

    points: np.ndarray
    facets: np.ndarray
    coordinate_error: float

    @cached_property
    def half_edges(self) -> np.ndarray:
        """The vertices, (2, k n)."""
        return np.array([self.facets.ravel(), np.roll(self.facets, -1, axis=0).ravel()])

    @cached_property
    def edge_numbers(self) -> np.ndarray:
        """The edge of each half-edge."""
        return rank_keys(compute_sort_keys(self.half_edges))[0]

    @cached_property
    def edge_halves(self) -> np.ndarray:
        """The first and the last half-edge of each edge, (2, edges)."""
        numbers, count = self.edge_numbers, self.edge_numbers.max() + 1
        last = len(numbers) - 1 - find_first_occurrences(numbers[::-1], count)
        return np.array([find_first_occurrences(numbers, count), last])

    @property
    def edges(self) -> np.ndarray:
        """The vertices, (2, edges)."""
        return self.half_edges[:, self.edge_halves[0]]

    @property
    def edge_facets(self) -> np.ndarray:
        """Two facets at each edge, (2, edges)."""
        return self.edge_halves % self.facets.shape[1]

    @cached_property
    def area_vectors(self) -> np.ndarray:
        """Each facet's normal times its area, (3, n)."""
        x = self.points[:, self.facets]
        first, second = x[:, 2] - x[:, 0], x[:, -1] - x[:, 1]
        return np.cross(first, second, axis=0) / 2

    @cached_property
    def centers(self) -> np.ndarray:
        return self.points[:, self.facets].mean(axis=1)

    @cached_property
    def dihedral_angles(self) -> np.ndarray:
        """The angle between the normals at each edge; π unless it has exactly two facets."""
        first, second = normalize_vectors(self.area_vectors)[:, self.edge_facets].swapaxes(0, 1)
        starts = self.half_edges[0, self.edge_halves]
        angles = compute_angles(first, np.where(starts[0] == starts[1], -second, second))
        return np.where(np.bincount(self.edge_numbers) == 2, angles, np.pi)

    @cached_property
    def is_flat(self) -> np.ndarray:
        """A mask of the edges inside a face. A subdivided warped quadrilateral is one face."""
        widths = np.sqrt(np.linalg.norm(self.area_vectors, axis=0))[self.edge_facets].min(axis=0)
        limits = compute_flat_angles(widths, self.coordinate_error)
        is_flat = self.dihedral_angles < limits
        if len(self.facets) == 4:
            ends, count = self.edges.ravel(), self.points.shape[1]
            directions = normalize_vectors(np.diff(self.points[:, self.edges], axis=1)[:, 0])
            sums = [np.bincount(ends, np.append(d, -d), count) for d in directions]
            is_crossing = np.bincount(ends, minlength=count) == 4
            is_crossing &= np.linalg.norm(sums, axis=0) < limits.max()
            is_flat |= is_crossing[self.edges].any(axis=0) & (self.dihedral_angles < np.pi / 4)
        return is_flat

    @cached_property
    def faces(self) -> np.ndarray:
        """The face of each facet."""
        return label_components(self.edge_facets[:, self.is_flat], self.facets.shape[1])

    @cached_property
    def face_areas(self) -> np.ndarray:
        return np.bincount(self.faces, np.linalg.norm(self.area_vectors, axis=0))

    @cached_property
    def face_centers(self) -> np.ndarray:
        areas = np.linalg.norm(self.area_vectors, axis=0)
        sums = np.array([np.bincount(self.faces, areas * x) for x in self.centers])
        return sums / self.face_areas

    @cached_property
    def face_normals(self) -> np.ndarray:
        """Unit vectors of either sign, (3, faces)."""
        first = find_first_occurrences(self.faces, len(self.face_areas))
        vectors = self.area_vectors
        references = vectors.take(first[self.faces], 1)
        signs = np.sign((vectors * references).sum(axis=0))
        return normalize_vectors(np.array([np.bincount(self.faces, signs * v) for v in vectors]))

    @cached_property
    def face_corners(self) -> sp.csr_matrix:
        """Ones at the corners of each face, (faces, m). These lie on the exact surface."""
        x = self.points[:, self.facets]
        forward, backward = (normalize_vectors(np.roll(x, k, axis=1) - x) for k in (-1, 1))
        where = np.tile(self.faces, len(self.facets)), self.facets.ravel()
        shape = len(self.face_areas), self.points.shape[1]
        sums = sp.csr_matrix((compute_angles(forward, backward).ravel(), where), shape)
        is_straight = abs(sums.data - np.pi * np.rint(sums.data / np.pi).clip(1)) < _ANGLE_SUM_ATOL
        sums.data = 1.0 * ~is_straight
        sums.eliminate_zeros()
        return sums


def label_components(pairs: np.ndarray, count: int) -> np.ndarray:
    """The connected component of each of `count` items that the `pairs` (2, n) join."""
    graph = sp.csr_matrix((np.ones(pairs.shape[1]), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1]
