"""The error of a simulation due to its mesh, with what its reruns say about its steps."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from ...errors import EstimationError
from ...fem.curved import CurvedDomain
from ...linalg.precision import TINY
from ..base import ErrorMode, ErrorModes
from ..geometry import CurvedSolution, compare_solutions
from ..h_refinement.two_mesh import TwoMeshEstimate
from .column import Column
from .function import Divisors
from .meshes import measure_mesh_change, refine_simulation
from .reruns import Reruns
from .steps import StepError, estimate_step_error

_RATE_WEIGHT = 0.4  # on the change between two meshes, whose rate is between first and second order
_SLOW_EXPONENT = 3  # on the extrapolation factor; the least that covers mosaics of materials
# The error of an iteration widens the band up to this fraction of the other errors, plus this
# fraction of the solution. It is estimated too roughly to dominate the band.
_MAX_LOOP_FRACTION, _LOOP_RTOL = 0.5, 1e-7
# A solver's error is not in the band, so it must be below this fraction of the other errors.
# At 0.1, a smooth error from newton_krylov reduced the coverage to 93%.
_MAX_SOLVER_FRACTION = 0.03
# On the tolerance that a refusal names: a loose solver inflates the estimate, and so the limit.
_REMEDY_MARGIN = 1e-3
_CORRECTED_DIVISOR = 4  # of the steps: gains as much at first order as halved cells do at second


def estimate_mesh_error(column: Column) -> SimulationEstimate:
    """Converge each step on the user's mesh, and then the mesh."""
    reruns, measure = column.reruns, cache(partial(measure_mesh_change, column))
    if not all(np.isfinite(u).all() for u in reruns.solutions):
        raise EstimationError(
            "simulate returned NaN or infinite values: it is unstable or diverges. Reduce steps=."
        )
    names = enumerate(reruns.function.steps)
    step_errors = {name: estimate_step_error(column, index, measure) for index, name in names}
    levels, level, divisors = refine_simulation(
        column, tuple(e.divisor for e in step_errors.values())
    )
    origin = reruns.hierarchy.get_origin(column.member)
    estimate = SimulationEstimate(levels, origin, column, step_errors, level, divisors)
    estimate.check_solvers()
    estimate.check_loops()
    return estimate


