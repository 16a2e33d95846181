"""Surfaces fitted to vertices: quadrics, surfaces of revolution and local polynomials."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .models import FIT_RTOL, Circle, ImplicitSurface, compute_flat_angles, normalize_vectors

_MIN_QUADRIC_POINTS = {2: 7, 3: 12}  # by dimension; a few more than determine one
_MIN_TORUS_POINTS = 20  # for the seven parameters of a torus with an unknown axis
_MAX_AXIS_EVALUATIONS = 20  # Gauss-Newton converges within these if the fit is exact
_HEIGHT_DEGREES = 4, 3  # of the local polynomials and of their alternative
_HEIGHT_RIDGE = 1e-3  # per degree, on the coefficients that the vertices leave undetermined
_MIN_HEIGHT_DISTANCE = 0.05  # in face radii; bounds the weight of the face's own vertices


class Axis(NamedTuple):
    """A point and a unit vector, (3, 1) each."""

    origin: np.ndarray
    direction: np.ndarray

    @classmethod
    def from_circle(cls, circle: Circle) -> Axis:
        return cls(circle.center, np.cross(*circle.axes.T)[:, None])

    def decompose_points(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The radial vectors, (3, n), and the axial coordinates, (n,)."""
        heights = np.sum(self.direction * (x - self.origin), axis=0)
        return x - self.origin - self.direction * heights, heights


