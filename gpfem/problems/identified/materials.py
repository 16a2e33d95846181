"""Find the cells of each material from the matrix, and of each constant load from b."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr
from scipy.spatial import cKDTree

from ...linalg.precision import TINY
from ...linalg.scatter import sum_by_index
from ..base import Problem
from .entries import Entries

_MAX_MATERIALS = 64  # each costs a pass over the matrix
_MAX_UNEXPLAINED = 0.5  # of the rows, after that many; more are not the interfaces between them
_MISFIT_MARGIN = 100  # on all entries, over the misfit that one row's fit may have
_MAX_THIN_LAYERS = 4  # materials without an interior node; each costs a relabelling
_RANK_RTOL = 1e-9  # scaled entries and singular values below this are zeros
_RATIO_DECIMALS = 7  # of a logarithm; entries that agree to these belong to one material
_LSQR_RTOL = 1e-14  # a level must be exact for the check that follows
_MIN_MASS_FRACTION = 1e-3  # a node with less of its cells' volume, as in P2, gives no level
# Relative to the largest level: its rounding error, equal values in a cell, and distinct levels.
_LEVEL_NOISE, _EQUAL_LEVEL_RTOL, _DISTINCT_LEVEL_RTOL = 1e-8, 1e-7, 1e-6
_PLATEAU_RTOL = 1e-3  # levels that differ by more are separate plateaus
_MAX_CONSTANT_MISFIT = 9  # times the noise; a larger deviation from the mean rules a constant out
_MIN_CONSTANT_FRACTION = 1 / 20  # of the cells; with fewer constant ones, the load is smooth
_LEVEL_TOLERANCE = 0.1  # the misfit, over the noise, that relabelling aims for
_BATCH_ROWS = 1000  # rows that are fitted at once in the search for a material
_MAX_RELABELLED_CELLS, _MAX_RELABELLING_SWEEPS = 20_000, 50  # bound the cost of a hopeless fit


def find_materials(
    problem: Problem, entries: Entries, terms: np.ndarray, lumped: bool, tolerance: float
) -> np.ndarray | None:
    """Labels of the cells, (cells,), under which the `terms` may have constant coefficients.

    A material is identified by rows that one set of constants explains exactly.
    """
    space, cells, target = problem.space, entries.cells, entries.values
    parts = np.array([entries.compute_local_entries(term, lumped) for term in terms])
    design = np.column_stack([sum_by_index(entries.slots, p, len(target) + 1)[:-1] for p in parts])
    inside = np.repeat(~space.on_boundary, space.component_count)
    counts = np.bincount(entries.rows, minlength=len(inside))
    materials = _find_constants(design, target, entries.rows, inside & (counts > 0), tolerance)
    if not materials:
        return None
    labels = _label_by_nearest(
        space.cells, space.points, [rows // space.component_count for _, rows in materials]
    )
    constants, nodes = np.array([values for values, _ in materials]), space.cells[:, cells]
    for _ in range(_MAX_THIN_LAYERS):
        labels[cells], misfit = _relabel_cells(
            labels[cells], constants, parts, entries.slots, target, nodes, tolerance
        )
        is_misfit = abs(misfit[:-1]) > _MISFIT_MARGIN * tolerance
        thin = _find_thin_material(design[is_misfit], target[is_misfit], constants)
        if thin is None:
            break
        constants = np.vstack([constants, thin])
    return None if is_misfit.any() else labels


def _find_thin_material(
    design: np.ndarray, target: np.ndarray, constants: np.ndarray
) -> np.ndarray | None:
    """A layer with no node inside it shows in single entries, as a multiple of another material.

    Values between those of other materials are skipped: cells that an interface cuts have them.
    """
    multiples = design @ constants[-1]
    ratios = (target / np.where(abs(multiples) > _RANK_RTOL, multiples, np.nan)).real
    others = (constants[:, 0] / constants[-1, 0]).real
    ratios = np.log(ratios[(ratios > 0) & ((ratios < others.min()) | (ratios > others.max()))])
    _, first, counts = np.unique(
        ratios.round(_RATIO_DECIMALS), return_index=True, return_counts=True
    )
    ratios = ratios[first[counts > 2]]
    return np.exp(ratios[np.argmax(abs(ratios))]) * constants[-1] if len(ratios) else None


def fit_levels(
    nodes: np.ndarray, parts: np.ndarray, groups: np.ndarray, load: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The density, constant on each of the `groups` of cells or facets, that fits the load best.

    Parameters
    ----------
    nodes, parts
        The nodes of each cell, and the integrals of their shapes there, (n, cells).
    load, weights
        By node.
    """
    entries = (parts * weights[nodes]).ravel(), (nodes.ravel(), np.tile(groups, len(nodes)))
    design = sp.csr_matrix(entries, (len(load), groups.max() + 1))
    scale = 1 / np.maximum(abs(design).T @ np.ones(len(load)), TINY)
    design.data *= scale[design.indices]
    return (scale * lsqr(design, weights * load, atol=_LSQR_RTOL, btol=_LSQR_RTOL)[0])[groups]


