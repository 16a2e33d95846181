"""Fit the load on one field: polynomial sources and boundary loads, and point loads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import comb
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.linalg import lstsq

from ...linalg.precision import TINY
from ...meshes.refine import Refinement
from ..identified import UnrecognisedError
from .boundary import Boundary, get_facet_dofs, has_adjacent_vertices, label_dofs
from .fields import H2, HCURL, HDIV, L2, FieldBasis, build_point_matrix
from .polynomials import Polynomials

_DEGREES = 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 18
_MAX_UNKNOWNS = 800  # in one fit; its dense least squares then take about a second
_MAX_UNKNOWN_FRACTION = 0.6  # of the equations; the others check the fit
_SAMPLE_ROWS = 1500  # of the interior, and as many of the boundary
_EXACT_MISFIT = 1e-9  # of the largest load; a smaller misfit is a rounding error
_MAX_MISFIT = 0.02  # a larger one is a load that the mesh or the polynomials do not resolve
_NEGLIGIBLE_MISFIT = 1e-6  # a smaller one need not fall with the degree
_MIN_IMPROVEMENT = 20  # of an inexact fit over one of half its degree
_MIN_FLUX_GAIN = 10  # a boundary load must divide the misfit by this, or it only fits noise
_RANK_RTOL = 1e-11  # singular values of the normalised design matrix below this are zeros
_MAX_POINT_LOADS = 12  # on the DOFs of isolated vertices, of a beam or a plate


class _Support(NamedTuple):
    """Where one load acts: the sparse maps from the DOFs to each weighted component at `points`."""

    points: np.ndarray
    tests: list[sp.csr_matrix]


class _Part(NamedTuple):
    """A polynomial load on the user's cells, or boundary facets, in the mask `members`."""

    is_flux: bool
    members: np.ndarray
    polynomials: Polynomials
    coefficients: np.ndarray  # (components, len(polynomials))


@dataclass(frozen=True, eq=False)
class FieldLoad:
    """The sum of the `parts`, and of the loads on the DOFs of the user's `vertices`, if any."""

    boundary: Boundary
    parts: tuple[_Part, ...] = ()
    vertices: np.ndarray | None = None

    def assemble_vector(self, field: FieldBasis, refinement: Refinement) -> np.ndarray:
        """On all DOFs of `field`, whose mesh is the `refinement` or a curved copy of it."""
        out = np.zeros(field.basis.N)
        for is_flux, members, polynomials, coefficients in self.parts:
            points, tests = _build_support(field, self.boundary, refinement, is_flux, members)
            values = polynomials.evaluate_series(coefficients.T, points)
            out = out + sum(test.T @ v for test, v in zip(tests, values.T, strict=True))
        if self.vertices is not None:
            out = out.astype(np.result_type(out, self.vertices))
            out[field.basis.nodal_dofs[:, : self.vertices.shape[1]]] += self.vertices
        return out

    def compute_nodal_change(self, field: FieldBasis) -> np.ndarray:
        """The moments of the sources' interpolants less their own, for the user's nodal `field`."""
        out, mesh = np.zeros(field.basis.N), self.boundary.mesh
        if not field.has_nodal_dofs or np.isnan(nodes := field.compute_dof_locations(mesh)).any():
            return out
        values, components = field.get_matrix("value"), label_dofs(field)
        for is_flux, members, polynomials, coefficients in self.parts:
            if not is_flux and polynomials.degree > 1:
                f = polynomials.evaluate_series(coefficients.T, nodes)
                interpolant = values @ f[np.arange(len(f)), components]
                weights = np.resize(field.weights * members[:, None], len(interpolant))
                out = out + values.T @ (weights * interpolant)
                part = FieldLoad(self.boundary, (_Part(False, members, polynomials, coefficients),))
                out = out - part.assemble_vector(field, Refinement.identity(mesh))
        return out

    def find_loaded_facets(self) -> np.ndarray:
        """A mask of the facets of the boundary that have a load."""
        none = np.zeros(len(self.boundary.facets), bool)
        return np.any([none, *(part.members for part in self.parts if part.is_flux)], axis=0)


