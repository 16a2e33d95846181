"""Error bars for whole simulations: time loops, nonlinear iterations and coupled solves."""

from .entry import run_simulation

__all__ = ["run_simulation"]
