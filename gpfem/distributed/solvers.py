"""PETSc's solvers, behind the interfaces of `linalg.solvers` and `linalg.two_level`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc

from ..errors import EstimationError
from .matrix import DistributedMatrix

logger = logging.getLogger(__name__)

_HAS_MUMPS = PETSc.Sys.hasExternalPackage("mumps")
# By dimension. Below these unknowns, a factorisation is cheaper than iterating on each probe.
_MAX_CHEAP_DIRECT_UNKNOWNS = {2: 50_000, 3: 10_000}
# By dimension: unknowns a rank whose factors fit in a few GB, for when the iteration fails.
_MAX_DIRECT_UNKNOWNS = {2: 4_000_000, 3: 600_000}
_MAX_ITERATIONS = 300  # twenty times what diffusion needs
_PROBE_RTOL = 1e-4  # for the projections of random probes, whose own sampling error is 18%
_ADJOINT_RTOL = 1e-9  # the residual of an adjoint solve adds to a functional's variance
_ENERGY_RTOL_FACTOR = 0.01  # on the tolerance of ê; allows for a condition number of 10⁴
_MAX_CHECK_RESIDUAL = 1e-3  # relative; for a singular matrix it is about 1
_MAX_PATCH_FRACTION = 0.8  # of the unknowns; a larger patch costs as much as the whole

_DIRECT_OPTIONS = {
    "ksp_type": "preonly",
    "pc_type": "lu",
    "pc_factor_mat_solver_type": "mumps",
    "mat_mumps_icntl_14": 100,  # percent of extra memory for pivoting
}
# Weaker couplings are not aggregated, so that thin cells are coarsened across their thickness.
_MULTIGRID_OPTIONS = {"pc_type": "gamg", "pc_gamg_threshold": 0.01}
_SCHWARZ_OPTIONS = {"ksp_type": "preonly", "pc_type": "asm", "pc_asm_type": "basic"}
_prefix_counter = count()


class MultigridSolver:
    """A `LinearSolver` of the trial space's matrix, by algebraic multigrid.

    Raises
    ------
    numpy.linalg.LinAlgError
        If `A` is singular.
    """

    def __init__(self, A: DistributedMatrix) -> None:
        self._solver, space = _KrylovSolver(A, "trial"), A.layout.space
        if not self._solver.is_direct:
            self._set_up_multigrid(A)
        # A load of one sign is outside the range of a matrix that lacks a Dirichlet condition.
        scale = np.sqrt(abs(A.diagonal()))
        rng = np.random.default_rng(A.layout.communicator.rank)
        is_owned = A.constraints.reduce_vector(A.layout.is_owned)
        load = is_owned * scale * rng.uniform(0.5, 1.5, len(scale))
        residual = load - A @ self._solver.solve_loads(load, _ADJOINT_RTOL)
        with np.errstate(all="ignore"):
            squares = [np.sum((vector / scale) ** 2) for vector in (residual, load)]
        residual_square, load_square = space.partition.reduce_sum(np.array(squares))
        if not residual_square <= _MAX_CHECK_RESIDUAL**2 * load_square:
            raise _build_singular_error()

    def apply(self, _: PETSc.PC, b: PETSc.Vec, x: PETSc.Vec) -> None:
        """One multigrid cycle, under the name that PETSc calls in a Python preconditioner."""
        self._solver.ksp.getPC().apply(b, x)

    def solve(self, rhs: np.ndarray, transpose: bool = False) -> np.ndarray:
        return self._solver.solve_loads(rhs, _ADJOINT_RTOL if transpose else _PROBE_RTOL, transpose)

    def _set_up_multigrid(self, A: DistributedMatrix) -> None:
        layout, space = A.layout, A.layout.space
        if space.component_count == space.mesh.dim():
            points = layout.create_vector(space.points.T.ravel()[layout.is_owned])
            A.petsc.setNearNullSpace(PETSc.NullSpace().createRigidBody(points))
        with _set_options(self._solver.ksp, _MULTIGRID_OPTIONS):
            self._solver.ksp.setUp()


class EnrichedSolver:
    """As `linalg.two_level.TwoLevelSolver`: smoothing around a solve in the trial space.

    Parameters
    ----------
    A, trial
        The matrices of V⁺ and of the trial space.
    prolongation
        Π between the unknowns of the two.
    coarse
        The solver of `trial`.
    patch
        A mask of the DOFs in refined cells, which Jacobi's method cannot smooth.
    """

    def __init__(
        self,
        A: DistributedMatrix,
        trial: DistributedMatrix,
        prolongation: sp.csr_matrix,
        coarse: MultigridSolver,
        patch: np.ndarray,
    ) -> None:
        self._A, self._prolongation, self._coarse = A, prolongation, coarse
        layout = A.layout
        patch_size = layout.space.partition.reduce_sum(np.sum(patch & layout.is_owned))
        is_mostly_patch = _HAS_MUMPS and patch_size > _MAX_PATCH_FRACTION * layout.sizes[1]
        self._solver = _KrylovSolver(A, "enriched", is_mostly_patch)
        if self._solver.is_direct:
            return
        ksp, options = self._solver.ksp, {"mg_levels_pc_type": "jacobi"}
        pc = ksp.getPC()
        pc.setType("mg")
        pc.setMGLevels(2)
        pc.setMGInterpolation(1, _build_interpolation(A, trial, prolongation))
        # Destroying `pc` would reset a preconditioner that it shared with `coarse`, so wrap that.
        pc.getMGCoarseSolve().setPC(PETSc.PC().createPython(coarse, A.petsc.comm))
        pc.getMGCoarseSolve().setOperators(trial.petsc)
        if patch_size:
            options = _split_smoother(pc.getMGSmoother(1).getPC(), A, patch)
        with _set_options(ksp, options):
            ksp.setUp()
            ksp.solve(layout.create_vector(), layout.create_vector())  # sets up the subsolvers

    def solve(self, b: np.ndarray, rtol: float) -> np.ndarray:
        """Solve to about `rtol` in the solution."""
        x = self._solver.solve_loads(b, _ENERGY_RTOL_FACTOR * rtol)
        if self._solver.is_direct:
            return x
        # Integrals of the error can be far smaller than the error, so leave no smooth residual.
        return x + self._prolongation @ self._coarse.solve(self._prolongation.T @ (b - self._A @ x))


class _KrylovSolver:
    """A Krylov method that a factorisation replaces if `A` is small, or if it does not converge."""

    def __init__(self, A: DistributedMatrix, name: str, is_direct: bool = False) -> None:
        self._A, self._name, self._dim = A, name, A.layout.space.mesh.dim()
        self._is_symmetric, self.is_direct = A.is_symmetric, False
        if is_direct or (_HAS_MUMPS and A.layout.sizes[1] < _MAX_CHEAP_DIRECT_UNKNOWNS[self._dim]):
            self._factorize_matrix()
            return
        self.ksp = self._create_ksp()
        self.ksp.setType("cg" if self._is_symmetric else "gmres")
        norms = PETSc.KSP.NormType
        self.ksp.setNormType(norms.NATURAL if self._is_symmetric else norms.PRECONDITIONED)

    def solve_loads(self, loads: np.ndarray, rtol: float, transpose: bool = False) -> np.ndarray:
        """The values, (n,) or (n, k), for the `loads` of the free DOFs."""
        layout, constraints = self._A.layout, self._A.constraints
        rows = layout.sum_loads(constraints.expand_vector(loads))
        columns = rows if rows.ndim == 2 else rows[:, None]
        transpose = transpose and not self._is_symmetric
        if self.is_direct or not self._solve_iteratively(columns, rtol, transpose):
            self._solve_directly(columns, transpose)
        return constraints.reduce_vector(layout.expand_values(rows))

    def _create_ksp(self) -> PETSc.KSP:
        self._A.layout.communicator.check_errors()
        ksp = PETSc.KSP().create(self._A.petsc.comm)
        ksp.setOperators(self._A.petsc)
        return ksp

    def _solve_iteratively(self, columns: np.ndarray, rtol: float, transpose: bool) -> bool:
        """In place; or else leave the `columns` unchanged, factorise, and return False."""
        layout, ksp, solutions = self._A.layout, self.ksp, np.empty_like(columns)
        # Without a natural norm, the residual bounds the error less well.
        rtol = rtol if self._is_symmetric else min(rtol, max(rtol**2, _ADJOINT_RTOL))
        ksp.setTolerances(rtol=rtol, atol=0, max_it=_MAX_ITERATIONS)
        b, x = layout.create_vector(), layout.create_vector()
        for column, solution in zip(columns.T, solutions.T, strict=True):
            b.array = column
            (ksp.solveTranspose if transpose else ksp.solve)(b, x)
            if ksp.getConvergedReason() < 0:
                logger.info("PETSc diverged, reason %d; factorising", ksp.getConvergedReason())
                self._factorize_matrix()
                return False
            logger.debug(
                "Solve in the %s space: %d unknowns, rtol %.1e, %d iterations",
                *(self._name, layout.sizes[1], rtol, ksp.getIterationNumber()),
            )
            solution[:] = x.array_r
        columns[:] = solutions
        b.destroy()
        x.destroy()
        return True

    def _factorize_matrix(self) -> None:
        layout = self._A.layout
        limit = _MAX_DIRECT_UNKNOWNS[self._dim] * layout.communicator.size
        if not _HAS_MUMPS or layout.sizes[1] > limit:
            raise EstimationError(
                f"Multigrid does not solve the {layout.sizes[1]:,} equations of the {self._name} "
                f"space in {_MAX_ITERATIONS} iterations: they are singular, indefinite or badly "
                f"conditioned. A factorisation needs a PETSc with MUMPS, and at most {limit:,} "
                "equations on this many ranks. Use more ranks, or solve on the serial mesh."
            )
        self.ksp, self.is_direct = self._create_ksp(), True
        with _set_options(self.ksp, _DIRECT_OPTIONS):
            self.ksp.setUp()
        if layout.space.partition.reduce_any(self.ksp.getPC().getFailedReason()):
            raise _build_singular_error()

    def _solve_directly(self, columns: np.ndarray, transpose: bool) -> None:
        B, X = (self._A.layout.create_columns(columns) for _ in range(2))
        (self.ksp.matSolveTranspose if transpose else self.ksp.matSolve)(B, X)
        columns[:] = X.getDenseArray(readonly=True)
        B.destroy()
        X.destroy()


@contextmanager
def _set_options(ksp: PETSc.KSP, options: dict) -> Iterator[None]:
    """Under a prefix of their own, so that the user's options do not apply; and only meanwhile."""
    database = PETSc.Options(f"gpfem{next(_prefix_counter)}_")
    ksp.setOptionsPrefix(database.prefix)
    for name, value in options.items():
        database[name] = value
    try:
        ksp.setFromOptions()
        yield
    finally:
        for name in options:
            del database[name]


