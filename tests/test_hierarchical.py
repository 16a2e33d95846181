"""scikit-fem's hierarchical elements, from matrices, against exact solutions."""

import numpy as np
import pytest
import skfem
from skfem.models import laplace

import gpfem


def evaluate_exact(x):
    return np.prod(np.sin(np.pi * x), axis=0) + x[0]


@pytest.mark.parametrize(
    ("mesh", "element"),
    [
        (skfem.MeshLine().refined(3), skfem.ElementLinePp(3)),
        (skfem.MeshTri().refined(3), skfem.ElementTriP(2)),
        (skfem.MeshTri().refined(2), skfem.ElementTriP(3)),
        (skfem.MeshQuad().refined(2), skfem.ElementQuadP(3)),
        (skfem.MeshTet().refined(2), skfem.ElementTetP(2)),
    ],
)
def test_the_error_is_covered(mesh, element):
    basis, dim = skfem.Basis(mesh, element), mesh.dim()
    load = skfem.LinearForm(lambda v, w: dim * np.pi**2 * (evaluate_exact(w.x) - w.x[0]) * v)
    A, b, x = laplace.assemble(basis), load.assemble(basis), basis.project(lambda x: x[0])
    u = gpfem.solve(*skfem.condense(A, b, x=x, D=basis.get_dofs()), basis=basis)
    points = np.random.default_rng(0).random((dim, 1000))
    error, std = evaluate_exact(points) - basis.probes(points) @ u, u.posterior.std(points)
    assert np.mean(abs(error) <= 1.96 * std) >= 0.95
    assert 0.8 <= np.linalg.norm(std) / np.linalg.norm(error) <= 1.5
    # Without points, the values are coefficients in the user's basis.
    np.testing.assert_allclose(
        u.posterior.sample(400).mean(axis=0), u, atol=u.posterior.std().max()
    )
    assert u.posterior.std().max() < 0.2 * abs(u).max()


def test_constraining_part_of_an_edge_is_refused():
    basis = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP(3))
    A, dofs = laplace.assemble(basis), basis.get_dofs()
    D = np.setdiff1d(dofs.all(), basis.facet_dofs[1])
    u = gpfem.solve(*skfem.condense(A, basis.ones(), D=D), basis=basis)
    with pytest.raises(gpfem.EstimationError, match="constrained DOFs are not all those"):
        _ = u.posterior
