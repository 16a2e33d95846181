"""Fit one coefficient to each cell, as in topology optimisation and scanned materials."""

import numpy as np
import scipy.sparse as sp

from ...fem.space import Space
from ...linalg.precision import EPS, TINY
from ...linalg.solvers import create_solver
from ...meshes.topology import ensure_topology
from .entries import Entries

# The matrix may leave a few patterns open, as on right triangles. A penalty on the jumps between
# cells decides them: it has this weight, and iterative refinement removes its effect on the rest.
_JUMP_PENALTY, _REFINEMENT_STEPS = 1e-9, 4
_REWEIGHTINGS, _JUMP_FLOOR = 4, 1e-4  # turn that penalty into the sum of the jumps' sizes
_EQUAL_RTOL = 1e-3  # coefficients that differ by less belong to one material
_MIN_DISTINCT_VALUES = 64  # fewer are materials, or cells that an interface cuts
_MIN_GROUPED_FRACTION = 0.98  # of the cells; these equal a neighbour if the materials are grains
_MIN_ROUGHNESS = 0.4  # the median mean jump of a cell over its mean size; 1 for white noise


def fit_cell_coefficients(
    space: Space, entries: Entries, terms: np.ndarray, is_constant: np.ndarray, tolerance: float
) -> np.ndarray | None:
    """The coefficient of each of the `terms` on each cell, (terms, cells), if the fit is exact.

    Terms in the mask `is_constant` have one coefficient for all cells.
    """
    mesh, target = ensure_topology(space.mesh), entries.values
    count, pairs = mesh.nelements, mesh.f2t[:, mesh.f2t[1] >= 0]
    used = entries.slots < len(target)
    cells = np.broadcast_to(entries.cells[:, None], used.shape)[used]
    blocks, jumps, units = [], [], []
    for term, constant in zip(terms, is_constant, strict=True):
        values = entries.compute_local_entries(term, False)[used]
        shape = len(target), 1 if constant else count
        block = sp.csc_matrix((values, (entries.slots[used], cells * (not constant))), shape)
        norms = np.sqrt(block.power(2).T @ np.ones(len(target)))
        if not norms.any():
            return None
        is_seen = norms > EPS * np.median(norms[norms > 0])
        units.append(1 / np.where(is_seen, norms, np.median(norms[is_seen])))
        blocks.append(block @ sp.diags(units[-1]))
        jumps.append(sp.csr_matrix((0, 1)) if constant else _build_jumps(pairs, units[-1]))
    G, J = sp.hstack(blocks, "csr"), sp.block_diag(jumps, "csr")

    # On these, any coefficient has the matrix of its cell means, so that an exact fit is no proof.
    is_linear = len(space.shapes) == mesh.dim() + 1
    normal, weights = G.T @ G, np.ones(J.shape[0])
    if (
        is_linear and np.any(terms[~is_constant, 0, 0, 0, 0]) and len(terms) > 1
    ):  # a reaction would absorb the rest
        return None
    for _ in range(1 + _REWEIGHTINGS * is_linear):
        try:
            solver = create_solver(
                sp.csr_matrix(normal + _JUMP_PENALTY * J.T @ sp.diags(weights) @ J)
            )
        except np.linalg.LinAlgError:
            return None
        solution = np.zeros(G.shape[1], target.dtype)
        for _ in range(_REFINEMENT_STEPS):
            solution += solver.solve(G.T @ (target - G @ solution))
        if abs(G @ solution - target).max() > tolerance:
            return None
        weights = _JUMP_FLOOR**0.5 / np.maximum(abs(J @ solution), _JUMP_FLOOR)
    parts = np.split(solution * np.hstack(units), np.cumsum([len(unit) for unit in units])[:-1])
    coefficients = np.array([np.resize(part, count) for part in parts])
    return None if is_linear and not _is_cell_data(coefficients[0], pairs) else coefficients


def _build_jumps(pairs: np.ndarray, units: np.ndarray) -> sp.csr_matrix:
    """From coefficients in their `units` to the relative jumps between the `pairs` of cells."""
    values = units[pairs] / units[pairs].max(axis=0) * [[1], [-1]]
    starts = 2 * np.arange(pairs.shape[1] + 1)
    return sp.csr_matrix((values.T.ravel(), pairs.T.ravel(), starts), (pairs.shape[1], len(units)))


def _is_cell_data(k: np.ndarray, pairs: np.ndarray) -> bool:
    """Whether `k` is many grains or rough, rather than the cell means of a piecewise smooth one."""
    logs = np.log(abs(k) + TINY)
    if len(np.unique(np.rint(logs / _EQUAL_RTOL))) <= _MIN_DISTINCT_VALUES:
        return False
    cells, jumps = pairs.ravel(), (logs[pairs] - logs[pairs[::-1]]).ravel()
    equal, total, size = (
        np.bincount(cells, values, len(k))
        for values in (abs(jumps) < _EQUAL_RTOL, jumps, abs(jumps))
    )
    roughness = np.median(abs(total) / (size + _EQUAL_RTOL))
    return bool(np.mean(equal > 0) > _MIN_GROUPED_FRACTION or roughness > _MIN_ROUGHNESS)
