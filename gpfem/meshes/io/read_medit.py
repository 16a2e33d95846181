"""Medit's .mesh and .meshb files (the Gamma Mesh Format)."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .cell_types import CELL_TYPES
from .contents import Block, Contents, MeshReadError, find_array_groups
from .parsing import Text, read_text

_CELL_TYPES = {
    "edges": "line",
    "triangles": "triangle",
    "quadrilaterals": "quad",
    "tetrahedra": "tetra",
    "pyramids": "pyramid",
    "prisms": "wedge",
    "pentahedra": "wedge",
    "hexahedra": "hexahedron",
    "hexaedra": "hexahedron",
    "edgesp2": "line3",
    "trianglesp2": "triangle6",
    "quadrilateralsq2": "quad9",
    "tetrahedrap2": "tetra10",
}
_HIGH_ORDER_KEYWORD = re.compile(rf"({'|'.join(_CELL_TYPES)})[pq]\d(ordering)?")


def read_medit(path: Path) -> Contents:
    """Read a text file: keywords, each followed by numbers, separated by any whitespace."""
    dim, vertices, blocks = None, None, []
    for keyword, text in _split_keywords(path):
        key = keyword.lower()
        if key == "end":
            break
        if key == "dimension":
            (dim,) = text.parse_numbers(int)
        elif key == "vertices" and dim is not None:
            vertices = _parse_table(keyword, text, dim + 1, float)
        elif key in _CELL_TYPES:
            rows = _parse_table(keyword, text, CELL_TYPES[_CELL_TYPES[key]].node_count + 1, int)
            blocks.append(Block(_CELL_TYPES[key], rows[:, :-1] - 1, {"medit:ref": rows[:, -1]}))
        elif _HIGH_ORDER_KEYWORD.fullmatch(key):
            raise MeshReadError(
                f"{keyword} on {text.location} is not supported. Save the mesh as Gmsh .msh, "
                "with cells of first or second order"
            )
    if vertices is None:
        raise MeshReadError("it has no Dimension followed by Vertices, so it is not a Medit mesh")
    arrays = {"medit:ref": vertices[:, -1].astype(int)}
    return Contents(vertices[:, :-1], blocks, find_array_groups(blocks), point_arrays=arrays)


def read_binary_medit(path: Path) -> Contents:
    """Read a binary file."""
    import meshio

    mesh = meshio.medit.read(str(path))
    blocks = [
        Block(cells.type, cells.data, {"medit:ref": tags})
        for cells, tags in zip(mesh.cells, mesh.cell_data["medit:ref"], strict=True)
    ]
    return Contents(mesh.points, blocks, find_array_groups(blocks), point_arrays=mesh.point_data)


def _split_keywords(path: Path) -> Iterator[tuple[str, Text]]:
    """Yield each keyword and the text after it, without comments and quoted strings."""
    content = re.sub(r'"[^"\n]*"', "", re.sub("#.*", "", read_text(path)))
    # A number has no two consecutive letters.
    preamble, *parts = re.split(r"([A-Za-z][A-Za-z]\w*)", content)
    line = 1 + preamble.count("\n")
    for keyword, body in zip(parts[::2], parts[1::2], strict=True):
        yield keyword, Text(body, line)
        line += body.count("\n")


def _parse_table(keyword: str, text: Text, width: int, dtype: type) -> np.ndarray:
    """Parse a count, and that many rows of `width` numbers."""
    values = text.parse_numbers(dtype)
    count = int(values[0]) if len(values) else 0
    if len(values) != 1 + count * width:
        raise MeshReadError(
            f"{keyword} on {text.location} needs a count and {count} rows of {width} numbers, but "
            f"{len(values)} numbers follow, so it is cut short or damaged. Save it again"
        )
    return values[1:].reshape(count, width)
