"""Two measures of a numerical method, after Oates, "Probabilistic Numerical Methods", part 1.

A linear method estimates a quantity Q[u] by ``weights @ A[u]`` from information A. Its error is
the functional ``Q - weights @ A``.
"""

import numpy as np

from .functionals import Functionals
from .kernels import Kernel
from .process import GaussianProcess


def average_case_error(prior: GaussianProcess, error: Functionals) -> np.ndarray:
    """The root mean square of each functional in `error` over draws from `prior`, ``(n,)``."""
    return np.hypot(prior.mean(error), prior.std(error))


def worst_case_error(kernel: Kernel, error: Functionals) -> np.ndarray:
    """Each functional's largest value on the unit ball of the kernel's Hilbert space, ``(n,)``.

    That is the norm of its representer, whose square is L k L'.
    """
    return GaussianProcess(kernel).std(error)
