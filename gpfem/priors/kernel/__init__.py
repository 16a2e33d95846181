"""Kernel priors on a mesh: exact where dense matrices fit, and as series of waves elsewhere."""
