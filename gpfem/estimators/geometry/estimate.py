"""Add the geometry error to any error estimate.

With e the inner estimate's error on the straight mesh, and g the change of the solution on the
curved domain, the error is e + g; or e, if the polygon is the intended domain.

The inner coefficients are followed by one for each curved solution. It is the weight of that
solution's domain, and matters to functionals only: an integral changes with its domain.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np
import scipy.sparse as sp

from ...fem.curved import CurvedDomain
from ...fem.curved.transfer import DomainLocator
from ...fem.field import Field
from ...fem.surface_tilt import SurfaceTilt
from ...fem.types import Assembler, PointFunction
from ...gp.gaussian import ESTIMATE, MESH
from ...meshes.geometry import Geometry
from ...mwr.base import TrialProjection
from ...problems.base import Problem, ProblemModel
from ..base import EnrichedOperator, ErrorEstimate, ErrorMode, ErrorModes, EstimateWrapper
from ..p_enrichment.convergence import estimate_by_enrichment
from ..p_enrichment.estimate import DomainError, PEnrichmentEstimate
from .solutions import CurvedSolution, solve_enriched, solve_refined

GEOMETRY = "geometry"  # the source of the modes that this module adds
RECONSTRUCTION = "reconstruction"  # the kind of mode that refining the mesh does not reduce
_POLYGON = "polygon"  # the kind of mode that covers the other reading of the mesh

# On the smaller of e and g. With c = 0.6, 1.96² ((e + g)² + c² min(e, g)²) exceeds e² always.
_POLYGON_WEIGHT = 0.6
# Below this `relative_uncertainty`, the band for g has room for the error of the reconstruction.
_NEGLIGIBLE_UNCERTAINTY = 0.1
_MAX_DEGREE = {1: 6, 2: 6, 3: 4}  # of the displacement, by dimension; bounds the nodes of a cell

# From an inner estimate, the domain, the degree of its displacement, whether to use its alternative
# reconstruction, and a guess of the solution's coefficients.
type CurvedSolver = Callable[..., CurvedSolution]


def add_geometry_error(
    inner: ErrorEstimate, domain: CurvedDomain | None, solver: CurvedSolver = solve_refined
) -> ErrorEstimate:
    """The `inner` estimate with the geometry error of `domain`, if there is one.

    An estimator other than h-refinement must bring its `solver`.
    """
    return inner if domain is None else CurvedProblem(domain, solver).wrap_estimate(inner)


def estimate_on_domain(
    problem: Problem, model: ProblemModel, domain: CurvedDomain | None
) -> ErrorEstimate:
    """Estimate by p-enrichment, with V⁺ refined as the solution on `domain` needs it."""
    if domain is None:
        return estimate_by_enrichment(problem, model)
    curved = CurvedProblem(domain, solve_enriched)
    inner = estimate_by_enrichment(problem, model, correction=curved.compute_correction)
    return curved.wrap_estimate(inner)


@dataclass(eq=False)
class CurvedProblem:
    """Solves inner estimates on the `domain`. `previous` is the estimate that they correct."""

    domain: CurvedDomain
    solver: CurvedSolver
    previous: GeometryEstimate | None = None
    _last: tuple[np.ndarray, np.ndarray, CurvedSolution] | None = None

    @property
    def degree(self) -> int:
        """Of the displacement. Each correction must see what the last one left."""
        degree = self.previous.curved.degree + 2 if self.previous else 2 * self.domain.mesh_degree
        return min(degree, _MAX_DEGREE[self.domain.mesh.dim()])

    def compute_correction(self, inner: PEnrichmentEstimate) -> DomainError:
        offset, solution = self._solve_best(inner)
        mean = inner.prolonged_solution + offset
        error, space = solution.values - mean, inner.space
        if space.geometry.is_embedded:
            mesh = self.domain.build_curved_mesh(inner.field.refinement, self.degree)
            space = replace(space, geometry=Geometry.from_mesh(mesh))
        is_interface = self.domain.is_at_interface[inner.field.refinement.parents]
        jumps = solution.mismatch.reshape(space.size, -1).any(axis=1)
        return DomainError(
            mean, error, space, np.flatnonzero(is_interface & jumps[space.cells].any(axis=0))
        )

    def wrap_estimate(self, inner: ErrorEstimate) -> GeometryEstimate:
        offset, best = self._solve_best(inner)
        solutions = [best]
        if self.domain.relative_uncertainty > (0 if self.previous else _NEGLIGIBLE_UNCERTAINTY):
            solutions.append(self.solver(inner, self.domain, self.degree, True, best.values))
        return GeometryEstimate(inner, self, tuple(solutions), offset)

    def _solve_best(self, inner: ErrorEstimate) -> tuple[np.ndarray, CurvedSolution]:
        """The previous level's g in V⁺, and the solution on the best reconstruction."""
        u = inner.prolonged_solution
        if self._last is None or self._last[0] is not u:
            enrichment = inner if isinstance(inner, PEnrichmentEstimate) else None
            if self.previous:
                source = enrichment.embedding if enrichment else inner.build_projection("galerkin")
                change = self.previous.solutions[0].change[: source.prolongation.shape[1]]
                step = offset = source.prolongation @ change
            else:
                step, offset = enrichment.error if enrichment else inner.modes.estimate, 0 * u
            self._last = u, offset, self.solver(inner, self.domain, self.degree, False, u + step)
        return self._last[1:]


