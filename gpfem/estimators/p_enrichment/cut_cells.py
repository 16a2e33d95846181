"""Find data that jump or blow up inside cells, where V⁺'s quadrature errs as the user's does."""

import numpy as np

from ...fem.space import Space
from ...linalg.precision import TINY
from ...linalg.scatter import find_touching_cells, sum_by_index
from ...problems.base import Problem

_MIN_SHIFT = 0.003  # of the local surplus; a smaller effect of a node's defect is negligible
_ROUNDING_MARGIN = 100  # times the rounding error, below which a defect is one
_OUTLIER_FACTOR = 10  # over the median defect; smooth data stay below it
_SIGN_PATTERNS = 4  # tried on the defects, so that cancellation does not hide them
_MIN_EFFECT = 0.15  # of ê; a 95% interval covers a smaller error


def find_cut_cells(
    problem: Problem,
    space: Space,
    error: np.ndarray,
    residual: np.ndarray,
    dirichlet_errors: np.ndarray,
) -> np.ndarray | None:
    """A mask of the cells where the two rules disagree far more than elsewhere, if that matters.

    Parameters
    ----------
    space, error
        V⁺ on the same mesh, and ê in it.
    residual
        u_h's residual in V⁺'s equations, tested with the trial space's test functions.
    dirichlet_errors
        A mask of V⁺'s DOFs with Dirichlet data that V_h misses. Beside them, so does the residual.
    """
    trial, system = problem.space, problem.system
    partition, layout, constraints = trial.partition, trial.layout, system.constraints
    defect = residual - system.compute_residual(problem.u)  # this rank's term of the sum
    total_defect = layout.sum_shared(constraints.expand_vector(defect).reshape(trial.size, -1).T)
    nodes, diagonal = (
        system.constraints.free_dofs // trial.component_count,
        abs(system.A.diagonal()) + TINY,
    )
    has_error = np.zeros(space.size, bool)
    has_error[np.flatnonzero(dirichlet_errors) // space.component_count] = True
    near = np.zeros(trial.size, bool)
    near[trial.cells[:, find_touching_cells(space.cells, has_error)]] = True
    shift = abs(total_defect.T.ravel()[constraints.free_dofs]) / diagonal
    shift *= ~layout.max_shared(near)[nodes]
    floor = _ROUNDING_MARGIN * problem.rounding
    if not partition.reduce_any(np.any(shift > floor)):
        return None
    is_owned = np.zeros(trial.size, bool)
    is_owned[layout.select_owned(np.arange(trial.size))] = True
    median = partition.compute_quantile(shift[is_owned[nodes]], 0.5)
    is_outlier = shift > max(floor, _OUTLIER_FACTOR * median)
    cells = find_touching_cells(trial.cells, np.bincount(nodes, is_outlier, trial.size) > 0)
    surplus = abs(space.compute_surplus(space.gather_local(error, cells))).max(axis=(0, 1))
    around = layout.sum_shared(sum_by_index(trial.cells[:, cells], surplus, trial.size))
    is_outlier &= shift > _MIN_SHIFT * (around / trial.valences)[nodes] + floor
    if not partition.reduce_any(is_outlier.any()):
        return None
    # The defects may cancel by chance, so try other signs too.
    shifts = _SIGN_PATTERNS * (constraints.free_dofs % trial.component_count) % 64
    bits = trial.node_hashes[nodes] >> shifts.astype("u8")
    signs = 1 - 2 * (bits[:, None] >> np.arange(_SIGN_PATTERNS, dtype="u8") & 1).astype(int)
    signs[:, 0] = 1
    effects = problem.solver.solve(signs * (is_outlier * defect)[:, None])
    effect, size = (
        partition.reduce_sum(np.sum(abs(values) ** 2, axis=0)) / partition.reduce_sum(len(values))
        for values in (effects, error)
    )
    if effect.max() < _MIN_EFFECT**2 * size:
        return None
    return (np.bincount(nodes, is_outlier, trial.size)[trial.cells] > 0).any(axis=0)
