"""Kernels that depend on distance alone: Matérn, squared exponential and Wendland.

Each is f(s) = p(s) exp(-g(s)) with polynomials p and g, in s = |z| and z = (x - y) / length.
With Fⱼ = (s⁻¹ d/ds)ʲ f, the rule ∂Fⱼ/∂zᵢ = zᵢ Fⱼ₊₁ gives every partial derivative in closed form.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from numbers import Real
from typing import ClassVar

import numpy as np

from .functions import Axes
from .kernels import Derivatives, Kernel

# In lengthscales squared. Keeps negative powers of s finite; a higher power of z multiplies each.
_MIN_SQUARED_DISTANCE = 1e-60

# Power -> coefficient. Exact, because the terms that are singular at s = 0 must cancel exactly.
Polynomial = dict[int, Fraction]


@dataclass(frozen=True, kw_only=True)
class Radial(Kernel):
    """A kernel of variance ``scale**2``, with one `lengthscale` or one per axis.

    A parameter that is None is left to be fitted.
    """

    lengthscale: float | tuple[float | None, ...] | None = None
    scale: float | None = None
    _decay: ClassVar[int]  # g(s) = s**_decay / _decay, or compact support if 0

    def __post_init__(self) -> None:
        lengths = np.array(self.lengthscale, dtype=object)
        for name, value in [("scale", self.scale), *(("lengthscale", v) for v in lengths.flat)]:
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ValueError(f"{name} must be positive and finite, or None, not {value!r}.")
        if lengths.ndim:
            object.__setattr__(self, "lengthscale", tuple(lengths.flat))

    @staticmethod
    @abstractmethod
    def _build_polynomial(smoothness: float) -> Polynomial:
        """p, up to a factor."""

    def _get_distance_factor(self) -> float:
        return 1.0

    def _suggest_kernel(self, order: int) -> str:
        return f"Matern with nu >= {order + 0.5}" if order < 5 else "SquaredExponential"

    def compute_rates(self, dim: int) -> np.ndarray:
        """What a step along each axis is multiplied by to give z, (dim,)."""
        lengths = np.array(self.lengthscale, dtype=float)
        if self.scale is None or np.isnan(lengths).any():
            raise ValueError(f"{self} cannot be evaluated yet. Give its lengthscale and scale.")
        if lengths.shape not in ((), (dim,)):
            raise ValueError(f"{self} has {lengths.size} lengthscales for points with dim {dim}.")
        return np.broadcast_to(self._get_distance_factor() / lengths, dim)

    def prepare_covariance(self, x: np.ndarray, y: np.ndarray) -> Derivatives:
        dim, rates = len(x), self.compute_rates(len(x))
        z = [(x[i] - y[i]) * rates[i] for i in range(dim)]
        s = (
            np.abs(z[0])
            if dim == 1
            else np.sqrt(sum((zi * zi for zi in z), start=_MIN_SQUARED_DISTANCE))
        )
        envelope = np.exp(-s if self._decay == 1 else -0.5 * s * s) if self._decay else s < 1
        variance = float(self.scale or 1) ** 2

        @cache
        def evaluate_profile(j: int, factor: float = 1.0) -> np.ndarray:
            low, coefficients = _compute_profile(type(self), self.smoothness, j, dim > 1)
            total = np.full(s.shape, factor * coefficients[0])
            for coefficient in coefficients[1:]:
                total *= s
                total += factor * coefficient
            for _ in range(abs(low)):
                (np.multiply if low > 0 else np.divide)(total, s, out=total)
            return total

        @cache
        def evaluate_partial(axes: Axes, sign: int) -> np.ndarray:
            factor = sign * variance * math.prod(rates[axis] for axis in axes)
            if dim == 1:  # on a line the whole sum is one polynomial
                total = evaluate_profile(len(axes), factor) * envelope
                return total * np.sign(z[0]) if len(axes) % 2 else total
            total = np.zeros(s.shape)
            for count, j, powers in _expand_chain_rule(axes):
                term = evaluate_profile(j) * (factor * count)
                for axis in powers:
                    term *= z[axis]
                total += term
            total *= envelope
            return total

        def evaluate_derivative(dx: Axes, dy: Axes) -> np.ndarray:
            order = max(len(dx), len(dy))
            self._require_smoothness(order, self._suggest_kernel(order))
            return evaluate_partial(tuple(sorted(dx + dy)), (-1) ** len(dy))

        return evaluate_derivative


@dataclass(frozen=True)
class Matern(Radial):
    """The Matérn kernel in s = √(2ν) ‖x - y‖ / lengthscale, with variance ``scale**2``.

    Parameters
    ----------
    nu : {0.5, 1.5, 2.5, 3.5, 4.5}
        The process has ``nu - 1/2`` derivatives.
    lengthscale : float, one float per axis, or None to fit it
    scale : float, or None to fit it
    """

    nu: float = 2.5
    _decay = 1

    def __post_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5, 3.5, 4.5):
            raise ValueError(
                f"nu must be 0.5, 1.5, 2.5, 3.5 or 4.5, not {self.nu}. "
                "For a smoother process, use SquaredExponential."
            )
        super().__post_init__()

    @property
    def smoothness(self) -> float:
        return int(self.nu)

    @staticmethod
    def _build_polynomial(smoothness: float) -> Polynomial:
        p = int(smoothness)
        return {i: Fraction(2**i * math.comb(p, i), math.perm(2 * p, i)) for i in range(p + 1)}

    def _get_distance_factor(self) -> float:
        return math.sqrt(2 * self.nu)


@dataclass(frozen=True)
class SquaredExponential(Radial):
    """``scale**2 * exp(-‖x - y‖**2 / (2 * lengthscale**2))``, with parameters as in `Matern`."""

    smoothness = math.inf
    _decay = 2

    @staticmethod
    def _build_polynomial(smoothness: float) -> Polynomial:
        return {0: Fraction(1)}


@dataclass(frozen=True)
class Wendland(Radial):
    """Wendland's φ₃,ₖ, which vanishes beyond `lengthscale`; for up to three dimensions.

    The process has `k` derivatives, from 0 to 4. The other parameters are as in `Matern`.
    """

    k: int = 2
    _decay = 0

    def __post_init__(self) -> None:
        if self.k not in range(5):
            raise ValueError(f"k must be 0, 1, 2, 3 or 4, not {self.k}.")
        super().__post_init__()

    @property
    def smoothness(self) -> float:
        return self.k

    @staticmethod
    def _build_polynomial(smoothness: float) -> Polynomial:
        k = int(smoothness)
        p = {i: Fraction((-1) ** i * math.comb(k + 2, i)) for i in range(k + 3)}
        for _ in range(k):  # integrate t p(t) from s to 1
            p = {i + 2: -c / (i + 2) for i, c in p.items()}
            p[0] = -sum(p.values(), Fraction(0))
        return p

    def _suggest_kernel(self, order: int) -> str:
        return f"k >= {order}" if order < 5 else super()._suggest_kernel(order)

    def prepare_covariance(self, x: np.ndarray, y: np.ndarray) -> Derivatives:
        if len(x) > 3:
            raise ValueError(f"Wendland is no covariance for dim {len(x)}. Use a TensorProduct.")
        return super().prepare_covariance(x, y)


@cache
def _compute_profile(
    kind: type[Radial], smoothness: float, j: int, divide: bool
) -> tuple[int, list]:
    """The polynomial factor of Fⱼ, or of f⁽ʲ⁾: its lowest power, and coefficients downwards."""
    p = kind._build_polynomial(smoothness)
    p = {i: c / p[0] for i, c in p.items()}
    for _ in range(j):
        new: Polynomial = defaultdict(Fraction)
        for i, c in p.items():
            new[i - 1 - divide] += i * c
            new[i - 1 - divide + kind._decay] -= c if kind._decay else 0
        p = {i: c for i, c in new.items() if c}
    return min(p), [float(p.get(i, 0)) for i in range(max(p), min(p) - 1, -1)]


@cache
def _expand_chain_rule(axes: Axes) -> list[tuple[int, int, Axes]]:
    """The derivative of F₀ along `axes`, as terms count · Fⱼ · (z along each of some axes)."""
    terms: dict[tuple[int, Axes], int] = {(0, ()): 1}
    for axis in axes:
        old, terms = terms, defaultdict(int)
        for (j, powers), count in old.items():
            terms[j + 1, (*powers, axis)] += count
            if axis in powers:  # the axes are sorted, so it is the last
                terms[j, powers[:-1]] += count * powers.count(axis)
    return [(count, j, powers) for (j, powers), count in terms.items()]
