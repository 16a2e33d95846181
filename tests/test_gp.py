"""Meshless processes against exact solutions and dense textbook formulas."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import erf
from scipy.stats import multivariate_normal

from gpfem import Derivative, GaussianProcess, Laplacian, Matern, SquaredExponential, TensorProduct
from gpfem.gp import (
    Field,
    NormalDerivative,
    Projection,
    Wave,
    Wiener,
    at,
    average_case_error,
    chebyshev,
    coarse_to_fine,
    fixed,
    greedy,
    infer,
    integral,
    splines,
    worst_case_error,
)

SMOOTH = GaussianProcess(SquaredExponential(lengthscale=0.5, scale=1))
ROUGH = GaussianProcess(Matern(2.5, lengthscale=0.5, scale=1))
X = np.linspace(0, 1, 21)


def create_grid(*axes):
    return np.reshape(np.meshgrid(*axes, indexing="ij"), (len(axes), -1))


def evaluate_gaussian_kernel(x, y, length=0.5, scale=1.0):
    return scale**2 * np.exp(-0.5 * (np.subtract.outer(x, y) / length) ** 2)


def evaluate_sine(x):
    return np.sin(np.pi * x[0])


def assert_solves(gp, x, exact, tolerance):
    error = np.abs(gp.mean(x) - exact)
    assert error.max() < tolerance
    assert (error < 3 * gp.std(x)).all()


def test_regression_with_correlated_noise_matches_the_closed_form():
    x, y = np.array([0.1, 0.4, 0.45, 0.9]), np.array([1.0, 0.0, 0.5, 2.0])
    noise = np.diag([0.01, 0.04, 0.09, 0.09])
    noise[2, 3] = noise[3, 2] = 0.05
    gp = GaussianProcess(SMOOTH.kernels[0], mean=3.0).condition(x[:2], y[:2], [0.1, 0.2])
    gp = gp.condition(x[2:], y[2:], noise_cov=noise[2:, 2:])
    gain = evaluate_gaussian_kernel(X, x) @ np.linalg.inv(evaluate_gaussian_kernel(x, x) + noise)
    mean, cov = (
        3 + gain @ (y - 3),
        evaluate_gaussian_kernel(X, X) - gain @ evaluate_gaussian_kernel(x, X),
    )
    np.testing.assert_allclose(gp.mean(X), mean)
    np.testing.assert_allclose(gp.cov(X), cov, atol=1e-12)
    np.testing.assert_allclose(gp.interval(0.95, X)[1], mean + 1.959963985 * np.diag(cov) ** 0.5)
    draws = gp.sample(20_000, X, seed=0)
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.01)
    np.testing.assert_allclose(np.cov(draws.T), cov, atol=0.05 * cov.max())
    density = multivariate_normal(np.full(4, 3), evaluate_gaussian_kernel(x, x) + noise)
    assert gp.log_marginal_likelihood == pytest.approx(density.logpdf(y))


def test_later_changes_to_the_inputs_change_nothing():
    x, y, c = np.array([0.0, 1.0]), np.array([1.0, 2.0]), np.array([1.0, 1.0])
    gp = SMOOTH.condition(x, y, operator=c * Field(0))
    x[:] = y[:] = c[:] = 7
    np.testing.assert_allclose(gp.mean([0, 1]), [1, 2])
    np.testing.assert_allclose(SMOOTH.std([0, 1]), 1)


def test_no_observations_leave_the_prior():
    gp = SMOOTH.condition(np.empty((1, 0)), [])
    np.testing.assert_allclose(gp.cov(X), evaluate_gaussian_kernel(X, X))
    assert gp.log_marginal_likelihood == 0
    assert gp.std(np.empty((1, 0))).shape == (0,)


def test_long_queries_are_cut_into_batches_consistently():
    x = np.linspace(0, 1, 9000)
    gp, k = SMOOTH.condition([0.3], 1.0), evaluate_gaussian_kernel(x, 0.3)
    np.testing.assert_allclose([gp.mean(x), gp.std(x) ** 2], [k, 1 - k**2], atol=1e-14)


def test_bayesian_quadrature_has_the_closed_form():
    x = np.array([0.1, 0.5, 0.8])
    z = np.sqrt(np.pi / 8) * (erf(np.sqrt(2) * (1 - x)) + erf(np.sqrt(2) * x))
    prior_variance = np.sqrt(np.pi / 2) * erf(np.sqrt(2)) + (np.exp(-2) - 1) / 2
    weights = np.linalg.solve(evaluate_gaussian_kernel(x, x), z)
    result = SMOOTH.condition(x, np.exp(x)).functional(integral([0, 1]))
    assert result.mean() == pytest.approx(weights @ np.exp(x))
    assert result.var() == pytest.approx(prior_variance - weights @ z)


def test_integrals_over_cells_and_faces():
    def evaluate_source(x):
        return x[0] * x[1] ** 2

    cells = integral([0, 1, 2], [0, 1, 3], per_cell=True)
    np.testing.assert_allclose(
        cells(evaluate_source), np.outer([1 / 2, 3 / 2], [1 / 3, 26 / 3]).ravel()
    )
    np.testing.assert_allclose(
        integral(2.0, [0, 3], test=lambda x: x[1])(evaluate_source), [81 / 2]
    )


def test_operators_compose_by_the_product_rule():
    def evaluate_exp(x, derivative=()):
        return 2 ** len(derivative) * np.exp(2 * x[0])

    def evaluate_sine(x, derivative=()):
        return np.sin(x[0] + len(derivative) * np.pi / 2)

    D = Laplacian() @ (evaluate_exp * Derivative(0)) - Derivative(0) * 3  # (exp(2x) u')'' - 3 u'
    expected = np.exp(2 * X) * (3 * np.cos(X) - 4 * np.sin(X)) - 3 * np.cos(X)
    gp = GaussianProcess(SMOOTH.kernels[0], evaluate_sine)
    np.testing.assert_allclose(gp.mean(X, operator=D), expected, atol=1e-14)
    np.testing.assert_allclose(gp.mapped(D).mean(X), expected, atol=1e-14)


def test_robin_problem_on_a_disc():
    def evaluate_exact(x):
        return np.exp(x[0]) * np.cos(x[1])

    angle = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle, inside = (
        np.array([np.cos(angle), np.sin(angle)]),
        create_grid(*[np.linspace(-1, 1, 13)] * 2),
    )
    inside = inside[:, np.hypot(*inside) <= 1]
    data = evaluate_exact(circle) * (1 + circle[0] - circle[1] * np.tan(circle[1]))
    gp = GaussianProcess(SquaredExponential(lengthscale=1, scale=3))
    gp = gp.condition(circle, data, operator=Field(0) + NormalDerivative(lambda x: x))
    gp = gp.condition(inside, 0, operator=Laplacian())
    assert_solves(gp, 0.9 * inside, evaluate_exact(0.9 * inside), 1e-4)
    assert np.abs(gp.mean(0.9 * inside, operator=Laplacian())).max() < 1e-4


def test_wave_equation():
    def evaluate_exact(x):
        return np.cos(2 * np.pi * x[0]) * np.sin(np.pi * x[1])

    time, space = SquaredExponential(lengthscale=0.3, scale=1), SquaredExponential(lengthscale=0.5)
    gp = GaussianProcess(TensorProduct(time, space)).condition(create_grid([0], X), evaluate_exact)
    gp = gp.condition(create_grid([0], X), 0, operator=Derivative(0)).condition(
        create_grid(X, [0, 1]), 0
    )
    gp = gp.condition(create_grid(X, X), 0, operator=Wave(2.0))
    x = np.random.default_rng(0).random((2, 200))
    assert_solves(gp, x, evaluate_exact(x), 1e-4)


def test_system_of_equations():
    gp = GaussianProcess.joint(SMOOTH, SMOOTH)
    gp = gp.condition(X, 0, operator=Derivative(0) - Field(1))
    gp = gp.condition(X, 0, operator=Derivative(0) @ Field(1) + Field(0)).condition([0], 0)
    v = gp.split()[1].condition([0], 1)
    assert_solves(v, X, np.cos(X), 1e-5)
    assert_solves(gp.condition([0], 1, operator=Field(1)).split()[0], X, np.sin(X), 1e-5)


def test_correlated_fields_infer_the_source():
    gp = SMOOTH.mapped([Field(0), -Laplacian()]).condition(X, evaluate_sine)
    assert_solves(gp.split()[1], X, np.pi**2 * evaluate_sine([X]), 1e-2)


def test_sum_of_independent_processes():
    a = GaussianProcess(SquaredExponential(lengthscale=0.2, scale=3), mean=1.0)
    gp = a + a.centred() + GaussianProcess(SMOOTH.kernels[0], evaluate_sine)
    np.testing.assert_allclose(gp.mean(X), 1 + evaluate_sine([X]))
    np.testing.assert_allclose(
        gp.cov(X), 2 * evaluate_gaussian_kernel(X, X, 0.2, 3) + evaluate_gaussian_kernel(X, X)
    )


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-9, 1e-7])
def test_nearly_repeated_observations_are_accepted(gap):
    x = X[::4]
    once = ROUGH.condition(x, evaluate_sine)
    twice = once.condition(x + gap, evaluate_sine)
    assert_solves(
        twice, X, evaluate_sine([X]), 1.01 * np.abs(once.mean(X) - evaluate_sine([X])).max()
    )
    if gap < 1e-10:
        np.testing.assert_allclose(twice.std(X), once.std(X), atol=1e-6)


def test_interval_of_a_prior_too_smooth_for_the_data_comes_with_a_warning():
    gp = GaussianProcess(SquaredExponential(lengthscale=1, scale=1)).condition([0, 1], 0)
    gp = gp.condition(X, 4 * np.pi**2 * evaluate_sine([2 * X]), operator=-Laplacian())
    with pytest.warns(RuntimeWarning, match="too narrow"):
        assert (np.abs(gp.mean(X) - evaluate_sine([2 * X])) > 3 * gp.std(X)).any()


@pytest.mark.parametrize(("length", "height"), [(1, 1), (1e-4, 1e6)])
def test_parameters_left_out_maximise_the_marginal_likelihood(length, height):
    rng = np.random.default_rng(3)
    x = rng.random(40)
    y = 2 * np.sin(9 * x) + 0.1 * rng.standard_normal(40)

    def compute_loss(logs):
        ell, scale, noise = np.exp(logs)
        return -multivariate_normal(
            cov=evaluate_gaussian_kernel(x, x, ell, scale) + noise**2 * np.eye(40)
        ).logpdf(y)

    best = minimize(compute_loss, np.log([0.2, 2, 0.1]))
    gp = GaussianProcess(SquaredExponential()).condition(length * x, height * y, noise_std=None)
    (kernel,) = gp.kernels
    fitted = [kernel.lengthscale / length, kernel.scale / height]
    np.testing.assert_allclose(fitted, np.exp(best.x[:2]), rtol=5e-3)
    assert gp.log_marginal_likelihood + 40 * np.log(height) == pytest.approx(-best.fun, abs=1e-3)


@pytest.mark.parametrize("kernel", [Matern(3.5), SquaredExponential()])
def test_fitted_prior_covers_the_solution_of_a_pde(kernel):
    gp = GaussianProcess(kernel).condition([0, 1], 0)
    gp = gp.condition(X, lambda x: 9 * np.pi**2 * evaluate_sine(3 * x), operator=-Laplacian())
    assert_solves(gp, X, evaluate_sine([3 * X]), 1e-2)


def test_fixed_policy_is_conditioning_in_turn():
    gp = infer(SMOOTH, fixed(([0, 1], 0), (X, 2.0, 0.0, -Laplacian())))
    assert_solves(gp, X, X * (1 - X), 1e-6)


@pytest.mark.parametrize("policy", [greedy, coarse_to_fine])
def test_adaptive_policies_stop_at_the_tolerance(policy):
    candidates, spreads = np.linspace(0, 1, 200), []

    def should_stop(gp):
        spreads.append(gp.std(X).max())
        return spreads[-1] < 1e-3

    choose = policy(candidates, lambda x: np.pi**2 * evaluate_sine(x), operator=-Laplacian())
    gp = GaussianProcess(Matern(3.5, lengthscale=0.5, scale=1)).condition([0, 1], 0)
    assert_solves(infer(gp, choose, stop=should_stop), X, evaluate_sine([X]), 1e-3)
    assert spreads[-1] < 1e-3 <= spreads[-2]


def test_greedy_policy_bisects_a_brownian_bridge():
    bridge = GaussianProcess(Wiener()).condition([1], 0)
    with pytest.warns(RuntimeWarning, match="after 3 steps"):
        gp = infer(bridge, greedy(X, evaluate_sine), max_steps=3)
    np.testing.assert_allclose(X[gp.std(X) < 1e-6], [0, 0.25, 0.5, 0.75, 1])


def test_running_out_of_points_before_the_tolerance_warns():
    with pytest.warns(RuntimeWarning, match="Unfinished"):
        gp = infer(ROUGH, coarse_to_fine(X, evaluate_sine), stop=lambda gp: False)
    np.testing.assert_allclose(gp.mean(X), evaluate_sine([X]), atol=1e-10)


def test_wiener_prior_gives_the_trapezoidal_rule():
    t = np.array([0, 0.2, 0.3, 0.7, 1])
    result = GaussianProcess(Wiener()).condition(t, np.sin(t)).functional(integral(t))
    assert result.mean() == pytest.approx(np.trapezoid(np.sin(t), t), abs=1e-12)
    assert result.var() == pytest.approx(np.sum(np.diff(t) ** 3) / 12, rel=1e-4)


def test_average_and_worst_case_errors_agree():
    t, weights = np.array([0.25, 0.5, 1]), np.array([0.5, 0.1, 0.3])
    error = integral([0, *t]) - weights @ at(t)
    # The error is the integral of u' against its Peano kernel, and the Wiener norm is that of u'.
    s = (np.arange(400) + 0.5) / 400
    peano = 1 - s - weights @ (s < t[:, None])
    assert worst_case_error(Wiener(), error) == pytest.approx(np.mean(peano**2) ** 0.5, rel=1e-3)
    paths = np.random.default_rng(0).normal(0, 400**-0.5, (10_000, 400)).cumsum(axis=1)
    errors = paths.mean(axis=1) - paths[:, [99, 199, 399]] @ weights
    for drift in (0.0, 2.0):
        average = average_case_error(GaussianProcess(Wiener(), drift), error)
        assert average == pytest.approx(np.mean((errors + 0.1 * drift) ** 2) ** 0.5, rel=0.03)
    assert average_case_error(GaussianProcess(Wiener()), error) == worst_case_error(Wiener(), error)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GaussianProcess(Matern), "takes a kernel"),
        (lambda: ROUGH.condition([0, 1], [1, np.nan]), "Observation 1 has nan"),
        (lambda: ROUGH.condition([0, 1], 1j), "real number"),
        (lambda: ROUGH.condition([0, 1], 0, [1, -1]), "Observation 1 has noise_std -1"),
        (lambda: ROUGH.condition([0, 1], 0, 1, noise_cov=np.eye(2)), "either noise_std or"),
        (lambda: ROUGH.condition([0, 1], 0, noise_cov=-np.eye(2)), "semidefinite"),
        (lambda: ROUGH.condition(np.ones((5, 2)), np.ones(5)), r"\(dim, n\)"),
        (lambda: ROUGH.condition([0], 0).mean(np.ones((2, 3))), "differ in dimension"),
        (lambda: ROUGH.condition([0, 1, 0], [1, 2, 3]), "Observation 2 contradicts observation 0"),
        (lambda: SMOOTH.condition(X, np.abs(X - 0.5)), "rougher kernel"),
        (lambda: ROUGH.condition(X, 0, operator=Laplacian() @ Laplacian()), "nu >= 4.5"),
        (lambda: ROUGH.condition(np.zeros(10**6), 0), "8,000.0 GB.*gpfem.solve"),
        (lambda: ROUGH.mean(X, operator=Laplacian), "an instance"),
        (lambda: ROUGH.mean(X, operator=Derivative(1)), "no axes"),
        (lambda: ROUGH.mean(X, operator=Field(1)), r"no Field\(1\)"),
        (lambda: ROUGH.mean(X, operator=Field(1) @ Laplacian()), "Put Field last"),
        (lambda: ROUGH.mean(X, operator=Derivative(0) @ (evaluate_sine * Field(0))), "derivative="),
        (lambda: ROUGH.mean(X, operator=NormalDerivative([1, 0])), "Normals of shape"),
        (lambda: ROUGH.interval(95, X), "must be a probability"),
        (lambda: ROUGH.interval(0.95), "Points must be"),
        (lambda: ROUGH.functional(at(X)), "one functional"),
        (lambda: ROUGH.condition([0], 0).centred(), "Only priors"),
        (lambda: GaussianProcess(Matern()).condition(X, 0).std(X), "Too few observations"),
        (lambda: GaussianProcess(Matern()).condition([0, 1, 0], [1, 2, 3]).std(X), "contradicts"),
        (lambda: Laplacian() + 1, "Field"),
        (lambda: Laplacian() * Laplacian(), "with @"),
        (lambda: integral([1, 0]), "increasing"),
        (lambda: integral(0, 1), r"integral\(\[0, 1\]\)"),
        (lambda: Projection(chebyshev(3, [0, 1]), at([0, 1, 1])), "do not determine"),
        (lambda: (at(X) @ Laplacian())(splines(1, X)), "degree 2"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call()
