"""The identified standard problem, which can be assembled on any refinement of its mesh."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from ...errors import EstimationError
from ...fem.constraints import ConstraintMap, Ties
from ...fem.field import get_member_bases
from ...fem.system import System, as_matrix
from ...fem.tabulation import find_common_shapes
from ...fem.types import Basis
from ...meshes.refine import Refinement
from ..base import USE_FUNCTIONAL, UnconstrainedSystem
from ..identified import UnrecognisedError
from ..identified.operator import label_groups
from .boundary import Boundary
from .dirichlet import DirichletConditions
from .fields import H1, H2, L2, FieldBasis, split_fields
from .loads import FieldLoad, fit_load
from .operators import Equations, fit_standard_operator
from .ties import TieRules

_NOISE_RTOL = 1e-12  # of the terms that a load is the sum of: its rounding error
_MAX_MULTIPLIERS = 12  # integral constraints; more are constraints on single DOFs


class StandardMatrices:
    """Standard operators that share the constraints of one `basis`.

    Parameters
    ----------
    equations
        What is known of each matrix.
    dirichlet_mask, x
        The constrained DOFs and their values, (N,) each.
    is_curved
        Whether the exact domain differs from the mesh.
    refusal
        That of `IdentifiedModel`, if any. It stands for the operators that that model knows.

    Raises
    ------
    UnrecognisedError
        If a matrix is not a standard one, or the constraints do not follow the boundary.
    """

    def __init__(
        self,
        basis: Basis,
        equations: Sequence[Equations],
        dirichlet_mask: np.ndarray,
        x: np.ndarray,
        is_curved: bool,
        refusal: UnrecognisedError | None = None,
    ) -> None:
        mesh = get_member_bases(basis)[0].mesh
        if mesh.gdim() > mesh.dim():
            raise UnrecognisedError(
                "the mesh is a curve or a surface in a space of higher dimension"
            )
        find_common_shapes(basis)  # refuses a basis that cannot be rebuilt on another mesh
        self.regions, fields = label_groups(mesh.subdomains, mesh.nelements), split_fields(basis)
        can_revolve = mesh.dim() == 2 and all(field.kind in (H1, L2) for field in fields)
        axes = [None, *(a for a in range(2 * can_revolve) if fields[0].points[a].min() > 0)]
        refusals = []
        for axis in axes:
            try:
                fields = [FieldBasis(field.basis, field.indices, axis) for field in fields]
                self.operators = [fit_standard_operator(fields, self.regions, e) for e in equations]
                break
            except UnrecognisedError as error:
                refusals.append(error)
        else:
            raise refusal or refusals[0]
        self._axis, terms = axis, self.operators[0].coefficients
        is_known = self._axis is None or not fields[0].shape
        if refusal and is_known and any(t.test_derivative != "value" for t in terms):
            raise refusal
        # Poisson's ratio has no effect on a supported polygon, but has on the curved plate.
        is_plate = any(field.kind == H2 for field in fields)
        if is_curved and is_plate and not all(operator.is_unique for operator in self.operators):
            raise UnrecognisedError("A does not determine the operator on the curved domain")
        self.boundary = Boundary.from_mesh(mesh)
        self.conditions = [
            DirichletConditions(f, self.boundary, dirichlet_mask[f.indices], x[f.indices])
            for f in fields
        ]

    def split_fields(self, basis: Basis) -> list[FieldBasis]:
        """The fields of a `basis` like the user's, in the coordinates of these operators."""
        return split_fields(basis, self._axis)

    def assemble_matrices(
        self, fields: list[FieldBasis], refinement: Refinement
    ) -> tuple[list[sp.csr_matrix], np.ndarray, np.ndarray]:
        """Each matrix between all DOFs, the mask of the constrained DOFs, and their values."""
        matrices = [each.assemble_matrix(fields, refinement.parents) for each in self.operators]
        pairs = zip(self.conditions, fields, strict=True)
        masks, values = zip(*(c.find_constraints(f, refinement) for c, f in pairs), strict=True)
        return matrices, _join_fields(fields, masks), _join_fields(fields, values)


