"""Tell how a load vector was integrated: by quadrature, from an interpolant, or lumped.

With linear elements the three differ by as much as the discretisation error. On an irregular mesh,
only the right rule explains b by a smooth source. On a uniform mesh, all three do.
"""

from enum import Enum
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from ...fem.assembly import assemble_mass_matrix
from ...fem.space import Space
from ...linalg.scatter import find_touching_cells
from ...linalg.threads import map_in_threads
from ...meshes.shapes import Rule
from .patches import Patches

_STENCIL_COUNT = 6  # each is fitted by all three rules
_STENCIL_DEGREES = {1: 4, 2: 5, 3: 3}  # of the source on a stencil, by dimension
_NODES_PER_TERM = 2  # in a stencil
_UNIFORM_RTOL = 1e-6  # cell volumes that differ by less are equal
# A rule is rejected if its misfits exceed the best rule's: by this factor on average, which is a
# log-likelihood ratio of over 20, and on this fraction of the stencils.
_MIN_MISFIT_RATIO, _MIN_AGREEMENT = 1.2, 0.8
# If polynomials leave this fraction of the load, it has a peak, and Gaussians of these widths in
# cells are tried. Their likelihoods differ more by chance, so they need this larger factor.
_PEAK_MISFIT, _GAUSSIAN_WIDTHS, _MIN_PEAK_MISFIT_RATIO = 0.01, (1.2, 1.7, 2.4), 1.4
_RANK_RTOL = 1e-9  # singular values of those Gaussians below this are rounding errors


class LoadRule(Enum):
    """b is ∫ f φ by the basis's quadrature, M f at the nodes, or that with a lumped M."""

    QUADRATURE = 0
    INTERPOLATED = 1
    LUMPED = 2


def identify_load_rules(
    space: Space, load: np.ndarray, noise: np.ndarray, rule: Rule
) -> set[LoadRule]:
    """The rules that may be behind the `load`, by node. Infinite `noise` masks a node."""
    dim, volumes = space.mesh.dim(), space.volumes
    degree, known = _STENCIL_DEGREES[dim], np.flatnonzero(np.isfinite(noise))
    size = _NODES_PER_TERM * comb(degree + dim, dim)
    if space.shapes.degree > 1 or not space.mesh.elem.nodal_dofs or len(known) < size:
        return set(LoadRule)
    if has_uniform_cells(space) or not np.any(abs(load) > noise):
        return set(LoadRule)
    squares, totals = space.sum_at_nodes(volumes**2)[known], space.node_volumes[known]
    # The stencils go where the cells are irregular and the load is large.
    irregularity = (squares * space.valences[known] / totals**2 - 1).clip(0)
    cumulative = np.cumsum(irregularity * abs(load[known]))
    quantiles = (np.arange(_STENCIL_COUNT) + 0.5) / _STENCIL_COUNT
    x = space.points.take(known, 1)

    def find_nearest(center: int) -> np.ndarray:
        squares = sum((axis - axis[center]) ** 2 for axis in x)
        return known[np.argpartition(squares, size - 1)[:size]]

    centers = np.searchsorted(cumulative, quantiles * cumulative[-1])
    selections = np.array(map_in_threads(find_nearest, centers))
    is_used = np.bincount(selections.ravel(), minlength=space.size) > 0
    cells = np.flatnonzero(find_touching_cells(space.cells, is_used))
    stencils = [_Stencil(space, cells, nodes, rule) for nodes in selections]
    loads, floors = load[selections], np.linalg.norm(noise[selections], axis=1, keepdims=True)
    misfits = np.array([s.fit_polynomial(b) for s, b in zip(stencils, loads, strict=True)])
    rules = _select_rules(misfits + floors, _MIN_MISFIT_RATIO)
    if len(rules) > 1 and np.linalg.norm(misfits) > _PEAK_MISFIT * np.linalg.norm(loads):
        misfits = np.array([s.fit_gaussians(b) for s, b in zip(stencils, loads, strict=True)])
        return rules & _select_rules(misfits + floors, _MIN_PEAK_MISFIT_RATIO) or rules
    return rules


