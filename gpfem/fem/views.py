"""Named fields over one vector of coefficients, and the paths that lead to their parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import scipy.sparse as sp

from .field import Field

SOLUTION = "u"  # the solution's name in a dict of functionals


@dataclass(frozen=True)
class View:
    """A field by its `name`, optionally one of its `parts`, and optionally a `function` of that."""

    name: str = SOLUTION
    part: int | None = None
    function: Callable | None = None


@dataclass(frozen=True, eq=False)
class FieldSet:
    """The solution and its uncertain inputs.

    Attributes
    ----------
    fields
        The solution, and each input that is a function on the mesh.
    parameters
        For each input that consists of numbers, their rows.
    scalars, logarithms
        The inputs that are one number, and those whose rows give their logarithm.
    """

    fields: Mapping[str, Field]
    parameters: Mapping[str, sp.csr_matrix] = field(default_factory=dict)
    scalars: frozenset[str] = frozenset()
    logarithms: frozenset[str] = frozenset()

    @property
    def solution(self) -> Field:
        return self.fields[SOLUTION]

    @property
    def names(self) -> list[str]:
        return [*self.fields, *self.parameters]

    def get_field(self, view: View) -> Field:
        """The field that `view` selects."""
        field = self.fields[view.name]
        field = field if view.part is None else field.parts[view.part]
        return field if view.function is None else field.derive_field(view.function)
