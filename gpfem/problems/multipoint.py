"""Recover the constraints, and the equations that it dropped, from `skfem.utils.mpc`.

That function keeps the equations of the masters and drops those of the slaves, so its solution is
the Galerkin one only if no force passes between them. The exact problem is the Galerkin one.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType

import numpy as np
import scipy.sparse as sp
from skfem.utils import mpc

from ..errors import EstimationError
from ..fem.constraints import ConstraintMap, Ties
from ..fem.system import System, as_matrix
from ..fem.types import Basis, SystemFunction
from ..monitoring import monitor_events


def convert_reduced_system(
    reduced: System, dofs: np.ndarray, expand: Callable[[np.ndarray], np.ndarray]
) -> tuple[System, Ties]:
    """From the `reduced` system of `mpc` and its ``I = (dofs, expand)``, to one on all DOFs.

    The slaves count as constrained DOFs, and hold the values that they have if all unknowns are 0.
    """
    count = len(reduced.x)
    base = expand(np.zeros(count))
    if not np.array_equal(np.sort(dofs), np.arange(len(base))) or base[:count].any():
        raise EstimationError(_NOT_MPC)

    # A large probe keeps the offsets from rounding the weights.
    weights = (1 + abs(base).max()) * np.random.default_rng(0).uniform(1, 2, count)

    def compute_slave_changes(selected: slice) -> np.ndarray:
        probe = np.zeros(count)
        probe[selected] = weights[selected]
        return expand(probe)[count:] - base[count:]

    def count_changes_up_to(last: int) -> int:
        return int(np.count_nonzero(compute_slave_changes(np.s_[: last + 1])))

    # The masters come last.
    first = bisect_left(range(count), 1, key=count_changes_up_to)
    rows = [
        sp.csr_matrix(compute_slave_changes(np.s_[i : i + 1]) / weights[i])
        for i in range(first, count)
    ]
    T = sp.vstack(rows).T if rows else sp.csr_matrix((len(base) - count, 0))
    ties = Ties.from_rows(len(dofs), dofs[count:], dofs[first:count], T, base[count:])
    x = expand(reduced.x)[np.argsort(dofs)]
    constraints = ConstraintMap(len(dofs), dofs[reduced.constraints.free_dofs])
    return replace(reduced, x=x, constraints=constraints), ties


_NOT_MPC = (
    "Error bars for I=(indices, function) need the unchanged result of skfem.utils.mpc. For "
    "another reduction, solve inside simulate(basis), and use gpfem.run_simulation."
)


@dataclass(frozen=True, eq=False)
class GalerkinFunction:
    """The user's `function`, which returns ``mpc(A, b, ...)``, with the Galerkin reduction."""

    function: SystemFunction

    def __call__(self, basis: Basis) -> System:
        return self.assemble_with_ties(basis)[0]

    def assemble_with_ties(self, basis: Basis) -> tuple[System, Ties]:
        """The system keeps the slaves as unknowns, with their constraints as equations."""
        arguments = _record_mpc_arguments(self.function, basis)
        A, b, slaves = as_matrix(arguments["A"]), arguments["b"], np.asarray(arguments["S"])
        ties = Ties.from_rows(
            len(b), slaves, np.asarray(arguments["M"]), arguments["T"], arguments["g"]
        )
        enforced = System.from_arguments(A, b)
        mask, x = enforced.dirichlet_mask.copy(), enforced.x + 0 * ties.offsets
        fixed = slaves[~ties.slave_mask[slaves]]  # a slave without masters holds Dirichlet data
        mask[fixed], x[fixed] = True, ties.offsets[fixed]
        return System.from_dirichlet_data(*ties.build_galerkin_equations(A, b, mask), mask, x), ties


def _record_mpc_arguments(function: SystemFunction, basis: Basis) -> dict:
    """The arguments of the call to `mpc` whose result `function` returns.

    That result lacks the slaves' equations, and nothing in it determines them.
    """
    calls = []

    def record_call(code: CodeType, offset: int, result: tuple) -> None:
        arguments = sys._getframe(2).f_locals
        calls.append((result, {name: arguments[name] for name in "AbSMTg"}))

    event = sys.monitoring.events.PY_RETURN
    with monitor_events({event: record_call}, {event: [mpc.__code__]}):
        returned = function(basis)
    for result, arguments in calls:
        if all(a is b for a, b in zip(result, returned, strict=False)):
            return arguments
    raise EstimationError(_NOT_MPC)
