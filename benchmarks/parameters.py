"""Uncertain parameters: are forward bands and calibrations true, and what do they cost?

Usage: python benchmarks/parameters.py [forward] [coverage] [mcmc] [speed]
"""

import sys
import time

import numpy as np
import skfem
from scipy.linalg import orth
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import splu
from skfem.helpers import dot, grad
from skfem.models import unit_load

import gpfem
from gpfem.inputs import Parameter
from gpfem.linalg.cache import solver_cache
from gpfem.testing.parameters import assemble_fin, create_square_basis, evaluate_fin

SENSORS = np.random.default_rng(0).uniform(0.1, 0.9, (2, 12))
PRIOR = Parameter(mean=2, std=0.4, positive=True)
NOISE_STD = 1e-4  # of the readings in the speed benchmark
MIN_MCMC_ERROR = 0.02  # in std; the reference chains cannot resolve a smaller error


def get_log_moments(parameter):
    mean, std = (v() if callable(v) else v for v in (parameter.mean, parameter.std))
    variance = np.log1p((std / mean) ** 2)
    return np.log(mean) - variance / 2, np.sqrt(variance)


def print_forward():
    """Against Monte Carlo on the exact solution."""
    rng = np.random.default_rng(1)
    for variation in (0.05, 0.15, 0.3):
        means = {"k": 1.0, "c": 10.0, "q": 1.0}
        inputs = {
            name: Parameter(mean=m, std=variation * m, positive=True) for name, m in means.items()
        }
        draws = {name: rng.lognormal(*get_log_moments(p), 20_000) for name, p in inputs.items()}
        u = gpfem.solve(assemble_fin, basis=create_square_basis(16), inputs=inputs)
        (lower, upper), exact = u.posterior.interval(0.95, SENSORS), evaluate_fin(SENSORS, **draws)
        print(f"Variation {variation:.0%}: covers {np.mean((lower < exact) & (exact < upper)):.1%}")


def print_coverage(count=200):
    """The noise is a tenth of the mesh error. Without that error, u_h = u_h(k = 1) / k."""
    rng, basis = np.random.default_rng(2), create_square_basis(8)
    unit = basis.probes(SENSORS) @ skfem.solve(*assemble_fin(basis))
    noise_std = np.sqrt(np.mean((unit - evaluate_fin(SENSORS)) ** 2)) / PRIOR.mean / 10
    prior = gpfem.solve(assemble_fin, basis=basis, inputs={"k": PRIOR}).posterior
    (mu, sigma), hits = get_log_moments(PRIOR), np.zeros(2)
    for k in rng.lognormal(mu, sigma, count):
        y = evaluate_fin(SENSORS, k) + rng.normal(0, noise_std, len(unit))
        lower, upper = prior.condition(SENSORS, y, noise_std).inputs["k"].interval(0.95)
        mode = minimize_scalar(
            lambda t, y=y: (
                np.sum((y - unit / np.exp(t)) ** 2) / noise_std**2 + ((t - mu) / sigma) ** 2
            )
        ).x
        precision = np.sum((unit / np.exp(mode) / noise_std) ** 2) + sigma**-2
        hits += lower < k < upper, abs(np.log(k) - mode) < 1.96 / np.sqrt(precision)
    print("Holds k: {:.1%} with the mesh error, {:.1%} without".format(*hits / count))


def print_mcmc(length=200_000):
    """Random-walk Metropolis on the exact solution, for two correlated parameters."""
    rng, inputs = (
        np.random.default_rng(3),
        {"k": PRIOR, "q": Parameter(mean=1, std=0.1, positive=True)},
    )
    y = evaluate_fin(SENSORS, k=1.6, q=1.1) + rng.normal(0, 0.03, SENSORS.shape[1])
    mu, sigma = np.transpose([get_log_moments(p) for p in inputs.values()])

    def compute_energy(t):
        misfit = (y - evaluate_fin(SENSORS, k=np.exp(t[0]), q=np.exp(t[1]))) / 0.03
        return (misfit @ misfit + np.sum(((t - mu) / sigma) ** 2)) / 2

    chain, t, energy = np.empty((length, 2)), mu, compute_energy(mu)
    for index in range(length):
        proposal = t + 0.05 * rng.normal(size=2)
        if (proposed := compute_energy(proposal)) < energy + rng.exponential():
            t, energy = proposal, proposed
        chain[index] = np.exp(t)
    prior = gpfem.solve(assemble_fin, basis=create_square_basis(48), inputs=inputs).posterior
    results = prior.condition(SENSORS, y, 0.03).inputs
    for name, draws in zip(inputs, chain[1000:].T, strict=True):
        print(
            f"{name}: {results[name].mean():.4f} ± {results[name].std():.4f}; "
            f"MCMC {draws.mean():.4f} ± {draws.std():.4f}"
        )


