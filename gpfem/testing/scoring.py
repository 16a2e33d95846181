"""Coverage and effectivity of a posterior, against an exact or a reference solution."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import skfem
from skfem.refdom import Refdom

import gpfem

from ..errors import EstimationError
from ..fem.types import GeometrySpec, SystemFunction
from ..solve import Solution
from .engineering import EngineeringProblem
from .equations import PointFunction, ScalarProblem

CALL_FORMS = ("function", "matrices")

# The calibration targets.
_MIN_COVERAGE = 0.95  # of the domain; the nominal level
_MIN_VERTEX_COVERAGE = 0.9  # of the vertices; a coarse mesh has few, so the figure is noisy
_MIN_DERIVED_COVERAGE = 0.9  # of the domain, for a gradient or stress
_MIN_EFFECTIVITY = 0.8  # ‖std‖ / ‖error‖; below it, the error is underestimated
_FUNCTION_LIMITS = 1.5, 2.25  # the largest effectivity and width from a system function
_MATRIX_LIMITS = 2, 3  # from matrices, which leave the problem's data uncertain
_MAX_INTEGRAL_ERROR = 2.6  # standard deviations; the 99% interval


class Scores(NamedTuple):
    coverage: float  # fraction of the domain where |error| ≤ 1.96 std
    vertices: float  # the same at the vertices
    effectivity: float  # ‖std‖ / ‖error‖ in L2
    width: float  # ∫ std / ∫ |error|
    integral: float  # the error of ∫ u, in its standard deviations

    def list_missed_targets(self, form: str, coarse: bool = False) -> list[str]:
        """The names of the measures that are off target. A `coarse` mesh has no upper limits."""
        max_effectivity, max_width = _FUNCTION_LIMITS if form == "function" else _MATRIX_LIMITS
        met = (
            self.coverage >= _MIN_COVERAGE,
            self.vertices >= _MIN_VERTEX_COVERAGE,
            _MIN_EFFECTIVITY <= self.effectivity <= (np.inf if coarse else max_effectivity),
            self.width <= (np.inf if coarse else max_width),
            self.integral <= _MAX_INTEGRAL_ERROR,
        )
        return [name for name, is_met in zip(self._fields, met, strict=True) if not is_met]


def solve_in_form(
    system: SystemFunction, basis: skfem.CellBasis, form: str, geometry: GeometrySpec = "auto"
) -> Solution:
    arguments = [system] if form == "function" else system(basis)
    return gpfem.solve(*arguments, basis=basis, geometry=geometry)


def compute_scores(
    u: Solution, exact: PointFunction, posterior: gpfem.Posterior | None = None
) -> Scores:
    """Measure `u.posterior` against the function `exact`, with scikit-fem's own interpolation."""
    posterior = posterior or u.posterior
    fine, p = build_quadrature_basis(posterior.basis)
    dx, error = fine.dx, exact(p) - np.asarray(fine.interpolate(np.asarray(u)))
    std = posterior.std(p.reshape(len(p), -1)).reshape(error.shape)
    vertices = posterior.basis.nodal_dofs
    at_vertices = abs(exact(posterior.basis.doflocs[:, vertices[0]]) - u[vertices])
    if np.iscomplexobj(error):  # a complex integral has no `functional`
        total = np.std(posterior.sample(30, p.reshape(len(p), -1)) @ dx.ravel())
    else:
        form = skfem.LinearForm(lambda v, _: v.reshape(-1, *v.shape[-2:]).sum(0))
        total = posterior.functional(form).std()
    return Scores(
        compute_domain_fraction(abs(error) <= 1.96 * std, dx),
        np.mean(at_vertices <= 1.96 * posterior.std()[vertices]),
        np.sqrt(np.sum(dx * std**2) / np.sum(dx * abs(error) ** 2)),
        np.sum(dx * std) / np.sum(dx * abs(error)),
        abs(np.sum(dx * error)) / total,
    )


def compute_derived_coverage(u: Solution, function: Callable, exact: PointFunction) -> float:
    """The coverage of a derived field, such as the gradient or the stress."""
    fine, p = build_quadrature_basis(
        u.posterior.basis, {1: 12, 2: 4, 3: 2}[u.posterior.basis.mesh.dim()]
    )
    error = exact(p) - function(fine.interpolate(np.asarray(u)), SimpleNamespace(x=p))
    std = u.posterior.derived(function).std(p.reshape(len(p), -1)).reshape(error.shape)
    return compute_domain_fraction(abs(error) <= 1.96 * std, fine.dx)


def compute_domain_fraction(mask: np.ndarray, dx: np.ndarray) -> float:
    """The fraction of the domain where `mask` holds, averaged over any components."""
    return np.mean(np.sum(dx * mask, axis=(-2, -1))) / dx.sum()


def build_quadrature_basis(
    basis: skfem.CellBasis, count: int | None = None
) -> tuple[skfem.CellBasis, np.ndarray]:
    fine = skfem.Basis(
        basis.mesh, basis.elem, quadrature=build_conical_rule(basis.mesh.refdom, count)
    )
    return fine, np.asarray(fine.global_coordinates())


def build_conical_rule(
    refdom: type[Refdom], count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Gauss points, collapsed onto a simplex: all weights are positive, so they measure subsets."""
    dim = refdom.dim()
    nodes, weights = np.polynomial.legendre.leggauss(count or {1: 12, 2: 6, 3: 4}[dim])
    index = np.indices([len(nodes)] * dim).reshape(dim, -1)
    X, W = (nodes[index] + 1) / 2, (weights[index] / 2).prod(axis=0)
    if refdom.nnodes == dim + 1:
        for axis in range(1, dim):
            extent = 1 - X[:axis].sum(axis=0)
            X[axis], W = X[axis] * extent, W * extent
    return X, W


class CalibrationResult(NamedTuple):
    scores: Scores | None  # None, if refused
    derived: float  # the coverage of the gradient or stress; NaN without a formula for it
    missed: list[str]
    error: EstimationError | None = None  # the cause of a refusal

    def __str__(self) -> str:
        cells = " | " * 5
        if self.scores:
            cells = "{:.1%} | {:.1%} | {:.2f} | {:.2f} | {:.2f} | ".format(*self.scores)
            cells += "" if np.isnan(self.derived) else f"{self.derived:.1%}"
        return f"{cells} | {', '.join(self.missed) or ('' if self.scores else 'none: refused')}"


def score_problem(
    problem: ScalarProblem | EngineeringProblem,
    basis: skfem.CellBasis,
    form: str,
    reference: Callable[[], PointFunction],
) -> CalibrationResult:
    """Score one problem against `reference()`. Only a coarse problem may be refused."""
    # An engineering problem's reference is a finer solve on the same polygon.
    geometry: GeometrySpec = "mesh" if isinstance(problem, EngineeringProblem) else "auto"
    u = solve_in_form(problem.assemble_system, basis, form, geometry)
    try:
        posterior = u.posterior
    except EstimationError as error:
        missed = [] if problem.coarse else [f"refused: {str(error)[:150]}"]
        return CalibrationResult(None, np.nan, missed, error)
    result = compute_scores(u, reference(), posterior)
    derived = compute_derived_coverage(u, *problem.derived) if problem.derived else np.nan
    return CalibrationResult(
        result,
        derived,
        result.list_missed_targets(form, problem.coarse)
        + ["derived"] * int(derived < _MIN_DERIVED_COVERAGE),
    )
