"""Conditioning a finite-element posterior: against dense formulas and exact solutions."""

from functools import cache

import numpy as np
import pytest
import skfem
from scipy.stats import multivariate_normal, norm
from skfem.helpers import ddot, div, dot, grad
from skfem.models import laplace, mass, unit_load
from skfem.models.elasticity import linear_elasticity

import gpfem
from gpfem.gp import Field


def create_square_basis(n, element=None):
    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2)
    return skfem.Basis(mesh, element or skfem.ElementTriP1())


def sample_points(n, seed=0, dim=2):
    return np.random.default_rng(seed).uniform(0, 1, (dim, n))


def evaluate_sine(x):
    return np.prod(np.sin(np.pi * x), axis=0)


def assemble_poisson(basis):
    load = skfem.LinearForm(lambda v, w: len(w.x) * np.pi**2 * evaluate_sine(w.x) * v)
    return skfem.condense(laplace.assemble(basis), load.assemble(basis), D=basis.get_dofs())


def evaluate_wave(x, kind=np.sin):
    return kind(12 * (0.8 * x[0] + 0.6 * x[1]))


def evaluate_complex_wave(x):
    return evaluate_wave(x, lambda phase: np.exp(1j * phase))


def assemble_helmholtz(basis, exact=evaluate_wave):
    x = exact(basis.doflocs)
    A = (laplace.assemble(basis) - 144 * mass.assemble(basis)).astype(x.dtype)
    return skfem.condense(A, 0 * x, x=x, D=basis.get_dofs())


def compute_posterior(system, basis, form="function"):
    arguments = (system,) if form == "function" else system(basis)
    return gpfem.solve(*arguments, basis=basis).posterior


@cache
def prior(form="function"):
    return compute_posterior(assemble_poisson, create_square_basis(8), form)


def compute_coverage(posterior, exact, x):
    return np.mean(abs(posterior.mean(x) - exact(x)) <= 1.96 * posterior.std(x))


def compute_rms_error(posterior, exact, x):
    return np.sqrt(np.mean(abs(posterior.mean(x) - exact(x)) ** 2))


def condition_densely(posterior, sensors, values, noise, x):
    """The textbook formulas, on the prior's covariance."""
    n, both = sensors.shape[1], np.hstack([sensors, x])
    mean, K = posterior.mean(both), posterior.cov(both)
    gram = K[:n, :n] + noise
    gain = K[n:, :n] @ np.linalg.inv(gram)
    return mean[n:] + gain @ (values - mean[:n]), K[n:, n:] - gain @ K[:n, n:], mean[:n], gram


def assert_close(actual, expected, tolerance=1e-6):
    assert abs(actual - expected).max() <= tolerance * abs(expected).max()


@pytest.mark.parametrize("form", ["function", "matrices"])
@pytest.mark.parametrize("kind", ["exact", "each", "correlated"])
def test_agrees_with_dense_conditioning(form, kind):
    sensors, x, stds = (
        0.2 + 0.6 * sample_points(6, 3),
        sample_points(15, 1),
        np.linspace(1e-3, 4e-3, 6),
    )
    correlated = np.outer(stds, stds) * (0.5 + 0.5 * np.eye(6))
    options, noise = {
        "exact": ({}, 0),
        "each": ({"noise_std": stds}, np.diag(stds**2)),
        "correlated": ({"noise_cov": correlated}, correlated),
    }[kind]
    values = evaluate_sine(sensors)
    posterior = prior(form).condition(sensors, values, **options)
    mean, cov, expected, gram = condition_densely(prior(form), sensors, values, noise, x)
    assert_close(posterior.mean(x) - prior(form).mean(x), mean - prior(form).mean(x))
    # Right beside an exact sensor the variance may be topped up, and is never lowered.
    actual = posterior.cov(x)
    same = actual.diagonal() < (1 + 1e-6) * cov.diagonal()
    assert same.sum() >= (13 if kind == "exact" else 15)
    assert np.linalg.eigvalsh(actual - cov).min() > -1e-10 * cov.max()
    assert_close(actual[same], cov[same])
    assert posterior.std(x) == pytest.approx(np.sqrt(actual.diagonal()), rel=0.2)
    assert np.all(posterior.std(x) <= prior(form).std(x) * (1 + 1e-12))
    likelihood = multivariate_normal(expected, gram).logpdf(values)
    assert posterior.log_marginal_likelihood == pytest.approx(likelihood)
    precision = np.linalg.inv(gram)
    assert_close(
        posterior.leave_one_out(), precision @ (values - expected) / precision.diagonal() ** 0.5
    )


