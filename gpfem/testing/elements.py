"""Problems with exact solutions for mixed, non-conforming and stabilized methods."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.sparse as sp
import skfem
import sympy as s
from scipy.spatial import Delaunay
from skfem import Basis, BilinearForm, InteriorFacetBasis, LinearForm, asm, condense
from skfem.assembly.form.form import FormExtraParams
from skfem.helpers import curl, dd, ddot, div, dot, grad, inner, jump

from .domains import create_centered_square, create_line, create_lshape
from .equations import AXES, PointFunction, lambdify_field, x, y, z
from .scalar import SCALAR_PROBLEMS

pi = s.pi

type Definition = tuple[Callable, list[PointFunction]]  # system function, exact fields


@dataclass(frozen=True)
class ElementCase:
    """`define()` returns the system function, and the exact solution of each field."""

    name: str
    define: Callable
    mesh: Callable
    element: Callable
    sizes: tuple

    def create_basis(self, size: int) -> skfem.CellBasis | tuple:
        mesh, element = self.mesh(size), self.element()
        if isinstance(element, tuple):
            return tuple(Basis(mesh, e, intorder=4) for e in element)
        return Basis(mesh, element, intorder=min(max(2 * element.maxdeg, 2), 8))


def build_grid_factory(kind: type[skfem.Mesh]) -> Callable:
    return lambda n: kind.init_tensor(*[np.linspace(0, 1, n + 1)] * kind.elem.refdom.dim())


create_tri_grid, create_quad_grid, create_tet_grid, create_hex_grid = map(
    build_grid_factory, (skfem.MeshTri, skfem.MeshQuad, skfem.MeshTet, skfem.MeshHex)
)


def create_delaunay_grid(n: int) -> skfem.Mesh:
    p = create_tri_grid(n).p.copy()
    p += (p * (1 - p) > 0) * np.random.default_rng(0).uniform(-0.3, 0.3, p.shape) / n
    return skfem.MeshTri(np.ascontiguousarray(p), np.ascontiguousarray(Delaunay(p.T).simplices.T))


def create_skewed_grid(n: int) -> skfem.Mesh:
    return create_quad_grid(n).morphed(
        lambda p: p[0] * (1 + 0.3 * p[1]), lambda p: p[1] * (1 + 0.2 * p[0])
    )


def create_quad_lshape(n: int) -> skfem.Mesh:
    """The L-shape in quadrilaterals."""
    mesh = skfem.MeshQuad.init_tensor(*[np.linspace(-1, 1, n + 1)] * 2)
    return mesh.remove_elements(lambda p: (p[0] > 0) & (p[1] < 0))


def create_torus(n: int) -> skfem.Mesh:
    return skfem.MeshTri1DG.init_tensor(*[np.linspace(0, 1, n + 1)] * 2, periodic=[0, 1])


def apply_laplacian(u: s.Expr) -> s.Expr:
    return sum(u.diff(a, 2) for a in AXES)


def lambdify_poisson_data(u: s.Expr) -> tuple[PointFunction, PointFunction]:
    """The solution and -Δu, as functions; a `u` that is a function already is harmonic."""
    return lambdify_field(u), lambdify_field(
        -apply_laplacian(u) if isinstance(u, s.Basic) else s.S.Zero
    )


def build_load_form(f: PointFunction) -> LinearForm:
    return LinearForm(lambda v, w: inner(f(w.x), v))


stiffness_form = BilinearForm(lambda u, v, _: inner(grad(u), grad(v)))
mass_form = BilinearForm(lambda u, v, _: inner(u, v))

SINE = s.sin(pi * x) * s.sin(pi * y)
WAVE, WAVE3 = s.exp(x) * s.sin(3 * y + x), s.exp(x) * s.sin(3 * y + x + 2 * z)
PEAK = s.exp(-300 * ((x - 0.52) ** 2 + (y - 0.47) ** 2))


def compute_polar_angle(p: np.ndarray) -> np.ndarray:
    """The polar angle, cut outside the L-shape."""
    return (np.arctan2(p[1], p[0]) + 0.5) % (2 * np.pi) - 0.5


def evaluate_corner(p: np.ndarray) -> np.ndarray:
    return np.hypot(*p) ** (2 / 3) * np.sin(2 / 3 * compute_polar_angle(p))


def evaluate_corner_flux(p: np.ndarray) -> np.ndarray:
    angle = compute_polar_angle(p)
    return 2 / 3 * np.hypot(*p) ** (-1 / 3) * np.array([-np.sin(angle / 3), np.cos(angle / 3)])


def define_poisson(u: s.Expr, constrain: Callable = condense) -> Definition:
    """With Dirichlet data at the DOFs that are values."""
    exact, f = lambdify_poisson_data(u)

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        D, g = basis.get_dofs().all("u"), basis.zeros()
        g[D] = np.nan_to_num(exact(basis.doflocs[:, D]))
        return constrain(
            stiffness_form.assemble(basis), build_load_form(f).assemble(basis), x=g, D=D
        )

    return assemble_system, [exact]


def define_neumann(u: s.Expr, dim: int = 2) -> Definition:
    """-Δu + u = f with the flux given, which constrains no DOF."""
    exact, f, flux = (
        lambdify_field(u),
        lambdify_field(u - apply_laplacian(u)),
        lambdify_field([u.diff(a) for a in AXES[:dim]]),
    )

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        b = build_load_form(f).assemble(basis)
        if len(basis.mesh.boundary_facets()):
            b += LinearForm(lambda v, w: dot(flux(w.x), w.n) * v).assemble(basis.boundary())
        return stiffness_form.assemble(basis) + mass_form.assemble(basis), b

    return assemble_system, [exact]


def define_nitsche(
    u: s.Expr, penalty: float = 20.0, consistent: bool = True, jumps: bool = False
) -> Definition:
    """Weak Dirichlet data; with `jumps`, the symmetric interior-penalty method."""
    exact, f = lambdify_poisson_data(u)

    def compute_flux(u: skfem.DiscreteField, w: FormExtraParams) -> np.ndarray:
        return consistent * dot(grad(u), w.n)

    @BilinearForm
    def boundary_form(
        u: skfem.DiscreteField, v: skfem.DiscreteField, w: FormExtraParams
    ) -> np.ndarray:
        return penalty / w.h * u * v - compute_flux(u, w) * v - compute_flux(v, w) * u

    @BilinearForm
    def interior_form(
        u: skfem.DiscreteField, v: skfem.DiscreteField, w: FormExtraParams
    ) -> np.ndarray:
        ju, jv = jump(w, u, v)
        return penalty / w.h * ju * jv - (compute_flux(u, w) * jv + compute_flux(v, w) * ju) / 2

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        side = basis.boundary()
        A = stiffness_form.assemble(basis) + boundary_form.assemble(side)
        g = LinearForm(lambda v, w: exact(w.x) * (penalty / w.h * v - compute_flux(v, w))).assemble(
            side
        )
        if jumps:
            sides = [InteriorFacetBasis(basis.mesh, basis.elem, side=i) for i in (0, 1)]
            A += asm(interior_form, sides, sides)
        return A, build_load_form(f).assemble(basis) + g

    return assemble_system, [exact]


def define_stabilized(u: s.Expr, eps: float, streamline: bool = True) -> Definition:
    """-ε Δu + (2, 1)·∇u = f, by SUPG or by artificial diffusion."""
    exact, f = (
        lambdify_field(u),
        lambdify_field(-eps * apply_laplacian(u) + 2 * u.diff(x) + u.diff(y)),
    )

    def apply_advection(u: skfem.DiscreteField) -> np.ndarray:
        return 2 * grad(u)[0] + grad(u)[1]

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        h = basis.mesh.param()  # not w.h: the user's own arithmetic must be noticed too

        def build_test_function(v: skfem.DiscreteField, w: FormExtraParams) -> np.ndarray:
            peclet = 5**0.5 * w.h / (2 * eps)
            return v + streamline * w.h / 20**0.5 * (
                1 / np.tanh(peclet) - 1 / peclet
            ) * apply_advection(v)

        A = (eps + (0 if streamline else h / 2)) * stiffness_form.assemble(basis)
        A += BilinearForm(lambda u, v, w: apply_advection(u) * build_test_function(v, w)).assemble(
            basis
        )
        b = LinearForm(lambda v, w: f(w.x) * build_test_function(v, w)).assemble(basis)
        return condense(A, b, x=exact(basis.doflocs), D=basis.get_dofs())

    return assemble_system, [exact]


def build_boundary_layer(eps: float) -> s.Expr:
    steep = round(1 / eps)
    return x * y * (1 - s.exp(steep * (x - 1))) * (1 - s.exp(steep * (y - 1)))


def define_stokes(dim: int = 2, pressure: str = "mean") -> Definition:
    """The pressure is fixed by a tiny mass term, with a zero mean; or at the origin."""
    stream = s.sin(pi * x) ** 2 * s.sin(pi * y) ** 2 * (s.sin(pi * z) if dim == 3 else 1) / pi
    u = [stream.diff(y), -stream.diff(x), s.S.Zero][:dim]
    p = 5 * s.cos(pi * x) * s.exp(y) if pressure == "mean" else 5 * s.sin(2 * x + y)
    f = lambdify_field([p.diff(a) - apply_laplacian(c) for a, c in zip(AXES, u, strict=False)])
    eps, exact = 1e-8 * (pressure == "mean"), lambdify_field(p)

    @BilinearForm
    def stokes_form(
        u: skfem.DiscreteField,
        p: skfem.DiscreteField,
        v: skfem.DiscreteField,
        q: skfem.DiscreteField,
        _: FormExtraParams,
    ) -> np.ndarray:
        return ddot(grad(u), grad(v)) - div(u) * q - div(v) * p - eps * p * q

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        if isinstance(basis, tuple):
            U, P = basis
            B = BilinearForm(lambda u, q, _: -div(u) * q).assemble(U, P)
            A = sp.bmat(
                [[stiffness_form.assemble(U), B.T], [B, -eps * mass_form.assemble(P)]], "csr"
            )
            b, D = (
                np.append(
                    build_load_form(f).assemble(U), -eps * build_load_form(exact).assemble(P)
                ),
                U.get_dofs().all(),
            )
            return condense(A, b, D=D if eps else np.append(D, U.N))
        b = LinearForm(lambda v, q, w: dot(f(w.x), v) - eps * exact(w.x) * q).assemble(basis)
        velocity, pressures = basis.split_indices()
        D = np.intersect1d(basis.get_dofs().all(), velocity)
        return condense(stokes_form.assemble(basis), b, D=D if eps else np.append(D, pressures[0]))

    return assemble_system, [lambdify_field(u), exact]


def define_mixed_poisson(u: s.Expr, dim: int = 2, flux: PointFunction | None = None) -> Definition:
    """σ = ∇u and -div σ = f."""
    exact, f = lambdify_poisson_data(u)

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        A = BilinearForm(lambda s, u, t, v, _: dot(s, t) + div(s) * v + div(t) * u).assemble(basis)
        b = LinearForm(lambda t, v, w: -f(w.x) * v).assemble(basis)
        return A, b + LinearForm(lambda t, v, w: exact(w.x) * dot(t, w.n)).assemble(
            basis.boundary()
        )

    return assemble_system, [flux or lambdify_field([u.diff(a) for a in AXES[:dim]]), exact]


def define_maxwell(dim: int = 2, c: complex = 1.0) -> Definition:
    """curl curl E + c E = f, in a perfect conductor."""
    sines = [s.sin(pi * a) for a in AXES[:dim]]
    E = [s.exp(a) * s.prod(sines) / own for a, own in zip(AXES, sines, strict=False)]
    divergence: s.Expr = sum(e.diff(a) for e, a in zip(E, AXES, strict=False))
    f = lambdify_field(
        [divergence.diff(a) - apply_laplacian(e) + c * e for e, a in zip(E, AXES, strict=False)]
    )
    dtype = np.result_type(c)

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        A = BilinearForm(lambda u, v, _: inner(curl(u), curl(v))).assemble(basis)
        b = LinearForm(lambda v, w: dot(f(w.x), v), dtype=dtype).assemble(basis)
        return condense(A + c * mass_form.assemble(basis), b, D=basis.get_dofs())

    return assemble_system, [lambdify_field(E)]


def define_kellogg(exponent: float) -> Definition:
    """Kellogg's problem, with Dirichlet data at the DOFs."""
    problem = next(p for p in SCALAR_PROBLEMS if p.name.startswith(f"Kellogg {exponent} "))
    k = lambdify_field(problem.k)

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        A = BilinearForm(lambda u, v, w: k(w.x) * dot(grad(u), grad(v))).assemble(basis)
        D, g = basis.get_dofs().all(), basis.zeros()
        g[D] = problem.exact(basis.doflocs[:, D])
        return condense(A, basis.zeros(), x=g, D=D)

    return assemble_system, [problem.exact]


