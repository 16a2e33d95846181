"""The posterior's methods agree with each other, with exact errors, and with a dense oracle."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp
import skfem
import sympy
from scipy.sparse.linalg import aslinearoperator
from skfem import Basis, ElementTriP1, ElementTriP2, LinearForm, MeshTri, condense
from skfem.helpers import dot, grad
from skfem.models import laplace, mass, unit_load

import gpfem
from gpfem.estimators.base import ErrorMode
from gpfem.gp.gaussian import Gaussian
from gpfem.posterior import get_estimate
from gpfem.priors import RecoveryPrior
from gpfem.priors.series import condition_series_prior
from gpfem.testing.domains import (
    create_line,
    create_lshape,
    create_quad_square,
    create_square,
    create_unstructured_square,
)
from gpfem.testing.equations import ScalarProblem, x, y
from gpfem.testing.scoring import CALL_FORMS, compute_scores, solve_in_form

POINTS = np.random.default_rng(0).random((2, 12))
both_forms = pytest.mark.parametrize("form", CALL_FORMS)


def evaluate_exact(p):
    return np.sin(np.pi * p[0]) * np.sin(np.pi * p[1])


def evaluate_exact_gradient(p):
    return np.pi * np.cos(np.pi * p) * np.sin(np.pi * p[::-1])


def assemble_sine(basis, k=3.0):
    f = LinearForm(lambda v, w: 2 * np.pi**2 * k * evaluate_exact(w.x) * v).assemble(basis)
    return condense(k * laplace.assemble(basis), f, D=basis.get_dofs())


@cache
def solution(form="function"):
    return solve_in_form(assemble_sine, Basis(create_unstructured_square(12), ElementTriP1()), form)


@both_forms
def test_the_methods_agree(form):
    u = solution(form)
    posterior, nodes = u.posterior, u.posterior.basis.doflocs
    np.testing.assert_array_equal(posterior.mean(), u)
    np.testing.assert_allclose(posterior.mean(POINTS), posterior.basis.probes(POINTS) @ u)
    np.testing.assert_allclose(posterior.std(nodes), posterior.std(), atol=1e-12)
    mean, std, cov = posterior.mean(POINTS), posterior.std(POINTS), posterior.cov(POINTS)
    lower, upper = posterior.interval(0.6826894921, POINTS)
    np.testing.assert_allclose([mean - lower, upper - mean], [std, std], rtol=1e-8)
    np.testing.assert_allclose(np.sqrt(cov.diagonal()), std, rtol=0.15)
    assert np.linalg.eigvalsh(cov).min() > 0
    draws = posterior.sample(4000, POINTS, seed=1)
    assert abs((draws.mean(axis=0) - mean) / std).max() < 0.08
    assert abs((np.cov(draws.T) - cov) / np.outer(std, std)).max() < 0.1
    value = posterior.functional(lambda basis: basis.point_source(POINTS[:, 0]))
    assert (value.mean(), value.var()) == pytest.approx((mean[0], cov[0, 0]))


@both_forms
def test_norms_are_those_of_the_exact_error(form):
    u = solution(form)
    fine = Basis(u.posterior.basis.mesh, ElementTriP1(), intorder=8)
    p, field = np.asarray(fine.global_coordinates()), fine.interpolate(u)
    gradients = np.sum(fine.dx * (evaluate_exact_gradient(p) - grad(field)) ** 2, axis=(0, 2))
    values = np.sum(fine.dx * (evaluate_exact(p) - field) ** 2, axis=1)
    for norm, squares in {"L2": values, "H1": gradients, "energy": 3 * gradients}.items():
        cells = u.posterior.error(norm, per_cell=True)
        assert np.linalg.norm(cells) == pytest.approx(u.posterior.error(norm))
        assert 0.95 < np.linalg.norm(cells) / np.sqrt(squares.sum()) < 1.5
        assert np.corrcoef(cells, np.sqrt(squares))[0, 1] > 0.9


@both_forms
def test_integrals_and_fluxes_are_covered(form):
    flux = LinearForm(lambda v, w: dot(grad(v), w.n))
    for functional, exact_value in (
        (unit_load, 4 / np.pi**2),
        (lambda basis: flux.assemble(basis.boundary()), -8.0),
    ):
        value = solution(form).posterior.functional(functional)
        assert abs(value.mean() - exact_value) < 1.96 * value.std() < 0.05 * abs(exact_value)


@both_forms
def test_a_derived_field_has_calibrated_intervals(form):
    points = np.random.default_rng(1).random((2, 2000))
    flux = solution(form).posterior.derived(lambda u, w: -(1 + w.x[0]) * grad(u))
    error, std = (
        flux.mean(points) + (1 + points[0]) * evaluate_exact_gradient(points),
        flux.std(points),
    )
    assert np.mean(abs(error) <= 1.96 * std) > 0.95
    assert 0.8 < np.linalg.norm(std) / np.linalg.norm(error) < 1.6
    assert flux.error() == pytest.approx(np.linalg.norm(std) / np.sqrt(2000), rel=0.1)


def test_the_error_is_galerkin_orthogonal_to_the_trial_space():
    """Samples of the error lie in the kernel of the projection; scikit-fem's P2 is the oracle."""
    basis = Basis(create_unstructured_square(24), ElementTriP1(), intorder=6)
    posterior, enriched_basis = (
        gpfem.solve(assemble_sine, basis=basis).posterior,
        basis.with_element(ElementTriP2()),
    )
    B = laplace.assemble(enriched_basis, basis)[basis.complement_dofs(basis.get_dofs())]
    errors = posterior.sample(5, enriched_basis.doflocs) - posterior.mean(enriched_basis.doflocs)
    assert np.linalg.norm(B @ errors.T) < 1e-6 * np.linalg.norm(abs(B) @ abs(errors.T))


