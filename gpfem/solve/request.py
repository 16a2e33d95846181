"""The keyword arguments of `solve` that define the posterior."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import EstimationError
from ..estimators.systems import estimate_system_error
from ..fem.constraints import Ties
from ..fem.field import count_dofs, get_member_bases
from ..fem.system import System
from ..fem.types import Basis, SystemFunction
from ..gp.kernels import Kernel
from ..gp.process import GaussianProcess
from ..linalg.cache import solver_cache
from ..linalg.solvers import LinearSolver
from ..posterior import Posterior, build_posterior
from ..posterior.kernel_inference import infer_with_kernel


@dataclass(frozen=True, eq=False)
class PosteriorRequest:
    """See `gpfem.solve`. `function` is the user's ``system``, if there is one."""

    basis: Basis
    function: SystemFunction | None
    prior: Kernel | GaussianProcess | None
    projection: str
    geometry: Any  # a `GeometrySpec`, or the `CurvedDomain` that it gave

    @property
    def dim(self) -> int | None:
        return None if self.basis is None else get_member_bases(self.basis)[0].mesh.dim()

    def build_posterior(
        self,
        system: System,
        u: np.ndarray | None,
        function: SystemFunction | None = None,
        ties: Ties | None = None,
    ) -> Posterior:
        """The posterior of `system`, whose solution is `u`; None if it has too few equations.

        `function` replaces the user's, and `ties` are the constraints of ``mpc``.
        """
        size = count_dofs(self.basis)
        system = system.split_multipliers(size)

        def get_solver() -> LinearSolver:
            return solver_cache.get_entry(system.A, self.dim, self).solver

        problem = self.basis, function or self.function, system
        if self.prior is not None:
            if ties or system.constraints.multiplier_count:
                raise EstimationError(
                    "A system with multipliers, or from mpc, has error bars under the default "
                    "prior only. Leave out prior=."
                )
            return Posterior(
                infer_with_kernel(self.prior, self.projection, *problem, get_solver, u)
            )
        assert u is not None
        solver = get_solver()
        try:
            estimate = estimate_system_error(*problem, solver, u[:size], self.geometry, ties)
        except np.linalg.LinAlgError as error:
            raise EstimationError(
                "The system is singular on an enriched basis, so it does not discretise a "
                "well-posed equation. A pin-jointed truss is such a model, and has no mesh error. "
                "Otherwise, check that system(basis) constrains the DOFs of its argument."
            ) from error
        return build_posterior(estimate, u[:size], self.projection)
