"""The exact shape of a mesh's boundary and interfaces, or of an embedded mesh itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import skfem
from skfem.refdom import Refdom

from ...errors import EstimationError
from ..geometry import PointFunction
from ..shapes import Shapes, compute_barycentric
from ..topology import ensure_facets
from .curves import reconstruct_curves
from .models import (
    COORDINATE_RTOL,
    FLAT_ANGLE,
    STRAIGHT,
    GivenProjection,
    Planes,
    Reconstruction,
    ShapeModel,
    compute_angles,
    estimate_coordinate_error,
    normalize_vectors,
)
from .polyhedron import Polyhedron
from .surfaces import reconstruct_surfaces

_MAX_SWEEPS = 30  # of alternating projections onto the surfaces that meet at a point
_AMBIGUOUS_ANGLE = np.radians(28)  # polygons of up to 12 sides are common as designed shapes
_SIDE_ATOL = 1e-12  # in reference coordinates, which are dyadic fractions of lattice points
# A given projection is far off if it moves all vertices by this fraction of their facets' size, or
# most of them by this fraction of the boundary's extent.
_MAX_FACET_OFFSET, _MAX_EXTENT_OFFSET = 0.5, 0.125


class Entities(NamedTuple):
    """Facets, edges or whole cells, each with its exact shape; all arrays are (n,).

    Attributes
    ----------
    cells, sides
        One cell that holds the entity, and a bit for each side of that cell that does.
    models, pieces
        The index of its model, and its piece of that.
    """

    cells: np.ndarray
    sides: np.ndarray
    models: np.ndarray
    pieces: np.ndarray


@dataclass(frozen=True, eq=False)
class ExactBoundary:
    """The `models` of the `entities` of a mesh.

    Attributes
    ----------
    crease_count
        The first models are curves on surfaces. They give the start of the projection only.
    interface_cells
        The cells that have a vertex on a curved interface.
    is_ambiguous
        Whether the facets are so few that they may well be meant as a polygon.
    """

    refdom: type[Refdom]
    models: list[ShapeModel]
    entities: Entities
    crease_count: int
    interface_cells: np.ndarray
    is_ambiguous: bool

    @property
    def is_exact(self) -> bool:
        """Whether every model is given or recognised, and none interpolated."""
        return all(model.alternative is None for model in self.models)

    def find_incidences(self, cells: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All pairs of a point and an entity that holds it, for points `X` (dim, n) in `cells`."""
        owners = self.entities.cells  # ascending
        first, last = (np.searchsorted(owners, cells, side) for side in ("left", "right"))
        points = np.repeat(np.arange(len(cells)), last - first)
        entities = np.arange(len(points)) + (last - np.cumsum(last - first))[points]
        sides = self.entities.sides[entities]
        is_on = encode_sides(self.refdom, X)[points] & sides == sides
        return points[is_on], entities[is_on]

    def get_plane_labels(self, entities: np.ndarray) -> np.ndarray:
        """The label of the flat face that each of the `entities` is part of, or -1."""
        labels, planes = np.full(len(entities), -1), self.models[-1]
        if isinstance(planes, Planes):
            is_flat = self.entities.models[entities] == len(self.models) - 1
            labels[is_flat] = planes.labels[self.entities.pieces[entities[is_flat]]]
        return labels

    def project_points(
        self, x: np.ndarray, points: np.ndarray, entities: np.ndarray, use_alternative: bool = False
    ) -> np.ndarray:
        """Move `x` (gdim, n) onto all its entities, given as pairs (`points`, `entities`)."""
        table = np.array([self.entities.models[entities], points, self.entities.pieces[entities]])
        keys = np.ravel_multi_index(tuple(table), table.max(axis=1) + 1)
        indices, points, pieces = table[:, np.unique(keys, return_index=True)[1]]
        x, tolerance = x.copy(), COORDINATE_RTOL * abs(x).max()
        for sweep in range(_MAX_SWEEPS):
            previous = x.copy()
            used, starts = np.unique(indices, return_index=True)
            for index, rows in zip(used, np.split(np.arange(len(points)), starts[1:]), strict=True):
                model = self.models[index]
                model = (use_alternative and model.alternative) or model
                steps = model.project_points(x[:, points[rows]], pieces[rows]) - x[:, points[rows]]
                moved, inverse = np.unique(points[rows], return_inverse=True)
                x[:, moved] += [np.bincount(inverse, s) / np.bincount(inverse) for s in steps]
            keep = (abs(x - previous).max(axis=0) > tolerance)[points]
            if sweep == 0:  # a point on one surface only has converged
                keep &= indices >= self.crease_count
                counts = np.bincount(points[keep], minlength=x.shape[1])
                totals = np.bincount(points[keep], indices[keep], x.shape[1])
                is_mixed = np.bincount(points, keep & (totals[points] != counts[points] * indices))
                keep &= is_mixed[points] > 0
            indices, points, pieces = indices[keep], points[keep], pieces[keep]
            if not keep.any():
                break
        return x


