"""Files for ParaView, written completely or not at all."""

import os
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from html import escape
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, ElementTree, ParseError, SubElement, parse

import numpy as np
from numpy.typing import ArrayLike
from skfem.refdom import RefHex

from ..extras import require_extra
from ..random_field import RandomField
from .cells import LAGRANGE_HEX
from .dataset import Dataset, build_dataset
from .staging import stage_output

# XDMF's names for VTK's cell types.
_TOPOLOGIES = {3: "Polyline", 5: "Triangle", 9: "Quadrilateral", 10: "Tetrahedron"}
_TOPOLOGIES |= {12: "Hexahedron", 21: "Edge_3", 22: "Triangle_6", 28: "Quadrilateral_9"}
_TOPOLOGIES |= {24: "Tetrahedron_10"}
# meshio's names for VTK's cell types.
_MESHIO_TYPES = {3: "line", 5: "triangle", 9: "quad", 10: "tetra", 12: "hexahedron", 21: "line3"}
_MESHIO_TYPES |= {22: "triangle6", 24: "tetra10", 28: "quad9", 68: "VTK_LAGRANGE_CURVE"}
_MESHIO_TYPES |= {69: "VTK_LAGRANGE_TRIANGLE", 70: "VTK_LAGRANGE_QUADRILATERAL"}
_MESHIO_TYPES |= {71: "VTK_LAGRANGE_TETRAHEDRON", 72: "VTK_LAGRANGE_HEXAHEDRON"}
_GRID_NAME = "posterior"


def save_field(source: RandomField, path: str | os.PathLike[str], **options: Any) -> None:
    """Write one posterior. See `Posterior.save`."""
    path = Path(path)
    with stage_output(path, ".vtu", ".vtk", ".xdmf") as temporary_path:
        if path.suffix.lower() != ".xdmf":
            write_vtk(temporary_path, build_dataset(source, **options))
            return
        require_extra("xdmf", f"Writing {path}")
        # XDMF has no Lagrange cells.
        max_order = 1 if source.field.trial.mesh.refdom is RefHex else 2
        data = build_dataset(source, max_order, **options)
        _write_xdmf(temporary_path, _select_store_name(path), data)


def save_series(
    path: str | os.PathLike[str],
    posteriors: Iterable[object],
    *,
    times: ArrayLike | None = None,
    **options: Any,
) -> None:
    """Write posteriors as one ``.pvd`` file that ParaView steps through.

    Parameters
    ----------
    path : str or path-like
        ``run.pvd`` lists ``run_0000.vtu``, ``run_0001.vtu``, ..., which are written beside it.
        An existing file that ``run.pvd`` does not list is kept, and the step gets another name.
    posteriors : iterable of Posterior
        Their meshes may differ. From a generator, they are held one at a time.
    times : (steps,) array, optional
        Increasing times, or values of a parameter. The default is 0, 1, 2, ...
    **options
        As for `Posterior.save`.
    """
    if not isinstance(posteriors, Iterable):
        raise TypeError("Give a list of posteriors. For a single one, call posterior.save(path).")
    if times is not None:
        times = np.asarray(times, float)
        if times.ndim != 1 or not np.isfinite(times).all() or (np.diff(times) <= 0).any():
            raise ValueError(f"times must be finite and increasing, as ParaView needs: {times}.")
    with stage_output(Path(path), ".pvd") as temporary_path:
        names: list[str] = []
        old_names = _read_step_names(Path(path))
        for posterior in posteriors:
            if not hasattr(posterior, "save"):
                raise TypeError(f"Got a {type(posterior).__name__}. Pass u.posterior for a step.")
            stem = f"{temporary_path.stem}_{len(names):04}"
            names.append(_select_unused_name(Path(path), stem, ".vtu", old_names))
            posterior.save(temporary_path.with_name(names[-1]), **options)
        values = range(len(names)) if times is None else np.asarray(times)
        if not names or len(values) != len(names):
            raise ValueError(
                f"Got {len(names)} posteriors and {len(values)} times. Give at least one "
                "posterior, and one time for each."
            )
        root = Element("VTKFile", type="Collection", version="0.1")
        steps = SubElement(root, "Collection")
        for time, name in zip(values, names, strict=True):
            SubElement(steps, "DataSet", timestep=str(time), part="0", file=name)
        ElementTree(root).write(temporary_path)


