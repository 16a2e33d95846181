"""Call the user's function at a cost that is linear in the number of shape functions.

scikit-fem evaluates a bilinear form for each pair of a cell's shape functions: 3,600 times for
cubic tetrahedra in elasticity. Here the function gets a basis that pairs each node with itself
only. Its loads, constraints and boundary terms are complete, but of the cells' matrices it returns
the diagonal blocks alone. The rest comes from the operator that was identified in the user's
matrix, provided that it has those same blocks.
"""

import copy
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.element import DiscreteField

from ..errors import EstimationError
from ..fem.assembly import assemble_diagonal_blocks, assemble_operator, get_cell_dofs
from ..fem.element import map_gradients
from ..fem.embedding import Embedding
from ..fem.lazy_basis import LazyBasis
from ..fem.space import Space
from ..fem.system import System
from ..fem.types import Basis, SystemFunction
from ..meshes.refine import Refinement
from ..meshes.shapes import get_lagrange_shapes
from .base import Problem
from .identified.coefficients import FitOptions, fit_operator
from .identified.entries import compute_entry_scale
from .identified.operator import Operator
from .splice import SplicingAssembler

logger = logging.getLogger(__name__)

_MATCH_RTOL = 1e-9  # between the function's entries and the operator's; above rounding errors
# With fewer DOFs in a cell, repeated points or a search for materials cost more than they save.
_MANY_CELL_DOFS = 20
# In values of a form: the overhead of one call; and the assembly that takes about 0.5 s.
_CALL_OVERHEAD, _MIN_ASSEMBLY_WORK = 10_000, 2e7


class DiagonalAssembler:
    """Assembles `function`, whose integrals over cells are those of `operator`."""

    def __init__(
        self, function: SystemFunction, operator: Operator, is_constrained: bool, is_repeated: bool
    ) -> None:
        self._function, self._operator = function, operator
        self._is_constrained, self._is_repeated = is_constrained, is_repeated
        self._splicing = SplicingAssembler()

    def assemble_system(
        self, embedding: Embedding, basis: Basis, modify_basis: Callable | None = None
    ) -> System | None:
        """The system on ``embedding.space``, which `basis` spans; None if the blocks differ.

        The function gets the result of any `modify_basis`.
        """

        def assemble_blocks(space: Space, basis: Basis) -> System | None:
            diagonal = build_diagonal_basis(space, basis, self._is_repeated)
            system = self._call_function(modify_basis(diagonal) if modify_basis else diagonal)
            return system if system and len(system.x) == basis.N else None

        space, splicing = embedding.space, SplicingAssembler() if modify_basis else self._splicing
        system = splicing.assemble_system(embedding, basis, assemble_blocks)
        if system is None:
            return None
        labels = self._operator.regions.labels[embedding.refinement.parents]
        cells = self._operator.build_cell_matrices(space, basis.quadrature, labels)
        blocks, constraints = assemble_diagonal_blocks(space, cells), system.constraints
        boundary_terms = _extract_boundary_terms(space, system, blocks)
        if boundary_terms is None:
            return None
        A, b = assemble_operator(space, cells, embedding.near_refined), system.b
        if system.x.any():  # the function has condensed the diagonal blocks only
            b = b - constraints.reduce_vector(A @ system.x - blocks @ system.x)
        return replace(system, A=A.extract_submatrix(constraints.free_dofs) + boundary_terms, b=b)

    def _call_function(self, basis: Basis) -> System | None:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                result = self._function(basis)
            if isinstance(result, System):
                return result
            if not self._is_constrained:  # or each diagonal row would be read as an enforced one
                result = *result[:2], np.zeros(basis.N), np.arange(basis.N)
            return System.from_arguments(*result)
        except MemoryError:
            raise
        except Exception as error:  # the call with the whole basis repeats any true fault
            logger.debug("system(basis) needs more than the diagonal blocks: %r", error)
            return None


def build_diagonal_assembler(
    function: SystemFunction, problem: Problem
) -> DiagonalAssembler | None:
    """None if it would save little, or if it does not reproduce the system that was solved.

    That check fails for a function that uses the matrix, as in ``M @ f`` or ``basis.project``.
    """
    space, system, basis = problem.space, problem.system, problem.basis
    shapes = get_lagrange_shapes(space.mesh.refdom, space.shapes.degree + space.degree_increment)
    cell_dofs = len(shapes) * space.component_count
    work = cell_dofs**2 * (basis.nelems * len(shapes) + _CALL_OVERHEAD)
    is_usable = {False: not space.components, True: cell_dofs >= _MANY_CELL_DOFS}
    layouts = [is_repeated for is_repeated in (False, True) if is_usable[is_repeated]]
    if not layouts or work < _MIN_ASSEMBLY_WORK or space.geometry.is_embedded:
        return None
    scale = system.constraints.expand_vector(compute_entry_scale(system.A))
    try:
        options = FitOptions(lumped=False, low_degree_only=cell_dofs < _MANY_CELL_DOFS)
        operator = fit_operator(problem, scale, options)[0]
    except EstimationError:
        return None
    for is_repeated in layouts:
        assembler = DiagonalAssembler(function, operator, system.dirichlet_mask.any(), is_repeated)
        other = assembler.assemble_system(
            Embedding(space, Refinement.identity(space.mesh), space), basis
        )
        if other and not system.find_difference(other, _MATCH_RTOL):
            logger.info(
                "system(basis) assembles diagonal blocks; the identified operator, the rest"
            )
            return assembler
    return None


