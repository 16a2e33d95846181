"""Gmsh's .msh files. Versions 2 and 4.1 are parsed here; Gmsh itself converts the others."""

import codecs
import importlib
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from .cell_types import CELL_TYPES
from .contents import Block, Contents, Group, MeshReadError, find_array_groups, group_rows
from .parsing import LabelIndex, Text, check_name, take_run

_CELL_TYPES = {1: "line", 2: "triangle", 3: "quad", 4: "tetra", 5: "hexahedron", 6: "wedge"}
_CELL_TYPES |= {7: "pyramid", 8: "line3", 9: "triangle6", 10: "quad9", 11: "tetra10"}
_CELL_TYPES |= {12: "hexahedron27", 13: "wedge18", 14: "pyramid14", 15: "vertex", 16: "quad8"}
_CELL_TYPES |= {17: "hexahedron20", 18: "wedge15", 19: "pyramid13"}
# Gmsh's index of each of VTK's nodes.
_HEXAHEDRON_ORDER = [*range(9), 11, 13, 9, 16, 18, 19, 17, 10, 12, 14, 15]
_NODE_ORDERS = {
    "tetra10": [*range(8), 9, 8],
    "hexahedron20": _HEXAHEDRON_ORDER,
    "hexahedron27": [*_HEXAHEDRON_ORDER, 22, 23, 21, 24, 20, 25, 26],
}
# In a subprocess, Gmsh can neither crash the caller nor change the caller's Gmsh models.
_CONVERSION_SCRIPT = """
import sys, gmsh
gmsh.initialize(readConfigFiles=False)
gmsh.option.setNumber("General.Terminal", 0)
gmsh.merge(sys.argv[1])
gmsh.model.mesh.unpartition()
for option, value in dict(MshFileVersion=4.1, Binary=1, SaveAll=1, SaveParametric=0).items():
    gmsh.option.setNumber("Mesh." + option, value)
gmsh.write(sys.argv[2])
gmsh.option.setNumber("PostProcessing.SaveMesh", 0)
gmsh.option.setNumber("PostProcessing.Binary", 1)
for view in gmsh.view.getTags():
    gmsh.view.write(view, sys.argv[2], append=True)
"""


class _UnsupportedVariant(MeshReadError):
    """A variant of the format that only Gmsh reads."""


class _Elements(NamedTuple):
    """Elements of one type: their (n,) labels, (n, nnodes) node labels and physical groups."""

    type: str
    labels: np.ndarray
    nodes: np.ndarray
    physical: list[tuple[int, np.ndarray]]  # a tag and its rows


