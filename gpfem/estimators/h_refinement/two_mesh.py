"""The enriched space of any element: the same element on a finer mesh, plus the trial space.

A vector of coefficients is [DOFs on the fine mesh; DOFs of the trial space], and stands for the
sum of the two functions. So V⁺ contains the trial space whether or not the element is nested.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from ...errors import EstimationError
from ...fem.field import Field
from ...gp.gaussian import ESTIMATE
from ...linalg.precision import TINY
from ...linalg.scatter import sum_by_index
from ...mwr.base import OperatorProjection, TrialProjection
from ..base import ErrorMode, ErrorModes, RemainderFractions
from .convergence import ConvergedLevels
from .fields import build_field, find_gradient_null_space
from .levels import LevelPair

# Each pair is for any element, and for a first-order one, whose u⁺ has √¾ of the exact surplus.
_MISSING_SURPLUS = 0.08, (4 / 3) ** 0.5 - 1  # as a fraction of the surplus of u⁺
_NOISE_FACTOR = 1.4, 1.8  # the noise scale over that surplus; gives 95% coverage
_SURPLUS_WEIGHT = 3  # a smooth error below this multiple of the squared surplus converges as fast
REMAINING_FRACTION = 1 / 3  # of the last change, at second order
_GRADING_FRACTION = 0.5  # of what grading changed: the std of what further grading would add
_ROUNDING_FACTOR = 4  # on one sample of the rounding error, which may be small by chance
# Of ê: a finer mesh gains far less than a higher degree.
_REMAINDER_FRACTIONS = RemainderFractions(dense_sensors=0.15, sparse_sensors=0.15)


@dataclass(frozen=True, eq=False)
class TwoMeshEstimate:
    """The part of an `ErrorEstimate` that needs only the solution u⁺ on the finest of the `levels`.

    If the trial space is itself a refinement, `origin` pairs the user's level with it.
    """

    levels: ConvergedLevels
    origin: LevelPair | None

    geometry = None

    remainder_fractions = _REMAINDER_FRACTIONS

    @cached_property
    def prolonged_solution(self) -> np.ndarray:
        return self._prolongation @ self._u

    @cached_property
    def field(self) -> Field:
        pair = self.levels.whole
        if self.origin is None:
            return build_field(pair, pair, self._restriction)
        user = self._user_pair
        return build_field(
            pair, user, sp.hstack([user.restriction, self.origin.restriction], "csr")
        )

    @cached_property
    def modes(self) -> ErrorModes:
        return self._build_mesh_modes()

    def _build_mesh_modes(self) -> ErrorModes:
        """The first mode is the estimate."""
        whole, last = self.levels.whole, self.levels.last
        modes = [ErrorMode(self._extrapolate_error(), ESTIMATE)]
        if last is not whole:  # after several rounds, the remaining error need not follow ê
            remainder = np.append(REMAINING_FRACTION * self._last_change, 0 * self._u)
            modes.append(ErrorMode(remainder, "extrapolation"))
        if (shift := self.levels.grading_shift) is not None:
            modes.append(
                ErrorMode(_GRADING_FRACTION * (self._prolongation @ shift), "extrapolation")
            )
        modes += [ErrorMode(vector, "data") for vector in self._estimate_pinned_offsets()]
        rounding = self._prolongation @ (_ROUNDING_FACTOR * whole.coarse.rounding)
        return ErrorModes((*modes, ErrorMode(rounding, "rounding")), self._compute_noise_scale())

    def build_projection(self, name: str) -> TrialProjection:
        """The L2 projection, as the default: Galerkin's is undefined if B depends on the mesh."""
        if name != "galerkin":
            raise EstimationError(
                f"projection={name!r} needs continuous Lagrange elements, and equations that do "
                "not depend on the mesh size. Leave out projection=."
            )
        fine = aslinearoperator(sp.eye(len(self.levels.whole.fine.u), len(self.prolonged_solution)))
        coarse = aslinearoperator(self._prolongation.T)
        return OperatorProjection(
            self._prolongation, self.levels.whole.l2_projection @ fine + coarse
        )

    @cached_property
    def _prolongation(self) -> sp.csr_matrix:
        fine, coarse = len(self.levels.whole.fine.u), len(self._u)
        return sp.eye(fine + coarse, coarse, -fine, format="csr")

    @cached_property
    def _restriction(self) -> sp.csr_matrix:
        return sp.hstack([self.levels.whole.restriction, sp.eye(len(self._u))], "csr")

    @cached_property
    def _user_pair(self) -> LevelPair:
        """The user's level with the finest."""
        pair, origin = self.levels.whole, self.origin
        if origin is None:
            return pair
        return LevelPair(origin.coarse, pair.fine, origin.refinement.then(pair.refinement))

    @property
    def _last_change(self) -> np.ndarray:
        last = self.levels.last
        return last.fine.u - last.prolongation @ last.coarse.u

    def _extrapolate_error(self) -> np.ndarray:
        """u⁺ - u_h, plus what further refinements would add to the last one."""
        last = self.levels.last
        coarse, fine, volumes = last.coarse, last.fine, last.coarse.space.volumes
        u, remainder = fine.u.copy(), self.levels.extrapolation_factor * last.coarse_error
        for table, finer, surplus in zip(
            coarse.tables, fine.tables, last.surplus_squares, strict=True
        ):
            smooth = (
                volumes @ coarse.compute_mean_squares(table.evaluate_field(last.coarse_error))
            ).sum()
            total = smooth + _SURPLUS_WEIGHT * (volumes @ surplus).sum() + TINY
            remainder[table.indices] *= smooth / total
            missing = _MISSING_SURPLUS[len(find_gradient_null_space(coarse, [table])) > 0]
            u[finer.indices] *= 1 + missing
            remainder[table.indices] -= missing * (coarse.u + last.coarse_error)[table.indices]
        if last is self.levels.whole:
            return np.concatenate([u, remainder - self._u])
        return np.concatenate([u + last.prolongation @ remainder, -self._u])

    def _estimate_pinned_offsets(self) -> list[np.ndarray]:
        """A field that is pinned at one DOF, as a pressure is, shifts by u⁺'s error there."""
        last, offsets = self.levels.last, []
        fine, t, volumes = last.fine, last.coarse.mesh.t, last.fine.space.volumes
        mask = fine.dirichlet_mask
        for table, change in zip(fine.tables, last.compute_differences(last.coarse.u), strict=True):
            if table.is_nodal and mask[table.indices].sum() == 1 and fine.mesh.dim() > 1:
                pinned = last.refinement.parents[mask[table.dofs].any(axis=1)]
                change = change - volumes @ fine.compute_means(change) / volumes.sum()
                near = last.average_on_parents(fine.compute_mean_squares(change))[
                    np.isin(t, t[:, pinned]).any(0)
                ]
                offsets.append(np.zeros_like(self.prolonged_solution))
                offsets[-1][table.indices] = np.sqrt(near.max())
        return offsets

    def _compute_noise_scale(self) -> np.ndarray:
        """Scales for the fine DOFs that make their sum as large as the surplus of u⁺ nearby."""
        pair, fine = self.levels.last, self.levels.whole.fine
        variances, t = np.zeros(len(fine.u)), pair.coarse.mesh.t
        starts = len(t) * np.arange(t.shape[1] + 1)
        incidence = sp.csr_matrix((np.ones(t.size), t.T.ravel(), starts))
        valences = np.maximum(incidence.getnnz(axis=0), 1)[:, None]
        for table, surplus in zip(fine.tables, pair.surplus_squares, strict=True):
            # Where the leading term of the error vanishes, the next is like that of the neighbours.
            nearby = incidence @ (incidence.T @ surplus / valences) / len(t)
            surplus = np.maximum(surplus, nearby / 2)[pair.refinement.parents]
            squares = fine.compute_mean_squares(table.values)
            sizes = squares.sum(axis=1)
            fractions = squares / sizes[:, None]
            per_dof = surplus / np.maximum(fractions.sum(axis=2), 1e-9)
            target = np.einsum("cw,cwn->cn", per_dof, fractions)
            total, size = (
                sum_by_index(table.dofs, a, len(variances))[table.indices] for a in (target, sizes)
            )
            factor = _NOISE_FACTOR[len(find_gradient_null_space(fine, [table])) > 0]
            variances[table.indices] = factor**2 * total / size
        # Dirichlet data are known; only their interpolation has an error.
        interpolation_error = abs(fine.u - pair.prolongation @ (pair.restriction @ fine.u))
        scale = np.where(fine.dirichlet_mask, interpolation_error, np.sqrt(variances))
        return np.concatenate([scale, np.zeros(len(self._u))])

    @property
    def _u(self) -> np.ndarray:
        return self.levels.whole.coarse.u
