"""Kernel priors on meshes, against Figure 9 and the paper's formulas in dense matrices."""

import json
from pathlib import Path

import numpy as np
import pytest
import skfem
from skfem import Basis, BilinearForm, LinearForm, MeshLine, MeshTet, MeshTri, condense
from skfem.models import laplace, mass, unit_load

import gpfem
from gpfem import GaussianProcess, Matern
from gpfem.priors import RecoveryPrior, projection
from gpfem.testing.kernel_oracle import KernelOracle, build_matern_kernel, build_simplex_rule

FIGURE = json.loads((Path(__file__).parent / "reference" / "fig9.json").read_text())
KERNEL = Matern(1.5, lengthscale=0.6, scale=2.0)
DENSE = build_matern_kernel(1.5, 0.6, 2.0)
NAMES = ["galerkin", "l2", "nodal"]


def create_grid_basis(dim, n):
    """Linear elements on an uneven grid of the unit cube."""
    axis = np.linspace(0, 1, n + 1) ** 1.2
    mesh = MeshLine(axis) if dim == 1 else (MeshTri, MeshTet)[dim - 2].init_tensor(*[axis] * dim)
    return Basis(mesh, mesh.elem())


def build_system(beta=0.0, c=0.0):
    def assemble_system(basis):
        A = laplace.assemble(basis) + c * mass.assemble(basis)
        if beta:
            A += BilinearForm(lambda u, v, _: beta * u.grad.sum(axis=0) * v).assemble(basis)
        x = np.sin(basis.doflocs[0])
        return condense(A, unit_load.assemble(basis), x=x, D=basis.get_dofs())

    return assemble_system


def sample_points(dim, n=12):
    return np.random.default_rng(0).random((dim, n))


def compute_dense_posterior(oracle, u, recovery=True):
    free = np.delete(np.eye(len(u)), oracle.D, axis=0)
    return oracle.compute_posterior(free, free @ u, np.asarray(u)[oracle.D], recovery)


def assert_close(actual, expected, fraction=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=fraction * abs(expected).max())


def assemble_rod(basis):
    """Figure 9's problem, with its load integrated exactly."""
    b = np.array([0, *FIGURE["problem"]["load_b"], 0])
    return condense(laplace.assemble(basis), b, x=np.array([-0.5, 0, 0, 0, 1.225]), D=ENDS)


ENDS = np.array([0, 4])
ROD = Basis(MeshLine(np.array(FIGURE["problem"]["grid"])), skfem.ElementLineP1())
PAPER = {"basis": ROD, "prior": Matern(1.5, lengthscale=0.75, scale=1.0), "projection": "l2"}


def check_panel(posterior, name):
    x = np.array(FIGURE["x"])
    np.testing.assert_allclose(posterior.mean(x), FIGURE[name]["mean"], rtol=0, atol=1e-6)
    np.testing.assert_allclose(posterior.std(x), FIGURE[name]["std"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "arguments", [(assemble_rod,), assemble_rod(ROD)], ids=["function", "matrices"]
)
def test_figure_9(arguments):
    posterior = gpfem.solve(*arguments, **PAPER).posterior
    check_panel(posterior, "recovery_prior")
    check_panel(posterior.corrected(), "plain_prior_both_bcs")


def test_figure_9a_as_its_authors_condition_it():
    data = FIGURE["problem"]
    u = gpfem.solve(np.array(data["stiffness_A"]), np.array(data["load_b"]), **PAPER)
    check_panel(u.posterior.corrected().condition([-1.0, 1.0], [-0.5, 1.225]), "plain_prior")


def test_recovery_prior_of_figure_9_before_conditioning():
    recovery = RecoveryPrior(GaussianProcess(PAPER["prior"]), projection(ROD, "l2"))
    expected = np.array(FIGURE["recovery_prior"]["prior_std"])
    np.testing.assert_allclose(recovery.process.std(FIGURE["x"]), expected, rtol=0, atol=1e-6)
    assert_close(recovery.process.sample(4000, FIGURE["x"], seed=0).std(axis=0), expected, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "cells", "name", "order", "operator"),
    [
        *((1, 6, name, 100, {"beta": 3.0, "c": 2.0}) for name in NAMES),
        *((2, 3, name, 14, {}) for name in NAMES),
        (2, 3, "galerkin", 14, {"beta": 3.0, "c": 20.0}),
        (3, 2, "galerkin", 8, {}),
        (3, 2, "nodal", 0, {}),
    ],
)
def test_covariance_matches_the_oracle(dim, cells, name, order, operator):
    basis, x, system = create_grid_basis(dim, cells), sample_points(dim), build_system(**operator)

    def evaluate_mean(x):
        return np.cos(3 * x[0])

    oracle = KernelOracle(
        DENSE, basis, name, basis.get_dofs().all(), x, order, evaluate_mean, **operator
    )
    fem_solution = skfem.solve(*system(basis))
    # The matrices of so small a 3D mesh do not say what the operator is.
    for arguments in [(system,), system(basis)][: 1 if (dim, name) == (3, "galerkin") else 2]:
        prior = GaussianProcess(KERNEL, evaluate_mean)
        u = gpfem.solve(*arguments, basis=basis, prior=prior, projection=name)
        assert_close(u.posterior.mean(), fem_solution, 1e-12)
        for posterior, recovery in (u.posterior, True), (u.posterior.corrected(), False):
            expected, cov = compute_dense_posterior(oracle, fem_solution, recovery)
            assert_close(posterior.mean(x), expected)
            assert_close(posterior.cov(x), cov)
            assert_close(posterior.std(x) ** 2, cov.diagonal())


