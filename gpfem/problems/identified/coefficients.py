"""Fit the coefficients of a second-order operator to the entries of its matrix."""

from collections.abc import Iterator
from functools import cache, partial, reduce
from itertools import combinations_with_replacement
from math import comb
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lstsq

from ...fem.space import Space
from ...linalg.matrix_free import MatrixFreeOperator
from ...linalg.precision import EPS, TINY
from ...linalg.scatter import find_touching_cells
from ..base import Problem
from .cellwise import fit_cell_coefficients
from .entries import Entries, share_boundary_facet
from .errors import UnrecognisedError
from .materials import find_materials
from .numerical_diffusion import check_diffusion
from .operator import Operator, Regions, label_groups

_DEGREES = (1, 2, 4, 6, 9, 12, 16, 21, 28, 40)  # of polynomial coefficients; each doubles the cost
# The kinds of term are k, isotropic diffusion or Lamé's μ; l, Lamé's λ; K, anisotropy;
# b, advection; and c, reaction. These sets of them may vary in space.
_VARYING_KINDS = ("kl", "c", "b", "klc", "bc", "klbc", "klK", "klKbc")
# The kinds that may differ from cell to cell, each with those that are constant beside them.
_CELL_KINDS = ("kl", ""), ("kl", "c"), ("klc", "")
_MIN_ENTRIES_PER_UNKNOWN = 2  # in such a fit; with fewer it would fit anything
_STALL_DEGREE = 2  # if polynomials up to this degree gain nothing, that fit is tried next
_MAX_UNKNOWNS = 700  # in one fit; its dense least squares then take about 0.1 s
_MAX_LOW_DEGREE_UNKNOWNS = 80  # all such fits together take about 0.1 s
# Misfits are relative to the size of a matrix row.
_EXACT_MISFIT = 1e-11  # what rounding errors leave
_VERIFICATION_MARGIN = 100  # on all entries, over the misfit that the sampled rows may have
_NEGLIGIBLE_MISFIT = 0.05  # over hᵖ; such a misfit is far below the error that is being estimated
_POLYNOMIAL_MISFIT = 1e-4  # over the negligible one; a higher degree would gain nothing
_MIN_IMPROVEMENT = 100  # of polynomials over constants, if a coefficient is smooth
_ZERO_RTOL = 1e-13  # an asymmetry or a fitted term below this is a rounding error
_RANK_RTOL = 1e-12  # singular values and matrix entries below this are zeros
_SPARE_CELLS = 30, 40  # sampled beyond the unknowns: for polynomials, and over dim² for constants
_CORNER_NODES = 8  # sampled at each corner of the bounding box


class _Family(NamedTuple):
    """Operators with these terms, each a polynomial of its degree on each region."""

    regions: Regions
    terms: np.ndarray
    degrees: np.ndarray
    lumped: bool = False


class FitOptions(NamedTuple):
    """What is known of a matrix.

    Attributes
    ----------
    is_mass
        It is the right-hand matrix of an eigenproblem, so it need not be elliptic.
    lumped
        Whether its reaction term is lumped; None if that is unknown.
    low_degree_only
        Whether to skip high degrees and the search for materials, which reads all entries.
    """

    is_mass: bool = False
    lumped: bool | None = None
    low_degree_only: bool = False


class OperatorFit(NamedTuple):
    """An operator that reproduces the user's matrix.

    Attributes
    ----------
    matrix
        That operator on the trial space, as the user assembled it, before condensation, (N, N).
    boundary_misfit
        What it leaves unexplained between the free DOFs on the boundary, (N, N).
    tolerance
        The misfit that was allowed.
    """

    operator: Operator
    matrix: MatrixFreeOperator
    boundary_misfit: sp.coo_matrix
    tolerance: float
    is_lumped: bool = False


