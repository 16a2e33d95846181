"""Intervals against the GCI, and `adapt` against its tolerance, theory and the usual methods.

Usage: python benchmarks/studies.py [gci] [tolerances] [rates] [unknowns] [speed]

`speed` solves for a million unknowns with SuperLU, and needs 5 GB.
"""

import sys
import time

import numpy as np
import skfem
from baseline_solver import BASELINE, solve_baseline
from skfem.helpers import dot, grad

import gpfem
from gpfem.studies.indicators import mark_dorfler
from gpfem.testing.adaptivity import (
    LSHAPE_ENERGY_NORM,
    assemble_lshape,
    compare_intervals,
    measure_adapted_error,
    measure_convergence_rate,
)
from gpfem.testing.catalog import find_problem
from gpfem.testing.domains import create_lshape
from gpfem.testing.exact_error import compute_exact_error

# Name, degree, and the coarsest of three meshes, each with half the cell size of the one before.
FAMILIES = [
    ("Rod, smooth k", 1, 8),
    ("Rod, advection", 1, 8),
    ("Sine", 1, 4),
    ("Sine, unstructured", 1, 6),
    ("Neumann", 1, 6),
    ("Robin", 1, 6),
    ("Layers 1:100", 1, 6),
    ("Anisotropic", 1, 6),
    ("Rotating flow", 1, 8),
    ("Helmholtz", 1, 16),
    ("Boundary layer", 1, 12),
    ("Wave front", 1, 12),
    ("L-shape", 1, 8),
    ("Slit (NIST 2)", 1, 8),
    ("Motz", 1, 4),
    ("Kellogg 0.25", 1, 8),
    ("Quadrilaterals", 1, 6),
    ("Elastic, tractions", 1, 6),
    ("Kirsch plate", 1, 6),
    ("Smooth k", 2, 4),
    ("L-shape", 2, 4),
    ("Smooth k, advection", 1, 2),
]

# Name, degree, first mesh, and tolerances in L2, in energy and in the functional.
TOLERANCES = [
    ("Rod", 1, 4, 1e-5, 1e-2, 1e-5),
    ("Rod, quadratic, layers", 2, 4, 1e-7, 1e-4, 1e-9),
    ("Sine", 1, 4, 5e-4, 5e-2, 5e-4),
    ("Sine", 2, 2, 2e-5, 3e-3, 2e-6),
    ("Layers 1:100", 1, 4, 2e-4, 2e-2, 2e-4),
    ("Peak", 1, 4, 3e-4, 1e-1, 1e-4),
    ("Boundary layer", 1, 4, 5e-3, None, 2e-3),
    ("Helmholtz", 2, 4, 2e-3, None, 1e-4),
    ("L-shape", 1, 2, 2e-4, 2e-2, 2e-4),
    ("L-shape", 2, 2, 2e-5, 2e-3, 1e-5),
    ("Motz", 1, 2, 1e-1, 5, 1e-1),
    ("Kellogg 0.25", 1, 2, 5e-4, 5e-2, 2e-4),
    ("Kellogg 0.1", 1, 2, 3e-3, 1.5e-1, 5e-3),
    ("Elastic, clamped", 1, 4, 5e-4, 5e-2, 2e-4),
    ("Kirsch plate", 1, 4, 2e-2, 2e-1, 2e-2),
    ("Slit, mode 1", 1, 2, 3e-3, 1e-1, 2e-3),
    ("Fichera", 1, 2, 1.5e-2, 2e-1, 4e-2),
    ("Elastic solid", 1, 2, 2e-2, 3e-1, 1e-2),
]

# Name, degree and the energy error to reach.
RATES = [
    ("L-shape", 1, 1e-2),
    ("L-shape", 2, 5e-4),
    ("Motz", 1, 5),
    ("Kellogg 0.25", 1, 4e-2),
    ("Kellogg 0.1", 1, 8e-2),
    ("Fichera", 1, 1.4e-1),
]


def print_header(*headings):
    print(f"\n| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")


def print_row(*cells):
    print(f"| {' | '.join(f'{c:.3g}' if isinstance(c, float) else str(c) for c in cells)} |")
    sys.stdout.flush()


def report_gci():
    print_header(
        "Problem", "Degree", "Error", "Interval ±", "GCI ±", "Corrected error", "Corrected ±"
    )
    results = []
    for name, degree, n in FAMILIES:
        results.append(compare_intervals(name, degree, n))
        print_row(name, degree, *results[-1][0], results[-1][1][1], *results[-1][2])
    errors, halves = np.array(results).T
    covered, given = (errors <= halves).sum(axis=1), np.isfinite(halves[1])
    narrower = np.median(halves[1, given] / halves[2, given])
    print(
        f"\nOf {len(results)}, the interval covers {covered[0]}, the corrected one {covered[2]}, "
        f"and the GCI {covered[1]}; there is a GCI for {given.sum()}. At the median the corrected "
        f"interval is {narrower:.0f} times narrower than the GCI."
    )
    return covered[0] >= covered[1] and narrower >= 2


