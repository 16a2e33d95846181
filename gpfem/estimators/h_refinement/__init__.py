"""The error estimate from the same element on a finer mesh."""