def find_levels(
    nodes: np.ndarray,
    parts: np.ndarray,
    groups: np.ndarray,
    load: np.ndarray,
    noise: np.ndarray,
    points: np.ndarray,
) -> tuple[np.ndarray | None, bool]:
    """The density on each cell or facet, if it takes a few constant values; see `fit_levels`.

    If not, the flag says whether it seems to, but with jumps that cut through cells.
    """
    masses, sizes = (
        sum_by_index(nodes, parts, len(load)),
        sum_by_index(nodes, abs(parts), len(load)),
    )
    known = (sizes > 0) & np.isfinite(noise)
    has_mass = known & (
        abs(masses) > _MIN_MASS_FRACTION * sum_by_index(nodes, parts.sum(axis=0), len(load))
    )
    if not has_mass.any():
        return None, False
    ratios = np.where(has_mass, load, np.nan) / np.where(has_mass, masses, 1)
    scale = np.nanmax(abs(ratios)) or 1.0
    weights = known / (noise + _LEVEL_NOISE * scale * sizes + ~known)  # a misfit of 1 is the limit

    first, *others = (ratios[row] / scale for row in nodes[np.argsort(-abs(parts[:, 0]))[:3]])
    level = first[
        np.all([abs(other - first) < _EQUAL_LEVEL_RTOL for other in (first, *others)], axis=0)
    ]
    if (
        groups.any()
        or np.nanmax(abs(ratios - np.nanmean(ratios)) * masses * weights) < _MAX_CONSTANT_MISFIT
    ):
        density = fit_levels(nodes, parts, groups, load, weights)
        if abs(weights * (load - sum_by_index(nodes, parts * density, len(load)))).max() < 1:
            return density, False
    if len(level) < _MIN_CONSTANT_FRACTION * nodes.shape[1]:
        return None, False
    plateaus = abs(level - level[0]).max() > _PLATEAU_RTOL
    # A thin part has no cell away from its edge. Its level is likely zero, or the highest.
    level = np.sort(np.append(level, [0, ratios[np.nanargmax(abs(ratios))] / scale]))
    level = level[np.append(True, abs(np.diff(level)) > _DISTINCT_LEVEL_RTOL)]
    if len(level) > _MAX_MATERIALS:
        return None, False
    labels = _label_by_nearest(
        nodes,
        points,
        [np.flatnonzero(abs(ratios / scale - v) < _DISTINCT_LEVEL_RTOL) for v in level],
    )
    labels, misfit = _relabel_cells(
        labels,
        scale * level[:, None],
        (parts * weights[nodes]).T[None],
        nodes.T,
        load * weights,
        nodes,
        _LEVEL_TOLERANCE,
    )
    return (
        (scale * level[labels], False) if abs(misfit).max() < _MISFIT_MARGIN else (None, plateaus)
    )


def _label_by_nearest(
    nodes: np.ndarray, points: np.ndarray, insides: list[np.ndarray]
) -> np.ndarray:
    """Label each cell by a node of its own inside a material (the last), or by the nearest."""
    of_node = np.full(points.shape[1], -1)
    for label, indices in enumerate(insides):
        of_node[indices] = label
    labels, inside = of_node[nodes].max(axis=0), np.flatnonzero(of_node >= 0)
    centres = points[:, nodes[:, labels < 0]].mean(axis=1).T
    tree = cKDTree(points[:, inside].T, balanced_tree=False)
    labels[labels < 0] = of_node[inside[tree.query(centres)[1]]]
    return labels


