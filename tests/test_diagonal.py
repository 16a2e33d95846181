"""Assembly from diagonal blocks, against scikit-fem's assembly on the whole enriched basis."""

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad
from skfem.models import laplace, mass
from skfem.models.elasticity import linear_elasticity

import gpfem
from gpfem.fem.embedding import Embedding
from gpfem.fem.space import Space
from gpfem.fem.system import System
from gpfem.linalg import matrix_free
from gpfem.linalg.solvers import create_solver
from gpfem.meshes.refine import grade
from gpfem.problems import diagonal
from gpfem.problems.base import Problem
from gpfem.testing.domains import create_cube, create_unstructured_square, perturb_vertices

TET, VECTOR_TET = skfem.ElementTetP2(), skfem.ElementVector(skfem.ElementTetP1())
TRI = skfem.ElementTriP1()
# This one tells a vector by its axes, so it needs repeated points.
source = skfem.LinearForm(lambda v, w: np.sin(w.x[0] + 2 * w.x[1]) * (v if v.ndim == 2 else v[1]))


@pytest.fixture(autouse=True)
def allow_small_meshes(monkeypatch):
    monkeypatch.setattr(diagonal, "_MIN_ASSEMBLY_WORK", 0)


def assemble_elastic(basis):
    right = basis.boundary(lambda x: x[0] == 1)
    A = linear_elasticity(2, 3).assemble(basis)
    A += skfem.BilinearForm(lambda u, v, _: 5 * dot(u, v)).assemble(right)
    b = source.assemble(basis) + source.assemble(right)
    return skfem.condense(A, b, x=basis.doflocs[1] ** 2, D=basis.get_dofs(lambda x: x[0] == 0))


def assemble_robin(basis):
    form = skfem.BilinearForm(lambda u, v, w: (1 + w.x[0]) * dot(grad(u), grad(v)) + grad(u)[1] * v)
    return form.assemble(basis) + mass.assemble(basis.boundary()), source.assemble(basis)


def assemble_materials(basis):
    """Coefficients for each cell, in three ways."""
    k = 1 + 9.0 * (basis.mesh.p[0, basis.mesh.t].mean(axis=0) > 1 / 3)
    constants = basis.with_element(skfem.ElementTetP0())
    fields = {
        "array": k[:, None],
        "field": constants.interpolate(k),
        "transferred": gpfem.transfer_field(k, constants, basis),
    }
    form = skfem.BilinearForm(
        lambda u, v, w: (w.array + w.field * w.transferred) * dot(grad(u), grad(v))
    )
    return skfem.condense(
        form.assemble(basis, **fields), source.assemble(basis), D=basis.get_dofs()
    )


def assemble_scalar(basis):
    """Its load has a gradient, and its Dirichlet data are not linear."""
    k = np.full((basis.mesh.nelements, 1), 2.0)
    form = skfem.BilinearForm(lambda u, v, w: w.k * dot(grad(u), grad(v)) + dot(w.x, grad(u)) * v)
    load = skfem.LinearForm(lambda v, w: np.sin(w.x[0]) * v + w.x[1] ** 2 * grad(v)[0])
    A = form.assemble(basis, k=k) + mass.assemble(basis.boundary())
    D = basis.get_dofs(lambda x: x[0] == 0)
    return skfem.condense(A, load.assemble(basis), x=basis.doflocs[1] ** 2, D=D)


def assemble_source(basis):
    return skfem.condense(laplace.assemble(basis), source.assemble(basis), D=basis.get_dofs())


def assemble_nodal_load(basis):
    b = mass.assemble(basis) @ np.sin(basis.doflocs[0])
    return skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs())


def assemble_projected_data(basis):
    x = basis.project(lambda x: np.sin(x[0]))
    return skfem.condense(laplace.assemble(basis), basis.zeros(), x=x, D=basis.get_dofs())


def assemble_enforced(basis):
    return skfem.enforce(laplace.assemble(basis), source.assemble(basis), D=basis.get_dofs())


def build_problem(function, element, mesh=None):
    basis = skfem.Basis(mesh or perturb_vertices(create_cube(3), 0.05), element)
    system = System.from_arguments(*function(basis))
    solver = create_solver(system.A)
    return Problem(basis, Space.from_basis(basis), system, solver, system.compute_solution(solver))


