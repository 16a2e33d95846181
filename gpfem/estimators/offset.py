"""Centre an estimate on a solution other than the one that it was computed for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from ..gp.gaussian import ESTIMATE
from .base import ErrorEstimate, ErrorMode, ErrorModes, EstimateWrapper

_NEGLIGIBLE_FRACTION = 1e-3  # of the estimated error; about what a correction leaves of it


@dataclass(frozen=True, eq=False)
class OffsetEstimate(EstimateWrapper):
    """The estimate for the solution of the `inner` one plus `offset`, (N,).

    Attributes
    ----------
    data_effect
        The part of the `offset` that is due to data which the inner problem lacks. It is an
        uncertainty, and the rest is an error.
    data_modes
        Further uncertainties, (N,) each.
    """

    offset: np.ndarray
    data_effect: np.ndarray
    data_modes: tuple[np.ndarray, ...] = ()

    @cached_property
    def prolonged_solution(self) -> np.ndarray:
        return self.inner.prolonged_solution + self._prolongation @ self.offset

    @cached_property
    def modes(self) -> ErrorModes:
        modes = list(self.inner.modes.low_rank)
        index = next(i for i, mode in enumerate(modes) if mode.kind == ESTIMATE)
        error = modes[index].vector + self._prolongation @ (self.data_effect - self.offset)
        modes[index] = modes[index]._replace(vector=error)
        uncertainties = (v for v in (self.data_effect, *self.data_modes) if v.any())
        modes += [ErrorMode(self._prolongation @ vector, "data") for vector in uncertainties]
        return ErrorModes(tuple(modes), self.inner.modes.noise_scale)

    @cached_property
    def data_fraction(self) -> float:
        """The L2 norm of `data_effect` over that of the other modes, in the worst field."""
        if not self.data_effect.any():
            return 0.0
        data = self._prolongation @ self.data_effect
        others = np.column_stack([mode.vector for mode in self.inner.modes.low_rank])
        squares = [
            [field.compute_squared_norms(v, False).sum() for v in (data, others)]
            for field in self.field.parts or [self.field]
        ]
        return max(np.sqrt(effect / error) for effect, error in squares if effect)

    def estimate_next_level(self) -> ErrorEstimate:  # type: ignore[override]
        if self.data_fraction > _NEGLIGIBLE_FRACTION:
            raise EstimationError(
                "The matrices determine the load too roughly for a corrected solution. Pass the "
                "lines that assemble them as a function: gpfem.solve(system, basis=basis)."
            )
        return self.inner.estimate_next_level()

    @cached_property
    def _prolongation(self) -> sp.csr_matrix:
        return self.inner.build_projection("galerkin").prolongation
