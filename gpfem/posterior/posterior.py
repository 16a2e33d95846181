"""The user's interface to the distribution of the exact solution."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp
import skfem
from numpy.typing import ArrayLike

from ..conditioning.observations import (
    Locations,
    Observations,
    PointOperator,
    build_observation_rows,
)
from ..conditioning.state import ConditioningState
from ..errors import EstimationError
from ..estimators.base import ErrorEstimate
from ..export.dataset import build_dataset
from ..export.report import Section, render_tables, write_report
from ..export.staging import check_output_path
from ..export.write import save_field
from ..fem.field import Field, get_assembler, get_member_bases
from ..fem.regions import get_region_nodes
from ..fem.types import Basis, Form
from ..fem.views import SOLUTION, View
from ..gp.checks import check_draws, create_generator, get_interval_quantile
from ..gp.gaussian import factorize_covariance
from ..gp.kernels import Kernel
from ..gp.pickling import PickledByValue
from ..linalg.chunks import check_array_size
from ..linalg.precision import TINY
from ..quantities.integrals import as_pointwise_function, integrate_function
from ..quantities.peaks import Peak, Region
from ..quantities.reactions import estimate_reaction
from ..random_field import RandomField
from .decisions import compute_exceedance, sample_exceedance, select_sensor
from .inference import Inference
from .nonlinear import NonlinearPosterior, Seed
from .series_inference import SeriesInference, build_error_prior
from .summary import Quantity, build_sections, describe_discretization

if TYPE_CHECKING:
    import pyvista
    from matplotlib.figure import Figure

_MAX_COVARIANCE_ROWS = 2000  # twice the rows up to which their eigendecomposition is cheap

type FrozenDistribution = Any  # of scipy.stats, which exports no such class


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(PickledByValue):
    """The Gaussian distribution of the exact solution, centred on the finite-element one.

    Get it from ``gpfem.solve(...).posterior``. It is immutable, and repeats exactly.

    Wherever `points` is optional, None means the DOFs, laid out like the solution. Otherwise it
    has shape (dim, n), and values have shape (n,), or (components, n) for a vector field.
    """

    _inference: Inference
    _view: View = field(default_factory=View)

    @property
    def basis(self) -> Basis:
        """The scikit-fem basis of the solution."""
        return self._field.basis

    @property
    def kernel(self) -> Kernel | None:
        """The kernel given as ``prior=``, with its fitted parameters; None for the default."""
        return self._inference.kernel

    def mean(self, points: ArrayLike | None = None) -> np.ndarray:
        """The mean: the finite-element solution, unless corrected or conditioned."""
        u = self._inference.fem_solution
        if points is None and u is not None and self._view == View():
            return u.copy()
        mean = self._inference.distribution.compute_mean(self._field.build_rows(points))
        return self._field.reshape_values(mean, points)

    def std(self, points: ArrayLike | None = None) -> np.ndarray:
        """The standard deviation; √E|e|² for a complex field."""
        std = get_random_field(self).compute_std(self._field.build_rows(points))
        return self._field.reshape_values(std, points)

    def interval(
        self, level: float = 0.95, points: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central credible interval that has probability `level`."""
        half_width, mean = get_interval_quantile(level) * self.std(points), self.mean(points)
        if np.iscomplexobj(mean):
            raise ValueError("A complex field has no interval. Use mean() and std().")
        return mean - half_width, mean + half_width

    def cov(self, points: ArrayLike) -> np.ndarray:
        """The covariance between points, (n, n); for a vector field, of the flattened values."""
        rows = self._field.build_rows(points)
        check_array_size(
            rows.shape[0] ** 2, "Use std() for marginals, or sample() for joint draws."
        )
        order = self._field.reshape_values(np.arange(rows.shape[0]), points).ravel()
        return self._inference.distribution.compute_covariance(rows[order])

    def sample(self, size: int, points: ArrayLike | None = None, seed: Seed = None) -> np.ndarray:
        """Joint samples, (size, ...). Without a `seed` they are the same on every call."""
        check_draws(size)
        rows, inference = self._field.build_rows(points), self._inference
        check_array_size(size * rows.shape[0], "Draw in batches with different seeds.")
        # A row of the covariance costs two solves, and a sample one.
        is_cheaper = points is not None and 0 < 2 * rows.shape[0] < min(size, _MAX_COVARIANCE_ROWS)
        if is_cheaper and inference.is_gaussian and inference.is_real:
            draw_samples = get_random_field(self).draw_from_covariance
        else:
            draw_samples = inference.distribution.draw_samples
        return self._field.reshape_values(draw_samples(rows, size, create_generator(seed)), points)

    def functional(self, form: Form) -> FrozenDistribution:
        """The distribution of a quantity of interest.

        Parameters
        ----------
        form : skfem.LinearForm, skfem.Functional or callable
            A form over the domain, or a function from a basis to a vector, such as
            ``lambda basis: flux.assemble(basis.boundary("outlet"))``. A ``Functional`` may be
            nonlinear, and reads the solution as ``w["u"]``.

        Returns
        -------
        scipy.stats.norm
            Frozen, with the finite-element value as its mean.
        """
        if isinstance(form, skfem.Functional):
            source = self._build_derived_source(as_pointwise_function(form))
            return freeze_normal(*integrate_function(source, get_estimate(self)))
        rows = self._build_rows(form if isinstance(form, dict) else get_assembler(form))[0]
        return freeze_normal(*self._inference.compute_functional(rows, self._view, form))

    def error(self, norm: str = "L2", per_cell: bool = False) -> float | np.ndarray:
        """The estimated size of the error, √E‖e‖².

        Parameters
        ----------
        norm : {"L2", "H1", "energy"}
            "H1" is the seminorm ‖∇e‖, and "energy" is the norm of the problem's own operator.
        per_cell
            Return each cell's part, (cells,); their squares sum to the square of the total.
        """
        if norm not in ("L2", "H1", "energy"):
            raise ValueError(f"norm must be 'L2', 'H1' or 'energy', not {norm!r}.")
        if norm != "energy":
            errors = get_random_field(self).compute_cell_errors(derivative=norm == "H1")
        elif self._view != View():
            raise ValueError("Only the whole solution has an energy norm. Use 'L2'.")
        else:
            errors = self._inference.compute_energy_errors()
        scale = self._inference.scale
        return errors if per_cell else scale * float(np.linalg.norm(errors / scale))

    def corrected(self) -> Posterior:
        """The posterior without the recovery constraint (Proposition 3).

        Its mean is more accurate than the finite-element solution, and has its own error estimate.
        It costs a factorisation in the enriched space, and an assembly one level above that.
        """
        return Posterior(self._inference.correct_mean(), self._view)

    def condition(
        self,
        points: Locations,
        values: ArrayLike | Callable,
        noise_std: ArrayLike | None = 0.0,
        operator: PointOperator = None,
        *,
        noise_cov: ArrayLike | None = None,
    ) -> Posterior:
        """The posterior given ``(operator u)(points) + noise = values``.

        Parameters
        ----------
        points : (dim, n) array, or one or a list of what `functional` takes
            A dict such as ``{"u": form, "source": form}`` sums functionals of several fields.
        values : float, array shaped like ``mean(points)``, or function of the points
        noise_std : float, one for each sensor, or None to fit one for these readings
        operator : optional
            ``gpfem.gp.Field(i)`` for component i, ``Derivative(axis)``, sums and multiples of
            them, or a function as for `derived`.
        noise_cov : (n, n) array, optional
            The covariance of correlated noise, in place of `noise_std`.

        Raises
        ------
        ValueError
            If the readings contradict each other or the model. It names the sensor.
        """
        inference = self._inference
        observations, rows = Observations.from_arguments(
            inference.fields,
            self._view,
            inference.is_real,
            points,
            values,
            noise_std,
            noise_cov,
            operator,
        )
        if not rows.shape[0]:
            return self
        return Posterior(inference.add_observations(observations, rows), self._view)

    @property
    def inputs(self) -> dict[str, Posterior | NonlinearPosterior | FrozenDistribution]:
        """By name, each uncertain input: a posterior for a field, or else a frozen distribution."""
        fields = self._inference.fields
        inputs = {name: self._freeze_parameters(name) for name in fields.parameters}
        for name in (name for name in fields.fields if name != SOLUTION):
            inputs[name] = Posterior(self._inference, View(name))
            if name in fields.logarithms:
                inputs[name] = inputs[name].derived(_get_exponential)
        return inputs

    @property
    def solution(self) -> Posterior:
        """From a part, a derived field or an input: the whole solution, given the same readings."""
        return Posterior(self._inference)

    @property
    def log_marginal_likelihood(self) -> float:
        """The log density of all readings under the prior; 0 without any."""
        return self._inference.compute_log_likelihood()

    @property
    def fitted(self) -> dict[str, float | tuple[float, ...]]:
        """The scales of inputs, by name, and the ``noise_std``, that were left to be fitted."""
        return dict(self._inference.fitted)

    def leave_one_out(self) -> np.ndarray:
        """The error of predicting each reading from the rest, in standard deviations, (n,)."""
        return self._inference.compute_leave_one_out()

    def exceedance(
        self,
        threshold: float,
        points: Locations = None,
        *,
        anywhere: bool = False,
        size: int = 2000,
        seed: Seed = None,
    ) -> float | np.ndarray:
        """The probability of being above `threshold`, at each of the points or functionals.

        With `anywhere`, it is one probability, for their maximum, from `size` joint samples. Then
        `points` may also name a subdomain or a boundary, and None is the whole mesh.
        """
        check_draws(size, least=1)
        if isinstance(points, str) and not anywhere:
            raise ValueError(
                f"For the maximum over {points!r}, pass anywhere=True; else give points."
            )
        field = get_random_field(self)
        if anywhere and (points is None or isinstance(points, str)):
            points = field.field.space.points[:, get_region_nodes(field.field.space, points)]
        rows, shape = self._build_rows(points)
        if not anywhere and self._inference.is_gaussian:
            return compute_exceedance(field, rows, threshold).reshape(shape)
        result = sample_exceedance(field, rows, threshold, anywhere, size, create_generator(seed))
        return float(result) if anywhere else result.reshape(shape)

    def variance_split(self, points: Locations = None) -> dict[str, np.ndarray]:
        """The variance at points or functionals, by source.

        The sources are "mesh" and, where present, "geometry", each step of a simulation, each
        input, and the sensors' "noise".
        """
        rows, shape = self._build_rows(points)
        return {name: v.reshape(shape) for name, v in self._inference.split_variance(rows).items()}

    def next_sensor(
        self, candidates: ArrayLike, noise_std: ArrayLike = 0.0, target: Locations = None
    ) -> np.ndarray:
        """The candidate point, (dim, 1), at which a sensor would remove the most variance.

        That variance is summed over `target`, points, functionals or an input's name; by
        default the candidates.
        """
        if candidates is None:
            raise ValueError("Give the candidates, as points of shape (dim, n).")
        rows, shape = self._build_rows(candidates)
        fields = self._inference.fields
        if not isinstance(target, str):
            targets = None if target is None else self._build_rows(target)[0]
        elif target in fields.names:
            is_field = target in fields.fields
            targets = (
                fields.fields[target].build_rows(None) if is_field else fields.parameters[target]
            )
        else:
            raise ValueError(f"target={target!r} names no input; there are {fields.names}.")
        index = select_sensor(self._inference.distribution, rows, shape[-1], noise_std, targets)
        return np.reshape(candidates, (-1, shape[-1]))[:, [index]].astype(float)

    def split(self) -> tuple[Posterior, ...]:
        """One posterior for each field of a mixed problem; otherwise, this one alone."""
        views = (replace(self._view, part=i) for i in range(len(self._field.parts)))
        return tuple(Posterior(self._inference, view) for view in views) or (self,)

    def derived(self, function: Callable) -> Posterior | NonlinearPosterior:
        """The posterior of a function of the value and gradient, such as a flux or a stress.

        Parameters
        ----------
        function
            ``function(u, w)``, written like a form: ``lambda u, w: -k * grad(u)``. ``w.x`` are
            the positions, and ``w.cells`` their cells, to index arrays of materials by. A mixed
            problem passes each field: ``function(u, p, w)``.

        Returns
        -------
        Posterior or NonlinearPosterior
            The first for a linear function. Its values have shape (..., n). Without points they
            are at the mesh's vertices, averaged over the cells there.
        """
        if not callable(function):
            raise TypeError(f"Give a function such as lambda u, w: grad(u), not {function!r}.")
        if self._field.derive_field(function).is_linear:
            return Posterior(self._inference, replace(self._view, function=function))
        return self._build_nonlinear(function)

    def find_maximum(self, on: Region = None) -> Peak:
        """The largest value of a scalar field, with a credible interval and its location.

        Parameters
        ----------
        on : str, list of str or callable, optional
            Named boundaries or subdomains, or a function from the cells' centres (dim, n) to a
            mask. The default is the whole domain.

        Raises
        ------
        EstimationError
            If the exact maximum is infinite, as at a re-entrant corner. It gives the location.
        """
        return self._build_nonlinear(self._view.function).find_maximum(on)

    def find_minimum(self, on: Region = None) -> Peak:
        """The smallest value; see `find_maximum`."""
        return self._build_nonlinear(self._view.function).find_minimum(on)

    def compute_reaction(
        self, boundary: str | Sequence[str], *, component: int | None = None
    ) -> FrozenDistribution:
        """The force that a named support applies to the body; for a scalar problem, the inflow.

        It comes from the residual of the constrained rows, so it balances the load.

        Returns
        -------
        scipy.stats.norm
            Frozen.
        """
        if self._view != View():
            raise ValueError("Only the whole solution has reactions. Use posterior.solution.")
        prior = get_series_inference(self).state.prior
        if prior.inputs is None:
            return freeze_normal(*estimate_reaction(prior.estimate, boundary, component))
        distribution = self._inference.distribution
        return freeze_normal(
            *prior.inputs.estimate_reaction(prior, distribution, boundary, component)
        )

    def save_report(
        self, path: str | os.PathLike[str], *, quantities: Mapping[str, Quantity] | None = None
    ) -> None:
        """Write a self-contained ``.html`` record of the solution's verification.

        `quantities` are distributions by name, from `functional`, `find_maximum` and the like.
        """
        write_posterior_report(self, path, quantities or {})

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write a ``.vtu``, ``.vtk`` or ``.xdmf`` file for ParaView, whole or not at all.

        It has the point data ``mean``, ``std``, ``lower`` and ``upper``, and the cell data
        ``error`` (in L2) and ``subdomain:<name>``.

        Parameters
        ----------
        path : str or path-like
        order : int, optional
            The order of the cells; by default that of the solution, or of a curved mesh. One more
            shows the interval between the nodes.
        level : float, default 0.95
            The probability between ``lower`` and ``upper``.
        samples : int, default 0
            Add this many samples from `seed`, as ``sample_0``, ``sample_1``, ...
        seed : int, optional
        threshold : float, optional
            Add ``exceedance``: at each point, the probability that the solution is above it.
        derived : dict, optional
            By name, functions as for `derived`: ``{"stress": f}`` adds ``stress_mean``, ...
        names : sequence of str, optional
            A prefix for each field of a mixed problem. By default the first has none, and the
            others ``field1``, ``field2``, ...
        """
        save_field(get_random_field(self), path, **options)

    def to_pyvista(self, **options: Any) -> pyvista.UnstructuredGrid:
        """What `save` writes with these options, as a ``pyvista.UnstructuredGrid``."""
        return build_dataset(get_random_field(self), **options).to_pyvista()

    def plot(self, *, samples: int = 5, cut: bool = True) -> Figure:
        """Draw the mean and its uncertainty, and return the matplotlib figure.

        Parameters
        ----------
        samples
            In 1D, the number of samples to show.
        cut
            In 3D, cut away a quarter of the body to show its inside.
        """
        from ..export.plot import plot_field

        return plot_field(get_random_field(self), samples, cut)

    def __repr__(self) -> str:
        mean = self.mean()
        name, mean = ("|mean|", abs(mean)) if np.iscomplexobj(mean) else ("mean", mean)
        bases = get_member_bases(self.basis)
        return (
            f"<Posterior: {', '.join(type(b.elem).__name__ for b in bases)}, {mean.size:,} DOFs on "
            f"{bases[0].nelems:,} cells; {name} {mean.min():.4g} to {mean.max():.4g}, "
            f"std at DOFs up to {self.std().max():.2g}, L2 error about {self.error():.2g}>"
        )

    def _repr_html_(self) -> str:
        return render_tables([Section("", tables=[describe_discretization(self)])])

    def __getstate__(self) -> dict[str, object]:
        return {"_inference": self._inference, "_view": self._view}

    @cached_property
    def _field(self) -> Field:
        return self._inference.fields.get_field(self._view)

    def _freeze_parameters(self, name: str) -> FrozenDistribution:
        from scipy.stats import lognorm, multivariate_normal

        fields, distribution = self._inference.fields, self._inference.distribution
        root = factorize_covariance(distribution.compute_covariance(fields.parameters[name]))
        mean = distribution.compute_mean(fields.parameters[name])
        if name not in fields.scalars:
            return multivariate_normal(mean, root @ root.T, allow_singular=True)
        normal = freeze_normal(mean.item(), abs(root.item()))
        return (
            lognorm(normal.std(), scale=np.exp(mean.item()))
            if name in fields.logarithms
            else normal
        )

    def _build_derived_source(self, function: Callable) -> RandomField:
        return replace(get_random_field(self), field=self._field.derive_field(function))

    def _build_nonlinear(self, function: Callable | None) -> NonlinearPosterior:
        """For `function`, or the identity, of the field that this one is derived from, if it is."""
        if function is None and self._field.parts:
            raise ValueError("A peak needs a scalar. split() a mixed problem first.")
        base = Posterior(self._inference, replace(self._view, function=None))
        source = base._build_derived_source(function or _get_value)
        is_solution = self._view.name == SOLUTION
        estimate, has_inputs = get_estimate(self) if is_solution else None, self._has_inputs
        return NonlinearPosterior(source, estimate, self._view.part, has_inputs)

    @property
    def _has_inputs(self) -> bool:
        return len(self._inference.fields.names) > 1

    def _build_rows(self, locations: Locations) -> tuple[sp.csr_matrix, tuple[int, ...]]:
        return build_observation_rows(self._inference.fields, self._view, locations)


def build_posterior(
    estimate: ErrorEstimate, u: np.ndarray, projection: str = "galerkin"
) -> Posterior:
    """The posterior of the solution `u` (N,), under the series prior of its error `estimate`."""
    state = ConditioningState(build_error_prior(estimate, projection))
    return Posterior(SeriesInference(state, fem_solution=u))


def write_posterior_report(
    posterior: Posterior,
    path: str | os.PathLike[str],
    quantities: Mapping[str, Quantity],
    *further: Section,
) -> None:
    """Write the report of `Posterior.save_report`, with `further` sections at its end."""
    check_output_path(Path(path), ".html")
    sections = build_sections(
        posterior, get_random_field(posterior), posterior._inference.estimate, quantities
    )
    write_report(path, "Solution verification", [*sections, *further])


def get_random_field(posterior: Posterior) -> RandomField:
    """The field that `posterior` describes, with its distribution."""
    inference = posterior._inference
    return RandomField(posterior._field, inference.distribution, inference.scale)


def _get_value(u: np.ndarray, w: object) -> np.ndarray:
    return u


def _get_exponential(u: np.ndarray, w: object) -> np.ndarray:
    return np.exp(u)


def freeze_normal(mean: float, std: float) -> FrozenDistribution:
    from scipy.stats import norm

    return norm(mean, std or np.sqrt(TINY))  # SciPy has no scale 0


def get_series_inference(posterior: Posterior) -> SeriesInference:
    """The inference behind `posterior`, which must have the series prior."""
    if not isinstance(posterior._inference, SeriesInference):
        raise EstimationError("This needs the default prior. Leave out prior=.")
    return posterior._inference


def get_estimate(posterior: Posterior) -> ErrorEstimate:
    """The error estimate behind `posterior`, which must have the series prior."""
    return get_series_inference(posterior).estimate
