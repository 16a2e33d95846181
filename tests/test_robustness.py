"""Degenerate meshes, bad arguments, invariances, and posteriors that travel between processes."""

import copy
import multiprocessing
import pickle
import weakref
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from scipy.stats import norm
from skfem import (
    Basis,
    ElementTriP1,
    ElementTriP2,
    LinearForm,
    MeshQuad,
    MeshTet,
    MeshTri,
    condense,
)
from skfem.helpers import dd, ddot, grad
from skfem.models import laplace, mass, unit_load
from skfem.models.elasticity import linear_elasticity

import gpfem
from gpfem.estimators.p_enrichment import convergence
from gpfem.inputs import Amplitudes, Level, Source, Uniform
from gpfem.linalg.cache import solver_cache
from gpfem.posterior.posterior import get_estimate
from gpfem.testing.adaptivity import compute_correction_scores
from gpfem.testing.catalog import find_problem
from gpfem.testing.domains import create_unstructured_square
from gpfem.testing.scoring import CALL_FORMS, solve_in_form

POINTS = np.array([[0.3, 0.6, 0.8], [0.4, 0.5, 0.15]])
KERNEL = gpfem.Matern(2.5, lengthscale=0.5, scale=1.0)
BASIS = Basis(MeshTri().refined(3), ElementTriP1())
both_forms = pytest.mark.parametrize("form", CALL_FORMS)


def assemble_poisson(basis, gain=1.0):
    return condense(laplace.assemble(basis), gain * unit_load.assemble(basis), D=basis.get_dofs())


@cache
def get_default_posterior():
    return gpfem.solve(assemble_poisson, basis=BASIS).posterior


def evaluate_cube_series(x):
    """The sine series of -Δu = 1 on the unit square or cube."""
    k = np.arange(1, 60, 2)
    sines = 4 / np.pi * np.sin(np.pi * k[:, None] * x[:, None]) / k[:, None]
    weights = 1 / (np.pi**2 * sum(np.ix_(*[k**2] * len(x))))
    subscripts = "ij,in,jn->n" if len(x) == 2 else "ijk,in,jn,kn->n"
    return np.einsum(subscripts, weights, *sines, optimize=True)


@pytest.mark.parametrize(
    ("mesh", "element"),
    [
        (MeshTri(), ElementTriP1),
        (MeshQuad(), skfem.ElementQuad1),
        (skfem.MeshHex(), skfem.ElementHex1),
        (MeshTet(), skfem.ElementTetP1),
        (MeshTet(), skfem.ElementTetP2),
        (MeshTet.init_tensor(*[np.linspace(0, 1, 3)] * 3), skfem.ElementTetP1),
    ],
)
def test_meshes_with_few_unknowns(mesh, element):
    posterior = gpfem.solve(assemble_poisson, basis=Basis(mesh, element())).posterior
    x = np.random.default_rng(0).random((mesh.dim(), 500))
    error, std = posterior.mean(x) - evaluate_cube_series(x), posterior.std(x)
    assert np.mean(abs(error) < 1.96 * std) > 0.95
    assert 0.8 < np.linalg.norm(std) / np.linalg.norm(error) < 1.5


def test_a_field_that_is_constrained_everywhere_has_the_error_of_its_interpolant():
    def assemble_system(basis):
        matrix, x = laplace.assemble(basis), basis.doflocs[0] ** 2
        return condense(matrix, basis.zeros(), x=x, D=np.arange(basis.N))

    posterior = gpfem.solve(assemble_system, basis=BASIS).posterior
    x = np.random.default_rng(0).random((2, 500))
    assert np.mean(abs(posterior.mean(x) - x[0] ** 2) <= 1.96 * posterior.std(x)) > 0.95
    assert 0.8 < posterior.error() / (8.0**-2 / np.sqrt(30)) < 1.5


def create_sliver_mesh(mesh, gap):
    """Move the middle vertex of a grid of spacing 1/4 to `gap` from its neighbour."""
    p = mesh.p.copy()
    p[0, np.argmin(abs(p - 0.5).sum(axis=0))] = 0.75 - gap
    return type(mesh)(p, mesh.t)


