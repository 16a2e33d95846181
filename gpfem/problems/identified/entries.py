"""Entries of the user's matrix, beside what each cell would add to them."""

import numpy as np
import scipy.sparse as sp

from ...fem.assembly import build_cell_matrices, get_cell_dofs, get_unit_coefficient
from ...fem.space import Space
from ...linalg.scatter import find_touching_cells, sum_by_index
from ...linalg.solvers import compute_absolute_matrix
from ...meshes.shapes import Rule
from ..base import Problem


class Entries:
    """The entries that only cells add to, in the rows of the `selected` free DOFs (a mask).

    An entry between two DOFs of a boundary facet is left out: a Robin term may have changed it.
    With `has_robin` false, it is kept. Everything is multiplied by the `scale` of its row and
    column.

    Attributes
    ----------
    cells
        The cells that add to them.
    slots
        The index that each entry of a cell's matrix adds to, (cells, n²); past the last, if none.
    rows, columns, values
        Of each entry, by ascending row.
    """

    def __init__(
        self, problem: Problem, scale: np.ndarray, selected: np.ndarray, has_robin: bool = True
    ) -> None:
        self._problem, space, system = problem, problem.space, problem.system
        nodes = selected.reshape(space.size, -1).sum(axis=1) > 0
        self.cells = np.flatnonzero(find_touching_cells(space.cells, nodes))
        self.geometry = space.geometry[self.cells]
        dofs = get_cell_dofs(space, space.cells[:, self.cells].astype(int))
        dofs = dofs.T.reshape(-1, space.component_count * len(space.shapes))
        used = selected[dofs][:, :, None] & ~system.dirichlet_mask[dofs][:, None]
        if has_robin:
            used[used] = ~share_boundary_facet(
                space, *(d[used] for d in np.broadcast_arrays(dofs[:, :, None], dofs[:, None]))
            )
        pairs = dofs[:, :, None] * len(scale) + dofs[:, None]
        keys, slots = np.unique(pairs[used], return_inverse=True)
        self.slots = np.full((len(dofs), dofs.shape[1] ** 2), len(keys))
        self.slots[used.reshape(self.slots.shape)] = slots
        self.rows, self.columns = np.divmod(keys, len(scale))
        weights, indices = scale[self.rows] * scale[self.columns], np.zeros(len(scale), int)
        indices += system.constraints.expand_vector(np.arange(len(system.b)), 0)
        values = system.A[indices[self.rows], indices[self.columns]] if len(keys) else []
        self.values, self._weights = np.ravel(values) * weights, np.append(weights, 0)[self.slots]

    def compute_local_entries(
        self, term: np.ndarray, lumped: bool, rule: Rule | None = None
    ) -> np.ndarray:
        """What a term with coefficient 1 adds at the `slots`, by the user's quadrature."""
        space, rule = self._problem.space, rule or self._problem.basis.quadrature
        local = build_cell_matrices(
            space.shapes, self.geometry, rule, term[None], get_unit_coefficient
        ).compute_local_matrices()
        n = space.component_count * len(space.shapes)
        local = np.moveaxis(local, -1, 0).reshape(-1, n, n)
        if lumped and term[0, 0, 0, 0]:
            local = local.sum(axis=2, keepdims=True) * np.eye(n)
        return local.reshape(self.slots.shape) * self._weights

    def sum_by_label(self, local: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
        """What the cells of each of `count` labels add up to, (entries, count)."""
        index = self.slots * count + labels[:, None]
        return sum_by_index(index, local, (len(self.values) + 1) * count).reshape(-1, count)[:-1]

    def build_design_matrix(self, term: np.ndarray) -> sp.csc_matrix:
        """The map from a term's coefficient at the quadrature points, (q * cells), to entries."""
        (X, W), used = self._problem.basis.quadrature, self.slots < len(self.values)
        local = [
            self.compute_local_entries(term, False, (X[:, [q]], W[[q]]))[used]
            for q in range(len(W))
        ]
        starts = np.append(0, np.cumsum(np.tile(used.sum(axis=1), len(W))))
        return sp.csc_matrix((np.ravel(local), np.tile(self.slots[used], len(W)), starts))


def share_boundary_facet(space: Space, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A mask of the pairs of DOFs that share a facet of the boundary."""
    rows, columns = rows // space.component_count, columns // space.component_count
    mask = space.on_boundary[rows] & space.on_boundary[columns]
    if not mask.any():
        return mask
    nodes = space.get_facet_nodes(*space.boundary).astype(int)
    nodes = nodes[:, np.isin(nodes, rows[mask]).any(axis=0)]
    pairs = nodes[:, None] * space.size + nodes
    mask[mask] = np.isin(rows[mask].astype(int) * space.size + columns[mask], pairs, kind="sort")
    return mask


def compute_entry_scale(A: sp.csr_matrix) -> np.ndarray:
    """s such that s[i] A[i, j] s[j] is at most of order one."""
    sums = compute_absolute_matrix(A) @ np.ones(A.shape[1])
    return np.where(sums > 0, sums, sums.max(initial=0)) ** -0.5  # a mass may have empty rows
