"""Is the corrected mean more accurate, and are its credible intervals calibrated?

Usage: python benchmarks/corrected.py [--fine] [keywords that a row's label must contain]

Each problem is solved on its coarser mesh, or with --fine on its finer one.
"""

import sys

from gpfem.testing.adaptivity import CorrectionScores, compute_correction_scores
from gpfem.testing.elastic import ELASTIC_PROBLEMS
from gpfem.testing.scalar import SCALAR_PROBLEMS
from gpfem.testing.scoring import CALL_FORMS


def main(keywords, fine):
    print(
        "| Problem | Element | DOFs | Call | "
        + " | ".join(CorrectionScores._fields)
        + " | missed |"
    )
    print("|---" * 8 + "|")
    rows = failures = 0
    for problem in SCALAR_PROBLEMS + ELASTIC_PROBLEMS:
        basis = problem.create_basis(problem.sizes[-1 if fine else 0])
        element = type(getattr(basis.elem, "elem", basis.elem)).__name__[7:]
        for form in CALL_FORMS:
            label = f"{problem.name} | {element} | {basis.N} | {form}"
            if not all(word in label for word in keywords):
                continue
            try:
                result = compute_correction_scores(problem, basis, form)
                cells, missed = (
                    "{:.1f} | {:.1%} | {:.2f}".format(*result),
                    result.list_missed_targets(problem),
                )
            except (ValueError, NotImplementedError) as refusal:
                cells, missed = " | " * 2, [f"refused: {str(refusal)[:100]}"]
            rows, failures = rows + 1, failures + bool(missed)
            print(f"| {label} | {cells} | {', '.join(missed)} |", flush=True)
    print(f"\n{failures} of {rows} rows miss a target.")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main([a for a in sys.argv[1:] if a != "--fine"], "--fine" in sys.argv)))
