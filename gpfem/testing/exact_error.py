"""Exact errors of a solution, by quadrature that follows a singularity at the origin."""

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.assembly.form.form import FormExtraParams

from ..fem.embedding import Embedding
from ..fem.space import Space
from ..meshes.refine import Refinement, grade
from .equations import ElasticProblem, ScalarProblem, lambdify_field
from .scoring import build_conical_rule


def evaluate_moment_weight(p: np.ndarray) -> np.ndarray:
    """Of the functional `moment_form`: no symmetry of a problem makes its error vanish."""
    return np.exp(p[0] / 2 + p[-1] / 3)


@skfem.LinearForm
def moment_form(v: skfem.DiscreteField, w: FormExtraParams) -> np.ndarray:
    return evaluate_moment_weight(w.x) * v.reshape(-1, *v.shape[-2:])[0]


def build_graded_basis(
    basis: skfem.CellBasis, depth: int = 60
) -> tuple[skfem.CellBasis, sp.csr_matrix]:
    """The basis's element on cells graded towards the origin, and the map of DOFs onto it."""
    mesh = basis.mesh
    origin = np.flatnonzero(~mesh.p[:, : mesh.nvertices].any(axis=0))
    refinement = Refinement.identity(mesh)
    depth = {2: depth, 3: min(depth, 6)}.get(mesh.dim(), 0) if mesh.affine else 0
    for done in range(0, depth, 20):  # one call loses its digits beyond 50 levels
        refinement = refinement.then(grade(refinement.mesh, origin, min(depth - done, 20)))
    fine = skfem.Basis(refinement.mesh, basis.elem, quadrature=build_conical_rule(mesh.refdom))
    return fine, Embedding(Space.from_basis(basis), refinement, Space.from_basis(fine)).prolongation


def compute_exact_moment(problem: ScalarProblem, basis: skfem.CellBasis) -> float:
    fine, _ = build_graded_basis(basis)
    p = np.asarray(fine.global_coordinates())
    return np.sum(
        fine.dx * evaluate_moment_weight(p) * problem.exact(p).reshape(-1, *fine.dx.shape)[0]
    )


def compute_exact_error(
    problem: ScalarProblem, basis: skfem.CellBasis, u: np.ndarray, norm: str
) -> float:
    """In "L2", in `moment_form`, or in the "energy" of diffusion or elasticity alone."""
    if norm == "moment":
        return abs(compute_exact_moment(problem, basis) - moment_form.assemble(basis) @ u)
    fine, prolong = build_graded_basis(basis)
    p, field = np.asarray(fine.global_coordinates()), fine.interpolate(prolong @ np.asarray(u))
    if norm == "L2":
        return np.sqrt(np.sum(fine.dx * abs(problem.exact(p) - np.asarray(field)) ** 2))
    h = 1e-4 * fine.dx.sum(axis=1, keepdims=True) ** (1 / len(p))
    steps = np.eye(len(p))[..., None, None] * h
    gradient = np.stack([problem.exact(p + d) - problem.exact(p - d) for d in steps], -3) / (2 * h)
    e, k = gradient - field.grad, lambdify_field(problem.k)(p)
    if not isinstance(problem, ElasticProblem):
        return np.sqrt(np.sum(fine.dx * k * e**2))
    strain, nu = (e + e.swapaxes(0, 1)) / 2, problem.nu
    density = (strain**2).sum(axis=(0, 1)) + nu / (1 - 2 * nu) * np.trace(strain) ** 2
    return np.sqrt(np.sum(fine.dx * k / (1 + nu) * density))
