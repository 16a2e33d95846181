"""Identify a standard problem on any element from its matrices, or refuse.

The `operators` have constant coefficients on each named subdomain, and the `loads` and `dirichlet`
data are polynomials. The result is assembled with the user's element on finer meshes.
"""

from .model import StandardMatrices, StandardProblem
from .operators import Equations

__all__ = ["Equations", "StandardMatrices", "StandardProblem"]
