"""The projections of a mesh, in the form that a `GaussianProcess` can be mapped by."""

from collections.abc import Callable
from typing import cast

import numpy as np
from skfem import CellBasis

from ...fem.system import System
from ...gp.functionals import at
from ...gp.functions import Axes
from ...gp.trial import Projection
from ...linalg.solvers import create_solver
from ...mwr.projections import Projector, check_projection_name
from ...problems.base import Problem
from .rows import KernelField, Rows, get_kernel_space

_MAX_DOFS = 3000  # the process holds dense matrices of this order
_MAX_POINTS = 20_000  # quadrature points; a covariance takes their square in kernel values
_TARGET_POINTS = 3000  # quadrature points up to which the rule is refined


def projection(basis: CellBasis, name: str, *, system: Callable | None = None) -> Projection:
    """The projection onto the functions of a scalar scikit-fem `basis`.

    ``RecoveryPrior(GaussianProcess(kernel), projection(basis, "l2"))`` is the prior that
    ``gpfem.solve(..., prior=kernel, projection="l2")`` conditions.

    Parameters
    ----------
    name : {"galerkin", "l2", "nodal"}
    system
        For "galerkin", the function ``system(basis)`` that `gpfem.solve` takes.
    """
    check_projection_name(name)
    space, problem = get_kernel_space(basis), None
    if space.components or (name == "galerkin") != (system is not None):
        raise ValueError("Give a scalar basis; and system= with 'galerkin', but with no other.")
    if system is not None:
        assembled = System.from_arguments(*system(basis))
        factor = create_solver(assembled.A, space.mesh.dim())
        problem = Problem(basis, space, assembled, factor, assembled.compute_solution(factor))
    projector, field = Projector(name, space, problem, system), KernelField.from_basis(basis, space)
    if projector.min_point_count > _MAX_POINTS or space.size > _MAX_DOFS:
        raise ValueError(
            f"A meshless process is dense, and this projection has {space.size:,} DOFs and "
            f"{projector.min_point_count:,} points; the limits "
            f"are {_MAX_DOFS:,} and {_MAX_POINTS:,}. Use a "
            "coarser mesh, or gpfem.solve(..., prior=kernel)."
        )
    P = projector.build_projection(_TARGET_POINTS)
    weights = np.eye(space.size, P.points.shape[1])
    if P.solver:
        weights[P.free] += P.solver.solve(P.tests[0].toarray())

    def evaluate_trial(x: np.ndarray, derivative: Axes = ()) -> np.ndarray:
        if len(derivative) > 1:
            raise ValueError("Finite elements have one derivative. Use a weak form: gp.weak.")
        derived = field.derive_field(lambda u, _: u.grad[derivative[0]]) if derivative else field
        rows = cast(Rows, derived.build_rows(x))
        return rows.trial.T.toarray()

    return Projection(evaluate_trial, at(P.points, weights=weights))
