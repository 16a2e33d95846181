"""The user's ``simulate(basis, **steps)``: one call of it, and the checks of what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import EstimationError
from ...fem.types import Basis
from ...gp.pickling import PickledByValue
from .time_loop import LoopCounts, count_loop_iterations

BASIS_REMEDY = (
    "Inside simulate, build everything from its basis: matrices, initial data and "
    "basis.get_dofs(). Carry other arrays over with gpfem.transfer_field."
)

type Solutions = tuple[np.ndarray, ...]  # for each basis, (N, columns)
type Divisors = tuple[int, ...]  # of each step


class Run(NamedTuple):
    """What one call returned, and how often its loops iterated."""

    solutions: Solutions
    loop_counts: LoopCounts


@dataclass(frozen=True, eq=False)
class SimulationFunction(PickledByValue):
    """See `gpfem.run_simulation`.

    Attributes
    ----------
    is_tuple
        Whether `function` takes and returns tuples.
    column_shapes
        For each basis, the shape of the first result without its first axis: () or (columns,).
    """

    function: Callable
    steps: Mapping[str, float]
    warm_start: str | None
    is_tuple: bool
    column_shapes: tuple[tuple[int, ...], ...] = ()

    def call_function(
        self, bases: tuple[Basis, ...], divisors: Divisors, guess: Solutions | None = None
    ) -> object:
        """The unchecked result. An exception gets a note of the arguments."""
        keywords: dict[str, object] = dict(self.divide_steps(divisors))
        if self.warm_start:
            keywords[self.warm_start] = guess and self._format_solutions(guess)
        try:
            return self.function(bases if self.is_tuple else bases[0], **keywords)
        except Exception as error:
            error.add_note(f"gpfem called simulate with {self.describe_call(bases, divisors)}.")
            raise

    def run_checked(
        self, bases: tuple[Basis, ...], divisors: Divisors, guess: Solutions | None
    ) -> Run:
        """Call the function, and check the result against the first one's shape."""
        counts: LoopCounts = {}
        # An unstable run overflows; it is detected by its result.
        with (
            np.errstate(all="ignore"),
            count_loop_iterations(counts),
        ):
            result = self.call_function(bases, divisors, guess)
        arrays = self.check_result(result, bases, divisors)
        for array, expected in zip(arrays, self.column_shapes, strict=True):
            if array.shape[1:] != expected:
                raise EstimationError(
                    f"simulate returned shape {array.shape} with "
                    f"{self.describe_call(bases, divisors)}, but first {(len(array), *expected)}. "
                    "Return one column for each output time, at times that do not depend on steps=."
                )
        return Run(copy_as_columns(arrays), counts)

    def check_result(
        self, result: object, bases: tuple[Basis, ...], divisors: Divisors
    ) -> list[np.ndarray]:
        """The arrays of a `result`, if each has a row for each DOF of its basis."""
        members = result if self.is_tuple else (result,)
        if not isinstance(members, tuple | list) or len(members) != len(bases):
            raise EstimationError(
                f"simulate returned a {type(result).__name__} of the wrong shape. Return a tuple "
                f"of {len(bases)} arrays, one for each basis."
            )
        for member, basis in zip(members, bases, strict=True):
            is_numeric = isinstance(member, np.ndarray) and member.dtype.kind in "iufc"
            if is_numeric and member.ndim in (1, 2) and len(member) == basis.N and member.size:
                continue
            found = f"shape {member.shape}" if is_numeric else f"a {type(member).__name__}"
            cause = f"simulate ignores its basis. {BASIS_REMEDY} " if self.column_shapes else ""
            raise EstimationError(
                f"{cause}With {self.describe_call(bases, divisors)}, simulate returned {found}. "
                f"Return an array of shape ({basis.N},), or ({basis.N}, n) for n output times."
            )
        return [np.asarray(member) for member in members]

    def describe_call(self, bases: tuple[Basis, ...], divisors: Divisors) -> str:
        """The arguments, for a message."""
        spaces = (f"a basis of {type(b.elem).__name__} on {b.nelems:,} cells" for b in bases)
        steps = (f"{name}={value:g}" for name, value in self.divide_steps(divisors).items())
        return ", ".join([*spaces, *steps])

    def divide_steps(self, divisors: Divisors) -> dict[str, float]:
        """The keywords for the steps."""
        pairs = zip(self.steps.items(), divisors, strict=True)
        return {name: step / divisor if divisor > 1 else step for (name, step), divisor in pairs}

    def _format_solutions(self, solutions: Solutions) -> object:
        """Copies, in the form that the function returns."""
        pairs = zip(solutions, self.column_shapes, strict=True)
        arrays = tuple(u.reshape(len(u), *shape).copy() for u, shape in pairs)
        return arrays if self.is_tuple else arrays[0]


def copy_as_columns(arrays: list[np.ndarray]) -> Solutions:
    """Floating-point copies, (N, columns); the function may reuse its own arrays."""
    return tuple(np.array(a.reshape(len(a), -1), np.result_type(a, float)) for a in arrays)
