"""Solve a system of PETSc matrices as scikit-fem does. petsc4py is imported on first use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import skfem

from ..errors import SERIAL_ROUTE, EstimationError
from ..fem.field import get_member_bases
from ..fem.types import Basis
from .arguments import Arguments, call_system_function
from .request import PosteriorRequest
from .solution import LazyPosterior, Solution

if TYPE_CHECKING:
    from ..distributed.communicator import Communicator

_DIVERGENCE_OPTION = "ksp_error_if_not_converged"
_PETSC_ERR_NOT_CONVERGED = 91


class _DistributedSolution(Solution):
    """Its `posterior` is collective on first use, and is refused on all ranks or on none."""

    _communicator: Communicator | None = None

    @property
    def posterior(self) -> Any:
        if self._communicator is not None:
            with self._communicator.share_errors():
                _ = super().posterior
            self._communicator = None
        return super().posterior


def is_distributed_basis(basis: Basis | None) -> bool:
    """Whether `basis` is on a part of a distributed mesh."""
    members = () if basis is None else get_member_bases(basis)
    return any(getattr(getattr(member, "mesh", None), "_dist", None) for member in members)


def solve_distributed(
    arguments: Arguments,
    request: PosteriorRequest,
    solver: Callable | None,
    options: Mapping[str, object],
) -> Solution:
    """Return this rank's part of the solution. `arguments` may hold the `system` function."""
    from ..distributed.calls import call_collectively
    from ..distributed.communicator import Communicator
    from ..distributed.meshes import get_communicator

    if request.function:
        if get_member_bases(request.basis)[0] is not request.basis:
            raise EstimationError(f"A distributed mesh takes one basis only. {SERIAL_ROUTE}")
        call = partial(call_system_function, request.function, arguments.b)
        arguments = call_collectively(call, request.basis)
    if not arguments.is_distributed:
        raise TypeError(
            f"The basis is distributed, but A is a {type(arguments.A).__name__}. Pass the PETSc "
            "matrix that this basis assembles."
        )
    if type(arguments.b) is type(arguments.A):
        raise EstimationError(f"A distributed mesh has no eigenproblems. {SERIAL_ROUTE}")
    if is_distributed_basis(request.basis):
        communicator = get_communicator(get_member_bases(request.basis)[0].mesh)
    else:
        communicator = Communicator.from_parent(arguments.A.comm.tompi4py())
    with communicator.share_errors():
        with _raise_on_divergence():
            u = np.asarray(
                communicator.call_function(partial(skfem.solve, **options), *arguments, solver)
            )
        if not np.isfinite(u).all():
            raise np.linalg.LinAlgError(
                "The solver returned NaN or infinite values: the system is singular or holds such "
                "values, or the solver does not suit it."
            )
    solution = u.view(_DistributedSolution)
    solution._communicator = communicator
    solution._lazy = LazyPosterior(partial(_build_posterior, arguments, request, u.copy()))
    return solution


@contextmanager
def _raise_on_divergence() -> Iterator[None]:
    """``solver_petsc`` reads PETSc's options, and otherwise only logs that it did not converge."""
    from petsc4py import PETSc

    database = PETSc.Options()
    is_default = not database.hasName(_DIVERGENCE_OPTION)
    if is_default:
        database[_DIVERGENCE_OPTION] = True
    try:
        yield
    except PETSc.Error as error:
        if error.ierr != _PETSC_ERR_NOT_CONVERGED:
            raise
        raise np.linalg.LinAlgError(
            "PETSc's solver did not converge. Check that the system is not singular, and raise "
            "maxiter or choose a preconditioner: solver=solver_petsc('cg', 'gamg')."
        ) from error
    finally:
        if is_default:
            del database[_DIVERGENCE_OPTION]


def _build_posterior(arguments: Arguments, request: PosteriorRequest, u: np.ndarray) -> object:
    from ..distributed.estimate import estimate_distributed_error
    from ..distributed.posterior import DistributedPosterior

    if request.function is None or not is_distributed_basis(request.basis):
        raise EstimationError(
            "Error bars for PETSc matrices need a function that assembles them on a distributed "
            f"basis: gpfem.solve(system, basis=basis). {SERIAL_ROUTE}"
        )
    is_default = {
        "prior=": request.prior is None,
        "projection=": request.projection == "galerkin",
        "A dict as geometry=": isinstance(request.geometry, str),
    }
    if not all(is_default.values()):
        name = min(is_default, key=is_default.__getitem__)
        raise EstimationError(f"{name} is not supported on a distributed mesh. {SERIAL_ROUTE}")
    problem = request.function, request.basis, arguments.A, arguments.b, u
    estimate, model = estimate_distributed_error(*problem, request.geometry == "auto")
    return DistributedPosterior.from_estimate(estimate, model)
