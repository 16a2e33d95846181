"""Nonlinear derived fields, peaks, reactions and reports, against exact solutions."""

import pickle
import runpy
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad
from skfem.models import laplace, unit_load
from skfem.models.elasticity import linear_elasticity

import gpfem
from gpfem.testing.stress import STRESS_CASES

POINTS = np.random.default_rng(0).random((2, 300))
SIDES = {
    "left": lambda x: x[0] == 0,
    "right": lambda x: x[0] == 1,
    "bottom": lambda x: x[1] == 0,
    "top": lambda x: x[1] == 1,
}
FORMS = ["function", "matrices"]


def evaluate_exact(x):
    """Its maximum, 1, lies at no node."""
    return np.cos(2 * (x[0] - 0.37)) * np.cos(3 * (x[1] - 0.58))


def evaluate_gradient(x):
    a, b = 2 * (x[0] - 0.37), 3 * (x[1] - 0.58)
    return -np.array([2 * np.sin(a) * np.cos(b), 3 * np.cos(a) * np.sin(b)])


def assemble_smooth(basis):
    b = skfem.LinearForm(lambda v, w: 13 * evaluate_exact(w.x) * v).assemble(basis)
    x = evaluate_exact(basis.doflocs)
    return skfem.condense(laplace.assemble(basis), b, x=x, D=basis.get_dofs())


def create_basis(n=3, element=skfem.ElementTriP1):
    return skfem.Basis(skfem.MeshTri().refined(n).with_boundaries(SIDES), element())


def solve_posterior(system, basis, form="function"):
    return gpfem.solve(*((system,) if form == "function" else system(basis)), basis=basis).posterior


def compute_magnitude(u, w):
    return np.sqrt(dot(grad(u), grad(u)))


@pytest.fixture(scope="module")
def posterior():
    return solve_posterior(assemble_smooth, create_basis())


def test_a_magnitude_has_true_nonnegative_intervals(posterior):
    magnitude = posterior.derived(compute_magnitude)
    lower, upper = magnitude.interval(0.95, POINTS)
    expected = np.linalg.norm(evaluate_gradient(POINTS), axis=0)
    assert lower.min() >= 0 and np.mean((lower <= expected) & (expected <= upper)) >= 0.95
    error = expected - magnitude.mean(POINTS)
    assert 0.8 < np.linalg.norm(magnitude.std(POINTS)) / np.linalg.norm(error) < 1.6


def test_a_nonlinear_field_agrees_with_samples_of_the_linear_one(posterior):
    points, magnitude = POINTS[:, :20], posterior.derived(compute_magnitude)
    samples = np.linalg.norm(posterior.derived(lambda u, w: grad(u)).sample(8000, points), axis=1)
    std = np.sqrt(np.mean((samples - magnitude.mean(points)) ** 2, axis=0))
    np.testing.assert_allclose(magnitude.std(points), std, rtol=0.15)
    upper = np.quantile(samples, 0.975, axis=0)
    assert np.all(abs(magnitude.interval(0.95, points)[1] - upper) < 0.4 * std)
    assert np.all(
        abs(magnitude.sample(2000, points).mean(axis=0) - samples.mean(axis=0)) < 0.1 * std
    )
    np.testing.assert_allclose(
        magnitude.exceedance(1.5, points), (samples > 1.5).mean(axis=0), atol=0.04
    )


def test_an_affine_function_has_the_linear_interval(posterior):
    shifted = posterior.derived(lambda u, w: grad(u) + 5).interval(0.9, POINTS)
    expected = np.add(posterior.derived(lambda u, w: grad(u)).interval(0.9, POINTS), 5)
    np.testing.assert_allclose(shifted, expected, atol=1e-8)


