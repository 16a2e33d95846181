"""Points, and functions of them that may know their derivatives.

A derivative is named by the axes that it is taken along: ``()`` is the value and ``(0, 0, 1)``
is ∂³/∂x₀²∂x₁. A function is a number, a callable ``f(x)``, or a callable
``f(x, derivative=())`` that can also be differentiated.
"""

import inspect
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

Axes = tuple[int, ...]
type Function = ArrayLike | Callable[..., ArrayLike]


def as_points(points: ArrayLike) -> np.ndarray:
    """Return a ``(dim, n)`` copy of `points`; a flat array holds points on a line."""
    if np.iscomplexobj(points):
        raise ValueError("Points must be real. Give each coordinate a row of a (dim, n) array.")
    x = np.array(points, dtype=float, ndmin=2)
    if points is None or x.ndim != 2:
        raise ValueError(f"Points must be an array of shape (dim, n), not {np.shape(points)}.")
    if not np.isfinite(x).all():
        index = np.argmin(np.isfinite(x).all(axis=0))
        raise ValueError(f"Point {index} is {x[:, index]}. Remove it, or make it finite.")
    return x


def evaluate_function(function: Function, x: np.ndarray, axes: Axes = ()) -> np.ndarray:
    """Evaluate a derivative of `function` at `x`: ``(n,)``, or ``(m, n)`` for `m` functions."""
    if not callable(function) and not (axes and np.ndim(function)):
        values = np.asarray(0.0 if axes else function)
    elif callable(function) and not axes:
        values = np.asarray(function(x))
    elif callable(function) and "derivative" in inspect.signature(function).parameters:
        values = np.asarray(function(x, derivative=axes))
    else:
        raise ValueError(
            f"The derivative of {function!r} along axes {axes} is needed. "
            "Give a function f(x, derivative=()) that returns it."
        )
    if values.ndim > 2 or values.shape[-1:] not in ((), x.shape[1:]):
        raise ValueError(f"Expected a value at each of {x.shape[1]} points, got {values.shape}.")
    if np.iscomplexobj(values) or not np.isfinite(values).all():
        raise ValueError(f"{function!r} must be real and finite at every point.")
    return np.broadcast_to(values.astype(float), values.shape[:-1] + x.shape[1:])


def evaluate_scalar(function: Function, x: np.ndarray, axes: Axes = ()) -> np.ndarray:
    """Like `evaluate`, for a single function: ``(n,)``."""
    values = evaluate_function(function, x, axes)
    if values.size != x.shape[1]:
        raise ValueError(f"{function!r} must give one value per point, not shape {values.shape}.")
    return values.ravel()
