"""The cells of a file as one scikit-fem mesh."""

from dataclasses import dataclass

import numpy as np
import skfem
from skfem import Mesh

from ..topology import (
    compute_sort_keys,
    ensure_topology,
    find_first_occurrences,
    rank_keys,
    sort_columns,
)
from .cell_types import MESH_CLASSES, get_skfem_node_order
from .contents import Block, Contents, MeshReadError
from .convert_cells import (
    compute_centre_weights,
    split_polyhedra,
    split_quadrilaterals,
)

_COMPLETE_TYPES = {"quad8": "quad9", "hexahedron20": "hexahedron27"}
_POLYHEDRA = {"tetra", "pyramid", "wedge", "hexahedron"}
# Fraction of the largest extent: an axis that varies less has only rounding errors.
_FLAT_RTOL = 1e-8
# The sum of eight random vertex weights below this bound fits a 64-bit integer.
_MAX_HASH_WEIGHT = 2**59


@dataclass(frozen=True)
class LoadedCells:
    """A mesh without groups, and how its numbering follows from the file's.

    Attributes
    ----------
    mesh : skfem.Mesh
    vertex_of : (npoints,) array
        The vertex that each of the file's points became, or ``mesh.nvertices``.
    cell_of : dict of (pieces, nrows) arrays
        For each block of the highest dimension, the cells that its rows became.
    corners : (nvertices_per_cell, ncells) array
        The file's points at the corners of each cell, with the file's orientation.
    node_sources : (nnodes,) array
        The point at each column of ``mesh.doflocs``, counting those of `append_centres`.
    serendipity : list of pairs of arrays
        The nodes of each block that lacks its centres, and their weights at these.
    """

    mesh: Mesh
    vertex_of: np.ndarray
    cell_of: dict[int, np.ndarray]
    corners: np.ndarray
    node_sources: np.ndarray
    serendipity: list[tuple[np.ndarray, np.ndarray]]


