"""Second-order operators from reference tensors, with no form to call for each pair of shapes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ..linalg.matrix_free import CellMatrices, MatrixFreeOperator, assemble_cell_matrices
from ..linalg.memo import cache_by_argument
from ..linalg.scatter import join_tiles, take_columns
from ..meshes.geometry import Geometry
from ..meshes.shapes import Rule, Shapes
from .space import Space

_SMALL = 100_000  # entries of cell matrices, below which it pays to assemble them


def build_cell_matrices(
    shapes: Shapes, geometry: Geometry, rule: Rule, terms: np.ndarray, fields: Callable
) -> CellMatrices:
    """The matrices of ∫ Σₜ fieldsₜ termsₜ[i, a, j, b] ∂ₐvᵢ ∂_b uⱼ, where ∂₀ is the identity.

    Parameters
    ----------
    terms
        Shape (t, width, dim + 1, width, dim + 1).
    fields
        From a slice of the cells to (t, q, cells) at the points of the rule; q and cells may be 1.
    """
    (X, W), count = rule, geometry.nodes.shape[-1]
    left, right = (
        _select_derivative_orders(terms.any(axis=(0, 1, 3, 4))),
        _select_derivative_orders(terms.any(axis=(0, 1, 2, 3))),
    )
    terms = terms[:, :, left, :, right]

    def compute_factors(part: slice) -> np.ndarray:
        inverse, det = geometry[part].compute_metric(X)
        pullback = np.zeros((len(X) + 1, inverse.shape[1] + 1, *det.shape))
        pullback[0, 0], pullback[1:, 1:] = 1, inverse
        factors = np.tensordot(terms, fields(part), (0, 0))
        factors = np.einsum("kaqc,iajbqc->ikjbqc", pullback[left, left] * det, factors)
        return np.einsum("mbqc,ikjbqc->ikjmqc", pullback[right, right], factors, order="C")

    width = max(terms[0].size, len(X) ** 2) * (1 if geometry.affine else len(W))
    out = join_tiles(count, width, compute_factors)
    jets = np.concatenate([shapes.evaluate_values(X)[None], shapes.evaluate_gradients(X)]).swapaxes(
        1, 2
    )
    return CellMatrices(jets[left] * W[:, None], out, jets[right])


def assemble_operator(
    space: Space, cells: CellMatrices, stored: np.ndarray | bool = False, is_reused: bool = True
) -> MatrixFreeOperator:
    """The sum of the `cells`' matrices. Those in the mask are `stored`, or all if they are few.

    If it `is_reused` for many products, its cells are sorted by position.
    """
    dofs, size = get_cell_dofs(space, space.cells), space.component_count * space.size
    stored = np.broadcast_to(stored | (dofs.size * dofs[..., 0].size < _SMALL), dofs.shape[-1])
    A = assemble_cell_matrices(cells, np.flatnonzero(stored), dofs, size)
    if stored.all():
        return MatrixFreeOperator(A)
    order = space.geometry.order if is_reused else np.arange(len(stored))
    if stored.any():
        order = order[~stored[order]]
    if stored.any() or is_reused:
        cells = replace(cells, factors=take_columns(cells.factors, order))
        dofs = take_columns(dofs, order)
    return MatrixFreeOperator(A, cells, dofs, dofs, order)


def assemble_diagonal_blocks(space: Space, cells: CellMatrices) -> sp.csr_matrix:
    """The entries of the sum of the `cells`' matrices that couple a node to itself."""
    count = space.component_count
    blocks = space.sum_tiles(
        lambda part: cells.compute_diagonal_blocks(part).reshape(count**2, len(space.shapes), -1),
        count**2,
    ).reshape(count, count, -1)
    entries = blocks.transpose(2, 0, 1), np.arange(space.size), np.arange(space.size + 1)
    return sp.bsr_matrix(entries, (count * space.size,) * 2).tocsr()


def get_cell_dofs(space: Space, nodes: np.ndarray) -> np.ndarray:
    """The DOFs at `nodes` (n, cells), (width, n, cells)."""
    if space.component_count == 1:
        return nodes[None]
    return (
        space.component_count * nodes
        + np.arange(space.component_count, dtype=np.int32)[:, None, None]
    )


@cache_by_argument
def assemble_mass_matrix(space: Space) -> MatrixFreeOperator:
    """∫ u v between the nodes."""
    term = np.zeros((1, 1, space.mesh.gdim() + 1, 1, space.mesh.gdim() + 1))
    term[0, 0, 0, 0, 0] = 1
    cells = build_cell_matrices(
        space.shapes, space.geometry, space.quadrature, term, get_unit_coefficient
    )
    return assemble_operator(space.scalar, cells)


def get_unit_coefficient(_: slice) -> np.ndarray:
    """The field of one term with coefficient 1."""
    return np.ones((1, 1, 1))


def _select_derivative_orders(used: np.ndarray) -> slice:
    """The value, the derivatives or both: whichever are `used`."""
    return slice(0 if used[0] else 1, None if used[1:].any() else 1)
