"""The energy norm, cell by cell."""

import numpy as np

from ..linalg.memo import cache_by_argument
from ..linalg.precision import TINY
from ..linalg.scatter import take_columns
from .space import Space
from .system import System


def compute_cell_energies(space: Space, system: System, fields: np.ndarray) -> np.ndarray:
    """The matrix gives the total, which is divided between cells by stiffness times ∫|∇e|²."""
    gradient_squares, fields = (
        space.compute_squared_norms(fields, derivative=True),
        system.constraints.reduce_vector(fields),
    )
    reduce_sum = space.partition.reduce_sum
    total = abs(reduce_sum(np.vdot(fields, system.A @ fields)))
    # Most of a cell's nodes other than its vertices lie in the cell's own material.
    stiffness = np.ma.masked_invalid(estimate_stiffness(space, system))
    mean = reduce_sum(stiffness.filled(0).sum()) / max(reduce_sum(stiffness.count()), 1)
    weights = gradient_squares * np.ma.median(stiffness, axis=0).filled(mean)
    return total * weights / max(reduce_sum(weights.sum()), TINY)


def estimate_stiffness(space: Space, system: System) -> np.ndarray:
    """The diagonal over the Laplacian's at each cell's nodes other than vertices; NaN if fixed."""
    unit = assemble_laplace_diagonal(space)
    diagonal = system.constraints.expand_vector(abs(system.A.diagonal()), np.nan)
    if space.components:
        diagonal = diagonal.reshape(space.size, -1).mean(axis=1)
    np.divide(diagonal, unit, out=diagonal, where=unit > 0)
    return take_columns(diagonal, space.cells[space.mesh.refdom.nnodes :])


@cache_by_argument
def assemble_laplace_diagonal(space: Space) -> np.ndarray:
    """∫|∇φ|² at the nodes other than vertices, and zero at those."""
    (X, W), inner = space.quadrature, slice(space.mesh.refdom.nnodes, None)
    reference = space.shapes.evaluate_gradients(X)[:, inner]
    products = np.einsum("inq,jnq,q->nijq", reference, reference, W)
    if space.geometry.affine:
        products = products.sum(axis=-1, keepdims=True)

    def compute_diagonals(part: slice) -> list[np.ndarray]:
        inverse, det = space.geometry[part].compute_metric(X)
        metric = np.einsum("ikqc,jkqc->ijqc", inverse * det, inverse)
        return [np.tensordot(products, metric, 3)]

    return space.layout.sum_shared(space.sum_tiles(compute_diagonals, len(X), inner)[0])
