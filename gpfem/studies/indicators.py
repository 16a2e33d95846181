"""Error indicators for adaptive refinement, and the marking of cells."""

import numpy as np

from ..estimators.base import ErrorEstimate
from ..estimators.geometry import GEOMETRY
from ..estimators.simulation.combined import get_source_errors
from ..fem.field import Field, get_assembler
from ..fem.types import Form
from ..gp.gaussian import MESH
from ..linalg.precision import TINY


def compute_error_indicators(estimate: ErrorEstimate, norm: str, form: Form) -> np.ndarray:
    """Each cell's part, (cells,), in the error of a functional, or in a squared norm of the error.

    The energy error arises where it is observed. Other errors propagate, and the adjoint traces
    them to their sources: the L2 error as the functional (ê, ·).
    """
    field, operator, error = estimate.field, estimate.operator, _sum_spatial_estimates(estimate)
    column = error[:, None]
    if norm == "energy" and operator is not None:
        return operator.compute_energies(column, column[:, :0])
    has_gradient = not len(field.gradient_null_space)
    local = field.compute_squared_norms(column, derivative=norm == "H1" or has_gradient)
    if norm == "H1" or operator is None:
        return local
    weights = (
        _apply_mass(field, error.conj()) if form is None else field.weights(get_assembler(form))
    )
    residual = operator.compute_adjoint_residual(weights)
    weighted = _distribute_to_cells(field, abs(residual) * estimate.modes.noise_scale)
    # Dirichlet data and quadrature cause errors with no residual. Assign those by the local error.
    remaining = abs((weights - residual) @ error)
    return weighted + remaining * local / max(local.sum(), TINY)


def mark_dorfler(indicators: np.ndarray, fraction: float) -> np.ndarray:
    """The fewest cells whose `indicators` sum to `fraction` of the total, largest first."""
    order = np.argsort(-indicators, kind="stable")
    sums = np.cumsum(indicators[order])
    return order[: np.searchsorted(sums, fraction * sums[-1]) + 1] if sums[-1] > 0 else order


def _sum_spatial_estimates(estimate: ErrorEstimate) -> np.ndarray:
    """ê without a simulation's time error, which refining the mesh does not lower."""
    errors = get_source_errors(estimate.modes)
    return np.sum([errors[source] for source in (MESH, GEOMETRY) if source in errors], axis=0)


def _apply_mass(field: Field, coefficients: np.ndarray) -> np.ndarray:
    """The weights of v ↦ ∫ u v on the coefficients."""
    space = field.space
    local = space.gather_local(coefficients if field.lift is None else field.lift @ coefficients)
    moments = np.column_stack(
        [space.compute_moments(space.shapes, u) for u in local.swapaxes(0, 1)]
    )
    return moments.ravel() if field.lift is None else field.lift.T @ moments.ravel()


def _distribute_to_cells(field: Field, terms: np.ndarray) -> np.ndarray:
    """Divide a term for each coefficient between the user's cells around it."""
    space = field.space
    if field.lift is not None:
        sizes = abs(field.lift)
        terms = sizes @ (terms / np.maximum(sizes.T @ np.ones(sizes.shape[0]), np.sqrt(TINY)))
    per_cell = terms.reshape(space.size, -1).sum(axis=1) / space.valences
    return np.bincount(field.refinement.parents, per_cell[space.cells].sum(axis=0))
