"""Meshes of curved parts, by their cell size. They need Gmsh's Python package."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import skfem

import gpfem

type ShapeBuilder = Callable[[ModuleType], object]  # adds entities to ``gmsh.model.occ``


def generate_mesh(
    build: ShapeBuilder, size: float, dim: int = 2, order: int = 1, quads: bool = False
) -> skfem.Mesh:
    """Mesh a shape with Gmsh's defaults. Each entity of dimension `dim` is a subdomain."""
    import gmsh

    gmsh.initialize(interruptible=False)
    try:
        gmsh.option.setNumber("General.Terminal", 0)
        build(gmsh.model.occ)
        gmsh.model.occ.synchronize()
        for _, tag in gmsh.model.getEntities(dim):
            gmsh.model.addPhysicalGroup(dim, [tag], name=f"part{tag}")
        options = {"MeshSizeMax": size, "ElementOrder": order, "RecombineAll": quads}
        for name, value in {**options, "RecombinationAlgorithm": 3}.items():
            gmsh.option.setNumber(f"Mesh.{name}", value)
        gmsh.model.mesh.generate(dim)
        with tempfile.TemporaryDirectory() as directory:
            gmsh.write(path := str(Path(directory, "part.msh")))
            return gpfem.load_mesh(path)
    finally:
        gmsh.finalize()


def add_disc(occ: ModuleType) -> None:
    occ.addDisk(0, 0, 0, 1, 1)


def add_ellipse(occ: ModuleType) -> None:
    occ.addDisk(0, 0, 0, 2, 1)


def add_ring(occ: ModuleType) -> list:
    """Radii 1 and 2."""
    return occ.cut([(2, occ.addDisk(0, 0, 0, 2, 2))], [(2, occ.addDisk(0, 0, 0, 1, 1))])[0]


def add_quarter_ring(occ: ModuleType) -> None:
    occ.intersect(add_ring(occ), [(2, occ.addRectangle(0, 0, 0, 3, 3))])


def add_inclusion(occ: ModuleType) -> None:
    """(-1, 1)² around a disc of radius 1/2."""
    occ.fragment([(2, occ.addRectangle(-1, -1, 0, 2, 2))], [(2, occ.addDisk(0, 0, 0, 0.5, 0.5))])


def add_plate_with_hole(occ: ModuleType) -> None:
    """(0, 2)² less a disc of radius 1/2."""
    occ.cut([(2, occ.addRectangle(0, 0, 0, 2, 2))], [(2, occ.addDisk(0, 0, 0, 0.5, 0.5))])


def add_elliptic_membrane(occ: ModuleType) -> None:
    """NAFEMS LE1."""
    outer, inner = occ.addDisk(0, 0, 0, 3.25, 2.75), occ.addDisk(0, 0, 0, 2, 1)
    occ.intersect(occ.cut([(2, outer)], [(2, inner)])[0], [(2, occ.addRectangle(0, 0, 0, 4, 4))])


def add_ball(occ: ModuleType) -> None:
    occ.addSphere(0, 0, 0, 1)


def add_rod(occ: ModuleType) -> None:
    occ.addCylinder(0, 0, 0, 0, 0, 1, 1)


def add_cone(occ: ModuleType) -> None:
    """Of radius 1 - z/2."""
    occ.addCone(0, 0, 0, 0, 0, 1, 1, 0.5)


def add_torus(occ: ModuleType) -> None:
    occ.addTorus(0, 0, 0, 1, 0.5)


def create_rounded_square(size: float, dim: int = 2, order: int = 1) -> skfem.Mesh:
    """The unit ball of a norm that is no quadric: r⁴ + Σ xᵢ⁴ = 2."""
    mesh = generate_mesh(add_disc if dim == 2 else add_ball, size, dim, order)
    x, squares = mesh.doflocs, np.sum(mesh.doflocs**2, axis=0)
    levels = (1 + np.sum(x**4, axis=0) / np.maximum(squares**2, 1e-30)) / 2
    return replace(mesh, doflocs=x * levels ** (-squares / 4))


def create_hex_rod(size: float) -> skfem.Mesh:
    """The rod of `add_rod`, extruded from a disc of quadrilaterals."""
    return extrude_quadrilaterals(generate_mesh(add_disc, size, quads=True), round(0.7 / size))


def extrude_quadrilaterals(disc: skfem.Mesh, count: int) -> skfem.Mesh:
    """Hexahedra in `count` layers from z = 0 to 1."""
    heights, layers = np.linspace(0, 1, count + 1), disc.nvertices * np.arange(count)
    p = np.vstack([np.tile(disc.p, count + 1), np.repeat(heights, disc.nvertices)])
    x, y, z = skfem.MeshHex.elem.refdom.p.astype(int)
    t = disc.t[np.array([[0, 3], [1, 2]])[x, y], :, None] + disc.nvertices * z[:, None, None]
    return skfem.MeshHex(p, (t + layers).reshape(8, -1))
