"""The drop-in call refuses a step of a loop, and keeps the bars of independent solves."""

import gc
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import skfem
from skfem import LinearForm, condense
from skfem.helpers import div, dot, grad
from skfem.models import laplace, mass, unit_load
from skfem.models.elasticity import linear_elasticity

import gpfem

DT = 0.01


@pytest.fixture
def basis():
    return skfem.Basis(skfem.MeshTri().refined(3), skfem.ElementTriP1())


@skfem.BilinearForm
def diffusion(u, v, w):
    return (1 + w.prev**2) * dot(grad(u), grad(v))


@LinearForm
def residual(v, w):
    return (1 + w.prev**2) * dot(grad(w.prev), grad(v)) - 10 * v


@LinearForm
def thermal_load(v, w):
    return w.T * div(v)


def assemble_load(basis, k):
    return LinearForm(lambda v, w: np.cos(k * w.x[0] + w.x[1]) * v).assemble(basis)


def assemble_heat(basis):
    M = mass.assemble(basis)
    return M + DT * laplace.assemble(basis), M, basis.get_dofs()


def solve_poisson(basis, b):
    return gpfem.solve(*condense(laplace.assemble(basis), b, D=basis.get_dofs()), basis=basis)


def step_in_time(basis):
    (A, M, D), u = assemble_heat(basis), basis.zeros()
    for k in range(3):
        u = gpfem.solve(*condense(A, M @ u + DT * assemble_load(basis, k), D=D), basis=basis)
    return u


def step_with_slice_assignment(basis):
    (A, M, D), previous = assemble_heat(basis), basis.ones()
    for _ in range(2):
        b = M @ previous
        system = condense(A, b, D=D)
        u = gpfem.solve(*system, basis=basis)
        previous[:] = u
    return u


def step_with_history(basis):
    (A, M, D), history = assemble_heat(basis), [basis.ones()]
    while len(history) < 3:
        u = gpfem.solve(*condense(A, M @ history[-1], D=D), basis=basis)
        history.append(u.copy())
    return u


def step_with_basis_only_at_the_end(basis):
    (A, M, D), u = assemble_heat(basis), basis.ones()
    u = gpfem.solve(*condense(A, M @ u, D=D))
    return gpfem.solve(*condense(A, M @ u, D=D), basis=basis)


def step_through_helper(basis):
    u = basis.ones()
    for _ in range(2):
        u = solve_poisson(basis, mass.assemble(basis) @ np.exp(u))
    return u


def step_through_wrapper(basis):
    (A, M, D), u = assemble_heat(basis), basis.ones()
    solve = lambda *system: gpfem.solve(*system, basis=basis)  # noqa: E731
    for _ in range(2):
        u = solve(*condense(A, M @ u, D=D))
    return u


def step_with_closure(basis):
    (A, M, D), state = assemble_heat(basis), basis.ones()

    def advance():
        return gpfem.solve(*condense(A, M @ state, D=D), basis=basis)

    for _ in range(2):
        u = advance()
        state = 2 * u - state
    return u


def step_with_unpacking(basis):
    (A, M, D), u, v = assemble_heat(basis), basis.ones(), basis.zeros()

    def advance(u, v):
        new = gpfem.solve(*condense(A, M @ (u + DT * v), D=D), basis=basis)
        return new, (new - u) / DT

    for _ in range(2):
        u, v = advance(u, v)
    return u


class Model:
    def __init__(self, basis):
        self.basis, self.u = basis, basis.zeros()
        self.A, self.M, self.D = assemble_heat(basis)

    def update(self):
        b = unit_load.assemble(self.basis) - self.M @ self.u
        change = gpfem.solve(*condense(self.A, b, D=self.D), basis=self.basis)
        self.u += change
        return change

    def solve_case(self, k):
        b = assemble_load(self.basis, k)
        self.u = gpfem.solve(*condense(self.A, b, D=self.D), basis=self.basis)
        return self.u


def step_in_object(basis):
    model = Model(basis)
    model.update()
    return model.update()


