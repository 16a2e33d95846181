"""Exceptions that several packages raise."""

SERIAL_ROUTE = "Solve on the serial mesh, without mesh.distributed()."  # the remedy under MPI


class EstimationError(ValueError):
    """gpfem cannot give a calibrated error estimate. The finite-element solution remains valid."""


class TooCoarseError(EstimationError):
    """The mesh resolves too little of the solution for its error to be estimated."""
