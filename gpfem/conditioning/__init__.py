"""Conditioning a finite-element posterior on sensor readings."""
