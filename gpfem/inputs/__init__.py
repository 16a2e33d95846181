"""Uncertain inputs, for ``gpfem.solve(..., inputs={name: input})``."""

from .kinds import Amplitudes, Coefficient, Dirichlet, Flux, Level, Parameter, Source, Uniform

__all__ = [
    "Amplitudes",
    "Coefficient",
    "Dirichlet",
    "Flux",
    "Level",
    "Parameter",
    "Source",
    "Uniform",
]
