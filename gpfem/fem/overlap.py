"""Find cells that are folded over or listed twice, which scikit-fem integrates silently."""

import numpy as np

from ..errors import EstimationError
from ..linalg.memo import cache_by_argument
from .space import Space

_PATCH_TEST_RTOL = 1e-3  # far above rounding errors, and below the effect of one folded cell


@cache_by_argument
def check_overlap(space: Space) -> None:
    """A patch test: ∫∇φ vanishes for the hat φ of an inner vertex, unless cells overlap there."""
    mesh, geometry = space.mesh, space.geometry
    if geometry.shapes.degree > 1 or (mesh.dim() == 3 and not geometry.affine):
        return  # the one-point rule below is not exact
    if geometry.is_embedded:
        return  # a curved surface fails the test, and a junction of sheets is legitimate
    centre = mesh.refdom.p.mean(axis=1, keepdims=True)
    direction = np.array([1, np.sqrt(2), np.pi])[: mesh.dim()]
    reference = geometry.shapes.evaluate_gradients(centre)[..., 0].T

    def integrate_gradients(part: slice) -> tuple[np.ndarray, np.ndarray]:
        inverse, det = geometry[part].compute_metric(centre)
        gradients = reference @ (direction @ inverse[:, :, 0] * det)
        return gradients, abs(gradients)

    sums, sizes = space.sum_tiles(integrate_gradients, rows=slice(len(mesh.t)))
    folded = (abs(sums) > _PATCH_TEST_RTOL * sizes) & ~space.on_boundary
    if folded.any():
        vertex = np.argmax(folded)
        raise EstimationError(
            f"Cells overlap at vertex {vertex}, {space.points[:, vertex]}: one is folded over or "
            "listed twice, so the mesh is not that of a domain. Repair it, or mesh again."
        )
