"""Uncertain inputs: against a dense joint Gaussian from scikit-fem, and exact solutions."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import skfem
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal
from skfem.models import laplace, mass, unit_load
from skfem.models.elasticity import linear_elasticity
from test_sensors import assert_close, compute_coverage, evaluate_sine, sample_points

import gpfem
from gpfem.inputs import Amplitudes, Dirichlet, Flux, Level, Source, Uniform
from gpfem.inputs.kernel_root import build_kernel_root
from gpfem.posterior import get_estimate
from gpfem.testing.sensors import assemble_homogeneous, compute_sensor_coverage, solve_for_sources

DOCS = Path(__file__).parents[1] / "docs"
KERNEL = gpfem.Matern(1.5, lengthscale=0.5, scale=1.0)
CONSTANT = gpfem.Parametric(lambda x: np.ones(x.shape[1]))


def create_square_basis(n, element=None):
    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2).with_defaults()
    mesh = mesh.with_subdomains({"half": lambda x: x[0] < 0.5})
    return skfem.Basis(mesh, element or skfem.ElementTriP1())


def create_line_basis(n):
    mesh = skfem.MeshLine(np.linspace(0, 1, n + 1))
    mesh = mesh.with_boundaries({"left": lambda x: x[0] == 0, "right": lambda x: x[0] == 1})
    return skfem.Basis(mesh, skfem.ElementLineP1())


def assemble_unconstrained(basis):
    return laplace.assemble(basis), basis.zeros()


def solve_with_inputs(system, basis, inputs, form="function"):
    arguments = (system,) if form == "function" else system(basis)
    return gpfem.solve(*arguments, basis=basis, inputs=inputs)


@skfem.LinearForm
def ramp_form(v, w):
    return w.x[1] * v


def build_joint_oracle(floating):
    """Inputs, and their map to the quadratic solution and their covariance, by dense algebra."""
    inputs = {
        "f": Source(4 * KERNEL, mean=1.0, on="half"),
        "g": Flux(KERNEL, mean=lambda x: -x[1], on="right"),
        "a": Amplitudes([ramp_form], mean=0.5, std=2.0),
        "d": Level(mean=3.0, std=2.0) if floating else Dirichlet(KERNEL, mean=3.0, on="left"),
    }
    prior = solve_with_inputs(assemble_unconstrained, create_square_basis(4), inputs).posterior
    basis = skfem.Basis(
        get_estimate(prior).space.mesh, skfem.ElementTriP2()
    )  # as gpfem has graded it
    x, A, fractions = basis.doflocs, laplace.assemble(basis).toarray(), unit_load.assemble(basis)
    half, right, left = (np.flatnonzero(m) for m in (x[0] <= 0.5, x[0] == 1, x[0] == 0))
    loads = np.column_stack([
        mass.assemble(skfem.Basis(basis.mesh, basis.elem, elements="half")).toarray()[:, half],
        mass.assemble(basis.boundary("right")).toarray()[:, right],
        ramp_form.assemble(basis),
    ])  # fmt: skip
    if floating:
        bordered = np.block([[A, fractions[:, None]], [fractions, 0]])
        S = np.linalg.solve(bordered, np.vstack([loads, 0 * loads[0]]))[:-1]
        S, last = np.column_stack([S, np.ones(basis.N)]), 4.0
    else:
        A[left], loads[left] = np.eye(basis.N)[left], 0
        S, last = (
            np.linalg.solve(A, np.hstack([loads, np.eye(basis.N)[:, left]])),
            KERNEL(x[:, left]),
        )
    K = block_diag(4 * KERNEL(x[:, half]), KERNEL(x[:, right]), 4.0, last)
    return prior, basis, S, K, x[:, half], loads.sum(axis=0), len(half) + len(right)


@pytest.mark.parametrize("floating", [False, True])
def test_the_joint_posterior_agrees_with_a_dense_one(floating):
    prior, basis, S, K, nodes, totals, amplitude = build_joint_oracle(floating)
    sensors, x, q = sample_points(5), sample_points(8, 1), nodes.shape[1]
    both, values = np.hstack([sensors, x]), np.array([3.5, 3.2, 3.6, 3.3, 3.0])
    # The mesh error is the one thing that the oracle takes from gpfem.
    mesh, rows = (
        prior._inference.state.prior.distribution.parts["mesh"],
        get_estimate(prior).field.build_rows(both),
    )
    maps = np.vstack([basis.probes(both) @ S, np.eye(len(K))[[*range(q), amplitude]]])
    mean = np.concatenate([mesh.compute_mean(rows) + 3 * floating, np.ones(q), [0.5]])
    offsets, conditioning, noise = (
        values - mean[:5],
        maps[:5],
        0.01 * np.eye(5) + mesh.compute_covariance(rows[:5]),
    )
    errors = block_diag(mesh.compute_covariance(rows), np.zeros((q + 1, q + 1)))
    if floating:  # equation 3.6; the mean loads sum to 1/2 - 1/2 + 1/4
        balance = np.append(totals, 0)
        gain = K @ balance / (balance @ K @ balance)
        mean, K = mean - maps @ gain / 4, K - np.outer(gain, balance @ K)
        offsets = values - mean[:5]
    gram, cross = (
        conditioning @ K @ conditioning.T + noise,
        maps @ K @ conditioning.T + errors[:, :5],
    )
    mean = mean + cross @ np.linalg.solve(gram, offsets)
    cov = maps @ K @ maps.T + errors - cross @ np.linalg.solve(gram, cross.T)

    after = prior.condition(sensors, values, 0.1)
    u, f = np.s_[5:13], np.s_[13:-1]
    assert_close(after.mean(x), mean[u])
    assert_close(after.cov(x), cov[u, u])
    assert_close(after.inputs["f"].mean(nodes), mean[f])
    assert_close(after.inputs["f"].cov(nodes), cov[f, f])
    assert after.inputs["f"].std(nodes) == pytest.approx(np.sqrt(cov.diagonal()[f]), rel=1e-3)
    assert (after.inputs["a"].mean[0], after.inputs["a"].cov[0, 0]) == pytest.approx(
        (mean[-1], cov[-1, -1])
    )
    assert after.log_marginal_likelihood == pytest.approx(
        multivariate_normal(cov=gram).logpdf(offsets)
    )
    assert after.inputs["f"].std([0.8, 0.5]) == 0
    total = after.functional({"f": unit_load, "g": unit_load, "a": 0.5})
    assert (abs(total.mean()) + total.std() < 1e-6) == floating


@pytest.mark.slow
def test_coverage_needs_the_mesh_error():
    fractions = compute_sensor_coverage()
    assert 0.92 <= fractions["u"] <= 0.99 and 0.92 <= fractions["f"] <= 0.99
    assert fractions["u, no mesh error"] < 0.7 and fractions["f, no mesh error"] < 0.8


@pytest.mark.parametrize("form", ["function", "matrices"])
def test_sensors_move_a_source_far_from_its_mean(form):
    shape = gpfem.Parametric(
        lambda x: 2 * np.pi**2 * evaluate_sine(x), 0.25**2
    )  # the exact solution is 4 σ out
    prior = solve_with_inputs(
        assemble_homogeneous, create_square_basis(8), {"f": Source(shape)}, form
    ).posterior
    assert np.all(prior.variance_split(sample_points(20))["mesh"] > 0)
    for posterior in prior, prior.corrected():
        after = posterior.condition(sample_points(30), evaluate_sine, 1e-5)
        assert compute_coverage(after, evaluate_sine, sample_points(500, 1)) >= 0.9
        assert (
            compute_coverage(
                after.inputs["f"],
                lambda x: 2 * np.pi**2 * evaluate_sine(x),
                np.array([[0.5], [0.5]]),
            )
            == 1
        )
    assert (
        prior.corrected().variance_split()["mesh"].sum() < prior.variance_split()["mesh"].sum() / 10
    )


def test_a_zero_mean_source_still_finds_the_corner():
    def assemble_lshape(n, element):
        return skfem.Basis(skfem.MeshTri.init_lshaped().refined(n), element)

    fine = assemble_lshape(5, skfem.ElementTriP2())
    x = 0.4 * sample_points(400) - [[0.4], [0.2]]
    exact_value = fine.probes(x) @ solve_for_sources(fine, np.ones(fine.N))
    prior = solve_with_inputs(
        assemble_homogeneous, assemble_lshape(2, skfem.ElementTriP1()), {"f": Source(CONSTANT)}
    ).posterior
    after = prior.inputs["f"].condition([-0.5, 0.5], 1.0).solution
    assert compute_coverage(after, lambda _: exact_value, x) >= 0.9


@pytest.mark.parametrize("form", ["function", "matrices"])
@pytest.mark.parametrize("direct", [0, 1e5])
def test_boundary_values_and_fluxes_of_a_rod(form, direct, monkeypatch):
    monkeypatch.setattr("gpfem.inputs.joint_prior._DIRECT_BELOW", direct)

    def assemble_system(basis):
        return laplace.assemble(basis), 2 * unit_load.assemble(basis)

    inputs = {
        "d": Dirichlet(4 * CONSTANT, mean=1.0, on="left"),
        "g": Flux(9 * CONSTANT, mean=0.5, on="right"),
    }
    u, x = (
        solve_with_inputs(assemble_system, create_line_basis(10), inputs, form),
        np.linspace(0, 1, 11),
    )
    assert u == pytest.approx(1 + 2.5 * x - x**2)
    assert u.posterior.std() == pytest.approx(np.sqrt(4 + 9 * x**2))
    after = u.posterior.condition([0.2, 0.9], lambda x: -1 + 4 * x[0] - x[0] ** 2, 1e-7)
    assert after.inputs["d"].mean([0.0]) == pytest.approx(-1, abs=1e-4)
    assert after.inputs["g"].mean([1.0]) == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("form", ["function", "matrices"])
def test_pure_neumann_is_singular_until_measured(form):
    def evaluate_exact(x):
        return 50 + np.prod(np.cos(np.pi * x), axis=0)

    def assemble_system(basis, extra=0.0):
        load = skfem.LinearForm(
            lambda v, w: (2 * np.pi**2 * (evaluate_exact(w.x) - 50) + extra) * v
        )
        return laplace.assemble(basis), load.assemble(basis)

    level, x = {"level": Level(mean=40, std=20)}, sample_points(500, 1)
    prior = solve_with_inputs(assemble_system, create_square_basis(12), level, form).posterior
    assert prior.std(x) == pytest.approx(20, rel=1e-3)
    after = prior.condition(sample_points(4), evaluate_exact, 1e-3)
    assert compute_coverage(after, evaluate_exact, x) >= 0.9 and after.std(x).max() < 0.02
    with pytest.raises(ValueError, match="no steady state"):
        solve_with_inputs(
            lambda basis: assemble_system(basis, 1.0), create_square_basis(12), level, form
        ).posterior.std()


def test_a_constraint_between_inputs_is_exact():
    inputs = {"f": Source(KERNEL), "g": Flux(KERNEL, on="right"), "d": Dirichlet(KERNEL, on="left")}
    after = solve_with_inputs(
        assemble_unconstrained, create_square_basis(4), inputs
    ).posterior.condition({"f": unit_load, "g": unit_load}, 0.3)
    f, g = (after.inputs[name].functional(unit_load) for name in "fg")
    assert f.mean() + g.mean() == pytest.approx(0.3)
    assert f.std() == pytest.approx(g.std()) and f.std() > 0.3


def test_a_traction_on_one_component():
    def assemble_system(basis):
        A = linear_elasticity(0.0, 0.5).assemble(basis)
        return skfem.condense(A, basis.zeros(), D=basis.get_dofs("left"))

    basis, x = create_square_basis(4, skfem.ElementVector(skfem.ElementTriP1())), sample_points(5)
    prior = solve_with_inputs(
        assemble_system, basis, {"t": Flux(CONSTANT, on="right", component=0)}
    ).posterior
    assert prior.std(x) == pytest.approx(np.array([x[0], 0 * x[0]]), abs=1e-8)
    after = prior.condition(x, 0.7, 1e-6, operator=gpfem.Derivative(0))
    assert after.inputs["t"].mean([1.0, 0.3]) == pytest.approx(0.7)
    assert after.inputs["t"].mean().shape == (25,)


def test_scale_and_noise_are_fitted():
    rng, fine, sensors = (
        np.random.default_rng(0),
        create_square_basis(12, skfem.ElementTriP2()),
        sample_points(120),
    )
    unit = gpfem.Matern(1.5, lengthscale=0.2, scale=1.0)
    f = 300 * np.linalg.cholesky(unit(fine.doflocs)) @ rng.normal(size=fine.N)
    values = fine.probes(sensors) @ solve_for_sources(fine, f) + 0.05 * rng.normal(size=120)
    prior = solve_with_inputs(
        assemble_homogeneous,
        create_square_basis(10),
        {"f": Source(gpfem.Matern(1.5, lengthscale=0.2))},
    ).posterior
    with pytest.raises(ValueError, match="left to be fitted"):
        prior.std()
    after = prior.condition(sensors, values, None)
    assert after.fitted == pytest.approx({"f": 300, "noise_std": 0.05}, rel=0.3)
    for factor in 0.7, 1.4:
        other = solve_with_inputs(
            assemble_homogeneous,
            create_square_basis(10),
            {"f": Source((factor * after.fitted["f"]) ** 2 * unit)},
        )
        other = other.posterior.condition(sensors, values, after.fitted["noise_std"])
        assert other.log_marginal_likelihood < after.log_marginal_likelihood


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_scale_that_the_observations_do_not_need_keeps_an_interval(unit):
    sensors, inputs = sample_points(20), {"f": Source(gpfem.Matern(1.5, lengthscale=0.5))}
    noise = unit * np.random.default_rng(0).normal(size=20)
    after = solve_with_inputs(
        assemble_homogeneous, create_square_basis(6), inputs
    ).posterior.condition(sensors, noise, unit)
    assert 0.05 * unit < after.std().max() < unit


@pytest.mark.slow
def test_refine_or_measure():
    x, fractions = sample_points(50, 1), []
    for cells in 4, 16:
        prior = solve_with_inputs(
            assemble_homogeneous, create_square_basis(cells), {"f": Source(KERNEL, mean=10.0)}
        ).posterior
        after = prior.condition(sample_points(5), prior.corrected().mean(sample_points(5)), 1e-3)
        split = after.variance_split(x)
        assert sum(split.values()) == pytest.approx(after.std(x) ** 2)
        fractions.append(split["mesh"].sum() / sum(split.values()).sum())
    assert fractions[0] > 2 * fractions[1] > 0


def test_a_uniform_series_is_bounded_and_cannot_be_conditioned():
    series = Uniform(lambda x: np.pi**2 * evaluate_sine(x), 2.0)  # so u(1/2) is uniform on [-2, 2]
    prior = solve_with_inputs(
        assemble_homogeneous, create_line_basis(40), {"f": Source(series)}
    ).posterior
    draws = prior.sample(4000, [0.5])
    assert 1.99 < abs(draws).max() < 2.001
    assert prior.std([0.5]) == pytest.approx(2 / np.sqrt(3), rel=1e-4)
    assert prior.exceedance(1.0, [0.5]) == pytest.approx(0.25, abs=0.03)
    with pytest.raises(ValueError, match="only Gaussian"):
        prior.condition([0.5], 1.0, 0.1)


def test_a_large_root_matches_its_kernel():
    x, rng = sample_points(25_000), np.random.default_rng(0)
    L, subset = build_kernel_root(KERNEL, x), rng.choice(25_000, 20)
    units = np.zeros((25_000, 20))
    units[subset, range(20)] = 1
    assert abs(L @ L.rmatmat(units) - KERNEL(x, x[:, subset])).max() < 0.01


def test_inputs_that_pass_through_the_users_own_factorisation(monkeypatch):
    """As on a large mesh; the dense oracle is then linear elements."""
    monkeypatch.setattr("gpfem.inputs.joint_prior._DIRECT_BELOW", 0)
    monkeypatch.setattr("gpfem.inputs.priors.CHUNK_SIZE", 0)
    monkeypatch.setattr("gpfem.conditioning.joint._MAX_EXACT_SIZE", 0)
    basis, sensors = create_square_basis(24), sample_points(10)
    S = solve_for_sources(basis, np.eye(basis.N))
    K, H = S @ KERNEL(basis.doflocs) @ S.T, basis.probes(sensors).toarray()
    gain = np.linalg.solve(H @ K @ H.T + 4e-6 * np.eye(10), H @ K).T
    after = solve_with_inputs(assemble_homogeneous, basis, {"f": Source(KERNEL)}).posterior
    after = after.condition(sensors, 0.02 * evaluate_sine(sensors), 2e-3)
    assert_close(after.mean(), gain @ (0.02 * evaluate_sine(sensors)), 1e-3)
    split = after.variance_split()
    assert_close(split["f"] + split["noise"], np.diag(K - gain @ H @ K), 0.01)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (lambda: [Source(KERNEL)], "takes a dict"),
        (lambda: {"u": Source(KERNEL)}, "cannot be named"),
        (lambda: {"f": Source(1.0)}, "takes a kernel"),
        (lambda: {"f": Source(gpfem.Matern(1.5, scale=1.0))}, "Give the lengthscale"),
        (lambda: {"f": Source(KERNEL, on="core")}, "no subdomain named 'core'"),
        (lambda: {"f": Source(KERNEL, component=1)}, "component=1"),
        (lambda: {"f": Source(gpfem.Matern(1.5, lengthscale=0.01, scale=1.0))}, "too coarse"),
        (lambda: {"d": Dirichlet(KERNEL, on="left")}, "already constrained"),
        (lambda: {"a": Amplitudes([ramp_form], std=-1)}, "none negative"),
        (lambda: {"a": Amplitudes([np.ones(25)], std=1)}, "LinearForm"),
        (lambda: {"c": Level(mean=0, std=1)}, "Leave out the Level"),
    ],
)
def test_invalid_inputs_are_reported(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve_with_inputs(assemble_homogeneous, create_square_basis(4), inputs()).posterior.std()


def test_stabilised_forms_are_refused():
    def assemble_stabilized(basis):
        diffusion = skfem.BilinearForm(lambda u, v, w: (1 + w.h) * (u.grad * v.grad).sum(axis=0))
        return skfem.condense(diffusion.assemble(basis), basis.zeros(), D=basis.get_dofs())

    with pytest.raises(NotImplementedError, match="mesh size"):
        solve_with_inputs(
            assemble_stabilized, create_square_basis(4), {"f": Source(KERNEL)}
        ).posterior.std()


def test_a_mean_that_changes_after_the_solve_is_detected():
    size = [1.0]
    u = solve_with_inputs(
        assemble_homogeneous,
        create_square_basis(4),
        {"f": Source(KERNEL, mean=lambda x: size[0] + 0 * x[0])},
    )
    size[0] = 2.0
    with pytest.raises(ValueError, match="changed since the solve"):
        u.posterior.std()


@pytest.mark.slow
def test_the_cpu_example_finds_the_simulated_chip(tmp_path, capsys):
    names = runpy.run_path(str(DOCS / "examples" / "cpu_die.py"))
    posterior = names["main"](tmp_path)
    powers, fine, exact_value = names["simulate_chip"](posterior.basis.mesh)
    assert compute_coverage(posterior, lambda _: exact_value[::7], fine.doflocs[:, ::7]) >= 0.9
    power = posterior.inputs["power"]
    assert np.all(abs(power.mean - powers) < 1.96 * np.sqrt(power.cov.diagonal()))
    balance = posterior.functional({"power": 1, "top": unit_load, "edge": unit_load})
    assert abs(balance.mean()) + balance.std() < 1e-5
    assert "Probability" in capsys.readouterr().out.splitlines()[-1]
    assert (tmp_path / "cpu_die.vtu").is_file()


@pytest.mark.parametrize("degree", [1, 2])
def test_the_response_to_an_input_has_its_geometry_error(degree):
    """The mean load is zero, so only the input's deviation shows the gap to the circle."""
    element = (skfem.ElementTriP1, skfem.ElementTriP2)[degree - 1]()
    basis = skfem.Basis(skfem.MeshTri.init_circle(3), element)
    inputs = {"a": Amplitudes([unit_load], mean=0, std=4)}
    prior = gpfem.solve(assemble_homogeneous, basis=basis, inputs=inputs).posterior
    posterior, x = prior.condition({"a": [1.0]}, 4.0), 1.4 * sample_points(200) - 0.7
    errors, stds = 1 - np.sum(x**2, axis=0) - posterior.mean(x), posterior.std(x)
    assert np.mean(abs(errors) <= 1.96 * stds) >= 0.95
    assert np.linalg.norm(stds) < 1.5 * np.linalg.norm(errors)


def test_the_mesh_error_of_a_source_does_not_depend_on_the_signs_of_eigenvectors(monkeypatch):
    def compute_mesh_variance():
        posterior = solve_with_inputs(
            assemble_homogeneous, create_square_basis(6), {"f": Source(KERNEL)}
        ).posterior
        return posterior.variance_split(sample_points(20))["mesh"]

    def flip_eigenvectors(matrix, eigh=np.linalg.eigh):
        values, vectors = eigh(matrix)
        return values, vectors * (-1) ** np.arange(vectors.shape[-1])

    expected = compute_mesh_variance()
    monkeypatch.setattr(np.linalg, "eigh", flip_eigenvectors)
    np.testing.assert_allclose(compute_mesh_variance(), expected, rtol=1e-6)