def encode_sides(refdom: type[Refdom], X: np.ndarray) -> np.ndarray:
    """For reference points `X` (dim, n), a bit for each side of the cell that they lie on."""
    is_on = abs(compute_barycentric(refdom, X)) < _SIDE_ATOL
    return (1 << np.arange(len(is_on))) @ is_on


def reconstruct_boundary(
    mesh: skfem.Mesh, projections: Mapping[str, PointFunction], regions: np.ndarray | None = None
) -> ExactBoundary | None:
    """The exact shape of `mesh`, with the user's `projections`; None if nothing is curved.

    `regions` (cells,) labels materials that the mesh has no subdomains for.
    """
    is_embedded = mesh.gdim() > mesh.dim()
    if mesh.gdim() == 1:
        return None
    surface = _Surface.from_mesh(ensure_facets(mesh), regions)
    if not len(surface.cells):
        return None
    points, nodes, sides = surface.points, surface.nodes, surface.node_sides
    error = estimate_coordinate_error(points)
    layers = []  # creases, then facets: the cells, the sides and the reconstruction
    if len(nodes) == 2:
        facets = reconstruct_curves(points, nodes, surface.is_interior, error)
        normals = normalize_vectors(np.diff(points[:, nodes], axis=1)[::-1, 0])
        normals[0] *= -1
        labels = np.arange(nodes.shape[1])
    else:
        polyhedron = Polyhedron(points, nodes, error)
        facets, edges = reconstruct_surfaces(polyhedron, surface.groups, surface.is_interior)
        normals = normalize_vectors(polyhedron.area_vectors)
        labels = polyhedron.faces * (surface.groups.max() + 1) + surface.groups
        halves, owners = polyhedron.edge_halves[0], polyhedron.edge_facets[0]
        edge_sides = (sides & np.roll(sides, -1, axis=0)).ravel()[halves]
        # Between the nodes of a second-order facet, only some lines are edges of the mesh.
        edges.indices[np.bitwise_count(edge_sides) < mesh.dim() - 1] = STRAIGHT
        layers.append((surface.cells[owners], edge_sides, edges))
    facet_sides = np.bitwise_and.reduce(sides)
    if is_embedded and projections:
        layers.append(_assign_rim_projections(mesh, projections))
    elif projections:
        _assign_projections(mesh, surface, facets, projections)
    if not (facets.models or any(layer[2].models for layer in layers)):
        return None

    is_reconstructed = np.array(
        [not isinstance(m, GivenProjection) for m in facets.models] + [False]
    )
    is_ambiguous = _is_ambiguous(surface, normals, is_reconstructed[facets.indices])
    interfaces = surface.facets[surface.is_interior & (facets.indices != STRAIGHT)]
    interface_cells = np.flatnonzero(np.isin(mesh.t, mesh.facets[:, interfaces]).any(axis=0))
    crease_count = len(layers[0][2].models) if len(nodes) > 2 else 0
    if len(nodes) > 2 or mesh.gdim() == 2:
        _assign_planes(points[:, nodes], normals, labels, facets)
    layers.append((surface.cells, facet_sides, facets))
    models: list[ShapeModel] = []
    tables = []
    for cells, layer_sides, (layer_models, indices, pieces) in layers:
        table = np.array([cells, layer_sides, indices + len(models), pieces])
        tables.append(table[:, indices != STRAIGHT])
        models += layer_models
    table = np.hstack(tables)
    entities = Entities(*table[:, np.argsort(table[0], kind="stable")])
    return ExactBoundary(mesh.refdom, models, entities, crease_count, interface_cells, is_ambiguous)


