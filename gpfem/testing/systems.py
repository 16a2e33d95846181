"""Constrained, block and non-Lagrange systems with exact solutions, for both call forms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp
import skfem
from numpy import cos, pi, sin
from skfem import BilinearForm, LinearForm, condense, enforce
from skfem.helpers import ddot, div, dot, grad, inner, sym_grad
from skfem.models import laplace, linear_elasticity, unit_load
from skfem.utils import bmat, mpc

import gpfem

from ..fem.types import Basis, SystemFunction
from ..posterior import PosteriorSequence
from . import domains
from .eigen import bending, mass
from .equations import PointFunction
from .field_scoring import compute_field_scores
from .scoring import Scores, solve_in_form

_P1, _P2 = skfem.ElementTriP1, skfem.ElementTriP2


@dataclass(frozen=True)
class SystemCase:
    """`exact` has a function for each field, or for each column of the solution."""

    create_basis: Callable[[], Basis]
    system: SystemFunction
    exact: Sequence[PointFunction]

    def list_posteriors(self, form: str) -> list[gpfem.Posterior]:
        posterior = solve_in_form(self.system, self.create_basis(), form).posterior
        return list(posterior if isinstance(posterior, PosteriorSequence) else posterior.split())

    def compute_scores(self, form: str) -> list[Scores]:
        pairs = zip(self.list_posteriors(form), self.exact, strict=True)
        return [compute_field_scores(posterior, exact) for posterior, exact in pairs]


def assemble_load(basis: skfem.AbstractBasis, f: PointFunction) -> np.ndarray:
    return LinearForm(lambda v, w: inner(f(w.x), v)).assemble(basis)


def evaluate_sine(n: int, p: np.ndarray) -> np.ndarray:
    return sin(n * pi * p[0]) * sin(pi * p[1])


def assemble_load_cases(basis: skfem.CellBasis, count: int = 3) -> tuple:
    """Column n - 1 has the solution sin nπx sin πy."""
    loads = [
        (n * n + 1) * pi**2 * assemble_load(basis, partial(evaluate_sine, n))
        for n in range(1, count + 1)
    ]
    b = np.column_stack(loads) if count > 1 else loads[0]
    return condense(laplace.assemble(basis), b, x=np.zeros_like(b), D=basis.get_dofs())


def find_side_dofs(
    basis: skfem.CellBasis, axis: int, position: float, name: str = "u"
) -> np.ndarray:
    """Sorted along the side."""
    dofs = basis.get_dofs(lambda p: np.isclose(p[axis], position)).all(name)
    return dofs[np.argsort(basis.doflocs[1 - axis, dofs])]


def evaluate_wave(phase: float, p: np.ndarray) -> np.ndarray:
    return cos(2 * pi * p[0] + phase) * sin(pi * p[1])


def assemble_periodic(phase: float, basis: skfem.CellBasis) -> tuple:
    """Unless the `phase` is 0, heat crosses the periodic sides, and mpc is inconsistent."""
    b = 5 * pi**2 * assemble_load(basis, partial(evaluate_wave, phase))
    walls = np.hstack([find_side_dofs(basis, 1, y) for y in (0, 1)])
    A, b = enforce(laplace.assemble(basis), b, D=walls)
    return mpc(A, b, S=find_side_dofs(basis, 0, 1), M=find_side_dofs(basis, 0, 0))


def _assemble_electrode(basis: skfem.CellBasis) -> tuple:
    """The right side is one floating electrode; no net current leaves through it."""
    b = assemble_load(basis, lambda p: pi**2 * (sin(pi * p[0] / 2) / 4 + 2 * _evaluate_ripple(p)))
    A, b = enforce(laplace.assemble(basis), b, D=find_side_dofs(basis, 0, 0))
    side = find_side_dofs(basis, 0, 1)
    return mpc(A, b, S=side[1:], M=side[:1], T=sp.csr_matrix(np.ones((len(side) - 1, 1))))


def _evaluate_ripple(p: np.ndarray) -> np.ndarray:
    return sin(pi * p[0]) * cos(pi * p[1])


_TILT = np.array([[cos(0.5), -sin(0.5)], [sin(0.5), cos(0.5)]])


def _evaluate_tilted(p: np.ndarray) -> np.ndarray:
    """In the block's own coordinates: no normal displacement or shear on the side t = 0."""
    s, t = np.tensordot(_TILT.T, p, 1)
    return np.tensordot(_TILT, [sin(pi * s) * cos(pi * t / 2), 0 * s], 1)


def _evaluate_tilted_load(p: np.ndarray) -> np.ndarray:
    s, t = np.tensordot(_TILT.T, p, 1)
    f = [3.25 * sin(pi * s) * cos(pi * t / 2), cos(pi * s) * sin(pi * t / 2)]
    return pi**2 * np.tensordot(_TILT, f, 1)


