"""Calibration and cost of the posterior of whole simulations.

Usage: python benchmarks/simulations.py [keywords, one of which a simulation's name must contain]
       python benchmarks/simulations.py --speed [cells along a side; 199 gives 40,000 unknowns]
"""

import sys
import time
import tracemalloc
from functools import partial

import numpy as np
import skfem
from baseline_solver import BASELINE, solve_baseline
from skfem.models import laplace, mass

import gpfem
from gpfem.testing.domains import create_square
from gpfem.testing.simulations import SIMULATION_CASES, meets_targets
from gpfem.testing.simulations_steady import solve_nonlinear_diffusion

END_TIME, STEP_COUNT = 0.1, 40


def report_calibration(keywords):
    print("| Simulation | DOFs | Steps | Field | Share of the step | Coverage | Effectivity | |")
    print("|---" * 8 + "|")
    failures = 0
    for case in SIMULATION_CASES:
        for setting in case.settings if any(word in case.name for word in keywords or [""]) else ():
            try:
                fields = case.score_setting(setting)
            except gpfem.EstimationError as refusal:
                print(f"| {case.name} | {setting} | | | | | | refused: {str(refusal)[:150]} |")
                failures += 1
                continue
            for index, (posterior, scores) in enumerate(fields):
                variances = {name: v.sum() for name, v in posterior.variance_split().items()}
                share = case.step and f"{variances[case.step[0]] / sum(variances.values()):.0%}"
                failures += not meets_targets(scores)
                print(
                    f"| {case.name} | {posterior.basis.N} | {setting.step_count or ''} | {index} | "
                    f"{share or ''} | {scores.coverage:.1%} | {scores.effectivity:.2f} | "
                    f"{'' if meets_targets(scores) else 'missed'} |",
                    flush=True,
                )
    print(f"\n{failures} rows miss a target.")
    return failures


def simulate_heat(basis, dt, solve):
    """Backward Euler, as a script would have it."""
    M = mass.assemble(basis)
    A, boundary = M + dt * laplace.assemble(basis), basis.get_dofs()
    u = np.prod(np.sin(np.pi * basis.doflocs), axis=0)
    for _ in range(round(END_TIME / dt)):
        u = solve(*skfem.condense(A, M @ u, D=boundary))
    return u


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def report_speed(size):
    basis, dt = skfem.Basis(create_square(size), skfem.ElementTriP1()), END_TIME / STEP_COUNT
    print(f"{BASELINE}\n{STEP_COUNT} steps on {basis.N:,} unknowns\n")
    swapped = partial(simulate_heat, solve=partial(gpfem.solve, basis=basis))
    simulate = partial(simulate_heat, solve=gpfem.solve)
    baseline = measure_seconds(lambda: simulate_heat(basis, dt, solve_baseline))
    times = {
        "skfem.solve": baseline,
        "gpfem.solve": measure_seconds(lambda: swapped(basis, dt)),
        # Another end time would not change the cost; another step keeps the cached factors out.
        "run_simulation and std()": measure_seconds(
            lambda: gpfem.run_simulation(
                simulate, basis=basis, steps={"dt": dt * (1 + 1e-9)}
            ).posterior.std()
        ),
    }
    print("| Heat loop | Seconds | Ratio |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds:.2f} | {seconds / baseline:.2f} |")
    peaks = [measure_peak_megabytes(partial(swapped, basis, dt / k)) for k in (1, 4)]
    print("\nPeak NumPy memory with 40 and 160 steps: {:.0f} and {:.0f} MB".format(*peaks))

    start = time.perf_counter()
    u = gpfem.run_simulation(solve_nonlinear_diffusion, basis=basis, warm_start="u0")
    solve, bars = time.perf_counter() - start, measure_seconds(lambda: u.posterior.std())
    print(
        f"Newton's method: {solve:.2f} s; its bars {bars:.2f} s, or {bars / solve:.2f} times that"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--speed"]:
        report_speed(int(sys.argv[2]) if sys.argv[2:] else 199)
    else:
        sys.exit(report_calibration(sys.argv[1:]) > 0)
