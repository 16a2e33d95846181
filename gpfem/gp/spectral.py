"""A kernel as a sum of Fourier features, by stratified quadrature of its spectral density.

By Bochner's theorem k(x, y) = ∫ S(ω) cos ω·(x - y) dω. The nodes are put where S matters to what
a mesh cannot resolve, which is a tiny fraction of the prior's variance. That part then comes out as
a sum of squares, not as a difference of large numbers.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..errors import EstimationError
from .functionals import TILE_SIZE
from .functions import Axes, evaluate_function
from .kernels import Kernel, Parametric, Sum, TensorProduct
from .radial import Matern, Radial, SquaredExponential

_LOG_RADIUS_RANGE = -8, 30  # log of frequency times lengthscale; covers the finest graded meshes
_RADIUS_COUNT = 20_000  # grid points; adjacent frequencies differ by 0.2%
_PRODUCT_OVERSAMPLING = 4  # times the frequencies; the spectrum of a tensor product is anisotropic
_WENDLAND_MAX_RADIUS = 40  # frequency up to which quadrature is used; above it, a closed form
_WENDLAND_NODES = 64  # Gauss points; they resolve the oscillation at that frequency

# Maps wavenumbers (n,) to the fractions (k, n) of a feature's variance that k quantities keep.
Response = Callable[[np.ndarray], np.ndarray]

_SEQUENCE_STEPS = (5**0.5 / 2 + 0.5, *np.sqrt([2, 3, 7, 11, 13, 17, 19]))  # of Weyl sequences


class NoSpectrumError(EstimationError):
    """The kernel has no spectral density."""


@dataclass(frozen=True, eq=False)
class FourierFeatures:
    """The features a cos ω·x and a sin ω·x, for `frequencies` (dim, J) and `amplitudes` (J,)."""

    frequencies: np.ndarray
    amplitudes: np.ndarray

    def __len__(self) -> int:
        return len(self.amplitudes)

    def __call__(self, x: np.ndarray, axes: Axes = (), part: slice = slice(None)) -> np.ndarray:
        """A derivative of some of the pairs of features at `x` (dim, n), as (n, 2 J)."""
        omega, size = self.frequencies[:, part], self.amplitudes[part]
        out = np.empty((x.shape[1], len(size)), complex)
        step = TILE_SIZE // len(size) + 1
        for start in range(0, len(out), step):
            # NumPy's tangent is vectorised, and several times faster than its sine and cosine.
            t = np.tan(x[:, start : start + step].T @ (omega / 2))
            scaled, block = t * t, out[start : start + step]
            scaled += 1
            np.divide(2 * size, scaled, out=scaled)
            np.subtract(scaled, size, out=block.real)
            np.multiply(scaled, t, out=block.imag)
        for axis in axes:
            out *= 1j * omega[axis]
        return out.view(float)


@dataclass(frozen=True, eq=False)
class ParametricFeatures:
    """The features of a parametric kernel, mixed so that their amplitudes are independent."""

    kernel: Parametric
    weight: float

    def __len__(self) -> int:
        return 1

    def __call__(self, x: np.ndarray, axes: Axes = (), part: slice = slice(None)) -> np.ndarray:
        values = np.atleast_2d(evaluate_function(self.kernel.features, x, axes)).T
        sigma = self.weight * np.asarray(self.kernel.covariance)
        if sigma.ndim < 2:
            return values * np.sqrt(sigma)
        variances, modes = np.linalg.eigh(sigma)
        return values @ (modes * np.sqrt(variances.clip(0)))


type FeatureFamily = FourierFeatures | ParametricFeatures


def build_features(
    kernel: Kernel, dim: int, count: int, response: Response, weight: float = 1.0
) -> list[FeatureFamily]:
    """Feature families that approximate `kernel`, with `count` frequencies in each."""
    if isinstance(kernel, Sum):
        terms = zip(kernel.kernels, kernel.weights, strict=True)
        return [s for k, w in terms for s in build_features(k, dim, count, response, weight * w)]
    if isinstance(kernel, Parametric):
        return [ParametricFeatures(kernel, weight)]
    factors = kernel.factors if isinstance(kernel, TensorProduct) else (kernel,)
    product = len(factors) > 1
    index = np.arange(count * (_PRODUCT_OVERSAMPLING if product else 1)) + 0.5
    uniforms = iter([index / len(index), *(index * step % 1 for step in _SEQUENCE_STEPS)])
    frequencies, variances = [], np.full(len(index), weight / len(index))
    for i, factor in enumerate(factors):
        if not isinstance(factor, Radial):
            raise NoSpectrumError(f"{factor} has no spectral density")
        axes = 1 if i < len(factors) - 1 else dim - i
        omega, importance_weights = _sample_frequencies(factor, axes, uniforms, response, product)
        frequencies.append(omega)
        variances = variances * importance_weights
    return [FourierFeatures(np.vstack(frequencies), np.sqrt(variances))]


def _sample_frequencies(
    kernel: Radial, dim: int, uniforms: Iterator[np.ndarray], response: Response, product: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies (dim, J) and their importance weights (J,)."""
    rates = kernel.compute_rates(dim)
    logs = np.linspace(*_LOG_RADIUS_RANGE, _RADIUS_COUNT)
    radii = np.exp(logs)
    sphere, mass = _compute_spectral_mass(kernel, radii, dim)
    mass /= mass.sum()
    # The root of each integrand is a compromise between its peak and its tails. In a product,
    # another axis may make the feature matter, so there the whole spectrum counts too.
    roots = np.sqrt(mass * response(radii * rates.max()))
    density = (roots / roots.sum(axis=1, keepdims=True)).mean(axis=0)
    density = (density + mass) / 2 if product else density
    chosen = np.searchsorted(np.cumsum(density), next(uniforms))
    if sphere == 1:
        directions = np.where(next(uniforms) < 0.5, 1.0, -1.0)[None]
    else:  # ω and -ω give the same features, unless other factors join in
        angle = (2 if product else 1) * np.pi * next(uniforms)
        directions = np.array([np.cos(angle), np.sin(angle)])
    if sphere == 3:
        height = 2 * next(uniforms) - 1
        directions = np.array([height, *directions * np.sqrt(1 - height**2)])
    importance_weights = float(kernel.scale or 1) ** 2 * mass[chosen] / density[chosen]
    return rates[:, None] * radii[chosen] * directions[:dim], importance_weights


