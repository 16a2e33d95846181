"""A unit source on a wire through the unit cube, against its Fourier series."""

import numpy as np
import pytest
import skfem
from skfem.models import laplace, unit_load

import gpfem

ODD = np.arange(1, 200, 2)


def evaluate_exact(points):
    """A sine series in x and z, whose coefficients solve an ODE in y exactly."""
    m, n, (x, y, z) = ODD[:, None, None], ODD[None, :, None], points
    k, distance = np.pi * np.hypot(m, n), abs(y - 0.5)
    green = (np.exp(-k * distance) - np.exp(-k * (1 - distance))) / (2 * k * (1 + np.exp(-k)))
    modes = np.sin(m * np.pi / 2) * np.sin(m * np.pi * x) * np.sin(n * np.pi * z)
    return (8 / (n * np.pi) * modes * green).sum(axis=(0, 1))


def compute_exact_integral():
    m, n = ODD[:, None], ODD[None]
    k = np.pi * np.hypot(m, n)
    return (
        32 * np.sin(m * np.pi / 2) / (m * n**2 * np.pi**3) * (1 - 1 / np.cosh(k / 2)) / k**2
    ).sum()


def create_basis(n):
    mesh = skfem.MeshTet.init_tensor(*[np.linspace(0, 1, n + 1)] * 3)
    mesh = mesh.with_paths({"wire": lambda x: np.hypot(x[0] - 0.5, x[1] - 0.5) < 1e-9})
    return skfem.Basis(mesh, skfem.ElementTetP1())


def system(basis):
    load = unit_load.assemble(skfem.EdgeBasis(basis.mesh, basis.elem, edges="wire"))
    return skfem.condense(laplace.assemble(basis), load, D=basis.get_dofs())


@pytest.mark.slow
def test_the_error_of_a_line_load_is_covered():
    posterior = gpfem.solve(system, basis=create_basis(8)).posterior
    points = np.random.default_rng(0).random((3, 500))
    error, std = evaluate_exact(points) - posterior.mean(points), posterior.std(points)
    assert np.mean(abs(error) <= 1.96 * std) >= 0.95
    assert 0.8 <= np.linalg.norm(std) / np.linalg.norm(error) <= 1.5


@pytest.mark.slow
def test_a_study_keeps_the_wire():
    study = gpfem.study(system, create_basis(4), levels=2, functionals={"integral": unit_load})
    for level in study.levels:
        lower, upper = level.functionals["integral"].interval(0.95)
        assert 0.02 < lower < compute_exact_integral() < upper


def test_from_matrices_a_line_load_is_refused():
    basis = create_basis(8)
    with pytest.raises(gpfem.EstimationError, match="source varies too fast"):
        _ = gpfem.solve(*system(basis), basis=basis).posterior
