"""Linear functionals, all of one kind: weighted sums of derivatives at points.

Point values, integrals, weak forms and projections differ only in their points and weights, so
one routine gives the covariance L k M' between any two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import iadd
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from .conditioning import validate_values
from .functions import Function, as_points, evaluate_function
from .kernels import Kernel
from .operators import Field, Operator, Terms

type Weights = np.ndarray | sp.csr_array
type _Index = tuple[slice | None, ...]

TILE_SIZE = (
    2**15
)  # kernel entries evaluated at once: few enough for the temporaries to stay in cache


class Part(NamedTuple):
    """``weights @ (D u)(points)``, where D has the given terms."""

    points: np.ndarray  # (dim, q)
    terms: Terms
    weights: Weights | None = None  # (n, q), dense or sparse; None is the identity

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else self.weights @ values

    def select_rows(self, index: np.ndarray) -> Part:
        if self.weights is not None:
            return self._replace(weights=self.weights[index])
        return Part(self.points[:, index], {key: c[index] for key, c in self.terms.items()})


@dataclass(frozen=True, eq=False)
class Functionals:
    """A column L of `size` linear functionals, as made by `at`, `integral` and `weak`.

    ``L(f)`` applies them to a function. ``L + M``, ``c * L``, ``matrix @ L`` and ``L[rows]``
    combine them, and ``L @ D`` composes them with an operator or a projection, so the paper's
    information operator is ``L @ D @ P``.
    """

    size: int
    parts: tuple[Part, ...]
    __array_ufunc__ = None

    def __len__(self) -> int:
        return self.size

    def __call__(self, function: Function) -> np.ndarray:
        """Apply to one function, giving ``(n,)``, or to a family of `m`, giving ``(n, m)``."""
        if self.fields - {0}:
            raise ValueError("Functionals of several fields cannot be applied to one function.")
        values = [
            part.apply_weights((c * evaluate_function(function, part.points, axes)).T)
            for part in self.parts
            for (_, axes), c in part.terms.items()
        ]
        return np.sum(values, axis=0) if values else np.zeros(self.size)

    def __getitem__(self, rows: int | np.integer | slice | list[int] | np.ndarray) -> Functionals:
        index = np.atleast_1d(np.arange(self.size)[rows])
        return Functionals(len(index), tuple(part.select_rows(index) for part in self.parts))

    def __add__(self, other: Functionals) -> Functionals:
        if self.size != other.size:
            raise ValueError(f"Cannot add {other.size} functionals to {self.size}, row by row.")
        return Functionals(self.size, self.parts + other.parts)

    def __rmul__(self, number: float) -> Functionals:
        return self._with_terms(lambda p: {key: float(number) * c for key, c in p.terms.items()})

    def __sub__(self, other: Functionals) -> Functionals:
        return self + -1.0 * other

    def __rmatmul__(self, matrix: ArrayLike) -> Functionals:
        A = np.array(matrix, dtype=float, ndmin=2)
        if A.shape[1:] != (self.size,) or not np.isfinite(A).all():
            raise ValueError(f"Expected finite weights for {self.size} functionals, got {A.shape}.")
        parts = (p._replace(weights=A if p.weights is None else A @ p.weights) for p in self.parts)
        return Functionals(len(A), tuple(parts))

    def __matmul__(self, operator: Operator) -> Functionals:
        if not isinstance(operator, Operator):
            return NotImplemented
        return self._with_terms(lambda part: operator.compose_terms(part.terms, part.points))

    @property
    def fields(self) -> set[int]:
        """The fields that these functionals read."""
        return {field for part in self.parts for field, _ in part.terms}

    def relabel_fields(self, fields: dict[int, int]) -> Functionals:
        """Keep the terms in the given fields, and renumber those fields."""
        return self._with_terms(
            lambda p: {(fields[f], axes): c for (f, axes), c in p.terms.items() if f in fields}
        )

    def add_covariance(
        self, kernel: Kernel, other: Functionals, out: np.ndarray, lower: bool
    ) -> None:
        """Add L k M' to `out`; with `lower`, skip what can be skipped of the upper triangle."""
        for a, b in product(self.parts, other.parts):
            if a.weights is None:
                _add_block(kernel, a, b, out, lower and b.weights is None)
            else:
                out += a.apply_weights(
                    _add_block(kernel, a, b, np.zeros((a.points.shape[1], len(other))))
                )

    def compute_variance(self, kernel: Kernel) -> np.ndarray:
        """The diagonal of L k L'."""
        total = np.zeros(self.size)
        for a, b in product(self.parts, repeat=2):
            a, b = (b, a) if a.weights is None else (a, b)
            if a.weights is None:
                total += _apply_terms(kernel, a, b, (slice(None),), (slice(None),))
            else:
                block = _add_block(kernel, a, b, np.zeros((a.points.shape[1], self.size)))
                total += (a.weights * block.T).sum(axis=1)
        return total

    def _with_terms(self, terms: Callable[[Part], Terms]) -> Functionals:
        parts = (part._replace(terms=terms(part)) for part in self.parts)
        return Functionals(self.size, tuple(part for part in parts if part.terms))


def at(points: ArrayLike, *, weights: Weights | None = None) -> Functionals:
    """The values at ``(dim, q)`` points, or their sums under ``(n, q)`` weights."""
    x = as_points(points)
    values = Functionals(x.shape[1], (Part(x, Field(0).expand_terms(x, ())),))
    if weights is not None and sp.issparse(weights):
        part = values.parts[0]._replace(weights=sp.csr_array(weights, copy=True))
        return Functionals(weights.shape[0], (part,))
    return values if weights is None else values.__rmatmul__(weights)


type Where = ArrayLike | Functionals


def build_functionals(where: Where, operator: Operator | None = None) -> Functionals:
    """The functionals for points or functionals `where`, composed with `operator`."""
    if not isinstance(operator, Operator | None):
        raise TypeError(f"operator must be an instance such as Laplacian(), not {operator!r}.")
    L = where if isinstance(where, Functionals) else at(where)
    return L if operator is None else L @ operator


def evaluate_observations(where: Where, values: Function) -> np.ndarray:
    """The ``(n,)`` observed values, from a number, an array or a function."""
    L = build_functionals(where)
    return validate_values(L(values).T if callable(values) else values, len(L))


def _add_block(
    kernel: Kernel, a: Part, b: Part, out: np.ndarray, lower: bool = False
) -> np.ndarray:
    """Add the covariance of `a`, before its weights, with `b`."""
    step = max(1, TILE_SIZE // max(1, b.points.shape[1]))
    for start in range(0, a.points.shape[1], step):
        rows, columns = slice(start, start + step), slice(start + step if lower else None)
        tile = _apply_terms(kernel, a, b, (rows, None), (None, columns))
        out[rows, columns] += b.apply_weights(tile.T).T
    return out


def _apply_terms(kernel: Kernel, a: Part, b: Part, i: _Index, j: _Index) -> np.ndarray:
    """Apply the terms of `a` and `b` to the kernel, between their points `i` and `j`."""
    if len(a.points) != len(b.points):
        raise ValueError(
            f"Points of shapes {a.points.shape} and {b.points.shape} differ in dimension. "
            "Points are (dim, n) arrays: transpose them?"
        )
    k = kernel.prepare_covariance(*(p.points[:, *s] for p, s in ((a, i), (b, j))))
    return reduce(
        iadd,  # in place: this is the inner loop
        (
            c[i] * reduce(iadd, (d[j] * k(dx, dy) for (_, dy), d in b.terms.items()))
            for (_, dx), c in a.terms.items()
        ),
    )
