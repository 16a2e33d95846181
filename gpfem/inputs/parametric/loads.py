"""Add the values of uncertain loads and boundary data to a system on any basis."""

from collections.abc import Callable, Mapping

import numpy as np
import skfem

from ...fem.field import assemble_weights, get_member_bases
from ...fem.system import System
from ...fem.types import Basis
from ..kinds import Amplitudes, Coefficient, Dirichlet, Distributed, Flux, Input, Parameter
from ..system import SystemExtension, get_component
from .expansions import Values


def add_input_data(
    system: System, basis: Basis, inputs: Mapping[str, Input], values: Values
) -> System:
    """`system`, on `basis`, with those of the `inputs` that are loads or boundary values."""
    if all(isinstance(input, Parameter | Coefficient) for input in inputs.values()):
        return system
    load = system.constraints.expand_vector(system.b)
    x, mask = system.x.copy(), system.dirichlet_mask.copy()
    for name, input in inputs.items():
        value = values[name]
        if isinstance(input, Amplitudes) and not callable(value):
            load += np.transpose([assemble_weights(basis, form) for form in input.loads]) @ value
        elif isinstance(input, Distributed) and callable(value):
            member, offset, component = _select_component(name, input, basis)
            if isinstance(input, Dirichlet):
                dofs = _find_nodal_dofs(name, member, input, component)
                dofs = dofs[~mask[offset + dofs]]
                x[offset + dofs], mask[offset + dofs] = value(member.doflocs[:, dofs]), True
            else:
                load[offset : offset + member.N] += _assemble_load(member, input, component, value)
    return SystemExtension(system, mask).build_system(load, x)


def _select_component(name: str, input: Distributed, basis: Basis) -> tuple[Basis, int, int]:
    """The member basis that the input acts on, its first DOF, and the component within it."""
    members = get_member_bases(basis)
    starts = np.cumsum([0] + [len(_flatten_components(member.basis[0])) for member in members])
    component = get_component(name, input, starts[-1])
    index = np.searchsorted(starts, component, "right") - 1
    return members[index], sum(member.N for member in members[:index]), component - starts[index]


def _flatten_components(fields: tuple) -> list[np.ndarray]:
    return [part for field in fields for part in np.asarray(field).reshape(-1, *field.shape[-2:])]


def _list_names(input: Distributed) -> list[str] | None:
    return None if input.on is None else [input.on] if isinstance(input.on, str) else [*input.on]


def _assemble_load(basis: Basis, input: Distributed, component: int, value: Callable) -> np.ndarray:
    names = _list_names(input)
    if isinstance(input, Flux):
        basis = basis.boundary(names)
    elif names is not None:
        basis = skfem.Basis(basis.mesh, basis.elem, quadrature=basis.quadrature, elements=names)
    density = value(np.asarray(basis.global_coordinates()))
    form = skfem.LinearForm(
        lambda *arguments: density * _flatten_components(arguments[:-1])[component]
    )
    return form.assemble(basis)


def _find_nodal_dofs(name: str, basis: Basis, input: Distributed, component: int) -> np.ndarray:
    """The DOFs of that `component` on the input's boundary, which must be values at points."""
    sizes = np.array(
        [[abs(part).max() for part in _flatten_components(shape)] for shape in basis.basis]
    )
    dofs = np.intersect1d(
        basis.element_dofs[sizes[:, component] > 0], basis.get_dofs(_list_names(input)).all()
    )
    names = {dofname.rstrip("^0123456789") for dofname in basis.elem.dofnames}
    if names != {"u"} or not len(dofs) or not np.isfinite(basis.doflocs[:, dofs]).all():
        raise ValueError(f"Input {name!r} needs DOFs on its boundary that are values at points.")
    return dofs
