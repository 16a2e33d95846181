"""Add the errors due to the steps to those due to the mesh and the geometry.

The signed errors are summed before they enter the prior, since they reinforce or cancel. Each also
has a mode of its own, for its uncertainty, so that cancellation cannot collapse the band.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...gp.gaussian import ESTIMATE
from ..base import ErrorMode, ErrorModes, EstimateWrapper
from ..geometry import add_geometry_error
from .column import Column
from .estimate import SimulationEstimate, estimate_mesh_error

COMBINED = "mesh and steps"  # the source of the summed estimate
SHARE = "share"  # the kind of a mode that is `_SHARE_WEIGHT` times the error of one source

_SHARE_WEIGHT = 0.1  # the relative std of each source's estimate


def estimate_simulation_error(column: Column) -> CombinedEstimate:
    """Rerun the simulation until the error of this `column` is known."""
    with column.reruns.track_progress():
        estimate, domain = (
            estimate_mesh_error(column),
            column.reruns.hierarchy.domains[column.member],
        )
        return CombinedEstimate(
            add_geometry_error(estimate, domain, SimulationEstimate.solve_curved)
        )


def get_source_errors(modes: ErrorModes) -> dict[str, np.ndarray]:
    """The signed error, (N⁺,), due to each step, and to the "mesh" or else the "geometry"."""
    return {
        mode.source: mode.vector / (_SHARE_WEIGHT if mode.kind == SHARE else 1)
        for mode in modes.low_rank
        if mode.kind in (SHARE, ESTIMATE) and mode.source != COMBINED
    }


@dataclass(frozen=True, eq=False)
class CombinedEstimate(EstimateWrapper):
    """The whole error. `inner` is a `SimulationEstimate`, or one with its geometry error."""

    @cached_property
    def modes(self) -> ErrorModes:
        modes, simulation = self.inner.modes, getattr(self.inner, "inner", self.inner)
        assert isinstance(simulation, SimulationEstimate)
        if not simulation.step_errors:
            return modes
        prolongation = self.build_projection("galerkin").prolongation
        errors = get_source_errors(modes)
        uncertainties = [mode for mode in modes.low_rank if mode.kind != ESTIMATE]
        for name, error in simulation.step_errors.items():
            errors[name] = prolongation @ error.estimate
            uncertainties.append(ErrorMode(prolongation @ error.uncertainty, "extrapolation", name))
        total = ErrorMode(np.sum(list(errors.values()), axis=0), ESTIMATE, COMBINED)
        shares = (ErrorMode(_SHARE_WEIGHT * e, SHARE, name) for name, e in errors.items())
        return replace(modes, low_rank=(total, *shares, *uncertainties))
