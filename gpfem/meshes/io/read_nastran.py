"""Nastran bulk data, in small, large and free fields.

meshio's reader ignores INCLUDE and coordinate systems, and fails on a shell's optional fields.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .cell_types import find_cell_type
from .contents import Block, Contents, MeshReadError, find_array_groups
from .parsing import LabelIndex, Text, read_text

# Each card's dimension, corner count and largest node count. Its nodes follow EID and PID.
_ELEMENT_CARDS = {
    **dict.fromkeys(["CBAR", "CBEAM", "CROD", "CTUBE"], (1, 2, 2)),
    **dict.fromkeys(["CTRIA3", "CTRIAR", "CTRAX3", "CPLSTN3", "CPLSTS3"], (2, 3, 3)),
    **dict.fromkeys(["CTRIA6", "CTRIAX", "CTRAX6", "CPLSTN6", "CPLSTS6"], (2, 3, 6)),
    **dict.fromkeys(["CQUAD4", "CQUADR", "CSHEAR", "CQUADX4", "CPLSTN4", "CPLSTS4"], (2, 4, 4)),
    **dict.fromkeys(["CQUAD8", "CQUADX8", "CPLSTN8", "CPLSTS8"], (2, 4, 8)),
    **dict.fromkeys(["CQUAD", "CQUAD9", "CQUADX"], (2, 4, 9)),
    **dict.fromkeys(["CPYRAM", "CPYRA"], (3, 5, 13)),
    "CTETRA": (3, 4, 10),
    "CPENTA": (3, 6, 15),
    "CHEXA": (3, 8, 20),
}
# Cards that define cells or move nodes, but are not read. "=" replicates the previous card.
_UNSUPPORTED_CARD = re.compile(r"CTRIA|CQUAD|CHEX|CTETR|CPENT|CONROD|CBEND|CBEAM3|EGRID|BEGIN|=")
_HEXAHEDRON_ORDER = [*range(12), 16, 17, 18, 19, 12, 13, 14, 15]  # Nastran's index of VTK's nodes
# Columns: a line has a name field, then data fields, then a continuation mark.
_FIELD_WIDTH, _DATA_END = 8, 72


def read_nastran(path: Path) -> Contents:
    """Read the GRID cards and the elements, grouped by their property ID."""
    labels, points, elements = [], [], defaultdict(list)
    for line, (name, *fields) in _read_cards(path):
        if name in ("GRID", "GRDSET") and fields[1].strip("0"):
            raise MeshReadError(
                f"{name} on {line.location} uses the coordinate system CP={fields[1]}. Export the "
                "nodes in the basic coordinate system"
            )
        if name == "GRID":
            labels.append(line.parse_number(fields[0], int))
            points.append([line.parse_number(field or "0") for field in [*fields, ""][2:5]])
        elif name in _ELEMENT_CARDS:
            dim, corner_count, node_count = _ELEMENT_CARDS[name]
            # A blank property ID equals the element ID.
            row = [fields[1] or fields[0], *filter(None, fields[2 : 2 + node_count])]
            cell_type = find_cell_type(dim, len(row) - 1, corner_count)
            if cell_type is None:
                raise MeshReadError(
                    f"{name} on {line.location} has {len(row) - 1} nodes. Give it all of its "
                    "mid-side nodes or none"
                )
            elements[cell_type].append([line.parse_number(field, int) for field in row])
        elif _UNSUPPORTED_CARD.match(name):
            raise MeshReadError(f"{name} on {line.location} is not supported. Save it as Gmsh .msh")
    index, blocks = LabelIndex(np.array(labels)), []
    for cell_type, rows in elements.items():
        table = np.array(rows)
        nodes = index.find_nodes(table[:, 1:], f"a {cell_type} element")
        order = _HEXAHEDRON_ORDER if cell_type == "hexahedron20" else slice(None)
        blocks.append(Block(cell_type, nodes[:, order], {"nastran:ref": table[:, 0]}))
    return Contents(np.array(points), blocks, find_array_groups(blocks))


def _read_cards(path: Path) -> Iterator[tuple[Text, list[str]]]:
    """Yield the first line of each card, and its name and fields with continuations joined."""
    lines = list(_read_lines(path))
    starts = [
        k + 1 for k, line in enumerate(lines) if re.match(r"(?i)\s*BEGIN +BULK", line.content)
    ]
    card: tuple[Text, list[str]] | None = None
    for line in lines[starts[0] if starts else 0 :]:
        name, *fields = _split_fields(line.content.upper())
        if name[:1] in ("", "+", "*"):
            if card:
                card[1].extend(fields)
            continue
        if card:
            yield card
        if name.startswith("ENDDATA"):
            return
        card = line, [name.rstrip("* "), *fields]
    if starts:
        raise MeshReadError("it has BEGIN BULK but no ENDDATA, so it is cut short. Save it again")
    if card:
        yield card


def _read_lines(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Text]:
    """Yield the lines without comments, with those of included files."""
    content = re.sub(r"\$.*", "", read_text(path))
    for line in Text(content, 1, path.name if including else "").split_lines():
        if match := re.match(r"""(?i)\s*INCLUDE\s*['"]?([^'"]+)""", line.content):
            included = (path.parent / match[1].strip()).resolve()
            if included in including:
                raise MeshReadError(f"INCLUDE on {line.location} is circular. Remove it")
            yield from _read_lines(included, (*including, path.resolve()))
        else:
            yield line


def _split_fields(line: str) -> list[str]:
    """Return the name and the eight small or four large data fields of a line."""
    line = line.expandtabs(_FIELD_WIDTH)
    is_free = "," in line[:_DATA_END]
    name = line.partition(",")[0] if is_free else line[:_FIELD_WIDTH]
    width = 2 * _FIELD_WIDTH if "*" in name else _FIELD_WIDTH
    starts = range(_FIELD_WIDTH, _DATA_END, width)
    if not is_free:
        return [name.strip(), *(line[start : start + width].strip() for start in starts)]
    fields = [field.strip() for field in line.split(",")[1:]]
    # Free fields may run on past the end of the line, in place of a continuation mark.
    if len(fields) == len(starts) + 1 and not fields[-1][:1].isdigit():
        fields.pop()
    return [name.strip(), *fields, *[""] * (len(starts) - len(fields))]
