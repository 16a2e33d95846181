"""Recognise a linear time step by its numbers: its load holds M u of an earlier solution u."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import skfem
from skfem.helpers import inner

from ...fem.types import Basis

_SAMPLE_ROWS = 100  # several times the number of fitted terms
_MIN_SPARE_ROWS = 10  # beyond the fitted terms; with fewer, a fit may be exact by chance
_EXACT_RTOL = 1e-11  # a smaller misfit is a rounding error
_INEXACT_RTOL = 1e-7  # a larger misfit of the earlier loads alone is not one


class Step(NamedTuple):
    """A solution and its load, (N,) each. The load is NaN where it is not known."""

    u: np.ndarray
    load: np.ndarray


def is_linear_time_step(basis: Basis, step: Step, earlier: Sequence[Step]) -> bool:
    """Whether the load is exactly a combination of earlier loads and of M u and K u.

    Load cases are not, and a multiple of an earlier load does not count.
    """
    if not earlier or not isinstance(basis, skfem.CellBasis) or len(step.u) != basis.N:
        return False
    if len(basis.basis[0]) > 1 or basis.basis[0][0].grad is None or basis.tind is not None:
        return False
    # Dirichlet data and fluxes enter the rows next to the boundary.
    is_known, dofs = (
        np.isfinite(sum((each.load for each in earlier), step.load)),
        basis.element_dofs,
    )
    is_known[basis.get_dofs().all()] = False
    is_known[dofs[:, ~is_known[dofs].all(axis=0)]] = False
    rows = np.random.default_rng(0).permutation(np.flatnonzero(is_known))[:_SAMPLE_ROWS]
    if len(rows) < 4 * len(earlier) + 1 + _MIN_SPARE_ROWS:
        return False
    cells = np.flatnonzero(np.isin(dofs, rows).any(axis=0))
    patch = skfem.Basis(
        basis.mesh,
        basis.elem,
        basis.mapping,
        elements=cells,
        quadrature=basis.quadrature,
        dofs=basis.dofs,
        disable_doflocs=True,
    )
    mass = skfem.BilinearForm(lambda u, v, _: inner(u, v)).assemble(patch)[rows]
    stiffness = skfem.BilinearForm(lambda u, v, _: inner(u.grad, v.grad)).assemble(patch)[rows]
    lumped = mass @ np.ones(basis.N)
    loads = [lumped, *(each.load[rows] for each in earlier)]
    terms = [
        t for each in earlier for t in (mass @ each.u, stiffness @ each.u, lumped * each.u[rows])
    ]
    load = step.load[rows]
    return (
        _compute_misfit(loads, load) > _INEXACT_RTOL
        and _compute_misfit(loads + terms, load) < _EXACT_RTOL
    )


def _compute_misfit(terms: list[np.ndarray], load: np.ndarray) -> float:
    """The relative residual of the least-squares fit."""
    if not load.any():
        return 0.0
    columns = np.transpose([term / abs(term).max() for term in (*terms, load) if term.any()])
    fit = columns[:, :-1] @ np.linalg.lstsq(columns[:, :-1], columns[:, -1])[0]
    return float(np.linalg.norm(fit - columns[:, -1]) / np.linalg.norm(columns[:, -1]))
