"""The `Partition` of a distributed mesh, and of its refinements.

scikit-fem numbers a part's vertices in the order of the whole mesh, and `meshes.refine` numbers new
vertices in the order of the old ones. So two ranks always agree on the order of the vertices that
they share, on the DOFs of a shared facet, and on how to split that facet.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import skfem
from skfem.distributed import DistributedMesh

from ..fem.space import Space
from ..meshes.geometry import Geometry
from ..meshes.partition import Partition
from ..meshes.shapes import get_lagrange_shapes
from ..meshes.topology import ensure_topology
from .layout import SharedLayout, group_indices
from .meshes import copy_mesh, get_communicator, get_distribution, restrict_boundary

_WEIGHT_BITS = 30  # of a vertex's weight in a key; exact for a hexahedron graded by ten levels


class MeshPartition(Partition):
    """The partition of which `mesh` is this rank's part, given the layout of its `vertices`."""

    is_distributed = True
    cells: SharedLayout
    vertices: SharedLayout
    edges: SharedLayout

    def __init__(self, mesh: skfem.Mesh, vertices: SharedLayout) -> None:
        self.communicator, self.vertices = vertices.communicator, vertices
        self._t, self._refdom = ensure_topology(mesh).t, mesh.refdom
        self.cells = SharedLayout(self.communicator, mesh.nelements, *_list_no_candidates())
        self.facets = self.edges = self._build_entity_layout(mesh.t2f, mesh.refdom.facets)
        if mesh.dim() == 3:
            self.edges = self._build_entity_layout(mesh.t2e, mesh.refdom.edges)
        self.is_interface = self.facets.is_shared
        self.is_boundary = (mesh.f2t[1] < 0) & ~self.is_interface

    def reduce_sum[T](self, value: T) -> T:
        return self.communicator.reduce_value(value, np.add)

    def reduce_max[T](self, value: T) -> T:
        return self.communicator.reduce_value(value, np.maximum)

    def compute_quantile(self, values: np.ndarray, fraction: float) -> float:
        index = (1 - fraction) * (self.reduce_sum(len(values)) - 1)  # in descending order
        above, below = (
            self.find_threshold(values, np.ones(len(values)), 1 + round_index(index))
            for round_index in (np.floor, np.ceil)
        )
        return above + (index % 1) * (below - above)

    def find_threshold(self, values: np.ndarray, weights: np.ndarray, total: float) -> float:
        order = np.argsort(values)
        values, sums = values[order], np.append(np.cumsum(weights[order][::-1])[::-1], 0)
        low = self.reduce_min(values.min(initial=np.inf))
        high = self.reduce_max(values.max(initial=-np.inf))
        while low < high:  # bisection, in which both ends are among the values
            middle = max(low / 2 + high / 2, np.nextafter(low, high))
            index = np.searchsorted(values, middle)
            if self.reduce_sum(sums[index]) >= total:
                low = self.reduce_min(values[index:].min(initial=np.inf))
            else:
                high = self.reduce_max(values[:index].max(initial=-np.inf))
        return low

    def build_node_layout(self, space: Space) -> SharedLayout:
        if space.shapes.degree == 1:
            return self.vertices
        return self._build_point_layout(space.cells, space.shapes.nodes)

    def evaluate_at_vertices(
        self, function: Callable[..., np.ndarray], space: Space, mask: np.ndarray, *data: np.ndarray
    ) -> np.ndarray:
        vertices = self.vertices
        result = function(replace(space, mesh=copy_mesh(space.mesh)), mask, *data)
        result[vertices.is_shared] = 0
        if (patch := self._gather_patch(space, mask, data)) is not None:
            numbers, arguments = patch
            indices = np.flatnonzero(vertices.is_shared & vertices.is_owned)
            result[indices] = function(*arguments)[
                np.searchsorted(numbers, vertices.numbers[indices])
            ]
        return vertices.max_shared(result)

    def attach_to_refinement(
        self, mesh: skfem.Mesh, parents: np.ndarray, corners: np.ndarray
    ) -> None:
        cells = np.flatnonzero(self._is_at_interface[parents])
        candidates, first = np.unique(mesh.t[:, cells], return_index=True)
        local, column = np.unravel_index(first, (len(mesh.t), len(cells)))
        X, owners = corners[:, local, cells[column]], parents[cells[column]]
        attach_partition(mesh, self._build_layout(mesh.nvertices, candidates, owners, X))

    def build_distribution(self, origin: DistributedMesh) -> DistributedMesh:
        """scikit-fem's description of this refinement of `origin`. Vertices keep their numbers."""
        layouts = self.vertices, self.edges, self.facets, self.cells
        sizes = [layout.total_size for layout in layouts]
        numbers = [layout.numbers.astype(np.int32) for layout in layouts]
        is_new = self.vertices.is_owned[len(origin.vertices) :]
        counts = self.communicator.gather_values(is_new.sum())
        first = origin.nvertices + sum(counts[: self.communicator.rank])
        numbers[0][:] = np.append(origin.vertices, first - 1 + np.cumsum(is_new))
        self.vertices.copy_from_owners(numbers[0])
        boundary = np.flatnonzero(self.is_boundary).astype(np.int32)
        return DistributedMesh(*sizes, *numbers, boundary, origin.comm)

    @cached_property
    def _is_at_interface(self) -> np.ndarray:
        """A mask of the cells that have a shared vertex."""
        return self.vertices.is_shared[self._t].any(axis=0)

    def _build_entity_layout(self, items: np.ndarray, local: list[list[int]]) -> SharedLayout:
        return self._build_point_layout(items, self._refdom.p[:, local].mean(axis=2))

    def _build_point_layout(self, items: np.ndarray, X: np.ndarray) -> SharedLayout:
        """Of the `items` (k, cells), which are at reference coordinates `X` (dim, k)."""
        cells = np.flatnonzero(self._is_at_interface)
        candidates, first = np.unique(items[:, cells], return_index=True)
        local, column = np.unravel_index(first, (len(items), len(cells)))
        return self._build_layout(int(items.max()) + 1, candidates, cells[column], X[:, local])

    def _build_layout(
        self, size: int, candidates: np.ndarray, cells: np.ndarray, X: np.ndarray
    ) -> SharedLayout:
        """A point's key lists the global numbers and weights of the vertices around it."""
        t, weights = self._t[:, cells], get_lagrange_shapes(self._refdom, 1).evaluate_values(X)
        weights = np.rint(weights * 2**_WEIGHT_BITS).astype(np.int64)
        keys = (weights > 0) * ((self.vertices.numbers[t] << _WEIGHT_BITS + 1) + weights)
        may_be_shared = (self.vertices.is_shared[t] | (weights == 0)).all(axis=0)
        keys = np.sort(keys[:, may_be_shared].T, axis=1)
        return SharedLayout(self.communicator, size, candidates[may_be_shared], keys)

    def _gather_patch(
        self, space: Space, mask: np.ndarray, data: tuple[np.ndarray, ...]
    ) -> tuple[np.ndarray, tuple] | None:
        """All ranks' cells around the shared vertices that this rank owns.

        Returns the global numbers of their vertices, ascending, and the arguments of
        `evaluate_at_vertices` on these cells as a serial mesh; None if there are none.
        """
        vertices, corner_count = self.vertices, len(self._t)
        local, cells = np.nonzero(vertices.is_shared[self._t])
        groups = group_indices(vertices.owners[self._t[local, cells]], self.communicator.size)
        node_numbers, node_mask = get_layout(space).numbers, mask.reshape(space.size, -1)

        def pack_cells(cells: np.ndarray) -> list[np.ndarray]:
            nodes = space.cells[:, cells]
            numbers = vertices.total_size + node_numbers[nodes]  # the vertices come first
            numbers[:corner_count] = vertices.numbers[self._t[:, cells]]
            x, masks = space.geometry.nodes[..., cells], np.moveaxis(node_mask[nodes], -1, 0)
            return [numbers, x, masks, *(array[..., cells] for array in data)]

        parts = self.communicator.exchange_values([pack_cells(np.unique(cells[g])) for g in groups])
        numbers, x, masks, *patch_data = (np.concatenate(a, -1) for a in zip(*parts, strict=True))
        if not numbers.size:
            return None
        distinct, nodes = np.unique(numbers, return_inverse=True)
        t = nodes[:corner_count]
        points, patch_mask = (
            np.empty((len(x), t.max() + 1)),
            np.empty((len(masks), len(distinct)), bool),
        )
        points[:, t], patch_mask[:, nodes] = x, masks
        mesh = type(space.mesh)(points, t, sort_t=False, validate=False)
        patch = Space(mesh, Geometry.from_mesh(mesh), space.shapes, nodes, space.components)
        return distinct[: t.max() + 1], (patch, patch_mask.T.ravel(), *patch_data)