@dataclass(frozen=True, eq=False)
class _Surface:
    """The facets that may be curved, as n linear ones; second-order facets are subdivided.

    Attributes
    ----------
    points, nodes
        The coordinates, (gdim, m), and each facet's indices into them, (k, n).
    cells, node_sides
        A cell of each facet, and the sides of that cell that each node lies on, (k, n).
    facets
        The mesh's number of each facet, or of each cell if the mesh is embedded.
    groups, is_interior
        A label of the names that each facet has, and whether it lies inside the domain.
    """

    points: np.ndarray
    nodes: np.ndarray
    cells: np.ndarray
    node_sides: np.ndarray
    facets: np.ndarray
    groups: np.ndarray
    is_interior: np.ndarray

    @classmethod
    def from_mesh(cls, mesh: skfem.Mesh, regions: np.ndarray | None) -> _Surface:
        materials = _label_groups(mesh.subdomains, mesh.nelements, regions)
        if is_embedded := mesh.gdim() > mesh.dim():
            facets = cells = np.arange(mesh.nelements)
            sides, groups, is_interior = 0 * cells, materials, cells < 0
        else:
            (first, second), groups = mesh.f2t, _label_groups(mesh.boundaries, mesh.nfacets)
            facets = np.union1d(find_surface_facets(mesh, materials), np.flatnonzero(groups))
            cells, groups, is_interior = first[facets], groups[facets], second[facets] >= 0
            sides = np.argmax(mesh.t2f[:, cells] == facets, axis=0)
        table = _list_subfacets(mesh.elem, is_embedded)[sides]
        local = table.reshape(-1, table.shape[-1]).T
        cells, facets, groups, is_interior = (
            np.repeat(values, table.shape[1]) for values in (cells, facets, groups, is_interior)
        )
        numbers = (mesh.t if mesh.affine else mesh.dofs.element_dofs)[local, cells].ravel()
        if mesh.elem.nodal_dofs:
            used, nodes = np.unique(numbers, return_inverse=True)
            points = mesh.doflocs[:, used]
        else:  # each cell of a periodic mesh has its own nodes
            points, nodes = np.unique(mesh.doflocs[:, numbers], axis=1, return_inverse=True)
        node_sides = encode_sides(mesh.refdom, mesh.elem.doflocs.T)[local]
        nodes = nodes.reshape(local.shape)
        return cls(points, nodes, cells, node_sides, facets, groups, is_interior)


def find_surface_facets(mesh: skfem.Mesh, materials: np.ndarray | None = None) -> np.ndarray:
    """The facets on the boundary and between `materials` (cells,), by default the subdomains."""
    first, second = mesh.f2t
    materials = _label_groups(mesh.subdomains, mesh.nelements) if materials is None else materials
    if not materials.any():
        return np.flatnonzero(second < 0)
    return np.flatnonzero((second < 0) | (materials[first] != materials[second]))


def _label_groups(
    groups: Mapping[str, np.ndarray] | None, count: int, initial: np.ndarray | None = None
) -> np.ndarray:
    """Equal labels, (count,), for items in the same `groups`; 0 for those in none."""
    labels = np.zeros(count, int) if initial is None else initial.astype(int)
    top = labels.max(initial=0)
    for members in map(np.asarray, (groups or {}).values()):
        if members.size:
            distinct, inverse = np.unique(labels[members], return_inverse=True)
            labels[members], top = top + 1 + inverse, top + len(distinct)
    return labels


