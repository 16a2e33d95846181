"""Lagrange spaces, light enough to build without a scikit-fem basis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.assembly import Dofs
from skfem.refdom import RefHex

from ..errors import EstimationError
from ..gp.gaussian import hash_points
from ..linalg.chunks import Selection, split_into_tiles
from ..linalg.scatter import join_tiles, sum_by_index, sum_tiles, take_columns
from ..linalg.threads import map_in_threads
from ..meshes.geometry import Geometry, is_curved_copy
from ..meshes.locate import Locator
from ..meshes.partition import Layout, Partition, get_partition
from ..meshes.shapes import Shapes, get_lagrange_shapes, get_quadrature_rule
from ..meshes.topology import ensure_topology
from .element import ElementLagrange
from .lazy_basis import LazyBasis
from .types import Basis

_DEGREES = {
    getattr(skfem, f"Element{cell}{degree}"): degree
    for cell, max_degree in {"LineP": 2, "TriP": 4, "Quad": 2, "TetP": 2, "Hex": 2}.items()
    for degree in range(1, max_degree + 1)
}
POSITION_RTOL = 1e-12  # of the mesh's coordinates; a larger distance is not a rounding error
_ZERO_SHAPE_ATOL = 1e-14  # a shape function's value below this is a rounded zero
# On a mesh with fewer matrix rows than this, a high order of quadrature is cheap, and resolves
# data that jump inside a cell.
_MAX_SMALL_SIZE, _SMALL_MESH_ORDER = 12_000, {1: 31, 2: 10, 3: 5}
# scikit-fem's default rules for linear and quadratic hexahedra, which say nothing of the data.
_EXCESSIVE_POINT_COUNTS = {RefHex: (4**3, 7**3)}


@dataclass(frozen=True, eq=False)
class Space:
    """Continuous piecewise polynomials on a mesh.

    Attributes
    ----------
    mesh, geometry
        The cells.
    shapes
        The shape functions of one cell.
    cells
        The global node of each local one, (len(shapes), cells).
    components
        None for a scalar field. Otherwise DOF ``components * node + c`` is component c.
    parent
        If this is a part or a curved copy of another space, that one. They share their quadrature.
    """

    mesh: skfem.Mesh
    geometry: Geometry
    shapes: Shapes
    cells: np.ndarray
    components: int | None = None
    parent: Space | None = None

    @classmethod
    def from_basis(cls, basis: Basis) -> Space:
        """The space of a scikit-fem basis."""
        vector = isinstance(basis.elem, skfem.ElementVector)
        element, component_count = (basis.elem.elem, basis.elem.dim) if vector else (basis.elem, 1)
        if type(element) not in _DEGREES or not isinstance(basis, skfem.CellBasis):
            raise NotImplementedError(
                f"gpfem has no error bars for {type(element).__name__} in a "
                f"{type(basis).__name__}. Use a Basis of continuous Lagrange elements."
            )
        if basis.nelems != basis.mesh.nelements:
            raise EstimationError(
                "The basis covers part of its mesh. Build it on mesh.restrict(cells)."
            )
        mesh = basis.mesh
        shapes = Shapes(mesh.refdom, _DEGREES[type(element)], element.doflocs.T)
        cells = (
            basis.element_dofs[::component_count] // component_count
            if vector
            else basis.element_dofs
        )
        space = cls(
            mesh, Geometry.from_mesh(mesh), shapes, cells, component_count if vector else None
        )
        points = np.ascontiguousarray(basis.doflocs[:, ::component_count])

        def measure_distance(part: slice) -> float:
            mapped = Geometry(space.geometry.shapes, space.geometry.nodes[..., part])
            return abs(mapped.map_points(shapes.nodes) - points.take(cells[:, part], 1)).max()

        distance = max(map_in_threads(measure_distance, space.split_cells(mesh.dim())))
        periodic = mesh.elem.nodal_dofs == 0
        if not periodic and distance > POSITION_RTOL * abs(mesh.p).max():
            raise EstimationError(
                "The DOFs of the basis are not where its mesh puts them: the mesh changed in "
                "place, or the basis has its own mapping, or cells disagree on the order of an "
                "edge (P3 and P4 need sorted cells). Solve again on a new Basis(mesh, element)."
            )
        return space

    def enrich_on_mesh(self, mesh: skfem.Mesh) -> Space:
        """The space of `degree_increment` degrees more, on this mesh or a refinement of it."""
        return self.rebuild_on_mesh(mesh, self.shapes.degree + self.degree_increment)

    def rebuild_on_mesh(self, mesh: skfem.Mesh, degree: int) -> Space:
        """The space with these components and this `degree`, on any mesh."""
        element = ElementLagrange(mesh.refdom, degree)
        cells = element.order_dofs_by_node(
            Dofs(ensure_topology(mesh), element).element_dofs, mesh.t
        )
        geometry = self.geometry if mesh is self.mesh else Geometry.from_mesh(mesh)
        return Space(mesh, geometry, element.shapes, cells, self.components)

    def build_basis(self, at_least: tuple[np.ndarray, np.ndarray]) -> Any:
        """An enriched space as a scikit-fem basis, with no fewer points than the given rule."""
        element = ElementLagrange(self.mesh.refdom, self.shapes.degree, is_curved_copy(self.mesh))
        refdom, rules, whole = self.mesh.refdom, [self.quadrature], self.parent or self
        if whole.cell_count * len(whole.shapes) * self.component_count**2 < _MAX_SMALL_SIZE:
            rules += [at_least, get_quadrature_rule(refdom, _SMALL_MESH_ORDER[self.mesh.dim()])]
        elif len(at_least[1]) not in _EXCESSIVE_POINT_COUNTS.get(refdom, ()):
            rules.append(at_least)
        rule = max(rules, key=lambda rule: len(rule[1]))
        if self.components:
            element = skfem.ElementVector(element, self.components)
        basis = LazyBasis(self.mesh, element, quadrature=rule, disable_doflocs=True)
        basis.doflocs = np.repeat(self.points, self.component_count, axis=1)
        return basis

    @property
    def component_count(self) -> int:
        """DOFs a node."""
        return self.components or 1

    @property
    def cell_entry_count(self) -> int:
        """The entries of one cell's matrix."""
        return (len(self.shapes) * self.component_count) ** 2

    @property
    def degree_increment(self) -> int:
        """The degrees that enrichment adds. On a line, one leaves the slope certain mid-cell."""
        return 2 if self.mesh.dim() == 1 else 1

    @property
    def scalar(self) -> Space:
        """The space of one component. Caching `self` would make a reference cycle."""
        return self._component_space if self.components else self

    @cached_property
    def _component_space(self) -> Space:
        return replace(self, components=None)

    @cached_property
    def size(self) -> int:
        """The number of nodes."""
        return int(self.cells.max()) + 1

    @property
    def partition(self) -> Partition:
        return get_partition(self.mesh)

    @cached_property
    def layout(self) -> Layout:
        """Of the nodes over the ranks of a distributed mesh."""
        return self.partition.build_node_layout(self)

    @property
    def cell_count(self) -> int:
        """The number of cells on all ranks."""
        return self.partition.cells.count_items(self.cells.shape[1])

    @property
    def node_count(self) -> int:
        """The number of nodes on all ranks."""
        return self.layout.count_items(self.size)

    @property
    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        if self.parent:
            return self.parent.quadrature
        return get_quadrature_rule(
            self.mesh.refdom, 2 * self.shapes.degree + (not self.geometry.affine)
        )

    def split_cells(self, numbers: int) -> list[slice]:
        """The cells in pieces, for work on this many `numbers` at each of their nodes."""
        return split_into_tiles(self.cells.shape[1], numbers * len(self.shapes))

    @property
    def nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each node, one of its cells, (size,), and its reference coordinates, (dim, size)."""
        count, owners = self.cells.shape[1], np.zeros(self.size, np.int32)
        for index, nodes in enumerate(self.cells):
            owners[nodes.astype(np.intp)] = np.arange(
                index * count, (index + 1) * count, dtype="i4"
            )
        local = owners // count
        return owners - count * local, take_columns(self.shapes.nodes, local)

    @cached_property
    def points(self) -> np.ndarray:
        """The positions of the nodes, (gdim, size)."""
        out = np.zeros((self.mesh.gdim(), self.size))

        def fill_axis(axis: int) -> None:
            coordinates = self.geometry.nodes[axis]
            for part in self.split_cells(1):
                nodes = self.cells[:, part].astype(np.intp).ravel()
                out[axis][nodes] = (weights @ coordinates[:, part]).ravel()

        weights = self.geometry.shapes.evaluate_values(self.shapes.nodes).T
        map_in_threads(fill_axis, range(len(out)))
        return out

    @cached_property
    def node_hashes(self) -> np.ndarray:
        """An integer for each node that depends on neither the numbering nor the partition."""
        points, partition = self.points, self.partition
        box = partition.reduce_min(points.min(axis=1)), partition.reduce_max(points.max(axis=1))
        return hash_points(points, *box)

    @cached_property
    def volumes(self) -> np.ndarray:
        X, W = get_quadrature_rule(self.mesh.refdom, 2 * self.geometry.shapes.degree)
        det = self.geometry.compute_metric(X)[1]
        return W.sum() * det[0] if self.geometry.affine else W @ det

    def get_node_dofs(self, nodes: np.ndarray) -> np.ndarray:
        """The DOFs of the `nodes` (n,), with each node's side by side."""
        return (self.component_count * nodes[:, None] + np.arange(self.component_count)).ravel()

    def get_facet_nodes(self, sides: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """The nodes on side `sides[i]` of cell `cells[i]`, (nodes a facet, n)."""
        return self.cells[self.shapes.on_facets[sides].T, cells]

    @cached_property
    def boundary(self) -> tuple[np.ndarray, np.ndarray]:
        """The side and the cell of each facet on the boundary."""
        mesh = ensure_topology(self.mesh)
        facets = np.flatnonzero((mesh.f2t[1] < 0) & ~self.partition.is_interface)
        cells = np.unique(mesh.f2t[0, facets]).astype(np.intp)
        sides, index = np.nonzero(np.isin(mesh.t2f[:, cells], facets))
        return sides, cells[index]

    @cached_property
    def on_boundary(self) -> np.ndarray:
        """A mask of the nodes on the boundary."""
        nodes = self.get_facet_nodes(*self.boundary).ravel()
        return self.layout.max_shared(np.bincount(nodes, minlength=self.size) > 0)

    @cached_property
    def locate_points(self) -> Locator:
        return Locator(self.mesh, self.geometry)

    def build_evaluation_matrix(self, cells: np.ndarray, X: np.ndarray) -> sp.csr_matrix:
        """The map from DOFs to values at `X` (dim, n) in `cells`; rows are laid out like DOFs."""
        n = len(self.shapes)
        values, columns = np.empty((len(cells), n)), np.empty((len(cells), n), self.cells.dtype)

        def fill_rows(part: slice) -> None:
            shapes = self.shapes.evaluate_values(X[:, part])
            values[part] = (shapes * (abs(shapes) >= _ZERO_SHAPE_ATOL)).T
            columns[part] = self.cells.take(cells[part], axis=1).T

        map_in_threads(fill_rows, split_into_tiles(len(cells), n))
        entries = (
            values.ravel(),
            columns.ravel(),
            np.arange(0, values.size + 1, n, dtype=sp.get_index_dtype(maxval=values.size)),
        )
        out = sp.csr_matrix(entries, (len(cells), self.size))
        out.eliminate_zeros()
        # A compact copy, which SciPy will not sort in place at some later time.
        out = out.sorted_indices()
        return sp.kron(out, sp.eye(self.component_count), "csr") if self.components else out

    def evaluate_shape_gradients(self, cells: np.ndarray, X: np.ndarray) -> np.ndarray:
        """Gradients of the shapes at `X` (dim, n) in `cells`, (dim, len(shapes), n)."""
        inverse = self.geometry[cells].compute_inverse_jacobians(X)
        return np.einsum("ijn,isn->jsn", inverse, self.shapes.evaluate_gradients(X))

    def gather_local(self, dofs: np.ndarray, cells: Selection = slice(None)) -> np.ndarray:
        """Fields (N, ...) at the nodes of each cell, as (len(shapes), fields, cells)."""
        return dofs.reshape(self.size, -1).take(self.cells[:, cells], axis=0).transpose(0, 2, 1)

    def compute_surplus(self, local: np.ndarray) -> np.ndarray:
        """What interpolation of `degree_increment` degrees less misses of `local` fields."""
        surplus = self._surplus_matrix @ local.reshape(len(local), local[0].size)
        return surplus.reshape(local.shape)

    @cached_property
    def _surplus_matrix(self) -> np.ndarray:
        shapes, lower = (
            self.shapes,
            get_lagrange_shapes(self.mesh.refdom, self.shapes.degree - self.degree_increment),
        )
        return (
            np.eye(len(shapes))
            - (shapes.evaluate_values(lower.nodes) @ lower.evaluate_values(shapes.nodes)).T
        )

    def evaluate_gradients(
        self, local: np.ndarray, X: np.ndarray, cells: Selection = slice(None)
    ) -> np.ndarray:
        """Gradients of `local` fields at `X` (dim, q), as (dim, q, fields, cells)."""
        slopes = np.tensordot(self.shapes.evaluate_gradients(X), local - local[:1], (1, 0))
        inverse = self.geometry[cells].compute_metric(X)[0]
        return np.einsum("ijqc,iqfc->jqfc", inverse, slopes)

    def compute_squared_norms(self, dofs: np.ndarray, derivative: bool = False) -> np.ndarray:
        """∫|u|² or ∫|∇u|² over each cell, summed over the fields (N, ...)."""
        X, W = self.quadrature
        if derivative and self.geometry.affine:
            X, W = get_quadrature_rule(self.mesh.refdom, 2 * self.shapes.degree - 2)

        def integrate_squares(part: slice) -> np.ndarray:
            local = self.gather_local(dofs, part)
            if derivative:
                values = self.evaluate_gradients(local, X, part).swapaxes(2, 3)
            else:  # in the order of memory, with the fields last
                shapes = self.shapes.evaluate_values(X)
                values = np.tensordot(shapes, local.swapaxes(1, 2), (0, 0))[None]
            density = np.einsum("aqcf,aqcf->qc", values, values.conj()).real
            return W @ (density * self.geometry[part].compute_metric(X)[1])

        dofs, width = np.ascontiguousarray(dofs), len(W) * dofs.size // self.size
        # Some rules have negative weights.
        return abs(join_tiles(self.cells.shape[1], width, integrate_squares))

    def sum_at_nodes(self, local: np.ndarray | float) -> np.ndarray:
        """Sum values, per cell or per cell and node, at the nodes."""
        return self.layout.sum_shared(sum_by_index(self.cells, local, self.size))

    def sum_tiles(
        self, compute: Callable[[slice], Sequence], numbers: int = 1, rows: slice = slice(None)
    ) -> np.ndarray:
        """Sum fields at the nodes, (fields, size), over this rank's cells.

        `compute` gives them, (nodes, cells) each, for slices from ``split_cells(numbers)``, at the
        local nodes in `rows`.
        """
        self.volumes  # noqa: B018  threads would each compute the cached metric
        return sum_tiles(
            self.cells[rows], self.size, numbers * len(self.shapes), lambda part, _: compute(part)
        )

    @cached_property
    def node_volumes(self) -> np.ndarray:
        """The volume of the cells at each node."""
        return self.sum_at_nodes(self.volumes)

    @cached_property
    def valences(self) -> np.ndarray:
        """The number of cells at each node, and at least 1."""
        return np.maximum(self.sum_at_nodes(1.0), 1)

    def compute_node_gradients(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A scalar field's gradient at each node: on average, (dim, size), and by cell."""
        gradients = self.evaluate_gradients(self.gather_local(values), self.shapes.nodes)[:, :, 0]
        return np.array([self.sum_at_nodes(g) for g in gradients]) / self.valences, gradients

    def compute_moments(self, shapes: Shapes, local: np.ndarray | Callable) -> np.ndarray:
        """∫ f φ at each node, (..., size), for f given by `shapes`, (..., len(shapes), cells).

        `local` may also be a function that gives f on a slice of the cells.
        """
        order = shapes.degree + self.shapes.degree + (not self.geometry.affine)
        X, W = get_quadrature_rule(self.mesh.refdom, order)
        tests, values = self.shapes.evaluate_values(X) * W, shapes.evaluate_values(X).T
        evaluate = local if callable(local) else lambda part: local[..., part]

        def integrate_fields(part: slice) -> np.ndarray:
            f, det = evaluate(part), self.geometry[part].compute_metric(X)[1]
            f = tests @ values @ (f * det) if len(det) == 1 else tests @ (values @ f * det)
            return f.reshape(-1, *f.shape[-2:])

        shape = evaluate(slice(0, 1)).shape[:-2]
        return self.sum_tiles(integrate_fields, 2).reshape(*shape, self.size)
