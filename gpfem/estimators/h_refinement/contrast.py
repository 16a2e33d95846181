"""Singularities of a flux between materials of very different conductivity."""

import numpy as np
from skfem.element import ElementHdiv

from ...errors import EstimationError
from ...fem.tabulation import FieldTable
from ...linalg.precision import TINY
from ...linalg.scatter import sum_by_index
from ..p_enrichment.cross_points import find_cross_points
from .levels import MeshLevel

# Of the exponent α in u ~ r^α. Above the first, the rounds of local refinement find a singularity
# by themselves. Below the second, the smallest possible cells leave two thirds of its error.
_MAX_HIDDEN_EXPONENT, _MIN_EXPONENT = 0.15, 0.012


def estimate_resistivities(level: MeshLevel, table: FieldTable) -> np.ndarray | None:
    """Each cell's coefficient in the mass matrix of an H(div) field; None for any other field."""
    if not isinstance(table.element, ElementHdiv):
        return None
    system, volumes = level.get_system(), level.space.volumes
    squares = volumes[:, None] * level.compute_mean_squares(table.values).sum(axis=1)
    diagonal = abs(system.constraints.expand_vector(system.A.diagonal()))
    ratios = diagonal[table.dofs] / sum_by_index(table.dofs, squares, len(level.u))[table.dofs]
    # A DOF between two materials has the mean of both, and a prescribed one has none.
    least = np.where(level.dirichlet_mask[table.dofs], np.inf, ratios).min(axis=1)
    return np.where(np.isfinite(least), least, np.median(least)).clip(TINY)


def find_hidden_cross_points(level: MeshLevel) -> np.ndarray:
    """The vertices at which good conductors touch, across a high contrast.

    A flux element insulates them from each other on every moderate mesh, so that no difference
    between two meshes shows the error.
    """
    for table in level.tables if level.mesh.dim() == 2 else ():
        if (resistivities := estimate_resistivities(level, table)) is not None:
            no_constraints = np.zeros(level.space.size, bool)
            vertices, exponent = find_cross_points(level.space, no_constraints, 1 / resistivities)
            if exponent < _MIN_EXPONENT:
                raise EstimationError(
                    "There are no error bars: good conductors touch at a single vertex, across so "
                    "high a contrast that no mesh resolves the flux there. Give the contact a "
                    "width, or a gap."
                )
            if exponent < _MAX_HIDDEN_EXPONENT:
                return vertices
    return np.zeros(0, int)