@cache
def _list_subfacets(element: type[skfem.Element], is_embedded: bool) -> np.ndarray:
    """The cell's nodes in each linear part of each facet, (facets, parts, k)."""
    refdom, nodes = element.refdom, element.doflocs.T
    facets = [list(range(refdom.nnodes))] if is_embedded else refdom.facets
    if nodes.shape[1] == refdom.nnodes:
        return np.array(facets)[:, None]
    shapes, tables = Shapes(refdom, 2, nodes), []
    for facet in facets:
        corners = refdom.p[:, facet]
        after = (corners + np.roll(corners, -1, axis=1)) / 2
        before = np.roll(after, 1, axis=1)
        center = np.repeat(corners.mean(axis=1, keepdims=True), len(facet), axis=1)
        parts = {2: [corners, after], 3: [corners, after, before]}.get(
            len(facet), [corners, after, center, before]
        )
        table = np.array([shapes.evaluate_values(X).argmax(axis=0) for X in parts]).T
        tables.append(np.vstack([table, table[:, 1]]) if len(facet) == 3 else table)
    return np.array(tables)


def _assign_planes(
    x: np.ndarray, normals: np.ndarray, labels: np.ndarray, facets: Reconstruction
) -> None:
    """Keep points of the straight facets, with vertices `x` (gdim, k, n), in their planes."""
    offsets = x - x[:, :1]
    warp = abs(np.sum(offsets * normals[:, None], axis=0)).max(axis=0)
    is_plane = (facets.indices == STRAIGHT) & (warp <= FLAT_ANGLE * abs(offsets).max(axis=(0, 1)))
    planes = Planes(x[:, 0, is_plane], normals[:, is_plane], labels[is_plane])
    facets.assign_model(planes, np.flatnonzero(is_plane), np.arange(is_plane.sum()))


def _assign_projections(
    mesh: skfem.Mesh,
    surface: _Surface,
    facets: Reconstruction,
    projections: Mapping[str, PointFunction],
) -> None:
    for name, function in projections.items():
        model = GivenProjection(name, function)
        members = np.flatnonzero(np.isin(surface.facets, mesh.boundaries[name]))
        x = surface.points[:, surface.nodes[:, members]]
        offsets = model.project_points(x.reshape(len(x), -1)).reshape(x.shape) - x
        sizes = np.linalg.norm(x - np.roll(x, 1, axis=1), axis=0).max(axis=0)
        distances, extent = np.linalg.norm(offsets, axis=0), np.ptp(x, (1, 2)).max()
        is_far = np.median(distances) > _MAX_EXTENT_OFFSET * extent
        if is_far or (distances > _MAX_FACET_OFFSET * sizes).all():
            raise EstimationError(
                f"geometry[{name!r}] moves the vertices of that boundary by up to "
                f"{distances.max():.3g}, which folds the cells next to it. It must map each "
                "point to a nearby point of the exact boundary: check its center, size and units."
            )
        facets.assign_model(model, members)


def _assign_rim_projections(
    mesh: skfem.Mesh, projections: Mapping[str, PointFunction]
) -> tuple[np.ndarray, np.ndarray, Reconstruction]:
    """On an embedded mesh, a named boundary is a curve or a point."""
    cells = mesh.f2t[0]
    sides = 1 << np.argmax(mesh.t2f[:, cells] == np.arange(mesh.nfacets), axis=0)
    result = Reconstruction.create_straight(mesh.nfacets)
    for name, function in projections.items():
        result.assign_model(GivenProjection(name, function), np.asarray(mesh.boundaries[name]))
    return cells, sides, result


def _is_ambiguous(surface: _Surface, normals: np.ndarray, is_curved: np.ndarray) -> bool:
    """Whether the typical angle between curved facets is that of a polygon with few sides."""
    first = np.zeros(surface.points.shape[1], int)
    nodes, normals = surface.nodes[:, is_curved], normals[:, is_curved]
    first[nodes] = np.arange(nodes.shape[1])
    angles = compute_angles(normals[:, None], normals[:, first[nodes]])
    angles = np.minimum(angles, np.pi - angles)
    is_bent = angles > FLAT_ANGLE
    return bool(is_bent.any() and np.median(angles[is_bent]) > _AMBIGUOUS_ANGLE)
