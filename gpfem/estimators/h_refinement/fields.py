"""Represent the DOFs of two levels as one field, in discontinuous piecewise polynomials."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.linalg import block_diag

from ...fem.field import Field, assemble_weights
from ...fem.tabulation import FieldTable, get_field_bases
from ...fem.types import Basis
from ...linalg.scatter import sum_by_index
from .levels import LevelPair, MeshLevel

_RANK_ATOL = 1e-7  # singular values of normalised gradients below this are zeros


def build_field(pair: LevelPair, user_pair: LevelPair, restriction: sp.csr_matrix) -> Field:
    """The sum of the two levels of `pair`.

    `user_pair` pairs the user's level with the fine one, and `restriction` gives the user's DOFs.
    """
    user, offset = user_pair.coarse, len(pair.fine.u)

    def build_part(field_indices: list[int], basis: Basis, rows: sp.csr_matrix) -> Field:
        tables = [user.tables[k] for k in field_indices]
        layout = tuple(table.shape for table in tables)
        component_count = (
            None if layout == ((),) else sum(table.values.shape[2] for table in tables)
        )
        trial, space = (
            replace(level.space, components=component_count) for level in (user, pair.fine)
        )
        weights = partial(_assemble_weights, pair, field_indices)
        lift = _build_lift(
            [(pair.fine.tables[k], pair.coarse_tables[k]) for k in field_indices],
            offset,
            rows.shape[1],
        )
        null_space = find_gradient_null_space(user, tables)
        return Field(
            basis, trial, space, user_pair.refinement, rows, weights, lift, (), layout, null_space
        )

    whole = build_part(list(range(len(user.tables))), user.basis, restriction)
    if len(user.tables) == 1:
        return whole
    bases = enumerate(get_field_bases(user.basis))
    parts = (build_part([k], basis, restriction[user.tables[k].indices]) for k, basis in bases)
    return replace(whole, parts=tuple(parts))


def _assemble_weights(pair: LevelPair, field_indices: list[int], assemble: Callable) -> np.ndarray:
    """A functional of all fields, or of one, on both levels."""
    out = []
    for level in pair.fine, pair.coarse:
        if len(field_indices) == len(level.tables):
            out.append(assemble_weights(level.basis, assemble))
        else:
            weights = assemble_weights(get_field_bases(level.basis)[field_indices[0]], assemble)
            out.append(sum_by_index(level.tables[field_indices[0]].indices, weights, len(level.u)))
    return np.concatenate(out)


def find_gradient_null_space(level: MeshLevel, tables: list[FieldTable]) -> np.ndarray:
    """The gradients, (k, components, dim), that no shape function has a part of."""
    space, blocks = level.space, []
    gradients = space.evaluate_shape_gradients(
        np.zeros(1, int), space.shapes.nodes.mean(axis=1, keepdims=True)
    )[..., 0]
    for table in tables:
        values = table.values[0] / abs(table.values[0]).max(axis=(0, 1))
        blocks.append(
            np.einsum("dp,pwn->wdn", gradients / abs(gradients).max(), values).reshape(
                -1, values.shape[2]
            )
        )
    directions, sizes, _ = np.linalg.svd(block_diag(*blocks))
    return directions.T[(sizes > _RANK_ATOL).sum() :].reshape(
        -1, len(directions) // len(gradients), len(gradients)
    )


def _build_lift(
    fields: list[tuple[FieldTable, FieldTable]], offset: int, size: int
) -> sp.csr_matrix:
    """From [fine DOFs; coarse DOFs], which start at `offset`, to the fields' values at nodes."""
    values, columns, lengths = [], [], []
    for fine, coarse in fields:
        both = np.concatenate([fine.values, coarse.values], axis=-1)
        dofs = np.hstack([fine.dofs, offset + coarse.dofs]).astype(np.int32)
        values.append(both.reshape(*both.shape[:2], -1))
        columns.append(np.tile(dofs[:, None], (1, *both.shape[1:3])))
        lengths += [both.shape[-1]] * both.shape[2]
    starts = np.append(0, np.cumsum(np.tile(lengths, both.shape[0] * both.shape[1])))
    entries = np.concatenate(values, -1).ravel(), np.concatenate(columns, -1).ravel(), starts
    lift = sp.csr_matrix(entries, (len(starts) - 1, size))
    lift.eliminate_zeros()
    return lift
