"""The distribution of a nonlinear function of the solution's value and gradient at each point.

A *jet* holds each component's value and gradient at a point. It is Gaussian, with a dimension of
at most a dozen, so the function's distribution follows from a few evaluations around its mean.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import ndtr

from ..errors import EstimationError
from ..fem.field import DerivedField
from ..gp.distribution import Distribution
from ..linalg.chunks import split_into_chunks
from ..linalg.precision import TINY

_DIFFERENCE_STEP = 3**0.5  # standard deviations; matches the normal distribution's fourth moment
_MAX_CURVATURE = (
    0.25  # the quadratic term's std over the linear one's; above it, points are sampled
)
_SAMPLE_COUNT = 256  # for such a point; gives the 2.5% quantile to a tenth of the interval
_LINE_POINTS = 9  # on the segment of steepest ascent, where the function may have a minimum
_JITTER = 1e-12  # on the diagonal of a jet's correlation matrix, which may be singular


class Summary(NamedTuple):
    """The value at the mean, the root mean square deviation from it, and an interval's ends."""

    mean: np.ndarray
    std: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class EvaluationPoints(NamedTuple):
    """Points `X` (dim, n) in `cells` (n,) of a field's space, and any averages (m, n) of them."""

    cells: np.ndarray
    X: np.ndarray
    averaging: sp.csr_matrix | None = None

    @classmethod
    def from_nodes(cls, field: DerivedField, nodes: np.ndarray, X: np.ndarray) -> EvaluationPoints:
        """Averages at the `nodes` (k, cells) of the user's cells, which lie at `X` (dim, k)."""
        cells, indices = np.tile(np.arange(nodes.shape[1]), len(nodes)), nodes.ravel()
        averaging = sp.csr_matrix(
            (1 / np.bincount(indices)[indices], (indices, np.arange(nodes.size)))
        )
        return cls(*field.map_to_space(cells, np.repeat(X, nodes.shape[1], axis=1)), averaging)

    def average_values(self, values: np.ndarray) -> np.ndarray:
        """Apply any averaging to the last axis."""
        if self.averaging is None:
            return values
        rows = values.reshape(-1, values.shape[-1])
        return (self.averaging @ rows.T).T.reshape(*values.shape[:-1], self.averaging.shape[0])


def build_jet_matrix(field: DerivedField, cells: np.ndarray, X: np.ndarray) -> sp.csr_matrix:
    """From one component's nodal values to its jets at `X` in `cells` of ``field.space``."""
    space = field.space
    values = space.shapes.evaluate_values(X)[None]
    weights = np.concatenate([values, space.evaluate_shape_gradients(cells, X)]).transpose(2, 0, 1)
    columns = np.broadcast_to(space.cells.T[cells, None], weights.shape)
    starts = np.arange(0, weights.size + 1, weights.shape[-1])
    return sp.csr_matrix((weights.ravel(), columns.ravel(), starts), (len(starts) - 1, space.size))


def evaluate_at_coefficients(
    field: DerivedField, coefficients: np.ndarray, cells: np.ndarray, X: np.ndarray
) -> np.ndarray:
    """The function's values, (k, outputs, n), for each of the k columns of `coefficients`."""
    jets = _compute_jets(field, _lift_columns(field, coefficients), cells, X)
    return _evaluate_jets(field, jets.T, cells, X)


