"""The user's interface to the posterior on a distributed mesh."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import scipy.sparse as sp
import skfem
from numpy.typing import ArrayLike

from ..conditioning.joint import Joint
from ..conditioning.state import ConditioningState
from ..errors import SERIAL_ROUTE, EstimationError
from ..estimators.p_enrichment.estimate import PEnrichmentEstimate
from ..export.dataset import build_dataset
from ..export.parallel import stage_piece
from ..fem.field import get_assembler
from ..fem.types import Basis, Form
from ..fem.views import View
from ..gp.checks import get_interval_quantile
from ..gp.gaussian import MESH
from ..posterior.nonlinear import NonlinearPosterior
from ..posterior.posterior import FrozenDistribution, Posterior, freeze_normal, get_random_field
from ..posterior.series_inference import SeriesInference, build_error_prior
from ..priors.series import ProjectedSeries
from ..quantities.peaks import Region
from ..quantities.pointwise import PointwiseFunction
from .estimate import DistributedModel
from .matrix import DofLayout
from .partition import get_mesh_partition
from .peaks import DistributedPeak, find_distributed_peak
from .points import evaluate_at_points

_REASSEMBLY_RTOL = 1e-12  # the rounding error between two sums of a functional's terms


class _DistributedSeries(ProjectedSeries):
    """This rank's entries of the series. Its probes are those of the serial mesh."""

    def compute_covariance(self, rows: sp.csr_matrix) -> np.ndarray:
        """Of `rows` that are loads."""
        layout = self._get_layout()
        modes = layout.space.partition.reduce_sum(rows @ self.modes)
        noise = layout.sum_loads(self.noise.rmatmat(rows.T.toarray()))
        return modes @ modes.T + layout.space.partition.reduce_sum(noise.T @ noise)

    def _count_noise_columns(self) -> int:
        return self._get_layout().sizes[1]

    def _get_noise_indices(self) -> np.ndarray:
        return self._get_layout().numbers

    def _get_layout(self) -> DofLayout:
        assert self.space is not None
        return DofLayout(self.space)


class _DistributedInference(SeriesInference):
    scale = 1.0  # that of the whole solution; a rank's part may be far smaller


