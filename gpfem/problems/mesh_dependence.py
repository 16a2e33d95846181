"""Detect whether the equations themselves change with the size of the cells.

Stabilisation and penalty terms do. A higher degree on the same mesh then solves the same perturbed
problem, and would report it as the exact one.
"""

import copy
import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.element import DiscreteField

from ..fem.element import ElementLagrange
from ..fem.embedding import Embedding
from ..fem.parts import add_rings, suppress_warnings
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis, SystemFunction
from ..linalg.scatter import find_touching_cells
from ..meshes.geometry import Geometry, get_geometry_in_parents
from ..meshes.refine import Refinement, extract_submesh, refine_by_pattern
from ..meshes.shapes import Rule, get_lagrange_shapes, get_quadrature_rule
from ..meshes.topology import ensure_topology
from .base import Problem
from .form import BASIS_MISMATCH_ERRORS, assemble_with_function

logger = logging.getLogger(__name__)

_SAMPLE_VERTICES = {1: 64, 2: 32, 3: 8}  # vertices to sample inside, and as many on the boundary
_VERTICES_PER_SAMPLE = 1000  # on a large mesh; keeps the check below 1% of the work
_CENTRE_PREFERENCE = 0.01  # breaks ties on a flat side in favour of its centre
_DIRICHLET_RTOL = 1e-12  # data that deviate more from the coarse interpolant are not linear
# A change of the equations is a rounding error below the first, plus the second times the size of
# the coordinates over that of the cells.
_ROUNDING_RTOL, _COORDINATE_RTOL = 1e-9, 1e-13
_FIXED_ELEMENT_RTOL = 1e-8  # a projection changes a load by about h² / 12 of its curvature
_FIXED_ELEMENT_RINGS = 2  # of cells around a vertex: those of the first touch no boundary
_DEGREE_MARGIN = 10  # a change with the mesh must exceed that with the degree by this factor


def depends_on_mesh(function: SystemFunction, problem: Problem) -> bool:
    """Compare some of the linear elements' equations with those of the halved cells, summed up."""
    space = problem.space
    try:
        with suppress_warnings():
            return _compare_with_refined(function, space, *_sample_submesh(space.mesh))
    except MemoryError:
        raise
    except Exception as error:  # a submesh lacks parts of the domain; the next call would repeat it
        logger.debug("system(basis) fails on a submesh, so the whole mesh is used: %r", error)
    try:
        with suppress_warnings():
            return _compare_with_refined(
                function, space, space.mesh, np.arange(space.mesh.nvertices)
            )
    except BASIS_MISMATCH_ERRORS as error:
        logger.debug("system(basis) works on its own mesh only, so only w.h is varied: %r", error)
    halved = assemble_with_function(function, _halve_mesh_parameter(problem.basis))
    return bool(assemble_with_function(function, problem.basis).find_difference(halved))


class _SubmeshBasis(skfem.CellBasis):
    """A basis on part of the mesh, where a point load may be out of reach."""

    mesh: skfem.Mesh

    def record_other_bases(self) -> list[bool]:
        """A list that grows whenever another basis is built from this one or from its mesh."""
        calls: list[bool] = []

        def record_call(function: Callable, *arguments: object) -> object:
            calls.append(True)
            return function(*arguments)

        self.mesh = copy.copy(self.mesh)
        self.mesh.mapping = partial(record_call, lambda: self.mapping)
        self.with_element = partial(record_call, super().with_element)
        return calls

    def probes(self, x: np.ndarray) -> sp.coo_matrix:
        return sp.coo_matrix((x.shape[1] * int(np.prod(self._base_tensor_order)), self.N))


def _halve_mesh_parameter(basis: Basis) -> Basis:
    """A copy of the basis that reports half the size of its cells, and of its boundary facets."""
    other, parameters = copy.copy(basis), basis.default_parameters()
    other.default_parameters = lambda: parameters | {"h": DiscreteField(parameters["h"] / 2)}
    other.boundary = lambda *args, **options: _halve_mesh_parameter(
        basis.boundary(*args, **options)
    )
    return other


