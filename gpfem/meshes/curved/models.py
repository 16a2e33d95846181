"""Curves and surfaces, each given by the projection of nearby points onto it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ...errors import EstimationError
from ..geometry import PointFunction

STRAIGHT = -1  # in place of a model's number: the facet is its own exact shape
FLAT_ANGLE = 2e-5  # radians; a smaller angle between facets is rounding in a mesh file
CORNER_ANGLE = np.radians(44)  # a larger one is a corner, so an octagon is a polygon
FIT_RTOL = 1e-6  # of a facet's size: the distance of a CAD kernel's vertices from their surface
COORDINATE_RTOL = 1e-13  # of the largest coordinate: its rounding error, with a margin
ERROR_GAIN = 4  # on a coordinate's error, in a difference between neighbouring vertices
_MAX_ROUNDING_ANGLE = 2e-3  # radians; a larger one is never attributed to rounding
_FILE_DIGITS = range(4, 12)  # significant digits that mesh files are written with
_PRECISION_SAMPLE = 500  # coordinates; enough to show the digits of all
_NEWTON_STEPS = 8  # from a chord; reaches rounding for facets that span up to 60°


class ShapeModel(Protocol):
    """A curve or a surface, made of numbered pieces."""

    @property
    def alternative(self) -> ShapeModel | None:
        """A lower-order fit to the same vertices; None if this model is exact."""

    def project_points(self, x: np.ndarray, pieces: np.ndarray) -> np.ndarray:
        """Move the points `x` (gdim, n) onto their `pieces` (n,)."""


class Reconstruction(NamedTuple):
    """For each of n facets or edges, an index into `models` or `STRAIGHT`, and its piece there."""

    models: list[ShapeModel]
    indices: np.ndarray
    pieces: np.ndarray

    @classmethod
    def create_straight(cls, count: int) -> Reconstruction:
        return cls([], np.full(count, STRAIGHT), np.zeros(count, int))

    def assign_model(
        self, model: ShapeModel, members: np.ndarray, pieces: np.ndarray | int = 0
    ) -> None:
        self.indices[members], self.pieces[members] = len(self.models), pieces
        self.models.append(model)


def estimate_coordinate_error(points: np.ndarray) -> float:
    """How far from its curve rounding may have put a point, if a file had few digits."""
    sample = points[points != 0][:: points.size // _PRECISION_SAMPLE + 1]
    size, units = abs(points).max(), 10 ** np.floor(np.log10(abs(sample)))
    for digits in _FILE_DIGITS:
        steps = sample / units * 10.0 ** (digits - 1)
        if abs(steps - np.rint(steps)).max(initial=0) < COORDINATE_RTOL * 10.0**digits:
            # Coordinates with the fewest digits are exact, as on a grid.
            rounding = 10 ** (np.ceil(np.log10(size)) - digits) * (digits > _FILE_DIGITS[0])
            return float(rounding + COORDINATE_RTOL * size)
    is_single = np.array_equal(sample, sample.astype(np.float32))
    return float(size * (np.finfo(np.float32).eps if is_single else COORDINATE_RTOL))


def compute_flat_angles(lengths: np.ndarray, coordinate_error: float) -> np.ndarray:
    """The angles that rounding can cause next to edges of these `lengths`."""
    return FLAT_ANGLE + np.minimum(ERROR_GAIN * coordinate_error / lengths, _MAX_ROUNDING_ANGLE)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors along the first axis; zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=0)
    return vectors / np.where(lengths > 0, lengths, 1)


def compute_angles(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The angles between unit vectors (gdim, ...), accurate also near 0 and π."""
    return 2 * np.arctan2(np.linalg.norm(a - b, axis=0), np.linalg.norm(a + b, axis=0))


