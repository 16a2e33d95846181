"""Mesh files as scikit-fem meshes, complete and with their groups."""

import os
import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal, overload

import numpy as np
from skfem import Mesh

from ..mapping import attach_mapping
from .contents import Contents, MeshReadError
from .convert_cells import match_diagonals
from .cracks import find_coincident_vertices, find_overlapping_facets, merge_vertices
from .load_cells import LoadedCells, append_centres, build_mesh
from .load_groups import attach_groups

# The module and the function for each suffix. Some import PyVista or meshio, which takes long.
_READERS = {
    ".msh": ("read_gmsh", "read_gmsh"),
    ".inp": ("read_abaqus", "read_abaqus"),
    ".mesh": ("read_medit", "read_medit"),
    ".meshb": ("read_medit", "read_binary_medit"),
    ".med": ("read_med", "read_med"),
    **dict.fromkeys([".bdf", ".nas"], ("read_nastran", "read_nastran")),
    **dict.fromkeys([".xdmf", ".xmf"], ("read_xdmf", "read_xdmf")),
    **dict.fromkeys(
        [".vtu", ".vtk", ".vtp", ".vti", ".vtr", ".vts", ".pvtu"], ("read_vtk", "read_vtk")
    ),
}


@dataclass(frozen=True, eq=False)
class MeshData:
    """The arrays of a mesh file, by name, with NaN where the file has no value.

    Attributes
    ----------
    cell : dict of (mesh.nelements, ...) arrays
    point : dict of (mesh.p.shape[1], ...) arrays
    """

    cell: dict[str, np.ndarray]
    point: dict[str, np.ndarray]


@overload
def load_mesh(
    path: str | os.PathLike[str],
    *,
    return_data: Literal[False] = False,
    merge_nodes: bool | None = None,
) -> Mesh: ...
@overload
def load_mesh(
    path: str | os.PathLike[str], *, return_data: Literal[True], merge_nodes: bool | None = None
) -> tuple[Mesh, MeshData]: ...
def load_mesh(
    path: str | os.PathLike[str], *, return_data: bool = False, merge_nodes: bool | None = None
) -> Mesh | tuple[Mesh, MeshData]:
    """Read a Gmsh, Abaqus, Nastran, Medit, MED, VTK or XDMF file as a scikit-fem mesh.

    The cells of the highest dimension make the mesh. Their groups become ``mesh.subdomains``,
    groups of their facets ``mesh.boundaries``, and groups of lines in a solid ``mesh.paths``.
    A group with only a number is called ``"#11"``.

    Parameters
    ----------
    path : str or path-like
        Its suffix gives the format.
    return_data : bool
        Also return the file's arrays, as the dicts ``data.cell`` and ``data.point``. An array has
        a row for each cell, or for each column of ``mesh.p``.
    merge_nodes : bool, optional
        For parts that touch without sharing nodes: True merges the coincident nodes, and False
        keeps the crack. By default the crack is kept, with a warning.

    Raises
    ------
    OSError
        If the file cannot be opened.
    ValueError
        If it is damaged, or has a construct that is not supported.
    ImportError
        If it needs the extra ``gpfem[gmsh]`` or ``gpfem[xdmf]``.
    """
    if merge_nodes not in (None, False, True):
        raise TypeError(f"merge_nodes must be True, False or None, not {merge_nodes!r}.")
    path = Path(path)
    path.open("rb").close()
    try:
        contents = _read_contents(path)
        contents.check_nodes()
        contents = match_diagonals(contents)
        loaded = build_mesh(contents)
        if merge_nodes and (pairs := find_coincident_vertices(loaded.mesh)).size:
            contents = match_diagonals(merge_vertices(contents, loaded, pairs))
            loaded = build_mesh(contents)
        if merge_nodes is None or merge_nodes:
            _check_cracks(loaded.mesh, contents, must_conform=bool(merge_nodes))
        mesh = attach_mapping(attach_groups(contents, loaded))
    except MeshReadError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from None
    for message in contents.warnings:
        warnings.warn(f"{path}: {message}.", stacklevel=2)
    return (mesh, _collect_data(contents, loaded)) if return_data else mesh


def _read_contents(path: Path) -> Contents:
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise MeshReadError(f"'{suffix}' is not supported. Save it as {', '.join(_READERS)}")
    module, function = _READERS[suffix]
    reader = getattr(import_module(f".{module}", __package__), function)
    try:
        return reader(path)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{path} needs a file that is missing: {error}") from error
    except ImportError, MemoryError, PermissionError, MeshReadError:
        raise
    except Exception as error:  # a parser fails on damaged input in any way
        raise ValueError(
            f"Cannot load {path}: it is damaged, or is not a {suffix} mesh ({error!r}). Save it "
            "again."
        ) from error


def _check_cracks(mesh: Mesh, contents: Contents, must_conform: bool) -> None:
    """Report parts that touch without sharing nodes."""
    pairs = find_coincident_vertices(mesh)
    if pairs.size:
        contents.warnings.append(
            f"it has {pairs.shape[1]} pairs of coincident nodes, such as at "
            f"{mesh.p[:, pairs[0, 0]].tolist()}, so the parts there are not connected. Pass "
            "merge_nodes=True to connect them, or merge_nodes=False to keep the crack"
        )
    elif (centres := find_overlapping_facets(mesh)).size:
        message = (
            f"{centres.shape[1]} boundary facets lie on others whose nodes do not match, such as "
            f"at {centres[:, 0].tolist()}, so the parts there are not connected. Mesh them "
            "together (in Gmsh, with BooleanFragments), or pass merge_nodes=False to keep the crack"
        )
        if must_conform:
            raise MeshReadError(message)
        contents.warnings.append(message)


def _collect_data(contents: Contents, loaded: LoadedCells) -> MeshData:
    """Renumber the file's arrays. The pieces of a split cell all take its value."""
    blocks = {k: contents.blocks[k] for k in loaded.cell_of}
    cell_arrays = {}
    for name in dict.fromkeys(name for block in blocks.values() for name in block.arrays):
        parts = {k: block.arrays[name] for k, block in blocks.items() if name in block.arrays}
        cells = np.concatenate([loaded.cell_of[k].ravel() for k in parts])
        values = np.concatenate([part for k, part in parts.items() for _ in loaded.cell_of[k]])
        # Of the duplicates of a cell, only some may have a value.
        defined = ~np.isnan(values).reshape(len(values), -1).all(axis=1)
        rows = np.full(loaded.mesh.nelements, -1)
        rows[cells[defined]] = np.flatnonzero(defined)
        if (rows < 0).any():
            values = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
        cell_arrays[name] = values[rows]
    point_arrays = {
        name: append_centres(values, loaded.serendipity)[loaded.node_sources]
        for name, values in contents.point_arrays.items()
    }
    cell, point = (
        {name: values for name, values in arrays.items() if not name.startswith("skfem:")}
        for arrays in (cell_arrays, point_arrays)
    )
    return MeshData(cell, point)
