"""The boundary data of an identified problem, continued from the facets to the curved boundary.

`IdentifiedModel` keeps the data of each point of a facet when the facet is curved. That is right
for constants. It is not for a pressure, which follows the normal, or for a formula in x.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from ...fem.curved import CurvedDomain
from ...fem.embedding import Embedding
from ...fem.facets import Facets
from ...fem.space import Space
from ...fem.system import System
from ...linalg.scatter import sum_by_index
from ...meshes.curved.models import COORDINATE_RTOL, normalize_vectors
from ...meshes.geometry import Geometry
from ...problems.base import Perturbation, Problem, UnconstrainedSystem
from ...problems.identified import IdentifiedModel
from .loads import PressureLoads, estimate_flux_changes, find_smooth_pieces

_CONSTANT_RTOL = 1e-12  # of the solution; Dirichlet data that vary less are constant
_FIT_DEGREES = {2: (6, 4), 3: (4, 2)}  # along the boundary, by dimension: the best and a check
_FIT_ERROR_FRACTION = 0.3  # of the difference between the two fits: the error of the better
_STENCIL_SIZES = {2: 13, 3: 60}  # nodes; about 1.6 and 3 times the unknowns of the fit
_AREA_UNCERTAINTY = 0.6  # of the change of area; a 95% interval then holds either reading
_NEXT_LEVEL_FLUX_SCALE = 3  # a flux that was meant for the chords is all of the error of u⁺
_RIDGE = 1e-7  # on the coefficients that the nodes leave undetermined


def identify_curved_model(problem: Problem, domain: CurvedDomain) -> CurvedIdentifiedModel:
    """The model behind the matrices of `problem`, which can be assembled on `domain` too."""
    trial = problem.space
    sides, cells = trial.boundary
    facets = Facets(trial, sides, cells)
    pieces = find_smooth_pieces(facets)
    displacement = domain.get_displacement()
    on_facets = displacement.shapes.on_facets[sides].T
    is_moved = displacement.nodes[:, on_facets, cells].any(axis=(0, 1))
    pieces = np.where(np.bincount(pieces, is_moved)[pieces] > 0, pieces, -1)
    pressure = PressureLoads.fit_load(problem, facets, pieces)
    system = problem.system
    loads = system.constraints.reduce_vector(pressure.assemble_load(facets, pressure.indices))
    rest = replace(problem, system=replace(system, b=system.b - loads))
    inner = IdentifiedModel(rest)
    gaps = displacement[facets.points[0]].map_paired_points(facets.points[1])
    volumes = np.bincount(facets.owners, np.sum(gaps * facets.area_vectors, axis=0))
    changes = estimate_flux_changes(rest, facets, pieces, volumes)
    slopes = _DirichletSlopes(problem, domain, facets, pieces)
    return CurvedIdentifiedModel(inner, pressure, slopes, changes)


@dataclass(frozen=True, eq=False)
class CurvedIdentifiedModel:
    """A `ProblemModel`: the `inner` one, a `pressure`, and the `slopes` of the Dirichlet data.

    `flux_changes`, (facets, components), is the uncertainty of the other boundary loads.
    """

    inner: IdentifiedModel
    pressure: PressureLoads
    slopes: _DirichletSlopes
    flux_changes: np.ndarray

    def prepare_next_level(self) -> CurvedIdentifiedModel:
        changes = _NEXT_LEVEL_FLUX_SCALE * self.flux_changes
        return replace(self, inner=self.inner.prepare_next_level(), flux_changes=changes)

    def assemble_unconstrained(self, embedding: Embedding) -> UnconstrainedSystem:
        system = self.inner.assemble_unconstrained(embedding)
        load = self.pressure.assemble_load(*self.pressure.facets.find_subfacets(embedding.scalar))
        b, changes = system.b + load, system.load_perturbations
        if embedding.space.mesh is not embedding.refinement.mesh:
            # Matrices cannot say whether a traction keeps its size or its total on the curve.
            changes = [*changes, _AREA_UNCERTAINTY * _compute_area_growth(embedding) * b]
        return UnconstrainedSystem(system.A, b, changes)

    def assemble_system(self, embedding: Embedding) -> tuple[System, list[Perturbation]]:
        system, perturbations = self.inner.assemble_system(embedding)
        reduce = system.constraints.reduce_vector
        facets, owners = self.pressure.facets.find_subfacets(embedding.scalar)
        b, x = system.b + reduce(self.pressure.assemble_load(facets, owners)), system.x
        is_curved = embedding.space.mesh is not embedding.refinement.mesh
        if not is_curved and (doubt := self.flux_changes).any():
            load = facets.values.T @ (facets.weights[:, None] * doubt[owners[facets.owners]])
            perturbations = [*perturbations, Perturbation(reduce(load.ravel()), 0 * x)]
        changes = self.slopes.compute_changes(embedding, facets, owners, is_curved)
        if changes is not None:
            A = self.inner.assemble_matrix(embedding)
            change = changes * system.dirichlet_mask
            if is_curved:
                b, x = b - reduce(A @ change), x + change
            else:
                perturbations = [*perturbations, Perturbation(-reduce(A @ change), change)]
        return replace(system, b=b, x=x), perturbations


def _compute_area_growth(embedding: Embedding) -> np.ndarray:
    """At each DOF, the largest relative change of area of the boundary facets there, (N⁺,)."""
    curved, mesh = embedding.space.scalar, embedding.refinement.mesh
    straight = replace(curved, mesh=mesh, geometry=Geometry.from_mesh(mesh))
    before, after = (Facets(space, *straight.boundary) for space in (straight, curved))
    ratios = np.bincount(after.owners, after.weights) / np.bincount(before.owners, before.weights)
    growth = np.zeros(straight.size)
    np.maximum.at(growth, before.nodes, np.broadcast_to(abs(ratios - 1), before.nodes.shape))
    return np.repeat(growth, embedding.space.component_count)


@dataclass(frozen=True, eq=False)
class _DirichletSlopes:
    """The normal derivative of the Dirichlet data, on the `pieces` (≥ 0) of the `facets`.

    Nodes that lie off the exact boundary reveal it. Where all lie on it, `IdentifiedModel` has
    assumed the slope of the solution, which is then taken back.
    """

    problem: Problem
    domain: CurvedDomain
    facets: Facets
    pieces: np.ndarray

    def compute_changes(
        self, embedding: Embedding, facets: Facets, owners: np.ndarray, is_curved: bool
    ) -> np.ndarray | None:
        """The change of the data, (N⁺,), on the curved boundary; on the straight, its error."""
        gradients = self._gradients[0 if is_curved else 1]
        if not gradients.any():
            return None
        space, trial = embedding.space, self.problem.space
        mesh = self.domain.build_curved_mesh(embedding.refinement) if not is_curved else space.mesh
        X = space.shapes.nodes[:, space.shapes.on_facets[facets.sides].T].reshape(mesh.dim(), -1)
        cells = np.tile(facets.cells, len(facets.nodes))
        curved, straight = (
            Geometry.from_mesh(m)[cells].map_paired_points(X)
            for m in (mesh, embedding.refinement.mesh)
        )
        owners = np.tile(owners, len(facets.nodes))
        values = trial.shapes.evaluate_values(embedding.map_to_trial(cells, X)[1])
        values = values[trial.shapes.on_facets[self.facets.sides[owners]].T, np.arange(len(owners))]
        local = np.einsum("kn,dfkn,dn->nf", values, gradients[..., owners], curved - straight)
        changes = np.zeros((space.size, space.component_count), local.dtype)
        is_varying = gradients.any(axis=(0, 1, 2))[owners]
        changes[facets.nodes.ravel()[is_varying]] = local[is_varying]
        return changes.ravel()

    @cached_property
    def _gradients(self) -> np.ndarray:
        """The estimate and its error at each facet's nodes: (2, dim, fields, nodes, facets)."""
        space, nodes = self.problem.space, self.facets.nodes
        u = self.problem.u.reshape(space.size, -1)
        is_fixed = self.problem.system.dirichlet_mask.reshape(u.shape)[nodes].all(axis=0)
        out = np.zeros((2, space.mesh.dim(), u.shape[1], *nodes.shape), u.dtype)
        for piece in np.unique(self.pieces[self.pieces >= 0]):
            for field, values in enumerate(u.T):
                members = np.flatnonzero((self.pieces == piece) & is_fixed[:, field])
                own, inverse = np.unique(nodes[:, members], return_inverse=True)
                # The rim of a constant piece may hold the values of its neighbours.
                deviations = abs(values[own] - np.median(values[own].real if len(own) else 0))
                if 2 * np.sum(deviations > _CONSTANT_RTOL * abs(u).max()) > len(own):
                    normals = [
                        sum_by_index(inverse, n, len(own)) for n in self.facets.normals[:, members]
                    ]
                    unit = normalize_vectors(np.array(normals))
                    slopes = self._estimate_slopes(values, own, unit)
                    out[:, :, field][..., members] = (slopes[:, None] * unit)[..., inverse]
        return out

    @cached_property
    def _offsets(self) -> np.ndarray:
        """From each node of the trial space to the exact domain, (dim, size)."""
        cells, X = self.problem.space.nodes
        return self.domain.get_displacement()[cells].map_paired_points(X)

    def _estimate_slopes(self, u: np.ndarray, nodes: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """The normal derivative of the data at the `nodes` of one piece, and its error: (2, n)."""
        space = self.problem.space.scalar
        x, offsets = space.points[:, nodes], self._offsets[:, nodes]
        own = np.sum(normals * _compute_gradients(space, u, nodes), axis=0)
        depths = np.sum(offsets * normals, axis=0)
        if np.mean(abs(depths) > COORDINATE_RTOL**0.5 * np.ptp(x, axis=1).max()) < 0.25:
            return np.array([own, 0 * own])
        best, other = _fit_slopes(x + offsets, normals, depths, u[nodes], own)
        return np.array([best, _FIT_ERROR_FRACTION * (best - other)])


def _compute_gradients(space: Space, u: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The mean gradient of `u` over the cells at each of the `nodes`, (dim, n)."""
    cells = np.isin(space.cells, nodes).any(axis=0)
    layer = replace(space, geometry=space.geometry[cells], cells=space.cells[:, cells])
    return layer.compute_node_gradients(u[: layer.size])[0][:, nodes]


def _fit_slopes(
    x: np.ndarray, normals: np.ndarray, depths: np.ndarray, values: np.ndarray, default: np.ndarray
) -> list[np.ndarray]:
    """Fit `values` = p(s) - `depths` q(s) around each point `x` of the boundary, and return q(0).

    s are coordinates along the boundary, and q is linear. The result is for two degrees of p.
    """
    dim, count = x.shape
    # The normals keep the two sides of a thin part apart.
    scale = np.median(cKDTree(x.T).query(x.T, 2)[0][:, 1])
    keys = np.vstack([x, 2 * scale * normals]).T
    near = cKDTree(keys).query(keys, min(_STENCIL_SIZES[dim], count))[1]
    steps = (x[:, near] - x[..., None]).transpose(1, 2, 0)
    s = steps @ np.linalg.svd(normals.T[..., None])[0][..., 1:]
    # Chord lengths, scaled to arcs, so that a coarse circle is not foreshortened.
    angles = np.arccos(np.einsum("dn,dnk->nk", normals, normals[:, near]).clip(-1, 1))
    lengths = np.linalg.norm(steps, axis=2) / np.sinc(angles / (2 * np.pi))
    lengths /= lengths.max(axis=1, keepdims=True)
    s = np.moveaxis(s, 2, 0)
    s = normalize_vectors(s) * lengths
    unit = abs(depths[near]).max(axis=1, keepdims=True).clip(np.finfo(float).tiny)
    weights = np.exp(-3 * lengths**2)
    targets = weights * (values[near] - values[:, None] + depths[near] * default[near])
    results = []
    for degree in _FIT_DEGREES[dim]:
        powers = [p for p in np.ndindex((degree + 1,) * (dim - 1)) if sum(p) <= degree]
        columns = [-depths[near] / unit * t for t in (1, *s)]
        columns += [np.prod(s ** np.array(p)[:, None, None], axis=0) for p in powers]
        design = np.stack(columns, axis=2) * weights[..., None]
        normal = design.swapaxes(1, 2) @ design + _RIDGE**2 * np.eye(len(columns))
        loads = np.einsum("nkt,nk->nt", design, targets)[..., None]
        results.append(default + np.linalg.solve(normal, loads)[:, 0, 0] / unit[:, 0])
    return results
