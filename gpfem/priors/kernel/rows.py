"""Linear functionals on a mesh that apply to a kernel, and the fields that build them."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from skfem import CellBasis

from ...errors import EstimationError
from ...fem.field import DerivedField, Field, assemble_weights, get_member_bases
from ...fem.space import Space
from ...gp.functionals import Functionals, at
from ...gp.functions import Axes
from ...gp.operators import Derivative
from ...meshes.refine import Refinement
from ...mwr.moments import BrokenSpace, get_cell_rule

_MAX_GAUSS_POINTS = 16  # per cell and axis; more adds nothing for a smooth integrand
_MAX_FUNCTIONAL_POINTS = 4000  # the variance of a functional takes their square in kernel values


@dataclass(frozen=True, eq=False)
class Rows:
    """`n` functionals L. They are sliced, added and combined like the rows of a sparse matrix.

    Attributes
    ----------
    trial
        L on the trial functions, (n, N).
    points
        Shape (dim, q).
    weights
        For each (component, axes), the weights (n, q) of that derivative at the points.
    projected
        If true, they are L P, which `trial` alone describes.
    """

    trial: sp.csr_matrix
    points: np.ndarray
    weights: dict[tuple[int, Axes], sp.csr_matrix]
    projected: bool = False
    __array_ufunc__ = None

    @classmethod
    def from_values(cls, trial: sp.csr_matrix, points: np.ndarray, weights: sp.csr_matrix) -> Rows:
        """From `weights` (n, q * width) on values, with components side by side."""
        component_count = max(1, weights.shape[1] // max(1, points.shape[1]))
        return cls(
            trial, points, {(c, ()): weights[:, c::component_count] for c in range(component_count)}
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.trial.shape

    def __getitem__(self, index: slice | np.ndarray) -> Rows:
        weights = {key: w[index] for key, w in self.weights.items()}
        used = np.sort(np.concatenate([w.indices for w in weights.values()]))
        used = used[np.diff(used, prepend=-1) > 0]
        for key, w in weights.items():
            entries = w.data, np.searchsorted(used, w.indices), w.indptr
            weights[key] = sp.csr_matrix(entries, (w.shape[0], len(used)))
        return Rows(self.trial[index], self.points[:, used], weights)

    def __rmatmul__(self, matrix: np.ndarray | sp.spmatrix) -> Rows:
        matrix = sp.csr_matrix(matrix)
        weights = {key: matrix @ w for key, w in self.weights.items()}
        return Rows(matrix @ self.trial, self.points, weights)

    def __add__(self, other: Rows) -> Rows:
        def get_weights(rows: Rows, key: tuple[int, Axes]) -> sp.csr_matrix:
            return rows.weights.get(key, sp.csr_matrix((rows.shape[0], rows.points.shape[1])))

        keys = {**self.weights, **other.weights}
        weights = {
            key: sp.hstack([get_weights(self, key), get_weights(other, key)], "csr") for key in keys
        }
        return Rows(self.trial + other.trial, np.hstack([self.points, other.points]), weights)

    def __radd__(self, zero: int) -> Rows:
        return self  # the start of a sum

    def tocsr(self) -> Rows:
        """Itself, for callers that also take sparse matrices."""
        return self

    @cached_property
    def functionals(self) -> dict[int, Functionals]:
        """L on each component that it reads."""
        out: dict[int, Functionals] = {}
        for (c, axes), weights in self.weights.items():
            if weights.nnz:
                term = at(self.points, weights=weights) @ Derivative(*axes)
                out[c] = out[c] + term if c in out else term
        return out


def get_kernel_space(basis: CellBasis) -> Space:
    """The space of `basis`, if a kernel can be a prior on it."""
    if get_member_bases(basis)[0] is not basis or hasattr(basis.elem, "elems"):
        raise EstimationError(
            "A kernel prior is for one field, not a mixed problem. Leave out prior=."
        )
    if basis.mesh.elem.nodal_dofs == 0:
        raise EstimationError("A kernel is not periodic, and this mesh is. Leave out prior=.")
    return Space.from_basis(basis)


class KernelField(Field):
    """The solution under a kernel prior. `space` is the trial space, and rows are `Rows`."""

    @classmethod
    def from_basis(cls, basis: CellBasis, space: Space) -> KernelField:
        unit = sp.eye(space.size * space.component_count, format="csr")
        dofs: sp.csr_matrix = Rows.from_values(unit, space.points, unit)
        weights: sp.csr_matrix = None
        return cls(basis, space, space, Refinement.identity(space.mesh), dofs, weights)

    def build_form_rows(self, forms: list[Callable]) -> Rows:
        """The rows of functions from a basis to a vector."""
        space, broken = self.space, BrokenSpace.from_trial_space(self.space)
        basis = broken.build_basis()
        broken_rows = sp.csr_matrix(np.array([assemble_weights(basis, form) for form in forms]))
        if np.iscomplexobj(broken_rows):
            raise ValueError("A complex quantity has no normal distribution. Ask for each part.")
        n = broken.degree
        while n < _MAX_GAUSS_POINTS and broken.count_samples(n + 1) < _MAX_FUNCTIONAL_POINTS:
            n += 1
        cells, X, weights = broken.sample_rows(broken_rows, n)
        trial = broken_rows @ broken.embedding.prolongation
        weights = sp.hstack(
            [trial - weights @ space.build_evaluation_matrix(cells, X), weights], "csr"
        )
        points = np.hstack([space.points, space.geometry[cells].map_paired_points(X)])
        return Rows.from_values(trial, points, weights)[:]

    def compute_squared_norms(self, coefficients: Any, derivative: bool) -> np.ndarray:
        """The integral of the variance over each cell, where `coefficients` is the process."""
        field = self.derive_field(lambda u, _: u.grad) if derivative else self
        space, cells = self.space, np.arange(self.space.mesh.nelements)
        X, W = get_cell_rule(space.mesh.refdom, space.shapes.degree + 2)
        rows = field.build_cell_rows(np.tile(cells, len(W)), np.repeat(X, len(cells), axis=1))
        variance = coefficients.compute_variance(rows).reshape(len(W), len(cells), -1).sum(axis=-1)
        return W @ (variance * space.geometry.compute_metric(X)[1])

    def derive_field(self, function: Callable) -> DerivedField:
        attributes = {field.name: getattr(self, field.name) for field in fields(self)}
        return _KernelDerived(**attributes, function=function)

    def _build_rows_at(self, cells: np.ndarray, X: np.ndarray) -> Rows:
        trial = self.space.build_evaluation_matrix(cells, X)
        unit = sp.eye(trial.shape[0], format="csr")
        return Rows.from_values(trial, self.space.geometry[cells].map_paired_points(X), unit)


class _KernelDerived(DerivedField):
    def compute_squared_norms(self, coefficients: Any, derivative: bool) -> np.ndarray:
        if derivative:
            raise ValueError("A derived field has only the 'L2' norm.")
        return KernelField.compute_squared_norms(self, coefficients, False)  # type: ignore[arg-type]

    def _build_rows_at(self, cells: np.ndarray, X: np.ndarray) -> Rows:
        n, size = len(cells), int(np.prod(self.shape))
        weights: dict[tuple[int, Axes], sp.csr_matrix] = {}
        factors = self._compute_factors(cells, X).reshape(
            self.space.component_count, 1 + len(X), size, n
        )
        for c, jet in np.ndindex(factors.shape[:2]):
            entries = factors[c, jet].T.ravel(), np.arange(n).repeat(size), np.arange(n * size + 1)
            matrix = sp.csr_matrix(entries, (n * size, n), copy=True)
            matrix.eliminate_zeros()  # so that a derivative that is not used asks for no smoothness
            weights[c, (jet - 1,) if jet else ()] = matrix
        return Rows(
            super()._build_rows_at(cells, X),
            self.space.geometry[cells].map_paired_points(X),
            weights,
        )
