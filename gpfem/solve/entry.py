"""`gpfem.solve`: dispatch on the kind of system."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import SERIAL_ROUTE, EstimationError
from ..fem.curved import check_geometry
from ..fem.types import Basis, GeometrySpec, Index, MatrixLike
from ..gp.kernels import Kernel
from ..gp.process import GaussianProcess
from ..mwr.projections import check_projection_name
from ..posterior.kernel_inference import check_prior
from .arguments import (
    Arguments,
    call_system_function,
    is_system_function,
    validate_linear_arguments,
)
from .distributed import is_distributed_basis, solve_distributed
from .eigen import solve_eigenproblem
from .linear import solve_linear
from .provenance import track_provenance
from .request import PosteriorRequest
from .uncertain import solve_with_inputs


@track_provenance
def solve(
    A: MatrixLike,
    b: MatrixLike = None,
    x: MatrixLike = None,
    I: Index = None,
    solver: Callable | None = None,
    *,
    basis: Basis = None,
    prior: Kernel | GaussianProcess | None = None,
    projection: str = "galerkin",
    inputs: dict | None = None,
    geometry: GeometrySpec = "auto",
    **kwargs: object,
) -> Any:
    """Solve as `skfem.solve` does, and attach the posterior of the exact solution.

    Parameters
    ----------
    A, b, x, I
        As for `skfem.solve`. Or `A` alone is a function ``system(basis)`` that returns them, and
        that gpfem also calls with enriched bases, on this mesh and on refinements of it.
    solver, **kwargs
        As for `skfem.solve`. The default is a sparse direct solver; for PETSc's matrices,
        scikit-fem's.
    basis : skfem.CellBasis or tuple of them, optional
        The basis of the solution. Without it there is no posterior.
    prior : kernel or GaussianProcess, optional
        The prior on the exact solution; by default a series calibrated on this problem. A
        `lengthscale` or `scale` left out is fitted. With a prior, `A` may have fewer rows than
        columns, and the solution is the posterior mean.
    projection : {"galerkin", "l2", "nodal"}
        The uncertainty lies in its kernel. Only with "galerkin" is that the finite-element error.
    inputs : dict of gpfem.inputs objects, optional
        Uncertain sources, fluxes and boundary values, by name.
    geometry : {"auto", "mesh"} or dict
        The exact domain: reconstructed from the mesh; the mesh itself; or, for each named boundary
        or interface, a function that projects nearby points (dim, n) onto it.

    Returns
    -------
    Solution
        What `skfem.solve` returns, with ``.posterior``. For several right-hand sides, that is a
        sequence with a posterior for each column.
    Solution, Solution
        For an eigenproblem: the eigenvalues, whose posterior is a frozen `scipy.stats.norm`, and
        the modes, with a posterior for each column.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the system is singular, or if PETSc's solver does not converge.
    """
    check_projection_name(projection)
    is_distributed = is_distributed_basis(basis)
    check_geometry(geometry, None if is_distributed else basis)
    if prior is not None:
        check_prior(prior, projection)
    function = A if is_system_function(A) else None
    request = PosteriorRequest(basis, function, prior, projection, geometry)
    if inputs is not None and is_distributed:
        raise EstimationError(f"inputs= is not supported on a distributed mesh. {SERIAL_ROUTE}")
    if is_distributed:
        return solve_distributed(Arguments(A, b, x, I), request, solver, kwargs)
    if inputs is not None:
        return solve_with_inputs(Arguments(A, b, x, I), request, inputs, solver, kwargs)
    arguments = call_system_function(A, b, basis) if function else Arguments(A, b, x, I)
    if arguments.is_distributed:
        return solve_distributed(arguments, replace(request, function=None), solver, kwargs)
    if arguments.is_eigenproblem:
        return solve_eigenproblem(arguments, request, solver, kwargs)
    arguments = validate_linear_arguments(arguments, basis, solver, kwargs)
    return solve_linear(arguments, request, solver, kwargs)
