"""The paper's formulas with dense matrices, in NumPy and scikit-fem alone.

The trial space is P1 or P2 on simplices, and the operator is -div(k ∇u) + β·∇u + c u with
constant k, β and c. Everything acts on w through values at points, w(Y).
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import skfem
from scipy.spatial.distance import cdist
from skfem.assembly.form.form import FormExtraParams


def build_matern_kernel(nu: float, lengthscale: float | np.ndarray, scale: float = 1.0) -> Callable:
    def evaluate_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        s = np.sqrt(2 * nu) * cdist((x.T / lengthscale), (y.T / lengthscale))
        return scale**2 * {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[nu] * np.exp(-s)

    return evaluate_kernel


def build_simplex_rule(dim: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre points, collapsed onto the unit simplex."""
    t, w = np.polynomial.legendre.leggauss(n)
    index = np.array(list(product(range(n), repeat=dim)), int).reshape(n**dim, dim).T
    X, W = (t[index] + 1) / 2, (w[index] / 2).prod(axis=0)
    for axis in range(1, dim):
        extent = 1 - X[:axis].sum(axis=0)
        X[axis], W = X[axis] * extent, W * extent
    return X, W


def compute_test_weights(basis: skfem.CellBasis, values: Callable) -> tuple[np.ndarray, np.ndarray]:
    """The points of a basis, and the (N, points) weights of ∫ w values(ψᵢ)."""
    x = np.asarray(basis.global_coordinates())
    weights, columns = np.zeros((basis.N, basis.dx.size)), np.arange(basis.dx.size)
    for dofs, (psi,) in zip(basis.element_dofs, basis.basis, strict=True):
        rows = np.repeat(dofs, basis.dx.shape[1])
        np.add.at(weights, (rows, columns), (values(psi) * basis.dx).ravel())
    return x.reshape(len(x), -1), weights


def discretize_weak_form(
    basis: skfem.CellBasis, n: int, k: float, beta: float | np.ndarray, c: float
) -> tuple[np.ndarray, np.ndarray]:
    """B[w, ψᵢ] for linear ψ, by parts: jumps of their flux, and an integral over the cells."""
    mesh, dim = basis.mesh, basis.mesh.dim()
    beta = np.reshape(np.zeros(dim) + beta, (dim, 1, 1))
    rule, inner = build_simplex_rule(dim - 1, n), np.flatnonzero(mesh.f2t[1] >= 0)

    def compute_flux_weights(facets: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
        b = skfem.FacetBasis(mesh, basis.elem, quadrature=rule, facets=facets, side=side)
        return compute_test_weights(b, lambda v: ((k * v.grad + beta * v) * b.normals).sum(axis=0))

    if dim == 1:  # a facet is a point, and the flux there is the stiffness matrix
        form = skfem.BilinearForm(lambda u, v, _: u.grad[0] * v.grad[0] * k)
        ends = np.diag(np.sign(mesh.p[0] - mesh.p.mean()))
        ends[inner, inner] = 0
        parts = [(mesh.p, form.assemble(basis).toarray() + beta.item() * ends)]
    else:
        (y, left), (_, right) = compute_flux_weights(inner, 0), compute_flux_weights(inner, 1)
        parts = [(y, left - right), compute_flux_weights(mesh.boundary_facets(), 0)]
    if c or beta.any():
        cells = skfem.Basis(mesh, basis.elem, quadrature=build_simplex_rule(dim, n))
        parts.append(compute_test_weights(cells, lambda v: c * v - (beta * v.grad).sum(axis=0)))
    return np.hstack([y for y, _ in parts]), np.hstack([w for _, w in parts])


def discretize_projection(
    basis: skfem.CellBasis,
    name: str,
    D: np.ndarray,
    n: int,
    k: float = 1.0,
    beta: float | np.ndarray = 0.0,
    c: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Points Y and a matrix C such that the DOFs of P w are C w(Y)."""
    if name == "nodal":
        return basis.doflocs, np.eye(basis.N)
    if name == "l2":
        fine = skfem.Basis(
            basis.mesh, basis.elem, quadrature=build_simplex_rule(basis.mesh.dim(), n)
        )
        Y, T = compute_test_weights(fine, np.asarray)
        mass = skfem.BilinearForm(lambda u, v, _: u * v).assemble(fine).toarray()
        return Y, np.linalg.solve(mass, T)

    @skfem.BilinearForm
    def bilinear_form(
        u: skfem.DiscreteField, v: skfem.DiscreteField, _: FormExtraParams
    ) -> np.ndarray:
        flow = np.reshape(np.zeros(len(u.grad)) + beta, (-1, 1, 1))
        return (k * u.grad * v.grad + flow * u.grad * v).sum(axis=0) + c * u * v

    (Y, T), A = discretize_weak_form(basis, n, k, beta, c), bilinear_form.assemble(basis).toarray()
    T = np.hstack([T, np.zeros((basis.N, len(D)))])
    T[D], A[D] = np.eye(T.shape[1])[len(Y.T) :], np.eye(basis.N)[D]
    return np.hstack([Y, basis.doflocs[:, D]]), np.linalg.solve(A, T)


class KernelOracle:
    """The joint Gaussian of (u(x), u(Dirichlet nodes), c), in that order."""

    def __init__(
        self,
        kernel: Callable,
        basis: skfem.CellBasis,
        name: str,
        D: np.ndarray,
        x: np.ndarray,
        n: int,
        mean: Callable = lambda x: 0 * x[0],
        **operator: float,
    ) -> None:
        (Y, C), Z = (
            discretize_projection(basis, name, D, n, **operator),
            np.hstack([x, basis.doflocs[:, D]]),
        )
        self.n, self.m, self.name = x.shape[1], Z.shape[1], name
        cross = C @ kernel(Y, Z)
        pieces = np.array_split(np.arange(Y.shape[1]), Y.shape[1] // 500 + 1)
        gram = sum(C[:, i] @ (kernel(Y[:, i], Y) @ C.T) for i in pieces)
        self.mean = np.concatenate([mean(Z), C @ mean(Y)])
        self.cov = np.block([[kernel(Z, Z), cross.T], [cross, gram]])
        self.P = np.zeros_like(self.cov)
        self.P[:, self.m :] = np.vstack(
            [basis.probes(x).toarray(), *np.eye(basis.N)[D], np.eye(basis.N)]
        )
        self.D = D

    def compute_prior(self, recovery: bool) -> tuple[np.ndarray, np.ndarray]:
        if not recovery:
            return self.mean, self.cov
        P, Q = self.P, np.eye(len(self.P)) - self.P
        return P @ self.mean, P @ self.cov @ P.T + Q @ self.cov @ Q.T

    def compute_posterior(
        self, A: np.ndarray, b: np.ndarray, g: np.ndarray, recovery: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Given A c = b, c = g at the Dirichlet nodes and u = g there: the mean and cov at x."""
        (mean, cov), unit = self.compute_prior(recovery), np.eye(len(self.P))
        rows, values = [A @ unit[self.m :], unit[self.m :][self.D]], [b, g]
        if self.name == "l2":
            rows, values = [*rows, unit[self.n : self.m]], [*values, g]
        H, y = np.vstack(rows), np.concatenate(values)
        gain = np.linalg.solve(H @ cov @ H.T, H @ cov[:, : self.n]).T
        return mean[: self.n] + gain @ (y - H @ mean), (cov[: self.n] - gain @ H @ cov)[:, : self.n]
