"""Calibration and cost of the error bars on constrained, block and non-Lagrange systems.

python benchmarks/systems.py [NAME ...]    scores the cases whose names contain a NAME
python benchmarks/systems.py --elements    scores the cases of benchmarks/general.py from matrices
python benchmarks/systems.py --speed       times twenty load cases against one
"""

import argparse
import time
from functools import partial

import numpy as np
import skfem

import gpfem
from gpfem.testing.domains import create_square
from gpfem.testing.elements import ELEMENT_CASES
from gpfem.testing.scoring import CALL_FORMS, solve_in_form
from gpfem.testing.systems import SYSTEM_CASES, SystemCase, assemble_load_cases


def print_calibration(cases: dict[str, SystemCase], names: list[str], forms: list[str]) -> None:
    print("Problem | Form | Coverage | Effectivity | Error of the integral, in std")
    for name, case in cases.items():
        for form in forms if not names or any(part in name for part in names) else ():
            try:
                coverage, _, effectivity, _, integral = np.transpose(case.compute_scores(form))
                row = f"{coverage.min():.1%} | {effectivity.min():.2f}-{effectivity.max():.2f}"
                row += f" | {integral.max():.2f}"
            except gpfem.EstimationError as error:
                row = f"refused: {str(error).removeprefix('gpfem cannot recognise ')[:110]}"
            print(f"{name} | {form} | {row}", flush=True)


def list_element_cases() -> dict[str, SystemCase]:
    """Each on its coarsest mesh."""
    return {
        case.name: SystemCase(partial(case.create_basis, case.sizes[0]), *case.define())
        for case in ELEMENT_CASES
    }


def print_speed(size: int, forms: list[str]) -> None:
    for form in forms:
        seconds = []
        for count in 1, 20:
            # Another size, so that the second call does not reuse the first one's factorisation.
            basis = skfem.Basis(create_square(size + (count > 1)), skfem.ElementTriP1())
            system = partial(assemble_load_cases, count=count)
            start = time.perf_counter()
            posterior = solve_in_form(system, basis, form).posterior
            for column in posterior if count > 1 else [posterior]:
                column.std()
            seconds.append(time.perf_counter() - start)
        print(
            f"{basis.N:,} DOFs, {form}: one load {seconds[0]:.2f} s, twenty {seconds[1]:.2f} s, "
            f"ratio {seconds[1] / seconds[0]:.1f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--form", choices=CALL_FORMS, action="append")
    parser.add_argument("--elements", action="store_true")
    parser.add_argument("--speed", type=int, nargs="?", const=250, metavar="CELLS_PER_SIDE")
    parsed = parser.parse_args()
    if parsed.speed:
        print_speed(parsed.speed, parsed.form or CALL_FORMS)
    elif parsed.elements:
        print_calibration(list_element_cases(), parsed.names, ["matrices"])
    else:
        print_calibration(SYSTEM_CASES, parsed.names, parsed.form or CALL_FORMS)
