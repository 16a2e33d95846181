"""A function on the mesh, as a linear image of a vector of coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from numpy.typing import ArrayLike
from skfem import BilinearForm, Functional
from skfem.assembly.form.form import FormExtraParams
from skfem.element import DiscreteField

from ..errors import EstimationError
from ..linalg.chunks import split_into_chunks
from ..meshes.geometry import Geometry
from ..meshes.refine import Refinement
from ..meshes.shapes import Rule, Shapes
from .embedding import Embedding
from .space import Space
from .surface_tilt import SurfaceTilt
from .types import Basis, Form, PointFunction

_LINEARITY_CELLS = 50  # cells in which a derived field's function is tested for linearity
_LINEARITY_RTOL = 1e-9  # a larger deviation from superposition is not a rounding error
_NULL_SPACE_RTOL = 1e-6  # the weight on a gradient that the element lacks, which counts as zero
_MAX_CACHED_SHAPE_NUMBERS = 2.5e7  # 200 MB of shape functions are kept between functionals

_NO_GRADIENT = (
    "This element's gradient does not converge to the true one, so it has no error bars. Use its "
    "values, the divergence of an H(div) element or the curl of an H(curl) one; or a higher degree."
)


@dataclass(frozen=True, eq=False)
class Field:
    """Gives *rows*: sparse maps from the coefficients to values, with components side by side.

    Attributes
    ----------
    basis
        The user's scikit-fem basis.
    trial
        A space on the user's mesh, fine enough to draw the field in.
    space, refinement
        Where the field lives, on a refinement of that mesh.
    restriction
        The rows for the DOFs of `basis`.
    weights
        Takes a function from a basis to a vector, and returns its weight on each coefficient.
    lift
        The map from the coefficients to the DOFs of `space`, unless they are the same.
    parts
        The fields of a mixed problem.
    layout
        The shape of each field's values, where `space` only counts their components.
    gradient_null_space
        Gradients, (k, components, dim), that the element has at no mesh size: all, for P0.
    locator
        Replaces ``space.locate_points``, if the domain extends beyond the mesh.
    surface_tilt
        The change of gradients from an embedded mesh to its exact surface, if that is curved.
    """

    basis: Basis
    trial: Space
    space: Space
    refinement: Refinement
    restriction: sp.csr_matrix
    weights: Callable[[Callable], np.ndarray]
    lift: sp.csr_matrix | None = None
    parts: tuple[Field, ...] = ()
    layout: tuple[tuple[int, ...], ...] = ()
    gradient_null_space: np.ndarray | tuple = ()
    locator: Callable[[ArrayLike], tuple[np.ndarray, np.ndarray]] | None = None
    surface_tilt: SurfaceTilt | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one value."""
        if len(self.layout) == 1:
            return self.layout[0]
        return (self.space.component_count,) if self.space.components else ()

    def build_rows(self, points: ArrayLike | None) -> sp.csr_matrix:
        """At `points` (dim, n), or with None at the DOFs."""
        return (
            self.restriction if points is None else self._build_rows_at(*self.locate_points(points))
        )

    def build_cell_rows(self, cells: np.ndarray, X: np.ndarray) -> sp.csr_matrix:
        """At reference coordinates `X` (dim, n) in `cells` (n,) of the user's mesh."""
        return self._build_rows_at(*self.map_to_space(cells, X))

    def locate_points(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The cells of `space` and the reference coordinates, which may lie just outside them."""
        return (self.locator or self.space.locate_points)(points)

    def map_to_space(self, cells: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points in the cells of the user's mesh, as points in those of `space`."""
        return Embedding(self.trial, self.refinement, self.space).map_to_enriched(cells, X)

    def build_form_rows(self, forms: list[Form]) -> sp.csr_matrix:
        """For linear functionals, one row each."""
        return sp.vstack([sp.csr_matrix(self.weights(get_assembler(f))) for f in forms], "csr")

    def reshape_values(self, values: np.ndarray, points: ArrayLike | None) -> np.ndarray:
        """Turn the last axis, from ``rows(points)``, into (*shape, n)."""
        if points is None or not self.shape:
            return values
        component_count = int(np.prod(self.shape))
        batch, n = values.shape[:-1], values.shape[-1] // component_count
        return (
            values.reshape(*batch, n, component_count)
            .swapaxes(-1, -2)
            .reshape(*batch, *self.shape, n)
        )

    def compute_squared_norms(self, coefficients: np.ndarray, derivative: bool) -> np.ndarray:
        """∫|u|² or ∫|∇u|² on each of the user's cells, summed over the columns."""
        if derivative and len(self.gradient_null_space):
            raise EstimationError(_NO_GRADIENT)
        if self.lift is None:
            squares = self.space.compute_squared_norms(coefficients, derivative)
        else:
            columns = coefficients.reshape(len(coefficients), -1)
            parts = split_into_chunks(columns.shape[1], self.lift.shape[0] // 4)
            lifted = (self.lift @ columns[:, part] for part in parts)
            squares = np.sum(
                [self.space.compute_squared_norms(dofs, derivative) for dofs in lifted], axis=0
            )
        return np.bincount(self.refinement.parents, squares)

    def derive_field(self, function: Callable) -> DerivedField:
        """The field ``function(u, w)``."""
        return DerivedField(**vars(replace(self, parts=())), function=function)

    def _build_rows_at(self, cells: np.ndarray, X: np.ndarray) -> sp.csr_matrix:
        return self.lift_rows(self.space.build_evaluation_matrix(cells, X))

    def lift_rows(self, rows: sp.csr_matrix) -> sp.csr_matrix:
        return rows if self.lift is None else rows @ self.lift


@dataclass(frozen=True, eq=False)
class DerivedField(Field):
    """A linear function of a field's value and gradient. Its DOFs are the mesh's vertices."""

    function: Callable = np.asarray

    @cached_property
    def shape(self) -> tuple[int, ...]:
        with np.errstate(all="ignore"):
            return self.evaluate_function(*self._sample).shape[:-1]

    @cached_property
    def is_linear(self) -> bool:
        """Whether the function passes a test of superposition."""
        jet, cells, X = self._sample
        with np.errstate(all="ignore"):
            factors = self._compute_factors(cells, X)
            error = abs(self.evaluate_function(jet, cells, X) - np.tensordot(jet, factors, 2))
            size = abs(factors).sum(axis=(0, 1))
            return bool(np.all((error <= _LINEARITY_RTOL * size) & np.isfinite(size)))

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A random jet, and the centers of some cells."""
        space, count = self.space, self.space.mesh.nelements
        cells = np.arange(0, count, count // _LINEARITY_CELLS + 1)
        X = np.repeat(space.shapes.nodes.mean(axis=1, keepdims=True), len(cells), axis=1)
        shape = space.component_count, 1 + space.mesh.gdim()
        return np.random.default_rng(0).normal(size=shape), cells, X

    def check_linear(self) -> None:
        """Refuse a function that has no rows, or that needs a gradient which the element lacks."""
        if not self.is_linear:
            raise ValueError(
                "This needs a function that is linear in u, as a gradient or a stress is. A "
                "nonlinear one, such as von Mises stress, works in derived() but not as operator=."
            )
        if not len(self.gradient_null_space):
            return
        factors = self._compute_factors(*self._sample[1:])
        for direction in self.gradient_null_space:
            if (
                abs(np.tensordot(direction, factors[:, 1:], 2)).max()
                > _NULL_SPACE_RTOL * abs(factors[:, 1:]).max()
            ):
                raise EstimationError(_NO_GRADIENT)

    def build_rows(self, points: ArrayLike | None) -> sp.csr_matrix:
        return self._vertex_rows if points is None else super().build_rows(points)

    def reshape_values(self, values: np.ndarray, points: ArrayLike | None) -> np.ndarray:
        return super().reshape_values(values, ())

    def compute_squared_norms(self, coefficients: np.ndarray, derivative: bool) -> np.ndarray:
        if derivative:
            raise ValueError("A derived field has only the 'L2' norm.")
        (X, W), out = self.space.quadrature, np.zeros(self.space.mesh.nelements)
        for part in split_into_chunks(len(out), 16 * coefficients.shape[1]):
            cells, det = np.arange(len(out))[part], self.space.geometry[part].compute_metric(X)[1]
            for point, dx in zip(X.T, W[:, None] * det, strict=True):
                values = (
                    self._build_rows_at(cells, np.tile(point[:, None], len(cells))) @ coefficients
                )
                out[part] += dx * (abs(values) ** 2).reshape(len(cells), -1).sum(axis=1)
        return np.bincount(self.refinement.parents, abs(out))

    def derive_field(self, function: Callable) -> DerivedField:
        raise ValueError("This field is already derived. Derive the new one from the solution.")

    @cached_property
    def _vertex_rows(self) -> sp.csr_matrix:
        """Averages over the cells at each vertex."""
        t, corners = self.trial.mesh.t, self.trial.mesh.refdom.p
        cells = np.tile(np.arange(t.shape[1]), len(t))
        weights = 1 / np.bincount(t.ravel())[t.ravel()]
        mean = sp.csr_matrix((weights, (t.ravel(), np.arange(t.size))))
        rows = self.build_cell_rows(cells, np.repeat(corners, t.shape[1], axis=1))
        return sp.kron(mean, sp.eye(rows.shape[0] // t.size), "csr") @ rows

    def _build_rows_at(self, cells: np.ndarray, X: np.ndarray) -> sp.csr_matrix:
        self.check_linear()
        space, n, size = self.space, len(cells), int(np.prod(self.shape))
        jets = np.concatenate(
            [space.shapes.evaluate_values(X)[None], space.evaluate_shape_gradients(cells, X)]
        )
        factors = self._compute_factors(cells, X).reshape(space.component_count, len(jets), size, n)
        values = np.einsum("cjon,jsn->nosc", factors, jets)
        columns = space.component_count * space.cells.T[cells, None, :, None] + np.arange(
            space.component_count
        )
        starts = len(space.shapes) * space.component_count * np.arange(n * size + 1)
        entries = values.ravel(), np.broadcast_to(columns, values.shape).ravel(), starts
        rows = self.lift_rows(
            sp.csr_matrix(entries, (n * size, space.size * space.component_count))
        )
        if self.surface_tilt is None:
            return rows
        return rows + self.surface_tilt.build_rows(factors[:, 1:], cells, X, rows.shape[1])

    def _compute_factors(self, cells: np.ndarray, X: np.ndarray) -> np.ndarray:
        """The weights on each component's value and gradient, (components, 1 + dim, *shape, n)."""
        shape = self.space.component_count, 1 + self.space.mesh.gdim()
        units = np.eye(shape[0] * shape[1]).reshape(-1, *shape)
        factors = np.array([self.evaluate_function(unit, cells, X) for unit in units])
        return factors.reshape(*shape, *factors.shape[1:])

    def evaluate_function(
        self, jet: np.ndarray, cells: np.ndarray, X: np.ndarray, repeat_count: int = 1
    ) -> np.ndarray:
        """Call the function as a form is called, with one quadrature point in each "cell".

        `jet` holds each component's value and gradient: (components, 1 + gdim), or with a last
        axis (repeat_count * n,) for one at each of the points `X` (dim, n) in the `cells` of
        `space`, which are repeated that many times.
        """
        jet = jet.reshape(*jet.shape[:2], -1, 1) + np.zeros((repeat_count * len(cells), 1))
        fields = []
        for shape in self.layout or [(len(jet),) if self.space.components else ()]:
            entries, jet = np.split(jet, [int(np.prod(shape))])
            value, grad = (
                entries[:, 0].reshape(*shape, -1, 1),
                entries[:, 1:].reshape(*shape, self.space.mesh.gdim(), -1, 1),
            )
            fields.append(DiscreteField(value, grad))
        x = np.tile(self.space.geometry[cells].map_paired_points(X), repeat_count)
        parents = np.tile(self.refinement.parents[cells], repeat_count)
        w = FormExtraParams(x=DiscreteField(x[..., None]), cells=parents[:, None])
        values = np.asarray(self.function(*fields, w))
        if not values.ndim:
            raise ValueError(
                f"A derived field's function returned {values}. Return an array built from u and "
                "grad(u); second derivatives are not available."
            )
        return values[..., 0]


def get_assembler(form: Form) -> Callable:
    """A linear functional, or a load, as a function from a basis to a vector."""
    assemble = getattr(form, "assemble", form)
    if not callable(assemble) or isinstance(form, BilinearForm | Functional):
        raise TypeError(
            f"Give a LinearForm or a function from a basis to a vector, not a {type(form).__name__}"
            ". The integral of g u is LinearForm(lambda v, w: g * v)."
        )
    return assemble


def assemble_weights(basis: Basis, form: Form) -> np.ndarray:
    """A functional's weight on each DOF of a basis, or of a tuple of bases."""
    weights, size = get_assembler(form)(basis), count_dofs(basis)
    weights = np.ravel(weights.toarray() if sp.issparse(weights) else weights)
    if len(weights) != size or not np.isfinite(weights).all():
        raise ValueError(
            f"A functional must give one finite weight a DOF, here {size}, and gave "
            f"{len(weights)}. Pass a LinearForm, or a function that assembles on its argument."
        )
    return weights


@dataclass(frozen=True, eq=False)
class WeightAssembler:
    """`assemble_weights` on an enriched `space`, with at least this `quadrature`."""

    space: Space
    quadrature: Rule

    def __call__(self, form: Form) -> np.ndarray:
        return assemble_weights(self._basis, form)

    def __reduce__(self) -> tuple:
        return WeightAssembler, (self.space, self.quadrature)

    @cached_property
    def _basis(self) -> Basis:
        basis = self.space.build_basis(at_least=self.quadrature)
        basis.max_cached_numbers = _MAX_CACHED_SHAPE_NUMBERS
        return basis


def evaluate_interleaved(function: PointFunction, x: np.ndarray, count: int) -> np.ndarray:
    """A user's exact solution at points `x` (dim, n), with its `count` components interleaved."""
    values = np.asarray(function(x))
    if values.shape not in ((count, x.shape[1]), x.shape[1:] if count == 1 else None):
        shape = "(n,)" if count == 1 else f"({count}, n)"
        raise ValueError(
            f"exact= must map points (dim, n) to values {shape}; it mapped {x.shape} to "
            f"{values.shape}."
        )
    return values.T.ravel()


def build_broken_space(mesh: skfem.Mesh, shapes: Shapes) -> Space:
    """Scalar polynomials with no continuity between cells."""
    cells = np.arange(mesh.nelements * len(shapes)).reshape(-1, len(shapes))
    return Space(mesh, Geometry.from_mesh(mesh), shapes, cells.T)


def get_member_bases(basis: Basis) -> tuple[Any, ...]:
    """The bases in a tuple or a product of bases; otherwise the basis alone."""
    return basis if isinstance(basis, tuple) else getattr(basis, "bases", (basis,))


def count_dofs(basis: Basis) -> int:
    """The size of a basis, or of a tuple of bases."""
    parts = basis if isinstance(basis, tuple) else (basis,)
    if not all(hasattr(part, "N") for part in parts):
        raise TypeError(f"basis= must be a skfem.Basis or a tuple of them, not {basis!r}.")
    return sum(int(part.N) for part in parts)
