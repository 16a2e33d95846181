"""Time each call of a posterior, in both call forms, and its growth at ten times the unknowns.

Usage: python benchmarks/calls.py [keywords that a case's name must contain]

A clamped, loaded block, with irregular cells. The first row is solve and `std()`, with every call
of the user's function after the first. The calls share one posterior, in this order.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import skfem
from skfem.helpers import ddot, sym_grad
from skfem.models.elasticity import linear_elasticity
from speed import create_tet_mesh

import gpfem
from gpfem.linalg.cache import solver_cache
from gpfem.testing.domains import create_unstructured_square

CASES = {
    "2D P1": (create_unstructured_square, (70, 222), skfem.ElementTriP1()),
    "3D P2": (create_tet_mesh, (4, 9), skfem.ElementTetP2()),
}
weight_form = skfem.LinearForm(lambda v, _: -v[1])
energy_form = skfem.Functional(lambda w: ddot(sym_grad(w.u), sym_grad(w.u)))


def assemble_system(basis):
    A, b = linear_elasticity().assemble(basis), weight_form.assemble(basis)
    return skfem.condense(A, b, D=basis.get_dofs("left"))


def compute_strain_size(u, _):
    return np.sqrt(ddot(sym_grad(u), sym_grad(u)))


def list_calls(posterior, output_directory):
    rng, dim = np.random.default_rng(0), posterior.basis.mesh.dim()
    points, sensors = rng.uniform(0.1, 0.9, (dim, 10_000)), rng.uniform(0.1, 0.9, (dim, 10))
    strain, size = (posterior.derived(f) for f in (lambda u, _: sym_grad(u), compute_strain_size))
    return {
        "std(10,000 points)": lambda: posterior.std(points),
        "error()": posterior.error,
        "error('energy')": lambda: posterior.error("energy"),
        "cov(10 points)": lambda: posterior.cov(sensors),
        "sample(1000, 10 points)": lambda: posterior.sample(1000, sensors),
        "sample(10)": lambda: posterior.sample(10),
        "functional(volume)": lambda: posterior.functional(weight_form),
        "functional(boundary)": lambda: posterior.functional(
            lambda basis: weight_form.assemble(basis.boundary("right"))
        ),
        "functional(energy)": lambda: posterior.functional(energy_form),
        "compute_reaction": lambda: posterior.compute_reaction("left", component=1),
        "derived(linear).std()": strain.std,
        "derived(nonlinear).std()": size.std,
        "find_maximum": lambda: size.find_maximum("right"),
        "condition(10 sensors).std()": lambda: posterior.condition(
            sensors, posterior.mean(sensors), 1e-5
        ).std(),
        "save(.vtu)": lambda: posterior.save(output_directory / "u.vtu"),
        "save_report": lambda: posterior.save_report(output_directory / "u.html"),
        "corrected().std()": lambda: posterior.corrected().std(),
    }


def measure_seconds(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def measure_calls(basis, form):
    solver_cache.clear()
    start = perf_counter()
    arguments = assemble_system(basis)
    assembly, start = perf_counter() - start, perf_counter()
    u = gpfem.solve(*([assemble_system] if form == "function" else arguments), basis=basis)
    u.posterior.std()
    first = perf_counter() - start - assembly * (form == "function")
    with TemporaryDirectory() as directory:
        calls = list_calls(u.posterior, Path(directory))
        times = {name: measure_seconds(call) for name, call in calls.items()}
    return {"your assembly": assembly, "solve, std()": first} | times


def main(keywords):
    sides = {"left": lambda x: x[0] == 0, "right": lambda x: x[0] == 1}
    for name, (create_mesh, sizes, element) in CASES.items():
        for form in "matrices", "function":
            if not all(word in f"{name} {form}" for word in keywords):
                continue
            meshes = (create_mesh(size).with_boundaries(sides) for size in sizes)
            bases = [skfem.Basis(mesh, skfem.ElementVector(element)) for mesh in meshes]
            small, large = (measure_calls(basis, form) for basis in bases)
            print(f"\n| {name}, {form} | {bases[0].N:,} | {bases[1].N:,} | Growth |")
            print("|---" * 4 + "|")
            for call, seconds in small.items():
                growth = large[call] / seconds
                print(
                    f"| {call} | {seconds:.2f} s | {large[call]:.2f} s | {growth:.0f}× |",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:])
