"""Any scikit-fem element, represented by its values at the Lagrange nodes of each cell."""

import copy
from dataclasses import dataclass

import numpy as np
import skfem
from skfem.assembly.basis.composite_basis import CompositeBasis
from skfem.refdom import RefWedge

from ..errors import EstimationError
from ..meshes.geometry import Geometry
from ..meshes.shapes import Rule, Shapes, get_lagrange_shapes
from .field import get_member_bases
from .space import POSITION_RTOL
from .types import Basis

_RANK_RTOL = 1e-4  # quadrature points that determine a polynomial worse than this are not used
_ZERO_RTOL = 1e-13  # a shape function's value below this fraction is a rounded zero
_SAMPLE_CELLS, _DISTORTED_CELLS = 50, 5  # random and worst cells in which the degree is measured
_RATIONAL_DEGREES = 8  # over the dimension: the extra degrees allowed on non-affine cells
_EXACT_MISFIT, _MAX_MISFIT = 1e-6, 0.02  # relative: a polynomial fits; and the most that is usable


@dataclass(frozen=True, eq=False)
class FieldTable:
    """The shape functions of one field.

    Attributes
    ----------
    shape
        Of one value.
    values
        Shape (cells, nodes, components, n), for the n functions of a cell.
    dofs
        Their numbers in the whole solution, (cells, n).
    indices
        The field's DOFs, in the order of its own basis. Those of the vertices come first.
    element
        The field's own element.
    """

    shape: tuple[int, ...]
    values: np.ndarray
    dofs: np.ndarray
    indices: np.ndarray
    element: skfem.Element

    @property
    def is_nodal(self) -> bool:
        """Whether all DOFs are values at points."""
        names = {name.rstrip("^0123456789") for name in self.element.dofnames}
        return names == {"u"} and bool(np.isfinite(getattr(self.element, "doflocs", np.nan)).all())

    def evaluate_field(self, u: np.ndarray) -> np.ndarray:
        """The field with DOFs `u` at the nodes, (cells, nodes, components)."""
        return np.einsum("cpwn,cn->cpw", self.values, u[self.dofs])


def rebuild_basis(basis: Basis, mesh: skfem.Mesh, rule: Rule | None = None) -> Basis:
    """The same elements on another mesh or quadrature `rule`, in the same kind of container."""
    bases = [
        skfem.Basis(mesh, copy_element(b.elem), quadrature=rule or b.quadrature)
        for b in get_member_bases(basis)
    ]
    if isinstance(basis, CompositeBasis):
        return CompositeBasis(*bases)
    return tuple(bases) if isinstance(basis, tuple) else bases[0]


def get_field_bases(basis: Basis) -> list[Basis]:
    """A basis for each field."""
    return [
        one for b in get_member_bases(basis) for one in (b.split_bases() if _is_mixed(b) else [b])
    ]


def estimate_assembly_bytes(basis: Basis) -> int:
    """About how many bytes scikit-fem takes to hold the basis and assemble a matrix on it."""
    total = 0
    for b in get_member_bases(basis):
        values = sum(a.size for field in b.basis[0] for a in field.astuple if a is not None)
        total += b.Nbfun * (8 * values + 32 * b.Nbfun * b.nelems)
    return total


def find_common_shapes(basis: Basis) -> Shapes:
    """The Lagrange shapes of the lowest degree that hold every field. Refuses what has none."""
    bases = get_member_bases(basis)
    mesh = bases[0].mesh
    if mesh.refdom is RefWedge:
        raise EstimationError(
            "gpfem has no error bars on wedges. Use tetrahedra: mesh.to_meshtet()."
        )
    geometry = Geometry.from_mesh(mesh)
    for b in bases:
        if not isinstance(b, skfem.CellBasis) or b.mesh is not mesh:
            raise EstimationError(
                "Error bars need a skfem.Basis for each field, all on the same mesh."
            )
        if b.tind is not None and not np.array_equal(b.tind, np.arange(mesh.nelements)):
            raise EstimationError(
                "The basis covers part of its mesh. Build it on mesh.restrict(cells)."
            )
        distance = geometry.map_points(b.X[:, :2]).swapaxes(1, 2) - b.mapping.F(b.X[:, :2])
        if abs(distance).max() > POSITION_RTOL * abs(mesh.p).max():
            raise EstimationError(
                "The cells of the basis are not where its mesh puts them: the mesh changed in "
                "place, or the basis has its own mapping. Move the nodes of the mesh instead (a "
                "second-order mesh can be curved), and solve on a new Basis(mesh, element)."
            )
    return get_lagrange_shapes(mesh.refdom, max(_find_degree(b) for b in bases))


