"""Trial functions, and projections onto their span (Definition 2)."""

import copy
from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from .functionals import Functionals
from .functions import Axes, Function

_MAX_CONDITION = 1e13  # of the projection's matrix; above it, under three digits are correct


class Projection:
    """The projection P onto the span of `trial` that leaves the functionals `preserved` unchanged.

    ``Projection(trial, at(nodes))`` interpolates, and ``integral(edges, test=trial)`` gives the L2
    projection (Example 6). Of a joint process it projects the first field.

    Attributes
    ----------
    trial
        A family of `m` functions: ``trial(x, derivative=())`` has shape ``(m, n)``.
    coefficients
        The `m` functionals c with P u = Σ cᵢ[u] trialᵢ.
    """

    def __init__(self, trial: Function, preserved: Functionals) -> None:
        matrix = preserved(trial).reshape(len(preserved), -1)
        if matrix.shape[0] != matrix.shape[1] or np.linalg.cond(matrix) > _MAX_CONDITION:
            raise ValueError(
                f"These {matrix.shape[0]} functionals do not determine the {matrix.shape[1]} trial "
                "functions. Give as many, and independent: distinct nodes, or enough quadrature."
            )
        self.trial, self.coefficients = trial, np.linalg.inv(matrix) @ preserved
        self._complement = False

    @property
    def complement(self) -> Projection:
        """I - P."""
        other = copy.copy(self)
        other._complement = not self._complement
        return other

    def __rmatmul__(self, outer: Functionals) -> Functionals:
        first = outer.relabel_fields({0: 0})
        rest = outer.relabel_fields({field: field for field in outer.fields - {0}})
        if not first.parts:
            return first if self._complement else rest
        projected = first(self.trial).reshape(len(outer), -1) @ self.coefficients
        return first - projected if self._complement else rest + projected


def chebyshev(count: int, *box: ArrayLike) -> Function:
    """The first `count` Chebyshev polynomials on each interval of `box`, and their products."""

    def evaluate_family(x: np.ndarray, order: int, ends: np.ndarray) -> np.ndarray:
        polynomials = (np.polynomial.Chebyshev.basis(i, ends) for i in range(count))
        return np.array([p.deriv(order)(x) for p in polynomials])

    return _build_tensor_products(evaluate_family, box)


def fourier(count: int, *box: ArrayLike) -> Function:
    """The first `count` of 1, sin, cos, sin 2·, ... with each interval of `box` as the period."""

    def evaluate_family(x: np.ndarray, order: int, ends: np.ndarray) -> np.ndarray:
        i = np.arange(count)[:, None]
        rate = 2 * np.pi * ((i + 1) // 2) / (ends[-1] - ends[0])
        return rate**order * np.cos(rate * (x - ends[0]) + (order - i % 2) * np.pi / 2)

    return _build_tensor_products(evaluate_family, box)


def splines(degree: int, *edges: ArrayLike) -> Function:
    """The B-splines on a grid with the given edges along each axis. Degree 1 gives the hats."""
    from scipy.interpolate import BSpline

    def evaluate_family(x: np.ndarray, order: int, e: np.ndarray) -> np.ndarray:
        if order > degree:
            raise ValueError(f"A derivative of order {order} needs splines of degree {order}.")
        knots = np.pad(e, degree, mode="edge")
        return BSpline(knots, np.eye(len(e) + degree - 1), degree)(x, order).T

    return _build_tensor_products(evaluate_family, edges)


def _build_tensor_products(
    family: Callable[..., np.ndarray], grids: tuple[ArrayLike, ...]
) -> Function:
    """All products of one function per axis; the last axis runs fastest."""
    edges = [np.array(grid, dtype=float) for grid in grids]

    def evaluate_products(x: np.ndarray, derivative: Axes = ()) -> np.ndarray:
        if len(x) != len(edges):
            raise ValueError(f"Trial functions on {len(edges)} axes got points of shape {x.shape}.")
        factors = (family(x[i], derivative.count(i), e) for i, e in enumerate(edges))
        return reduce(lambda a, b: (a[:, None] * b).reshape(-1, x.shape[1]), factors)

    return evaluate_products
