"""Uncertain parameters and coefficients, against Monte Carlo and quadrature on exact solutions."""

import pickle
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import skfem
from scipy import stats
from skfem.helpers import dot

import gpfem
from gpfem.inputs import Amplitudes, Coefficient, Dirichlet, Parameter, Source
from gpfem.testing.parameters import (
    assemble_fin,
    create_square_basis,
    evaluate_fin,
    evaluate_mode,
)

POINTS = np.random.default_rng(0).uniform(0.1, 0.9, (2, 12))


def solve_fin(n=16, **inputs):
    return gpfem.solve(assemble_fin, basis=create_square_basis(n), inputs=inputs).posterior


def draw_parameter(parameter, rng, size=20_000):
    if not parameter.positive:
        return rng.normal(parameter.mean, parameter.std, size)
    variance = np.log1p((parameter.std / parameter.mean) ** 2)
    return parameter.mean * np.exp(np.sqrt(variance) * rng.normal(size=size) - variance / 2)


@pytest.mark.parametrize(
    "inputs",
    [
        {"k": Parameter(mean=2, std=0.1)},
        {"k": Parameter(mean=2, std=0.6)},
        {"k": Parameter(mean=2, std=0.6, positive=True)},
        {
            "k": Parameter(mean=2, std=0.6),
            "q": Parameter(mean=1, std=0.3),
            "c": Parameter(mean=9, std=2.7),
        },
        pytest.param({"k": Parameter(mean=2, std=2, positive=True)}, marks=pytest.mark.slow),
    ],
)
def test_the_interval_covers_monte_carlo_samples(inputs):
    rng, (lower, upper) = np.random.default_rng(1), solve_fin(**inputs).interval(0.95, POINTS)
    samples = evaluate_fin(POINTS, **{name: draw_parameter(p, rng) for name, p in inputs.items()})
    assert 0.93 <= np.mean((lower <= samples) & (samples <= upper)) <= 0.99


def test_the_solution_is_that_for_the_means_and_the_variance_is_split():
    inputs = {"k": Parameter(mean=2, std=0.2, positive=True), "q": Parameter(mean=1, std=0.05)}
    u = gpfem.solve(assemble_fin, basis=(basis := create_square_basis(16)), inputs=inputs)
    np.testing.assert_allclose(u, skfem.solve(*assemble_fin(basis, k=2)), atol=1e-13)
    split = u.posterior.variance_split(POINTS)
    np.testing.assert_allclose(split["k"] / split["q"], 4, rtol=0.1)
    assert np.all(split["mesh"] < split["q"])
    assert (u.posterior.inputs["k"].mean(), u.posterior.inputs["k"].std()) == pytest.approx(
        (2, 0.2)
    )


def test_calibration_agrees_with_the_exact_posterior():
    """On a mesh whose error is far below the noise."""
    readings = evaluate_fin(POINTS, k=1.3) + np.random.default_rng(2).normal(0, 0.05, 12)
    prior = solve_fin(48, k=Parameter(mean=2, std=0.4))
    k = np.linspace(0.5, 3, 5000)
    weights = stats.norm.pdf(readings, evaluate_fin(POINTS, k=k), 0.05).prod(
        axis=1
    ) * stats.norm.pdf(k, 2, 0.4)
    mean = np.average(k, weights=weights)
    std = np.sqrt(np.average((k - mean) ** 2, weights=weights))
    at_once = prior.condition(POINTS, readings, noise_std=0.05)
    in_steps = prior.condition(POINTS[:, :5], readings[:5], 0.05).condition(
        POINTS[:, 5:], readings[5:], 0.05
    )
    for posterior in at_once, in_steps, pickle.loads(pickle.dumps(at_once)):
        assert posterior.inputs["k"].mean() == pytest.approx(mean, abs=0.15 * std)
        assert posterior.inputs["k"].std() == pytest.approx(std, rel=0.05)


@pytest.mark.parametrize("noise_std", [0.002, None])
def test_the_mesh_error_does_not_bias_the_calibration(noise_std):
    readings = evaluate_fin(POINTS, k=1.3) + np.random.default_rng(3).normal(0, 0.002, 12)
    posterior = solve_fin(8, k=Parameter(mean=2, std=0.4)).condition(POINTS, readings, noise_std)
    lower, upper = posterior.inputs["k"].interval(0.95)
    assert 1.2 < lower < 1.3 < upper < 1.4
    lower, upper = posterior.corrected().inputs["k"].interval(0.95)
    assert 1.28 < lower < 1.3 < upper < 1.32


def test_parameters_that_the_readings_cannot_separate_stay_wide():
    prior = solve_fin(k=Parameter(mean=2, std=0.4), q=Parameter(mean=1, std=0.2))
    posterior = prior.condition(POINTS, evaluate_fin(POINTS, k=2.0), 0.001)
    k, q = (posterior.inputs[name].std() for name in "kq")
    assert k == pytest.approx(0.4 / 2**0.5, rel=0.1) and q == pytest.approx(0.2 / 2**0.5, rel=0.1)
    assert posterior.functional({"k": 1.0, "q": -2.0}).std() < 0.1 * k


def test_the_next_sensor_for_a_parameter_is_where_it_has_most_effect():
    best = solve_fin(k=Parameter(mean=2, std=0.1)).next_sensor(POINTS, noise_std=0.05, target="k")
    assert evaluate_mode(best) == evaluate_mode(POINTS).max()