@both_forms
def test_results_repeat_and_survive_pickling(form):
    first = solution(form).posterior
    again = solve_in_form(assemble_sine, first.basis, form).posterior
    for other in again, pickle.loads(pickle.dumps(first)):
        np.testing.assert_array_equal(other.std(), first.std())
        np.testing.assert_array_equal(other.cov(POINTS), first.cov(POINTS))
        np.testing.assert_array_equal(other.sample(2, seed=5), first.sample(2, seed=5))
        assert other.functional(unit_load).std() == first.functional(unit_load).std()


@pytest.mark.slow
@both_forms
@pytest.mark.parametrize(
    ("mesh", "element"), [(create_unstructured_square, ElementTriP2), (create_lshape, ElementTriP1)]
)
@pytest.mark.parametrize("seed", range(2))
def test_numbering_motion_units_and_offsets_change_nothing(form, mesh, element, seed):
    """The same part at 2 mm and 350 K, turned, renumbered and a metre from the origin."""
    rng, mesh = np.random.default_rng(seed), mesh(12)
    turn = np.linalg.qr(rng.normal(size=(2, 2)))[0]
    order = rng.permutation(mesh.nvertices)

    def compute_posterior(mesh, map_to_original, size, k, gain, offset):
        def assemble_system(basis):
            f = LinearForm(
                lambda v, w: np.cos(map_to_original(w.x)[0] + 2 * map_to_original(w.x)[1]) * v
            )
            g = offset + gain * np.exp(map_to_original(basis.doflocs)[0])
            b = gain * k / size**2 * f.assemble(basis)
            return condense(k * laplace.assemble(basis), b, x=g, D=basis.get_dofs())

        return solve_in_form(assemble_system, Basis(mesh, element()), form).posterior

    def assemble_transformed(p):
        return 2e-3 * turn @ p + 1

    def map_to_original(p):
        return np.tensordot(turn.T, np.asarray(p) - 1, 1) / 2e-3

    cells = rng.permutation(np.argsort(order)[mesh.t], axis=1)
    part = compute_posterior(
        MeshTri(assemble_transformed(mesh.p[:, order]), cells), map_to_original, 2e-3, 400, -5, 350
    )
    unit = compute_posterior(mesh, np.asarray, 1, 1, 1, 0)
    np.testing.assert_allclose(
        part.cov(assemble_transformed(POINTS)).diagonal() / 25,
        unit.cov(POINTS).diagonal(),
        rtol=0.1,
    )
    assert part.error() == pytest.approx(5 * 2e-3 * unit.error(), rel=0.05)


