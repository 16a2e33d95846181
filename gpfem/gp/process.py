"""The meshless Gaussian process: a prior, and the linear observations that condition it."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .checks import Seed, check_draws, create_generator, get_interval_quantile
from .conditioning import Conditioning, add_noise, require_memory, validate_noise
from .fitting import guess_parameters, maximize_likelihood
from .functionals import Functionals, Where, build_functionals, evaluate_observations
from .functions import Function
from .kernels import Kernel
from .operators import Operator
from .pickling import PickledByValue
from .prior import Data, Prior, Source, identity_pullback
from .trial import Projection

_BATCH_SIZE = 4096  # functionals per query; bounds the memory of the cross-covariance
_MIN_STD = 1e-150  # scipy.stats.norm needs a positive scale


class GaussianProcess(PickledByValue):
    """A Gaussian process that can be conditioned on any linear observation. Immutable.

    Wherever a method takes ``(dim, n)`` `points`, it also takes `n` functionals such as integrals,
    and with ``operator=D`` it applies to D u instead of u.

    Parameters
    ----------
    kernel
        A `lengthscale` or `scale` left out is fitted to the observations by marginal likelihood.
    mean
        A number or a function of the points. Under a differential operator it is called as
        ``mean(x, derivative=axes)``.

    Examples
    --------
    >>> from gpfem import GaussianProcess, Laplacian, SquaredExponential
    >>> gp = GaussianProcess(SquaredExponential(lengthscale=1.0, scale=1.0))
    >>> gp = gp.condition([0, 1], 0.0).condition(np.linspace(0, 1, 9), 2.0, operator=-Laplacian())
    >>> gp.mean([0.5]).round(4)
    array([0.25])
    """

    def __init__(self, kernel: Kernel, mean: Function = 0.0) -> None:
        if not isinstance(kernel, Kernel) or not (callable(mean) or np.ndim(mean) == 0):
            raise TypeError(
                "GaussianProcess takes a kernel, such as Matern(2.5), and a mean that is a number "
                f"or a function; not {kernel!r} and {mean!r}."
            )
        self._set_state(Prior((Source(kernel, mean, identity_pullback),)))

    def _set_state(
        self,
        prior: Prior,
        data: tuple[Data, ...] = (),
        conditioning: Conditioning | None = None,
        field: int | None = None,
    ) -> GaussianProcess:
        # `conditioning` is None until the parameters are fitted; `split` selects `field`.
        if not data and not any(kernel.missing for kernel in prior.kernels):
            conditioning = Conditioning()
        self._prior, self._data, self._conditioning, self._field = prior, data, conditioning, field
        return self

    @staticmethod
    def _from_state(
        prior: Prior,
        data: tuple[Data, ...] = (),
        conditioning: Conditioning | None = None,
        field: int | None = None,
    ) -> GaussianProcess:
        return object.__new__(GaussianProcess)._set_state(prior, data, conditioning, field)

    @staticmethod
    def joint(*processes: GaussianProcess) -> GaussianProcess:
        """Independent priors as the fields of one process; ``Field(i)`` reads the i-th.

        An operator without a `Field` applies to the first.
        """
        priors = [process._get_unconditioned_prior() for process in processes]
        sources: tuple[Source, ...] = ()
        fields = 0
        for prior in priors:
            labels = {fields + i: i for i in range(prior.fields)}
            sources += prior.mapped(partial(Functionals.relabel_fields, fields=labels), 1).sources
            fields += prior.fields
        return GaussianProcess._from_state(Prior(sources, fields))

    def split(self) -> tuple[GaussianProcess, ...]:
        """One process per field. Each keeps all observations of the joint process."""
        fields = range(self._prior.fields) if self._field is None else [self._field]
        return tuple(
            self._from_state(self._prior, self._data, self._conditioning, i) for i in fields
        )

    def mapped(self, linear: Operator | Projection | list[Operator]) -> GaussianProcess:
        """The prior of T u, for a projection or an operator; a list gives correlated fields."""
        prior = self._get_unconditioned_prior()
        if isinstance(linear, Projection):
            return self._from_state(prior.mapped(linear.__rmatmul__, prior.fields))
        operators = [linear] if isinstance(linear, Operator) else list(linear)

        def pull_back(L: Functionals) -> Functionals:
            terms = (L.relabel_fields({i: 0}) @ operator for i, operator in enumerate(operators))
            return sum(terms, Functionals(len(L), ()))

        return self._from_state(prior.mapped(pull_back, len(operators)))

    def centred(self) -> GaussianProcess:
        """The prior with the same covariance and mean zero."""
        prior = self._get_unconditioned_prior()
        return self._from_state(
            replace(prior, sources=tuple(s._replace(mean=0.0) for s in prior.sources))
        )

    def __add__(self, other: GaussianProcess) -> GaussianProcess:
        """The sum of two independent priors."""
        a, b = self._get_unconditioned_prior(), other._get_unconditioned_prior()
        if a.fields != b.fields:
            raise ValueError(f"Cannot add processes with {a.fields} and {b.fields} fields.")
        return self._from_state(Prior(a.sources + b.sources, a.fields))

    def condition(
        self,
        points: Where,
        values: Function,
        noise_std: ArrayLike | None = 0.0,
        operator: Operator | None = None,
        *,
        noise_cov: ArrayLike | None = None,
    ) -> GaussianProcess:
        """Return the process conditioned also on ``(operator u)(points) + noise = values``.

        Parameters
        ----------
        points : (dim, n) array, or n functionals
        values : float, (n,) array or function
            A function is read at the points, or through the functionals.
        noise_std : float, (n,) array, or None to fit one for these observations
        operator : Operator, optional
        noise_cov : (n, n) array, optional
            The covariance of correlated noise, in place of `noise_std`.
        """
        L = self._build_query(points, operator)
        require_memory(len(L) + sum(len(old.values) for old in self._data))
        noise = validate_noise(len(L), 0.0 if noise_std is None else noise_std, noise_cov)
        unknown = noise_std is None and noise_cov is None
        return self._add_observations(
            Data(L, evaluate_observations(points, values), None if unknown else noise)
        )

    def mean(self, points: Where, *, operator: Operator | None = None) -> np.ndarray:
        """The ``(n,)`` means."""
        gp, conditioning = self._fitted
        batches = self._split_batches(self._build_query(points, operator))
        return np.concatenate(
            [
                gp._prior.compute_mean(L) + conditioning.weights @ gp._compute_cross_covariance(L)
                for L in batches
            ]
        )

    def std(self, points: Where, *, operator: Operator | None = None) -> np.ndarray:
        """The ``(n,)`` standard deviations."""
        gp, conditioning = self._fitted
        batches = self._split_batches(self._build_query(points, operator))
        variances = [
            conditioning.compute_variance(
                gp._prior.compute_variance(L), gp._compute_cross_covariance(L)
            )
            for L in batches
        ]
        return np.sqrt(np.concatenate(variances))

    def cov(self, points: Where, *, operator: Operator | None = None) -> np.ndarray:
        """The ``(n, n)`` covariance."""
        (gp, conditioning), L = self._fitted, self._build_query(points, operator)
        require_memory(len(L))
        whitened = conditioning.whiten_vectors(gp._compute_cross_covariance(L))
        lower = np.tril(gp._prior.compute_covariance([L], L, lower=True) - whitened.T @ whitened)
        return lower + np.tril(lower, -1).T

    def interval(
        self, level: float = 0.95, points: Where | None = None, *, operator: Operator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ``(lower, upper)`` ends of the central credible interval at each point."""
        quantile = get_interval_quantile(level)
        if points is None:
            raise ValueError("Points must be an array of shape (dim, n), not None.")
        width = quantile * self.std(points, operator=operator)
        mean = self.mean(points, operator=operator)
        return mean - width, mean + width

    def sample(
        self, size: int, points: Where, seed: Seed = None, *, operator: Operator | None = None
    ) -> np.ndarray:
        """Joint draws, ``(size, n)``. Without a `seed` they are the same on every call."""
        check_draws(size)
        variances, modes = np.linalg.eigh(self.cov(points, operator=operator))
        draws = create_generator(seed).standard_normal((size, len(modes)))
        return self.mean(points, operator=operator) + draws * variances.clip(0) ** 0.5 @ modes.T

    def functional(self, form: Functionals) -> Any:
        """The frozen ``scipy.stats.norm`` of one functional, such as ``integral([0, 1])``."""
        from scipy.stats import norm

        if not isinstance(form, Functionals) or len(form) != 1:
            raise ValueError(
                "Give one functional, such as integral([0, 1]) or weak(linear_form, basis). "
                "For several, use mean and cov."
            )
        return norm(self.mean(form)[0], max(self.std(form)[0], _MIN_STD))

    @property
    def log_marginal_likelihood(self) -> float:
        """The log density of all the observations under the prior."""
        return self._fitted[1].log_marginal_likelihood

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The distinct kernels of the prior, with their fitted parameters."""
        return self._fitted[0]._prior.kernels

    def _get_unconditioned_prior(self) -> Prior:
        if self._data or self._field is not None:
            raise ValueError(
                "Only priors are joined, mapped or added. Condition or split afterwards."
            )
        return self._prior

    def _build_query(self, points: Where, operator: Operator | None) -> Functionals:
        L = build_functionals(points, operator)
        if self._field is None:
            return self._prior.validate_fields(L)
        return replace(self._prior, fields=1).validate_fields(L).relabel_fields({0: self._field})

    @staticmethod
    def _split_batches(L: Functionals) -> list[Functionals]:
        """Split a long query, so that its cross-covariance stays small."""
        return [L[start : start + _BATCH_SIZE] for start in range(0, max(1, len(L)), _BATCH_SIZE)]

    def _compute_cross_covariance(self, L: Functionals) -> np.ndarray:
        return self._prior.compute_covariance([old.functionals for old in self._data], L)

    def _add_observations(self, new: Data) -> GaussianProcess:
        prior, L, conditioning = self._prior, new.functionals, None
        if self._conditioning is not None and new.noise is not None:
            gram = prior.compute_covariance([L], L, lower=True)
            add_noise(gram, new.noise)
            residual = new.values - prior.compute_mean(L)
            conditioning = self._conditioning.add_observations(
                self._compute_cross_covariance(L), gram, residual, prior.compute_magnitude(L)
            )
        return self._from_state(prior, (*self._data, new), conditioning, self._field)

    @cached_property
    def _fitted(self) -> tuple[GaussianProcess, Conditioning]:
        """This process with every parameter that was left out fitted to all its observations."""
        if self._conditioning is not None:
            return self._from_state(self._prior, self._data, self._conditioning), self._conditioning

        def fill_parameters(parameters: np.ndarray) -> GaussianProcess:
            rest = iter(parameters)
            gp = self._from_state(self._prior.fill_parameters(lambda name: next(rest)))
            for L, values, noise in self._data:
                noise = np.full(len(L), next(rest) ** 2) if noise is None else noise
                gp = gp._add_observations(Data(L, values, noise))
            return gp

        starts, search_bounds = guess_parameters(self._prior, self._data)
        return fill_parameters(
            maximize_likelihood(
                lambda p: fill_parameters(p).log_marginal_likelihood, starts, search_bounds
            )
        )._fitted


def get_kernel_and_mean(prior: object) -> tuple[Kernel, Function]:
    """The kernel and mean of a kernel, or of an unconditioned and unmapped process."""
    if isinstance(prior, Kernel):
        return prior, 0.0
    if isinstance(prior, GaussianProcess) and not prior._data:
        first, *others = prior._prior.sources
        if not others and first.pullback is identity_pullback:
            return first.kernel, first.mean
    raise TypeError(
        f"prior= takes a kernel, such as Matern(2.5), or GaussianProcess(kernel, mean=...); not "
        f"{prior!r}. Add kernels rather than processes, and condition the posterior afterwards."
    )
