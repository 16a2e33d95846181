"""Mixed, non-conforming and stabilised methods get calibrated intervals, or a refusal."""

import pickle

import numpy as np
import pytest
import skfem
from skfem import Basis, BilinearForm, ElementVector, LinearForm, condense
from skfem.helpers import curl, ddot, div, dot, eye, grad, sym_grad

import gpfem
from gpfem.errors import EstimationError
from gpfem.estimators.h_refinement.estimate import HRefinementEstimate
from gpfem.fem.tabulation import rebuild_basis
from gpfem.posterior import get_estimate
from gpfem.testing.elements import (
    ELEMENT_CASES,
    SINE,
    WAVE,
    build_load_form,
    create_delaunay_grid,
    create_line,
    create_quad_grid,
    create_skewed_grid,
    create_tri_grid,
    define_nitsche,
    define_poisson,
    define_stabilized,
    lambdify_poisson_data,
    mass_form,
    stiffness_form,
)
from gpfem.testing.field_scoring import compute_field_scores, compute_gradient_scores, solve_case

BY_NAME = {case.name: case for case in ELEMENT_CASES}
POINTS = np.random.default_rng(0).uniform(0.02, 0.98, (2, 40))
STOKES = "Stokes, pinned, Vector(TriP2()), TriP1()"


def compute_posterior(name, size):
    case = BY_NAME[name]
    return gpfem.solve(case.define()[0], basis=case.create_basis(size)).posterior


def assemble_unit_load(basis):
    return build_load_form(lambda x: 1 + 0 * x[0]).assemble(basis)


# The larger sizes take one halving, with nothing to measure the rate by.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        (STOKES, 4),
        ("Stokes, Vector(Quad2()), Quad1()", 12),
        ("Stokes, Vector(TriMini()) * TriP1()", 5),
        ("mixed Poisson, TriRT1() * TriP0()", 18),
        ("mixed L-shape, TriRT1() * TriP0()", 8),
        ("interior penalty, L-shape, DG(TriP1())", 8),
        ("Maxwell, lossy waves, TriN2()", 4),
        ("Maxwell, TetN1()", 2),
        ("Maxwell, TetN2()", 2),
        ("Maxwell, HexN1()", 3),
        ("Neumann, TriP(3)", 3),
        ("mixed Poisson, TriRT(3) * DG(TriP2())", 3),
        ("mixed Poisson, TriBDM(2) * DG(TriP1())", 3),
        ("mixed Poisson, HexRT1() * HexDPC(0)", 3),
        ("supported plate, TriMorley()", 18),
        ("beam, LineHermite()", 4),
        ("Kellogg 0.1, TriCR()", 8),
        ("penalize, TriCR()", 6),
        ("enforce, QuadS2()", 4),
        ("Neumann, LinePp(4)", 3),
        ("periodic, TriCR()", 8),
        ("Nitsche, TriP1()", 8),
        ("1/h penalty, TriP1()", 36),
        ("SUPG, layer, TriP1()", 16),
        ("artificial diffusion, TriP1()", 36),
    ],
)
def test_each_field_meets_the_targets(name, size):
    for posterior, exact in solve_case(BY_NAME[name], size)[1]:
        result = compute_field_scores(posterior, exact)
        assert not result.list_missed_targets("function"), result


@pytest.mark.parametrize(("name", "size"), [(STOKES, 14), (STOKES.replace("P2", "Mini"), 15)])
def test_a_pinned_pressure_is_covered_though_its_level_converges_erratically(name, size):
    result = compute_field_scores(*solve_case(BY_NAME[name], size)[1][1])
    assert not result.list_missed_targets("function", coarse=True), result