@both_forms
@pytest.mark.parametrize(
    ("mesh", "element", "f", "u"),
    [
        (skfem.MeshLine().refined(4), skfem.ElementLineP1, 0, lambda p: 350 + p[0]),
        (create_unstructured_square(10), ElementTriP1, 0, lambda p: 350 + p[0] - 2 * p[1]),
        (create_unstructured_square(40), ElementTriP1, 0, lambda p: 0 * p[0]),
        (create_unstructured_square(40), ElementTriP2, -2, lambda p: p[0] ** 2 + p[0] * p[1]),
        (skfem.MeshTet().refined(3), skfem.ElementTetP1, 0, lambda p: p.sum(axis=0)),
    ],
)
def test_a_solution_in_the_trial_space_gets_an_interval_at_rounding_level(
    form, mesh, element, f, u
):
    def assemble_system(basis):
        b = f * unit_load.assemble(basis)
        return condense(laplace.assemble(basis), b, x=u(basis.doflocs), D=basis.get_dofs())

    basis = Basis(mesh, element())
    solution, exact_value = solve_in_form(assemble_system, basis, form), u(basis.doflocs)
    assert solution.posterior.std().max() <= 1e-11 * abs(exact_value).max()
    assert np.mean(abs(solution - exact_value) <= 1.96 * solution.posterior.std()) > 0.95


@both_forms
def test_nafems_t4_is_inside_its_interval(form):
    """NAFEMS benchmark T4: 18.25 °C at (0.6, 0.2)."""

    def assemble_system(basis):
        cooled = basis.boundary(lambda p: (p[0] > 0.599) | (p[1] > 0.999))
        A = 52 * laplace.assemble(basis) + 750 * mass.assemble(cooled)
        D = basis.get_dofs(lambda p: p[1] == 0)
        return condense(A, basis.zeros(), x=100 * basis.ones(), D=D)

    mesh = MeshTri.init_tensor(np.linspace(0, 0.6, 7), np.linspace(0, 1, 11))
    posterior = solve_in_form(assemble_system, Basis(mesh, ElementTriP1()), form).posterior
    (lower,), (upper,) = posterior.interval(points=[[0.6], [0.2]])
    assert lower < 18.25 < upper
    assert upper - lower < 8 * abs(posterior.mean([0.6, 0.2])[0] - 18.25)


@pytest.mark.slow
@pytest.mark.parametrize("n", [14, 40])
@pytest.mark.parametrize("jump", ["source", "coefficient"])
def test_data_that_jump_inside_cells_are_covered(jump, n):
    r2, a2 = (x - 0.52) ** 2 + (y - 0.47) ** 2, 0.21**2
    outside = -a2 / 4 * (1 + sympy.log(r2 / a2)) if jump == "source" else r2 - 0.9 * a2
    u = sympy.Piecewise((-r2 / 4 if jump == "source" else r2 / 10, r2 < a2), (outside, True))
    k = sympy.Piecewise((1 if jump == "source" else 10, r2 < a2), (1, True))
    problem = ScalarProblem(jump, u, create_square, (n,), k=k)
    result = compute_scores(
        gpfem.solve(problem.assemble_system, basis=problem.create_basis(n)), problem.exact
    )
    assert not result.list_missed_targets("function")


def test_a_singularity_along_the_boundary_is_covered():
    """NIST 7: no two cells disagree about the gradient across it."""
    problem = ScalarProblem("", x**0.6, create_square, (32,))
    result = compute_scores(
        gpfem.solve(problem.assemble_system, basis=problem.create_basis(32)), problem.exact
    )
    assert not result.list_missed_targets("function")


def test_the_two_parts_of_the_recovery_prior_add_up():
    """Proposition 5 on a vector, against the dense formula."""
    rng = np.random.default_rng(0)
    mean, modes, noise, V, W = (rng.normal(size=s) for s in (6, (6, 2), (6, 5), (6, 3), (3, 6)))
    P, K = V @ np.linalg.solve(W @ V, W), modes @ modes.T + noise @ noise.T
    projection, Q = aslinearoperator(P), np.eye(6) - P
    projection.complement = aslinearoperator(Q)
    process = RecoveryPrior(Gaussian(mean, modes, aslinearoperator(noise)), projection).process
    np.testing.assert_allclose(process.mean, P @ mean)
    np.testing.assert_allclose(
        process.compute_covariance(sp.eye(6).tocsr()), P @ K @ P.T + Q @ K @ Q.T
    )


