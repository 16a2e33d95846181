"""The reference simulations, and the scores of their posteriors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import skfem
import sympy as s
from scipy.special import j0, jn_zeros

import gpfem

from ..solve import Solution
from . import domains
from . import simulations_steady as steady
from .equations import Formula, PointFunction, create_lagrange_element, lambdify_field, x, y, z
from .field_scoring import compute_field_scores
from .scoring import Scores
from .simulations_transient import TransientProblem, compute_quench, t

MIN_COVERAGE, EFFECTIVITY_RANGE = 0.95, (0.8, 1.5)


class Setting(NamedTuple):
    """The cells along a side, and the number of any steps."""

    size: int
    step_count: int = 0


@dataclass(frozen=True, eq=False)
class SimulationCase:
    """A function for `run_simulation`, and the `exact` solution of each of its fields.

    The `settings` of a time-dependent case are dominated by space, balanced, and dominated by time.
    """

    name: str
    simulate: Callable
    create_basis: Callable[[int], object]
    exact: tuple[PointFunction | Formula, ...]
    settings: tuple[Setting, ...]
    step: tuple[str, float] | None = None  # its keyword, and the interval that it divides
    warm_start: str | None = None

    def run_setting(self, setting: Setting) -> tuple[Solution, ...]:
        """The result for each basis."""
        steps = self.step and {self.step[0]: self.step[1] / setting.step_count}
        basis = self.create_basis(setting.size)
        result = gpfem.run_simulation(
            self.simulate, basis=basis, steps=steps, warm_start=self.warm_start
        )
        return result if isinstance(result, tuple) else (result,)

    def score_setting(self, setting: Setting) -> list[tuple[gpfem.Posterior, Scores]]:
        """The posterior and the scores of each field."""
        fields = [field for u in self.run_setting(setting) for field in u.posterior.split()]
        pairs = zip(fields, self.exact, strict=True)
        return [
            (field, compute_field_scores(field, lambdify_field(exact))) for field, exact in pairs
        ]


def meets_targets(scores: Scores) -> bool:
    low, high = EFFECTIVITY_RANGE
    return scores.coverage >= MIN_COVERAGE and low <= scores.effectivity <= high


def create_basis(
    create_mesh: Callable[[int], skfem.Mesh], degree: int, size: int, is_vector: bool = False
) -> skfem.CellBasis:
    mesh = create_mesh(size)
    element = create_lagrange_element(mesh, degree)
    return skfem.Basis(mesh, skfem.ElementVector(element) if is_vector else element)


def _create_taylor_hood(size: int) -> skfem.CellBasis:
    element = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
    return skfem.Basis(domains.create_square(size), element)


def _create_membranes(size: int) -> tuple[skfem.CellBasis, ...]:
    return _P1(size), create_basis(domains.create_quad_square, 1, size + 1)


def _create_disc(size: int) -> skfem.Mesh:
    return skfem.MeshTri.init_circle(round(np.log2(size)) - 1)


def _define_transient(
    name: str,
    problem: TransientProblem,
    scheme: str | float,
    basis: Callable,
    *settings: tuple[int, ...],
) -> SimulationCase:
    """`scheme` is θ, or the suffix of a method of the `problem`."""
    if isinstance(scheme, str):
        simulate = getattr(problem, f"integrate_{scheme}")
    else:
        simulate = partial(problem.integrate_theta, theta=scheme)
    step = ("dt", problem.end_time) if len(settings[0]) == 2 else None
    chosen = tuple(Setting(*setting) for setting in settings)
    return SimulationCase(name, simulate, basis, (problem.evaluate_exact,), chosen, step)


def _list_sizes(*sizes: int, step_count: int = 0) -> tuple[Setting, ...]:
    return tuple(Setting(size, step_count) for size in sizes)


_P1, _P2 = (partial(create_basis, domains.create_square, degree) for degree in (1, 2))
_UNSTRUCTURED = partial(create_basis, domains.create_unstructured_square, 1)
_VECTOR_P1, _VECTOR_P2 = (partial(basis, is_vector=True) for basis in (_P1, _P2))
_RADIUS, _ANGLE = s.sqrt(x**2 + y**2), s.pi - s.atan2(y, -x)
_BESSEL_ZERO = jn_zeros(0, 1)[0]
_SPREAD = 0.01 + 4e-3 * t

DECAY = TransientProblem(s.exp(-2 * s.pi**2 * t) * steady.BUMP, 0.1)
QUENCH = TransientProblem(compute_quench, 0.05)
MEMBRANE = TransientProblem(s.cos(s.sqrt(2) * s.pi * t) * steady.BUMP, 1.0, order=2)
_HEATED = TransientProblem(s.sin(6 * t + 2 * x) * s.exp(y) + s.sin(9 * t) * steady.BUMP, 0.5)
_DECAY_3D = TransientProblem(s.exp(-3 * s.pi**2 * t) * steady.BUMP * s.sin(s.pi * z), 0.05)
_PULSE = TransientProblem(s.exp(-60 * (x - 0.3 - t) ** 2), 0.4, order=2)
_PLUME = TransientProblem(
    s.exp(-((x - 0.3 - 0.8 * t) ** 2 + (y - 0.35 - 0.6 * t) ** 2) / (3 * _SPREAD)),
    0.4,
    diffusivity=1e-4,
    velocity=(0.8, 0.6),
)
# Ablowitz and Zeppetella, Bull. Math. Biol. 41 (1979).
_FISHER = TransientProblem(
    (1 + s.exp(10 * x - 3 - 5 * t)) ** -2, 0.6, diffusivity=0.01, reaction=lambda u: 6 * u * (1 - u)
)
_WAVE_PACKET = TransientProblem(s.exp(-2j * s.pi**2 * t) * steady.BUMP, 0.1, diffusivity=1j)
_CORNER = TransientProblem(s.cos(4 * t) * _RADIUS ** s.Rational(2, 3) * s.sin(2 * _ANGLE / 3), 0.5)


def _cool_disc(p: np.ndarray, time: float) -> np.ndarray:
    return j0(_BESSEL_ZERO * np.hypot(*p)) * np.exp(-(_BESSEL_ZERO**2) * time)


_QUADS = partial(create_basis, domains.create_quad_square, 1)
_TETS = partial(create_basis, domains.create_cube, 1)
_LINE_P1, _LINE_P2 = (partial(create_basis, domains.create_line, degree) for degree in (1, 2))
_LSHAPE = partial(create_basis, domains.create_lshape, 1)
_DISC_P1, _DISC_P2 = (partial(create_basis, _create_disc, degree) for degree in (1, 2))
_DISC = TransientProblem(_cool_disc, 0.2)

SIMULATION_CASES = (
    _define_transient("heat, backward Euler", DECAY, 1, _P1, (8, 200), (16, 100), (40, 10)),
    _define_transient("heat, Crank-Nicolson", DECAY, 0.5, _UNSTRUCTURED, (8, 20), (16, 6), (40, 4)),
    _define_transient("heat, BDF2, P2", _HEATED, "bdf2", _P2, (4, 60), (6, 30), (12, 8)),
    _define_transient("heat, quadrilaterals", _HEATED, 1, _QUADS, (6, 60), (12, 30), (36, 5)),
    _define_transient("heat, tetrahedra", _DECAY_3D, 1, _TETS, (5, 40), (7, 10), (8, 3)),
    _define_transient("heat, L-shape", _CORNER, 1, _LSHAPE, (8, 40), (16, 20), (44, 4)),
    _define_transient("heat, disc", _DISC, 0.5, _DISC_P1, (8, 20), (16, 4), (32, 2)),
    _define_transient("heat, disc, P2", _DISC, "bdf2", _DISC_P2, (8, 40), (16, 16), (16, 4)),
    _define_transient(
        "heat, forward Euler", DECAY, "explicitly", _P1, (6, 100), (10, 50), (16, 110)
    ),
    _define_transient("heat, solve_ivp", DECAY, "with_scipy", _UNSTRUCTURED, (6,), (12,), (36,)),
    _define_transient(
        "heat, step tied to the mesh", DECAY, "with_mesh_step", _P2, (4,), (8,), (18,)
    ),
    _define_transient("quench, backward Euler", QUENCH, 1, _P1, (8, 100), (16, 40), (40, 5)),
    _define_transient("quench, Crank-Nicolson", QUENCH, 0.5, _P1, (8, 40), (16, 12), (16, 3)),
    _define_transient("wave, Newmark", MEMBRANE, "newmark", _P1, (8, 100), (16, 24), (40, 12)),
    _define_transient(
        "wave, leapfrog", MEMBRANE, "explicitly", _UNSTRUCTURED, (8, 100), (12, 40), (36, 100)
    ),
    _define_transient("wave pulse, P2", _PULSE, "newmark", _LINE_P2, (16, 200), (24, 80), (80, 20)),
    _define_transient("advection, SUPG", _PLUME, 0.5, _UNSTRUCTURED, (16, 40), (36, 16), (36, 6)),
    _define_transient("Fisher front", _FISHER, 1, _LINE_P1, (12, 1000), (30, 400), (100, 30)),
    _define_transient("Schrödinger", _WAVE_PACKET, 0.5, _P1, (8, 40), (16, 6), (40, 4)),
    SimulationCase(
        "nonlinear diffusion",
        steady.solve_nonlinear_diffusion,
        _UNSTRUCTURED,
        (2 * steady.BUMP,),
        _list_sizes(8, 16, 36),
        warm_start="u0",
    ),
    SimulationCase(
        "radiation, P2", steady.solve_radiation, _P2, (steady.TEMPERATURE,), _list_sizes(4, 8, 18)
    ),
    SimulationCase(
        "hyperelasticity",
        steady.solve_hyperelasticity,
        _VECTOR_P1,
        (steady.DISPLACEMENT,),
        _list_sizes(6, 10, 26, step_count=2),
        ("load_step", 1.0),
    ),
    SimulationCase(
        "Navier-Stokes",
        steady.solve_navier_stokes,
        _create_taylor_hood,
        (steady.KOVASZNAY_VELOCITY, steady.KOVASZNAY_PRESSURE),
        _list_sizes(4, 6, 12),
        warm_start="u0",
    ),
    SimulationCase(
        "thermal stress",
        steady.solve_thermal_stress,
        _VECTOR_P2,
        (steady.DISPLACEMENT,),
        _list_sizes(4, 8, 20),
    ),
    SimulationCase(
        "stream function",
        steady.solve_stream_function,
        _P2,
        (steady.STREAM_FUNCTION,),
        _list_sizes(6, 10, 18),
    ),
    SimulationCase(
        "contact", steady.solve_contact, _create_membranes, steady.MEMBRANES, _list_sizes(6, 12, 36)
    ),
)
