"""Elastic problems with exact solutions, and the NAFEMS elliptic membrane."""

from functools import partial

import numpy as np
import skfem
import sympy as s
from skfem.helpers import div, sym_grad

import gpfem

from .domains import (
    create_cube,
    create_curved_annulus,
    create_hex_cube,
    create_perturbed_cube,
    create_quad_square,
    create_slit_square,
    create_square,
    create_unstructured_square,
    map_to_annulus,
)
from .equations import (
    ElasticProblem,
    create_lagrange_element,
    elasticity_form,
    force_form,
    get_normal_dofs,
    x,
    y,
    z,
)
from .scalar import is_right, is_right_or_top, select_all

r = s.sqrt(x**2 + y**2)


def build_kirsch_displacement(kappa: float = 1.8, a: float = 0.5) -> list[s.Expr]:
    """A plate with a hole of radius a, pulled along x; kappa = 3 - 4 nu."""
    q, cos, sin = a / r, x / r, y / r
    cos3, sin3 = 4 * cos**3 - 3 * cos, 3 * sin - 4 * sin**3
    return [
        (kappa + 1) * cos / q + 2 * q * ((1 + kappa) * cos + cos3) - 2 * q**3 * cos3,
        (kappa - 3) * sin / q + 2 * q * ((1 - kappa) * sin + sin3) - 2 * q**3 * sin3,
    ]


def build_crack_problem(mode: int, power: float, Q: float, kappa: float = 1.8) -> ElasticProblem:
    """NIST 3, with different Dirichlet data on the two lips of the slit."""
    theta = s.pi + s.atan2(-y - 1e-13 * x, -x)  # it jumps between the lips
    low, high = kappa - Q * (power + 1), kappa + Q * (power + 1)
    cos, sin = ([f(n * theta) for n in (power, power - 2)] for f in (s.cos, s.sin))
    if mode == 1:
        u = [low * cos[0] - power * cos[1], high * sin[0] + power * sin[1]]
    else:
        u = [low * sin[0] - power * sin[1], -high * cos[0] - power * cos[1]]
    return ElasticProblem(
        f"Slit, mode {mode} (NIST 3)",
        [r**power * c for c in u],
        partial(create_slit_square, gap=2e-13),
        (8, 32),
        f=[0, 0],
    )


def build_bimaterial_data(shape: list[s.Expr], soft: float, stiff: float) -> dict:
    """Two materials that meet at x = 1/2, where `shape` vanishes: the traction is continuous."""
    k = s.Piecewise((soft, x < 0.5), (stiff, True))
    return {"u": [s.Piecewise((c / soft, x < 0.5), (c / stiff, True)) for c in shape], "k": k}


DISPLACEMENT_2D = [s.sin(2 * x + y) + x * y, s.exp(x - y) * s.cos(2 * y)]
DISPLACEMENT_3D = [s.sin(2 * x + y - z), s.exp(x - y) * s.cos(2 * z), s.cos(x * y + 2 * z)]
STREAM_FUNCTION = (s.sin(s.pi * x) * s.sin(s.pi * y)) ** 2
SOLENOIDAL_DISPLACEMENT = [STREAM_FUNCTION.diff(y), -STREAM_FUNCTION.diff(x)]
INTERFACE_DISPLACEMENT = [s.sin(3 * (x - 0.5)) * s.cos(2 * y), (x - 0.5) * s.exp(x + y)]
KIRSCH_DATA: dict = {
    "u": build_kirsch_displacement(),
    "natural": select_all,
    "rollers": (0, 1),
    "f": [0, 0],
}

ELASTIC_PROBLEMS = [
    ElasticProblem(
        "Elastic, clamped",
        DISPLACEMENT_2D,
        create_unstructured_square,
        (12, 48),
        constrain=skfem.enforce,
    ),
    ElasticProblem(
        "Elastic, tractions",
        DISPLACEMENT_2D,
        create_unstructured_square,
        (12, 48),
        k=210e9,
        natural=is_right_or_top,
    ),
    ElasticProblem(
        "Elastic, tractions", DISPLACEMENT_2D, create_square, (6, 24), 2, natural=is_right_or_top
    ),
    ElasticProblem(
        "Elastic, penalize",
        DISPLACEMENT_2D,
        create_quad_square,
        (12, 32),
        natural=is_right,
        constrain=skfem.penalize,
    ),
    ElasticProblem(
        "Elastic, smooth modulus",
        DISPLACEMENT_2D,
        create_quad_square,
        (6, 16),
        2,
        k=1 + x * y,
        natural=is_right,
    ),
    ElasticProblem(
        "Elastic, two materials",
        mesh=create_square,
        sizes=(12, 48),
        **build_bimaterial_data(INTERFACE_DISPLACEMENT, 1, 30),
    ),
    ElasticProblem("Elastic, locking", SOLENOIDAL_DISPLACEMENT, create_square, (16, 48), nu=0.499),
    ElasticProblem(
        "Elastic, locking",
        SOLENOIDAL_DISPLACEMENT,
        create_unstructured_square,
        (8, 24),
        2,
        nu=0.499,
    ),
    ElasticProblem(
        "Kirsch plate",
        mesh=lambda n: map_to_annulus(create_unstructured_square(n)),
        sizes=(12, 48),
        **KIRSCH_DATA,
    ),
    ElasticProblem(
        "Kirsch plate, curved", mesh=create_curved_annulus, sizes=(8, 24), degree=2, **KIRSCH_DATA
    ),
    build_crack_problem(1, 0.5444837367825, 0.5430755788367),
    build_crack_problem(2, 0.9085291898461, -0.2189232362488),
    ElasticProblem(
        "Elastic solid", DISPLACEMENT_3D, create_perturbed_cube, (6, 10), natural=is_right_or_top
    ),
    ElasticProblem("Elastic solid", DISPLACEMENT_3D, create_cube, (3, 5), 2, natural=is_right),
    ElasticProblem("Elastic solid", DISPLACEMENT_3D, create_hex_cube, (4, 6), natural=is_right),
]

LE1_STRESS = 92.7  # MPa; the published stress
LE1_ROUNDING = 0.05  # MPa; half a unit in the last published digit


def compute_le1_stress(n: int, degree: int, form: str) -> tuple[float, float]:
    """NAFEMS LE1: the mean and std of the stress at the inner end of the long axis, in MPa."""
    E, nu = 210e3, 0.3
    lam, mu = E * nu / (1 - nu**2), E / (2 * (1 + nu))  # plane stress
    mesh = create_square(n).with_boundaries({"outer": is_right})
    names = mesh.boundaries
    mesh = skfem.MeshTri2.from_mesh(mesh) if degree == 2 else mesh
    mesh = map_to_annulus(mesh, (2, 1), (3.25, 2.75)).with_boundaries(names)

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        outer = basis.boundary("outer")
        A, b = (
            elasticity_form.assemble(basis, lam=lam, mu=mu),
            force_form.assemble(outer, f=10 * outer.normals),
        )
        return skfem.condense(
            A, b, D=np.concatenate([get_normal_dofs(basis, 0), get_normal_dofs(basis, 1)])
        )

    basis = skfem.Basis(mesh, skfem.ElementVector(create_lagrange_element(mesh, degree)))
    u = gpfem.solve(
        *([assemble_system] if form == "function" else assemble_system(basis)), basis=basis
    )
    stress = u.posterior.derived(lambda u, _: 2 * mu * sym_grad(u)[1, 1] + lam * div(u))
    point = np.array([[2.0], [0.0]])
    return stress.mean(point).item(), stress.std(point).item()
