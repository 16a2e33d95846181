"""The maximum of a scalar function of the exact solution, over a region.

At each point the exact value lies in the pointwise interval. So the maximum lies between the
largest lower end and the largest upper end. The quantiles of each sample's own maximum would lie
too high, since a maximum selects whichever point drew the largest error. Uncertain inputs do vary
from point to point at random, so with them those quantiles give the upper end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..estimators.base import ErrorEstimate
from ..fem.regions import get_region_cells, get_region_facets
from ..fem.space import Space
from ..gp.checks import get_interval_quantile
from ..gp.pickling import PickledByValue
from ..meshes.geometry import Geometry
from ..meshes.shapes import get_lagrange_shapes
from .pointwise import PointwiseFunction, Summary
from .singularities import check_bounded

type Region = str | Sequence[str] | Callable[[np.ndarray], np.ndarray] | None

_Z95 = get_interval_quantile(0.95)
_LATTICE_DEGREE = 4  # of the points tried in a cell; each zoom then halves a lattice of this degree
_MAX_CANDIDATE_CELLS = 1000  # searched with that lattice; more differ only by their errors
_ZOOMED_CELLS = 6  # for each of the mean and the two ends
_MAX_EXTRAPOLATION = 0.25  # in reference coordinates; a polynomial is reliable this far outside
_ZOOM_STEPS = 14  # locate a smooth maximum to 1e-5 of a cell, and so its value to 1e-10
_SAMPLE_COUNT, _MAX_SAMPLED_CELLS = 1000, 2000  # give a 97.5% quantile to 0.1 standard deviations


@dataclass(frozen=True, eq=False, repr=False)
class Peak(PickledByValue):
    """The distribution of a maximum or minimum of the exact solution.

    Attributes
    ----------
    location
        Where the finite-element solution has its peak, (dim,).
    cell_errors
        The standard deviation in each cell that may contain the exact peak, else 0; (cells,).
    """

    location: np.ndarray
    cell_errors: np.ndarray
    _search: _Search = field(kw_only=True)
    _points: tuple[np.ndarray, np.ndarray] = field(kw_only=True)
    _sampled_maxima: np.ndarray | None = field(kw_only=True)

    def mean(self) -> float:
        """The peak of the finite-element solution, unless corrected or conditioned."""
        return self._search.sign * float(self._search.summarize_points(*self._points).mean.max())

    def std(self) -> float:
        """That of the narrowest normal distribution around `mean` that contains `interval`."""
        return float(abs(np.subtract(self.interval(), self.mean())).max() / _Z95)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The ends of a credible interval for the exact peak."""
        summary = self._search.summarize_points(*self._points, get_interval_quantile(level))
        lower, upper = summary.lower.max(), summary.upper.max()
        if self._sampled_maxima is not None:
            upper = max(upper, np.quantile(self._sampled_maxima, (1 + level) / 2))
        lower, upper = sorted(self._search.sign * float(end) for end in (lower, upper))
        return lower, upper

    def __repr__(self) -> str:
        lower, upper = self.interval()
        location = ", ".join(f"{x:.4g}" for x in self.location)
        return (
            f"<Peak: {self.mean():.6g}, 95% interval {lower:.6g} to {upper:.6g}, at ({location})>"
        )


