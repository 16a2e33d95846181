"""Factorisations and the two-level iteration, against dense solves."""

import numpy as np
import pytest
import rslab
import scipy.sparse as sp
from skfem import (
    Basis,
    BilinearForm,
    ElementTetP1,
    ElementTetP2,
    ElementTriP1,
    ElementTriP2,
    ElementVector,
    LinearForm,
    MeshTet,
    MeshTri,
    condense,
)
from skfem.helpers import div, dot
from skfem.models import laplace, mass, unit_load
from skfem.models.elasticity import linear_elasticity

import gpfem
from gpfem.fem import assembly
from gpfem.fem.space import Space
from gpfem.linalg import chunks, solvers, two_level
from gpfem.linalg.cache import solver_cache
from gpfem.linalg.matrix_free import MatrixFreeOperator
from gpfem.linalg.solvers import create_solver
from gpfem.linalg.two_level import TwoLevelSolver
from gpfem.posterior import get_estimate
from gpfem.testing.domains import create_unstructured_square


@pytest.mark.parametrize("kind", ["symmetric", "unsymmetric", "hermitian", "saddle", "scaled"])
@pytest.mark.parametrize("seed", range(3))
def test_solves_match_dense_ones(kind, seed):
    """A symmetric solver reads one triangle, and a zero diagonal needs pivoting."""
    rng = np.random.default_rng(seed)
    G = sp.random(60, 60, 0.1, random_state=rng)
    S, units = G + G.T + 5 * sp.eye(60), sp.diags(10.0 ** rng.integers(-8, 8, 60))
    A = {
        "symmetric": S,
        "unsymmetric": S + 1e-6 * G,
        "hermitian": S + 1j * (G - G.T),
        "saddle": sp.bmat([[S, S[:, :20]], [S[:20], None]]),
        "scaled": units @ S @ units,
    }[kind].tocsr()
    B = rng.normal(size=(A.shape[0], 3)) + 1j
    for transpose, dense in (False, A.toarray()), (True, A.toarray().T):
        expected = np.linalg.solve(dense, B)
        np.testing.assert_allclose(
            create_solver(A).solve(B, transpose), expected, rtol=1e-7, atol=1e-30
        )


@pytest.mark.parametrize("mesh", [MeshTri().refined(n) for n in (1, 4, 7)] + [MeshTet().refined(3)])
def test_a_neumann_matrix_is_singular_and_a_nearby_one_is_not(mesh):
    basis = Basis(mesh, mesh.elem())
    A, M = laplace.assemble(basis), mass.assemble(basis)
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        create_solver(A)
    np.testing.assert_allclose(
        create_solver(A + 1e-6 * M).solve(1e-6 * M @ basis.ones()), 1, rtol=1e-3
    )


@pytest.mark.parametrize("shift", [1, -200])
def test_the_two_level_iteration_reaches_its_tolerance(shift):
    fine = Basis(MeshTri().refined(5), ElementTriP2())
    coarse = fine.with_element(ElementTriP1())
    A, prolong = laplace.assemble(fine) + shift * mass.assemble(fine), coarse.probes(fine.doflocs)
    tested = prolong.T.tocsr() @ A
    solver = TwoLevelSolver(
        MatrixFreeOperator(A), prolong.tocsr(), tested, create_solver(tested @ prolong), [], 2
    )
    x = np.random.default_rng(0).normal(size=fine.N)
    assert np.linalg.norm(solver.solve(A @ x, 1e-6) - x) < 1e-5 * np.linalg.norm(x)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [0, 0.3, 1])
@pytest.mark.parametrize("varying", [False, True])
def test_a_matrix_free_matrix_acts_as_scikit_fems(stored, varying, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 4000)
    monkeypatch.setattr(assembly, "_SMALL", 0)
    basis = Basis(MeshTet().refined(1).with_defaults(), ElementVector(ElementTetP2()))
    space, term, rng = Space.from_basis(basis), np.zeros((1, 3, 4, 3, 4)), np.random.default_rng(0)
    term[0, range(3), range(1, 4), 0, 2] = 1
    term[0, 1, 0, 1, 3] = 2

    @BilinearForm
    def bilinear_form(u, v, w):
        return (w.x[0] if varying else 1) * (div(v) * u.grad[0, 1] + 2 * v[1] * u.grad[1, 2])

    def evaluate_coefficient(part):
        return (
            space.geometry[part].map_points(basis.X)[:1]
            if varying
            else assembly.get_unit_coefficient(part)
        )

    cells = assembly.build_cell_matrices(
        space.shapes, space.geometry, basis.quadrature, term, evaluate_coefficient
    )
    kept = basis.complement_dofs(basis.get_dofs("left"))
    A = assembly.assemble_operator(
        space, cells, rng.random(basis.nelems) < stored
    ).extract_submatrix(kept)
    A, expected = (
        MatrixFreeOperator.from_matrix(A),
        bilinear_form.assemble(basis)[kept][:, kept].toarray(),
    )
    for column_count in 2, 20:  # column by column, and as a block
        X = rng.normal(size=(len(kept), column_count)) + 1j
        X[kept < 3 * basis.mesh.nvertices] *= column_count < 20  # as a surplus vanishes
        np.testing.assert_allclose(A @ X, expected @ X, atol=1e-14)
        np.testing.assert_allclose(A.T @ X, expected.T @ X, atol=1e-14)
    np.testing.assert_allclose(A.tocsr().toarray(), expected, atol=1e-14)
    np.testing.assert_allclose(A.diagonal(), expected.diagonal(), atol=1e-14)
    assert np.all(A.get_absolute_row_sums() >= abs(expected).sum(axis=1) - 1e-14)


