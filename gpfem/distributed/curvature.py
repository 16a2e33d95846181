"""Detect a boundary or an interface that may stand for a curved one.

Reconstructing a curve needs all of it, so a distributed mesh with one is refused. This test is
local, and flags every angle that `meshes.curved` may take for part of a curve.
"""

import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from ..fem.space import Space
from ..meshes.curved.boundary import find_surface_facets, reconstruct_boundary
from ..meshes.curved.curves import COARSE_ARC_ANGLE
from ..meshes.curved.models import (
    compute_angles,
    compute_flat_angles,
    estimate_coordinate_error,
    normalize_vectors,
)
from ..meshes.curved.surfaces import COARSE_DIHEDRAL_ANGLE
from ..meshes.groups import build_mask
from ..meshes.topology import ensure_topology
from .meshes import copy_mesh
from .partition import get_mesh_partition

_SLIGHT_BEND, _INNER_CORNER = 1, 2  # the classes of vertices; 0 is any other
_MIN_BENDS = 3  # of an inferred interface; `meshes.curved` reconstructs none from fewer
_MIN_CURVED_FRACTION = 0.15  # of a rank's cells at an interface; a staircase has fewer smooth runs


def check_boundaries(space: Space) -> None:
    """Refuse a slight bend of the boundary, of a named one, or between subdomains."""
    mesh, subdomains = space.mesh, (space.mesh.subdomains or {}).items()
    masks = np.array([build_mask(cells, mesh.nelements, name) for name, cells in subdomains], bool)
    is_named = np.zeros(mesh.nfacets, bool)
    for facets in (mesh.boundaries or {}).values():
        is_named[np.asarray(facets, int)] = True
    labels = np.packbits(masks.reshape(-1, mesh.nelements), axis=0)
    _refuse_vertices(space, _classify_vertices(space, labels, is_named) == _SLIGHT_BEND)


def check_material_interfaces(space: Space, materials: np.ndarray) -> None:
    """Refuse a curve between `materials`, (cells,), that were inferred from the matrix.

    A coefficient that varies smoothly gives a staircase of facets instead, which has corners.
    """
    mesh, partition = copy_mesh(space.mesh), space.partition
    classes = _classify_vertices(space, materials[None], np.zeros(mesh.nfacets, bool))
    is_bent = classes == _SLIGHT_BEND
    if partition.vertices.compute_sum(is_bent) < _MIN_BENDS:
        return
    is_staircase = partition.reduce_any((classes == _INNER_CORNER).any())
    if is_staircase and is_bent.any():
        boundary, facets = (
            reconstruct_boundary(mesh, {}, materials),
            find_surface_facets(mesh, materials),
        )
        vertices = mesh.facets[:, facets[mesh.f2t[1, facets] >= 0]]
        cell_count = np.isin(mesh.t, vertices).any(axis=0).sum()
        is_bent &= bool(
            boundary and len(boundary.interface_cells) > _MIN_CURVED_FRACTION * cell_count
        )
    _refuse_vertices(space, is_bent)


def _refuse_vertices(space: Space, is_bent: np.ndarray) -> None:
    with get_mesh_partition(space).communicator.share_errors():
        if is_bent.any():
            location = ", ".join(f"{x:.6g}" for x in space.mesh.p[:, np.argmax(is_bent)])
            raise EstimationError(
                f"The boundary or an interface bends slightly at ({location}), so it may be "
                "curved, and on a distributed mesh the error of its straight facets is not "
                "estimated. Solve on the serial mesh, or pass geometry='mesh' if the straight "
                "cells are the domain."
            )


def _classify_vertices(space: Space, labels: np.ndarray, is_named: np.ndarray) -> np.ndarray:
    """The surface is the boundary, the facets that are named, and those between `labels`."""
    mask, data = np.zeros(space.size, bool), (labels, is_named[space.mesh.t2f])
    return space.partition.evaluate_at_vertices(_classify_on_serial_mesh, space.scalar, mask, *data)


def _classify_on_serial_mesh(
    space: Space, _: np.ndarray, labels: np.ndarray, is_named: np.ndarray
) -> np.ndarray:
    """`labels` has shape (k, cells), and `is_named` (sides, cells)."""
    mesh = ensure_topology(space.mesh)
    (first, second), is_surface = mesh.f2t, mesh.f2t[1] < 0
    is_surface[mesh.t2f[is_named]] = True
    for row in labels:
        is_surface |= row[first] != row[second]
    facets = np.flatnonzero(is_surface)
    vertices, is_inner = mesh.facets[:, facets], second[facets] >= 0
    indices = np.tile(np.arange(len(facets)), len(vertices)), vertices.ravel()
    incidence = sp.csr_matrix((np.ones(vertices.size), indices), (len(facets), mesh.nvertices))
    a, b = sp.triu(incidence @ incidence.T == mesh.dim() - 1, 1).nonzero()
    # Facets a and b meet at a vertex in 2D, and at an edge in 3D.
    ridges = incidence[a].multiply(incidence[b]).nonzero()[1].reshape(-1, mesh.dim() - 1).T
    origins, centres = mesh.p[:, ridges[0]], mesh.p[:, vertices].mean(axis=1)
    axes = normalize_vectors(mesh.p[:, ridges[-1]] - origins)
    offsets = np.array([origins - centres[:, a], centres[:, b] - origins])
    offsets -= axes * np.sum(axes * offsets, axis=1, keepdims=True)
    angles = compute_angles(*map(normalize_vectors, offsets))
    lengths = np.linalg.norm(offsets, axis=1).min(axis=0)
    error = estimate_coordinate_error(mesh.p[:, np.unique(vertices)])
    is_bent = (angles > compute_flat_angles(lengths, error)) & (is_inner[a] == is_inner[b])
    is_slight = angles < (COARSE_ARC_ANGLE if mesh.dim() == 2 else COARSE_DIHEDRAL_ANGLE)
    classes = np.zeros(mesh.nvertices, int)
    classes[ridges[:, is_bent & is_inner[a] & ~is_slight]] = _INNER_CORNER
    classes[ridges[:, is_bent & is_slight]] = _SLIGHT_BEND
    return classes
