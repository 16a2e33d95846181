"""The identified problem, as a `ProblemModel` that can be assembled on any enriched space."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from enum import IntEnum

import numpy as np
import scipy.sparse as sp

from ...fem.constraints import ConstraintMap
from ...fem.embedding import Embedding
from ...fem.facets import Facets
from ...fem.space import Space
from ...fem.system import System
from ...linalg.matrix_free import MatrixFreeOperator
from ...meshes.shapes import Rule
from ..base import Perturbation, Problem, UnconstrainedSystem
from .boundary import SmoothPieces
from .coefficients import FitOptions, OperatorFit, fit_operator
from .dirichlet import DirichletData, find_interior_constraints
from .entries import compute_entry_scale
from .errors import UnrecognisedError
from .load_rules import LoadRule, convert_lumped_load, has_uniform_cells, identify_load_rules
from .loads import NODAL_UNCERTAINTY, Flux, Source
from .numerical_diffusion import LumpedReading
from .points import PointLoads
from .robin import Robin

# A nodal source has a std of at most this multiple of ê, but at least this fraction of its full
# std. With that fraction, a 95% interval still holds a reading; rarer readings get only that.
_MAX_NODAL_EFFECT, _MIN_READING_SCALE = 1.4, 0.48
_MAX_RARE_EFFECT = (
    100  # over ê; a reading with more is ruled out by a solution that is all but exact
)
_RANDOM_WALK_FACTOR = 1.5  # covers the measured bias of interpolated peaks and waves
# On the perturbations, in the order of `_Row`. For the error of u⁺, a reading is all of that error
# if it applies, and the inferred curvature is otherwise most of it.
_SCALES = 1.0, 1.0, _MIN_READING_SCALE, _MIN_READING_SCALE
_NEXT_LEVEL_SCALES = 0.5, 2.0, _MIN_READING_SCALE, _MIN_READING_SCALE
_LUMPED_MASS_SCALE = 0.8  # on the effect of a lumped mass; the least effectivity that is on target
# The noise in the load, relative to u: from rounding, and as a fraction of the allowed misfit.
_ROUNDING_RTOL, _MISFIT_FRACTION = 1e-13, 1e-4
_MAX_SHARED_ENTRIES = 3e7  # of cell matrices; load cases store this many, for faster products
_MIN_NOISE = 1e-100  # keeps the weights of a zero solution finite
_SIGNIFICANT_LOAD = 100  # times its noise; a smaller load counts as zero
_INTERFACE_RTOL = 1e-6  # of the source; a larger residual at an interface is a load on it


class _Row(IntEnum):
    """The rows of a component's loads: the best estimate, then the changes that may apply."""

    BEST = 0
    NODAL_SOURCE = 1
    CURVATURE = 2
    NODAL_FLUX = 3
    NET_SOURCE = 4


type _Rows = dict[_Row, np.ndarray]  # a change that is zero is left out


