"""Proposition 5 of Pförtner et al.: the prior under which the classical solution is the mean."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False)
class RecoveryPrior:
    """Split any prior (m̃, k̃) along any projection P into two independent parts.

    The result has mean ``P m̃`` and covariance ``P k̃ P' + (I - P) k̃ (I - P)'``. The discrete
    equations see the first part only, and fix it at the classical solution. The second passes
    into the posterior unchanged (Corollary 4).

    Attributes
    ----------
    prior
        A Gaussian with ``mapped``, ``centred`` and ``+``.
    projection
        A linear map P onto the trial space, with ``complement``, which is I - P.
    """

    prior: Any
    projection: Any

    @cached_property
    def resolved(self) -> Any:
        """The part in the trial space: mean ``P m̃``, covariance ``P k̃ P'``."""
        return self.prior.mapped(self.projection)

    @cached_property
    def unresolved(self) -> Any:
        """The part in the kernel of P: mean zero, covariance ``(I - P) k̃ (I - P)'``."""
        return self.prior.centred().mapped(self.projection.complement)

    @cached_property
    def process(self) -> Any:
        """The recovery prior itself, before any conditioning."""
        return self.resolved + self.unresolved