def has_uniform_cells(space: Space) -> bool:
    return bool(np.ptp(space.volumes) < _UNIFORM_RTOL * space.volumes[0])


def _select_rules(misfits: np.ndarray, min_ratio: float) -> set[LoadRule]:
    """The rules that the `misfits`, (stencils, rules), do not reject."""
    logs = np.log(misfits)
    excess = logs - logs[:, [np.argmin(logs.sum(axis=0))]]
    is_rejected = excess.mean(axis=0) > np.log(min_ratio)
    is_rejected &= np.mean(excess >= 0, axis=0) >= _MIN_AGREEMENT
    return {rule for rule in LoadRule if not is_rejected[rule.value]}


class _Stencil:
    """The load at some `nodes`, whose cells are among `cells`, as each rule would integrate it."""

    def __init__(self, space: Space, cells: np.ndarray, nodes: np.ndarray, rule: Rule) -> None:
        cells, (X, W) = cells[np.isin(space.cells[:, cells], nodes).any(axis=0)], rule
        geometry = space.geometry[cells]
        self._rows = 1.0 * (nodes[:, None] == space.cells[:, cells].ravel())
        self._shapes = space.shapes.evaluate_values(X)
        self._weights = W[:, None] * geometry.compute_metric(X)[1]
        self._cell_size = np.mean(self._weights.sum(axis=0) / W.sum()) ** (1 / len(X))
        self._centers = space.points[:, nodes, None, None]
        self._points = geometry.map_points(np.hstack([space.shapes.nodes, X]))

    def fit_polynomial(self, load: np.ndarray) -> np.ndarray:
        """What the best polynomial source leaves of the `load`, under each rule."""
        x = self._points - self._points.mean(axis=(1, 2), keepdims=True)
        x /= abs(x).max(axis=(1, 2), keepdims=True)
        terms: dict[tuple, np.ndarray] = {(): np.ones(x.shape[1:])}
        for degree in range(1, _STENCIL_DEGREES[len(x)] + 1):
            for axes in combinations_with_replacement(range(len(x)), degree):
                terms[axes] = terms[axes[:-1]] * x[axes[-1]]
        designs = np.linalg.qr(self._integrate_sources(np.array(list(terms.values()))))[0]
        return np.linalg.norm(load - np.matvec(designs, load @ designs), axis=1)

    def fit_gaussians(self, load: np.ndarray) -> np.ndarray:
        """The same for random Gaussians at the nodes: the marginal likelihood, as a misfit."""
        squares = np.sum((self._points[:, None] - self._centers) ** 2, axis=0) / self._cell_size**2
        misfits = []
        for width in _GAUSSIAN_WIDTHS:
            vectors, values, _ = np.linalg.svd(self._integrate_sources(np.exp(-squares / width**2)))
            values += _RANK_RTOL * values[:, :1]
            scales = np.exp(np.log(values).mean(axis=1))
            misfits.append(scales * np.linalg.norm(load @ vectors / values, axis=1))
        return np.min(misfits, axis=0)

    def _integrate_sources(self, sources: np.ndarray) -> np.ndarray:
        """From their values, (sources, points, cells), to loads, (rules, nodes, sources)."""
        shapes, weights = self._shapes, self._weights
        nodal, exact = np.split(sources, [len(shapes)], axis=1)
        moments = [shapes @ (weights * f) for f in (exact, shapes.T @ nodal)]
        moments.append(shapes @ weights * nodal)
        return self._rows @ np.reshape(moments, (len(LoadRule), len(sources), -1)).swapaxes(1, 2)


def convert_lumped_load(space: Space, load: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """The lumped `load` as M f. The source is extrapolated to the nodes that are not `is_known`."""
    mass, patches = assemble_mass_matrix(space), Patches(space, space.cells, 0 * space.cells[0])
    lumped = mass @ np.ones(space.size)
    f = np.divide(load, lumped, out=np.zeros_like(load), where=is_known)
    f[~is_known] = patches.build_extrapolation(is_known, 2) @ f[is_known]
    return load + mass @ f - lumped * f
