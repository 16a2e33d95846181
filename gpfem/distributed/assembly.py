"""Assemble a user's system or linear functional on the trial space and on V⁺."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import skfem
from scipy.spatial import KDTree
from skfem.distributed import is_petsc, to_local

from ..errors import EstimationError
from ..fem.embedding import Embedding
from ..fem.field import assemble_weights
from ..fem.parts import suppress_warnings
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Assembler, Basis, SystemFunction
from ..meshes.groups import build_mask
from ..meshes.refine import extract_submesh
from ..problems.form import assemble_with_function
from .calls import call_collectively
from .layout import group_indices
from .matrix import DofLayout, convert_system, sum_systems
from .meshes import clear_caches, copy_mesh, get_distribution, restrict_boundary
from .partition import get_mesh_partition

# DOFs of V⁺ summed over a chunk's cells: enough to hide the overhead of each call of a form.
_CHUNK_CELL_DOFS = 100_000


@dataclass(frozen=True, eq=False)
class MeshAssembler:
    """Calls functions of a basis on the user's distributed `basis`, whose space is `trial`.

    A function is either called *by chunks*, on serial meshes of a few thousand cells whose results
    are summed; or *collectively*, on a distributed basis. The first takes far less memory,
    but is right only if the function is a sum over cells. Each method takes the `embedding` of V⁺,
    or None for the trial space.
    """

    basis: Basis
    trial: Space

    def assemble_system(
        self, function: SystemFunction, embedding: Embedding | None, by_chunks: bool
    ) -> System:
        space = embedding.space if embedding else self.trial
        communicator = get_mesh_partition(space).communicator
        with communicator.share_errors():
            communicator.destroy_garbage()
            if not by_chunks:
                A, b, *_ = call_collectively(function, self._build_distributed_basis(embedding))
                _check_size(A.getLGMap()[0].getSize() if is_petsc(A) else 0, space)
                return convert_system(space, A, b)

            def assemble_chunk(basis: Basis) -> System:
                system = assemble_with_function(function, basis)
                _check_size(len(system.x), basis)
                return system

            terms = self._call_by_chunks(assemble_chunk, embedding)
            return sum_systems(space, self._group_cells(embedding), terms)

    def assemble_loads(
        self, assemble: Assembler, embedding: Embedding | None, by_chunks: bool
    ) -> np.ndarray:
        """A linear functional's weights, as loads that are zero at the DOFs of other owners."""
        layout = DofLayout(embedding.space if embedding else self.trial)
        with layout.communicator.share_errors():
            if by_chunks:
                loads = np.zeros(layout.size)
                chunks = self._call_by_chunks(lambda b: assemble_weights(b, assemble), embedding)
                for dofs, weights in chunks:
                    loads[dofs] += weights
                return layout.expand_loads(layout.sum_loads(loads))
            basis = self._build_distributed_basis(embedding)
            vector = call_collectively(assemble, basis)
            if not is_petsc(vector):
                raise EstimationError(
                    "On a distributed mesh, a functional must return the PETSc vector of a "
                    f"LinearForm, not a {type(vector).__name__}. For the value at a point, use "
                    "mean(points) and std(points)."
                )
            # scikit-fem reads the numbering of a vector from a matrix.
            cell = skfem.Basis(
                basis.mesh, basis.elem, elements=np.array([0]), dofs=basis.dofs, intorder=1
            )
            template = skfem.BilinearForm(lambda u, v, w: w.h).assemble(cell)
            return layout.is_owned * assemble_weights(basis, lambda _: to_local(template, vector))

    @cached_property
    def _chunks(self) -> tuple[np.ndarray, int]:
        """The chunk of each of the user's cells; and their number, equal on all ranks."""
        trial, partition = self.trial, self.trial.partition
        cell_count, degree, dim = trial.mesh.nelements, trial.shapes.degree, trial.mesh.dim()
        node_count = len(trial.shapes) * ((degree + 2) / (degree + 1)) ** dim  # of V⁺, about
        dof_count = cell_count * node_count * trial.component_count
        count = int(partition.reduce_max(np.ceil(dof_count / _CHUNK_CELL_DOFS)))
        count = min(count, partition.reduce_min(cell_count))
        centres = trial.geometry.nodes.mean(axis=1).T
        order = KDTree(centres, leafsize=cell_count // count // 8 + 1).indices
        labels = np.empty(cell_count, np.int32)
        labels[order] = np.arange(cell_count) * count // cell_count
        return labels, count

    def _group_cells(self, embedding: Embedding | None) -> list[np.ndarray]:
        """The cells of each chunk. V⁺ has the cuts with which the function was checked."""
        labels, count = self._chunks
        return group_indices(labels[embedding.refinement.parents] if embedding else labels, count)

    def _call_by_chunks[T](
        self, function: Callable[[Basis], T], embedding: Embedding | None
    ) -> Iterator[tuple[np.ndarray, T]]:
        """Each chunk's DOFs in the space, and the result of `function` on it."""
        space = embedding.space if embedding else self.trial
        partition, components = get_mesh_partition(space), np.arange(space.component_count)
        for cells, mesh in _extract_chunks(space, self._group_cells(embedding)):
            # A submesh numbers its vertices, edges and facets in their old order, so its nodes too.
            nodes, local = np.unique(space.cells[:, cells], return_inverse=True)
            if embedding:
                chunk = Space(
                    mesh, space.geometry[cells], space.shapes, local, space.components, space
                )
                basis = chunk.build_basis(at_least=self.basis.quadrature)
            else:
                basis = skfem.Basis(mesh, self.basis.elem, quadrature=self.basis.quadrature)
            with partition.communicator.share_errors(), suppress_warnings():
                result = partition.communicator.call_function(function, basis)
            yield (len(components) * nodes[:, None] + components).ravel(), result

    def _build_distributed_basis(self, embedding: Embedding | None) -> Basis:
        if embedding is None:
            return self.basis
        space, mesh = embedding.space, self.basis.mesh
        if space.mesh is not self.trial.mesh:
            distribution = get_mesh_partition(space).build_distribution(get_distribution(mesh))
            mesh = copy_mesh(space.mesh, distribution)
        return replace(space, mesh=mesh, parent=space).build_basis(at_least=self.basis.quadrature)


def _extract_chunks(
    space: Space, groups: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, skfem.Mesh]]:
    """Each group of cells, and its mesh, whose boundary is a part of the domain's."""
    mesh, is_boundary = copy.copy(space.mesh), get_mesh_partition(space).is_boundary
    subdomains = (mesh.subdomains or {}).items()
    masks = {name: build_mask(cells, mesh.nelements, name) for name, cells in subdomains}
    mesh._subdomains = None  # scikit-fem would sort each of them for every chunk
    for cells in groups:
        chunk = extract_submesh(mesh, cells)[0]
        chunk._subdomains = {
            name: np.flatnonzero(mask[cells]).astype(np.int32) for name, mask in masks.items()
        }
        facets = np.sort(chunk.t2f[is_boundary[mesh.t2f[:, cells]]])
        yield cells, restrict_boundary(chunk, facets)
        clear_caches(chunk)


def _check_size(size: int, target: Space | Basis) -> None:
    expected = target.size * target.component_count if isinstance(target, Space) else target.N
    if size != expected:
        raise ValueError(f"Given a basis with {expected} DOFs, it returned a problem with {size}")
