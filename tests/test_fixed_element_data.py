"""Data that `system` puts into an element of its own, whose error a higher degree cannot see."""

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad

import gpfem
from gpfem.testing.domains import create_square
from gpfem.testing.scoring import compute_scores

P1, P2 = skfem.ElementTriP1(), skfem.ElementTriP2()


def evaluate_solution(x):
    return np.sin(x[0] + 2 * x[1])


def interpolate_load(basis):
    linear = basis.with_element(P1)
    return linear.interpolate(5 * evaluate_solution(linear.doflocs))


def project_load(basis):
    linear = basis.with_element(P1)
    return linear.interpolate(linear.project(lambda x: 5 * evaluate_solution(x)))


def average_load(basis):
    constant = skfem.Basis(basis.mesh, skfem.ElementTriP0(), quadrature=basis.quadrature)
    return constant.interpolate(constant.project(lambda x: 5 * evaluate_solution(x)))


@pytest.mark.slow
@pytest.mark.parametrize("build_load", [interpolate_load, project_load, average_load])
@pytest.mark.parametrize("size", [6, 16])
def test_the_band_covers_the_error_of_the_load(build_load, size):
    def system(basis):
        A = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v))).assemble(basis)
        b = skfem.LinearForm(lambda v, w: w.f * v).assemble(basis, f=build_load(basis))
        return skfem.condense(A, b, evaluate_solution(basis.doflocs), D=basis.get_dofs())

    u = gpfem.solve(system, basis=skfem.Basis(create_square(size), P2))
    scores = compute_scores(u, evaluate_solution)
    assert scores.coverage >= 0.95
    assert 0.8 <= scores.effectivity <= 1.5