@dataclass(frozen=True, eq=False)
class GeometryEstimate(EstimateWrapper):
    """An `ErrorEstimate` on the exact domain.

    Attributes
    ----------
    solutions
        Of the `curved` problem: on the best reconstruction, then on any alternative one.
    offset
        The previous level's g, (N⁺,), which is part of the mean.
    """

    curved: CurvedProblem
    solutions: tuple[CurvedSolution, ...]
    offset: np.ndarray

    @property
    def geometry(self) -> GeometryEstimate:
        return self

    @property
    def domain(self) -> CurvedDomain:
        return self.curved.domain

    @property
    def previous(self) -> GeometryEstimate | None:
        return self.curved.previous

    @cached_property
    def field(self) -> Field:
        field = self.inner.field
        build_mesh = partial(self.domain.build_curved_mesh, field.refinement, self.curved.degree)
        field = self._extend_field(field, None, DomainLocator(field.space, build_mesh))
        if not field.space.geometry.is_embedded or field.parts:
            return field
        curved = Geometry.from_mesh(build_mesh())
        # A gradient turns with the surface. Each solution's coefficient brings that change.
        columns = len(self.offset) + np.arange(self._extra_count)
        values = field.lift @ self._extend_vector(self.solutions[0].values)
        return replace(field, surface_tilt=SurfaceTilt(field.space, curved, values, columns))

    @cached_property
    def prolonged_solution(self) -> np.ndarray:
        return self.extend_mean(self.inner.prolonged_solution)

    def extend_mean(self, solution: np.ndarray) -> np.ndarray:
        """Add the corrections so far to a `solution`, (N⁺,), of the inner estimate."""
        return self._extend_vector(solution + self.offset, previous=1)

    @cached_property
    def modes(self) -> ErrorModes:
        return self.extend_modes(self.inner.modes)

    def extend_modes(self, inner: ErrorModes) -> ErrorModes:
        """Add the geometry error to modes of the inner estimate."""
        (best, *others), extend = self.solutions, self._extend_vector
        is_mesh = [mode.label == (ESTIMATE, MESH) for mode in inner.low_rank]
        e = np.sum([m.vector for m in compress(inner.low_rank, is_mesh)], axis=0)
        kept = [m for m, flag in zip(inner.low_rank, is_mesh, strict=True) if not flag]
        g = best.change - self.offset
        lift = self.inner.field.lift
        norms = [np.linalg.norm(v if lift is None else lift @ v) for v in (e, g)]
        is_geometric, total = norms[1] > norms[0], e + g
        modes = [
            ErrorMode(extend(total, 1, previous=-1), ESTIMATE, GEOMETRY if is_geometric else MESH)
        ]
        if self.previous:
            if self.domain.boundary.is_ambiguous:
                modes.append(
                    ErrorMode(_POLYGON_WEIGHT * extend(best.change, 1), _POLYGON, GEOMETRY)
                )
        elif is_geometric:
            modes.append(ErrorMode(_POLYGON_WEIGHT * extend(e), _POLYGON))
        else:
            modes.append(ErrorMode(_POLYGON_WEIGHT * extend(g, 1), _POLYGON, GEOMETRY))
        if not self.previous:  # a functional's domain term may cancel the rest of its error
            modes.append(ErrorMode(extend(0 * g, _POLYGON_WEIGHT), _POLYGON, GEOMETRY))
        modes.append(ErrorMode(extend(best.mismatch), "data", GEOMETRY))
        for other in others:
            vector = extend(other.values - best.values, -1, alternative=1)
            modes.append(ErrorMode(vector, RECONSTRUCTION, GEOMETRY))
        modes += [mode._replace(vector=extend(mode.vector)) for mode in kept]
        return ErrorModes(tuple(modes), extend(inner.noise_scale))

    @property
    def operator(self) -> EnrichedOperator | None:
        operator = self.inner.operator
        return operator and _PaddedOperator(operator, self._extra_count)

    def build_projection(self, name: str) -> TrialProjection:
        return _PaddedProjection(self.inner.build_projection(name), self._extra_count)

    def estimate_next_level(self) -> GeometryEstimate:
        curved = CurvedProblem(self.domain, self.curved.solver, self)
        if isinstance(self.inner, PEnrichmentEstimate):
            return curved.wrap_estimate(self.inner.estimate_next_level(curved.compute_correction))
        return curved.wrap_estimate(self.inner.estimate_next_level())

    def compute_domain_terms(self, assemble: Assembler, part: int | None) -> list[complex]:
        """What each solution's domain adds to a functional of its values on the straight mesh."""
        field = self.inner.field if part is None else self.inner.field.parts[part]
        return _subtract_straight(self.solutions, field.weights(assemble), assemble, part)

    @property
    def _extra_count(self) -> int:
        return len(self.solutions) + (self.previous is not None)

    def _extend_vector(
        self, vector: np.ndarray, best: float = 0, alternative: float = 0, previous: float = 0
    ) -> np.ndarray:
        weights = [best, alternative][: len(self.solutions)]
        return np.append(vector, weights + [previous] * (self.previous is not None))

    def _extend_field(self, field: Field, part: int | None, locator: DomainLocator) -> Field:
        size, count = field.restriction.shape[1], self._extra_count
        lift = sp.eye(size, format="csr") if field.lift is None else field.lift
        return replace(
            field,
            restriction=_pad_columns(field.restriction, count),
            weights=partial(_assemble_weights, field, part, self.solutions, self.previous),
            lift=_pad_columns(lift, count),
            parts=tuple(self._extend_field(f, k, locator) for k, f in enumerate(field.parts)),
            locator=locator,
        )


