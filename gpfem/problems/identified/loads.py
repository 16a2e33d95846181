"""The loads on one component, from its load vector: on cells and on facets.

Each takes the `load` and its `noise` by node; the noise is infinite where the load is not its to
explain. Each has the `moments` that it does explain. On V⁺ it assembles the load vector of
the best estimate, then those of the perturbations that cannot be ruled out: of its curvature and,
if it `may_be_nodal`, of how it was integrated.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ...fem.assembly import assemble_mass_matrix
from ...fem.embedding import Embedding
from ...fem.space import Space
from ...linalg.precision import TINY
from ...linalg.scatter import sum_by_index
from ...meshes.shapes import get_lagrange_shapes
from .boundary import SmoothPieces
from .materials import find_levels, fit_levels
from .patches import MomentInverter, Patches
from .resolution import check_resolved, estimate_curvature, estimate_source_error

_CURVATURE_UNCERTAINTY = 0.4  # the uncertainty of an inferred curvature, as a fraction of it
# Relative residuals of inverting moments: the range for a load; the most where that is cheap, or
# where a residual would be read as a load on an interface; and for a correction to a load.
_MIN_RTOL, _MAX_RTOL, _STRICT_RTOL, _CORRECTION_RTOL = 1e-12, 1e-6, 1e-9, 1e-2
_MAX_CHEAP_NODES = 5000  # for inverting moments; an iteration then takes under a millisecond
_SIGNIFICANT_LOAD = 1e4  # times its noise; a smaller load is not checked for resolution
_JUMP_FRACTION = 1 / 3  # of the largest flux; a misfit of this size is a jump inside a facet
# b may hold the moments of f, of its interpolant (M @ f) or its lumped values, and cannot say
# which. With this multiple of the difference as its std, the band has the size of each one's error.
NODAL_UNCERTAINTY = 1.25


class Source:
    """f: a few constants if that is exact, or else the smoothest field on each of the regions.

    Sources on the same `space` and `regions` may share `inverters`, which is a cache.
    """

    def __init__(
        self,
        space: Space,
        regions: np.ndarray,
        load: np.ndarray,
        noise: np.ndarray,
        inverters: dict,
    ) -> None:
        parts, degree = integrate_shapes(space), space.shapes.degree
        self._shapes = get_lagrange_shapes(space.mesh.refdom, degree + 1)
        self._levels, has_cut_cells = find_levels(
            space.cells, parts, regions, load, noise, space.points
        )
        if self._levels is not None:
            self.moments = space.sum_at_nodes(parts * self._levels)
            return

        if (key := np.isfinite(noise).tobytes()) not in inverters:
            inverters[key] = _build_inverter(space, regions, np.isfinite(noise))
        broken, invert_moments = inverters[key]
        patches, known = invert_moments.patches, invert_moments.known
        # Far below f's next term, which is what the curvature is read from.
        rtol = _CORRECTION_RTOL * space.size ** (-(degree + 1) / space.mesh.dim())
        is_strict = regions.any() or space.size < _MAX_CHEAP_NODES
        rtol = np.clip(rtol, _MIN_RTOL, _STRICT_RTOL if is_strict else _MAX_RTOL)
        f = invert_moments(load[patches.nodes], rtol)
        curvature_correction, derivative_jumps = estimate_curvature(broken, f)
        curvature = broken.compute_moments(self._shapes, curvature_correction)
        shift = invert_moments(
            curvature, _CORRECTION_RTOL
        )  # so that the curvature changes no moment
        if np.any((abs(load) > _SIGNIFICANT_LOAD * noise)[patches.nodes[known]]):
            check_resolved(broken, patches, known, f, derivative_jumps, load[patches.nodes])
        error = estimate_source_error(broken, known, f, derivative_jumps, has_cut_cells)
        f += _fit_patches_without_interior_nodes(invert_moments, parts, f, load, noise) - shift
        self.moments = patches.sum_copies(invert_moments.mass @ f + curvature)
        self._smooth = broken, f, shift, curvature_correction, error

    @property
    def is_piecewise_constant(self) -> bool:
        return self._levels is not None

    def assemble_on_embedding(self, embedding: Embedding, may_be_nodal: bool) -> list[np.ndarray]:
        space, parents = embedding.space, embedding.refinement.parents
        if self._levels is not None:
            return [space.sum_at_nodes(integrate_shapes(space) * self._levels[parents])]
        broken, f, shift, curvature_correction, error = self._smooth
        interpolation = broken.shapes.evaluate_values(self._shapes.nodes).T

        def evaluate_loads(part: slice) -> np.ndarray:
            cells = part if space.mesh is broken.mesh else parents[part]
            nodes, curvature = (
                broken.cells[:, cells].astype(np.intp),
                curvature_correction[:, cells],
            )
            best, local_shift = interpolation @ f.take(nodes), interpolation @ shift.take(nodes)
            local = [
                best + curvature,
                _CURVATURE_UNCERTAINTY * (curvature - local_shift) + error[cells],
            ]
            if may_be_nodal:
                local.append(NODAL_UNCERTAINTY * local_shift)
            return embedding.transfer_to_children(self._shapes, np.array(local), part)

        return list(space.compute_moments(self._shapes, evaluate_loads))


class Flux:
    """g on some facets: a few constants if that is exact, or else smooth on each piece."""

    def __init__(self, pieces: SmoothPieces, load: np.ndarray, noise: np.ndarray) -> None:
        self._pieces, facets = pieces, pieces.facets
        values = pieces.build_evaluation_matrix(facets.owners, facets.points[1])
        parts = values.data.reshape(len(facets.owners), -1).T * facets.weights
        parts = parts.reshape(*facets.nodes.shape, -1).sum(axis=2)
        self._levels, has_cut_cells = find_levels(
            facets.nodes, parts, pieces.groups, load, noise, facets.space.points
        )
        if self._levels is not None:
            self.moments = sum_by_index(facets.nodes, parts * self._levels, len(load))
            return

        tests = values.T @ sp.diags(facets.weights)
        mass = (tests @ values).tocsr()
        invert_moments = MomentInverter(pieces, mass, np.isfinite(noise))
        g = invert_moments(load[pieces.nodes], _MIN_RTOL)
        self._jets = pieces.fit_jets(g)
        curvature = tests @ pieces.compute_curvature_correction(
            self._jets[1:], facets.owners, facets.points[1]
        )
        self._shift = invert_moments(curvature, _CORRECTION_RTOL)
        # Where g jumps inside a facet, or is a point load, no polynomial fits its nodes.
        misfits = abs(self._jets[0])
        misfit_errors = misfits * np.minimum(
            has_cut_cells + (misfits / _JUMP_FRACTION / max(abs(g).max(), TINY)) ** 4, 1
        )
        self._misfit_errors = (
            misfit_errors * np.linalg.norm(misfit_errors) / max(misfit_errors.sum(), TINY)
        )
        self._g = g + _fit_patches_without_interior_nodes(invert_moments, parts, g, load, noise)
        self.moments = pieces.sum_copies(mass @ (self._g - self._shift) + curvature)

    def assemble_on_embedding(self, embedding: Embedding, may_be_nodal: bool) -> list[np.ndarray]:
        facets, owners = self._pieces.facets.find_subfacets(embedding)
        owners, X = owners[facets.owners], embedding.map_to_trial(*facets.points)[1]
        if self._levels is not None:
            fields = [self._levels[owners]]
        else:
            values = self._pieces.build_evaluation_matrix(owners, X)
            shift = values @ self._shift
            curvature_correction = (
                self._pieces.compute_curvature_correction(self._jets[1:], owners, X) - shift
            )
            fields = [
                values @ self._g + curvature_correction,
                _CURVATURE_UNCERTAINTY * curvature_correction + values @ self._misfit_errors,
            ]
            if may_be_nodal:
                fields.append(NODAL_UNCERTAINTY * shift)
        return [facets.values.T @ (facets.weights * g) for g in fields]


def integrate_shapes(space: Space) -> np.ndarray:
    """∫ φ over each cell, (len(shapes), cells)."""
    X, W = space.quadrature
    if space.geometry.affine:
        return np.outer(space.shapes.evaluate_values(X) @ W / W.sum(), space.volumes)
    return (space.shapes.evaluate_values(X) * W) @ space.geometry.compute_metric(X)[1]


def _build_inverter(
    space: Space, regions: np.ndarray, is_known: np.ndarray
) -> tuple[Space, MomentInverter]:
    """The space that is discontinuous between the `regions`, and the inverter of its moments."""
    patches = Patches(space, space.cells, regions)
    broken = replace(space, cells=patches.cells) if regions.any() else space
    return broken, MomentInverter(patches, assemble_mass_matrix(broken), is_known)


def _fit_patches_without_interior_nodes(
    inverter: MomentInverter, parts: np.ndarray, f: np.ndarray, load: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """A patch with no known copy gets the constant that best explains what `f` leaves of `load`."""
    patches, out = inverter.patches, np.zeros_like(f)
    cells = (np.bincount(patches.labels, inverter.known) == 0)[patches.groups]
    if cells.any():
        copies, weights = patches.cells[:, cells], np.isfinite(noise)
        residual = load - patches.sum_copies(inverter.mass @ f)
        out[copies] = fit_levels(
            patches.nodes[copies], parts[:, cells], patches.groups[cells], residual, weights
        )
    return out
