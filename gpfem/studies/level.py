"""One mesh of a study: its estimated errors and, where the solution is known, its true ones."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import EstimationError
from ..estimators.base import ErrorEstimate
from ..fem.field import count_dofs, evaluate_interleaved
from ..fem.types import Form, PointFunction
from ..gp.pickling import PickledByValue
from ..linalg.chunks import split_into_chunks
from ..meshes.shapes import get_quadrature_rule
from ..posterior.posterior import FrozenDistribution, Posterior, get_estimate, get_random_field
from ..posterior.summary import Quantity, check_quantity
from .common import Z95, compute_solution_norm
from .problem import Discretization, RefinableProblem

EIGENVALUE = "eigenvalue"  # its name among the functionals of an eigenproblem


@dataclass(frozen=True, eq=False)
class StudyLevel(PickledByValue):
    """The results on one mesh. A *quantity* is "L2", "energy" or the name of a functional.

    Attributes
    ----------
    dofs, h, volume
        The unknowns, the mean cell size (volume / cells)^(1/dim), and the size of the domain.
    seconds
        To assemble, solve and estimate.
    posterior
        Of the solution on this mesh.
    functionals
        The distribution of each functional and other quantity.
    values
        Each quantity on the finite-element solution.
    errors
        Each quantity's estimated error; for a functional, half the width of its 95% interval.
    true_errors
        The same, measured against `exact`.
    coverage
        The fraction of the domain where `exact` lies in the 95% band.
    """

    dofs: int
    h: float
    volume: float
    seconds: float
    posterior: Posterior = field(repr=False)
    functionals: Mapping[str, FrozenDistribution] = field(repr=False)
    values: Mapping[str, float]
    errors: Mapping[str, float]
    true_errors: Mapping[str, float]
    coverage: float | None


@dataclass(frozen=True, eq=False)
class LevelTask(PickledByValue):
    """Computes the `StudyLevel` of a mesh, in this process or another."""

    problem: RefinableProblem
    functionals: Mapping[str, Form]
    quantities: Mapping[str, Callable[[Posterior], Quantity]]
    exact: Mapping[str, Any]

    def __call__(self, level: Discretization) -> StudyLevel:
        start, mesh = time.perf_counter(), level.mesh
        basis = self.problem.build_basis(mesh)
        result = self.problem.solve_level(basis, level)
        posterior = result.posterior
        estimate, errors = get_estimate(posterior), {"L2": float(posterior.error("L2"))}
        with suppress(EstimationError):  # a mixed problem has no energy norm
            errors["energy"] = float(posterior.error("energy"))
        values = {
            norm: compute_solution_norm(self.problem.function, posterior, norm) for norm in errors
        }
        functionals = {name: posterior.functional(form) for name, form in self.functionals.items()}
        functionals |= {name: function(posterior) for name, function in self.quantities.items()}
        if result.eigenvalue_rank is not None:
            functionals[EIGENVALUE] = result.eigenvalue
        for name, quantity in functionals.items():
            check_quantity(name, quantity)
            values[name], errors[name] = float(quantity.mean()), float(Z95 * quantity.std())
        seconds = time.perf_counter() - start

        true = {
            name: abs(self.exact[name] - values[name]) for name in functionals.keys() & self.exact
        }
        coverage = None
        if "solution" in self.exact:
            true["L2"], coverage = _compute_true_error(posterior, self.exact["solution"])
            if (
                energy := _compute_true_energy_error(estimate, self.exact["solution"][0])
            ) is not None:
                true["energy"] = energy
        volume = float(estimate.field.trial.volumes.sum())
        h = (volume / mesh.nelements) ** (1 / mesh.dim())
        return StudyLevel(
            count_dofs(basis),
            h,
            volume,
            seconds,
            posterior,
            functionals,
            values,
            errors,
            true,
            coverage,
        )


def _compute_true_error(posterior: Posterior, functions: tuple) -> tuple[float, float]:
    """The true L2 error and the coverage, by quadrature on V⁺, which follows singularities."""
    fields = posterior.split()
    if len(fields) != len(functions):
        raise ValueError(f"exact= needs a function for each of the {len(fields)} fields.")
    square = outside = total = 0.0
    for part, function in zip(fields, functions, strict=True):
        random_field = get_random_field(part)
        space, lifted = random_field.field.space, random_field.field.lift_rows
        X, W = get_quadrature_rule(space.mesh.refdom, 2 * space.shapes.degree + 2)
        all_cells = np.arange(space.mesh.nelements)
        for block in split_into_chunks(
            len(all_cells), len(W) * len(space.shapes) * space.component_count
        ):
            cells, geometry = all_cells[block], space.geometry[block]
            dx = (W[:, None] * geometry.compute_metric(X)[1]).ravel()
            rows = lifted(
                space.build_evaluation_matrix(np.tile(cells, len(W)), X.repeat(len(cells), axis=1))
            )
            expected = evaluate_interleaved(
                function,
                geometry.map_points(X).reshape(space.mesh.gdim(), -1),
                space.component_count,
            )
            if not np.isfinite(expected).all():
                raise ValueError("exact= gave NaN or infinity inside a cell. Check its formula.")
            error = abs(expected - random_field.distribution.compute_mean(rows))
            dx = dx.repeat(space.component_count)
            square += dx @ error**2
            # Some rules have negative weights, which cannot measure a fraction.
            outside += abs(dx) @ (
                error**2 > Z95**2 * random_field.distribution.compute_variance(rows)
            )
            total += abs(dx).sum()
    return float(np.sqrt(abs(square))), float(1 - outside / total)


def _compute_true_energy_error(estimate: ErrorEstimate, exact: PointFunction) -> float | None:
    """With `exact` interpolated in V⁺, since its gradient is not given; None if V⁺ is not nodal."""
    operator = estimate.operator
    if operator is None or (values := operator.interpolate_function(exact)) is None:
        return None
    error = (values - estimate.prolonged_solution)[:, None]
    return float(np.sqrt(operator.compute_energies(error, error[:, :0]).sum()))
