"""Evaluate a field at points that may lie in any rank's part of the mesh."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ..fem.space import Space
from .partition import get_mesh_partition


def evaluate_at_points(
    space: Space, evaluate: Callable[[np.ndarray], ArrayLike], points: ArrayLike
) -> np.ndarray:
    """The values (..., n) at this rank's `points` (dim, n), by `evaluate` on a rank that has each.

    Raises
    ------
    ValueError
        If a point is in no rank's part.
    """
    communicator, locator = get_mesh_partition(space).communicator, space.locate_points

    def evaluate_inside(x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        indices = np.flatnonzero(locator.find_cells(x)[0] >= 0)
        return indices, np.asarray(evaluate(x[:, indices])) if len(indices) else None

    x = locator.validate_points(points)
    inside, local_values = evaluate_inside(x)
    outside = np.delete(np.arange(x.shape[1]), inside)
    queries = communicator.gather_values(x[:, outside])
    queries[communicator.rank] = x[:, :0]
    replies = communicator.exchange_values([evaluate_inside(query) for query in queries])
    parts = [(outside[indices], values) for indices, values in replies] + [(inside, local_values)]
    found, first = np.unique(np.concatenate([part[0] for part in parts]), return_index=True)
    if len(found) < x.shape[1]:
        index = np.delete(np.arange(x.shape[1]), found)[0]
        raise ValueError(
            f"Point {index}, {x[:, index]}, is outside the mesh on all ranks. Leave it out, or "
            "check that points are (dim, n) in mesh units."
        )
    if not len(found):
        return np.asarray(evaluate(x))
    return np.concatenate([values for _, values in parts if values is not None], -1)[..., first]
