"""Each input as a function of a few independent standard normal coordinates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import lapack, solve_triangular

from ...errors import EstimationError
from ...fem.regions import get_region_cells, get_region_facets
from ...fem.space import Space
from ...gp.functions import evaluate_scalar
from ...gp.gaussian import factorize_covariance
from ...gp.kernels import Kernel
from ...linalg.chunks import CHUNK_SIZE, split_into_chunks
from ..kinds import Amplitudes, Coefficient, Dirichlet, Distributed, Flux, Input, Parameter

_CANDIDATE_POINTS = 1500  # from which the centres are selected; factorised in 0.1 s
_MAX_CENTRES, _MAX_MODES = 450, 300  # each mode costs an assembly in every Gauss-Newton step
_RESIDUAL_VARIANCE = 1e-3  # the fraction at any candidate that needs no further centre
_CAPTURED_VARIANCE, _MIN_CAPTURED_VARIANCE = 0.995, 0.9  # by the modes: the target, and the least
_MAX_CACHED_FEATURES = 10 * CHUNK_SIZE  # numbers, for one set of points


class NumberExpansion:
    """A vector of `mean` plus `root` times ξ; its exponential if `is_logarithmic`."""

    def __init__(self, mean: np.ndarray, root: np.ndarray, is_logarithmic: bool = False) -> None:
        self.mean, self.root, self.is_logarithmic = mean, root, is_logarithmic

    @property
    def size(self) -> int:
        return self.root.shape[1]

    def tabulate_latent(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The Gaussian variables' mean (q,), modes (q, size) and further independent std (q,)."""
        return self.mean, self.root, np.zeros(len(self.mean))

    def compute_value(self, xi: np.ndarray | None) -> np.ndarray:
        """At coordinates `xi`; with None, the prior mean."""
        if xi is None:
            latent = self.mean + self.is_logarithmic * (self.root**2).sum(axis=1) / 2
        else:
            latent = self.mean + self.root @ xi
        return np.exp(latent) if self.is_logarithmic else latent