@pytest.mark.parametrize(
    ("mesh", "element", "nu", "order"),
    [
        (MeshTet(), skfem.ElementTetP1(), 2.5, 9),
        (MeshTri().refined(1), skfem.ElementTriP2(), 2.5, 16),
    ],
)
def test_l2_matches_the_oracle_in_3d_and_with_p2(mesh, element, nu, order):
    basis, x, kernel = (
        Basis(mesh, element),
        sample_points(mesh.dim()),
        Matern(nu, lengthscale=1, scale=1),
    )
    A, b = laplace.assemble(basis) + mass.assemble(basis), unit_load.assemble(basis)
    D = basis.get_dofs(lambda p: p[0] == 0).all()
    u = gpfem.solve(*condense(A, b, D=D), basis=basis, prior=kernel, projection="l2")
    expected = compute_dense_posterior(
        KernelOracle(build_matern_kernel(nu, 1.0), basis, "l2", D, x, order), u
    )[1]
    assert_close(u.posterior.cov(x), expected)


@pytest.mark.parametrize("name", ["l2", "nodal"])
@pytest.mark.parametrize("tests", [7, 3])
def test_petrov_galerkin(name, tests):
    """Sines as test functions, as many as the unknowns or fewer."""
    basis, x = create_grid_basis(1, 8), sample_points(1)
    D, I = basis.get_dofs().all(), basis.complement_dofs(basis.get_dofs())
    k = np.pi * np.arange(1, tests + 1)
    gradients = [LinearForm(lambda v, w, a=a: v.grad[0] * a * np.cos(a * w.x[0])) for a in k]
    A, b = np.array([form.assemble(basis) for form in gradients]), (1 - np.cos(k)) / k
    g = np.zeros(basis.N)
    g[D] = 0.5, -1.0
    prior = GaussianProcess(KERNEL, mean=lambda x: x[0] ** 2)
    u = gpfem.solve(A[:, I], b - A @ g, g, I, basis=basis, prior=prior, projection=name)
    assert_close(A @ u, b, 1e-9)
    oracle = KernelOracle(DENSE, basis, name, D, x, 100, lambda x: x[0] ** 2)
    for posterior, recovery in (u.posterior, True), (u.posterior.corrected(), False):
        mean, cov = oracle.compute_posterior(A, b, g[D], recovery)
        assert_close(posterior.mean(x), mean)
        assert_close(posterior.cov(x), cov)
    if name == "nodal":  # only missing equations leave uncertainty in the trial space
        assert (u.posterior.std().max() > 0.01) == (tests < len(I))


def test_galerkin_projection_with_a_test_space_of_its_own():
    """Quadratic tests at the vertices. For -u'' on a line, R is then no longer interpolation."""
    basis = create_grid_basis(1, 5)
    I = basis.complement_dofs(basis.get_dofs())

    def assemble_system(trial):
        tests = trial.with_element(skfem.ElementLineP2())
        free = trial.complement_dofs(trial.get_dofs())
        A = laplace.assemble(trial, tests)[I][:, free]
        return A, unit_load.assemble(tests)[I], trial.zeros(), free

    def evaluate_feature(x):
        return np.sin(4 * x[0]) * x[0] * (1 - x[0])

    fine = Basis(basis.mesh, skfem.ElementLineP2(), intorder=30)
    gradient = LinearForm(
        lambda v, p: (
            v.grad[0] * (evaluate_feature(p.x + 1e-6) - evaluate_feature(p.x - 1e-6)) / 2e-6
        )
    )
    expected = np.linalg.solve(assemble_system(basis)[0].toarray(), gradient.assemble(fine)[I])
    assert abs(expected - evaluate_feature(basis.doflocs)[I]).max() > 0.01
    assert_close(
        projection(basis, "galerkin", system=assemble_system).coefficients(evaluate_feature)[I],
        expected,
        1e-7,
    )


