"""Algorithm 1: a policy picks observations until a criterion stops it."""

import warnings
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from .functionals import Where, build_functionals, evaluate_observations
from .functions import Function, as_points
from .operators import Operator
from .process import GaussianProcess

# (belief, step) -> the arguments of `condition`, or None when there is nothing left to observe.
Policy = Callable[[GaussianProcess, int], tuple | None]


def infer(
    gp: GaussianProcess,
    policy: Policy,
    *,
    stop: Callable[[GaussianProcess], bool] | None = None,
    max_steps: int = 1000,
) -> GaussianProcess:
    """Condition `gp` on what `policy` picks, until ``stop(gp)`` holds or the policy runs out.

    ``policy(gp, step)`` returns the arguments of `GaussianProcess.condition`, or None. Each step
    adds one block to the Cholesky factor. Ending with `stop` unmet, or at `max_steps`, warns.
    """
    step = 0
    while not (stop and stop(gp)):
        observation = policy(gp, step)
        if observation is None or step == max_steps:
            if stop or observation is not None:
                message = f"Unfinished after {step} steps. Offer more points, or raise max_steps."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            break
        gp, step = gp.condition(*observation), step + 1
    return gp


def fixed(*observations: tuple) -> Policy:
    """Make the given observations, each the arguments of `condition`, in turn."""
    return lambda gp, step: observations[step] if step < len(observations) else None


def greedy(points: Where, values: Function, *, operator: Operator | None = None) -> Policy:
    """Observe exactly, one at a time, the candidate whose variance is largest."""
    L, y = build_functionals(points, operator), evaluate_observations(points, values)

    def select_observation(gp: GaussianProcess, step: int) -> tuple | None:
        best = np.argmax(gp.std(L))
        return (L[best], y[best]) if step < len(y) else None

    return select_observation


def coarse_to_fine(
    points: ArrayLike, values: Function, *, operator: Operator | None = None
) -> Policy:
    """Observe exactly ever denser, evenly spread subsets of `points`, doubling their number."""
    L, y = build_functionals(points, operator), evaluate_observations(points, values)
    x = as_points(points)

    def select_observation(gp: GaussianProcess, step: int) -> tuple | None:
        rows = list(islice(_iterate_farthest_first(x), 2**step - 1, 2 ** (step + 1) - 1))
        return (L[rows], y[rows]) if rows else None

    return select_observation


def _iterate_farthest_first(x: np.ndarray) -> Iterator[int]:
    """From the middle, always the point farthest from those taken."""
    best = np.linalg.norm(x.T - x.mean(axis=1), axis=1).argmin()
    distance = np.full(x.shape[1], np.inf)
    for _ in range(x.shape[1]):
        yield int(best)
        distance = np.minimum(distance, np.linalg.norm(x.T - x[:, best], axis=1))
        distance[best] = -1.0
        best = distance.argmax()