def build_reduced_model(assemble_system, basis, probes, center):
    """The readings for many sets of conductivities, exact to fourth order around the `center`.

    It lets the reference chains run without a large solve in each step.
    """
    A, b, _, free = assemble_system(basis, *center)
    parts = [assemble_system(basis, *unit)[0] for unit in np.eye(len(center))]
    solve = splu(A.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve
    blocks = [solve(b[:, None])]
    for _ in range(2):
        blocks.append(solve(np.hstack([part @ blocks[-1] for part in parts])))
    V = orth(np.hstack(blocks), 1e-10)
    matrices, load, rows = (
        np.array([V.T @ (part @ V) for part in parts]),
        b @ V,
        probes.tocsr()[:, free] @ V,
    )
    return lambda k: np.linalg.solve(np.tensordot(k, matrices, 1), load) @ rows.T


def run_chains(predict, readings, prior, start, stds, count=200, length=1500):
    """Random-walk Metropolis on the logarithms, after tuning: (length, count, parameters)."""
    rng, (mu, sigma) = np.random.default_rng(5), get_log_moments(prior)

    def compute_energies(t):
        misfits = (readings - predict(np.exp(t))) / NOISE_STD
        return (np.sum(misfits**2, axis=1) + np.sum(((t - mu) / sigma) ** 2, axis=1)) / 2

    t, root = np.tile(start, (count, 1)), np.diag(stds) / 4
    energies = compute_energies(t)
    for steps in (length // 10, length // 10, length):  # two rounds tune the proposal
        chains = np.empty((steps, *t.shape))
        for state in chains:
            proposals = t + rng.normal(size=t.shape) @ root.T
            proposed = compute_energies(proposals)
            is_accepted = proposed < energies + rng.exponential(size=count)
            t[is_accepted], energies[is_accepted] = proposals[is_accepted], proposed[is_accepted]
            state[:] = t
        root = 2.38 * np.linalg.cholesky(
            np.cov(t.T) / len(start)
        )  # Gelman, Roberts and Gilks, 1996
    return chains


def print_speed(n=500):
    """Five strips of unknown conductivity. Time in the user's function is not counted."""
    basis, names, assembly_seconds = create_square_basis(n), "abcde", [0.0]
    form = skfem.BilinearForm(lambda u, v, w: w.k * dot(grad(u), grad(v)))

    def assemble_system(basis, a=1.0, b=1.0, c=1.0, d=1.0, e=1.0):
        start, centres = time.perf_counter(), basis.mesh.p[0, basis.mesh.t].mean(axis=0)
        k = np.array([a, b, c, d, e])[(5 * centres).astype(int), None]
        system = skfem.condense(
            form.assemble(basis, k=k), unit_load.assemble(basis), D=basis.get_dofs()
        )
        assembly_seconds[0] += time.perf_counter() - start
        return system

    def measure_seconds(call):
        assembly_seconds[0], start = 0.0, time.perf_counter()
        result = call()
        return time.perf_counter() - start - assembly_seconds[0], result

    def solve_with_bars(inputs):
        posterior = gpfem.solve(assemble_system, basis=basis, inputs=inputs).posterior
        posterior.std()
        return posterior

    solve_with_bars(None)  # so that neither time includes imports
    solver_cache.clear()
    plain, _ = measure_seconds(lambda: solve_with_bars(None))
    inputs = {name: Parameter(mean=1, std=0.1, positive=True) for name in names}
    forward, prior = measure_seconds(lambda: solve_with_bars(inputs))
    one_solve, u = measure_seconds(lambda: gpfem.solve(*assemble_system(basis, 1.1, 0.9, 1.05)))
    probes = basis.probes(SENSORS)
    readings = probes @ u + np.random.default_rng(4).normal(0, NOISE_STD, SENSORS.shape[1])
    inverse, results = measure_seconds(lambda: prior.condition(SENSORS, readings, NOISE_STD).inputs)
    print(
        f"{basis.N:,} DOFs: solution and bars {plain:.1f} s, with five parameters {forward:.1f} s, "
        f"or {forward / plain:.2f} times as long"
    )

    means, stds = np.transpose([get_log_moments(results[name]) for name in names])
    chains = run_chains(
        build_reduced_model(assemble_system, basis, probes, np.exp(means)),
        readings,
        inputs["a"],
        means,
        stds,
    )
    reference, spread = chains.mean(axis=(0, 1)), chains.std(axis=(0, 1))
    # A chain of n steps has a squared error of (its autocorrelation time) / n, in variances.
    autocorrelation_time = len(chains) * np.mean(chains.mean(axis=0).var(axis=0) / spread**2)
    error = np.sqrt(np.mean(((means - reference) / spread) ** 2))
    steps = autocorrelation_time / max(error, MIN_MCMC_ERROR) ** 2
    print(
        f"Calibration {inverse:.1f} s, or {inverse / one_solve:.0f} solves; its means are off by "
        f"{error:.3f} std, and its stds by up to {abs(stds / spread - 1).max():.1%}\n"
        f"Tuned Metropolis needs {steps:,.0f} solves for that accuracy: "
        f"{steps * one_solve / inverse:,.0f} times as long"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("forward", "coverage", "mcmc", "speed"):
        globals()[f"print_{name}"]()
