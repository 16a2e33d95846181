"""XDMF files of one or several grids. meshio reads only one, and so misses facet tags."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from ...extras import require_extra
from .cell_types import CELL_TYPES
from .contents import Block, Contents, MeshReadError, find_array_groups
from .parsing import take_run

# Each topology's code in a mixed array, its cell type, and its names in lower case.
_TOPOLOGIES = [
    (1, "vertex", ["polyvertex"]),
    (2, "line", ["polyline"]),
    (4, "triangle", ["triangle"]),
    (5, "quad", ["quadrilateral"]),
    (6, "tetra", ["tetrahedron"]),
    (7, "pyramid", ["pyramid"]),
    (8, "wedge", ["wedge"]),
    (9, "hexahedron", ["hexahedron"]),
    (34, "line3", ["edge_3"]),
    (35, "quad9", ["quadrilateral_9", "quad_9"]),
    (36, "triangle6", ["triangle_6", "tri_6"]),
    (37, "quad8", ["quadrilateral_8", "quad_8"]),
    (38, "tetra10", ["tetrahedron_10", "tet_10"]),
    (48, "hexahedron20", ["hexahedron_20", "hex_20"]),
    (50, "hexahedron27", ["hexahedron_27", "hex_27"]),
]
_CELL_TYPES: dict[object, str] = {
    key: cell_type for code, cell_type, names in _TOPOLOGIES for key in (code, *names)
}
_NUMBER_KINDS = {"float": "f", "int": "i", "uint": "u", "char": "i", "uchar": "u"}


def read_xdmf(path: Path) -> Contents:
    """Read every grid. One without a geometry or a topology shares that of the first."""
    root = ElementTree.parse(path).getroot()
    if any(item.get("Format") == "HDF" for item in root.iter("DataItem")):
        require_extra("xdmf", f"Reading {path}")
    point_parts: list[np.ndarray] = []
    blocks: list[Block] = []
    point_arrays: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    first_cells: list[tuple[Block, np.ndarray]] = []
    for grid in (grid for domain in root.findall("Domain") for grid in _find_grids(domain)):
        part = 0
        if (geometry := grid.find("Geometry")) is not None:
            points = _read_geometry(geometry, path)
            part = next(
                (k for k, p in enumerate(point_parts) if np.array_equal(p, points)),
                len(point_parts),
            )
            point_parts[part : part + 1] = [points]
        cells = first_cells
        if (topology := grid.find("Topology")) is not None:
            cells = list(_read_topology(topology, path, sum(map(len, point_parts[:part]))))
            blocks += [block for block, _ in cells]
            first_cells = first_cells or cells
        for attribute in grid.findall("Attribute"):
            name, centre = attribute.get("Name", ""), attribute.get("Center", "Node")
            if centre not in ("Node", "Cell") or attribute.get("ItemType"):
                continue
            count = len(point_parts[part]) if centre == "Node" else sum(len(r) for _, r in cells)
            values = _read_item(attribute.findall("DataItem")[0], path).reshape(count, -1)
            values = values[:, 0] if values.shape[1] == 1 else values
            if centre == "Node":
                point_arrays[name][part] = values
            for block, rows in cells if centre == "Cell" else []:
                block.arrays[name] = values[rows]
    if not point_parts:
        raise MeshReadError("it has no Grid with a Geometry, so it is not an XDMF mesh")
    arrays = {
        name: np.concatenate([parts[k] for k in sorted(parts)])
        for name, parts in point_arrays.items()
        if len(parts) == len(point_parts)
    }
    return Contents(np.vstack(point_parts), blocks, find_array_groups(blocks), point_arrays=arrays)


def _find_grids(parent: Element) -> Iterator[Element]:
    """Yield the uniform grids; of a time series, the last step and the mesh that it uses."""
    grids = parent.findall("Grid")
    if parent.get("CollectionType") == "Temporal" and len(grids) > 1:
        has_mesh = grids[-1].find("Grid") is not None or grids[-1].find("Geometry") is not None
        grids = grids[-1:] if has_mesh else [grids[0], grids[-1]]
    for grid in grids:
        yield from [grid] if grid.find("Grid") is None else _find_grids(grid)


def _read_geometry(geometry: Element, path: Path) -> np.ndarray:
    kind = geometry.get("GeometryType", geometry.get("Type", "XYZ")).upper()
    if kind not in ("X", "XY", "XYZ", "X_Y", "X_Y_Z"):
        raise MeshReadError(f"GeometryType={kind!r} is not supported. Save it as .vtu")
    columns = [_read_item(item, path).ravel() for item in geometry.findall("DataItem")]
    return np.column_stack(columns) if "_" in kind else columns[0].reshape(-1, len(kind))


def _get_cell_type(key: int | str) -> str:
    if key not in _CELL_TYPES:
        raise MeshReadError(
            f"the topology type {key!r} is not supported. Save it as .vtu, with cells of first or "
            "second order"
        )
    return _CELL_TYPES[key]


def _read_topology(
    topology: Element, path: Path, offset: int
) -> Iterator[tuple[Block, np.ndarray]]:
    """Yield each block, with `offset` added to its nodes, and its cells' indices in the grid."""
    kind = topology.get("TopologyType", topology.get("Type", "")).lower()
    cell_type = None if kind == "mixed" else _get_cell_type(kind)
    values = _read_item(topology.findall("DataItem")[0], path).ravel().astype(int, copy=False)
    offset -= int(topology.get("BaseOffset", 0))
    if cell_type is not None:
        width = CELL_TYPES[cell_type].node_count
        _check_node_count(cell_type, int(topology.get("NodesPerElement", width)))
        nodes = values.reshape(-1, width) + offset
        yield Block(cell_type, nodes), np.arange(len(nodes))
        return
    runs, count = defaultdict(list), 0
    while len(values):
        cell_type = _get_cell_type(int(values[0]))
        # A vertex or a line states its node count after its code.
        header = 2 if cell_type in ("vertex", "line") else 1
        if header == 2:
            _check_node_count(cell_type, values[1])
        records = take_run(values, header + CELL_TYPES[cell_type].node_count, slice(header))
        runs[cell_type].append((records[:, header:], count + np.arange(len(records))))
        values, count = values[records.size :], count + len(records)
    for cell_type, parts in runs.items():
        nodes, rows = map(np.concatenate, zip(*parts, strict=True))
        yield Block(cell_type, nodes + offset), rows


