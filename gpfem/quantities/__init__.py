"""Quantities that are not linear in the solution, or that need its equations."""