def test_graded_cells_contain_the_solution():
    """Grading slants the cells inside a quadrilateral, off its reference coordinates."""
    mesh = create_quad_square(6, -1.0).remove_elements(lambda p: (p[0] > 0) & (p[1] < 0))
    basis = Basis(mesh, skfem.ElementQuad2())

    def assemble_system(basis):
        b, x = unit_load.assemble(basis), 1000 * basis.doflocs[0]
        return condense(laplace.assemble(basis), b, x=x, D=basis.get_dofs())

    u = gpfem.solve(assemble_system, basis=basis)
    assert u.posterior.std().max() < 0.05  # the slope is in the trial space, and has no error
    np.testing.assert_allclose(u.posterior.mean(basis.doflocs), u, atol=1e-3)


@both_forms
def test_a_slope_in_the_middle_of_a_line_cell_is_covered(form):
    problem, middles = (
        ScalarProblem("", sympy.exp(2 * x), create_line, (10,)),
        np.arange(0.05, 1, 0.1),
    )
    gradient = solve_in_form(
        problem.assemble_system, problem.create_basis(10), form
    ).posterior.derived(lambda u, _: grad(u))
    assert np.all(
        abs(gradient.mean(middles) - 2 * np.exp(2 * middles)) < 1.96 * gradient.std(middles)
    )


def test_many_points_and_points_on_the_boundary_are_found():
    """scikit-fem's `probes` would need 20 GB here, and rejects some points on a boundary."""
    basis = Basis(create_unstructured_square(64), ElementTriP1())
    posterior = gpfem.solve(
        lambda b: condense(laplace.assemble(b), b.zeros(), x=b.doflocs[0], D=b.get_dofs()),
        basis=basis,
    ).posterior
    points = np.random.default_rng(0).random((2, 100_000))
    points[0, :1000], points[1, 1000:2000] = 1, 0
    np.testing.assert_allclose(posterior.mean(points), points[0], atol=1e-12)


def test_no_points_give_empty_results():
    posterior, none = solution().posterior, np.empty((2, 0))
    assert posterior.mean(none).shape == posterior.std(none).shape == (0,)
    assert posterior.cov(none).shape == (0, 0)
    assert posterior.sample(3, none).shape == (3, 0)


BAD = {
    r"Point 1, .* is outside the mesh": lambda p: p.std([[0.5, 1.5], [0.5, 0.5]]),
    "transposed": lambda p: p.mean(POINTS.T),
    "finite real": lambda p: p.cov([[np.nan], [0.5]]),
    "probability": lambda p: p.interval(95),
    "number of draws": lambda p: p.sample(POINTS),
    "'L2', 'H1' or 'energy'": lambda p: p.error("l1"),
    "one finite weight a DOF": lambda p: p.functional(lambda _: np.ones(3)),
    "GB": lambda p: p.cov(np.full((2, 100_000), 0.5)),
}


@pytest.mark.parametrize("message", BAD)
def test_invalid_input_is_reported(message):
    with pytest.raises(ValueError, match=message):
        BAD[message](solution().posterior)


def test_std_and_samples_have_the_uncorrelated_component_of_the_covariance():
    basis = Basis(create_unstructured_square(12), ElementTriP1())
    posterior = solve_in_form(assemble_sine, basis, "function").posterior
    points = basis.doflocs[:, basis.complement_dofs(basis.get_dofs())]
    cov = posterior.cov(points)
    np.testing.assert_allclose(posterior.std(points), np.sqrt(cov.diagonal()), rtol=0.2)
    errors = posterior.sample(200, points) - posterior.mean(points)
    whitened = np.linalg.solve(np.linalg.cholesky(cov), errors.T)
    assert whitened.var() == pytest.approx(1, rel=0.05)


def test_the_probes_estimate_the_projected_noise():
    basis = Basis(create_unstructured_square(12), ElementTriP1())
    estimate = get_estimate(solve_in_form(assemble_sine, basis, "function").posterior)
    modes = replace(estimate.modes, low_rank=(ErrorMode(0 * estimate.error, "estimate"),))
    noise = condition_series_prior(0 * estimate.error, modes, estimate.build_projection("galerkin"))
    rows = estimate.field.restriction
    expected = noise.compute_covariance(rows).diagonal()
    assert abs(noise.compute_variance(rows) - expected).sum() < 0.1 * expected.sum()
