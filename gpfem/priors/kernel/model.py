"""A kernel prior conditioned on the discrete equations, by whichever route suits the mesh."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import scipy.sparse as sp

from ...errors import EstimationError
from ...fem.system import System
from ...gp.functions import Function
from ...gp.kernels import Kernel
from ...gp.spectral import NoSpectrumError
from ...mwr.projections import Projector
from ..recovery import RecoveryPrior
from .exact import DenseProcess, KernelMoments
from .fourier_features import FeatureExpansion, SpectralProcess, build_mesh_features
from .rows import KernelField, Rows
from .stencils import Stencils, scatter_points

# Dense covariances take (quadrature points)² kernel values, and (DOFs)² numbers.
DENSE_POINTS, DENSE_DOFS = 20_000, 2_200
_DENSE_LIMIT_FACTOR = 2  # times those limits, where Fourier features do not apply
_TARGET_POINTS = 14_000, 25_000  # quadrature points to refine to; the second for slow convergence
_POINTS_PER_LINE_CELL = 16  # in 1D; the near-field quadrature supplies the remaining accuracy
_MAX_FEATURE_VALUES = 2e8  # quadrature points times frequencies; bounds the run time
_FREQUENCY_RANGE = 256, 4096  # the std is within 4% with the first count, and 2% with the second
_POINTS_PER_DOF = 8  # the memory of one DOF's projections, as a cost in quadrature points
_PILOT_FREQUENCIES, _PILOT_MIN_POINTS = 64, 50_000  # a fit on a large mesh needs only a rough std
_MIN_VARIANCE_RATIO = 1e-11  # to the prior's; below it, dense covariances lose it to rounding
_PROBE_COUNT = 100  # points at which the median of that ratio is taken


@dataclass(frozen=True, eq=False)
class KernelModel:
    """The prior GP(`mean`, `kernel`), and the equations in `system`.

    `u` is their finite-element solution, or None if there are fewer equations than unknowns.
    """

    kernel: Kernel
    mean: Function
    projector: Projector
    field: KernelField
    system: System
    u: np.ndarray | None

    @cached_property
    def process(self) -> DenseProcess | SpectralProcess:
        """The posterior under the recovery prior."""
        space = self.field.space
        if self.u is None or (self._is_small(1) and not self._has_cancellation):
            return self.exact
        cost = max(
            self.projector.min_point_count, _POINTS_PER_DOF * len(self.system.x)
        )  # in time, or in memory
        try:
            return self.build_spectral_process(
                int(np.clip(_MAX_FEATURE_VALUES / cost / space.component_count, *_FREQUENCY_RANGE))
            )
        except NoSpectrumError as cause:
            if self._is_small(_DENSE_LIMIT_FACTOR):
                return self.exact
            raise EstimationError(
                f"{cause}, which a mesh of {len(self.system.x):,} DOFs needs. Use a coarser mesh, "
                "or sums and products of Matern, SquaredExponential and Wendland kernels."
            ) from None

    @cached_property
    def exact(self) -> DenseProcess:
        """The posterior under the recovery prior, from dense matrices."""
        recovery = RecoveryPrior(self._prior, self._prior.projection)
        if self.u is None:
            return self._condition_on_dirichlet_values(
                self._condition_on_equations(recovery.process)
            )
        return self._condition_on_dirichlet_values(
            replace(recovery.unresolved, mean=self.u)
        )  # Corollary 4

    @cached_property
    def plain(self) -> DenseProcess:
        """The posterior under the prior as it was given (Proposition 3)."""
        return self._condition_on_dirichlet_values(self._condition_on_equations(self._prior))

    def build_spectral_process(self, count: int) -> SpectralProcess:
        """The posterior under the recovery prior, from `count` frequencies."""
        families = build_mesh_features(self.kernel, self.field.space, count)
        projection = self.projector.build_projection(
            int(_MAX_FEATURE_VALUES / 4 / _FREQUENCY_RANGE[1])
            if count == _FREQUENCY_RANGE[1]
            else 0
        )
        expansion = FeatureExpansion(families, projection)
        prior = SpectralProcess(projection=projection, mean=0 * self.system.x, expansion=expansion)
        assert self.u is not None
        posterior = replace(RecoveryPrior(prior, projection).unresolved, mean=self.u)
        return (
            posterior
            if self._dirichlet is None
            else posterior.condition_on_dirichlet_values(self._dirichlet)
        )

    def estimate_variance(self, kernel: Kernel, cells: np.ndarray, X: np.ndarray) -> np.ndarray:
        """The approximate posterior variance at points in cells under another kernel."""
        model = replace(self, kernel=kernel)
        try:
            process: DenseProcess | SpectralProcess = model.build_spectral_process(
                _PILOT_FREQUENCIES
                if self.projector.min_point_count > _PILOT_MIN_POINTS
                else _FREQUENCY_RANGE[0]
            )
        except NoSpectrumError:
            process = model.process
        return process.compute_variance(self.field.build_cell_rows(cells, X))

    @cached_property
    def _prior(self) -> DenseProcess:
        if not self._is_small(_DENSE_LIMIT_FACTOR):
            raise EstimationError(
                f"Under a kernel prior, corrected(), condition() and fewer tests than unknowns "
                f"need dense matrices, of at most {_DENSE_LIMIT_FACTOR * DENSE_DOFS:,} DOFs and "
                f"{_DENSE_LIMIT_FACTOR * DENSE_POINTS:,} quadrature points; here are "
                f"{len(self.system.x):,} and {self.projector.min_point_count:,}. "
                "Use a coarser mesh, or leave out prior=."
            )
        # Integrals of a rough kernel over solid cells converge slowest.
        slow = self.projector.name == "l2" and self.kernel.smoothness < 2
        mesh = self.field.space.mesh
        points = _TARGET_POINTS[slow and mesh.dim() == 3]
        if self.projector.name == "l2" and mesh.dim() == 1:  # the near field does the rest
            points = min(points, _POINTS_PER_LINE_CELL * mesh.nelements)
        P = self.projector.build_projection(points)
        moments = KernelMoments(self.kernel, P)
        return DenseProcess(projection=P, mean=0 * self.system.x, drift=self.mean, moments=moments)

    def _is_small(self, factor: int) -> bool:
        return (
            len(self.system.x) <= factor * DENSE_DOFS
            and self.projector.min_point_count <= factor * DENSE_POINTS
        )

    @property
    def _has_cancellation(self) -> bool:
        """Is (I - P) k (I - P)' so small relative to k that rounding dominates it?"""
        space = self.field.space
        local, total = Stencils.from_points(
            space, *scatter_points(space, _PROBE_COUNT)
        ).compute_variances(self.kernel)
        return bool(np.median(local / total) < _MIN_VARIANCE_RATIO)

    def _condition_on_equations(self, prior: DenseProcess) -> DenseProcess:
        """Observe D̂ c = f̂ and the constraints on c, the DOFs of P u."""
        system, unit = self.system, sp.eye(len(self.system.x), format="csr")
        if self.u is None:
            matrix = sp.vstack(
                [unit[system.dirichlet_mask], system.A @ system.constraints.reduce_vector(unit)],
                "csr",
            )
            values = np.concatenate([system.x[system.dirichlet_mask], system.b])
        else:  # the same information, better conditioned
            matrix, values = unit, self.u
        return prior.add_observations(
            Rows(matrix, self.field.space.points[:, :0], {}, True), values
        )

    @cached_property
    def _dirichlet(self) -> Rows | None:
        """The values at the Dirichlet nodes, unless P keeps them, so that c holds them already."""
        if self.projector.name != "l2" or not self.system.dirichlet_mask.any():
            return None
        return cast(Rows, self.field.build_rows(None))[self.system.dirichlet_mask]

    def _condition_on_dirichlet_values(self, process: DenseProcess) -> DenseProcess:
        if self._dirichlet is None:
            return process
        values = (self.system.x if self.u is None else self.u)[self.system.dirichlet_mask]
        return process.add_observations(self._dirichlet, values)
