"""The L2 projection and the nodal interpolation of V⁺ onto the trial space."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from ..fem.assembly import assemble_mass_matrix
from ..fem.embedding import Embedding
from ..linalg.solvers import as_inverse_operator, create_solver
from .base import OperatorProjection


class NodalProjection(OperatorProjection):
    """Interpolation at the nodes of the trial space."""

    preserves_modes = False

    def __init__(self, embedding: Embedding) -> None:
        super().__init__(embedding.prolongation, aslinearoperator(embedding.restriction))


class L2Projection(OperatorProjection):
    """The orthogonal projection in L2; `dirichlet_mask` (N,) marks the constrained trial DOFs."""

    preserves_modes = False

    def __init__(self, embedding: Embedding, dirichlet_mask: np.ndarray) -> None:
        space, prolongation = embedding.space, embedding.prolongation
        mass = sp.kron(assemble_mass_matrix(space).tocsr(), sp.eye(space.component_count), "csr")
        moments = (prolongation.T @ mass).tocsr()
        solver = create_solver(moments @ prolongation, space.mesh.dim())
        inverse = as_inverse_operator(solver, moments.shape[0])
        super().__init__(prolongation, inverse @ aslinearoperator(moments))
        if dirichlet_mask.any():
            self.dirichlet_rows = embedding.restriction[dirichlet_mask]
