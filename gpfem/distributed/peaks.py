"""The maximum over a distributed mesh: the largest of the ranks' maxima."""

from dataclasses import dataclass, field

import numpy as np

from ..estimators.base import ErrorEstimate
from ..fem.space import Space
from ..quantities.peaks import Peak, Region, find_peak
from ..quantities.pointwise import PointwiseFunction
from ..quantities.singularities import check_bounded
from .communicator import Communicator
from .partition import get_mesh_partition


@dataclass(frozen=True, eq=False, repr=False)
class DistributedPeak:
    """As `Peak`, and equal on all ranks but for `cell_errors`, which are this rank's.

    `interval` is collective at a `level` other than 0.95.
    """

    location: np.ndarray
    cell_errors: np.ndarray
    _mean: float
    _sign: int
    _local: Peak | None
    _communicator: Communicator
    _intervals: dict[float, tuple[float, float]] = field(default_factory=dict)

    std, __repr__ = Peak.std, Peak.__repr__

    def mean(self) -> float:
        """The peak of the finite-element solution."""
        return self._mean

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The ends of a credible interval for the exact peak."""
        if level not in self._intervals:
            with self._communicator.share_errors():
                ends = np.full(2, -np.inf)
                if self._local:
                    ends = self._sign * np.array(self._local.interval(level))
                lower, upper = self._sign * self._communicator.reduce_value(ends, np.maximum)
            self._intervals[level] = float(lower), float(upper)
        return self._intervals[level]


def find_distributed_peak(
    function: PointwiseFunction, estimate: ErrorEstimate, sign: int, on: Region
) -> DistributedPeak:
    """The maximum of `sign` times the `function`, `on` a region."""
    trial = function.field.trial
    partition, local = get_mesh_partition(trial), None
    is_empty = _is_empty(trial, on)
    # If the region is empty on all ranks, `find_peak` raises.
    if not partition.reduce_any(not is_empty) or not is_empty:
        local = find_peak(function, estimate, None, sign, on, has_inputs=False)
    else:  # `find_peak` makes this one collective call
        errors = np.full(trial.mesh.nvertices, -np.inf)
        check_bounded(estimate, None, function.field.function, sign, errors, 0)
    peaks = partition.communicator.gather_values((local.mean(), local.location) if local else None)
    mean, location = max(filter(None, peaks), key=lambda peak: sign * peak[0])
    cell_errors = np.zeros(trial.mesh.nelements)
    peak = DistributedPeak(location, cell_errors, mean, sign, local, partition.communicator)
    least = min(sign * end for end in peak.interval())
    if local and max(sign * end for end in local.interval()) >= least:
        cell_errors[:] = local.cell_errors
    return peak


def _is_empty(space: Space, on: Region) -> bool:
    """Whether `on` is a region with no cell on this rank."""
    if callable(on):
        return not np.any(on(space.geometry.nodes.mean(axis=1)))
    groups = (space.mesh.subdomains or {}) | (space.mesh.boundaries or {})
    names = on if isinstance(on, list | tuple) else [on]
    return all(name in groups and not len(groups[name]) for name in names)
