"""Time-dependent problems with exact solutions, and the usual schemes for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import skfem
import sympy as s
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import splu
from skfem.helpers import dot, grad
from skfem.models import laplace, mass

from .equations import AXES, Formula

t = s.Symbol("t", real=True)

type TimeFunction = Callable[[np.ndarray, float], np.ndarray]  # of points (dim, ...) and a time


def lambdify_history(formula: Formula) -> TimeFunction:
    function = s.lambdify([*AXES, t], formula, ["numpy", "scipy"], cse=True)
    return lambda p, time: (
        function(*np.asarray(p), *[0] * (3 - len(p)), time) + np.zeros(p.shape[1:])
    )


def compute_quench(p: np.ndarray, time: float) -> np.ndarray:
    """The unit square or cube, at first at 1, with its boundary at 0."""
    if not time:
        return np.ones(p.shape[1:])
    k = np.pi * np.arange(1, 80, 2)
    return np.prod(np.sin(np.asarray(p)[..., None] * k) @ (4 / k * np.exp(-(k**2) * time)), axis=0)


def factorize_step(A: sp.spmatrix, boundary: np.ndarray) -> Callable:
    """A function of a load and the boundary values, that solves with `A`."""
    free = np.setdiff1d(np.arange(A.shape[0]), boundary)
    factors, coupling = splu(A[free][:, free].tocsc()), A[free][:, boundary]

    def solve_step(b: np.ndarray, values: np.ndarray) -> np.ndarray:
        u = np.empty(len(b), A.dtype)
        u[boundary], u[free] = values, factors.solve(b[free] - coupling @ values)
        return u

    return solve_step


@dataclass(frozen=True, eq=False)
class TransientProblem:
    """∂ᵏu/∂tᵏ + β·∇u - κ Δu = f + r(u) up to `end_time`, where k is the `order`.

    The source, initial data and Dirichlet data follow from the `solution`. If that is not a
    formula, the source and the Dirichlet data are zero.
    """

    solution: Formula | TimeFunction
    end_time: float
    order: int = 1
    diffusivity: complex = 1.0
    velocity: tuple[float, ...] = ()
    reaction: Callable = lambda u: 0 * u

    def evaluate_exact(self, p: np.ndarray) -> np.ndarray:
        return self._compiled_functions[0](p, self.end_time)

    def integrate_theta(self, basis: skfem.CellBasis, dt: float, theta: float) -> np.ndarray:
        """Backward Euler for `theta` = 1 and Crank-Nicolson for 1/2; the reaction is explicit."""
        M, K, assemble_load = self._assemble_system(basis)
        solve_step, u = (
            self._prepare_step(basis, M + theta * dt * K),
            self._interpolate_initial(basis),
        )
        B, old = M - (1 - theta) * dt * K, assemble_load(0)
        for time in self._list_times(dt):
            new = assemble_load(time)
            load = theta * new + (1 - theta) * old + M @ self.reaction(u)
            u, old = solve_step(B @ u + dt * load, time), new
        return u

    def integrate_with_mesh_step(self, basis: skfem.CellBasis) -> np.ndarray:
        """Backward Euler with a step in proportion to the cells, which sets the rate."""
        return self.integrate_theta(basis, self.end_time / round(4 * basis.nelems**0.5), 1)

    def integrate_bdf2(self, basis: skfem.CellBasis, dt: float) -> np.ndarray:
        """The first step is by backward Euler."""
        M, K, assemble_load = self._assemble_system(basis)
        old = self._interpolate_initial(basis)
        u = self._prepare_step(basis, M + dt * K)(M @ old + dt * assemble_load(dt), dt)
        solve_step = self._prepare_step(basis, 1.5 * M + dt * K)
        for time in self._list_times(dt)[1:]:
            old, u = u, solve_step(M @ (2 * u - old / 2) + dt * assemble_load(time), time)
        return u

    def integrate_explicitly(self, basis: skfem.CellBasis, dt: float) -> np.ndarray:
        """Forward Euler, or leapfrog from rest, with a lumped mass and zero boundary values."""
        M, K, assemble_load = self._assemble_system(basis)
        inverse, u = 1 / (M @ basis.ones()), self._interpolate_initial(basis)
        inverse[basis.get_dofs()] = 0
        velocity = -dt / 2 * inverse * (assemble_load(0) - K @ u)
        for time in self._list_times(dt):
            rate = inverse * (assemble_load(time - dt) - K @ u)
            velocity = rate if self.order == 1 else velocity + dt * rate
            u = u + dt * velocity
        return u

    def integrate_newmark(self, basis: skfem.CellBasis, dt: float) -> np.ndarray:
        """The trapezoidal rule."""
        M, K, assemble_load = self._assemble_system(basis)
        solve_step, u = (
            self._prepare_step(basis, M + dt**2 / 4 * K),
            self._interpolate_initial(basis),
        )
        velocity = lambdify_history(s.diff(self.solution, t))(basis.doflocs, 0)
        for time in self._list_times(dt):
            load = assemble_load(time - dt) + assemble_load(time) - K @ u
            new = solve_step(M @ (u + dt * velocity) + dt**2 / 4 * load, time)
            u, velocity = new, 2 * (new - u) / dt - velocity
        return u

    def integrate_with_scipy(self, basis: skfem.CellBasis) -> np.ndarray:
        """The method of lines, with a lumped mass and zero boundary values."""
        M, K, _ = self._assemble_system(basis)
        inverse = 1 / (M @ basis.ones())
        inverse[basis.get_dofs()] = 0
        J, start = -sp.diags(inverse) @ K, self._interpolate_initial(basis)
        options = {"method": "BDF", "jac": J, "rtol": 1e-7, "atol": 1e-10}
        return solve_ivp(lambda _, u: J @ u, (0, self.end_time), start, **options).y[:, -1]

    @cached_property
    def _compiled_functions(self) -> tuple[TimeFunction, TimeFunction | None]:
        """The solution and any source."""
        if not isinstance(u := self.solution, s.Basic):
            return u, None
        source = s.diff(u, t, self.order) - self.diffusivity * sum(s.diff(u, a, 2) for a in AXES)
        source += sum(b * s.diff(u, a) for b, a in zip(self.velocity, AXES, strict=False))
        source -= self.reaction(u)
        is_zero = abs(complex(source.subs(dict.fromkeys([*AXES, t], 0.37)))) < 1e-12
        return lambdify_history(u), None if is_zero else lambdify_history(source)

    def _list_times(self, dt: float) -> np.ndarray:
        return dt * np.arange(1, round(self.end_time / dt) + 1)

    def _interpolate_initial(self, basis: skfem.CellBasis) -> np.ndarray:
        u, boundary = self._compiled_functions[0](basis.doflocs, 0), basis.get_dofs().all()
        u[boundary] *= isinstance(self.solution, s.Basic)
        return u

    def _prepare_step(self, basis: skfem.CellBasis, A: sp.spmatrix) -> Callable:
        boundary = basis.get_dofs().all()
        solve_step, points = factorize_step(A, boundary), basis.doflocs[:, boundary]
        if not isinstance(self.solution, s.Basic):
            return lambda b, _: solve_step(b, np.zeros(len(boundary)))
        return lambda b, time: solve_step(b, self._compiled_functions[0](points, time))

    def _assemble_system(self, basis: skfem.CellBasis) -> tuple[sp.spmatrix, sp.spmatrix, Callable]:
        """The mass matrix, the operator and the load at a time; with SUPG for any velocity."""
        M, K = mass.assemble(basis), self.diffusivity * laplace.assemble(basis)
        beta = np.reshape(self.velocity or [0] * basis.mesh.dim(), (-1, 1, 1))
        tau = np.asarray(basis.mesh_parameters()) / 4 if self.velocity else 0

        def apply_upwinding(v: skfem.DiscreteField) -> np.ndarray:
            return v + tau * dot(beta, grad(v))

        if self.velocity:
            M = skfem.BilinearForm(lambda u, v, _: u * apply_upwinding(v)).assemble(basis)
            K += skfem.BilinearForm(
                lambda u, v, _: dot(beta, grad(u)) * apply_upwinding(v)
            ).assemble(basis)
        if (source := self._compiled_functions[1]) is None:
            return M, K, lambda _: 0
        points = np.asarray(basis.global_coordinates())
        form = skfem.LinearForm(lambda v, w: w.f * apply_upwinding(v))
        return M, K, lambda time: form.assemble(basis, f=source(points, time))
