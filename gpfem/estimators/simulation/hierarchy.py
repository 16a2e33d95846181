"""The user's bases on uniformly refined meshes, and the maps between them."""

import copy
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import skfem

from ...fem.curved import CurvedDomain, reconstruct_domain
from ...fem.tabulation import find_common_shapes, rebuild_basis
from ...fem.types import Basis, GeometrySpec
from ...meshes.refine import Refinement, refine
from ..geometry import build_solution_mesh
from ..h_refinement.levels import LevelPair, MeshLevel
from .function import Solutions


class MeshHierarchy:
    """For each basis, `MeshLevel`s with a zero solution. Copies of them share their tables.

    A *member* is the index of a basis in the tuple. Bases on one mesh stay on one mesh.

    Attributes
    ----------
    domains
        Each member's `CurvedDomain`, or None.
    """

    def __init__(self, bases: tuple[Basis, ...], geometry: GeometrySpec) -> None:
        self._shapes = [find_common_shapes(basis) for basis in bases]
        self._bases, self._levels = [bases], [self._create_levels(bases)]
        self._refinements: list[list[Refinement]] = []
        self._pairs: dict[tuple[int, int, int], LevelPair] = {}
        self._curved_bases: dict[tuple[int, int, bool], tuple[Basis, ...]] = {}
        self._offset = 0  # refinements of the user's meshes that give level 0

        def find_domain(member: int) -> CurvedDomain | None:
            return reconstruct_domain(
                bases[member].mesh, _select_geometry(geometry, bases[member].mesh)
            )

        self.domains = self._compute_by_mesh(find_domain)

    def drop_first_level(self) -> MeshHierarchy:
        """A view whose level 0 is this one's level 1."""
        view = copy.copy(self)
        view._offset += 1
        return view

    def get_bases(self, level: int) -> tuple[Basis, ...]:
        """The bases after `level` refinements."""
        while level + self._offset >= len(self._bases):
            steps = self._compute_by_mesh(lambda member: refine(self._bases[-1][member].mesh))
            pairs = zip(self._bases[-1], steps, strict=True)
            bases = tuple(rebuild_basis(basis, step.mesh) for basis, step in pairs)
            self._refinements.append(steps)
            self._levels.append(self._create_levels(bases))
            self._bases.append(bases)
        return self._bases[level + self._offset]

    def get_curved_bases(self, level: int, degree: int, use_alternative: bool) -> tuple[Basis, ...]:
        """The same on curved cells; see `build_solution_mesh`."""
        if (key := (level + self._offset, degree, use_alternative)) not in self._curved_bases:
            meshes = self._compute_by_mesh(
                partial(self._curve_mesh, level, degree, use_alternative)
            )
            self._curved_bases[key] = tuple(
                map(rebuild_basis, self.get_bases(level), meshes, strict=True)
            )
        return self._curved_bases[key]

    def get_level(self, member: int, level: int) -> MeshLevel:
        self.get_bases(level)
        return self._levels[level + self._offset][member]

    def get_pair(self, member: int, coarse: int, fine: int) -> LevelPair:
        """Two levels of one basis."""
        if (key := (member, coarse + self._offset, fine + self._offset)) not in self._pairs:
            levels = self.get_level(member, coarse), self.get_level(member, fine)
            step = self._refinements[fine + self._offset - 1][member]
            if fine > coarse + 1:
                step = self.get_pair(member, coarse, fine - 1).refinement.then(step)
            self._pairs[key] = LevelPair(*levels, step)
        return self._pairs[key]

    def get_origin(self, member: int) -> LevelPair | None:
        """The user's level with level 0, unless they are the same."""
        return self.get_pair(member, -self._offset, 0) if self._offset else None

    def prolong_solutions(self, level: int, solutions: Solutions) -> Solutions:
        """The `solutions` of the previous level, on this `level`."""
        return tuple(
            self.get_pair(member, level - 1, level).prolongation @ u
            for member, u in enumerate(solutions)
        )

    def _curve_mesh(
        self, level: int, degree: int, use_alternative: bool, member: int
    ) -> skfem.Mesh:
        pair, domain = self.get_pair(member, -self._offset, level), self.domains[member]
        if domain is None:
            return pair.fine.mesh
        bases = tuple(basis for basis in self.get_bases(level) if basis.mesh is pair.fine.mesh)
        return build_solution_mesh(bases, domain, pair.refinement, degree, use_alternative)

    def _compute_by_mesh[T](self, compute: Callable[[int], T]) -> list[T]:
        """``compute(member)`` for each member, but once for those that share a mesh."""
        meshes = [id(basis.mesh) for basis in self._bases[0]]
        results = {mesh: compute(meshes.index(mesh)) for mesh in dict.fromkeys(meshes)}
        return [results[mesh] for mesh in meshes]

    def _create_levels(self, bases: tuple[Basis, ...]) -> list[MeshLevel]:
        return [
            MeshLevel(basis, shapes, np.zeros(basis.N), np.zeros(basis.N), np.zeros(basis.N, bool))
            for basis, shapes in zip(bases, self._shapes, strict=True)
        ]


def _select_geometry(geometry: GeometrySpec, mesh: skfem.Mesh) -> GeometrySpec:
    """The part of a `geometry` for several meshes that concerns one `mesh`."""
    if not isinstance(geometry, Mapping):
        return geometry
    return {name: project for name, project in geometry.items() if name in (mesh.boundaries or {})}
