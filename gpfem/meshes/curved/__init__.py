"""Reconstruction of the curves and surfaces that a mesh's facets approximate."""
