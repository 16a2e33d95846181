"""Different problems with the same matrices: the band covers each, or the matrices are refused."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import skfem
import sympy
from scipy.special import exp1

import gpfem
from gpfem.testing.catalog import find_problem
from gpfem.testing.domains import (
    create_line,
    create_perturbed_cube,
    create_quad_square,
    create_square,
    create_unstructured_square,
)
from gpfem.testing.engineering import assemble_load, assemble_mass, assemble_stiffness
from gpfem.testing.equations import ScalarProblem, create_lagrange_element, lambdify_field, x, y, z
from gpfem.testing.scalar import SMOOTH_SOLUTION, select_all
from gpfem.testing.scoring import compute_scores

LOAD_RULES = {
    "quadrature": assemble_load,
    "interpolated": lambda basis, f: assemble_mass(basis) @ f(basis.doflocs),
    "lumped": lambda basis, f: assemble_load(basis) * f(basis.doflocs),
}


def create_equilateral_mesh(n):
    mesh = create_square(n)
    return replace(mesh, doflocs=np.array([[1, -0.5], [0, 0.75**0.5]]) @ mesh.p)


def score_insulated_problem(create_mesh, size, rule):
    """-Δu + u = f without a Dirichlet boundary, where a bias in f moves u most."""
    axes = (x, y, z)[: create_mesh(2).dim()]
    u = sympy.prod(sympy.cos(sympy.pi * axis / 2) ** 2 for axis in axes)
    u += sympy.cos(2 * sympy.pi * x) / 9
    f = lambdify_field(u - sum(u.diff(axis, 2) for axis in axes))
    basis = ScalarProblem("", u, create_mesh, (size,)).create_basis(size)
    A = assemble_stiffness(basis) + assemble_mass(basis)
    solution = gpfem.solve(A, LOAD_RULES[rule](basis, f), basis=basis)
    return compute_scores(solution, lambdify_field(u))


def score_flux_problem(create_mesh, size, rule):
    """The same with a flux, and a source whose curvature has a large integral."""
    u = sympy.sin(sympy.pi * x) * (sympy.sin(sympy.pi * y) if create_mesh(2).dim() > 1 else 1)
    problem = ScalarProblem("", u, create_mesh, (size,), c=1, natural=select_all)
    basis, f = problem.create_basis(size), lambdify_field(u - u.diff(x, 2) - u.diff(y, 2))
    A, b = problem.assemble_system(basis)
    b += LOAD_RULES[rule](basis, f) - assemble_load(basis, f)
    return compute_scores(gpfem.solve(A, b, basis=basis), problem.exact)


@pytest.mark.parametrize("rule", LOAD_RULES)
@pytest.mark.parametrize("score", [score_insulated_problem, score_flux_problem])
@pytest.mark.parametrize("create_mesh", [create_unstructured_square, create_quad_square])
def test_an_irregular_mesh_reveals_how_the_load_was_integrated(create_mesh, score, rule):
    scores = score(create_mesh, 16, rule)
    # A band that covered all three rules would be over ten times the error of quadrature.
    is_small = rule == "lumped" and score is score_insulated_problem  # its errors nearly cancel
    assert scores.list_missed_targets("matrices", coarse=is_small) == []


@pytest.mark.slow
@pytest.mark.parametrize("rule", LOAD_RULES)
def test_each_load_rule_is_covered_in_3d(rule):
    scores = score_insulated_problem(create_perturbed_cube, 8, rule)
    assert scores.list_missed_targets("matrices", coarse=rule != "interpolated") == []


@pytest.mark.parametrize("rule", LOAD_RULES)
@pytest.mark.parametrize("score", [score_insulated_problem, score_flux_problem])
@pytest.mark.parametrize("create_mesh", [create_line, create_square])
def test_a_uniform_mesh_covers_each_load_rule(create_mesh, score, rule):
    scores = score(create_mesh, 12, rule)
    assert scores.coverage >= 0.95 and scores.integral <= 2.6


@pytest.mark.parametrize("is_lumped", [False, True])
@pytest.mark.parametrize(
    ("create_mesh", "k", "c"),
    [
        (create_line, 0.003, 1),
        (create_line, 0.7312345, 41.23456),
        (create_line, 1 + x, 50),
        (create_equilateral_mesh, 0.7312345, 41.23456),
        (create_square, 1, 30 + 20 * x),
        (create_square, [[1.123456, 0.3], [0.3, 2]], 50),
    ],
)
def test_a_mass_on_a_uniform_mesh_is_covered_lumped_or_not(create_mesh, k, c, is_lumped):
    u = sympy.sin(3 * x) * sympy.cos(2 * y)
    problem = ScalarProblem("", u, create_mesh, (12,), k=k, c=c, constrain=lambda A, b, **k: (A, b))
    basis = problem.create_basis(12)
    (A, b), M = problem.assemble_system(basis), assemble_mass(basis, lambdify_field(c))
    A = A + is_lumped * (sp.diags(M @ np.ones(basis.N)) - M)
    system = skfem.condense(A, b, problem.exact(basis.doflocs), D=basis.get_dofs())
    scores = compute_scores(gpfem.solve(*system, basis=basis), problem.exact)
    assert scores.list_missed_targets("matrices", coarse=not is_lumped) == []


def test_a_mass_whose_lumping_may_be_much_of_the_diffusion_is_refused():
    problem = ScalarProblem("", sympy.sin(3 * x), create_line, (10,), k=0.00312345, c=1)
    basis = problem.create_basis(10)
    with pytest.raises(gpfem.EstimationError, match="both a consistent and a lumped mass"):
        _ = gpfem.solve(*problem.assemble_system(basis), basis=basis).posterior


def solve_advection(create_mesh, size, k, beta):
    problem = ScalarProblem("", SMOOTH_SOLUTION, create_mesh, (size,), k=k, beta=beta)
    basis = problem.create_basis(size)
    return gpfem.solve(*problem.assemble_system(basis), basis=basis), problem.exact


@pytest.mark.parametrize(
    ("create_mesh", "size", "k", "beta"),
    [
        (create_square, 12, 0.01 + 1 / 12, (2, 1)),
        (create_square, 30, 1 + 5**0.5 / 60, (2, 1)),
        (create_line, 10, 0.01 + 0.05, (1,)),
        (create_line, 10, 0.03 + 0.05, (1,)),
        (create_line, 50, 0.01, (1,)),  # max(ε, |β| h / 2)
        (create_line, 20, 0.025 / np.tanh(2.5), (1,)),  # SUPG that is exact at the nodes
        (create_square, 16, 0.00123456 + 0.3 * (1 + y) / 16, (1 + y, 0)),
        (create_square, 16, 0.01 * (1 + x) + 5**0.5 / 32, (2, 1)),
        (create_unstructured_square, 12, 0.01 + create_unstructured_square(12).param(), (2, 0)),
    ],
)
def test_an_artificial_diffusion_is_refused(create_mesh, size, k, beta):
    with pytest.raises(gpfem.EstimationError, match="may include an artificial one"):
        _ = solve_advection(create_mesh, size, k, beta)[0].posterior


@pytest.mark.parametrize(
    ("create_mesh", "size", "k", "beta"),
    [
        (create_square, 10, 0.1, (1, 0)),
        (create_square, 12, 0.15, (2, 1)),
        (create_square, 12, 1.234567, (2, 1)),
        (create_square, 8, 1 + x, (10, 5)),
        (create_unstructured_square, 12, 0.1234567, (2, 1)),
    ],
)
def test_a_physical_diffusion_is_not_refused(create_mesh, size, k, beta):
    scores = compute_scores(*solve_advection(create_mesh, size, k, beta))
    assert scores.list_missed_targets("matrices") == []


@pytest.mark.slow
def test_an_interpolated_peak_on_an_irregular_mesh_is_covered():
    problem = find_problem("Peak (NIST 4)")
    basis = problem.create_basis(48)
    f = lambdify_field(-problem.u.diff(x, 2) - problem.u.diff(y, 2))
    b = LOAD_RULES["interpolated"](basis, f)
    u = gpfem.solve(*skfem.condense(assemble_stiffness(basis), b, D=basis.get_dofs()), basis=basis)
    assert compute_scores(u, problem.exact).list_missed_targets("matrices") == []


@pytest.mark.parametrize(
    ("create_mesh", "size", "degree", "center", "width", "height"),
    [
        (create_unstructured_square, 21, 1, (0.31, 0.11), 0.15, 423),
        (create_quad_square, 22, 1, (0.22, 0.67), 0.23, 767),
        (create_quad_square, 13, 2, (0.51, 0.38), 0.45, 157),
        (create_unstructured_square, 9, 2, (0.11, 0.65), 0.15, 59),
        (create_unstructured_square, 20, 1, (0.4, 0.6), 2, 100),
    ],
)
def test_a_peak_is_refused_only_if_narrow(create_mesh, size, degree, center, width, height):
    def compute_squares(p):
        return ((p[0] - center[0]) ** 2 + (p[1] - center[1]) ** 2) * (size / width) ** 2 + 1e-30

    def evaluate_exact(p):
        q = compute_squares(p)
        return np.sin(np.pi * p).prod(0) - height * (width / size) ** 2 / 4 * (np.log(q) + exp1(q))

    def evaluate_source(p):
        return 2 * np.pi**2 * np.sin(np.pi * p).prod(0) + height * np.exp(-compute_squares(p))

    mesh = create_mesh(size)
    basis = skfem.Basis(mesh, create_lagrange_element(mesh, degree))
    A, b = assemble_stiffness(basis), assemble_load(basis, evaluate_source)
    system = skfem.condense(A, b, evaluate_exact(basis.doflocs), D=basis.get_dofs())
    u = gpfem.solve(*system, basis=basis)
    if width > 1:
        assert compute_scores(u, evaluate_exact).coverage >= 0.95
    else:
        with pytest.raises(gpfem.EstimationError, match="narrower than a cell"):
            _ = u.posterior
