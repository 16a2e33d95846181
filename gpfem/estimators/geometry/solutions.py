"""Solve an estimator's enriched problem again on the curved domain."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import skfem
from skfem.element import ElementGlobal

from ...errors import EstimationError
from ...fem.curved import CurvedDomain
from ...fem.curved.transfer import evaluate_displaced, find_moved_cells
from ...fem.field import assemble_weights, build_broken_space, get_member_bases
from ...fem.space import Space
from ...fem.system import System
from ...fem.tabulation import find_common_shapes, get_field_bases, rebuild_basis, tabulate_fields
from ...fem.types import Assembler, Basis
from ...linalg.scatter import sum_by_index
from ...linalg.solvers import create_solver
from ...meshes.geometry import Geometry
from ...meshes.mapping import attach_mapping
from ...meshes.refine import Refinement
from ..h_refinement.estimate import HRefinementEstimate
from ..p_enrichment.estimate import PEnrichmentEstimate
from .layer import assemble_layer_change


class CurvedSolution(NamedTuple):
    """The solution on the curved domain, as a function on the straight mesh.

    Attributes
    ----------
    values, change
        Its coefficients, (N⁺,), and their difference from those of the straight solution.
    mismatch
        The part, (N⁺,), that V⁺ cannot hold: a kink that has moved off the facets of an interface.
    evaluate_functional
        Maps an assembler, and None or the index of one field, to its value on the curved domain.
    """

    values: np.ndarray
    change: np.ndarray
    mismatch: np.ndarray
    evaluate_functional: Callable[[Assembler, int | None], complex]


def solve_enriched(
    estimate: PEnrichmentEstimate,
    domain: CurvedDomain,
    degree: int,
    use_alternative: bool,
    guess: np.ndarray,
) -> CurvedSolution:
    """Solve on V⁺ with curved cells. `guess`, (N⁺,), is on the straight ones."""
    curved = CurvedEnrichment(estimate, domain, degree, use_alternative)
    u, values, mismatch = curved.solve_system(curved.estimate.system, guess)
    g = values - estimate.prolonged_solution - estimate.error
    functional = partial(_evaluate_on_space, curved.space, estimate.problem.basis.quadrature, u)
    return CurvedSolution(values, g, mismatch, functional)


class CurvedEnrichment:
    """The `estimate` that a straight one becomes on its curved `space`."""

    def __init__(
        self,
        straight: PEnrichmentEstimate,
        domain: CurvedDomain,
        degree: int,
        use_alternative: bool = False,
    ) -> None:
        refinement = straight.field.refinement
        mesh = domain.build_curved_mesh(refinement, degree, use_alternative)
        embedding = straight.embedding.move_to_mesh(mesh)
        is_moved = domain.get_displacement(degree, use_alternative).nodes.any(axis=(0, 1))
        self._straight_space, self.space = straight.space, embedding.space
        self._cells = cells = np.flatnonzero(is_moved[refinement.parents])
        if change := assemble_layer_change(straight, domain, cells, degree, use_alternative):
            self.estimate = straight.perturb_system(*change)
        else:
            self.estimate = replace(straight, embedding=embedding)
            _check_constraints(straight.system, self.estimate.system)

    def solve_system(self, system: System, guess: np.ndarray) -> tuple[np.ndarray, ...]:
        """Solve a `system` with the matrix of `estimate`, from a `guess` on the straight cells.

        Returns the solution on the curved cells, then its values and mismatch on the straight ones.
        """
        space, cells, curved = self._straight_space, self._cells, self.space.geometry
        start = _transfer_nodal(space, space.geometry, curved, guess, cells)[0]
        start = np.where(system.dirichlet_mask, system.x, start)
        change = self.estimate.solve_correction(
            self.estimate.system.x, system.compute_residual(start)
        )
        u = start + change
        return u, *_transfer_nodal(space, curved, space.geometry, u, cells)


def solve_refined(
    estimate: HRefinementEstimate,
    domain: CurvedDomain,
    degree: int,
    use_alternative: bool,
    guess: np.ndarray,
) -> CurvedSolution:
    """Solve directly on the finest level with curved cells."""
    fine, refinement = estimate.levels.whole.fine, estimate.field.refinement
    mesh = build_solution_mesh(fine.basis, domain, refinement, degree, use_alternative)
    basis = rebuild_basis(fine.basis, mesh)
    system = estimate.model.assemble_on_basis(basis)
    assert fine.system is not None  # a level of a linear problem has one
    _check_constraints(fine.system, system)
    u = system.compute_solution(create_solver(system.A, mesh.dim()))
    return compare_solutions(fine.basis, fine.u, basis, u, len(guess))


def build_solution_mesh(
    basis: Basis,
    domain: CurvedDomain,
    refinement: Refinement,
    degree: int | None = None,
    use_alternative: bool = False,
) -> skfem.Mesh:
    """The curved copy of ``refinement.mesh`` on which the elements of `basis` are valid.

    Elements that are defined in global coordinates need straight cells. They get a mesh with moved
    vertices, which overshoot the boundary so that the mean gap vanishes.
    """
    curved, mesh = domain.build_curved_mesh(refinement, degree, use_alternative), refinement.mesh
    elements = [getattr(b.elem, "elem", b.elem) for b in get_field_bases(basis)]
    if not any(isinstance(element, ElementGlobal) for element in elements):
        return curved
    is_moved = domain.get_displacement(degree).nodes.any(axis=(0, 1))
    halvings = np.log2(np.median(np.bincount(refinement.parents)[is_moved])) / mesh.dim()
    X, offsets = mesh.elem.doflocs.T, np.zeros_like(mesh.doflocs)
    local = Geometry.from_mesh(curved).map_points(X) - Geometry.from_mesh(mesh).nodes
    offsets[:, mesh.dofs.element_dofs] = local / (1 - 4.0 ** -max(halvings, 1))
    return attach_mapping(replace(mesh, doflocs=mesh.doflocs + offsets))


def compare_solutions(
    straight_basis: Basis, straight: np.ndarray, curved_basis: Basis, curved: np.ndarray, size: int
) -> CurvedSolution:
    """From the DOFs of any elements on a mesh and on its curved copy; zero-padded to `size`."""
    meshes = [get_member_bases(basis)[0].mesh for basis in (straight_basis, curved_basis)]
    shapes = find_common_shapes(straight_basis)
    space, source = build_broken_space(meshes[0], shapes), Geometry.from_mesh(meshes[1])
    cells, values = find_moved_cells(space.geometry, source), curved.copy()
    mismatch = np.zeros(len(values))
    tables = (tabulate_fields(basis, shapes) for basis in (straight_basis, curved_basis))
    for table, curved_table in zip(*tables, strict=True):
        local = curved_table.evaluate_field(curved).transpose(1, 2, 0)
        expected = evaluate_displaced(space, source, space.geometry, local, cells)
        gaps = expected.transpose(2, 0, 1) - table.evaluate_field(curved)[cells]
        design = table.values[cells].reshape(len(cells), -1, table.dofs.shape[1])
        units = np.linalg.norm(design, axis=1, keepdims=True)  # DOFs may be values or derivatives
        fit = np.linalg.pinv(design / units) @ gaps.reshape(len(cells), -1, 1)
        counts = np.bincount(table.dofs.ravel(), minlength=len(values))
        mean, spread = _average_cells(table.dofs[cells], fit[..., 0] / units[:, 0], counts)
        values, mismatch = values + mean, mismatch + spread
    vectors = (np.pad(v, (0, size - len(v))) for v in (values, values - straight, mismatch))
    values, change, mismatch = vectors
    return CurvedSolution(
        values, change, mismatch, partial(_evaluate_on_basis, curved_basis, curved)
    )


def _transfer_nodal(
    space: Space, source: Geometry, target: Geometry, dofs: np.ndarray, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A function on `source` at the nodes of `target`, and how far the cells disagree on it."""
    local = space.gather_local(dofs)
    steps = evaluate_displaced(space, source, target, local, cells) - local[..., cells]
    width = space.component_count
    indices = width * space.cells[:, None, cells] + np.arange(width)[:, None]
    mean, spread = _average_cells(indices, steps, np.repeat(space.valences, width))
    return dofs + mean, spread


