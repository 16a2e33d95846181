"""A solved problem, and the interface for assembling it on other spaces."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ..fem.embedding import Embedding
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis, MatrixLike
from ..linalg.precision import EPS
from ..linalg.solvers import LinearSolver

USE_FUNCTIONAL = "Write the traction as a LinearForm on the boundary, and pass it to functional()."
_MIN_ROUNDING_ULPS = 8  # the rounding error of the smallest solve, in units of the last place


@dataclass(frozen=True, eq=False)
class Problem:
    """The trial space V_h, the system on it, its solver and the finite-element solution u_h.

    `basis` is the user's. If V_h is itself an enrichment of it, `origin` is that embedding.
    """

    basis: Basis
    space: Space
    system: System
    solver: LinearSolver
    u: np.ndarray
    origin: Embedding | None = None

    @cached_property
    def rounding(self) -> float:
        """The size of u_h's rounding errors."""
        size = self.space.partition.reduce_max(float(abs(self.u).max()))
        return EPS * max(_MIN_ROUNDING_ULPS, np.sqrt(self.dof_count)) * size

    @property
    def dof_count(self) -> int:
        """The number of DOFs of V_h on all ranks."""
        return self.space.layout.count_items(len(self.u))

    def embed_user_space(self, embedding: Embedding) -> Embedding:
        """The user's space inside the enriched space of an `embedding` of V_h."""
        if self.origin is None:
            return embedding
        refinement = self.origin.refinement.then(embedding.refinement)
        return Embedding(self.origin.trial, refinement, embedding.space)


@dataclass(frozen=True, eq=False)
class Perturbation:
    """A change of a system's data that is as plausible as the data themselves.

    Attributes
    ----------
    b, x
        What is added to the right-hand side, (n,), and to the Dirichlet data, (N,).
    max_effect
        The largest change of the solution that it may cause, as a multiple of the estimated error.
    min_scale
        The least factor by which it is scaled to meet `max_effect`.
    """

    b: np.ndarray
    x: np.ndarray
    max_effect: float = np.inf
    min_scale: float = 0


class UnconstrainedSystem(NamedTuple):
    """The equations at all N DOFs, with the plausible changes (N,) of any inferred load."""

    A: MatrixLike
    b: np.ndarray
    load_perturbations: list[np.ndarray]


class ProblemModel(Protocol):
    """The continuous problem."""

    def assemble_system(self, embedding: Embedding) -> tuple[System, list[Perturbation]]:
        """Assemble it on the enriched space, with the uncertainty of any inferred data."""

    def assemble_unconstrained(self, embedding: Embedding) -> UnconstrainedSystem:
        """Assemble it with the rows of the constrained DOFs, whose residuals are the reactions."""

    def prepare_next_level(self) -> ProblemModel:
        """The model for estimating the error of u⁺, checked to be still the solved problem."""