class IdentifiedModel:
    """The boundary-value problem whose discretisation is `problem.system`.

    Raises
    ------
    UnrecognisedError
        If no operator of the known family reproduces the matrix, or the load is too rough.
    """

    _perturbation_scales, _max_nodal_effect = _SCALES, _MAX_NODAL_EFFECT

    def __init__(self, problem: Problem, options: FitOptions | None = None) -> None:
        space, system, component_count = (
            problem.space,
            problem.system,
            problem.space.component_count,
        )
        scale = system.constraints.expand_vector(compute_entry_scale(system.A))
        self._cache = {} if system.cache is None else system.cache
        fit: tuple = self._cache.get("fit") or _fit_readings(
            problem, scale, options or FitOptions()
        )
        (self._operator, A, boundary_misfit, tolerance, _), self._lumped_reading = fit
        self._is_shared = system.cache is not None
        if self._is_shared:
            self._cache["fit"] = fit
        coupling = boundary_misfit.data * (
            (boundary_misfit.row - boundary_misfit.col) % component_count > 0
        )
        if np.any(
            abs(coupling) * scale[boundary_misfit.row] * scale[boundary_misfit.col] > tolerance
        ):
            raise UnrecognisedError("A has boundary terms that couple the components")

        # Working from the mean keeps an offset, such as 350 K, out of everything inferred.
        self._offset = problem.u.reshape(-1, component_count).mean(axis=0)
        u = (problem.u.reshape(-1, component_count) - self._offset).ravel()
        self._u = u
        load = A @ u + system.constraints.expand_vector(system.compute_residual(problem.u))
        # What rounding and the misfit can add to the load. It is infinite where that is unknown.
        noise_level = (
            _ROUNDING_RTOL * abs(problem.u).max()
            + _MISFIT_FRACTION * tolerance * abs(u).max()
            + _MIN_NOISE
        )
        noise = np.divide(noise_level, scale**2, out=np.full(len(u), np.inf), where=scale > 0)
        boundary_misfit = boundary_misfit.tocsr()
        inverters = self._cache.setdefault("inverters", {}) if self._is_shared else {}
        self._components = [
            _Component(
                space.scalar,
                self._operator.data_labels,
                u[c],
                load[c],
                noise[c],
                boundary_misfit[c, c] if space.components else boundary_misfit,
                scale[c],
                tolerance,
                problem.basis.quadrature,
                inverters,
            )
            for c in (slice(start, None, component_count) for start in range(component_count))
        ]

    def prepare_next_level(self) -> IdentifiedModel:
        """The same model, with other perturbations. No degree removes the load's ambiguity."""
        other = copy(self)
        other._perturbation_scales, other._max_nodal_effect = _NEXT_LEVEL_SCALES, np.inf
        return other

    def assemble_matrix(self, embedding: Embedding, rule: Rule | None = None) -> MatrixFreeOperator:
        """The operator with its Robin terms on V⁺, before condensation."""
        space, labels = embedding.space, self._operator.regions.labels[embedding.refinement.parents]
        A = self._operator.assemble_matrix(
            space, rule or space.quadrature, labels, embedding.near_refined
        )
        for unit, component in zip(np.eye(space.component_count), self._components, strict=True):
            if component.robin and component.robin.matrix.nnz:
                A = A + sp.kron(
                    component.robin.assemble_on_embedding(embedding.scalar), np.diag(unit), "csr"
                )
        return A

    def assemble_system(self, embedding: Embedding) -> tuple[System, list[Perturbation]]:
        scalar, loads = embedding.scalar, self._assemble_loads(embedding)
        fixed, rows = zip(*(c.assemble_values(scalar) for c in self._components), strict=True)
        is_fixed, values = _interleave_components(fixed), _interleave_rows(rows)
        constraints = ConstraintMap.from_dirichlet_mask(is_fixed)
        A, reduced = self._get_matrices(embedding, constraints.free_dofs)
        offset, zeros = np.tile(self._offset, embedding.space.size), np.zeros(len(is_fixed))
        x = values.pop(_Row.BEST) + is_fixed * offset
        b = constraints.reduce_vector(loads.pop(_Row.BEST) - A @ (x - offset))
        limits = {_Row.NODAL_SOURCE: self._max_nodal_effect, _Row.NET_SOURCE: _MAX_RARE_EFFECT}
        perturbations = []
        for row in sorted({*loads, *values}):
            load, shift = loads.get(row, zeros), zeros
            scale, limit = self._perturbation_scales[row - 1], limits.get(row, np.inf)
            if row in values:
                load, shift = load - A @ values[row], scale * values[row]
            min_scale = _MIN_READING_SCALE * (limit == _MAX_NODAL_EFFECT)
            perturbations.append(
                Perturbation(scale * constraints.reduce_vector(load), shift, limit, min_scale)
            )
        perturbations += [
            Perturbation(constraints.reduce_vector(load), zeros)
            for load in self._assemble_lumping_loads(embedding)
        ]
        return System(reduced, b, x, constraints), perturbations

    def _assemble_loads(self, embedding: Embedding) -> _Rows:
        return _interleave_rows([c.assemble_loads(embedding.scalar) for c in self._components])

    def _get_matrices(self, embedding: Embedding, free: np.ndarray) -> tuple:
        """The operator on all DOFs and on the `free` ones. Loads share those on the user's mesh."""
        key = f"degree {embedding.space.shapes.degree}"
        is_shared = self._is_shared and embedding.space.mesh is embedding.trial.mesh
        if is_shared and key in self._cache:
            return self._cache[key]
        A = self.assemble_matrix(embedding)
        entry_count = A.rows.size * A.rows[..., 0].size if A.cells else 0
        if is_shared and entry_count < _MAX_SHARED_ENTRIES:
            A = MatrixFreeOperator(A.tocsr())
        matrices = A, A.extract_submatrix(free)
        if is_shared:  # an operator keeps its row sums
            matrices = A, MatrixFreeOperator.from_matrix(matrices[1])
            self._cache[key] = matrices
        return matrices

    def assemble_unconstrained(self, embedding: Embedding) -> UnconstrainedSystem:
        A, loads = self.assemble_matrix(embedding), self._assemble_loads(embedding)
        load = loads.pop(_Row.BEST) + A @ np.tile(self._offset, embedding.space.size)
        scaled = [
            scale * loads.get(_Row(row), np.zeros(len(load)))
            for row, scale in enumerate(self._perturbation_scales, 1)
        ]
        return UnconstrainedSystem(A, load, scaled + self._assemble_lumping_loads(embedding))

    def _assemble_lumping_loads(self, embedding: Embedding) -> list[np.ndarray]:
        reading = self._lumped_reading
        return [_LUMPED_MASS_SCALE * reading.assemble_load(embedding, self._u)] if reading else []