def _assemble_roller(basis: skfem.CellBasis) -> tuple:
    roller = basis.get_dofs(lambda p: abs(_TILT[:, 1] @ p) < 1e-9)
    walls = basis.get_dofs(np.setdiff1d(basis.mesh.boundary_facets(), roller.facet_ix)).all()
    A, b = linear_elasticity(1, 1).assemble(basis), assemble_load(basis, _evaluate_tilted_load)
    masters = np.setdiff1d(roller.all("u^1"), walls)
    return mpc(
        *enforce(A, b, D=walls), S=masters + 1, M=masters, T=np.tan(0.5) * sp.eye(len(masters))
    )


def _create_tilted_basis() -> skfem.CellBasis:
    mesh = domains.create_square(8)
    return skfem.Basis(replace(mesh, doflocs=_TILT @ mesh.p), skfem.ElementVector(_P2()))


def evaluate_cosine(p: np.ndarray) -> np.ndarray:
    return cos(pi * p[0]) * cos(pi * p[1])


def assemble_fixed_mean(basis: skfem.CellBasis) -> tuple:
    """A pure Neumann problem whose integral is 2, by a multiplier."""
    row = sp.csr_matrix(unit_load.assemble(basis))
    A = sp.bmat([[laplace.assemble(basis), row.T], [row, None]], "csr")
    return A, np.append(2 * pi**2 * assemble_load(basis, evaluate_cosine), 2.0)


def _assemble_disc_mean(basis: skfem.CellBasis) -> tuple:
    """A unit flux into the disc; the multiplier is the sink that balances it."""
    row = sp.csr_matrix(unit_load.assemble(basis))
    A = sp.bmat([[laplace.assemble(basis), row.T], [row, None]], "csr")
    return A, np.append(unit_load.assemble(basis.boundary()), 0.0)


def _evaluate_velocity(p: np.ndarray) -> np.ndarray:
    return np.array([sin(pi * p[0]) * cos(pi * p[1]), -cos(pi * p[0]) * sin(pi * p[1])])


def _evaluate_stokes_load(p: np.ndarray) -> np.ndarray:
    pressure_gradient = [sin(pi * p[0]) * cos(pi * p[1]), cos(pi * p[0]) * sin(pi * p[1])]
    return 2 * pi**2 * _evaluate_velocity(p) - pi * np.array(pressure_gradient)


def assemble_stokes_blocks(bases: tuple) -> tuple:
    """Velocity and pressure blocks, and a multiplier for the mean pressure."""
    velocity, pressure = bases
    A = BilinearForm(lambda u, v, _: ddot(grad(u), grad(v))).assemble(velocity)
    B = BilinearForm(lambda u, q, _: -div(u) * q).assemble(velocity, pressure)
    row = sp.csr_matrix(unit_load.assemble(pressure))
    K = bmat([[A, B.T, None], [B, None, row.T], [None, row, None]], "csr")
    b, x = np.zeros((2, K.shape[0]))
    b[: velocity.N] = assemble_load(velocity, _evaluate_stokes_load)
    x[: velocity.N] = _evaluate_velocity(velocity.doflocs[:, ::2]).T.ravel()
    return condense(K, b, x=np.nan_to_num(x), D=velocity.get_dofs().all())


def _create_stokes_bases(element: skfem.Element, size: int) -> tuple:
    velocity = skfem.Basis(domains.create_square(size), skfem.ElementVector(element))
    return velocity, velocity.with_element(_P1())


def _evaluate_hoop(p: np.ndarray) -> np.ndarray:
    """Lamé's thick tube, 1 < r < 2, with λ = μ = 1 and a unit pressure inside."""
    return np.array([p[0] / 12 + 2 / (3 * p[0]), 0 * p[0]])


def assemble_tube(basis: skfem.CellBasis) -> tuple:
    @BilinearForm
    def evaluate_energy(u: skfem.DiscreteField, v: skfem.DiscreteField, w: dict) -> np.ndarray:
        r = w["x"][0]
        shear = ddot(sym_grad(u), sym_grad(v)) + u[0] * v[0] / r**2
        return (2 * shear + (div(u) + u[0] / r) * (div(v) + v[0] / r)) * r

    bore = basis.boundary(lambda p: np.isclose(p[0], 1))
    b = LinearForm(lambda v, w: -dot(w.n, v) * w.x[0]).assemble(bore)
    ends = np.hstack([find_side_dofs(basis, 1, z, "u^2") for z in (1, 2)])
    return condense(evaluate_energy.assemble(basis), b, D=ends)


