"""Curves and surfaces in a space of higher dimension."""

from dataclasses import replace

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad

import gpfem
from gpfem.testing.domains import create_line, create_quad_square, create_square
from gpfem.testing.scoring import build_quadrature_basis, compute_derived_coverage, compute_scores

AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]


def embed_mesh(mesh, gdim=3):
    """A flat `mesh`, rotated into space, and the orthonormal axes of its plane."""
    axes = np.linalg.qr(AXES[:gdim, :gdim])[0][:, : mesh.dim()]
    return replace(mesh, doflocs=axes @ mesh.doflocs), axes


def build_problem(axes):
    """u = exp(k·x), with k in the plane: the system, the solution and its gradient."""
    k = axes @ [2.0, -1.0][: axes.shape[1]]

    def exact(x):
        return np.exp(np.tensordot(k, x, 1))

    def system(basis):
        A = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v))).assemble(basis)
        b = skfem.LinearForm(lambda v, w: -(k @ k) * exact(w.x) * v).assemble(basis)
        return skfem.condense(A, b, exact(basis.doflocs), D=basis.get_dofs())

    return system, exact, lambda x: np.multiply.outer(k, exact(x))


@pytest.mark.parametrize(
    ("mesh", "element", "gdim"),
    [
        (create_square(8), skfem.ElementTriP1(), 3),
        (create_square(6), skfem.ElementTriP2(), 3),
        (create_quad_square(8), skfem.ElementQuad1(), 3),
        (create_line(10), skfem.ElementLineP1(), 2),
        (create_line(10), skfem.ElementLineP2(), 3),
    ],
)
def test_bars_are_calibrated_on_a_tilted_mesh(mesh, element, gdim):
    mesh, axes = embed_mesh(mesh, gdim)
    system, exact, gradient = build_problem(axes)
    u = gpfem.solve(system, basis=skfem.Basis(mesh, element))
    assert not compute_scores(u, exact).list_missed_targets("function")
    assert compute_derived_coverage(u, lambda u, _: grad(u), gradient) >= 0.9


def test_a_point_off_the_surface_is_refused():
    mesh, axes = embed_mesh(create_square(4))
    u = gpfem.solve(build_problem(axes)[0], basis=skfem.Basis(mesh, skfem.ElementTriP1()))
    with pytest.raises(ValueError, match="outside the mesh"):
        u.posterior.std(axes @ [0.3, 0.4] + 0.01 * np.cross(*axes.T))


def test_matrices_are_refused_with_the_function_form():
    mesh, axes = embed_mesh(create_square(4))
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    u = gpfem.solve(*build_problem(axes)[0](basis), basis=basis)
    with pytest.raises(gpfem.EstimationError, match=r"(?s)surface.*system\(basis\)"):
        u.posterior.std()


@pytest.mark.slow
def test_study_adapt_and_export_work_on_a_surface(tmp_path):
    mesh, axes = embed_mesh(create_square(4))
    system, exact, _ = build_problem(axes)
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    level = gpfem.study(system, basis=basis, levels=3, exact=exact).levels[-1]
    assert level.errors["L2"] == pytest.approx(level.true_errors["L2"], rel=0.3)
    u = gpfem.adapt(system, basis=basis, norm="L2", atol=0.01)
    fine, x = build_quadrature_basis(u.posterior.basis)
    assert np.sum(fine.dx * (fine.interpolate(np.asarray(u)) - exact(x)) ** 2) < 0.01**2
    u.posterior.save(tmp_path / "surface.vtu")
    assert gpfem.load_mesh(tmp_path / "surface.vtu").gdim() == 3
