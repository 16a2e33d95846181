"""The user's system on one space, with the inputs' loads and constraints added."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from ..fem.assembly import assemble_mass_matrix
from ..fem.constraints import ConstraintMap
from ..fem.facets import Facets
from ..fem.field import assemble_weights
from ..fem.regions import get_region_cells, get_region_facets
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis
from ..gp.functions import evaluate_scalar
from ..linalg.solvers import LinearSolver
from ..problems.base import Perturbation
from .kinds import Amplitudes, Dirichlet, Distributed, Input, Level, Source

type InputValues = dict[str, np.ndarray]  # the coefficients of each input, by its name

_NULL_VECTOR_RTOL = 1e-11  # row sum over absolute row sum, below which it is a rounding error


@dataclass(frozen=True, eq=False)
class DiscretizedInput:
    """An input as q coefficients: its amplitudes, or its values at `nodes`.

    Attributes
    ----------
    mean
        Shape (q,).
    loads, values
        What the coefficients add to the load vector and to the Dirichlet data, (N, q).
    """

    mean: np.ndarray
    loads: sp.csr_matrix
    values: sp.csr_matrix
    nodes: np.ndarray


class SystemExtension:
    """The matrix of a `base` system under further constraints: all those in the `mask`, (N,).

    `columns`, (unknowns, N), are those that the further constraints remove from it.
    """

    def __init__(self, base: System, mask: np.ndarray) -> None:
        dofs, size = base.constraints.free_dofs, len(base.x)
        is_free = ~mask[dofs]
        self.A, self.constraints = base.A, base.constraints
        self.columns = sp.csr_matrix((len(dofs), size))
        if not is_free.all():
            rows, removed = base.A.tocsr()[is_free], np.flatnonzero(~is_free)
            self.A, self.constraints = rows[:, is_free], ConstraintMap(size, dofs[is_free])
            self.columns = rows[:, removed] @ build_selection_matrix(dofs[removed], size).T

    def condense_load(self, load: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The right-hand sides for loads and Dirichlet data of shape (N, ...)."""
        b = self.constraints.reduce_vector(load)
        return b - self.columns @ x if self.columns.nnz else b

    def build_system(self, load: np.ndarray, x: np.ndarray) -> System:
        """The system with this `load` and these Dirichlet data, (N,) each."""
        return System(self.A, self.condense_load(load, x), x, self.constraints)