def _find_constants(
    design: np.ndarray,
    target: np.ndarray,
    rows: np.ndarray,
    pending: np.ndarray,
    tolerance: float,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Sets of constants with the rows of `pending` that they explain, the largest set last."""
    found: list[tuple[np.ndarray, np.ndarray]] = []
    counts = np.bincount(rows, minlength=len(pending))
    starts, offsets = np.cumsum(counts) - counts, np.arange(counts.max())
    untried = pending & (counts > design.shape[1])
    for _ in range(_MAX_MATERIALS):
        remaining = np.flatnonzero(untried & pending)
        batch = remaining[:: len(remaining) // _BATCH_ROWS + 1]
        if not len(batch):
            break
        is_entry = offsets < counts[batch, None]
        where = np.where(is_entry, starts[batch, None] + offsets, 0)
        G, y = design[where] * is_entry[..., None], (target[where] * is_entry)[..., None]
        scale = np.maximum(abs(G).max(axis=1, keepdims=True), TINY)
        constants = np.linalg.pinv(G / scale, _RANK_RTOL) @ y / scale.transpose(0, 2, 1)
        exact = abs(G @ constants - y).max(axis=(1, 2)) < tolerance
        untried[batch[~exact]] = False
        if not exact.any() and not found:
            break
        sizes = np.log(abs(constants[exact, 0, 0]) + TINY).round(_RATIO_DECIMALS - 2)
        if len(np.unique(sizes)) > 2 * _MAX_MATERIALS:  # a coefficient for each cell
            return []
        if exact.any():
            k = np.argmax(exact * counts[batch])  # the row with most entries is the most reliable
            untried[batch[k]] = False
            is_misfit = abs(design @ constants[k, :, 0] - target) > _MISFIT_MARGIN * tolerance
            explained = np.flatnonzero(
                pending & (np.bincount(rows[is_misfit], minlength=len(pending)) == 0)
            )
            if len(explained) > 1 or counts[batch[k]] > design.shape[1] + 1:
                found.append((constants[k, :, 0], explained))
                pending[explained] = False
    if len(found) == _MAX_MATERIALS and np.mean(pending[counts > 0]) > _MAX_UNEXPLAINED:
        return []
    return sorted(found, key=lambda material: len(material[1]))


def _relabel_cells(
    labels: np.ndarray,
    constants: np.ndarray,
    parts: np.ndarray,
    slots: np.ndarray,
    target: np.ndarray,
    nodes: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Relabel cells greedily, never two neighbours at once; the labels and the misfit left.

    Cell c adds ``constants[labels[c]] @ parts[:, c]`` to the `target` at ``slots[c]``. A slot
    past the end is ignored, and its parts must be zero.
    """
    added = np.einsum("tck,ct->ck", parts, constants[labels])
    misfit = np.append(target, 0) - sum_by_index(slots, added, len(target) + 1)
    cells = np.flatnonzero((abs(misfit) > _MISFIT_MARGIN * tolerance)[slots].any(axis=1))[
        :_MAX_RELABELLED_CELLS
    ]
    slots, nodes, index = slots[cells], nodes[:, cells], np.arange(len(cells))
    options = np.einsum("tck,mt->mck", parts[:, cells], constants)
    for _ in range(_MAX_RELABELLING_SWEEPS):
        changes = options - options[labels[cells], index]
        gains = (abs(misfit[slots]) ** 2 - abs(misfit[slots] - changes) ** 2).sum(axis=2)
        best, gain = gains.argmax(axis=0), gains.max(axis=0)
        rank, max_rank = np.argsort(np.argsort(gain)), np.zeros(nodes.max(initial=0) + 1, int)
        np.maximum.at(max_rank, nodes.ravel(), np.tile(rank, len(nodes)))
        chosen = np.flatnonzero((gain > tolerance**2) & (max_rank[nodes] == rank).all(axis=0))
        if not len(chosen):
            break
        misfit -= sum_by_index(slots[chosen], changes[best[chosen], chosen], len(misfit))
        labels[cells[chosen]] = best[chosen]
    return labels, misfit