def test_draws_have_the_posteriors_moments():
    sensors, x = sample_points(200), np.hstack([sample_points(6, 1), sample_points(200)[:, :2]])
    for count, noise in (20, 2e-3), (200, 2e-5):
        posterior = prior().condition(sensors[:, :count], evaluate_sine, noise)
        draws, cov = posterior.sample(3000, x), posterior.cov(x)
        std = np.sqrt(cov.diagonal())
        assert abs((draws.mean(axis=0) - posterior.mean(x)) / std).max() < 0.1
        assert abs((np.cov(draws.T) - cov) / np.outer(std, std)).max() < 0.2


@pytest.mark.parametrize("count", [8, 240])
def test_steps_equal_all_at_once(count):
    sensors, x, half = sample_points(count), sample_points(20, 1), count // 2
    once = prior().condition(sensors, evaluate_sine, 1e-5)
    steps = (
        prior()
        .condition(sensors[:, half:], evaluate_sine, 1e-5)
        .condition(sensors[:, :half], evaluate_sine, 1e-5)
    )
    assert_close(steps.mean(x) - evaluate_sine(x), once.mean(x) - evaluate_sine(x))
    assert_close(steps.cov(x), once.cov(x))
    assert steps.log_marginal_likelihood == pytest.approx(once.log_marginal_likelihood)


@pytest.mark.parametrize("form", ["function", "matrices"])
@pytest.mark.parametrize("count", [5, 200])
def test_sensors_correct_an_under_resolved_wave(form, count):
    before, sensors, x = (
        compute_posterior(assemble_helmholtz, create_square_basis(24), form),
        sample_points(count),
        sample_points(1000, 1),
    )
    noise = 1e-4 * np.random.default_rng(2).normal(size=count)
    after = before.condition(sensors, evaluate_wave(sensors) + noise, 1e-4)
    assert (
        compute_rms_error(after, evaluate_wave, x) < compute_rms_error(before, evaluate_wave, x) / 5
    )
    assert compute_coverage(after, evaluate_wave, x) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("form", ["function", "matrices"])
@pytest.mark.parametrize("count", [3, 40, 600])
@pytest.mark.parametrize("dim", [1, 2])
def test_exact_observations_are_met_and_the_interval_stays_open(form, count, dim):
    line = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 13)), skfem.ElementLineP1())
    before = prior(form) if dim == 2 else compute_posterior(assemble_poisson, line, form)
    sensors, x = sample_points(count, dim=dim), sample_points(1000, 1, dim)
    after = before.condition(sensors, evaluate_sine)
    assert abs(after.mean(sensors) - evaluate_sine(sensors)).max() < 1e-9
    assert after.std(sensors).max() < 1e-7
    assert compute_coverage(after, evaluate_sine, x) >= 0.9
    assert compute_rms_error(after, evaluate_sine, x) / 2 < after.error() < before.error() / 2


def test_one_exact_sensor_does_not_determine_a_corner_cell():
    """The enriched space has one free function there, so exact conditioning leaves no variance."""
    sensor, x = np.array([[0.02], [0.93]]), np.array([[0.01, 0.09], [0.89, 0.985]])
    assert condition_densely(prior(), sensor, evaluate_sine(sensor), 0, x)[1].max() < 1e-15
    assert compute_coverage(prior().condition(sensor, evaluate_sine), evaluate_sine, x) == 1


