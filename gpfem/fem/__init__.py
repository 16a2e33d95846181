"""Finite-element spaces, fields and assembled systems."""