def _sample_submesh(mesh: skfem.Mesh, rings: int = 1) -> tuple[skfem.Mesh, np.ndarray]:
    """The cells around some vertices of the mesh, its boundary and each group; those vertices."""
    cell_growth = rings ** mesh.dim()
    count = max(_SAMPLE_VERTICES[mesh.dim()], mesh.nvertices // _VERTICES_PER_SAMPLE // cell_growth)
    if mesh.nvertices <= 4 * count:
        return mesh, np.arange(mesh.nvertices)
    rng, facets = np.random.default_rng(0), ensure_topology(mesh).facets
    outside = facets[:, mesh.f2t[1] < 0]
    pools = [(mesh.t, count), (outside, count)]
    pools += [(mesh.t[:, cells], 2) for cells in (mesh.subdomains or {}).values()]
    pools += [(facets[:, group], 3) for group in (mesh.boundaries or {}).values()]
    chosen = np.zeros(mesh.nvertices, bool)
    for pool, size in pools:
        chosen[pool.flat[rng.integers(pool.size, size=size)] if pool.size else []] = True
    if outside.size and mesh.elem.nodal_dofs:
        # A boundary that is chosen by position is mostly a side of the bounding box.
        vertices = np.unique(outside)
        x = mesh.p[:, vertices]
        x = (x - (x.min(axis=1) + x.max(axis=1))[:, None] / 2) / np.ptp(mesh.p, axis=1)[:, None]
        depth = _CENTRE_PREFERENCE * (x**2).sum(axis=0)
        chosen[vertices[np.argmax(np.vstack([x, -x]) - depth, axis=1)]] = True
    cells = add_rings(mesh.t, np.flatnonzero(find_touching_cells(mesh.t, chosen)), rings - 1)
    part, vertices = extract_submesh(mesh, cells)
    return part, np.flatnonzero(chosen[vertices])


def _compare_with_refined(
    function: SystemFunction, template: Space, mesh: skfem.Mesh, vertices: np.ndarray
) -> bool:
    other_bases: list[list[bool]] = []

    def build_linear_space(mesh: skfem.Mesh) -> Space:
        return Space(
            mesh,
            Geometry.from_mesh(mesh),
            get_lagrange_shapes(mesh.refdom, 1),
            mesh.t,
            template.components,
        )

    def assemble_system(space: Space, rule: tuple[np.ndarray, np.ndarray]) -> System:
        element: skfem.Element = ElementLagrange(mesh.refdom, space.shapes.degree)
        if template.components:
            element = skfem.ElementVector(element, template.components)
        basis = _SubmeshBasis(space.mesh, element, quadrature=rule)
        other_bases.append(basis.record_other_bases())
        system = assemble_with_function(function, basis)
        if len(system.x) != space.size * space.component_count:
            raise ValueError("The function ignores its argument.")
        return system

    # With the same points in both, rough coefficients make no difference.
    halving, X = refine_by_pattern(mesh), mesh.refdom.p.mean(axis=1, keepdims=True)
    W = get_quadrature_rule(mesh.refdom, 2)[1].sum(keepdims=True)
    rule, space = _subdivide_rule(halving, X, W), build_linear_space(mesh)
    base = assemble_system(space, rule)
    if other_bases[0]:
        is_sampled = mesh is not template.mesh
        patch = _sample_submesh(template.mesh, _FIXED_ELEMENT_RINGS)[0] if is_sampled else mesh
        if _has_fixed_element_data(assemble_system, build_linear_space(patch)):
            return True
    probes = (
        np.random.default_rng(0).uniform(-1, 1, (len(base.x), 3)) * ~base.dirichlet_mask[:, None]
    )
    selected_dofs = (
        np.repeat(np.isin(np.arange(space.size), vertices), space.component_count)
        & ~base.dirichlet_mask
    )
    if not selected_dofs.any():
        raise ValueError("There are no equations to compare.")

    def evaluate_equations(system: System, prolongation: sp.csr_matrix) -> np.ndarray:
        """A on the probes, and b, tested with the linear functions; NaN where not comparable."""
        tests = system.constraints.reduce_vector(prolongation).T
        out = tests @ np.column_stack([system.A @ (tests.T @ probes), system.b])
        # Constraints may cover other DOFs, and hold other values between the vertices.
        is_changed = system.dirichlet_mask != (prolongation @ ~base.dirichlet_mask == 0)
        is_changed &= system.dirichlet_mask | (prolongation.getnnz(axis=1) == 1)
        is_nonlinear = (system.dirichlet_mask | (prolongation @ base.dirichlet_mask > 0)) & (
            prolongation @ ~base.dirichlet_mask == 0
        )
        is_nonlinear &= ~np.isclose(system.x, prolongation @ base.x, rtol=_DIRICHLET_RTOL, atol=0)
        for columns, excluded in (np.s_[:], is_changed), (np.s_[-1], is_nonlinear):
            near = (prolongation.T @ excluded).reshape(space.size, -1).any(axis=1)
            near = space.sum_at_nodes(near[mesh.t].any(axis=0)) > 0
            out[np.repeat(near, space.component_count), columns] = np.nan
        return out[selected_dofs]

    def compute_distance(embedding: Embedding, rule: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        difference = np.nan_to_num(
            abs(
                evaluate_equations(assemble_system(embedding.space, rule), embedding.prolongation)
                - expected
            )
        )
        return np.column_stack([difference[:, :-1].sum(axis=1), difference[:, -1]])

    expected = evaluate_equations(base, sp.eye(len(base.x), format="csr"))
    sizes = base.constraints.expand_vector(abs(base.A) @ np.ones(len(base.b)))
    # Far from the origin, the cells are known to fewer digits.
    rtol = _ROUNDING_RTOL + _COORDINATE_RTOL * abs(mesh.p).max() / space.volumes.min() ** (
        1 / len(X)
    )
    floor = rtol * np.column_stack(
        [sizes[selected_dofs], np.full(len(expected), abs(base.b).max())]
    )
    finer = compute_distance(Embedding(space, halving, build_linear_space(halving.mesh)), (X, W))
    if (finer <= floor).all():
        return False
    # What changes with the degree as well, such as the quadrature on facets, is seen there.
    higher = compute_distance(Embedding(space, Refinement.identity(mesh)), rule)
    return bool((finer > floor + _DEGREE_MARGIN * higher).any())


def _subdivide_rule(halving: Refinement, X: np.ndarray, W: np.ndarray) -> Rule:
    """The rule on a cell whose points are those of (`X`, `W`) on its children."""
    children = get_geometry_in_parents(halving)[halving.parents == 0].map_points(X)
    return children.reshape(len(X), -1), np.repeat(W / 2 ** len(X), 2 ** len(X))


def _has_fixed_element_data(
    assemble_system: Callable[[Space, Rule], System],
    linear: Space,
) -> bool:
    """Whether data are projected onto an element of their own, which a higher degree never sees.

    Linear test functions cannot tell a load from its projection onto linear elements. So this
    compares the equations of quadratic ones with those of halved cells.
    """
    mesh, fine_rule = linear.mesh, get_quadrature_rule(linear.mesh.refdom, 4)
    halving = refine_by_pattern(mesh)
    coarse, fine = (linear.enrich_on_mesh(m) for m in (mesh, halving.mesh))
    rule = _subdivide_rule(halving, *fine_rule)
    base = assemble_system(coarse, rule)
    # Boundary terms have their own quadrature, so only equations inside the mesh are compared.
    is_outer = coarse.on_boundary | base.dirichlet_mask.reshape(coarse.size, -1).any(axis=1)
    is_inner = ~is_outer[coarse.cells].any(axis=0)
    rows = np.repeat(coarse.sum_at_nodes(1.0 * ~is_inner) == 0, coarse.component_count)
    if not rows.any():
        return False
    probe = np.random.default_rng(0).uniform(-1, 1, len(rows)) * rows

    def evaluate_equations(system: System, prolongation: sp.csr_matrix) -> np.ndarray:
        tests = system.constraints.reduce_vector(prolongation).T
        return (tests @ np.column_stack([system.A @ (tests.T @ probe), system.b]))[rows]

    expected = evaluate_equations(base, sp.eye(len(rows), format="csr"))

    def compute_distance(embedding: Embedding, rule: Rule) -> np.ndarray:
        actual = evaluate_equations(assemble_system(embedding.space, rule), embedding.prolongation)
        return abs(actual - expected).max(axis=0)

    finer = compute_distance(Embedding(coarse, halving, fine), fine_rule)
    floor = _FIXED_ELEMENT_RTOL * abs(expected).max(axis=0)
    if (finer <= floor).all():
        return False
    higher = compute_distance(Embedding(coarse, Refinement.identity(mesh)), rule)
    return bool((finer > floor + _DEGREE_MARGIN * higher).any())
