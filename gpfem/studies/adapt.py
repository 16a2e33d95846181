"""Refine where the posterior says, until a tolerance is met."""

import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import skfem

from ..errors import TooCoarseError
from ..estimators.geometry import RECONSTRUCTION
from ..estimators.simulation.combined import get_source_errors
from ..fem.field import count_dofs, get_assembler
from ..fem.types import Basis, Form, GeometrySpec
from ..linalg.precision import TINY
from ..meshes.split import is_simplex
from ..posterior import Posterior, get_estimate
from ..posterior.summary import Quantity
from ..progress import create_progress_bar
from .common import validate_tolerances
from .goals import FunctionalGoal, Goal, Measurement, NormGoal, QuantityGoal
from .indicators import mark_dorfler
from .problem import Discretization, RefinableProblem, Result, get_mesh

logger = logging.getLogger(__name__)

_TARGET_RATIO = 0.97  # error over tolerance that the last step aims for
# The last step is repeated with fewer cells if that ratio falls below these: for a norm, and for a
# functional, whose interval is twice its error in any case.
_MIN_ERROR_RATIO = 0.7, 0.85
_MAX_BISECTIONS = 5  # of the number of marked cells; gives it to 3%
_DIVERGENCE_FACTOR = 3  # on the best error in a norm: return to that mesh, and refine it uniformly
_MAX_GEOMETRY_RATIO = 0.9  # of the tolerance; an uncertainty of the domain above it leaves no room
_MAX_STEP_HALVINGS = 20  # in all; a simulation then takes a million times as long
_MAX_DOFS = {1: 500_000, 2: 500_000, 3: 100_000}  # by dimension: about a minute for each mesh
# The smallest cell, relative to its coordinates and to the domain; V⁺ is graded far below it.
_MIN_CELL_SIZE = 1e-10, 1e-30
_MAX_ERROR_RATIO = 1e9  # caps the predicted growth of the mesh, so that it does not overflow
_MARK_REDUCTION = 0.9  # factor on the marks that are kept, so that dropping marks terminates


class ToleranceError(RuntimeError):
    """`adapt` could not meet its tolerance. `solution` is the best one that it found."""

    def __init__(self, message: str, solution: object = None) -> None:
        super().__init__(message)
        self.solution = solution


def adapt(
    system: Callable,
    basis: Basis,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    norm: str | None = None,
    functional: Form = None,
    quantity: Callable[[Posterior], Quantity] | None = None,
    eigenvalue: int | None = None,
    theta: float = 0.5,
    max_dofs: int | None = None,
    callback: Callable | None = None,
    progress: bool = True,
    geometry: GeometrySpec = "auto",
    solver: Callable | None = None,
    steps: Mapping[str, float] | None = None,
    warm_start: str | None = None,
) -> Any:
    """Solve and refine until the estimated error is below `atol`, or `rtol` times the solution.

    Parameters
    ----------
    system, basis
        As for `gpfem.solve` or `gpfem.run_simulation`. Quadrilaterals and hexahedra are refined
        uniformly, with a warning.
    atol, rtol
        One or both; the first to be met ends the work.
    norm : {"L2", "H1", "energy"}
        As for `Posterior.error`. The default is "L2".
    functional : skfem.LinearForm or callable
        In place of a norm: the tolerance bounds half the width of this quantity's 95% interval.
    quantity
        The same for a function of the posterior, such as
        ``lambda posterior: posterior.derived(von_mises).find_maximum(on="fillet")``.
    eigenvalue
        The same for the eigenvalue with this index, counted from the lowest that is computed. It
        is the default goal of an eigenproblem, with index 0.
    theta
        Each step refines the fewest cells that cause this fraction of the error (Dörfler).
    max_dofs
        No larger mesh is solved on. The default is 500,000, and 100,000 in 3D.
    callback
        Called with the solution on each mesh.
    progress
        Show a progress bar when the work takes long.
    geometry, solver
        As for `gpfem.solve`. New boundary nodes are put on the exact boundary.
    steps, warm_start
        As for `gpfem.run_simulation`. A step is halved whenever its error exceeds the mesh's.

    Returns
    -------
    Solution
        As from `gpfem.solve`; ``u.posterior.basis`` is the final basis.

    Raises
    ------
    ToleranceError
        If the tolerance needs more than `max_dofs`, cells as small as rounding errors, or a
        boundary that is known better than the mesh's vertices determine it.
    """
    tolerances = validate_tolerances(atol, rtol)
    problem = RefinableProblem.from_arguments(
        system, basis, geometry, steps, warm_start, solver, eigenvalue
    )
    goal = _select_goal(problem, norm, functional, quantity, bool(rtol))
    if not isinstance(theta, Real) or not 0 < theta <= 1:
        raise ValueError(
            f"theta must be a fraction above 0 and up to 1, such as 0.5, not {theta!r}."
        )
    mesh = get_mesh(basis)
    if max_dofs is None:
        max_dofs = _MAX_DOFS[mesh.dim()]
    if not isinstance(max_dofs, Real) or not max_dofs >= count_dofs(basis):
        raise ValueError(
            f"max_dofs={max_dofs!r} must be a number no less than the {count_dofs(basis):,} DOFs "
            "of the first basis. Raise it, or start from a coarser mesh."
        )
    if not is_simplex(mesh.refdom):
        warnings.warn(
            f"A {type(mesh).__name__} is refined uniformly: scikit-fem has no hanging nodes, which "
            "local refinement needs. For that, use mesh.to_meshtri() or mesh.to_meshtet().",
            stacklevel=2,
        )

    with create_progress_bar(progress, "Adapting") as bar:

        def report_step(step: _Step) -> None:
            status = f"{step.dof_count:,} DOFs, error {step.error_ratio:.3g} × tolerance"
            logger.info("Adaptive step: %s", status)
            bar.set_postfix_str(status, refresh=False)
            bar.update()
            if callback is not None:
                callback(step.result.output)

        loop = _AdaptiveLoop(problem, goal, *tolerances, theta, max_dofs, report_step)
        return loop.run_from(Discretization.from_mesh(mesh, geometry, steps)).output


