"""Refinement that keeps named boundaries, subdomains, paths and curved geometry."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import skfem
from numpy.typing import ArrayLike
from skfem import Mesh
from skfem.refdom import RefHex, RefLine, RefQuad, RefTet, RefTri

from . import split
from .groups import build_mask, check_attributes, restrict_boundaries, transfer_groups
from .mapping import attach_mapping
from .partition import get_partition
from .split import Cells
from .topology import build_entities, ensure_topology, find_first_occurrences

_LINEAR_ELEMENTS = {
    RefLine: skfem.ElementLineP1(),
    RefTri: skfem.ElementTriP1(),
    RefQuad: skfem.ElementQuad1(),
    RefTet: skfem.ElementTetP1(),
    RefHex: skfem.ElementHex1(),
}


@dataclass(frozen=True, eq=False)
class Refinement:
    """A refined mesh, and where its cells lie in the old one. Old vertices keep their numbers.

    Attributes
    ----------
    mesh : skfem.Mesh
        The new mesh.
    parents : (ncells,) array
        The old cell that contains each new cell.
    corners : (dim, nvertices_per_cell, ncells) array
        The reference coordinates, in that old cell, of the vertices in ``mesh.t``.
    """

    mesh: Mesh
    parents: np.ndarray
    corners: np.ndarray

    @classmethod
    def identity(cls, mesh: Mesh) -> Refinement:
        """Return the refinement that changes nothing."""
        p = mesh.refdom.p
        corners = np.broadcast_to(p[..., None], (*p.shape, mesh.nelements))
        return cls(mesh, np.arange(mesh.nelements), corners)

    def then(self, other: Refinement) -> Refinement:
        """Return this refinement followed by `other`, which refines ``self.mesh``."""
        if not self.is_moved.any():
            return Refinement(other.mesh, self.parents[other.parents], other.corners)
        corners, moved = self.corners.take(other.parents, 2), np.flatnonzero(other.is_moved)
        weights = _evaluate_shapes(_LINEAR_ELEMENTS[self.mesh.refdom], other.corners[..., moved])
        corners[..., moved] = np.einsum("dkn,kvn->dvn", corners[..., moved], weights)
        return Refinement(other.mesh, self.parents[other.parents], corners)

    @cached_property
    def is_moved(self) -> np.ndarray:
        """A mask of the cells that are cut, or list their vertices in another order than before."""
        return (self.corners != self.mesh.refdom.p[..., None]).any(axis=(0, 1))


def refine(mesh: Mesh, cells: ArrayLike | None = None) -> Refinement:
    """Halve every edge of `cells`, and as many others as conformity and shape need.

    Parameters
    ----------
    mesh : skfem.Mesh
        Lines, triangles, quadrilaterals, tetrahedra or hexahedra, of first or second order, or
        periodic.
    cells : (n,) array of indices or (ncells,) mask, optional
        Simplices only. By default all cells are refined.
    """
    whole = _get_whole_cells(mesh)
    if cells is None:
        return _build_refinement(mesh, _subdivide_uniformly(mesh, whole).number_vertices())
    if not split.is_simplex(mesh.refdom):
        raise NotImplementedError(
            f"A {type(mesh).__name__} cannot be refined locally without hanging nodes. Refine it "
            "uniformly, or use triangles or tetrahedra (mesh.to_meshtri(), mesh.to_meshtet())."
        )
    priority = _prioritize_edges(mesh, build_mask(cells, mesh.nelements, "cells"))
    # Four similar triangles keep their angles. Tetrahedra must all cut their faces in one way.
    similar = priority.all(axis=0) & (mesh.refdom is RefTri)
    parts = [
        _subdivide_uniformly(mesh, whole[similar]),
        split.bisect_cells(whole[~similar], priority[:, ~similar]),
    ]
    return _build_refinement(mesh, split.join_cells(parts).number_vertices())


def grade(mesh: Mesh, vertices: ArrayLike, levels: int) -> Refinement:
    """Grade geometrically: `levels` times, halve each edge with exactly one end in `vertices`.

    Only cells that contain one of the vertices change. A line of marked vertices gives cells that
    are thin across it. A hexahedron whose marks admit no conforming pattern keeps only one.

    Graded quadrilaterals and hexahedra have slanted edges in their parent's reference cell. Unless
    the parent is affine, `corners` is then exact at the new mesh's nodes but not between them.

    Parameters
    ----------
    mesh : skfem.Mesh
    vertices : (n,) array of indices or (nvertices,) mask
    levels : int
    """
    cells, finished = _get_whole_cells(mesh), []
    # New vertices all read the last entry, which is never marked.
    marked = np.append(build_mask(vertices, mesh.nvertices, "vertices"), False)
    if mesh.refdom is RefHex:
        _unmark_vertices(mesh, marked)
    for _ in range(levels):
        marks = marked.take(cells.t, mode="clip")
        touched = marks.any(axis=0) & ~marks.all(axis=0)
        if not touched.any():
            break
        finished.append(cells[~touched])
        cells = _grade_once(cells[touched], marks[:, touched]).number_vertices()
    return (
        _build_refinement(mesh, split.join_cells([*finished, cells]))
        if get_partition(mesh).reduce_any(finished)
        else Refinement.identity(mesh)
    )


def refine_by_pattern(mesh: Mesh) -> Refinement:
    """Refine uniformly, cutting every cell by the same pattern whatever its shape."""
    return _build_refinement(
        mesh,
        split.subdivide_cells(
            _get_whole_cells(mesh), split.get_uniform_pattern(mesh.refdom)
        ).number_vertices(),
    )


def extract_submesh(mesh: Mesh, cells: np.ndarray) -> tuple[Mesh, np.ndarray]:
    """Return the mesh of `cells`, curved or periodic too, and the old numbers of its vertices."""
    check_attributes(mesh)
    part, vertices = ensure_topology(mesh).restrict(
        cells, return_mapping=True, skip_boundaries=True
    )
    # scikit-fem orients boundaries by coordinates, which fails on surfaces and periodic meshes.
    if mesh.boundaries is not None:
        part = part.with_boundaries(restrict_boundaries(mesh, ensure_topology(part), cells))
    return attach_mapping(ensure_topology(part)), vertices


def _get_vertex_positions(mesh: Mesh, cells: Cells) -> np.ndarray:
    """Return the (dim, nvertices_per_cell, ncells) vertices of whole cells."""
    # On a periodic mesh, each cell has its own copy of its vertices.
    nodes = cells.t if mesh.elem.nodal_dofs else mesh.dofs.element_dofs[:, cells.parents]
    return mesh.doflocs[:, nodes]


def _get_whole_cells(mesh: Mesh) -> Cells:
    if mesh.refdom not in _LINEAR_ELEMENTS:
        raise NotImplementedError(
            f"A {type(mesh).__name__} cannot be refined. Use tetrahedra: mesh.to_meshtet()."
        )
    identity = Refinement.identity(mesh)
    t = mesh.t.astype(np.int64)
    return Cells(mesh.refdom, int(mesh.nvertices), t, identity.parents, identity.corners)


def _subdivide_uniformly(mesh: Mesh, cells: Cells) -> Cells:
    if mesh.refdom is not RefTet:
        return split.subdivide_cells(cells, split.get_uniform_pattern(mesh.refdom))
    # The shortest inner diagonal keeps tetrahedra from flattening under repetition.
    x = _get_vertex_positions(mesh, cells)
    diagonals = 2 * (x[:, :1] + x[:, 1:]) - x.sum(axis=1, keepdims=True)
    shortest = np.linalg.norm(diagonals, axis=0).argmin(axis=0)
    return split.join_cells(
        split.subdivide_cells(cells[shortest == k], split.get_uniform_pattern(RefTet, k))
        for k in range(3)
    )


def _prioritize_edges(mesh: Mesh, marked: np.ndarray) -> np.ndarray:
    """Return `bisect_cells` priorities: a cell that halves any edge halves its longest first."""
    local, x = (
        split.get_local_edges(mesh.refdom),
        _get_vertex_positions(mesh, _get_whole_cells(mesh)),
    )
    edges, t2e = build_entities(mesh.t, local.tolist())
    lengths = np.empty(edges.shape[1])
    for (i, j), numbers in zip(local, t2e, strict=True):
        lengths[numbers] = np.linalg.norm(x[:, i] - x[:, j], axis=0)
    ranks = np.argsort(np.argsort(lengths, kind="stable"))[t2e]
    longest = ranks.max(axis=0)
    halved = np.zeros(len(lengths), dtype=bool)
    halved[ranks[:, marked]] = True
    partition, edge_ranks = get_partition(mesh), np.empty(len(lengths), int)
    edge_ranks[t2e] = ranks
    while True:
        halved[edge_ranks] = partition.edges.max_shared(halved[edge_ranks])
        pending = halved[ranks].any(axis=0) & ~halved[longest]
        if not partition.reduce_any(pending.any()):
            return np.where(halved[ranks], ranks + 1, 0)
        halved[longest[pending]] = True


def _grade_once(cells: Cells, marks: np.ndarray) -> Cells:
    if split.is_simplex(cells.refdom):
        # Ordering by the marked end makes anisotropic cells slant alike, so no angle tends to 180°.
        i, j = split.get_local_edges(cells.refdom).T
        inner, outer = np.where(marks[i], [cells.t[i], cells.t[j]], [cells.t[j], cells.t[i]])
        return split.bisect_cells(cells, (marks[i] != marks[j]) * (inner * cells.nvertices + outer))
    codes, patterns = split.encode_marks(marks), split.get_graded_patterns(cells.refdom)
    return split.join_cells(
        split.subdivide_cells(cells[codes == code], patterns[code]) for code in np.unique(codes)
    )


def _unmark_vertices(mesh: Mesh, marked: np.ndarray) -> None:
    """Unmark vertices until all hexahedra have a pattern, keeping those where marked edges meet."""
    adjacent = np.abs(RefHex.p.T[:, None] - RefHex.p.T).sum(axis=-1) == 1
    supported = list(split.get_graded_patterns(RefHex))
    t, partition = mesh.t, get_partition(mesh)
    while partition.reduce_any(
        (unsupported := ~np.isin(split.encode_marks(marked[t]), supported)).any()
    ):
        t_unsupported = t[:, unsupported]
        score = marked[t_unsupported] * (1 + adjacent.astype(int) @ marked[t_unsupported])
        marked[t_unsupported[np.arange(8)[:, None] != score.argmax(axis=0)]] = False
        marked[:-1] = ~partition.vertices.max_shared(~marked[:-1])


def _build_refinement(old: Mesh, cells: Cells) -> Refinement:
    """Make the mesh of `cells`, with the geometry and the groups of `old`."""
    t, corners = cells.t, cells.corners
    # Triangles with several DOFs on an edge are continuous only if the vertices ascend.
    if old.sort_t or (old.refdom is RefTri and (old.t[:-1] < old.t[1:]).all()):
        order = np.argsort(t, axis=0)
        t, corners = np.take_along_axis(t, order, 0), np.take_along_axis(corners, order[None], 1)
    check_attributes(old)
    mesh = type(old)(
        old.doflocs,
        np.ascontiguousarray(t),
        elem=old.elem,
        affine=old.affine,
        sort_t=False,
        validate=False,
    )
    mesh.doflocs = _compute_nodes(
        ensure_topology(old), Refinement(ensure_topology(mesh), cells.parents, corners)
    )
    mesh = transfer_groups(old, mesh, cells.parents, corners)
    mesh.sort_t, mesh.validate = old.sort_t, old.validate  # last, or each copy sorts again
    get_partition(old).attach_to_refinement(mesh, cells.parents, corners)
    return Refinement(attach_mapping(mesh), cells.parents, corners)


def _compute_nodes(old: Mesh, new: Refinement) -> np.ndarray:
    """Return the new mesh's (dim, nnodes) nodes, mapped from the old cells."""
    element, dofs = old.elem(), new.mesh.dofs
    kept = old.nvertices * element.nodal_dofs  # none, on a periodic mesh
    occurrences = find_first_occurrences(dofs.element_dofs.ravel(), dofs.N)[kept:]
    local, cell = np.divmod(occurrences, new.mesh.nelements)
    weights = _evaluate_shapes(_LINEAR_ELEMENTS[old.refdom], element.doflocs.T)[:, local]
    shapes = _evaluate_shapes(element, np.einsum("dkn,kn->dn", new.corners[:, :, cell], weights))
    x = old.doflocs[:, old.dofs.element_dofs[:, new.parents[cell]]]
    # Offsets from the nearest node keep flat sides exactly flat, for tests such as x[0] == 0.3.
    nearest = np.take_along_axis(x, shapes.argmax(axis=0)[None, None], axis=1)
    nodes = nearest[:, 0] + np.einsum("dkn,kn->dn", x - nearest, shapes)
    return np.ascontiguousarray(np.hstack([old.doflocs[:, :kept], nodes]))


def _evaluate_shapes(element: skfem.Element, points: np.ndarray) -> np.ndarray:
    """Return the (nshapes, ...) shape functions at (dim, ...) reference points."""
    return np.array([element.lbasis(points, k)[0] for k in range(len(element.doflocs))])