@both_forms
@pytest.mark.parametrize("kind", [MeshTri, MeshQuad, MeshTet])
def test_overlapping_cells_are_refused(form, kind):
    grid = kind.init_tensor(*[np.linspace(0, 1, 5)] * kind().dim())
    twice = kind(grid.p, np.c_[grid.t, grid.t[:, grid.element_finder()(*grid.p[:, :1] + 0.4)]])
    for mesh in create_sliver_mesh(grid, -0.4), twice:
        u = solve_in_form(assemble_poisson, Basis(mesh, mesh.elem()), form)
        with pytest.raises(ValueError, match="Cells overlap"):
            _ = u.posterior


@both_forms
def test_slivers_are_covered_and_cells_without_area_are_refused(form):
    grid, x = MeshTri().refined(2), np.random.default_rng(0).random((2, 500))
    posterior = solve_in_form(
        assemble_poisson, Basis(create_sliver_mesh(grid, 1e-7), ElementTriP1()), form
    ).posterior
    assert (
        np.mean(abs(posterior.mean(x) - evaluate_cube_series(x)) < 1.96 * posterior.std(x)) > 0.95
    )
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="no cell has zero size"):
        solve_in_form(assemble_poisson, Basis(create_sliver_mesh(grid, 0), ElementTriP1()), form)


A, B, X, FREE = assemble_poisson(BASIS)
PROCESS = gpfem.GaussianProcess(KERNEL)
BAD = [
    ("assembled matrix", lambda: gpfem.solve(None, B)),
    ("array of numbers", lambda: gpfem.solve(B, A)),
    ("array of numbers", lambda: gpfem.solve(A, np.array(1.0))),
    ("array of numbers", lambda: gpfem.solve(A, B.astype(object))),
    ("distinct index", lambda: gpfem.solve(A, B, X, FREE + 1000)),
    ("distinct index", lambda: gpfem.solve(A, B, X, FREE * 1.0)),
    ("distinct index", lambda: gpfem.solve(A, B, X, FREE * 0)),
    ("distinct index", lambda: gpfem.solve(A, B, X, FREE[1:])),
    ("distinct index", lambda: gpfem.solve(A, B, 0.0, FREE)),
    ("distinct index", lambda: gpfem.solve(A, B, X[:, None], FREE)),
    ("no option 'bassis'", lambda: gpfem.solve(A, B, bassis=BASIS)),
    ("solver must be a function", lambda: gpfem.solve(A, B, solver="cg")),
    ("assembled system", lambda: gpfem.solve(laplace, basis=BASIS)),
    ("probability", lambda: get_default_posterior().interval("95%")),
    ("number of draws", lambda: get_default_posterior().sample(True)),
    ("needs a term", lambda: get_default_posterior().functional({})),
    ("Give a function", lambda: get_default_posterior().derived("u")),
    ("second derivatives", lambda: get_default_posterior().derived(lambda u, _: dd(u)).mean()),
    ("complex field", lambda: get_default_posterior().derived(lambda u, _: 1j * u).interval()),
    ("complex field", lambda: get_default_posterior().derived(lambda u, _: 1j * u).exceedance(0)),
    ("list of posteriors", lambda: gpfem.save_series("run.pvd", get_default_posterior())),
    ("NaN", lambda: gpfem.study(assemble_poisson, BASIS, levels=1, exact=lambda x: np.nan * x[0])),
    (
        "no subdomain",
        lambda: gpfem.solve(assemble_poisson, basis=BASIS, inputs={"f": Source(KERNEL, on=[])}),
    ),
    ("must be positive", lambda: gpfem.Matern(1.5, scale=[1, 2])),
    ("must be real", lambda: KERNEL(POINTS + 1j)),
    ("tuples of axes", lambda: KERNEL(POINTS, dx=0)),
    ("number of draws", lambda: PROCESS.sample(-1, POINTS)),
]