def report_tolerances():
    print_header("True error / tolerance (unknowns)", "Degree", "L2", "Energy", "Functional")
    ratios = []
    for name, degree, n, *atols in TOLERANCES:
        cells = []
        for norm, atol in zip(("L2", "energy", "moment"), atols, strict=True):
            if atol:
                dofs, ratio = measure_adapted_error(name, degree, n, norm, atol)
                ratios.append(ratio)
            cells.append(f"{ratio:.2f} ({dofs:,})" if atol else "")
        print_row(name, degree, *cells)
    inside = sum(0.3 <= ratio <= 1 for ratio in ratios)
    print(f"\n{inside} of {len(ratios)} end between 0.3 and 1; the largest is {max(ratios):.2f}.")
    return inside == len(ratios)


def report_rates():
    print_header("Problem", "Degree", "Unknowns", "Rate in N", "Optimal")
    met = True
    for name, degree, atol in RATES:
        dofs, gradient = measure_convergence_rate(name, degree, atol)
        optimal = degree / find_problem(name, degree).mesh(2).dim()
        print_row(name, degree, f"{dofs:,}", gradient, optimal)
        met &= gradient > 0.9 * optimal
    return met


def compute_residual_indicators(basis, u):
    """The squares of h^(1/2) times the jumps of ∂u/∂n, half to each cell; P1 has no other term."""
    mesh = basis.mesh
    sides = [skfem.InteriorFacetBasis(mesh, basis.elem, side=side) for side in (0, 1)]
    jumps = skfem.Functional(lambda w: w.h * dot(grad(w.a) - grad(w.b), w.n) ** 2).elemental(
        sides[0], a=sides[0].interpolate(u), b=sides[1].interpolate(u)
    )
    return np.bincount(sides[0].find, jumps / 2, mesh.nfacets)[mesh.t2f].sum(axis=0)


def refine_by_residual(rtol):
    """Unknowns, true and estimated relative errors, until the true one is below `rtol`."""
    basis, steps = skfem.Basis(create_lshape(2), skfem.ElementTriP1()), []
    while True:
        u = solve_baseline(*assemble_lshape(basis))
        squares, error = (
            compute_residual_indicators(basis, u),
            compute_exact_error(find_problem("L-shape"), basis, u, "energy"),
        )
        steps.append(
            (basis.N, error / LSHAPE_ENERGY_NORM, np.sqrt(squares.sum()) / LSHAPE_ENERGY_NORM)
        )
        if error <= rtol * LSHAPE_ENERGY_NORM:
            return steps
        basis = skfem.Basis(basis.mesh.refined(mark_dorfler(squares, 0.5)), basis.elem)


def adapt_lshape(rtol):
    basis = skfem.Basis(create_lshape(2), skfem.ElementTriP1())
    return gpfem.adapt(assemble_lshape, basis, rtol=rtol, norm="energy", progress=False)


def report_unknowns(rtol=0.005):
    """The residual estimator is stopped by the exact error, which its user does not have."""
    print_header(
        f"L-shape to {rtol:.1%}", "Unknowns", "True error, %", "Estimate, %", "Error × √unknowns"
    )
    u = adapt_lshape(rtol)
    error = (
        compute_exact_error(find_problem("L-shape"), u.posterior.basis, u, "energy")
        / LSHAPE_ENERGY_NORM
    )
    gpfem_result, baseline_result = (
        (len(u), error, u.posterior.error("energy") / LSHAPE_ENERGY_NORM),
        refine_by_residual(rtol)[-1],
    )
    for name, (dofs, true, estimate) in (
        ("adapt", gpfem_result),
        ("Residual estimator", baseline_result),
    ):
        print_row(name, f"{dofs:,}", 100 * true, 100 * estimate, true * dofs**0.5)
    return error <= rtol and gpfem_result[0] <= baseline_result[0]


def report_speed(rtol=0.005):
    """The uniform mesh is the coarsest that meets rtol, and only its own solve is timed."""
    start = time.perf_counter()
    u = adapt_lshape(rtol)
    adapt_seconds = time.perf_counter() - start
    coarse = skfem.Basis(create_lshape(256), skfem.ElementTriP1())
    error = (
        compute_exact_error(
            find_problem("L-shape"), coarse, solve_baseline(*assemble_lshape(coarse)), "energy"
        )
        / LSHAPE_ENERGY_NORM
    )
    mesh = create_lshape(2 * round(128 * (error / rtol) ** 1.5))  # the error falls as h^(2/3)
    start = time.perf_counter()
    uniform = solve_baseline(*assemble_lshape(skfem.Basis(mesh, skfem.ElementTriP1())))
    uniform_seconds = time.perf_counter() - start
    print(BASELINE, end="\n\n")
    print_header(f"L-shape to {rtol:.1%}", "Unknowns", "Seconds", "Times adapt's")
    print_row("adapt", f"{len(u):,}", adapt_seconds, 1)
    print_row(
        "Uniform, skfem.solve",
        f"{len(uniform):,}",
        uniform_seconds,
        uniform_seconds / adapt_seconds,
    )
    return uniform_seconds >= 10 * adapt_seconds


if __name__ == "__main__":
    sections = dict(
        gci=report_gci,
        tolerances=report_tolerances,
        rates=report_rates,
        unknowns=report_unknowns,
        speed=report_speed,
    )
    missed = [name for name in sys.argv[1:] or sections if not sections[name]()]
    print(f"\nMissed: {', '.join(missed) or 'nothing'}.")
    sys.exit(bool(missed))