def _check_node_count(cell_type: str, count: int) -> None:
    if count != CELL_TYPES[cell_type].node_count:
        raise MeshReadError(f"a {cell_type} of {count} nodes is not supported. Save it as .vtu")


def _read_item(item: Element, path: Path) -> np.ndarray:
    """Return the values of a DataItem of the file at `path`, in any shape."""
    if item.get("Reference") or item.get("ItemType", "Uniform") != "Uniform":
        raise MeshReadError(f"a DataItem with {item.attrib} is not supported. Save it as .vtu")
    text, storage = (item.text or "").strip(), item.get("Format", "XML")
    if storage == "HDF":
        import h5py

        name, _, key = text.rpartition(":")
        with h5py.File(path.parent / name, "r") as store:
            return store[key][()]
    number_type = item.get("NumberType", item.get("DataType", "Float")).lower()
    kind, count = (
        _NUMBER_KINDS[number_type],
        np.prod(np.array(item.get("Dimensions", "").split(), int)),
    )
    if storage == "XML":
        values = np.fromstring(text, float if kind == "f" else int, sep=" ")
    else:
        byte_order = {"Big": ">", "Little": "<"}.get(item.get("Endian", ""), "=")
        size = 1 if "char" in number_type else item.get("Precision", 4)
        dtype = f"{byte_order}{kind}{size}"
        values = np.fromfile(path.parent / text, dtype, count, offset=int(item.get("Seek", 0)))
    if len(values) != count:
        raise MeshReadError(
            f"a DataItem of Dimensions={item.get('Dimensions')!r} has {len(values)} values, so it "
            "is damaged. Save it again"
        )
    return values
