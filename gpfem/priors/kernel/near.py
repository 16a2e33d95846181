"""Finer quadrature for the L2 projection, just where a kernel is not smooth: near x = y."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from ...fem.space import Space
from ...gp.functionals import TILE_SIZE
from ...gp.kernels import Kernel
from ...linalg.matrix_free import assemble_local_matrices
from ...meshes.shapes import Rule
from ...mwr.moments import get_cell_rule
from .rows import Rows

_MAX_KERNEL_VALUES = 1e8  # over all cells; bounds the run time
_NEIGHBOR_COUNTS = 2, 5, 10  # cells around a point, in 1D, 2D and 3D
# Gauss points along an edge in 1D, 2D and 3D, for kernels of smoothness 0, 1 and more.
_MAX_GAUSS_POINTS = (512, 48, 14), (96, 28, 14), (48, 16, 9)


@dataclass(frozen=True, eq=False)
class NearField:
    """What a finer rule adds to covariances of the moments ∫ φᵢ w that the `coarse` one gives."""

    kernel: Kernel
    space: Space
    coarse: Rule

    @cached_property
    def gram(self) -> sp.csr_matrix:
        """Between the moments, (N, N): from each cell with itself."""
        n, cells = self.space.cells.shape
        local = np.zeros((cells, n, n))
        for sign, rule in (1, self._fine), (-1, self.coarse):
            q = len(rule[1])
            for part in _split_into_tiles(cells, q * q):
                x, tests = self._map_rule(rule, part)
                for subset in _split_into_tiles(q, q * len(tests)):
                    k = self.kernel.prepare_covariance(x[:, :, subset, None], x[:, :, None])((), ())
                    local[part] += sign * tests[:, :, subset] @ k @ tests.swapaxes(1, 2)
        gram = assemble_local_matrices(
            np.moveaxis(local, 0, -1), self.space.cells[None], self.space.size
        )
        return sp.kron(gram, sp.eye(self.space.component_count), "csr")

    def compute_cross(self, rows: Rows) -> np.ndarray:
        """Of the moments with `rows`, (N, n): from the cells nearest to each of their points."""
        space, (dim, count) = self.space, rows.points.shape
        near = min(_NEIGHBOR_COUNTS[dim - 1], space.mesh.nelements)
        cells = self._tree.query(rows.points.T, k=near)[1].ravel()
        points = np.repeat(np.arange(count), near)
        rule = np.hstack([self._fine[0], self.coarse[0]]), np.r_[self._fine[1], -self.coarse[1]]
        weights = {key: w for key, w in rows.weights.items() if w.nnz}
        local = {axes: np.empty((len(cells), len(space.shapes))) for _, axes in weights}
        shapes = (space.shapes.evaluate_values(rule[0]) * rule[1]).T
        corners = space.geometry.shapes.evaluate_values(rule[0])
        for part in _split_into_tiles(len(cells), len(rule[1])):
            geometry = space.geometry[cells[part]]
            x, det = geometry.nodes.swapaxes(1, 2) @ corners, geometry.compute_metric(rule[0])[1].T
            k = self.kernel.prepare_covariance(x, rows.points[:, points[part], None])
            for axes, moments in local.items():
                moments[part] = (k((), axes) * det) @ shapes
        out = np.zeros(rows.shape[::-1])
        index = space.cells.T[cells].ravel(), np.repeat(points, len(space.shapes))
        for (c, axes), w in weights.items():
            moments = sp.csr_matrix((local[axes].ravel(), index), (space.size, count))
            out[c :: space.component_count] += (moments @ w.T).toarray()
        return out

    @cached_property
    def _fine(self) -> Rule:
        mesh = self.space.mesh
        for n in range(
            _MAX_GAUSS_POINTS[min(int(self.kernel.smoothness), 2)][mesh.dim() - 1], 1, -1
        ):
            rule = get_cell_rule(mesh.refdom, n)
            if mesh.nelements * len(rule[1]) ** 2 <= _MAX_KERNEL_VALUES:
                break
        return max(self.coarse, rule, key=lambda rule: len(rule[1]))

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import cKDTree

        return cKDTree(self.space.geometry.nodes.mean(axis=1).T)

    def _map_rule(self, rule: Rule, cells: slice) -> tuple[np.ndarray, np.ndarray]:
        """The rule's points, (dim, cells, q), and its weights for each shape, (cells, n, q)."""
        (X, W), geometry = rule, self.space.geometry[cells]
        tests = self.space.shapes.evaluate_values(X) * W * geometry.compute_metric(X)[1].T[:, None]
        return np.ascontiguousarray(geometry.map_points(X).swapaxes(1, 2)), tests


def _split_into_tiles(count: int, width: int) -> list[slice]:
    step = TILE_SIZE // width + 1
    return [slice(start, start + step) for start in range(0, count, step)]
