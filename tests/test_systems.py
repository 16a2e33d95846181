"""Load cases, mpc, multipliers, subdomains, standard operators and coefficients for each cell."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from scipy.sparse.linalg import aslinearoperator
from skfem import Basis, BilinearForm, ElementTriP1, ElementTriP2, ElementVector, condense
from skfem.helpers import ddot, div, dot, grad, sym_grad
from skfem.models import laplace, unit_load
from skfem.utils import mpc, solver_iter_pcg

import gpfem
from gpfem import EstimationError
from gpfem.fem.system import System
from gpfem.problems.identified import model
from gpfem.problems.multipoint import convert_reduced_system
from gpfem.testing import systems
from gpfem.testing.domains import create_line, create_quad_square, create_square
from gpfem.testing.eigen import bending, mass
from gpfem.testing.elements import ELEMENT_CASES
from gpfem.testing.scoring import solve_in_form
from gpfem.testing.systems import SYSTEM_CASES, SystemCase, assemble_load, find_side_dofs

BASIS = Basis(create_square(8), ElementTriP1())
FORMS = pytest.mark.parametrize("form", ["function", "matrices"])


def assert_calibrated(scores, form):
    for each in scores:
        assert each.coverage >= 0.95
        assert 0.8 < each.effectivity < (1.5 if form == "function" else 2)
        assert each.integral < 2.6


@pytest.mark.slow
@FORMS
@pytest.mark.parametrize("name", SYSTEM_CASES)
def test_the_bars_are_calibrated(name, form):
    assert_calibrated(SYSTEM_CASES[name].compute_scores(form), form)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Stokes, pinned, Vector(TriP2()), TriP1()", 6),
        ("mixed Poisson, TriRT1() * TriP0()", 12),
        ("Maxwell, lossy waves, TriN2()", 8),
        ("supported plate, TriMorley()", 8),
    ],
)
def test_standard_operators_are_identified(name, size):
    (case,) = (case for case in ELEMENT_CASES if case.name == name)
    scores = SystemCase(partial(case.create_basis, size), *case.define()).compute_scores("matrices")
    assert_calibrated(scores, "matrices")


def test_load_cases_share_the_assembly_and_the_fit(monkeypatch):
    sizes, fits, fit_operator = [], [], model.fit_operator

    def assemble_counted(basis):
        sizes.append(basis.N)
        return systems.assemble_load_cases(basis)

    basis = Basis(create_square(24), ElementTriP1())
    assert len(list(gpfem.solve(assemble_counted, basis=basis).posterior)) == 3
    assert sizes.count(49**2) == 1
    assert sizes.count(basis.N) <= 3
    monkeypatch.setattr(model, "fit_operator", lambda *a: fits.append(a) or fit_operator(*a))
    A, b, x, I = systems.assemble_load_cases(basis)
    columns = list(gpfem.solve(A, b, x, I, basis=basis).posterior)
    assert len(fits) == 1
    single = gpfem.solve(A, b[:, 2], x[:, 2], I, basis=basis).posterior
    np.testing.assert_allclose(columns[2].std(), single.std(), rtol=1e-6, atol=1e-14)


def test_load_cases_of_a_function_that_has_changed_are_refused():
    counts = [3]
    U = gpfem.solve(lambda basis: systems.assemble_load_cases(basis, counts[0]), basis=BASIS)
    counts[0] = 2
    with pytest.raises(EstimationError, match="no longer returns the problem"):
        U.posterior[1].std()


@pytest.mark.parametrize("seed", range(3))
def test_the_constraints_are_recovered_from_the_result_of_mpc(seed):
    rng = np.random.default_rng(seed)
    slaves, masters = np.split(rng.permutation(BASIS.N)[:12], [5])
    T, g = sp.random(5, 7, 0.4, rng=rng), 100 * rng.normal(size=5)
    A, b, _, I = mpc(mass.assemble(BASIS), BASIS.ones(), S=slaves, M=masters, T=T, g=g)
    _, ties = convert_reduced_system(System.from_arguments(A, b), *I)
    np.testing.assert_allclose(ties.weights[slaves][:, masters].toarray(), T.toarray(), atol=1e-13)
    assert ties.weights.nnz == T.nnz
    np.testing.assert_array_equal(ties.offsets[slaves], g)


@pytest.mark.slow
@FORMS
def test_a_doubly_periodic_cell_is_calibrated(form):
    def evaluate_exact(p):
        return np.cos(2 * np.pi * p[0] + 1) * np.cos(2 * np.pi * p[1])

    def assemble_cell(basis):
        left, right, bottom, top = (find_side_dofs(basis, a, x) for a in (0, 1) for x in (0, 1))
        masters = np.hstack([left[:-1], bottom[1:-1]])
        slaves = np.hstack([right[:-1], top])
        partners = np.hstack(
            [np.arange(len(left) - 1), 0, len(left) - 1 + np.arange(len(top) - 2), 0]
        )
        T = sp.eye(len(masters), format="csr")[partners]
        A = laplace.assemble(basis) + 10 * mass.assemble(basis)
        b = (8 * np.pi**2 + 10) * assemble_load(basis, evaluate_exact)
        return mpc(A, b, S=slaves, M=masters, T=T)

    case = SystemCase(
        lambda: Basis(create_square(10), ElementTriP2()), assemble_cell, [evaluate_exact]
    )
    assert_calibrated(case.compute_scores(form), form)


@FORMS
def test_the_posterior_of_a_bordered_system_leaves_out_the_multipliers(form):
    u = solve_in_form(systems.assemble_fixed_mean, Basis(create_square(12), ElementTriP1()), form)
    np.testing.assert_array_equal(u.posterior.mean(), u[:-1])
    assert u.posterior.functional(unit_load).std() < 1e-4 * u.posterior.error("L2")


@pytest.mark.slow
@FORMS
def test_a_basis_on_a_subdomain_has_the_bars_of_that_subdomain(form):
    def assemble_corner(basis):
        free = np.flatnonzero(((basis.doflocs > 0) & (basis.doflocs < 1)).all(axis=0))
        b = 2 * np.pi**2 * assemble_load(basis, partial(systems.evaluate_sine, 1))
        return condense(laplace.assemble(basis), b, I=free)

    mesh = create_square(20, -1.0).with_subdomains({"corner": lambda p: (p > 1e-9).all(axis=0)})
    mesh = mesh.morphed(lambda p: p[0].round(9), lambda p: p[1].round(9))
    basis = Basis(mesh, ElementTriP1(), elements="corner")
    u = solve_in_form(assemble_corner, basis, form)
    is_inside, std = (basis.doflocs >= 0).all(axis=0), u.posterior.std()
    error = abs(systems.evaluate_sine(1, basis.doflocs) - u)[is_inside]
    assert np.all(error <= 1.96 * std[is_inside] + 1e-15) and not std[~is_inside].any()
    integral = u.posterior.functional(unit_load)
    assert 0.8 < integral.std() / abs(integral.mean() - 4 / np.pi**2) < 1.5


def test_a_whole_basis_with_a_subdomain_fixed_has_bars():
    mesh = create_square(16, -1.0).with_subdomains({"corner": lambda p: (p > 0).all(axis=0)})
    basis, part = (Basis(mesh, ElementTriP1(), elements=cells) for cells in (None, "corner"))
    free = np.flatnonzero(((basis.doflocs > 0) & (basis.doflocs < 1)).all(axis=0))
    u = gpfem.solve(
        *condense(laplace.assemble(part), unit_load.assemble(part), I=free), basis=basis
    )
    lower, upper = u.posterior.interval(0.95, np.full((2, 1), 0.5))
    assert lower < 0.0736713 < upper < lower + 0.006  # the value of the Fourier series


@BilinearForm
def conduction_form(u, v, w):
    return w.k * dot(grad(u), grad(v))


@BilinearForm
def elasticity_form(u, v, w):
    return w.k * (2 * ddot(sym_grad(u), sym_grad(v)) + div(u) * div(v))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_mesh", "element", "is_clamped"),
    [
        (create_square, ElementTriP1(), True),
        (create_square, ElementTriP1(), False),
        (create_quad_square, ElementVector(skfem.ElementQuad1()), False),
    ],
)
def test_a_coefficient_for_each_cell_is_calibrated(create_mesh, element, is_clamped):
    """The reference is scikit-fem's quadratic solution on a mesh that is refined twice."""
    mesh, is_vector = create_mesh(12), isinstance(element, ElementVector)
    k = np.random.default_rng(0).uniform(1, 3, mesh.nelements)

    def assemble_system(basis):
        centres = np.asarray(basis.global_coordinates()).mean(axis=2)
        values = k[mesh.element_finder()(*centres), None] + 0 * basis.dx
        A = (elasticity_form if is_vector else conduction_form).assemble(basis, k=values)
        b = assemble_load(basis, lambda p: np.ones_like(p if is_vector else p[0]))
        return condense(A, b, D=basis.get_dofs(None if is_clamped else lambda p: p[0] == 0))

    basis = Basis(mesh, element)
    u = gpfem.solve(*assemble_system(basis), basis=basis)
    quadratic = ElementVector(skfem.ElementQuad2()) if is_vector else ElementTriP2()
    fine = Basis(mesh.refined(2), quadratic)
    reference = skfem.solve(*assemble_system(fine))[fine.nodal_dofs]
    errors, std = reference - u.posterior.mean(fine.mesh.p), u.posterior.std(fine.mesh.p)
    assert np.mean(abs(errors) <= 1.96 * std + 1e-14) > 0.95
    assert 0.8 < np.linalg.norm(std) / np.linalg.norm(errors) < 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["beam", "mpc, tied nodes"])
