"""What the drop-in call makes of matrices: the right problem, or a refusal."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import skfem
import sympy
from skfem.helpers import ddot, div, dot, grad, jump, sym_grad

import gpfem
from gpfem.errors import EstimationError
from gpfem.testing.domains import (
    create_hex_cube,
    create_line,
    create_perturbed_cube,
    create_quad_square,
    create_square,
    create_unstructured_square,
)
from gpfem.testing.engineering import (
    EngineeringProblem,
    assemble_heat,
    assemble_load,
    assemble_mass,
    assemble_stiffness,
    evaluate_bump,
    evaluate_coefficient,
    is_left,
)
from gpfem.testing.equations import ElasticProblem, ScalarProblem, elasticity_form, x, y, z
from gpfem.testing.scalar import SMOOTH_SOLUTION, is_right, is_right_or_top
from gpfem.testing.scoring import compute_scores

FUNCTION_FORM = r"def system\(basis\)"


def create_p1_basis(mesh):
    return skfem.Basis(mesh, skfem.ElementTriP1())


def assert_calibrated(u, exact):
    assert compute_scores(u, exact).list_missed_targets("matrices") == []


def assert_refused(A, b, basis, D):
    arguments = skfem.condense(A, b, D=D)
    u = gpfem.solve(*arguments, basis=basis)
    np.testing.assert_allclose(u, skfem.solve(*arguments), atol=1e-8 * abs(u).max())
    with pytest.raises(EstimationError, match=FUNCTION_FORM):
        _ = u.posterior


def assert_problem_calibrated(part):
    basis = part.create_basis(part.sizes[0])
    assert_calibrated(
        gpfem.solve(*part.assemble_system(basis), basis=basis),
        part.compute_reference(part.sizes[0]),
    )


@skfem.BilinearForm
def advection_form(u, v, _):
    return (2 * grad(u)[0] + grad(u)[1]) * v


@pytest.mark.parametrize(
    "mesh", [create_square(12), create_unstructured_square(12)], ids=["uniform", "unstructured"]
)
def test_supg_is_refused(mesh):
    basis = create_p1_basis(mesh)

    @skfem.BilinearForm
    def streamline_form(u, v, w):
        return w.h / 5 * (2 * grad(u)[0] + grad(u)[1]) * (2 * grad(v)[0] + grad(v)[1])

    A = (
        assemble_stiffness(basis, 0.01)
        + advection_form.assemble(basis)
        + streamline_form.assemble(basis)
    )
    assert_refused(A, assemble_load(basis), basis, basis.get_dofs())


def test_artificial_diffusion_is_refused_where_it_follows_the_cells():
    basis = create_p1_basis(create_unstructured_square(12))
    A = assemble_stiffness(
        basis, 0.01 + np.asarray(basis.mesh_parameters())
    ) + advection_form.assemble(basis)
    assert_refused(A, assemble_load(basis), basis, basis.get_dofs())


def test_interior_penalty_dg_is_refused():
    mesh, element = create_square(4), skfem.ElementDG(skfem.ElementTriP1())
    basis = skfem.Basis(mesh, element)
    sides = [skfem.InteriorFacetBasis(mesh, element, side=side) for side in (0, 1)]

    @skfem.BilinearForm
    def penalty_form(u, v, w):
        ju, jv = jump(w, u, v)
        return 20 * ju * jv / w.h - (dot(grad(u), w.n) * jv + dot(grad(v), w.n) * ju) / 2

    A = (
        assemble_stiffness(basis)
        + skfem.asm(penalty_form, sides, sides)
        + assemble_mass(basis.boundary(), 100)
    )
    assert_refused(A, assemble_load(basis), basis, np.zeros(0, int))


def test_a_varying_plate_and_a_product_of_operators_are_refused():
    plate = skfem.Basis(create_square(4), skfem.ElementTriMorley())
    A = skfem.BilinearForm(lambda u, v, w: (1 + w.x[0]) * ddot(u.hess, v.hess)).assemble(plate)
    assert_refused(A, assemble_load(plate), plate, plate.get_dofs())
    basis = create_p1_basis(create_square(8))
    K = assemble_stiffness(basis)
    assert_refused(
        K @ sp.diags(1 / assemble_load(basis)) @ K, assemble_load(basis), basis, basis.get_dofs()
    )


def test_nitsche_terms_are_refused():
    basis = create_p1_basis(create_unstructured_square(8))

    @skfem.BilinearForm
    def nitsche_form(u, v, w):
        return 20 * u * v / w.h - dot(grad(u), w.n) * v - dot(grad(v), w.n) * u

    A = assemble_stiffness(basis) + nitsche_form.assemble(basis.boundary())
    assert_refused(A, assemble_load(basis), basis, np.zeros(0, int))


def test_a_coefficient_that_jumps_inside_cells_is_refused():
    basis = create_p1_basis(create_square(12))
    A = assemble_stiffness(basis, lambda p: 1 + 9.0 * (np.hypot(*(p - 0.5)) < 0.3))
    assert_refused(A, assemble_load(basis), basis, basis.get_dofs())


@pytest.mark.slow
@pytest.mark.parametrize("dt", [1e-1, 1e-2, 1e-3])
def test_a_time_step_is_covered_as_the_problem_that_starts_from_the_old_state(dt):
    basis = create_p1_basis(create_square(10))
    old = evaluate_bump(basis.doflocs) * basis.doflocs[0] * (1 - basis.doflocs[0])

    def evaluate_source(p):
        return basis.interpolator(old)(p.reshape(2, -1)).reshape(p.shape[1:])

    step = EngineeringProblem(
        "",
        partial(assemble_heat, k=dt, c=1, f=evaluate_source, dirichlet=False),
        create_square,
        (10,),
    )
    u = gpfem.solve(
        assemble_mass(basis) + assemble_stiffness(basis, dt),
        assemble_mass(basis) @ old,
        basis=basis,
    )
    result = compute_scores(u, step.compute_reference(10))
    assert result.coverage >= 0.95 and result.vertices >= 0.9


def test_a_newton_jacobian_gets_the_intervals_of_its_linear_problem_or_is_refused():
    # -div((1 + u²) ∇u) = f, linearised at a state that the trial space holds.
    state = 1 + x - y / 2
    k, beta = 1 + state**2, (-2 * state, state)
    linear = ScalarProblem(
        "", SMOOTH_SOLUTION, create_unstructured_square, (12,), k=k, beta=beta, c=-2.5
    )
    basis = linear.create_basis(12)

    def jacobian_form(old):
        form = skfem.BilinearForm(
            lambda u, v, w: dot((1 + w.u**2) * grad(u) + 2 * w.u * u * grad(w.u), grad(v))
        )
        return form.assemble(basis, u=basis.interpolate(old))

    A, D = jacobian_form(1 + basis.doflocs[0] - basis.doflocs[1] / 2), basis.get_dofs()
    _, b, values, I = linear.assemble_system(basis)
    assert_calibrated(gpfem.solve(A[I][:, I], b, values, I, basis=basis), linear.exact)
    # At any other state, the coefficients have a kink on every edge.
    assert_refused(jacobian_form(evaluate_bump(basis.doflocs) / 10), assemble_load(basis), basis, D)


def test_a_peak_that_one_quadrature_point_catches_is_no_point_load():
    basis = create_p1_basis(create_square(8))
    f = np.zeros_like(basis.dx)
    f[50, 1] = 1e4
    assert_refused(assemble_stiffness(basis), assemble_load(basis, f), basis, basis.get_dofs())


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        ScalarProblem("line", 3 + 2 * x, create_line, (7,), c=2, natural=is_right, h=3),
        ScalarProblem(
            "P1",
            350 + x - 2 * y,
            create_unstructured_square,
            (8,),
            k=4,
            c=5,
            natural=is_right_or_top,
            h=2,
        ),
        ScalarProblem(
            "P2", x**2 + x * y, create_unstructured_square, (6,), 2, beta=(1, 2), natural=is_right
        ),
        ScalarProblem("P3", x**3 + x * y**2, create_square, (4,), 3),
        ScalarProblem("Quad1", 1 + x - y, create_quad_square, (6,), natural=is_right),
        ScalarProblem("TetP1", x + y - z, create_perturbed_cube, (4,), natural=is_right),
        ScalarProblem("Hex1", x + y - z, create_hex_cube, (3,)),
        ElasticProblem(
            "patch test",
            [x / 100, (x - y) / 300],
            create_unstructured_square,
            (6,),
            natural=is_right_or_top,
        ),
    ],
    ids=lambda problem: problem.name,
)
def test_a_solution_in_the_trial_space_gets_an_interval_at_rounding_level(problem):
    basis = problem.create_basis(problem.sizes[0])
    u = gpfem.solve(*problem.assemble_system(basis), basis=basis)
    assert u.posterior.std(basis.mesh.p[:, basis.mesh.t].mean(axis=1)).max() < 1e-10 * abs(u).max()


@pytest.mark.parametrize("seed", range(4))
def test_the_interval_follows_any_units_and_offsets(seed):
    length, unit, factor = 10.0 ** np.random.default_rng(seed).uniform(-6, 6, 3)
    problem = ScalarProblem(
        "", SMOOTH_SOLUTION, create_unstructured_square, (8,), natural=is_right, h=3
    )
    basis = problem.create_basis(8)
    A, b, values, I = problem.assemble_system(basis)
    plain = gpfem.solve(A, b, values, I, basis=basis).posterior.std()
    # In 2D, stretching the mesh leaves the matrix as it is.
    moved = create_p1_basis(basis.mesh.scaled(length).translated((100 * length, -length)))
    b = unit * (b + A @ np.full(len(b), 350))
    u = gpfem.solve(-factor * A, -factor * b, unit * (values + 350), I, basis=moved)
    np.testing.assert_allclose(u.posterior.std() / unit, plain, atol=0.01 * plain.max())


def test_the_misfit_of_a_smooth_coefficient_is_no_jump_in_a_robin_term():
    k = sympy.exp(x / 2 - 0.6 * y) / 4
    u = sympy.exp(y / 2 - x / 10) * sympy.sin(1.4 * x - 0.3 * y - 0.2)
    problem = ScalarProblem(
        "", u, create_quad_square, (5,), 2, k=k, c=-3, beta=(3, -2), natural=is_right_or_top
    )
    basis = problem.create_basis(5)
    assert_calibrated(gpfem.solve(*problem.assemble_system(basis), basis=basis), problem.exact)


def test_a_bimetal_has_a_load_on_its_interface():
    def assemble_system(basis):
        upper = evaluate_coefficient(basis, lambda p: 1.0 + (p[1] > 0.5))
        b = skfem.LinearForm(lambda v, w: w.stress * div(v)).assemble(basis, stress=upper**2)
        A = elasticity_form.assemble(basis, lam=upper, mu=upper)
        return skfem.condense(A, b, D=basis.get_dofs(is_left))

    assert_problem_calibrated(
        EngineeringProblem("", assemble_system, create_square, (4,), 2, vector=True)
    )


def test_an_orthotropic_solid_is_identified():
    @skfem.BilinearForm
    def fibre_form(u, v, _):
        return ddot(sym_grad(u), sym_grad(v)) + div(u) * div(v) + 9 * grad(u)[0, 0] * grad(v)[0, 0]

    def assemble_system(basis):
        b = skfem.LinearForm(lambda v, _: v[1]).assemble(basis)
        return skfem.condense(fibre_form.assemble(basis), b, D=basis.get_dofs())

    assert_problem_calibrated(
        EngineeringProblem("", assemble_system, create_unstructured_square, (6,), vector=True)
    )


def test_a_pinned_node_fixes_a_pure_neumann_problem():
    def assemble_system(basis):
        origin = np.flatnonzero(abs(basis.doflocs).sum(axis=0) == 0)
        return skfem.condense(
            assemble_stiffness(basis), assemble_load(basis, lambda p: p[0] - 0.5), D=origin
        )

    assert_problem_calibrated(EngineeringProblem("", assemble_system, create_square, (8,)))