def _read_step_names(path: Path) -> set[str | None]:
    """Return the files that an existing series at `path` lists."""
    with suppress(OSError, ParseError):
        return {step.get("file") for step in parse(path).iterfind("Collection/DataSet")}
    return set()


def write_vtk(path: Path, data: Dataset) -> None:
    import meshio

    legacy, cells = path.suffix.lower() == ".vtk", data.cells
    if data.cell_type == LAGRANGE_HEX and not legacy:
        # In the version of .vtu that meshio declares, the last two edges are swapped.
        n = round(np.cbrt(cells.shape[1])) - 2
        edges = np.s_[:, 8 + 10 * n : 8 + 12 * n]
        cells[edges] = np.roll(cells[edges], n, axis=1)

    def escape_name(name: str) -> str:
        """meshio does not escape names."""
        if legacy:
            return quote(name, safe=":")
        return escape(name).encode("ascii", "xmlcharrefreplace").decode()

    meshio.Mesh(
        data.points,
        [(_MESHIO_TYPES[data.cell_type], cells)],
        {escape_name(name): values for name, values in data.point_data.items()},
        {escape_name(name): [values] for name, values in data.cell_data.items()},
    ).write(path)


def _select_store_name(path: Path) -> str:
    """Return a name for the HDF5 file of `path` that is unused, or that an earlier save wrote."""
    import h5py

    stem = quote(path.stem, safe=" ")  # readers fail on colons and accents
    with suppress(OSError, ParseError):
        items = parse(path).iterfind(f"Domain/Grid[@Name='{_GRID_NAME}']//DataItem")
        references = {item.text or "" for item in items}
        name = min(references, default="").partition(":")[0]
        # A copy of another XDMF file refers to a store that is not its own.
        if re.fullmatch(re.escape(stem) + r"(\.\d+)?\.h5", name):
            with h5py.File(path.with_name(name), "r") as store:
                if {f"{name}:/{key}" for key in store} == references:
                    return name
    return _select_unused_name(path, stem, ".h5")


def _select_unused_name(path: Path, stem: str, suffix: str, replaceable: Container = ()) -> str:
    """Return ``stem + suffix``, with a number between them if another file beside `path` has it."""
    names = (f"{stem}.{number}{suffix}" if number else stem + suffix for number in count())
    return next(n for n in names if n in replaceable or not os.path.lexists(path.with_name(n)))


def _write_xdmf(path: Path, store_name: str, data: Dataset) -> None:
    """Build the HDF5 file in memory: HDF5 crashes the interpreter when the disk fills."""
    import h5py

    root, image = Element("Xdmf", Version="3.0"), BytesIO()
    grid = SubElement(SubElement(root, "Domain"), "Grid", Name=_GRID_NAME)

    def add_item(tag: str, array: np.ndarray, **attributes: str) -> None:
        kind = "Float" if array.dtype.kind == "f" else "Int"
        item = SubElement(
            SubElement(grid, tag, attributes), "DataItem", Format="HDF", DataType=kind
        )
        item.set("Precision", str(array.itemsize))
        item.set("Dimensions", " ".join(map(str, array.shape)))
        item.text = f"{store_name}:{store.create_dataset(f'data{len(store)}', data=array).name}"

    with h5py.File(image, "w") as store:
        cell_count, nodes = map(str, data.cells.shape)
        sizes = {"NumberOfElements": cell_count, "NodesPerElement": nodes}
        add_item("Geometry", data.points, GeometryType="XYZ")
        add_item("Topology", data.cells, TopologyType=_TOPOLOGIES[data.cell_type], **sizes)
        for centre, arrays in ("Node", data.point_data), ("Cell", data.cell_data):
            for name, array in arrays.items():
                kind = {(): "Scalar", (3,): "Vector", (9,): "Tensor"}[array.shape[1:]]
                add_item("Attribute", array, Name=name, AttributeType=kind, Center=centre)
    path.with_name(store_name).write_bytes(image.getbuffer())
    ElementTree(root).write(path)
