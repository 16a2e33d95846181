"""Priors on the true solution, and the recovery prior built from them."""

from .kernel.meshless import projection
from .recovery import RecoveryPrior

__all__ = ["RecoveryPrior", "projection"]
