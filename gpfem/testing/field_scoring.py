"""Coverage and effectivity for each field of a problem from `elements`."""

import numpy as np
import skfem

import gpfem

from ..fem.tabulation import rebuild_basis
from .elements import ElementCase
from .equations import PointFunction
from .scoring import Scores, build_conical_rule

# Along each axis, by dimension. With 4 in 3D, the rule errs by more than a flux in RT2 does.
_INTEGRAL_POINTS = {1: 12, 2: 6, 3: 6}


def compute_field_scores(posterior: gpfem.Posterior, exact: PointFunction) -> Scores:
    """Measure one field against the function `exact`, with scikit-fem's own interpolation."""
    basis, u = posterior.basis, posterior.mean()
    mesh = basis.mesh

    def evaluate_errors(rule: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, ...]:
        fine = rebuild_basis(basis, mesh, rule)
        p = np.asarray(fine.global_coordinates())
        error = exact(p) - np.asarray(fine.interpolate(u))
        return error, posterior.std(p.reshape(len(p), -1)).reshape(error.shape), fine.dx

    error, std, dx = evaluate_errors(build_conical_rule(mesh.refdom))
    # Just inside each cell, since a field may jump at a vertex.
    corners = 0.9999 * mesh.refdom.p + 0.0001 * mesh.refdom.p.mean(axis=1, keepdims=True)
    at_vertices, vertex_std, _ = evaluate_errors((corners, np.ones(corners.shape[1])))
    integral = 0.0
    if np.isrealobj(u):
        total = skfem.LinearForm(lambda v, _: np.reshape(v, (-1, *v.shape[-2:])).sum(axis=0))
        # An integral may vanish by symmetry or by a constraint; the rule here is not exact.
        quadrature_error = 1e-6 * np.sum(dx * abs(error))
        std_of_integral = posterior.functional(total).std() + quadrature_error
        fine = rebuild_basis(
            basis, mesh, build_conical_rule(mesh.refdom, _INTEGRAL_POINTS[mesh.dim()])
        )
        difference = exact(np.asarray(fine.global_coordinates())) - np.asarray(fine.interpolate(u))
        integral = abs(np.sum(fine.dx * difference)) / std_of_integral
    return Scores(
        np.mean(np.sum(dx * (abs(error) <= 1.96 * std), axis=(-2, -1))) / dx.sum(),
        np.mean(abs(at_vertices) <= 1.96 * vertex_std),
        np.sqrt(np.sum(dx * std**2) / np.sum(dx * abs(error) ** 2)),
        np.sum(dx * std) / np.sum(dx * abs(error)),
        integral,
    )


def compute_gradient_scores(
    posterior: gpfem.Posterior, exact: PointFunction
) -> tuple[float, float] | None:
    """Coverage and effectivity for the gradient, or None if the element has no true one."""
    basis, gradient = posterior.basis, posterior.derived(lambda u, _: u.grad)
    fine = rebuild_basis(basis, basis.mesh, build_conical_rule(basis.mesh.refdom))
    p, fem_gradient = np.asarray(fine.global_coordinates()), fine.interpolate(posterior.mean()).grad
    if fem_gradient is None or not fem_gradient.any():
        return None
    steps = 1e-6 * np.eye(len(p))[..., None, None]
    error = np.stack([(exact(p + h) - exact(p - h)) / 2e-6 for h in steps], axis=-3) - fem_gradient
    std = gradient.std(p.reshape(len(p), -1)).reshape(error.shape)
    # The difference quotient has its own rounding, of about 1e-10.
    covered = np.average(abs(error) <= 1.96 * std + 1e-9, weights=fine.dx + 0 * std)
    return covered, np.sqrt(np.sum(fine.dx * std**2) / np.sum(fine.dx * abs(error) ** 2))


def solve_case(
    case: ElementCase, size: int
) -> tuple[int, list[tuple[gpfem.Posterior, PointFunction]]]:
    """The number of unknowns, and each field's posterior and exact solution."""
    system, exact = case.define()
    u = gpfem.solve(system, basis=case.create_basis(size))
    return len(u), list(zip(u.posterior.split(), exact, strict=True))
