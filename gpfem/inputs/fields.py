"""The solution and the inputs as fields over one long vector of coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

import numpy as np
import scipy.sparse as sp
import skfem

from ..fem.field import DerivedField, Field, assemble_weights
from ..fem.regions import get_region_cells, get_region_facets
from .kinds import Coefficient, Dirichlet, Distributed, Flux, Source

_OUTSIDE_ATOL = 1e-6  # the weight on nodes outside a region, up to which a point is on its edge


@dataclass(frozen=True, eq=False)
class RegionField(Field):
    """A field that is zero away from its region. `outside` marks the nodes there with ones."""

    outside: np.ndarray = field(kw_only=True)

    def _build_rows_at(self, cells: np.ndarray, X: np.ndarray) -> sp.csr_matrix:
        rows = self.space.build_evaluation_matrix(cells, X)
        return sp.diags(1.0 * (abs(rows) @ self.outside < _OUTSIDE_ATOL)) @ rows @ self.lift

    def derive_field(self, function: Callable) -> DerivedField:
        if self.outside.any():
            raise ValueError("Only an input on the whole domain has derived fields. Use sample().")
        return Field(**{f.name: getattr(self, f.name) for f in fields(Field)}).derive_field(
            function
        )


def lift_field(field: Field, lift: sp.csr_matrix) -> Field:
    """The `field` whose coefficients are ``lift @ coefficients``."""
    return replace(
        field,
        restriction=field.restriction @ lift,
        weights=lambda assemble: lift.T @ field.weights(assemble),
        lift=lift if field.lift is None else field.lift @ lift,
        parts=tuple(lift_field(part, lift) for part in field.parts),
    )


def build_input_field(field: Field, input: Distributed | Coefficient, lift: sp.csr_matrix) -> Field:
    """An input whose values at the nodes of V⁺ are ``lift @ coefficients``.

    Forms are assembled on its own subdomain or boundary.
    """
    space, basis, count = field.space.scalar, field.basis, field.space.component_count

    def assemble_on_region(assemble: Callable) -> np.ndarray:
        region = space.build_basis(at_least=basis.quadrature)
        if isinstance(input, Flux | Dirichlet):
            region = region.boundary(space.mesh.t2f[get_region_facets(space, input.on)])
        elif isinstance(input, Source) and input.on is not None:
            cells = get_region_cells(space, input.on)
            region = skfem.Basis(
                region.mesh, region.elem, quadrature=region.quadrature, elements=cells
            )
        return lift.T @ assemble_weights(region, assemble)

    restriction = field.restriction[::count, : count * space.size : count]
    return RegionField(
        basis=basis.with_element(basis.elem.elem) if field.space.components else basis,
        trial=field.trial.scalar,
        space=space,
        refinement=field.refinement,
        restriction=restriction @ lift,
        weights=assemble_on_region,
        lift=lift,
        outside=1.0 * (lift.getnnz(axis=1) == 0),
    )