def test_observations_at_every_dof_include_the_dirichlet_ones():
    x = prior().basis.doflocs
    after = prior().condition(None, evaluate_sine(x))
    assert_close(after.mean(), evaluate_sine(x), 1e-9)
    assert compute_coverage(after, evaluate_sine, sample_points(500)) >= 0.9


@pytest.mark.parametrize("count", [1, 5, 300])
@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize(
    "wrong", [lambda x: evaluate_sine(x) + 0.5, lambda x: 1.4 * evaluate_sine(x)]
)
def test_a_wrong_model_is_refused(count, noise, wrong):
    with pytest.raises(ValueError, match=r"contradict the model.*Sensor \d+"):
        prior().condition(0.2 + 0.6 * sample_points(count), wrong, noise)


def test_leave_one_out_identifies_the_outlier():
    sensors = sample_points(30)
    values = evaluate_sine(sensors) + 0.01 * np.random.default_rng(1).normal(size=30)
    values[17] += 0.05
    assert np.argmax(abs(prior().condition(sensors, values, 0.01).leave_one_out())) == 17
    values[17] += 1
    with pytest.raises(ValueError, match="Sensor 17 ") as refusal:
        prior().condition(sensors, values, 0.01)
    assert np.argmax(abs(refusal.value.leave_one_out)) == 17


def test_noise_is_fitted():
    sensors = sample_points(200)
    values = evaluate_sine(sensors) + 0.03 * np.random.default_rng(1).normal(size=200)
    assert prior().condition(sensors, values, None).fitted["noise_std"] == pytest.approx(
        0.03, rel=0.15
    )


def test_functionals_and_derivatives_are_sensors():
    def assemble_left_half(basis):
        return skfem.LinearForm(lambda v, w: v * (w.x[0] < 0.5)).assemble(basis)

    after = prior().condition([unit_load, assemble_left_half], [4 / np.pi**2, 2 / np.pi**2])
    assert after.functional(unit_load).mean() == pytest.approx(4 / np.pi**2)
    assert after.functional(unit_load).std() < 1e-7
    assert (
        compute_rms_error(after, evaluate_sine, sample_points(200))
        < compute_rms_error(prior(), evaluate_sine, sample_points(200)) / 5
    )

    x = sample_points(4)
    gradients = np.pi * np.cos(np.pi * x[0]) * np.sin(np.pi * x[1])
    for after in (
        prior().condition(x, gradients, operator=gpfem.Derivative(0)),
        prior().condition(x, gradients, operator=lambda u, _: grad(u)[0]),
        prior().derived(lambda u, _: grad(u)).condition(x, gradients, operator=Field(0)).solution,
    ):
        assert_close(after.derived(lambda u, _: grad(u)[0]).mean(x), gradients)
        assert (
            compute_rms_error(after, evaluate_sine, sample_points(200))
            < compute_rms_error(prior(), evaluate_sine, sample_points(200)) / 2
        )