def iterate_picard(basis):
    u, b = basis.zeros(), 10 * unit_load.assemble(basis)
    for _ in range(2):
        A = diffusion.assemble(basis, prev=basis.interpolate(u))
        u = gpfem.solve(*condense(A, b, D=basis.get_dofs()), basis=basis)
    return u


def iterate_newton(basis):
    u = basis.zeros()
    for _ in range(4):
        J, F = diffusion.assemble(basis, prev=u), residual.assemble(basis, prev=u)
        change = gpfem.solve(*condense(J, -F, D=basis.get_dofs()), basis=basis)
        u += change
    return change


def solve_thermal_stress(basis):
    T = solve_poisson(basis, unit_load.assemble(basis))
    vector = basis.with_element(skfem.ElementVector(skfem.ElementTriP1()))
    b = thermal_load.assemble(vector, T=basis.interpolate(T))
    K = linear_elasticity(1.0, 1.0).assemble(vector)
    return gpfem.solve(*condense(K, b, D=vector.get_dofs()), basis=vector)


def assemble_thermal_stress(vector, T, source):
    b = thermal_load.assemble(vector, T=gpfem.transfer_field(T, source, vector))
    return condense(linear_elasticity(1.0, 1.0).assemble(vector), b, D=vector.get_dofs())


def solve_thermal_stress_from_function(basis):
    def system(vector):
        return assemble_thermal_stress(vector, rise, basis)

    rise = solve_poisson(basis, unit_load.assemble(basis)) - 20
    return gpfem.solve(system, basis=basis.with_element(skfem.ElementVector(basis.elem)))


def use_solution_from_another_mesh(basis):
    source = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP2())
    T = solve_poisson(source, unit_load.assemble(source))
    system = partial(assemble_thermal_stress, T=T, source=source)
    return gpfem.solve(system, basis=basis.with_element(skfem.ElementVector(basis.elem)))


def solve_submodel(basis):
    u = solve_poisson(basis, unit_load.assemble(basis))
    inner = np.flatnonzero(abs(basis.doflocs - 0.5).max(axis=0) < 0.3)
    A, b = laplace.assemble(basis), unit_load.assemble(basis)
    return gpfem.solve(*condense(A, b, x=u, I=inner), basis=basis)


def solve_thermal_stress_from_partial(basis):
    T = solve_poisson(basis, unit_load.assemble(basis))
    system = partial(assemble_thermal_stress, T=T, source=basis)
    return gpfem.solve(system, basis=basis.with_element(skfem.ElementVector(basis.elem)))


@pytest.mark.parametrize(
    "compute",
    [
        step_in_time,
        step_with_slice_assignment,
        step_with_history,
        step_with_basis_only_at_the_end,
        step_through_helper,
        step_through_wrapper,
        step_with_closure,
        step_with_unpacking,
        step_in_object,
        iterate_picard,
        iterate_newton,
        solve_thermal_stress,
        solve_thermal_stress_from_function,
        solve_thermal_stress_from_partial,
        use_solution_from_another_mesh,
        solve_submodel,
    ],
)
def test_dependent_solve_is_refused(basis, compute):
    u = compute(basis)
    assert np.isfinite(u).all()
    with pytest.raises(gpfem.EstimationError, match=r"gpfem\.run_simulation\(simulate"):
        _ = u.posterior


def solve_postprocessed_cases(basis):
    (A, M, D), results = assemble_heat(basis), []
    for k in range(3):
        b = assemble_load(basis, k)
        u = gpfem.solve(*condense(A, b, D=D), basis=basis)
        b = M @ u
        results.append((u.copy(), u @ b, repr(u), basis.interpolate(u)))
    return u


def solve_cases_with_reused_dirichlet_vector(basis):
    (A, _, D), u = assemble_heat(basis), basis.ones()
    for k in range(2):
        u = gpfem.solve(*condense(A, assemble_load(basis, k), x=u, D=D), basis=basis)
    return u


