"""Salome's .med files. meshio's reader scrambles the interlaced arrays of MED 6."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...extras import require_extra
from .contents import Block, Contents, Group, MeshReadError, group_rows

if TYPE_CHECKING:
    import h5py

_CELL_TYPES = {"PO1": "vertex", "SE2": "line", "SE3": "line3", "TR3": "triangle", "QU4": "quad"}
_CELL_TYPES |= {"TR6": "triangle6", "QU8": "quad8", "QU9": "quad9", "TE4": "tetra"}
_CELL_TYPES |= {"T10": "tetra10", "PY5": "pyramid", "PE6": "wedge", "HE8": "hexahedron"}
_CELL_TYPES |= {"H20": "hexahedron20", "H27": "hexahedron27"}
_HEXAHEDRON_ORDER = [*range(20), 24, 22, 21, 23, 20, 25, 26]  # MED's index of VTK's nodes
_FULL_INTERLACE = 0  # the attribute ILC of an array stored by rows; others are stored by columns
_NO_PROFILE = "MED_NO_PROFILE_INTERNAL"


def read_med(path: Path) -> Contents:
    """Read a file of one mesh. Each cell or node has a family, which lists its groups."""
    require_extra("xdmf", f"Reading {path}")
    import h5py

    with h5py.File(path, "r") as file:
        if len(file["ENS_MAA"]) != 1:
            raise MeshReadError(f"it has the meshes {list(file['ENS_MAA'])}. Export only one")
        ((name, mesh),) = file["ENS_MAA"].items()
        step = mesh if "NOE" in mesh else mesh[min(mesh)]
        families = dict(_read_families(mesh["FAS"] if "FAS" in mesh else file["FAS"][name]))
        points = _read_table(step["NOE/COO"], step["NOE/COO"].attrs["NBR"])
        contents = Contents(points, [], [])
        for group, nodes in _find_members(step["NOE"], families):
            contents.node_sets[group] = np.union1d(contents.node_sets.get(group, nodes), nodes)
        arrays, counts = {"NOE": contents.point_arrays}, {"NOE": len(points)}
        for k, (code, cells) in enumerate(step["MAI"].items()):
            if code not in _CELL_TYPES:
                raise MeshReadError(f"scikit-fem has no mesh of its {code} cells. Mesh it again")
            nodes = _read_table(cells["NOD"], cells["NOD"].attrs["NBR"]) - 1
            order = _HEXAHEDRON_ORDER if code == "H27" else slice(None)
            contents.blocks.append(Block(_CELL_TYPES[code], nodes[:, order]))
            contents.groups.extend(Group(g, k, rows) for g, rows in _find_members(cells, families))
            arrays[f"MAI.{code}"], counts[f"MAI.{code}"] = contents.blocks[-1].arrays, len(nodes)
        for name, field in file.get("CHA", {}).items():
            for support, data in field[max(field)].items() if len(field) else []:  # the last step
                if support in arrays:
                    count = counts[support]
                    if (values := _read_field(data, file.get("PROFILS", {}), count)) is not None:
                        arrays[support][name] = values[:, 0] if values.shape[1] == 1 else values
    return contents


def _read_table(dataset: h5py.Dataset, row_count: int) -> np.ndarray:
    interlace = dataset.attrs.get("ILC")
    return dataset[()].reshape(row_count, -1, order="C" if interlace == _FULL_INTERLACE else "F")


def _read_field(data: h5py.Group, profiles: h5py.Group, count: int) -> np.ndarray | None:
    """Return the (count, ncomponents) values of a field, or None if it is at Gauss points."""
    parts = []
    for profile, part in data.items():  # a profile lists the rows that have values
        if part.attrs["NGA"] != 1:
            return None
        rows = np.arange(count) if profile == _NO_PROFILE else profiles[profile]["PFL"][()] - 1
        parts.append((rows, _read_table(part["CO"], len(rows))))
    rows, table = map(np.concatenate, zip(*parts, strict=True))
    values = np.full((count, table.shape[1]), np.nan)
    values[rows] = table
    return values


def _read_families(root: h5py.Group) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each family, and the names of its groups."""
    for kind in "NOEUD", "ELEME":
        for family in root.get(kind, {}).values():
            if "GRO" in family:
                names = [row.tobytes().rstrip(b"\0 ").decode() for row in family["GRO/NOM"][()]]
                yield int(family.attrs["NUM"]), names


def _find_members(
    entities: h5py.Group, families: dict[int, list[str]]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of a group, and rows of `entities` that belong to it."""
    for family, rows in group_rows(entities["FAM"][()]) if "FAM" in entities else []:
        yield from ((name, rows) for name in families.get(family, []))