class StandardProblem:
    """The standard problem behind a `system`, which may have multipliers.

    With `ties`, the `system` is scikit-fem's reduction, whose slaves count as constrained. The
    problem is then the Galerkin one, with no load on the tied facets.

    Attributes
    ----------
    misfit
        What the fitted loads leave of the right-hand side, (n,).
    nodal_change
        What interpolating the sources at the nodes, as ``M @ f`` does, would add to it.
    """

    def __init__(
        self,
        basis: Basis,
        system: System,
        is_curved: bool,
        ties: Ties | None = None,
        refusal: UnrecognisedError | None = None,
    ) -> None:
        constraints, x = system.constraints, system.x
        rows, count = constraints.free_dofs, len(constraints.free_dofs)
        if constraints.multiplier_count > _MAX_MULTIPLIERS:
            raise UnrecognisedError(f"it has more than {_MAX_MULTIPLIERS} multiplier rows")
        columns, mask = sp.eye(len(x), format="csc")[:, rows].tocsr(), system.dirichlet_mask
        if ties:
            columns = columns + ties.weights @ columns
            mask = columns.getnnz(axis=1) == 0
        equations = Equations(system.A[:count, :count], rows, columns)
        self._matrices = matrices = StandardMatrices(
            basis, [equations], mask, x, is_curved, refusal
        )
        fields, identity = matrices.split_fields(basis), Refinement.identity(matrices.boundary.mesh)

        def fit_loads(values: np.ndarray, noise: np.ndarray) -> list[FieldLoad]:
            known = ConstraintMap(len(x), rows)
            values, noise = known.expand_vector(values), known.expand_vector(noise, np.inf)
            return [
                fit_load(f, matrices.boundary, matrices.regions, c.is_fixed, values[i], noise[i])
                for f, c in zip(fields, matrices.conditions, strict=True)
                for i in [f.indices]
            ]

        A = matrices.operators[0].assemble_matrix(fields, identity.parents)[rows]
        load = system.b[:count] + A @ x
        self._loads = fit_loads(
            load, _NOISE_RTOL * (abs(A) @ np.full(len(x), abs(x).max()) + abs(load))
        )
        self.misfit = np.zeros(len(system.b), load.dtype)
        self.misfit[:count] = load - _assemble_loads(self._loads, fields, identity)[rows]
        pairs = zip(self._loads, fields, strict=True)
        changes = _join_fields(fields, [load.compute_nodal_change(field) for load, field in pairs])
        self.nodal_change = constraints.reduce_vector(changes)

        self._borders = []
        for border in system.A[:count, count:].T.toarray(), system.A[count:, :count].toarray():
            self._borders.append([fit_loads(v, _NOISE_RTOL * abs(v)) for v in border])
            for loads, values in zip(self._borders[-1], border, strict=True):
                misfit = _assemble_loads(loads, fields, identity)[rows] - values
                if abs(misfit).max() > _NOISE_RTOL**0.5 * abs(values).max():
                    raise UnrecognisedError("a multiplier's row is not a polynomial's integral")
        lifts = [_assemble_loads(loads, fields, identity) @ x for loads in self._borders[1]]
        self._corner, self._targets = system.A[count:, count:], system.b[count:] + lifts

        self._rules = ties and self._find_tie_rules(fields, ties, mask)

    def assemble_system(self, basis: Basis, refinement: Refinement) -> System:
        """With a `basis` on the mesh of a `refinement` of the user's, or on a curved copy."""
        fields = self._matrices.split_fields(basis)
        (A,), mask, x = self._matrices.assemble_matrices(fields, refinement)
        b = _assemble_loads(self._loads, fields, refinement)
        if self._rules:
            parts = [r.find_ties(f, refinement) for r, f in zip(self._rules, fields, strict=True)]
            order = np.argsort(np.hstack([field.indices for field in fields]))
            weights = sp.block_diag([part.weights for part in parts], "csr")[order][:, order]
            ties = Ties(weights, _join_fields(fields, [part.offsets for part in parts]))
            A, b = ties.build_galerkin_equations(A, b, mask)
        if count := len(self._targets):
            columns, rows = (
                sp.csr_matrix([_assemble_loads(loads, fields, refinement) for loads in border])
                for border in self._borders
            )
            A, b = (
                sp.bmat([[A, columns.T], [rows, self._corner]], "csr"),
                np.append(b, self._targets),
            )
            mask, x = np.pad(mask, (0, count)), np.pad(x, (0, count))
        return System.from_dirichlet_data(as_matrix(A), b, mask, x).split_multipliers(
            len(x) - count
        )

    def assemble_unconstrained(self, basis: Basis, refinement: Refinement) -> UnconstrainedSystem:
        """The same at all DOFs, with the rows of the constrained ones."""
        if self._rules or len(self._targets):
            raise EstimationError(f"Ties and multipliers share the reaction. {USE_FUNCTIONAL}")
        fields = self._matrices.split_fields(basis)
        (A,), _, _ = self._matrices.assemble_matrices(fields, refinement)
        return UnconstrainedSystem(A, _assemble_loads(self._loads, fields, refinement), [])

    def _find_tie_rules(
        self, fields: list[FieldBasis], ties: Ties, mask: np.ndarray
    ) -> list[TieRules]:
        rules, matrices, entry_count = [], self._matrices, 0
        for field, conditions, load in zip(fields, matrices.conditions, self._loads, strict=True):
            i = field.indices
            own = Ties(ties.weights[i][:, i], ties.offsets[i])
            rules.append(TieRules(field, matrices.boundary, own, mask[i], conditions.is_fixed))
            entry_count += own.weights.nnz
            if np.any(rules[-1].tied_facets & load.find_loaded_facets()):
                raise UnrecognisedError("it has a load on tied facets, of which mpc drops a part")
        if entry_count < ties.weights.nnz:
            raise UnrecognisedError("its multipoint constraints tie different fields")
        return rules


def _assemble_loads(
    loads: list[FieldLoad], fields: list[FieldBasis], refinement: Refinement
) -> np.ndarray:
    pairs = zip(loads, fields, strict=True)
    return _join_fields(fields, [load.assemble_vector(field, refinement) for load, field in pairs])


def _join_fields(fields: list[FieldBasis], values: Sequence[np.ndarray]) -> np.ndarray:
    """Each field's `values` on its own DOFs, as one array on all DOFs."""
    return np.hstack(values)[np.argsort(np.hstack([field.indices for field in fields]))]
