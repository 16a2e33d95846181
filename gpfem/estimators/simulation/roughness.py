"""Jumps between cells: a measure of a solution's error that needs no second solution.

Their squares shrink by 4 or more from one mesh to the next if the solution is smooth. At an r^λ
singularity they shrink by 4^λ, as the pollution error does, and in an unstable run they grow.
"""

import numpy as np
import scipy.sparse as sp

from ...linalg.precision import TINY
from ..h_refinement.fields import find_gradient_null_space
from ..h_refinement.levels import LevelPair, MeshLevel

_ROUNDOFF_FLOOR = 1e-7  # of a field's values; smaller jumps may come from rounding or a solver


def measure_jump_ratio(pair: LevelPair) -> float:
    """The largest ratio, over the fields, of the fine level's squared jumps to the coarse one's."""
    coarse, fine = (compute_squared_jumps(level).sum(axis=1) for level in (pair.coarse, pair.fine))
    return float((fine / np.maximum(coarse, TINY))[coarse > 0].max(initial=0))


def compute_squared_jumps(level: MeshLevel) -> np.ndarray:
    """Each field's jumps in value and gradient at the vertices of each cell, (fields, cells).

    They are scaled like the energy error of a first field that has a gradient, and like the L2
    error of any other, such as a pressure.
    """
    space, t, out = level.space, level.mesh.t, []
    corners, widths = level.mesh.refdom.p, space.volumes ** (1 / level.mesh.dim())
    incidence = sp.csc_matrix((np.ones(t.size), t.ravel(), np.arange(t.size + 1)))
    valences = np.maximum(incidence.getnnz(axis=1), 1)[:, None]
    for index, table in enumerate(level.tables):
        local = table.evaluate_field(level.u).transpose(1, 2, 0)
        jets = [local[: len(t)]]
        has_gradient = not len(find_gradient_null_space(level, [table]))
        if has_gradient:
            jets += list(space.evaluate_gradients(local, corners))
        squares = np.zeros(t.shape[1])
        for order, jet in enumerate(jets):
            values = jet.swapaxes(1, 2).reshape(t.size, -1)
            jumps = values - (incidence @ values / valences)[t.ravel()]
            weights = widths**2 if order else 1
            squares += weights * (abs(jumps) ** 2).reshape(*t.shape, -1).sum(axis=(0, 2))
        squares[squares < (_ROUNDOFF_FLOOR * abs(local).max()) ** 2] = 0
        out.append(space.volumes * squares / (widths**2 if has_gradient and not index else 1))
    return np.array(out)