def fit_operator(problem: Problem, scale: np.ndarray, options: FitOptions) -> OperatorFit:
    """The simplest operator that reproduces the matrix, Robin terms aside.

    Parameters
    ----------
    scale
        As `compute_entry_scale`, and zero at constrained DOFs, (N,). Misfits are relative to it.
    """
    space, size = problem.space, len(problem.system.b)
    h = space.volumes.min() ** (1 / space.mesh.dim())
    exact = _EXACT_MISFIT + (
        0 if space.geometry.affine else _VERIFICATION_MARGIN * EPS * abs(space.mesh.p).max() / h
    )
    negligible = _NEGLIGIBLE_MISFIT * (size / space.component_count + 1) ** (
        -space.shapes.degree / space.mesh.dim()
    )
    misfits: list[float] = []
    best = None
    check = (lambda operator: operator) if options.is_mass else check_diffusion
    fit_cells = cache(partial(_fit_cells, problem, scale, options, exact))
    for family in _generate_families(problem, scale, exact, options):
        is_stalled = family.degrees.max() > _STALL_DEGREE and min(misfits) > misfits[0] / 2
        if is_stalled and fit_cells():
            break
        tolerance = max(exact, _POLYNOMIAL_MISFIT * negligible) if family.degrees.any() else exact
        operator, misfit = _fit_family(problem, scale, family)
        if operator and misfit < tolerance:
            A, boundary_misfit, misfit = _verify_operator(problem, scale, operator, family.lumped)
            if misfit < _VERIFICATION_MARGIN * tolerance:
                tolerance *= _VERIFICATION_MARGIN
                return OperatorFit(check(operator), A, boundary_misfit, tolerance, family.lumped)
        misfits.append(misfit)
        if operator and family.degrees.any() and misfit <= min(misfits):
            best = operator
    # Polynomials converge to a smooth coefficient. They do not to a jump or a stabilising term.
    if best and min(misfits) < misfits[0] / _MIN_IMPROVEMENT:
        A, boundary_misfit, misfit = _verify_operator(problem, scale, best, False)
        if misfit < negligible:
            return OperatorFit(check(best), A, boundary_misfit, negligible)
    if fit := fit_cells():
        return OperatorFit(check(fit[0]), *fit[1:], _VERIFICATION_MARGIN * exact)
    if np.isinf(misfits[0]):
        raise UnrecognisedError("the mesh has too few interior nodes to check a fit; refine it")
    raise UnrecognisedError(
        "A is not diffusion, advection and reaction, or elasticity, with coefficients that are "
        f"smooth or constant on each material or cell (the best misfit is {min(misfits):.1g}); "
        "or basis= is not the basis that assembled A, although it has the same size"
    )


def _fit_cells(
    problem: Problem, scale: np.ndarray, options: FitOptions, tolerance: float
) -> tuple[Operator, MatrixFreeOperator, sp.coo_matrix] | None:
    """An isotropic operator with coefficients for each cell, as `_verify_operator` checks it."""
    space, (kinds, terms) = problem.space, _list_terms(problem, scale)
    # With advection, such a diffusion is an artificial one.
    if "b" in kinds or options.lumped or options.low_degree_only:
        return None
    # Linear simplices have too few entries to tell a Robin term from their coefficients.
    dim = space.mesh.dim()
    entries = Entries(problem, scale, scale > 0, has_robin=len(space.shapes) > dim + 1)
    for varying, constant in [("c", "")] if options.is_mass else _CELL_KINDS:
        selection = np.isin(kinds, list(varying + constant))
        is_constant = np.isin(kinds[selection], list(constant))
        if len(entries.values) < _MIN_ENTRIES_PER_UNKNOWN * len(entries.cells) * sum(~is_constant):
            continue
        values = fit_cell_coefficients(space, entries, terms[selection], is_constant, tolerance)
        if values is not None:
            regions, series = np.arange(space.mesh.nelements), values[..., *[None] * dim]
            groups = label_groups(space.mesh.subdomains, len(regions))
            operator = Operator(Regions(space, regions), terms[selection], list(series), groups)
            A, boundary_misfit, misfit = _verify_operator(problem, scale, operator, False)
            if misfit < _VERIFICATION_MARGIN * tolerance:
                return operator, A, boundary_misfit
    return None


