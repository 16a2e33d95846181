"""The posteriors of several right-hand sides, which share what does not depend on the load."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..estimators.subdomain import is_on_subdomain
from ..fem.curved import reconstruct_domain
from ..fem.field import get_member_bases
from ..fem.system import System
from ..fem.types import Basis, SystemFunction
from ..linalg.memo import RecentCache, compute_digest
from ..meshes.geometry import Geometry
from ..posterior import Posterior, PosteriorSequence
from ..problems.form import check_unchanged
from .request import PosteriorRequest

_CACHED_SYSTEMS = 12  # those of one estimate: most on samples or patches, and a few enriched ones


def build_column_posteriors(
    request: PosteriorRequest, system: System, u: np.ndarray
) -> PosteriorSequence:
    """For a `system` whose `b` and `x`, and whose solution `u`, have a column for each load."""
    if not is_on_subdomain(request.basis):
        domain = reconstruct_domain(get_member_bases(request.basis)[0].mesh, request.geometry)
        request = replace(request, geometry=domain or "mesh")
    shared = _SharedFunction(request.function, request.basis, system) if request.function else None
    build = partial(_build_posterior, request, shared, replace(system, cache={}), u)
    return PosteriorSequence(build, u.shape[1])


def _build_posterior(
    request: PosteriorRequest,
    shared: _SharedFunction | None,
    system: System,
    u: np.ndarray,
    index: int,
) -> Posterior:
    function = partial(shared.assemble_column, index) if shared else None
    column = replace(system, b=system.b[:, index].copy(), x=system.x[:, index].copy())
    return request.build_posterior(column, u[:, index].copy(), function=function)


@dataclass(eq=False)
class _SharedFunction:
    """Calls the user's `function` once for each enriched basis, and hands out its columns.

    `solved` is its system on the `user_basis`.
    """

    function: SystemFunction
    user_basis: Basis
    solved: System
    _cache: RecentCache[System] = field(default_factory=lambda: RecentCache(_CACHED_SYSTEMS))
    _checked_index: int | None = None

    def assemble_column(self, index: int, basis: Basis) -> tuple:
        members = get_member_bases(basis)
        # A basis with a replaced method is a probe, which the key does not tell from the original.
        is_probe = any(callable(getattr(type(b), key, None)) for b in members for key in vars(b))
        if basis is self.user_basis:
            system = self.solved
        elif is_probe:
            system = System.from_arguments(*self.function(basis))
        else:
            arrays = (a for b in members for a in (b.X, b.element_dofs))
            key = type(basis), compute_digest(Geometry.from_mesh(members[0].mesh).nodes, *arrays)
            system = self._cache.get_entry(key, partial(self._assemble_system, index, basis))
        return system.A, system.b[:, index], system.x[:, index], system.constraints.free_dofs

    def _assemble_system(self, index: int, basis: Basis) -> System:
        """A column that calls the function first checks that it has not changed since the solve."""
        if index != self._checked_index:
            current = System.from_arguments(*self.function(self.user_basis))
            check_unchanged(self.solved, current)
            self._checked_index = index
        return System.from_arguments(*self.function(basis))
