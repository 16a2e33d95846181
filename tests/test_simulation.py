"""`run_simulation`: calibration, the posterior's methods, and refusals."""

import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import skfem
from skfem.models import laplace, mass, unit_load

import gpfem
from gpfem.estimators.simulation.hierarchy import MeshHierarchy
from gpfem.testing import domains
from gpfem.testing.field_scoring import compute_field_scores
from gpfem.testing.simulations import DECAY, SIMULATION_CASES, meets_targets
from gpfem.testing.simulations_steady import solve_nonlinear_diffusion
from gpfem.testing.simulations_transient import factorize_step

END_TIME, RATE = 0.1, 2 * np.pi**2
BASIS = skfem.Basis(domains.create_square(6), skfem.ElementTriP1())
CENTRE = np.array([[0.5], [0.5]])


def evaluate_exact(x, time=END_TIME):
    return np.exp(-RATE * time) * np.prod(np.sin(np.pi * x), axis=0)


def list_states(basis, dt, count):
    """Backward Euler for the heat equation."""
    M, boundary = mass.assemble(basis), basis.get_dofs().all()
    solve_step = factorize_step(M + dt * laplace.assemble(basis), boundary)
    states = [evaluate_exact(basis.doflocs, 0)]
    for _ in range(count):
        states.append(solve_step(M @ states[-1], np.zeros(len(boundary))))
    return states


def simulate_heat(basis, dt):
    return list_states(basis, dt, round(END_TIME / dt))[-1]


def simulate_history(basis, dt):
    count = round(END_TIME / dt)
    return np.transpose(list_states(basis, dt, count)[:: count // 2])


def run_heat(simulate_problem=simulate_heat, dt=0.01, basis=BASIS, **options):
    return gpfem.run_simulation(simulate_problem, basis=basis, steps={"dt": dt}, **options)


def assert_calibrated(posterior, exact=evaluate_exact):
    scores = compute_field_scores(posterior, exact)
    assert meets_targets(scores), scores


@pytest.mark.slow
@pytest.mark.parametrize("case", SIMULATION_CASES, ids=lambda case: case.name)
def test_reference_simulation_is_calibrated(case):
    for _, scores in case.score_setting(case.settings[0]):
        assert meets_targets(scores), scores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("quench, Crank-Nicolson", 2),
        ("heat, forward Euler", 1),
        ("heat, quadrilaterals", 2),
        ("heat, disc, P2", 1),
    ],
)
def test_hard_setting_is_calibrated(name, index):
    case = next(case for case in SIMULATION_CASES if case.name == name)
    assert meets_targets(case.score_setting(case.settings[index])[0][1])


def test_result_is_that_of_the_function_and_reruns_are_lazy():
    calls = []

    def simulate_problem(basis, dt):
        calls.append((basis, dt))
        return simulate_heat(basis, dt)

    u = run_heat(simulate_problem)
    assert calls == [(BASIS, 0.01)]
    np.testing.assert_array_equal(u, simulate_heat(BASIS, 0.01))
    np.testing.assert_array_equal(u.posterior.mean(), u)
    assert {0.01 / dt for _, dt in calls} == {1, 2, 4}


@pytest.mark.parametrize(("dt", "dominant"), [(0.025, "dt"), (0.001, "mesh")])
def test_variance_split_names_the_dominant_source(dt, dominant):
    posterior = run_heat(dt=dt).posterior
    split = posterior.variance_split(CENTRE)
    assert split.keys() == {"mesh", "dt"}
    np.testing.assert_allclose(sum(split.values()), posterior.std(CENTRE) ** 2)
    assert split[dominant] > 0.9 * sum(split.values())


def test_cancelling_errors_leave_the_band_open():
    errors = {
        n: simulate_heat(BASIS, END_TIME / n)[24] - evaluate_exact(CENTRE)[0] for n in range(8, 30)
    }
    count = min(errors, key=lambda n: abs(errors[n]))
    step_error = (1 + RATE * END_TIME / count) ** -count - np.exp(-RATE * END_TIME)
    assert abs(errors[count]) < step_error / 20
    posterior = run_heat(dt=END_TIME / count).posterior
    assert posterior.std(CENTRE) > step_error / 10
    assert_calibrated(posterior)


