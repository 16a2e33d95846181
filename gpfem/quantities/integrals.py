"""The distribution of a scikit-fem `Functional`, which may be nonlinear, such as an energy."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.assembly.form.form import FormExtraParams
from skfem.element import DiscreteField

from ..estimators.base import ErrorEstimate
from ..fem.curved import CurvedDomain
from ..fem.facets import Facets
from ..fem.field import DerivedField
from ..linalg.chunks import split_into_chunks
from ..linalg.precision import TINY
from ..meshes.shapes import get_quadrature_rule
from ..random_field import RandomField
from .enrichment import find_enrichment
from .pointwise import evaluate_at_coefficients

_MAX_EXACT_COLUMNS = 24  # of a sketch; any further ones are summed at random into a few
_UNRESOLVED_FRACTION = 0.5  # of a functional's local errors, in the cells that V⁺ refines
_MIXED_COLUMNS = 16  # give their part of the standard deviation to 18%


class _Parameters(FormExtraParams):
    """A form's `w` in which the one name that is not predefined stands for the solution."""

    solution: object = None
    solution_name: str | None = None

    def __missing__(self, name: str) -> object:
        if self.solution_name not in (None, name) or name in ("h", "n"):
            raise ValueError(
                f"The Functional reads w[{name!r}], which gpfem cannot supply. It may read w.x, "
                'and the solution under one name, such as w["u"]; for a mixed problem, a tuple.'
            )
        self.solution_name = name
        return self.solution

    def __getattr__(self, name: str) -> object:
        return self[name]


def as_pointwise_function(functional: skfem.Functional) -> Callable:
    """The integrand, as a function for `Posterior.derived`."""

    def evaluate_integrand(*arguments: DiscreteField) -> np.ndarray:
        *fields, w = arguments
        parameters = _Parameters(w)
        parameters.solution = fields[0] if len(fields) == 1 else tuple(fields)
        return np.asarray(functional.form(parameters)) + 0 * w.x[0]

    return evaluate_integrand


def integrate_function(source: RandomField, estimate: ErrorEstimate) -> tuple[float, float]:
    """The integral of the function of ``source.field`` at the mean, and its standard deviation.

    Each column of the sketch is applied whole and with both signs, since the error of an energy
    is quadratic in it.
    """
    field, sketch = source.field, source.distribution.sketch
    assert isinstance(field, DerivedField)
    mean = source.distribution.compute_mean(sp.eye(len(sketch), format="csr"))
    if field.shape:
        raise ValueError(f"The Functional must be scalar, and has shape {field.shape}.")
    if sketch.shape[1] > _MAX_EXACT_COLUMNS + _MIXED_COLUMNS:
        exact, rest = np.split(sketch, [_MAX_EXACT_COLUMNS], axis=1)
        signs = np.random.default_rng(0).choice([-1, 1], (rest.shape[1], _MIXED_COLUMNS))
        sketch = np.hstack([exact, rest @ signs / np.sqrt(_MIXED_COLUMNS)])
    columns, space = mean[:, None] + np.hstack([0 * sketch[:, :1], sketch, -sketch]), field.space
    (X, W), integrals = get_quadrature_rule(space.mesh.refdom, 2 * space.shapes.degree), 0.0
    width = len(W) * columns.shape[1] * space.component_count * (1 + len(X))
    for chunk in split_into_chunks(space.mesh.nelements, width):
        cells = np.arange(chunk.start, chunk.stop)
        dx = (W[:, None] * space.geometry[chunk].compute_metric(X)[1]).ravel()
        points = np.tile(cells, len(W)), np.repeat(X, len(cells), axis=1)
        integrals += evaluate_at_coefficients(field, columns, *points)[:, 0] @ dx
    value, *others = space.partition.reduce_sum(np.asarray(integrals))
    deviations = abs(np.reshape(others, (2, -1)) - value).max(axis=0)
    gap = _integrate_over_gap(field, mean, estimate.geometry.domain) if estimate.geometry else 0
    return float(value), float(np.linalg.norm(deviations) + abs(gap))


def _integrate_over_gap(field: DerivedField, mean: np.ndarray, domain: CurvedDomain) -> float:
    """The integral between the mesh's boundary and the curved one, to first order in the gap."""
    facets = Facets(field.trial.scalar, *field.trial.boundary)
    cells, X = facets.points
    displacement = domain.get_displacement()[cells].map_paired_points(X)
    values = evaluate_at_coefficients(field, mean[:, None], *field.map_to_space(cells, X))
    return values[0, 0] @ np.sum(displacement * facets.area_vectors, axis=0)


def estimate_unresolved_std(estimate: ErrorEstimate, row: sp.csr_matrix) -> float:
    """What a linear functional's `row` may miss where V⁺ is refined, as at a singular point.

    The estimated errors around such a point can cancel in a flux, and what V⁺ misses then remains.
    """
    enrichment = find_enrichment(estimate)
    if enrichment is None or enrichment.previous_error is None:
        return 0.0
    embedding, error, space = enrichment.embedding, enrichment.error, enrichment.space
    surplus = error - embedding.prolongation @ (embedding.restriction @ error)
    surplus *= np.repeat(embedding.refined_nodes, space.component_count)
    weights = row[:, : len(error)].toarray()[0]
    # The weights of a derivative sum to zero. An average of values converges with the grading.
    total, size = map(space.partition.reduce_sum, (weights.sum(), abs(weights).sum()))
    parts = embedding.prolongation.T @ (weights * surplus) * (1 - abs(total) / (size + TINY))
    layout = embedding.trial.layout
    parts = layout.sum_shared(parts.reshape(embedding.trial.size, -1).sum(axis=1))
    return _UNRESOLVED_FRACTION * np.sqrt(layout.compute_sum(abs(parts) ** 2))
