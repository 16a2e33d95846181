"""Sensors, as the user specifies them: sparse rows, a value for each, and its noise."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from ..fem.field import Field
from ..fem.types import Form
from ..fem.views import FieldSet, View
from ..gp.conditioning import validate_noise, validate_values
from ..gp.operators import Operator

# Points (dim, n); None for the DOFs; or a functional, a dict of them by field, or a list of those.
type Locations = Any
type PointOperator = Operator | Callable | None


@dataclass(frozen=True, eq=False)
class Observations:
    """One call of `condition`, stored so that its rows can be built again on another space.

    Attributes
    ----------
    build_rows
        Maps the fields to the sensors' rows, (n, coefficients).
    values
        Shape (n,).
    noise
        Variances (n,), a covariance (n, n), or None for one variance that is to be fitted.
    """

    build_rows: Callable[[FieldSet], sp.csr_matrix]
    values: np.ndarray
    noise: np.ndarray | None

    @classmethod
    def from_arguments(
        cls,
        fields: FieldSet,
        view: View,
        is_real: bool,
        locations: Locations,
        values: ArrayLike | Callable,
        noise_std: ArrayLike | None,
        noise_cov: ArrayLike | None,
        operator: PointOperator,
    ) -> tuple[Observations, sp.csr_matrix]:
        """Validate the arguments of `condition`. Also return the rows on these `fields`."""
        rows, shape = build_observation_rows(fields, view, locations, operator)
        if is_real and np.iscomplexobj(rows):
            raise ValueError("A sensor on a real field must be real. Observe each part by itself.")
        if callable(values) and not is_functional(locations):
            values = values(np.atleast_2d(locations))
        is_array = not (locations is None or is_functional(locations))
        stored = np.array(locations) if is_array else copy(locations)
        observations = cls(
            partial(_rebuild_rows, view, stored, operator),
            _validate_readings(values, shape, is_real),
            _validate_sensor_noise(noise_std, noise_cov, shape),
        )
        return observations, rows


def is_functional(locations: Locations) -> bool:
    """Distinguish functionals, in any of their forms, from points."""
    if isinstance(locations, list | tuple):
        return any(map(is_functional, locations))
    return isinstance(locations, dict) or callable(locations) or hasattr(locations, "assemble")


def build_observation_rows(
    fields: FieldSet, view: View, locations: Locations, operator: PointOperator = None
) -> tuple[sp.csr_matrix, tuple[int, ...]]:
    """The rows of points or functionals, in the order of the flattened values, and their shape."""
    if is_functional(locations):
        if operator is not None:
            raise TypeError("operator= acts at points. Write it into the functional's form.")
        forms = list(locations) if isinstance(locations, list | tuple) else [locations]
        if not any(isinstance(form, dict) for form in forms):
            return _build_form_rows(fields, view, forms), (len(forms),)
        return stack_rows([_build_sum_row(fields, view, form) for form in forms]), (len(forms),)
    field = fields.get_field(view)
    if isinstance(operator, Operator):
        rows = _build_operator_rows(operator, field, locations)
        return rows, rows.shape[:1]
    if operator is not None and not callable(operator):
        raise TypeError(
            "operator must be an instance such as Derivative(0) or gp.Field(1), or a function "
            f"such as lambda u, w: grad(u)[0]; not {operator!r}."
        )
    field = field if operator is None else field.derive_field(operator)
    rows = field.build_rows(locations)
    order = field.reshape_values(np.arange(rows.shape[0]), locations)
    return rows[order.ravel()], order.shape


def stack_rows(blocks: Sequence[sp.csr_matrix]) -> sp.csr_matrix:
    """`scipy.sparse.vstack`, by products and sums, which a kernel prior's rows also have."""
    ends = np.cumsum([block.shape[0] for block in blocks])
    first, *others = (
        sp.eye(ends[-1], block.shape[0], block.shape[0] - end, format="csr") @ block
        for block, end in zip(blocks, ends, strict=True)
    )
    return sum(others, first)


def _rebuild_rows(
    view: View, locations: Locations, operator: PointOperator, fields: FieldSet
) -> sp.csr_matrix:
    return build_observation_rows(fields, view, locations, operator)[0]


