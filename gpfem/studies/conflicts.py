"""Detect levels whose credible intervals contradict each other."""

import numpy as np

from ..posterior.posterior import Posterior, get_estimate
from .common import Z95
from .level import StudyLevel

_POINT_COUNT = 1000  # gives the fraction of disjoint intervals to 1%
_MAX_DISJOINT_FRACTION = 0.1  # each of two 95% intervals may miss at 5% of the points
_VOLUME_RTOL = 1e-9  # a larger change of the domain's size is not a rounding error


def find_conflict(coarse: StudyLevel, fine: StudyLevel) -> str | None:
    """Say which 95% bands do not overlap, and so cannot both hold one solution."""
    disjoint = [
        f"the intervals of {name}"
        for name in coarse.functionals
        if abs(coarse.values[name] - fine.values[name]) > coarse.errors[name] + fine.errors[name]
    ]
    pairs = zip(coarse.posterior.split(), fine.posterior.split(), strict=True)
    is_mode = (
        "eigenvalue" in coarse.functionals
    )  # whose sign, or rotation if repeated, is arbitrary
    fraction = 0 if is_mode else max(_compute_disjoint_fraction(*pair) for pair in pairs)
    if fraction > _MAX_DISJOINT_FRACTION:
        disjoint.append(f"the bands at {fraction:.0%} of the points tried")
    if not disjoint:
        return None
    growth = fine.volume / coarse.volume - 1
    cause = (
        f"The domain's size changes by {growth:+.2g} of itself: check that the meshes are of one "
        "domain, and pass its curved boundaries as geometry=."
        if abs(growth) > _VOLUME_RTOL
        else "Either the problem changes with the mesh, as a stabilisation or a jagged interface "
        "does, or the coarser mesh misses a feature altogether."
    )
    return (
        f"The levels with {coarse.dofs:,} and {fine.dofs:,} DOFs contradict each other: "
        f"{' and '.join(disjoint)} do not overlap. {cause}"
    )


def _compute_disjoint_fraction(coarse: Posterior, fine: Posterior) -> float:
    """The fraction of random points inside both meshes at which the intervals are disjoint."""
    space, rng = get_estimate(coarse).field.trial, np.random.default_rng(0)
    corners = space.mesh.refdom.p
    X = corners @ rng.dirichlet(np.ones(corners.shape[1]), _POINT_COUNT).T
    x = space.geometry[rng.integers(space.mesh.nelements, size=_POINT_COUNT)].map_paired_points(X)
    x = x[:, get_estimate(fine).field.trial.locate_points.walk_to_points(x)[0] >= 0]
    if not x.size:
        return 1.0
    return float(np.mean(abs(coarse.mean(x) - fine.mean(x)) > Z95 * (coarse.std(x) + fine.std(x))))
