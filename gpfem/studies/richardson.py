"""Richardson extrapolation and the Grid Convergence Index, as in Celik et al. (2008)."""

from dataclasses import dataclass
from math import nan

import numpy as np
from numpy.typing import ArrayLike

_SAFETY_FACTORS = 3.0, 1.25  # Roache's, for an assumed order and for an observed one
_CONSTANT_RTOL = 1e-12  # a smaller change of the quantity is a rounding error
_MIN_ORDER = 1e-9  # brackets the observed order away from the pole at zero


@dataclass(frozen=True)
class Richardson:
    """What the finest three values of a quantity say about its limit.

    Attributes
    ----------
    kind : {"monotone", "oscillating", "diverging", "constant"}
        Unless it is "monotone", all that follows `value` is NaN.
    value
        On the finest mesh.
    order, extrapolated
        The p and the f₀ of f = f₀ + C hᵖ.
    half_width
        The GCI in the quantity's own units.
    """

    kind: str
    value: float
    order: float = nan
    extrapolated: float = nan
    half_width: float = nan

    @property
    def gci(self) -> float:
        """The fine-grid index: `half_width` as a share of `value`."""
        return self.half_width / abs(self.value) if self.value else self.half_width * np.inf

    def __str__(self) -> str:
        if self.kind != "monotone":
            return f"{self.kind}, so no order and no GCI"
        return (
            f"order {self.order:.2f}, extrapolated {self.extrapolated:.7g}, "
            f"GCI {100 * self.gci:.3g}% (± {self.half_width:.2g})"
        )


def richardson(h: ArrayLike, values: ArrayLike, *, order: float | None = None) -> Richardson:
    """Extrapolate a quantity from the finest three meshes, with a safety factor of 1.25.

    Parameters
    ----------
    h, values : (meshes,) arrays
        Cell sizes, in any order and any ratios, and the quantity on each mesh.
    order
        For two meshes only: the order to assume. The safety factor is then 3.
    """
    from scipy.optimize import brentq

    h, f = np.asarray(h, float), np.asarray(values, float)
    if h.ndim != 1 or h.shape != f.shape or not np.isfinite(np.append(h, f)).all():
        raise ValueError(f"Give one finite value for each cell size, not h={h} and values={f}.")
    if len(np.unique(h[h > 0])) < len(h):
        raise ValueError(f"Cell sizes must be positive and differ from each other, not {h}.")
    if not (len(h) > 2 if order is None else len(h) == 2 and order > 0):
        raise ValueError(
            f"Got {len(h)} meshes and order={order}. Give three or more, which show the order, "
            "or two and a positive order= to assume."
        )
    finest = np.argsort(h)[:3]
    steps, changes, value = np.diff(np.log(h[finest])), np.diff(f[finest]), float(f[finest[0]])
    if abs(changes[0]) <= _CONSTANT_RTOL * abs(f[finest]).max():
        return Richardson("constant", value)
    safety = _SAFETY_FACTORS[order is None]
    if order is None:
        ratio = changes[1] / changes[0]
        if ratio < 0:
            return Richardson("oscillating", value)

        def compute_misfit(p: float) -> float:
            return np.expm1(p * steps[1]) / -np.expm1(-p * steps[0]) - ratio

        # The usual iteration takes an absolute value, and so finds an order where there is none.
        if compute_misfit(_MIN_ORDER) >= 0:
            return Richardson("diverging", value)
        order = float(brentq(compute_misfit, _MIN_ORDER, 1 + np.log1p(ratio) / steps[1]))
    rest = float(-changes[0] / np.expm1(order * steps[0]))
    return Richardson("monotone", value, order, value + rest, safety * abs(rest))
