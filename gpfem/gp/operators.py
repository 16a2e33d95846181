"""Linear differential operators that add, scale and compose."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np

from .functions import Axes, Function, evaluate_function, evaluate_scalar

# An operator at some points: (field, axes) -> the coefficient of that derivative at each point.
Terms = dict[tuple[int, Axes], np.ndarray]


@dataclass(frozen=True, eq=False)
class Operator:
    """A linear differential operator D.

    ``A + B``, ``A - B`` and ``A @ B`` are operators, and so is ``c * A`` for a number, a value
    per point or a function of the points. Differentiating a function, as in ``A @ (c * B)``,
    calls ``c(x, derivative=axes)``.
    """

    expand_terms: Callable[[np.ndarray, Axes], Terms]  # (x, axes) -> the terms of ∂^axes D at x
    __array_ufunc__ = None

    def compose_terms(self, outer: Terms, x: np.ndarray) -> Terms:
        """The terms of `outer` applied to D u."""
        if any(field for field, _ in outer):
            raise ValueError("D u is one field. Put Field last, as in Laplacian() @ Field(1).")
        return _collect_terms(
            (key, c * d)
            for (_, axes), c in outer.items()
            for key, d in self.expand_terms(x, axes).items()
        )

    def __matmul__(self, inner: Operator) -> Operator:
        if not isinstance(inner, Operator):
            return NotImplemented
        return Operator(lambda x, axes: inner.compose_terms(self.expand_terms(x, axes), x))

    def __add__(self, other: Operator) -> Operator:
        if not isinstance(other, Operator):
            raise TypeError(f"Cannot add {other!r} to an operator. For c u, write c * Field(0).")
        return Operator(
            lambda x, axes: _collect_terms(
                t for D in (self, other) for t in D.expand_terms(x, axes).items()
            )
        )

    def __rmul__(self, coefficient: Function) -> Operator:
        if not callable(coefficient):
            coefficient = np.array(coefficient)

        def apply_leibniz_rule(x: np.ndarray, axes: Axes) -> Iterable:
            for chosen in product((False, True), repeat=len(axes)):
                coefficient_axes = tuple(a for a, take in zip(axes, chosen, strict=True) if take)
                remaining = tuple(a for a, take in zip(axes, chosen, strict=True) if not take)
                c = evaluate_scalar(coefficient, x, coefficient_axes)
                yield from ((key, c * d) for key, d in self.expand_terms(x, remaining).items())

        return Operator(lambda x, axes: _collect_terms(apply_leibniz_rule(x, axes)))

    def __mul__(self, number: float) -> Operator:
        if isinstance(number, Operator) or callable(number) or np.ndim(number):
            raise TypeError("Compose operators with @, and put a coefficient on the left: c * D.")
        return self.__rmul__(number)

    def __neg__(self) -> Operator:
        return -1.0 * self

    def __sub__(self, other: Operator) -> Operator:
        return self + -other


def Field(index: int) -> Operator:
    """The value of one field of a joint process. ``Field(0)`` is the identity."""
    return Operator(lambda x, axes: {(index, axes): np.ones(x.shape[1])})


def Derivative(*axes: int) -> Operator:
    """A partial derivative: ``Derivative(0, 0, 1)`` is ∂³/∂x₀²∂x₁."""

    def expand_terms(x: np.ndarray, outer_axes: Axes) -> Terms:
        if not all(axis in range(len(x)) for axis in axes):
            raise ValueError(f"Points with dim {len(x)} have no axes {axes}; axes count from 0.")
        return {(0, tuple(sorted(axes + outer_axes))): np.ones(x.shape[1])}

    return Operator(expand_terms)


def Laplacian(*, first_axis: int = 0) -> Operator:
    """The sum of the second derivatives along all axes from `first_axis` on."""

    def expand_terms(x: np.ndarray, outer_axes: Axes) -> Terms:
        remaining = (Derivative(i, i) for i in range(first_axis + 1, len(x)))
        return sum(remaining, Derivative(first_axis, first_axis)).expand_terms(x, outer_axes)

    return Operator(expand_terms)


def NormalDerivative(normals: Function) -> Operator:
    """n · ∇, for one ``(dim,)`` normal, ``(dim, n)`` normals, or a function that gives them."""

    def expand_terms(x: np.ndarray, outer_axes: Axes) -> Terms:
        n = evaluate_function(normals, x) if callable(normals) else np.atleast_1d(normals)
        if len(n) != len(x):
            raise ValueError(f"Normals of shape {n.shape} do not suit points of shape {x.shape}.")
        first, *remaining = (n[i] * Derivative(i) for i in range(len(x)))
        return sum(remaining, first).expand_terms(x, outer_axes)

    return Operator(expand_terms)


def Heat(diffusivity: Function = 1.0) -> Operator:
    """∂ₜ - diffusivity Δ, with time on axis 0."""
    return Derivative(0) - diffusivity * Laplacian(first_axis=1)


def Wave(speed: Function = 1.0) -> Operator:
    """∂ₜ² - speed² Δ, with time on axis 0."""
    return Derivative(0, 0) - speed * (speed * Laplacian(first_axis=1))


def _collect_terms(terms: Iterable[tuple[tuple[int, Axes], np.ndarray]]) -> Terms:
    """Add up like terms. Those that vanish go, so that they ask for no smoothness."""
    total: Terms = {}
    for key, coefficient in terms:
        total[key] = total.get(key, 0.0) + coefficient
    return {key: coefficient for key, coefficient in total.items() if coefficient.any()}