def _list_terms(problem: Problem, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The terms to try, as in `build_cell_matrices`, and their kinds."""
    dim, component_count, A = (
        problem.space.mesh.dim(),
        problem.space.component_count,
        problem.system.A,
    )
    value, *axes = np.eye(dim + 1)
    slope, same = np.array(axes), np.eye(component_count)

    def apply_to_components(matrix: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ab->iajb", same, matrix)

    def list_symmetric_products(vectors: list[np.ndarray]) -> list[np.ndarray]:
        pairs = combinations_with_replacement(vectors, 2)
        return [np.multiply.outer(a, b) + np.multiply.outer(b, a) for a, b in pairs]

    terms = [
        ("k", apply_to_components(slope.T @ slope)),
        ("c", apply_to_components(np.outer(value, value))),
    ]
    if component_count == dim > 1:
        terms[0] = ("k", terms[0][1] + np.einsum("ja,ib->iajb", slope, slope))
        terms.append(("l", np.einsum("ia,jb->iajb", slope, slope)))
        moduli = list_symmetric_products([strain[1:] for strain in list_symmetric_products(axes)])
        terms += [("K", C) for C in moduli[1:dim] + moduli[dim + 1 :]]  # μ and λ stand for two
    else:
        terms += [("K", apply_to_components(K)) for K in list_symmetric_products(axes)[1:]]
    probe = np.random.default_rng(0).uniform(1, 2, A.shape[0])
    if np.any(
        abs(A @ probe - A.T @ probe) * problem.system.constraints.reduce_vector(scale) ** 2
        > _ZERO_RTOL
    ):
        terms += [("b", apply_to_components(np.outer(value, axis))) for axis in axes]
    return np.array([kind for kind, _ in terms]), np.array([term for _, term in terms])


def _generate_families(
    problem: Problem, scale: np.ndarray, tolerance: float, options: FitOptions
) -> Iterator[_Family]:
    """Simplest first. On a uniform mesh, a lumped mass is indistinguishable from anisotropy."""
    space, (kinds, terms) = problem.space, _list_terms(problem, scale)
    lumpings = (False, True)[: 1 + (space.shapes.degree == 1)]
    if options.lumped is not None:
        lumpings = (options.lumped,)
    selections = [kinds == "c"] * options.is_mass + [kinds != "K", kinds != ""]
    choices = [(terms[selection], lumped) for selection in selections for lumped in lumpings]
    named = label_groups(space.mesh.subdomains, space.mesh.nelements)
    regions = Regions(space, named)
    for selection, lumped in choices:
        yield _Family(regions, selection, np.zeros(len(selection), int), lumped)

    if not options.low_degree_only:
        entries = Entries(problem, scale, scale > 0)
        for selection, lumped in choices:
            found = find_materials(problem, entries, selection, lumped, tolerance)
            if found is not None:
                labels = np.unique(found * (named.max() + 1) + named, return_inverse=True)[1]
                degrees = np.zeros(len(selection), int)
                yield _Family(Regions(space, labels), selection, degrees, lumped)

    if options.lumped:
        return
    if "l" in kinds:
        kinds, terms = kinds[kinds != "K"], terms[kinds != "K"]
    candidates = {
        tuple(p * np.isin(kinds, list(selection))) for p in _DEGREES for selection in _VARYING_KINDS
    }
    max_unknowns = _MAX_LOW_DEGREE_UNKNOWNS if options.low_degree_only else _MAX_UNKNOWNS
    for degrees in sorted(candidates, key=lambda d: (_count_unknowns(space, d), d)):
        if any(degrees) and _count_unknowns(space, degrees) * len(regions.members) <= max_unknowns:
            yield _Family(regions, terms, np.array(degrees))


def _count_unknowns(space: Space, degrees: tuple | np.ndarray) -> int:
    return sum(comb(degree + space.mesh.dim(), degree) for degree in degrees)


def _sample_nodes(family: _Family) -> np.ndarray:
    """A mask of enough nodes in each region to hold the coefficients."""
    space, dim = family.regions.space, family.regions.space.mesh.dim()
    count = _count_unknowns(space, family.degrees) + (
        _SPARE_CELLS[0] if family.degrees.any() else _SPARE_CELLS[1] // dim**2
    )
    sample, rng = np.zeros(space.size, bool), np.random.default_rng(0)
    for cells in family.regions.members:
        sample[space.cells[:, rng.choice(cells, min(len(cells), count), replace=False)]] = True
    if family.degrees.any():  # polynomials extrapolate badly, above all into corners
        corners = 2 * np.indices([2] * dim).reshape(dim, -1).T - 1
        ends = np.argpartition(corners @ space.points, min(_CORNER_NODES, space.size - 1), axis=1)[
            :, :_CORNER_NODES
        ]
        sample[space.cells[:, np.isin(space.cells, ends).any(axis=0)]] = True
    return sample


def _fit_family(
    problem: Problem, scale: np.ndarray, family: _Family
) -> tuple[Operator | None, float]:
    """Least squares on a sample of the rows; and the largest misfit there."""
    (regions, terms, degrees, lumped), space = family, problem.space
    entries = Entries(
        problem, scale, np.repeat(_sample_nodes(family), space.component_count) & (scale > 0)
    )
    dim, count, target = space.mesh.dim(), len(regions.members), entries.values
    unknowns = _count_unknowns(space, degrees) * count
    # The diagonal determines only the reaction, so it is no check on any other polynomial.
    is_reaction = terms[:, 0, 0, 0, 0] != 0
    is_informative = entries.rows < entries.columns + (
        degrees[is_reaction].any() or not degrees.any()
    )
    spare = np.sum(is_informative & (is_reaction.all() | (abs(target) > _RANK_RTOL))) - unknowns
    if spare < (unknowns / 3 if degrees.any() else 1):
        return None, np.inf

    labels = regions.labels[entries.cells]
    masks = [np.indices([degree + 1] * dim).sum(axis=0) <= degree for degree in degrees]
    columns = []
    for term, mask in zip(terms, masks, strict=True):
        if mask.size == 1:
            columns += list(
                entries.sum_by_label(entries.compute_local_entries(term, lumped), labels, count).T[
                    ..., None
                ]
            )
            continue
        design, x = (
            entries.build_design_matrix(term),
            entries.geometry.map_points(problem.basis.X).reshape(dim, -1),
        )
        for label in range(count):
            in_region = np.resize(labels == label, x.shape[1])
            axes = regions.evaluate_chebyshev(label, x[:, in_region], len(mask) - 1)
            factors = [axis[:, powers] for axis, powers in zip(axes, np.nonzero(mask), strict=True)]
            columns.append(design[:, in_region] @ reduce(np.multiply, factors))
    sizes = np.concatenate([[max(abs(c).max(initial=0), TINY)] * c.shape[1] for c in columns])
    G = np.hstack(columns) / sizes
    solution = lstsq(G, target, cond=_RANK_RTOL, lapack_driver="gelsy")[0]
    misfit = abs(G @ solution - target).max() * (1 + unknowns / spare)

    # A says nothing of a region whose DOFs are all constrained, so it gets another's coefficients.
    sources = np.where(np.isin(np.arange(count), labels), np.arange(count), labels[0])
    kept, series, start = [], [], 0
    for t, mask in enumerate(masks):
        part = slice(start, start := start + count * mask.sum())
        if t == 0 or abs(solution[part]).max() > _ZERO_RTOL:
            kept.append(t)
            series.append(np.zeros((count, *mask.shape), solution.dtype))
            series[-1][:, mask] = (solution / sizes)[part].reshape(count, -1)[sources]
    return Operator(regions, terms[kept], series), misfit


def _verify_operator(
    problem: Problem, scale: np.ndarray, operator: Operator, lumped: bool
) -> tuple[MatrixFreeOperator, sp.coo_matrix, float]:
    """The operator's matrix; its errors on boundary facets; and its largest other misfit."""
    space, system, free = problem.space, problem.system, problem.system.constraints.free_dofs
    is_boundary = np.repeat(space.on_boundary, space.component_count) & ~system.dirichlet_mask
    boundary_cells = find_touching_cells(
        space.cells, is_boundary.reshape(space.size, -1).any(axis=1)
    )
    A = operator.assemble_trial_matrix(problem.basis.quadrature, boundary_cells, lumped)
    # Inside, one product with random numbers shows any wrong entry. Boundary rows are compared in
    # full.
    rng, selection = np.random.default_rng(0), np.flatnonzero(is_boundary[free])
    probe = scale * rng.uniform(0.5, 1, len(scale)) * rng.choice([-1, 1], len(scale))
    inside = abs(system.A @ probe[free] - (A @ probe)[free]) * (scale * ~is_boundary)[free]
    errors = (system.A[selection] - A.stored[free[selection]][:, free]).tocoo()
    rows, columns = free[selection][errors.row], free[errors.col]
    outer = share_boundary_facet(space, rows, columns)
    boundary_misfit = sp.coo_matrix((errors.data[outer], (rows[outer], columns[outer])), A.shape)
    misfits = (abs(errors.data) * scale[rows] * scale[columns])[~outer]
    return A, boundary_misfit, max(inside.max(initial=0), misfits.max(initial=0))