def _fit_readings(
    problem: Problem, scale: np.ndarray, options: FitOptions
) -> tuple[OperatorFit, LumpedReading | None]:
    """The likeliest operator, and any reading with a lumped mass that fits the matrix too."""
    fit = fit_operator(problem, scale, options)
    if fit.is_lumped or options.lumped is not None or options.is_mass:
        return fit, None
    reading = LumpedReading.find_in_operator(fit.operator)
    if reading and reading.is_likely:
        with suppress(UnrecognisedError):  # a lumped mass is fitted with constant coefficients only
            return fit_operator(problem, scale, options._replace(lumped=True)), None
    if reading:
        reading.check_linear()
    return fit, reading


def _interleave_components(components: Sequence[np.ndarray]) -> np.ndarray:
    """Each component's values (..., nodes), as (..., DOFs)."""
    first = components[0]
    return np.stack(components, -1).reshape(*first.shape[:-1], -1) if components[1:] else first


def _interleave_rows(components: Sequence[_Rows]) -> _Rows:
    zeros = np.zeros(len(components[0][_Row.BEST]))
    return {
        row: _interleave_components([rows.get(row, zeros) for rows in components])
        for row in _Row
        if row == _Row.BEST or any(row in rows and rows[row].any() for rows in components)
    }


def _read_load_rules(
    space: Space, regions: np.ndarray, load: np.ndarray, noise: np.ndarray, rule: Rule
) -> tuple[set[LoadRule], np.ndarray]:
    """The rules that may have integrated the `load`; and that load, as M f if it is lumped."""
    if regions.any():  # the source may jump at an interface
        sums, squares = (space.sum_at_nodes(regions**power) for power in (1.0, 2.0))
        on_interface = squares * space.valences > sums**2
        return identify_load_rules(space, load, np.where(on_interface, np.inf, noise), rule), load
    if (rules := identify_load_rules(space, load, noise, rule)) != {LoadRule.LUMPED}:
        return rules, load
    return {LoadRule.INTERPOLATED}, convert_lumped_load(space, load, np.isfinite(noise))