def sweep_tuned_parameter(basis):
    k, b = 1.0, unit_load.assemble(basis)
    for _ in range(3):
        u = gpfem.solve(*condense(k * laplace.assemble(basis), b, D=basis.get_dofs()), basis=basis)
        k *= np.linalg.norm(u)
    return u


def solve_cases_in_dicts(basis):
    cases = [{"load": assemble_load(basis, k)} for k in range(2)]
    for case in cases:
        case["u"] = solve_poisson(basis, case["load"])
    return cases[-1]["u"]


def solve_cases_again(basis):
    loads = [assemble_load(basis, k) for k in range(2)]
    results = [solve_poisson(basis, b) for b in loads]
    for b, first in zip(loads, results, strict=True):
        u = solve_poisson(basis, b + np.zeros_like(first))
    return u


def solve_cases_in_object(basis):
    model = Model(basis)
    return [model.solve_case(k) for k in range(2)][-1]


def reuse_returned_load(basis):
    def set_up():
        b = unit_load.assemble(basis)
        return b, solve_poisson(basis, b)

    b, _ = set_up()
    return solve_poisson(basis, 2 * b)


def solve_on_adapted_mesh(basis):
    for _ in range(2):
        u = solve_poisson(basis, unit_load.assemble(basis))
        dual = solve_poisson(basis, assemble_load(basis, 1))
        cells = np.flatnonzero(basis.interpolate(u * dual).mean(axis=1) > 1e-3)
        basis = skfem.Basis(basis.mesh.refined(cells), basis.elem)
    return dual


def scale_load_by_inner_product(basis):
    b = unit_load.assemble(basis)
    u = solve_poisson(basis, b)
    b *= 1 / np.dot(b, u)
    return solve_poisson(basis, b / (b @ u))


@pytest.mark.parametrize(
    "compute",
    [
        solve_postprocessed_cases,
        solve_cases_with_reused_dirichlet_vector,
        sweep_tuned_parameter,
        solve_cases_in_dicts,
        solve_cases_again,
        solve_cases_in_object,
        reuse_returned_load,
        solve_on_adapted_mesh,
        scale_load_by_inner_product,
    ],
)
def test_independent_solve_keeps_its_bars(basis, compute):
    assert compute(basis).posterior.error() > 0


@pytest.mark.parametrize("load", ["M @ u + DT * f", "(2 * M - A) @ u + np.sin(k) * f"])
def test_time_loop_without_source_is_refused(basis, load):
    (A, M, D), f = assemble_heat(basis), assemble_load(basis, 1)
    variables = globals() | {"A": A, "M": M, "D": D, "f": f, "basis": basis}
    variables["u"] = np.exp(basis.doflocs[0])
    loop = "for k in range(6): u = gpfem.solve(*condense(A, {}, D=D), basis=basis)"
    exec(loop.format(load), variables)
    with pytest.raises(gpfem.EstimationError, match="run_simulation"):
        _ = variables["u"].posterior
    for independent in "assemble_load(basis, k)", "k * f":
        exec(loop.format(independent), variables)
        assert variables["u"].posterior.error() > 0


@pytest.mark.slow
def test_script_on_the_command_line_is_traced():
    script = """
import gpfem, numpy as np, skfem
from skfem.models import laplace, mass
basis = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP1())
K, M, u = laplace.assemble(basis), mass.assemble(basis), basis.ones()
for _ in range(2):
    u = gpfem.solve(*skfem.condense(K, M @ np.exp(u), D=basis.get_dofs()), basis=basis)
u.posterior
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "gpfem.run_simulation(simulate" in process.stderr


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    basis = skfem.Basis(skfem.MeshTri().refined(5), skfem.ElementTriP1())
    (A, M, D), u, sizes = assemble_heat(basis), basis.ones(), []
    tracemalloc.start()
    for k in range(80):
        u = gpfem.solve(*condense(A, M @ u, D=D), basis=basis)
        if k in (19, 79):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 5 * u.nbytes
