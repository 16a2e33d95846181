"""A posterior as named arrays on VTK's points and cells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb, prod
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from ..fem.field import DerivedField, Field
from ..fem.space import Space
from ..gp.checks import (
    check_draws,
    compute_excess,
    compute_positive_probability,
    create_generator,
    get_interval_quantile,
)
from ..linalg.chunks import check_array_size
from ..meshes.split import is_simplex
from ..quantities.pointwise import EvaluationPoints, PointwiseFunction
from ..random_field import RandomField
from .cells import build_lattice, build_vtk_cells

if TYPE_CHECKING:
    import pyvista

MAX_ORDER = 32  # of a cell; a hexahedron then has 35,937 nodes
_MAX_SAMPLES = 10_000  # each is an array of its own, and VTK's time grows with their square
_SUMMARY_ARRAY_COUNT = 5  # mean, std, lower, upper and exceedance
_ARRAY_COPIES = 3  # of each output array at the peak: as computed, padded, and in the writer
_NUMBERS_PER_CELL_NODE = 8  # of working memory, while the lattice is numbered
_NUMBERS_PER_WEIGHT = 3  # of working memory, for an entry of a sparse evaluation matrix
_CONTINUITY_RTOL = 1e-5  # jumps below this fraction of a random field are rounding errors
_VTK_DIM = 3  # components of VTK's points and vectors


def get_cell_order(field: Field) -> int:
    """Return the lowest order of cell that represents both the solution and the geometry."""
    return max(field.trial.shapes.degree, field.trial.geometry.shapes.degree)


def collect_fields(
    field: Field, names: Sequence[str] | None = None, derived: Mapping[str, Callable] | None = None
) -> dict[str, Field]:
    """Return the fields to write, by the prefix of their arrays."""
    parts = field.parts or (field,)
    names = ["", *(f"field{i}" for i in range(1, len(parts)))] if names is None else names
    if isinstance(names, str) or len(names) != len(parts):
        raise ValueError(
            f"names must be a list of {len(parts)}, one for each field, not {names!r}."
        )
    derived = {} if derived is None else derived
    if not isinstance(derived, Mapping) or not all(map(callable, derived.values())):
        raise TypeError(f'derived must be like {{"stress": function}}, not {derived!r}.')
    prefixes = [f"{name}_" if name != "" else "" for name in (*names, *derived)]
    if len(set(prefixes)) < len(prefixes):
        raise ValueError(f"Give each field its own name: {[*names, *derived]}.")
    fields = *parts, *map(field.derive_field, derived.values())
    return dict(zip(prefixes, fields, strict=True))


@dataclass(frozen=True, eq=False)
class Dataset:
    """Points (n, 3), cells (m, nodes) of one VTK type, and real arrays (n or m, ...) on them."""

    points: np.ndarray
    cell_type: int
    cells: np.ndarray
    point_data: dict[str, np.ndarray]
    cell_data: dict[str, np.ndarray]

    def to_pyvista(self) -> pyvista.UnstructuredGrid:
        import pyvista

        cells = np.insert(self.cells, 0, self.cells.shape[1], axis=1)
        grid = pyvista.UnstructuredGrid(
            cells, np.full(len(cells), self.cell_type, "u1"), self.points
        )
        grid.point_data.update(self.point_data)
        grid.cell_data.update(self.cell_data)
        grid.set_active_scalars(next(iter(self.point_data)))
        return grid


def build_dataset(
    source: RandomField,
    max_order: float = np.inf,
    cell_errors: bool = True,
    /,
    *,
    order: int | None = None,
    level: float = 0.95,
    samples: int = 0,
    seed: int | np.random.Generator | None = None,
    threshold: float | None = None,
    derived: Mapping[str, Callable] | None = None,
    names: Sequence[str] | None = None,
) -> Dataset:
    """Evaluate `source`, on cells of at most the `max_order` order. See `Posterior.save`."""
    order, distribution = (
        get_cell_order(source.field) if order is None else order,
        source.distribution,
    )
    if not isinstance(order, Integral) or not 1 <= order <= MAX_ORDER:
        raise ValueError(f"order must be an integer from 1 to {MAX_ORDER}, not {order!r}.")
    check_draws(samples, "samples")
    if samples > _MAX_SAMPLES:
        raise ValueError(
            f"samples={samples:,} exceeds the limit of {_MAX_SAMPLES:,}. Use Posterior.sample."
        )
    z = get_interval_quantile(level)

    fields = collect_fields(source.field, names, derived)
    trial = source.field.trial
    remedy = f"Lower order={order} or samples={samples}, or export fewer derived fields."
    dim = trial.mesh.dim()
    cell_nodes = comb(order + dim, dim) if is_simplex(trial.mesh.refdom) else (order + 1) ** dim
    check_array_size(_NUMBERS_PER_CELL_NODE * cell_nodes * trial.mesh.nelements, remedy)
    space = build_lattice(trial, order, all(map(_is_continuous, fields.values())))
    is_complex = np.iscomplexobj(distribution.sketch)
    check_array_size(space.size * _count_numbers_per_point(fields, samples, is_complex), remedy)
    point_data = {}
    for prefix, field in fields.items():
        # One seed for all fields, so that their samples are joint.
        options = z, threshold, samples, create_generator(seed)
        if _is_nonlinear(field):
            arrays = _evaluate_nonlinear(replace(source, field=field), space, *options)
        else:
            arrays = _evaluate_linear(replace(source, field=field), space, *options)
        for name, values in arrays.items():
            point_data |= _convert_array(prefix + name, values.reshape(space.size, *field.shape))

    count = space.mesh.nelements
    cell_data = (
        {"error": source.compute_cell_errors()}
        if cell_errors and not _is_nonlinear(source.field)
        else {}
    )
    for name, members in (space.mesh.subdomains or {}).items():
        # VTK reads no shorter integer from meshio.
        cell_data[f"subdomain:{name}"] = np.zeros(count, np.int64)
        cell_data[f"subdomain:{name}"][members] = 1
    cell_type, cells = build_vtk_cells(space, max_order)
    cell_data = {name: np.repeat(a, len(cells) // count) for name, a in cell_data.items()}
    return Dataset(_pad_components(space.points.T), cell_type, cells, point_data, cell_data)


def get_component(
    arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...], index: tuple[int, ...]
) -> np.ndarray:
    """Read one component, (n,), of a real field of this `shape` back from the arrays."""
    if not _is_vtk_shape(shape):
        return np.asarray(arrays["_".join([name, *map(str, index)])])
    values = np.asarray(arrays[name])
    if values.ndim == 1:
        return values
    return values[:, np.ravel_multi_index(index, [_VTK_DIM] * len(shape))]


def _is_nonlinear(field: Field) -> bool:
    return isinstance(field, DerivedField) and not field.is_linear


def _evaluate_linear(
    source: RandomField,
    space: Space,
    z: float,
    threshold: float | None,
    samples: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """The arrays of one field at the nodes of `space`, with its components interleaved."""
    rows = source.field.build_cell_rows(*space.nodes)
    mean, std = source.distribution.compute_mean(rows), source.compute_std(rows)
    arrays = {"mean": mean, "std": std}
    if not np.iscomplexobj(mean):
        arrays |= {"lower": mean - z * std, "upper": mean + z * std}
    if threshold is not None:
        arrays["exceedance"] = compute_positive_probability(compute_excess(mean, threshold), std)
    draws = source.distribution.draw_samples(rows, samples, rng) if samples else np.empty(0)
    return arrays | {f"sample_{i}": draw for i, draw in enumerate(draws)}


def _evaluate_nonlinear(
    source: RandomField,
    space: Space,
    z: float,
    threshold: float | None,
    samples: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """The same for a nonlinear function, averaged over the cells at each node."""
    assert isinstance(source.field, DerivedField)
    function = PointwiseFunction(source.field, source.distribution)
    nodes = build_lattice(source.field.trial, space.shapes.degree)
    points = EvaluationPoints.from_nodes(source.field, nodes.cells, nodes.shapes.nodes)
    arrays = function.summarize_points(points, z)._asdict()
    if threshold is not None:  # from the half of the interval on the threshold's side
        mean, lower, upper = arrays["mean"], arrays["lower"], arrays["upper"]
        excess = compute_excess(mean, threshold)
        stds = np.where(excess > 0, mean - lower, upper - mean) / z
        arrays["exceedance"] = compute_positive_probability(excess, stds)
    draws = function.sample_points(points, samples, rng) if samples else np.empty(0)
    arrays |= {f"sample_{i}": draw for i, draw in enumerate(draws)}
    cells, X = space.nodes
    local = np.argmax(nodes.shapes.evaluate_values(X), axis=0)
    return {
        name: np.moveaxis(values, -1, 0)[nodes.cells[local, cells]]
        for name, values in arrays.items()
    }


def _count_numbers_per_point(fields: dict[str, Field], samples: int, is_complex: bool) -> int:
    """Return the peak memory for one point: all the arrays, and one field's evaluation matrix."""
    widths = [
        _VTK_DIM ** len(f.shape) if _is_vtk_shape(f.shape) else prod(f.shape)
        for f in fields.values()
    ]
    part_count = 3 if is_complex else 1  # real, imag and abs
    arrays = _ARRAY_COPIES * part_count * (samples + _SUMMARY_ARRAY_COUNT) * sum(widths)
    weights = max(prod(field.shape) * len(field.space.shapes) for field in fields.values())
    return arrays + _NUMBERS_PER_WEIGHT * weights