@pytest.mark.slow
def test_multigrid_gives_the_intervals_of_a_factorisation(monkeypatch):
    pytest.importorskip("pyamg")

    def assemble_system(basis):
        return condense(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())

    basis = Basis(MeshTet.init_tensor(*[np.linspace(0, 1, 11)] * 3), ElementTetP1())
    direct = gpfem.solve(assemble_system, basis=basis)
    std = direct.posterior.std()
    monkeypatch.setattr(solvers, "_MAX_DIRECT_UNKNOWNS_3D", 100)
    monkeypatch.setattr(solvers, "_factorize_rslab", None)
    monkeypatch.setattr(solver_cache, "_entries", [])
    u = gpfem.solve(assemble_system, basis=basis)
    np.testing.assert_allclose(u, direct, atol=1e-12)
    np.testing.assert_allclose(u.posterior.std(), std, rtol=0.02)  # it iterates to about 1%


@pytest.mark.parametrize("advection", [0, 30])
def test_matrices_with_one_pattern_share_their_ordering(advection, monkeypatch):
    basis, calls, analyze = Basis(MeshTri().refined(4), ElementTriP1()), [], rslab.analyze
    monkeypatch.setattr(rslab, "analyze", lambda *a, **k: calls.append(k) or analyze(*a, **k))
    form = BilinearForm(lambda u, v, w: (w.c * u + advection * u.grad[0]) * v)
    b = np.random.default_rng(0).normal(size=basis.N)
    solver_cache.clear()
    for c in 1.0, 50.0, -3.0:
        A = laplace.assemble(basis) + form.assemble(basis, c=c)
        np.testing.assert_allclose(create_solver(A).solve(b), np.linalg.solve(A.toarray(), b))
    assert len(calls) == 1


def test_a_null_vector_that_changes_sign_is_found():
    """Unlike a constant, it is all but orthogonal to the vector that checks the factors."""
    A = laplace.assemble(Basis(MeshTri().refined(5), ElementTriP1()))
    for seed in range(20):
        signs = sp.diags(np.random.default_rng(seed).choice([-1.0, 1.0], A.shape[0]))
        with pytest.raises(np.linalg.LinAlgError, match="null vector"):
            create_solver((signs @ A @ signs).tocsr())


def test_many_right_hand_sides_are_solved_in_blocks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 800)
    basis = Basis(MeshTri().refined(3), ElementTriP1())
    A, B = mass.assemble(basis), np.random.default_rng(0).normal(size=(basis.N, 11))
    np.testing.assert_allclose(create_solver(A).solve(B), np.linalg.solve(A.toarray(), B))


def helmholtz_form(u, v, _):
    return dot(u.grad, v.grad) - 900 * u * v


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "element", "form"),
    [
        (create_unstructured_square(40), ElementTriP2(), laplace),
        (create_unstructured_square(60), ElementTriP1(), BilinearForm(helmholtz_form)),
        (
            MeshTri.init_tensor(np.linspace(0, 1, 401), np.linspace(0, 0.005, 3)),
            ElementVector(ElementTriP1()),
            linear_elasticity(),
        ),
    ],
)
def test_the_iterated_modes_are_those_of_a_factorisation(mesh, element, form, monkeypatch):
    """In the last two, a small residual hides a large error for the first iterations."""
    basis, modes = Basis(mesh, element), []
    b = LinearForm(lambda v, w: np.sin(3 * w.x[0]) * (v if v.ndim == 2 else v[1])).assemble(basis)
    arguments = condense(form.assemble(basis), b, D=basis.get_dofs(lambda x: x[0] == 0))
    for limit in 0, np.inf:
        monkeypatch.setattr(two_level, "_DIRECT_BELOW", limit)
        estimate = get_estimate(gpfem.solve(*arguments, basis=basis).posterior)
        modes.append(np.array([mode.vector for mode in estimate.modes.low_rank]))
    errors, sizes = np.linalg.norm([modes[0] - modes[1], modes[1]], axis=2)
    assert errors[0] < 0.02 * sizes[0]
    assert np.all(errors < np.maximum(sizes / 2, 0.01 * sizes[0]))
