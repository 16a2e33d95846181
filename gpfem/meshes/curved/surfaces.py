"""Split a polyhedral surface into planes, quadrics, surfaces of revolution and smooth patches."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from ..topology import find_first_occurrences
from .curves import reconstruct_curves
from .models import (
    CORNER_ANGLE,
    ERROR_GAIN,
    FIT_RTOL,
    STRAIGHT,
    Circle,
    ImplicitSurface,
    Reconstruction,
    compute_angles,
    normalize_vectors,
)
from .polyhedron import Polyhedron, label_components
from .primitives import Axis, HeightFields, Quadric, Revolution, estimate_axis

COARSE_DIHEDRAL_ANGLE = np.radians(65)  # between facets on a cylinder with 7 vertices around
_MAX_NORMAL_ANGLE = np.radians(40)  # between a face and its surface, at the face's center
_MAX_FACE_CORNERS = 4  # of a face that approximates a curved surface
_PLANE_AREA_RATIO = 5  # over the mean of its neighbours; a larger face of several facets is flat
_MIN_PATCH_FACES = 12  # of a curved patch that no curved edge confirms
_MAX_FAILED_SEEDS = 8  # in a patch, before the rest of it is taken to be no primitive
_MAX_AXES = 4  # of the circles that touch a patch, which are tried as its axis
_MAX_SHARP_FRACTION = 0.15  # of an interface's edges; a staircase of cell sides has more
_STENCIL_RINGS, _STENCIL_SIZE = 3, 28  # of faces, and of vertices: twice the fit's unknowns
_FIT_TOLERANCE_FACTOR = 10  # on FIT_RTOL: a fit is tested far from the vertices that gave it


def reconstruct_surfaces(
    surface: Polyhedron, groups: np.ndarray, is_interior: np.ndarray
) -> tuple[Reconstruction, Reconstruction]:
    """Find the exact shape of each facet, and of each edge that is a crease or a border.

    `groups` (n,) labels the facets by the named boundaries that hold them. `is_interior` (n,) is
    as for `reconstruct_curves`.
    """
    angles, sides = surface.dihedral_angles, surface.edge_facets
    is_border, is_sharp = groups[sides[0]] != groups[sides[1]], angles > CORNER_ANGLE
    is_inner_edge = is_interior[sides].all(axis=0)

    def reconstruct_edges(mask: np.ndarray) -> Reconstruction:
        is_tentative = (is_inner_edge | ~is_sharp)[mask]
        found = reconstruct_curves(
            surface.points, surface.edges[:, mask], is_tentative, surface.coordinate_error
        )
        result = Reconstruction.create_straight(len(mask))._replace(models=found.models)
        result.indices[mask], result.pieces[mask] = found.indices, found.pieces
        return result

    if (is_coarse := is_sharp & (angles < COARSE_DIHEDRAL_ANGLE)).any():
        # An edge that ends inside a circular rim continues the rim's curvature.
        rims = reconstruct_edges(is_sharp & ~is_coarse)
        is_arc = np.isin(rims.indices, _list_circles(rims))
        counts = np.bincount(surface.edges[:, is_arc].ravel(), minlength=surface.points.shape[1])
        is_sharp &= ~(is_coarse & (counts == 2)[surface.edges].any(axis=0))
    facets = Reconstruction.create_straight(surface.facets.shape[1])
    if (~surface.is_flat & ~is_sharp).any():
        patches = _Segmentation(surface, is_sharp, is_interior, reconstruct_edges(is_sharp))
        models, indices, pieces = patches.fit_models()
        facets = Reconstruction(models, indices[surface.faces], pieces[surface.faces])
    first, second = facets.indices[sides]
    exact = [k for k, model in enumerate(facets.models) if model.alternative is None]
    is_inside_primitive = (first == second) & np.isin(first, exact) & (angles < np.pi / 2)
    is_crease = (first != second) | (is_sharp & ~is_inside_primitive)
    return facets, reconstruct_edges(is_crease | is_border)


def _list_circles(curves: Reconstruction) -> list[int]:
    return [k for k, model in enumerate(curves.models) if isinstance(model, Circle)]


class _Segmentation:
    """Assigns a model to each face of the `surface`, given the `curves` of its sharp edges."""

    def __init__(
        self,
        surface: Polyhedron,
        is_sharp: np.ndarray,
        is_interior: np.ndarray,
        curves: Reconstruction,
    ) -> None:
        self._surface, self._curves, self._corners = surface, curves, surface.face_corners
        self._count = count = len(surface.face_areas)
        self._sides = sides = surface.faces[surface.edge_facets]
        self._is_sharp, self._smooth_pairs = is_sharp, sides[:, ~is_sharp & ~surface.is_flat]
        self._is_interior = np.bincount(surface.faces, is_interior) > 0
        self._result = Reconstruction.create_straight(count)
        self._has_curved_edge = self._count_edges(curves.indices != STRAIGHT) > 0
        self._is_plane = self._corners.getnnz(axis=1) > _MAX_FACE_CORNERS

    def fit_models(self) -> Reconstruction:
        is_candidate = self._find_candidates()
        for faces in self._list_patches(is_candidate):
            self._fit_primitives(faces)
        patches = list(self._list_patches(is_candidate & (self._result.indices == STRAIGHT), 2))
        if patches:
            faces = np.concatenate(patches)
            self._result.assign_model(self._fit_heights(patches), faces, np.arange(len(faces)))
        return self._result

    def _count_edges(self, mask: np.ndarray) -> np.ndarray:
        """How many of each face's edges are in the `mask`."""
        surface = self._surface
        faces = np.tile(surface.faces, len(surface.facets))
        return np.bincount(faces, mask[surface.edge_numbers], self._count)

    def _find_candidates(self) -> np.ndarray:
        """A mask of the faces that may approximate a curved surface."""
        surface, pairs = self._surface, np.hstack([self._smooth_pairs, self._smooth_pairs[::-1]])
        areas, facet_counts = surface.face_areas, np.bincount(surface.faces)
        degrees = np.bincount(pairs[0], minlength=self._count)
        mean_areas, mean_counts = (
            np.bincount(pairs[0], values[pairs[1]], self._count) / degrees.clip(1)
            for values in (areas, facet_counts)
        )
        is_large = (areas > _PLANE_AREA_RATIO * mean_areas) & (facet_counts > 2 * mean_counts)
        # A strip between two straight creases is flat, even if it adjoins a fillet.
        is_crease = self._is_sharp & (self._curves.indices == STRAIGHT)
        halves = np.flatnonzero(is_crease[surface.edge_numbers])
        faces = np.tile(surface.faces[halves % len(surface.faces)], 2)
        ends = faces, surface.half_edges[:, halves].ravel()
        is_end = sp.csr_matrix((np.ones(len(faces)), ends), self._corners.shape)
        is_strip = self._corners.multiply(is_end).getnnz(axis=1) == _MAX_FACE_CORNERS
        self._is_plane |= is_strip & ~self._has_curved_edge
        # A large face is left out of the seeds only: a primitive may still turn out to hold it.
        return (degrees > 0) & ~self._is_plane & (~is_large | self._has_curved_edge)

    def _build_graph(self, pairs: np.ndarray) -> sp.csr_matrix:
        graph = sp.csr_matrix((np.ones(pairs.shape[1]), tuple(pairs)), (self._count,) * 2)
        return graph + graph.T

    def _list_patches(self, mask: np.ndarray, min_size: int = 2) -> Iterator[np.ndarray]:
        """The smoothly connected sets of faces in the `mask` that show evidence of curvature."""
        pairs = self._smooth_pairs[:, mask[self._smooth_pairs].all(axis=0)]
        labels = label_components(pairs, self._count)
        sizes = np.bincount(labels)
        sharp, smooth = (
            np.bincount(labels, self._is_interior * self._count_edges(edges))
            for edges in (
                self._is_sharp & (self._surface.dihedral_angles < np.pi),
                ~self._surface.is_flat,
            )
        )
        has_curved_edge = np.bincount(labels, self._has_curved_edge) > 0
        is_curved = (has_curved_edge | (sizes >= _MIN_PATCH_FACES)) & (sizes >= min_size)
        is_curved &= sharp <= _MAX_SHARP_FRACTION * smooth
        members = np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])
        return (members[label] for label in np.flatnonzero(is_curved))

    def _fit_primitives(self, patch: np.ndarray) -> None:
        """Fit the whole `patch`, or else grow primitives from the neighbourhoods of its faces."""
        rng, failures, is_whole = np.random.default_rng(0), 0, True
        while failures < _MAX_FAILED_SEEDS:
            faces = patch[self._result.indices[patch] == STRAIGHT]
            if len(faces) < 2:
                return
            seed = faces if is_whole else self._find_neighborhood(rng.choice(faces), faces)
            is_found = any(self._grow_primitive(m, seed) for m in self._propose_models(seed, patch))
            failures += not is_found
            is_whole = is_found

    def _find_neighborhood(self, face: int, faces: np.ndarray) -> np.ndarray:
        """The `faces` around one of them, with enough corners to overdetermine a quadric."""
        corners, near = self._corners[faces], faces == face
        for _ in range(_STENCIL_RINGS + 2):
            vertices = corners.T @ near > 0
            if vertices.sum() >= _STENCIL_SIZE // 2:
                break
            near = corners @ vertices > 0
        return faces[near]

    def _propose_models(self, seed: np.ndarray, patch: np.ndarray) -> Iterator[ImplicitSurface]:
        surface, curves, error = self._surface, self._curves, self._surface.coordinate_error
        x = surface.points[:, np.unique(self._corners[seed].indices)]
        if quadric := Quadric.fit_points(x, error):
            yield quadric
        touching = np.unique(curves.indices[np.isin(self._sides, patch).any(axis=0)])
        circles = [m for k in touching if k >= 0 and isinstance(m := curves.models[k], Circle)]
        for circle in circles[:_MAX_AXES]:
            yield Revolution.fit_points(x, Axis.from_circle(circle), error)
        if len(seed) == len(patch):
            axis = estimate_axis(
                x, surface.face_centers[:, seed], surface.face_normals[:, seed], error
            )
            if axis:
                yield Revolution.fit_points(x, axis, error)

    def _grow_primitive(self, model: ImplicitSurface, seed: np.ndarray) -> bool:
        """If the `seed` faces lie on the `model`, assign it to all connected ones that do."""
        if not self._is_on_model(model, seed).all():
            return False
        is_free = (self._result.indices == STRAIGHT) & ~self._is_plane
        is_near = self._surface.dihedral_angles < COARSE_DIHEDRAL_ANGLE
        pairs = self._sides[:, is_near & is_free[self._sides].all(axis=0)]
        labels = label_components(pairs, self._count)
        faces = np.flatnonzero(np.isin(labels, labels[seed]))
        is_free[faces] = self._is_on_model(model, faces)
        labels = label_components(pairs[:, is_free[pairs].all(axis=0)], self._count)
        self._result.assign_model(model, np.flatnonzero(np.isin(labels, labels[seed])))
        return True

    def _is_on_model(self, model: ImplicitSurface, faces: np.ndarray) -> np.ndarray:
        """Whether each face has its corners on the `model`, and is nearly tangent to it."""
        surface, corners = self._surface, self._corners[faces].tocoo()
        x = surface.points[:, corners.col]
        sizes = np.linalg.norm(x - surface.face_centers[:, faces[corners.row]], axis=0)
        tolerances = (
            _FIT_TOLERANCE_FACTOR * FIT_RTOL * sizes + ERROR_GAIN * surface.coordinate_error
        )
        values, gradients = model.evaluate_level(x, corners.col)
        slopes = np.linalg.norm(gradients, axis=0)
        is_off = abs(values) > tolerances * np.maximum(slopes, np.median(slopes) * FIT_RTOL**0.5)
        normals = normalize_vectors(model.evaluate_level(surface.face_centers[:, faces], faces)[1])
        angles = compute_angles(normals, surface.face_normals[:, faces])
        is_tangent = np.minimum(angles, np.pi - angles) < _MAX_NORMAL_ANGLE
        return is_tangent & (np.bincount(corners.row, is_off, len(faces)) == 0)

    def _fit_heights(self, patches: list[np.ndarray]) -> HeightFields:
        """A polynomial for each face of the `patches`, through the nearest corners of its patch."""
        surface, faces = self._surface, np.concatenate(patches)
        corners, count = self._corners[faces], len(faces)
        # Stencils spread across smooth edges only, so that they end at a crease.
        step = self._build_graph(self._smooth_pairs)[faces][:, faces] + sp.eye(count)
        stencils = corners
        for _ in range(2 * _STENCIL_RINGS - (len(surface.facets) == 4) * 2):
            stencils = step @ stencils
        origins, normals = surface.face_centers[:, faces], surface.face_normals[:, faces]
        frames = _build_frames(surface.points, corners.tocoo(), origins, normals)

        entries = stencils.tocoo()
        offsets = surface.points[:, entries.col] - origins[:, entries.row]
        y = np.einsum("ijn,jn->in", frames[..., entries.row], offsets)
        is_own = np.asarray(corners[entries.row, entries.col]).ravel() > 0
        distances = np.where(is_own, 0, np.sum(y**2, axis=0))
        order = np.lexsort([distances, entries.row])
        rows = entries.row[order]
        ranks = np.arange(len(rows)) - find_first_occurrences(rows, count)[rows]
        kept = ranks < _STENCIL_SIZE
        x = np.repeat(origins[:, None], _STENCIL_SIZE, axis=1)
        padded = np.full((_STENCIL_SIZE, count), np.inf)
        x[:, ranks[kept], rows[kept]] = surface.points[:, entries.col[order[kept]]]
        padded[ranks[kept], rows[kept]] = distances[order[kept]]
        return HeightFields.fit_points(origins, frames, x, padded)


def _build_frames(
    points: np.ndarray, corners: sp.coo_matrix, origins: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """Maps, (3, 3, faces), to coordinates in which each face is round, of radius 1, and level."""
    offsets = points[:, corners.col] - origins[:, corners.row]
    offsets -= normals[:, corners.row] * np.sum(normals[:, corners.row] * offsets, axis=0)
    moments = np.zeros((origins.shape[1], 3, 3))
    np.add.at(moments, corners.row, offsets.T[:, :, None] * offsets.T[:, None])
    spreads, axes = np.linalg.eigh(moments / np.bincount(corners.row)[:, None, None])
    radii = np.sqrt(2 * spreads[:, [2, 1, 1]])
    return (axes[:, :, ::-1] / radii[:, None]).T
