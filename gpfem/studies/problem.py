"""The user's problem on a sequence of discretisations, whichever kind of function defines it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import skfem

from ..fem.curved import CurvedDomain, check_geometry, reconstruct_domain
from ..fem.field import count_dofs, get_member_bases
from ..fem.tabulation import rebuild_basis
from ..fem.types import Basis, GeometrySpec
from ..gp.pickling import PickledByValue
from ..meshes.refine import refine
from ..posterior import Posterior, PosteriorSequence
from ..posterior.summary import Quantity
from ..simulation import run_simulation
from ..solve import solve


def get_mesh(basis: Basis) -> skfem.Mesh:
    """The mesh of a basis, or of a tuple of bases."""
    return get_member_bases(basis)[0].mesh


class Discretization(NamedTuple):
    """A `mesh`, the exact domain that it approximates, and a simulation's `steps`."""

    mesh: skfem.Mesh
    geometry: Any  # a `GeometrySpec` or a `CurvedDomain`
    steps: Mapping[str, float]

    @classmethod
    def from_mesh(
        cls, mesh: skfem.Mesh, geometry: GeometrySpec, steps: Mapping[str, float] | None
    ) -> Discretization:
        """Reconstruct the domain once, so that every refinement converges to the same one."""
        return cls(mesh, reconstruct_domain(mesh, geometry) or geometry, steps or {})

    def refine_cells(self, cells: np.ndarray | None = None) -> Discretization:
        """Refine `cells`, or all, with the new boundary nodes on the exact boundary."""
        refinement = refine(self.mesh, cells)
        if not isinstance(self.geometry, CurvedDomain):
            return self._replace(mesh=refinement.mesh)
        domain = self.geometry.snap_refinement(refinement)
        return self._replace(mesh=domain.mesh, geometry=domain)

    def halve_steps(self, *names: str) -> Discretization:
        return self._replace(steps={**self.steps, **{name: self.steps[name] / 2 for name in names}})


@dataclass(frozen=True, eq=False)
class Result:
    """What `solve` or `run_simulation` returned, and the index of any eigenvalue of interest."""

    output: Any  # a `Solution`, or the pair of an eigenproblem
    eigenvalue_rank: int | None

    @property
    def posterior(self) -> Posterior:
        """Of the solution; of the last output time; or of the eigenvalue's mode."""
        posterior = (self.output if self.eigenvalue_rank is None else self.output[1]).posterior
        if not isinstance(posterior, PosteriorSequence):
            return posterior
        return posterior[-1 if self.eigenvalue_rank is None else self._column]

    @property
    def eigenvalue(self) -> Quantity:
        from scipy.stats import norm

        distribution = self.output[0].posterior
        return norm(distribution.mean()[self._column], distribution.std()[self._column])

    @property
    def _column(self) -> int:
        order, rank = np.argsort(np.real(self.output[0]), kind="stable"), self.eigenvalue_rank or 0
        if rank >= len(order):
            raise ValueError(f"eigenvalue={rank}, but the solver gave {len(order)}. Raise its k=.")
        return int(order[rank])


@dataclass(frozen=True, eq=False)
class RefinableProblem(PickledByValue):
    """The arguments of `study` and `adapt` that define the problem; see there."""

    function: Callable
    basis: Basis
    is_simulation: bool
    warm_start: str | None
    solver: Callable | None
    eigenvalue: int | None

    @classmethod
    def from_arguments(
        cls,
        function: Callable,
        basis: Basis,
        geometry: GeometrySpec,
        steps: Mapping[str, float] | None,
        warm_start: str | None,
        solver: Callable | None,
        eigenvalue: int | None,
    ) -> RefinableProblem:
        """Validate them. Unless they say so, call `function` to see which kind it is."""
        _check_refinable(function, basis)
        check_geometry(geometry, basis)
        if eigenvalue is not None and not (
            isinstance(eigenvalue, int | np.integer) and eigenvalue >= 0
        ):
            raise ValueError(f"eigenvalue must be an index from 0, the lowest; not {eigenvalue!r}.")
        problem = cls(
            function, basis, steps is not None or bool(warm_start), warm_start, solver, eigenvalue
        )
        if problem.is_simulation:
            return problem
        output = function(basis)
        if isinstance(output, np.ndarray):
            return replace(problem, is_simulation=True)
        is_eigenproblem = (
            isinstance(output, tuple | list) and len(output) > 1 and sp.issparse(output[1])
        )
        if eigenvalue is not None and not is_eigenproblem:
            raise ValueError("eigenvalue= needs a system that returns two matrices, K and M.")
        return replace(problem, eigenvalue=eigenvalue or 0) if is_eigenproblem else problem

    def build_basis(self, mesh: skfem.Mesh) -> Basis:
        """The user's elements on `mesh`."""
        return self.basis if mesh is get_mesh(self.basis) else rebuild_basis(self.basis, mesh)

    def solve_level(self, basis: Basis, level: Discretization) -> Result:
        """Solve on `basis`, which is on the mesh of `level`."""
        if not self.is_simulation:
            output = solve(self.function, solver=self.solver, basis=basis, geometry=level.geometry)
            return Result(output, self.eigenvalue)
        output = run_simulation(
            self.function,
            basis=basis,
            steps=level.steps,
            warm_start=self.warm_start,
            geometry=level.geometry,
            progress=False,
        )
        return Result(output, None)


def _check_refinable(function: object, basis: Basis) -> None:
    if not callable(function):
        raise TypeError(
            f"Other meshes need the weak form, not a {type(function).__name__}. Pass a function "
            "system(basis) that returns the arguments of skfem.solve."
        )
    count_dofs(basis)
    if any(part.mesh is not get_mesh(basis) for part in get_member_bases(basis)):
        raise ValueError("study and adapt refine one mesh, and basis= is on several.")
    if any(part.nelems != part.mesh.nelements for part in get_member_bases(basis)):
        raise ValueError("The basis covers part of its mesh. Build it on mesh.restrict(cells).")
