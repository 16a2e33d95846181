"""The solution as a function of the inputs' values."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched
from typing import Protocol

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, gmres

from ...errors import EstimationError
from ...estimators.select import estimate_error
from ...fem.field import get_member_bases
from ...fem.system import System
from ...fem.types import Basis, GeometrySpec, SystemFunction
from ...linalg.cache import solver_cache
from ...linalg.precision import TINY
from ...linalg.solvers import LinearSolver
from ...posterior import Posterior, build_posterior
from ...problems.form import assemble_all_rows
from ...quantities.refined_reactions import Names, build_unit_field
from ..kinds import Coefficient, Dirichlet, Input, Parameter
from .expansions import Values
from .loads import add_input_data

_DIFFERENCE_STEP = 1e-6  # in ξ; balances the truncation error against rounding
_KRYLOV_RTOL = 5e-3  # of a change of the solution; far below the error of linearising it
_BATCH_SIZE, _BATCH_NONZEROS = 16, 3e7  # systems that are solved together, at half the cost each
_RANK_RTOL = 1e-14  # of the eigenvalues of a Gram matrix; smaller ones are rounding errors
_ENERGY_RTOL = 1e-3  # a larger change of the energy shows another matrix at no further cost
_MAX_KRYLOV_STEPS = 12  # then a new factorisation costs less


class IndefiniteError(EstimationError):
    """For some values of the inputs, the operator has lost its sign."""


class SolvedModel(Protocol):
    """The problem, solved for one set of values."""

    @property
    def u(self) -> np.ndarray:
        """The solution, (N,)."""

    @property
    def difference_step(self) -> float:
        """The change of ξ that gives the most accurate derivative."""

    def solve_nearby(self, others: Sequence[Values]) -> np.ndarray:
        """The change of the solution for each of k other sets of values, (N, k)."""

    def compute_first_order(self, others: Sequence[Values]) -> np.ndarray:
        """The same to first order in the change of the values, which is small."""

    def is_affected(self, values: Values) -> bool:
        """Whether other `values` give another problem; an `IndefiniteError` if it is not valid."""

    def build_posterior(self) -> Posterior:
        """The posterior of `u`'s numerical error."""


type ForwardModel = Callable[[Values], SolvedModel]


def bind_keywords(function: Callable, inputs: Mapping[str, Input], values: Values) -> Callable:
    """`function` with the value of each `Parameter` and `Coefficient` under its name."""
    keywords = {
        name: value if callable(value) else value.item()
        for name, value in values.items()
        if isinstance(inputs[name], Parameter | Coefficient)
    }
    for name in keywords:
        try:
            inspect.signature(function).bind_partial(None, **{name: None})
        except TypeError:
            raise TypeError(
                f"Input {name!r} is passed as a keyword, which the function does not accept. "
                f"Define it as system(basis, {name})."
            ) from None
    return partial(function, **keywords)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A `ForwardModel` from the user's ``system`` `function` and its `inputs`."""

    function: SystemFunction
    basis: Basis
    inputs: Mapping[str, Input]
    geometry: GeometrySpec
    _constant_systems: dict[None, System] = field(default_factory=dict)

    def __call__(self, values: Values) -> SolvedSystem:
        system = self.assemble_system(values, self.basis)
        solver = solver_cache.get_entry(
            system.A, get_member_bases(self.basis)[0].mesh.dim(), self
        ).solver
        return SolvedSystem(self, values, system, solver, system.compute_solution(solver))

    def assemble_system(self, values: Values, basis: Basis) -> System:
        has_keywords = any(isinstance(i, Parameter | Coefficient) for i in self.inputs.values())
        is_constant = basis is self.basis and not has_keywords
        system = self._constant_systems.get(None) if is_constant else None
        if system is None:
            system = System.from_arguments(
                *bind_keywords(self.function, self.inputs, values)(basis)
            )
        if is_constant:
            self._constant_systems[None] = system
        if np.iscomplexobj(system.x):
            raise NotImplementedError("inputs= needs a real problem, and this one is complex.")
        return add_input_data(system, basis, self.inputs, values)

    def assemble_arguments(self, values: Values, basis: Basis) -> tuple:
        """`assemble_system`, as the arguments of `skfem.solve`."""
        system = self.assemble_system(values, basis)
        return system.A, system.b, system.x, system.constraints.free_dofs