@dataclass(frozen=True, eq=False)
class _Search:
    """Maximises `sign` times the `function`."""

    function: PointwiseFunction
    sign: int
    displacement: Geometry | None

    def map_points(self, cells: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points of the user's cells, moved onto the exact domain, in the field's space."""
        field = self.function.field
        children, Y = field.map_to_space(cells, X)
        if self.displacement is None:
            return children, Y
        offsets, geometry = (
            self.displacement[cells].map_paired_points(X),
            field.space.geometry[children],
        )
        steps = np.einsum("ijn,jn->in", geometry.compute_inverse_jacobians(Y), offsets)
        # A short step extrapolates in the same cell, and so stays on its side of an interface.
        is_far, children, moved = (
            abs(steps).max(axis=0) > _MAX_EXTRAPOLATION,
            children.copy(),
            Y + steps,
        )
        if is_far.any():
            x = geometry[is_far].map_paired_points(Y[:, is_far]) + offsets[:, is_far]
            children[is_far], moved[:, is_far] = field.locate_points(x)
        return children, moved

    def summarize_points(self, cells: np.ndarray, X: np.ndarray, z: float = _Z95) -> Summary:
        """At `X` (dim, ...) in the user's `cells` (...), which broadcast to one shape."""
        cells, shape = np.broadcast_to(cells, X.shape[1:]).ravel(), X.shape[1:]
        points = self.map_points(cells, X.reshape(len(X), -1))
        mean, std, lower, upper = (
            a.reshape(shape) for a in self.function.compute_summary(*points, z)
        )
        return (
            Summary(mean, std, lower, upper)
            if self.sign > 0
            else Summary(-mean, std, -upper, -lower)
        )


def find_peak(
    function: PointwiseFunction,
    estimate: ErrorEstimate | None,
    part: int | None,
    sign: int,
    on: Region,
    has_inputs: bool,
) -> Peak:
    """The maximum of `sign` times the `function` of this `part` of the solution, `on` a region."""
    if np.prod(function.field.shape) != 1:
        raise ValueError(
            f"A peak needs a scalar, and these values have shape {function.field.shape}. Select "
            "a component or a magnitude first, as in derived(lambda u, w: u[1])."
        )
    geometry = estimate.geometry if estimate else None
    displacement = geometry.domain.get_displacement() if geometry else None
    trial, search = function.field.trial, _Search(function, sign, displacement)
    cells, sides = _select_region(trial, on)
    corners = _build_lattice(trial, sides, 1)
    X = np.concatenate([corners, corners.mean(axis=2, keepdims=True)], axis=2)
    coarse = search.summarize_points(cells[:, None], X)

    vertices = _get_region_vertices(trial, cells, sides)
    errors = np.full(trial.mesh.t.max() + 1, -np.inf)
    np.maximum.at(errors, vertices, coarse.std[:, :-1])
    peak_vertex = vertices.flat[np.argmax(coarse.upper[:, :-1])]
    if estimate is not None:  # an input has none, and is bounded
        check_bounded(estimate, part, function.field.function, sign, errors, peak_vertex)

    # Between these points, a cell's values exceed theirs by less than their range.
    bounds = coarse.upper.max(axis=1) + np.ptp(coarse.mean, axis=1)
    order = np.argsort(-bounds, kind="stable")[:_MAX_CANDIDATE_CELLS]
    kept = order[bounds[order] >= coarse.lower.max()]
    may_hold_peak = coarse.upper.max(axis=1) >= coarse.lower.max()
    cell_errors = np.zeros(trial.mesh.nelements)
    np.maximum.at(cell_errors, cells, may_hold_peak * coarse.std.max(axis=1))
    maxima = _sample_maxima(search, cells, X, coarse) if has_inputs else None
    lattice = _build_lattice(trial, sides[kept], _LATTICE_DEGREE)
    cells, X = _zoom_to_maxima(search, cells[kept], lattice)

    best = [np.argmax(search.summarize_points(cells, X).mean)]
    child, Y = search.map_points(cells[best], X[:, best])
    location = function.field.space.geometry[child].map_paired_points(Y)[:, 0]
    return Peak(location, cell_errors, _search=search, _points=(cells, X), _sampled_maxima=maxima)


def _sample_maxima(
    search: _Search, cells: np.ndarray, X: np.ndarray, summary: Summary
) -> np.ndarray:
    """Each sample's maximum over `X` (dim, cells, n), in the cells most likely to hold it."""
    bounds = (2 * summary.upper - summary.mean).max(axis=1)  # about four standard deviations
    kept = np.flatnonzero(bounds >= summary.mean.max())
    kept = kept[:: -(-len(kept) // _MAX_SAMPLED_CELLS)]
    points = search.map_points(np.repeat(cells[kept], X.shape[2]), X[:, kept].reshape(len(X), -1))
    samples = search.function.draw_samples(*points, _SAMPLE_COUNT, np.random.default_rng(0))
    return (search.sign * samples).max(axis=(1, 2))


def _zoom_to_maxima(
    search: _Search, cells: np.ndarray, lattice: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the mean and the interval's ends are largest; `lattice` is (dim, cells, n)."""
    summary = search.summarize_points(cells[:, None], lattice)
    objectives = np.array([summary.mean, summary.lower, summary.upper])
    selected = np.argsort(-objectives.max(axis=2), axis=1, kind="stable")[:, :_ZOOMED_CELLS]
    kinds, selected = np.repeat(np.arange(len(objectives)), selected.shape[1]), selected.ravel()
    values, cells, lattice = objectives[kinds, selected], cells[selected], lattice[:, selected]
    X, rows = lattice, np.arange(len(cells))
    for step in range(1, _ZOOM_STEPS + 1):
        best = X[:, rows, values.argmax(axis=1), None]
        X = np.concatenate([best, best + (lattice - best) / 2**step], axis=2)
        summary = search.summarize_points(cells[:, None], X)
        values = np.array([summary.mean, summary.lower, summary.upper])[kinds, rows]
    return cells, X[:, rows, values.argmax(axis=1)]


def _select_region(space: Space, on: Region) -> tuple[np.ndarray, np.ndarray]:
    """The cells of a region, and the side of each that belongs to it; -1 for the whole cell."""
    if callable(on):
        centres = space.geometry.nodes.mean(axis=1)
        mask = np.asarray(on(centres))
        if mask.shape != centres.shape[1:] or mask.dtype != bool or not mask.any():
            raise ValueError(
                "on= must map the cells' centres (dim, n) to a mask (n,) that selects some, as "
                f"lambda x: x[0] > 0.5 does; it returned {mask.dtype} of shape {mask.shape}."
            )
        return np.flatnonzero(mask), np.full(mask.sum(), -1)
    names = [*on] if isinstance(on, list | tuple) else [on]
    boundaries, subdomains = space.mesh.boundaries or {}, space.mesh.subdomains or {}
    if on is not None and not (names and all(n in [*boundaries, *subdomains] for n in names)):
        raise ValueError(
            f"on={on!r} names no boundary or subdomain; the mesh has {[*boundaries, *subdomains]}."
        )
    parts = []
    for name in names:
        if name in boundaries:
            sides, cells = get_region_facets(space, name)
        else:
            cells = get_region_cells(space, name)
            sides = np.full(len(cells), -1)
        parts.append([cells, sides])
    cells, sides = np.concatenate(parts, axis=1)
    return cells, sides


def _build_lattice(space: Space, sides: np.ndarray, degree: int) -> np.ndarray:
    """Reference points (dim, len(sides), n) on each side, repeated to fill n, or in the cell."""
    shapes = get_lagrange_shapes(space.mesh.refdom, degree)
    return shapes.nodes[:, _select_lattice_nodes(shapes.on_facets, len(shapes), sides)]


def _get_region_vertices(space: Space, cells: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The vertices at the points of `_build_lattice` for degree 1, (len(cells), n)."""
    shapes = get_lagrange_shapes(space.mesh.refdom, 1)
    return space.mesh.t[_select_lattice_nodes(shapes.on_facets, len(shapes), sides), cells[:, None]]


def _select_lattice_nodes(on_facets: np.ndarray, node_count: int, sides: np.ndarray) -> np.ndarray:
    if sides.min() >= 0:
        return on_facets[sides]
    return np.array([*(np.resize(nodes, node_count) for nodes in on_facets), range(node_count)])[
        sides
    ]
