"""The error estimate from one solve in an enriched space V⁺."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ...fem.assembly import get_cell_dofs
from ...fem.embedding import Embedding
from ...fem.field import Field, WeightAssembler, evaluate_interleaved
from ...fem.norms import compute_cell_energies
from ...fem.space import Space
from ...fem.system import System
from ...fem.types import MatrixLike, PointFunction
from ...gp.gaussian import ALTERNATIVE, ESTIMATE
from ...linalg.matrix_free import MatrixFreeOperator, renumber_dofs
from ...linalg.precision import EPS, TINY
from ...linalg.scatter import take_columns
from ...linalg.solvers import create_solver, relax_solver
from ...linalg.two_level import TwoLevelSolver
from ...mwr.base import TrialProjection
from ...mwr.galerkin import GalerkinProjection
from ...mwr.interpolation import L2Projection, NodalProjection
from ...problems.base import Perturbation, Problem, ProblemModel
from ..base import EnrichedOperator, ErrorMode, ErrorModes, RemainderFractions
from .cross_points import estimate_material_stiffness

_SOLVE_RTOL = 0.015  # relative error of ê; far below the width of its 95% interval
_ISOTROPIC_ASPECT = 5  # aspect ratio up to which the residual measures the error well
_DATA_NOISE_WEIGHT = 9  # on a data mode's squared surplus: one mode stands for many shapes
_NEGLIGIBLE_RESPONSE = 0.01  # of ê; such a mode adds 0.1% to the variance, even if it is tripled
_NORM_SAMPLE_CELLS = 5000  # enough for the ratio of two norms to a few percent
_FLOOR_FRACTION = 0.4  # of the root mean square; the least that keeps 95% coverage for u⁺
_BOUNDARY_OFFSET_QUANTILE = 0.9  # over the edges; ignores the few at corners
# Rounding errors in A accumulate as a random walk: min(cap, scale / √N) times their bound.
_ROUNDING_CAP, _ROUNDING_SCALE = 0.25, 4
# Of ê: what one more degree leaves, and the error of the iterative solve.
_REMAINDER_FRACTIONS = RemainderFractions(dense_sensors=0.01, sparse_sensors=0.002)


class DomainError(NamedTuple):
    """The estimated error on the exact domain.

    Attributes
    ----------
    mean, error
        The solution whose error is estimated, and that error, (N⁺,) each.
    space
        V⁺, on the exact surface if the mesh is embedded: its facets meet at false creases.
    kinked_cells
        The cells at a curved interface. The kink lies inside them, and refining does not move it.
    """

    mean: np.ndarray
    error: np.ndarray
    space: Space
    kinked_cells: np.ndarray


type DomainCorrection = Callable[[PEnrichmentEstimate], DomainError]


@dataclass(frozen=True, eq=False)
class PEnrichmentEstimate:
    """An `ErrorEstimate` from the solution u⁺ of the problem on V⁺.

    Attributes
    ----------
    problem, embedding
        The solved problem, and its trial space inside V⁺.
    model
        Assembles the problem on V⁺.
    previous_error
        If V⁺ was refined, `total_error` before the last refinement, (N⁺,).
    singular_vertices
        The vertices that V⁺ was graded towards.
    extrapolation_factor
        At material cross points: the sum of all further changes of ê, over the last change.
    correction
        Gives the error on the exact domain, if that is curved.
    remainders
        Modes, (N⁺,) each, that stand for a refinement of V⁺ that would be too costly.
    """

    problem: Problem
    embedding: Embedding
    model: ProblemModel
    previous_error: np.ndarray | None = None
    singular_vertices: tuple[int, ...] = ()
    extrapolation_factor: float = 0
    correction: DomainCorrection | None = None
    remainders: tuple[np.ndarray, ...] = ()

    remainder_fractions, geometry = _REMAINDER_FRACTIONS, None

    @property
    def space(self) -> Space:
        """V⁺."""
        return self.embedding.space

    @property
    def system(self) -> System:
        """The problem on V⁺."""
        return self._assembly[0]

    @property
    def operator(self) -> EnrichedOperator:
        return self

    @cached_property
    def field(self) -> Field:
        user = self.problem.embed_user_space(self.embedding)
        spaces = user.trial, self.space, user.refinement
        weights = WeightAssembler(self.space, self.problem.basis.quadrature)
        return Field(self.problem.basis, *spaces, user.restriction, weights)

    @cached_property
    def prolonged_solution(self) -> np.ndarray:
        return self.embedding.prolongation @ self.problem.u

    @cached_property
    def stiffness(self) -> np.ndarray:
        """Of the material in each cell of V⁺."""
        return estimate_material_stiffness(self.space, self.system)

    @cached_property
    def test_functions(self) -> sp.csr_matrix:
        """Π between the unknowns of the two systems: its columns are the test functions."""
        trial = self.problem.system.constraints
        return self.system.constraints.reduce_matrix(self.embedding.prolongation, trial)

    @cached_property
    def residual(self) -> np.ndarray:
        """Of u_h, in the equations of V⁺."""
        return self.system.compute_residual(self.prolonged_solution)

    @cached_property
    def error(self) -> np.ndarray:
        """ê = u⁺ - Πu_h, (N⁺,). It includes u_h's algebraic and quadrature errors."""
        return self.solve_correction(self.prolonged_solution, self.residual)

    @cached_property
    def on_domain(self) -> DomainError:
        """V⁺ must resolve this error, and not that at the corners of a polygon."""
        if self.correction:
            return self.correction(self)
        return DomainError(self.prolonged_solution, self.error, self.space, np.zeros(0, int))

    @property
    def total_error(self) -> np.ndarray:
        return self.on_domain.error

    @property
    def further_change(self) -> np.ndarray | None:
        """What more refinement of V⁺ may add to ê, (N⁺,). The last change stands for it."""
        if self.previous_error is None:
            return None
        return max(1, self.extrapolation_factor) * (self.total_error - self.previous_error)

    def perturb_system(self, A: sp.csr_matrix, b: np.ndarray, x: np.ndarray) -> PEnrichmentEstimate:
        """The same estimate with these terms added to the system on V⁺."""
        other, old = replace(self, correction=None), self.system
        system = replace(old, A=old.A + A, b=old.b + b, x=old.x + x)
        equations = self._equations + self.test_functions.T.tocsr() @ A
        vars(other).update(
            _assembly=(system, []), _equations=equations, test_functions=self.test_functions
        )
        return other

    def solve_correction(self, guess: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """u⁺ - `guess`, (N⁺,), from the `residual` of the guess."""
        # Along a thin cell, a mode's part of the residual is smaller by the aspect ratio.
        aspect = self.space.partition.reduce_max(self.problem.space.geometry.aspect)
        anisotropy = max(1, aspect / _ISOTROPIC_ASPECT)
        rtol = _SOLVE_RTOL / anisotropy / max(1, self.extrapolation_factor)
        unknowns = self._solver.solve(residual, rtol)
        dirichlet_error = self.system.x - guess
        return self.system.constraints.expand_vector(unknowns, dirichlet_error)

    @cached_property
    def modes(self) -> ErrorModes:
        return self.build_modes([])

    def build_modes(self, further_perturbations: list[Perturbation]) -> ErrorModes:
        """The modes, with a data mode for each perturbation of the model and each further one."""
        perturbations = *self._assembly[1], *further_perturbations
        data = [self._compute_response(p) for p in perturbations if np.isinf(p.max_effect)]
        if data and self.problem.origin:  # for u⁺, inferred data can be all of the error
            data.append(self.build_floor(np.column_stack(data)))
        data += self._estimate_boundary_offset()
        modes = [ErrorMode(self.error, ESTIMATE)]
        if (change := self.further_change) is not None:
            modes.append(ErrorMode(change, "extrapolation"))
        modes += [ErrorMode(vector, "extrapolation") for vector in self.remainders]
        alternatives = (p for p in perturbations if np.isfinite(p.max_effect))
        modes += [ErrorMode(self._compute_response(p), ALTERNATIVE) for p in alternatives]
        modes += [ErrorMode(vector, "data") for vector in data]
        modes.append(ErrorMode(self._estimate_rounding_error(), "rounding"))
        return ErrorModes(tuple(modes), self._compute_noise_scale(self.total_error, data))

    def build_floor(self, errors: np.ndarray) -> np.ndarray:
        """A constant mode, (N⁺,), for where `errors` (N⁺, ...) of uncertain shape vanish."""
        space = self.space
        mean_square = space.compute_squared_norms(errors).sum() / space.volumes.sum()
        size = _FLOOR_FRACTION * np.sqrt(mean_square / space.component_count)
        return size * ~self.system.dirichlet_mask

    def build_projection(self, name: str) -> TrialProjection:
        embedding, trial = self.embedding, self.problem.system
        if name == "nodal":
            return NodalProjection(embedding)
        if name == "l2":
            return L2Projection(embedding, trial.dirichlet_mask)
        transfers = embedding.prolongation, embedding.restriction
        constraints = trial.constraints, self.system.constraints
        return GalerkinProjection(*transfers, self._equations, self.problem.solver, *constraints)

    def estimate_next_level(
        self, correction: DomainCorrection | None = None
    ) -> PEnrichmentEstimate:
        from .convergence import estimate_by_enrichment  # it constructs this class

        system = replace(self.system, A=self.system.A.tocsr())
        solver = create_solver(system.A, self.space.mesh.dim())
        u, origin = system.compute_solution(solver), self.problem.embed_user_space(self.embedding)
        problem = Problem(self.problem.basis, self.space, system, solver, u, origin)
        return estimate_by_enrichment(problem, self.model.prepare_next_level(), correction, self)

    def compute_energies(self, estimates: np.ndarray, noise: np.ndarray) -> np.ndarray:
        energies = compute_cell_energies(self.space, self.system, np.hstack([estimates, noise]))
        return np.bincount(self.field.refinement.parents, energies)

    def compute_adjoint_residual(self, weights: np.ndarray) -> np.ndarray:
        return self.build_projection("galerkin").compute_adjoint_residual(weights)

    def interpolate_function(self, function: PointFunction) -> np.ndarray:
        return evaluate_interleaved(function, self.space.points, self.space.component_count)

    def __getstate__(self) -> dict[str, object]:
        """Leave out what is large and cheap to recompute."""
        return {key: value for key, value in vars(self).items() if key != "_solver"}

    @cached_property
    def _assembly(self) -> tuple[System, list[Perturbation]]:
        return self.model.assemble_system(self.problem.embed_user_space(self.embedding))

    @cached_property
    def _equations(self) -> MatrixLike:
        """B = Πᵀ A⁺: the bilinear form between V⁺'s unknowns and the test functions."""
        trial, A = self.problem.space, MatrixFreeOperator.from_matrix(self.system.A)
        if not A.cells:
            return self.test_functions.T.tocsr() @ A.stored
        # The matrix-free cells are not refined, but may list their nodes in another order.
        nodes = trial.cells
        if self.space.mesh is not trial.mesh:
            indices = 1.0 * nodes[:, self.embedding.refinement.parents]
            straight = Embedding(trial, self.embedding.refinement)
            indices = straight.transfer_to_children(trial.shapes, indices, slice(None))
            nodes = np.rint(indices).astype(int)
        constraints, dofs = (
            self.problem.system.constraints,
            get_cell_dofs(trial, take_columns(nodes, A.order)),
        )
        rows = renumber_dofs(dofs, constraints.free_dofs, constraints.dof_count)
        values = trial.shapes.evaluate_values(self.space.shapes.nodes)
        return A.apply_test_functions(self.test_functions, values, rows)

    @cached_property
    def _solver(self) -> TwoLevelSolver:
        refined_dofs = np.repeat(self.embedding.refined_nodes, self.space.component_count)
        block = np.flatnonzero(self.system.constraints.reduce_vector(refined_dofs))
        A, coarse = MatrixFreeOperator.from_matrix(self.system.A), relax_solver(self.problem.solver)
        return TwoLevelSolver(
            A, self.test_functions, self._equations, coarse, block, self.space.mesh.dim()
        )

    def _compute_response(self, perturbation: Perturbation) -> np.ndarray:
        """The change of u⁺ under a `perturbation` of the data, (N⁺,)."""
        negligible = _NEGLIGIBLE_RESPONSE * np.linalg.norm(self.error)
        unknowns = self._solver.solve_approximately(perturbation.b, negligible)
        change = self.system.constraints.expand_vector(unknowns, perturbation.x)
        if np.isfinite(perturbation.max_effect) and change.any():
            space, (X, W) = self.space, self.space.quadrature
            cells = slice(None, None, space.cells.shape[1] // _NORM_SAMPLE_CELLS + 1)
            weights = abs(W)[:, None, None] * space.volumes[cells]
            sizes = [
                abs(
                    np.tensordot(space.shapes.evaluate_values(X).T, space.gather_local(v, cells), 1)
                )
                for v in (self.error, change)
            ]
            norm_ratios = (
                (np.sum(weights * sizes[0] ** p) / (np.sum(weights * sizes[1] ** p) + TINY))
                ** (1 / p)
                for p in (1, 2)
            )
            change *= np.clip(perturbation.max_effect * min(norm_ratios), perturbation.min_scale, 1)
        return change

    def _estimate_boundary_offset(self) -> list[np.ndarray]:
        """On an edge, an odd degree misses the mean of Dirichlet data as the degree below does."""
        space = self.space
        if space.mesh.dim() != 2 or space.shapes.degree % 2 == 0:
            return []
        unrefined = ~self.embedding.is_refined[space.boundary[1]]
        nodes = space.get_facet_nodes(*space.boundary)[:, unrefined]
        is_dirichlet = self.system.dirichlet_mask.reshape(space.size, -1)[nodes].all(axis=0)
        means = abs(self.error.reshape(space.size, -1)[nodes].mean(axis=0))[is_dirichlet]
        if not space.partition.reduce_any(means.any()):
            return []
        offset = space.partition.compute_quantile(means, _BOUNDARY_OFFSET_QUANTILE)
        return [np.full(len(self.error), offset)]

    def _estimate_rounding_error(self) -> np.ndarray:
        """The size of u_h's rounding errors, (N⁺,). Those in the matrix act as a load."""
        problem, system = self.problem, self.problem.system
        fraction = min(_ROUNDING_CAP, _ROUNDING_SCALE / np.sqrt(problem.dof_count))
        load = EPS * fraction * (abs(system.A) @ abs(system.constraints.reduce_vector(problem.u)))
        if self.space.mesh.dim() == 1:
            # u_h is exact at the vertices, so the larger rounding errors of u⁺ show in ê.
            enriched = abs(self.system.constraints.reduce_vector(self.prolonged_solution))
            load = (
                EPS
                * fraction
                * (abs(self.test_functions).T @ (abs(self.system.A.tocsr()) @ enriched))
            )
        response = system.constraints.expand_vector(abs(relax_solver(problem.solver).solve(load)))
        return problem.rounding + self.embedding.prolongation @ response

    def _compute_noise_scale(
        self, estimate: np.ndarray, data_modes: list[np.ndarray]
    ) -> np.ndarray:
        """The root mean square of the hierarchical surplus of an error and modes at each DOF."""
        space = self.space

        def compute_densities(cells: slice) -> np.ndarray:
            error, *data = (
                (abs(space.compute_surplus(space.gather_local(mode, cells))) ** 2).mean(axis=0)
                for mode in (estimate, *data_modes)
            )
            return error + _DATA_NOISE_WEIGHT * sum(data)

        variances = space.sum_tiles(compute_densities, space.component_count)
        scale = np.sqrt(space.layout.sum_shared(variances) / space.valences).T.ravel()
        # Dirichlet data are known; only their interpolation has an error.
        return np.where(self.system.dirichlet_mask, abs(estimate), scale)