def test_components_of_a_vector_field():
    def evaluate_exact(x):  # free of divergence and harmonic, so it needs no load
        return np.exp(2 * x[0]) * np.array([np.cos(2 * x[1]), -np.sin(2 * x[1])])

    def assemble_system(basis):
        x = basis.zeros()
        for i, dofs in enumerate(basis.split_indices()):
            x[dofs] = evaluate_exact(basis.doflocs[:, dofs])[i]
        return skfem.condense(
            linear_elasticity(1, 1).assemble(basis), 0 * x, x=x, D=basis.get_dofs()
        )

    before = compute_posterior(
        assemble_system, create_square_basis(6, skfem.ElementVector(skfem.ElementTriP1()))
    )
    sensors, x = sample_points(5), sample_points(300, 1)
    second = before.condition(sensors, evaluate_exact(sensors)[1], operator=Field(1))
    assert_close(second.mean(sensors)[1], evaluate_exact(sensors)[1])
    assert second.std(sensors)[0].min() > 1e3 * second.std(sensors)[1].max()
    both = before.condition(sensors, evaluate_exact(sensors), np.full(5, 1e-9))
    assert_close(both.mean(sensors), evaluate_exact(sensors))
    assert (
        compute_coverage(both, evaluate_exact, x) >= 0.9
        and compute_rms_error(both, evaluate_exact, x)
        < compute_rms_error(before, evaluate_exact, x) / 5
    )
    with pytest.raises(ValueError, match=r"shape \(2, 5\).*Field"):
        before.condition(sensors, evaluate_exact(sensors)[1])


@pytest.mark.parametrize("count", [5, 200])
def test_velocity_sensors_inform_a_calibrated_interval_for_the_pressure(count):
    def evaluate_flow(x):  # with a pressure of zero
        sines, cosines = np.sin(3 * x), np.cos(3 * x)
        return np.array([sines[0] * cosines[1], -cosines[0] * sines[1]])

    @skfem.BilinearForm
    def stokes_form(u, p, v, q, _):
        return ddot(grad(u), grad(v)) - p * div(v) - q * div(u)

    def assemble_system(basis):
        load = skfem.LinearForm(lambda v, _, w: 18 * dot(evaluate_flow(w.x), v)).assemble(basis)
        x, walls = basis.zeros(), [basis.get_dofs().all(f"u^{i}^1") for i in (1, 2)]
        for i, dofs in enumerate(walls):
            x[dofs] = evaluate_flow(basis.doflocs[:, dofs])[i]
        D = np.concatenate([*walls, basis.nodal_dofs[2, :1]])
        return skfem.condense(stokes_form.assemble(basis), load, x=x, D=D)

    element = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
    before, x = (
        compute_posterior(assemble_system, create_square_basis(5, element)).split()[0],
        sample_points(300, 1),
    )
    after = before.condition(sample_points(count), evaluate_flow)
    assert (
        compute_coverage(after, evaluate_flow, x) >= 0.9
        and compute_rms_error(after, evaluate_flow, x)
        < compute_rms_error(before, evaluate_flow, x) / 3
    )
    assert compute_coverage(after.solution.split()[1], lambda x: 0 * x[0], x) >= 0.9


def test_a_complex_field():
    before = compute_posterior(
        lambda basis: assemble_helmholtz(basis, evaluate_complex_wave), create_square_basis(24)
    )
    sensors, x = sample_points(6), sample_points(300, 1)
    after = before.condition(sensors, evaluate_complex_wave, 0.02)
    mean, cov, *_ = condition_densely(
        before, sensors, evaluate_complex_wave(sensors), 4e-4 * np.eye(6), x[:, :10]
    )
    assert_close(after.mean(x[:, :10]), mean)
    assert_close(after.cov(x[:, :10]), cov)
    assert (
        compute_coverage(after, evaluate_complex_wave, x) >= 0.9
        and compute_rms_error(after, evaluate_complex_wave, x)
        < compute_rms_error(before, evaluate_complex_wave, x) / 5
    )
    with pytest.raises(ValueError, match="Observation 6 contradicts observation 2"):
        before.condition(sensors[:, [*range(6), 2]], [*evaluate_complex_wave(sensors), 0])


def test_corrected_keeps_the_observations():
    sensors, x = sample_points(5), sample_points(50, 1)
    moved = sensors.copy()
    conditioned = prior().condition(moved, evaluate_sine)
    moved[:] = 0.5
    first, second = conditioned.corrected(), prior().corrected().condition(sensors, evaluate_sine)
    assert abs(first.mean(sensors) - evaluate_sine(sensors)).max() < 1e-12
    assert_close(first.mean(x) - evaluate_sine(x), second.mean(x) - evaluate_sine(x))
    assert compute_rms_error(first, evaluate_sine, x) < compute_rms_error(
        prior().corrected(), evaluate_sine, x
    )


