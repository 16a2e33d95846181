"""Levels, thresholds, draws and seeds, as every kind of posterior takes them."""

from numbers import Integral, Real

import numpy as np
from scipy.special import ndtr, ndtri

type Seed = int | np.random.SeedSequence | np.random.Generator | None


def get_interval_quantile(level: object) -> float:
    """The half-width of the central interval with probability `level`, in standard deviations."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(
            f"level must be a probability such as 0.95, not {level!r}; points come second."
        )
    return float(ndtri((1 + float(level)) / 2))


def check_draws(size: object, name: str = "size", least: int = 0) -> None:
    """Raise unless `size` is an integer of at least `least`."""
    if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < least:
        raise ValueError(f"{name} must be a number of draws such as 100, not {size!r}.")


def compute_excess(mean: np.ndarray, threshold: object) -> np.ndarray:
    """How far the mean lies above a threshold."""
    if not (isinstance(threshold, Real) and np.isfinite(float(threshold))):
        raise ValueError(f"threshold must be one finite real number, not {threshold!r}.")
    if np.iscomplexobj(mean):
        raise ValueError("A complex field cannot exceed a threshold. Draw samples instead.")
    return mean - float(threshold)


def compute_positive_probability(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The probability that a normal variable is above zero, even where `std` is zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(ndtr(mean / std))


def create_generator(seed: Seed) -> np.random.Generator:
    """Without a `seed`, the same numbers on every call."""
    return np.random.default_rng(0 if seed is None else seed)