@pytest.mark.parametrize(
    ("mesh", "element"),
    [
        (create_delaunay_grid(3), skfem.ElementTriMorley()),
        (create_delaunay_grid(3), skfem.ElementTriBDM1()),
        (create_delaunay_grid(3), skfem.ElementTriHHJ1()),
        (create_delaunay_grid(3), skfem.ElementTriP0()),
        (create_skewed_grid(3), skfem.ElementQuadRT1()),
        (create_quad_grid(2), skfem.ElementQuadP(3)),
        (create_line(3), skfem.ElementLinePp(5)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_mean_is_the_fem_solution(mesh, element):
    def assemble_system(basis):
        source = LinearForm(lambda v, w: np.sin(w.x[0]) * np.reshape(v, (-1, *w.h.shape)).sum(0))
        return mass_form.assemble(basis), source.assemble(basis)

    basis = Basis(mesh, element, intorder=10)
    u = gpfem.solve(assemble_system, basis=basis)
    other = rebuild_basis(
        basis, mesh, (mesh.refdom.p @ np.eye(len(mesh.t), 1) * 0.3 + 0.2, np.ones(1))
    )
    points, expected = np.asarray(other.global_coordinates()), np.asarray(other.interpolate(u))
    np.testing.assert_allclose(u.posterior.mean(points[..., 0]), expected[..., 0], atol=1e-5)
    np.testing.assert_array_equal(u.posterior.mean(), u)


@pytest.mark.parametrize("name", [STOKES, "Stokes, Vector(TriP2()) * TriP1()"])
def test_the_parts_are_views_of_the_whole(name):
    whole = compute_posterior(name, 4)
    velocity, pressure = whole.split()
    bases = whole.basis
    indices = np.split(np.arange(187), [162]) if name == STOKES else bases.split_indices()
    for part, field_dofs, rows in zip((velocity, pressure), indices, (np.s_[:2], 2), strict=True):
        np.testing.assert_array_equal(part.mean(), whole.mean()[field_dofs])
        np.testing.assert_allclose(part.std(), whole.std()[field_dofs])
        np.testing.assert_allclose(part.std(POINTS), whole.std(POINTS)[rows])
        np.testing.assert_allclose(
            part.std(part.basis.doflocs[:, :1]).flat[0], part.std()[0], atol=1e-12
        )
    np.testing.assert_allclose(np.hypot(velocity.error(), pressure.error()), whole.error())
    exact = BY_NAME[name].define()[1][1]
    moment = pressure.functional(build_load_form(lambda x: x[0]))
    fine = Basis(create_tri_grid(4), skfem.ElementTriP1(), intorder=12)
    exact_value = skfem.Functional(lambda w: w.x[0] * exact(w.x)).assemble(fine)
    assert 0.5 < abs(exact_value - moment.mean()) / moment.std() < 1.5


@pytest.mark.parametrize(
    "name", ["Poisson, TriCR()", "interior penalty, DG(TriP1())", "supported plate, TriMorley()"]
)
def test_the_intervals_at_dofs_that_are_values_are_true(name):
    posterior, exact = solve_case(BY_NAME[name], 21)[1][0]
    basis = posterior.basis
    dofs = basis.nodal_dofs[0] if basis.elem.nodal_dofs else np.arange(basis.N)
    error, std = exact(basis.doflocs[:, dofs]) - posterior.mean()[dofs], posterior.std()[dofs]
    assert np.mean(abs(error) <= 1.96 * std + 1e-14) >= 0.9
    assert 0.8 < np.linalg.norm(std) / np.linalg.norm(error) < 2


def test_a_problem_too_large_to_refine_is_refused(monkeypatch):
    monkeypatch.setattr("gpfem.estimators.h_refinement.convergence._MEMORY", 10_000)
    with pytest.raises(EstimationError, match="Use a mesh with at most"):
        compute_posterior("Poisson, TriCR()", 4)


def test_a_stress_sees_both_fields():
    whole = compute_posterior(STOKES, 4)
    velocity, pressure = whole.split()
    stress = whole.derived(lambda u, p, _: 2 * sym_grad(u) - eye(p, 2)).mean(POINTS)
    gradients = velocity.derived(lambda u, _: grad(u)).mean(POINTS)
    expected = gradients + gradients.swapaxes(0, 1) - np.eye(2)[..., None] * pressure.mean(POINTS)
    np.testing.assert_allclose(stress, expected, atol=1e-10)
    coverage, effectivity = compute_gradient_scores(velocity, BY_NAME[STOKES].define()[1][0])
    assert coverage > 0.95 and 0.8 < effectivity < 1.5


def test_a_gradient_that_does_not_converge_is_refused():
    flux, potential = compute_posterior("mixed Poisson, TriRT1() * TriP0()", 4).split()
    edges = compute_posterior("Maxwell, TriN1()", 4)
    for posterior in flux, potential, edges:
        with pytest.raises(EstimationError, match="does not converge"):
            posterior.derived(lambda u, _: grad(u)).std(POINTS)
        with pytest.raises(EstimationError, match="does not converge"):
            posterior.error("H1")
    divergence = flux.derived(lambda u, _: div(u))
    error = abs(divergence.mean(POINTS) + lambdify_poisson_data(WAVE)[1](POINTS))
    assert (error < 1.96 * divergence.std(POINTS)).all()
    basis = rebuild_basis(edges.basis, edges.basis.mesh, (np.full((2, 1), 1 / 3), np.ones(1)))
    centres = np.asarray(basis.global_coordinates())[..., 0]
    rotation = edges.derived(lambda u, _: curl(u)).mean(centres)
    np.testing.assert_allclose(rotation, basis.interpolate(edges.mean()).curl[:, 0], atol=1e-10)


def test_norms_match_the_exact_errors():
    system, (exact,) = define_nitsche(SINE, jumps=True)
    basis = Basis(create_tri_grid(16), skfem.ElementDG(skfem.ElementTriP1()), intorder=6)
    u = gpfem.solve(system, basis=basis)
    x, y = np.pi * np.asarray(basis.global_coordinates())
    gradients = np.pi * np.array([np.cos(x) * np.sin(y), np.sin(x) * np.cos(y)])
    field = basis.interpolate(u)
    l2 = np.sum(basis.dx * (exact(np.array([x, y]) / np.pi) - field) ** 2) ** 0.5
    h1 = np.sum(basis.dx * (gradients - field.grad) ** 2) ** 0.5
    for norm, exact_value in ("L2", l2), ("H1", h1), ("energy", h1):
        assert 0.8 < u.posterior.error(norm) / exact_value < 1.5
    with pytest.raises(ValueError, match="no energy norm"):
        compute_posterior("Poisson, TriCR()", 3).error("energy")


@pytest.mark.slow
def test_the_corrected_mean_is_better_and_has_its_own_intervals():
    posterior, exact = compute_posterior("Poisson, TriCR()", 20), define_poisson(WAVE)[1][0](POINTS)
    posterior = pickle.loads(pickle.dumps(posterior))
    corrected = posterior.corrected()
    error = abs(corrected.mean(POINTS) - exact)
    assert 3 * error.mean() < abs(posterior.mean(POINTS) - exact).mean()
    assert np.mean(error < 1.96 * corrected.std(POINTS)) >= 0.9
    assert corrected.error() < posterior.error() / 3


def test_a_flow_in_the_trial_space_has_an_interval_at_rounding_level():
    @BilinearForm
    def bilinear_form(u, p, v, q, _):
        return ddot(grad(u), grad(v)) - div(u) * q - div(v) * p

    def assemble_system(basis):
        D, x = basis.get_dofs(), basis.zeros()
        y = basis.doflocs[1, D.all("u^1^1")]
        x[D.all("u^1^1")] = y * (1 - y)
        fixed = np.append(D.all(["u^1^1", "u^2^1"]), basis.nodal_dofs[2, 0])
        return condense(bilinear_form.assemble(basis), basis.zeros(), x=x, D=fixed)

    basis = Basis(create_tri_grid(4), ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1())
    pressure = gpfem.solve(assemble_system, basis=basis).posterior.split()[1]
    assert (abs(pressure.mean(POINTS) + 2 * POINTS[0]) <= 3 * pressure.std(POINTS)).all()
    assert pressure.error() < 1e-11


def test_the_intervals_do_not_depend_on_units_or_offsets():
    def compute_relative_std(size, origin, offset):
        def assemble_system(basis):
            x = basis.zeros() + offset
            return condense(
                stiffness_form.assemble(basis),
                assemble_unit_load(basis) / size**2,
                x=x,
                D=basis.get_dofs(),
            )

        mesh = create_delaunay_grid(4).scaled((size, size)).translated((origin, origin))
        return (
            gpfem.solve(assemble_system, basis=Basis(mesh, skfem.ElementTriCR())).posterior.error()
            / size
        )

    np.testing.assert_allclose(
        compute_relative_std(2e-3, 5.0, 350.0), compute_relative_std(1.0, 0.0, 0.0), rtol=0.02
    )


def test_a_locked_beam_gets_an_interval_as_wide_as_its_error():
    @BilinearForm
    def bilinear_form(w, t, v, r, _):
        return grad(t)[0] * grad(r)[0] + 1e5 * (grad(w)[0] - t) * (grad(v)[0] - r)

    def assemble_system(basis):
        b = LinearForm(lambda v, r, _: v).assemble(basis)
        return condense(bilinear_form.assemble(basis), b, D=np.array([0, basis.N // 2]))

    linear = Basis(create_line(8), skfem.ElementLineP1())
    deflection = gpfem.solve(assemble_system, basis=linear * linear).posterior.split()[0]
    error = 1 / 8 + 0.5e-5 - deflection.mean([1.0])  # Timoshenko's cantilever
    assert error > 0.12 and 0.8 < deflection.std([1.0]) / error < 1.5


def assemble_penalized_side(basis):
    """Only the left side has a term that depends on the mesh."""
    side = basis.boundary(lambda x: x[0] == 0)
    A = stiffness_form.assemble(basis) + BilinearForm(lambda u, v, w: u * v / w.h).assemble(side)
    return A, basis.point_source(np.array([0.4, 0.3]))


def assemble_robin(basis):
    k = BilinearForm(lambda u, v, w: (1 + 9 * (w.x[0] > 0.37)) * dot(grad(u), grad(v)))
    h = BilinearForm(lambda u, v, w: np.exp(3 * w.x[1]) * u * v)
    return k.assemble(basis) + h.assemble(basis.boundary()), assemble_unit_load(basis)


@pytest.mark.parametrize(
    ("system", "depends"),
    [
        (assemble_penalized_side, True),
        (define_stabilized(SINE, 0.1)[0], True),
        (assemble_robin, False),
    ],
)
@pytest.mark.parametrize(
    "mesh", [create_delaunay_grid(5), create_quad_grid(14)], ids=["whole", "sampled"]
)
def test_equations_that_change_with_the_mesh_get_a_finer_one(system, depends, mesh):
    posterior = gpfem.solve(system, basis=Basis(mesh, mesh.elem())).posterior
    assert isinstance(get_estimate(posterior), HRefinementEstimate) == depends


def test_stabilisation_that_is_tied_to_its_mesh_is_refused():
    speeds = np.linspace(1, 2, 72)[:, None]

    def assemble_system(basis):
        form = BilinearForm(lambda u, v, w: w.h * dot(grad(u), grad(v)) + speeds * grad(u)[0] * v)
        return condense(form.assemble(basis), assemble_unit_load(basis), D=basis.get_dofs())

    u = gpfem.solve(assemble_system, basis=Basis(create_tri_grid(6), skfem.ElementTriP1()))
    with pytest.raises(EstimationError, match="build everything from the argument"):
        _ = u.posterior


@pytest.mark.parametrize("element", [skfem.ElementTriCR(), skfem.ElementTriMini()])
def test_dof_numbers_from_the_first_basis_are_refused(element):
    basis = Basis(create_tri_grid(6), element)
    D = basis.get_dofs().all()
    u = gpfem.solve(
        lambda b: condense(stiffness_form.assemble(b), assemble_unit_load(b), D=D), basis=basis
    )
    with pytest.raises(EstimationError, match="constrains other DOFs"):
        _ = u.posterior


def assemble_identity(basis):
    return 2 * np.eye(basis.N), basis.ones()


REFUSED = {
    "facets only": lambda: Basis(
        create_tri_grid(2), skfem.ElementTriP1() * skfem.ElementTriSkeletonP0()
    ),
    "own mapping": lambda: Basis(
        create_tri_grid(2), skfem.ElementTriCR(), create_tri_grid(2).scaled((2, 1)).mapping()
    ),
}


@pytest.mark.parametrize("remedy", REFUSED)
def test_what_cannot_be_refined_solves_and_names_the_remedy(remedy):
    u = gpfem.solve(assemble_identity, basis=REFUSED[remedy]())
    np.testing.assert_allclose(u, 0.5)
    with pytest.raises(EstimationError, match=remedy):
        _ = u.posterior


def test_matrices_alone_are_refused_with_the_function_form():
    basis = Basis(create_tri_grid(3), skfem.ElementTriCR())
    u = gpfem.solve(*define_poisson(SINE)[0](basis), basis=basis)
    with pytest.raises(EstimationError, match=r"def system\(basis\)"):
        _ = u.posterior


def test_a_problem_with_no_limit_is_refused():
    def assemble_system(basis):  # the solution grows as the cells shrink
        return mass_form.assemble(basis) * basis.mesh.param(), assemble_unit_load(basis)

    u = gpfem.solve(assemble_system, basis=Basis(create_line(2), skfem.ElementLineP0(), intorder=2))
    with pytest.raises(EstimationError, match="did not converge"):
        _ = u.posterior
