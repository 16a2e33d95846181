"""Tractions, boundary fluxes and point gradients with exact values, on curves and at clamps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import skfem
from skfem.helpers import dot, eye, grad, sym_grad, trace

from ..fem.types import SystemFunction
from ..posterior import Posterior
from . import curved_domains as domains
from .curved import build_diffusion, compute_radii
from .domains import create_lshape, create_square
from .engineering import assemble_beam, create_beam
from .equations import create_lagrange_element
from .stress import STRESS_CASES, StressCase

type Estimator = Callable[[Posterior], tuple[float, float]]  # gives a mean and a std


@dataclass(frozen=True, eq=False)
class FunctionalCase:
    """A problem and its `quantities`: by name, an estimator and the exact value.

    `create_basis` takes one of the `sizes`, the order of the mesh and the element's degree.
    """

    name: str
    system: SystemFunction
    create_basis: Callable[[float, int, int], skfem.CellBasis]
    sizes: tuple[float, ...]
    quantities: dict[str, tuple[Estimator, float]]
    orders: tuple[int, ...] = (1, 2)


def _estimate_integral(flux: Callable, boundary: str, posterior: Posterior) -> tuple[float, float]:
    form = skfem.LinearForm(lambda v, w: dot(flux(v), w.n))
    result = posterior.functional(lambda basis: form.assemble(basis.boundary(boundary)))
    return result.mean(), result.std()


def _estimate_value(function: Callable, point: tuple, posterior: Posterior) -> tuple[float, float]:
    field, x = posterior.derived(lambda u, _: function(u)), np.reshape(point, (-1, 1))
    return field.mean(x).item(), field.std(x).item()


def _compute_stress(lame: tuple[float, float], u: skfem.DiscreteField) -> np.ndarray:
    return 2 * lame[1] * sym_grad(u) + lame[0] * eye(trace(sym_grad(u)), len(u))


def _build_traction(lame: tuple[float, float], boundary: str, component: int) -> Estimator:
    return partial(_estimate_integral, lambda v: _compute_stress(lame, v)[component], boundary)


def _build_stress(lame: tuple[float, float], axis: int, point: tuple) -> Estimator:
    return partial(_estimate_value, lambda u: _compute_stress(lame, u)[axis, axis], point)


def _build_slope(point: tuple) -> Estimator:
    return partial(_estimate_value, lambda u: grad(u)[0], point)


def _build_flux(boundary: str) -> Estimator:
    return partial(_estimate_integral, grad, boundary)


def _convert_stress_case(
    case: StressCase, force: tuple[int, float], *points: tuple
) -> FunctionalCase:
    """`force` is a component and its total on the notch; `points` are (axis, point, stress)."""
    support, component, reaction = case.reaction
    quantities = {
        "traction at the support": (_build_traction(case.lame, support, component), reaction),
        "traction on the curve": (_build_traction(case.lame, "notch", force[0]), force[1]),
    }
    if support == "rim":  # LE10 is held on a line, where the traction is no function
        del quantities["traction at the support"]
    for axis, point, stress in points:
        quantities[f"stress at {point}"] = _build_stress(case.lame, axis, point), stress
    return FunctionalCase(
        case.name, case.assemble_system, case.create_basis, case.sizes, quantities
    )


def _create_scalar_basis(
    add_shape: domains.ShapeBuilder, dim: int, size: float, order: int, degree: int
) -> skfem.CellBasis:
    mesh = domains.generate_mesh(add_shape, size, dim, order)
    names = {"all": lambda x: x[0] < np.inf, "inner": lambda x: compute_radii(x) < 1.5}
    return skfem.Basis(mesh.with_boundaries(names), create_lagrange_element(mesh, degree))


def _create_straight_basis(
    create_mesh: Callable, is_vector: bool, size: float, order: int, degree: int
) -> skfem.CellBasis:
    mesh = create_mesh(size)
    names = {"all": lambda x: x[0] < np.inf, "left": lambda x: x[0] < mesh.p[0].min() + 1e-9}
    element = create_lagrange_element(mesh, degree)
    element = skfem.ElementVector(element) if is_vector else element
    return skfem.Basis(mesh.with_boundaries(names), element)


def _list_cases() -> list[FunctionalCase]:
    kirsch, lame, le1, fillet, le10, lug = STRESS_CASES
    steel, diagonal = (121e3, 81e3), (0.5**0.5, 0.5**0.5)
    cases = [
        _convert_stress_case(kirsch, (0, 0), (0, (0, 0.5), 3), (1, (0.5, 0), -1)),
        _convert_stress_case(lame, (0, 1), (1, (1, 0), 5 / 3), (0, diagonal, 1 / 3)),
        _convert_stress_case(le1, (1, 0), (0, (2, 0), 0)),
        _convert_stress_case(fillet, (0, 0)),
        _convert_stress_case(le10, (1, 0)),
        _convert_stress_case(lug, (0, -lug.reaction[2])),
    ]
    for name, add_shape, dim, sizes, flux in (
        ("Disc", domains.add_disc, 2, (0.4, 0.2, 0.1), -4 * np.pi),
        ("Ball", domains.add_ball, 3, (0.6, 0.45, 0.3), -8 * np.pi),
    ):
        point = np.eye(dim)[0] * 0.6 + np.eye(dim)[1] * 0.8
        quantities = {
            "flux": (_build_flux("all"), flux),
            "gradient on the curve": (_build_slope(tuple(point)), -1.2),
            "gradient inside": (_build_slope(tuple(point / 2)), -0.6),
        }
        create_basis = partial(_create_scalar_basis, add_shape, dim)
        cases.append(
            FunctionalCase(name, build_diffusion(2 * dim), create_basis, sizes, quantities)
        )
    cases.append(
        FunctionalCase(
            "Ring",
            build_diffusion(0, lambda x: np.log(2) * (compute_radii(x) > 1.5)),
            partial(_create_scalar_basis, domains.add_ring, 2),
            (0.5, 0.3, 0.15),
            {
                "flux": (_build_flux("inner"), -2 * np.pi),
                "gradient on the curve": (_build_slope((1.2, 1.6)), 0.3),
            },
        )
    )
    straight = [
        ("L-shape", build_diffusion(1), create_lshape, (4, 8, 16), _build_flux("all"), -3.0),
        (
            "Half-held square",
            build_diffusion(1, is_fixed=lambda x: (x[0] < 1e-9) & (x[1] < 0.5)),
            create_square,
            (4, 8, 16),
            _build_flux("left"),
            -1.0,
        ),
    ]
    for name, system, create_mesh, sizes, flux_estimator, flux in straight:
        create_basis = partial(_create_straight_basis, create_mesh, False)
        cases.append(
            FunctionalCase(
                name, system, create_basis, sizes, {"flux": (flux_estimator, flux)}, (1,)
            )
        )
    for cell, sizes in (
        (skfem.MeshTri, (2, 4, 8)),
        (skfem.MeshQuad, (2, 4, 8)),
        (skfem.MeshTet, (1, 2, 3)),
    ):
        load = (0.5, -1, 0)[: cell.elem.refdom.dim()]
        quantities = {
            f"traction {k} at the clamp": (_build_traction(steel, "left", k), -load[k])
            for k in (0, 1)
        }
        create_basis = partial(_create_straight_basis, partial(create_beam, cell=cell), True)
        system, name = partial(assemble_beam, traction=load), f"Cantilever, {cell.__name__}"
        cases.append(FunctionalCase(name, system, create_basis, sizes, quantities, (1,)))
    return cases


FUNCTIONAL_CASES = _list_cases()
