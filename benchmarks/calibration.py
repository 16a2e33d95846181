"""Are the credible intervals calibrated? Compare them with the exact error, in both call forms.

Usage: python benchmarks/calibration.py [--quick] [--baselines] [keywords that a row must contain]

--quick keeps to each problem's first mesh. --baselines adds the two older estimates.
"""

import sys
from collections import defaultdict
from functools import cache, partial

import numpy as np
from baselines import BASELINES

from gpfem.testing.catalog import PROBLEM_GROUPS
from gpfem.testing.scoring import (
    CALL_FORMS,
    CalibrationResult,
    Scores,
    compute_scores,
    score_problem,
)


def score_baseline(problem, basis, name, reference):
    u, posterior = BASELINES[name](problem.assemble_system, basis)
    result = compute_scores(u, reference(), posterior)
    return CalibrationResult(result, np.nan, result.list_missed_targets(name))


def format_summary(rows):
    """The worst coverage, the range of effectivity, and the rows on target."""
    kept = np.array([row.scores for row in rows if row.scores]).reshape(-1, 5)
    met = f"{sum(not row.missed for row in rows)}/{len(rows)}"
    met += f", {len(rows) - len(kept)} refused" * (len(kept) < len(rows))
    if not len(kept):
        return f" | | {met}"
    return f"{kept[:, 0].min():.1%} | {kept[:, 2].min():.2f}–{kept[:, 2].max():.2f} | {met}"


def main(keywords, quick, baselines):
    print(
        "| Problem | Element | DOFs | Call | "
        + " | ".join(Scores._fields)
        + " | derived | missed |"
    )
    print("|---" * 11 + "|")
    table = defaultdict(list)
    for group, problems in PROBLEM_GROUPS.items():
        for problem, size in ((p, size) for p in problems for size in p.sizes[: 1 if quick else 9]):
            basis, reference = (
                problem.create_basis(size),
                cache(partial(problem.compute_reference, size)),
            )
            element = type(getattr(basis.elem, "elem", basis.elem)).__name__[7:]
            simple = group == "Scalar" and element in ("LineP1", "TriP1") and basis.N < 400
            simple = (
                simple
                and not np.iscomplexobj(problem.exact(basis.doflocs[:, :1]))
                and basis.mesh.affine
            )
            for form in CALL_FORMS + tuple(BASELINES) * bool(baselines and simple):
                label = f"{problem.name} | {element} | {basis.N} | {form}"
                if all(word in f"{group} {label}" for word in keywords):
                    score = score_baseline if form in BASELINES else score_problem
                    row = score(problem, basis, form, reference)
                    table[group, element, form].append(row)
                    print(f"| {label} | {row} |", flush=True)

    print(
        "\n| Kind | Element | Call | Worst coverage | Effectivity | On target |\n"
        + "|---" * 6
        + "|"
    )
    for key in sorted(table, key=lambda key: (list(PROBLEM_GROUPS).index(key[0]), key[1])):
        print(f"| {' | '.join(key)} | {format_summary(table[key])} |")
    rows = [row for key, group_rows in table.items() if key[2] in CALL_FORMS for row in group_rows]
    failures = sum(bool(row.missed) for row in rows)
    print(f"\n{failures} of {len(rows)} rows miss a target.")
    return failures


if __name__ == "__main__":
    keywords = [word for word in sys.argv[1:] if not word.startswith("--")]
    sys.exit(bool(main(keywords, "--quick" in sys.argv, "--baselines" in sys.argv)))