@pytest.mark.parametrize("name", NAMES)
def test_projection_is_idempotent_and_splits_the_prior(name):
    basis, x = create_grid_basis(2, 2), sample_points(2, 6)
    P = projection(basis, name, system=build_system(2.0, 1.0) if name == "galerkin" else None)
    L = gpfem.gp.at(x)

    def evaluate_feature(x):
        return np.exp(x[0]) * np.sin(3 * x[1])

    assert abs((L @ P)(evaluate_feature) - evaluate_feature(x)).max() > 1e-2
    assert_close((L @ P @ P)(evaluate_feature), (L @ P)(evaluate_feature), 1e-12)
    prior = GaussianProcess(KERNEL, mean=evaluate_feature)
    recovery = RecoveryPrior(prior, P)
    assert_close(recovery.process.mean(x), (L @ P)(evaluate_feature), 1e-12)
    # Two parts are uncorrelated if their variances add. Under the plain prior they do not.
    gaps = [
        abs(gp.cov(x) - gp.cov(L @ P) - gp.cov(L @ P.complement)).max()
        for gp in (recovery.process, prior)
    ]
    assert gaps[0] < 1e-10 and gaps[1] > 1e-2


@pytest.mark.parametrize("prior", [KERNEL, None], ids=["kernel", "series"])
@pytest.mark.parametrize("name", NAMES)
def test_samples_of_the_error_lie_in_the_kernel_of_the_projection(name, prior):
    basis, system = create_grid_basis(1, 5), build_system(3.0, 2.0)
    u = gpfem.solve(system, basis=basis, prior=prior, projection=name)
    fine = Basis(basis.mesh, basis.elem, quadrature=build_simplex_rule(1, 40))
    x = np.hstack([basis.doflocs, np.reshape(fine.global_coordinates(), (1, -1))])
    for posterior in [u.posterior, u.posterior.corrected()][: 2 if prior else 1]:
        errors = posterior.sample(3, x, seed=1) - u.posterior.mean(x)
        for error in errors:
            nodal, inside = error[: basis.N], error[basis.N :].reshape(fine.dx.shape)
            if name == "nodal":
                residual = nodal
            elif name == "l2":
                residual = LinearForm(lambda v, _, e=inside: e * v).assemble(fine)
            else:  # by parts
                form = LinearForm(lambda v, _, e=inside: e * (2 * v - 3 * v.grad[0]))
                residual = (laplace.assemble(basis) @ nodal + form.assemble(fine))[1:-1]
            # 40 Gauss points integrate a path with one derivative to about 1e-3.
            assert abs(residual).max() < (3e-3 if prior else 1e-9) * abs(error).max()
            assert abs(nodal[[0, -1]]).max() < 1e-4 * abs(error).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_fine_meshes_keep_their_precision(name):
    """At h = 1e-3 the variance is 1e-13 of the prior's, and follows h⁴ from a coarse mesh."""
    kernel, stds = Matern(4.5, lengthscale=2.0, scale=1.0), []
    for n in 40, 1000:
        basis = Basis(MeshLine(np.linspace(0, 1, n + 1)), skfem.ElementLineP1())
        A = laplace.assemble(basis) + mass.assemble(basis)
        system = condense(A, unit_load.assemble(basis), D=np.array([], int))
        posterior = gpfem.solve(*system, basis=basis, prior=kernel, projection=name).posterior
        x = 0.5 + np.linspace(0, 1, 11) / n
        cov, std = posterior.cov(x), posterior.std(x)
        assert (std >= 0).all() and (posterior.std() >= 0).all() and np.array_equal(cov, cov.T)
        assert np.linalg.eigvalsh(cov).min() > -1e-12 * cov.max()
        stds.append(std * n**2)
    assert_close(stds[1], stds[0], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_fourier_features_are_within_5_percent_of_the_oracle(name, monkeypatch):
    monkeypatch.setattr("gpfem.priors.kernel.model.DENSE_DOFS", 0)
    basis, x = create_grid_basis(2, 12), sample_points(2, 100)
    u = gpfem.solve(build_system(), basis=basis, prior=KERNEL, projection=name)
    cov = compute_dense_posterior(
        KernelOracle(DENSE, basis, name, basis.get_dofs().all(), x, 4), u
    )[1]
    np.testing.assert_allclose(u.posterior.std(x), np.sqrt(cov.diagonal()), rtol=0.05)
    monkeypatch.setattr(
        "gpfem.priors.kernel.model._MAX_FEATURE_VALUES", 0
    )  # as few as the largest meshes get
    u = gpfem.solve(build_system(), basis=basis, prior=KERNEL, projection=name)
    assert np.sqrt(np.mean((u.posterior.std(x) / np.sqrt(cov.diagonal()) - 1) ** 2)) < 0.05
    assert u.posterior.std()[basis.get_dofs()].max() < 1e-6 * np.sqrt(cov.max())
    assert_close(u.posterior.sample(2000, x).std(axis=0), np.sqrt(cov.diagonal()), 0.1)
    with pytest.raises(ValueError, match="need dense matrices"):
        u.posterior.corrected()


def test_sensors_and_functionals_match_the_oracle():
    basis, x = create_grid_basis(1, 6), sample_points(1, 8)
    fine = Basis(basis.mesh, basis.elem, quadrature=build_simplex_rule(1, 60))
    every = np.hstack([x, np.reshape(fine.global_coordinates(), (1, -1))])
    u = gpfem.solve(build_system(c=2.0), basis=basis, prior=KERNEL)
    oracle = KernelOracle(DENSE, basis, "galerkin", basis.get_dofs().all(), every, 100, c=2.0)
    rows = np.vstack([np.eye(8, every.shape[1]), np.r_[np.zeros(8), fine.dx.ravel()]])
    for recovery in True, False:
        mean, cov = compute_dense_posterior(oracle, u, recovery)
        mean, cov = rows @ mean, rows @ cov @ rows.T
        posterior = u.posterior if recovery else u.posterior.corrected()
        total = posterior.functional(unit_load)
        np.testing.assert_allclose([total.mean(), total.var()], [mean[8], cov[8, 8]], rtol=1e-4)

        conditioning, shift, noise = (
            [0, 1, 8],
            np.array([0.02, -0.01, 0.005]),
            np.array([0.01, 0, 0.002]),
        )
        gram = cov[conditioning][:, conditioning] + np.diag(noise**2)
        gain, values = np.linalg.solve(gram, cov[conditioning]).T, mean[conditioning] + shift
        after = u.posterior.condition(x[:, :2], values[:2], noise[:2])
        after = after.condition(unit_load, values[2], noise_std=noise[2])
        after = after if recovery else after.corrected()
        assert_close(after.mean(x) - mean[:8], (gain @ shift)[:8], 1e-3)
        assert_close(after.cov(x), (cov - gain @ cov[conditioning])[:8, :8])
        evidence = shift @ np.linalg.solve(gram, shift) + np.linalg.slogdet(2 * np.pi * gram)[1]
        assert after.log_marginal_likelihood == pytest.approx(-evidence / 2, abs=1e-3)


def test_norms_and_gradients_of_a_prior_with_one_feature():
    """With w = ξ x², the error is ξ (x - a)(x - b) on each cell."""

    def evaluate_square(x, derivative=()):
        return [x[0] ** 2, 2 * x[0]][len(derivative)]

    basis = create_grid_basis(1, 4)
    h = np.diff(basis.mesh.p[0])
    posterior = gpfem.solve(
        build_system(), basis=basis, prior=gpfem.Parametric(evaluate_square, 4.0)
    ).posterior
    assert_close(posterior.error(per_cell=True), 2 * np.sqrt(h**5 / 30), 1e-6)
    assert_close(posterior.error("H1", per_cell=True), 2 * np.sqrt(h**3 / 3), 1e-6)
    gradient = posterior.derived(lambda u, _: 3 * u.grad[0])
    assert_close(gradient.std([0.1 * h[0]]), 6 * 0.8 * h[:1], 1e-6)
    assert_close(gradient.std()[1:-1], 6 * abs(np.diff(h)) / 2, 1e-6)
    assert gradient.error() == pytest.approx(3 * posterior.error("H1"))
    known = posterior.condition([0.1 * h[0]], 0.0, operator=gpfem.Derivative(0))
    assert known.error() < 1e-5 * posterior.error()


@pytest.mark.slow
@pytest.mark.parametrize(("dofs", "fraction"), [(100, 1e-4), (0, 0.05)], ids=["dense", "features"])
def test_components_of_a_vector_field_are_independent(dofs, fraction, monkeypatch):
    monkeypatch.setattr("gpfem.priors.kernel.model.DENSE_DOFS", dofs)
    scalar, x = create_grid_basis(2, 2), sample_points(2, 5)
    basis = scalar.with_element(skfem.ElementVector(scalar.elem))

    def assemble_system(basis):
        A = BilinearForm(lambda u, v, _: (u.grad * v.grad).sum(axis=(0, 1))).assemble(basis)
        return condense(A, LinearForm(lambda v, _: v[0]).assemble(basis), D=basis.get_dofs())

    for name in "galerkin", "l2":
        u = gpfem.solve(assemble_system, basis=basis, prior=KERNEL, projection=name)
        oracle = KernelOracle(DENSE, scalar, name, scalar.get_dofs().all(), x, 16)
        expected = np.kron(np.eye(2), compute_dense_posterior(oracle, u[::2])[1])
        assert_close(u.posterior.cov(x), expected, fraction)


def test_dirichlet_dofs_may_be_chosen_by_position():
    def assemble_system(basis):
        D = np.flatnonzero(np.isclose(abs(basis.doflocs - 0.5), 0.5).any(axis=0))
        return condense(laplace.assemble(basis), unit_load.assemble(basis), D=D)

    basis, x = create_grid_basis(2, 3), sample_points(2)
    u = gpfem.solve(assemble_system, basis=basis, prior=KERNEL)
    oracle = KernelOracle(DENSE, basis, "galerkin", basis.get_dofs().all(), x, 20)
    assert_close(u.posterior.cov(x), compute_dense_posterior(oracle, u)[1])


def test_save_and_plot(tmp_path):
    import matplotlib.pyplot as plt
    import meshio

    plt.switch_backend("agg")
    basis = create_grid_basis(2, 3)
    posterior = gpfem.solve(build_system(), basis=basis, prior=KERNEL).posterior
    posterior.save(tmp_path / "u.vtu", order=2, samples=1)
    saved = meshio.read(tmp_path / "u.vtu")
    assert_close(saved.point_data["std"], posterior.std(saved.points[:, :2].T), 1e-5)
    assert "16 DOFs" in repr(posterior)
    assert gpfem.solve(assemble_rod, **PAPER).posterior.plot().axes
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        Matern(1.5),
        Matern(2.5, lengthscale=0.5),
        Matern(2.5, scale=1.0),
        Matern(2.5, lengthscale=(None, None)),
    ],
    ids=repr,
)
def test_fitted_interval_is_calibrated(kernel):
    def evaluate_exact(x):
        return np.sin(np.pi * x[0]) * np.sin(2 * np.pi * x[1])

    def assemble_system(basis):
        load = LinearForm(lambda v, w: 5 * np.pi**2 * evaluate_exact(w.x) * v).assemble(basis)
        return condense(laplace.assemble(basis), load, D=basis.get_dofs())

    u, x = (
        gpfem.solve(assemble_system, basis=create_grid_basis(2, 6), prior=kernel),
        sample_points(2, 1000),
    )
    error, std = evaluate_exact(x) - u.posterior.mean(x), u.posterior.std(x)
    assert np.mean(abs(error) <= 1.96 * std) >= 0.9
    assert 0.8 <= np.linalg.norm(std) / np.linalg.norm(error) <= 2.5
    fit = u.posterior.kernel
    assert kernel.scale in (None, fit.scale)
    if kernel.lengthscale == (None, None):
        assert fit.lengthscale[0] > 1.3 * fit.lengthscale[1]


