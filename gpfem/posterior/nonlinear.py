"""The posterior of a nonlinear pointwise function of the solution."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..estimators.base import ErrorEstimate
from ..export.dataset import build_dataset
from ..export.write import save_field
from ..fem.field import DerivedField
from ..fem.regions import get_region_nodes
from ..gp.checks import check_draws, compute_excess, create_generator, get_interval_quantile
from ..gp.pickling import PickledByValue
from ..linalg.chunks import check_array_size, split_into_chunks
from ..quantities.peaks import Peak, Region, find_peak
from ..quantities.pointwise import EvaluationPoints, PointwiseFunction, Summary
from ..random_field import RandomField

if TYPE_CHECKING:
    import pyvista
    from matplotlib.figure import Figure

type Seed = int | np.random.Generator | None


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearPosterior(PickledByValue):
    """What `Posterior.derived` returns for a nonlinear function, such as von Mises stress.

    It is not Gaussian, and its intervals respect the function's range. Values have shape (..., n).
    Without `points` they are at the mesh's vertices, averaged over the cells there.
    """

    _source: RandomField
    _estimate: ErrorEstimate | None
    _part: int | None
    _has_inputs: bool

    def mean(self, points: ArrayLike | None = None) -> np.ndarray:
        """The function of the posterior mean; by default, of the finite-element solution."""
        return self._summarize_points(points).mean

    def std(self, points: ArrayLike | None = None) -> np.ndarray:
        """The root mean square deviation from `mean`."""
        return self._summarize_points(points).std

    def interval(
        self, level: float = 0.95, points: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ends of a credible interval that has at least probability `level`."""
        return self._summarize_points(points, level)[2:]

    def sample(self, size: int, points: ArrayLike | None = None, seed: Seed = None) -> np.ndarray:
        """Joint samples, (size, ...). Without a `seed` they are the same on every call."""
        check_draws(size)
        located = self._locate_points(points)
        check_array_size(
            size * self._function.output_count * len(located.cells), "Draw in batches."
        )
        return self._function.sample_points(located, size, create_generator(seed))

    def exceedance(
        self,
        threshold: float,
        points: ArrayLike | str | None = None,
        *,
        anywhere: bool = False,
        size: int = 2000,
        seed: Seed = None,
    ) -> float | np.ndarray:
        """As `Posterior.exceedance`, from `size` samples."""
        check_draws(size, least=1)
        if isinstance(points, str) and not anywhere:
            raise ValueError(
                f"For the maximum over {points!r}, pass anywhere=True; else give points."
            )
        if anywhere and (points is None or isinstance(points, str)):
            space = self._function.field.space
            points = space.points[:, get_region_nodes(space, points)]
        located, rng, counts = self._locate_points(points), create_generator(seed), np.zeros(())
        for chunk in split_into_chunks(size, self._function.output_count * len(located.cells)):
            samples = self._function.sample_points(located, chunk.stop - chunk.start, rng)
            above = compute_excess(samples, threshold) > 0
            counts = counts + (
                above.reshape(len(above), -1).any(axis=1) if anywhere else above
            ).sum(axis=0)
        return float(counts / size) if anywhere else counts / size

    def find_maximum(self, on: Region = None) -> Peak:
        """As `Posterior.find_maximum`."""
        return find_peak(self._function, self._estimate, self._part, 1, on, self._has_inputs)

    def find_minimum(self, on: Region = None) -> Peak:
        """As `Posterior.find_minimum`."""
        return find_peak(self._function, self._estimate, self._part, -1, on, self._has_inputs)

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """As `Posterior.save`, with the values averaged at the nodes."""
        save_field(self._source, path, **options)

    def to_pyvista(self, **options: Any) -> pyvista.UnstructuredGrid:
        """What `save` writes with these options."""
        return build_dataset(self._source, **options).to_pyvista()

    def plot(self, *, samples: int = 5, cut: bool = True) -> Figure:
        """As `Posterior.plot`."""
        from ..export.plot import plot_field

        return plot_field(self._source, samples, cut)

    def __repr__(self) -> str:
        mean, std, *_ = self._summarize_points(None)
        return (
            f"<NonlinearPosterior: mean at vertices {mean.min():.4g} to {mean.max():.4g}, "
            f"std up to {std.max():.2g}>"
        )

    @cached_property
    def _function(self) -> PointwiseFunction:
        assert isinstance(self._source.field, DerivedField)
        return PointwiseFunction(self._source.field, self._source.distribution)

    def _locate_points(self, points: ArrayLike | None) -> EvaluationPoints:
        field = self._function.field
        if points is None:
            mesh = field.trial.mesh
            return EvaluationPoints.from_nodes(field, mesh.t, mesh.refdom.p)
        return EvaluationPoints(*field.locate_points(points))

    def _summarize_points(self, points: ArrayLike | None, level: float = 0.95) -> Summary:
        z = get_interval_quantile(level)
        return self._function.summarize_points(self._locate_points(points), z)
