"""The content of a posterior's verification report, and of its table in a notebook."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ..estimators.base import ErrorEstimate
from ..export.report import Section
from ..fem.field import get_member_bases
from ..quantities.enrichment import find_enrichment
from ..quantities.peaks import Peak
from ..quantities.singularities import find_possible_singularities
from ..random_field import RandomField

if TYPE_CHECKING:
    from .posterior import Posterior

_MAX_LISTED_POINTS = 12  # of the singular ones; an edge in 3D has many more
_SPLIT_POINTS = 2000  # at which the variance is split; gives each source to about 2%
_METHOD = (
    "Each interval is a 95% credible interval for the exact solution of the stated equations. It "
    "covers the mesh, the geometry, any time step, the solver, rounding, and the inputs that were "
    "declared uncertain. It is a calibrated estimate, not a proven bound, and does not cover an "
    "error in the model."
)


class Quantity(Protocol):
    """A scalar's distribution: a `Peak`, or a frozen distribution of ``scipy.stats``."""

    def mean(self) -> float: ...
    def std(self) -> float: ...
    def interval(self, level: float, /) -> tuple[float, float]: ...


def check_quantity(name: object, quantity: object) -> None:
    """Refuse anything but the distribution of one number."""
    methods = [getattr(quantity, method, None) for method in ("mean", "std", "interval")]
    if not all(map(callable, methods)) or np.size(methods[0]()) != 1:  # type: ignore[misc]
        raise TypeError(
            f"Quantity {name!r} must be the distribution of one number, as from functional, "
            f"find_maximum or compute_reaction; not a {type(quantity).__name__}."
        )


def describe_discretization(posterior: Posterior) -> list[tuple[str, str]]:
    """A table of the mesh, the element and the size of the error."""
    bases, mean = get_member_bases(posterior.basis), posterior.mean()
    mesh, elements = bases[0].mesh, ", ".join(_get_element_name(b.elem) for b in bases)
    name, mean = ("|Mean|", abs(mean)) if np.iscomplexobj(mean) else ("Mean", mean)
    return [
        ("Property", "Value"),
        ("Mesh", f"{type(mesh).__name__}, {mesh.nelements:,} cells, {mesh.nvertices:,} vertices"),
        ("Element", f"{elements}, {sum(b.N for b in bases):,} DOFs"),
        (name, f"{mean.min():.6g} to {mean.max():.6g}"),
        ("Largest standard deviation", f"{posterior.std().max():.2g}"),
        ("Estimated error in L2", f"{posterior.error():.2g}"),
    ]


def build_sections(
    posterior: Posterior,
    source: RandomField,
    estimate: ErrorEstimate | None,
    quantities: Mapping[str, Quantity],
) -> list[Section]:
    """The report of `posterior`, whose random field is `source`."""
    if not isinstance(quantities, Mapping):
        raise TypeError('Name each quantity, as in quantities={"peak stress": peak}.')
    rows = [_describe_quantity(name, quantity) for name, quantity in quantities.items()]
    header = "Quantity", "Value", "95% from", "to", "Relative half-width", "Location"
    sections = [Section("Discretisation", [_METHOD], [describe_discretization(posterior)])]
    if rows:
        sections.append(Section("Quantities of interest", tables=[[header, *rows]]))
    if estimate is not None:
        sections.append(Section("Error by source", tables=[_split_error(posterior, source)]))
        sections.append(_describe_singularities(estimate))
    caption = "The mean, and the standard deviation of its error"
    return [*sections, Section("Solution and error", figures={caption: posterior.plot(cut=False)})]


def _get_element_name(element: object) -> str:
    parts = getattr(element, "elems", ()) or ([element.elem] if hasattr(element, "elem") else [])
    name = type(element).__name__
    return f"{name}({', '.join(map(_get_element_name, parts))})" if parts else name


def _format_point(point: np.ndarray) -> str:
    return f"({', '.join(f'{x:.4g}' for x in point)})"


def _describe_quantity(name: str, quantity: Quantity) -> tuple[str, ...]:
    check_quantity(name, quantity)
    mean, (lower, upper) = np.asarray(quantity.mean()).item(), np.ravel(quantity.interval(0.95))
    half_width = max(upper - mean, mean - lower)
    # Enough digits to show two of the interval.
    digits = int(np.clip(np.log10(abs(mean) / half_width + 1) + 3, 3, 16)) if half_width else 16
    relative = f"{100 * half_width / abs(mean):.2g}%" if abs(mean) > half_width else ""
    location = _format_point(quantity.location) if isinstance(quantity, Peak) else ""
    return str(name), *(f"{x:.{digits}g}" for x in (mean, lower, upper)), relative, location


def _split_error(posterior: Posterior, source: RandomField) -> list[tuple[str, ...]]:
    """Each source's part in the variance, averaged over random points of the domain."""
    space, rng = source.field.trial, np.random.default_rng(0)
    cells = rng.choice(len(space.volumes), _SPLIT_POINTS, p=space.volumes / space.volumes.sum())
    corners = space.mesh.refdom.p
    X = corners @ rng.dirichlet(np.ones(corners.shape[1]), _SPLIT_POINTS).T
    split = posterior.variance_split(space.geometry[cells].map_paired_points(X))
    variances = {name: variance.sum() / _SPLIT_POINTS for name, variance in split.items()}
    total = sum(variances.values()) or np.inf
    rows = [(name, f"{v**0.5:.2g}", f"{v / total:.1%}") for name, v in variances.items()]
    return [("Source", "Root mean square std", "Fraction of the variance"), *rows]


def _describe_singularities(estimate: ErrorEstimate) -> Section:
    enrichment, space = find_enrichment(estimate), estimate.field.trial
    if enrichment is None:
        mask = find_possible_singularities(space.scalar, None)
    else:
        problem = enrichment.problem
        mask = find_possible_singularities(problem.space, problem.system.dirichlet_mask)
        is_graded = np.isin(np.arange(len(mask)), enrichment.singular_vertices)
        mask |= is_graded & ~problem.space.on_boundary[: len(mask)]
    vertices = np.intersect1d(np.flatnonzero(mask), space.mesh.t)
    if not len(vertices):
        return Section("Singular points", ["None was found."])
    text = (
        f"Gradients and stresses may be infinite at {len(vertices):,} vertices: re-entrant "
        "corners, changes of the boundary condition, or point loads. A peak there has no meaning."
    )
    listed = vertices[:: -(-len(vertices) // _MAX_LISTED_POINTS)]
    table = [("Vertex", "Location"), *((str(v), _format_point(space.mesh.p[:, v])) for v in listed)]
    return Section("Singular points", [text], [table])
