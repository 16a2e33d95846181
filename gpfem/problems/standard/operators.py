"""Fit a sum of standard bilinear forms, with constant coefficients, to a matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lstsq

from ...linalg.precision import TINY
from ..identified import UnrecognisedError
from .fields import H1, H2, HCURL, HDIV, L2, FieldBasis

_MISFIT_RTOL = 1e-9  # of a row; a larger misfit is not a rounding error
_ZERO_RTOL = 1e-12  # of a block; a smaller fitted term is a rounding error
_RANK_RTOL = 1e-9  # singular values of the normalised design matrix below this are zeros
_PROBE_COUNT = 3  # products with random vectors; one would show any wrong entry
_MAX_REGIONS = 32  # named subdomains; each costs a product for each term
_MIN_ENTRIES_PER_TERM = 2  # with fewer, a fit is no check


class Term(NamedTuple):
    """∫ (`test_derivative` of v) · (`trial_derivative` of u), for two fields given by index."""

    test: int
    test_derivative: str
    trial: int
    trial_derivative: str


class Equations(NamedTuple):
    """``matrix = A[rows] @ columns``: what is known of a matrix A between all N DOFs.

    `columns`, (N, n), maps the unknowns to the DOFs, and unknown i is DOF ``rows[i]``.
    """

    matrix: sp.csr_matrix
    rows: np.ndarray
    columns: sp.csr_matrix


@dataclass(frozen=True, eq=False)
class StandardOperator:
    """For each term, its coefficient on each region; `regions` labels the user's cells.

    It `is_unique` unless some terms differ only by boundary integrals that the constraints remove.
    """

    coefficients: dict[Term, np.ndarray]
    regions: np.ndarray
    is_unique: bool

    def assemble_matrix(self, fields: list[FieldBasis], parents: np.ndarray) -> sp.csr_matrix:
        """Between all DOFs of the `fields`, whose cells lie in the user's cells `parents`."""
        size = sum(len(field.indices) for field in fields)
        out = sp.csr_matrix((size, size))
        for term, values in self.coefficients.items():
            test, trial = fields[term.test], fields[term.trial]
            V, U = test.get_matrix(term.test_derivative), trial.get_matrix(term.trial_derivative)
            weights = np.resize(test.weights * values[self.regions[parents], None], V.shape[0])
            block = (V.T.tocsr() @ (sp.diags(weights) @ U)).tocoo()
            out += sp.csr_matrix(
                (block.data, (test.indices[block.row], trial.indices[block.col])), out.shape
            )
        return out


def fit_standard_operator(
    fields: list[FieldBasis], regions: np.ndarray, equations: Equations
) -> StandardOperator:
    """Fit each block of the matrix, and check it on every row."""
    if any(len(field.shape) > 1 for field in fields):
        raise UnrecognisedError("it has a field of tensors, as a mixed method for plates has")
    if regions.max() >= _MAX_REGIONS:
        regions = np.zeros_like(regions)
    coefficients: dict[Term, np.ndarray] = {}
    is_unique = True
    for pair in product(range(len(fields)), range(len(fields))):
        found, has_full_rank = _fit_block(fields, pair, regions, equations)
        coefficients |= found
        is_unique &= has_full_rank
    # On a uniform mesh, h² ∇p·∇q cannot be told from a physical diffusion.
    for term in coefficients:
        is_multiplier = term.test_derivative == "value" != term.trial_derivative
        if is_multiplier and Term(term.test, "grad", term.test, "grad") in coefficients:
            raise UnrecognisedError("its pressure has a diffusion term, as stabilisation adds")
    return StandardOperator(coefficients, regions, is_unique)


def _list_terms(fields: list[FieldBasis], test: int, trial: int) -> Iterator[Term]:
    if test == trial:
        yield from (Term(test, name, test, name) for name in _list_derivatives(fields[test]))
    elif fields[test].weights.shape == fields[trial].weights.shape:
        for first, second in _list_couplings(fields[test], fields[trial]):
            yield Term(test, first, trial, second)
        for first, second in _list_couplings(fields[trial], fields[test]):
            if first != second:
                yield Term(test, second, trial, first)


