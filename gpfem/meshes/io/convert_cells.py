"""Conversion of the cells that scikit-fem has no mesh for."""

from dataclasses import replace

import numpy as np
import skfem

from ..topology import find_entities
from .cell_types import get_facets
from .contents import Contents, MeshReadError

# A quadrilateral's two triangles, for each of its diagonals; mid-side nodes come last.
_QUAD_TRIANGLES = np.array(
    [[[0, 1, 2, 4, 5, 8], [0, 2, 3, 8, 6, 7]], [[0, 1, 3, 4, 8, 7], [1, 2, 3, 5, 6, 8]]]
)


def compute_centre_weights(element: type[skfem.Element], node_count: int) -> np.ndarray:
    """Return the (ncentres, node_count) serendipity shapes at the face and cell centres."""
    known, centres = element.doflocs[:node_count], element.doflocs[node_count:, None]
    adjacent = ((centres == 0.5) | (centres == known)).all(axis=2)
    midside = adjacent & (known == 0.5).any(axis=1)
    corner = adjacent & ~midside
    weights = midside * (1 + corner.sum(axis=1) / 4)[:, None] / midside.sum(axis=1)[:, None]
    return weights - corner / 4


def split_quadrilaterals(p: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Split along the diagonal that gives the most equal areas, which is never outside."""
    triangles = t[_QUAD_TRIANGLES[..., : 3 if len(t) == 4 else 6]]
    u, v = (p[:, triangles[:, :, k]] - p[:, triangles[:, :, 0]] for k in (1, 2))
    # The dot product of the two triangles' normals, by the Binet–Cauchy identity.
    uu, vv, uv, vu = (
        (a[:, :, 0] * b[:, :, 1]).sum(axis=0) for a, b in [(u, u), (v, v), (u, v), (v, u)]
    )
    area_product = uu * vv - uv * vu
    return np.hstack(np.where(area_product[0] >= area_product[1], triangles[0], triangles[1]))


def triangulate_faces(faces: np.ndarray) -> list[np.ndarray]:
    """Split (3 or 4, n) faces into (3, n) triangles, by the diagonal from the lowest vertex."""
    if len(faces) == 3:
        return [faces]
    order = (faces.argmin(axis=0) + np.arange(len(faces))[:, None]) % len(faces)
    rotated = np.take_along_axis(faces, order, axis=0)
    return [rotated[[0, 1, 2]], rotated[[0, 2, 3]]]


def split_polyhedra(cell_type: str, t: np.ndarray) -> np.ndarray:
    """Split wedges, pyramids or hexahedra into tetrahedra, (4, pieces * ncells).

    The lowest vertex of a cell is joined to the triangles of the faces that do not contain it.
    Neighbours split their common face alike (Dompierre, Labbé, Vallet and Camarero, 1999).
    """
    apex, candidates, is_opposite = t.argmin(axis=0), [], []
    for face in get_facets(cell_type):
        for triangle in triangulate_faces(t[list(face)]):
            candidates.append(np.vstack([triangle, t.min(axis=0)]))
            is_opposite.append(~np.isin(apex, face))
    # (cell, candidate, vertex); every cell has the same number of opposite triangles.
    pieces = np.transpose(candidates, (2, 0, 1))[np.transpose(is_opposite)]
    return pieces.reshape(t.shape[1], -1, 4).T.reshape(4, -1)


def match_diagonals(contents: Contents) -> Contents:
    """Renumber the points so that quadrilateral faces are split as adjacent tetrahedra need."""
    solids = [block for block in contents.blocks if block.dim == 3 and len(block.nodes)]
    sides = [(block, face) for block in solids for face in get_facets(block.type)]
    if not any(block.type == "tetra" for block in solids) or all(len(f) == 3 for _, f in sides):
        return contents
    quads = np.hstack([block.nodes[:, face].T for block, face in sides if len(face) == 4])
    triangles = np.hstack([block.nodes[:, face].T for block, face in sides if len(face) == 3])
    first, second = find_entities(triangles, [quads[[0, 1, 2]], quads[[1, 2, 3]]])
    # One of rows 0 and 2 of each pending face must get a lower number than rows 1 and 3.
    pending = np.hstack([quads[:, first >= 0], np.roll(quads[:, second >= 0], 1, axis=0)])
    if not pending.size:
        return contents
    priority, step = np.full(len(contents.points), pending.shape[1]), 0
    while pending.size:
        free = np.setdiff1d(pending[::2], pending[1::2])
        if not len(free):
            raise MeshReadError(
                "its tetrahedra meet quadrilateral faces directly, so it is not conforming. Join "
                "them with pyramids, or mesh it with tetrahedra"
            )
        priority[free], step = step, step + 1
        pending = pending[:, ~np.isin(pending[::2], free).any(axis=0)]
    order = np.argsort(priority, kind="stable")
    return replace(
        contents.map_nodes(np.argsort(order)),
        points=contents.points[order],
        point_arrays={name: values[order] for name, values in contents.point_arrays.items()},
    )
