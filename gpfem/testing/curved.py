"""Problems on curved domains with exact solutions.

Boundary data are mostly constants, as in real work, so the polygon has another solution.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import skfem
from skfem.helpers import dd, ddot, div, dot, eye, grad, sym_grad, trace

from ..fem.types import PointFunction, SystemFunction
from ..meshes.refine import refine
from . import curved_domains as domains
from .curved_domains import generate_mesh
from .equations import create_lagrange_element

_LAME = 1.5, 1.0  # λ and μ of plane strain with Poisson's ratio 0.3
_CONTRAST = 10  # of the inclusion's conductivity
LE1_STRESS = 92.7  # MPa; σ_yy at (2, 0), from NAFEMS's benchmark LE1


@dataclass(frozen=True)
class CurvedProblem:
    """`create_mesh` maps each of the cell `sizes`, coarse and fine, to a mesh."""

    name: str
    system: SystemFunction
    exact: PointFunction
    create_mesh: Callable[[float], skfem.Mesh]
    sizes: tuple[float, float]
    degree: int
    is_vector: bool = False

    def create_basis(self, size: float) -> skfem.CellBasis:
        mesh = self.create_mesh(size)
        element = create_lagrange_element(mesh, self.degree)
        return skfem.Basis(mesh, skfem.ElementVector(element) if self.is_vector else element)


def compute_radii(x: np.ndarray) -> np.ndarray:
    """The distance from the z axis."""
    return np.hypot(x[0], x[1])


def find_facets(basis: skfem.CellBasis, test: PointFunction) -> np.ndarray:
    return basis.mesh.facets_satisfying(test, boundaries_only=True)


def build_diffusion(
    source: PointFunction | float,
    value: PointFunction | float | None = 0.0,
    is_fixed: PointFunction | None = None,
    flux: PointFunction | float = 0.0,
    robin: float = 0.0,
    reaction: float = 0.0,
) -> SystemFunction:
    """-Δu + reaction u = source, with u = value where `is_fixed`, else ∂u/∂n + robin u = flux."""

    def evaluate_data(data: PointFunction | float, x: np.ndarray) -> np.ndarray:
        return data(x) if callable(data) else np.full(x.shape[1:], data)

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        form = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v)) + reaction * u * v)
        A = form.assemble(basis)
        b = skfem.LinearForm(lambda v, w: evaluate_data(source, w.x) * v).assemble(basis)
        if flux or robin:
            boundary = basis.boundary()
            A += skfem.BilinearForm(lambda u, v, _: robin * u * v).assemble(boundary)
            b += skfem.LinearForm(lambda v, w: evaluate_data(flux, w.x) * v).assemble(boundary)
        if value is None:
            return A, b
        fixed = basis.get_dofs(is_fixed and find_facets(basis, is_fixed)).all()
        x = basis.zeros()
        x[fixed] = evaluate_data(value, basis.doflocs[:, fixed])
        return skfem.condense(A, b, x, D=fixed)

    return assemble_system


def evaluate_inclusion(x: np.ndarray) -> np.ndarray:
    """A uniform field around a disc of radius 1/2."""
    return x[0] * (1 - (_CONTRAST - 1) / (_CONTRAST + 1) / np.maximum(4 * compute_radii(x) ** 2, 1))


def assemble_inclusion(basis: skfem.CellBasis) -> tuple:
    mesh = basis.mesh
    k = np.ones((mesh.nelements, 1))
    k[min(mesh.subdomains.values(), key=lambda cells: abs(mesh.p[:, mesh.t[:, cells]]).max())] = (
        _CONTRAST
    )
    A = skfem.BilinearForm(lambda u, v, _: k * dot(grad(u), grad(v))).assemble(basis)
    return skfem.condense(A, basis.zeros(), evaluate_inclusion(basis.doflocs), D=basis.get_dofs())


def compute_stress(u: skfem.DiscreteField, _: object = None, lame: tuple = _LAME) -> np.ndarray:
    return 2 * lame[1] * sym_grad(u) + lame[0] * eye(trace(sym_grad(u)), 2)


def assemble_quarter(
    basis: skfem.CellBasis,
    pressure: float = 0.0,
    is_loaded: PointFunction | None = None,
    outer_value: PointFunction | None = None,
    lame: tuple = _LAME,
) -> tuple:
    """Elasticity with rollers on both axes, and a `pressure` or values at x = 2 and y = 2."""
    form = skfem.BilinearForm(lambda u, v, _: ddot(compute_stress(u, lame=lame), sym_grad(v)))
    b, x = basis.zeros(), basis.zeros()
    if is_loaded:
        loaded = basis.boundary(find_facets(basis, is_loaded))
        b = skfem.LinearForm(lambda v, w: -pressure * dot(w.n, v)).assemble(loaded)
    axes = find_facets(basis, lambda p: p[0] < 1e-9), find_facets(basis, lambda p: p[1] < 1e-9)
    fixed = [basis.get_dofs(facets).all(f"u^{k + 1}") for k, facets in enumerate(axes)]
    if outer_value:
        fixed.append(outer := basis.get_dofs(lambda p: p.max(axis=0) > 2 - 1e-9).all())
        x[outer] = outer_value(basis.doflocs[:, outer])[outer % 2, np.arange(len(outer))]
    return skfem.condense(form.assemble(basis), b, x, D=np.unique(np.concatenate(fixed)))


def evaluate_lame(x: np.ndarray) -> np.ndarray:
    """A cylinder of radii 1 and 2 under unit internal pressure."""
    return x * (1 / (6 * sum(_LAME)) + 2 / (3 * _LAME[1]) / compute_radii(x) ** 2)


def evaluate_kirsch(x: np.ndarray) -> np.ndarray:
    """A plate with a hole of radius 1/2, under unit tension along x."""
    q, angle, kappa = 0.5 / compute_radii(x), np.arctan2(x[1], x[0]), 1.8
    single, triple = (np.array([np.cos(n * angle), np.sin(n * angle)]) for n in (1, 3))
    factors = [(kappa + 1) * (1 / q + 2 * q), (kappa - 3) / q + 2 * q * (1 - kappa)]
    return (factors * single + 2 * (q - q**3) * triple) / (16 * _LAME[1])


def is_off_axes(x: np.ndarray) -> np.ndarray:
    return x.min(axis=0) > 1e-9


def is_side(x: np.ndarray) -> np.ndarray:
    return abs(x[2] - 0.5) < 0.5 - 1e-9


PLANE_STRESS = 210e3 * 0.3 / (1 - 0.3**2), 210e3 / 2.6  # λ and μ of LE1, in MPa
assemble_le1 = partial(
    assemble_quarter,
    pressure=-10,
    is_loaded=lambda x: is_off_axes(x) & (compute_radii(x) > 2.4),
    lame=PLANE_STRESS,
)
assemble_kirsch = partial(assemble_quarter, outer_value=evaluate_kirsch)
assemble_lame = partial(
    assemble_quarter, pressure=1, is_loaded=lambda x: is_off_axes(x) & (compute_radii(x) < 1.5)
)


def evaluate_paraboloid(x: np.ndarray) -> np.ndarray:
    return 1 - np.sum(x**2, axis=0)


def evaluate_quartic(x: np.ndarray) -> np.ndarray:
    return 2 - np.sum(x**2, axis=0) ** 2 - np.sum(x**4, axis=0)


def evaluate_harmonic(x: np.ndarray, power: int = 3) -> np.ndarray:
    return compute_radii(x) ** power * np.cos(3 * np.arctan2(x[1], x[0]))


def evaluate_spherical(x: np.ndarray) -> np.ndarray:
    """A harmonic of degree 2, constant along the radius."""
    return x[0] * x[1] / np.sum(x**2, axis=0)


def create_subdivided(mesh: skfem.Mesh, times: int) -> skfem.Mesh:
    for _ in range(times):
        mesh = refine(mesh).mesh
    return mesh


def _list_problems() -> list[CurvedProblem]:
    def mesh_with(
        build: domains.ShapeBuilder, dim: int = 2, order: int = 1, quads: bool = False
    ) -> Callable:
        return partial(generate_mesh, build, dim=dim, order=order, quads=quads)

    disc, ring = mesh_with(domains.add_disc), mesh_with(domains.add_ring)
    ball, rod = mesh_with(domains.add_ball, dim=3), mesh_with(domains.add_rod, dim=3)
    on_disc = build_diffusion(4), evaluate_paraboloid
    on_ball = build_diffusion(6), evaluate_paraboloid
    on_ellipse = build_diffusion(2.5), lambda x: 1 - x[0] ** 2 / 4 - x[1] ** 2
    on_rod = build_diffusion(4, is_fixed=is_side), lambda x: evaluate_paraboloid(x[:2])
    on_quartic = (
        build_diffusion(lambda x: (20 + 4 * len(x)) * np.sum(x**2, axis=0)),
        evaluate_quartic,
    )
    lame, plane, solid = (assemble_lame, evaluate_lame), (0.25, 0.08), (0.4, 0.22)
    rows: list[tuple] = [
        ("Disc", *on_disc, disc, plane, (1, 2, 3)),
        ("Disc, quadrilaterals", *on_disc, mesh_with(domains.add_disc, quads=True), plane, (1, 2)),
        ("Disc, second order", *on_disc, skfem.MeshTri2.init_circle, (2, 3), (2,)),
        ("Disc, subdivided", *on_disc, lambda n: create_subdivided(disc(0.4), n), (1, 3), (1, 2)),
        (
            "Disc, Robin",
            build_diffusion(4, None, robin=2),
            lambda x: 1 + evaluate_paraboloid(x),
            disc,
            plane,
            (1, 2),
        ),
        (
            "Disc, flux",
            build_diffusion(lambda x: 4 + evaluate_paraboloid(x), None, flux=-2, reaction=1),
            evaluate_paraboloid,
            disc,
            plane,
            (1, 2),
        ),
        (
            "Disc, data by angle",
            build_diffusion(0, partial(evaluate_harmonic, power=0)),
            evaluate_harmonic,
            disc,
            plane,
            (1, 2),
        ),
        (
            "Disc, varying flux",
            build_diffusion(0, None, flux=lambda x: 4 * evaluate_harmonic(x), robin=1),
            evaluate_harmonic,
            disc,
            plane,
            (2,),
        ),
        (
            "Disc, flux by angle",
            build_diffusion(0, None, flux=lambda x: 4 * evaluate_harmonic(x, 0), robin=1),
            evaluate_harmonic,
            disc,
            plane,
            (2,),
        ),
        (
            "Disc, data by formula",
            build_diffusion(0, evaluate_harmonic),
            evaluate_harmonic,
            disc,
            plane,
            (2,),
        ),
        ("Ellipse", *on_ellipse, mesh_with(domains.add_ellipse), (0.35, 0.12), (1, 2)),
        (
            "Ellipse, second order",
            *on_ellipse,
            mesh_with(domains.add_ellipse, order=2),
            (0.35, 0.12),
            (2,),
        ),
        ("Rounded square", *on_quartic, domains.create_rounded_square, plane, (2,)),
        (
            "Ring",
            build_diffusion(0, lambda x: np.log(2) * (compute_radii(x) > 1.5)),
            lambda x: np.log(compute_radii(x)),
            ring,
            (0.4, 0.15),
            (1, 2),
        ),
        (
            "Ring, flux",
            build_diffusion(0, 0, lambda x: compute_radii(x) > 1.5, flux=1),
            lambda x: np.log(2 / compute_radii(x)),
            ring,
            (0.4, 0.15),
            (2,),
        ),
        (
            "Inclusion",
            assemble_inclusion,
            evaluate_inclusion,
            mesh_with(domains.add_inclusion),
            (0.2, 0.08),
            (1, 2),
        ),
        (
            "Kirsch's plate",
            assemble_kirsch,
            evaluate_kirsch,
            mesh_with(domains.add_plate_with_hole),
            (0.2, 0.08),
            (1, 2),
        ),
        ("Lamé's cylinder", *lame, mesh_with(domains.add_quarter_ring), plane, (1, 2)),
        (
            "Lamé's cylinder, quadrilaterals",
            *lame,
            mesh_with(domains.add_quarter_ring, quads=True),
            plane,
            (2,),
        ),
        ("Ball", *on_ball, ball, solid, (1, 2)),
        (
            "Ball, second order",
            *on_ball,
            mesh_with(domains.add_ball, dim=3, order=2),
            (0.6, 0.4),
            (2,),
        ),
        ("Ball, subdivided", *on_ball, lambda n: create_subdivided(ball(0.7), n), (1, 2), (1,)),
        ("Rounded cube", *on_quartic, partial(domains.create_rounded_square, dim=3), solid, (2,)),
        ("Rod", *on_rod, rod, solid, (1, 2)),
        ("Rod, hexahedra", *on_rod, domains.create_hex_rod, solid, (1, 2)),
        (
            "Cone",
            build_diffusion(
                3.5, lambda x: ((1 - x[2] / 2) ** 2 - compute_radii(x) ** 2) * ~is_side(x)
            ),
            lambda x: (1 - x[2] / 2) ** 2 - compute_radii(x) ** 2,
            mesh_with(domains.add_cone, dim=3),
            (0.3, 0.18),
            (2,),
        ),
        (
            "Torus",
            build_diffusion(lambda x: 6 - 2 / compute_radii(x)),
            lambda x: 0.25 - (compute_radii(x) - 1) ** 2 - x[2] ** 2,
            mesh_with(domains.add_torus, dim=3),
            (0.33, 0.22),
            (1, 2),
        ),
        (
            "Sphere's surface",
            build_diffusion(lambda x: 7 * evaluate_spherical(x), None, reaction=1),
            evaluate_spherical,
            mesh_with(domains.add_ball),
            (0.35, 0.15),
            (1, 2),
        ),
    ]
    return [
        CurvedProblem(
            name,
            system,
            exact,
            create_mesh,
            sizes,
            degree,
            system in (assemble_kirsch, assemble_lame),
        )
        for name, system, exact, create_mesh, sizes, degrees in rows
        for degree in degrees
    ]


CURVED_PROBLEMS = _list_problems()


def assemble_couette(basis: skfem.CellBasis) -> tuple:
    """Stokes flow between a cylinder of radius 1 that turns and one of radius 2 at rest."""
    form = skfem.BilinearForm(
        lambda u, p, v, q, _: ddot(grad(u), grad(v)) - div(u) * q - div(v) * p - 1e-8 * p * q
    )
    (velocity, _), x = basis.split_indices(), basis.zeros()
    points = basis.doflocs[:, velocity[::2]]
    radii = compute_radii(points)
    x[velocity] = (np.array([-points[1], points[0]]) * (radii < 1.5) / radii).T.ravel()
    fixed = np.intersect1d(basis.get_dofs().all(), velocity)
    return skfem.condense(form.assemble(basis), basis.zeros(), x, D=fixed)


def assemble_mixed_poisson(basis: skfem.CellBasis) -> tuple:
    """-Δu = 4 with u = 0 on the boundary, for the flux ∇u and for u."""
    form = skfem.BilinearForm(lambda s, u, t, v, _: dot(s, t) + div(s) * v + div(t) * u)
    return form.assemble(basis), skfem.LinearForm(lambda t, v, _: -4 * v).assemble(basis)


def assemble_clamped_plate(basis: skfem.CellBasis) -> tuple:
    A = skfem.BilinearForm(lambda u, v, _: ddot(dd(u), dd(v))).assemble(basis)
    b = skfem.LinearForm(lambda v, _: 64 * v).assemble(basis)
    return skfem.condense(A, b, D=basis.get_dofs())


def evaluate_couette(x: np.ndarray) -> np.ndarray:
    return np.array([-x[1], x[0]]) * (4 / compute_radii(x) ** 2 - 1) / 3


class ElementProblem(NamedTuple):
    """A problem for the h-refinement estimator. `exact` is the solution of its field `part`."""

    name: str
    system: SystemFunction
    element: skfem.Element
    exact: PointFunction
    part: int = 0
    add_shape: domains.ShapeBuilder = domains.add_disc
    sizes: tuple[float, float] = 0.3, 0.12


_TAYLOR_HOOD = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
ELEMENT_PROBLEMS = [
    ElementProblem(
        "Couette flow, Taylor-Hood",
        assemble_couette,
        _TAYLOR_HOOD,
        evaluate_couette,
        0,
        domains.add_ring,
        (0.45, 0.25),
    ),
    ElementProblem(
        "Disc, Crouzeix-Raviart", build_diffusion(4), skfem.ElementTriCR(), evaluate_paraboloid
    ),
    ElementProblem(
        "Disc, hierarchical", build_diffusion(4), skfem.ElementTriP(2), evaluate_paraboloid
    ),
    ElementProblem(
        "Disc, Raviart-Thomas",
        assemble_mixed_poisson,
        skfem.ElementTriRT1() * skfem.ElementTriP0(),
        evaluate_paraboloid,
        1,
    ),
    ElementProblem(
        "Disc, Raviart-Thomas 2",
        assemble_mixed_poisson,
        skfem.ElementTriRT2() * skfem.ElementDG(skfem.ElementTriP1()),
        evaluate_paraboloid,
        1,
    ),
    ElementProblem(
        "Clamped plate, Morley",
        assemble_clamped_plate,
        skfem.ElementTriMorley(),
        lambda x: evaluate_paraboloid(x) ** 2,
    ),
]
