"""The displacement that carries a mesh onto its exact domain, as a piecewise polynomial."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from skfem.assembly import Dofs

from ...errors import EstimationError
from ...linalg.solvers import create_solver
from ...meshes.curved.boundary import ExactBoundary
from ...meshes.curved.models import COORDINATE_RTOL, GivenProjection
from ...meshes.geometry import Geometry, get_geometry_in_parents, invert_jacobians
from ...meshes.refine import Refinement
from ...meshes.shapes import get_lagrange_shapes
from ..element import ElementLagrange
from ..space import Space

_VERTEX_RTOL = 3e-5  # of a cell's size; a vertex this near its surface is on it
# Bounds on a displaced cell's Jacobian determinant, over that of the straight cell: below the
# first, the displacement is spread into the interior; below the second, the cell is folded.
_MIN_VOLUME_RATIO, _FOLDED_VOLUME_RATIO = 0.3, 0.02
_SAMPLE_SHRINKAGE = 0.8  # a cell with two curved sides is validly degenerate between them
_EXTENSION_RINGS = 2, 8, 32  # of cells around a compressed one, tried in turn
_MAX_DAMPING_STEPS = 12  # each halves the displacement of the folded cells
_MAX_DAMPED_FRACTION = 0.3  # of the squared displacement; the band has room for this shortfall
_MIN_EXTENSION_GAIN = 0.1  # of the compression; an extension that removes less is discarded


def compute_displacement(
    origin: Refinement, boundary: ExactBoundary, degree: int, use_alternative: bool = False
) -> Geometry:
    """The displacement of ``origin.mesh``, which refines the mesh of `boundary`.

    Each degree corrects the boundary nodes of the one below. That keeps the higher derivatives
    small, which optimal convergence on the displaced cells needs (Lenoir, 1986).
    """
    mesh = origin.mesh
    straight, linear = Geometry.from_mesh(mesh), get_lagrange_shapes(mesh.refdom, 1)
    displacement = Geometry(linear, np.zeros((mesh.gdim(), *mesh.t.shape)))
    for current in range(1, degree + 1):
        element = ElementLagrange(mesh.refdom, current)
        cells = element.order_dofs_by_node(Dofs(mesh, element).element_dofs, mesh.t)
        space = Space(mesh, straight, element.shapes, cells)
        previous = displacement.map_points(space.shapes.nodes)
        step = _Correction(space, previous, origin, boundary, use_alternative)
        displacement = Geometry(space.shapes, previous + step.compute_values()[:, cells])
    return displacement


@dataclass(frozen=True, eq=False)
class _Correction:
    """What the `previous` displacement, (gdim, nodes of a cell, cells), lacks in `space`."""

    space: Space
    previous: np.ndarray
    origin: Refinement
    boundary: ExactBoundary
    use_alternative: bool

    def compute_values(self) -> np.ndarray:
        """At the nodes, (gdim, size)."""
        values = self._project_nodes(np.zeros((len(self.previous), self.space.size)))
        projected, ratios = values, self._compute_volume_ratios(values)
        for rings in _EXTENSION_RINGS:
            if ratios.min() >= _MIN_VOLUME_RATIO:
                return values
            extended = self._extend_values(projected, ratios < _MIN_VOLUME_RATIO, rings)
            new_ratios = self._compute_volume_ratios(extended)
            deficits = [(_MIN_VOLUME_RATIO - r).clip(0).sum() for r in (new_ratios, ratios)]
            if deficits[0] > (1 - _MIN_EXTENSION_GAIN) * deficits[1]:
                break
            values, ratios = extended, new_ratios
        return self._damp_values(values, ratios)

    @cached_property
    def _incidences(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The boundary nodes, their positions, and pairs of an index of one and an entity."""
        space, origin = self.space, self.origin
        cells = np.flatnonzero(np.isin(origin.parents, self.boundary.entities.cells))
        X = get_geometry_in_parents(origin)[cells].map_points(space.shapes.nodes)
        parents = np.tile(origin.parents[cells], len(space.shapes))
        points, entities = self.boundary.find_incidences(parents, X.reshape(len(X), -1))
        x = space.geometry[cells].map_points(space.shapes.nodes) + self.previous[..., cells]
        nodes, first, indices = np.unique(
            space.cells[:, cells].ravel()[points], return_index=True, return_inverse=True
        )
        x = x.reshape(len(x), -1)[:, points]
        if not space.mesh.elem.nodal_dofs:  # on a periodic seam, keep to one side's position
            is_same = np.isclose(x, x[:, first[indices]]).all(axis=0)
            indices, entities = indices[is_same], entities[is_same]
        return nodes, x[:, first], indices, entities

    @cached_property
    def _tolerances(self) -> np.ndarray:
        """For each boundary node, the displacement that counts as none."""
        space, (nodes, x, _, _) = self.space, self._incidences
        tolerances = np.full(space.size, COORDINATE_RTOL * abs(x).max())
        if space.shapes.degree == 1 and not self.boundary.is_exact:
            sizes = space.volumes ** (1 / space.mesh.dim())
            tolerances += _VERTEX_RTOL * space.sum_at_nodes(sizes) / space.valences
        return tolerances[nodes]

    def _project_nodes(self, values: np.ndarray) -> np.ndarray:
        """Change the `values` of the boundary nodes so that they end on the exact boundary."""
        nodes, x, indices, entities = self._incidences
        start, values = x + values[:, nodes], values.copy()
        steps = self.boundary.project_points(start, indices, entities, self.use_alternative) - x
        values[:, nodes] = steps * (abs(steps).max(axis=0) > self._tolerances)
        return values

    def _compute_volume_ratios(self, values: np.ndarray) -> np.ndarray:
        """The least Jacobian determinant of each displaced cell, over that of the straight one."""
        space, ratios = self.space, np.ones(self.space.mesh.nelements)
        cells = np.flatnonzero(values.any(axis=0)[space.cells].any(axis=0))
        X = get_lagrange_shapes(space.mesh.refdom, min(space.shapes.degree, 2)).nodes
        X = _SAMPLE_SHRINKAGE * X + (1 - _SAMPLE_SHRINKAGE) * X.mean(axis=1, keepdims=True)
        local = self.previous[..., cells] + values[:, space.cells[:, cells]]
        slopes = space.shapes.evaluate_gradients(X).transpose(0, 2, 1) @ local[:, None]
        inverse, det = space.geometry[cells].compute_metric(X)
        J = np.einsum("ikqc,kjqc->ijqc", inverse, slopes) + np.eye(len(X))[..., None, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios[cells] = invert_jacobians(J)[1].min(axis=0)
        if space.geometry.shapes.degree > 1:  # a mesher may have folded its own curved cells
            signed = np.sign(invert_jacobians(inverse)[1]) if inverse.shape[1] == len(X) else 1
            det = det * signed * np.sign(np.sum(det * signed, axis=0))
            ratios[cells[det.min(axis=0) < _MIN_VOLUME_RATIO * det.max(axis=0)]] = 1
        return ratios

    @cached_property
    def _is_fixed(self) -> np.ndarray:
        """A mask of the nodes that may not move, or slide inside a flat face."""
        space, (nodes, _, indices, entities) = self.space, self._incidences
        labels = self.boundary.get_plane_labels(entities)
        one_label = np.zeros(len(nodes), int)
        one_label[indices] = labels
        mask = np.zeros(space.size, bool)
        mask[nodes[indices[(labels < 0) | (labels != one_label[indices])]]] = True
        is_listed = np.bincount(nodes, minlength=space.size) > 0
        return mask | (space.on_boundary & (space.geometry.is_embedded | ~is_listed))

    def _extend_values(self, values: np.ndarray, is_bad: np.ndarray, rings: int) -> np.ndarray:
        """Extend harmonically over some `rings` of cells around those in the mask `is_bad`."""
        space, is_inside = self.space, is_bad
        for _ in range(rings):
            is_near = np.bincount(space.mesh.t[:, is_inside].ravel(), minlength=space.size) > 0
            is_inside = is_near[space.mesh.t].any(axis=0)
        is_free = ~self._is_fixed
        is_free[space.cells[:, ~is_inside]] = False
        (X, W), nodes = space.quadrature, space.cells[:, is_inside]
        inverse, det = space.geometry[is_inside].compute_metric(X)
        gradients = np.einsum("ijqc,inq->cnjq", inverse, space.shapes.evaluate_gradients(X))
        gradients = (gradients * np.sqrt(abs(W) * det.T)[:, None, None]).reshape(*nodes.T.shape, -1)
        local = gradients @ gradients.swapaxes(1, 2)
        rows, columns = np.broadcast_arrays(nodes.T[:, :, None], nodes.T[:, None])
        entries = local.ravel(), (rows.ravel(), columns.ravel())
        A = sp.csr_matrix(entries, (space.size,) * 2)[is_free]
        solver, values = create_solver(A[:, is_free], space.mesh.dim()), values.copy()
        values[:, is_free] -= solver.solve(A @ values.T).T
        return self._project_nodes(values)

    def _damp_values(self, values: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        """Leave slivers, whose nodes all lie on the boundary, straighter than the boundary is."""
        damped, folded = values.copy(), np.flatnonzero(ratios < _FOLDED_VOLUME_RATIO)
        for _ in range(_MAX_DAMPING_STEPS):
            if ratios.min() >= _FOLDED_VOLUME_RATIO:
                break
            damped[:, np.unique(self.space.cells[:, ratios < _FOLDED_VOLUME_RATIO])] /= 2
            ratios = self._compute_volume_ratios(damped)
        nodes = self._incidences[0]
        total = np.sum(values[:, nodes] ** 2) + np.sum(self.previous**2) / len(self.space.shapes)
        if ratios.min() <= 0 or np.sum((values - damped) ** 2) > _MAX_DAMPED_FRACTION * total:
            raise self._build_fold_error(int(folded[0]))
        return damped

    def _build_fold_error(self, cell: int) -> EstimationError:
        nodes, _, indices, entities = self._incidences
        is_in_cell = np.isin(nodes[indices], self.space.cells[:, cell])
        models = [
            self.boundary.models[k] for k in self.boundary.entities.models[entities[is_in_cell]]
        ]
        names = [model.name for model in models if isinstance(model, GivenProjection)]
        center = self.space.geometry.nodes[..., cell].mean(axis=1)
        if names:
            return EstimationError(
                f"geometry[{names[0]!r}] folds cell {cell}, at {center}. It must map each point "
                "near that boundary to the nearest point on it; if it does, refine the mesh there."
            )
        return EstimationError(
            f"Moving the mesh onto its reconstructed boundary folds cell {cell}, at {center}. "
            "Refine the mesh there, or pass geometry='mesh' if the straight cells are the domain."
        )