def attach_partition(mesh: skfem.Mesh, vertices: SharedLayout) -> skfem.Mesh:
    """Make a serial `mesh` the part of a distributed one whose `vertices` have this layout."""
    mesh.gpfem_partition = partition = MeshPartition(mesh, vertices)
    return restrict_boundary(mesh, np.flatnonzero(partition.is_boundary))


def build_local_mesh(mesh: skfem.Mesh) -> skfem.Mesh:
    """A serial copy of a distributed `mesh`, with its `MeshPartition`."""
    local, distribution = copy_mesh(mesh), get_distribution(mesh)
    candidates = np.unique(local.facets[:, local.f2t[1] < 0])
    keys = distribution.vertices[candidates, None].astype(np.int64)
    vertices = SharedLayout(get_communicator(mesh), int(mesh.nvertices), candidates, keys)
    return attach_partition(local, vertices)


def get_layout(space: Space) -> SharedLayout:
    """The layout of the nodes of a `space` on a mesh from `build_local_mesh`."""
    assert isinstance(space.layout, SharedLayout)
    return space.layout


def get_mesh_partition(space: Space) -> MeshPartition:
    """The partition of such a `space`."""
    assert isinstance(space.partition, MeshPartition)
    return space.partition


def _list_no_candidates() -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(0, int), np.zeros((0, 1), np.int64)
