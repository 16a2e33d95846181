"""Kernels against their textbook formulas, differentiated symbolically."""

import itertools

import numpy as np
import pytest
import sympy as sp
from scipy.special import gamma, kv

from gpfem import Matern, Parametric, SquaredExponential, TensorProduct, Wendland
from gpfem.gp.kernels import Wiener

RNG = np.random.default_rng(0)
X, Y = RNG.random((3, 5)), RNG.random((3, 4))
UNIT = {"lengthscale": 1.0, "scale": 1.0}


def evaluate_matern52(r):
    return (1 + sp.sqrt(5) * r + 5 * r**2 / 3) * sp.exp(-sp.sqrt(5) * r)


def differentiate_symbolically(formula, x, y, dx, dy):
    xs, ys = sp.symbols(f"x:{len(x)}", real=True), sp.symbols(f"y:{len(x)}", real=True)
    expression = formula([a - b for a, b in zip(xs, ys, strict=True)])
    for symbol in [xs[i] for i in dx] + [ys[i] for i in dy]:
        expression = expression.diff(symbol)
    return sp.lambdify(xs + ys, expression, cse=True)(*x[:, :, None], *y[:, None, :])


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 3.5, 4.5])
def test_matern_is_the_bessel_formula(nu):
    lengths = np.array([0.5, 1.0, 2.0])
    s = np.sqrt(2 * nu) * np.linalg.norm((X.T[:, None] - Y.T) / lengths, axis=-1)
    expected = 4 * 2 ** (1 - nu) / gamma(nu) * s**nu * kv(nu, s)
    np.testing.assert_allclose(Matern(nu, lengthscale=lengths, scale=2)(X, Y), expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        (Matern, evaluate_matern52),
        (SquaredExponential, lambda r: sp.exp(-(r**2) / 2)),
        (Wendland, lambda r: (1 - r) ** 6 * (35 * r**2 + 18 * r + 3) / 3),
    ],
)
@pytest.mark.parametrize(
    ("dim", "dx", "dy"),
    [(1, (0,), (0, 0)), (1, (0, 0), (0, 0)), (2, (1, 0), (1, 1)), (3, (), (2,))],
)
def test_derivatives_are_exact(kernel, profile, dim, dx, dy):
    lengths = [2, 3, 4][:dim]

    def build_formula(z):
        # The offset stops SymPy from turning the root into an absolute value.
        return 9 * profile(sp.sqrt(sum((z[i] / lengths[i]) ** 2 for i in range(dim)) + 1e-99))

    actual = kernel(lengthscale=lengths, scale=3)(X[:dim], Y[:dim], dx=dx, dy=dy)
    np.testing.assert_allclose(
        actual, differentiate_symbolically(build_formula, X[:dim], Y[:dim], dx, dy), 1e-8
    )


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("p", [1, 2, 3, 4])
def test_highest_derivative_has_the_variance_of_the_spectral_moment(dim, p):
    nu, axes = p + 0.5, (0,) * p
    moment = (2 * nu) ** p * gamma(p + 0.5) * gamma(nu - p) / (gamma(0.5) * gamma(nu))
    points = np.zeros((dim, 1)) + np.array([0.0, 1e-200, 1e-31, 1e-13])
    np.testing.assert_allclose(Matern(nu, **UNIT)(points, dx=axes, dy=axes), moment, 1e-10)


@pytest.mark.parametrize("k", range(5))
def test_wendland_is_compact_and_positive_definite_with_all_its_derivatives(k):
    kernel, x = Wendland(k, lengthscale=0.7, scale=1), np.random.default_rng(k).random((3, 30))
    orders = [(), (0, 1, 2, 2)[:k]]
    gram = np.block([[kernel(x, dx=a, dy=b) for b in orders] for a in orders])
    np.testing.assert_allclose(gram, gram.T, atol=1e-12 * gram.max())
    assert np.linalg.eigvalsh(gram).min() > -1e-12 * gram.max()
    assert np.array_equal(kernel(x) != 0, np.linalg.norm(x.T[:, None] - x.T, axis=-1) < 0.7)


def test_products_sums_and_scalings():
    def build_formula(z):
        space = evaluate_matern52(sp.sqrt(z[1] ** 2 + z[2] ** 2))
        return 3 * sp.exp(-(z[0] ** 2) / 2) * space + sp.exp(-sum(c**2 for c in z) / 2)

    product = TensorProduct(SquaredExponential(**UNIT), Matern(lengthscale=1))
    kernel = np.float64(3) * product + SquaredExponential(**UNIT)
    assert kernel.smoothness == 2
    for dx, dy in [((), ()), ((0, 0, 0), (2,)), ((0, 1), (2,))]:
        np.testing.assert_allclose(
            kernel(X, Y, dx=dx, dy=dy), differentiate_symbolically(build_formula, X, Y, dx, dy)
        )


def test_parametric_kernel():
    def evaluate_linear_features(x, derivative=()):
        return [0 * x[0], 1 + 0 * x[0]] if derivative else [1 + 0 * x[0], x[0]]

    kernel, x, y = Parametric(evaluate_linear_features, [[2, 1], [1, 3]]), X[0][:, None], Y[0]
    np.testing.assert_allclose(kernel(X, Y), 2 + x + y + 3 * x * y)
    np.testing.assert_allclose(kernel(X, Y, dy=(0,)), 1 + 3 * x + 0 * y)
    np.testing.assert_allclose(Parametric(evaluate_linear_features, [2, 3])(X, Y), 2 + 3 * x * y)


def test_parameters_left_out_are_filled_in_order():
    kernel = TensorProduct(Matern(1.5), Matern(lengthscale=(None, 7.0))) + Wendland(scale=2)
    assert kernel.missing == ("lengthscale", "scale", "lengthscale", "lengthscale")
    counter = itertools.count(1)
    assert kernel.fill_parameters(lambda name: next(counter)) == TensorProduct(
        Matern(1.5, lengthscale=1, scale=2), Matern(lengthscale=(3, 7))
    ) + Wendland(lengthscale=4, scale=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matern(1.5, **UNIT)(X, dx=(0, 1)), "needs smoothness 2.*nu >= 2.5"),
        (lambda: Wendland(1, **UNIT)(X, dy=(0, 0, 0)), "k >= 3"),
        (lambda: TensorProduct(Matern(0.5, **UNIT), Matern(**UNIT))(X, dx=(0,)), "nu >= 1.5"),
        (lambda: Wiener()(X, dx=(0,)), "too rough"),
        (lambda: Wiener()(-X), "starts at 0"),
        (lambda: Matern(2), "nu must be"),
        (lambda: Matern(lengthscale=[1, -1]), "lengthscale must be positive"),
        (lambda: Matern(scale=np.nan), "scale must be positive"),
        (lambda: Matern(scale=1)(X), "Give its lengthscale"),
        (lambda: Matern(lengthscale=(1, 2), scale=1)(X), "2 lengthscales"),
        (lambda: Matern(**UNIT)(X.T, Y.T), r"\(dim, n\)"),
        (lambda: Matern(**UNIT)([0, np.inf]), "Point 1"),
        (lambda: Wendland(**UNIT)(Y.T), "dim 4"),
        (lambda: -1 * Matern(), "positive number"),
        (lambda: Parametric(np.sin, [[1, 2], [2, 1]]), "semidefinite"),
        (lambda: Parametric(np.sin, [1, 2])(X), "3 features"),
        (lambda: Parametric(lambda x: x)(X, dx=(0,)), "derivative=()"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises(ValueError, match=message):
        call()
