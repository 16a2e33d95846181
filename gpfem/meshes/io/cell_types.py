"""The cell types of mesh files, by meshio's names and in VTK's node order."""

from typing import NamedTuple

import numpy as np
import skfem


class CellType(NamedTuple):
    dim: int
    corner_count: int
    node_count: int


CELL_TYPES = {
    "vertex": CellType(0, 1, 1),
    "line": CellType(1, 2, 2),
    "line3": CellType(1, 2, 3),
    "triangle": CellType(2, 3, 3),
    "triangle6": CellType(2, 3, 6),
    "quad": CellType(2, 4, 4),
    "quad8": CellType(2, 4, 8),
    "quad9": CellType(2, 4, 9),
    "tetra": CellType(3, 4, 4),
    "tetra10": CellType(3, 4, 10),
    "pyramid": CellType(3, 5, 5),
    "pyramid13": CellType(3, 5, 13),
    "pyramid14": CellType(3, 5, 14),
    "wedge": CellType(3, 6, 6),
    "wedge15": CellType(3, 6, 15),
    "wedge18": CellType(3, 6, 18),
    "hexahedron": CellType(3, 8, 8),
    "hexahedron20": CellType(3, 8, 20),
    "hexahedron27": CellType(3, 8, 27),
}
MESH_CLASSES = {
    "line": skfem.MeshLine1,
    "triangle": skfem.MeshTri1,
    "triangle6": skfem.MeshTri2,
    "quad": skfem.MeshQuad1,
    "quad9": skfem.MeshQuad2,
    "tetra": skfem.MeshTet1,
    "tetra10": skfem.MeshTet2,
    "hexahedron": skfem.MeshHex1,
    "hexahedron27": skfem.MeshHex2,
}
# The corners of each facet, in cyclic order, by a cell's dimension and corner count. The facets
# are in the order of Abaqus's labels S1, S2, ...
FACETS: dict[tuple[int, int], list[tuple[int, ...]]] = {
    (1, 2): [(0,), (1,)],
    (2, 3): [(0, 1), (1, 2), (2, 0)],
    (2, 4): [(0, 1), (1, 2), (2, 3), (3, 0)],
    (3, 4): [(0, 1, 2), (0, 3, 1), (1, 3, 2), (2, 3, 0)],
    (3, 5): [(0, 1, 2, 3), (0, 4, 1), (1, 4, 2), (2, 4, 3), (3, 4, 0)],
    (3, 6): [(0, 1, 2), (3, 5, 4), (0, 3, 4, 1), (1, 4, 5, 2), (2, 5, 3, 0)],
    (3, 8): [(0, 1, 2, 3), (4, 7, 6, 5), (0, 4, 5, 1), (1, 5, 6, 2), (2, 6, 7, 3), (3, 7, 4, 0)],
}
# VTK's index of each of scikit-fem's nodes: the corners, then the edges, faces and centre.
_HEXAHEDRON_ORDER = [0, 4, 3, 1, 7, 5, 2, 6]
_HEXAHEDRON_ORDER += [16, 11, 8, 15, 12, 19, 10, 17, 9, 14, 13, 18, 20, 24, 22, 23, 25, 21, 26]


def get_facets(cell_type: str) -> list[tuple[int, ...]]:
    """Return the local corners of each facet of `cell_type`."""
    return FACETS[CELL_TYPES[cell_type].dim, CELL_TYPES[cell_type].corner_count]


def get_skfem_node_order(cell_type: str) -> np.ndarray:
    """Return VTK's index of each node of scikit-fem's cell."""
    count = CELL_TYPES[cell_type].node_count
    return np.array(_HEXAHEDRON_ORDER[:count]) if "hexahedron" in cell_type else np.arange(count)


def find_cell_type(dim: int, node_count: int, corner_count: int | None = None) -> str | None:
    """Return the name of the cell type with these counts, or None."""
    for name, entry in CELL_TYPES.items():
        if (entry.dim, entry.node_count) == (dim, node_count) and (
            corner_count in (None, entry.corner_count)
        ):
            return name
    return None
