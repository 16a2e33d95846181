"""The reaction at a support for any element, from the residuals on the user's and a finer mesh."""

from collections.abc import Sequence

import numpy as np

from ..errors import EstimationError
from ..estimators.base import ErrorEstimate
from ..estimators.h_refinement.estimate import HRefinementEstimate
from ..estimators.offset import OffsetEstimate
from ..fem.field import get_member_bases
from ..fem.regions import get_region_facets
from ..fem.tabulation import find_common_shapes, tabulate_fields
from ..fem.types import Basis
from ..linalg.precision import EPS
from ..problems.base import USE_FUNCTIONAL

type Names = str | Sequence[str]

ROUNDING_ULPS = 4  # on the sum of the absolute terms, which bounds their rounding errors
_UNIT_ATOL = 1e-6  # the misfit of a field of 1 that an element holds exactly
_MIN_EXTRAPOLATION = 1.5  # on the change from halving the cells; covers a rate down to h^0.6


def validate_component(count: int, component: int | None) -> int:
    """The index of a `component` among `count`."""
    if component is None and count == 1:
        return 0
    if not isinstance(component, int | np.integer) or component not in range(count):
        raise ValueError(f"component must be one of {[*range(count)]}, not {component!r}.")
    return int(component)


def build_unconstrained_error(boundary: Names, component: int | None) -> ValueError:
    return ValueError(
        f"Component {component or 0} is not constrained on {boundary!r}, so there is no reaction. "
        "For the flux through another kind of boundary, use functional()."
    )


def build_unit_field(basis: Basis, boundary: Names, component: int | None) -> np.ndarray:
    """The DOFs, (N,), of a field whose `component` is 1 on `boundary`; zero at all others.

    Components are counted through all fields of a mixed problem.
    """
    tables = tabulate_fields(basis, find_common_shapes(basis))
    counts = np.cumsum([0] + [table.values.shape[2] for table in tables])
    component = validate_component(counts[-1], component)
    index = np.searchsorted(counts, component, "right") - 1
    table, names = tables[index], [boundary] if isinstance(boundary, str) else [*boundary]
    dofs = basis.get_dofs(np.hstack([basis.mesh.boundaries[name] for name in names])).all()
    cells = np.isin(table.dofs, dofs).any(axis=1)
    design = table.values[cells].reshape(cells.sum(), -1, table.dofs.shape[1])
    unit = np.resize(np.arange(table.values.shape[2]) == component - counts[index], design.shape[1])
    scales = np.linalg.norm(design, axis=1)  # DOFs may be values or derivatives
    fit = np.linalg.pinv(design / scales[:, None]) @ unit
    fit = fit * (abs(fit) > _UNIT_ATOL) / scales
    if abs(np.matvec(design, fit) - unit).max(initial=0) > _UNIT_ATOL:
        raise EstimationError(
            "The element does not hold a constant field, so its residuals sum to no force. "
            + USE_FUNCTIONAL
        )
    field, out = np.zeros((2, basis.N))
    field[table.dofs[cells]] = fit
    out[dofs] = field[dofs]
    return out


def estimate_refined_reaction(
    estimate: ErrorEstimate, inner: HRefinementEstimate, boundary: Names, component: int | None
) -> tuple[float, float]:
    """As `estimate_reaction`, for an `estimate` that is or wraps an `inner` h-refinement."""
    problem, levels, model = inner.problem, inner.levels, inner.model
    if get_member_bases(problem.basis)[0] is not problem.basis:
        raise EstimationError("A reaction needs one basis. Multiply the elements, not the bases.")
    get_region_facets(levels.whole.coarse.space, boundary)  # names an unknown boundary
    # The equations may be negated. Those of a pressure have no diagonal, or the other sign.
    sign = np.sign(problem.system.A.diagonal().sum())
    values, weights = [], []
    for level in levels.whole.coarse, levels.last.coarse, levels.whole.fine:
        z = sign * build_unit_field(level.basis, boundary, component) * level.dirichlet_mask
        if not z.any():
            raise build_unconstrained_error(boundary, component)
        A, b, _ = model.assemble_all_rows(level.basis)
        weights.append(A.T @ z)
        values.append(weights[-1] @ level.u - z @ b)
    value, previous, last = values
    stds = [ROUNDING_ULPS * EPS * abs(z) @ (abs(A) @ abs(level.u) + abs(b))]
    stds.append(weights[0] @ levels.whole.coarse.rounding)
    remainder = max(_MIN_EXTRAPOLATION - 1, levels.extrapolation_factor) * abs(last - previous)
    error = abs(last - value) + remainder
    if isinstance(estimate, OffsetEstimate):
        stds += [weights[0] @ mode for mode in (estimate.offset, *estimate.data_modes)]
    if geometry := estimate.geometry:
        loads = []

        def assemble_weights(basis: Basis) -> np.ndarray:
            system = model.assemble_all_rows(basis)
            loads.append(z @ system.b)
            return system.A.T @ z

        totals = [each.evaluate_functional(assemble_weights, None) for each in geometry.solutions]
        best, *others = np.real(totals) - loads
        stds += [other - best for other in others]
        value += (best - last) * bool(geometry.previous)
        error += abs(best - last)
    return float(value), float(np.linalg.norm([error, *stds]))