@dataclass(frozen=True, eq=False)
class SolvedSystem:
    """A `SolvedModel`. Its `solver` also preconditions the systems for other values."""

    model: LinearModel
    values: Values
    system: System
    solver: LinearSolver
    u: np.ndarray

    difference_step = _DIFFERENCE_STEP

    def solve_nearby(self, others: Sequence[Values]) -> np.ndarray:
        size = int(np.clip(_BATCH_NONZEROS // (self.system.A.nnz + 1), 1, _BATCH_SIZE))
        batches = batched(others, size, strict=False)
        return np.transpose([change for batch in batches for change in self._solve_batch(batch)])

    def compute_first_order(self, others: Sequence[Values]) -> np.ndarray:
        systems, own = map(self._assemble_other, others), self.system.compute_residual(self.u)
        loads, x = zip(
            *((s.compute_residual(self.u) - own, s.x - self.system.x) for s in systems), strict=True
        )
        changes = self.solver.solve(np.transpose(loads))
        return self.system.constraints.expand_vector(changes, np.transpose(x))

    def is_affected(self, values: Values) -> bool:
        other = self._assemble_other(values)
        has_other_energy = not np.isclose(self._check_definite(other), 1, _ENERGY_RTOL)
        return has_other_energy or self.system.find_difference(other) is not None

    def build_posterior(self) -> Posterior:
        model, function = self.model, partial(self.model.assemble_arguments, self.values)
        estimate = estimate_error(
            model.basis, function, self.system, self.solver, self.u, model.geometry
        )
        return build_posterior(estimate, self.u)

    def build_reaction_function(
        self, boundary: Names, component: int | None
    ) -> Callable[[Values], float]:
        """The finite-element reaction, as a function of the values."""
        model, basis = self.model, self.model.basis
        z = build_unit_field(basis, boundary, component) * self.system.dirichlet_mask
        z *= np.sign(self.system.A.diagonal().sum())  # the equations may be negated
        loads = {
            name: each for name, each in model.inputs.items() if not isinstance(each, Dirichlet)
        }

        def compute_reaction(values: Values) -> float:
            function = bind_keywords(model.function, model.inputs, values)
            system = add_input_data(assemble_all_rows(function, basis), basis, loads, values)
            return -z @ system.compute_residual(model(values).u)

        return compute_reaction

    def _solve_batch(self, others: Sequence[Values]) -> list[np.ndarray]:
        """Two preconditioned steps for all systems at once, and GMRES where those are too few."""
        systems, changes = [self._assemble_other(values) for values in others], []
        for system in systems:
            self._check_definite(system)

        def solve_rows(rows: list[np.ndarray]) -> np.ndarray:
            """A parameter that enters linearly gives parallel rows, which share one solve."""
            block = np.array(rows)
            norms = np.linalg.norm(block, axis=1) + TINY**0.5
            values, vectors = np.linalg.eigh(block @ block.T / norms / norms[:, None])
            vectors = vectors[:, values >= _RANK_RTOL * values[-1]]
            return (
                vectors * norms[:, None] @ self.solver.solve(block.T @ (vectors / norms[:, None])).T
            )

        first_orders = solve_rows([s.b - s.A @ self._unknowns for s in systems])
        images = solve_rows([s.A @ c for s, c in zip(systems, first_orders, strict=True)])
        for values, system, first, image in zip(others, systems, first_orders, images, strict=True):
            step = first @ image / (image @ image + TINY)
            residual, size = first - step * image, np.linalg.norm(first)
            change, status = step * first + residual, 0
            # The last correction misses about as much of itself as the first one did.
            if np.linalg.norm(residual) * np.linalg.norm(first - image) > _KRYLOV_RTOL * size**2:
                change, status = self._run_gmres(system.A, first, step * first)
            if status:
                changes.append(self.model(values).u - self.u)
            else:
                changes.append(system.constraints.expand_vector(change, system.x - self.system.x))
        return changes

    def _run_gmres(
        self, A: sp.csr_matrix, first_order: np.ndarray, guess: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """Left-preconditioned, so that the tolerance is on the solution and not on the residual."""
        operator = LinearOperator(A.shape, lambda c: self.solver.solve(A @ c), dtype=float)
        return gmres(
            operator, first_order, guess, rtol=_KRYLOV_RTOL, restart=_MAX_KRYLOV_STEPS, maxiter=1
        )

    def _assemble_other(self, values: Values) -> System:
        other = self.model.assemble_system(values, self.model.basis)
        if not np.array_equal(other.constraints.free_dofs, self.system.constraints.free_dofs):
            raise EstimationError(
                f"The inputs {[*values]} must not change which DOFs are constrained."
            )
        return other

    def _check_definite(self, other: System) -> float:
        """Refuse a matrix whose diagonal, or whose energy of `u`, has lost the sign of both.

        Returns the factor by which that energy has changed.
        """
        before, after = self._energies, self._compute_energies(other)
        is_flipped = np.sign(before) * np.sign(after) < 0
        if is_flipped[:-1].any() or (is_flipped[-1] and np.all(before * before[-1] > 0)):
            raise IndefiniteError("the operator is indefinite")
        return after[-1] / before[-1] if before[-1] else 1.0

    @cached_property
    def _unknowns(self) -> np.ndarray:
        return self.system.constraints.reduce_vector(self.u)

    @cached_property
    def _energies(self) -> np.ndarray:
        return self._compute_energies(self.system)

    def _compute_energies(self, system: System) -> np.ndarray:
        """Those of each unknown's shape function, and that of `u`."""
        return np.append(system.A.diagonal(), self._unknowns @ (system.A @ self._unknowns))
