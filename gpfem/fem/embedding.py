"""The trial space as a subspace of an enriched space."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import skfem

from ..linalg.scatter import find_touching_cells
from ..meshes.geometry import Geometry, get_geometry_in_parents
from ..meshes.locate import locate_in_children
from ..meshes.refine import Refinement
from ..meshes.shapes import Shapes, get_lagrange_shapes
from .space import Space


@dataclass(frozen=True, eq=False)
class Embedding:
    """The trial space inside V⁺: the `target_space`, or one degree more, on a refined mesh."""

    trial: Space
    refinement: Refinement
    target_space: Space | None = None

    @cached_property
    def space(self) -> Space:
        return self.target_space or self.trial.enrich_on_mesh(self.refinement.mesh)

    @property
    def scalar(self) -> Embedding:
        """The same for one component. Caching `self` would make a reference cycle."""
        return self._component_embedding if self.trial.components else self

    @cached_property
    def _component_embedding(self) -> Embedding:
        return Embedding(self.trial.scalar, self.refinement, self.space.scalar)

    def move_to_mesh(self, mesh: skfem.Mesh) -> Embedding:
        """The same DOFs and transfer matrices, with V⁺ on a curved copy of its `mesh`."""
        space = replace(
            self.space,
            mesh=mesh,
            geometry=Geometry.from_mesh(mesh),
            parent=self.space.parent or self.space,
        )
        moved = Embedding(self.trial, self.refinement, space)
        vars(moved).update({key: value for key, value in vars(self).items() if sp.issparse(value)})
        return moved

    def map_to_trial(self, cells: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points of V⁺'s cells as points of the trial space's cells."""
        if self.refinement.mesh is self.trial.mesh:
            return cells, X
        parents, Y = self.refinement.parents[cells], X.astype(float)
        moved = np.flatnonzero(self.refinement.is_moved[cells])
        children = get_geometry_in_parents(self.refinement)[cells[moved]]
        Y[:, moved] = children.map_paired_points(X[:, moved])
        if (is_skewed := self._is_skewed[cells]).any():
            old, new = (
                self.trial.geometry[parents[is_skewed]],
                self._geometry[cells[is_skewed]],
            )
            Y[:, is_skewed] = old.match_points(Y[:, is_skewed], new, X[:, is_skewed])
        return parents, Y

    def map_to_enriched(self, cells: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points of the trial space's cells as points of V⁺'s cells."""
        if self.refinement.mesh is self.trial.mesh:
            return cells, X
        whole = np.flatnonzero(~self.refinement.is_moved)
        children, Y = np.full(self.trial.mesh.nelements, -1), X.astype(float)
        children[self.refinement.parents[whole]] = whole
        children = children[cells]
        moved = np.flatnonzero(children < 0)
        children[moved], Y[:, moved] = locate_in_children(
            self.refinement, cells[moved], X[:, moved]
        )
        if (is_skewed := self._is_skewed[children] & (children >= 0)).any():
            old, new = (
                self.trial.geometry[cells[is_skewed]],
                self._geometry[children[is_skewed]],
            )
            Y[:, is_skewed] = new.match_points(Y[:, is_skewed], old, X[:, is_skewed])
        return children, Y

    @cached_property
    def _geometry(self) -> Geometry:
        """The cells of the refinement, even if `space` is on a curved copy of its mesh."""
        mesh = self.refinement.mesh
        return self.space.geometry if self.space.mesh is mesh else Geometry.from_mesh(mesh)

    @property
    def _is_skewed(self) -> np.ndarray:
        return self.is_refined & (self.trial.mesh.refdom.nnodes > self.trial.mesh.dim() + 1)

    @cached_property
    def is_refined(self) -> np.ndarray:
        """A mask of V⁺'s cells that are only part of a trial cell."""
        return np.bincount(self.refinement.parents)[self.refinement.parents] > 1

    @cached_property
    def refined_nodes(self) -> np.ndarray:
        """A mask of the nodes of those cells."""
        nodes = self.space.cells[:, self.is_refined].ravel()
        return self.space.layout.max_shared(np.bincount(nodes, minlength=self.space.size) > 0)

    @property
    def near_refined(self) -> np.ndarray:
        """A mask of V⁺'s cells that hold such a node."""
        if not self.is_refined.any():
            return self.is_refined
        return find_touching_cells(self.space.cells, self.refined_nodes)

    def transfer_to_children(self, shapes: Shapes, local: np.ndarray, cells: slice) -> np.ndarray:
        """Polynomials on the parents of V⁺'s `cells`, (..., len(shapes), cells), on those cells.

        If V⁺ is on a curved copy of the mesh, they remain the same functions of x, to first order.
        """
        local = self._restrict_to_children(shapes, local, cells)
        if self.target_space is None or self.space.mesh is self.refinement.mesh:
            return local
        straight, X = self._geometry[cells], shapes.nodes
        shifts = self.space.geometry[cells].map_points(X) - straight.map_points(X)
        steps = np.einsum("ijqc,jqc->iqc", straight.compute_metric(X)[0], shifts)
        slopes = shapes.evaluate_gradients(X).swapaxes(1, 2)
        return local + sum(
            step * (slope @ local) for step, slope in zip(steps, slopes, strict=True)
        )

    def _restrict_to_children(self, shapes: Shapes, local: np.ndarray, cells: slice) -> np.ndarray:
        if self.refinement.mesh is self.trial.mesh:
            return local
        children = Geometry(
            get_lagrange_shapes(shapes.refdom, 1), self.refinement.corners[..., cells]
        )
        moved = np.flatnonzero(self.refinement.is_moved[cells])
        if not len(moved):
            return local
        old, out = local[..., moved], local.copy()
        for node, X in enumerate(children[moved].map_points(shapes.nodes).swapaxes(0, 1)):
            out[..., node, moved] = (shapes.evaluate_values(X) * old).sum(axis=-2)
        return out

    @cached_property
    def prolongation(self) -> sp.csr_matrix:
        """Π, (N⁺, N): a trial function as a function of V⁺."""
        return self.trial.build_evaluation_matrix(*self.map_to_trial(*self.space.nodes))

    @cached_property
    def restriction(self) -> sp.csr_matrix:
        """I_h, (N, N⁺): the nodal interpolant of a function of V⁺."""
        cells, X = self.map_to_enriched(*self.trial.nodes)
        if (cells >= 0).all():
            return self.space.build_evaluation_matrix(cells, X)
        # V⁺ covers only some of the trial space's cells; the other nodes get empty rows.
        found = np.flatnonzero(cells >= 0)
        rows = sp.csr_matrix(
            (np.ones(len(found)), (found, np.arange(len(found)))), (len(cells), len(found))
        )
        rows = sp.kron(rows, sp.eye(self.space.component_count), "csr")
        return rows @ self.space.build_evaluation_matrix(cells[found], X[:, found])