def _assemble_weights(
    field: Field,
    part: int | None,
    solutions: tuple[CurvedSolution, ...],
    previous: GeometryEstimate | None,
    assemble: Assembler,
) -> np.ndarray:
    weights = field.weights(assemble)
    terms = _subtract_straight(solutions, weights, assemble, part)
    if previous:
        terms.append(previous.compute_domain_terms(assemble, part)[0])
    return np.append(weights, terms)


def _subtract_straight(
    solutions: tuple[CurvedSolution, ...],
    weights: np.ndarray,
    assemble: Assembler,
    part: int | None,
) -> list[complex]:
    return [s.evaluate_functional(assemble, part) - weights @ s.values for s in solutions]


def _pad_columns(matrix: sp.csr_matrix, count: int) -> sp.csr_matrix:
    shape = matrix.shape[0], matrix.shape[1] + count
    return sp.csr_matrix((matrix.data, matrix.indices, matrix.indptr), shape)


def _pad_rows(values: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([values, np.zeros((count, *values.shape[1:]))])


@dataclass(frozen=True, eq=False)
class _PaddedOperator:
    """An `EnrichedOperator` that ignores the last `count` coefficients."""

    inner: EnrichedOperator
    count: int

    @property
    def problem(self) -> Problem:
        return self.inner.problem

    def compute_energies(self, estimates: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self.inner.compute_energies(estimates[: -self.count], noise[: -self.count])

    def compute_adjoint_residual(self, weights: np.ndarray) -> np.ndarray:
        return _pad_rows(self.inner.compute_adjoint_residual(weights[: -self.count]), self.count)

    def interpolate_function(self, function: PointFunction) -> np.ndarray | None:
        values = self.inner.interpolate_function(function)
        return None if values is None else _pad_rows(values, self.count)


class _PaddedProjection(TrialProjection):
    """The `inner` projection, with `count` further coefficients in its kernel."""

    def __init__(self, inner: TrialProjection, count: int) -> None:
        prolongation = inner.prolongation
        padding = sp.csr_matrix((count, prolongation.shape[1]))
        super().__init__(sp.vstack([prolongation, padding], "csr"), inner.dtype)
        self._inner, self._count, self.preserves_modes = inner, count, inner.preserves_modes
        if inner.dirichlet_rows is not None:
            self.dirichlet_rows = _pad_columns(inner.dirichlet_rows, count)

    def compute_coefficients(self, w: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return self._inner.compute_coefficients(w[: -self._count], scales[: -self._count])

    def relax_accuracy(self) -> TrialProjection:
        return _PaddedProjection(self._inner.relax_accuracy(), self._count)

    def _apply_adjoint(self, coefficients: np.ndarray) -> np.ndarray:
        return _pad_rows(self._inner._apply_adjoint(coefficients), self._count)
