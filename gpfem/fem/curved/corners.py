"""Tell the true corners of a domain from the vertices of a polygon that stands for a curve."""

import numpy as np
import skfem

from ...meshes.curved.boundary import find_surface_facets
from ...meshes.curved.models import FLAT_ANGLE, compute_angles, normalize_vectors
from ...meshes.geometry import Geometry
from ...meshes.topology import ensure_facets
from .domain import CurvedDomain

_SHARP_FRACTION = 0.5  # of the angle between facets; curving them removes nearly all of a false one
_MIN_CURVED_ANGLE = 0.05  # radians; second-order facets on a smooth surface meet at less


def find_sharp_vertices(mesh: skfem.Mesh, domain: CurvedDomain | None) -> np.ndarray:
    """A mask of the vertices on a corner or crease of the exact boundary or of an interface."""
    facets = find_surface_facets(ensure_facets(mesh))
    straight = _compute_normal_spread(mesh, Geometry.from_mesh(mesh), facets)
    if domain is None:
        return straight > FLAT_ANGLE
    curved = _compute_normal_spread(mesh, Geometry.from_mesh(domain.build_curved_mesh()), facets)
    if domain.mesh_degree > 1:
        return curved > _MIN_CURVED_ANGLE
    return (straight > FLAT_ANGLE) & (curved > _SHARP_FRACTION * straight)


def _compute_normal_spread(mesh: skfem.Mesh, geometry: Geometry, facets: np.ndarray) -> np.ndarray:
    """At each vertex, the largest angle between the normals of one and the other `facets`."""
    cells, refdom = mesh.f2t[0, facets], mesh.refdom
    sides = np.argmax(mesh.t2f[:, cells] == facets, axis=0)
    local = np.array(refdom.facets)[sides]
    cells, sides, local = cells.repeat(local.shape[1]), sides.repeat(local.shape[1]), local.ravel()
    # Just inside the cell, whose Jacobian may vanish at a vertex between two curved sides.
    X = (
        refdom.p[:, local]
        + FLAT_ANGLE * (refdom.p.mean(axis=1)[:, None] - refdom.p[:, local]) / 100
    )
    inverse = geometry[cells].compute_inverse_jacobians(X)
    normals = normalize_vectors(np.einsum("ni,ijn->jn", refdom.normals[sides], inverse))
    vertices, first = mesh.t[local, cells], np.zeros(mesh.nvertices, int)
    first[vertices] = np.arange(len(vertices))
    angles = compute_angles(normals, normals[:, first[vertices]])
    # The facets of an interface have no common orientation.
    is_interior = (mesh.f2t[1, facets] >= 0).repeat(len(refdom.facets[0]))
    angles = np.where(is_interior, np.minimum(angles, np.pi - angles), angles)
    spread = np.zeros(mesh.nvertices)
    np.maximum.at(spread, vertices, angles)
    return spread
