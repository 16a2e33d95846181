"""The `Posterior` facade, and the inference behind it for each kind of prior."""

from .posterior import (
    Posterior,
    build_posterior,
    get_estimate,
    get_random_field,
    get_series_inference,
)
from .sequence import PosteriorSequence

__all__ = [
    "Posterior",
    "PosteriorSequence",
    "build_posterior",
    "get_estimate",
    "get_random_field",
    "get_series_inference",
]
