"""The user's ``system(basis)`` as a model, with checks that it always returns the same problem."""

import copy
import pickle

import cloudpickle
import numpy as np
import scipy.sparse as sp

from ..errors import EstimationError
from ..fem.embedding import Embedding
from ..fem.field import count_dofs, get_member_bases
from ..fem.system import System
from ..fem.types import Basis, SystemFunction
from .base import USE_FUNCTIONAL, Perturbation, Problem, UnconstrainedSystem
from .diagonal import DiagonalAssembler, build_diagonal_assembler
from .identified import IdentifiedModel
from .splice import SplicingAssembler

_REMEDY = (
    "Inside system(basis), build everything from the argument: forms, basis.get_dofs(), "
    "basis.boundary(), basis.doflocs and basis.mesh, with groups chosen by name or by position."
)
OTHER_CONSTRAINTS = f"system(basis) constrains other DOFs on an enriched basis. {_REMEDY}"
# What NumPy and scikit-fem raise if an array was made for another basis. Any other exception of the
# user's function propagates unchanged.
BASIS_MISMATCH_ERRORS = ValueError, IndexError
_WEIGHT_ATOL = 1e-9  # a smaller interpolation weight is a rounded zero


def assemble_with_function(function: SystemFunction, basis: Basis) -> System:
    """Call the user's ``system(basis)``; an exception gets a note of its argument."""
    try:
        result = function(basis)  # gpfem's own wrappers of that function return a System
        return result if isinstance(result, System) else System.from_arguments(*result)
    except Exception as error:
        elements = ", ".join(type(b.elem).__name__ for b in get_member_bases(basis))
        cell_count = get_member_bases(basis)[0].nelems
        error.add_note(f"gpfem called system(basis) with {elements} on {cell_count:,} cells.")
        raise


def hide_dofs(basis: Basis) -> Basis:
    """A copy of `basis` whose ``get_dofs`` finds none."""
    unconstrained, no_dofs = copy.copy(basis), basis.get_dofs(np.zeros(0, int))
    unconstrained.get_dofs = lambda *_, **__: no_dofs
    return unconstrained


def assemble_without_constraints(function: SystemFunction, basis: Basis) -> System | None:
    """Call `function` with the DOFs of `basis` hidden; None if it then fails."""
    try:
        with np.errstate(divide="ignore"):  # penalize scales by the largest of no entries
            return System.from_arguments(*function(hide_dofs(basis)))
    except (*BASIS_MISMATCH_ERRORS, KeyError, TypeError, AttributeError):
        return None


def assemble_all_rows(function: SystemFunction, basis: Basis) -> System:
    """`assemble_without_constraints`, for a reaction; refused if any constraint remains."""
    system = assemble_without_constraints(function, basis)
    if system is None or system.dirichlet_mask.any() or len(system.x) != basis.N:
        raise EstimationError(
            "This reaction needs a system without multipliers, whose constrained DOFs all come "
            f"from basis.get_dofs. {USE_FUNCTIONAL}"
        )
    return system


def check_unchanged(solved: System, current: System) -> None:
    """Refuse a function that returns a `current` system other than the one that was `solved`."""
    if changed := solved.find_difference(current):
        raise EstimationError(
            f"system(basis) no longer returns the problem that was solved: {changed} has "
            "changed. Read u.posterior before changing what system uses, or bind the values "
            "to it, as in functools.partial(system, k=k)."
        )


class MeshBoundError(EstimationError):
    """`system` works on its own mesh only."""


