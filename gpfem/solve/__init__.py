"""`skfem.solve`, with a posterior attached to the solution."""

from .entry import solve
from .solution import Solution

__all__ = ["Solution", "solve"]