def tabulate_fields(basis: Basis, shapes: Shapes) -> list[FieldTable]:
    """A table for each field."""
    tables, offset = [], 0
    for b in get_member_bases(basis):
        # The values at the quadrature points are there already, and mostly determine the functions.
        at_points = shapes.evaluate_values(b.X).T
        if np.linalg.matrix_rank(at_points, rtol=_RANK_RTOL) == len(shapes):
            fit, functions = np.linalg.pinv(at_points), b.basis
        else:
            fit, functions = np.eye(len(shapes)), _evaluate_functions(b, shapes.nodes)
        elements = b.elem.elems if _is_mixed(b) else [b.elem]
        groups = b.split_indices() if _is_mixed(b) else [np.arange(b.N)]
        for k, (element, indices) in enumerate(zip(elements, groups, strict=True)):
            local_dofs = np.flatnonzero(np.isin(b.element_dofs[:, 0], indices))
            values = np.array([np.asarray(functions[i][k]) @ fit.T for i in local_dofs])
            shape = values.shape[1:-2]
            values = values.reshape(len(local_dofs), -1, b.nelems, len(shapes)).transpose(
                2, 3, 1, 0
            )
            values = np.ascontiguousarray(values)
            values[abs(values) < _ZERO_RTOL * abs(values).max(axis=(1, 2), keepdims=True)] = 0
            dofs = offset + b.element_dofs[local_dofs].T
            tables.append(FieldTable(shape, values, dofs, offset + indices, element))
        offset += b.N
    return tables


def _is_mixed(basis: Basis) -> bool:
    return isinstance(basis.elem, skfem.ElementComposite)


def copy_element(element: skfem.Element, same_mesh: bool = False) -> skfem.Element:
    """A copy without the values that some elements keep from their last mesh or points."""
    element = copy.copy(element)
    state = vars(element)
    if not same_mesh:
        state.pop("V", None)
    if "P" in state:
        element.P = np.zeros((0, 0))
    if "elem" in state:
        element.elem = copy_element(element.elem, same_mesh)
    if "elems" in state:
        element.elems = tuple(copy_element(e, same_mesh) for e in element.elems)
    return element


def _evaluate_functions(
    basis: Basis, X: np.ndarray, cells: np.ndarray | None = None
) -> list[tuple]:
    element = copy_element(basis.elem, same_mesh=True)
    return [element.gbasis(basis.mapping, X, i, tind=cells) for i in range(basis.Nbfun)]


def _find_degree(basis: Basis) -> int:
    """Interpolate the shape functions of some cells, until that holds between the nodes too."""
    mesh, rng = basis.mesh, np.random.default_rng(0)
    cells = rng.permutation(mesh.nelements)[:_SAMPLE_CELLS]
    if not mesh.affine:  # and the most distorted
        det = Geometry.from_mesh(mesh).compute_metric(mesh.refdom.p)[1]
        cells = np.append(cells, np.argsort(det.min(axis=0) / det.max(axis=0))[:_DISTORTED_CELLS])
    inside = mesh.refdom.p @ rng.dirichlet(np.full(mesh.refdom.nnodes, 2), 5).T
    # On a distorted or curved cell, a mapped vector is a rational function.
    max_degree = max(basis.elem.maxdeg, 1) + (0 if mesh.affine else _RATIONAL_DEGREES // mesh.dim())
    for degree in range(1, max_degree + 1):
        shapes, misfit = get_lagrange_shapes(mesh.refdom, degree), 0.0
        for fields in _evaluate_functions(basis, np.hstack([shapes.nodes, inside]), cells):
            values = np.vstack([np.asarray(f).reshape(-1, f.shape[-1]) for f in fields])
            at_nodes, between = np.split(values, [len(shapes)], axis=1)
            distance = abs(at_nodes @ shapes.evaluate_values(inside) - between).max()
            misfit = max(misfit, distance / abs(values).max() if between.any() else np.inf)
        if misfit < _EXACT_MISFIT:
            break
    if misfit > _MAX_MISFIT:
        raise EstimationError(
            f"gpfem has no error bars for this {type(basis.elem).__name__}: its functions are "
            "not polynomials in a cell. It lives on facets only, or rounding has corrupted it (as "
            "for a plate far from the origin). Move the mesh; or solve inside simulate(basis) "
            "for a basis of the fields in the cells, and use gpfem.run_simulation."
        )
    return degree
