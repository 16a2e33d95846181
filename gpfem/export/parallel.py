"""A ``.pvtu`` file set for ParaView: an index, and one piece for each MPI rank."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np

from .dataset import Dataset
from .staging import stage_output
from .write import write_vtk


@contextmanager
def stage_piece(path: Path, data: Dataset, rank: int, rank_count: int) -> Iterator[None]:
    """Write this rank's piece, and on rank 0 the index `path`, as temporary files.

    They replace the old ones if the block succeeds.
    """
    if path.suffix.lower() != ".pvtu":
        raise ValueError(
            f"Cannot write '{path}': on a distributed mesh, name a file that ends in .pvtu. Each "
            "rank writes a .vtu file beside it."
        )
    names = [f"{path.stem}_rank{index:04}.vtu" for index in range(rank_count)]
    with ExitStack() as stack:
        if rank == 0:
            _write_index(stack.enter_context(stage_output(path, ".pvtu")), data, names)
        write_vtk(stack.enter_context(stage_output(path.with_name(names[rank]), ".vtu")), data)
        yield


def _write_index(path: Path, data: Dataset, names: list[str]) -> None:
    root = Element("VTKFile", type="PUnstructuredGrid", version="0.1")
    grid = SubElement(root, "PUnstructuredGrid", GhostLevel="0")
    groups = {
        "PPoints": {"Points": data.points},
        "PPointData": data.point_data,
        "PCellData": data.cell_data,
    }
    for tag, arrays in groups.items():
        group = SubElement(grid, tag)
        for name, array in arrays.items():
            count, kind = str(np.prod(array.shape[1:], dtype=int)), array.dtype.name.capitalize()
            SubElement(group, "PDataArray", type=kind, Name=name, NumberOfComponents=count)
    for name in names:
        SubElement(grid, "Piece", Source=name)
    ElementTree(root).write(path)
