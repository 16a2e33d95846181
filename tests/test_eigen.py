"""Intervals on eigenvalues and posteriors of modes, against exact and published values."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import skfem
from skfem import Basis, BilinearForm, ElementTriP1, ElementTriP2, condense, enforce, penalize
from skfem.helpers import dot, grad
from skfem.models import laplace
from skfem.utils import solver_eigen_scipy_sym

import gpfem
from gpfem import EstimationError
from gpfem.estimators.eigen import enrichment
from gpfem.linalg.davidson import ShiftedPencil, Tolerances
from gpfem.testing.domains import create_lshape, create_square, create_unstructured_square
from gpfem.testing.eigen import (
    EIGEN_CASES,
    LSHAPE,
    bending,
    build_system,
    list_box_modes,
    list_box_values,
    mass,
    score_mode,
    score_values,
)

BASIS = Basis(create_square(10), ElementTriP1())
assemble_dirichlet = build_system()


def assert_calibrated(values, exact):
    scores = score_values(values, exact)
    assert scores.max_deviation < 1.96
    assert scores.max_width < 2


def assert_mode_calibrated(modes, index, eigenspace):
    scores = score_mode(modes, index, eigenspace)
    assert scores.coverage >= 0.95
    assert 0.8 < scores.effectivity < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("form", ["function", "matrices"])
@pytest.mark.parametrize("name", EIGEN_CASES)
def test_the_intervals_hold_the_published_values(name, form):
    case = EIGEN_CASES[name]
    values, modes = case.solve(case.sizes[0], form)
    assert_calibrated(values, case.values)
    if case.modes:
        assert_mode_calibrated(modes, np.argsort(values)[1], case.modes(1))


def test_the_default_solver_returns_scikit_fems_complex_eigenpairs():
    arguments = assemble_dirichlet(BASIS)
    values, modes = gpfem.solve(*arguments, basis=BASIS)
    expected_values, expected_modes = skfem.solve(*arguments)
    assert (values.dtype, modes.dtype) == (expected_values.dtype, expected_modes.dtype)
    order, expected_order = values.argsort(), expected_values.argsort()  # ARPACK's is random
    np.testing.assert_allclose(values[order], expected_values[expected_order], rtol=1e-10)
    np.testing.assert_allclose(
        abs(modes[:, order]), abs(expected_modes[:, expected_order]), atol=1e-7
    )
    assert_calibrated(values, list_box_values(2, 5))
    np.testing.assert_array_equal(modes.posterior[0].mean(), modes[:, 0].real)


def test_the_posteriors_follow_the_order_scale_and_sign_of_the_solver():
    def solve_reversed(K, M):
        values, vectors = scipy.linalg.eigh(K.toarray(), M.toarray(), subset_by_index=(0, 2))
        return values[::-1], vectors[:, ::-1] * [1, 1, -7]

    arguments = assemble_dirichlet(BASIS)
    values, modes = gpfem.solve(*arguments, basis=BASIS, solver=solve_reversed)
    errors = values - list_box_values(2, 3)[::-1]
    np.testing.assert_allclose(values.posterior.std(), errors, rtol=0.2)
    centre, posterior = np.full((2, 1), 0.5), modes.posterior[2]
    exact = 14 * np.sign(posterior.mean(centre))
    np.testing.assert_allclose(posterior.std(centre), abs(exact - posterior.mean(centre)), rtol=0.3)
    assert abs(posterior.corrected().mean(centre) - exact) < posterior.std(centre) / 10


def test_a_conjugate_pair_of_a_double_eigenvalue_has_complex_posteriors():
    def solve_conjugate(K, M):
        values, vectors = scipy.linalg.eigh(K.toarray(), M.toarray(), subset_by_index=(1, 2))
        return values + 0j, vectors @ [[1, 1], [1j, -1j]]

    basis = Basis(skfem.MeshQuad().refined(3), skfem.ElementQuad1())
    values, modes = gpfem.solve(assemble_dirichlet, basis=basis, solver=solve_conjugate)
    assert_calibrated(values, list_box_values(2, 3)[1:])
    np.testing.assert_allclose(modes.posterior[0].std(), modes.posterior[1].std(), rtol=1e-6)


@pytest.mark.parametrize("constrain", [enforce, penalize])
def test_enforce_and_penalize_give_the_intervals_of_condense(constrain):
    def solve_with(arguments):
        return gpfem.solve(*arguments, basis=BASIS, k=3, sigma=0.0)[0].posterior.std()

    arguments = constrain(laplace.assemble(BASIS), mass.assemble(BASIS), D=BASIS.get_dofs())
    np.testing.assert_allclose(solve_with(arguments), solve_with(assemble_dirichlet(BASIS)), 1e-3)


def test_the_rigid_modes_of_a_free_body_have_intervals_around_zero():
    basis = Basis(create_unstructured_square(6), skfem.ElementVector(ElementTriP1()))
    system = build_system(skfem.models.linear_elasticity(1, 1), find_fixed=None)
    values, _ = gpfem.solve(*system(basis), basis=basis, k=3, sigma=-1.0)
    assert np.all(abs(values) < 1.96 * values.posterior.std())
    assert values.posterior.std().max() < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("form", ["function", "matrices"])
def test_the_two_level_iteration_is_calibrated(form, monkeypatch):
    monkeypatch.setattr(enrichment, "_FINE_NODES_PER_MODE", 50 if form == "matrices" else np.inf)
    monkeypatch.setitem(enrichment._MAX_DIRECT_UNKNOWNS, 2, 0)
    values, modes = EIGEN_CASES["square, P1"].solve(32, form)
    assert_calibrated(values, list_box_values(2, 6))
    assert_mode_calibrated(modes, 5, list_box_modes(2, 5))
    assert_calibrated(EIGEN_CASES["L-shape, P2"].solve(32, form)[0], LSHAPE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "create_mesh", "element", "form"),
    [
        (1.0005, create_square, ElementTriP1, "matrices"),
        (1.00001, create_square, ElementTriP1, "function"),
        (1.00001, create_unstructured_square, ElementTriP2, "matrices"),
        (1.005, create_unstructured_square, ElementTriP1, "function"),
        (1.0005, create_square, skfem.ElementTriCR, "function"),
        (1.000003, lambda _: create_square(12), skfem.ElementTriCR, "function"),
    ],
)
def test_a_mode_of_a_nearly_repeated_eigenvalue_covers_the_nearest_exact_one(
    width, create_mesh, element, form
):
    def evaluate_mode(m, n, p):
        return 2 / width**0.5 * np.sin(m * np.pi * p[0] / width) * np.sin(n * np.pi * p[1])

    basis = Basis(create_mesh(8).scaled([width, 1]), element())
    arguments = (assemble_dirichlet,) if form == "function" else assemble_dirichlet(basis)
    values, modes = gpfem.solve(
        *arguments, basis=basis, solver=solver_eigen_scipy_sym(k=2, sigma=0)
    )
    index, exact = values.argmax(), [partial(evaluate_mode, 1, 2), partial(evaluate_mode, 2, 1)]
    column = np.asarray(modes[:, index])
    assert_mode_calibrated(modes, index, [max(exact, key=lambda f: abs(f(basis.doflocs) @ column))])


@pytest.mark.slow
def test_a_cluster_that_is_too_large_to_resolve_covers_each_reading(monkeypatch):
    monkeypatch.setitem(enrichment._MAX_CLUSTER_UNKNOWNS, 2, 0)
    modes = EIGEN_CASES["square, P1"].solve(8, "matrices")[1]
    eigenspace = list_box_modes(2, 1)
    for functions in eigenspace, eigenspace[:1], eigenspace[1:]:
        assert score_mode(modes, 1, functions).coverage > 0.99
    with pytest.raises(EstimationError, match="too close to another"):
        modes.posterior[1].corrected()


def solve_rectangle(count):
    """The exact (3, 1) mode lies below the (1, 2) mode, but this mesh resolves it far worse."""
    mesh = skfem.MeshQuad.init_tensor(np.linspace(0, 1.67, 9), np.linspace(0, 1, 25))
    basis, solver = Basis(mesh, skfem.ElementQuad1()), solver_eigen_scipy_sym(k=count, sigma=0.0)
    exact = [np.pi**2 * (m * m / 1.67**2 + n * n) for m, n in [(1, 1), (2, 1), (3, 1), (1, 2)]]
    return gpfem.solve(assemble_dirichlet, basis=basis, solver=solver)[0], np.array(exact)


@pytest.mark.parametrize(("count", "indices"), [(3, r"\[2\]"), (4, r"\[2, 3\]")])
def test_a_missed_or_reordered_mode_is_reported_and_covered(count, indices):
    values, exact = solve_rectangle(count)
    with pytest.warns(RuntimeWarning, match=f"missed or reordered.*{indices}"):
        std = values.posterior.std()
    for order in [0, 1, 2, 3], [0, 1, 3, 2]:
        assert np.all(abs(values - exact[order][:count]) < 1.96 * std)


def test_a_basis_on_a_subdomain_has_the_eigenvalues_of_that_subdomain():
    mesh = create_square(16, -1.0).with_subdomains({"corner": lambda p: (p > 0).all(axis=0)})
    basis = Basis(mesh, ElementTriP1(), elements="corner")
    free = np.flatnonzero(((basis.doflocs > 0) & (basis.doflocs < 1)).all(axis=0))
    arguments = condense(laplace.assemble(basis), mass.assemble(basis), I=free)
    values, modes = gpfem.solve(*arguments, basis=basis, k=3)
    assert_calibrated(values, list_box_values(2, 3))
    std = modes.posterior[0].std()
    assert std[free].all() and not std[(basis.doflocs < 0).any(axis=0)].any()


@pytest.mark.parametrize("name", ["square, P1", "column buckling"])
def test_the_posterior_of_a_mode_pickles(name):
    posterior = EIGEN_CASES[name].solve(6, "matrices")[1].posterior[0]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(posterior)).std(), posterior.std(), 1e-6)


@pytest.mark.slow
def test_study_and_adapt_take_an_eigenvalue():
    basis = Basis(create_lshape(4), ElementTriP2())
    options = {"eigenvalue": 0, "solver": solver_eigen_scipy_sym(k=2, sigma=0.0), "progress": False}
    for level in gpfem.study(assemble_dirichlet, basis, levels=2, **options).levels:
        lower, upper = level.functionals["eigenvalue"].interval(0.95)
        assert lower < LSHAPE[0] < upper < lower + 1
    values, _ = gpfem.adapt(assemble_dirichlet, basis, atol=2e-3, **options)
    assert 2e-4 < abs(values.min() - LSHAPE[0]) < 2e-3


@pytest.mark.slow
def test_a_very_coarse_mesh_has_true_intervals_but_no_shape_for_a_mixed_mode():
    basis, solver = Basis(create_square(6), ElementTriP1()), solver_eigen_scipy_sym(k=20, sigma=0.0)
    values, modes = gpfem.solve(assemble_dirichlet, basis=basis, solver=solver)
    assert_calibrated(values, list_box_values(2, 20))
    with pytest.raises(EstimationError, match="mixture of exact modes"):
        list(modes.posterior[10:])


@pytest.mark.slow
def test_shear_buckling_with_an_indefinite_right_hand_matrix():
    """A simply supported square buckles at 9.3245 π² in either direction."""
    shear = BilinearForm(lambda u, v, _: u.grad[0] * v.grad[1] + u.grad[1] * v.grad[0])
    system = build_system(bending, shear, lambda basis: basis.get_dofs().all("u"))
    basis = Basis(create_square(12), skfem.ElementTriMorley())

    def solve_inverted(K, M):
        inverses, vectors = scipy.linalg.eigh(M.toarray(), K.toarray())
        return 1 / inverses[[0, -1]], vectors[:, [0, -1]]

    values, _ = gpfem.solve(*system(basis), basis=basis, solver=solve_inverted)
    assert_calibrated(values, np.array([-9.3245, 9.3245]) * np.pi**2)


def assemble_advection(basis):
    K = BilinearForm(lambda u, v, _: dot(grad(u), grad(v)) + u.grad[0] * v).assemble(basis)
    return condense(K, mass.assemble(basis), D=basis.get_dofs())


def assemble_point_mass(basis):
    M = mass.assemble(basis) + sp.diags(1.0 * (np.arange(basis.N) == 60), format="csr")
    return condense(laplace.assemble(basis), M, D=basis.get_dofs())


REFUSALS = {
    "needs the basis": lambda: gpfem.solve(*assemble_dirichlet(BASIS)),
    "all that condense returns": lambda: gpfem.solve(*assemble_dirichlet(BASIS)[:2], basis=BASIS),
    "real symmetric.*run_simulation": lambda: gpfem.solve(assemble_advection, basis=BASIS),
    r"def system\(basis\)": lambda: gpfem.solve(*assemble_point_mass(BASIS), basis=BASIS),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause(message):
    values, _ = REFUSALS[message]()
    with pytest.raises(EstimationError, match=message):
        values.posterior.std()


@pytest.mark.parametrize("seed", range(4))
def test_davidson_follows_interior_eigenpairs_of_definite_and_indefinite_pencils(seed):
    rng, size = np.random.default_rng(seed), 60
    Q = np.linalg.qr(rng.normal(size=(size, size)))[0]
    exact, signs = np.arange(1.0, size + 1) ** 2, np.where(seed % 2, rng.choice([-1, 1], size), 1)
    signs[4:6] = 1, 1 - 2 * (seed % 2)
    K, M = (Q * exact) @ Q.T, (Q * signs) @ Q.T
    start, shift = Q[:, 3:6] + 0.005 * rng.normal(size=(size, 3)), 12.0
    pencil = ShiftedPencil(sp.csr_matrix(K - shift * M), sp.csr_matrix(M), shift, not seed % 2)
    inverse = np.linalg.inv(K - shift * M)
    pairs = pencil.follow_vectors(start, start, inverse.__matmul__, Tolerances(1e-5), (0, 0))
    np.testing.assert_allclose(pairs.values, np.sort((signs * exact)[3:6]), rtol=1e-6)