def _select_goal(
    problem: RefinableProblem,
    norm: str | None,
    functional: Form,
    quantity: Callable | None,
    is_relative: bool,
) -> Goal:
    given = {"norm": norm, "functional": functional, "quantity": quantity}
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise ValueError(f"Give {names[0]}= or {names[1]}=, not both.")
    if functional is not None:
        return FunctionalGoal(get_assembler(functional))
    if quantity is not None and not callable(quantity):
        raise TypeError(f"quantity must be a function of the posterior, not {quantity!r}.")
    if norm not in (None, "L2", "H1", "energy"):
        raise ValueError(f"norm must be 'L2', 'H1' or 'energy', not {norm!r}.")
    if quantity is not None or (norm is None and problem.eigenvalue is not None):
        return QuantityGoal(quantity)
    return NormGoal(norm or "L2", problem.function, is_relative)


class _Step(NamedTuple):
    """A solution, with its error over the tolerance; infinite if it has no `measurement`."""

    level: Discretization
    dof_count: int
    result: Result
    measurement: Measurement | None
    error_ratio: float


@dataclass(frozen=True)
class _AdaptiveLoop:
    """Solve, estimate, mark and refine; see `adapt` for the attributes."""

    problem: RefinableProblem
    goal: Goal
    atol: float
    rtol: float
    theta: float
    max_dofs: int
    report_step: Callable[[_Step], None]

    def run_from(self, level: Discretization) -> Result:
        step, best, halving_count = self._solve_step(level, (np.inf, level)), (np.inf, level), 0
        while step.error_ratio > 1:
            best = min((step.error_ratio, step.level), best, key=lambda pair: pair[0])
            level, source = step.level, self._find_dominant_source(step)
            if source == RECONSTRUCTION:
                cause = "the mesh's vertices do not determine the curved boundary well enough"
                raise self._build_error(
                    *best, f"{cause}. Pass it as geometry={{name: projection}}", False
                )
            if source is not None:
                if (halving_count := halving_count + 1) > _MAX_STEP_HALVINGS:
                    raise self._build_error(*best, f"halving {source} does not lower it. Loosen it")
                step = self._solve_step(level.halve_steps(source), best)
                continue
            marked, growth = self._mark_cells(step)
            is_norm = isinstance(self.goal, NormGoal)
            if is_norm and _DIVERGENCE_FACTOR * best[0] < step.error_ratio < np.inf:
                # Local refinement does harm, as at a pinned pressure that absorbs a net inflow.
                level, marked, best = best[1], None, (step.error_ratio, best[1])
            if _is_exhausted(level.mesh, marked):
                raise self._build_error(
                    *best, "its cells are as small as rounding allows. Loosen it"
                )
            del step  # one posterior at a time
            marked, finer = _limit_growth(level, marked, growth)
            step = self._solve_step(finer, best)
            if marked is not None:
                step = self._bisect_marked_count(level, marked, step, _MIN_ERROR_RATIO[not is_norm])
        return step.result

    def _solve_step(self, level: Discretization, best: tuple[float, Discretization]) -> _Step:
        basis = self.problem.build_basis(level.mesh)
        if (dof_count := count_dofs(basis)) > self.max_dofs:
            cause = f"the next mesh passes max_dofs={self.max_dofs:,}. Raise that"
            raise self._build_error(*best, cause)
        result = self.problem.solve_level(basis, level)
        try:
            measurement = self.goal.measure_error(result)
            # A zero solution meets any rtol.
            tolerance = max(self.atol, self.rtol * measurement.size, 2 * np.sqrt(TINY))
            ratio = measurement.error / tolerance if np.isfinite(measurement.error) else np.inf
            step = _Step(level, dof_count, result, measurement, ratio)
        except TooCoarseError:
            step = _Step(level, dof_count, result, None, np.inf)
        self.report_step(step)
        return step

    def _find_dominant_source(self, step: _Step) -> str | None:
        """The step with a larger error than the mesh, or `RECONSTRUCTION` if that is too large."""
        if step.error_ratio == np.inf:
            return None
        estimate = get_estimate(step.result.posterior)
        modes, steps = estimate.modes.low_rank, step.level.steps
        if any(mode.kind == RECONSTRUCTION for mode in modes):
            squares = np.array([self.goal.measure_mode(estimate, m.vector) ** 2 for m in modes])
            fraction = squares[[m.kind == RECONSTRUCTION for m in modes]].sum() / (
                squares.sum() + TINY
            )
            # On a coarse mesh that mode has a discretisation error too, so wait until it dominates.
            if fraction > 1 / 2 and np.sqrt(fraction) * step.error_ratio > _MAX_GEOMETRY_RATIO:
                return RECONSTRUCTION
        errors = get_source_errors(estimate.modes) if steps else {}
        largest = max(
            errors, key=lambda s: self.goal.measure_mode(estimate, errors[s]), default=None
        )
        return largest if largest in steps else None

    def _mark_cells(self, step: _Step) -> tuple[np.ndarray | None, float]:
        """The cells to refine, worst first, or None for all; and the growth that should suffice."""
        mesh, measurement = step.level.mesh, step.measurement
        if measurement is None or step.error_ratio == np.inf or not is_simplex(mesh.refdom):
            return None, np.inf
        degree = max(get_estimate(step.result.posterior).field.trial.shapes.degree, 1)
        # Near the end, mark only what smooth theory needs: an indicator falls by 4ᵖ or more.
        needed = 1 - (_TARGET_RATIO / step.error_ratio) ** measurement.power
        fraction = min(self.theta, needed / (1 - 0.25**degree))
        order = measurement.order[0] * degree + measurement.order[1]
        growth = min(step.error_ratio / _TARGET_RATIO, _MAX_ERROR_RATIO) ** (mesh.dim() / order)
        return mark_dorfler(measurement.compute_indicators(), fraction), growth

    def _bisect_marked_count(
        self, level: Discretization, marked: np.ndarray, step: _Step, min_ratio: float
    ) -> _Step:
        """Bisect on the number of marked cells, for a smaller mesh that meets the tolerance."""
        lower, upper = 0, len(marked)
        for _ in range(_MAX_BISECTIONS):
            if step.error_ratio >= min_ratio or upper - lower < 2:
                break
            count = (lower + upper) // 2
            other = self._solve_step(
                level.refine_cells(marked[:count]), (step.error_ratio, step.level)
            )
            if other.error_ratio > 1:
                lower = count
            else:
                upper, step = count, other
        return step

    def _build_error(
        self, error_ratio: float, level: Discretization, cause: str, degree_helps: bool = True
    ) -> ToleranceError:
        state = f"{error_ratio:.3g} times the tolerance" if error_ratio < np.inf else "not known"
        basis = self.problem.build_basis(level.mesh)
        return ToleranceError(
            f"The error is {state} with {count_dofs(basis):,} DOFs, and {cause}"
            f"{', or use elements of higher degree' * degree_helps}. This error's .solution is the "
            "best solution so far.",
            self.problem.solve_level(basis, level).output,
        )


def _is_exhausted(mesh: skfem.Mesh, cells: np.ndarray | None) -> bool:
    """The estimate needs precision below a cell's size, to grade V⁺ towards a singularity."""
    corners = mesh.p[:, mesh.t if cells is None else mesh.t[:, cells]]
    floor = (
        _MIN_CELL_SIZE[0] * abs(corners).max(axis=(0, 1)) + _MIN_CELL_SIZE[1] * abs(mesh.p).max()
    )
    return bool((np.ptp(corners, axis=1).max(axis=0) < floor).any())


def _limit_growth(
    level: Discretization, marked: np.ndarray | None, growth: float
) -> tuple[np.ndarray | None, Discretization]:
    """Drop marks until the refined mesh is within `growth`: conformity can cut many cells more."""
    while True:
        finer = level.refine_cells(marked)
        fraction = (growth - 1) / (finer.mesh.nelements / level.mesh.nelements - 1)
        if marked is None or len(marked) == 1 or fraction >= 1:
            return marked, finer
        marked = marked[: max(int(_MARK_REDUCTION * fraction * len(marked)), 1)]