def test_a_nonlinear_field_is_exported_as_nodal_averages(posterior):
    grid = posterior.to_pyvista(derived={"flux": compute_magnitude}, samples=2, threshold=1.0)
    magnitude = posterior.derived(compute_magnitude)
    np.testing.assert_allclose(grid["flux_mean"], magnitude.mean())
    np.testing.assert_allclose([grid["flux_lower"], grid["flux_upper"]], magnitude.interval())
    np.testing.assert_allclose(magnitude.to_pyvista()["std"], magnitude.std())
    assert np.array_equal(grid["flux_exceedance"] > 0.5, grid["flux_mean"] > 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("element", [skfem.ElementTriP1, skfem.ElementTriP2])
def test_a_peak_between_the_nodes_is_found(element, form):
    posterior = solve_posterior(assemble_smooth, create_basis(3, element), form)
    peak = posterior.find_maximum()
    lower, upper = peak.interval(0.95)
    assert lower < 1 < upper and upper - lower < 6 * posterior.std(POINTS).max()
    assert peak.location.shape == (2,) and np.hypot(*(peak.location - [0.37, 0.58])) < 0.07
    assert peak.mean() >= posterior.mean(POINTS).max()
    lower, upper = posterior.find_minimum(on="top").interval(0.95)
    assert lower - 1e-12 <= evaluate_exact(np.ones(2)) <= upper + 1e-12
    assert pickle.loads(pickle.dumps(peak)).interval() == peak.interval()


def create_lshape():
    return skfem.Basis(skfem.MeshTri.init_lshaped().refined(3), skfem.ElementTriP2())


def assemble_torsion(basis):
    return skfem.condense(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())


@pytest.mark.parametrize("form", FORMS)
def test_a_peak_at_a_reentrant_corner_is_refused(form):
    posterior = solve_posterior(assemble_torsion, create_lshape(), form)
    flux = posterior.derived(compute_magnitude)
    with pytest.raises(gpfem.EstimationError, match=r"singular at \(0, 0\).*on="):
        flux.find_maximum()
    assert flux.find_maximum(on=lambda x: x[0] < -0.5).location[0] == -1
    assert 0.149 < posterior.find_maximum().mean() < 0.15  # the value itself is bounded


def test_a_smooth_solution_at_a_reentrant_corner_has_a_peak():
    flux = solve_posterior(assemble_smooth, create_lshape()).derived(compute_magnitude)
    lower, upper = flux.find_maximum().interval()
    assert lower < 3 < upper


def test_a_peak_at_a_point_load_is_refused():
    def assemble_system(basis):
        b = basis.point_source(np.array([0.5, 0.5]))
        return skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs())

    with pytest.raises(gpfem.EstimationError, match=r"singular at \(0.5, 0.5\)"):
        solve_posterior(assemble_system, create_basis()).find_maximum()


def test_a_singular_flux_of_a_mixed_problem_is_refused():
    form = skfem.BilinearForm(lambda s, u, t, v, w: dot(s, t) + t.div * u + s.div * v)
    basis = create_lshape().with_element(skfem.ElementTriRT1() * skfem.ElementTriP0())
    load = skfem.LinearForm(lambda t, v, w: -v)
    posterior = solve_posterior(lambda b: (form.assemble(b), load.assemble(b)), basis)
    with pytest.raises(gpfem.EstimationError, match=r"singular at \(0, 0\)"):
        posterior.derived(lambda s, u, w: np.sqrt(dot(s, s))).find_maximum()


def assemble_cantilever(basis, constrain=skfem.condense):
    b = skfem.LinearForm(lambda v, w: -5 * v[1]).assemble(basis.boundary("right"))
    b += skfem.LinearForm(lambda v, w: 2 * v[0]).assemble(basis)
    return constrain(linear_elasticity(1.5, 1).assemble(basis), b, D=basis.get_dofs("left"))


@pytest.mark.slow
def test_a_peak_at_the_end_of_a_clamp_is_refused():
    basis = skfem.Basis(create_basis(2).mesh, skfem.ElementVector(skfem.ElementTriP2()))
    stress = solve_posterior(assemble_cantilever, basis).derived(STRESS_CASES[0].evaluate_quantity)
    with pytest.raises(gpfem.EstimationError, match=r"singular at \(0, [01]\)"):
        stress.find_maximum()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("constrain", [skfem.condense, skfem.enforce])
def test_a_reaction_balances_the_load(constrain, form):
    basis = skfem.Basis(create_basis(2).mesh, skfem.ElementVector(skfem.ElementTriP2()))
    posterior = solve_posterior(lambda b: assemble_cantilever(b, constrain), basis, form)
    for component, expected in (0, -2), (1, 5):
        reaction = posterior.compute_reaction("left", component=component)
        assert abs(reaction.mean() - expected) <= 1.96 * reaction.std() < 1e-7


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("element", [skfem.ElementTriP1, skfem.ElementTriP2])
def test_the_inflow_through_one_of_several_supports_is_covered(element, form):
    expected = -2 * np.sin(0.74) * (np.sin(1.26) + np.sin(1.74)) / 3
    stds = []
    for n in 3, 4:
        posterior = solve_posterior(assemble_smooth, create_basis(n, element), form)
        reaction = posterior.compute_reaction("left")
        assert abs(reaction.mean() - expected) <= 1.96 * reaction.std() < 0.15 * abs(expected)
        stds.append(reaction.std())
    assert stds[1] < stds[0] / 3  # of second order, as a traction integral of P1 is not