class FormModel:
    """Calls `function` on enriched bases.

    With `matrix_free`, `assemble_system` may return a `MatrixFreeOperator`; see `diagonal`.
    """

    _diagonal: DiagonalAssembler | None = None

    def __init__(
        self, function: SystemFunction, problem: Problem, matrix_free: bool = False
    ) -> None:
        self._function, self._problem, self._splicing = function, problem, SplicingAssembler()
        self._diagonal = build_diagonal_assembler(function, problem) if matrix_free else None
        if self._diagonal:  # it has compared the function's system with the solved one
            return
        check_unchanged(problem.system, assemble_with_function(function, problem.basis))

    def __getstate__(self) -> tuple[bytes | None, Problem]:
        try:
            return cloudpickle.dumps(self._function), self._problem
        except Exception:  # it holds something like an open file; only corrected() needs it
            return None, self._problem

    def __setstate__(self, state: tuple[bytes | None, Problem]) -> None:
        (stored, self._problem), self._splicing = state, SplicingAssembler()
        self._function = _raise_unpickled if stored is None else pickle.loads(stored)

    def prepare_next_level(self) -> FormModel:
        return FormModel(self._function, self._problem, self._diagonal is not None)

    def assemble_system(self, embedding: Embedding) -> tuple[System, list[Perturbation]]:
        basis = embedding.space.build_basis(at_least=self._problem.basis.quadrature)
        system = self._diagonal and self._diagonal.assemble_system(embedding, basis)
        system = system or self._splicing.assemble_system(
            embedding, basis, lambda _, basis: self.assemble_on_basis(basis)
        )
        if not has_same_constraints(
            self._problem.system.dirichlet_mask, system.dirichlet_mask, embedding
        ):
            raise self._select_error_type(basis)(OTHER_CONSTRAINTS)
        return system, []

    def assemble_unconstrained(self, embedding: Embedding) -> UnconstrainedSystem:
        basis, space, system = self._problem.basis, embedding.space, None
        if space is not self._problem.space:
            basis = space.build_basis(at_least=basis.quadrature)
            system = self._diagonal and self._diagonal.assemble_system(embedding, basis, hide_dofs)
        system = system or assemble_without_constraints(self._function, basis)
        if system is None or system.dirichlet_mask.any():
            return IdentifiedModel(self._problem).assemble_unconstrained(embedding)
        return UnconstrainedSystem(system.A, system.b, [])

    def assemble_all_rows(self, basis: Basis) -> UnconstrainedSystem:
        """`assemble_unconstrained` on one basis of any elements."""
        system = assemble_all_rows(self._function, basis)
        return UnconstrainedSystem(system.A, system.b, [])

    def assemble_on_basis(self, basis: Basis) -> System:
        """The problem on any basis, or tuple of bases."""
        error, size = self._select_error_type(basis), count_dofs(basis)
        try:
            system = assemble_with_function(self._function, basis)
        except BASIS_MISMATCH_ERRORS as cause:
            message = f"system(basis) failed on an enriched basis: {cause!r}. {_REMEDY}"
            raise error(message) from cause
        if len(system.x) != size:
            raise error(
                f"system(basis) ignores its argument: given a basis with {size} DOFs, it "
                f"returned a problem with {len(system.x)}. {_REMEDY}"
            )
        return system

    def _select_error_type(self, basis: Basis) -> type[EstimationError]:
        same = get_member_bases(basis)[0].mesh is get_member_bases(self._problem.basis)[0].mesh
        return EstimationError if same else MeshBoundError


def _raise_unpickled(basis: Basis) -> tuple:
    raise EstimationError(
        "This needs system(basis), which could not be pickled with the posterior. Call "
        "corrected() before pickling, or solve again."
    )


def has_same_constraints(trial: np.ndarray, enriched: np.ndarray, embedding: Embedding) -> bool:
    """False if DOF or facet indices were taken from the first basis."""

    def depends_only_on(matrix: sp.csr_matrix, fixed: np.ndarray) -> np.ndarray:
        return abs(matrix) @ ~fixed < _WEIGHT_ATOL

    space = embedding.space
    boundary = np.repeat(space.on_boundary, space.component_count)
    between = (
        depends_only_on(embedding.prolongation, trial)
        & boundary
        & (embedding.prolongation.getnnz(axis=1) > 1)
    )
    # A free facet can join two constrained vertices, but most such facets are constrained.
    is_changed = not np.array_equal(depends_only_on(embedding.restriction, enriched), trial)
    excess = space.partition.reduce_sum(2 * enriched[between].sum() - between.sum())
    return not space.partition.reduce_any(is_changed) and excess >= 0