def append_centres(
    values: np.ndarray, serendipity: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Extend (npoints, ...) `values` to the face and cell centres of serendipity cells."""
    centres = [np.tensordot(weights, values[t], 1) for t, weights in serendipity]
    return np.concatenate([values, *(part.reshape(-1, *values.shape[1:]) for part in centres)])


def build_mesh(contents: Contents) -> LoadedCells:
    """Make a mesh of all the cells of the highest dimension."""
    blocks = {k: block for k, block in enumerate(contents.blocks) if len(block.nodes)}
    dim = max((block.dim for block in blocks.values()), default=0)
    if dim == 0:
        raise MeshReadError("it has no cells. Generate the mesh before saving it")
    blocks = {k: block for k, block in blocks.items() if block.dim == dim}
    mesh_type = _select_cell_type({block.type for block in blocks.values()})
    p = _drop_constant_axes(contents.points, list(blocks.values()), dim)
    parts, cell_of, serendipity, count = [], {}, [], 0
    for k, block in blocks.items():
        t = block.nodes.T
        if mesh_type.startswith("hexahedron"):
            t = t[get_skfem_node_order(block.type)]
        if block.type in _COMPLETE_TYPES:
            weights = compute_centre_weights(MESH_CLASSES[_COMPLETE_TYPES[block.type]].elem, len(t))
            serendipity.append((t, weights))
            centres = p.shape[1] + np.arange(len(weights) * t.shape[1]).reshape(len(weights), -1)
            p, t = append_centres(p.T, serendipity[-1:]).T, np.vstack([t, centres])
        if block.type.startswith("quad") and mesh_type.startswith("triangle"):
            t = split_quadrilaterals(p, t)
        elif block.type != mesh_type == "tetra":
            t = split_polyhedra(block.type, t)
        parts.append(t)
        cell_of[k] = np.arange(count, count + t.shape[1]).reshape(-1, len(block.nodes))
        count += t.shape[1]
    t = np.empty((len(parts[0]), count), dtype=np.int32)
    np.concatenate(parts, axis=1, out=t, casting="unsafe")
    corner_count = MESH_CLASSES[mesh_type].elem.refdom.nnodes
    if _may_have_duplicates(t[:corner_count]):
        # MSH 2.2 lists a cell once for each of its groups.
        ranks, count = rank_keys(compute_sort_keys(t[:corner_count]))
        kept, numbers = np.unique(find_first_occurrences(ranks, count), return_inverse=True)
        t, cell_of = t[:, kept], {k: numbers[ranks[cells]] for k, cells in cell_of.items()}
    mesh, vertex_of, node_sources = _create_mesh(MESH_CLASSES[mesh_type], p, t)
    return LoadedCells(mesh, vertex_of, cell_of, t[:corner_count], node_sources, serendipity)


def _select_cell_type(types: set[str]) -> str:
    """Return the one cell type of scikit-fem that can represent all `types`."""
    complete = {_COMPLETE_TYPES.get(name, name) for name in types}
    if complete in ({"triangle", "quad"}, {"triangle6", "quad9"}):
        return max(complete)
    if complete <= _POLYHEDRA and complete != {"hexahedron"}:
        return "tetra"
    if len(complete) > 1 or not complete <= MESH_CLASSES.keys():
        raise MeshReadError(
            f"scikit-fem has no mesh of {' and '.join(sorted(types))} cells. Use cells of first "
            "order, or second-order triangles, quadrilaterals, tetrahedra or hexahedra of one type"
        )
    return complete.pop()


def _drop_constant_axes(points: np.ndarray, blocks: list[Block], dim: int) -> np.ndarray:
    """Return the (at least `dim`, npoints) coordinates that vary over `blocks`, in their order."""
    p, used = np.asarray(points, dtype=float).T, np.zeros(len(points), dtype=bool)
    for block in blocks:
        used[block.nodes] = True
    extent = np.ptp(p.compress(used, axis=1), axis=1)
    if not np.isfinite(extent).all():
        raise MeshReadError("some of its coordinates are not finite. Mesh it again")
    if len(p) < dim:
        raise MeshReadError(f"its cells have {dim} dimensions, but its points only {len(p)}")
    count = max(dim, np.count_nonzero(extent > _FLAT_RTOL * extent.max()))
    return p[np.sort(np.argsort(-extent, kind="stable")[:count])]


def _may_have_duplicates(t: np.ndarray) -> bool:
    """Rule out duplicate cells quickly: sums of random vertex weights almost never agree."""
    weights = np.random.default_rng(0).integers(_MAX_HASH_WEIGHT, size=t.max() + 1)
    sums = np.sort(sum(weights.take(row) for row in t))
    return bool((sums[1:] == sums[:-1]).any())


def _create_mesh(
    mesh_class: type[Mesh], p: np.ndarray, t: np.ndarray
) -> tuple[Mesh, np.ndarray, np.ndarray]:
    """Return the mesh without unused points, its `vertex_of` and its `node_sources`."""
    if mesh_class is skfem.MeshTri2:
        # Triangles with several DOFs on an edge are continuous only if the vertices ascend.
        order = np.argsort(t[:3], axis=0)
        opposite = np.take_along_axis(t[[4, 5, 3]], order, axis=0)
        t = np.vstack([np.take_along_axis(t, order, axis=0), opposite[[2, 0, 1]]])
    corners = t[: mesh_class.elem.refdom.nnodes]
    used = np.zeros(p.shape[1], dtype=bool)
    used[corners] = True
    sources = np.flatnonzero(used)
    vertex_of = np.where(used, np.cumsum(used) - 1, len(sources)).astype(np.int32)
    vertices = vertex_of.take(corners)
    # scikit-fem's own sort is slower, and repeats in each copy; `attach_groups` restores sort_t.
    vertices = np.array(sort_columns(vertices)) if mesh_class.sort_t else vertices
    mesh = mesh_class(p.take(sources, axis=1), vertices, sort_t=False)
    if len(t) > len(corners):
        sources = np.empty(ensure_topology(mesh).dofs.N, dtype=np.intp)
        sources[mesh.dofs.element_dofs] = t
        mesh.doflocs = p.take(sources, axis=1)
    return mesh, vertex_of, sources
