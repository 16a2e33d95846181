"""Do the intervals of peak stresses and reactions hold their reference values?

Usage: python benchmarks/stress.py [--quick] [--functionals] [words that a row must hold]
       python benchmarks/stress.py --speed

"Width" is the peak interval's half-width over the larger of the peak's actual error and the largest
estimated error of the stress in the cells that may hold the peak. --quick keeps to the first mesh.
--functionals scores tractions, boundary fluxes and point gradients instead.
"""

import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

import gpfem
from gpfem.testing.functionals import FUNCTIONAL_CASES
from gpfem.testing.scoring import solve_in_form
from gpfem.testing.stress import STRESS_CASES

FORMS = "function", "matrices"


def solve_system(system, basis, form):
    return solve_in_form(system, basis, form).posterior


def measure_row(case, basis, form):
    """The cells of a row, and whether both intervals hold."""
    posterior = solve_system(case.assemble_system, basis, form)
    peak, (name, component, force) = case.find_peak(posterior), case.reaction
    lower, upper = peak.interval()
    error = abs(peak.mean() - case.peak)
    width = (upper - lower) / 2 / max(error, peak.cell_errors.max())
    reaction = posterior.compute_reaction(name, component=component)
    z = abs(reaction.mean() - force) / reaction.std()
    holds = lower - case.peak_atol <= case.peak <= upper + case.peak_atol and z <= 1.96
    cells = f"{peak.mean():.5g} | {lower:.5g} to {upper:.5g} | {width:.2f} | "
    return cells + f"{reaction.mean():.8g} ± {1.96 * reaction.std():.2g} | {z:.2f}", holds


def print_calibration(words, is_quick):
    print("| Part | Order | DOFs | Call | Peak | 95% interval | Width | Reaction | z | |")
    print("|---" * 10 + "|")
    outcomes = []
    for case, order in product(STRESS_CASES, (1, 2)):
        for size, form in product(case.sizes[: 1 if is_quick else None], FORMS):
            if not all(word in f"{case.name} order={order} {form}" for word in words):
                continue
            basis = case.create_basis(size, order)
            try:
                cells, holds = measure_row(case, basis, form)
                outcomes.append("holds" if holds else "MISSED")
            except gpfem.EstimationError as refusal:
                cells = " | " * 4 + str(refusal)[:110]
                outcomes.append("refused")
            print(
                f"| {case.name} | {order} | {basis.N} | {form} | {cells} | {outcomes[-1]} |",
                flush=True,
            )
    print("\n" + ", ".join(f"{outcomes.count(name)} {name}" for name in sorted(set(outcomes))))
    return "MISSED" in outcomes


def print_functionals(words, is_quick):
    """Each cell has the error of one quantity, in its standard deviations, and that std."""
    print("| Part | Order | Degree | DOFs | Call | Quantities | |\n" + "|---" * 7 + "|")
    scores = []
    for case, degree in product(FUNCTIONAL_CASES, (1, 2)):
        sizes = case.sizes[: 1 if is_quick else None]
        for order, size, form in product(case.orders[:degree], sizes, FORMS):
            if not all(word in f"{case.name} order={order} P{degree} {form}" for word in words):
                continue
            basis = case.create_basis(size, order, degree)
            label = f"| {case.name} | {order} | {degree} | {basis.N} | {form}"
            try:
                posterior = solve_system(case.system, basis, form)
                results = {n: (*f(posterior), value) for n, (f, value) in case.quantities.items()}
            except gpfem.EstimationError as refusal:
                print(f"{label} | {refusal!s:.110} | refused |")
                continue
            z = [abs(mean - value) / std for mean, std, value in results.values()]
            cells = "; ".join(
                f"{n} {s:.2f} (± {r[1]:.2g})" for (n, r), s in zip(results.items(), z, strict=True)
            )
            outcome = "holds" if max(z) <= 1.96 else "MISSED"
            print(
                f"{label} | {cells} | {outcome} |",
                flush=True,
            )
            scores += z
    held = sum(z <= 1.96 for z in scores)
    print(
        f"\n{held} of {len(scores)} intervals hold; the median error is "
        f"{np.median(scores):.2f} std, and the largest {max(scores):.2f}"
    )
    return held < len(scores)


def print_speed():
    """Each call on a new posterior, so that each pays for the error estimate."""
    print(
        "| Part | DOFs | std(), s | find_maximum() | export with von Mises |\n" + "|---" * 5 + "|"
    )
    for case, size in (STRESS_CASES[3], 0.03), (STRESS_CASES[5], 0.12):
        basis, seconds = case.create_basis(size, 2), []
        arguments = case.assemble_system(basis)
        with tempfile.TemporaryDirectory() as directory:
            path, derived = Path(directory, "part.vtu"), {"von_mises": case.evaluate_quantity}
            for call in (
                lambda p: p.std(),
                lambda p, case=case: case.find_peak(p).interval(),
                lambda p, path=path, derived=derived: p.save(path, derived=derived),
            ):
                u, start = gpfem.solve(*arguments, basis=basis), time.perf_counter()
                call(u.posterior)
                seconds.append(time.perf_counter() - start)
        ratios = " | ".join(f"{s / seconds[0]:.2f}×" for s in seconds[1:])
        print(f"| {case.name} | {basis.N:,} | {seconds[0]:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    if "--speed" in sys.argv:
        print_speed()
    else:
        words = [word for word in sys.argv[1:] if not word.startswith("--")]
        print_rows = print_functionals if "--functionals" in sys.argv else print_calibration
        sys.exit(bool(print_rows(words, "--quick" in sys.argv)))