@dataclass(frozen=True, eq=False)
class Planes:
    """A line or plane for each piece: `origins` and unit `normals`, (gdim, pieces).

    Pieces with equal `labels` are one flat face with the same names.
    """

    origins: np.ndarray
    normals: np.ndarray
    labels: np.ndarray

    alternative = None

    def project_points(self, x: np.ndarray, pieces: np.ndarray) -> np.ndarray:
        normals = self.normals[:, pieces]
        return x - normals * np.sum(normals * (x - self.origins[:, pieces]), axis=0)


@dataclass(frozen=True, eq=False)
class Circle:
    """Its `center` is (gdim, 1), and `axes`, (gdim, 2), are orthonormal and span its plane."""

    center: np.ndarray
    axes: np.ndarray
    radius: float

    alternative = None

    @classmethod
    def fit_points(cls, x: np.ndarray) -> Circle:
        """The algebraic least-squares circle through the points `x` (gdim, n)."""
        mean = x.mean(axis=1, keepdims=True)
        axes = np.linalg.svd(x - mean, full_matrices=False)[0][:, :2]
        y, scale = axes.T @ (x - mean), abs(x - mean).max()
        y = y / scale
        design = np.column_stack([2 * y.T, np.ones(y.shape[1])])
        *center, offset = np.linalg.lstsq(design, (y**2).sum(axis=0))[0]
        radius = scale * np.sqrt(offset + np.dot(center, center))
        return cls(mean + scale * (axes @ center)[:, None], axes, float(radius))

    def project_points(self, x: np.ndarray, pieces: np.ndarray | None = None) -> np.ndarray:
        directions = normalize_vectors(self.axes.T @ (x - self.center))
        return self.center + self.radius * self.axes @ directions


@dataclass(frozen=True, eq=False)
class Spline:
    """A `curve` through vertices, at the parameters `knots`. Piece i starts at vertex i."""

    curve: Callable[..., np.ndarray]  # a scipy.interpolate.BSpline
    knots: np.ndarray
    alternative: Spline | None = None

    def project_points(self, x: np.ndarray, pieces: np.ndarray) -> np.ndarray:
        # A second-order facet spans two pieces, so a point may lie on the next one.
        t, width = (self.knots[pieces] + self.knots[pieces + 1]) / 2, np.diff(self.knots)[pieces]
        low, high = t - 2 * width, t + 2 * width
        for _ in range(_NEWTON_STEPS):
            tangents = self.curve(t, 1).T
            step = np.sum(tangents * (x - self.curve(t).T), axis=0) / np.sum(tangents**2, axis=0)
            t = np.clip(t + step, low, high)
        return self.curve(t).T


class ImplicitSurface:
    """The zero set of `evaluate_level`."""

    alternative: ShapeModel | None = None

    def evaluate_level(self, x: np.ndarray, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The function, (n,), and its gradient, (3, n)."""
        raise NotImplementedError

    def project_points(self, x: np.ndarray, pieces: np.ndarray) -> np.ndarray:
        for _ in range(_NEWTON_STEPS):
            values, gradients = self.evaluate_level(x, pieces)
            squares = np.sum(gradients**2, axis=0)  # zero at the apex of a cone
            x = x - gradients * np.divide(values, squares, out=0 * values, where=squares > 1e-20)
        return x


@dataclass(frozen=True, eq=False)
class GivenProjection:
    """The user's `function` for the boundary `name`."""

    name: str
    function: PointFunction

    alternative = None

    def project_points(self, x: np.ndarray, pieces: np.ndarray | None = None) -> np.ndarray:
        y = np.asarray(self.function(x.copy()))
        if y.shape != x.shape:
            raise EstimationError(
                f"geometry[{self.name!r}] must map points (dim, n) to points of the same shape; "
                f"it mapped {x.shape} to {y.shape}."
            )
        if y.dtype.kind not in "fiu" or not np.isfinite(y).all():
            raise EstimationError(
                f"geometry[{self.name!r}] returned NaN, infinite or complex coordinates. It must "
                "map each point near that boundary to a point on it."
            )
        return y.astype(float)