@pytest.mark.parametrize(("message", "call"), BAD)
def test_invalid_input_is_reported(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@both_forms
@pytest.mark.parametrize("gain", [-3.0, 1e-30, 1e30])
def test_results_scale_linearly_with_the_load(form, gain):
    basis = Basis(MeshTri.init_lshaped().refined(3), ElementTriP1())
    unit, scaled = (
        solve_in_form(lambda b, g=g: assemble_poisson(b, g), basis, form).posterior
        for g in (1, gain)
    )
    np.testing.assert_allclose(scaled.mean() / gain, unit.mean(), atol=1e-12)
    np.testing.assert_allclose(scaled.std() / abs(gain), unit.std(), rtol=0.01, atol=1e-12)
    assert scaled.error("energy") / abs(gain) == pytest.approx(unit.error("energy"), rel=0.01)


@pytest.mark.slow
@both_forms
@pytest.mark.parametrize(("kind", "n"), [(MeshQuad, 8), (MeshTet, 6), (skfem.MeshHex, 5)])
def test_orientation_numbering_and_motion_change_nothing(form, kind, n):
    rng, dim = np.random.default_rng(n), kind().dim()
    mesh = kind.init_tensor(*[np.linspace(0, 1, n + 1) ** 1.2] * dim)
    turn, order = np.linalg.qr(rng.normal(size=(dim, dim)))[0], rng.permutation(mesh.nvertices)
    # Swapping two reference axes turns a cell inside out.
    corners = mesh.refdom.p.T.tolist()
    mirror = [corners.index([c[1], c[0], *c[2:]]) for c in corners]
    cells = np.where(rng.random(mesh.nelements) < 0.5, mesh.t[mirror], mesh.t)
    cells = np.argsort(order)[rng.permutation(cells, axis=1)]
    other = kind(turn @ mesh.p[:, order] + 3, cells)
    first, second = (
        solve_in_form(assemble_poisson, Basis(m, m.elem()), form).posterior for m in (mesh, other)
    )
    x = rng.uniform(0.05, 0.95, (dim, 30))
    np.testing.assert_allclose(second.mean(turn @ x + 3), first.mean(x), atol=1e-10)
    stds = (np.sqrt(p.cov(y).diagonal()) for p, y in ((first, x), (second, turn @ x + 3)))
    np.testing.assert_allclose(*stds, rtol=0.1)
    assert second.error() == pytest.approx(first.error(), rel=0.03)


def collect_arrays(values):
    parts = ((v.data, v.indices, v.indptr) if sp.issparse(v) else (v,) for v in values)
    return [array for part in parts for array in part]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"prior": KERNEL}, {"inputs": {"f": Source(KERNEL)}}])
@pytest.mark.parametrize("constrain", [condense, skfem.enforce, skfem.penalize])
def test_no_call_changes_its_arguments(options, constrain, tmp_path):
    basis = Basis(MeshTri().refined(3), ElementTriP1())
    matrix, load = laplace.assemble(basis), unit_load.assemble(basis)
    system = constrain(matrix, load, x=basis.doflocs[0].copy(), D=basis.get_dofs())
    points, noise = POINTS.copy(), np.full(3, 0.1)
    values, cov = points[0] + 0.05, np.diag(noise**2)
    arrays = collect_arrays(
        [*system, points, values, noise, cov, basis.mesh.p, basis.mesh.t, basis.dx]
    )
    before = copy.deepcopy(arrays)
    u = gpfem.solve(*system, basis=basis, **options)
    solution = u.copy()
    for posterior in u.posterior, u.posterior.corrected():
        posterior.condition(points, values, noise).sample(2, points)
        posterior.condition(points, values, noise_cov=cov).cov(points)
        posterior.derived(lambda u, _: grad(u)).interval(0.9, points)
        posterior.mean()[:] = posterior.std()[:] = 0
        posterior.save(tmp_path / "u.vtu")
    PROCESS.condition(points, values, noise_std=noise).sample(2, points)
    for now, then in zip(
        [*arrays, u, u.posterior.mean()], [*before, solution, solution], strict=True
    ):
        np.testing.assert_array_equal(now, then)


def compute_posterior(basis=BASIS, system=assemble_poisson, **options):
    return gpfem.solve(system, basis=basis, **options).posterior


def condition_on_points(posterior):
    return posterior.condition(POINTS, posterior.mean(POINTS), noise_std=0.01)


def assemble_mixed(basis):
    form = skfem.BilinearForm(lambda u, p, v, q, w: laplace.form(u, v, w) + (p - u) * q)
    load = LinearForm(lambda v, q, w: 1.0 * v)
    return condense(form.assemble(basis), load.assemble(basis), D=basis.get_dofs().all("u^1"))


def assemble_clamped_plate(basis):
    bending = skfem.BilinearForm(lambda u, v, _: ddot(dd(u), dd(v)))
    return condense(bending.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())


