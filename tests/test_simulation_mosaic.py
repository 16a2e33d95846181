"""Mixed Poisson across a high contrast, against Lagrange elements on a graded mesh."""

import numpy as np
import pytest
import skfem
from skfem.helpers import div, dot

import gpfem
from gpfem.testing.domains import create_square
from gpfem.testing.engineering import EngineeringProblem, build_mosaic_system
from gpfem.testing.scoring import build_quadrature_basis

BASIS = skfem.Basis(create_square(16), skfem.ElementTriRT1() * skfem.ElementTriP0())


def build_mixed_system(conductivities):
    @skfem.BilinearForm
    def form(s, u, t, v, w):
        k = conductivities[tuple((np.asarray(w.x) * len(conductivities)).astype(int))]
        return dot(s, t) / k + div(s) * v + div(t) * u

    return lambda basis: (
        form.assemble(basis),
        skfem.LinearForm(lambda t, v, _: -v).assemble(basis),
    )


@pytest.mark.slow
def test_mosaic_is_covered():
    system = build_mixed_system(np.exp(3 * np.random.default_rng(1).normal(size=(8, 8))))
    primal = EngineeringProblem("", build_mosaic_system(1, 8, 3), create_square, (16,), blocks=8)
    points = build_quadrature_basis(BASIS.split_bases()[1], 2)[1].reshape(2, -1)
    reference = primal.compute_reference(16)(points)
    simulated = gpfem.run_simulation(lambda basis: gpfem.solve(*system(basis)), basis=BASIS)
    for u in gpfem.solve(system, basis=BASIS), simulated:
        potential = u.posterior.split()[1]
        error, std = reference - potential.mean(points), potential.std(points)
        assert np.mean(abs(error) <= 1.96 * std) >= 0.95
        assert 0.8 < np.linalg.norm(std) / np.linalg.norm(error) < 1.5


@pytest.mark.slow
def test_extreme_checkerboard_is_refused():
    u = gpfem.solve(build_mixed_system(np.array([[1e6, 1], [1, 1e6]])), basis=BASIS)
    with pytest.raises(gpfem.EstimationError, match="touch at a single vertex"):
        _ = u.posterior