def assemble_enriched(function, problem):
    """By the diagonal blocks, and by scikit-fem, on a graded mesh."""
    embedding = Embedding(problem.space, grade(problem.space.mesh, [0], 1))
    basis = embedding.space.build_basis(at_least=problem.basis.quadrature)
    assembler = diagonal.build_diagonal_assembler(function, problem)
    return assembler.assemble_system(embedding, basis), System.from_arguments(*function(basis))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "element", "mesh"),
    [
        (assemble_elastic, VECTOR_TET, None),
        (assemble_robin, TET, None),
        (assemble_scalar, TRI, create_unstructured_square(12)),
        (assemble_scalar, skfem.ElementTetP1(), perturb_vertices(create_cube(5), 0.03)),
        (
            assemble_scalar,
            skfem.ElementQuad1(),
            perturb_vertices(skfem.MeshQuad().refined(3), 0.02),
        ),
        (assemble_materials, TET, create_cube(3)),
        (assemble_robin, skfem.ElementHex1(), perturb_vertices(skfem.MeshHex().refined(2), 0.03)),
    ],
)
def test_the_system_equals_that_of_the_whole_basis(function, element, mesh):
    actual, expected = assemble_enriched(function, build_problem(function, element, mesh))
    assert expected.find_difference(actual, 1e-10) is None


@pytest.mark.parametrize(
    "function", [assemble_nodal_load, assemble_projected_data, assemble_enforced]
)
def test_a_function_that_uses_the_matrix_gets_the_whole_basis(function):
    assert diagonal.build_diagonal_assembler(function, build_problem(function, TET)) is None


def test_a_form_that_takes_the_nodes_for_components_gets_the_whole_basis():
    problem = build_problem(assemble_source, TRI, create_unstructured_square(12))
    assert diagonal.build_diagonal_assembler(assemble_source, problem) is None


@pytest.mark.slow
def test_an_inclusion_between_the_users_quadrature_points_is_not_missed():
    mesh = create_cube(3)
    centre = skfem.Basis(mesh, TET, intorder=6).global_coordinates()[:, 80, 5]

    @skfem.BilinearForm
    def form(u, v, w):
        return (1 + (np.linalg.norm(w.x.T - centre, axis=2).T < 1e-3)) * dot(grad(u), grad(v))

    def assemble_system(basis):
        return skfem.condense(form.assemble(basis), source.assemble(basis), D=basis.get_dofs())

    assert assemble_enriched(assemble_system, build_problem(assemble_system, TET, mesh))[0] is None


@pytest.mark.slow
def test_a_form_is_not_evaluated_for_each_pair_of_enriched_functions():
    elasticity, point_counts = linear_elasticity().form, []

    @skfem.BilinearForm
    def form(u, v, w):
        point_counts.append(w.x[0].size)
        return elasticity(u, v, w)

    def assemble_system(basis):
        return skfem.condense(form.assemble(basis), source.assemble(basis), D=basis.get_dofs())

    gpfem.solve(assemble_system, basis=skfem.Basis(create_cube(6), VECTOR_TET)).posterior.std()
    assert len(point_counts) < 30**2


@pytest.mark.slow
def test_a_reaction_from_diagonal_blocks_holds_the_load():
    sizes = []

    def assemble_system(basis):
        sizes.append(basis.Nbfun)
        A, b = linear_elasticity().assemble(basis), source.assemble(basis)
        return skfem.condense(A, b, D=basis.get_dofs("left"))

    mesh = create_cube(3).with_boundaries({"left": lambda x: x[0] == 0})
    posterior = gpfem.solve(assemble_system, basis=skfem.Basis(mesh, VECTOR_TET)).posterior
    low, high = posterior.compute_reaction("left", component=1).interval(0.95)
    load = (np.sin(1) + np.sin(2) - np.sin(3)) / 2  # ∫ sin(x + 2y)
    assert low < -load < high < low + 1e-3
    assert max(sizes) == 12


def test_a_changed_function_is_refused():
    factor = 1

    def assemble_system(basis):
        A = factor * laplace.assemble(basis)
        return skfem.condense(A, source.assemble(basis), D=basis.get_dofs())

    u = gpfem.solve(assemble_system, basis=skfem.Basis(create_cube(3), TET))
    factor = 2
    with pytest.raises(gpfem.EstimationError, match="the matrix A has changed"):
        u.posterior  # noqa: B018


def test_a_matrix_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(matrix_free, "MAX_STORED_ENTRIES", 50_000)
    basis = skfem.Basis(create_cube(3), TET)
    with pytest.raises(gpfem.EstimationError, match="entries; the limit is 5e"):
        gpfem.solve(*assemble_nodal_load(basis), basis=basis).posterior.std()


def test_a_boundary_functional_evaluates_no_shape_function_in_the_cells():
    basis, bases = skfem.Basis(create_cube(3), TET), []

    def assemble_weights(basis):
        bases.append(basis)
        return source.assemble(basis.boundary())

    posterior = gpfem.solve(*assemble_nodal_load(basis), basis=basis).posterior
    posterior.functional(assemble_weights)
    assert {"basis", "dx"}.isdisjoint(vars(max(bases, key=lambda basis: basis.N)))