def assemble_damped(basis):
    matrix = laplace.assemble(basis) + 5j * mass.assemble(basis)
    return condense(matrix, unit_load.assemble(basis), D=basis.get_dofs())


KINDS = {
    "matrices": lambda: gpfem.solve(A, B, X, FREE, basis=BASIS).posterior,
    "lambda": lambda: compute_posterior(system=lambda basis: assemble_poisson(basis)),
    "complex": lambda: compute_posterior(system=assemble_damped),
    "corrected": lambda: get_default_posterior().corrected(),
    "derived": lambda: get_default_posterior().derived(lambda u, _: grad(u)),
    "conditioned": lambda: condition_on_points(get_default_posterior()),
    "flux sensor": lambda: get_default_posterior().condition(POINTS, 0, 1, lambda u, _: grad(u)[0]),
    "functional sensor": lambda: get_default_posterior().condition(
        LinearForm(lambda v, _: 1.0 * v), 0.035, 0.01
    ),
    "nonconforming": lambda: compute_posterior(BASIS.with_element(skfem.ElementTriCR())),
    "plate": lambda: compute_posterior(
        BASIS.with_element(skfem.ElementTriMorley()), assemble_clamped_plate
    ),
    "part": lambda: compute_posterior(
        Basis(BASIS.mesh, ElementTriP1() * ElementTriP1()), assemble_mixed
    ).split()[1],
    "kernel": lambda: condition_on_points(compute_posterior(prior=KERNEL)),
    "fitted kernel": lambda: compute_posterior(prior=gpfem.Matern(2.5)).corrected(),
    "prior mean": lambda: compute_posterior(
        prior=gpfem.GaussianProcess(KERNEL, mean=lambda x: x[0]), projection="l2"
    ),
    "features": lambda: compute_posterior(
        Basis(MeshTri().refined(6), ElementTriP1()), prior=KERNEL
    ),
    "vecchia": lambda: condition_on_points(
        compute_posterior(Basis(MeshTri().refined(5), ElementTriP1()), inputs={"f": Source(KERNEL)})
    ),
    "level": lambda: compute_posterior(
        system=lambda basis: (laplace.assemble(basis), basis.zeros()),
        inputs={"f": Source(KERNEL), "level": Level(mean=1.0, std=1.0)},
    ),
    "l2": lambda: compute_posterior(projection="l2"),
    "input": lambda: condition_on_points(
        compute_posterior(inputs={"f": Source(KERNEL, mean=lambda x: x[0])})
    ).inputs["f"],
    "amplitudes": lambda: compute_posterior(inputs={"a": Amplitudes([unit_load], std=1.0)}),
    "uniform": lambda: compute_posterior(inputs={"f": Source(Uniform(lambda x: x, [1, 1]))}),
    "meshless": lambda: PROCESS.condition(POINTS, -1.0, operator=gpfem.Laplacian()),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_posterior_pickles(kind):
    posterior = KINDS[kind]()
    fresh = pickle.dumps(posterior)
    expected = posterior.std(POINTS), posterior.sample(2, POINTS)
    for other in map(pickle.loads, (fresh, pickle.dumps(posterior))):
        np.testing.assert_allclose(other.std(POINTS), expected[0], rtol=1e-9)
        np.testing.assert_allclose(other.sample(2, POINTS), expected[1], rtol=1e-9)


@pytest.mark.slow
def test_sensors_and_decisions_under_a_kernel_prior_follow_from_its_covariance():
    prior = compute_posterior(prior=KERNEL, projection="l2")
    mean, cov = prior.mean(POINTS), prior.cov(POINTS)
    std, misfit = np.sqrt(cov.diagonal()), np.array([1.0, -0.5, 0.2])
    np.testing.assert_allclose(
        prior.exceedance(0.05, POINTS), norm(mean, std).sf(0.05), rtol=1e-6, atol=1e-12
    )
    precision = np.linalg.inv(cov + np.diag(std**2))
    np.testing.assert_allclose(
        prior.condition(POINTS, mean + misfit * std, std).leave_one_out(),
        precision @ (misfit * std) / np.sqrt(precision.diagonal()),
        rtol=1e-3,
    )
    gradient = prior.derived(lambda u, _: grad(u).sum(axis=0))
    values = gradient.mean(POINTS) + misfit * gradient.std(POINTS)
    both = gpfem.Derivative(0) + gpfem.Derivative(1)
    conditioned = prior.condition(POINTS, values, operator=both)
    np.testing.assert_allclose(
        conditioned.derived(lambda u, _: grad(u)).mean(POINTS).sum(axis=0), values
    )


def compute_refined_posterior(times):
    return compute_posterior(Basis(MeshTri().refined(times), ElementTriP1()))


@pytest.mark.slow
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_pool_forked_after_a_solve_works():
    """A child inherits the solver's thread pool, but not its threads."""
    expected = compute_refined_posterior(7).std(POINTS)
    solver_cache.clear()  # so that the child factorises
    with multiprocessing.get_context("fork").Pool(1) as pool:
        posterior = pool.apply_async(compute_refined_posterior, (7,)).get(timeout=30)
    np.testing.assert_allclose(posterior.std(POINTS), expected)


@both_forms
@pytest.mark.parametrize("gain", [1e-200, 1e200])
def test_results_scale_with_a_load_whose_square_is_not_representable(form, gain):
    unit, scaled = (
        solve_in_form(lambda b, g=g: assemble_poisson(b, g), BASIS, form).posterior
        for g in (1, gain)
    )
    np.testing.assert_allclose(scaled.std() / gain, unit.std(), rtol=0.01, atol=1e-12)
    assert scaled.error() / gain == pytest.approx(unit.error(), rel=0.01)
    np.testing.assert_allclose(
        np.divide(scaled.functional(unit_load).interval(0.95), gain),
        unit.functional(unit_load).interval(0.95),
        rtol=1e-3,
    )
    samples = scaled.sample(2000, POINTS) / gain
    np.testing.assert_allclose(samples.std(axis=0), unit.std(POINTS), rtol=0.07)


@pytest.mark.parametrize("options", [{}, {"prior": KERNEL}], ids=["default", "kernel"])
def test_samples_at_few_points_have_the_posterior_moments(options):
    """With 20,000 samples, the standard error of each normalized moment is at most 0.01."""
    posterior = compute_posterior(**options)
    points = np.hstack([POINTS, POINTS + 0.01])
    samples, std = posterior.sample(20_000, points), posterior.std(points)
    assert np.all(abs(samples.mean(axis=0) - posterior.mean(points)) < 0.04 * std)
    assert np.all(abs(np.cov(samples.T) - posterior.cov(points)) < 0.04 * np.outer(std, std))


def test_sensor_selection_and_variance_split_under_a_kernel_prior():
    prior = compute_posterior(prior=KERNEL)
    candidates = np.random.default_rng(0).random((2, 12))
    cov = prior.cov(candidates)
    noise_std = 0.1 * np.sqrt(cov.diagonal().max())
    reductions = (cov**2).sum(axis=0) / (cov.diagonal() + noise_std**2)
    expected = candidates[:, [reductions.argmax()]]
    np.testing.assert_array_equal(prior.next_sensor(candidates, noise_std), expected)
    components = prior.variance_split(candidates)
    assert list(components) == ["mesh"]
    np.testing.assert_allclose(components["mesh"], cov.diagonal(), rtol=1e-3)
    integral = prior.functional(unit_load)
    assert prior.exceedance(integral.mean() + integral.std(), [unit_load]) == pytest.approx(
        norm.sf(1), rel=1e-3
    )


@pytest.mark.parametrize("form", CALL_FORMS)
def test_renumbering_does_not_change_std(form):
    mesh, rng = create_unstructured_square(90), np.random.default_rng(0)
    order = rng.permutation(mesh.nvertices)
    other = MeshTri(mesh.p[:, order], np.argsort(order)[rng.permutation(mesh.t, axis=1)])
    points = rng.random((2, 500))
    first, second = (
        solve_in_form(assemble_poisson, Basis(m, m.elem()), form).posterior.std(points)
        for m in (mesh, other)
    )
    np.testing.assert_allclose(first, second, rtol=0.03)


def test_the_corrected_band_covers_a_nodal_load_from_matrices():
    def evaluate_exact(x):
        return np.sin(np.pi * x[0]) * np.sin(np.pi * x[1])

    basis = Basis(create_unstructured_square(12), ElementTriP1())
    b = mass.assemble(basis) @ (2 * np.pi**2 * evaluate_exact(basis.doflocs))
    u = gpfem.solve(*condense(laplace.assemble(basis), b, D=basis.get_dofs()), basis=basis)
    points = np.random.default_rng(0).random((2, 500))
    lower, upper = u.posterior.corrected().interval(0.95, points)
    assert np.mean((lower < evaluate_exact(points)) & (evaluate_exact(points) < upper)) >= 0.95


@pytest.mark.parametrize("element", [ElementTriP1(), ElementTriP2()])
def test_a_narrow_peak_on_a_smooth_source_is_refused_from_matrices(element):
    def evaluate_load(v, w):
        peak = np.exp(-((w.x[0] - 0.43) ** 2 + (w.x[1] - 0.61) ** 2) / 0.015**2)
        return (20 * np.sin(np.pi * w.x[0]) * np.sin(np.pi * w.x[1]) + 100 * peak) * v

    basis = Basis(create_unstructured_square(18), element)
    b = LinearForm(evaluate_load).assemble(basis)
    u = gpfem.solve(*condense(laplace.assemble(basis), b, D=basis.get_dofs()), basis=basis)
    with pytest.raises(gpfem.EstimationError, match="peak that is narrower than a cell"):
        _ = u.posterior


def test_an_exception_in_the_function_surfaces_with_a_note():
    def assemble_system(basis):
        if basis is not BASIS:
            raise KeyError("steel")
        return assemble_poisson(basis)

    with pytest.raises(KeyError, match=r"steel(.|\n)*gpfem called system"):
        _ = gpfem.solve(assemble_system, basis=BASIS).posterior


@pytest.mark.slow
def test_a_corrected_band_that_is_not_graded_again_covers_an_edge(monkeypatch):
    monkeypatch.setattr(convergence, "_COSTLY_GRADED_ENTRIES_3D", 0)
    problem = find_problem("Re-entrant edge", 1)
    scores = compute_correction_scores(problem, problem.create_basis(8), "function")
    assert scores.coverage >= 0.95
    assert 1 <= scores.effectivity <= 2


@pytest.mark.parametrize("mesh", [skfem.MeshTri().refined(3), skfem.MeshTri.init_circle(3)])
def test_a_posterior_is_freed_without_the_garbage_collector(mesh):
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    arguments = skfem.condense(
        laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs()
    )
    posterior = gpfem.solve(*arguments, basis=basis).posterior
    posterior.std(), posterior.functional(unit_load)
    reference = weakref.ref(get_estimate(posterior))
    del posterior
    assert reference() is None


@pytest.mark.slow
def test_an_extrapolated_corrected_band_covers_a_clamped_bar(monkeypatch):
    """The reference is the solution of degree 4 on a mesh that is graded again."""
    mesh = skfem.MeshTet.init_tensor(np.linspace(0, 1, 6), *[np.linspace(0, 0.2, 2)] * 2)
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTetP2()))
    A, b = linear_elasticity().assemble(basis), skfem.LinearForm(lambda v, _: v[1]).assemble(basis)
    arguments = skfem.condense(A, b, D=basis.get_dofs(lambda x: x[0] == 0))
    posterior = gpfem.solve(*arguments, basis=basis).posterior
    monkeypatch.setattr(convergence, "_COSTLY_GRADED_ENTRIES_3D", np.inf)
    reference = get_estimate(posterior.corrected())
    monkeypatch.setattr(convergence, "_COSTLY_GRADED_ENTRIES_3D", 0)
    corrected = posterior.corrected()
    assert get_estimate(corrected).remainders
    points = np.random.default_rng(0).random((3, 2000)) * [[1], [0.2], [0.2]]
    error = reference.field.reshape_values(
        reference.field.build_rows(points) @ reference.error, points
    )
    assert np.mean(abs(error) < 1.96 * corrected.std(points)) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("name", "degree"), [("Reaction", 1), ("Disc, Neumann", 2)])
def test_the_corrected_band_covers_an_error_that_inferred_data_dominate(name, degree):
    problem = find_problem(name, degree)
    basis = problem.create_basis(problem.sizes[0])
    assert compute_correction_scores(problem, basis, "matrices").coverage >= 0.95
