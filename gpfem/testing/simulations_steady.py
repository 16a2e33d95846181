"""Nonlinear and coupled problems with exact solutions, each as a function for `run_simulation`."""

from functools import cache

import numpy as np
import scipy.sparse as sp
import skfem
import sympy as s
from skfem.ad import NonlinearForm
from skfem.helpers import ddot, div, dot, grad, inner, mul
from skfem.models import laplace
from skfem.models.elasticity import linear_elasticity

import gpfem

from .equations import Formula, PointFunction, lambdify_field, x, y

_NEWTON_RTOL, _MAX_ITERATIONS = 1e-6, 30  # on the update, which leaves about its square

BUMP = s.sin(s.pi * x) * s.sin(s.pi * y)
TEMPERATURE = 1 + s.exp(x) * s.sin(2 * y) / 2
DISPLACEMENT = [BUMP / 8, x * BUMP / 10]
STREAM_FUNCTION = BUMP**2
MEMBRANES = BUMP, 1.5 * BUMP * s.sin(2 * x)
_REYNOLDS, _CONTACT_STIFFNESS = 40, 15
_DECAY = _REYNOLDS / 2 - np.sqrt(_REYNOLDS**2 / 4 + 4 * np.pi**2)
# Kovasznay, Proc. Cambridge Philos. Soc. 44 (1948); the pressure is zero at x = 0.
KOVASZNAY_VELOCITY = [
    1 - s.exp(_DECAY * x) * s.cos(2 * s.pi * y),
    _DECAY / (2 * s.pi) * s.exp(_DECAY * x) * s.sin(2 * s.pi * y),
]
KOVASZNAY_PRESSURE = (1 - s.exp(2 * _DECAY * x)) / 2


def solve_newton(
    form: NonlinearForm,
    basis: skfem.CellBasis,
    u: np.ndarray,
    fixed: np.ndarray,
    load: np.ndarray | float = 0,
) -> np.ndarray:
    """Newton's method from `u`, which holds the Dirichlet data."""
    for _ in range(_MAX_ITERATIONS):
        J, residual = form.assemble(basis, x=u)
        change = skfem.solve(*skfem.condense(J, residual + load, D=fixed))
        u = u + change
        if abs(change).max() <= _NEWTON_RTOL * abs(u).max():
            return u
    raise RuntimeError(f"Newton's method did not converge in {_MAX_ITERATIONS} iterations.")


def solve_nonlinear_diffusion(basis: skfem.CellBasis, u0: np.ndarray | None = None) -> np.ndarray:
    """-div((1 + u²) ∇u) = f, with u = 2 `BUMP`."""
    u = 2 * BUMP
    source = _compile_formula(-sum(s.diff((1 + u**2) * s.diff(u, a), a) for a in (x, y)))
    form = NonlinearForm(lambda u, v, _: (1 + u * u) * dot(grad(u), grad(v)))
    start = basis.zeros() if u0 is None else u0
    return solve_newton(form, basis, start, basis.get_dofs(), _assemble_load(basis, source))


def solve_radiation(basis: skfem.CellBasis) -> np.ndarray:
    """Conduction with ∂u/∂n + u⁴ = g on the whole boundary, and u = `TEMPERATURE`."""
    boundary, K = basis.boundary(), laplace.assemble(basis)
    exact, slope = _compile_formula(TEMPERATURE), _compile_formula(_compute_gradient(TEMPERATURE))
    b = _assemble_load(basis, _compile_formula(-_compute_laplacian(TEMPERATURE)))
    b += skfem.LinearForm(lambda v, w: (dot(slope(w.x), w.n) + exact(w.x) ** 4) * v).assemble(
        boundary
    )
    u, radiation = basis.ones(), NonlinearForm(lambda u, v, _: u**4 * v)
    while True:
        J, residual = radiation.assemble(boundary, x=u)
        u = u + (change := gpfem.solve(K + J, b + residual - K @ u))
        if abs(change).max() <= _NEWTON_RTOL:
            return u


def solve_hyperelasticity(basis: skfem.CellBasis, load_step: float) -> np.ndarray:
    """A neo-Hookean solid under a growing body force, with u = `DISPLACEMENT` at the end."""

    @NonlinearForm(hessian=True)
    def evaluate_energy(u: skfem.DiscreteField, _: object) -> np.ndarray:
        H = grad(u)
        volume = np.log((1 + H[0, 0]) * (1 + H[1, 1]) - H[0, 1] * H[1, 0])
        return H[0, 0] + H[1, 1] + ddot(H, H) / 2 - volume + volume**2

    u, load = basis.zeros(), _assemble_load(basis, _compile_hyperelastic_force())
    for factor in load_step * np.arange(1, round(1 / load_step) + 1):
        u = solve_newton(evaluate_energy, basis, u, basis.get_dofs(), factor * load)
    return u


def solve_navier_stokes(basis: skfem.CellBasis, u0: np.ndarray | None = None) -> np.ndarray:
    """Kovasznay's flow on the unit square, with Taylor-Hood elements."""

    @NonlinearForm
    def evaluate_residual(*fields: skfem.DiscreteField) -> np.ndarray:
        u, p, v, q, _ = fields
        return (
            ddot(grad(u), grad(v)) / _REYNOLDS + dot(mul(grad(u), u), v) - p * div(v) - q * div(u)
        )

    start, indices = basis.zeros() if u0 is None else u0, basis.split_indices()
    walls = np.intersect1d(basis.get_dofs().all(), indices[0])
    velocity = basis.zeros()
    velocity[indices[0]] = _interpolate_vector(
        basis.split_bases()[0], _compile_formula(tuple(KOVASZNAY_VELOCITY))
    )
    start[walls] = velocity[walls]
    return solve_newton(evaluate_residual, basis, start, np.append(walls, indices[1][0]))


