"""The baseline of every timing. scikit-fem's default solver depends on the installed packages."""

import skfem

BASELINE = "Baseline: skfem.solve with solver=skfem.solver_direct_scipy(), which is SuperLU."


def solve_baseline(*arguments):
    return skfem.solve(*arguments, solver=skfem.solver_direct_scipy())