def test_an_identified_posterior_pickles(name):
    (posterior,) = SYSTEM_CASES[name].list_posteriors("matrices")
    np.testing.assert_allclose(pickle.loads(pickle.dumps(posterior)).std(), posterior.std(), 1e-6)


def test_an_identified_beam_can_be_corrected():
    case = SYSTEM_CASES["beam"]
    (posterior,), x = case.list_posteriors("matrices"), np.array([[0.1, 0.27, 0.6]])
    errors = (abs(p.mean(x) - case.exact[0](x)).max() for p in (posterior, posterior.corrected()))
    assert next(errors) > 10 * next(errors)


def solve_stabilized_stokes():
    @BilinearForm
    def stokes_form(u, p, v, q, w):
        viscous = ddot(grad(u), grad(v)) - div(u) * q - div(v) * p
        return viscous - 0.1 * w.h**2 * dot(grad(p), grad(q)) - 1e-6 * p * q

    basis = Basis(BASIS.mesh, ElementVector(ElementTriP1()) * ElementTriP1())
    b = skfem.LinearForm(lambda v, q, w: w.x[0] * v[1]).assemble(basis)
    walls = basis.get_dofs().all(["u^1^1", "u^2^1"])
    return gpfem.solve(*condense(stokes_form.assemble(basis), b, D=walls), basis=basis)