class InputSystem:
    """`base` is the user's system on `space`, and `get_basis()` is that space in scikit-fem.

    With a `Level`, the first vertex is pinned, and a uniform sink absorbs each load's imbalance.
    Once the loads are conditioned on their balance, those sinks cancel.
    """

    def __init__(
        self, inputs: dict[str, Input], space: Space, get_basis: Callable[[], Basis], base: System
    ) -> None:
        self.space, self.base, self._dirichlet_mask = space, base, base.dirichlet_mask.copy()
        self.has_constant_null_space = any(isinstance(each, Level) for each in inputs.values())
        self.inputs = discretize_inputs(inputs, space, get_basis, self._dirichlet_mask)
        if self.has_constant_null_space:
            self._check_null_space()
            self._dirichlet_mask[0] = True
        self._extension = SystemExtension(base, self._dirichlet_mask)
        self.A, self.constraints = self._extension.A, self._extension.constraints

    @cached_property
    def average_weights(self) -> np.ndarray:
        """The weights of the average over the domain, (N,)."""
        weights = self.space.compute_moments(self.space.shapes, np.ones(self.space.cells.shape))
        return weights / weights.sum()

    @property
    def means(self) -> InputValues:
        return {name: each.mean for name, each in self.inputs.items()}

    @property
    def centering_operator(self) -> LinearOperator:
        """`subtract_average`, as an operator."""
        shape, forward, adjoint = (len(self.base.x),) * 2, self.subtract_average, self._balance_load
        return LinearOperator(shape, forward, adjoint, forward, float, adjoint)

    def build_system(self, values: InputValues, base: System | None = None) -> System:
        """The problem for these `values` of the inputs, plus any data of `base`."""
        load, x = np.zeros((2, len(self.base.x)))
        for name, coefficients in values.items():
            load += self.inputs[name].loads @ coefficients
            x += self.inputs[name].values @ coefficients
        if base is not None:
            load += base.constraints.expand_vector(base.b)
            x += base.x
        return self._extension.build_system(self._balance_load(load), x)

    def condense_perturbation(self, perturbation: Perturbation) -> Perturbation:
        """A perturbation of `base`, under the inputs' constraints."""
        load = self.base.constraints.expand_vector(perturbation.b)
        return replace(perturbation, b=self._condense_load(load, perturbation.x))

    def subtract_average(self, u: np.ndarray) -> np.ndarray:
        """Solutions (N, ...) without their average, if a `Level` determines that."""
        return u - self.average_weights @ u if self.has_constant_null_space else u

    def build_response(self, name: str, solver: LinearSolver) -> LinearOperator:
        """From an input's coefficients to the solution, followed by themselves: (N + q, q)."""
        each, size, constraints = self.inputs[name], len(self.base.x), self.constraints

        def apply_forward(coefficients: np.ndarray) -> np.ndarray:
            x = each.values @ coefficients
            unknowns = solver.solve(self._condense_load(each.loads @ coefficients, x))
            u = constraints.expand_vector(unknowns, x)
            return np.concatenate([self.subtract_average(u), coefficients])

        def apply_adjoint(weights: np.ndarray) -> np.ndarray:
            v = self._balance_load(weights[:size])
            adjoint = solver.solve(constraints.reduce_vector(v), transpose=True)
            out = weights[size:] + each.loads.T @ self.subtract_average(
                constraints.expand_vector(adjoint)
            )
            return (
                out + each.values.T @ (v - self._extension.columns.T @ adjoint)
                if each.values.nnz
                else out
            )

        shape = size + len(each.mean), len(each.mean)
        return LinearOperator(
            shape, apply_forward, apply_adjoint, apply_forward, float, apply_adjoint
        )

    def _condense_load(self, load: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The right-hand sides for loads and Dirichlet data of shape (N, ...)."""
        return self._extension.condense_load(self._balance_load(load), x)

    def _balance_load(self, load: np.ndarray) -> np.ndarray:
        if not self.has_constant_null_space:
            return load
        return load - np.multiply.outer(self.average_weights, load.sum(axis=0))

    def _check_null_space(self) -> None:
        A, ones = self.base.A.tocsr(), np.ones(len(self.base.b))
        row_sums = np.maximum(abs(A @ ones), abs(A.T @ ones))
        has_reaction = np.any(row_sums > _NULL_VECTOR_RTOL * (abs(A) @ ones))
        if self._dirichlet_mask.any() or self.space.components or has_reaction:
            raise ValueError(
                "A Level suits a scalar diffusion problem with fluxes on its whole boundary, but "
                "this one has constraints, components, or Robin, reaction or advection terms. "
                "Leave out the Level, or pass the system without condense."
            )


def discretize_inputs(
    inputs: Mapping[str, Input], space: Space, get_basis: Callable[[], Basis], mask: np.ndarray
) -> dict[str, DiscretizedInput]:
    """The loads and boundary values among the `inputs`. Their constraints join the `mask`, (N,)."""
    return {
        name: _discretize_amplitudes(name, each, get_basis())
        if isinstance(each, Amplitudes)
        else _discretize_field(name, each, space, mask)
        for name, each in inputs.items()
        if isinstance(each, Amplitudes | Distributed)
    }


def _discretize_amplitudes(name: str, input: Amplitudes, basis: Basis) -> DiscretizedInput:
    loads = sp.csr_matrix(np.transpose([assemble_weights(basis, load) for load in input.loads]))
    if np.iscomplexobj(loads):
        raise ValueError(f"The loads of input {name!r} must be real.")
    return DiscretizedInput(
        np.asarray(input.mean), loads, sp.csr_matrix(loads.shape), np.empty(0, int)
    )


def _discretize_field(
    name: str, input: Distributed, space: Space, mask: np.ndarray
) -> DiscretizedInput:
    size, component = len(mask), get_component(name, input, space.component_count)
    if isinstance(input, Source):
        cells = get_region_cells(space, input.on)
        region = replace(space, geometry=space.geometry[cells], cells=space.cells[:, cells])
        nodes = np.flatnonzero(np.bincount(region.cells.ravel()))
        mass = assemble_mass_matrix(region).tocsr()
    else:
        facets = Facets(space, *get_region_facets(space, input.on))
        nodes, mass = np.unique(facets.nodes), facets.assemble_mass()
    dofs = space.component_count * nodes + component
    if mask[dofs].all():
        raise ValueError(
            f"Input {name!r} would do nothing: u is already constrained on all of its region. "
            "Leave those DOFs out of D in the system, or refine a mesh that has no others."
        )
    mean = evaluate_scalar(input.mean, space.points[:, nodes])
    selection, zero = build_selection_matrix(dofs, size), sp.csr_matrix((size, len(nodes)))
    if not isinstance(input, Dirichlet):
        return DiscretizedInput(mean, selection @ mass[nodes][:, nodes], zero, nodes)
    values = sp.diags(1.0 * ~mask) @ selection
    mask[dofs] = True
    return DiscretizedInput(mean, zero, values.tocsr(), nodes)


def get_component(name: str, input: Distributed, count: int) -> int:
    """The one of the solution's `count` components that the `input` acts on."""
    if input.component not in range(count) and not (input.component is None and count == 1):
        raise ValueError(
            f"Input {name!r} has component={input.component}, but the solution has {count}. "
            "Say which one it acts on, counting from 0 through all fields."
        )
    return input.component or 0


def build_selection_matrix(rows: np.ndarray, size: int) -> sp.csr_matrix:
    """The map (size, len(rows)) that puts coefficients in these `rows`."""
    return sp.csr_matrix((np.ones(len(rows)), (rows, np.arange(len(rows)))), (size, len(rows)))