def _average_cells(
    dofs: np.ndarray, values: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each DOF's `values` over its `counts` cells."""
    mean, square = (
        sum_by_index(dofs.ravel(), v.ravel(), len(counts)) / counts.clip(1)
        for v in (values, abs(values) ** 2)
    )
    return mean, np.sqrt((square - abs(mean) ** 2).clip(0))


def _check_constraints(straight: System, curved: System) -> None:
    if not np.array_equal(straight.dirichlet_mask, curved.dirichlet_mask):
        raise EstimationError(
            "system(basis) constrains other DOFs once the boundary is curved. Select them with "
            "basis.get_dofs(name), or pass geometry='mesh' if the straight cells are the domain."
        )


def _evaluate_on_space(
    space: Space, rule: tuple[np.ndarray, np.ndarray], u: np.ndarray, assemble: Assembler, _: None
) -> complex:
    return assemble_weights(space.build_basis(at_least=rule), assemble) @ u


def _evaluate_on_basis(
    basis: Basis, u: np.ndarray, assemble: Assembler, part: int | None
) -> complex:
    if part is None:
        return assemble_weights(basis, assemble) @ u
    indices, offset = [], 0
    for member in get_member_bases(basis):
        is_mixed = isinstance(member.elem, skfem.ElementComposite)
        indices += [
            offset + i for i in (member.split_indices() if is_mixed else [np.arange(member.N)])
        ]
        offset += member.N
    return assemble_weights(get_field_bases(basis)[part], assemble) @ u[indices[part]]
