"""Two older ways to an interval, for comparison. Each returns the solution and its posterior."""

from types import SimpleNamespace

import numpy as np
import skfem
from baseline_solver import solve_baseline

import gpfem
from gpfem.fem.space import Space


class Recovery:
    """Zienkiewicz–Zhu gradient recovery for linear elements, with the methods that scoring needs.

    The recovered gradient G integrates to a quadratic, which exceeds u_h by
    Σ φᵢ(x) Gᵢ·(x - xᵢ) / 2. The interval is the root mean square of that on each cell.
    """

    def __init__(self, basis, u):
        self.basis, self._space = basis, Space.from_basis(basis)
        G = np.array([basis.project(gradient) for gradient in basis.interpolate(u).grad])
        fine = skfem.Basis(basis.mesh, basis.elem, intorder=4)
        x = np.asarray(fine.global_coordinates())
        moments = fine.interpolate((G * basis.doflocs).sum(axis=0))
        excess = (sum(fine.interpolate(g) * xi for g, xi in zip(G, x, strict=True)) - moments) / 2
        self._cells = np.sqrt((fine.dx * excess**2).sum(axis=1) / fine.dx.sum(axis=1))
        self._total = self._cells @ fine.dx.sum(axis=1)

    def std(self, points=None):
        if points is None:
            return self._space.sum_at_nodes(self._cells) / self._space.sum_at_nodes(1)
        return self._cells[self._space.locate_points(points)[0]]

    def functional(self, _):
        """For ∫ u, with the errors of all cells in step."""
        return SimpleNamespace(std=lambda: self._total)


def solve_with_recovery(system, basis):
    u = solve_baseline(*system(basis))
    return u, Recovery(basis, u)


def solve_with_matern(system, basis):
    """Proposition 5 as published: a Matérn kernel, here fitted to u_h, and the L2 projection."""
    u = gpfem.solve(system, basis=basis, prior=gpfem.Matern(nu=1.5), projection="l2")
    return u, u.posterior


BASELINES = {"Zienkiewicz–Zhu": solve_with_recovery, "Matérn, L2": solve_with_matern}
