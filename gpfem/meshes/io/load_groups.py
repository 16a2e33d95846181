"""The groups of a file as the subdomains, boundaries and paths of its mesh."""

from collections import defaultdict

import numpy as np
from skfem import Mesh
from skfem.generic_utils import OrientedBoundary
from skfem.refdom import RefTet

from ..topology import ensure_facets, ensure_topology, find_entities
from .contents import Contents, Group, MeshReadError
from .convert_cells import triangulate_faces
from .load_cells import LoadedCells

type _Members = list[tuple[Group, np.ndarray]]  # each group with its (k, n) vertices


def attach_groups(contents: Contents, loaded: LoadedCells) -> Mesh:
    """Return the mesh with its subdomains, boundaries and paths."""
    mesh = ensure_facets(loaded.mesh)
    cells = defaultdict(list)
    facets: _Members = []
    edges: _Members = []
    for group in (group for group in contents.groups if len(group.rows)):
        block = contents.blocks[group.block]
        if group.side is None and block.dim == mesh.dim():
            cells[group.name].append(loaded.cell_of[group.block][:, group.rows].ravel())
            continue
        corners = block.corners[group.rows]
        vertices = loaded.vertex_of[corners if group.side is None else corners[:, group.side]].T
        dim = min(len(vertices) - 1, 2)
        if dim == mesh.dim() - 1:
            parts = triangulate_faces(vertices) if mesh.refdom is RefTet else [vertices]
            facets += [(group, part) for part in parts]
        elif dim == 1:
            edges.append((group, vertices))
    subdomains = {
        name: np.flatnonzero(np.bincount(np.concatenate(parts))).astype(np.int32)
        for name, parts in cells.items()
    }
    boundaries = _find_boundaries(loaded, facets)
    for name, nodes in contents.node_sets.items():
        if name not in boundaries:
            boundaries[name] = _find_covered_facets(
                mesh, loaded.vertex_of[nodes], subdomains.get(name)
            )
    paths = _find_paths(contents, mesh, edges) if edges else {}
    if boundaries := {name: facets for name, facets in boundaries.items() if len(facets)}:
        mesh = mesh.with_boundaries(boundaries)
    if subdomains:
        mesh = mesh.with_subdomains(subdomains)
    if paths:
        mesh = mesh.with_paths(paths)
    mesh.sort_t = type(mesh).sort_t
    return mesh


def _find_covered_facets(
    mesh: Mesh, vertices: np.ndarray, subdomain: np.ndarray | None
) -> np.ndarray:
    """Return the boundary facets within a node set, or none if the set is a region."""
    member = np.zeros(mesh.nvertices + 1, dtype=bool)
    member[vertices] = True
    exterior = mesh.boundary_facets()
    covered = member[mesh.t].all(axis=0)
    # A set of boundary nodes covers a cell in a corner, but none that has an interior vertex.
    is_region = covered.any() and (
        covered.all()
        or (subdomain is not None and covered[subdomain].all())
        or not np.isin(mesh.t[:, covered], mesh.facets[:, exterior]).all()
    )
    return exterior[member[mesh.facets[:, exterior]].all(axis=0) & (not is_region)]


def _find_boundaries(loaded: LoadedCells, members: _Members) -> dict[str, np.ndarray]:
    mesh, parts = loaded.mesh, defaultdict(list)
    matches = find_entities(mesh.facets, [vertices for _, vertices in members])
    for (group, vertices), facets in zip(members, matches, strict=True):
        if (facets < 0).any():
            raise MeshReadError(
                f"{(facets < 0).sum()} facets of the group '{group.name}' are not sides of any "
                "cell. Save the cells beside them (in Gmsh, give those a physical group), embed "
                "the group in the domain, or remove it"
            )
        flipped = interior = mesh.f2t[1, facets] >= 0
        if group.block in loaded.cell_of:  # faces of cells, whose normals point out of these
            owners = loaded.cell_of[group.block][:, group.rows]
            flipped = interior & (owners != mesh.f2t[0, facets]).all(axis=0)
        elif interior.any():
            flipped = interior & _is_normal_inward(loaded, facets, vertices)
        keep = ~(interior & group.exterior_only)
        parts[group.name].append((facets[keep], flipped[keep]))
    boundaries = {name: _join_parts(same_name) for name, same_name in parts.items()}
    return {
        name: group if (mesh.f2t[1, group] >= 0).any() else np.asarray(group)
        for name, group in boundaries.items()
    }


def _is_normal_inward(loaded: LoadedCells, facets: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Return whether the file's normal points into each facet's first cell.

    It points to the right of a line, seen from a surface's normal, or follows the right-hand rule.
    """
    mesh, cells = loaded.mesh, loaded.mesh.f2t[0, facets]
    x, corners = mesh.p[:, vertices], mesh.p[:, loaded.vertex_of[loaded.corners[:, cells]]]
    outward = x.mean(axis=1) - corners.mean(axis=1)
    frame = np.concatenate([outward[:, None], x[:, 1 : mesh.dim()] - x[:, :1]], axis=1)
    if mesh.gdim() > mesh.dim():
        tangents = corners[:, 1 : 1 + mesh.dim()] - corners[:, :1]
        frame = np.einsum("din,djn->ijn", tangents, frame)
    return np.linalg.det(frame.T) < 0


def _find_paths(contents: Contents, mesh: Mesh, members: _Members) -> dict[str, np.ndarray]:
    """Return the paths, whose tangents follow the file's lines."""
    parts, detached = defaultdict(list), set()
    matches = find_entities(ensure_topology(mesh).edges, [vertices for _, vertices in members])
    for (group, vertices), edges in zip(members, matches, strict=True):
        if (edges < 0).any():
            detached.add(group.name)
        # An edge that is given as the side of a cell has no direction.
        is_line = contents.blocks[group.block].dim == 1
        parts[group.name].append((edges, (vertices[0] > vertices[1]) & is_line))
    contents.warnings.extend(
        f"the group '{name}' has lines that are not edges of any cell, so it is not in mesh.paths. "
        "Embed it in the volume"
        for name in sorted(detached)
    )
    paths = {name: _join_parts(parts[name]) for name in parts if name not in detached}
    return {name: path if path.ori.any() else np.asarray(path) for name, path in paths.items()}


def _join_parts(parts: list[tuple[np.ndarray, np.ndarray]]) -> OrientedBoundary:
    """Join pairs of indices and orientations, without duplicates."""
    indices, flipped = map(np.concatenate, zip(*parts, strict=True))
    indices, first = np.unique(indices, return_index=True)
    return OrientedBoundary(indices.astype(np.int32), flipped[first])
