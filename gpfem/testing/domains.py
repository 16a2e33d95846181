"""Meshes for the reference problems, by the number of cells along a side."""

from dataclasses import replace

import numpy as np
import skfem
from scipy.spatial import Delaunay


def create_line(n: int) -> skfem.Mesh:
    return skfem.MeshLine(np.linspace(0, 1, n + 1))


def create_square(n: int, low: float = 0.0) -> skfem.Mesh:
    return skfem.MeshTri.init_tensor(*[np.linspace(low, 1, n + 1)] * 2)


def create_centered_square(n: int) -> skfem.Mesh:
    return create_square(n, -1.0)


def create_cube(n: int, low: float = 0.0) -> skfem.Mesh:
    return skfem.MeshTet.init_tensor(*[np.linspace(low, 1, n + 1)] * 3)


def perturb_vertices(mesh: skfem.Mesh, size: float) -> skfem.Mesh:
    """Move each coordinate by up to `size`, except those that are multiples of 1/2."""
    p = mesh.p
    offsets = np.random.default_rng(1).uniform(-size, size, p.shape)
    return replace(mesh, doflocs=p + offsets * (abs(2 * p - np.round(2 * p)) > 1e-9))


def create_unstructured_square(n: int, low: float = 0.0) -> skfem.Mesh:
    p = perturb_vertices(create_square(n, low), 0.35 * (1 - low) / n).p
    return skfem.MeshTri(p, np.ascontiguousarray(Delaunay(p.T).simplices.T))


def create_graded_square(n: int) -> skfem.Mesh:
    return create_square(n).morphed(lambda p: p[0] ** 2, lambda p: p[1] ** 1.5)


def create_anisotropic_square(n: int) -> skfem.Mesh:
    return skfem.MeshTri.init_tensor(np.linspace(0, 1, 9), np.linspace(0, 1, n + 1))


def create_lshape(n: int) -> skfem.Mesh:
    return create_centered_square(n).remove_elements(lambda p: (p[0] > 0) & (p[1] < 0))


def create_slit_square(n: int, gap: float = 1e-300) -> skfem.Mesh:
    """(-1, 1)², cut from the origin to (1, 0); the lower lip lies `gap` below the upper one."""
    mesh = create_centered_square(n)
    p, t = mesh.p, mesh.t.copy()
    lip = np.flatnonzero((abs(p[1]) < 1e-12) & (p[0] > 1e-12))
    below = np.isin(t, lip) & (p[1, t].mean(axis=0) < 0)
    t[below] = p.shape[1] + np.searchsorted(lip, t[below])
    return skfem.MeshTri(np.hstack([p, p[:, lip] - np.outer([0, gap], p[0, lip])]), t)


def create_fichera(n: int) -> skfem.Mesh:
    return create_cube(n, -1.0).remove_elements(lambda p: (p > 0).all(axis=0))


def create_lprism(n: int) -> skfem.Mesh:
    return create_cube(n, -1.0).remove_elements(lambda p: (p[0] > 0) & (p[1] < 0))


def create_quad_square(n: int, low: float = 0.0) -> skfem.Mesh:
    mesh = skfem.MeshQuad.init_tensor(*[np.linspace(low, 1, n + 1)] * 2)
    return perturb_vertices(mesh, 0.2 * (1 - low) / n)


def create_hex_cube(n: int) -> skfem.Mesh:
    return perturb_vertices(skfem.MeshHex.init_tensor(*[np.linspace(0, 1, n + 1)] * 3), 0.15 / n)


def create_perturbed_cube(n: int) -> skfem.Mesh:
    return perturb_vertices(create_cube(n), 0.2 / n)


def create_rectangle(n: int) -> skfem.Mesh:
    return skfem.MeshTri.init_tensor(np.linspace(-1, 1, 2 * n + 1), np.linspace(0, 1, n + 1))


def create_periodic_square(n: int) -> skfem.Mesh:
    """The unit square, periodic in x."""
    return skfem.MeshTri1DG.init_tensor(*[np.linspace(0, 1, n + 1)] * 2, periodic=[0])


def map_to_annulus(
    mesh: skfem.Mesh,
    inner: tuple[float, float] = (0.5, 0.5),
    outer: tuple[float, float] = (2, 2),
    power: int = 1,
) -> skfem.Mesh:
    """Bend a mesh of the unit square into a quarter of the ring between two ellipses."""
    t, angle = mesh.doflocs[0] ** power, np.pi / 2 * mesh.doflocs[1]
    axes = np.outer(inner, 1 - t) + np.outer(outer, t)
    return replace(mesh, doflocs=axes * [np.sin(np.pi / 2 - angle), np.sin(angle)])


def create_curved_annulus(n: int) -> skfem.Mesh:
    return map_to_annulus(skfem.MeshTri2.from_mesh(create_square(n)))


def create_curved_quad_annulus(n: int) -> skfem.Mesh:
    return map_to_annulus(
        skfem.MeshQuad2.from_mesh(skfem.MeshQuad.init_tensor(*[create_line(n).p[0]] * 2))
    )
