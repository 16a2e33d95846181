"""Are the bands calibrated on curved parts, and what does the geometry error cost?

Usage: python benchmarks/geometry.py [--quick] [--cost] [keywords that a row must contain]

--quick keeps to each problem's coarse mesh. --cost times curved and straight problems instead.
The calibration needs Gmsh's Python package.
"""

import sys
import time
from functools import partial

import numpy as np
import skfem

import gpfem
from gpfem.testing import domains
from gpfem.testing.curved import CURVED_PROBLEMS, ELEMENT_PROBLEMS, build_diffusion
from gpfem.testing.curved_domains import generate_mesh
from gpfem.testing.equations import create_lagrange_element
from gpfem.testing.field_scoring import compute_field_scores
from gpfem.testing.scoring import CALL_FORMS, Scores, compute_scores, solve_in_form

REPEATS = 3  # the least of these times is reported


def score_lagrange(problem, size, form):
    basis = problem.create_basis(size)
    if form == "matrices" and basis.mesh.gdim() > basis.mesh.dim():
        return None  # refused, as documented
    return basis.N, compute_scores(solve_in_form(problem.system, basis, form), problem.exact)


def score_element(problem, size, _):
    basis = skfem.Basis(generate_mesh(problem.add_shape, size), problem.element)
    posterior = gpfem.solve(problem.system, basis=basis).posterior.split()[problem.part]
    return basis.N, compute_field_scores(posterior, problem.exact)


def print_calibration(keywords, quick):
    cases = [
        (f"{p.name}, degree {p.degree}", p, score_lagrange, CALL_FORMS) for p in CURVED_PROBLEMS
    ]
    cases += [(p.name, p, score_element, ("function",)) for p in ELEMENT_PROBLEMS]
    print("| Problem | Call | DOFs | " + " | ".join(Scores._fields) + " | missed |")
    print("|---" * 9 + "|")
    rows = {form: [] for form in CALL_FORMS}
    for name, problem, score, forms in cases:
        for size, form in ((s, f) for s in problem.sizes[: 1 if quick else 2] for f in forms):
            is_selected = all(word in f"{name} {form}" for word in keywords)
            if is_selected and (result := score(problem, size, form)):
                count, scores = result
                rows[form].append(scores)
                cells = "{:.1%} | {:.1%} | {:.2f} | {:.2f} | {:.2f}".format(*scores)
                missed = ", ".join(scores.list_missed_targets(form))
                print(f"| {name} | {form} | {count} | {cells} | {missed} |", flush=True)
    print(
        "\n| Call | Rows | Worst coverage | Effectivity | Median | On target |\n" + "|---" * 6 + "|"
    )
    failures = 0
    for form, scores in rows.items():
        if scores:
            coverage, _, effectivity, _, _ = np.transpose(scores)
            missed = sum(bool(s.list_missed_targets(form)) for s in scores)
            failures += missed
            print(
                f"| {form} | {len(scores)} | {coverage.min():.1%} | {effectivity.min():.2f}–"
                f"{effectivity.max():.2f} | {np.median(effectivity):.2f} | {len(scores) - missed} |"
            )
    return failures


def measure_seconds(system, create_mesh, degree, form, geometry):
    """To assemble, solve and compute `std`, on a new mesh each time."""
    times = []
    for _ in range(REPEATS):
        mesh = create_mesh()
        basis, start = skfem.Basis(mesh, create_lagrange_element(mesh, degree)), time.perf_counter()
        arguments = (system,) if form == "function" else system(basis)
        gpfem.solve(*arguments, basis=basis, geometry=geometry).posterior.std()
        times.append(time.perf_counter() - start)
    return min(times)


def print_cost(quick):
    straight_system = build_diffusion(lambda x: np.sin(np.pi * x).prod(axis=0))
    curved_system = build_diffusion(lambda x: np.cos(2 * x[0]) * np.exp(x[1]))
    print("| Dimension | Degree | Cells | Call | Straight, s | auto / mesh | Curved / straight |")
    print("|---" * 7 + "|")
    for dim, degree, level in (2, 1, 7), (2, 2, 6), (3, 1, 4), (3, 2, 3):
        create_curved = skfem.MeshTri.init_circle if dim == 2 else skfem.MeshTet.init_ball
        create_curved = partial(create_curved, 2 if quick else level)
        cells = create_curved().nelements
        side = round((cells / (2 if dim == 2 else 6)) ** (1 / dim))
        create_straight = partial(domains.create_square if dim == 2 else domains.create_cube, side)
        for form in CALL_FORMS:
            base, auto = (
                measure_seconds(straight_system, create_straight, degree, form, geometry)
                for geometry in ("mesh", "auto")
            )
            curved = measure_seconds(curved_system, create_curved, degree, form, "auto")
            cells_text = f"{base:.2f} | {auto / base:.2f} | {curved / auto:.2f}"
            print(f"| {dim} | {degree} | {cells:,} | {form} | {cells_text} |", flush=True)


if __name__ == "__main__":
    if "--cost" in sys.argv:
        print_cost("--quick" in sys.argv)
    else:
        words = [word for word in sys.argv[1:] if not word.startswith("--")]
        sys.exit(bool(print_calibration(words, "--quick" in sys.argv)))
