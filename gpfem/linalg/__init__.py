"""Factorisations and two-level iteration. Knows no meshes."""
