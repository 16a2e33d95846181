"""`gpfem.solve` replaces `skfem.solve`."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import skfem
from scipy.sparse.linalg import aslinearoperator
from skfem import Basis, ElementTriP1, MeshTri, condense, enforce, penalize
from skfem.helpers import ddot, div, grad
from skfem.models import laplace, mass, unit_load
from skfem.utils import mpc, solver_iter_pcg

import gpfem
from gpfem.errors import EstimationError
from gpfem.linalg import cache
from gpfem.linalg.solvers import create_solver

BASIS = Basis(MeshTri().refined(3), ElementTriP1())
A, M, b = laplace.assemble(BASIS), mass.assemble(BASIS), unit_load.assemble(BASIS)
D = BASIS.get_dofs()
x = BASIS.doflocs[0] ** 2


def assemble_poisson(basis):
    return condense(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())


def assemble_stokes():
    basis = Basis(BASIS.mesh, skfem.ElementVector(skfem.ElementTriP2()) * ElementTriP1())
    form = skfem.BilinearForm(
        lambda u, p, v, q, _: ddot(grad(u), grad(v)) - p * div(v) - q * div(u)
    )
    force = skfem.LinearForm(lambda v, q, w: w.x[1] * v[0]).assemble(basis)
    walls = basis.get_dofs(lambda p: p[0] * p[1] * (1 - p[1]) == 0).all(["u^1^1", "u^2^1"])
    return condense(form.assemble(basis), force, D=walls)


advection = skfem.BilinearForm(lambda u, v, _: 30 * grad(u)[0] * v).assemble(BASIS)
CALLS = {
    "condense": condense(A, b, x=x, D=D),
    "enforce": enforce(A, b, x=x, D=D),
    "penalize": penalize(A, b, x=x, D=D),
    "plain": (A + M, b),
    "unsymmetric": condense(A + advection, b, D=D),
    "indefinite": condense(A - 100 * M, b, D=D),
    "saddle point": assemble_stokes(),
    "complex": condense(A + 30j * M, b + 0j, x=x + 0j, D=D),
    "complex load": (A + M, 1j * b),
    "not expanded": condense(A, b, D=D, expand=False),
    "several loads": (A + M, np.column_stack([b, x * b])),
    "one column": (A + M, b[:, None]),
    "dense": ((A + M).toarray(), b),
    "csc": ((A + M).tocsc(), b),
    "sparse array": (sp.csr_array(A + M), b),
    "mpc": mpc(A + M, x * b, S=np.array([0]), M=np.array([1])),
    "diagonal": (sp.diags(b, format="csr"), x),
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("name", CALLS)
def test_the_solution_is_scikit_fems(name):
    before = copy.deepcopy(CALLS[name])
    u, expected = gpfem.solve(*CALLS[name]), skfem.solve(*before)
    assert (u.shape, u.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(u, expected, atol=1e-9 * abs(expected).max())
    for old, new in zip(before[:3], CALLS[name][:3], strict=True):
        assert abs(old - new).max() == 0


def test_eigenproblems_are_scikit_fems():
    values, vectors = gpfem.solve(*condense(A, M, D=D), basis=BASIS, k=2, sigma=0)
    assert vectors.shape == (BASIS.N, 2)
    np.testing.assert_allclose(np.sort(values.real), np.pi**2 * np.array([2, 5]), rtol=0.08)


@pytest.mark.parametrize("wrap", [sp.csr_matrix, aslinearoperator])
def test_a_solver_gets_its_keywords(wrap):
    steps = []
    solver = skfem.utils.solver_iter_krylov(M=sp.eye(BASIS.N))
    u = gpfem.solve(wrap(A + M), x * b, solver=solver, rtol=1e-12, callback=steps.append)
    assert steps
    np.testing.assert_allclose(u, skfem.solve(A + M, x * b), atol=1e-9)


def test_a_loose_solvers_error_is_in_the_interval():
    exact = gpfem.solve(assemble_poisson, basis=BASIS)
    loose = gpfem.solve(assemble_poisson, basis=BASIS, solver=solver_iter_pcg(), maxiter=2)
    assert abs(loose - exact).max() > 5 * exact.posterior.std().max()
    assert np.mean(abs(loose - exact) <= 1.96 * loose.posterior.std()) > 0.95


@pytest.mark.parametrize("load", [1, 1j])
def test_the_type_of_x_loses_nothing(load):
    K, f, _, I = condense(A, load * b, D=D)
    u = gpfem.solve(K, f, np.zeros(BASIS.N, int), I, basis=BASIS)
    np.testing.assert_allclose(u, load * skfem.solve(*assemble_poisson(BASIS)), atol=1e-14)


def test_the_solution_acts_as_a_plain_array():
    u = gpfem.solve(assemble_poisson, basis=BASIS)
    plain = np.array(u)
    assert (u.mean(), u.std(), repr(u)) == (plain.mean(), plain.std(), repr(plain))
    assert isinstance(u.max(), np.float64)
    for derived in 2 * u, u[:5], u.copy(), np.sin(u), u.reshape(9, 9), A @ u, copy.deepcopy(u):
        assert type(derived) is np.ndarray
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(u)), plain)
    u *= 0
    np.testing.assert_array_equal(u.posterior.mean(), plain)


def test_changing_the_matrices_afterwards_changes_nothing():
    K, f, g, I = assemble_poisson(BASIS)
    expected, u = (gpfem.solve(K, f, g, I, basis=BASIS) for _ in range(2))
    expected = expected.posterior.std()
    K.data *= 3
    f[:], g[:], I[:] = 1, 2, 0
    np.testing.assert_array_equal(u.posterior.std(), expected)


def test_a_changed_closure_is_reported():
    def assemble_system(basis):
        return condense(k * laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())

    k = 1.0
    asked, unasked = (gpfem.solve(assemble_system, basis=BASIS) for _ in range(2))
    std = asked.posterior.std()
    k = 1.001
    np.testing.assert_array_equal(asked.posterior.std(), std)
    for late in lambda: unasked.posterior, asked.posterior.corrected:
        with pytest.raises(ValueError, match="the matrix A has changed"):
            late()


def test_a_mesh_moved_afterwards_is_reported():
    basis = Basis(MeshTri().refined(3), ElementTriP1())
    u = gpfem.solve(*assemble_poisson(basis), basis=basis)
    basis.mesh.doflocs[0] *= 2
    with pytest.raises(ValueError, match="mesh changed"):
        _ = u.posterior


@pytest.fixture
def solver_references(monkeypatch):
    """A weak reference to each solver created. tracemalloc cannot see their native memory."""
    references = []

    def create_recorded_solver(*args):
        solver = create_solver(*args)
        references.append(weakref.ref(solver))
        return solver

    monkeypatch.setattr(cache, "create_solver", create_recorded_solver)
    return references


def test_an_unchanged_matrix_is_factorized_once_and_a_modified_one_again(solver_references):
    K, f, g, I = assemble_poisson(BASIS)
    solutions = [gpfem.solve(K, step * f, g, I, basis=BASIS) for step in range(1, 11)]
    assert len(solver_references) == 1
    np.testing.assert_allclose(solutions[-1], 10 * skfem.solve(K, f, g, I), atol=1e-13)
    K.data *= 2
    np.testing.assert_allclose(gpfem.solve(K, f, g, I, basis=BASIS), solutions[0] / 2, atol=1e-13)
    assert len(solver_references) == 2


@pytest.mark.parametrize(("max_nonzeros", "expected_count"), [(10**6, 4), (100, 1)])
def test_a_time_loop_keeps_few_factorizations(
    max_nonzeros, expected_count, solver_references, monkeypatch
):
    monkeypatch.setattr(cache, "_MAX_NONZEROS", max_nonzeros)
    K, f, g, I = assemble_poisson(BASIS)
    kept = [gpfem.solve(step * K, step**2 * f, g, I, basis=BASIS) for step in range(1, 31)]
    gc.collect()
    assert len(solver_references) == len(kept)
    assert sum(reference() is not None for reference in solver_references) == expected_count
    assert kept[0].posterior.error() == pytest.approx(kept[-1].posterior.error() / 30, rel=1e-6)


def test_threads_give_the_serial_answers():
    def run_case(n):
        basis = Basis(MeshTri.init_tensor(*[np.linspace(0, 1, n)] * 2), ElementTriP1())
        return gpfem.solve(*assemble_poisson(basis), basis=basis).posterior.std()

    sizes = range(26, 34)
    with ThreadPoolExecutor(4) as pool:
        for n, std in zip(sizes, list(pool.map(run_case, sizes)), strict=True):
            np.testing.assert_array_equal(std, run_case(n))


def solve_with_orphan_node():
    mesh = replace(BASIS.mesh, doflocs=np.insert(BASIS.mesh.p, 0, 0.3, axis=1), t=BASIS.mesh.t + 1)
    return gpfem.solve(assemble_poisson, basis=Basis(mesh, ElementTriP1()))


def insert_nan(array):
    array = array.copy()
    (array.data if sp.issparse(array) else array)[3] = np.nan
    return array


def assemble_ignoring_basis(_):
    return assemble_poisson(BASIS)


def assemble_with_fixed_indices(basis):
    return condense(laplace.assemble(basis), unit_load.assemble(basis), D=D.all())


FINER = Basis(BASIS.mesh.refined(), ElementTriP1())
BAD = {
    "singular.*Neumann": lambda: gpfem.solve(A, b, basis=BASIS),
    "singular.*orphan": solve_with_orphan_node,
    "A holds NaN": lambda: gpfem.solve(insert_nan(A + M), b),
    "b holds NaN": lambda: gpfem.solve(A + M, insert_nan(b)),
    "x holds NaN": lambda: gpfem.solve(
        *assemble_poisson(BASIS)[:2], insert_nan(x), assemble_poisson(BASIS)[3]
    ),
    "81 DOFs, but basis= has 289": lambda: gpfem.solve(*assemble_poisson(BASIS), basis=FINER),
    "all that condense returns": lambda: gpfem.solve(*assemble_poisson(BASIS)[:2], basis=BASIS),
    "must be a skfem.Basis": lambda: gpfem.solve(*assemble_poisson(BASIS), basis=BASIS.mesh),
    "basis=basis": lambda: gpfem.solve(*assemble_poisson(BASIS)).posterior,
    "its basis": lambda: gpfem.solve(assemble_poisson),
    "ignores its argument": lambda: gpfem.solve(assemble_ignoring_basis, basis=BASIS).posterior,
    "constrains other DOFs": lambda: (
        gpfem.solve(assemble_with_fixed_indices, basis=BASIS).posterior
    ),
    "Return the arguments": lambda: gpfem.solve(lambda _: x, basis=BASIS),
}


@pytest.mark.parametrize("message", BAD)
def test_invalid_input_is_reported(message):
    with pytest.raises((ValueError, TypeError, np.linalg.LinAlgError), match=message):
        BAD[message]()


def test_unidentified_matrices_still_solve():
    arguments = condense(A @ A + M, b, D=D)
    u = gpfem.solve(*arguments, basis=BASIS)
    np.testing.assert_allclose(u, skfem.solve(*arguments), atol=1e-12)
    with pytest.raises(EstimationError, match=r"def system\(basis\)"):
        _ = u.posterior