class FieldExpansion:
    """The leading Karhunen-Loève modes of a random field at `points`, by Nyström's method."""

    def __init__(self, name: str, input: Distributed | Coefficient, points: np.ndarray) -> None:
        self._kernel: Kernel = input.kernel
        self._mean = input.mean
        self.is_logarithmic = isinstance(input, Coefficient) and input.positive
        x = points[:, np.random.default_rng(0).permutation(points.shape[1])[:_CANDIDATE_POINTS]]
        gram = self._kernel(x)
        tolerance = _RESIDUAL_VARIANCE * gram.diagonal().mean()
        factor, pivots, rank, _ = lapack.dpstrf(gram, lower=True, tol=tolerance)
        L = np.tril(factor[:, : np.clip(rank, 1, _MAX_CENTRES)])
        variances, axes = (a[..., ::-1] for a in np.linalg.eigh(L.T @ L))
        fractions = np.cumsum(variances[:_MAX_MODES]) / np.trace(gram)
        if fractions[-1] < _MIN_CAPTURED_VARIANCE:
            raise EstimationError(
                f"Input {name!r} is too rough: {len(fractions)} modes hold only "
                f"{fractions[-1]:.0%} of its variance. Use a longer lengthscale or a larger nu."
            )
        self.size = min(int(np.searchsorted(fractions, _CAPTURED_VARIANCE)) + 1, len(fractions))
        self._centres = x[:, pivots[: L.shape[1]] - 1]
        self._weights = solve_triangular(
            L[: L.shape[1]], axes[:, : self.size], lower=True, trans="T"
        )
        self._start_cache()

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "_get_cached_table"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_cache()

    def tabulate_latent(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `NumberExpansion.tabulate_latent`, at `points` (dim, q)."""
        mean, variance, modes = self._tabulate_modes(points, self._weights)
        return mean, modes, np.sqrt((variance - (modes**2).sum(axis=1)).clip(0))

    def compute_value(self, xi: np.ndarray | None) -> Callable[[np.ndarray], np.ndarray]:
        """The field as a function of points (dim, ...); with None, the prior mean."""

        def evaluate_field(x: np.ndarray) -> np.ndarray:
            points = np.asarray(x, float).reshape(len(x), -1)
            if xi is None:
                return evaluate_scalar(self._mean, points).reshape(np.shape(x)[1:])
            # An assembly for each mode comes to the same quadrature points.
            if points.shape[1] * self.size <= _MAX_CACHED_FEATURES:
                mean, _, modes = self._get_cached_table(points.tobytes())
                latent = mean + modes @ xi
            else:
                mean, _, modes = self._tabulate_modes(points, self._weights @ xi[:, None])
                latent = mean + modes[:, 0]
            return (np.exp(latent) if self.is_logarithmic else latent).reshape(np.shape(x)[1:])

        return evaluate_field

    def _start_cache(self) -> None:
        def tabulate_bytes(data: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            points = np.frombuffer(data).reshape(len(self._centres), -1)
            return self._tabulate_modes(points, self._weights)

        self._get_cached_table = lru_cache(maxsize=3)(tabulate_bytes)

    def _tabulate_modes(
        self, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The latent mean and variance at `points`, and these combinations of kernel functions."""
        modes = np.empty((points.shape[1], weights.shape[1]))
        for chunk in split_into_chunks(len(modes), 4 * len(weights)):
            modes[chunk] = self._kernel(points[:, chunk], self._centres) @ weights
        mean = evaluate_scalar(self._mean, points)
        variance = self._kernel.prepare_covariance(points, points)((), ())
        if self.is_logarithmic and not np.all(mean > 0):
            raise ValueError("The mean of a Coefficient with positive=True must be positive.")
        return np.log(mean) - variance / 2 if self.is_logarithmic else mean, variance, modes


type Expansion = NumberExpansion | FieldExpansion
type Values = dict[str, np.ndarray | Callable[[np.ndarray], np.ndarray]]  # of each input, by name


@dataclass(frozen=True, eq=False)
class Coordinates:
    """All inputs' `expansions`, with their coordinates concatenated into one vector ξ."""

    expansions: Mapping[str, Expansion]

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, Input], space: Space) -> Coordinates:
        """Fields are expanded on the nodes of `space` in their regions."""
        return cls({name: _expand_input(name, each, space) for name, each in inputs.items()})

    @property
    def size(self) -> int:
        return sum(each.size for each in self.expansions.values())

    @property
    def slices(self) -> dict[str, slice]:
        """The part of ξ that belongs to each input."""
        ends = np.cumsum([each.size for each in self.expansions.values()])
        pairs = zip(self.expansions.items(), ends, strict=True)
        return {name: slice(end - each.size, end) for (name, each), end in pairs}

    def compute_values(self, xi: np.ndarray | None) -> Values:
        """The inputs at `xi`; with None, their prior means."""
        return {
            name: self.expansions[name].compute_value(None if xi is None else xi[part])
            for name, part in self.slices.items()
        }


def get_input_nodes(input: Input, space: Space) -> np.ndarray:
    """The nodes of `space` in the region of an input that is a field; none for numbers."""
    if isinstance(input, Flux | Dirichlet):
        return np.unique(space.get_facet_nodes(*get_region_facets(space, input.on)))
    if isinstance(input, Distributed | Coefficient):
        return np.unique(space.cells[:, get_region_cells(space, getattr(input, "on", None))])
    return np.zeros(0, int)


def _expand_input(name: str, input: Input, space: Space) -> Expansion:
    if isinstance(input, Parameter):
        mean, std = np.array([input.mean], float), np.array([[input.std]], float)
        if not input.positive:
            return NumberExpansion(mean, std)
        variance = np.log1p((std / mean) ** 2)
        return NumberExpansion(np.log(mean) - variance[0] / 2, np.sqrt(variance), True)
    if isinstance(input, Amplitudes):
        return NumberExpansion(np.asarray(input.mean), factorize_covariance(np.asarray(input.cov)))
    is_bounded = isinstance(input, Distributed) and input.bounded
    if not isinstance(input, Distributed | Coefficient) or is_bounded or input.kernel.missing:
        raise NotImplementedError(
            f"Input {name!r} is a Level, is Uniform, or has a scale left to be fitted. That "
            "needs one basis of Lagrange elements, and no Parameter or Coefficient beside it."
        )
    return FieldExpansion(name, input, space.points[:, get_input_nodes(input, space)])
