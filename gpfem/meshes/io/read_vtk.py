"""VTK's legacy and XML files, by VTK's own readers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyvista
from pyvista import CellType
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOLegacy import VTK_BINARY, vtkDataSetReader
from vtkmodules.vtkIOXML import vtkXMLGenericDataObjectReader

from .cell_types import find_cell_type
from .contents import Block, Contents, MeshReadError, find_array_groups, group_rows

# The dimension and corner count of VTK's cell types. Up to second order, all share a node order.
_SHAPES = {
    CellType[name]: shape
    for shape, names in {
        (0, 1): "VERTEX POLY_VERTEX",
        (1, 2): "LINE POLY_LINE QUADRATIC_EDGE LAGRANGE_CURVE",
        (2, 3): "TRIANGLE TRIANGLE_STRIP QUADRATIC_TRIANGLE LAGRANGE_TRIANGLE",
        (2, 4): "QUAD PIXEL QUADRATIC_QUAD BIQUADRATIC_QUAD LAGRANGE_QUADRILATERAL",
        (3, 4): "TETRA QUADRATIC_TETRA LAGRANGE_TETRAHEDRON",
        (3, 5): "PYRAMID QUADRATIC_PYRAMID",
        (3, 6): "WEDGE QUADRATIC_WEDGE LAGRANGE_WEDGE",
        (3, 8): "HEXAHEDRON VOXEL QUADRATIC_HEXAHEDRON TRIQUADRATIC_HEXAHEDRON LAGRANGE_HEXAHEDRON",
    }.items()
    for name in names.split()
}
_NODE_ORDERS = {CellType.PIXEL: [0, 1, 3, 2], CellType.VOXEL: [0, 1, 3, 2, 4, 5, 7, 6]}
_CHAINS = CellType.POLY_VERTEX, CellType.POLY_LINE, CellType.TRIANGLE_STRIP
_HIDDEN_CELL = 32  # the bit of vtkGhostType that blanks a cell


def read_vtk(path: Path) -> Contents:
    """Read a data set of any structure: unstructured, polygonal, curvilinear or an image."""
    grid = _read_grid(path)
    blocks = list(_split_blocks(grid))
    # meshio stores a Gmsh group's name as a field of its tag and dimension.
    names = {
        (int(value[1]), int(value[0])): name
        for name, value in _get_numeric_arrays(grid.field_data).items()
        if value.shape == (2,) and value.dtype.kind in "iu"
    }
    groups = find_array_groups(blocks, names)
    point_arrays = _get_numeric_arrays(grid.point_data)
    return Contents(np.asarray(grid.points), blocks, groups, point_arrays=point_arrays)


def _read_grid(path: Path) -> pyvista.UnstructuredGrid:
    """Use VTK's readers directly: PyVista's also write errors to the root logger."""
    if path.suffix.lower() == ".vtk":
        reader = vtkDataSetReader()
        for kind in "Scalars", "Vectors", "Normals", "Tensors", "Fields":
            getattr(reader, f"ReadAll{kind}On")()
    else:
        reader = vtkXMLGenericDataObjectReader()
    reader.SetFileName(str(path))
    with _raise_logged_errors():
        reader.Update()
    if path.suffix.lower() == ".vtk" and reader.GetFileType() == VTK_BINARY:
        _check_final_newline(path)
    dataset = pyvista.wrap(reader.GetOutput())
    if isinstance(dataset, pyvista.UnstructuredGrid):
        return dataset
    with _raise_logged_errors():
        return dataset.cast_to_unstructured_grid()


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    with pyvista.vtk_verbosity("off"), pyvista.VtkErrorCatcher(send_to_logging=False) as catcher:
        yield
    if catcher.error_events:
        reason = " ".join(catcher.error_events[0].alert.split())
        raise MeshReadError(f"VTK reports {reason!r}, so it is damaged. Save it again")


def _check_final_newline(path: Path) -> None:
    """Refuse a binary file that ends within an array, which VTK pads with arbitrary values."""
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        if not file.read().isspace():
            raise MeshReadError("it ends within binary data, so it is cut short. Save it again")


def _get_numeric_arrays(attributes: pyvista.DataSetAttributes) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(values) for name, values in attributes.items()}
    return {name: values for name, values in arrays.items() if values.dtype.kind in "biufc"}


def _split_blocks(grid: pyvista.UnstructuredGrid) -> Iterator[Block]:
    """Yield a block for each cell type and node count."""
    if not grid.n_cells:
        return
    offsets = vtk_to_numpy(grid.GetCells().GetOffsetsArray())
    connectivity = vtk_to_numpy(grid.GetCells().GetConnectivityArray())
    arrays, sizes = _get_numeric_arrays(grid.cell_data), np.diff(offsets)
    hidden = arrays.pop("vtkGhostType", 0) & _HIDDEN_CELL
    for code, cells in group_rows(np.where(hidden, 0, grid.celltypes)):
        for size, selection in group_rows(sizes[cells]) if code != CellType.EMPTY_CELL else []:
            rows, vtk_type = cells[selection], CellType(code)
            if len(rows) == grid.n_cells:
                nodes = connectivity.reshape(-1, size)
            else:
                nodes = connectivity[offsets[rows, None] + np.arange(size)]
            dim, corner_count = (
                (2, size) if vtk_type == CellType.POLYGON else _SHAPES.get(vtk_type, (-1, 0))
            )
            if vtk_type in _CHAINS:
                windows = np.lib.stride_tricks.sliding_window_view(nodes, corner_count, 1).copy()
                if vtk_type == CellType.TRIANGLE_STRIP:  # every other triangle is reversed
                    windows[:, 1::2] = windows[:, 1::2, ::-1]
                rows, nodes = rows.repeat(windows.shape[1]), windows.reshape(-1, corner_count)
            cell_type = find_cell_type(dim, nodes.shape[1], corner_count)
            if cell_type is None:
                raise MeshReadError(
                    f"cell {rows[0]} is a VTK_{vtk_type.name} of {size} nodes, for which "
                    "scikit-fem has no mesh. Triangulate it, or use cells of first or second order"
                )
            nodes = nodes[:, _NODE_ORDERS.get(vtk_type, slice(None))]
            yield Block(cell_type, nodes, {name: values[rows] for name, values in arrays.items()})
