"""Abaqus and CalculiX .inp files: flat, or as an assembly of positioned instances of parts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from .abaqus_syntax import Section, get_element_type, is_shell, read_sections
from .cell_types import CELL_TYPES, get_facets
from .contents import Block, Contents, Group, MeshReadError, group_rows
from .parsing import LabelIndex, Text

_GENERATORS = ("NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY", "IMPORT")
# Fraction of the nodes: reference points are fewer than this, so more suggest truncation.
_MAX_UNUSED_FRACTION = 0.1
_ANALYTICAL_SURFACES = ("SEGMENTS", "CYLINDER", "REVOLUTION")


@dataclass
class _Set:
    """A named set, with the spelling of its first definition."""

    name: str
    is_internal: bool
    parts: list[np.ndarray] = field(default_factory=list)

    @property
    def members(self) -> np.ndarray:
        return np.concatenate(self.parts)


class _Scope:
    """An instance, or the top level: each has its own labels and names of sets.

    Sets and labels are keyed by "NSET" or "ELSET"; members are indices into the whole model.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.sections: list[Section] = []
        self.placement: Section | None = None
        self.sets: dict[str, dict[str, _Set]] = {"NSET": {}, "ELSET": {}}
        self.labels: dict[str, np.ndarray] = {}
        self.indices: dict[str, LabelIndex] = {}
        self.offsets: dict[str, int] = {}

    def select_sections(self, *keywords: str) -> list[Section]:
        return [section for section in self.sections if section.keyword in keywords]

    def define_labels(self, kind: str, parts: list[np.ndarray], offset: int) -> None:
        self.labels[kind] = np.concatenate([np.empty(0, int), *parts]).astype(int)
        self.indices[kind], self.offsets[kind] = LabelIndex(self.labels[kind]), offset

    def extend_set(self, kind: str, section: Section, members: np.ndarray) -> None:
        name = section.get_name(kind)
        # Gmsh names a set after each geometric entity.
        is_entity = section.keyword == "ELEMENT" and re.fullmatch(r"(Line|Surface|Volume)\d+", name)
        new = _Set(name, "INTERNAL" in section.options or bool(is_entity))
        self.sets[kind].setdefault(name.upper(), new).parts.append(members)


