"""Gaussians, kernels and conditioning, and the vocabulary of meshless problems."""

from .algorithm import coarse_to_fine, fixed, greedy, infer
from .errors import average_case_error, worst_case_error
from .functionals import at
from .kernels import Wiener
from .operators import Field, Heat, NormalDerivative, Wave
from .quadrature import integral, weak
from .trial import Projection, chebyshev, fourier, splines

__all__ = [
    "Field",
    "Heat",
    "NormalDerivative",
    "Projection",
    "Wave",
    "Wiener",
    "at",
    "average_case_error",
    "chebyshev",
    "coarse_to_fine",
    "fixed",
    "fourier",
    "greedy",
    "infer",
    "integral",
    "splines",
    "weak",
    "worst_case_error",
]
