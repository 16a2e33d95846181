"""Curves and surfaces in space are exported and drawn with their own coordinates."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import skfem
from test_export import compute_sizes, export_grid, solve_posterior

# Orthonormal columns, so that lengths and areas are those of the flat mesh.
FRAME = np.array([[1, 2], [2, 1], [2, -2]]) / 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [skfem.MeshLine1, skfem.MeshTri1, skfem.MeshQuad1])
def test_an_embedded_mesh_keeps_its_coordinates(kind, tmp_path):
    flat = kind().refined(3)
    dim = flat.dim()
    mesh = kind(FRAME[:, :dim] @ flat.p, flat.t)
    posterior = solve_posterior(mesh, mesh.elem())
    grid = export_grid(posterior, tmp_path / "u.vtu", order=2)
    assert compute_sizes(grid, dim).sum() == pytest.approx(1)
    np.testing.assert_allclose(grid.points[: mesh.nvertices], mesh.p.T, atol=1e-14)
    np.testing.assert_allclose(grid["mean"][: mesh.nvertices], posterior.mean(), atol=1e-12)
    plt.switch_backend("agg")
    figure = posterior.plot()
    figure.canvas.draw()
    assert [ax.name for ax in figure.axes[:2]] == ["3d", "3d"]
    plt.close(figure)