def _compute_spectral_mass(kernel: Radial, r: np.ndarray, dim: int) -> tuple[int, np.ndarray]:
    """A dimension, and in it the spectral mass per unit of log r, up to a factor."""
    if isinstance(kernel, Matern):
        return dim, r**dim * (1 + r**2) ** -(kernel.nu + dim / 2)
    if isinstance(kernel, SquaredExponential):
        return dim, r**dim * np.exp(-(r**2) / 2)
    # Wendland's kernel is a section of the one in 3D, whose mass is r² ∫ s p(s) sin(r s) ds.
    terms = {i + 1: c for i, c in kernel._build_polynomial(kernel.smoothness).items()}
    s, w = np.polynomial.legendre.leggauss(_WENDLAND_NODES)
    s, low, high = (s + 1) / 2, r[r < _WENDLAND_MAX_RADIUS], r[r >= _WENDLAND_MAX_RADIUS]
    near = np.sin(np.outer(low, s)) @ (w / 2 * sum(float(c) * s**i for i, c in terms.items()))
    far = np.zeros(len(high), complex)
    for n in range(max(terms) + 1):  # by parts, with exact derivatives at the two ends
        top = sum(c * math.perm(i, n) for i, c in terms.items())
        bottom = terms.get(n, 0) * math.factorial(n)
        far -= (1j / high) ** (n + 1) * (float(top) * np.exp(1j * high) - float(bottom))
    return 3, abs(np.concatenate([near, far.imag])) * r**2