def _assemble_cylinder(basis: skfem.CellBasis) -> tuple:
    """Axisymmetric conduction, with a Robin condition at r = 1 and the axis in the domain."""
    wall = basis.boundary(lambda p: np.isclose(p[0], 1))
    A = BilinearForm(lambda u, v, w: w.x[0] * dot(grad(u), grad(v))).assemble(basis)
    b = assemble_load(basis, lambda p: p[0] * (4 + pi**2 * (3 - p[0] ** 2)) * sin(pi * p[1]))
    ends = np.hstack([find_side_dofs(basis, 1, z) for z in (0, 1)])
    return condense(A + mass.assemble(wall), b, D=ends)


def assemble_beam(basis: skfem.CellBasis) -> tuple:
    """A cantilever under its own weight and a unit force at its tip."""
    b = unit_load.assemble(basis)
    b[basis.get_dofs(lambda p: p[0] == 1).all("u")] += 1
    return condense(bending.assemble(basis), b, D=basis.get_dofs(lambda p: p[0] == 0))


def _evaluate_deflection(p: np.ndarray) -> np.ndarray:
    return p[0] ** 2 * ((6 - 4 * p[0] + p[0] ** 2) / 24 + (3 - p[0]) / 6)


def _assemble_clamped(basis: skfem.CellBasis) -> tuple:
    return condense(bending.assemble(basis), 64 * unit_load.assemble(basis), D=basis.get_dofs())


def _evaluate_bump(p: np.ndarray) -> np.ndarray:
    return np.exp(p[0]) * sin(3 * p[1])


def assemble_projection(basis: skfem.CellBasis) -> tuple:
    return mass.assemble(basis), assemble_load(basis, _evaluate_bump)


def _on_square(element: Callable[[], skfem.Element], size: int, low: float = 0) -> Callable:
    return lambda: skfem.Basis(domains.create_square(size).translated((low, low)), element())


def _on_disc(element: Callable[[], skfem.Element]) -> Callable:
    return lambda: skfem.Basis(skfem.MeshTri.init_circle(3), element())


_SINES = [partial(evaluate_sine, n) for n in (1, 2, 3)]
_STOKES = _evaluate_velocity, evaluate_cosine

SYSTEM_CASES = {
    "load cases, P1": SystemCase(_on_square(_P1, 16), assemble_load_cases, _SINES),
    "load cases, Crouzeix-Raviart": SystemCase(
        _on_square(skfem.ElementTriCR, 10), assemble_load_cases, _SINES
    ),
    **{
        f"mpc, periodic, {name}": SystemCase(
            _on_square(_P2, 10), partial(assemble_periodic, phase), [partial(evaluate_wave, phase)]
        )
        for name, phase in (("consistent", 0), ("inconsistent", 1))
    },
    "mpc, tied nodes": SystemCase(
        _on_square(_P1, 16),
        _assemble_electrode,
        [lambda p: sin(pi * p[0] / 2) + _evaluate_ripple(p)],
    ),
    "mpc, inclined roller": SystemCase(_create_tilted_basis, _assemble_roller, [_evaluate_tilted]),
    "multiplier, Neumann": SystemCase(
        _on_square(_P1, 12), assemble_fixed_mean, [lambda p: 2 + evaluate_cosine(p)]
    ),
    "multiplier, disc": SystemCase(
        _on_disc(_P2), _assemble_disc_mean, [lambda p: (p[0] ** 2 + p[1] ** 2) / 2 - 0.25]
    ),
    "blocks, Taylor-Hood": SystemCase(
        lambda: _create_stokes_bases(_P2(), 8), assemble_stokes_blocks, _STOKES
    ),
    "blocks, MINI": SystemCase(
        lambda: _create_stokes_bases(skfem.ElementTriMini(), 12), assemble_stokes_blocks, _STOKES
    ),
    "axisymmetric, tube": SystemCase(
        _on_square(lambda: skfem.ElementVector(_P1()), 8, low=1), assemble_tube, [_evaluate_hoop]
    ),
    "axisymmetric, conduction": SystemCase(
        _on_square(_P1, 12), _assemble_cylinder, [lambda p: (3 - p[0] ** 2) * sin(pi * p[1])]
    ),
    "beam": SystemCase(
        lambda: skfem.Basis(domains.create_line(6), skfem.ElementLineHermite()),
        assemble_beam,
        [_evaluate_deflection],
    ),
    "plate, disc": SystemCase(
        _on_disc(skfem.ElementTriMorley),
        _assemble_clamped,
        [lambda p: (1 - p[0] ** 2 - p[1] ** 2) ** 2],
    ),
    "projection, P1": SystemCase(_on_square(_P1, 10), assemble_projection, [_evaluate_bump]),
    "projection, discontinuous": SystemCase(
        _on_square(lambda: skfem.ElementDG(_P1()), 6), assemble_projection, [_evaluate_bump]
    ),
}
