"""Sequences of meshes: refinement studies, and solving to a tolerance."""
