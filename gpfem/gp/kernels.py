"""Covariance functions with exact derivatives, and their sums and products."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .functions import Axes, Function, as_points, evaluate_function

_COVARIANCE_RTOL = 1e-12  # of the largest entry; the rounding error of a computed covariance

Derivatives = Callable[[Axes, Axes], np.ndarray]


class Kernel(ABC):
    """A covariance function. Kernels add, and a positive number times one scales its variance."""

    __array_ufunc__ = None

    @property
    @abstractmethod
    def smoothness(self) -> float:
        """How many derivatives, along any axes, the process has."""

    @abstractmethod
    def prepare_covariance(self, x: np.ndarray, y: np.ndarray) -> Derivatives:
        """Return ``(dx, dy) -> ∂ₓ∂ᵧk(x, y)`` for ``(dim, ...)`` arrays that broadcast.

        The derivatives share their work, so the arrays returned must not be written to.
        """

    def __call__(
        self, x: ArrayLike, y: ArrayLike | None = None, *, dx: Axes = (), dy: Axes = ()
    ) -> np.ndarray:
        """Evaluate the kernel, or a derivative of it, between two sets of points.

        Parameters
        ----------
        x, y : (dim, n) and (dim, m) arrays
            `y` defaults to `x`.
        dx, dy : tuple of int
            The axes to differentiate along in each argument: ``(0, 0)`` is ∂²/∂x₀².

        Returns
        -------
        (n, m) array
        """
        x, y = as_points(x), as_points(x if y is None else y)
        if not (isinstance(dx, tuple) and isinstance(dy, tuple)):
            raise TypeError(f"dx and dy are tuples of axes, such as (0,); not {dx!r} and {dy!r}.")
        if len(x) != len(y) or not all(0 <= axis < len(x) for axis in dx + dy):
            raise ValueError(
                f"Points of shapes {x.shape} and {y.shape} must be (dim, n) and (dim, m), "
                f"with the derivatives' axes {dx + dy} below dim."
            )
        return self.prepare_covariance(x[:, :, None], y[:, None, :])(dx, dy)

    @property
    def missing(self) -> tuple[str, ...]:
        """The names of the parameters left out, in the order in which `filled` asks for them."""
        names: list[str] = []

        def record_name(name: str) -> float:
            names.append(name)
            return 1.0

        self.fill_parameters(record_name)
        return tuple(names)

    def fill_parameters(self, value: Callable[[str], float]) -> Self:
        """Return a copy with ``value(name)`` for each ``"lengthscale"`` or ``"scale"`` left out."""

        def fill_parameter(name: str, old: object) -> object:
            if isinstance(old, tuple):
                return tuple(fill_parameter(name, item) for item in old)
            if isinstance(old, Kernel):
                return old.fill_parameters(value)
            return float(value(name)) if old is None and name in ("lengthscale", "scale") else old

        new = copy.copy(self)
        vars(new).update({name: fill_parameter(name, old) for name, old in vars(self).items()})
        return new

    def __add__(self, other: Kernel) -> Kernel:
        return Sum((self, other), (1.0, 1.0)) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, factor: float) -> Kernel:
        if isinstance(factor, Kernel) or not 0 < factor < math.inf:
            raise ValueError(
                f"A kernel can be multiplied by a positive number, not by {factor}. "
                "For a product over axes, use TensorProduct."
            )
        return Sum((self,), (float(factor),))

    __rmul__ = __mul__

    def _require_smoothness(self, order: int, remedy: str) -> None:
        if order > self.smoothness:
            raise ValueError(
                f"{self} is too rough: it has smoothness {self.smoothness}, "
                f"and a derivative of order {order} needs smoothness {order}. Use {remedy}."
            )


@dataclass(frozen=True)
class Sum(Kernel):
    """A weighted sum of kernels, as ``+`` and ``*`` build it."""

    kernels: tuple[Kernel, ...]
    weights: tuple[float, ...]

    @property
    def smoothness(self) -> float:
        return min(kernel.smoothness for kernel in self.kernels)

    def prepare_covariance(self, x: np.ndarray, y: np.ndarray) -> Derivatives:
        terms = [
            (w, k.prepare_covariance(x, y)) for w, k in zip(self.weights, self.kernels, strict=True)
        ]
        return lambda dx, dy: np.asarray(sum(w * term(dx, dy) for w, term in terms))


@dataclass(frozen=True, init=False)
class TensorProduct(Kernel):
    """The product of one kernel per axis; the last takes all the axes that remain.

    Each factor needs only the smoothness of its own axes. A product has a single amplitude, so
    scales left out are 1, unless all are: then the first is fitted.
    """

    factors: tuple[Kernel, ...]

    def __init__(self, *factors: Kernel) -> None:
        if not factors or not all(isinstance(factor, Kernel) for factor in factors):
            raise TypeError(f"Call TensorProduct(kernel, kernel, ...), not with {factors}.")
        unset = [i for i, k in enumerate(factors) if getattr(k, "scale", 1) is None]
        chosen: list = list(factors)
        for i in unset[len(unset) == len(factors) :]:
            chosen[i] = replace(chosen[i], scale=1.0)
        object.__setattr__(self, "factors", tuple(chosen))

    @property
    def smoothness(self) -> float:
        return min(factor.smoothness for factor in self.factors)

    def prepare_covariance(self, x: np.ndarray, y: np.ndarray) -> Derivatives:
        count = len(self.factors)
        if len(x) < count:
            raise ValueError(f"A product of {count} kernels needs points with dim >= {count}.")
        groups = [range(i, i + 1 if i < count - 1 else len(x)) for i in range(count)]
        factors = [
            cache(k.prepare_covariance(x[g], y[g]))
            for k, g in zip(self.factors, groups, strict=True)
        ]

        def evaluate_derivative(dx: Axes, dy: Axes) -> np.ndarray:
            first, *rest = (
                factor(*(tuple(a - group[0] for a in axes if a in group) for axes in (dx, dy)))
                for factor, group in zip(factors, groups, strict=True)
            )
            return math.prod(rest, start=first)

        return evaluate_derivative


@dataclass(frozen=True, eq=False)
class Parametric(Kernel):
    """The kernel φ(x)ᵀΣφ(y) of a few features with uncertain amplitudes.

    Parameters
    ----------
    features : callable
        Maps ``(dim, n)`` points to ``(m, n)`` values. Under a differential operator it is called
        as ``features(x, derivative=axes)``.
    covariance : float, (m,) or (m, m) array
        Σ, or its diagonal.
    """

    features: Function
    covariance: ArrayLike = 1.0
    smoothness = math.inf

    def __post_init__(self) -> None:
        sigma = np.array(self.covariance, dtype=float)
        require_covariance(sigma if sigma.ndim > 1 else np.diag(sigma.ravel()), "covariance")
        object.__setattr__(self, "covariance", sigma)

    def prepare_covariance(self, x: np.ndarray, y: np.ndarray) -> Derivatives:
        def evaluate_features(z: np.ndarray, axes: Axes) -> np.ndarray:
            values = np.atleast_2d(evaluate_function(self.features, z.reshape(len(z), -1), axes))
            return values.T.reshape(*z.shape[1:], len(values))

        def evaluate_derivative(dx: Axes, dy: Axes) -> np.ndarray:
            left, sigma = evaluate_features(x, dx), np.asarray(self.covariance)
            if sigma.shape[:1] not in ((), left.shape[-1:]):
                raise ValueError(f"{left.shape[-1]} features, but Σ has shape {sigma.shape}.")
            left = left @ sigma if sigma.ndim == 2 else left * sigma
            return np.einsum("...i,...i", left, evaluate_features(y, dy))

        return evaluate_derivative


@dataclass(frozen=True)
class Wiener(Kernel):
    """Brownian motion from the origin, min(x, y); in several dimensions, the Brownian sheet."""

    smoothness = 0

    def prepare_covariance(self, x: np.ndarray, y: np.ndarray) -> Derivatives:
        if (x < 0).any() or (y < 0).any():
            raise ValueError("The Wiener process starts at 0. Shift the points to x >= 0.")

        def evaluate_derivative(dx: Axes, dy: Axes) -> np.ndarray:
            order = max(len(dx), len(dy))
            self._require_smoothness(order, f"Matern(nu={order + 0.5})")
            return np.minimum(x, y).prod(axis=0)

        return evaluate_derivative


def require_covariance(matrix: np.ndarray, name: str) -> None:
    """Raise unless `matrix` is symmetric and positive semidefinite."""
    tolerance = _COVARIANCE_RTOL * np.abs(matrix).max(initial=0.0)
    if not (
        matrix.shape == (len(matrix),) * 2
        and np.isfinite(tolerance)
        and (np.abs(matrix - matrix.T) <= tolerance).all()
        and (np.linalg.eigvalsh(matrix) >= -tolerance).all()
    ):
        raise ValueError(f"{name} must be a finite, symmetric, positive semidefinite matrix.")
