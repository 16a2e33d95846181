"""Table 1: under the recovery prior, the mean is the finite-element method's solution.

Each finite-element method is solved here in a few lines that use nothing from gpfem.
"""

import numpy as np
import pytest
import skfem
from numpy.polynomial import Chebyshev, Polynomial
from scipy.integrate import quad
from skfem.helpers import dd, ddot, dot, grad

from gpfem import Derivative, GaussianProcess, Laplacian, Matern, SquaredExponential
from gpfem.gp import Field, Projection, at, chebyshev, fourier, integral, splines, weak
from gpfem.priors.recovery import RecoveryPrior

# -u'' + x u' + 2 u = exp(x) on (-1, 1), with u(-1) = 1 and u(1) = 2.
D = -Laplacian() + (lambda x: x[0]) * Derivative(0) + 2 * Field(0)
ENDS, G, X = [-1.0, 1.0], [1.0, 2.0], np.linspace(-1, 1, 23)
PRIOR = GaussianProcess(Matern(0.5, lengthscale=1, scale=2), mean=lambda x: np.sin(5 * x[0]))
M = 8
T = [Chebyshev.basis(i) for i in range(M)]
EVEN = np.linspace(-1, 1, M)
LOBATTO = -np.cos(np.pi * np.arange(M) / (M - 1))
CELLS = np.linspace(-1, 1, M - 1)


def evaluate_source(x):
    return np.exp(x[0])


def evaluate_monomials(x, derivative=()):
    return [Polynomial.basis(i).deriv(len(derivative))(x[0]) for i in range(M)]


def solve_weighted_residuals(tests):
    residuals = [-p.deriv(2) + Chebyshev([0, 1]) * p.deriv() + 2 * p for p in T]
    A = [[test(r) for r in residuals] for test in tests] + [[p(x) for p in T] for x in ENDS]
    return Chebyshev(np.linalg.solve(A, [test(np.exp) for test in tests] + G))(X)


def build_point_tests(nodes):
    return at(nodes), [lambda f, x=x: f(x) for x in nodes]


def build_moment_tests(functionals, weights):
    return functionals, [lambda f, p=p: quad(lambda x: f(x) * p(x), -1, 1)[0] for p in weights]


METHODS = {
    "collocation": (evaluate_monomials, *build_point_tests(EVEN[1:-1])),
    "pseudospectral": (chebyshev(M, ENDS), *build_point_tests(LOBATTO[1:-1])),
    "subdomain": (
        chebyshev(M, ENDS),
        integral(CELLS, per_cell=True, nodes=10),
        [lambda f, i=i: quad(f, *CELLS[i : i + 2])[0] for i in range(M - 2)],
    ),
    "spectral": (
        chebyshev(M, ENDS),
        *build_moment_tests(integral(ENDS, test=chebyshev(M - 2, ENDS), nodes=20), T[:-2]),
    ),
    "petrov-galerkin": (
        chebyshev(M, ENDS),
        *build_moment_tests(
            integral(ENDS, test=lambda x: np.cos(np.arange(M - 2)[:, None] * (x + 1)), nodes=30),
            [lambda x, i=i: np.cos(i * (x + 1)) for i in range(M - 2)],
        ),
    ),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["l2", "interpolating"])
def test_polynomial_methods(method, kind):
    trial, tests, reference_tests = METHODS[method]
    P = Projection(trial, integral(ENDS, test=trial, nodes=40) if kind == "l2" else at(LOBATTO))
    recovery = RecoveryPrior(PRIOR, P)
    gp = recovery.process.condition(at(ENDS) @ P, G).condition(
        tests @ D @ P, tests(evaluate_source)
    )
    np.testing.assert_allclose(
        gp.mean(X), solve_weighted_residuals(reference_tests), rtol=0, atol=1e-8
    )
    np.testing.assert_allclose(gp.cov(X), recovery.unresolved.cov(X), rtol=0, atol=1e-8)


def test_fourier_galerkin():
    period = [0, 2 * np.pi]
    trial, x = fourier(9, period), np.linspace(*period, 64, endpoint=False)
    tests = integral(period, test=trial, nodes=60)
    P = Projection(trial, tests)
    gp = RecoveryPrior(PRIOR, P).process.condition(
        tests @ (Field(0) + Derivative(0) - Laplacian()) @ P,
        tests(lambda x: np.exp(np.sin(x[0] + 1))),
    )
    k = np.arange(5)
    expected = np.fft.irfft(np.fft.rfft(np.exp(np.sin(x + 1)))[:5] / (1 + 1j * k + k**2), 64)
    np.testing.assert_allclose(gp.mean(x), expected, rtol=0, atol=1e-8)


