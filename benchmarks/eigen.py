"""Calibration and cost of the error bars on eigenproblems.

python benchmarks/eigen.py [NAME ...]    scores the cases whose names contain a NAME
python benchmarks/eigen.py --speed       times ten modes at 250,000 unknowns
"""

import argparse
import time

import numpy as np
import skfem
from skfem.utils import solver_eigen_scipy

import gpfem
from gpfem.testing.domains import create_square
from gpfem.testing.eigen import EIGEN_CASES, build_system, score_mode, score_values
from gpfem.testing.scoring import CALL_FORMS


def print_calibration(names: list[str], forms: list[str]) -> None:
    print("Problem | DOFs | Form | max error/std | max std/error | Modes: coverage, effectivity")
    for name, case in EIGEN_CASES.items():
        if names and not any(part in name for part in names):
            continue
        for size in case.sizes:
            for form in forms:
                values, modes = case.solve(size, form)
                try:
                    row = "{:.2f} | {:.2f} | ".format(*score_values(values, case.values))
                    if case.modes:
                        ranks = sorted({0, 1, len(values) - 1})
                        order = np.argsort(values)
                        scores = np.array(
                            [score_mode(modes, order[i], case.modes(i)) for i in ranks]
                        )
                        coverage, effectivity = scores[:, 0].min(), scores[:, 2]
                        row += f"{coverage:.1%}, {effectivity.min():.2f}-{effectivity.max():.2f}"
                except gpfem.EstimationError as error:
                    row = f"refused: {str(error)[:120]}"
                print(f"{name} | {len(modes)} | {form} | {row}", flush=True)


def print_speed(size: int) -> None:
    basis = skfem.Basis(create_square(size), skfem.ElementTriP1())
    arguments, options = build_system()(basis), {"k": 10, "sigma": 0.0}
    start = time.perf_counter()
    skfem.solve(*arguments, solver=solver_eigen_scipy(**options))
    reference = time.perf_counter()
    values, _ = gpfem.solve(*arguments, basis=basis, **options)
    solved = time.perf_counter()
    values.posterior.std()
    end = time.perf_counter()
    print(
        f"{basis.N:,} DOFs: skfem.solve {reference - start:.2f} s; gpfem.solve "
        f"{solved - reference:.2f} s and intervals {end - solved:.2f} s, together "
        f"{(end - reference) / (reference - start):.2f} times skfem.solve"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--form", choices=CALL_FORMS, action="append")
    parser.add_argument("--speed", type=int, nargs="?", const=500, metavar="CELLS_PER_SIDE")
    parsed = parser.parse_args()
    if parsed.speed:
        print_speed(parsed.speed)
    else:
        print_calibration(parsed.names, parsed.form or CALL_FORMS)