def solve_beam(load):
    basis = Basis(create_line(20), skfem.ElementLineHermite())
    return gpfem.solve(*condense(bending.assemble(basis), load(basis), D=np.arange(2)), basis=basis)


def solve_projected_gradient():
    u = np.prod(np.sin(np.pi * BASIS.doflocs), axis=0)
    b = skfem.LinearForm(lambda v, w: w.u.grad[0] * v).assemble(BASIS, u=u)
    return gpfem.solve(mass.assemble(BASIS), b, basis=BASIS)


def assemble_mismatched(basis):
    A, b = laplace.assemble(basis) + mass.assemble(basis), assemble_load(basis, lambda p: p[1])
    step = 1 if basis is BASIS else -1
    return mpc(A, b, S=find_side_dofs(basis, 0, 1)[::step], M=find_side_dofs(basis, 0, 0))


def assemble_edited(basis):
    A, b, x, I = systems.assemble_periodic(0, basis)
    return A, 2 * b, x, I


REFUSALS = {
    "stabilisation": solve_stabilized_stokes,
    "load is not smooth": lambda: solve_beam(lambda b: assemble_load(b, lambda p: p[0] > 0.52)),
    "not smooth on each named": lambda: solve_beam(lambda b: b.point_source(np.array([0.52]))),
    "its load is not smooth": solve_projected_gradient,
    "pair them by position": lambda: gpfem.solve(assemble_mismatched, basis=BASIS),
    "unchanged result.*run_simulation": lambda: gpfem.solve(assemble_edited, basis=BASIS),
    "LinearOperator.*run_simulation": lambda: gpfem.solve(
        aslinearoperator(sp.eye(BASIS.N)),
        BASIS.ones(),
        solver=solver_iter_pcg(M=sp.eye(BASIS.N)),
        basis=BASIS,
    ),
    "outside the cells": lambda: gpfem.solve(
        mass.assemble(BASIS),
        BASIS.ones(),
        basis=Basis(BASIS.mesh, BASIS.elem, elements=np.arange(9)),
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause(message):
    u = REFUSALS[message]()
    with pytest.raises(EstimationError, match=message):
        u.posterior.std()


def test_a_field_of_tensors_is_refused_from_matrices():
    basis = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriHHJ0())
    M = skfem.BilinearForm(lambda u, v, _: skfem.helpers.ddot(u, v)).assemble(basis)
    with pytest.raises(gpfem.EstimationError, match=r"field of tensors(?s:.*)def system"):
        _ = gpfem.solve(M, basis.ones(), basis=basis).posterior


def test_a_truss_is_refused_because_it_is_singular_when_enriched():
    def assemble_truss(basis):
        def evaluate_strain(u, w):
            return skfem.helpers.dot(skfem.helpers.dot(u.grad, w.t), w.t)

        form = skfem.BilinearForm(lambda u, v, w: evaluate_strain(u, w) * evaluate_strain(v, w))
        return skfem.condense(form.assemble(basis), basis.ones(), D=basis.get_dofs(nodes=[0, 2]))

    mesh = skfem.MeshLine(np.array([[0.0, 1, 0], [0, 0, 1]]), np.array([[0, 1], [1, 2]]))
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementLineP1(), dim=2))
    with pytest.raises(gpfem.EstimationError, match="singular on an enriched basis"):
        _ = gpfem.solve(assemble_truss, basis=basis).posterior
