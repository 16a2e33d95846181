"""Reactions on any element and with uncertain inputs; tractions, fluxes and point gradients."""

import numpy as np
import pytest
import skfem
from scipy.stats import lognorm
from skfem.helpers import ddot, div, grad
from skfem.models import laplace, unit_load

import gpfem
from gpfem.inputs import Amplitudes, Coefficient, Dirichlet, Level, Parameter, Source
from gpfem.testing.curved import assemble_clamped_plate, build_diffusion
from gpfem.testing.functionals import FUNCTIONAL_CASES
from gpfem.testing.scoring import CALL_FORMS, solve_in_form

SQUARE = skfem.MeshTri().refined(3).with_defaults()
P1 = skfem.Basis(SQUARE, skfem.ElementTriP1())
SIDES = ["left", "right", "top", "bottom"]
ELEMENTS = skfem.ElementTriCR(), skfem.ElementTriMini(), skfem.ElementTriP(2)


def assert_interval(result, expected, max_std):
    assert abs(result.mean() - expected) <= 1.96 * result.std() <= 1.96 * max_std


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("element", ELEMENTS, ids=lambda element: type(element).__name__)
def test_any_element_has_reactions(element, form):
    posterior = solve_in_form(build_diffusion(1), skfem.Basis(SQUARE, element), form).posterior
    assert_interval(posterior.compute_reaction(SIDES), -1, 1e-8)
    assert_interval(posterior.compute_reaction("left"), -1 / 4, 0.03)


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("element", ELEMENTS, ids=lambda element: type(element).__name__)
def test_the_reaction_of_any_element_covers_the_curved_domain(element, form):
    mesh = skfem.MeshTri.init_circle(3).with_boundaries({"rim": lambda x: x[0] < 2})
    posterior = solve_in_form(build_diffusion(1), skfem.Basis(mesh, element), form).posterior
    assert_interval(posterior.compute_reaction("rim"), -np.pi, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("element", [skfem.ElementTriMorley(), skfem.ElementTriArgyris()])
def test_the_edges_of_a_plate_carry_its_load(element):
    basis = skfem.Basis(skfem.MeshTri().refined(2).with_defaults(), element)
    posterior = gpfem.solve(assemble_clamped_plate, basis=basis).posterior
    assert_interval(posterior.compute_reaction(SIDES), -64, 1e-3)
    assert_interval(posterior.compute_reaction("left"), -16, 3)


@pytest.mark.parametrize("form", CALL_FORMS)
def test_the_walls_of_a_channel_take_the_drag(form):
    def assemble_stokes(basis):
        form = skfem.BilinearForm(
            lambda u, p, v, q, _: ddot(grad(u), grad(v)) - div(u) * q - div(v) * p
        )
        b = skfem.LinearForm(lambda v, q, w: 3 * w.x[1] ** 2 * v[0]).assemble(basis)
        D = np.intersect1d(basis.get_dofs(["top", "bottom"]).all(), basis.split_indices()[0])
        return skfem.condense(form.assemble(basis), b, D=D)

    element = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
    posterior = solve_in_form(assemble_stokes, skfem.Basis(SQUARE, element), form).posterior
    assert_interval(posterior.compute_reaction("top", component=0), -3 / 4, 1e-4)
    with pytest.raises(ValueError, match="Component 2 is not constrained"):
        posterior.compute_reaction("top", component=2)


def test_constraints_without_get_dofs_are_refused_for_other_elements():
    def assemble_system(basis):
        D = np.flatnonzero(basis.doflocs[0] == 0)
        return skfem.condense(laplace.assemble(basis), unit_load.assemble(basis), D=D)

    posterior = gpfem.solve(assemble_system, basis=skfem.Basis(SQUARE, ELEMENTS[0])).posterior
    with pytest.raises(gpfem.EstimationError, match=r"come from basis\.get_dofs"):
        posterior.compute_reaction("left")


def assemble_rod(basis, k=1.0):
    """u = 0 on the left and 1 on the right, so the inflow on the left is -k."""
    k = k(np.asarray(basis.global_coordinates())) if callable(k) else k
    A = skfem.BilinearForm(lambda u, v, _: k * np.sum(grad(u) * grad(v), axis=0)).assemble(basis)
    x, D = basis.doflocs[0].copy(), basis.get_dofs(["left", "right"])
    return skfem.condense(A, basis.zeros(), x, D=D)


@pytest.mark.parametrize("form", CALL_FORMS)
def test_a_reaction_follows_uncertain_loads_and_their_readings(form):
    """A source a adds a x (1 - x) / 2 to u, and -a / 2 to the reaction."""
    arguments = [assemble_rod] if form == "function" else assemble_rod(P1)
    inputs = {"a": Amplitudes([unit_load], mean=2, std=0.5)}
    prior = gpfem.solve(*arguments, basis=P1, inputs=inputs).posterior
    reaction = prior.compute_reaction("left")
    np.testing.assert_allclose([reaction.mean(), reaction.std()], [-2, 0.25], rtol=1e-3)
    posterior = prior.condition([[0.5], [0.5]], 0.5 + 3 / 8, noise_std=1e-3)
    assert_interval(posterior.compute_reaction("left"), -2.5, 0.01)
    assert_interval(posterior.corrected().compute_reaction("left"), -2.5, 0.01)


def test_the_total_reaction_is_the_integral_of_an_uncertain_source():
    inputs = {"f": Source(gpfem.Matern(2.5, lengthscale=0.5, scale=1.0), mean=2.0)}
    posterior = gpfem.solve(build_diffusion(1), basis=P1, inputs=inputs).posterior
    reaction, load = posterior.compute_reaction(SIDES), posterior.inputs["f"].functional(unit_load)
    assert reaction.mean() == pytest.approx(-3, abs=0.01 * load.std())
    assert reaction.std() == pytest.approx(load.std(), rel=0.01)
    assert_interval(posterior.compute_reaction("left"), -3 / 4, 0.3)


def test_a_reaction_follows_an_uncertain_boundary_value():
    system = build_diffusion(0, is_fixed=lambda x: x[0] == 0)
    constant = gpfem.Parametric(lambda x: np.ones((1, x.shape[1])), [0.04])
    inputs = {"g": Dirichlet(constant, mean=3.0, on="right")}
    posterior = gpfem.solve(system, basis=P1, inputs=inputs).posterior
    for side, sign in ("left", -1), ("right", 1):
        reaction = posterior.compute_reaction(side)
        np.testing.assert_allclose([reaction.mean(), reaction.std()], [3 * sign, 0.2], rtol=1e-3)


@pytest.mark.parametrize("element", [P1.elem, ELEMENTS[0]])
def test_a_reaction_follows_a_parameter_and_its_calibration(element):
    inputs = {
        "k": Parameter(mean=2, std=0.3, positive=True),
        "a": Amplitudes([unit_load], mean=1, std=1e-6),
    }
    prior = gpfem.solve(assemble_rod, basis=P1.with_element(element), inputs=inputs).posterior
    k = lognorm(np.log1p(0.15**2) ** 0.5, scale=2 / (1 + 0.15**2) ** 0.5)
    lower, upper = prior.compute_reaction("left").interval(0.95)
    assert 0.93 < k.cdf(-lower - 0.5) - k.cdf(-upper - 0.5) < 0.97
    posterior = prior.condition([[0.5], [0.45]], 0.5 + 1 / (8 * 2.4), noise_std=1e-4)
    assert_interval(posterior.compute_reaction("left"), -2.9, 0.1)


@pytest.mark.slow
def test_a_reaction_follows_a_random_coefficient():
    """The oracle is Monte Carlo on a line, where the flux is the harmonic mean."""
    kernel, x = gpfem.Matern(1.5, lengthscale=0.1, scale=0.3), (np.arange(200) + 0.5) / 200
    mesh = skfem.MeshLine(np.linspace(0, 1, 101)).with_defaults()
    inputs = {"k": Coefficient(kernel, mean=1.0, positive=True)}
    u = gpfem.solve(assemble_rod, basis=skfem.Basis(mesh, mesh.elem()), inputs=inputs)
    logs = np.random.default_rng(0).multivariate_normal(0 * x - 0.045, kernel(x[None]), 4000)
    lower, upper = u.posterior.compute_reaction("left").interval(0.95)
    fluxes = -1 / np.exp(-logs).mean(axis=1)
    assert 0.93 < np.mean((lower < fluxes) & (fluxes < upper)) < 0.99


def test_a_floating_problem_has_no_reaction():
    inputs = {"level": Level(mean=1.0, std=1.0)}
    u = gpfem.solve(laplace.assemble(P1), P1.zeros(), basis=P1, inputs=inputs)
    with pytest.raises(ValueError, match="not constrained on 'left'"):
        u.posterior.compute_reaction("left")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "index", "degree"),
    [
        ("Kirsch's plate", 0, 2),
        ("Lamé's cylinder", 0, 1),
        ("Ring", 0, 2),
        ("L-shape", 0, 1),
        ("Half-held square", 0, 2),  # the errors on both sides of the singular point cancel
        ("Cantilever, MeshQuad1", 1, 2),
    ],
)
def test_tractions_fluxes_and_gradients_are_inside_their_intervals(name, index, degree):
    pytest.importorskip("gmsh", exc_type=(ImportError, OSError))
    case = next(case for case in FUNCTIONAL_CASES if case.name == name)
    basis = case.create_basis(case.sizes[index], 1, degree)
    posterior = solve_in_form(case.system, basis, "matrices").posterior
    for estimate, expected in case.quantities.values():
        mean, std = estimate(posterior)
        assert abs(mean - expected) <= 1.96 * std
