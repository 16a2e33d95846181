"""The named subdomains and boundaries of a space's mesh."""

from collections.abc import Sequence

import numpy as np

from ..meshes.topology import ensure_topology
from .space import Space


def get_region_cells(space: Space, names: str | Sequence[str] | None) -> np.ndarray:
    """The cells of one or several subdomains; with None, all."""
    if names is None:
        return np.arange(space.mesh.nelements)
    return _collect_members(space, space.mesh.subdomains, names, "subdomain")


def get_region_facets(
    space: Space, names: str | Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """A side and a cell for each facet of one or several boundaries; with None, the whole one."""
    if names is None:
        return space.boundary
    mesh, facets = (
        ensure_topology(space.mesh),
        _collect_members(space, space.mesh.boundaries, names, "boundary"),
    )
    cells = mesh.f2t[0, facets]
    return np.argmax(mesh.t2f[:, cells] == facets, axis=0), cells


def get_region_nodes(space: Space, name: str | None) -> np.ndarray:
    """The nodes of the subdomain or boundary of that name; with None, all."""
    if name in (space.mesh.boundaries or {}):
        return np.unique(space.get_facet_nodes(*get_region_facets(space, name)))
    return np.unique(space.cells[:, get_region_cells(space, name)])


def _collect_members(
    space: Space, groups: dict | None, names: str | Sequence[str] | None, kind: str
) -> np.ndarray:
    groups, listed = groups or {}, [*names] if isinstance(names, list | tuple) else [names]
    min_size = 0 if space.partition.is_distributed else 1  # the members may be on other ranks
    for name in listed or [None]:
        if not isinstance(name, str) or name not in groups or len(groups[name]) < min_size:
            raise ValueError(
                f"The mesh has no {kind} named {name!r}, or it is empty; it has {list(groups)}. "
                "Name one with mesh.with_subdomains or mesh.with_boundaries."
            )
    return np.unique(np.concatenate([groups[name] for name in listed]))
