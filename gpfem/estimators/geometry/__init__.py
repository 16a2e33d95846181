"""The error from the gap between a mesh and its exact, curved domain."""

from .estimate import (
    GEOMETRY,
    RECONSTRUCTION,
    GeometryEstimate,
    add_geometry_error,
    estimate_on_domain,
)
from .identified import identify_curved_model
from .materials import find_interface_domain
from .solutions import CurvedEnrichment, CurvedSolution, build_solution_mesh, compare_solutions

__all__ = [
    "GEOMETRY",
    "RECONSTRUCTION",
    "CurvedEnrichment",
    "CurvedSolution",
    "GeometryEstimate",
    "add_geometry_error",
    "build_solution_mesh",
    "compare_solutions",
    "estimate_on_domain",
    "find_interface_domain",
    "identify_curved_model",
]
