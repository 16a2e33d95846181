"""How well a mesh resolves a source: its curvature, and what quadrature may have missed of it.

The constants bound the errors measured with scikit-fem's default rules on peaks, fronts and waves.
"""

from itertools import combinations_with_replacement
from math import factorial

import numpy as np

from ...fem.space import Space
from ...linalg.precision import TINY
from ...linalg.scatter import find_touching_cells
from ...linalg.threads import map_in_threads
from ...meshes.shapes import get_lagrange_shapes
from .errors import UnrecognisedError
from .patches import Patches

# The quadrature error of the source over its derivative jumps: for a smooth source; its factor by
# dimension; the gain from a higher degree; and its exponent in the relative jump, at a front.
_SMOOTH_QUADRATURE_ERROR, _QUADRATURE_FACTOR = 0.006, {1: 1, 2: 1, 3: 5}
_HIGH_ORDER_GAIN, _FRONT_EXPONENT = 5, 5
_LINE_JUMP_FACTOR = 3  # on a line with a higher degree, the jumps understate a front by this
# Derivative jumps over the source, in L2, above which quadrature may have missed any amount: in
# general, and on a line with linear and with higher elements.
_MAX_ROUGHNESS, _MAX_LINE_ROUGHNESS = 0.5, (0.4, 0.35)
# A source is steep at the boundary if it exceeds all interior values by this factor, at more than
# this fraction of the boundary's nodes and, by dimension, this many.
_WALL_GROWTH, _WALL_FRACTION, _MIN_WALL_NODES = 1.2, 1 / 20, {1: 0, 2: 4, 3: 40}
_SAME_SIGN_FRACTION = 0.999  # of a stencil's weight; a logarithm needs one sign
_LOG_FLOOR = 1e-9  # of the largest value; keeps the logarithm finite
_MAX_LOG_CURVATURE = 0.4  # quadratic less linear extrapolation; it is 0 for an exponential layer
# A peak is isolated if the derivative jumps three cells away are below this fraction of its own.
_ISOLATION, _PEAK_RINGS = 0.3, 3
# Of the largest source: a jump below the first is noise in a polynomial source, and one below the
# second is the tail of any larger jump at a wall.
_MIN_PEAK_JUMPS = np.array([1e-5, 0.1])
_QUANTILE = 0.9  # of those jumps; a front crosses more of the cells than that leaves out
# As fractions of an isolated peak's height, reached where it is about a cell wide: its derivative
# jump for higher elements; and, together with an undershoot around it, that jump for higher
# elements and by dimension for linear ones.
_MAX_HIGH_ORDER_JUMP, _MAX_UNDERSHOOT = 0.17, 0.05
_MAX_RINGING_JUMP, _MAX_LINEAR_JUMP = 0.1, {2: 0.25, 3: 0.3}


