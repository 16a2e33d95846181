"""Shared by study and adapt: checks of their arguments, the solution's norm, and progress."""

from numbers import Real

import numpy as np

from ..fem.types import SystemFunction
from ..gp.checks import get_interval_quantile
from ..linalg.precision import TINY
from ..posterior import Posterior, get_estimate
from ..problems.form import assemble_without_constraints

Z95 = get_interval_quantile(0.95)


def validate_tolerances(atol: float | None, rtol: float | None) -> tuple[float, float]:
    """Both as numbers, with zero for one that is left out."""
    given = [tolerance for tolerance in (atol, rtol) if tolerance is not None]
    if not all(isinstance(t, Real) and 0 <= float(t) < np.inf for t in given) or not any(given):
        raise ValueError(f"Give a positive atol= or rtol=, not atol={atol!r} and rtol={rtol!r}.")
    return float(atol or 0), float(rtol or 0)


def compute_solution_norm(system: SystemFunction, posterior: Posterior, norm: str) -> float:
    """The norm of the finite-element solution."""
    estimate = get_estimate(posterior)
    field, u = estimate.field, estimate.prolonged_solution[:, None]
    if norm != "energy" or estimate.operator is None:
        return float(np.sqrt(field.compute_squared_norms(u, norm != "L2").sum()))
    solved = estimate.operator.problem.system
    if solved.x.any():
        solved = assemble_without_constraints(system, posterior.basis) or solved
    if not solved.x.any():
        unknowns = solved.constraints.reduce_vector(posterior.mean())
        return float(np.sqrt(abs(np.vdot(unknowns, solved.A @ unknowns))))
    # No matrix has the Dirichlet rows, so weight ∫|∇u|² by each cell's stiffness.
    probe = estimate.modes.estimate[:, None]
    energies = estimate.operator.compute_energies(probe, probe[:, :0])
    stiffness = energies / np.maximum(field.compute_squared_norms(probe, True), TINY)
    return float(np.sqrt(stiffness @ field.compute_squared_norms(u, True)))