def _list_derivatives(field: FieldBasis) -> list[str]:
    """Those whose squares are the energies of one field."""
    if field.kind in (L2, HDIV, HCURL):
        return ["value", *{L2: [], HDIV: ["div"], HCURL: ["curl"]}[field.kind]]
    names = ["value", "grad", *["strain", "div"] * (field.is_vector and field.shape != (1,))]
    if field.kind == H2 and not field.shape:
        dim = field.basis.mesh.dim()
        # With ∇, these span any constant membrane force, as in buckling.
        names += [str(axis) for axis in range(1, dim)]
        names += [f"{i}{j}" for i, j in combinations(range(dim), 2)]
        names += ["hess", "laplacian"][: min(dim, 2)]
    return names


def _list_couplings(first: FieldBasis, second: FieldBasis) -> list[tuple[str, str]]:
    pairs = [("value", "value")] * (first.shape == second.shape)
    if second.shape:
        return pairs
    if first.is_vector and first.kind in (H1, HDIV):
        pairs.append(("div", "value"))
    if first.kind == HCURL and second.kind == H1:
        pairs.append(("value", "grad"))
    if not first.shape and first.kind == H1:  # one component of a velocity, or a potential
        pairs += [(str(axis), "value") for axis in range(first.basis.mesh.dim())]
        pairs += [("grad", "grad")] * (second.kind == H1)
    return pairs


def _fit_block(
    fields: list[FieldBasis], pair: tuple[int, int], regions: np.ndarray, equations: Equations
) -> tuple[dict[Term, np.ndarray], bool]:
    """The coefficients of the block between two fields, and whether they are unique."""
    test, trial = fields[pair[0]], fields[pair[1]]
    (rows, test_dofs), (columns, trial_dofs) = (
        np.intersect1d(equations.rows, field.indices, return_indices=True)[1:]
        for field in (test, trial)
    )
    block = equations.matrix[rows][:, columns]
    if not block.count_nonzero():
        return {}, True
    probes = np.random.default_rng(0).normal(size=(len(columns), _PROBE_COUNT))
    probes /= trial.norms[trial_dofs, None]
    u, sizes = equations.columns[trial.indices][:, columns] @ probes, abs(block) @ abs(probes)
    # A row that is zero, up to rounding, is measured against a typical one.
    typical = np.median((sizes / test.norms[test_dofs, None])[sizes > 0])
    sizes = sizes.max(axis=1, keepdims=True) + typical * test.norms[test_dofs, None]

    terms, count, design = list(_list_terms(fields, *pair)), regions.max() + 1, []
    for term in terms:
        V, values = (
            test.get_matrix(term.test_derivative),
            trial.get_matrix(term.trial_derivative) @ u,
        )
        for region in range(count):
            weights = np.resize(test.weights * (regions == region)[:, None], len(values))
            design.append(((V.T @ (weights[:, None] * values))[test_dofs] / sizes).ravel())
    target, misfit = (block @ probes / sizes).ravel(), 1.0
    if terms:
        scale = abs(np.array(design)).max(axis=1) + TINY
        G = np.transpose(design) / scale
        solution, _, rank, _ = lstsq(G, target, cond=_RANK_RTOL)
        misfit = abs(G @ solution - target).max()
    if misfit > _MISFIT_RTOL:
        raise UnrecognisedError(
            "A is not a standard operator (a mass, diffusion, elasticity, Stokes, mixed Poisson, "
            "curl-curl, a beam or a plate) with constant coefficients on each named subdomain"
        )
    if block.nnz < _MIN_ENTRIES_PER_TERM * rank:
        raise UnrecognisedError("the mesh has too few DOFs to check a fit; refine it")
    values = np.where(abs(solution) > _ZERO_RTOL, solution / scale, 0).reshape(-1, count)
    return {t: v for t, v in zip(terms, values, strict=True) if v.any()}, rank == len(solution)
