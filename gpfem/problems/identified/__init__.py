"""Identify a boundary-value problem from its matrices, or refuse.

`model` directs the steps. From A come the operator (`coefficients`, `materials`) and any Robin
term (`robin`). From b then come the `loads`, and from x the `dirichlet` data between the nodes.
"""

from .coefficients import FitOptions
from .errors import UnrecognisedError
from .model import IdentifiedModel

__all__ = ["FitOptions", "IdentifiedModel", "UnrecognisedError"]
