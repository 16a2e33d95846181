"""The cost of the posterior, relative to `skfem.solve` on the same system.

Usage: python benchmarks/speed.py [keywords that a case's name must contain | --million]

Each figure comes from a fresh process that has already assembled the system. Small cases repeat,
and give their best time.
"""

import copy
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import perf_counter

import numpy as np
import skfem
from baseline_solver import BASELINE, solve_baseline
from skfem.helpers import grad
from skfem.models import laplace
from skfem.models.elasticity import linear_elasticity

import gpfem
from gpfem.linalg.cache import solver_cache
from gpfem.meshes.topology import ensure_topology
from gpfem.testing.domains import (
    create_cube,
    create_lprism,
    create_lshape,
    create_unstructured_square,
    perturb_vertices,
)

P1, P2, TET = skfem.ElementTriP1(), skfem.ElementTriP2(), skfem.ElementTetP1()
advection = skfem.BilinearForm(lambda u, v, _: 20 * grad(u)[0] * v)


def assemble_load(basis):
    is_vector = isinstance(basis.elem, skfem.ElementVector)

    @skfem.LinearForm
    def load_form(v, w):
        return np.sin(3 * w.x[0] + 1) * np.cos(2 * w.x[1]) * (v[0] + v[1] if is_vector else v)

    return load_form.assemble(basis)


def create_tet_mesh(n):
    return perturb_vertices(create_cube(n), 0.2 / n)


def shuffle_numbering(mesh):
    rng = np.random.default_rng(0)
    order = rng.permutation(mesh.nvertices)
    t = rng.permutation(np.argsort(order)[mesh.t], axis=1)
    return type(mesh)(np.ascontiguousarray(mesh.p[:, order]), np.ascontiguousarray(t))


CASES = {
    "2D P1, 100": (lambda: create_unstructured_square(9), P1, [laplace]),
    "2D P1, 10,000": (lambda: create_unstructured_square(99), P1, [laplace]),
    "2D P1, 250,000": (lambda: create_unstructured_square(499), P1, [laplace]),
    "2D P1, 1,000,000": (lambda: create_unstructured_square(999), P1, [laplace]),
    "2D P2, 250,000": (lambda: create_unstructured_square(250), P2, [laplace]),
    "3D P1, 40,000": (lambda: create_tet_mesh(33), TET, [laplace]),
    "3D elasticity, 40,000": (
        lambda: create_tet_mesh(23),
        skfem.ElementVector(TET),
        [linear_elasticity()],
    ),
    "Shuffled, 2D P1, 250,000": (
        lambda: shuffle_numbering(create_unstructured_square(499)),
        P1,
        [laplace],
    ),
    "Advection, 2D P1, 250,000": (
        lambda: create_unstructured_square(499),
        P1,
        [laplace, advection],
    ),
    "Corner, 2D P1, 250,000": (lambda: perturb_vertices(create_lshape(576), 7e-4), P1, [laplace]),
    "Edge, 3D P1, 40,000": (lambda: perturb_vertices(create_lprism(36), 0.01), TET, [laplace]),
}


def measure_case(name, what):
    """Seconds for each step of one run, and the process's peak memory."""
    mesh, element, forms = CASES[name]
    basis, calls = skfem.Basis(mesh(), element), []

    def assemble_system(basis):
        start = perf_counter()
        A = sum(form.assemble(basis) for form in forms)
        arguments = skfem.condense(A, assemble_load(basis), D=basis.get_dofs())
        calls.append(perf_counter() - start)
        return arguments

    def run_case():
        calls.clear()
        solver_cache.clear()  # so that each run pays for its factorisation
        new_basis = copy.copy(basis)  # and for its enriched space
        start = perf_counter()
        if what == "skfem":
            solve_baseline(*arguments)
            return [perf_counter() - start]
        if what == "again":
            solve_baseline(*assemble_system(skfem.Basis(basis.mesh, P2)))
            return [perf_counter() - start]
        u = gpfem.solve(*(arguments if what == "matrices" else [assemble_system]), basis=new_basis)
        solved = perf_counter()
        u.posterior.std()
        # The baseline leaves out the first assembly too. All further calls are gpfem's cost.
        times = [solved - start, perf_counter() - start - sum(calls[:1])]
        if what == "matrices" and name == "2D P1, 250,000":
            points, start = np.random.default_rng(0).random((2, 1_000_000)), perf_counter()
            u.posterior.std(points)
            times.append(perf_counter() - start)
        return times

    arguments = assemble_system(basis)
    times = np.min([run_case() for _ in range(7 if basis.N < 20_000 else 1)], axis=0)
    return *times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_in_subprocess(name, what):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure_case, name, what).result()


def measure_import_time():
    code = (
        "import skfem, time; t = time.perf_counter(); import gpfem; print(time.perf_counter() - t)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def report_million_unknowns():
    """A million unknowns in 3D, where `skfem.solve` would not fit. The exact solution is known."""
    basis = skfem.Basis(ensure_topology(create_tet_mesh(99)), TET)
    f = skfem.LinearForm(lambda v, w: 3 * np.pi**2 * np.sin(np.pi * w.x).prod(axis=0) * v)
    arguments = skfem.condense(laplace.assemble(basis), f.assemble(basis), D=basis.get_dofs())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"scikit-fem's assembly took {peak:.1f} GiB.")
    start = perf_counter()
    u = gpfem.solve(*arguments, basis=basis)
    print(f"Solved for {basis.N:,} unknowns in {perf_counter() - start:.0f} s.", flush=True)
    error = np.sin(np.pi * basis.doflocs).prod(axis=0) - u
    covered = np.mean(abs(error) <= 1.96 * u.posterior.std())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"With std(): {perf_counter() - start:.0f} s, {peak:.1f} GiB, {covered:.1%} covered.")


def main(keywords):
    print(BASELINE, end="\n\n")
    print("| Case | `skfem.solve` | `solve` | With `std()` | From a function | Peak memory |")
    print("|---" * 6 + "|")
    notes = [f"`import gpfem` adds {measure_import_time():.2f} s."]
    for name in CASES:
        if not all(word in name for word in keywords):
            continue
        base, memory = measure_in_subprocess(name, "skfem")
        solve, posterior_seconds, *points, peak = measure_in_subprocess(name, "matrices")
        times = solve, posterior_seconds, measure_in_subprocess(name, "function")[1]
        cells = [
            f"+{1e3 * (t - base):.1f} ms" if base < 2e-3 else f"{t / base:.2f}×" for t in times
        ]
        print(f"| {name} | {base:.2g} s | {' | '.join(cells)} | {peak / memory:.2f}× |", flush=True)
        if points:
            notes.append(f"{name}: `std` at a million points takes {points[0] / base:.2f}×.")
            again = measure_in_subprocess(name, "again")[0] / posterior_seconds
            notes.append(f"{name}: solving again at degree 2 takes {again:.1f}× as long.")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    report_million_unknowns() if "--million" in sys.argv else main(sys.argv[1:])
