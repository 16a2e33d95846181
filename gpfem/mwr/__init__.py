"""Projections onto the trial space (Definition 2 of the paper)."""
