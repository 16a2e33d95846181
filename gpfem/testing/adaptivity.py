"""The accuracy of `adapt`, `study` and `Posterior.corrected`, against exact solutions."""

from typing import NamedTuple

import numpy as np
import skfem
from skfem.models import laplace

import gpfem

from ..solve import Solution
from .catalog import find_problem
from .equations import ScalarProblem
from .exact_error import build_graded_basis, compute_exact_error, compute_exact_moment, moment_form
from .scalar import build_corner_solution
from .scoring import solve_in_form

LSHAPE_ENERGY_NORM = (
    1.355074  # |u|₁ on the L-shape: the square root of 2 ∫ sec(θ)^(4/3) dθ from 0 to π/4
)

# Any of these in a problem's name means that its solution is not smooth.
SINGULAR_KEYWORDS = (
    "L-shape",
    "Slit",
    "orner",
    "Kellogg",
    "Motz",
    "edge",
    "Fichera",
    "load",
    "line",
)


class CorrectionScores(NamedTuple):
    gain: float  # ‖u - u_h‖ / ‖u - corrected mean‖ in L2
    coverage: float  # fraction of the domain where the corrected |error| ≤ 1.96 std
    effectivity: float  # ‖std‖ / ‖error‖ of the corrected posterior

    def list_missed_targets(self, problem: ScalarProblem) -> list[str]:
        """The names of the measures that are off target."""
        gain = 3 if any(word in problem.name for word in SINGULAR_KEYWORDS) else 10
        met = self.gain >= gain, self.coverage >= 0.9, self.effectivity <= 4
        return [name for name, is_met in zip(self._fields, met, strict=True) if not is_met]


def compute_correction_scores(
    problem: ScalarProblem, basis: skfem.CellBasis, form: str
) -> CorrectionScores:
    u = solve_in_form(problem.assemble_system, basis, form)
    corrected, (fine, prolong) = u.posterior.corrected(), build_graded_basis(basis, depth=4)
    p, dx = np.asarray(fine.global_coordinates()), fine.dx
    exact, points = problem.exact(p), p.reshape(len(p), -1)
    before = abs(exact - np.asarray(fine.interpolate(prolong @ np.asarray(u))))
    after = abs(exact - corrected.mean(points).reshape(exact.shape))
    std = corrected.std(points).reshape(exact.shape)
    return CorrectionScores(
        np.sqrt(np.sum(dx * before**2) / np.sum(dx * after**2)),
        np.average(after <= 1.96 * std, weights=dx + 0 * after),
        np.sqrt(np.sum(dx * std**2) / np.sum(dx * after**2)),
    )


def compare_intervals(name: str, degree: int, n: int) -> list[tuple[float, float]]:
    """The exact error and the half-width: of the posterior, the GCI and the corrected posterior."""
    problem = find_problem(name, degree)
    meshes = [problem.mesh(n * k) for k in (1, 2, 4)]
    study = gpfem.study(
        problem.assemble_system,
        problem.create_basis(n),
        levels=meshes,
        functionals={"J": moment_form},
        progress=False,
    )
    level = study.levels[-1]
    exact = compute_exact_moment(problem, level.posterior.basis)
    corrected, error = (
        level.posterior.corrected().functional(moment_form),
        abs(level.values["J"] - exact),
    )
    return [
        (error, level.errors["J"]),
        (error, study.richardson("J").half_width),
        (abs(corrected.mean() - exact), 1.96 * corrected.std()),
    ]


def measure_adapted_error(
    name: str, degree: int, n: int, norm: str, atol: float
) -> tuple[int, float]:
    """The unknowns that `adapt` ends with, and its exact error in tolerances."""
    problem = find_problem(name, degree)
    goal = {"functional": moment_form} if norm == "moment" else {"norm": norm}
    u = gpfem.adapt(
        problem.assemble_system, problem.create_basis(n), atol=atol, progress=False, **goal
    )
    return len(u), compute_exact_error(problem, u.posterior.basis, u, norm) / atol


def measure_convergence_rate(name: str, degree: int, atol: float) -> tuple[int, float]:
    """The last unknowns, and the slope of the exact energy error over their last factor of 20."""
    problem, steps = find_problem(name, degree), []

    def record_step(u: Solution) -> None:
        steps.append((u.posterior.basis, np.asarray(u)))

    options: dict = {"norm": "energy", "callback": record_step, "progress": False}
    dofs = len(gpfem.adapt(problem.assemble_system, problem.create_basis(2), atol=atol, **options))
    last = [
        (len(u), compute_exact_error(problem, b, u, "energy"))
        for b, u in steps
        if 20 * len(u) > dofs
    ]
    log_dofs, log_errors = np.log(last).T
    return dofs, -np.polyfit(log_dofs, log_errors, 1)[0]


def assemble_lshape(basis: skfem.CellBasis) -> tuple:
    """The L-shape, as a user writes it."""
    x = build_corner_solution(2 / 3)(basis.doflocs)
    return skfem.condense(laplace.assemble(basis), basis.zeros(), x=x, D=basis.get_dofs())
