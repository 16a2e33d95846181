"""What the load vector tells of the loads on a curved boundary: a pressure, or a varying flux."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from ...fem.facets import Facets
from ...linalg.scatter import sum_by_index
from ...meshes.curved.curves import COARSE_ARC_ANGLE
from ...problems.base import Problem

_FIT_RTOL = 1e-6  # of the load; a traction that only resembles a pressure misses by about h² / 24
_MIN_EQUATION_RATIO = 1.5  # equations over unknowns, for an exact fit to be evidence


def find_smooth_pieces(facets: Facets) -> np.ndarray:
    """Label the boundary `facets` by smooth connected pieces with the same names."""
    mesh, count = facets.space.mesh, len(facets.cells)
    i, j = _list_adjacent_facets(facets)
    cosines = np.sum(facets.normals[:, i] * facets.normals[:, j], axis=0)
    is_joined = cosines > np.cos(COARSE_ARC_ANGLE)
    for group in (mesh.boundaries or {}).values():
        is_member = np.isin(mesh.t2f[facets.sides, facets.cells], group)
        is_joined &= is_member[i] == is_member[j]
    graph = sp.csr_matrix((is_joined[is_joined], (i[is_joined], j[is_joined])), (count, count))
    return connected_components(graph, directed=False)[1]


@dataclass(frozen=True, eq=False)
class PressureLoads:
    """The traction (c₀ + c·x) n on each of the `facets`, with `coefficients` (1 + dim, facets)."""

    facets: Facets
    coefficients: np.ndarray

    @property
    def indices(self) -> np.ndarray:
        return np.arange(len(self.facets.cells))

    @classmethod
    def fit_load(cls, problem: Problem, facets: Facets, pieces: np.ndarray) -> PressureLoads:
        """Find the `pieces` (≥ 0) whose load is a pressure linear in x, plus a weight."""
        space, system, dim = problem.space, problem.system, problem.space.mesh.dim()
        coefficients = np.zeros((1 + dim, len(pieces)), system.b.dtype)
        if space.component_count != dim:
            return cls(facets, coefficients)
        load, is_known = _get_nodal_loads(problem)
        masses = space.compute_moments(space.shapes, np.ones((*space.cells.shape,)))
        terms = _compute_tractions(facets)
        for piece in np.unique(pieces[pieces >= 0]):
            is_member, is_inner = pieces == piece, is_known.copy()
            is_inner[facets.nodes[:, ~is_member]] = False
            nodes = np.intersect1d(facets.nodes[:, is_member], np.flatnonzero(is_inner))
            tests = facets.values[is_member[facets.owners]].T.tocsr()[nodes]
            pressures = [(tests @ t[is_member[facets.owners]]).ravel() for t in terms]
            weights = [np.outer(masses[nodes], unit).ravel() for unit in np.eye(dim)]
            expected = load[nodes].ravel()
            for count, others in ((1, []), (1, weights), (1 + dim, weights)):
                design = np.column_stack([*pressures[:count], *others])
                if len(expected) < _MIN_EQUATION_RATIO * design.shape[1] or not expected.any():
                    break
                fit = np.linalg.lstsq(design, expected)[0]
                if np.linalg.norm(design @ fit - expected) <= _FIT_RTOL * np.linalg.norm(expected):
                    coefficients[:count, is_member] = fit[:count, None]
                    break
        return cls(facets, coefficients)

    def assemble_load(self, facets: Facets, owners: np.ndarray) -> np.ndarray:
        """The load vector on `facets` of any space, each of which lies on one of the `owners`."""
        if not self.coefficients.any():
            return np.zeros(facets.space.size * self.facets.space.component_count)
        coefficients = self.coefficients[:, owners[facets.owners]]
        tractions = np.einsum("tp,tpd->pd", coefficients, _compute_tractions(facets))
        return (facets.values.T @ tractions).ravel()


def estimate_flux_changes(
    problem: Problem, facets: Facets, pieces: np.ndarray, volumes: np.ndarray
) -> np.ndarray:
    """How much a flux may change from each facet to the curve, (facets, components).

    `volumes` lie between the two. A flux is taken to vary across the boundary as it does along it.
    """
    load, is_known = _get_nodal_loads(problem)
    changes = np.zeros((len(pieces), load.shape[1]), load.dtype)
    is_valid = is_known[facets.nodes].all(axis=0) & (pieces >= 0)
    if not is_valid.any() or not load[facets.nodes[:, is_valid]].any():
        return changes
    areas, nodes = np.bincount(facets.owners, facets.weights), facets.nodes
    shares = 1 / sum_by_index(nodes, areas, len(load))[nodes]
    fluxes = np.einsum("kn,knf->nf", shares, load[nodes])
    centers = facets.space.points[:, nodes].mean(axis=1)
    i, j = _list_adjacent_facets(facets)
    is_pair = is_valid[i] & is_valid[j] & (pieces[i] == pieces[j]) & (i != j)
    for piece in np.unique(pieces[i[is_pair]]):
        members = np.flatnonzero(is_valid & (pieces == piece))
        first, second = (k[is_pair & (pieces[i] == piece)] for k in (i, j))
        deviations = fluxes[members] - fluxes[members].mean(axis=0)
        if deviations.any():
            steps = np.sum((centers[:, first] - centers[:, second]) ** 2)
            slope = np.linalg.norm(fluxes[first] - fluxes[second]) / np.sqrt(steps)
            rate = slope * np.sqrt(len(members)) / np.linalg.norm(deviations)
            changes[members] = rate * deviations * (volumes / areas)[members, None]
    return changes


def _get_nodal_loads(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The load vector, (nodes, components), and a mask of the nodes where it is the user's."""
    space, system = problem.space, problem.system
    # Condensation has added the Dirichlet data to the rows next to them.
    has_data = (system.x != 0).reshape(space.size, -1).any(axis=1)
    is_known = ~system.dirichlet_mask.reshape(space.size, -1).any(axis=1)
    is_known[space.cells[:, has_data[space.cells].any(axis=0)]] = False
    return system.constraints.expand_vector(system.b).reshape(space.size, -1), is_known


def _list_adjacent_facets(facets: Facets) -> tuple[np.ndarray, np.ndarray]:
    """All ordered pairs of facets that share a node."""
    columns = np.tile(np.arange(len(facets.cells)), len(facets.nodes))
    members = sp.csr_matrix((np.ones(len(columns)), (facets.nodes.ravel(), columns)))
    return (members.T @ members).nonzero()


def _compute_tractions(facets: Facets) -> np.ndarray:
    """n ds and each x n ds at the quadrature points, (1 + dim, points, dim)."""
    cells, X = facets.points
    x = facets.space.geometry[cells].map_paired_points(X)
    return np.vstack([np.ones(len(cells)), x])[..., None] * facets.area_vectors.T