@dataclass(frozen=True, eq=False)
class PointwiseFunction:
    """The function of `field`, whose coefficients have this `distribution`.

    Points are given by their `cells` (n,) in ``field.space`` and reference coordinates `X`
    (dim, n). Results have shape (outputs, n), with the function's values flattened.
    """

    field: DerivedField
    distribution: Distribution

    @property
    def output_count(self) -> int:
        return int(np.prod(self.field.shape))

    def summarize_points(self, points: EvaluationPoints, z: float) -> Summary:
        """`compute_summary`, averaged and in the function's own shape: (..., n) each."""
        table = points.average_values(np.array(self.compute_summary(points.cells, points.X, z)))
        return Summary(*table.reshape(len(table), *self.field.shape, table.shape[-1]))

    def sample_points(
        self, points: EvaluationPoints, size: int, rng: np.random.Generator
    ) -> np.ndarray:
        """`draw_samples`, likewise: (size, ..., n)."""
        samples = points.average_values(self.draw_samples(points.cells, points.X, size, rng))
        return samples.reshape(size, *self.field.shape, samples.shape[-1])

    def compute_summary(self, cells: np.ndarray, X: np.ndarray, z: float) -> Summary:
        """With an interval that for a linear function is the mean ± `z` standard deviations.

        Its ends are values of the function, so they respect its range.
        """
        width = self._columns.shape[1] * (len(X) + 1)
        tables = [
            self._summarize_jets(cells[chunk], X[:, chunk], z)
            for chunk in split_into_chunks(len(cells), 4 * width)
        ]
        empty = np.empty((len(Summary._fields), self.output_count, 0))
        return Summary(*np.concatenate([empty, *tables], axis=-1))

    def draw_samples(
        self, cells: np.ndarray, X: np.ndarray, size: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Joint samples, (size, outputs, n)."""
        field, count = self.field, self.field.space.component_count
        rows = field.lift_rows(sp.kron(build_jet_matrix(field, cells, X), sp.eye(count), "csr"))
        out = np.empty((size, self.output_count, len(cells)))
        for chunk in split_into_chunks(size, 4 * rows.shape[0]):
            samples = self.distribution.draw_samples(rows, chunk.stop - chunk.start, rng)
            jets = samples.reshape(len(samples), len(cells), -1, count).transpose(0, 3, 2, 1)
            out[chunk] = _evaluate_jets(field, jets.reshape(len(jets), -1, len(cells)), cells, X)
        return out

    @cached_property
    def _columns(self) -> np.ndarray:
        """The mean and the sketch, at the nodes of ``field.space``."""
        sketch = self.distribution.sketch
        if not isinstance(sketch, np.ndarray):
            raise EstimationError(
                "Under a kernel prior, apply a nonlinear function or a maximum to sample()."
            )
        mean = self.distribution.compute_mean(sp.eye(len(sketch), format="csr"))
        return _lift_columns(self.field, np.column_stack([mean, sketch]))

    def _summarize_jets(self, cells: np.ndarray, X: np.ndarray, z: float) -> np.ndarray:
        """The fields of a `Summary`, stacked."""
        jets = _compute_jets(self.field, self._columns, cells, X)
        mean, root = jets[..., 0].T, _compress_sketch(jets[..., 1:])

        def evaluate_offsets(offsets: np.ndarray, points: np.ndarray | slice) -> np.ndarray:
            return _evaluate_jets(
                self.field, mean[:, points] + offsets, cells[points], X[:, points]
            )

        everywhere = slice(None)
        centre = evaluate_offsets(np.zeros((1, 1, 1)), everywhere)[0]
        if not np.isfinite(centre).all():
            raise ValueError("The derived function is NaN or infinite at the solution. Check it.")
        # Stirling's central differences along each column of the root.
        plus, minus = (evaluate_offsets(s * _DIFFERENCE_STEP * root, everywhere) for s in (1, -1))
        slopes = (plus - minus) / (2 * _DIFFERENCE_STEP)
        linear = np.linalg.norm(slopes, axis=0)
        quadratic = np.linalg.norm(plus + minus - 2 * centre, axis=0) / (
            _DIFFERENCE_STEP**3 * 2**0.5
        )
        # For each output, the most probable offset that raises it by one standard deviation.
        ascents = np.einsum("kjn,kon->ojn", root, np.nan_to_num(slopes / (linear + TINY)))
        ends = np.array(
            [np.einsum("oon->on", evaluate_offsets(s * ascents, everywhere)) for s in (-z, z)]
        )
        table = np.array([centre, np.hypot(linear, quadratic), centre, centre])
        table[2:] = np.fmin(centre, np.fmin(*ends)), np.fmax(centre, np.fmax(*ends))

        is_linear = quadratic <= _MAX_CURVATURE * linear + np.spacing(abs(centre))
        curved = np.flatnonzero(~(is_linear & np.isfinite(ends).all(axis=0)).all(axis=0))
        normals = np.random.default_rng(0).standard_normal((_SAMPLE_COUNT // 2, len(root)))
        normals, steps = np.vstack([normals, -normals]), np.linspace(-z, z, _LINE_POINTS)
        for chunk in split_into_chunks(len(curved), _SAMPLE_COUNT * len(mean)):
            points = curved[chunk]
            samples = evaluate_offsets(np.tensordot(normals, root[..., points], 1), points)
            offsets = np.multiply.outer(steps, ascents[..., points])
            line = evaluate_offsets(offsets.reshape(-1, *offsets.shape[2:]), points)
            samples = np.where(np.isfinite(samples), samples, centre[:, points])
            table[1][:, points] = np.sqrt(np.mean((samples - centre[:, points]) ** 2, axis=0))
            values = np.concatenate([np.quantile(samples, ndtr([-z, z]), axis=0), line])
            table[2:, :, points] = np.fmin.reduce(values), np.fmax.reduce(values)
        return table


def _lift_columns(field: DerivedField, coefficients: np.ndarray) -> np.ndarray:
    """From (coefficients, k) to (nodes, components * k)."""
    dofs = coefficients if field.lift is None else field.lift @ coefficients
    return dofs.reshape(field.space.size, -1)


def _compute_jets(
    field: DerivedField, columns: np.ndarray, cells: np.ndarray, X: np.ndarray
) -> np.ndarray:
    """The jets of `columns` from `_lift_columns`, (n, components * (1 + dim), k)."""
    count = field.space.component_count
    jets = build_jet_matrix(field, cells, X) @ columns
    jets = jets.reshape(len(cells), -1, count, columns.shape[1] // count).swapaxes(1, 2)
    return jets.reshape(len(cells), -1, jets.shape[-1])


def _evaluate_jets(
    field: DerivedField, jets: np.ndarray, cells: np.ndarray, X: np.ndarray
) -> np.ndarray:
    """The function at k sets of `jets` (k, components * (1 + dim), n), as (k, outputs, n)."""
    count, n = len(jets), len(cells)
    flat = jets.swapaxes(0, 1).reshape(field.space.component_count, -1, count * n)
    with np.errstate(all="ignore"):  # a perturbed jet may lie outside the function's domain
        values = field.evaluate_function(flat, cells, X, count)
    if np.iscomplexobj(values):
        raise ValueError("A nonlinear function or a maximum needs real values. Use abs() or .real.")
    return values.reshape(-1, count, n).swapaxes(0, 1).astype(float, copy=False)


def _compress_sketch(sketch: np.ndarray) -> np.ndarray:
    """From each jet's `sketch` (n, J, k) to the fewest columns with its covariance, (k', J, n)."""
    if np.iscomplexobj(sketch):
        columns = _compress_sketch(np.concatenate([sketch.real, sketch.imag], axis=1))
        real, imaginary = np.split(columns, 2, axis=1)
        return real + 1j * imaginary
    if sketch.shape[2] <= sketch.shape[1]:
        return sketch.T
    cov = sketch @ sketch.swapaxes(1, 2)
    stds = np.sqrt(np.einsum("nii->ni", cov))[..., None]
    units = np.where(stds > 0, stds, 1)
    correlation = cov / units / units.swapaxes(1, 2) + _JITTER * np.eye(cov.shape[1])
    return np.ascontiguousarray((stds * np.linalg.cholesky(correlation)).T)