def _validate_readings(values: ArrayLike | Callable, shape: tuple, is_real: bool) -> np.ndarray:
    """A flat copy, with one value for each entry of `shape`."""
    flat, count = _flatten_argument(values, shape, "values"), int(np.prod(shape))
    if is_real:
        return validate_values(flat, count)
    return validate_values(flat.real, count) + 1j * validate_values(flat.imag, count)


def _validate_sensor_noise(
    std: ArrayLike | None, cov: ArrayLike | None, shape: tuple
) -> np.ndarray | None:
    """The `noise` of `Observations`. One `std` for a point applies to all of its components."""
    if std is None and cov is None:
        return None
    std = np.asarray(0.0 if std is None else std)
    if len(shape) > 1 and std.shape == shape[-1:]:
        std = np.broadcast_to(std, shape)
    if len(shape) == 1 and shape[0] > 1 and std.shape == shape * 2:
        raise ValueError("noise_std holds standard deviations. Pass a matrix as noise_cov=.")
    return validate_noise(int(np.prod(shape)), _flatten_argument(std, shape, "noise_std"), cov)


def _flatten_argument(argument: object, shape: tuple, name: str) -> np.ndarray:
    values = np.asarray(argument)
    if len(shape) == 1 or values.ndim == 0:
        return values
    if values.shape != shape and not (shape[-1] == 1 and values.shape == shape[:-1]):
        raise ValueError(
            f"{name} must have shape {shape}, not {values.shape}: the field has several "
            "components. To observe component i alone, pass operator=gpfem.gp.Field(i)."
        )
    return values.ravel()


def _build_form_rows(fields: FieldSet, view: View, forms: list[Form]) -> sp.csr_matrix:
    if view.function is not None:
        raise ValueError("Write the derivative into the form, and ask the solution's posterior.")
    return fields.get_field(view).build_form_rows(forms)


def _build_sum_row(fields: FieldSet, view: View, terms: Form | dict) -> sp.csr_matrix:
    """The row of one form, or of the sum of a form or weights on each named field."""
    if not isinstance(terms, dict):
        return _build_form_rows(fields, view, [terms])
    if not terms:
        raise ValueError('A dict of functionals needs a term, as in {"u": form}.')
    rows = []
    for name, term in terms.items():
        if name in fields.parameters:
            parameters = fields.parameters[name]
            weights = validate_values(term, parameters.shape[0], f"the weights of {name!r}")
            rows.append(sp.csr_matrix(weights) @ parameters)
        elif name in fields.fields:
            rows.append(_build_sum_row(fields, View(name), term))
        else:
            raise ValueError(f"There is no field {name!r}; there are {fields.names}.")
    return sum(rows[1:], rows[0])


def _build_operator_rows(operator: Operator, field: Field, points: Locations) -> sp.csr_matrix:
    """`Field(i)` selects component i, as it selects field i of a meshless process."""
    if points is None:
        raise ValueError("An operator needs points of shape (dim, n).")
    values, component_count = field.build_rows(points), int(np.prod(field.shape))
    n, dim = values.shape[0] // component_count, len(field.space.geometry.nodes)
    terms = operator.expand_terms(np.reshape(points, (dim, n)).astype(float), ())
    components = {component for component, _ in terms}
    if not components <= set(range(component_count)):
        raise ValueError(
            f"operator reads component {max(components)} of a field with {component_count}."
        )
    if any(len(axes) > 1 for _, axes in terms):
        raise ValueError(
            "Finite elements have no second derivatives to observe. To measure a source, declare "
            "it in inputs= and condition posterior.inputs[name]."
        )
    if any(axes for _, axes in terms):
        if field.parts:
            raise ValueError("To observe a derivative of a mixed problem, split() it first.")
        gradients = field.derive_field(lambda u, _: u.grad).build_rows(points)
    total = sp.csr_matrix((n, values.shape[1]))
    for (i, axes), factor in terms.items():
        if axes:
            rows = gradients[i * dim + axes[0] :: component_count * dim]
        else:
            rows = values[i::component_count]
        total = total + sp.diags(factor) @ rows
    return total.tocsr()