def build_diagonal_basis(space: Space, basis: Basis, is_repeated: bool) -> LazyBasis:
    """A copy of `basis` with one shape function for each component, which holds those of all nodes.

    Each node's function is integrated as if on a cell of its own.

    Parameters
    ----------
    is_repeated
        If false, the nodes are an axis before those of the cells and the points, so a coefficient
        is evaluated once. If true, a cell's points are repeated for each node. Vectors need that,
        since scikit-fem's helpers recognise them by their number of axes.
    """
    (X, W), (node_count, cell_count) = basis.quadrature, space.cells.shape
    inverse = space.geometry.compute_metric(X)[0].swapaxes(2, 3)
    values, gradients = space.shapes.evaluate_values(X), space.shapes.evaluate_gradients(X)
    dofs, element = (
        get_cell_dofs(space, space.cells),
        copy.copy(getattr(basis.elem, "elem", basis.elem)),
    )
    if is_repeated:
        X, W = np.tile(X, node_count), np.tile(W, node_count) / node_count
        inverse = inverse if space.geometry.affine else np.tile(inverse, node_count)
        values, gradients = values.ravel(), gradients.reshape(len(X), -1)
        dofs = dofs.swapaxes(1, 2)
    if space.components:
        element = skfem.ElementVector(element, space.components)
    gradients = map_gradients(inverse, gradients[..., None, :])
    fields = (DiscreteField(np.broadcast_to(values[..., None, :], gradients.shape[1:]), gradients),)
    getattr(element, "elem", element).gbasis = lambda *_: fields
    options = {"quadrature": (X, W), "dofs": basis.dofs, "disable_doflocs": True}
    out = LazyBasis(basis.mesh, basis.elem, basis.mapping, **options)
    out.Nbfun, out.nelems, out.doflocs = len(dofs), node_count * cell_count, basis.doflocs
    out.basis = [element.gbasis(None, None, index) for index in range(out.Nbfun)]
    out.element_dofs = dofs.reshape(out.Nbfun, -1)
    out.dx = _NodalWeights(basis.dx, node_count, is_repeated)
    return out


@dataclass(frozen=True, eq=False)
class _NodalWeights:
    """The `dx`, (cells, q), of a basis from `build_diagonal_basis`."""

    dx: np.ndarray
    node_count: int
    is_repeated: bool

    __array_ufunc__ = None  # so that an array on the left defers to `__rmul__`
    shape = ()  # unlike any integrand's, so that scikit-fem multiplies and then sums

    def __rmul__(self, integrand: np.ndarray) -> np.ndarray:
        """The integral for each node of each cell, as a column for scikit-fem to sum."""
        (cell_count, point_count), count = self.dx.shape, self.node_count
        if self.is_repeated:
            values = np.broadcast_to(integrand, (cell_count, count * point_count))
            integrals = np.einsum("cnq,cq->cn", values.reshape(cell_count, count, -1), self.dx)
        else:  # a form that takes the nodes for components fails here
            integrals = np.einsum("ncq,cq->nc", integrand.reshape(count, *self.dx.shape), self.dx)
        return integrals.reshape(-1, 1)


def _extract_boundary_terms(
    space: Space, system: System, blocks: sp.csr_matrix
) -> sp.csr_matrix | None:
    """What `system.A` holds beside the `blocks`; None unless all of that is on the boundary."""
    blocks = system.constraints.reduce_matrix(blocks, system.constraints)
    terms, sizes = (system.A - blocks).tocsr(), abs(blocks.diagonal())
    has_term = abs(terms) @ np.ones(len(sizes)) > _MATCH_RTOL * sizes
    is_boundary = np.repeat(space.on_boundary, space.component_count)
    if np.any(has_term & ~system.constraints.reduce_vector(is_boundary)):
        return None
    terms = sp.diags(1.0 * has_term) @ terms
    # A coefficient that differs only in cells with no inner node leaves blocks and nothing else.
    entries = terms.tocoo()
    nodes = system.constraints.free_dofs // space.component_count
    is_coupled = np.zeros(space.size, bool)
    is_coupled[nodes[entries.row[nodes[entries.row] != nodes[entries.col]]]] = True
    return terms if is_coupled[nodes[has_term]].all() else None
