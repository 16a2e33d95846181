"""Detection of parts that touch without sharing nodes, which scikit-fem treats as a crack."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from skfem import Mesh

from ..split import get_local_edges
from ..topology import ensure_facets
from .contents import Contents
from .load_cells import LoadedCells

# Fraction of the local edge length: above the rounding of printed coordinates, below any real gap.
_COINCIDENCE_RTOL = 1e-4
# Facets compared with each one; a facet that covers a centre is among those with nearest centres.
_NEIGHBOUR_COUNT = 4


def find_coincident_vertices(mesh: Mesh) -> np.ndarray:
    """Return the (2, n) pairs of distinct boundary vertices at one location."""
    facets, lengths = _measure_boundary(mesh)
    vertices, inverse = np.unique(facets, return_inverse=True)
    if len(vertices) < 2:
        return np.empty((2, 0), dtype=int)
    radii = np.full(len(vertices), np.inf)
    np.minimum.at(radii, inverse, _COINCIDENCE_RTOL * np.broadcast_to(lengths, facets.shape))
    points = mesh.p[:, vertices].T
    first, second = KDTree(points).query_pairs(radii.max(), output_type="ndarray").T
    distances = np.linalg.norm(points[first] - points[second], axis=1)
    return vertices[
        np.array([first, second])[:, distances <= np.minimum(radii[first], radii[second])]
    ]


def find_overlapping_facets(mesh: Mesh) -> np.ndarray:
    """Return the (gdim, n) centres of the boundary facets that lie on another boundary facet."""
    facets, lengths = _measure_boundary(mesh)
    if mesh.dim() == 1 or not len(lengths):
        return np.empty((mesh.gdim(), 0))
    x = mesh.p[:, facets].T
    centres = x.mean(axis=1)
    count = min(_NEIGHBOUR_COUNT + 1, len(centres))
    neighbours = KDTree(centres).query(centres, count)[1]
    tolerance = _COINCIDENCE_RTOL * np.minimum(lengths[:, None], lengths[neighbours])
    overlaps = np.zeros(neighbours.shape, dtype=bool)
    for corners in [[0, 1, 2], [0, 2, 3]] if len(facets) == 4 else [list(range(len(facets)))]:
        origins = x[:, corners[0]]
        tangents = x[:, corners[1:]] - origins[:, None]
        gram = tangents @ tangents.mT
        gram[np.linalg.det(gram) <= 0] = np.eye(len(corners) - 1)  # a collapsed facet
        offsets = centres[:, None] - origins[neighbours]
        local = np.einsum("nkid,nkd->nki", (np.linalg.inv(gram) @ tangents)[neighbours], offsets)
        normal = offsets - np.einsum("nki,nkid->nkd", local, tangents[neighbours])
        inside = np.minimum(local.min(axis=2), 1 - local.sum(axis=2)) >= -_COINCIDENCE_RTOL
        overlaps |= inside & (np.linalg.norm(normal, axis=2) <= tolerance)
    return centres[(overlaps & (neighbours != np.arange(len(centres))[:, None])).any(axis=1)].T


def merge_vertices(contents: Contents, loaded: LoadedCells, pairs: np.ndarray) -> Contents:
    """Return `contents` with one point for each cluster of the (2, n) vertex `pairs`."""
    count = len(contents.points)
    graph = coo_array((np.ones(pairs.shape[1]), tuple(loaded.node_sources[pairs])), (count, count))
    clusters = connected_components(graph, directed=False)[1]
    return contents.map_nodes(np.unique(clusters, return_index=True)[1][clusters])


def _measure_boundary(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return the (k, n) vertices of the boundary facets, and the shortest edge of their cells."""
    exterior = ensure_facets(mesh).boundary_facets()
    x = mesh.p[:, mesh.t[:, mesh.f2t[0, exterior]]]
    first, second = get_local_edges(mesh.refdom).T
    return mesh.facets[:, exterior], np.linalg.norm(x[:, first] - x[:, second], axis=0).min(axis=0)
