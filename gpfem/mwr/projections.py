"""Projections onto the trial space (Definition 2), of any continuous function.

Each is ``P w = I_h w + S⁻¹ T (w - I_h w)`` for test functionals T with matrix S on the trial
space. In this form it leaves trial functions unchanged, whatever the quadrature.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from ..fem.space import Space
from ..fem.system import System, as_matrix
from ..fem.types import Basis
from ..linalg.chunks import Selection
from ..linalg.solvers import LinearSolver, create_solver
from ..meshes.shapes import Rule, compute_barycentric
from ..problems.base import Problem
from ..problems.form import BASIS_MISMATCH_ERRORS, FormModel
from ..problems.identified import IdentifiedModel
from .moments import BrokenSpace, get_cell_rule

NAMES = ("galerkin", "l2", "nodal")
_STRIP_WIDTH = 1024  # points whose values stay in the CPU cache
_MAX_CHECKED_CELLS = (
    20_000  # on a larger mesh, finding out that no interior point is needed costs more
)
_FACET_ATOL = 1e-9  # barycentric; a closer point lies on the facet
_INWARD_SHIFT = 0.05  # of the distance to the centre; takes DOF locations off the boundary
# Gauss points along an edge in 1D, 2D and 3D: the most, and the most that is worth a long
# computation.
_MAX_ORDER, _MAX_COSTLY_ORDER = (48, 24, 10), {"galerkin": (48, 16, 10), "l2": (24, 10, 6)}


def check_projection_name(projection: object) -> None:
    """Refuse an unknown projection."""
    if not isinstance(projection, str) or projection not in NAMES:
        raise ValueError(f"projection must be 'galerkin', 'l2' or 'nodal', not {projection!r}.")


@dataclass(frozen=True, eq=False)
class SampledProjection:
    """P, as a map from values at `points` to the DOFs of `space`.

    Attributes
    ----------
    points
        Shape (dim, Q). The nodes of `space` come first.
    tests
        T (I - I_h) on each component's values, (len(free), Q) each; none for interpolation.
    factor, free
        S, and the DOFs that it solves for.
    rule
        The quadrature rule of the L2 projection.
    whole
        False for the `complement`.
    """

    space: Space
    points: np.ndarray
    tests: tuple[sp.csr_matrix, ...] = ()
    solver: LinearSolver | None = None
    free: Selection = field(default_factory=lambda: slice(None))
    rule: Rule | None = None
    is_projection: bool = True

    @property
    def complement(self) -> SampledProjection:
        """I - P."""
        return replace(self, is_projection=not self.is_projection)

    def compute_coefficients(self, values: np.ndarray, component: int = 0) -> np.ndarray:
        """The DOFs (N, k) of P w, where one component of w has these `values` (Q, k)."""
        space = self.space
        out = np.zeros((space.size * space.component_count, values.shape[1]))
        out[component :: space.component_count] = values[: space.size]
        if self.solver:
            out[self.free] += self.solver.solve(self.tests[component] @ values)
        return out

    def stream_coefficients(self, family: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The same, (N, width, k), for `k` functions in each component, a few points at a time."""
        space, nodal = self.space, family(self.points[:, : self.space.size])
        out = nodal[:, None]
        if space.component_count > 1:
            out = np.kron(out, np.eye(space.component_count)[:, :, None])
        for c, tiles in enumerate(self._tiles):
            loads = np.zeros((self.tests[c].shape[0], nodal.shape[1]))
            for part, rows, tile in tiles:
                known = part.stop <= space.size
                loads[rows] += tile @ (nodal[part] if known else family(self.points[:, part]))
            assert self.solver
            out[self.free, c] += self.solver.solve(loads)
        return out

    @cached_property
    def _tiles(self) -> list[list[tuple[slice, np.ndarray, sp.csr_matrix]]]:
        """Each matrix of `tests` in strips of columns that stay in cache, with the rows in use."""

        def extract_strip(
            tests: sp.csc_matrix, start: int
        ) -> tuple[slice, np.ndarray, sp.csr_matrix]:
            strip = tests[:, start : start + _STRIP_WIDTH]
            rows, indices = np.unique(strip.indices, return_inverse=True)
            shape = len(rows), strip.shape[1]
            tile = sp.csc_matrix((strip.data, indices, strip.indptr), shape).tocsr()
            return slice(start, start + _STRIP_WIDTH), rows, tile

        starts = range(0, self.points.shape[1], _STRIP_WIDTH)
        return [
            [extract_strip(T, start) for start in starts] for T in (T.tocsc() for T in self.tests)
        ]


