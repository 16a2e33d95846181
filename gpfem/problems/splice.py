"""Assemble a locally refined space by calling the user's function on the refined patch alone."""

import logging
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from ..fem.constraints import ConstraintMap
from ..fem.embedding import Embedding
from ..fem.parts import RING_COUNT, SpacePart, add_rings, suppress_warnings
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis

logger = logging.getLogger(__name__)

_MIN_CELLS = 5000  # on a smaller mesh, extracting the patch costs more than it saves
_MAX_PATCH_FRACTION = 0.25  # of the cells; the patch is assembled twice, before and after refining


class SplicingAssembler:
    """Keeps the system of the unrefined space, and replaces its equations on a refined patch."""

    _unrefined: tuple[Space, System] | None = None

    def assemble_system[S: System | None](
        self, embedding: Embedding, basis: Basis, assemble: Callable[[Space, Basis], S]
    ) -> S | System:
        """``assemble(embedding.space, basis)``, where `assemble` does the same in every call."""

        def assemble_part(part: Space) -> S:
            return assemble(part, part.build_basis(at_least=basis.quadrature))

        space, is_original_mesh = embedding.space, embedding.space.mesh is embedding.refinement.mesh
        if self._unrefined and is_original_mesh and space.mesh is not embedding.trial.mesh:
            try:
                with suppress_warnings():
                    if spliced := _assemble_patch(*self._unrefined, embedding, assemble_part):
                        logger.info("system(basis) was called on the refined patch alone")
                        return spliced
            except MemoryError:
                raise
            except Exception as error:  # the call on the whole mesh repeats any true fault
                logger.debug("system(basis) fails on the refined patch alone: %r", error)
        system = assemble(space, basis)
        is_large = space.mesh is embedding.trial.mesh and space.cell_count >= _MIN_CELLS
        if isinstance(system, System) and is_large and not system.constraints.multiplier_count:
            self._unrefined = space, system
        return system


def _assemble_patch(
    old_space: Space, old: System, embedding: Embedding, assemble: Callable[[Space], System | None]
) -> System | None:
    """None if the patch is large, or has other equations alone than as a part of the mesh.

    That is so if a load is divided by the area of the whole boundary, for example.
    """
    space, parents = embedding.space, embedding.refinement.parents
    if old_space.mesh is not embedding.trial.mesh or old_space.shapes is not space.shapes:
        return None
    moved = np.flatnonzero(embedding.refinement.is_moved)
    changed = np.unique(parents[moved])
    old_cells = add_rings(old_space.mesh.t, changed, RING_COUNT)
    cells = np.flatnonzero(np.isin(parents, old_cells))
    if len(cells) > _MAX_PATCH_FRACTION * len(parents):
        return None
    old_part = SpacePart.from_cells(old_space, old_cells, changed)
    if not (before := assemble(old_part.space)) or not old_part.has_same_equations(old, before):
        return None
    part = SpacePart.from_cells(space, cells, moved)
    if not (after := assemble(part.space)):
        return None
    nodes, kept = np.full(old_space.size, -1), np.flatnonzero(~embedding.refinement.is_moved)
    for old_nodes, new_nodes in zip(old_space.cells, space.cells, strict=True):
        nodes[old_nodes.take(parents[kept]).astype(np.intp)] = new_nodes.take(kept)
    dofs, is_old_row = space.get_node_dofs(nodes), np.ones(len(old.x), bool)
    is_old_row[old_part.dofs[old_part.is_selected]] = False
    # Refining must leave the equations around it unchanged, as it is assumed to leave all others.
    part_dofs = np.zeros(space.size * space.component_count, int)
    part_dofs[part.dofs] = np.arange(len(part.dofs))
    rings = SpacePart(old_part.space, part_dofs[dofs[old_part.dofs]], ~old_part.is_selected)
    if not rings.has_same_equations(after, before):
        return None
    sources = (old, dofs, is_old_row), (after, part.dofs, part.is_selected)
    return _join_equations(sources, len(part_dofs))


def _join_equations(
    sources: tuple[tuple[System, np.ndarray, np.ndarray], ...], size: int
) -> System | None:
    """The system on `size` DOFs; None if the `sources` disagree on a DOF that their rows couple.

    A source is a system, the new number of each of its DOFs, and a mask of those that it defines.
    """
    mask, x = np.zeros(size, bool), np.zeros(size, np.result_type(*(s[0].x for s in sources)))
    for system, dofs, is_used in sources:
        mask[dofs[is_used]], x[dofs[is_used]] = system.dirichlet_mask[is_used], system.x[is_used]
    constraints, blocks, loads, rows = ConstraintMap.from_dirichlet_mask(mask), [], [], []
    count = len(constraints.free_dofs)
    unknowns = constraints.expand_vector(np.arange(count), -1)
    for system, dofs, is_used in sources:
        indices = system.constraints.reduce_vector(unknowns[dofs])
        used = np.flatnonzero(system.constraints.reduce_vector(is_used))
        A = system.A[used]
        if (columns := indices[A.indices]).min(initial=0) < 0:
            return None
        blocks.append(sp.csr_matrix((A.data, columns, A.indptr), (len(used), count)))
        loads.append(system.b[used])
        rows.append(indices[used])
    order = np.argsort(np.concatenate(rows), kind="stable")
    A = sp.vstack(blocks, "csr")[order]
    A.sort_indices()
    return System(A, np.concatenate(loads)[order], x, constraints)