def _build_interpolation(
    A: DistributedMatrix, trial: DistributedMatrix, prolongation: sp.csr_matrix
) -> PETSc.Mat:
    layout, free_dofs = A.layout, A.constraints.free_dofs
    counts = np.zeros(layout.size, int)
    counts[free_dofs] = np.diff(prolongation.indptr)
    columns = trial.layout.numbers[trial.constraints.free_dofs][prolongation.indices]
    entries = prolongation.data, columns, np.append(0, np.cumsum(counts))
    rows = sp.csr_matrix(entries, (layout.size, trial.layout.sizes[1]))[layout.is_owned]
    return layout.create_matrix(rows.sorted_indices(), trial.layout)


def _split_smoother(smoother: PETSc.PC, A: DistributedMatrix, patch: np.ndarray) -> dict:
    """Make the `smoother` solve on the `patch`, and return the options that complete it."""
    layout = A.layout
    smoother.setType("fieldsplit")
    smoother.setFieldSplitType(PETSc.PC.CompositeType.ADDITIVE)
    for name, mask in ("patch", patch), ("rest", ~patch):
        indices = PETSc.IS().createGeneral(layout.numbers[mask & layout.is_owned], A.petsc.comm)
        smoother.setFieldSplitIS((name, indices))
    solver = _DIRECT_OPTIONS if _HAS_MUMPS else _SCHWARZ_OPTIONS | {"sub_pc_type": "lu"}
    options = {f"patch_{name}": value for name, value in solver.items()} | {
        "rest_pc_type": "jacobi"
    }
    return {f"mg_levels_fieldsplit_{name}": value for name, value in options.items()}


def _build_singular_error() -> np.linalg.LinAlgError:
    return np.linalg.LinAlgError(
        "The system is singular. With only Neumann conditions, fix a value with "
        "condense(A, b, D=...) or add a Robin term."
    )
