"""Calibration and cost of the posterior for mixed and other elements, field by field.

Usage: python benchmarks/general.py [keywords that a problem's name must contain]
       python benchmarks/general.py --speed
"""

import sys
import time

import numpy as np
import skfem
from baseline_solver import BASELINE, solve_baseline

import gpfem
from gpfem.fem.field import count_dofs
from gpfem.testing.elements import ELEMENT_CASES, SINE, create_tri_grid, define_poisson
from gpfem.testing.field_scoring import compute_field_scores, compute_gradient_scores, solve_case
from gpfem.testing.scoring import Scores

TIMED = {
    "Stokes, Vector(TriP2()) * TriP1()": 48,
    "Stokes, pinned, Vector(TriP2()), TriP1()": 48,
    "mixed Poisson, TriRT1() * TriP0()": 64,
    "interior penalty, DG(TriP1())": 58,
    "Maxwell, TriN1()": 80,
    "Maxwell, TetN1()": 10,
    "supported plate, TriMorley()": 70,
    "clamped plate, TriArgyris()": 16,
    "Poisson, TriCR()": 80,
    "enforce, QuadS2()": 80,
    "Nitsche, TriP1()": 140,
    "SUPG, TriP1()": 140,
}


def report_calibration(keywords):
    print("| Problem | DOFs | Field | " + " | ".join(Scores._fields) + " | gradient | missed |")
    print("|---" * 10 + "|")
    failures = 0
    for case in ELEMENT_CASES:
        for size in case.sizes if all(word in case.name for word in keywords) else ():
            try:
                count, fields = solve_case(case, size)
            except ValueError as refusal:
                print(f"| {case.name} |" + " |" * 8 + f" refused: {str(refusal)[:100]} |")
                failures += 1
                continue
            for field, pair in enumerate(fields):
                result, gradients = compute_field_scores(*pair), compute_gradient_scores(*pair)
                cells = "{:.1%} | {:.1%} | {:.2f} | {:.2f} | {:.2f}".format(*result)
                cells += " | {:.1%}, {:.2f}".format(*gradients) if gradients else " |"
                missed = ", ".join(result.list_missed_targets("function"))
                failures += bool(missed)
                print(f"| {case.name} | {count} | {field} | {cells} | {missed} |", flush=True)
    print(f"\n{failures} rows miss a target.")
    return failures


def report_speed():
    """Each family's cost over that of skfem.solve, beside P1 triangles of the same size."""

    def measure_ratios(system, basis):
        """Both sides assemble the problem once, so that is left out."""
        times = [time.perf_counter()]
        arguments = system(basis)
        times.append(time.perf_counter())
        solve_baseline(*arguments)
        times.append(time.perf_counter())
        gpfem.solve(system, basis=basis).posterior.std()
        assembly, plain, whole = np.diff([*times, time.perf_counter()])
        return plain, (whole - assembly) / plain, whole / (assembly + plain)

    print(BASELINE, end="\n\n")
    print("| Problem | DOFs | skfem.solve, s | ratio | of P1 | ratio with assembly | of P1 |")
    print("|---" * 7 + "|")
    linear = define_poisson(SINE)[0]
    for name, size in TIMED.items():
        case = next(case for case in ELEMENT_CASES if case.name == name)
        basis = case.create_basis(size)
        count = count_dofs(basis)
        plain, alone, whole = measure_ratios(case.define()[0], basis)
        _, a, b = measure_ratios(
            linear, skfem.Basis(create_tri_grid(round(count**0.5)), skfem.ElementTriP1())
        )
        cells = f"{plain:.2f} | {alone:.1f} | {alone / a:.1f} | {whole:.1f} | {whole / b:.1f}"
        print(f"| {name} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    sys.exit(
        report_speed() if sys.argv[1:] == ["--speed"] else bool(report_calibration(sys.argv[1:]))
    )