def define_plate(u: s.Expr, fixed: Callable) -> Definition:
    """Δ²u = f, with zero data for the DOFs that `fixed(basis)` returns."""
    f = lambdify_field(apply_laplacian(apply_laplacian(u)))

    def assemble_system(basis: skfem.CellBasis) -> tuple:
        A = BilinearForm(lambda u, v, _: ddot(dd(u), dd(v))).assemble(basis)
        return condense(A, build_load_form(f).assemble(basis), D=fixed(basis))

    return assemble_system, [lambdify_field(u)]


def get_clamped_dofs(basis: skfem.CellBasis) -> np.ndarray:
    """All but the curvature across each side."""
    sides = [basis.get_dofs(lambda p, i=i: p[i] * (1 - p[i]) == 0) for i in (0, -1)]
    return np.union1d(sides[0].drop("u_xx").all(), sides[1].drop("u_yy").all())


def get_supported_dofs(basis: skfem.CellBasis) -> np.ndarray:
    return basis.get_dofs().all("u")


def build_case(
    name: str,
    mesh: Callable,
    element: str,
    sizes: tuple[int, ...],
    define: Callable,
    *args: object,
    **options: object,
) -> ElementCase:
    def create_element() -> skfem.Element | tuple:
        return eval(element, {n[7:]: e for n, e in vars(skfem).items() if n.startswith("Element")})

    return ElementCase(
        f"{name}, {element}", cache(lambda: define(*args, **options)), mesh, create_element, sizes
    )