class _Model:
    """The nodes and elements of all scopes, numbered consecutively."""

    def __init__(self, scopes: list[_Scope]) -> None:
        *instances, self.root = self.scopes = scopes
        self.instances = {scope.name.upper(): scope for scope in instances}
        self.points = np.empty((0, 3))
        self.blocks: list[Block] = []
        self.shell_blocks: set[int] = set()
        # Each element's block and row; the block of a mass or a spring is -1.
        self.elements = np.empty((2, 0), int)
        self.used = np.empty(0, bool)
        self.warnings: list[str] = []

    def read_nodes(self, scope: _Scope) -> None:
        sections, start = scope.select_sections("NODE"), len(self.points)
        tables = [section.parse_table(4) for section in sections]
        scope.define_labels("NSET", [table[:, 0] for table in tables], start)
        for section, table in zip(sections, tables, strict=True):
            if "NSET" in section.options:
                scope.extend_set("NSET", section, start + np.arange(len(table)))
            start += len(table)
        points = np.vstack([np.empty((0, 3)), *(table[:, 1:] for table in tables)])
        self.points = np.vstack([self.points, _position_points(points, scope.placement)])
        # The nodes of an assembly are reference points, which need no element.
        is_assembly = scope is self.root and bool(self.instances)
        self.used = np.append(self.used, np.full(len(points), is_assembly))

    def read_elements(self, scope: _Scope) -> None:
        labels, offset, parts = [], self.elements.shape[1], [self.elements]
        start = offset
        for section in scope.select_sections("ELEMENT"):
            cell_type = get_element_type(section)
            if cell_type is None:
                rows = [[line.parse_number(row[0], int)] for line, row in section.split_lines()]
                table, block = np.array(rows, int).reshape(-1, 1), -1
            else:
                table, block = _parse_elements(section, cell_type), len(self.blocks)
                nodes = scope.indices["NSET"].find_nodes(table[:, 1:], section.location)
                self.blocks.append(Block(cell_type, nodes + scope.offsets["NSET"]))
                if is_shell(section):
                    self.shell_blocks.add(block)
            labels.append(table[:, 0])
            parts.append(np.array([np.full(len(table), block), np.arange(len(table))]))
            if "ELSET" in section.options:
                scope.extend_set("ELSET", section, start + np.arange(len(table)))
            start += len(table)
        self.elements = np.hstack(parts)
        scope.define_labels("ELSET", labels, offset)

    def read_sets(self, scope: _Scope) -> None:
        for section in scope.select_sections("NSET", "ELSET"):
            kind, source = section.keyword, scope
            if "INSTANCE" in section.options:
                source = self._get_instance(section.get_name("INSTANCE"), section.heading)
            if kind == "NSET" and "ELSET" in section.options:
                name = section.get_name("ELSET")
                elements = self.resolve_member(source, "ELSET", name, section.heading)
                parts = [
                    self.blocks[k].nodes[rows].ravel() for k, rows in self.split_by_block(elements)
                ]
            elif "GENERATE" in section.options:
                parts = list(_generate_members(source, section))
            elif any(re.search(r"[^\d\s,]", chunk.content) for chunk in section.chunks):
                parts = [
                    self.resolve_member(source, kind, token, line)
                    for line, fields in section.split_lines()
                    for token in filter(None, fields)
                ]
            else:
                parts = [
                    self._find_members(source, kind, section.parse_integers(), section.heading)
                ]
            scope.extend_set(kind, section, np.concatenate([np.empty(0, int), *parts]))

    def resolve_member(self, scope: _Scope, kind: str, token: str, line: Text) -> np.ndarray:
        """Return the members that a label or a set's name stands for, after any "instance."."""
        if token.isdecimal():
            return self._find_members(scope, kind, np.array([int(token)]), line)
        if token.upper() in scope.sets[kind]:
            return scope.sets[kind][token.upper()].members
        prefix, _, member = token.partition(".")
        if member and prefix.upper() in self.instances:
            return self.resolve_member(self.instances[prefix.upper()], kind, member, line)
        raise MeshReadError(
            f"{line.location} refers to the {kind} {token!r}, which is not defined before it. "
            "Define it first"
        )

    def split_by_block(self, elements: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each block of `elements`, and their rows in it."""
        blocks, rows = self.elements[:, elements]
        return ((k, rows[selection]) for k, selection in group_rows(blocks) if k >= 0)

    def qualify_name(self, scope: _Scope, name: str, root_names: set[str]) -> str:
        """Return "instance.name" where `name` alone is ambiguous."""
        is_ambiguous = len(self.instances) > 1 or name.upper() in root_names
        return f"{scope.name}.{name}" if scope is not self.root and is_ambiguous else name

    def _get_instance(self, name: str, line: Text) -> _Scope:
        if name.upper() not in self.instances:
            raise MeshReadError(f"{line.location} refers to the undefined instance {name!r}")
        return self.instances[name.upper()]

    def _find_members(self, scope: _Scope, kind: str, labels: np.ndarray, line: Text) -> np.ndarray:
        indices = scope.indices[kind].find_indices(labels)
        if (indices < 0).any():
            self.warnings.append(
                f"the {kind} on {line.location} lists {(indices < 0).sum()} undefined labels, "
                f"such as {labels[indices < 0][0]}, which are omitted"
            )
        return indices[indices >= 0] + scope.offsets[kind]


def read_abaqus(path: Path) -> Contents:
    """Read the nodes, elements, sets and surfaces of an input file."""
    sections = read_sections(path)
    model = _Model(_split_scopes(sections))
    for scope in model.scopes:
        model.read_nodes(scope)
        model.read_elements(scope)
        model.read_sets(scope)
    contents = Contents(model.points, model.blocks, [], warnings=model.warnings)
    root_surfaces = {
        s.options.get("NAME", "").upper() for s in model.root.select_sections("SURFACE")
    }
    root_boundaries = root_surfaces | model.root.sets["NSET"].keys()
    for scope in model.scopes:
        for kind, root_names in ("ELSET", set(model.root.sets["ELSET"])), ("NSET", root_boundaries):
            for named in (named for named in scope.sets[kind].values() if not named.is_internal):
                name = model.qualify_name(scope, named.name, root_names)
                if kind == "NSET":
                    contents.node_sets[name] = named.members
                else:
                    contents.groups.extend(
                        Group(name, *part) for part in model.split_by_block(named.members)
                    )
        for section in scope.select_sections("SURFACE"):
            if "INTERNAL" not in section.options:
                name = model.qualify_name(scope, section.get_name("NAME"), root_boundaries)
                _read_surface(model, scope, section, name, contents)
    if model.blocks:
        _check_truncation(model, sections[-1])
    return contents


def _split_scopes(sections: list[Section]) -> list[_Scope]:
    """Return the instances, each with the sections of its part, and then the top level."""
    root = scope = _Scope("")
    parts: dict[str, _Scope] = {}
    instances = []
    for section in sections:
        keyword = section.keyword
        is_local = keyword == "NODE" and section.options.get("SYSTEM", "R").upper() != "R"
        if (
            keyword in _GENERATORS
            or is_local
            or (keyword == "SYSTEM" and any(section.split_lines()))
        ):
            raise MeshReadError(
                f"{section.heading.content.strip()} on {section.heading.location} is not "
                "supported. List all nodes and elements, in global axes"
            )
        if keyword == "PART":
            scope = parts[section.get_name("NAME").upper()] = _Scope(section.get_name("NAME"))
        elif keyword == "INSTANCE":
            part = section.get_name("PART")
            if part.upper() not in parts:
                raise MeshReadError(f"{section.location} refers to the undefined part {part!r}")
            scope = _Scope(section.get_name("NAME"))
            scope.sections, scope.placement = list(parts[part.upper()].sections), section
            instances.append(scope)
        elif keyword in ("ENDPART", "ENDINSTANCE"):
            scope = root
        else:
            scope.sections.append(section)
    return [*(instances or parts.values()), root]


def _position_points(points: np.ndarray, instance: Section | None) -> np.ndarray:
    """Apply the data lines of *INSTANCE: a translation, then a rotation about an axis."""
    rows = instance.parse_table(7) if instance else np.empty((0, 7))
    if len(rows):
        points = points + rows[0, :3]
    if len(rows) > 1 and rows[1, 6]:
        origin, axis, degrees = rows[1, :3], rows[1, 3:6] - rows[1, :3], rows[1, 6]
        rotation = Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), degrees=True)
        points = origin + rotation.apply(points - origin)
    return points


def _parse_elements(section: Section, cell_type: str) -> np.ndarray:
    """Return each element's label and the labels of its nodes, in VTK's order."""
    width = 1 + CELL_TYPES[cell_type].node_count
    if CELL_TYPES[cell_type].dim == 1:
        # A beam may list one more node, for its orientation; its middle node is second.
        return section.parse_table(width).astype(int)[
            :, [0, 1, 3, 2] if cell_type == "line3" else slice(None)
        ]
    values = section.parse_integers()
    if len(values) % width:
        raise MeshReadError(
            f"{section.location} has {len(values)} numbers, but each element needs {width}, so "
            "it is cut short or damaged. Save it again"
        )
    return values.reshape(-1, width)


def _generate_members(scope: _Scope, section: Section) -> Iterator[np.ndarray]:
    """Yield the defined members in each range "first, last[, increment]"."""
    labels = scope.labels[section.keyword]
    for first, last, increment in section.parse_table(3).astype(int):
        inside = (first <= labels) & (labels <= max(first, last))
        selected = inside & ((labels - first) % (increment or 1) == 0)
        yield np.flatnonzero(selected) + scope.offsets[section.keyword]


def _read_surface(
    model: _Model, scope: _Scope, section: Section, name: str, contents: Contents
) -> None:
    """Add a *SURFACE to `contents`, as faces of elements or as a node set."""
    kind = section.options.get("TYPE", "ELEMENT").upper()
    if kind in _ANALYTICAL_SURFACES:
        return
    if kind not in ("ELEMENT", "NODE") or section.options.keys() & {"COMBINE", "CROP"}:
        contents.warnings.append(f"{section.location} is not read. List its element faces")
        return
    members, lines = defaultdict(list), {}
    for line, fields in section.split_lines():
        label = fields[1].upper() if kind == "ELEMENT" and len(fields) > 1 else ""
        lines[label] = line
        if not fields[0]:  # the exterior of the whole model
            members[label].append(np.arange(model.elements.shape[1]))
        else:
            set_kind = "NSET" if kind == "NODE" else "ELSET"
            members[label].append(model.resolve_member(scope, set_kind, fields[0], line))
    for label, parts in members.items():
        if kind == "NODE":
            contents.node_sets[name] = np.concatenate(parts)
            continue
        for k, rows in model.split_by_block(np.concatenate(parts)):
            sides = _get_sides(model.blocks[k].type, k in model.shell_blocks, label, lines[label])
            contents.groups.extend(Group(name, k, rows, side, not label) for side in sides)


def _get_sides(cell_type: str, shell: bool, label: str, line: Text) -> list[tuple[int, ...] | None]:
    """Return the local corners of the faces with this `label`; None is the element itself."""
    facets = get_facets(cell_type)
    if label in ("SPOS", "SNEG") or (shell and label in ("", "S1", "S2")):
        return [None]
    if not label:
        return list(facets)
    if match := re.fullmatch(r"(S|E|END)(\d)", label):
        # CalculiX counts a shell's edges from S3.
        index = int(match[2]) - (3 if shell and match[1] == "S" else 1)
        if 0 <= index < len(facets) and (match[1] == "S" or CELL_TYPES[cell_type].dim < 3):
            return [facets[index]]
    raise MeshReadError(
        f"{line.location} has the face label {label!r}, which is not supported on a {cell_type}. "
        "Use S1, S2, ..., or a node set"
    )


def _check_truncation(model: _Model, last: Section) -> None:
    """Look for evidence of truncation, as the format has no end marker."""
    dim = max(block.dim for block in model.blocks)
    for block in model.blocks:
        model.used[block.nodes] |= block.dim == dim
    unused = ~model.used
    last_line = last.chunks[-1].content.rpartition("\n")[2].strip()
    is_open = last_line[:1].isdigit() and last.keyword in ("NODE", "ELEMENT", "NSET", "ELSET")
    if is_open and unused.any() and last.keyword == "ELEMENT":
        raise MeshReadError("it stops within a line and has unused nodes, so it is cut short")
    if is_open or unused.mean() > _MAX_UNUSED_FRACTION:
        evidence = "its last line has no end" if is_open else f"{unused.sum()} nodes are unused"
        model.warnings.append(f"it may be cut short: {evidence}. Check the mesh")
