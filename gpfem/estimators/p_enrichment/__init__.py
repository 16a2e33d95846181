"""The error estimate from Lagrange elements of a higher degree."""