@dataclass(frozen=True, eq=False)
class SimulationEstimate(TwoMeshEstimate):
    """An `ErrorEstimate` of one `column`, whose modes leave out the `step_errors`.

    Its meshes were refined up to `level` times, all with the same `divisors` of the steps.
    """

    column: Column
    step_errors: dict[str, StepError]
    level: int
    divisors: Divisors

    operator = None

    @cached_property
    def prolonged_solution(self) -> np.ndarray:
        return self._prolongation @ self.column.solution

    @cached_property
    def modes(self) -> ErrorModes:
        modes, column = self._build_mesh_modes(), self.column
        estimate, *uncertainties = modes.low_rank
        # With a warm start this is the error of an iteration that stopped early.
        restart = column.get_solution(0, column.reruns.undivided) - column.solution
        estimate = estimate._replace(vector=estimate.vector + self._prolongation @ restart)
        last, factor = self.levels.last, self.levels.extrapolation_factor
        if self.level == 1:
            vector = _RATE_WEIGHT * (self._prolongation @ last.coarse_error)
            uncertainties.append(ErrorMode(vector, "extrapolation"))
        elif factor > 1:
            # Below first order, singularities mix several rates, and the slowest shows last.
            vector = factor**_SLOW_EXPONENT * (last.prolongation @ last.coarse_error)
            uncertainties.append(ErrorMode(np.append(vector, 0 * self._u), "extrapolation"))
        for error in column.reruns.iteration_errors:
            vector = self._prolongation @ error.changes[column.member][:, column.index]
            uncertainties.append(ErrorMode(vector, "extrapolation"))
        return replace(modes, low_rank=(estimate, *uncertainties))

    def _stack_errors(self) -> np.ndarray:
        """A column for the estimated error of the mesh, and one for that of each step."""
        steps = (self._prolongation @ error.estimate for error in self.step_errors.values())
        return np.column_stack([self.modes.estimate, *steps])

    def check_solvers(self) -> None:
        """Refuse a solver of SciPy's whose error is not small beside that of mesh and steps."""
        if not (solver_errors := self.column.reruns.list_solver_errors()):
            return
        fields = self.field.parts or [self.field]
        errors, sizes = (
            np.sqrt([field.compute_squared_norms(vectors, False).sum() for field in fields])
            for vectors in (self._stack_errors(), self.prolonged_solution)
        )
        # A solver's error is relative to all fields together, and may lie in any one of them.
        limit = _MAX_SOLVER_FRACTION * errors.min() / (np.linalg.norm(sizes) + TINY) + _LOOP_RTOL
        worst = max(solver_errors, key=lambda e: np.nan_to_num(e.relative_error, nan=np.inf))
        if not worst.relative_error <= limit:
            factor = _REMEDY_MARGIN * limit / np.fmin(worst.relative_error, 1)
            raise EstimationError(
                f"SciPy's {worst.name} stops too early for error bars: its calls in simulate leave "
                f"a relative error of {worst.relative_error:.1e}, and the limit for this mesh and "
                f"these steps is {limit:.1e}. {worst.format_remedy(factor)}"
            )

    def check_loops(self) -> None:
        """Refuse a loop that no rerun refines, if its error is like that of mesh and steps."""
        column = self.column
        for changes, loop, _ in column.reruns.iteration_errors:
            # A loop is perturbed in its last pass only, but its error is in every column.
            change = max(changes[column.member].T, key=np.linalg.norm)
            errors = self._stack_errors()
            for field in self.field.parts or [self.field]:
                vectors = self._prolongation @ change, errors, self.prolonged_solution
                remainder, error, size = (
                    np.sqrt(field.compute_squared_norms(v, False).sum()) for v in vectors
                )
                if not remainder <= _MAX_LOOP_FRACTION * error + _LOOP_RTOL * size:
                    raise EstimationError(
                        f"A loop in {loop[3]} ({loop[0]}, line {loop[1]}) has a fixed step, or "
                        "stops before it has converged: further passes would change the result, "
                        "but no rerun makes more of them. Pass a time step as simulate(basis, dt) "
                        "with steps={'dt': dt}, and take round(T / dt) steps. For an iteration, "
                        "tighten its tolerance, or name its starting guess in warm_start=."
                    )

    def solve_curved(
        self, domain: CurvedDomain, degree: int, use_alternative: bool, guess: np.ndarray
    ) -> CurvedSolution:
        """The `CurvedSolver` of `add_geometry_error`: the finest run again, with curved cells."""
        reruns, member, fine = self.column.reruns, self.column.member, self.levels.whole.fine
        curving = self.level, degree, use_alternative
        basis = reruns.hierarchy.get_curved_bases(*curving)[member]
        u = reruns.get_curved_run(self.divisors, *curving).solutions[member][:, self.column.index]
        return compare_solutions(fine.basis, fine.u, basis, u, len(guess))

    def estimate_next_level(self) -> SimulationEstimate:
        """The corrected solution is the run with halved cells and smaller steps."""
        reruns = self.column.reruns
        divisors = tuple(max(divisor, _CORRECTED_DIVISOR) for divisor in self.divisors)
        function = replace(reruns.function, steps=reruns.function.divide_steps(divisors))
        with reruns.track_progress():
            solutions = reruns.get_run(1, divisors).solutions
        hierarchy = reruns.hierarchy.drop_first_level()
        finer = Reruns(function, hierarchy, solutions, reruns.executor, reruns.is_progress_shown)
        with finer.track_progress():
            return estimate_mesh_error(replace(self.column, reruns=finer))