def _find_null_vector(columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The unit combination of `columns` that is nearest to zero, and the singular values."""
    design = np.column_stack(columns)
    padding = np.zeros((max(len(columns) - len(design), 0), len(columns)))
    _, sizes, vectors = np.linalg.svd(np.vstack([design, padding]), full_matrices=False)
    return vectors[-1], sizes / sizes[0]


@dataclass(frozen=True, eq=False)
class Quadric(ImplicitSurface):
    """yᵀ `matrix` y = 0, for y = ((x - `origin`) / `scale`, 1)."""

    origin: np.ndarray
    scale: float
    matrix: np.ndarray

    @classmethod
    def fit_points(cls, x: np.ndarray, coordinate_error: float) -> Quadric | None:
        """The one conic or quadric through `x` (gdim, n); None if there are none or several."""
        if x.shape[1] < _MIN_QUADRIC_POINTS[len(x)]:
            return None
        origin = x.mean(axis=1, keepdims=True)
        scale, (rows, columns) = abs(x - origin).max(), np.triu_indices(len(x) + 1)
        y, matrix = (
            np.vstack([(x - origin) / scale, np.ones(x.shape[1])]),
            np.zeros((len(x) + 1,) * 2),
        )
        matrix[rows, columns], sizes = _find_null_vector(list(y[rows] * y[columns]))
        rtol = FIT_RTOL + coordinate_error / scale
        return cls(origin, scale, matrix + matrix.T) if sizes[-1] < rtol < sizes[-2] else None

    def evaluate_level(self, x: np.ndarray, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = np.vstack([(x - self.origin) / self.scale, np.ones(x.shape[1])])
        images = self.matrix @ y
        return self.scale * np.sum(y * images, axis=0), 2 * images[:-1]


@dataclass(frozen=True, eq=False)
class Revolution(ImplicitSurface):
    """a (r² + z²) + b r + c z + d = 0 around an axis: a cylinder, cone, sphere or torus.

    The `coefficients` are (a, b, c, d), for r and z from `center` in units of `scale`.
    """

    axis: Axis
    center: np.ndarray
    scale: float
    coefficients: np.ndarray

    @classmethod
    def fit_points(cls, x: np.ndarray, axis: Axis, coordinate_error: float = 0) -> Revolution:
        """A straight profile if that fits the points `x` (3, n), and otherwise a circular one."""
        radial, heights = axis.decompose_points(x)
        profile = np.array([np.linalg.norm(radial, axis=0), heights])
        center, scale = profile.mean(axis=1, keepdims=True), np.ptp(x, axis=1).max()
        r, z = (profile - center) / scale
        line, sizes = _find_null_vector([r, z, np.ones(len(r))])
        if sizes[-1] < FIT_RTOL + coordinate_error / scale:
            return cls(axis, center, scale, np.append(0, line))
        return cls(axis, center, scale, _find_null_vector([r**2 + z**2, r, z, np.ones(len(r))])[0])

    def evaluate_level(self, x: np.ndarray, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (radial, heights), (a, b, c, d) = self.axis.decompose_points(x), self.coefficients
        r, z = (np.array([np.linalg.norm(radial, axis=0), heights]) - self.center) / self.scale
        gradients = (2 * a * r + b) * normalize_vectors(radial)
        gradients += (2 * a * z + c) * self.axis.direction
        return self.scale * (a * (r**2 + z**2) + b * r + c * z + d), gradients


def estimate_axis(
    x: np.ndarray, centers: np.ndarray, normals: np.ndarray, coordinate_error: float
) -> Axis | None:
    """The axis of a prism or torus with vertices `x`, from its faces' `centers` and `normals`."""
    direction, sizes = _find_null_vector(list(normals))
    if sizes[-1] < compute_flat_angles(np.ptp(centers, axis=1).max(), coordinate_error):
        section = x - np.outer(direction, direction @ x)
        return Axis(Circle.fit_points(section).center, direction[:, None])
    if x.shape[1] < _MIN_TORUS_POINTS:
        return None
    # All normals meet the axis (Pottmann and Randrup, 1998): a·(x × n) + (o × a)·n = 0.
    mean, scale = centers.mean(axis=1, keepdims=True), np.ptp(x, axis=1).max()
    moments = np.cross(centers - mean, normals, axis=0).T
    coupling = np.linalg.lstsq(normals.T, moments)[0]
    direction = _find_null_vector(list((moments - normals.T @ coupling).T))[0]
    origin = mean + np.cross(direction, -coupling @ direction)[:, None]
    across = np.linalg.svd(direction[:, None])[0][:, 1:]
    sample = x[:, :: max(x.shape[1] // (5 * _MIN_TORUS_POINTS), 1)]

    def build_axis(parameters: np.ndarray) -> Axis:
        shift, tilt = (across @ parameters.reshape(2, 2)).T[..., None]
        return Axis(origin + scale * shift, normalize_vectors(direction[:, None] + tilt))

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        surface = Revolution.fit_points(sample, build_axis(parameters))
        values, gradients = surface.evaluate_level(sample, np.zeros(0))
        sign = np.copysign(1, surface.coefficients[0])
        return sign * values / scale / np.linalg.norm(gradients, axis=0).mean()

    from scipy.optimize import least_squares  # slow to import

    fit = least_squares(compute_residuals, np.zeros(4), gtol=None, max_nfev=_MAX_AXIS_EVALUATIONS)
    return build_axis(fit.x)


@dataclass(frozen=True, eq=False)
class HeightFields(ImplicitSurface):
    """For each face, w = p(u, v) + c w² in coordinates (u, v, w) = `frames` (x - `origins`).

    The term in w² keeps the fit accurate where a coarse mesh turns steeply away from the face.

    Attributes
    ----------
    origins, frames
        Shapes (3, faces) and (3, 3, faces).
    coefficients
        Of w² and of each monomial of p, (1 + monomials, faces).
    """

    origins: np.ndarray
    frames: np.ndarray
    degree: int
    coefficients: np.ndarray
    alternative: HeightFields | None = None

    @classmethod
    def fit_points(
        cls, origins: np.ndarray, frames: np.ndarray, x: np.ndarray, distances: np.ndarray
    ) -> HeightFields:
        """Fit points `x` (3, k, faces) at `distances` from the face; infinite ones are padding."""
        y = np.einsum("ijf,jkf->ikf", frames, x - origins[:, None])
        result = None
        for degree in reversed(_HEIGHT_DEGREES):
            # The Taylor remainder grows with the distance, and the weights fall with it.
            weights = 1 / (_MIN_HEIGHT_DISTANCE**3 + distances ** (degree / 2 + 1))
            design = (_evaluate_terms(y, degree)[0] * weights).T
            orders = np.append(4, _list_powers(degree).sum(axis=0))
            ridge = np.diag(_HEIGHT_RIDGE * 10.0 ** (orders - 3.0))
            padded = np.concatenate([design, np.tile(ridge, (len(design), 1, 1))], axis=1)
            Q, R = np.linalg.qr(padded)
            loads = np.einsum("fkt,kf->ft", Q[:, : len(weights)], y[2] * weights)
            result = cls(origins, frames, degree, np.linalg.solve(R, loads[..., None]).T[0], result)
        assert result is not None
        return result

    def evaluate_level(self, x: np.ndarray, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        frames = self.frames[..., pieces]
        y = np.einsum("ijn,jn->in", frames, x - self.origins[:, pieces])
        terms = _evaluate_terms(y, self.degree, with_slopes=True)
        values, *slopes = np.einsum("jtn,tn->jn", terms, self.coefficients[:, pieces])
        return values - y[2], np.einsum("in,ijn->jn", slopes, frames) - frames[2]


def _list_powers(degree: int) -> np.ndarray:
    """The exponents of u and v, (2, monomials)."""
    return np.array([(i, total - i) for total in range(degree + 1) for i in range(total + 1)]).T


def _evaluate_terms(y: np.ndarray, degree: int, with_slopes: bool = False) -> np.ndarray:
    """w² and the monomials at `y` (3, ...), then optionally their slopes: (1 or 4, terms, ...)."""
    i, j = _list_powers(degree)
    u, v = (np.cumprod([np.ones_like(c), *[c] * degree], axis=0) for c in y[:2])
    out = np.zeros((4 if with_slopes else 1, 1 + len(i), *y.shape[1:]))
    out[0, 0], out[0, 1:] = y[2] ** 2, u[i] * v[j]
    if with_slopes:
        out[1, 1:], out[2, 1:] = i[:, None] * u[i - 1] * v[j], j[:, None] * u[i] * v[j - 1]
        out[3, 0] = 2 * y[2]
    return out
