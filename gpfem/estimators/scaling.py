"""Estimate the error of a problem whose solution is so large or small that its square is not."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..fem.system import System
from ..fem.types import Basis, SystemFunction
from .base import ErrorModes, EstimateWrapper

_MAX_EXPONENT = 128  # binary; sums of fourth powers stay finite within 2^±128


def select_scale(u: np.ndarray) -> float:
    """1, or the power of two nearest to the size of `u` if that is extreme."""
    exponent = int(np.frexp(abs(u).max(initial=0))[1])
    return float(np.ldexp(1.0, exponent - 1)) if abs(exponent) > _MAX_EXPONENT else 1.0


def scale_system(system: System, scale: float) -> System:
    """The system whose solution is in units of `scale`."""
    return replace(system, b=system.b / scale, x=system.x / scale)


def scale_function(function: SystemFunction, scale: float) -> SystemFunction:
    """The same for the user's ``system(basis)``."""

    def assemble_scaled(basis: Basis) -> tuple:
        system = scale_system(System.from_arguments(*function(basis)), scale)
        return system.A, system.b, system.x, system.constraints.free_dofs

    return assemble_scaled


@dataclass(frozen=True, eq=False)
class RescaledEstimate(EstimateWrapper):
    """The estimate for `scale` times the solution of the `inner` one."""

    scale: float

    @cached_property
    def prolonged_solution(self) -> np.ndarray:
        return self.scale * self.inner.prolonged_solution

    @cached_property
    def modes(self) -> ErrorModes:
        modes = self.inner.modes
        low_rank = (mode._replace(vector=self.scale * mode.vector) for mode in modes.low_rank)
        return ErrorModes(tuple(low_rank), self.scale * modes.noise_scale)