class _Section:
    """The body of a section, read from left to right as text or as binary values."""

    def __init__(self, name: str, buffer: bytes, start: int, end: int) -> None:
        self.name, self._buffer, self._position, self._end = name, buffer, start, end
        self.byte_order: str | None = None  # None for text
        self.size_type = "u8"
        self._numbers: np.ndarray | None = None

    def get_text(self) -> Text:
        """Return the unread rest of the section."""
        content = self._buffer[self._position : self._end].decode(errors="surrogateescape")
        return Text(content, self._buffer.count(b"\n", 0, self._position) + 1)

    def read_line(self) -> str:
        start = self._position
        self._position = self._buffer.index(b"\n", start, self._end) + 1
        line = self._buffer[start : self._position].decode(errors="surrogateescape").strip()
        return line or self.read_line()

    def read_values(self, code: str, count: int | None = None) -> np.ndarray:
        """Read `count` values, or all that remain, of a NumPy type `code` or of "size"."""
        dtype = np.dtype((self.byte_order or "") + (self.size_type if code == "size" else code))
        if self.byte_order is None and self._numbers is None:
            self._numbers = self.get_text().parse_numbers(int if self.name == "Elements" else float)
        available = (
            (self._end - self._position) // dtype.itemsize
            if self._numbers is None
            else len(self._numbers)
        )
        count = available if count is None else int(count)
        self.check_count(0 <= count <= available)
        if self._numbers is None:
            values = np.frombuffer(self._buffer, dtype, count, self._position)
            self._position += values.nbytes
        else:
            values, self._numbers = self._numbers[:count], self._numbers[count:]
        return (
            values
            if dtype.kind == "V"
            else values.astype(float if code == "f8" else int, copy=False)
        )

    def read_labelled_rows(self, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Read `count` records of an integer label and `width` real numbers."""
        if self.byte_order is None:
            rows = self.read_values("f8", count * (1 + width)).reshape(count, 1 + width)
            return rows[:, 0].astype(int), rows[:, 1:]
        records = self.read_values(f"i4,{self.byte_order}({width},)f8", count)
        return records["f0"], records["f1"].astype(float)

    def check_count(self, is_met: bool) -> None:
        if not is_met:
            raise MeshReadError(
                f"the counts in its ${self.name} section do not match the data, so it is "
                "damaged. Save or copy it again"
            )

    def check_finished(self) -> None:
        self.check_count(self._numbers is None or not len(self._numbers))


def read_gmsh(path: Path) -> Contents:
    """Read a .msh file of any version."""
    buffer = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    # Gmsh would run any other file as a script.
    if not re.match(rb"\s*\$(MeshFormat|Comments)", buffer):
        raise MeshReadError("it does not start with $MeshFormat, so it is not a Gmsh mesh")
    try:
        return _parse_file(buffer)
    except _UnsupportedVariant as variant:
        try:
            importlib.import_module("gmsh")
        except (ImportError, OSError) as error:
            raise ImportError(
                f"{path} uses {variant}, which needs Gmsh from the extra gpfem[gmsh] ({error}). "
                'In gpfem\'s clone, run pip install ".[gmsh]", or save the mesh unpartitioned with '
                "Mesh.MshFileVersion = 4.1."
            ) from None
    with TemporaryDirectory() as directory:
        source, target = Path(directory, "source.msh"), Path(directory, "target.msh")
        source.write_bytes(buffer.lstrip())
        command = [sys.executable, "-P", "-c", _CONVERSION_SCRIPT, str(source), str(target)]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if process.returncode:
            reason = process.stderr.strip().rpartition("\n")[2] or "it crashed"
            raise MeshReadError(f"Gmsh cannot read it ({reason}). Save it again")
        return _parse_file(target.read_bytes())


def _split_sections(buffer: bytes) -> Iterator[_Section]:
    position, heading = 0, re.compile(rb"\$(\w*)[^\n]*\n?")
    while match := heading.search(buffer, position):
        end = buffer.find(b"$End" + match[1], match.end())
        name = match[1].decode()
        if end < 0:
            raise MeshReadError(
                f"its ${name} section has no $End{name}, so it is cut short. Save or copy it again"
            )
        yield _Section(name, buffer, match.end(), end)
        position = end + len("$End")


def _parse_file(buffer: bytes) -> Contents:
    sections = defaultdict(list)
    for section in _split_sections(buffer):
        sections[section.name].append(section)
    header = sections["MeshFormat"][0]
    version, binary, size = header.read_line().split()[:3]
    if version != "4.1" and not version.startswith("2"):
        raise _UnsupportedVariant(f"MSH version {version}")
    for name in sections.keys() & {"PartitionedEntities", "ParametricNodes"}:
        raise _UnsupportedVariant(f"${name}")
    if not (sections["Nodes"] and sections["Elements"]):
        raise MeshReadError("it has no $Nodes or no $Elements. Generate the mesh before saving it")
    if binary == "1":
        byte_order = "<" if header.get_text().content.startswith("\x01") else ">"
        for section in (section for same_name in sections.values() for section in same_name):
            section.byte_order, section.size_type = byte_order, f"u{size}"

    physical = {k: v for section in sections["Entities"] for k, v in _read_entities(section)}
    nodes: list[tuple[np.ndarray, np.ndarray]] = []
    elements: list[_Elements] = []
    for section in sections["Nodes"]:
        nodes += _read_nodes(section, version)
        section.check_finished()
    for section in sections["Elements"]:
        elements += (
            _read_elements_4(section, physical) if version == "4.1" else _read_elements_2(section)
        )
    if not nodes:
        raise MeshReadError("it has no nodes. Generate the mesh before saving it")
    labels, points = map(np.concatenate, zip(*nodes, strict=True))
    index = LabelIndex(labels)
    blocks = [
        Block(
            part.type,
            index.find_nodes(part.nodes, "$Elements")[:, _NODE_ORDERS.get(part.type, slice(None))],
        )
        for part in elements
    ]
    point_arrays = dict(_read_array(section, labels) for section in sections["NodeData"])
    for section in sections["ElementData"]:
        name, values = _read_array(section, np.concatenate([part.labels for part in elements]))
        ends = np.cumsum([len(part.labels) for part in elements])
        for block, rows in zip(blocks, np.split(values, ends), strict=False):
            block.arrays[name] = rows
    names = {k: v for section in sections["PhysicalNames"] for k, v in _read_names(section)}
    groups = find_array_groups(blocks) + _collect_groups(elements, blocks, names)
    contents = Contents(points, blocks, groups, point_arrays=point_arrays)
    if names and not groups:
        contents.warnings.append(
            "it names groups but puts no cells in them, as MSH 2.2 does with Mesh.SaveAll. "
            "Save it as MSH 4.1 to keep them"
        )
    return contents


def _collect_groups(
    elements: list[_Elements], blocks: list[Block], names: dict[tuple[int, int], str]
) -> list[Group]:
    """Return the physical groups. A negative tag reverses normals and tangents."""
    groups = []
    mesh_dim = max((block.dim for block in blocks), default=0)
    for k, (part, block) in enumerate(zip(elements, blocks, strict=True)):
        for tag, rows in part.physical:
            name = names.get((block.dim, abs(tag)), f"#{abs(tag)}")
            reverse = tag < 0 and block.dim < mesh_dim
            corners = tuple(range(CELL_TYPES[block.type].corner_count))
            groups.append(Group(name, k, rows, corners[::-1] if reverse else None))
    return groups


def _read_names(section: _Section) -> Iterator[tuple[tuple[int, int], str]]:
    for line in list(section.get_text().split_lines())[1:]:
        dim, tag, name = line.content.split(maxsplit=2)
        yield (int(dim), int(tag)), check_name(name.strip().strip('"'), line.location)


def _read_entities(section: _Section) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """Yield the dimension and tag of each entity, and its physical tags."""
    for dim, count in enumerate(section.read_values("size", 4)):
        for _ in range(count):
            (tag,) = section.read_values("i4", 1)
            section.read_values("f8", 6 if dim else 3)  # its bounding box
            yield (dim, tag), section.read_values("i4", *section.read_values("size", 1)).tolist()
            if dim:
                section.read_values("i4", *section.read_values("size", 1))  # its boundary


def _read_nodes(section: _Section, version: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (n,) labels and (n, 3) coordinates."""
    if version != "4.1":
        yield section.read_labelled_rows(int(section.read_line()), 3)
        return
    for _ in range(section.read_values("size", 4)[0]):
        dim, _, is_parametric = section.read_values("i4", 3)
        labels = section.read_values("size", *section.read_values("size", 1))
        width = 3 + dim * is_parametric
        yield labels, section.read_values("f8", len(labels) * width).reshape(-1, width)[:, :3]


def _get_cell_type(code: int) -> tuple[str, int]:
    """Return the name and the node count of Gmsh's element type `code`."""
    if code not in _CELL_TYPES:
        raise MeshReadError(
            f"$Elements has Gmsh's element type {code}, for which scikit-fem has no mesh. Mesh "
            "it with Mesh.ElementOrder = 1 or 2"
        )
    return _CELL_TYPES[code], CELL_TYPES[_CELL_TYPES[code]].node_count


def _read_elements_4(
    section: _Section, physical: dict[tuple[int, int], list[int]]
) -> Iterator[_Elements]:
    for _ in range(section.read_values("size", 4)[0]):
        dim, entity, code = section.read_values("i4", 3)
        (count,), (cell_type, width) = section.read_values("size", 1), _get_cell_type(code)
        rows = section.read_values("size", count * (1 + width)).reshape(count, 1 + width)
        tags = [(tag, np.arange(count)) for tag in physical.get((dim, entity), [])]
        yield _Elements(cell_type, rows[:, 0], rows[:, 1:], tags)
    section.check_finished()


def _read_elements_2(section: _Section) -> Iterator[_Elements]:
    """Read records whose lengths vary, in runs of one layout, and join the runs by type."""
    expected_count, values = int(section.read_line()), section.read_values("i4")
    runs = defaultdict(list)
    while len(values):
        section.check_count(len(values) > 3)
        if section.byte_order is None:  # label, type, tag count, tags, nodes
            cell_type, width = _get_cell_type(values[1])
            tag_count = values[2]
            rows = records = take_run(values, 3 + tag_count + width, slice(1, 3))
        else:  # type, element count, tag count; then for each element its label, tags, nodes
            cell_type, width = _get_cell_type(values[0])
            tag_count, row_width = values[2], 1 + values[2] + width
            records = take_run(values, 3 + values[1] * row_width, slice(3))
            rows = records[:, 3:].reshape(-1, row_width)
        tags = rows[:, -width - tag_count] if tag_count else np.zeros(len(rows), int)
        runs[cell_type].append((rows[:, 0], rows[:, -width:], tags))
        values, expected_count = values[records.size :], expected_count - len(rows)
    section.check_count(expected_count == 0)
    for cell_type, parts in runs.items():
        labels, nodes, tags = map(np.concatenate, zip(*parts, strict=True))
        yield _Elements(cell_type, labels, nodes, [item for item in group_rows(tags) if item[0]])


def _read_array(section: _Section, labels: np.ndarray) -> tuple[str, np.ndarray]:
    """Return the name of a view, and its values at `labels`, with NaN where it has none."""
    strings, _, integers = (
        [section.read_line() for _ in range(int(section.read_line()))] for _ in range(3)
    )
    width, count = map(int, integers[1:3])
    defined, rows = section.read_labelled_rows(count, width)
    values = np.vstack([rows, np.full(width, np.nan)])[LabelIndex(defined).find_indices(labels)]
    return strings[0].strip('"') if strings else section.name, values[
        :, 0
    ] if width == 1 else values