def estimate_curvature(space: Space, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a nodal field of degree p misses of a smooth one, estimated from neighbouring cells.

    Averaged at the vertices, the cells' p-th derivatives have a slope: the next derivative.

    Returns
    -------
    The missing part at each cell's nodes of degree p + 1, (n, cells); and how much the cell's own
    top term differs from the average, (cells,).
    """
    p, refdom, nodes = space.shapes.degree, space.mesh.refdom, space.shapes.nodes
    centre, enriched_nodes = (
        refdom.p.mean(axis=1, keepdims=True),
        get_lagrange_shapes(refdom, p + 1).nodes,
    )
    t, linear, dim = space.cells[: refdom.nnodes], get_lagrange_shapes(refdom, 1), refdom.dim()
    X = np.hstack([refdom.p, enriched_nodes, nodes])
    hats, kept = linear.evaluate_values(X).T, space.shapes.evaluate_values(enriched_nodes).T
    offset_weights = (
        space.geometry.shapes.evaluate_values(X).T - space.geometry.shapes.evaluate_values(centre).T
    )
    cell_derivatives = np.empty((dim**p, 1, t.shape[1]), f.dtype)

    def weight_derivatives(part: slice) -> list[np.ndarray]:
        local = space.gather_local(f, part)
        for order in range(1, p + 1):
            slopes = space.evaluate_gradients(local, nodes if order < p else centre, part).swapaxes(
                0, 1
            )
            local = slopes.reshape(len(slopes), -1, slopes.shape[-1])
        cell_derivatives[:, 0, part] = local[0]
        y = offset_weights[: len(t)] @ space.geometry.nodes[..., part]
        return [values * space.volumes[part] for values in (*local[0], *y)]

    sums = space.sum_tiles(weight_derivatives, dim**p, slice(len(t)))
    sums /= np.maximum(space.node_volumes, TINY)
    means, offsets = sums[: dim**p], np.ascontiguousarray(sums[dim**p :].real)

    def evaluate_top_term(derivatives: np.ndarray, y: np.ndarray, span: slice) -> np.ndarray:
        terms = hats[span] @ derivatives
        for _ in range(p):
            terms = terms.reshape(dim, -1, *terms.shape[1:])
            terms = np.einsum("dk...,d...->k...", terms, y[:, span])
        return terms[0] / factorial(p)

    correction, derivative_jumps = (
        np.empty((enriched_nodes.shape[1], t.shape[1]), f.dtype),
        np.empty(t.shape[1]),
    )
    reference_gradients = linear.evaluate_gradients(centre)[..., 0]

    def fill_tile(part: slice) -> None:
        vertices = t[:, part].astype(np.intp)
        differences = means.take(vertices, 1) - cell_derivatives[..., part]
        y = offset_weights @ space.geometry.nodes[..., part]
        derivative_jumps[part] = abs(evaluate_top_term(differences, y, slice(len(t)))).mean(axis=0)
        # An average belongs to the centre of its cells, which is off the vertex.
        slopes = np.einsum(
            "ijc,iw->jwc",
            space.geometry[part].compute_metric(centre)[0][:, :, 0],
            reference_gradients,
        )
        shifts = np.einsum("jvc,jwc->vwc", offsets.take(vertices, 1), slopes)
        shifts /= np.maximum(abs(shifts).sum(axis=1).max(axis=0) / 2, 1)
        step = np.einsum("vwc,kwc->kvc", shifts, differences)
        differences = differences + step + np.einsum("vwc,kwc->kvc", shifts, step)
        terms = evaluate_top_term(differences, y, slice(len(t), None))
        correction[:, part] = (terms[: len(kept)] - kept @ terms[len(kept) :]) / (p + 1)

    map_in_threads(fill_tile, space.split_cells(dim**p))
    return correction, derivative_jumps


def estimate_source_error(
    space: Space,
    known: np.ndarray,
    f: np.ndarray,
    derivative_jumps: np.ndarray,
    has_cut_cells: bool,
) -> np.ndarray:
    """A source, (cells,), that acts as the errors of extrapolation and of quadrature may.

    `has_cut_cells` says that f jumps inside cells.
    """
    dim, higher = space.mesh.dim(), space.shapes.degree > 1
    ratio = np.minimum(
        (_LINE_JUMP_FACTOR if higher and dim == 1 else 1)
        * derivative_jumps
        / max(abs(f).max(), TINY),
        1,
    )
    rule = _QUADRATURE_FACTOR[dim] / (_HIGH_ORDER_GAIN if higher and dim > 1 else 1)
    is_extrapolated = find_touching_cells(space.cells, ~known)
    total = 2 * derivative_jumps * ratio**space.shapes.degree * is_extrapolated
    # Small errors add up as a random walk. Large ones can line up along a front.
    for error, power in (
        ((_SMOOTH_QUADRATURE_ERROR * rule + has_cut_cells / 2) * derivative_jumps, 1),
        (2 * rule * derivative_jumps * ratio**_FRONT_EXPONENT, 0.5),
    ):
        masses = error * space.volumes
        total += error * (np.linalg.norm(masses) / max(masses.sum(), TINY)) ** power
    return total


def check_resolved(
    space: Space,
    patches: Patches,
    known: np.ndarray,
    f: np.ndarray,
    derivative_jumps: np.ndarray,
    load: np.ndarray,
) -> None:
    """Refuse a source so rough that quadrature may have missed any amount of it."""
    dim, size = space.mesh.dim(), abs(f)
    mean_square = space.node_volumes @ size**2 / len(space.shapes)
    roughness = np.sqrt(space.volumes @ derivative_jumps**2 / mean_square)
    if roughness > (_MAX_ROUGHNESS if dim > 1 else _MAX_LINE_ROUGHNESS[space.shapes.degree > 1]):
        raise UnrecognisedError(
            "the source varies too fast for b to say what it is. Refine the mesh, or name the "
            "subdomains on which it jumps"
        )
    if dim > 1 and _has_unresolved_peak(space, known, f, derivative_jumps):
        raise UnrecognisedError(
            "the source has a peak that is narrower than a cell, so b cannot say how strong it "
            "is. Refine the mesh there"
        )
    # Towards a wall, the logarithm of a layer is straight. That of a singularity bends up.
    is_steep = size[~known] > max(size.max() / 2, _WALL_GROWTH * size[known].max(initial=0))
    min_count = max(_WALL_FRACTION * np.sum(~known), _MIN_WALL_NODES[dim])
    if is_steep.sum() > min_count:
        means = (load / space.node_volumes if space.shapes.degree == 1 else f)[known]
        line, signs = patches.build_extrapolation(known, 1), np.sign(means.real)
        is_steep &= abs(abs(line) @ signs) > _SAME_SIGN_FRACTION * (abs(line) @ abs(signs))
        log_curvature = (patches.build_extrapolation(known, 2) - line) @ np.log(
            abs(means) + _LOG_FLOOR * abs(means).max()
        )
        if np.sum(is_steep & (log_curvature > _MAX_LOG_CURVATURE)) > min_count:
            raise UnrecognisedError("the source seems to be singular along the boundary")


def _has_unresolved_peak(
    space: Space, known: np.ndarray, f: np.ndarray, derivative_jumps: np.ndarray
) -> bool:
    """Whether the sharpest interior feature of `f`, less its smooth background, is a spike."""
    cells = space.cells
    is_inside = ~find_touching_cells(cells, ~known)  # extrapolation adds to the other cells' jumps
    peak = np.argmax(derivative_jumps * is_inside)
    limit = _ISOLATION * derivative_jumps[peak]
    if not is_inside[peak] or derivative_jumps.mean() > limit:
        return False
    if derivative_jumps[peak] < np.clip(derivative_jumps.max(), *abs(f).max() * _MIN_PEAK_JUMPS):
        return False
    is_inner, is_reached = np.zeros((2, space.size), bool)
    is_reached[cells[:, peak]] = True
    for _ in range(_PEAK_RINGS):
        is_inner[is_reached] = True
        is_reached[cells[:, find_touching_cells(cells, is_inner)]] = True
    is_outer = is_reached & ~is_inner
    outer_cells = np.flatnonzero(find_touching_cells(cells, is_outer) & is_inside)
    outer_cells = outer_cells[is_reached[cells[:, outer_cells]].all(axis=0)]
    if not len(outer_cells) or np.quantile(derivative_jumps[outer_cells], _QUANTILE) > limit:
        return False
    x = space.points[:, is_reached] - space.points[:, cells[0, peak], None]
    x = np.vstack([np.ones(x.shape[1]), x / abs(x).max()])
    quadratics = np.transpose([a * b for a, b in combinations_with_replacement(x, 2)])
    outer, values = is_outer[is_reached], f[is_reached]
    excess = values - quadratics @ np.linalg.lstsq(quadratics[outer], values[outer])[0]
    excess = excess[known[is_reached]]
    height = excess[abs(excess).argmax()]
    jump, is_linear = derivative_jumps[peak] / abs(height), space.shapes.degree == 1
    if not is_linear and jump > _MAX_HIGH_ORDER_JUMP:
        return True
    max_jump = _MAX_LINEAR_JUMP[len(x) - 1] if is_linear else _MAX_RINGING_JUMP
    return jump > max_jump and (excess / height).real.min() < -_MAX_UNDERSHOOT