def test_an_energy_is_covered():
    """It is ∫u for the torsion of a square, 0.0351442537."""
    basis = create_basis()
    u = gpfem.solve(assemble_torsion, basis=basis)
    form = skfem.Functional(lambda w: dot(grad(w["uh"]), grad(w.uh)))
    energy = u.posterior.functional(form)
    assert energy.mean() == pytest.approx(form.assemble(basis, uh=np.asarray(u)))
    assert 0.5 < abs(energy.mean() - 0.0351442537) / energy.std() < 1.96


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.find_maximum(on="hole"), "names no boundary or subdomain.*left"),
        (lambda p: p.find_maximum(on=lambda x: x[0] > 2), "mask.*selects some"),
        (lambda p: p.derived(lambda u, w: grad(u)).find_maximum(), r"scalar.*shape \(2,\)"),
        (lambda p: p.compute_reaction("left", component=1), r"component must be one of \[0\]"),
        (lambda p: p.derived(lambda u, w: np.log(u - 9)).mean(), "NaN or infinite"),
        (lambda p: p.functional(skfem.Functional(lambda w: w.u * w.k)), r"reads w\['k'\]"),
    ],
)
def test_bad_input_is_named(posterior, call, message):
    with pytest.raises(ValueError, match=message):
        call(posterior)


def test_a_free_boundary_has_no_reaction():
    basis = skfem.Basis(create_basis(1).mesh, skfem.ElementVector(skfem.ElementTriP2()))
    with pytest.raises(ValueError, match="not constrained on 'right'"):
        solve_posterior(assemble_cantilever, basis).compute_reaction("right", component=0)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("case", STRESS_CASES[:4], ids=lambda case: case.name)
def test_intervals_hold_published_peaks_and_reactions(case, order):
    pytest.importorskip("gmsh", exc_type=(ImportError, OSError))
    posterior = solve_posterior(
        case.assemble_system, case.create_basis(case.sizes[0], order), "matrices"
    )
    lower, upper = case.find_peak(posterior).interval()
    assert 0.8 * case.peak < lower < case.peak < upper < 1.4 * case.peak
    name, component, force = case.reaction
    lower, upper = posterior.compute_reaction(name, component=component).interval(0.95)
    assert lower <= force <= upper and upper - lower < 0.02 * abs(force)


@pytest.mark.slow
def test_adapt_finds_a_peak_stress_to_one_percent():
    pytest.importorskip("gmsh", exc_type=(ImportError, OSError))
    case = STRESS_CASES[0]
    u = gpfem.adapt(
        case.assemble_system, case.create_basis(0.25), rtol=0.01, quantity=case.find_peak
    )
    lower, upper = case.find_peak(u.posterior).interval()
    assert 0.98 * 3 < lower < 3 < upper < 1.02 * 3


class PageParser(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.slow
def test_a_report_is_self_contained_and_keeps_names_as_text(posterior, tmp_path):
    plt.switch_backend("agg")
    name, path = "<script>alert('a & b')</script>", tmp_path / "report.html"
    posterior.save_report(path, quantities={name: (peak := posterior.find_maximum())})
    page = PageParser(path.read_text("utf-8"))
    assert {name, "mesh", "scikit-fem", "ElementTriP1, 81 DOFs"} <= set(page.texts)
    assert float(page.texts[page.texts.index(name) + 3]) == pytest.approx(
        peak.interval()[1], rel=1e-3
    )
    sources = [attributes.get("src") for tag, attributes in page.tags if tag in ("script", "img")]
    assert len(sources) == 1 and sources[0].startswith("data:image/png")
    assert "ElementTriP1, 81 DOFs" in PageParser(posterior._repr_html_()).texts

    quantities = {"inflow": lambda p: p.compute_reaction("left")}
    gpfem.study(assemble_smooth, create_basis(2), quantities=quantities).save(path)
    assert {"Convergence study", "GCI", "inflow"} <= set(PageParser(path.read_text("utf-8")).texts)
    with pytest.raises(TypeError, match="distribution of one number"):
        posterior.save_report(path, quantities={"u": posterior})


@pytest.mark.slow
def test_the_bracket_example_writes_its_report(tmp_path):
    script = Path(__file__).parents[1] / "docs" / "examples" / "bracket_3d.py"
    peak, reaction = runpy.run_path(str(script))["main"](tmp_path)
    assert reaction.mean() == pytest.approx(5 * 120) and peak.location[0] < 15
    assert "von Mises stress in the fillet" in (tmp_path / "bracket_3d.html").read_text("utf-8")


@pytest.mark.slow
def test_the_reaction_to_a_bearing_load_on_a_coarse_hole_is_covered_from_matrices():
    pytest.importorskip("gmsh", exc_type=(ImportError, OSError))
    case = next(case for case in STRESS_CASES if case.name == "Lug")
    basis, (name, component, expected) = case.create_basis(case.sizes[0]), case.reaction
    posterior = gpfem.solve(*case.assemble_system(basis), basis=basis).posterior
    reaction = posterior.compute_reaction(name, component=component)
    assert abs(reaction.mean() - expected) <= 1.96 * reaction.std() < 0.05 * abs(expected)
