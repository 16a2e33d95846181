"""The keywords, data lines and element names of Abaqus and CalculiX input files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from .cell_types import find_cell_type
from .contents import MeshReadError
from .parsing import Text, check_name, read_text

# Element names by dimension; the group is the node count.
_ELEMENT_FAMILIES = {
    3: r"(?:(?:DC?|A|EM?|F)?C3D|Q3D|COH3D|GK3D|SC|CSS|F3D)(\d+)",
    2: r"(?:CPS|CPEG?|(?:DC?|A|EM)?CG?AX|(?:DC?|A|EM)C2D|COH2D|COHAX|WARP2D|(?:SF)?M3D|R3D|D?S"
    r"|STRI)(\d)",
    1: r"(?:T[23]D|(?:DC?|A)C1D|R2D|RB[23]D|RAX)(\d)",
}
# Beams and axisymmetric shells are named by their order; cubic beams have two nodes.
_BEAM = r"(?:(?:B|PIPE)[23]|ELBOW3|D?SAX|MAX)(\d)"
_SHELL = r"D?S\d|STRI|(?:SF)?M3D|R3D"
_DISCRETE_ELEMENT = r"MASS|ROTARYI|HEATCAP|SPRING|DASHPOT|CONN|JOINT|D?GAP|DCOUP|ITS|PC3D"
# A keyword line that ends with a comma continues on the next, if that has a parameter.
_CONTINUED_HEADING = re.compile(r"(?i)(?:.*,[ \t]*\n(?=.*=| *(?:generate|internal|unsorted)\b))+.*")


@dataclass(frozen=True)
class Section:
    """A keyword line, with its parameters, and the data lines after it.

    The keyword and the names of parameters are in upper case, without spaces.
    """

    heading: Text
    keyword: str
    options: dict[str, str]
    chunks: list[Text] = field(default_factory=list)

    @property
    def location(self) -> str:
        return f"{self.heading.content.partition(',')[0].strip()} on {self.heading.location}"

    def get_name(self, option: str) -> str:
        """Return the value of a required parameter."""
        if not self.options.get(option):
            raise MeshReadError(f"{self.location} lacks the parameter {option}. Add it")
        return check_name(self.options[option], self.heading.location)

    def split_lines(self) -> Iterator[tuple[Text, list[str]]]:
        """Yield each data line and its fields, without the empty ones at its end."""
        for chunk in self.chunks:
            for line in chunk.split_lines():
                if content := line.content.rstrip(", \t"):
                    yield line, _split_fields(content)

    def parse_integers(self) -> np.ndarray:
        """Return all the data as one list, wherever the lines end."""
        parts = [chunk.replace_commas().parse_numbers(int) for chunk in self.chunks]
        return np.concatenate(parts).astype(int, copy=False)

    def parse_table(self, width: int) -> np.ndarray:
        """Return the first `width` numbers of each line; a missing or empty field is zero."""
        lines = [
            line for chunk in self.chunks for line in chunk.content.split("\n") if line.strip()
        ]
        if not lines:
            return np.empty((0, width))
        try:
            table = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2)[:, :width]
            return np.pad(table, [(0, 0), (0, width - table.shape[1])])
        except ValueError:  # ragged lines, empty fields, Fortran's exponents, or an error
            return np.array(
                [
                    [line.parse_number(token or "0") for token in (fields + [""] * width)[:width]]
                    for line, fields in self.split_lines()
                ]
            ).reshape(-1, width)


def read_sections(path: Path) -> list[Section]:
    """Split a file at its keywords, with included files in place and without comments."""
    sections = [Section(Text(""), "", {})]
    _append_sections(sections, path, ())
    return sections[1:]


def get_element_type(section: Section) -> str | None:
    """Return the cell type of an *ELEMENT section, or None for a mass, spring or connector."""
    name, cell_type = section.get_name("TYPE").upper(), None
    if re.match(_DISCRETE_ELEMENT, name):
        return None
    if match := re.match(_BEAM, name):
        return "line3" if match[1] == "2" else "line"
    for dim, family in _ELEMENT_FAMILIES.items():
        if match := re.match(family, name):
            cell_type = find_cell_type(dim, int(match[1]))
    if cell_type in (None, "hexahedron27"):
        raise MeshReadError(
            f"{section.location} has TYPE={name}, which is not supported. Use continuum, shell, "
            "truss or beam elements of first or second order"
        )
    return cell_type


def is_shell(section: Section) -> bool:
    """Return whether an *ELEMENT section has shells, whose faces are labelled differently."""
    return bool(re.match(_SHELL, section.options["TYPE"].upper()))


def _split_fields(content: str) -> list[str]:
    """Split at the commas outside quotes, and remove the quotes."""
    fields = (
        re.split(r',(?=(?:[^"]*"[^"]*")*[^"]*$)', content) if '"' in content else content.split(",")
    )
    return [part.strip().replace('"', "") for part in fields]


def _append_sections(sections: list[Section], path: Path, including: tuple[Path, ...]) -> None:
    """Append a file's sections. Data before its first keyword continues the last section."""
    leading, *parts = re.split(r"\n[ \t]*\*", "\n" + read_text(path))
    text = Text(leading, 0, path.name if including else "")
    sections[-1].chunks.append(text)
    for part in parts:
        line = text.line + text.content.count("\n") + 1
        is_comment = part.startswith("*")
        continued = None if is_comment else _CONTINUED_HEADING.match(part)
        content = continued[0] if continued else part.partition("\n")[0]
        heading = replace(text, content="*" + content, line=line)
        text = replace(text, content=part[len(content) :], line=line + content.count("\n"))
        if not is_comment:
            section = _parse_heading(heading)
            if section.keyword != "INCLUDE":
                sections.append(section)
            if section.keyword in ("INCLUDE", "NODE", "ELEMENT") and "INPUT" in section.options:
                included = (path.parent / section.options["INPUT"]).resolve()
                if included in including:
                    raise MeshReadError(f"{section.location} is circular. Remove it")
                _append_sections(sections, included, (*including, path.resolve()))
        sections[-1].chunks.append(text)


def _parse_heading(heading: Text) -> Section:
    keyword, *parameters = (part.partition("=") for part in _split_fields(heading.content[1:]))
    options = {"".join(key.upper().split()): value.strip() for key, _, value in parameters}
    return Section(heading, "".join(keyword[0].upper().split()), options)
