"""Eigenproblems with exact or published eigenvalues, and the scores of their posteriors.

Published values: the L-shape, from Trefethen and Betcke (2006); the Maxwell L-shape, from Dauge's
benchmark; the clamped plate, its buckling load and the Stokes value, from Bjørstad and Tjøstheim
(1999) and Wieners (1997).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.optimize import brentq
from scipy.special import jn_zeros, jv
from skfem import BilinearForm, condense
from skfem.helpers import dd, ddot, div, dot, grad, inner
from skfem.models import laplace, linear_elasticity
from skfem.utils import solver_eigen_scipy_sym

import gpfem

from ..fem.tabulation import rebuild_basis
from ..fem.types import SystemFunction
from ..solve import Solution
from . import domains
from .equations import PointFunction
from .field_scoring import compute_field_scores
from .scoring import Scores, build_conical_rule

PI2 = np.pi**2
LSHAPE = 9.6397238440, 15.1972519265, 2 * PI2, 29.5214811142, 31.9126359578
_MAXWELL_LSHAPE = 1.47562182408, 3.53403136678, PI2, PI2, 11.3894793979
_CLAMPED_PLATE = 1294.93397959, 5386.65656, 5386.65656, 11710.8112
_PLATE_BUCKLING = 52.3446911684, 92.1243939717, 92.1243939717  # also the Stokes eigenvalues

mass = BilinearForm(lambda u, v, _: inner(u, v))
bending = BilinearForm(lambda u, v, _: ddot(dd(u), dd(v)))
curl_curl = BilinearForm(lambda u, v, _: inner(u.curl, v.curl))


@dataclass(frozen=True)
class EigenCase:
    """The `values` are those nearest to `shift`, ascending; `sizes` go to `create_mesh`.

    `modes` maps the index of an eigenvalue to functions that span its eigenspace.
    """

    create_mesh: Callable[[int], skfem.Mesh]
    element: Callable[[], skfem.Element]
    system: SystemFunction
    values: Sequence[float]
    sizes: tuple[int, ...]
    shift: float = -1.0
    modes: Callable[[int], list[PointFunction]] | None = None

    def solve(self, size: int, form: str) -> tuple[Solution, Solution]:
        """In the call `form` "function" or "matrices"."""
        basis = skfem.Basis(self.create_mesh(size), self.element())
        solver = solver_eigen_scipy_sym(k=len(self.values), sigma=self.shift, rng=0)
        arguments = (self.system,) if form == "function" else self.system(basis)
        return partial(gpfem.solve, basis=basis, solver=solver)(*arguments)


class ValueScores(NamedTuple):
    """The extremes over the eigenvalues."""

    max_deviation: float  # |error| / std; the 95% interval holds up to 1.96
    max_width: float  # std / |error|, of the eigenvalues that are not exact on the mesh


def score_values(values: Solution, exact: Sequence[float]) -> ValueScores:
    order = np.argsort(np.asarray(values).real)
    errors, std = abs(values[order] - np.array(exact)), values.posterior.std()[order]
    is_inexact = errors > 1e-9 * np.abs(exact).max()
    return ValueScores((errors / std).max(), (std / errors)[is_inexact].max(initial=0))


def score_mode(modes: Solution, index: int, eigenspace: list[PointFunction]) -> Scores:
    """Against the nearest function of the `eigenspace` that has unit L2 norm, as the mode has."""
    posterior = modes.posterior[index]
    mesh = posterior.basis.mesh
    fine = rebuild_basis(posterior.basis, mesh, build_conical_rule(mesh.refdom))
    p, mode = np.asarray(fine.global_coordinates()), np.asarray(fine.interpolate(posterior.mean()))
    weights = np.array([np.sum(fine.dx * f(p) * mode) for f in eigenspace])
    weights /= np.linalg.norm(weights)
    return compute_field_scores(
        posterior, lambda x: sum(w * f(x) for w, f in zip(weights, eigenspace, strict=True))
    )


def build_system(
    stiffness: BilinearForm = laplace,
    inertia: BilinearForm = mass,
    find_fixed: Callable | None = skfem.CellBasis.get_dofs,
) -> SystemFunction:
    def assemble_system(basis: skfem.CellBasis) -> tuple:
        K, M = stiffness.assemble(basis), inertia.assemble(basis)
        return condense(K, M, D=find_fixed(basis)) if find_fixed else (K, M)

    return assemble_system


def list_box_values(dim: int, count: int, first: int = 1) -> np.ndarray:
    """Of the Laplacian on the unit box: with `first` 1 for Dirichlet data, 0 for Neumann data."""
    return PI2 * np.sort([np.dot(m, m) for m in product(range(first, 12), repeat=dim)])[:count]


def list_box_modes(dim: int, index: int) -> list[PointFunction]:
    def evaluate_mode(numbers: tuple[int, ...], p: np.ndarray) -> np.ndarray:
        return np.prod([2**0.5 * np.sin(n * np.pi * x) for n, x in zip(numbers, p, strict=True)], 0)

    level = round(list_box_values(dim, index + 1)[-1] / PI2)
    numbers = product(range(1, 12), repeat=dim)
    return [partial(evaluate_mode, m) for m in numbers if np.dot(m, m) == level]


def list_disc_modes(index: int) -> list[PointFunction]:
    """For the five lowest eigenvalues."""
    order = (index + 1) // 2
    root = jn_zeros(order, 1)[0]
    scale = np.sqrt((2 if order else 1) / np.pi) / jv(order + 1, root)

    def evaluate_mode(wave: np.ufunc, p: np.ndarray) -> np.ndarray:
        return scale * jv(order, root * np.hypot(*p)) * wave(order * np.arctan2(p[1], p[0]))

    return [partial(evaluate_mode, wave) for wave in (np.cos, np.sin)[: 1 + bool(order)]]


def list_cavity_modes(index: int) -> list[PointFunction]:
    def evaluate_mode(m: int, n: int, p: np.ndarray) -> np.ndarray:
        x, y = m * np.pi * p[0], n * np.pi * p[1]
        scale = np.sqrt((4 if m * n else 2) / (m * m + n * n))
        return scale * np.array([n * np.cos(x) * np.sin(y), -m * np.sin(x) * np.cos(y)])

    level = round(list_box_values(2, index + 2, 0)[-1] / PI2)
    return [
        partial(evaluate_mode, *m) for m in product(range(9), repeat=2) if np.dot(m, m) == level
    ]


def _list_beam_roots(sign: int, count: int) -> np.ndarray:
    """Of cos x cosh x = `sign`: -1 for a cantilever, 1 for a free beam."""
    centres = np.pi * (np.arange(count) + 1 + sign / 2)
    return np.array(
        [brentq(lambda x: np.cos(x) - sign / np.cosh(x), c - 1, c + 1) for c in centres]
    )


def _list_cantilever_modes(index: int) -> list[PointFunction]:
    r = _list_beam_roots(-1, index + 1)[-1]
    s = (np.cosh(r) + np.cos(r)) / (np.sinh(r) + np.sin(r))
    return [
        lambda p: np.cosh(r * p[0]) - np.cos(r * p[0]) - s * (np.sinh(r * p[0]) - np.sin(r * p[0]))
    ]


def _assemble_lumped(basis: skfem.CellBasis) -> tuple:
    M = sp.diags(mass.assemble(basis) @ np.ones(basis.N), format="csr")
    return condense(laplace.assemble(basis), M, D=basis.get_dofs())


def _assemble_steklov(basis: skfem.CellBasis) -> tuple:
    return laplace.assemble(basis), mass.assemble(basis.boundary())


def _assemble_stokes(basis: skfem.CellBasis) -> tuple:
    K = BilinearForm(lambda u, p, v, q, _: ddot(grad(u), grad(v)) - div(u) * q - div(v) * p)
    M = BilinearForm(lambda u, p, v, q, _: dot(u, v))
    fixed = np.append(basis.get_dofs().all(["u^1^1", "u^2^1"]), basis.nodal_dofs[2, 0])
    return condense(K.assemble(basis), M.assemble(basis), D=fixed)


def _find_roller_dofs(basis: skfem.CellBasis) -> np.ndarray:
    sides = (basis.get_dofs(lambda x, i=i: abs(x[i] - 0.5) > 0.5 - 1e-9) for i in range(2))
    return np.hstack([dofs.all(f"u^{i + 1}") for i, dofs in enumerate(sides)])


def _find_left_dofs(basis: skfem.CellBasis) -> np.ndarray:
    return basis.get_dofs(lambda x: x[0] == 0).all()


def _create_disc(level: int) -> skfem.Mesh:
    return skfem.MeshTri.init_circle(level)


_P1, _P2, _MORLEY, _N1 = (
    skfem.ElementTriP1,
    skfem.ElementTriP2,
    skfem.ElementTriMorley,
    skfem.ElementTriN1,
)
_HERMITE, _SQUARE, _LINE = skfem.ElementLineHermite, domains.create_square, domains.create_line
_DIRICHLET, _SINES = build_system(), partial(list_box_modes, 2)
_DISC = [jn_zeros(n, 1)[0] ** 2 for n in (0, 1, 1, 2, 2)]
_SQUARE_VALUES = list_box_values(2, 6)

EIGEN_CASES = {
    "square, P1": EigenCase(_SQUARE, _P1, _DIRICHLET, _SQUARE_VALUES, (8, 32), modes=_SINES),
    "square, P2": EigenCase(_SQUARE, _P2, _DIRICHLET, _SQUARE_VALUES, (4, 16), modes=_SINES),
    "square, unstructured, half a cluster": EigenCase(
        domains.create_unstructured_square, _P1, _DIRICHLET, _SQUARE_VALUES[:5], (8, 24), 0, _SINES
    ),
    "square, Q1": EigenCase(
        domains.create_quad_square, skfem.ElementQuad1, _DIRICHLET, _SQUARE_VALUES, (12,), 0, _SINES
    ),
    "square, Crouzeix-Raviart": EigenCase(
        _SQUARE, skfem.ElementTriCR, _DIRICHLET, _SQUARE_VALUES[:4], (10,), modes=_SINES
    ),
    "square, lumped mass": EigenCase(_SQUARE, _P1, _assemble_lumped, _SQUARE_VALUES[:4], (12,)),
    "square, interior shift": EigenCase(
        _SQUARE, _P2, _DIRICHLET, PI2 * np.array([25, 25, 26, 26]), (12,), 25.5 * PI2
    ),
    "square, Neumann": EigenCase(
        _SQUARE, _P1, build_system(find_fixed=None), list_box_values(2, 6, 0), (12,)
    ),
    "cube": EigenCase(
        domains.create_cube,
        skfem.ElementTetP1,
        _DIRICHLET,
        list_box_values(3, 4),
        (6, 11),
        modes=partial(list_box_modes, 3),
    ),
    "L-shape, P1": EigenCase(domains.create_lshape, _P1, _DIRICHLET, LSHAPE, (8, 32)),
    "L-shape, P2": EigenCase(domains.create_lshape, _P2, _DIRICHLET, LSHAPE, (4, 16)),
    "disc, P1": EigenCase(_create_disc, _P1, _DIRICHLET, _DISC, (3,), modes=list_disc_modes),
    "disc, P2": EigenCase(_create_disc, _P2, _DIRICHLET, _DISC, (3,), modes=list_disc_modes),
    "disc, Steklov": EigenCase(_create_disc, _P1, _assemble_steklov, (0, 1, 1, 2, 2), (3,)),
    # With λ = μ = 1, pressure waves have 3π²(m² + n²), and shear waves π²(m² + n²) for m, n ≥ 1.
    "elastic block on rollers": EigenCase(
        _SQUARE,
        lambda: skfem.ElementVector(_P2()),
        build_system(linear_elasticity(1, 1), find_fixed=_find_roller_dofs),
        PI2 * np.array([2, 3, 3, 5, 5, 6]),
        (6,),
    ),
    "cantilever beam": EigenCase(
        _LINE,
        _HERMITE,
        build_system(bending, find_fixed=_find_left_dofs),
        _list_beam_roots(-1, 3) ** 4,
        (5, 12),
        modes=_list_cantilever_modes,
    ),
    "free beam": EigenCase(
        _LINE,
        _HERMITE,
        build_system(bending, find_fixed=None),
        (0, 0, *_list_beam_roots(1, 2) ** 4),
        (8,),
        shift=-100,
    ),
    "column buckling": EigenCase(
        _LINE,
        _HERMITE,
        build_system(bending, laplace, _find_left_dofs),
        PI2 * np.array([1, 9, 25]) / 4,
        (6,),
    ),
    "clamped plate": EigenCase(_SQUARE, _MORLEY, build_system(bending), _CLAMPED_PLATE, (12,)),
    "plate buckling": EigenCase(
        _SQUARE, _MORLEY, build_system(bending, laplace), _PLATE_BUCKLING, (12,)
    ),
    "Maxwell, square": EigenCase(
        _SQUARE,
        _N1,
        build_system(curl_curl),
        list_box_values(2, 6, 0)[1:],
        (10,),
        2.6 * PI2,
        list_cavity_modes,
    ),
    "Maxwell, L-shape": EigenCase(
        domains.create_lshape, _N1, build_system(curl_curl), _MAXWELL_LSHAPE, (8,), 6.5
    ),
    "Stokes": EigenCase(
        _SQUARE,
        lambda: skfem.ElementVector(_P2()) * _P1(),
        _assemble_stokes,
        _PLATE_BUCKLING,
        (6,),
    ),
}
