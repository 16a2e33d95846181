"""A space on some cells of its mesh, and the equations that are assembled there."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from ..linalg.scatter import find_touching_cells
from ..meshes.refine import extract_submesh
from .space import Space
from .system import System

# Around the cells that change: one ring completes their equations, and one separates those from
# the conditions that a function imposes on the part's boundary.
RING_COUNT = 2
_MATCH_RTOL = 1e-9  # between a part's equations and the whole mesh's; above rounding errors


@dataclass(frozen=True, eq=False)
class SpacePart:
    """An enriched `space` on a submesh.

    Attributes
    ----------
    dofs
        The whole space's number of each DOF.
    is_selected
        A mask of the DOFs whose equations are used.
    """

    space: Space
    dofs: np.ndarray
    is_selected: np.ndarray

    @classmethod
    def from_cells(cls, whole: Space, cells: np.ndarray, selected_cells: np.ndarray) -> SpacePart:
        """The part of the `whole` on its `cells`, which include the `selected_cells`."""
        space = whole.rebuild_on_mesh(extract_submesh(whole.mesh, cells)[0], whole.shapes.degree)
        nodes = np.zeros(space.size, int)
        nodes[space.cells] = whole.cells[:, cells]
        is_selected = np.isin(nodes, whole.cells[:, selected_cells]).repeat(space.component_count)
        return cls(replace(space, parent=whole), space.get_node_dofs(nodes), is_selected)

    def build_injection_matrix(self, whole: System, part: System) -> sp.csr_matrix:
        """From the `part`'s unknowns at the selected DOFs to those of the `whole` system."""
        entries = 1.0 * self.is_selected, (self.dofs, np.arange(len(self.dofs)))
        injection = sp.csr_matrix(entries, (len(whole.x), len(self.dofs)))
        return whole.constraints.reduce_matrix(injection, part.constraints)

    def has_same_constraints(self, whole: System, part: System) -> bool:
        """Whether the two systems constrain the same of the selected DOFs."""
        selected = self.is_selected
        return np.array_equal(
            whole.dirichlet_mask[self.dofs[selected]], part.dirichlet_mask[selected]
        )

    def has_same_equations(self, whole: System, part: System) -> bool:
        """Whether the two systems have the same equations and data at the selected DOFs."""
        if not self.has_same_constraints(whole, part):
            return False
        probe, injection = np.zeros(len(whole.x)), self.build_injection_matrix(whole, part)
        probe[self.dofs] = np.random.default_rng(0).uniform(1, 2, len(self.dofs))
        values, selected = part.constraints.reduce_vector(probe[self.dofs]), self.is_selected
        is_row, image = (
            part.constraints.reduce_vector(selected),
            whole.A @ whole.constraints.reduce_vector(probe),
        )
        b, x = (injection.T @ whole.b)[is_row], whole.x[self.dofs[selected]]
        # Each row of the matrix has its own scale, since materials may differ by any factor.
        differences_and_scales = (
            ((injection.T @ image - part.A @ values)[is_row], (abs(part.A) @ values)[is_row]),
            (b - part.b[is_row], abs(b).max(initial=0)),
            (x - part.x[selected], abs(x).max(initial=0)),
        )
        return all(np.all(abs(d) <= _MATCH_RTOL * scale) for d, scale in differences_and_scales)


def add_rings(t: np.ndarray, cells: np.ndarray, count: int) -> np.ndarray:
    """The `cells`, and `count` rings of cells around them; `t` holds the vertices of all."""
    for _ in range(count):
        is_reached = np.bincount(t[:, cells].ravel(), minlength=t.max() + 1) > 0
        cells = np.flatnonzero(find_touching_cells(t, is_reached))
    return cells


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """A part of the mesh may have empty groups, which are not the user's concern."""
    skfem_logger = logging.getLogger("skfem.assembly.basis.facet_basis")
    thread = threading.get_ident()

    def is_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    skfem_logger.addFilter(is_other_thread)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        skfem_logger.removeFilter(is_other_thread)