def test_functional_gradient_and_sensor():
    posterior = run_heat(dt=0.025).posterior
    integral = posterior.functional(unit_load)
    assert (
        0.8 < abs(integral.mean() - 4 / np.pi**2 * np.exp(-RATE * END_TIME)) / integral.std() < 1.2
    )
    slope, point = posterior.derived(lambda u, _: u.grad[0]), [0.1, 0.45]
    exact = np.pi * evaluate_exact(np.array(point)) / np.tan(np.pi * point[0])
    assert abs(slope.mean(point) - exact) < 1.96 * slope.std(point)
    conditioned = posterior.condition(CENTRE, evaluate_exact(CENTRE), noise_std=1e-4)
    before, after = (
        abs(p.mean() - evaluate_exact(BASIS.doflocs)).max() for p in (posterior, conditioned)
    )
    assert after < before / 4
    assert conditioned.variance_split(CENTRE).keys() == {"mesh", "dt", "noise"}


@pytest.mark.slow
def test_corrected_mean_is_better_and_has_its_own_band():
    posterior, points = run_heat(dt=0.025).posterior, np.random.default_rng(0).random((2, 200))
    corrected = posterior.corrected()
    before, after = (abs(p.mean(points) - evaluate_exact(points)) for p in (posterior, corrected))
    assert np.linalg.norm(after) < np.linalg.norm(before) / 3
    assert np.mean(after <= 1.96 * corrected.std(points)) >= 0.95
    assert np.linalg.norm(corrected.std(points)) < 1.5 * np.linalg.norm(after)


@pytest.mark.slow
def test_history_has_a_posterior_for_each_column(tmp_path):
    calls = []
    u = run_heat(lambda basis, dt: calls.append((basis.N, dt)) or simulate_history(basis, dt))
    for posterior, time in zip(u.posterior, (0, 0.05, 0.1), strict=True):
        assert_calibrated(posterior, partial(evaluate_exact, time=time))
    assert len(set(calls)) == len(calls) - 1
    u.posterior.save(tmp_path / "run.pvd", times=[0, 0.05, 0.1])
    assert (tmp_path / "run.pvd").read_text().count("<DataSet") == 3


@pytest.mark.slow
def test_two_steps_are_separate_sources():
    def simulate_problem(basis, dt, delay):
        return (1 + delay) * simulate_heat(basis, dt)

    u = gpfem.run_simulation(simulate_problem, basis=BASIS, steps={"dt": 0.005, "delay": 0.5})
    split = u.posterior.variance_split(CENTRE)
    assert max(split, key=split.get) == "delay"
    assert_calibrated(u.posterior)


@pytest.mark.slow
def test_large_problem_needs_three_reruns():
    basis, calls = skfem.Basis(domains.create_line(12_000), skfem.ElementLineP1()), []
    u = run_heat(lambda basis, dt: calls.append(0.01 / dt) or simulate_heat(basis, dt), basis=basis)
    assert_calibrated(u.posterior, partial(evaluate_exact, time=END_TIME / 2))
    assert calls == pytest.approx([1, 2, 3, 1])
    with pytest.raises(gpfem.EstimationError, match="same number of steps"):
        _ = run_heat(lambda basis, dt: list_states(basis, dt, 2)[-1], 0.001, basis).posterior


@pytest.mark.slow
def test_unstable_explicit_run_gets_a_smaller_step():
    sizes = []

    def simulate_problem(basis, dt):
        u = DECAY.integrate_explicitly(basis, dt)
        sizes.append(abs(u).max())
        return gpfem.solve(mass.assemble(basis), mass.assemble(basis) @ u)  # raises for NaN

    assert_calibrated(run_heat(simulate_problem, dt=0.005).posterior)
    assert not np.max(sizes) < 1e3


@pytest.mark.slow
def test_warm_start_gets_the_solution_on_each_basis():
    guesses = []

    def simulate_problem(basis, u0):
        guesses.append(u0 is not None and abs(u0 - 2 * evaluate_exact(basis.doflocs, 0)).max())
        return solve_nonlinear_diffusion(basis, u0)

    u = gpfem.run_simulation(simulate_problem, basis=BASIS, warm_start="u0")
    assert_calibrated(u.posterior, lambda x: 2 * evaluate_exact(x, 0))
    assert guesses[0] is False and all(0 < error < 0.3 for error in guesses[1:])


@pytest.mark.slow
def test_warm_start_reveals_an_iteration_that_stops_early():
    def simulate_problem(basis, u0):
        b = RATE * mass.assemble(basis) @ evaluate_exact(basis.doflocs, 0)
        u = skfem.solve(*skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs()))
        return 0.7 * u + 0.3 * (0 if u0 is None else u0)

    u = gpfem.run_simulation(simulate_problem, basis=BASIS, warm_start="u0")
    assert_calibrated(u.posterior, partial(evaluate_exact, time=0))