@dataclass(frozen=True, eq=False, repr=False)
class DistributedPosterior:
    """A `Posterior` on a distributed mesh, or that of a field derived from it.

    Arrays are for this rank's part, or for its `points`, which may lie in any part. Numbers and
    distributions are for the whole mesh. All methods are collective, except the solution's `mean`,
    `std` and `interval` without `points`.
    """

    _inference: SeriesInference
    _estimate: PEnrichmentEstimate
    _model: DistributedModel
    _local: Posterior | NonlinearPosterior
    _function: Callable | None = None

    @classmethod
    def from_estimate(
        cls, estimate: PEnrichmentEstimate, model: DistributedModel
    ) -> DistributedPosterior:
        prior = build_error_prior(estimate)
        series = _DistributedSeries(**vars(prior.distribution.parts[MESH]))
        series.compute_variance(sp.eye(1, len(series.mean), format="csr"))  # the collective part
        state = ConditioningState(replace(prior, distribution=Joint({MESH: series})))
        inference = _DistributedInference(state, fem_solution=estimate.problem.u)
        return cls(inference, estimate, model, Posterior(inference))

    @property
    def basis(self) -> Basis:
        """The distributed basis of the solution."""
        return self._model.assembler.basis

    def mean(self, points: ArrayLike | None = None) -> np.ndarray:
        """See `Posterior.mean`."""
        return self._evaluate_statistic(self._local.mean, points)

    def std(self, points: ArrayLike | None = None) -> np.ndarray:
        """See `Posterior.std`."""
        if points is not None or self._function is None or not isinstance(self._local, Posterior):
            return self._evaluate_statistic(self._local.std, points)
        with self._share_errors():  # that of the average, and not the average of the cells'
            field, sketch = get_random_field(self._local).field, self._inference.distribution.sketch
            columns = field.reshape_values((field.build_rows(None) @ sketch).T, None)
            return np.linalg.norm(self._average_over_ranks(columns), axis=0)

    def interval(
        self, level: float = 0.95, points: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """See `Posterior.interval`."""
        if points is None and isinstance(self._local, Posterior):
            half_width, mean = get_interval_quantile(level) * self.std(), self.mean()
            return mean - half_width, mean + half_width
        lower, upper = self._evaluate_statistic(partial(self._local.interval, level), points)
        return lower, upper

    def error(self, norm: str = "L2", per_cell: bool = False) -> float | np.ndarray:
        """See `Posterior.error`. With `per_cell`, the result is for this rank's cells."""
        with self._share_errors():
            if not isinstance(self._local, Posterior):
                raise ValueError("A nonlinear derived field has no norm of its error. Use std().")
            errors = self._local.error(norm, per_cell=True)
            total = self._estimate.space.partition.reduce_sum(np.sum(np.square(errors)))
            return errors if per_cell else float(np.sqrt(total))

    def functional(self, form: Form) -> FrozenDistribution:
        """See `Posterior.functional`."""
        with self._share_errors():
            local = self._get_solution_posterior("functional")
            if isinstance(form, skfem.Functional):
                return local.functional(form)
            assemble, assemble_loads = get_assembler(form), self._model.assembler.assemble_loads
            weights, by_chunks = assemble_loads(assemble, None, False), False
            with suppress(Exception):  # a chunk lacks parts of the domain
                by_chunks = self._is_close(assemble_loads(assemble, None, True), weights)
            rows = sp.csr_matrix(assemble_loads(assemble, self._estimate.embedding, by_chunks))
            return freeze_normal(
                *self._inference.compute_functional(rows, View(), lambda _: weights)
            )

    def compute_reaction(
        self, boundary: str | Sequence[str], *, component: int | None = None
    ) -> FrozenDistribution:
        """See `Posterior.compute_reaction`."""
        with self._share_errors():
            local = self._get_solution_posterior("compute_reaction")
            self._model.prepare_next_level()
            return local.compute_reaction(boundary, component=component)

    def derived(self, function: Callable) -> DistributedPosterior:
        """See `Posterior.derived`. ``w.cells`` are indices of this rank's cells."""
        with self._share_errors():
            local = self._get_solution_posterior("derived").derived(function)
            if self._estimate.space.partition.reduce_any(isinstance(local, NonlinearPosterior)):
                source = get_random_field(Posterior(self._inference, View(function=function)))
                local = NonlinearPosterior(source, self._estimate, None, False)
            return replace(self, _local=local, _function=function)

    def find_maximum(self, on: Region = None) -> DistributedPeak:
        """See `Posterior.find_maximum`."""
        return self._find_peak(1, on)

    def find_minimum(self, on: Region = None) -> DistributedPeak:
        """See `Posterior.find_minimum`."""
        return self._find_peak(-1, on)

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write a ``.pvtu`` file for ParaView, and beside it a ``.vtu`` file for each rank.

        The `options` are those of `Posterior.save`, except `samples`. If a rank fails to write its
        file, none is replaced.
        """
        communicator = get_mesh_partition(self._estimate.space).communicator
        with self._share_errors():
            if options.get("samples"):
                _raise_unsupported("save(samples=...)")
            source = get_random_field(Posterior(self._inference, View(function=self._function)))
            data = build_dataset(source, **options)
            if len(set(communicator.gather_values((*data.point_data, *data.cell_data)))) > 1:
                raise ValueError("The ranks' arrays differ. Pass the same options on all ranks.")
            with stage_piece(Path(path), data, communicator.rank, communicator.size):
                communicator.check_errors()

    def __getattr__(self, name: str) -> object:
        if not name.startswith("_") and hasattr(Posterior, name):
            _raise_unsupported(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __reduce__(self) -> NoReturn:
        _raise_unsupported("Pickling")

    def __repr__(self) -> str:
        space = self._estimate.problem.space
        communicator = get_mesh_partition(space).communicator
        return (
            f"<DistributedPosterior: {type(self.basis.elem).__name__}, {space.cell_count:,} cells; "
            f"rank {communicator.rank} of {communicator.size} has {space.mesh.nelements:,}>"
        )

    @contextmanager
    def _share_errors(self) -> Iterator[None]:
        communicator = get_mesh_partition(self._estimate.space).communicator
        with communicator.share_errors():
            yield
        communicator.destroy_garbage()

    def _get_solution_posterior(self, method: str) -> Posterior:
        if self._function is not None or not isinstance(self._local, Posterior):
            raise ValueError(f"Call {method} on the solution's posterior, not on a derived field.")
        return self._local

    def _evaluate_statistic(self, evaluate: Callable, points: ArrayLike | None) -> np.ndarray:
        if points is None and self._function is None:
            return evaluate(None)
        with self._share_errors():
            if points is None:
                return self._average_over_ranks(np.asarray(evaluate(None)))
            return evaluate_at_points(self._estimate.space, evaluate, points)

    def _average_over_ranks(self, values: np.ndarray) -> np.ndarray:
        """From averages over this rank's cells at each vertex, to those over all cells."""
        trial = self._estimate.problem.space
        counts, layout = np.bincount(trial.mesh.t.ravel()), trial.partition.vertices
        return layout.sum_shared(counts * values) / layout.sum_shared(counts)

    def _is_close(self, first: np.ndarray, second: np.ndarray) -> bool:
        reduce_max = self._estimate.space.partition.reduce_max
        return reduce_max(abs(first - second).max()) <= _REASSEMBLY_RTOL * reduce_max(
            abs(first).max()
        )

    def _find_peak(self, sign: int, on: Region) -> DistributedPeak:
        with self._share_errors():
            field = self._estimate.field.derive_field(self._function or _get_value)
            function = PointwiseFunction(field, self._inference.distribution)
            return find_distributed_peak(function, self._estimate, sign, on)


def _get_value(u: np.ndarray, w: object) -> np.ndarray:
    return u


def _raise_unsupported(name: str) -> NoReturn:
    raise EstimationError(f"{name} is not supported on a distributed mesh. {SERIAL_ROUTE}")
