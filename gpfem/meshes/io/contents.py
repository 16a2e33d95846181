"""What a mesh file contains, in one form for all formats."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from .cell_types import CELL_TYPES, MESH_CLASSES, get_skfem_node_order

# In fewer cells than this, an integer array with no repeated value may still be material tags.
_MIN_NUMBERED_CELL_COUNT = 10


class MeshReadError(ValueError):
    """Why a file cannot be loaded, and the remedy; `load_mesh` adds the name of the file."""


@dataclass(frozen=True)
class Block:
    """Cells of one type in `CELL_TYPES`: (n, nnodes) point indices, and (n, ...) arrays."""

    type: str
    nodes: np.ndarray
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return CELL_TYPES[self.type].dim

    @property
    def corners(self) -> np.ndarray:
        return self.nodes[:, : CELL_TYPES[self.type].corner_count]


class Group(NamedTuple):
    """Rows of a block that belong to a named group. A name may occur many times.

    With `side`, the members are the facets or edges with these local corners of those cells;
    with `exterior_only`, only such of them as lie on the boundary of the mesh.
    """

    name: str
    block: int
    rows: np.ndarray
    side: tuple[int, ...] | None = None
    exterior_only: bool = False


@dataclass(frozen=True)
class Contents:
    """The contents of a mesh file.

    Attributes
    ----------
    points : (npoints, 1 to 3) array
    blocks : list of Block
        The cells of every dimension.
    groups : list of Group
    node_sets : dict of (n,) arrays
    point_arrays : dict of (npoints, ...) arrays
    warnings : list of str
        What the user must be told, although the file loads.
    """

    points: np.ndarray
    blocks: list[Block]
    groups: list[Group]
    node_sets: dict[str, np.ndarray] = field(default_factory=dict)
    point_arrays: dict[str, np.ndarray] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def check_nodes(self) -> None:
        """Refuse cells with point indices that are out of range."""
        for nodes in (block.nodes for block in self.blocks if len(block.nodes)):
            if nodes.min() < 0 or nodes.max() >= len(self.points):
                raise MeshReadError(
                    "its cells refer to nodes that it does not define. Save it again"
                )

    def map_nodes(self, indices: np.ndarray) -> Contents:
        """Return a copy whose cells and node sets refer to point ``indices[i]`` in place of i."""
        return replace(
            self,
            blocks=[replace(block, nodes=indices[block.nodes]) for block in self.blocks],
            node_sets={name: indices[nodes] for name, nodes in self.node_sets.items()},
        )


def find_array_groups(
    blocks: list[Block], names: Mapping[tuple[int, int], str] | None = None
) -> list[Group]:
    """Return the groups in the blocks' arrays; `names` maps a dimension and a tag to a name."""
    keys = dict.fromkeys(key for block in blocks for key in block.arrays)
    tags = {
        key: {k: block.arrays[key] for k, block in enumerate(blocks) if key in block.arrays}
        for key in keys
    }
    tags = {key: arrays for key, arrays in tags.items() if _is_tag_array(key, arrays)}
    array_counts = Counter(
        dim for arrays in tags.values() for dim in {blocks[k].dim for k in arrays}
    )
    groups = list(_decode_skfem_groups(blocks))
    for key, arrays in tags.items():
        # Zero means "no tag", except beside other tags outside Gmsh's convention.
        tagged_dims = {blocks[k].dim for k, values in arrays.items() if (values > 0).any()}
        for k, values in arrays.items():
            dim = blocks[k].dim
            prefix = key if array_counts[dim] > 1 else ""
            for tag, rows in group_rows(values.ravel()):
                if tag > 0 or (tag == 0 and key != "gmsh:physical" and dim in tagged_dims):
                    groups.append(Group((names or {}).get((dim, tag), f"{prefix}#{tag}"), k, rows))
    return groups


def group_rows(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct integer of the (n,) `values`, and its indices."""
    order = np.argsort(values, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
        if len(rows):
            yield int(values[rows[0]]), rows


def _is_tag_array(key: str, arrays: dict[int, np.ndarray]) -> bool:
    """Distinguish group tags from fields, metadata and arrays that number the cells."""
    if key.startswith(("gmsh:", "skfem:", "vtk")):
        return key == "gmsh:physical"
    if any(a.dtype.kind not in "iu" or a.size != len(a) for a in arrays.values()):
        return False
    values = np.sort(np.concatenate(list(arrays.values()), axis=None))
    return len(values) < _MIN_NUMBERED_CELL_COUNT or bool((values[1:] == values[:-1]).any())


def _decode_skfem_groups(blocks: list[Block]) -> Iterator[Group]:
    """Decode scikit-fem's arrays: bit i marks local facet or edge i of a cell."""
    for k, block in enumerate(blocks):
        for key, values in block.arrays.items():
            kind, name = key[: len("skfem:s:")], key[len("skfem:s:") :]
            if kind == "skfem:s:":
                yield Group(name, k, np.flatnonzero(values))
            elif kind in ("skfem:b:", "skfem:p:"):
                if block.type not in MESH_CLASSES:
                    raise MeshReadError(
                        f"the array {key!r} cannot be decoded on {block.type} cells. Save the "
                        "mesh as tetrahedra"
                    )
                refdom, order = (
                    MESH_CLASSES[block.type].elem.refdom,
                    get_skfem_node_order(block.type),
                )
                for bit, side in enumerate(refdom.facets if kind == "skfem:b:" else refdom.edges):
                    rows = np.flatnonzero(values.astype(int) >> bit & 1)
                    yield Group(name, k, rows, tuple(order[side]))