@pytest.mark.slow
def test_l2_is_independent_of_the_operator():
    basis, x, calls = create_grid_basis(2, 3), sample_points(2), []
    A = np.random.default_rng(0).normal(size=(basis.N, basis.N))

    def assemble_system(given):
        calls.append(given)
        return A, np.ones(basis.N)

    u = gpfem.solve(assemble_system, basis=basis, prior=KERNEL, projection="l2")
    oracle = KernelOracle(DENSE, basis, "l2", np.array([], int), x, 14)
    assert_close(u.posterior.cov(x), compute_dense_posterior(oracle, u)[1])
    assert calls == [basis]


def test_refusals_name_the_remedy():
    basis = create_grid_basis(1, 4)
    A, b, x, I = build_system()(basis)

    def compute_posterior(*arguments, **options):
        return gpfem.solve(*(arguments or (A, b, x, I)), basis=basis, **options).posterior

    for call, error, message in [
        (lambda: compute_posterior(projection="L2"), ValueError, "'galerkin', 'l2' or 'nodal'"),
        (lambda: compute_posterior(prior="matern"), TypeError, "takes a kernel"),
        (
            lambda: compute_posterior(prior=GaussianProcess(KERNEL).condition([0], 1)),
            TypeError,
            "afterw",
        ),
        (lambda: compute_posterior(prior=Matern(0.5)), ValueError, "needs smoothness 1"),
        (lambda: compute_posterior(1j * A, b, x, I, prior=KERNEL), ValueError, "complex"),
        (lambda: compute_posterior(A[:2], b[:2], x, I), ValueError, "fewer tests than unknowns"),
        (
            lambda: compute_posterior(A[:2], b[:2], x, I, prior=KERNEL),
            ValueError,
            "projection='l2'",
        ),
        (lambda: compute_posterior(prior=KERNEL).error("energy"), ValueError, "Use 'H1'"),
        (
            lambda: compute_posterior(prior=KERNEL).condition([0.5], 1, None),
            ValueError,
            "Give noise_std",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    "kernel",
    [
        Matern(1.5, lengthscale=(0.3, 0.5), scale=2.0),
        gpfem.SquaredExponential(lengthscale=0.4, scale=1.0),
        3 * gpfem.Wendland(1, lengthscale=0.8, scale=1.0)
        + gpfem.Parametric(lambda x: x**2, [1, 2]),
        gpfem.TensorProduct(Matern(1.5, lengthscale=0.3, scale=2), Matern(2.5, lengthscale=0.5)),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_fourier_features_sum_to_the_kernel(kernel):
    from gpfem.gp.spectral import build_features

    x = sample_points(2)
    features = np.hstack(
        [f(x) for f in build_features(kernel, 2, 4096, lambda k: np.ones((1, len(k))))]
    )
    assert_close(features @ features.T, kernel(x), 0.01)


@pytest.mark.slow
def test_both_call_forms_agree_in_3d(monkeypatch):
    monkeypatch.setattr("gpfem.mwr.moments._ASSEMBLY", 0)  # the least degree, as on large meshes
    monkeypatch.setattr("gpfem.priors.kernel.model._TARGET_POINTS", (0, 0))
    basis, x, system = create_grid_basis(3, 4), sample_points(3), build_system()
    covs = [
        gpfem.solve(*a, basis=basis, prior=KERNEL).posterior.cov(x)
        for a in ([system], system(basis))
    ]
    assert_close(*covs)


def test_galerkin_projection_with_a_varying_coefficient_and_a_robin_side():
    """R w is the finite-element solution whose load is B[w, ·], for a w that is no polynomial."""

    def evaluate_feature(x):
        return np.exp(x[0]) * np.cos(3 * x[1])

    def evaluate_gradient(x):
        return np.array([evaluate_feature(x), -3 * np.exp(x[0]) * np.sin(3 * x[1])])

    def assemble_system(basis):
        side = basis.boundary(lambda x: x[0] == 1, intorder=12)
        A = BilinearForm(lambda u, v, p: np.exp(p.x[1]) * (u.grad * v.grad).sum(axis=0))
        b = LinearForm(lambda v, p: np.exp(p.x[1]) * (evaluate_gradient(p.x) * v.grad).sum(axis=0))
        b = b.assemble(basis) + 5 * LinearForm(lambda v, p: evaluate_feature(p.x) * v).assemble(
            side
        )
        A = A.assemble(basis) + 5 * mass.assemble(side)
        return condense(
            A, b, x=evaluate_feature(basis.doflocs), D=basis.get_dofs(lambda x: x[0] == 0)
        )

    basis = Basis(create_grid_basis(2, 3).mesh, skfem.ElementTriP1(), intorder=12)
    error = skfem.solve(*assemble_system(basis)) - evaluate_feature(basis.doflocs)
    R = projection(basis, "galerkin", system=assemble_system)
    assert_close(R.coefficients(evaluate_feature) - evaluate_feature(basis.doflocs), error, 1e-5)
