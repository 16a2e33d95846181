"""The map from reference cells to space, forwards and backwards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import skfem

from ..linalg.chunks import Selection, split_into_tiles
from ..linalg.scatter import take_columns
from ..linalg.threads import map_in_threads
from .refine import Refinement
from .shapes import Shapes, get_lagrange_shapes

type PointFunction = Callable[[np.ndarray], np.ndarray]  # of points (dim, n)

_ASPECT_SAMPLE, _ASPECT_QUANTILE = 500, 0.95  # cells; a few slivers do not slow an iteration
_NEWTON_STEPS = 20  # a point inside a valid cell needs about five
# In reference coordinates: the step that ends Newton's method, and the largest that is accepted.
_NEWTON_ATOL, _INVERSION_ATOL = 1e-12, 1e-8
_MATCH_ATOL = 1e-7  # in reference coordinates; a smaller correction is a rounding error


@dataclass(frozen=True, eq=False)
class Geometry:
    """Cells given by the positions, (gdim, len(shapes), cells), of their shapes' nodes.

    On a curve or surface in space, gdim exceeds the cells' dim. Inverse Jacobians are then
    pseudoinverses, (dim, gdim, ...), so that gradients are tangential.
    """

    shapes: Shapes
    nodes: np.ndarray

    @classmethod
    def from_mesh(cls, mesh: skfem.Mesh) -> Geometry:
        """The cells of a scikit-fem mesh: straight, curved or periodic."""
        if is_curved_copy(mesh):
            return mesh.curved_geometry
        nodes = mesh.elem.doflocs.T
        degree = 1 if nodes.shape[1] == mesh.refdom.nnodes else 2
        t = mesh.t if mesh.affine else mesh.dofs.element_dofs
        return cls(
            Shapes(mesh.refdom, degree, nodes), take_columns(np.ascontiguousarray(mesh.doflocs), t)
        )

    @property
    def affine(self) -> bool:
        return len(self.shapes) == len(self.shapes.nodes) + 1

    @property
    def is_embedded(self) -> bool:
        return len(self.nodes) > len(self.shapes.nodes)

    def __getitem__(self, cells: Selection) -> Geometry:
        part = Geometry(self.shapes, self.nodes[:, :, cells])
        if self.affine and isinstance(cells, slice):  # a pass over all cells, in blocks
            vars(part)["_affine_metric"] = tuple(a[..., cells] for a in self._affine_metric)
        return part

    @cached_property
    def aspect(self) -> float:
        """The ratio of length to thickness that 5% of the cells exceed."""
        count, centre = self.nodes.shape[-1], self.shapes.nodes.mean(axis=1, keepdims=True)
        cells = (
            np.random.default_rng(0).integers(count, size=_ASPECT_SAMPLE)
            if count > _ASPECT_SAMPLE
            else slice(None)
        )
        return float(
            np.quantile(
                np.linalg.cond(self[cells].compute_metric(centre)[0][:, :, 0].T), _ASPECT_QUANTILE
            )
        )

    @cached_property
    def order(self) -> np.ndarray:
        """The cells, box by box of a grid. A mesher's order misses the cache at every cell."""
        side = int(2 ** (15 / len(self.nodes)))  # 16-bit keys sort in linear time
        keys = np.zeros(self.nodes.shape[-1], np.uint16)
        for x in self.nodes[:, 0]:
            boxes = (x - x.min()) / (np.ptp(x) or 1) * (side - 1)
            keys = side * keys + boxes.astype(np.uint16)
        return np.argsort(keys, kind="stable").astype(np.int32)

    def map_points(self, X: np.ndarray) -> np.ndarray:
        """Where `X` (dim, q) lies in every cell, (dim, q, cells)."""
        return self.shapes.evaluate_values(X).T @ self.nodes

    def map_paired_points(self, X: np.ndarray) -> np.ndarray:
        """Where `X` (dim, cells), one point a cell, lies."""
        return np.einsum("dnc,nc->dc", self.nodes, self.shapes.evaluate_values(X))

    def compute_inverse_jacobians(self, X: np.ndarray) -> np.ndarray:
        """∂X/∂x at `X` (dim, cells), one point a cell, (dim, dim, cells)."""
        nodes = self.nodes - self.nodes[:, :1]
        return invert_jacobians(
            np.einsum("inc,jnc->ijc", nodes, self.shapes.evaluate_gradients(X))
        )[0]

    def compute_metric(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """∂X/∂x, (dim, dim, q, cells), and |det ∂x/∂X|, (q, cells); q is 1 on affine cells."""
        if self.affine:
            return self._affine_metric
        gradients = self.shapes.evaluate_gradients(X).transpose(0, 2, 1)
        inverse, det = invert_jacobians(gradients @ (self.nodes - self.nodes[:, :1])[:, None])
        return inverse, abs(det)

    @cached_property
    def _affine_metric(self) -> tuple[np.ndarray, np.ndarray]:
        (gdim, _, count), dim = self.nodes.shape, len(self.shapes.nodes)
        inverse, det = np.empty((dim, gdim, 1, count)), np.empty((1, count))

        def invert_tile(part: slice) -> None:
            nodes = self.nodes[:, :, None, part]
            inverse[..., part], det[:, part] = invert_jacobians(nodes[:, 1:] - nodes[:, :1])

        map_in_threads(invert_tile, split_into_tiles(count, dim**2))
        return inverse, np.abs(det, out=det)

    def invert_points(self, x: np.ndarray) -> np.ndarray:
        """The reference coordinates of `x` (dim, cells), one point a cell, or NaN."""
        # Relative to a vertex, so that a small cell far from the origin keeps its digits.
        local = Geometry(self.shapes, self.nodes - self.nodes[:, :1])
        x = x - self.nodes[:, 0]
        if self.affine:
            return np.einsum("ijc,jc->ic", invert_jacobians(local.nodes[:, 1:])[0], x)
        X = np.tile(self.shapes.nodes.mean(axis=1)[:, None], x.shape[1])
        for _ in range(_NEWTON_STEPS):
            with np.errstate(all="ignore"):
                step = np.einsum(
                    "ijc,jc->ic", local.compute_inverse_jacobians(X), x - local.map_paired_points(X)
                )
            X = np.clip(X + step, -1, 2)
            if not (abs(step) > _NEWTON_ATOL).any():
                break
        return np.where(abs(step).max(axis=0, initial=0) < _INVERSION_ATOL, X, np.nan)

    def match_points(self, X: np.ndarray, other: Geometry, Y: np.ndarray) -> np.ndarray:
        """Move `X` (dim, cells) to where `Y` lies in the `other` cells, if it is only near there.

        Graded quadrilaterals and hexahedra do not share their parents' reference coordinates.
        """
        exact = self.invert_points(other.map_paired_points(Y))
        return np.where(abs(exact - X) > _MATCH_ATOL, exact, X)


def is_curved_copy(mesh: skfem.Mesh) -> bool:
    """Whether `mesh` comes from `curved.mesh.curve_mesh`."""
    return getattr(mesh, "curved_geometry", None) is not None


def get_geometry_in_parents(refinement: Refinement) -> Geometry:
    """The new cells of a `Refinement`, in the reference coordinates of their parents."""
    return Geometry(get_lagrange_shapes(refinement.mesh.refdom, 1), refinement.corners)


def invert_jacobians(J: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inverses and determinants of (dim, dim, ...) by cofactors, far faster than LAPACK's loop."""
    if len(J) > J.shape[1]:  # the pseudoinverse, and the root of the Gram determinant
        inverse, det = invert_jacobians(np.einsum("ki...,kj...->ij...", J, J))
        return np.einsum("ij...,kj...->ik...", inverse, J), np.sqrt(det)
    if len(J) == 1:
        adjugate = np.ones_like(J)
    elif len(J) == 2:
        adjugate = np.array([[J[1, 1], -J[0, 1]], [-J[1, 0], J[0, 0]]])
    else:
        adjugate = np.array(
            [
                [
                    J[j - 2, i - 2] * J[j - 1, i - 1] - J[j - 1, i - 2] * J[j - 2, i - 1]
                    for j in range(3)
                ]
                for i in range(3)
            ]
        )
    det = (adjugate[0] * J[:, 0]).sum(axis=0)
    return adjugate / det, det
