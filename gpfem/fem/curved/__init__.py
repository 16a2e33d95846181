"""The exact domain of a mesh, and the maps between the two."""

from .corners import find_sharp_vertices
from .domain import CurvedDomain, check_geometry, reconstruct_domain

__all__ = ["CurvedDomain", "check_geometry", "find_sharp_vertices", "reconstruct_domain"]
