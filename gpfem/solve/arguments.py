"""The positional arguments of `skfem.solve`, and the checks that scikit-fem leaves out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from ..fem.constraints import ConstraintMap
from ..fem.field import count_dofs
from ..fem.system import System, as_matrix, check_finite
from ..fem.types import Basis, Index, MatrixLike, SystemFunction

_SUPERLU_OPTIONS = {"permc_spec", "use_umfpack"}  # scikit-fem's default solver accepts these


class Arguments(NamedTuple):
    """As for `skfem.solve`."""

    A: MatrixLike
    b: MatrixLike
    x: MatrixLike = None
    I: Index = None

    @property
    def is_distributed(self) -> bool:
        return _is_petsc(self.A)

    @property
    def is_eigenproblem(self) -> bool:
        return sp.issparse(self.b) and not (isinstance(self.A, np.ndarray) and self.A.ndim == 1)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of equations and of unknowns."""
        return self.A.shape if len(getattr(self.A, "shape", ())) == 2 else (len(self.b),) * 2

    @property
    def is_underdetermined(self) -> bool:
        return self.shape[0] < self.shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether there is an assembled matrix, one load and no multipoint constraint."""
        is_single = self.b.size == len(self.b)
        return (
            is_single and not isinstance(self.I, tuple) and not isinstance(self.A, LinearOperator)
        )

    def build_system(self) -> System:
        """Copy a plain system, which may have fewer equations than unknowns."""
        A, b, x, I = self.A, self.b.ravel(), self.x, self.I
        if not self.is_underdetermined:
            return System.from_arguments(A, b, x, I)
        A = as_matrix(A)
        check_finite(A=A.data)
        x = np.zeros(A.shape[1]) if x is None else x
        x = np.array(x, np.result_type(A.dtype, b, x))
        free_dofs = np.arange(len(x))[slice(None) if I is None else I]
        if A.shape != (len(b), len(free_dofs)):
            raise ValueError(
                f"A has shape {A.shape}, for {len(b)} entries of b and {len(free_dofs)} free DOFs. "
                "It needs a row for each entry, and a column for each DOF in I."
            )
        x[free_dofs] = 0
        return System(A, b.copy(), x, ConstraintMap(len(x), free_dofs))


def is_system_function(A: object) -> bool:
    """Distinguish ``system(basis)`` from the matrices that are callable too."""
    return callable(A) and not isinstance(A, LinearOperator) and not _is_petsc(A)


def call_system_function(function: SystemFunction, b: object, basis: Basis) -> Arguments:
    """The arguments that ``function(basis)`` returns; `b` is the second one of `gpfem.solve`."""
    if basis is None or b is not None or hasattr(function, "assemble"):
        raise TypeError(
            "Give a function that returns the assembled system, and its basis: "
            "gpfem.solve(system, basis=basis)."
        )
    arguments = function(basis)
    if not isinstance(arguments, tuple | list) or len(arguments) not in (2, 3, 4):
        raise TypeError(
            f"system(basis) returned a {type(arguments).__name__}. Return the arguments of "
            "skfem.solve, such as condense(A, b, D=basis.get_dofs()) or (A, b)."
        )
    return Arguments(*arguments)


def validate_linear_arguments(
    arguments: Arguments, basis: Basis, solver: Callable | None, options: Mapping[str, object]
) -> Arguments:
    """Refuse what scikit-fem would fail on without a cause, and give `x` the solution's dtype."""
    A, b, x, I = arguments
    if not isinstance(b, np.ndarray) or not b.ndim or b.dtype.kind not in "biufc":
        kind = f"{b.dtype} of shape {b.shape}" if isinstance(b, np.ndarray) else type(b).__name__
        raise TypeError(f"b must be an array of numbers, not {kind}: solve(*condense(A, b, D=D)).")
    if solver is None and not (hasattr(A, "shape") or hasattr(A, "tocsr")):
        raise TypeError(f"A must be an assembled matrix, not {type(A).__name__}.")
    if not (solver is None or callable(solver)):
        raise TypeError(f"solver must be a function such as solver_iter_pcg(), not {solver!r}.")
    if solver is None and (unknown := options.keys() - _SUPERLU_OPTIONS):
        raise TypeError(f"solve has no option {min(unknown)!r}. Other keywords need a solver=.")
    check_finite(b=b, x=x)
    if x is None or I is None:
        arguments = Arguments(A, b)
        size = arguments.shape[1] if arguments.is_underdetermined else len(b)
    else:
        if not isinstance(I, tuple):
            _check_free_dofs(arguments, solver)
        dtype = np.result_type(getattr(A, "dtype", float), b, np.asarray(x), float)
        arguments, size = Arguments(A, b, np.asarray(x, dtype), I), len(x)
    if basis is not None and size != count_dofs(basis) and not _has_multipliers(arguments, basis):
        raise ValueError(
            f"The solution has {size} DOFs, but basis= has "
            f"{count_dofs(basis)}. Pass the Basis that assembled A and b, and all that "
            "condense returns: gpfem.solve(*condense(A, b, D=D), basis=basis). For a block "
            "system, pass a tuple with the basis of each block."
        )
    return arguments


def _has_multipliers(arguments: Arguments, basis: Basis) -> bool:
    """Whether there are unknowns past the DOFs of `basis`, and they do not couple as DOFs do."""
    A, _, x, I = arguments
    if isinstance(I, tuple) or isinstance(A, LinearOperator) or arguments.is_underdetermined:
        return False
    dofs = np.arange(arguments.shape[0]) if I is None else np.arange(len(x))[I]
    extra = np.flatnonzero(dofs >= count_dofs(basis))
    corner = as_matrix(A)[extra][:, extra]
    return len(extra) > 0 and corner.count_nonzero() == np.count_nonzero(corner.diagonal())


def _check_free_dofs(arguments: Arguments, solver: Callable | None) -> None:
    A, b, x, I = arguments
    try:
        free_dofs = np.arange(len(x))[I]
        is_valid = np.ndim(x) <= b.ndim and np.bincount(free_dofs, minlength=1).max() <= 1
    except IndexError, TypeError, ValueError:
        is_valid = False
    if not is_valid or (solver is None and np.shape(A)[1:] not in ((), free_dofs.shape)):
        raise ValueError(
            f"I must hold a distinct index into x, of shape {np.shape(x)}, for each column of A. "
            "Pass all that condense returns: gpfem.solve(*condense(A, b, D=D), basis=basis)."
        )


def _is_petsc(A: object) -> bool:
    return type(A).__module__.startswith("petsc4py")