def fit_load(
    field: FieldBasis,
    boundary: Boundary,
    regions: np.ndarray,
    is_fixed: np.ndarray,
    load: np.ndarray,
    noise: np.ndarray,
) -> FieldLoad:
    """The simplest load whose moments are `load`, (n,), up to a `noise` that may be infinite.

    `regions` labels the cells, and `is_fixed` is as in `DirichletConditions`.
    """
    if np.all(abs(load) <= noise):
        return FieldLoad(boundary)
    fitter = _LoadFitter(field, boundary, load, noise)
    best, lowest, best_degree, misfits = None, _MAX_MISFIT, 0, np.full(_DEGREES[-1] + 1, np.inf)
    for layout in fitter.generate_layouts(regions, is_fixed):
        has_flux = any(part.is_flux for part in layout)
        candidate, misfit = fitter.fit_layout(layout)
        score = misfit * (_MIN_FLUX_GAIN if has_flux else 1)
        if (
            candidate
            and misfit < _EXACT_MISFIT
            and fitter.measure_misfit(candidate) < _EXACT_MISFIT
        ):
            return candidate
        # The degree of what limits the fit: a source, or a boundary load on few facets.
        degrees = [
            max((part.polynomials.degree for part in layout if part.is_flux == is_flux), default=0)
            for is_flux in (False, True)
        ]
        degree = min(filter(None, degrees), default=0)
        misfits[degree] = min(misfits[degree], score)
        if score < lowest:
            best, lowest, best_degree = candidate, score, degree
        if not degree and field.kind == H2 and (candidate := fitter.fit_point_loads(layout)):
            return candidate
    # Polynomials converge to a smooth load. They do not to a jump, or to an earlier solution.
    previous = misfits[: best_degree // 2 + 1].min()
    is_converging = lowest < max(previous / _MIN_IMPROVEMENT, _NEGLIGIBLE_MISFIT)
    if best is None or not is_converging or fitter.measure_misfit(best) > _MAX_MISFIT:
        raise UnrecognisedError(
            "its load is not smooth on each named subdomain and boundary, or the mesh has too few "
            "DOFs to show it"
        )
    return best


class _LoadFitter:
    """Least squares on a sample of the known rows, each divided by the norm of its function."""

    def __init__(
        self, field: FieldBasis, boundary: Boundary, load: np.ndarray, noise: np.ndarray
    ) -> None:
        self._field, self._boundary, self._load, self._noise = field, boundary, load, noise
        self._identity, is_known = Refinement.identity(boundary.mesh), np.isfinite(noise)
        self._weights = is_known / field.norms / abs(load / field.norms)[is_known].max()
        is_outer = np.zeros(len(load), bool)
        is_outer[get_facet_dofs(field, boundary.facets)] = True
        groups = (np.flatnonzero(is_known & mask) for mask in (is_outer, ~is_outer))
        samples = [np.random.default_rng(0).permutation(g)[:_SAMPLE_ROWS] for g in groups]
        self._rows = np.unique(np.hstack([*samples, np.argmax(abs(load) * self._weights)]))
        self._supports: dict[tuple[bool, bytes], _Support] = {}

    def generate_layouts(self, regions: np.ndarray, is_fixed: np.ndarray) -> Iterator[list[_Part]]:
        """Lists of parts without coefficients, simplest first."""
        pieces, is_flat = self._boundary.find_pieces(
            np.unique(is_fixed, return_inverse=True, axis=1)[1]
        )
        is_known = np.isfinite(self._noise)[get_facet_dofs(self._field, self._boundary.facets)]
        natural = np.unique(pieces[is_known.any(axis=0)]) if self._field.kind != L2 else ()

        def build_part(is_flux: bool, members: np.ndarray, degree: int) -> _Part:
            points = self._get_support(is_flux, members, is_sampled=False).points
            return _Part(is_flux, members, Polynomials.from_points(points, degree), np.empty(0))

        limits = {p: is_flat[p] * self._limit_flux_degree(pieces == p) for p in natural}
        for degree in _DEGREES:
            fluxes = [build_part(True, pieces == p, min(degree, limits[p])) for p in natural]
            for labels in [0 * regions, regions][: 1 + regions.any()]:
                sources = [build_part(False, labels == r, degree) for r in range(labels.max() + 1)]
                yield sources
                if fluxes:
                    yield sources + fluxes
                if fluxes and degree:
                    yield sources + [build_part(True, pieces == p, 0) for p in natural]
                    yield [build_part(False, part.members, 0) for part in sources] + fluxes

    def fit_layout(self, layout: list[_Part]) -> tuple[FieldLoad | None, float]:
        """The fit, and its largest misfit on the sample, enlarged if few rows check it."""
        design = self._build_design_matrix(layout)
        if design is None:
            return None, np.inf
        solution, residual, rank = self._solve_least_squares(design)
        spare = len(self._rows) - rank
        if rank > _MAX_UNKNOWN_FRACTION * len(self._rows):
            return None, np.inf
        return self._build_load(layout, solution), residual.max() * len(self._rows) / spare

    def fit_point_loads(self, layout: list[_Part]) -> FieldLoad | None:
        """Greedily add loads on single DOFs, until they explain all that the `layout` leaves."""
        design, chosen = self._build_design_matrix(layout), np.zeros(0, int)
        while design is not None and len(chosen) <= _MAX_POINT_LOADS:
            units = self._weights[self._rows, None] * (self._rows[:, None] == chosen)
            solution, residual, rank = self._solve_least_squares(np.hstack([design, units]))
            if residual.max() < _EXACT_MISFIT:
                loads = np.zeros(len(self._load), solution.dtype)
                loads[chosen] = solution[design.shape[1] :]
                is_loaded = abs(loads) * self._weights > _EXACT_MISFIT
                parts = self._build_load(layout, solution).parts
                load = FieldLoad(self._boundary, parts, loads[self._field.basis.nodal_dofs])
                # A load inside a cell also reaches single DOFs, but those of adjacent vertices.
                is_valid = not has_adjacent_vertices(self._field, is_loaded)
                is_valid &= rank <= _MAX_UNKNOWN_FRACTION * len(self._rows)
                return load if is_valid and self.measure_misfit(load) < _EXACT_MISFIT else None
            chosen = np.append(chosen, self._rows[residual.argmax()])
        return None

    def measure_misfit(self, load: FieldLoad) -> float:
        """The largest misfit over all known rows."""
        residual = abs(load.assemble_vector(self._field, self._identity) - self._load)
        return np.max((residual - self._noise).clip(0) * self._weights)

    def _limit_flux_degree(self, members: np.ndarray) -> int:
        """The highest degree that the known rows of these facets can determine and check."""
        field, dim = self._field, self._boundary.mesh.dim() - 1
        dofs = np.unique(get_facet_dofs(field, self._boundary.facets[members]))
        trace_count = {H2: 2, HDIV: 1, HCURL: dim}.get(field.kind, np.prod(field.shape))
        limit = _MAX_UNKNOWN_FRACTION * np.isfinite(self._noise[dofs]).sum() / max(trace_count, 1)
        return max((d for d in _DEGREES if comb(d + dim, d) <= limit), default=0)

    def _get_support(self, is_flux: bool, members: np.ndarray, is_sampled: bool) -> _Support:
        key = is_flux, members.tobytes() + bytes([is_sampled])
        if key not in self._supports and is_sampled:
            points, tests = self._get_support(is_flux, members, is_sampled=False)
            tests = [test[:, self._rows] for test in tests]
            is_used = sum(test.getnnz(axis=1) for test in tests) > 0
            self._supports[key] = _Support(points[:, is_used], [test[is_used] for test in tests])
        elif key not in self._supports:
            arguments = self._field, self._boundary, self._identity, is_flux, members
            self._supports[key] = _build_support(*arguments)
        return self._supports[key]

    def _build_design_matrix(self, layout: list[_Part]) -> np.ndarray | None:
        supports = [self._get_support(p.is_flux, p.members, is_sampled=True) for p in layout]
        pairs = list(zip(layout, supports, strict=True))
        count = sum(len(part.polynomials) * len(support.tests) for part, support in pairs)
        if count > min(_MAX_UNKNOWNS, 2 * len(self._rows)):
            return None
        columns = []
        for part, (points, tests) in pairs:
            values = part.polynomials.evaluate_basis(points)
            columns += [test.T @ values for test in tests]
        return self._weights[self._rows, None] * np.hstack(columns)

    def _solve_least_squares(self, design: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        weights, scale = self._weights[self._rows], abs(design).max(axis=0)
        scale = np.maximum(scale, _RANK_RTOL**0.5 * scale.max() + TINY)
        target = weights * self._load[self._rows]
        solution, _, rank, _ = lstsq(design / scale, target, _RANK_RTOL, lapack_driver="gelsy")
        solution = np.where(abs(solution) > _RANK_RTOL, solution, 0) / scale
        residual = abs(design @ solution - target) - weights * self._noise[self._rows]
        return solution, residual.clip(0), rank

    def _build_load(self, layout: list[_Part], solution: np.ndarray) -> FieldLoad:
        parts, start = [], 0
        for part in layout:
            count = len(self._get_support(part.is_flux, part.members, is_sampled=True).tests)
            values = solution[start : (start := start + count * len(part.polynomials))]
            if values.any():
                parts.append(part._replace(coefficients=values.reshape(count, -1)))
        return FieldLoad(self._boundary, tuple(parts))


def _build_support(
    field: FieldBasis,
    boundary: Boundary,
    refinement: Refinement,
    is_flux: bool,
    members: np.ndarray,
) -> _Support:
    if is_flux:
        facets, parents = boundary.find_children(refinement)
        basis = field.basis.boundary(facets[members[parents]])
        points = np.asarray(basis.global_coordinates())
        weights = basis.dx * (1 if field.axis is None else points[field.axis])
        matrix = build_point_matrix(basis, _select_traces(field, np.asarray(basis.normals)))
        kept = np.arange(weights.size)
    else:
        points, weights, matrix = field.points, field.weights, field.get_matrix("value")
        kept = np.flatnonzero(np.repeat(members[refinement.parents], weights.shape[1]))
    scale, starts = sp.diags(weights.ravel()[kept]), range(0, matrix.shape[0], weights.size)
    tests = [sp.csr_matrix(scale @ matrix[start + kept]) for start in starts]
    return _Support(points.reshape(len(points), -1)[:, kept], tests)


def _select_traces(field: FieldBasis, n: np.ndarray) -> Callable[[skfem.DiscreteField], np.ndarray]:
    """The boundary values of a test function that a load can act on, for the normals `n`."""

    def evaluate_traces(v: skfem.DiscreteField) -> np.ndarray:
        value = np.asarray(v).reshape(-1, *n.shape[1:])
        if field.kind == H2 and not field.shape:
            return np.vstack([value, np.sum(v.grad * n, axis=0, keepdims=True)])
        if not field.is_vector:
            return value
        normal = np.sum(value * n, axis=0, keepdims=True)
        if field.kind == HCURL:
            return value - normal * n
        return normal if field.kind == HDIV else np.vstack([value, normal])

    return evaluate_traces
