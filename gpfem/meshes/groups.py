"""Transfer of named subdomains, boundaries and paths to a refined or restricted mesh."""

from dataclasses import fields

import numpy as np
from numpy.typing import ArrayLike
from skfem import Mesh
from skfem.generic_utils import OrientedBoundary

from ..errors import SERIAL_ROUTE, EstimationError
from .topology import find_first_occurrences

_KNOWN_FIELDS = frozenset(
    {"doflocs", "t", "elem", "affine", "sort_t", "validate", "_boundaries", "_subdomains", "_paths"}
)


def check_attributes(mesh: Mesh) -> None:
    """Refuse a mesh that sets an unknown field, whose indices a new mesh would invalidate."""
    if mesh._dist is not None:
        raise EstimationError(
            f"This needs refinement, which a distributed mesh does not support. {SERIAL_ROUTE}"
        )
    for field in fields(mesh):
        if field.name not in _KNOWN_FIELDS and getattr(mesh, field.name) is not field.default:
            raise EstimationError(
                f"gpfem cannot transfer the attribute {field.name!r} of this "
                f"{type(mesh).__name__} to another mesh. Pass a mesh without it; named "
                "boundaries, subdomains and paths are transferred."
            )


def build_mask(selection: ArrayLike, count: int, name: str) -> np.ndarray:
    """Return the (count,) mask of `selection`, indices or a mask; errors call it `name`."""
    mask = np.zeros(count, dtype=bool)
    try:
        mask[np.asarray(selection) if np.size(selection) else []] = True
    except IndexError as error:
        raise ValueError(
            f"{name} must be integers below {count}, or a mask of that length: {error}."
        ) from None
    return mask


def transfer_groups(old: Mesh, new: Mesh, parents: np.ndarray, corners: np.ndarray) -> Mesh:
    """Return `new` with the groups of `old`; see `Refinement` for `parents` and `corners`."""
    if old.subdomains is not None:
        new = new.with_subdomains(
            {
                name: np.flatnonzero(build_mask(group, old.nelements, name)[parents]).astype(
                    np.int32
                )
                for name, group in old.subdomains.items()
            }
        )
    if old.boundaries is not None:
        new = new.with_boundaries(
            {
                name: _refine_boundary(old, new, parents, corners, group)
                for name, group in old.boundaries.items()
            }
        )
    if old.paths is not None:
        new = new.with_paths(
            {
                name: _refine_path(old, new, parents, corners, group)
                for name, group in old.paths.items()
            }
        )
    return new


def restrict_boundaries(mesh: Mesh, part: Mesh, cells: np.ndarray) -> dict[str, np.ndarray]:
    """Return the boundaries of `mesh` as facets of `part`, its restriction to `cells`."""
    sources = np.empty(part.nfacets, dtype=np.intp)
    sources[part.t2f] = mesh.t2f[:, cells]
    swapped = np.asarray(cells)[part.f2t[0]] != mesh.f2t[0, sources]
    boundaries = {}
    for name, group in mesh.boundaries.items():
        member, flipped = _expand_group(group, mesh.nfacets, "A boundary")
        facets = np.flatnonzero(member[sources])
        orientation = (flipped[sources] ^ swapped) & (part.f2t[1] >= 0)
        boundaries[name] = _orient_like(group, facets, orientation[facets])
    return boundaries


def _expand_group(group: np.ndarray, count: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the (count,) masks of the members of `group`, and of its reversed members."""
    flipped = np.zeros(count, dtype=bool)
    member = build_mask(group, count, name)
    if isinstance(group, OrientedBoundary):
        flipped[np.asarray(group, dtype=int)] = group.ori
    return member, flipped


def _orient_like(group: np.ndarray, indices: np.ndarray, orientation: np.ndarray) -> np.ndarray:
    """Return the sorted `indices`, with their `orientation` unless `group` can do without."""
    order = np.argsort(indices)
    indices = indices[order].astype(np.int32)
    # A plain group has an implicit orientation, from the numbering, which may have changed.
    if isinstance(group, OrientedBoundary) or orientation.any():
        return OrientedBoundary(indices, orientation[order])
    return indices


def _refine_boundary(
    old: Mesh, new: Mesh, parents: np.ndarray, corners: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """Return the new facets that make up the old facets `group`, with the same normals."""
    refdom = old.refdom
    member, flipped = _expand_group(group, old.nfacets, "A boundary")
    cells = np.flatnonzero(build_mask(old.f2t[0, member], old.nelements, "cells")[parents])
    # Reference coordinates are dyadic fractions, so lying on a side is an exact test.
    offsets = (refdom.normals @ refdom.p).max(axis=1)
    on_side = np.tensordot(refdom.normals, corners[:, :, cells], 1) == offsets[:, None, None]
    old_side, side, column = np.nonzero(on_side[:, refdom.facets].all(axis=2))
    cells = cells[column]
    sources, facets = old.t2f[old_side, parents[cells]], new.t2f[side, cells]
    orientation = flipped[sources] ^ (new.f2t[0, facets] != cells)
    keep = member[sources] & (old.f2t[0, sources] == parents[cells])
    return _orient_like(group, facets[keep], orientation[keep])


def _refine_path(
    old: Mesh, new: Mesh, parents: np.ndarray, corners: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """Return the new edges that make up the old edges `group`, with the same tangents."""
    local = np.array(old.refdom.edges)
    member, flipped = _expand_group(group, old.nedges, "A path")
    owners = find_first_occurrences(old.t2e.ravel(), old.nedges)[member] % old.nelements
    cells = np.flatnonzero(build_mask(owners, old.nelements, "cells")[parents])
    start, end = old.refdom.p[:, local.T, None, None].swapaxes(0, 1)
    offset, direction = corners[:, None, :, cells] - start, end - start
    # (old edge, vertex, cell): the position along the edge, exact for dyadic fractions.
    position = (offset * direction).sum(axis=0) / (direction**2).sum(axis=0)
    on_edge = (offset == position * direction).all(axis=0)
    old_edge, edge, column = np.nonzero(on_edge[:, local].all(axis=2))
    cells = cells[column]
    sources, edges = old.t2e[old_edge, parents[cells]], new.t2e[edge, cells]
    first, second = local[edge].T
    # A tangent points from the lower vertex number to the higher one.
    orientation = (
        flipped[sources]
        ^ (old.t[local[old_edge, 0], parents[cells]] != old.edges[0, sources])
        ^ (position[old_edge, first, column] > position[old_edge, second, column])
        ^ (new.t[first, cells] != new.edges[0, edges])
    )
    keep = np.flatnonzero(member[sources])
    keep = keep[np.unique(edges[keep], return_index=True)[1]]
    return _orient_like(group, edges[keep], orientation[keep])
