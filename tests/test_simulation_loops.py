"""Loops inside a simulation that no rerun refines: fixed steps, and iterations that stop early."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import skfem
from scipy.integrate import solve_ivp
from scipy.optimize import newton_krylov, root
from scipy.sparse.linalg import cg, gmres, minres, splu
from skfem.ad import NonlinearForm
from skfem.helpers import dot, grad
from skfem.models import laplace, mass

import gpfem
from gpfem.testing.domains import create_line
from gpfem.testing.field_scoring import compute_field_scores

pytestmark = pytest.mark.slow

BASIS, END_TIME = skfem.Basis(create_line(32), skfem.ElementLineP1()), 0.1


def evaluate_sine(x):
    return np.sin(np.pi * x[0])


def evaluate_decayed(x):
    return np.exp(-(np.pi**2) * END_TIME) * evaluate_sine(x)


def build_step(basis, size):
    M = mass.assemble(basis)
    A = M + size * laplace.assemble(basis)
    return lambda u: skfem.solve(*skfem.condense(A, M @ u, D=basis.get_dofs()))


def march_variable(basis, count=10):
    advance, u = build_step(basis, END_TIME / count), evaluate_sine(basis.doflocs)
    for _ in range(count):
        u = advance(u)
    return u


def march_history(basis):
    advance, states = build_step(basis, END_TIME / 10), [evaluate_sine(basis.doflocs)]
    while len(states) <= 10:
        states.append(advance(states[-1]))
    return np.transpose(states)


def march_attribute(basis):
    advance, model = (
        build_step(basis, END_TIME / 2),
        SimpleNamespace(u=evaluate_sine(basis.doflocs)),
    )
    for _ in range(2):
        model.u[:] = advance(model.u)
    return model.u


def march_generator(basis):
    def generate_states(u):
        while True:
            yield (u := advance(u))

    advance = build_step(basis, END_TIME / 10)
    states = generate_states(evaluate_sine(basis.doflocs))
    return [next(states) for _ in range(10)][-1]


def march_preallocated(basis):
    advance, states = build_step(basis, END_TIME / 50), np.zeros((51, basis.N))
    states[0] = evaluate_sine(basis.doflocs)
    for index in range(50):
        states[index + 1] = advance(states[index])
    return states[-1]


def march_after_half_steps(basis, dt):
    half, whole, u = build_step(basis, dt / 2), build_step(basis, dt), evaluate_sine(basis.doflocs)
    for _ in range(4):
        u = half(u)
    for _ in range(round(END_TIME / dt) - 2):
        u = whole(u)
    return u


def march_in_stages(basis, dt):
    """Only the second half of the time has the step dt."""
    fixed, varied = build_step(basis, END_TIME / 8), build_step(basis, dt)
    u = evaluate_sine(basis.doflocs)
    for _ in range(4):
        u = fixed(u)
    for _ in range(round(END_TIME / 2 / dt)):
        u = varied(u)
    return u


def march_between_outputs(basis, dt):
    advance, u = build_step(basis, dt), evaluate_sine(basis.doflocs)
    for _ in range(5):
        for _ in range(round(END_TIME / 5 / dt)):
            u = advance(u)
    return u


def assemble_load(basis):
    """Of -((1 + u²) u')' for u = sin πx."""

    def evaluate_source(x):
        u = evaluate_sine(x)
        return np.pi**2 * u * (3 * u * u - 1)

    return skfem.LinearForm(lambda v, w: evaluate_source(w.x) * v).assemble(basis)


def iterate_picard(basis, max_count=100, tolerance=0.0, relaxation=1.0):
    form = skfem.BilinearForm(lambda u, v, w: (1 + w.u**2) * dot(grad(u), grad(v)))
    u, load = basis.zeros(), assemble_load(basis)
    for _ in range(max_count):
        change = (
            skfem.solve(*skfem.condense(form.assemble(basis, u=u), load, D=basis.get_dofs())) - u
        )
        u = u + relaxation * change
        if abs(change).max() < tolerance:
            break
    return u


def iterate_jacobi(basis):
    K, load = (
        laplace.assemble(basis),
        np.pi**2 * mass.assemble(basis) @ evaluate_sine(basis.doflocs),
    )
    u, residual, is_free = basis.zeros(), load, ~np.isin(np.arange(basis.N), basis.get_dofs().all())
    while np.linalg.norm(residual) > 0.3 * np.linalg.norm(load):
        u += is_free * residual / K.diagonal()
        residual = is_free * (load - K @ u)
    return u


def iterate_newton(basis, step_count=1, max_count=20, tolerance=1e-8):
    form = NonlinearForm(lambda u, v, _: (1 + u * u) * dot(grad(u), grad(v)))
    states, load = [basis.zeros()], assemble_load(basis)
    for step in range(1, step_count + 1):
        u = states[-1]
        for _ in range(max_count):
            J, residual = form.assemble(basis, x=u)
            system = skfem.condense(J, residual + step / step_count * load, D=basis.get_dofs())
            u = u + (change := skfem.solve(*system))
            if abs(change).max() < tolerance:
                break
        states.append(u)
    return np.transpose(states[-2:])


def solve_with_sums_and_products(basis):
    source, load = basis.ones(), basis.zeros()
    for factor in np.pi * basis.ones(), evaluate_sine(basis.doflocs), np.pi * basis.ones():
        source = source * factor
    for weight in 0.2, 0.3, 0.5:
        load += weight * mass.assemble(basis) @ source
    u = basis.ones()
    for dofs in [basis.get_dofs()]:
        u[dofs] = 0
    u = skfem.solve(*skfem.condense(laplace.assemble(basis), load, x=u, D=dofs))
    return u


def solve_with_growing_load(basis):
    K, load = laplace.assemble(basis), basis.zeros()
    for _ in range(4):
        load += np.pi**2 / 4 * mass.assemble(basis) @ evaluate_sine(basis.doflocs)
        u = skfem.solve(*skfem.condense(K, load, D=basis.get_dofs()))
    return u


def march_leapfrog(basis):
    K, masses = laplace.assemble(basis), mass.assemble(basis) @ basis.ones()
    masses[basis.get_dofs()] = np.inf
    u, v = evaluate_sine(basis.doflocs), basis.zeros()
    for _ in range(100):
        v -= 0.002 * K @ u / masses
        u += 0.002 * v
    return u


def integrate_in_stages(basis, **tolerances):
    K, M, u, I = skfem.condense(laplace.assemble(basis), mass.assemble(basis), D=basis.get_dofs())
    J = -splu(M.tocsc()).solve(K.toarray())
    u[I] = evaluate_sine(basis.doflocs)[I]
    for _ in range(2):
        result = solve_ivp(lambda _, y: J @ y, (0, END_TIME / 2), u[I], "BDF", jac=J, **tolerances)
        u[I] = result.y[:, -1]
    return u


def evaluate_exponential(x):
    return np.exp(x[0])


def project_iteratively(basis, solver=cg, **tolerances):
    load = skfem.LinearForm(lambda v, w: evaluate_exponential(w.x) * v).assemble(basis)
    return solver(mass.assemble(basis), load, **tolerances)[0]


def find_root(basis, solver=newton_krylov, **tolerances):
    """Of -u'' + u³ = f for u = sin πx, preconditioned by the Laplacian."""
    K, M, u, I = skfem.condense(laplace.assemble(basis), mass.assemble(basis), D=basis.get_dofs())
    sine, factor = evaluate_sine(basis.doflocs)[I], splu(K.tocsc())
    u[I] = solver(
        lambda y: y + factor.solve(M @ (20 * (y**3 - sine**3) - np.pi**2 * sine)),
        u[I],
        **tolerances,
    )
    return u


def call_root(function, guess, **options):
    return root(function, guess, method="krylov", options=options).x


def get_posterior(simulate_problem, basis=BASIS, **options):
    u = gpfem.run_simulation(simulate_problem, basis=basis, **options)
    return u.posterior if u.ndim == 1 else u.posterior[-1]


UNREFINED = {
    "variable": march_variable,
    "many small steps": partial(march_variable, count=100),
    "history": march_history,
    "attribute": march_attribute,
    "preallocated array": march_preallocated,
    "leapfrog": march_leapfrog,
    "generator": march_generator,
    "two Picard passes": partial(iterate_picard, max_count=2),
    "three Picard passes": partial(iterate_picard, max_count=3),
    "loose tolerance": partial(iterate_picard, tolerance=0.03),
    "a break in the second pass": partial(iterate_picard, tolerance=0.3),
    "slow relaxation": partial(iterate_picard, tolerance=0.01, relaxation=0.1),
    "three Newton passes": partial(iterate_newton, max_count=3, tolerance=0),
}


@pytest.mark.parametrize("name", UNREFINED)
def test_a_loop_that_no_rerun_refines_is_refused(name):
    with pytest.raises(gpfem.EstimationError, match="fixed step, or stops before it has converged"):
        get_posterior(UNREFINED[name])


def test_a_loose_iteration_that_grows_with_the_mesh_is_refused():
    with pytest.raises(gpfem.EstimationError, match="loop in iterate_jacobi"):
        get_posterior(iterate_jacobi, skfem.Basis(create_line(8), BASIS.elem))


def test_a_fixed_step_beside_a_varied_one_is_refused():
    with pytest.raises(gpfem.EstimationError, match="loop in march_in_stages"):
        get_posterior(march_in_stages, steps={"dt": 0.005})


def test_a_fixed_number_of_steps_is_refused_whatever_the_name_of_the_step():
    def simulate_problem(basis, k):
        advance, u = build_step(basis, k), evaluate_sine(basis.doflocs)
        for _ in range(10):
            u = advance(u)
        return u

    with pytest.raises(gpfem.EstimationError, match=r"round\(T / dt\) steps"):
        get_posterior(simulate_problem, steps={"k": 0.01})


CONVERGED = {
    "Picard": (partial(iterate_picard, tolerance=1e-4), evaluate_sine, {}),
    "six Newton passes": (partial(iterate_newton, max_count=6, tolerance=0), evaluate_sine, {}),
    "load steps": (partial(iterate_newton, step_count=4), evaluate_sine, {}),
    "sums and products": (solve_with_sums_and_products, evaluate_sine, {}),
    "step tied to the mesh": (lambda b: march_variable(b, b.nelems), evaluate_decayed, {}),
    "starting steps": (march_after_half_steps, evaluate_decayed, {"dt": 0.01}),
    "growing load": (solve_with_growing_load, evaluate_sine, {}),
    "output times": (march_between_outputs, evaluate_decayed, {"dt": 0.01}),
}


@pytest.mark.parametrize("name", CONVERGED)
def test_a_loop_without_an_error_of_its_own_keeps_its_band(name):
    simulate_problem, exact, steps = CONVERGED[name]
    scores = compute_field_scores(get_posterior(simulate_problem, steps=steps), exact)
    assert scores.coverage >= 0.95 and 0.8 < scores.effectivity < 1.5


SCIPY_SOLVERS = {
    "solve_ivp": (integrate_in_stages, evaluate_decayed, "rtol"),
    "cg": (project_iteratively, evaluate_exponential, "rtol"),
    "gmres": (partial(project_iteratively, solver=gmres), evaluate_exponential, "rtol"),
    "minres": (partial(project_iteratively, solver=minres), evaluate_exponential, "rtol"),
    "newton_krylov": (find_root, evaluate_sine, "f_tol"),
    "root": (partial(find_root, solver=call_root), evaluate_sine, "fatol"),
}


@pytest.mark.parametrize("name", SCIPY_SOLVERS)
def test_a_loose_scipy_solver_is_refused_and_the_named_tolerance_gives_a_true_band(name):
    simulate_problem, exact, keyword = SCIPY_SOLVERS[name]
    with pytest.raises(gpfem.EstimationError, match=f"SciPy's {name} stops too early") as caught:
        get_posterior(partial(simulate_problem, **{keyword: 0.01}))
    pairs = re.findall(r"(\w+)\W*=([\d.e+-]+)", str(caught.value))
    tolerances = {key: float(value) for key, value in pairs}
    assert keyword in tolerances
    scores = compute_field_scores(get_posterior(partial(simulate_problem, **tolerances)), exact)
    assert scores.coverage >= 0.95 and 0.8 < scores.effectivity < 1.5


def test_an_iteration_limit_that_stops_a_scipy_solver_is_refused():
    with pytest.raises(gpfem.EstimationError, match=r"SciPy's cg stops too early.*maxiter"):
        get_posterior(partial(project_iteratively, rtol=1e-12, maxiter=4))


@pytest.mark.parametrize("rtol", [0.1, 0.01])  # in every run, or only with smaller steps
def test_a_scipy_solver_that_accepts_its_starting_guess_is_refused(rtol):
    def simulate_problem(basis, dt):
        K, M, u, I = skfem.condense(
            laplace.assemble(basis), mass.assemble(basis), D=basis.get_dofs()
        )
        u[I] = evaluate_sine(basis.doflocs)[I]
        for _ in range(round(END_TIME / dt)):
            u[I] = cg(M + dt * K, M @ u[I], u[I], rtol=rtol)[0]
        return u

    with pytest.raises(gpfem.EstimationError, match="SciPy's cg stops too early"):
        get_posterior(simulate_problem, steps={"dt": 0.01})


def test_a_scipy_solver_returns_the_same_result_in_every_rerun():
    results = []

    def simulate_problem(basis):
        u = project_iteratively(basis, rtol=1e-8)
        if basis.N == BASIS.N:
            results.append(u.copy())
        return u

    get_posterior(simulate_problem)
    assert len(results) > 2 and all(np.array_equal(u, results[0]) for u in results)


@pytest.mark.parametrize("raises", [False, True])
def test_no_rerun_perturbs_an_array_that_the_function_only_reads(raises):
    basis = skfem.Basis(create_line(8), BASIS.elem)
    earlier = skfem.solve(mass.assemble(basis), basis.ones())
    arrays = [np.array([0.1, 0.2]), np.array([0.3, 0.5]), np.array([0.7, 0.4])]
    arrays += [earlier, basis.doflocs[0], basis.mesh.p[0], earlier[::-1]]
    expected, observed, first = [array.copy() for array in arrays], [], {}

    def simulate_problem(basis):
        for group in arrays[:3], arrays[3:]:
            advance, u = build_step(basis, END_TIME / 4), evaluate_sine(basis.doflocs)
            for array in group:
                observed.append(all(map(np.array_equal, arrays, expected, strict=True)))
                u = advance(u) + 0 * array[0]
        if raises and not np.array_equal(first.setdefault(basis.N, u.copy()), u):
            raise RuntimeError("perturbed state")
        return u

    u = gpfem.run_simulation(simulate_problem, basis=basis)
    solution = np.array(u)
    error = (RuntimeError, "perturbed") if raises else (gpfem.EstimationError, "fixed step")
    with pytest.raises(error[0], match=error[1]):
        u.posterior.std()
    assert all(observed) and all(map(np.array_equal, arrays, expected, strict=True))
    np.testing.assert_array_equal(u, solution)


def test_a_fixed_step_in_an_outer_buffer_is_refused():
    buffers = {}

    def simulate_problem(basis):
        advance, u = build_step(basis, END_TIME / 10), buffers.setdefault(basis.N, basis.zeros())
        u[:] = evaluate_sine(basis.doflocs)
        for _ in range(10):
            u[:] = advance(u)
        return u.copy()

    with pytest.raises(gpfem.EstimationError, match="fixed step"):
        get_posterior(simulate_problem)


def test_the_users_arrays_are_unchanged_by_the_analysis():
    weights = [np.array([0.1, 0.2]), np.array([0.3, 0.1]), np.array([0.2, 0.1])]

    def simulate_problem(basis):
        u = basis.zeros()
        for weight in weights:
            u += weight.sum() * solve_with_sums_and_products(basis)
        return u

    assert compute_field_scores(get_posterior(simulate_problem), evaluate_sine).coverage >= 0.95
    np.testing.assert_array_equal(weights, [[0.1, 0.2], [0.3, 0.1], [0.2, 0.1]])
