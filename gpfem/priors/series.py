"""The default prior: a series over V⁺ whose scales are measured on the problem."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from ..errors import EstimationError
from ..estimators.base import ErrorModes
from ..fem.space import Space
from ..gp.conditioning import Conditioning
from ..gp.gaussian import Gaussian, compute_squared_norms
from ..linalg.chunks import CHUNK_SIZE, split_into_chunks
from ..linalg.scatter import multiply_gathered, stack_tiles, take_scaled_rows
from ..linalg.threads import limit_blas_threads
from ..mwr.base import TrialProjection
from .recovery import RecoveryPrior

_NOISE_WEIGHT = 0.5  # on γ; the least that keeps 95% coverage where ê crosses zero
_MAX_UNSTORED_ENTRIES = 2  # of rows, for each DOF of V⁺; with more, it pays to store the sketch
_MAX_DIRICHLET_WORK = 2e9  # Dirichlet nodes times DOFs of V⁺: about a minute


def build_series_prior(mean: np.ndarray, modes: ErrorModes) -> Gaussian:
    """ũ = u_h + ξ₀ ê + Σ ξₖ dₖ + ½ Σ γᵢ ξᵢ χᵢ over the basis χᵢ of V⁺ (empirical Bayes).

    The estimated error ê dominates integrals, and the dₖ are its uncertainty. The last sum keeps
    the interval open where ê crosses zero: γᵢ is the size of ê's hierarchical surplus there.
    """
    vectors = np.column_stack([mode.vector for mode in modes.low_rank])
    noise = aslinearoperator(sp.diags(_NOISE_WEIGHT * modes.noise_scale))
    return Gaussian(mean, vectors, noise, labels=tuple(mode.label for mode in modes.low_rank))


def condition_series_prior(
    mean: np.ndarray, modes: ErrorModes, projection: TrialProjection, space: Space | None = None
) -> Gaussian:
    """The series' recovery prior given the discrete equations, whose solution is `mean`.

    By Corollary 4, that is `mean` plus the part of the prior in the kernel of the `projection`.
    `space` is V⁺, if it is a nodal space.
    """
    prior = build_series_prior(mean, modes)
    if projection.preserves_modes:
        noise = RecoveryPrior(prior.drop_modes(), projection).unresolved.noise
        scales = _NOISE_WEIGHT * modes.noise_scale
        return ProjectedSeries(
            mean, prior.modes, noise, scales, projection, space, labels=prior.labels
        )
    error = RecoveryPrior(prior, projection).unresolved
    if projection.dirichlet_rows is not None:
        error = _condition_on_dirichlet_values(error, projection.dirichlet_rows)
    return Gaussian(mean, error.modes, error.noise, labels=prior.labels)


def _condition_on_dirichlet_values(error: Gaussian, rows: sp.csr_matrix) -> Gaussian:
    """A centred `error`, given that it vanishes at the Dirichlet nodes, which are its `rows`.

    The gain comes from the noise alone. The modes were measured, and would otherwise collapse.
    """
    count = rows.shape[0]
    if np.iscomplexobj(error.modes) or count * len(error.mean) > _MAX_DIRICHLET_WORK:
        raise EstimationError(
            f"projection='l2' conditions on each of the {count:,} Dirichlet values, which needs a "
            "real problem on a mesh of moderate size. Leave out projection=."
        )
    gram = error.drop_modes().compute_covariance(rows)
    conditioning = Conditioning().add_observations(np.empty((0, count)), gram, np.zeros(count))
    whitened = aslinearoperator(conditioning.whiten_vectors(np.eye(count))) @ aslinearoperator(rows)
    identity = aslinearoperator(sp.eye(len(error.mean)))
    return error.mapped(identity - error.noise @ error.noise.H @ whitened.H @ whitened)


@dataclass(frozen=True, eq=False)
class ProjectedSeries(Gaussian):
    """A Gaussian whose noise is (I - P) diag(`scales`). It stores its sketch in the trial space."""

    scales: np.ndarray
    projection: TrialProjection
    space: Space | None

    def _get_probe_seeds(self) -> np.ndarray:
        """Seeds from the nodes' positions, so that `std` does not depend on their numbering."""
        seeds = super()._get_probe_seeds()
        if self.space is not None:
            count = self.space.component_count
            nodal = self.space.node_hashes[:, None] + np.arange(count, dtype="u8")
            seeds[: nodal.size] = nodal.ravel()
        return seeds

    @cached_property
    def sketch(self) -> np.ndarray:
        signs, scales, coefficients = self._projected_probes

        def compute_rows(dofs: slice) -> np.ndarray:
            projected = self.projection.prolongation[dofs] @ coefficients
            return np.hstack([self.modes[dofs], scales[dofs, None] * signs[dofs] - projected])

        return stack_tiles(len(self.mean), signs.shape[1] // 2, compute_rows)

    def compute_variance(self, rows: sp.csr_matrix) -> np.ndarray:
        if rows.nnz > _MAX_UNSTORED_ENTRIES * len(self.mean):
            return super().compute_variance(rows)
        signs, scales, coefficients = self._projected_probes
        get_probes = partial(take_scaled_rows, signs, scales)

        def compute_tile(tile: slice) -> np.ndarray:
            block = rows[tile]
            projected = block @ self.projection.prolongation @ coefficients
            noise = multiply_gathered(block, get_probes) - projected
            return compute_squared_norms(block @ self.modes) + compute_squared_norms(noise)

        return stack_tiles(rows.shape[0], 4 * rows.nnz // max(rows.shape[0], 1), compute_tile)

    @cached_property
    @limit_blas_threads()
    def _projected_probes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probes' signs and scales, and their projections in the trial basis."""
        (signs, size), P = self.probes, self.projection.relax_accuracy()
        scales, row_count = size * self.scales, len(signs)
        if self.space is not None:  # all ranks must use the same groups
            row_count = self.space.partition.reduce_max(row_count)
        groups = split_into_chunks(signs.shape[1], min(row_count, CHUNK_SIZE // 2) // 4)
        coefficients = [P.compute_coefficients(signs[:, group], scales) for group in groups]
        return signs, scales, np.hstack(coefficients) if groups[1:] else coefficients[0]
