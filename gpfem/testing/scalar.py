"""Problems with exact solutions.

"NIST n" is problem n of W. F. Mitchell, A Collection of 2D Elliptic Problems for Testing Adaptive
Algorithms (NISTIR 7668), with the parameters of the Hermes library's benchmarks.
"""

from dataclasses import replace

import numpy as np
import skfem
import sympy as s
from sympy import pi

from .domains import (
    create_anisotropic_square,
    create_centered_square,
    create_cube,
    create_curved_annulus,
    create_curved_quad_annulus,
    create_fichera,
    create_graded_square,
    create_hex_cube,
    create_line,
    create_lprism,
    create_lshape,
    create_periodic_square,
    create_perturbed_cube,
    create_quad_square,
    create_rectangle,
    create_slit_square,
    create_square,
    create_unstructured_square,
    perturb_vertices,
)
from .equations import Formula, PointFunction, ScalarProblem, lambdify_field, x, y, z


def convert_to_polar(p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.hypot(p[0], p[1]), np.arctan2(p[1] + 0.0, p[0]) % (2 * np.pi)


def build_corner_solution(exponent: float) -> PointFunction:
    return lambda p: convert_to_polar(p)[0] ** exponent * np.sin(exponent * convert_to_polar(p)[1])


def build_kellogg_problem(
    tau: float, ratio: float, sigma: float, **options: Formula
) -> ScalarProblem:
    """NIST 11: a checkerboard of two materials, with u ~ r^tau."""
    rho, half = np.pi / 4, np.pi / 2
    sizes = np.cos(tau * np.array([half - sigma, rho, sigma, half - rho]))
    phases = np.array([half - rho, np.pi - sigma, np.pi + rho, 3 * half + sigma])

    def evaluate_solution(p: np.ndarray) -> np.ndarray:
        r, theta = convert_to_polar(p)
        quadrant = np.minimum(theta // half, 3).astype(int)
        return r**tau * sizes[quadrant] * np.cos(tau * (theta - phases[quadrant]))

    k = s.Piecewise((ratio, x * y > 0), (1, True))
    return ScalarProblem(
        f"Kellogg {tau} (NIST 11)",
        evaluate_solution,
        create_centered_square,
        (16, 64),
        k=k,
        **options,
    )


def evaluate_motz(p: np.ndarray) -> np.ndarray:
    """The series that solves Motz's problem; it misses the data by 3e-3 in 500 at worst."""
    r, theta = np.hypot(p[0], p[1]), np.arctan2(abs(p[1]), p[0])
    terms = (
        401.1624537452, 87.6559201951, 17.2379150794, -8.0712152597, 1.4402727170, 0.3310548859,
        0.2754373445, -0.0869329945, 0.0336048784, 0.0153843745, 0.0073023017, -0.0031841139,
        0.0012206461, 0.0005309655, 0.0002715122, -0.0001200463, 0.0000505400, 0.000023167,
        0.000011535, -0.000005295,
    )  # fmt: skip
    return np.sum([d * r ** (k + 0.5) * np.cos((k + 0.5) * theta) for k, d in enumerate(terms)], 0)


def build_layered_data(inner: float, outer: float) -> dict:
    """Two materials that meet at x = 1/2, and a solution with continuous value and flux."""
    shape = s.sin(3 * (x - 0.5)) * s.cos(2 * y) * s.exp(z)
    k = s.Piecewise((inner, x < 0.5), (outer, True))
    return {"u": s.Piecewise((shape / inner, x < 0.5), (shape / outer, True)), "k": k}


def build_sector_problem(omega: float) -> ScalarProblem:
    """NIST 2: the square, less the angle from `omega` to 2π."""

    def create_mesh(n: int) -> skfem.Mesh:
        whole = skfem.MeshQuad.init_tensor(*[np.linspace(-1, 1, n + 1)] * 2).to_meshtri(style="x")
        return whole.remove_elements(lambda p: convert_to_polar(p)[1] > omega)

    return ScalarProblem(
        f"Corner {np.degrees(omega):.0f}° (NIST 2)",
        build_corner_solution(np.pi / omega),
        create_mesh,
        (8, 32),
    )


def evaluate_two_corners(p: np.ndarray) -> np.ndarray:
    """Harmonic in a square with two opposite corners cut out, and singular at both cuts."""
    return build_corner_solution(2 / 3)((p.T - [0.5, -0.5]).T) - 3 * build_corner_solution(2 / 3)(
        (-p.T - [0.5, -0.5]).T
    )


def create_notched_square(n: int) -> skfem.Mesh:
    return create_centered_square(n).remove_elements(
        lambda p: (abs(p) > 0.5).all(axis=0) & (p[0] * p[1] < 0)
    )


def build_nist12_data() -> dict:
    """NIST 12: a corner, a front, a peak and a layer."""
    smooth = build_wave_front(200, 0, -0.75, 0.75) + s.exp(-100 * (1 + y))
    smooth += s.exp(-1000 * ((x + 5**0.5 / 4) ** 2 + (y + 0.25) ** 2))
    f, part = -smooth.diff(x, 2) - smooth.diff(y, 2), lambdify_field(smooth)
    return {"u": lambda p: build_corner_solution(2 / 3)(p) + part(p), "f": f, "mesh": create_lshape}


def build_weak_singularity_data(exponent: float) -> dict:
    """A weak singularity, far from a peak that holds nearly all of the error's energy."""
    smooth = s.exp(-80 * ((x + 0.55) ** 2 + (y - 0.55) ** 2))
    f, part = -smooth.diff(x, 2) - smooth.diff(y, 2), lambdify_field(smooth)
    return {"u": lambda p: build_corner_solution(exponent)(p) / 100 + part(p), "f": f}


def is_on_notch(p: np.ndarray) -> np.ndarray:
    return (abs(p[0]) < 1e-9) & (p[1] < 0)


def build_point_load_data(*position: float) -> dict:
    """A unit point load in 2D, on top of a constant source."""

    def evaluate_solution(p: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return -np.log(np.hypot(*(p.T - position).T)) / (2 * np.pi) - p[0] ** 2 / 2

    return {"u": evaluate_solution, "f": 1, "points": ((position, 1),)}


def is_motz_neumann(p: np.ndarray) -> np.ndarray:
    return ~(is_right(p) | (p[1] == 0) & (p[0] < 0))


def is_off_axes(p: np.ndarray) -> np.ndarray:
    return p[0] * p[1] > 1e-9


def is_right(p: np.ndarray) -> np.ndarray:
    return np.isclose(p[0], 1)


def is_right_or_top(p: np.ndarray) -> np.ndarray:
    return np.isclose(p[0], 1) | np.isclose(p[1], 1)


def select_all(p: np.ndarray) -> np.ndarray:
    return np.ones(p.shape[1], bool)


def build_wave_front(alpha: float, xc: float, yc: float, r0: float) -> s.Expr:
    return s.atan(alpha * (s.sqrt((x - xc) ** 2 + (y - yc) ** 2) - r0))


SINE = s.sin(pi * x) * s.sin(pi * y)
SMOOTH_SOLUTION = s.exp(x - z / 2) * s.cos(2 * y + z) + s.sin(3 * x * y)
ROD_SOLUTION = s.exp(x) * s.sin(5 * x)
PLANE_WAVE = s.sin(12 * (0.8 * x + 0.6 * y)) + x * y
BOUNDARY_LAYER = (1 - s.exp(10 * (x - 1))) * (1 - s.exp(10 * (y - 1))) * s.cos(pi * (x + y))
PEAK = s.exp(-1000 * ((x - 0.5) ** 2 + (y - 0.5) ** 2))
REACTION_LAYER = (s.exp(-30 * x) + s.exp(-30 * y)) * -1 + 1
COMPLEX_WAVE = s.exp(10 * s.I * (0.8 * x + 0.6 * y))
PERIODIC_SOLUTION = s.sin(2 * pi * x + 1) * s.exp(y) + y**3
SHIFTED_RADIUS = 1 / (10 * pi) + s.sqrt(x**2 + y**2)
LINE_SINGULARITY = s.cos(pi * y / 2) + s.Piecewise(((x**2 + 1e-300) ** 1.005, x > 0), (0, True))
IMPEDANCE_DATA = {"c": -100, "natural": select_all, "h": -10 * s.I}

SCALAR_PROBLEMS = [
    ScalarProblem("Rod", ROD_SOLUTION, create_line, (12, 200)),
    ScalarProblem(
        "Rod, smooth k, Robin",
        ROD_SOLUTION,
        create_line,
        (16, 200),
        k=1 + x**2,
        natural=is_right,
        h=3,
    ),
    ScalarProblem("Rod, layers", mesh=create_line, sizes=(16, 200), **build_layered_data(1, 20)),
    ScalarProblem(
        "Rod, advection, reaction", ROD_SOLUTION, create_line, (16, 200), k=0.2, beta=(2,), c=1
    ),
    ScalarProblem("Sine", SINE, create_square, (8, 64)),
    ScalarProblem(
        "Sine, unstructured, enforce",
        SINE,
        create_unstructured_square,
        (8, 64),
        constrain=skfem.enforce,
    ),
    ScalarProblem("Graded", SMOOTH_SOLUTION, create_graded_square, (12, 64)),
    ScalarProblem("Stretched cells", SINE, create_anisotropic_square, (600, 2000)),
    ScalarProblem("Disc", SMOOTH_SOLUTION, lambda n: skfem.MeshTri.init_circle(n), (3, 5)),
    ScalarProblem(
        "Neumann", SMOOTH_SOLUTION, create_unstructured_square, (12, 64), natural=is_right_or_top
    ),
    ScalarProblem("Robin", SMOOTH_SOLUTION, create_square, (12, 64), natural=select_all, h=5),
    ScalarProblem(
        "Robin, smooth h",
        SMOOTH_SOLUTION,
        create_unstructured_square,
        (12, 64),
        natural=is_right,
        h=20 + 30 * y**2,
    ),
    ScalarProblem(
        "Smooth k", SINE, create_unstructured_square, (12, 64), k=s.exp(s.sin(3 * x) * s.cos(2 * y))
    ),
    ScalarProblem("Layers 1:100", mesh=create_square, sizes=(12, 64), **build_layered_data(1, 100)),
    ScalarProblem(
        "Anisotropic",
        SMOOTH_SOLUTION,
        create_unstructured_square,
        (12, 64),
        k=[[10, 2.5], [2.5, 1]],
    ),
    ScalarProblem("Orthotropic 1:1000", SINE, create_square, (12, 64), k=[[1, 0], [0, 0.001]]),
    ScalarProblem("Rotating flow", SINE, create_square, (16, 64), k=0.05, beta=(y - 0.5, 0.5 - x)),
    ScalarProblem("Reaction", SINE, create_unstructured_square, (12, 64), c=1e4),
    ScalarProblem("Reaction layer", REACTION_LAYER, create_square, (24, 96), c=900),
    ScalarProblem("Helmholtz, k = 12", PLANE_WAVE, create_square, (32, 96), c=-144),
    ScalarProblem(
        "Polynomial (NIST 1)", (16 * x * (1 - x) * y * (1 - y)) ** 10, create_square, (16, 64)
    ),
    ScalarProblem("L-shape (NIST 2)", build_corner_solution(2 / 3), create_lshape, (8, 64)),
    ScalarProblem("Slit (NIST 2)", build_corner_solution(1 / 2), create_slit_square, (8, 64)),
    ScalarProblem("Peak (NIST 4)", PEAK, create_unstructured_square, (48, 128)),
    ScalarProblem(
        "Boundary layer (NIST 6)",
        BOUNDARY_LAYER,
        create_centered_square,
        (24, 96),
        k=0.1,
        beta=(2, 1),
    ),
    ScalarProblem(
        "Wave front (NIST 9)", build_wave_front(20, -0.05, -0.05, 0.7), create_square, (24, 96)
    ),
    build_kellogg_problem(0.25, 25.27414236908818, -5.49778714378214),
    build_kellogg_problem(0.1, 161.4476387975881, -14.92256510455152),
    replace(
        build_kellogg_problem(
            0.1, 161.4476387975881, -14.92256510455152, natural=lambda p: p[2] % 1 == 0
        ),
        name="Kellogg 0.1, extruded",
        mesh=lambda n: skfem.MeshTet.init_tensor(*[np.linspace(-1, 1, n + 1)] * 2, [0, 0.5, 1]),
        sizes=(8,),
    ),
    ScalarProblem(
        "Motz",
        evaluate_motz,
        create_rectangle,
        (8, 48),
        natural=is_motz_neumann,
        dirichlet=lambda p: 500 * (p[0] > 0),
    ),
    ScalarProblem("Sine", SINE, create_square, (6, 32), 2),
    ScalarProblem(
        "Neumann and Robin",
        SMOOTH_SOLUTION,
        create_unstructured_square,
        (6, 32),
        2,
        natural=is_right_or_top,
        h=2,
    ),
    ScalarProblem("Smooth k", SMOOTH_SOLUTION, create_square, (6, 32), 2, k=2 + s.sin(2 * x + y)),
    ScalarProblem(
        "Layers 1:100", mesh=create_square, sizes=(8, 32), degree=2, **build_layered_data(100, 1)
    ),
    ScalarProblem("Helmholtz, k = 12", PLANE_WAVE, create_unstructured_square, (12, 48), 2, c=-144),
    ScalarProblem(
        "Boundary layer (NIST 6)",
        BOUNDARY_LAYER,
        create_centered_square,
        (16, 48),
        2,
        k=0.1,
        beta=(2, 1),
    ),
    ScalarProblem("L-shape (NIST 2)", build_corner_solution(2 / 3), create_lshape, (8, 32), 2),
    ScalarProblem("Sine", SINE * s.sin(pi * z), create_cube, (6, 16)),
    ScalarProblem(
        "Robin",
        SMOOTH_SOLUTION,
        lambda n: perturb_vertices(create_cube(n), 0.2 / n),
        (6, 16),
        natural=is_right_or_top,
        h=4,
    ),
    ScalarProblem("Layers 1:20", mesh=create_cube, sizes=(6, 16), **build_layered_data(1, 20)),
    ScalarProblem(
        "Smooth k, advection",
        SMOOTH_SOLUTION,
        create_cube,
        (8, 16),
        k=1 + x * y + z**2,
        beta=(3, 1, -2),
    ),
    ScalarProblem("Re-entrant edge", build_corner_solution(2 / 3), create_lprism, (8, 16)),
    ScalarProblem("Fichera", (x**2 + y**2 + z**2) ** 0.25, create_fichera, (8, 16)),
    build_sector_problem(5 * np.pi / 4),
    build_sector_problem(7 * np.pi / 4),
    ScalarProblem("Well (NIST 9)", build_wave_front(50, 0.5, 0.5, 0.25), create_square, (96, 160)),
    ScalarProblem("Interior line (NIST 10)", LINE_SINGULARITY, create_centered_square, (16, 64)),
    ScalarProblem("Two corners", evaluate_two_corners, create_notched_square, (16, 64)),
    ScalarProblem(
        "Faint corner",
        mesh=create_lshape,
        sizes=(48, 96),
        natural=is_on_notch,
        **build_weak_singularity_data(1 / 3),
    ),
    ScalarProblem(
        "Faint slit",
        mesh=create_slit_square,
        sizes=(48,),
        degree=2,
        **build_weak_singularity_data(1 / 2),
    ),
    ScalarProblem(
        "Point load at a vertex",
        mesh=create_unstructured_square,
        sizes=(12, 48),
        **build_point_load_data(0.5, 0.5),
    ),
    ScalarProblem(
        "Point load in a cell",
        mesh=create_square,
        sizes=(12, 48),
        **build_point_load_data(0.43, 0.61),
    ),
    ScalarProblem(
        "Penalize",
        SMOOTH_SOLUTION,
        create_unstructured_square,
        (12, 64),
        natural=is_right,
        constrain=skfem.penalize,
    ),
    ScalarProblem("Periodic", PERIODIC_SOLUTION, create_periodic_square, (12, 48), c=1),
    ScalarProblem(
        "Impedance", COMPLEX_WAVE, create_unstructured_square, (32, 64), **IMPEDANCE_DATA
    ),
    ScalarProblem("Absorbing medium", COMPLEX_WAVE + x, create_square, (24, 64), c=-100 - 30 * s.I),
    ScalarProblem(
        "Rod, quadratic", ROD_SOLUTION, create_line, (8, 64), 2, k=1 + x, natural=is_right, h=3
    ),
    ScalarProblem(
        "Rod, quadratic, layers",
        mesh=create_line,
        sizes=(8, 64),
        degree=2,
        **build_layered_data(1, 20),
    ),
    ScalarProblem("Strong reaction", SINE, create_unstructured_square, (8, 32), 2, c=1e4),
    ScalarProblem(
        "Disc, Neumann",
        SMOOTH_SOLUTION,
        skfem.MeshTri.init_circle,
        (2, 4),
        2,
        c=1,
        natural=select_all,
    ),
    ScalarProblem("Impedance", COMPLEX_WAVE, create_square, (12, 32), 2, **IMPEDANCE_DATA),
    ScalarProblem("Periodic", PERIODIC_SOLUTION, create_periodic_square, (8, 24), 2),
    ScalarProblem("Curved disc", SMOOTH_SOLUTION, skfem.MeshTri2.init_circle, (2, 4), 2),
    ScalarProblem(
        "Curved ring, Robin",
        SMOOTH_SOLUTION,
        create_curved_annulus,
        (12, 32),
        2,
        natural=is_off_axes,
        h=2,
    ),
    ScalarProblem(
        "Cubic",
        SMOOTH_SOLUTION,
        create_unstructured_square,
        (6, 16),
        3,
        natural=is_right_or_top,
        h=2,
    ),
    ScalarProblem("Cubic, L-shape", build_corner_solution(2 / 3), create_lshape, (4, 16), 3),
    ScalarProblem(
        "Quartic", SMOOTH_SOLUTION, create_unstructured_square, (4, 12), 4, natural=is_right
    ),
    ScalarProblem("Quartic, Helmholtz", PLANE_WAVE, create_square, (8, 16), 4, c=-144),
    ScalarProblem(
        "Quadrilaterals",
        SMOOTH_SOLUTION,
        create_quad_square,
        (12, 48),
        natural=is_right_or_top,
        h=2,
    ),
    ScalarProblem(
        "Quadrilaterals, layers",
        mesh=create_quad_square,
        sizes=(12, 48),
        **build_layered_data(1, 100),
    ),
    ScalarProblem(
        "Quadrilaterals, L-shape",
        build_corner_solution(2 / 3),
        lambda n: create_quad_square(n, -1.0).remove_elements(lambda p: (p[0] > 0) & (p[1] < 0)),
        (8, 32),
    ),
    ScalarProblem(
        "Quadrilaterals, smooth k",
        SMOOTH_SOLUTION,
        create_quad_square,
        (6, 24),
        2,
        k=1 + x * y,
        natural=is_right,
    ),
    ScalarProblem(
        "Curved ring", SMOOTH_SOLUTION, create_curved_quad_annulus, (8, 24), 2, natural=is_off_axes
    ),
    ScalarProblem(
        "Tetrahedra, Robin",
        SMOOTH_SOLUTION,
        create_perturbed_cube,
        (4, 8),
        2,
        natural=is_right_or_top,
        h=4,
    ),
    ScalarProblem(
        "Tetrahedra, layers", mesh=create_cube, sizes=(4, 8), degree=2, **build_layered_data(1, 20)
    ),
    ScalarProblem("Curved ball", SMOOTH_SOLUTION, skfem.MeshTet2.init_ball, (2, 3), 2),
    ScalarProblem(
        "Hexahedra", SMOOTH_SOLUTION, create_hex_cube, (6, 10), natural=is_right_or_top, h=4
    ),
    ScalarProblem(
        "Hexahedra, reaction", SMOOTH_SOLUTION, create_hex_cube, (3, 4), 2, c=3, natural=is_right
    ),
]

# Meshes that do not resolve the solution, or a source that no quadrature integrates.
COARSE_PROBLEMS = [
    replace(problem, coarse=True)
    for problem in [
        ScalarProblem("Peak (NIST 4)", PEAK, create_unstructured_square, (6, 12, 24)),
        ScalarProblem(
            "Boundary layer (NIST 6)",
            BOUNDARY_LAYER,
            create_centered_square,
            (6, 12),
            k=0.1,
            beta=(2, 1),
        ),
        ScalarProblem("Boundary line (NIST 7)", x**0.6, create_square, (8, 32)),
        ScalarProblem(
            "Oscillatory (NIST 8)",
            s.sin(1 / SHIFTED_RADIUS),
            create_square,
            (16, 64),
            c=-(SHIFTED_RADIUS**-4),
        ),
        ScalarProblem(
            "Wave front (NIST 9)", build_wave_front(20, -0.05, -0.05, 0.7), create_square, (6, 12)
        ),
        ScalarProblem(
            "Well (NIST 9)", build_wave_front(50, 0.5, 0.5, 0.25), create_square, (8, 16, 32, 48)
        ),
        ScalarProblem(
            "Steep front (NIST 9)",
            build_wave_front(1000, -0.05, -0.05, 0.7),
            create_square,
            (16, 64),
        ),
        ScalarProblem(
            "Asymmetric front (NIST 9)",
            build_wave_front(1000, 1.5, 0.25, 0.92),
            create_square,
            (16, 64),
        ),
        ScalarProblem("Multiple difficulties (NIST 12)", sizes=(16, 64), **build_nist12_data()),
        ScalarProblem("Reaction layer", REACTION_LAYER, create_square, (6, 12), c=900),
        ScalarProblem("Helmholtz, k = 12", PLANE_WAVE, create_square, (6, 12), c=-144),
        ScalarProblem("Sine", SINE, create_square, (3, 4)),
        ScalarProblem("Ball", SMOOTH_SOLUTION, skfem.MeshTet.init_ball, (1, 2)),
    ]
]
