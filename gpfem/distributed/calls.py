"""Calls of a user's function of a basis, in which one rank's exception blocks no other rank."""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ..fem.parts import suppress_warnings
from ..fem.types import Basis
from .communicator import Communicator
from .meshes import build_local_basis, get_communicator

# After an exception, a collective call's timeout: in seconds, plus this multiple of its dry run.
_MIN_TIMEOUT, _TIMEOUT_FACTOR = 10.0, 10


def call_collectively[T](function: Callable[[Basis], T], basis: Basis) -> T:
    """Call `function` with a distributed `basis`, after a dry run on this rank's cells alone.

    scikit-fem's assembly is collective, so a rank that raised in it would block the others. The dry
    run raises first. If it fails alike on all ranks, the function may just need PETSc's matrices.
    """
    communicator, error = get_communicator(basis.mesh), None
    start = time.monotonic()
    with communicator.share_errors():
        try:
            with suppress_warnings():
                communicator.call_function(function, build_local_basis(basis))
        except Exception as local_error:
            error = local_error
        if len(set(communicator.gather_values(type(error).__name__))) > 1 and error:
            raise error
    with communicator.share_errors():
        timeout = _MIN_TIMEOUT + _TIMEOUT_FACTOR * (time.monotonic() - start)
        return communicator.call_function(function, basis, timeout=timeout)


def call_in_lockstep[T](
    communicator: Communicator, task: Callable[[Callable], T], function: Callable
) -> T:
    """Return ``task(function)``, which calls `function` a different number of times on each rank.

    The function may call ``skfem.allreduce``, so a rank that has finished repeats its last call
    until all have.
    """
    last_basis = None

    def call_function(basis: Basis) -> object:
        nonlocal last_basis
        last_basis = basis
        communicator.reduce_value(True, np.maximum)
        return communicator.call_function(function, basis)

    with communicator.share_errors():
        result = task(call_function)
        while communicator.reduce_value(False, np.maximum):
            with suppress(Exception), suppress_warnings():
                communicator.call_function(function, last_basis)
        return result
