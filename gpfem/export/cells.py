"""The points and cells that represent a mesh in VTK."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np
from skfem.assembly import Dofs
from skfem.refdom import Refdom, RefHex, RefLine, RefQuad, RefTet, RefTri

from ..fem.element import ElementLagrange
from ..fem.field import build_broken_space
from ..fem.space import Space
from ..meshes.geometry import invert_jacobians
from ..meshes.shapes import get_lagrange_shapes
from ..meshes.topology import ensure_topology

# VTK's cell types of order 1, 2 and above. ParaView 5.11 silently omits the 27-node hexahedron
# from integrals, so the Lagrange one replaces it.
LAGRANGE_QUAD, LAGRANGE_HEX = 70, 72
_CELL_TYPES = {
    RefLine: (3, 21, 68),
    RefTri: (5, 22, 69),
    RefQuad: (9, 28, LAGRANGE_QUAD),
    RefTet: (10, 24, 71),
    RefHex: (12, LAGRANGE_HEX, LAGRANGE_HEX),
}
# Fraction of the mesh's extent: two copies of a node that are farther apart are on a seam.
_SEAM_RTOL = 1e-9


def build_lattice(trial: Space, order: int, continuous: bool = True) -> Space:
    """Return the nodes of Lagrange cells of `order`; at the solution's degree, its DOFs.

    Unless `continuous`, each cell has its own.
    """
    space, mesh = trial.scalar, trial.mesh
    if not continuous:
        return build_broken_space(mesh, get_lagrange_shapes(mesh.refdom, order))
    if order != space.shapes.degree or space.size == space.cells.size:
        element = ElementLagrange(mesh.refdom, order)
        cells = element.order_dofs_by_node(
            Dofs(ensure_topology(mesh), element).element_dofs, mesh.t
        )
        space = Space(mesh, space.geometry, element.shapes, cells)
    if mesh.elem.nodal_dofs:
        return space
    # A node on the seam of a periodic mesh needs a point on each side.
    gap = space.geometry.map_points(space.shapes.nodes) - space.points[:, space.cells]
    sides = np.sign(gap) * (abs(gap) > _SEAM_RTOL * np.ptp(mesh.p, axis=1).max())
    keys = 3 ** len(gap) * space.cells + np.tensordot(3 ** np.arange(len(gap)), sides, 1)
    return replace(space, cells=np.unique(keys, return_inverse=True)[1])


def build_vtk_cells(space: Space, max_order: float) -> tuple[int, np.ndarray]:
    """Return VTK's cell type, and the points of positive cells, (cells * pieces, nodes).

    A cell of an order above `max_order` is split into linear pieces.
    """
    shapes, geometry = space.shapes, space.geometry
    order, dim, types = shapes.degree, len(shapes.nodes), _CELL_TYPES[shapes.refdom]
    if order <= max_order:
        cell_type = types[min(order, 3) - 1]
        pieces = np.rint(order * _get_vtk_nodes(cell_type, len(shapes))[None, :, :dim]).astype(int)
    else:
        cell_type, pieces = types[0], _build_subcells(shapes.refdom, order)
    node_at = np.empty((order + 1,) * dim, int)
    node_at[tuple(np.rint(order * shapes.nodes).astype(int))] = np.arange(len(shapes))
    cells = space.cells.T[:, node_at[tuple(pieces.T)].T]
    if len(geometry.nodes) == dim:  # a curve or a surface in space has no sign
        mirrored = order - pieces if dim == 1 else pieces[..., [1, 0, 2][:dim]]
        centre = shapes.nodes.mean(axis=1, keepdims=True)
        gradients = geometry.shapes.evaluate_gradients(centre)[..., 0]
        inverted = invert_jacobians(gradients @ geometry.nodes)[1] < 0
        cells[inverted] = space.cells.T[inverted][:, node_at[tuple(mirrored.T)].T]
    return cell_type, cells.reshape(-1, pieces.shape[1])


def _get_vtk_nodes(cell_type: int, count: int) -> np.ndarray:
    """Ask VTK for the reference coordinates of a cell's nodes, (count, 3)."""
    from vtkmodules.vtkCommonDataModel import vtkGenericCell

    generic_cell = vtkGenericCell()
    generic_cell.SetCellType(cell_type)
    cell = generic_cell.GetRepresentativeCell()
    cell.GetPointIds().SetNumberOfIds(count)
    cell.GetPoints().SetNumberOfPoints(count)
    if cell_type in (LAGRANGE_QUAD, LAGRANGE_HEX):
        cell.SetUniformOrderFromNumPoints(count)
    cell.Initialize()
    return np.reshape(cell.GetParametricCoords(), (count, 3))


def _build_subcells(refdom: type[Refdom], order: int) -> np.ndarray:
    """Return linear subcells of the reference cell, in lattice steps, (count, corners, dim)."""
    dim = refdom.dim()
    boxes = np.array(list(product(range(order), repeat=dim)))[:, None]
    if refdom.nnodes == 2**dim:
        return boxes + _get_vtk_nodes(_CELL_TYPES[refdom][0], 2**dim)[:, :dim].astype(int)
    # Freudenthal: in cumulative coordinates, each piece is a path along the edges of a box.
    paths = [np.tri(dim + 1, dim, -1, int)[:, axes] for axes in permutations(range(dim))]
    pieces = np.diff(np.vstack([boxes + path for path in paths]), prepend=0)
    pieces = pieces[(pieces >= 0).all(axis=(1, 2))]
    inverted = np.linalg.det(pieces[:, 1:] - pieces[:, :1]) < 0
    pieces[inverted] = pieces[inverted][:, [1, 0, *range(2, dim + 1)]]
    return pieces