ELEMENT_CASES = [
    build_case("Stokes", create_tri_grid, "Vector(TriP2()) * TriP1()", (6, 20), define_stokes),
    build_case(
        "Stokes, pinned",
        create_delaunay_grid,
        "Vector(TriP2()), TriP1()",
        (6, 14, 20),
        define_stokes,
        pressure="pinned",
    ),
    build_case(
        "Stokes", create_delaunay_grid, "Vector(TriMini()) * TriP1()", (8, 24), define_stokes
    ),
    build_case(
        "Stokes, pinned",
        create_delaunay_grid,
        "Vector(TriMini()), TriP1()",
        (15, 24),
        define_stokes,
        pressure="pinned",
    ),
    build_case("Stokes", create_tri_grid, "Vector(TriCR()), TriP0()", (8, 24), define_stokes),
    build_case("Stokes", create_quad_grid, "Vector(Quad2()), Quad1()", (6, 16), define_stokes),
    build_case("Stokes", create_tet_grid, "Vector(TetP2()), TetP1()", (3, 4), define_stokes, 3),
    build_case(
        "mixed Poisson",
        create_delaunay_grid,
        "TriRT1() * TriP0()",
        (6, 32),
        define_mixed_poisson,
        WAVE,
    ),
    build_case(
        "mixed Poisson", create_tri_grid, "TriBDM1() * TriP0()", (6, 24), define_mixed_poisson, WAVE
    ),
    build_case(
        "mixed Poisson",
        create_tri_grid,
        "TriRT2() * DG(TriP1())",
        (4, 16),
        define_mixed_poisson,
        WAVE,
    ),
    build_case(
        "mixed Poisson",
        create_skewed_grid,
        "QuadRT1() * Quad0()",
        (6, 32),
        define_mixed_poisson,
        WAVE,
    ),
    build_case(
        "mixed Poisson",
        create_tet_grid,
        "TetRT1() * TetP0()",
        (3, 5),
        define_mixed_poisson,
        WAVE3,
        3,
    ),
    build_case(
        "mixed L-shape",
        create_lshape,
        "TriRT1() * TriP0()",
        (8, 32),
        define_mixed_poisson,
        evaluate_corner,
        flux=evaluate_corner_flux,
    ),
    build_case(
        "mixed L-shape",
        create_quad_lshape,
        "QuadRT1() * Quad0()",
        (8, 32),
        define_mixed_poisson,
        evaluate_corner,
        flux=evaluate_corner_flux,
    ),
    build_case(
        "interior penalty",
        create_delaunay_grid,
        "DG(TriP1())",
        (6, 24),
        define_nitsche,
        WAVE,
        jumps=True,
    ),
    build_case(
        "interior penalty",
        create_tri_grid,
        "DG(TriP2())",
        (4, 16),
        define_nitsche,
        SINE,
        40,
        jumps=True,
    ),
    build_case(
        "interior penalty",
        create_quad_grid,
        "DG(Quad1())",
        (6, 24),
        define_nitsche,
        WAVE,
        jumps=True,
    ),
    build_case(
        "interior penalty, peak",
        create_tri_grid,
        "DG(TriP1())",
        (8, 32),
        define_nitsche,
        PEAK,
        jumps=True,
    ),
    build_case(
        "interior penalty, L-shape",
        create_lshape,
        "DG(TriP1())",
        (8, 32),
        define_nitsche,
        evaluate_corner,
        jumps=True,
    ),
    build_case("Maxwell", create_delaunay_grid, "TriN1()", (6, 32), define_maxwell),
    build_case(
        "Maxwell, lossy waves", create_tri_grid, "TriN2()", (4, 16), define_maxwell, c=-30 + 2j
    ),
    build_case("Maxwell", create_quad_grid, "QuadN1()", (6, 32), define_maxwell),
    build_case("Maxwell", create_tet_grid, "TetN1()", (3, 6), define_maxwell, 3),
    build_case(
        "clamped plate",
        create_delaunay_grid,
        "TriMorley()",
        (8, 24),
        define_plate,
        SINE**2,
        get_clamped_dofs,
    ),
    build_case(
        "supported plate",
        create_tri_grid,
        "TriMorley()",
        (6, 24),
        define_plate,
        SINE,
        get_supported_dofs,
    ),
    build_case(
        "clamped plate",
        create_tri_grid,
        "TriArgyris()",
        (3, 6),
        define_plate,
        SINE**2,
        get_clamped_dofs,
    ),
    build_case(
        "clamped plate",
        create_quad_grid,
        "QuadBFS()",
        (4, 12),
        define_plate,
        SINE**2,
        get_clamped_dofs,
    ),
    build_case(
        "beam",
        create_line,
        "LineHermite()",
        (4, 16),
        define_plate,
        s.sin(pi * x),
        get_supported_dofs,
    ),
    build_case("Poisson", create_delaunay_grid, "TriCR()", (6, 32), define_poisson, WAVE),
    build_case("Poisson", create_tet_grid, "TetCR()", (3, 6), define_poisson, WAVE3),
    build_case("L-shape", create_lshape, "TriCR()", (8, 32), define_poisson, evaluate_corner),
    build_case("Kellogg 0.25", create_centered_square, "TriCR()", (8, 32), define_kellogg, 0.25),
    build_case("Kellogg 0.1", create_centered_square, "TriCR()", (8, 32), define_kellogg, 0.1),
    build_case("Kellogg 0.1", create_centered_square, "TriMini()", (8, 32), define_kellogg, 0.1),
    build_case(
        "penalize", create_tri_grid, "TriCR()", (6, 32), define_poisson, WAVE, skfem.penalize
    ),
    build_case(
        "enforce", create_quad_grid, "QuadS2()", (4, 24), define_poisson, WAVE, skfem.enforce
    ),
    build_case("Poisson", create_hex_grid, "HexS2()", (2, 4), define_poisson, WAVE3),
    build_case("Neumann", create_tri_grid, "TriP(3)", (3, 8), define_neumann, WAVE),
    build_case("Neumann", create_tet_grid, "TetP(2)", (2, 4), define_neumann, WAVE3, 3),
    build_case("Maxwell", create_hex_grid, "HexN1()", (3, 6), define_maxwell, 3),
    build_case("Maxwell", create_hex_grid, "HexN2()", (2, 3), define_maxwell, 3),
    build_case("Maxwell", create_tet_grid, "TetN2()", (2, 3), define_maxwell, 3),
    *(
        build_case("mixed Poisson", mesh, element, sizes, define_mixed_poisson, u, dim)
        for mesh, element, sizes, u, dim in (
            (create_tri_grid, "TriRT(3) * DG(TriP2())", (3, 8), WAVE, 2),
            (create_tri_grid, "TriBDM(2) * DG(TriP1())", (3, 8), WAVE, 2),
            (create_quad_grid, "QuadRT1() * QuadDPC(0)", (6, 16), WAVE, 2),
            (create_hex_grid, "HexRT1() * HexDPC(0)", (3, 5), WAVE3, 3),
            (create_tet_grid, "TetRT2() * DG(TetP1())", (2, 3), WAVE3, 3),
            (create_tet_grid, "TetBDM1() * TetP0()", (2, 4), WAVE3, 3),
        )
    ),
    build_case("Poisson", create_quad_grid, "QuadP(3)", (3, 12), define_poisson, SINE),
    build_case(
        "Neumann", create_line, "LinePp(4)", (3, 12), define_neumann, s.exp(x) * s.sin(7 * x), 1
    ),
    build_case("Neumann", create_tri_grid, "TriHermite()", (4, 12), define_neumann, WAVE),
    build_case(
        "periodic",
        create_torus,
        "TriP1()",
        (8, 32),
        define_neumann,
        s.sin(2 * pi * (x + y)) + s.cos(2 * pi * y),
    ),
    build_case(
        "periodic",
        create_torus,
        "TriCR()",
        (8, 32),
        define_neumann,
        s.sin(2 * pi * (x + y)) + s.cos(2 * pi * y),
    ),
    build_case("Nitsche", create_delaunay_grid, "TriP1()", (8, 48), define_nitsche, WAVE),
    build_case("Nitsche", create_tri_grid, "TriP2()", (4, 24), define_nitsche, WAVE, 40),
    build_case(
        "Nitsche, L-shape", create_lshape, "TriP1()", (8, 64), define_nitsche, evaluate_corner
    ),
    build_case(
        "1/h penalty",
        create_tri_grid,
        "TriP1()",
        (8, 48),
        define_nitsche,
        WAVE,
        2,
        consistent=False,
    ),
    build_case("SUPG", create_delaunay_grid, "TriP1()", (8, 48), define_stabilized, WAVE, 1e-4),
    build_case(
        "SUPG, layer",
        create_tri_grid,
        "TriP1()",
        (16, 48),
        define_stabilized,
        build_boundary_layer(0.01),
        0.01,
    ),
    build_case(
        "SUPG, thin layer",
        create_quad_grid,
        "Quad1()",
        (16, 48),
        define_stabilized,
        build_boundary_layer(1e-3),
        1e-3,
    ),
    build_case(
        "artificial diffusion",
        create_tri_grid,
        "TriP1()",
        (8, 48),
        define_stabilized,
        SINE,
        0.01,
        streamline=False,
    ),
]