@pytest.mark.slow
@pytest.mark.parametrize("create_executor", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_executor_gives_the_same_band(create_executor):
    simulate_problem = partial(DECAY.integrate_theta, theta=1)
    with create_executor(1) as executor:
        u, late = (
            run_heat(lambda basis, dt: simulate_problem(basis, dt), executor=executor) for _ in "ab"
        )
        std = u.posterior.std()
    np.testing.assert_allclose(std, late.posterior.std(), rtol=1e-8)


def test_steady_state_does_not_count_as_an_ignored_step():
    u = run_heat(lambda basis, dt: 1 + list_states(basis, dt, round(5 / dt))[-1], dt=0.1)
    assert u.posterior.std().max() < 1e-10


def test_posterior_pickles():
    posterior = run_heat(lambda basis, dt: simulate_heat(basis, dt)).posterior
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(posterior)).std(), posterior.std())


def test_exact_solution_has_a_band_of_rounding_errors():
    def simulate_problem(basis):
        system = skfem.condense(laplace.assemble(basis), x=basis.doflocs[0], D=basis.get_dofs())
        return skfem.solve(*system)

    assert gpfem.run_simulation(simulate_problem, basis=BASIS).posterior.std().max() < 1e-10


@pytest.mark.slow
def test_geometry_of_a_disc():
    def simulate_problem(basis):
        system = laplace.assemble(basis), 4 * unit_load.assemble(basis)
        return skfem.solve(*skfem.condense(*system, D=basis.get_dofs()))

    mesh = skfem.MeshTri.init_circle(2).with_boundaries({"rim": lambda x: x[0] < 2})
    basis, circle = skfem.Basis(mesh, skfem.ElementTriP2()), {"rim": lambda x: x / np.hypot(*x)}
    curved, straight = (
        gpfem.run_simulation(simulate_problem, basis=basis, geometry=g).posterior
        for g in (circle, "mesh")
    )
    assert_calibrated(curved, lambda x: 1 - x[0] ** 2 - x[1] ** 2)
    assert curved.variance_split([0, 0])["geometry"] > 100 * straight.std([0, 0]) ** 2


def test_projection_reproduces_functions_on_distorted_cells():
    basis = skfem.Basis(domains.create_quad_square(4), skfem.ElementQuad1())
    pair, u = MeshHierarchy((basis,), "mesh").get_pair(0, 0, 1), np.sin(np.arange(basis.N))
    np.testing.assert_allclose(pair.l2_projection @ (pair.prolongation @ u), u, atol=1e-12)


@pytest.mark.slow
def test_study_halves_the_cells_and_the_step():
    study = gpfem.study(simulate_heat, BASIS, steps={"dt": 0.025}, levels=3, exact=evaluate_exact)
    errors = [level.true_errors["L2"] for level in study.levels]
    assert errors[2] < errors[1] < errors[0]
    for level, error in zip(study.levels, errors, strict=True):
        assert level.coverage >= 0.95 and 0.8 < level.errors["L2"] / error < 1.5


@pytest.mark.slow
def test_adapt_refines_whichever_dominates():
    first_calls, is_first = [], [True]

    def simulate_problem(basis, dt):
        if is_first[0]:
            first_calls.append((basis.N, dt))
        is_first[0] = False
        return simulate_heat(basis, dt)

    def report(_):
        is_first[0] = True

    u = gpfem.adapt(simulate_problem, BASIS, steps={"dt": 0.05}, atol=2e-3, callback=report)
    assert first_calls[:2] == [(BASIS.N, 0.05), (BASIS.N, 0.025)]
    assert len(u) > BASIS.N
    error = skfem.Functional(lambda w: (w.u - evaluate_exact(w.x)) ** 2)
    basis = skfem.Basis(u.posterior.basis.mesh, BASIS.elem, intorder=6)
    assert np.sqrt(error.assemble(basis, u=np.asarray(u))) < 2e-3


@pytest.mark.slow
def test_uncertain_diffusivity():
    def simulate_problem(basis, dt, k):
        return list_states(basis, k * dt, round(END_TIME / dt))[-1]

    basis = skfem.Basis(domains.create_square(12), BASIS.elem)
    inputs = {"k": gpfem.inputs.Parameter(mean=1.0, std=0.08)}
    prior = run_heat(simulate_problem, dt=0.002, basis=basis, inputs=inputs).posterior
    truths = evaluate_exact(CENTRE, END_TIME * np.random.default_rng(0).normal(1, 0.08, 4000))
    lower, upper = prior.interval(0.95, CENTRE)
    assert 0.93 <= np.mean((lower <= truths) & (truths <= upper)) <= 0.99
    split = prior.variance_split(CENTRE)
    assert split.keys() == {"k", "mesh", "dt"} and max(split, key=split.get) == "k"
    k = prior.condition(CENTRE, evaluate_exact(CENTRE, 1.1 * END_TIME), noise_std=1e-4).inputs["k"]
    assert abs(k.mean() - 1.1) < 1.96 * k.std() < 0.03


