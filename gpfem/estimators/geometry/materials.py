"""Find the curved interfaces of a mesh that has no subdomains, from the stiffness of its cells."""

import numpy as np

from ...fem.curved import CurvedDomain, reconstruct_domain
from ...fem.types import GeometrySpec
from ...meshes.curved.boundary import find_surface_facets
from ..p_enrichment.estimate import PEnrichmentEstimate

_LEVEL_RTOL = 0.02  # cells whose stiffness differs by less may be of one material
_MIN_CONTRAST = 1.2  # between materials; the interface of closer ones barely moves the solution
_MAX_LEVELS = 12  # more of them are a coefficient that varies smoothly
_MIN_CURVED_FRACTION = 0.3  # of the interface's facets; a staircase has far fewer smooth runs


def find_interface_domain(
    estimate: PEnrichmentEstimate, geometry: GeometrySpec | CurvedDomain
) -> CurvedDomain | None:
    """The domain with the curved interfaces that only the operator shows; None if it has none."""
    mesh = estimate.field.trial.mesh
    is_fixed = isinstance(geometry, CurvedDomain) or geometry == "mesh"
    if is_fixed or mesh.subdomains or mesh.dim() == 1 or mesh.gdim() > mesh.dim():
        return None
    if (regions := label_materials(estimate)) is None:
        return None
    facets = find_surface_facets(mesh, regions)
    facets = facets[mesh.f2t[1, facets] >= 0]
    if not len(facets) or (domain := reconstruct_domain(mesh, geometry, regions)) is None:
        return None
    displacement, cells = domain.get_displacement(), mesh.f2t[0, facets]
    nodes = displacement.shapes.on_facets[np.argmax(mesh.t2f[:, cells] == facets, axis=0)].T
    is_moved = displacement.nodes[:, nodes, cells].any(axis=(0, 1))
    return domain if is_moved.mean() >= _MIN_CURVED_FRACTION else None


def label_materials(estimate: PEnrichmentEstimate) -> np.ndarray | None:
    """A label for each of the user's cells; None unless the stiffness has a few distinct levels."""
    mesh, partition = estimate.field.trial.mesh, estimate.field.trial.partition
    largest, least = partition.reduce_max(estimate.stiffness.max()), estimate.stiffness.min()
    if largest < _MIN_CONTRAST * partition.reduce_min(least):
        return None
    stiffness = np.zeros(mesh.nelements)
    np.maximum.at(stiffness, estimate.field.refinement.parents, estimate.stiffness)
    keys = np.rint(np.log(stiffness / partition.reduce_min(stiffness.min())) / _LEVEL_RTOL)
    keys = keys.astype(int)
    max_key = partition.reduce_max(keys.max())
    # Next to an interface, the stiffer cells take any value between the two materials'. So a
    # material is a value that all cells around some inner vertex share.
    low, high = np.full(mesh.nvertices, max_key), np.zeros(mesh.nvertices, int)
    np.minimum.at(low, mesh.t.ravel(), np.tile(keys, len(mesh.t)))
    np.maximum.at(high, mesh.t.ravel(), np.tile(keys, len(mesh.t)))
    is_inner = ~estimate.field.trial.on_boundary[: len(low)]
    low, high = -partition.vertices.max_shared(-low), partition.vertices.max_shared(high)
    levels = np.append(low[(low == high) & is_inner], [0, max_key])
    levels = np.flatnonzero(partition.reduce_sum(np.bincount(levels)))
    gaps = np.diff(levels, prepend=-np.inf) * _LEVEL_RTOL
    if len(levels) > _MAX_LEVELS or not (gaps[1:] > np.log(_MIN_CONTRAST)).any():
        return None
    return np.searchsorted(levels[:-1], keys)
