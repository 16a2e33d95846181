"""Kernel priors: speed, accuracy of Fourier features, fitted kernels, and projections.

Usage: python benchmarks/kernels.py [speed] [features] [fitted] [projections] [every]

The default is speed and features. "fitted" takes each smooth problem on its coarser mesh, and
"every" makes that both meshes.
"""

import resource
import sys
import time

import numpy as np
import skfem
from baseline_solver import BASELINE, solve_baseline
from skfem.models import laplace, unit_load

import gpfem
from gpfem.testing.kernel_oracle import KernelOracle, build_matern_kernel
from gpfem.testing.scalar import SCALAR_PROBLEMS
from gpfem.testing.scoring import compute_scores

ROUGH = ("L-shape", "Slit", "Kellogg", "Motz", "Re-entrant", "Fichera", "orner", "Point", "ayers")
UNSUITED = ("Interior line", "Periodic", "Impedance", "Absorbing")  # a kink; no real kernel fits


def assemble_poisson(basis):
    return skfem.condense(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())


def create_square_basis(n):
    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2)
    return skfem.Basis(mesh, skfem.ElementTriP1())


def compute_posterior(basis, projection, nu=1.5):
    kernel = gpfem.Matern(nu, lengthscale=0.3, scale=1.0)
    return gpfem.solve(assemble_poisson, basis=basis, prior=kernel, projection=projection).posterior


def compute_oracle_std(basis, projection, x, n, nu=1.5):
    D = basis.get_dofs().all()
    oracle = KernelOracle(build_matern_kernel(nu, 0.3), basis, projection, D, x, n)
    free = np.delete(np.eye(basis.N), D, axis=0)
    return np.sqrt(abs(oracle.compute_posterior(free, free[:, 0] * 0, D * 0.0)[1].diagonal()))


def measure_seconds(run, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def report_speed():
    print(BASELINE, end="\n\n")
    print("| Case | Projection | gpfem, s | Baseline, s | Ratio | Target |\n" + "|---" * 6 + "|")
    rod = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 21)), skfem.ElementLineP1())
    x, plate = np.linspace(0, 1, 200)[None], create_square_basis(316)
    arguments = assemble_poisson(plate)
    oracle = measure_seconds(lambda: compute_oracle_std(rod, "l2", x, 48), 5)
    plain = measure_seconds(lambda: solve_baseline(*arguments), 3)
    for label, basis, points, repeats, baseline, target in (
        ("20 cells, 200 points; against the oracle", rod, x, 5, oracle, 1),
        (f"{plate.N:,} DOFs, all; against skfem.solve", plate, None, 1, plain, 20),
    ):
        for name in "l2", "galerkin", "nodal":
            elapsed = measure_seconds(
                lambda b=basis, p=points, n=name: compute_posterior(b, n).std(p), repeats
            )
            ratio = elapsed / baseline
            print(f"| {label} | {name} | {elapsed:.3f} | {baseline:.3f} | {ratio:.1f} | {target} |")
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB\n")


def report_feature_accuracy():
    """As many features as the largest meshes get, and the most, where the oracle can run."""
    print("| ν | Projection | Features | Error of std, rms | Largest |\n" + "|---" * 5 + "|")
    basis = create_square_basis(24)
    inner = basis.complement_dofs(basis.get_dofs())
    for nu in 1.5, 2.5:
        for name, n in ("l2", 4), ("galerkin", 6):
            exact = compute_oracle_std(basis, name, basis.doflocs[:, inner], n, nu)
            model = compute_posterior(basis, name, nu)._inference.model
            for count in 256, 4096:
                error = (
                    model.build_spectral_process(count).compute_variance(
                        model.field.build_rows(None)[inner]
                    )
                    ** 0.5
                )
                error = abs(error / exact - 1)
                rms = np.sqrt(np.mean(error**2))
                print(f"| {nu} | {name} | {count} | {rms:.1%} | {error.max():.1%} |", flush=True)


def report_fitted_kernels(every):
    print("| Problem | Element | DOFs | ν | Coverage | Effectivity | |\n" + "|---" * 7 + "|")
    for problem in SCALAR_PROBLEMS:
        if any(word in problem.name for word in ROUGH + UNSUITED):
            continue
        for size in problem.sizes[: None if every else 1]:
            basis = problem.create_basis(size)
            u = gpfem.solve(problem.assemble_system, basis=basis, prior=gpfem.Matern(2.5))
            result = compute_scores(u, problem.exact)
            met = result.coverage >= 0.9 and 0.8 <= result.effectivity <= 2.5
            print(
                f"| {problem.name} | {type(basis.elem).__name__[7:]} | {basis.N} | 2.5 | "
                f"{result.coverage:.1%} | {result.effectivity:.2f} | {'' if met else 'missed'} |",
                flush=True,
            )


def report_projections():
    """Under the default prior: coverage of the domain and of the vertices, and effectivity."""
    print("| Problem | galerkin | l2 | nodal |\n" + "|---" * 4 + "|")
    for name in "Sine", "Smooth k", "L-shape (NIST 2)", "Helmholtz, k = 12":
        problem = next(problem for problem in SCALAR_PROBLEMS if problem.name == name)
        basis, cells = problem.create_basis(problem.sizes[0]), []
        for projection in "galerkin", "l2", "nodal":
            result = compute_scores(
                gpfem.solve(problem.assemble_system, basis=basis, projection=projection),
                problem.exact,
            )
            cells.append(f"{result.coverage:.0%}, {result.vertices:.0%}, {result.effectivity:.2f}")
        print(f"| {name}, {basis.N} DOFs | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    keywords = sys.argv[1:] or ["speed", "features"]
    for name, report in dict(
        speed=report_speed, features=report_feature_accuracy, projections=report_projections
    ).items():
        if name in keywords:
            report()
    if "fitted" in keywords:
        report_fitted_kernels("every" in keywords)