def use_first_basis_inside(basis, dt):
    return basis.project(gpfem.transfer_field(simulate_heat(BASIS, dt), BASIS, basis))


def flip_on_finer_meshes(basis, dt):
    return (1 if basis.N == BASIS.N else -1) * simulate_heat(basis, dt)


NOISE = np.random.default_rng(0)
BAD_SIMULATIONS = {
    "ignores its basis. Inside": lambda _, dt: simulate_heat(BASIS, dt),
    "ignores its basis: on a refined mesh": use_first_basis_inside,
    "failed on a refined basis.*transfer_field": lambda b, dt: simulate_heat(b, dt) * BASIS.ones(),
    "ignores its step dt": lambda basis, dt: simulate_heat(basis, 0.01),
    r"returned shape \(48,\)": lambda basis, dt: simulate_heat(basis, dt)[1:],
    r"returned shape \(3, 49\)": lambda basis, dt: simulate_history(basis, dt).T,
    "not repeatable": lambda basis, dt: simulate_heat(basis, dt) + 1e-4 * NOISE.random(basis.N),
    "different time.*same number of steps": lambda basis, dt: list_states(basis, dt, 3)[-1],
    "different time.*exactly double": lambda b, dt: list_states(b, dt, int(0.1049 / dt))[-1],
    "another branch": flip_on_finer_meshes,
    "does not converge as dt": lambda basis, dt: simulate_heat(basis, dt) * np.sin(1 / dt),
    "does not converge as the mesh": lambda basis, dt: simulate_heat(basis, dt) * np.log(basis.N),
    "NaN or infinite": lambda basis, dt: simulate_heat(basis, dt) * np.nan,
    "unstable with the given dt": lambda b, dt: simulate_heat(b, dt) * (1e9 if dt == 0.01 else 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", BAD_SIMULATIONS)
def test_refusal_names_its_cause_and_keeps_the_solution(cause):
    u = run_heat(BAD_SIMULATIONS[cause])
    assert isinstance(u, np.ndarray) and u.size >= 48
    with pytest.raises(gpfem.EstimationError, match=cause):
        _ = u.posterior


def test_one_column_for_each_step_is_refused():
    u = run_heat(lambda basis, dt: np.transpose(list_states(basis, dt, round(END_TIME / dt))))
    with pytest.raises(gpfem.EstimationError, match="one column for each output time"):
        _ = u.posterior[-1]


def test_step_fixed_inside_the_function_is_refused():
    def use_local(basis):
        count = 10
        dt = END_TIME / count
        return simulate_heat(basis, dt)

    def use_closure(basis):
        return simulate_heat(basis, time_step)

    def tie_to_mesh(basis):
        dt = END_TIME / round(basis.nelems**0.5 / 2**0.5)
        return simulate_heat(basis, dt)

    time_step = 0.01
    wrappers = partial(simulate_heat, dt=0.01), lambda basis: simulate_heat(basis, dt=0.01)
    for simulate_problem in use_local, use_closure, *wrappers:
        with pytest.raises(gpfem.EstimationError, match=r"fixed step.*steps="):
            _ = gpfem.run_simulation(simulate_problem, basis=BASIS).posterior
    assert_calibrated(gpfem.run_simulation(tie_to_mesh, basis=BASIS).posterior)


def test_exception_has_a_note_of_the_arguments():
    def simulate_problem(basis, dt):
        if basis is not BASIS:
            raise KeyError("material")
        return simulate_heat(basis, dt)

    with pytest.raises(KeyError, match=r"ElementTriP1 on 288 cells, dt=0\.01"):
        _ = run_heat(simulate_problem).posterior


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": {"dt": 0}}, "positive number"),
        ({"steps": 0.01}, "must be a dict"),
        ({"steps": {"mesh": 1}}, "another use"),
        ({"basis": BASIS.mesh}, "must be a skfem.Basis"),
        ({"warm_start": True}, "name a keyword"),
        ({"executor": 2}, "ProcessPoolExecutor"),
        ({"geometry": {"hole": abs}}, "no such boundary"),
    ],
)
def test_bad_argument_is_refused_before_the_run(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpfem.run_simulation(pytest.fail, **{"basis": BASIS} | options)