def _is_continuous(field: Field) -> bool:
    """Return whether neighbouring cells agree on the field, whatever its coefficients."""
    if isinstance(field, DerivedField) or not field.layout or field.lift is None:
        return not isinstance(field, DerivedField) or not field.is_linear
    space, coefficients = field.space, np.random.default_rng(0).normal(size=field.lift.shape[1])
    values = (field.lift @ coefficients).reshape(space.size, -1)[space.cells]
    nodes = build_lattice(space, space.shapes.degree).cells
    node_values = np.empty((space.size, space.component_count))
    node_values[nodes] = values
    return bool(abs(node_values[nodes] - values).max() < _CONTINUITY_RTOL * abs(values).max())


def _is_vtk_shape(shape: tuple[int, ...]) -> bool:
    """Return whether values of this shape are scalars, vectors or tensors to VTK."""
    return len(shape) <= 2 and max(shape, default=0) <= _VTK_DIM


def _convert_array(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Convert (n, *shape) values to real scalars, 3-vectors and 3 × 3 tensors."""
    if np.iscomplexobj(values):
        parts = {"real": values.real, "imag": values.imag, "abs": abs(values)}
    elif not _is_vtk_shape(values.shape[1:]):
        parts = {"_".join(map(str, i)): values[:, *i] for i in np.ndindex(values.shape[1:])}
    else:
        return {name: values.ravel() if values.size == len(values) else _pad_components(values)}
    return {
        k: v
        for key, part in parts.items()
        for k, v in _convert_array(f"{name}_{key}", part).items()
    }


def _pad_components(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, [(0, 0), *((0, _VTK_DIM - size) for size in values.shape[1:])])
    return np.ascontiguousarray(padded.reshape(len(values), -1))
