"""Assemble the change of a system on the curved cells alone, where they are few."""

import logging
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ...fem.curved import CurvedDomain
from ...fem.embedding import Embedding
from ...fem.parts import RING_COUNT, SpacePart, add_rings, suppress_warnings
from ...fem.system import System
from ...meshes.refine import Refinement
from ...problems.form import FormModel
from ..p_enrichment.estimate import PEnrichmentEstimate
from .identified import CurvedIdentifiedModel

logger = logging.getLogger(__name__)

_MAX_LAYER_FRACTION = 0.3  # of the cells; the layer is assembled twice, straight and curved
_MIN_CELLS = 2000  # on a smaller mesh, extracting the layer costs more than it saves


class SystemChange(NamedTuple):
    """What curving adds to A (n, n), b (n,) and x (N,)."""

    A: sp.csr_matrix
    b: np.ndarray
    x: np.ndarray


def assemble_layer_change(
    estimate: PEnrichmentEstimate,
    domain: CurvedDomain,
    moved_cells: np.ndarray,
    degree: int,
    use_alternative: bool,
) -> SystemChange | None:
    """None if the layer is large, or the model gives other equations there than on the mesh."""
    space, user = estimate.space, estimate.problem.embed_user_space(estimate.embedding)
    t = space.mesh.t
    if t.shape[1] < _MIN_CELLS or not isinstance(estimate.model, FormModel | CurvedIdentifiedModel):
        return None
    # An identified model is a sum over cells, so only moved ones change. A function may not.
    is_local = isinstance(estimate.model, CurvedIdentifiedModel)
    cells = add_rings(t, moved_cells, 0 if is_local else RING_COUNT)
    if len(cells) > _MAX_LAYER_FRACTION * t.shape[1]:
        return None
    layer, refinement = SpacePart.from_cells(space, cells, moved_cells), user.refinement
    part = Refinement(layer.space.mesh, refinement.parents[cells], refinement.corners[..., cells])
    straight = Embedding(user.trial, part, layer.space)
    is_same = layer.has_same_constraints if is_local else layer.has_same_equations
    try:
        with suppress_warnings():
            if not is_same(estimate.system, before := _assemble_system(estimate, straight)):
                return None
            curved_mesh = domain.build_curved_mesh(part, degree, use_alternative)
            after = _assemble_system(estimate, straight.move_to_mesh(curved_mesh))
    except Exception as error:  # the whole mesh is assembled next, and raises any true fault
        logger.debug("The problem cannot be assembled on the curved layer alone: %r", error)
        return None
    if not np.array_equal(before.dirichlet_mask, after.dirichlet_mask):
        return None
    injection = layer.build_injection_matrix(estimate.system, before)
    x = np.zeros_like(estimate.system.x)
    x[layer.dofs[layer.is_selected]] = (after.x - before.x)[layer.is_selected]
    A = injection @ (after.A.tocsr() - before.A.tocsr()) @ injection.T
    return SystemChange(A.tocsr(), injection @ (after.b - before.b), x)


def _assemble_system(estimate: PEnrichmentEstimate, embedding: Embedding) -> System:
    if isinstance(estimate.model, FormModel):  # its check of the constraints needs the whole mesh
        rule = estimate.problem.basis.quadrature
        return estimate.model.assemble_on_basis(embedding.space.build_basis(at_least=rule))
    return estimate.model.assemble_system(embedding)[0]