def test_ritz_galerkin_with_finite_elements_in_2d():
    xs, ys = np.linspace(0, 1, 5), np.array([0, 0.2, 0.7, 1])
    basis = skfem.Basis(skfem.MeshQuad.init_tensor(xs, ys), skfem.ElementQuad1())
    form = skfem.BilinearForm(lambda u, v, w: (1 + w.x[0]) * dot(grad(u), grad(v)) + u * v)
    b = skfem.LinearForm(lambda v, w: evaluate_source(w.x) * v).assemble(basis)
    A, f, u, I = skfem.condense(form.assemble(basis), b, D=basis.get_dofs())
    hats = splines(1, xs, ys)
    P = Projection(hats, integral(xs, ys, test=hats, nodes=3))
    gp = RecoveryPrior(PRIOR, P).process.condition(weak(form, basis)[I] @ P, f)
    gp = gp.condition(at(basis.doflocs[:, basis.get_dofs().all()]) @ P, 0)
    np.testing.assert_allclose(gp.mean(basis.doflocs), skfem.solve(A, f, u, I), rtol=0, atol=1e-8)


def test_proposition_3_the_plain_prior_adds_a_function_in_the_kernel_of_p():
    trial, tests, reference_tests = METHODS["subdomain"]
    P = Projection(trial, integral(ENDS, test=trial, nodes=40))
    gp = PRIOR.condition(at(ENDS) @ P, G).condition(tests @ D @ P, tests(evaluate_source))
    expected = solve_weighted_residuals(reference_tests)
    np.testing.assert_allclose(gp.mean(at(X) @ P), expected, rtol=0, atol=1e-8)
    assert np.abs(gp.mean(X) - expected).max() > 1e-3


def test_weak_observations_need_no_trial_space():
    basis = skfem.Basis(skfem.MeshTri().refined(3), skfem.ElementTriP1(), intorder=4)
    side = skfem.FacetBasis(basis.mesh, basis.elem, facets=lambda x: x[0] == 1, intorder=4)

    def evaluate_exact(x):
        return np.exp(x[0]) * np.sin(x[1])

    # Laplace's equation, with du/dn = u on the side x = 1.
    stiffness = skfem.BilinearForm(lambda u, v, w: dot(grad(u), grad(v)))
    equations = weak(stiffness, basis) - weak(skfem.BilinearForm(lambda u, v, w: u * v), side)
    fixed = basis.get_dofs(lambda x: (x[0] == 0) | (x[1] == 0) | (x[1] == 1)).all()
    gp = GaussianProcess(Matern(2.5, lengthscale=2, scale=2))
    before = gp.condition(basis.doflocs[:, fixed], evaluate_exact)
    gp = before.condition(equations[basis.complement_dofs(fixed)], 0)
    x = np.random.default_rng(0).random((2, 100))
    error = np.abs(gp.mean(x) - evaluate_exact(x))
    assert error.max() < 2e-3 < np.abs(before.mean(x) - evaluate_exact(x)).max() / 10
    assert (error < 2 * gp.std(x)).all()


def test_linear_form_is_a_functional():
    basis = skfem.Basis(skfem.MeshTri(), skfem.ElementTriP1(), intorder=4)
    form = skfem.LinearForm(lambda v, w: v + w.x[0] * grad(v)[1] + ddot(dd(v), 1 + 0 * dd(v)))

    def evaluate_product(x, derivative=()):
        return {(): x[0] * x[1], (0,): x[1], (1,): x[0], (0, 1): 1}.get(derivative, 0)

    gp = GaussianProcess(SquaredExponential(lengthscale=1, scale=1), evaluate_product)
    assert gp.functional(weak(form, basis)).mean() == pytest.approx(1 / 4 + 1 / 3 + 2)


def test_nodal_complement_is_known_to_vanish_at_the_nodes():
    unresolved = RecoveryPrior(PRIOR, Projection(chebyshev(M, ENDS), at(EVEN))).unresolved
    np.testing.assert_allclose(unresolved.condition(EVEN, 0).std(X), unresolved.std(X), atol=1e-6)
    with pytest.raises(ValueError, match="contradicts"):
        unresolved.condition(EVEN[2:3], 0.1)