class _Component:
    """The constraints and the data of one component; arrays are by node."""

    def __init__(
        self,
        space: Space,
        regions: np.ndarray,
        u: np.ndarray,
        load: np.ndarray,
        noise: np.ndarray,
        boundary_misfit: sp.csr_matrix,
        scale: np.ndarray,
        tolerance: float,
        rule: Rule,
        inverters: dict,
    ) -> None:
        self._u, self._free = u, scale > 0
        sides, cells = space.boundary
        natural = self._free[space.get_facet_nodes(sides, cells)].any(axis=0)
        # Data may jump where the material or the name of the boundary changes.
        labels = regions[cells]
        for named in (space.mesh.boundaries or {}).values():
            labels = 2 * labels + np.isin(space.mesh.t2f[sides, cells], named)
            labels = np.unique(labels, return_inverse=True)[1]
        self.robin, self._dirichlet = None, None
        if not natural.all():
            facets = Facets(space, sides[~natural], cells[~natural])
            self._dirichlet = DirichletData(SmoothPieces(facets, labels[~natural]), u)
        if natural.any():
            facets = Facets(space, sides[natural], cells[natural])
            self.robin = Robin(facets, labels[natural], boundary_misfit, scale, tolerance)
            load = load + self.robin.matrix @ u

        # Each kind of load explains what those before it have left.
        inner = np.where(space.on_boundary, np.inf, noise)
        if (
            np.isinf(inner).all()
            and np.sum(abs(load) > _SIGNIFICANT_LOAD * noise) > self._free.sum() / 2
        ):
            raise UnrecognisedError(
                "no node is inside, to tell a source from a flux. Refine the mesh"
            )
        self._loads: list[PointLoads | Source | Flux] = [PointLoads(space, load, noise, rule[0])]
        load = load - self._loads[-1].moments
        self._rules, load = _read_load_rules(space, regions, load, inner, rule)
        self._loads.append(source := Source(space, regions, load, inner, inverters))
        self._lumping_flux = np.zeros_like(load)
        is_varying = not (source.is_piecewise_constant or regions.any())
        if (
            self.robin
            and is_varying
            and space.shapes.degree == 1
            and LoadRule.LUMPED in self._rules
        ):
            # Lumping looks like a flux. It is at most the flux found, so none at an insulated wall.
            change = convert_lumped_load(space, load, np.isfinite(inner)) - load
            limit = abs(load - source.moments) * (self._free & space.on_boundary)
            self._lumping_flux = np.sign(change) * np.minimum(abs(change), limit)
        load = load - source.moments
        if regions.any() and np.any(
            abs(load) > inner + _INTERFACE_RTOL * abs(self._loads[-1].moments)
        ):
            self._loads.append(Flux(SmoothPieces.find_interfaces(space, regions), load, inner))
            load = load - self._loads[-1].moments
        if self.robin:
            self._loads.append(Flux(self.robin.pieces, load, noise))
            load = load - self._loads[-1].moments
        self._residual = load * self._free

    def assemble_values(self, embedding: Embedding) -> tuple[np.ndarray, _Rows]:
        """A mask of the constrained nodes, and their values, which are zero at the others."""
        fixed = find_interior_constraints(embedding, self._free, self._u)
        values = {_Row.BEST: np.zeros(len(fixed), self._residual.dtype)}
        if self._dirichlet:
            nodes, missing, uncertainty = self._dirichlet.assemble_on_embedding(embedding)
            fixed[nodes], values[_Row.BEST][nodes] = True, missing
            if uncertainty.any():
                values[_Row.CURVATURE] = np.zeros(len(fixed), self._residual.dtype)
                values[_Row.CURVATURE][nodes] = uncertainty
        values[_Row.BEST][fixed] += embedding.prolongation[fixed] @ self._u
        return fixed, values

    def assemble_loads(self, embedding: Embedding) -> _Rows:
        """The best estimate, and the perturbations that cannot be ruled out."""
        loads = {_Row.BEST: embedding.restriction.T @ self._residual}
        if self._lumping_flux.any():
            loads[_Row.NET_SOURCE] = embedding.restriction.T @ self._lumping_flux
        may_be_nodal = self._rules != {LoadRule.QUADRATURE}
        for part in self._loads:
            nodal = _Row.NODAL_FLUX if isinstance(part, Flux) else _Row.NODAL_SOURCE
            vectors = part.assemble_on_embedding(embedding, may_be_nodal)
            for row, load in zip((_Row.BEST, _Row.CURVATURE, nodal), vectors, strict=False):
                loads[row] = loads[row] + load if row in loads else load
        if _Row.NODAL_SOURCE in loads:
            self._apply_load_rules(loads, embedding)
        return loads

    def _apply_load_rules(self, loads: _Rows, embedding: Embedding) -> None:
        """Adjust the `loads`, in place, to what is known of how b was integrated."""
        nodal, trial = loads[_Row.NODAL_SOURCE], embedding.trial
        if trial.shapes.degree > 1 or not nodal.any() or has_uniform_cells(trial):
            return
        # On irregular cells, the errors of the inferred curvature add up as a random walk.
        moments = embedding.prolongation.T @ abs(nodal)
        fraction = _RANDOM_WALK_FACTOR * np.linalg.norm(moments) / moments.sum()
        loads[_Row.NET_SOURCE] = loads.get(_Row.NET_SOURCE, 0) + fraction * abs(nodal)
        if self._rules == {LoadRule.INTERPOLATED}:
            loads[_Row.BEST] += nodal / NODAL_UNCERTAINTY
            loads[_Row.NODAL_SOURCE] *= _MIN_READING_SCALE  # the interpolant may be the source