def test_a_parameter_combines_with_an_uncertain_load_of_zero_mean():
    load = skfem.LinearForm(lambda v, w: 20 * evaluate_mode(w.x) * v)
    inputs = {"k": Parameter(mean=2, std=0.6, positive=True), "a": Amplitudes([load], std=1.0)}
    posterior = gpfem.solve(
        partial(assemble_fin, q=0), basis=create_square_basis(16), inputs=inputs
    ).posterior
    rng, (lower, upper) = np.random.default_rng(4), posterior.interval(0.95, POINTS)
    samples = evaluate_fin(POINTS, k=draw_parameter(inputs["k"], rng), q=rng.normal(size=20_000))
    assert 0.93 <= np.mean((lower <= samples) & (samples <= upper)) <= 0.99


def test_a_parameter_combines_with_uncertain_boundary_values():
    def assemble_system(basis, k):
        return k * skfem.models.laplace.assemble(basis), basis.zeros()

    level = gpfem.Parametric(lambda x: np.ones((1, x.shape[1])), 0.25)
    inputs = {"k": Parameter(mean=2, std=0.1), "g": Dirichlet(level, mean=3.0)}
    posterior = gpfem.solve(assemble_system, basis=create_square_basis(4), inputs=inputs).posterior
    np.testing.assert_allclose(
        [posterior.mean(POINTS), posterior.std(POINTS)], [[3] * 12, [0.5] * 12], rtol=1e-3
    )


@pytest.mark.slow
def test_a_mixed_problem_takes_a_source():
    form = skfem.BilinearForm(lambda s, u, t, v, w: dot(s, t) - t.div * u + s.div * v)
    basis = create_square_basis(12).with_element(skfem.ElementTriRT1() * skfem.ElementTriP0())
    basis = skfem.Basis(basis.mesh, basis.elem, intorder=4)
    source = Source(gpfem.Parametric(lambda x: 20 * evaluate_mode(x)[None], 1.0), component=2)
    u = gpfem.solve(lambda b: (form.assemble(b), b.zeros()), basis=basis, inputs={"f": source})
    np.testing.assert_allclose(u.posterior.split()[1].std(POINTS), evaluate_fin(POINTS), atol=0.1)


@pytest.mark.slow
def test_a_permeability_is_recovered_from_pressures(tmp_path):
    script = Path(__file__).parents[1] / "docs" / "examples" / "darcy.py"
    coverage, relative_error = runpy.run_path(str(script))["main"](tmp_path)
    assert coverage >= 0.9 and relative_error < 0.5


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"h": Parameter(mean=1, std=0.1)}, TypeError, "Input 'h'.*does not accept"),
        ({"k": Parameter(mean=1, std=0)}, ValueError, "std of input 'k' must be positive"),
        ({"k": Parameter(mean=-1, std=1, positive=True)}, ValueError, "'k' is positive"),
        (
            {"k": Parameter(mean=1, std=0.5)},
            gpfem.EstimationError,
            "'k'.*indefinite.*positive=True",
        ),
        ({"k": Coefficient(gpfem.Matern(2.5), mean=1)}, TypeError, "'k' needs a kernel with all"),
    ],
)
def test_bad_input_is_named(inputs, error, message):
    with pytest.raises(error, match=message):
        solve_fin(4, **inputs)


def test_an_unused_parameter_and_the_drop_in_form_are_refused():
    basis, inputs = create_square_basis(4), {"h": Parameter(mean=1, std=0.1)}
    with pytest.raises(gpfem.EstimationError, match=r"'h' has no effect.*does not use"):
        _ = gpfem.solve(lambda basis, h: assemble_fin(basis), basis=basis, inputs=inputs).posterior
    with pytest.raises(TypeError, match="'h' needs a function"):
        gpfem.solve(*assemble_fin(basis), basis=basis, inputs=inputs)


def test_an_iteration_that_does_not_converge_is_refused(monkeypatch):
    monkeypatch.setattr("gpfem.inputs.parametric.calibration._MAX_ITERATIONS", 1)
    with pytest.raises(gpfem.EstimationError, match=r"\['k'\] did not converge"):
        solve_fin(k=Parameter(mean=2, std=0.4)).condition(
            POINTS, evaluate_fin(POINTS, k=1.0), 0.001
        )


def test_the_peak_of_a_random_field_covers_the_maxima_of_its_samples():
    inputs = {"f": Source(gpfem.Matern(2.5, lengthscale=0.1, scale=10.0))}
    basis = create_square_basis(24)
    posterior = gpfem.solve(partial(assemble_fin, q=0, c=1e3), basis=basis, inputs=inputs).posterior
    lower, upper = posterior.find_maximum().interval()
    maxima = posterior.sample(400, seed=1).max(axis=1)
    assert np.mean((lower <= maxima) & (maxima <= upper)) >= 0.93


def test_a_parameter_combines_with_the_geometry_error():
    def assemble_system(basis, k):
        A, b = k * skfem.models.laplace.assemble(basis), 4 * skfem.models.unit_load.assemble(basis)
        return skfem.condense(A, b, D=basis.get_dofs())

    basis = skfem.Basis(skfem.MeshTri.init_circle(3), skfem.ElementTriP2())
    inputs, points = {"k": Parameter(mean=1.2, std=0.2, positive=True)}, POINTS - 0.5
    prior = gpfem.solve(assemble_system, basis=basis, inputs=inputs).posterior
    posterior = prior.condition(points, 1 - (points**2).sum(axis=0), noise_std=1e-4)
    lower, upper = posterior.inputs["k"].interval(0.95)
    assert 0.98 < lower < 1 < upper < 1.02
