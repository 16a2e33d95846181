"""Boundary-value problems whose data follow from their exact solution."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import skfem
import sympy as s
from skfem.assembly.form.form import FormExtraParams
from skfem.distributed import is_petsc
from skfem.helpers import ddot, div, dot, eye, grad, sym_grad

type PointFunction = Callable[[np.ndarray], np.ndarray]  # of points (dim, ...)
type Formula = s.Expr  # or a number, nested lists of formulas, or a PointFunction

x, y, z = AXES = s.symbols("x y z", real=True)


def lambdify_field(expression: Formula) -> PointFunction:
    """A function of points (dim, ...) from a formula, or from nested lists of formulas."""
    if callable(expression) and not isinstance(expression, s.Basic):
        return expression
    if isinstance(expression, list):
        parts = [lambdify_field(part) for part in expression]
        return lambda p: np.array([part(p) for part in parts])
    function = s.lambdify(AXES, expression, ["numpy"], cse=True)
    return lambda p: function(*np.asarray(p), *[0] * (3 - len(p))) + np.zeros(p.shape[1:])


def create_lagrange_element(mesh: skfem.Mesh, degree: int) -> skfem.Element:
    cell = mesh.refdom.__name__[3:]
    return getattr(skfem, f"Element{cell}{'' if cell in ('Quad', 'Hex') else 'P'}{degree}")()


@dataclass(frozen=True)
class ScalarProblem:
    """-div(k ∇u) + beta·∇u + c u = f, with k ∂u/∂n + h u = g where `natural`, and u elsewhere.

    The data come from the formula `u`. If `u` is a function instead, f is as given and g is 0.
    `points` holds a (position, strength) for each point load. `dirichlet` replaces u's boundary
    values. The meshes of a `coarse` problem do not resolve it: it may be refused.
    """

    name: str
    u: Formula
    mesh: Callable
    sizes: tuple
    degree: int = 1
    k: Formula = 1
    beta: tuple = ()
    c: Formula = 0
    f: Formula = 0
    natural: Callable | None = None
    h: Formula = 0
    constrain: Callable = skfem.condense
    points: tuple = ()
    dirichlet: Callable | None = None
    coarse: bool = False

    def create_basis(self, size: int) -> skfem.CellBasis:
        mesh = self.mesh(size)
        return skfem.Basis(mesh, create_lagrange_element(mesh, self.degree))

    @cached_property
    def exact(self) -> PointFunction:
        return lambdify_field(self.u)

    def compute_reference(self, size: int) -> PointFunction:
        return self.exact

    @property
    def derived(self) -> tuple[Callable, PointFunction] | None:
        """The gradient as `Posterior.derived` takes it, and its exact values, given a formula."""
        if isinstance(self.u, s.Basic):
            axes = AXES[: self.mesh(self.sizes[0]).dim()]
            return lambda u, _: grad(u), lambdify_field([self.u.diff(a) for a in axes])
        return None

    @cached_property
    def _fields(self) -> list[PointFunction]:
        dim = self.mesh(self.sizes[0]).dim()
        K = s.Matrix(self.k) if isinstance(self.k, list) else self.k * s.eye(dim)
        f, flux = self.f, [s.S.Zero] * dim
        if isinstance(self.u, s.Basic):
            gradient = s.Matrix([self.u.diff(a) for a in AXES[:dim]])
            flux = list(K * gradient)
            f = self.c * self.u - sum(q.diff(a) for q, a in zip(flux, AXES, strict=False))
            f += sum(b * d for b, d in zip(self.beta, gradient, strict=False))
        beta = list(self.beta) or [0] * dim
        return [lambdify_field(e) for e in (K.tolist(), beta, self.c, f, flux, self.h)]

    def assemble_system(self, basis: skfem.CellBasis) -> tuple:
        *coefficients, flux, h = self._fields
        p = np.asarray(basis.global_coordinates())
        K, beta, c, f = (coefficient(p) for coefficient in coefficients)

        def bilinear_form(
            u: skfem.DiscreteField, v: skfem.DiscreteField, _: FormExtraParams
        ) -> np.ndarray:
            diffusion = np.einsum("ij...,j...,i...", K, grad(u), grad(v))
            return diffusion + (dot(beta, grad(u)) + c * u) * v

        dtype = np.result_type(c, f, h(p[:, :1]))
        A = skfem.BilinearForm(bilinear_form, dtype=dtype).assemble(basis)
        b = skfem.LinearForm(lambda v, _: f * v, dtype=dtype).assemble(basis)
        for position, strength in self.points:
            b = b + strength * basis.point_source(np.array(position))
        facets = basis.mesh.boundary_facets()
        if self.natural:
            natural = basis.mesh.facets_satisfying(self.natural, boundaries_only=True)
            facets, side = np.setdiff1d(facets, natural), basis.boundary(natural)
            p = np.asarray(side.global_coordinates())
            g = dot(flux(p), side.normals) + h(p) * self.exact(p)
            A = A + skfem.BilinearForm(lambda u, v, _: h(p) * u * v, dtype=dtype).assemble(side)
            b = b + skfem.LinearForm(lambda v, _: g * v, dtype=dtype).assemble(side)
        if not len(facets) and not is_petsc(A):  # another rank may have Dirichlet facets
            return A, b
        D, values = basis.get_dofs(facets).all(), np.zeros(basis.N, dtype)
        values[D] = (self.dirichlet or self.exact)(basis.doflocs[:, D])
        return self.constrain(A, b, x=values, D=D)


@dataclass(frozen=True)
class ElasticProblem(ScalarProblem):
    """Plane strain or 3D elasticity, with Young's modulus `k` and tractions where `natural`.

    On the planes ``x[axis] = 0`` of the `rollers`, only that component is constrained.
    """

    nu: float = 0.3
    rollers: tuple = ()

    def create_basis(self, size: int) -> skfem.CellBasis:
        mesh = self.mesh(size)
        return skfem.Basis(mesh, skfem.ElementVector(create_lagrange_element(mesh, self.degree)))

    @cached_property
    def _fields(self) -> list[PointFunction]:
        mu = self.k / (2 * (1 + self.nu))
        lam, axes = 2 * mu * self.nu / (1 - 2 * self.nu), AXES[: len(self.u)]
        gradient = s.Matrix(self.u).jacobian(axes)
        stress = mu * (gradient + gradient.T) + lam * gradient.trace() * s.eye(len(axes))
        f = self.f or [-sum(map(s.diff, row, axes, strict=True)) for row in stress.tolist()]
        return [lambdify_field(e) for e in (lam, mu, f, stress.tolist())]

    @property
    def derived(self) -> tuple[Callable, PointFunction] | None:
        """The stress."""
        lam, mu, _, exact = self._fields

        def compute_stress(u: skfem.DiscreteField, w: FormExtraParams) -> np.ndarray:
            return 2 * mu(w.x) * sym_grad(u) + eye(lam(w.x) * div(u), len(self.u))

        return compute_stress, exact

    def assemble_system(self, basis: skfem.CellBasis) -> tuple:
        lam, mu, f, stress = self._fields
        mesh, p = basis.mesh, np.asarray(basis.global_coordinates())
        A = elasticity_form.assemble(basis, lam=lam(p), mu=mu(p))
        b = force_form.assemble(basis, f=f(p))
        facets = mesh.boundary_facets()
        if self.natural:
            natural = mesh.facets_satisfying(self.natural, boundaries_only=True)
            facets, side = np.setdiff1d(facets, natural), basis.boundary(natural)
            sigma = stress(np.asarray(side.global_coordinates()))
            b += force_form.assemble(side, f=np.einsum("ij...,j...->i...", sigma, side.normals))
        groups = [basis.get_dofs(facets).all()] + [
            get_normal_dofs(basis, axis) for axis in self.rollers
        ]
        D, values = np.unique(np.concatenate(groups)), basis.zeros()
        values[D] = self.exact(basis.doflocs[:, D])[D % mesh.dim(), np.arange(len(D))]
        return self.constrain(A, b, x=values, D=D)


def get_normal_dofs(basis: skfem.CellBasis, axis: int) -> np.ndarray:
    """The DOFs of the normal displacement on the plane ``x[axis] = 0``."""
    return basis.get_dofs(lambda p: abs(p[axis]) < 1e-9).all(f"u^{axis + 1}")


@skfem.BilinearForm
def elasticity_form(
    u: skfem.DiscreteField, v: skfem.DiscreteField, w: FormExtraParams
) -> np.ndarray:
    return 2 * w.mu * ddot(sym_grad(u), sym_grad(v)) + w.lam * div(u) * div(v)


@skfem.LinearForm
def force_form(v: skfem.DiscreteField, w: FormExtraParams) -> np.ndarray:
    return dot(w.f, v)