def solve_thermal_stress(basis: skfem.CellBasis) -> np.ndarray:
    """The temperature, `BUMP`, has linear elements whatever those of the `DISPLACEMENT` are."""
    scalar = basis.with_element(skfem.ElementTriP1())
    T = _solve_poisson(scalar, _assemble_load(scalar, _compile_formula(2 * s.pi**2 * BUMP)))
    dilation = s.diff(DISPLACEMENT[0], x) + s.diff(DISPLACEMENT[1], y)
    pairs = zip(DISPLACEMENT, (x, y), strict=True)
    force = tuple(s.diff(3 * BUMP - 2 * dilation, a) - _compute_laplacian(u) for u, a in pairs)
    b = skfem.LinearForm(lambda v, w: 3 * w.T * div(v)).assemble(basis, T=scalar.interpolate(T))
    K, b = (
        linear_elasticity(1.0, 1.0).assemble(basis),
        b + _assemble_load(basis, _compile_formula(force)),
    )
    return gpfem.solve(*skfem.condense(K, b, D=basis.get_dofs()))


def solve_stream_function(basis: skfem.CellBasis) -> np.ndarray:
    """Stokes flow with MINI elements, and then its `STREAM_FUNCTION` from the velocity."""
    flow = basis.with_element(skfem.ElementVector(skfem.ElementTriMini()))
    pressure = basis.with_element(skfem.ElementTriP1())
    velocity = s.diff(STREAM_FUNCTION, y), -s.diff(STREAM_FUNCTION, x)
    load = _assemble_load(
        flow,
        _compile_formula(
            tuple(g - _compute_laplacian(u) for u, g in zip(velocity, (y, x), strict=True))
        ),
    )
    A = skfem.BilinearForm(lambda u, v, _: ddot(grad(u), grad(v))).assemble(flow)
    B = skfem.BilinearForm(lambda u, q, _: -div(u) * q).assemble(flow, pressure)
    K, b = sp.bmat([[A, B.T], [B, None]], format="csr"), np.append(load, pressure.zeros())
    u = gpfem.solve(*skfem.condense(K, b, D=np.append(flow.get_dofs().all(), flow.N)))[: flow.N]
    rotation = skfem.LinearForm(lambda v, w: w.u[0] * grad(v)[1] - w.u[1] * grad(v)[0])
    return _solve_poisson(basis, rotation.assemble(basis, u=flow.interpolate(u)))


def solve_contact(bases: tuple[skfem.CellBasis, ...]) -> tuple[np.ndarray, ...]:
    """Two `MEMBRANES` on their own meshes, with springs that act where the second is higher."""
    upper, lower = (_compile_formula(u) for u in MEMBRANES)
    loads, states = [], [basis.zeros() for basis in bases]
    for basis, u, sign in zip(bases, MEMBRANES, (-1, 1), strict=True):
        p = np.asarray(basis.global_coordinates())
        force = _compile_formula(-_compute_laplacian(u))(p) + sign * _CONTACT_STIFFNESS * (
            lower(p) - upper(p)
        ).clip(0)
        loads.append(skfem.LinearForm(lambda v, w: w.f * v).assemble(basis, f=force))
    for _ in range(_MAX_ITERATIONS):
        for own, sign in (0, -1), (1, 1):
            basis, other = (
                bases[own],
                gpfem.transfer_field(states[1 - own], bases[1 - own], bases[own]),
            )
            overlap = (sign * (basis.interpolate(states[own]) - other)).clip(0)
            force = skfem.LinearForm(lambda v, w: w.f * v).assemble(
                basis, f=-sign * _CONTACT_STIFFNESS * overlap
            )
            previous, states[own] = states[own], _solve_poisson(basis, loads[own] + force)
        if abs(states[1] - previous).max() < _NEWTON_RTOL:
            return tuple(states)
    raise RuntimeError(f"The contact iteration did not converge in {_MAX_ITERATIONS} iterations.")


@cache
def _compile_formula(formula: Formula) -> PointFunction:
    """A formula, or a tuple of them, as a function."""
    return lambdify_field(list(formula) if isinstance(formula, tuple) else formula)


@cache
def _compile_hyperelastic_force() -> PointFunction:
    F = s.eye(2) + s.Matrix(DISPLACEMENT).jacobian([x, y])
    cofactors = s.Matrix([[F[1, 1], -F[1, 0]], [-F[0, 1], F[0, 0]]])
    volume = F[0, 0] * F[1, 1] - F[0, 1] * F[1, 0]
    stress = F + (2 * s.log(volume) - 1) * cofactors / volume
    return lambdify_field([-s.diff(stress[i, 0], x) - s.diff(stress[i, 1], y) for i in range(2)])


def _compute_gradient(u: Formula) -> tuple[Formula, ...]:
    return s.diff(u, x), s.diff(u, y)


def _compute_laplacian(u: Formula) -> Formula:
    return s.diff(u, x, 2) + s.diff(u, y, 2)


def _assemble_load(basis: skfem.CellBasis, source: PointFunction) -> np.ndarray:
    values = source(np.asarray(basis.global_coordinates()))
    return skfem.LinearForm(lambda v, w: inner(w.f, v)).assemble(basis, f=values)


def _interpolate_vector(basis: skfem.CellBasis, function: PointFunction) -> np.ndarray:
    return function(basis.doflocs[:, ::2]).T.ravel()


def _solve_poisson(basis: skfem.CellBasis, load: np.ndarray) -> np.ndarray:
    return gpfem.solve(*skfem.condense(laplace.assemble(basis), load, D=basis.get_dofs()))
