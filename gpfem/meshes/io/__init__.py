"""Mesh file readers."""