@dataclass(frozen=True, eq=False)
class Projector:
    """A named projection, at any order of quadrature. Only "galerkin" needs the `problem`."""

    name: str
    space: Space
    problem: Problem | None = None
    function: Callable | None = None

    def build_projection(self, points: int) -> SampledProjection:
        """With up to about this many `points`, or the fewest that will do."""
        space, mesh = self.space, self.space.mesh
        if self.name == "nodal":
            return SampledProjection(space, space.points)
        n, fine = (
            max(self._min_order, _MAX_ORDER[mesh.dim() - 1]),
            _MAX_COSTLY_ORDER[self.name][mesh.dim() - 1],
        )
        while n > self._min_order and self._count_points(n) > (points if n <= fine else points / 4):
            n -= 1
        free: Selection
        if self.name == "l2":
            X, W = rule = get_cell_rule(mesh.refdom, n)
            dx = W[:, None] * space.geometry.compute_metric(X)[1]
            x = space.geometry.map_points(X).swapaxes(1, 2).reshape(len(X), -1)
            gather = sp.eye(space.size, format="csr")[space.cells.T.ravel()]
            shapes = sp.kron(sp.eye(mesh.nelements), space.shapes.evaluate_values(X).T, "csr")
            trial = sp.kron(shapes @ gather, sp.eye(space.component_count), "csr")
            tests = (sp.diags(np.repeat(dx.T.ravel(), space.component_count)) @ trial).T.tocsr()
            matrix = tests @ trial
            factor, free = create_solver(matrix, mesh.dim()), slice(None)
        else:
            (cells, X, tests), rule = self._broken.sample_rows(self._equations, n), None
            x, matrix = (
                space.geometry[cells].map_paired_points(X),
                tests @ space.build_evaluation_matrix(cells, X),
            )
            assert self.problem
            factor, free = self.problem.solver, self.problem.system.constraints.free_dofs
        tests = sp.hstack([-matrix, tests], "csr")
        parts = (tests[:, c :: space.component_count] for c in range(space.component_count))
        return SampledProjection(
            space, np.hstack([space.points, x]), tuple(parts), factor, free, rule
        )

    @property
    def min_point_count(self) -> int:
        """About the fewest points that `sampled` can take."""
        return self.space.size + (
            0 if self.name == "nodal" else self._count_points(self._min_order)
        )

    @property
    def _min_order(self) -> int:
        least = self.space.shapes.degree + 2
        return least if self.name == "l2" else max(least, self._broken.degree)

    def _count_points(self, n: int) -> int:
        if self.name == "l2":
            return self.space.mesh.nelements * len(get_cell_rule(self.space.mesh.refdom, n)[1])
        return self._broken.count_samples(n, self._needs_interior_points)

    @cached_property
    def _needs_interior_points(self) -> bool:
        """Does the Galerkin projection need points inside the cells, or on their facets only?"""
        if self.space.mesh.nelements > _MAX_CHECKED_CELLS:
            return True
        X = self._broken.sample_rows(self._equations, self._min_order)[1]
        return bool(
            (compute_barycentric(self.space.mesh.refdom, X) > _FACET_ATOL).all(axis=0).any()
        )

    @cached_property
    def _broken(self) -> BrokenSpace:
        return BrokenSpace.from_trial_space(self.space)

    @cached_property
    def _equations(self) -> sp.csr_matrix:
        """B[χ, ψ] for each test function ψ and broken polynomial χ, Dirichlet boundary included."""
        problem, broken = self.problem, self._broken
        assert problem
        tests = problem.system.constraints.reduce_vector(broken.embedding.prolongation.T.tocsr())
        if self.function is None:
            return (
                tests
                @ IdentifiedModel(problem).assemble_matrix(broken.embedding, broken.rule).tocsr()
            )
        FormModel(self.function, problem)  # checks that it is still the problem that was solved
        vertices = self.space.component_count * (self.space.mesh.t.max() + 1)
        for inwards in (
            0.0,
            _INWARD_SHIFT,
        ):  # the second try is for DOFs that are constrained by position
            rows, free = _assemble_equations(self.function, broken.build_basis(inwards), tests)
            if (free >= vertices).sum() == tests.shape[1] - vertices:
                entries = rows.data, free[rows.indices], rows.indptr
                return sp.csr_matrix(entries, tests.shape)
        raise EstimationError(
            "The Galerkin projection of a kernel prior needs the form on all of a cell, and "
            "system(basis) constrains DOFs inside cells. Choose them with basis.get_dofs(...)."
        )


def _assemble_equations(
    function: Callable, basis: Basis, tests: sp.csr_matrix
) -> tuple[sp.csr_matrix, np.ndarray]:
    """The user's equations on a richer `basis`, and the DOFs that their columns stand for."""
    try:
        arguments: list[Any] = [*function(basis), None, None]
        A, b, x, I = arguments[:4]
        if (A.shape[1] if x is None else len(x)) != basis.N:
            raise ValueError(f"it ignores its argument, which has {basis.N} DOFs")
        if A.shape[0] == tests.shape[0] != A.shape[1]:  # a test space of its own
            rows, free = as_matrix(A), np.arange(basis.N)[slice(None) if I is None else I]
        else:
            system = System.from_arguments(A, b, x, I)
            free = system.constraints.free_dofs
            rows = tests[:, free] @ system.A
    except BASIS_MISMATCH_ERRORS as cause:
        raise EstimationError(
            f"system(basis) failed on an enriched basis: {cause!r}. Build everything from the "
            "argument, or use projection='l2', which needs no enriched basis."
        ) from cause
    return rows, free
