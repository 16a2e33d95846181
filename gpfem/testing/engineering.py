"""Engineering problems without an exact solution. A much finer solve is the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.spatial import Delaunay
from skfem.helpers import dot, grad

from ..fem.space import Space
from ..fem.system import System
from ..linalg.solvers import create_solver
from ..meshes.refine import grade, refine
from .domains import (
    create_cube,
    create_line,
    create_lshape,
    create_quad_square,
    create_square,
    create_unstructured_square,
)
from .equations import Formula, PointFunction, create_lagrange_element, elasticity_form, force_form

type Coefficient = float | np.ndarray | PointFunction


@dataclass(frozen=True)
class EngineeringProblem:
    """A system on a mesh. With `blocks` a side, the reference is graded at their corners."""

    name: str
    assemble_system: Callable
    mesh: Callable
    sizes: tuple
    degree: int = 1
    vector: bool = False
    intorder: int | None = None
    coarse: bool = False
    blocks: int = 0
    derived = None

    def create_basis(self, size: int) -> skfem.CellBasis:
        return self._build_basis(self.mesh(size), self.degree, self.intorder)

    def compute_reference(self, size: int) -> PointFunction:
        """The solution of degree 2, on the mesh refined until it is several times finer."""
        mesh = self.mesh(size)
        for _ in range({1: 6, 2: 1 + self.degree + (mesh.nelements < 500), 3: 1}[mesh.dim()]):
            mesh = refine(mesh).mesh
        if self.blocks:
            mesh = grade(mesh, (mesh.p * self.blocks % 1 == 0).all(axis=0), 36).mesh
        basis = self._build_basis(mesh, 2, None)
        system, space = System.from_arguments(*self.assemble_system(basis)), Space.from_basis(basis)
        u = system.compute_solution(create_solver(system.A, mesh.dim()))

        def evaluate_reference(p: np.ndarray) -> np.ndarray:
            out = space.build_evaluation_matrix(*space.locate_points(p.reshape(len(p), -1))) @ u
            return (
                out.reshape(-1, len(p)).T.reshape(p.shape)
                if self.vector
                else out.reshape(p[0].shape)
            )

        return evaluate_reference

    def _build_basis(self, mesh: skfem.Mesh, degree: int, intorder: int | None) -> skfem.CellBasis:
        element = create_lagrange_element(mesh, degree)
        element = skfem.ElementVector(element) if self.vector else element
        return skfem.Basis(mesh, element, intorder=intorder)


def evaluate_coefficient(basis: skfem.CellBasis, field: Coefficient) -> np.ndarray:
    """A number, or a function of position, at the quadrature points."""
    return (
        field(np.asarray(basis.global_coordinates())) if callable(field) else field
    ) + 0 * basis.dx


def assemble_stiffness(basis: skfem.CellBasis, k: Coefficient = 1) -> sp.csr_matrix:
    return skfem.BilinearForm(lambda u, v, w: w.k * dot(grad(u), grad(v))).assemble(
        basis, k=evaluate_coefficient(basis, k)
    )


def assemble_mass(basis: skfem.CellBasis, c: Coefficient = 1) -> sp.csr_matrix:
    return skfem.BilinearForm(lambda u, v, w: w.c * u * v).assemble(
        basis, c=evaluate_coefficient(basis, c)
    )


def assemble_load(basis: skfem.CellBasis, f: Coefficient = 1) -> np.ndarray:
    return skfem.LinearForm(lambda v, w: w.f * v).assemble(basis, f=evaluate_coefficient(basis, f))


def is_left(p: np.ndarray) -> np.ndarray:
    return p[0] < 1e-9


def assemble_heat(
    basis: skfem.CellBasis,
    k: Coefficient = 1,
    f: Coefficient = 0,
    c: Coefficient = 0,
    g: Coefficient = 0,
    h: Coefficient = 0,
    ambient: float = 0,
    dirichlet: PointFunction | bool | None = None,
    value: Coefficient = 0,
    scale: float = 1,
) -> tuple:
    """Conduction, with flux g + h (ambient - u) on the boundary where it is not `dirichlet`."""
    side = basis.boundary()
    A = assemble_stiffness(basis, k) + assemble_mass(basis, c) + assemble_mass(side, h)
    b = assemble_load(basis, f) + assemble_load(side, g) + ambient * assemble_load(side, h)
    if dirichlet is False:
        return scale * A, scale * b
    x = basis.zeros() + (value(basis.doflocs) if callable(value) else value)
    D = basis.get_dofs(dirichlet and basis.mesh.facets_satisfying(dirichlet, boundaries_only=True))
    return skfem.condense(scale * A, scale * b, x=x, D=D)


def evaluate_bump(p: np.ndarray) -> np.ndarray:
    return 20 * np.sin(np.pi * p[0]) * np.sin(np.pi * p[-1]) + 5 * p[0]


def assemble_nodal_load(basis: skfem.CellBasis) -> tuple:
    return skfem.condense(
        assemble_stiffness(basis),
        assemble_mass(basis) @ evaluate_bump(basis.doflocs),
        D=basis.get_dofs(),
    )


def assemble_lumped_mass(basis: skfem.CellBasis) -> tuple:
    """A lumped mass; it has no meaning at degree 2, where the consistent one takes its place."""
    M = sp.diags(assemble_load(basis)) if basis.elem.maxdeg == 1 else assemble_mass(basis)
    return skfem.condense(
        assemble_stiffness(basis) + 50 * M, assemble_load(basis, evaluate_bump), D=basis.get_dofs()
    )


def assemble_heater(basis: skfem.CellBasis) -> tuple:
    """An inclusion that is also the source, known by its name."""
    inside = np.isin(np.arange(basis.nelems), basis.mesh.subdomains["core"])[:, None]
    return assemble_heat(basis, k=1 + 49 * inside, f=100 * inside, h=5, ambient=20, dirichlet=False)


def assemble_beam(
    basis: skfem.CellBasis, traction: tuple[float, ...] = (0, 0), weight: float = 0, tip: float = 0
) -> tuple:
    """Steel, clamped at x = 0, and loaded at its far end or by its weight."""
    end, dim = basis.mesh.p[0].max(), basis.mesh.dim()
    side = basis.boundary(lambda p: p[0] > end - 1e-9)
    A = elasticity_form.assemble(basis, lam=121e3, mu=81e3)
    b = force_form.assemble(side, f=np.multiply.outer(traction, np.ones_like(side.dx)))
    b += force_form.assemble(
        basis, f=np.multiply.outer(-weight * np.eye(dim)[1], np.ones_like(basis.dx))
    )
    b[np.argmin(np.hypot(basis.doflocs[0] - end / 2, basis.doflocs[1] - 1)) + 1] += tip
    return skfem.condense(A, b, D=basis.get_dofs(is_left))


def assemble_pressurized_hole(basis: skfem.CellBasis) -> tuple:
    """A pressure inside a hole."""
    side = basis.boundary(basis.mesh.facets_satisfying(is_in_core, boundaries_only=True))
    A = elasticity_form.assemble(basis, lam=121e3, mu=81e3)
    return skfem.condense(
        A, force_form.assemble(side, f=-10 * side.normals), D=basis.get_dofs(is_left)
    )


def is_in_core(p: np.ndarray) -> np.ndarray:
    return np.hypot(p[0] - 0.5, p[1] - 0.5) < 0.2 + 1e-9


@cache
def create_square_with_core(n: int) -> skfem.Mesh:
    """An unstructured square whose edges follow a circle around the subdomain "core"."""
    p, angles = (
        create_unstructured_square(n).p,
        np.linspace(0, 2 * np.pi, round(1.3 * n), endpoint=False),
    )
    p = p[:, abs(np.hypot(*(p - 0.5)) - 0.2) > 0.6 / n]
    p = np.hstack([p, 0.5 + 0.2 * np.array([np.cos(angles), np.sin(angles)])])
    mesh = skfem.MeshTri(p, np.ascontiguousarray(Delaunay(p.T).simplices.T))
    return mesh.with_subdomains({"core": is_in_core})


def create_square_with_hole(n: int) -> skfem.Mesh:
    return create_square_with_core(n).remove_elements("core")


def create_beam(n: int, cell: type[skfem.Mesh] = skfem.MeshTri) -> skfem.Mesh:
    axes = [
        np.linspace(0, 5, 5 * n + 1),
        *[np.linspace(0, 1, n + 1)] * (cell.elem.refdom.dim() - 1),
    ]
    return cell.init_tensor(*axes)


def create_thin_plate(n: int) -> skfem.Mesh:
    side = np.linspace(0, 1, n + 1)
    return skfem.MeshTet.init_tensor(side, np.linspace(0, 0.01, 3), side)


def create_offset_square(n: int) -> skfem.Mesh:
    return create_unstructured_square(n).scaled(2e-3).translated((10, -3))


def evaluate_box_indicator(p: np.ndarray) -> np.ndarray:
    return 1.0 * (abs(p - 0.5) < 0.25).all(axis=0)


def evaluate_patch_indicator(p: np.ndarray) -> np.ndarray:
    return 1.0 * (p[0] > 1 - 1e-9) * (abs(p[1] - 0.5) < 0.25)


def build_mosaic_system(seed: int, count: int, spread: float) -> Callable:
    """Square blocks with log-normal conductivities, as in a model of an aquifer."""
    k = np.exp(spread * np.random.default_rng(seed).normal(size=(count, count)))
    return partial(
        assemble_heat, f=1, k=lambda p: k[tuple(np.minimum(p * count, count - 1).astype(int))]
    )


def build_heat_problem(
    name: str,
    mesh: Callable,
    sizes: tuple[int, ...],
    degree: int = 1,
    intorder: int | None = None,
    coarse: bool = False,
    **data: Formula,
) -> EngineeringProblem:
    return EngineeringProblem(
        name, partial(assemble_heat, **data), mesh, sizes, degree, intorder=intorder, coarse=coarse
    )


ENGINEERING_PROBLEMS = [
    build_heat_problem("Unit load", create_square, (8, 32), f=1),
    build_heat_problem("Unit load", create_unstructured_square, (8, 16), 2, f=1),
    build_heat_problem("Unit load, L-shape", create_lshape, (8, 32), f=1),
    build_heat_problem("Unit load, cube", create_cube, (6,), f=1),
    build_heat_problem(
        "Source on one half", create_unstructured_square, (8, 32), f=lambda p: 1.0 * (p[0] < 0.5)
    ),
    build_heat_problem(
        "Source in a box", create_square, (8, 32), f=evaluate_box_indicator, h=3, dirichlet=False
    ),
    build_heat_problem("Source in a box", create_square, (8, 16), 2, f=evaluate_box_indicator),
    build_heat_problem(
        "Smooth source in a box",
        create_square,
        (16, 32),
        f=lambda p: evaluate_box_indicator(p) * evaluate_bump(p),
    ),
    build_heat_problem(
        "Source that cuts cells",
        create_square,
        (16, 40),
        coarse=True,
        f=lambda p: 1.0 * is_in_core(p),
    ),
    build_heat_problem(
        "Gaussian source",
        create_quad_square,
        (16, 32),
        f=lambda p: np.exp(-50 * ((p - 0.4) ** 2).sum(axis=0)),
    ),
    build_heat_problem(
        "Flux on a patch", create_square, (8, 32), g=evaluate_patch_indicator, dirichlet=is_left
    ),
    build_heat_problem(
        "Flux on a patch",
        create_square,
        (8, 16),
        2,
        g=evaluate_patch_indicator,
        dirichlet=is_left,
        f=1,
        c=1,
    ),
    build_heat_problem(
        "Cooling on a patch",
        create_square,
        (8, 32),
        h=lambda p: 20 * evaluate_patch_indicator(p),
        dirichlet=is_left,
        value=100,
    ),
    build_heat_problem(
        "Held on a patch",
        create_square,
        (8, 32),
        f=1,
        dirichlet=lambda p: evaluate_patch_indicator(p) > 0,
    ),
    build_heat_problem("Hot lid", create_square, (8, 32), value=lambda p: 1.0 * (p[1] > 1 - 1e-9)),
    build_heat_problem(
        "Step in the data",
        create_square,
        (8, 32),
        coarse=True,
        value=lambda p: 1.0 * (p[0] > 0.5 + 1e-9),
    ),
    build_heat_problem("Hot face", create_cube, (6,), value=lambda p: 1.0 * (p[2] > 1 - 1e-9)),
    build_heat_problem(
        "Flux that cuts facets",
        create_square,
        (10, 30),
        coarse=True,
        g=evaluate_patch_indicator,
        dirichlet=is_left,
    ),
    build_heat_problem(
        "Small heater",
        create_square,
        (8,),
        f=lambda p: evaluate_box_indicator(2 * p - 0.5),
        h=3,
        dirichlet=False,
    ),
    build_heat_problem(
        "Hole, held", create_square_with_hole, (12, 32), value=lambda p: 100.0 * is_in_core(p)
    ),
    build_heat_problem(
        "Hole, flux",
        create_square_with_hole,
        (12, 32),
        g=lambda p: 1.0 * is_in_core(p),
        dirichlet=is_left,
    ),
    build_heat_problem(
        "Hole, flux",
        create_square_with_hole,
        (12,),
        2,
        g=lambda p: 1.0 * is_in_core(p),
        dirichlet=is_left,
    ),
    build_heat_problem(
        "Inclusion", create_square, (8, 32), k=lambda p: 1 + 99 * evaluate_box_indicator(p), f=1
    ),
    build_heat_problem(
        "Thin layer",
        create_square,
        (16, 32),
        k=lambda p: 1 - 0.99 * (abs(p[0] - 17 / 32) < 1 / 32),
        f=1,
    ),
    build_heat_problem(
        "Axisymmetric",
        create_unstructured_square,
        (12, 32),
        k=lambda p: p[0],
        f=lambda p: p[0],
        dirichlet=lambda p: p[0] > 0,
    ),
    build_heat_problem(
        "Millimetres at 350 K",
        create_offset_square,
        (12, 32),
        k=150,
        f=1e8,
        h=1e4,
        ambient=300,
        dirichlet=lambda p: p[0] < 10 + 1e-9,
        value=350,
    ),
    build_heat_problem(
        "Negated and scaled",
        create_unstructured_square,
        (12, 32),
        f=evaluate_bump,
        h=2,
        dirichlet=is_left,
        scale=-1e-12,
    ),
    build_heat_problem(
        "High intorder",
        create_unstructured_square,
        (12, 32),
        intorder=8,
        f=evaluate_bump,
        k=lambda p: 1 + p[0],
    ),
    build_heat_problem("Fin", create_line, (6, 40), c=9, h=1, dirichlet=is_left, value=80),
    EngineeringProblem("Named heater", assemble_heater, create_square_with_core, (12, 32)),
    EngineeringProblem("Mosaic", build_mosaic_system(0, 8, 2), create_square, (32, 64), blocks=8),
    EngineeringProblem(
        "Mosaic, high contrast", build_mosaic_system(5, 8, 3), create_square, (32,), blocks=8
    ),
    EngineeringProblem("Mosaic", build_mosaic_system(6, 4, 2), create_square, (16,), 2, blocks=4),
    EngineeringProblem("Nodal load", assemble_nodal_load, create_square, (8, 32)),
    EngineeringProblem("Nodal load", assemble_nodal_load, create_line, (10, 80)),
    EngineeringProblem("Lumped mass", assemble_lumped_mass, create_unstructured_square, (12, 32)),
    EngineeringProblem("Lumped mass, uniform", assemble_lumped_mass, create_square, (12, 32)),
    EngineeringProblem(
        "Cantilever", partial(assemble_beam, traction=(0, -1)), create_beam, (4, 12), vector=True
    ),
    EngineeringProblem(
        "Cantilever, weight", partial(assemble_beam, weight=1), create_beam, (2, 4), 2, vector=True
    ),
    EngineeringProblem(
        "Cantilever, point load", partial(assemble_beam, tip=-1), create_beam, (4, 12), vector=True
    ),
    EngineeringProblem(
        "Cantilever, solid",
        partial(assemble_beam, traction=(0, -1, 0)),
        partial(create_beam, cell=skfem.MeshTet),
        (3,),
        vector=True,
    ),
    EngineeringProblem(
        "Thin plate",
        partial(assemble_beam, traction=(0, 0, 0), weight=1),
        create_thin_plate,
        (10,),
        vector=True,
    ),
    EngineeringProblem(
        "Plate with a hole",
        partial(assemble_beam, traction=(1, 0)),
        create_square_with_hole,
        (12, 24),
        vector=True,
    ),
    EngineeringProblem(
        "Pressure in a hole",
        assemble_pressurized_hole,
        create_square_with_hole,
        (12, 24),
        vector=True,
    ),
]
