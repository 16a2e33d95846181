"""Detect a solve whose matrix or load was built from an earlier solve's result.

Such a step inherits errors that its own band does not contain. Arrays cannot carry that fact, since
SciPy's products and NumPy's assignments bypass every hook of a subclass. So `tracing` follows the
arguments backwards through the caller's source, and `evidence` looks for the usual time step in the
numbers, for code that has no source.
"""

from .tracking import track_provenance

__all__ = ["track_provenance"]