def test_a_conditioned_posterior_exports():
    after = prior().condition(sample_points(5), evaluate_sine, 1e-3)
    grid = after.to_pyvista(samples=1)
    assert_close(grid["mean"], after.mean(grid.points.T[:2]))
    assert_close(grid["std"], after.std(grid.points.T[:2]))
    assert np.linalg.norm(grid["error"]) == pytest.approx(
        np.sqrt(np.mean(after.std(sample_points(4000)) ** 2)), rel=0.1
    )
    assert after.error("energy") < prior().error("energy")


def test_exceedance():
    x = np.array([[0.5, 0.45, 0.3], [0.5, 0.55, 0.3]])
    mean, cov = prior().mean(x), prior().cov(x)
    assert prior().exceedance(0.98, x) == pytest.approx(norm(mean, prior().std(x)).sf(0.98))
    below = multivariate_normal(mean, cov, seed=0).cdf(np.full(3, 0.99))
    assert prior().exceedance(0.99, x, anywhere=True) == pytest.approx(1 - below, abs=0.03)
    assert (
        prior().exceedance(2.0, anywhere=True) == 0 and prior().exceedance(0.5, anywhere=True) == 1
    )


def test_next_sensor_is_the_best_by_brute_force():
    candidates, target = sample_points(12), sample_points(7, 1)
    left = [
        np.trace(condition_densely(prior(), x[:, None], 0, 1e-4, target)[1]) for x in candidates.T
    ]
    best = prior().next_sensor(candidates, 0.01, target)
    assert np.array_equal(best, candidates[:, [np.argmin(left)]])


def test_a_repeated_exact_observation_is_accepted():
    for count in 4, 300:
        sensors, x = sample_points(count), sample_points(20, 1)
        once = prior().condition(sensors, evaluate_sine)
        twice = once.condition(sensors[:, :2], evaluate_sine)
        assert_close(twice.mean(x) - evaluate_sine(x), once.mean(x) - evaluate_sine(x), 1e-4)
        assert_close(twice.std(x), once.std(x), 1e-4)
    assert prior().condition(np.empty((2, 0)), []).mean() == pytest.approx(prior().mean())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": [[0.2, 0.5, 1.5], [0.2, 0.5, 0.5]]}, "Point 2.*outside"),
        ({"points": [[0.2, 0.5, np.nan], [0.2, 0.5, 0.5]]}, "finite"),
        ({"values": [0.35, np.nan, 0.8]}, "Observation 1 has nan"),
        ({"values": [0.35, 1.0]}, "3 of them"),
        ({"values": [0.35, 1j, 0.8]}, "real number"),
        ({"noise_std": [0.1, 0.1, -0.1]}, "Observation 2 has noise_std -0.1"),
        ({"noise_std": np.eye(3)}, "noise_cov"),
        ({"noise_cov": -np.eye(3)}, "positive semidefinite"),
        ({"operator": gpfem.Laplacian()}, "second derivatives"),
        ({"operator": Field(1)}, "component 1"),
        (
            {"points": [[0.2, 0.5, 0.2], [0.2, 0.5, 0.2]], "values": [0.345, 1.0, 0.346]},
            "Observation 2 contradicts observation 0",
        ),
        ({"points": [[0.2, 0.5, 0.0], [0.2, 0.5, 0.5]]}, "Sensor 2 "),
    ],
)
def test_invalid_input_is_reported(change, message):
    arguments = {"points": [[0.2, 0.5, 0.7], [0.2, 0.5, 0.5]], "values": [0.345, 1.0, 0.809]}
    with pytest.raises(ValueError, match=message):
        prior().condition(**arguments | change)
