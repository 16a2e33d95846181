"""Sensors and an uncertain source: Are the credible intervals calibrated, and what do they cost?

Usage: python benchmarks/sensors.py [coverage | speed [cells a side, default 500]]
"""

import resource
import sys
import time

import numpy as np
import skfem
from baseline_solver import BASELINE, solve_baseline
from skfem.models import laplace, mass, unit_load

import gpfem
from gpfem.inputs import Source
from gpfem.inputs.kernel_root import build_kernel_root
from gpfem.linalg.solvers import create_solver
from gpfem.testing.sensors import compute_sensor_coverage, create_square_basis


def report_speed(cells=500, sensors=100, noise=1e-4, samples=400):
    """Time `std` at all DOFs against `skfem.solve`, and against Monte Carlo."""
    rng, kernel = np.random.default_rng(0), gpfem.Matern(1.5, lengthscale=0.2, scale=1.0)
    basis, where = create_square_basis(cells), rng.uniform(0.02, 0.98, (2, sensors))
    system = skfem.condense(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())
    start = time.perf_counter()
    plain = solve_baseline(*system)
    baseline = time.perf_counter() - start
    observations = basis.probes(where) @ (1.2 * plain) + noise * rng.normal(size=sensors)

    start = time.perf_counter()
    u = gpfem.solve(*system, basis=basis, inputs={"f": Source(kernel)})
    posterior = u.posterior.condition(where, observations, noise)
    std = posterior.std()
    elapsed = time.perf_counter() - start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(BASELINE, end="\n\n")
    print(f"{basis.N:,} unknowns, {sensors} sensors; skfem.solve takes {baseline:.1f} s")
    print(f"gpfem: {elapsed:.1f} s, {elapsed / baseline:.1f} times (target 5); {memory:.1f} GB (4)")

    # Both are compared at some DOFs against the exact covariance, which takes two solves a DOF.
    check = rng.choice(system[3], 24, replace=False)
    exact = np.sqrt(posterior.cov(basis.doflocs[:, check]).diagonal())
    accuracy = np.sqrt(np.mean((std[check] / exact - 1) ** 2))
    del u, posterior

    start = time.perf_counter()
    A, _, _, free = system
    factor, L = create_solver(A, 2), build_kernel_root(kernel, basis.doflocs)
    M, H = mass.assemble(basis)[free], basis.probes(where).tocsr()[:, free]
    setup, start = time.perf_counter() - start, time.perf_counter()
    batches = (rng.normal(size=(L.shape[1], 50)) for _ in range(samples // 50))
    draws = np.hstack([factor.solve(M @ (L @ xi)) for xi in batches])
    conditioning = H @ draws + noise * rng.normal(size=(sensors, samples))
    Q = np.linalg.qr(conditioning.T)[
        0
    ]  # what a regression on the observations leaves is the posterior
    squares = np.einsum("ij,ij->i", draws, draws) - ((draws @ Q) ** 2).sum(axis=1)
    estimate = np.sqrt(squares / (samples - sensors))[np.searchsorted(free, check)]
    each, error = (
        (time.perf_counter() - start) / samples,
        np.sqrt(np.mean((estimate / exact - 1) ** 2)),
    )
    needed = sensors + (samples - sensors) * (error / accuracy) ** 2
    print(
        f"Relative error of std: gpfem {accuracy:.2%}; Monte Carlo, {samples} samples, {error:.2%}"
    )
    print(
        f"By the square-root law Monte Carlo needs {needed:,.0f} samples to match, which is "
        f"{(setup + each * needed) / elapsed:.0f} times gpfem's time (target 10)"
    )


if __name__ == "__main__":
    if "coverage" not in sys.argv:
        report_speed(*map(int, sys.argv[2:]))
    if "speed" not in sys.argv:
        for name, fraction in compute_sensor_coverage().items():
            print(f"95% intervals cover {name}: {fraction:.1%}")
