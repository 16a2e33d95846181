"""Evaluate a finite-element function at the quadrature points of a basis on another mesh."""

from typing import Any

import numpy as np
import skfem
from numpy.typing import ArrayLike
from skfem.element import DiscreteField

from ..meshes.geometry import Geometry
from ..meshes.locate import Locator
from ..meshes.shapes import compute_barycentric
from .tabulation import copy_element
from .types import Basis

_NESTING_ATOL = 1e-6  # barycentric; a vertex no further outside a cell is on its boundary
_MAX_OVERHANG = 1.0  # barycentric; two meshes of one curved domain differ by less than a cell


def transfer_field(values: ArrayLike, source_basis: Basis, target_basis: Basis) -> Any:
    """Carry data onto a basis that gpfem passes to ``system`` or ``simulate``.

    Parameters
    ----------
    values : (source_basis.N,) array
        DOFs of `source_basis`: an earlier solution or, with a piecewise constant element, one
        value for each cell.
    source_basis : skfem.CellBasis
    target_basis : skfem.CellBasis or skfem.FacetBasis
        With any element, on any mesh of the same domain or of a part of it.

    Returns
    -------
    skfem.DiscreteField, or a tuple of them for a mixed element
        The function and its derivatives at the quadrature points of `target_basis`. Pass it to
        ``assemble`` as a keyword, or to ``target_basis.project``.
    """
    dofs = _validate_arguments(values, source_basis, target_basis)
    x = np.asarray(target_basis.global_coordinates())
    cells, X = _locate_points(source_basis.mesh, target_basis, x)
    element = copy_element(source_basis.elem, same_mesh=True)
    sums: dict[tuple[int, int], np.ndarray] = {}
    for index, local_dofs in enumerate(source_basis.dofs.element_dofs):
        weights = dofs[local_dofs[cells], None]
        fields = element.gbasis(source_basis.mapping, X, index, tind=cells)
        for part, field in enumerate(fields):
            for order, array in enumerate(field.astuple):
                if array is not None:
                    sums[part, order] = sums.get((part, order), 0) + weights * np.asarray(array)

    def build_field(part: int) -> DiscreteField:
        arrays = (sums.get((part, order)) for order in range(len(fields[part].astuple)))
        return DiscreteField(
            *(a if a is None else a.reshape(*a.shape[:-2], *x.shape[1:]) for a in arrays)
        )

    return build_field(0) if len(fields) == 1 else tuple(map(build_field, range(len(fields))))


def _validate_arguments(values: ArrayLike, source: Basis, target: Basis) -> np.ndarray:
    if not isinstance(source, skfem.CellBasis) or not isinstance(target, skfem.AbstractBasis):
        raise TypeError(
            f"transfer_field takes the values, their skfem.Basis and the target basis, not a "
            f"{type(source).__name__} and a {type(target).__name__}. For one value in each cell, "
            "the source is a piecewise constant basis, such as Basis(mesh, ElementTriP0())."
        )
    dofs = np.asarray(values)
    if dofs.shape != (source.N,) or dofs.dtype.kind not in "biufc":
        raise ValueError(
            f"values must be {source.N} numbers, one for each DOF of source_basis, not "
            f"{dofs.dtype} of shape {dofs.shape}."
        )
    if source.mesh.gdim() != target.mesh.gdim():
        raise ValueError(
            f"source_basis is in {source.mesh.gdim()} dimensions, and target_basis in "
            f"{target.mesh.gdim()}."
        )
    return dofs


def _locate_points(mesh: skfem.Mesh, target: Basis, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cells of `mesh`, (n,), and reference coordinates, (dim, n, k), of `x` (gdim, cells, q).

    A target cell that lies in one cell of `mesh` takes all its values from that one. So a material
    stays on its side of an interface, even on a facet or in a cell that gpfem has curved.
    """
    geometry, point_count = Geometry.from_mesh(mesh), x.shape[2]
    owners = np.arange(x.shape[1]) if target.tind is None else target.tind
    locator, points = None, x.reshape(len(x), -1)
    if target.mesh is not mesh:
        locator = Locator(mesh, geometry)
        owners = _find_parents(locator, geometry, _get_vertices(target.mesh)[..., owners])
    cells = np.repeat(owners, point_count)
    X = geometry[cells].invert_points(points)
    if len(pending := np.flatnonzero((cells < 0) | np.isnan(X).any(axis=0))):
        cells[pending], X[:, pending] = (locator or Locator(mesh, geometry)).find_cells(
            points[:, pending]
        )
    if len(outside := np.flatnonzero(cells < 0)):
        locator = Locator(mesh, geometry, _MAX_OVERHANG)
        cells[outside], X[:, outside] = locator.find_cells(points[:, outside], stop_at_miss=True)
        if (cells < 0).any():
            raise ValueError(
                f"target_basis has a point, {points[:, np.argmin(cells)]}, outside the mesh of "
                "source_basis. Both meshes must cover the same domain, in the same units."
            )
    if len(pending):
        return cells, X[..., None]
    return owners, X.reshape(len(X), -1, point_count)


def _get_vertices(mesh: skfem.Mesh) -> np.ndarray:
    """(gdim, vertices of a cell, cells). On a periodic mesh each cell has its own copies."""
    if mesh.elem.nodal_dofs:
        return mesh.doflocs[:, mesh.t]
    return Geometry.from_mesh(mesh).map_points(mesh.refdom.p)


def _find_parents(locator: Locator, geometry: Geometry, vertices: np.ndarray) -> np.ndarray:
    """The cell of `geometry` that holds all `vertices` of each target cell, or -1."""
    parents = locator.find_cells(vertices.mean(axis=1))[0]
    candidates, is_nested = geometry[parents], np.ones(len(parents), bool)
    for vertex in vertices.swapaxes(0, 1):
        depths = compute_barycentric(geometry.shapes.refdom, candidates.invert_points(vertex))
        is_nested &= depths.min(axis=0) >= -_NESTING_ATOL
    return np.where(is_nested, parents, -1)
