"""One column of one basis's result, across the reruns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...linalg.precision import EPS
from ...linalg.scatter import sum_by_index
from ..h_refinement.levels import LevelPair, MeshLevel
from .function import Divisors
from .reruns import Reruns

_MIN_ROUNDING_ULPS = 100  # of a simulation; otherwise one for each unknown, as in a 2D solve
# A DOF that two meshes agree on to this fraction of its own value, as a penalty gives, or to the
# second fraction of its field's size, is prescribed.
_PRESCRIBED_RTOL, _PRESCRIBED_ATOL = 1e-9, 1e-13


@dataclass(frozen=True, eq=False)
class Column:
    """Column `index` of the result for the basis at position `member`."""

    reruns: Reruns
    member: int
    index: int

    @property
    def solution(self) -> np.ndarray:
        """What the user has, (N,)."""
        return self.reruns.solutions[self.member][:, self.index]

    def get_solution(self, level: int, divisors: Divisors) -> np.ndarray:
        return self.reruns.get_solutions(level, divisors)[self.member][:, self.index]

    def build_pair(self, coarse: int, fine: int, divisors: Divisors) -> LevelPair:
        """The solutions on two levels, with the same steps."""
        pair = self.reruns.hierarchy.get_pair(self.member, coarse, fine)
        first = self._attach_solution(pair.coarse, self.get_solution(coarse, divisors))
        last = self._attach_solution(pair.fine, self.get_solution(fine, divisors))
        if fine == coarse + 1:
            sizes = self._spread_sizes(first)
            tolerance = _PRESCRIBED_RTOL * abs(first.u) + _PRESCRIBED_ATOL * sizes
            is_free = abs(pair.restriction @ last.u - first.u) > tolerance
            last = replace(last, dirichlet_mask=abs(pair.prolongation) @ is_free == 0)
        return replace(pair, coarse=first, fine=last)

    def compute_norms(self, u: np.ndarray) -> np.ndarray:
        """About the L2 norm of each field of `u`, (N,), on the user's mesh."""
        return np.sqrt(self.compute_products(u, u))

    def compute_products(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """The real inner product of each field, with the diagonal of the mass matrix."""
        return np.bincount(self.field_indices, self._weights * (u.conj() * v).real)

    @cached_property
    def field_indices(self) -> np.ndarray:
        """The field of each of the user's DOFs, (N,)."""
        out = np.zeros(len(self.solution), int)
        for index, table in enumerate(self._first_level.tables):
            out[table.indices] = index
        return out

    @property
    def _first_level(self) -> MeshLevel:
        return self.reruns.hierarchy.get_level(self.member, 0)

    @cached_property
    def _weights(self) -> np.ndarray:
        level = self._first_level
        volumes, size = level.space.volumes[:, None], len(level.u)
        squares = ((t.dofs, level.compute_mean_squares(t.values).sum(axis=1)) for t in level.tables)
        return np.sum([sum_by_index(dofs, volumes * s, size) for dofs, s in squares], axis=0)

    def _attach_solution(self, level: MeshLevel, u: np.ndarray) -> MeshLevel:
        level = replace(level, u=u)
        ulps = max(_MIN_ROUNDING_ULPS, len(u))
        return replace(level, rounding=ulps * EPS * (abs(u) + self._spread_sizes(level)))

    def _spread_sizes(self, level: MeshLevel) -> np.ndarray:
        """At each DOF, the mean magnitude of its field."""
        out = np.zeros(len(level.u))
        for table in level.tables:
            out[table.indices] = abs(level.u[table.indices]).mean()
        return out
