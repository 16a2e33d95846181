"""Pictures show the posterior's own numbers, and need neither a display nor OpenGL."""

import os
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import skfem
from scipy.stats import norm
from test_export import UNIT, get_posterior, solve_darcy, solve_posterior


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def get_colour_ranges(figure):
    """The range of each colour bar, by its label."""
    figure.canvas.draw()
    return {ax.get_ylabel(): ax.get_ylim() for ax in figure.axes if ax.get_label() == "<colorbar>"}


def test_a_line_has_its_mean_band_and_samples():
    posterior = get_posterior("line 1")  # numbered from right to left
    top, bottom = posterior.plot(samples=2).axes
    x, mean = top.lines[0].get_xydata()[:-1].T
    assert len(x) > 100 and (np.diff(x) > 0).all() and (x[0], x[-1]) == (0, 1)
    np.testing.assert_allclose(mean, np.interp(x, UNIT, posterior.mean()[::-1]), atol=1e-12)
    draws = np.array([line.get_ydata()[:-1] for line in top.lines[1:]])
    np.testing.assert_allclose(draws, posterior.sample(2, x), atol=1e-12)
    x, y = bottom.collections[0].get_paths()[0].vertices.T
    np.testing.assert_allclose(abs(y), norm.ppf(0.975) * posterior.std(x), atol=1e-12)
    assert [t.get_text() for t in top.get_legend().get_texts()] == ["mean", "95% band", "samples"]


def test_a_gap_in_a_line_stays_empty():
    mesh = skfem.MeshLine(np.linspace(0, 1, 11)).remove_elements(np.array([4, 5]))
    top = solve_posterior(mesh, skfem.ElementLineP1()).plot().axes[0]
    spans = [path.get_extents().intervalx for path in top.collections[0].get_paths()]
    np.testing.assert_allclose(spans, [[0, 0.4], [0.6, 1]])


def test_a_complex_line_has_both_parts():
    figure = solve_posterior(skfem.MeshLine(UNIT), skfem.ElementLineP1(), 1 + 2j).plot()
    real, imaginary = (ax.lines[0].get_ydata() for ax in figure.axes[:2])
    assert np.nanmax(real) > 1
    np.testing.assert_allclose(imaginary, 2 * real)


@pytest.mark.parametrize("name", ["tri 1", "quad 1", "tet 1", "hex 1"])
@pytest.mark.slow
def test_the_mean_is_drawn_beside_the_std(name):
    posterior = get_posterior(name)
    ranges = get_colour_ranges(posterior.plot())
    assert list(ranges) == ["mean", "std"]
    assert ranges["mean"] == pytest.approx((0, posterior.mean().max()))
    mesh = posterior.basis.mesh
    between = posterior.std(mesh.p[:, mesh.t].mean(axis=1)).max()
    assert ranges["std"][0] == 0 and posterior.std().max() < between < 1.05 * ranges["std"][1]


@pytest.mark.parametrize(
    ("name", "factors"),
    [("vector", ["mean[0]", "mean[1]"]), ("complex", ["mean, real", "mean, imaginary"])],
)
@pytest.mark.slow
def test_each_part_has_a_panel(name, factors):
    ranges = get_colour_ranges(get_posterior(name).plot())
    assert ranges[factors[1]][1] == pytest.approx(2 * ranges[factors[0]][1])


@pytest.mark.parametrize("cut", [True, False])
@pytest.mark.slow
def test_the_cut_shows_the_inside(cut):
    figure = get_posterior("tet 1").plot(cut=cut)
    figure.canvas.draw()
    # The mean is zero, or dark purple, all over the boundary.
    green = figure.axes[0].collections[0].get_facecolor()[:, 1]
    assert (green.max() > 0.5) == cut


def test_a_field_of_zeros_can_be_drawn():
    assert (
        len(
            get_colour_ranges(
                solve_posterior(skfem.MeshTri().refined(2), skfem.ElementTriP1(), 0.0).plot()
            )
        )
        == 2
    )


def test_the_summary_is_one_line():
    posterior = get_posterior("tri 1")
    text = repr(posterior)
    assert "\n" not in text and "ElementTriP1, 25 DOFs on 32 cells" in text
    assert f"{posterior.error():.2g}" in text and "|mean| 0 to" in repr(get_posterior("complex"))


HEADLESS = """
import sys
import gpfem, skfem
from skfem.models import laplace, mass, unit_load

assert not {"matplotlib", "pyvista", "vtkmodules"} & set(sys.modules)
system = lambda b: (laplace.assemble(b) + mass.assemble(b), unit_load.assemble(b))
basis = skfem.Basis(skfem.MeshTet().refined(1), skfem.ElementTetP1())
gpfem.solve(system, basis=basis).posterior.plot().savefig(sys.argv[1])
with open("/proc/self/maps") as maps:
    loaded = maps.read()
assert not [name for name in ("libGL", "libEGL", "libOSMesa", "libOpenGL") if name in loaded]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="lists the loaded libraries")
@pytest.mark.slow
def test_a_script_draws_with_no_display_and_no_opengl(tmp_path):
    env = {k: v for k, v in os.environ.items() if "DISPLAY" not in k and k != "MPLBACKEND"}
    command = [sys.executable, "-c", HEADLESS, tmp_path / "u.png"]
    subprocess.run(command, env=env, cwd=Path(__file__).parents[1], check=True)
    assert plt.imread(tmp_path / "u.png").std() > 0.1


@pytest.mark.slow
def test_a_mixed_problem_has_a_row_for_each_component_of_each_field():
    posterior = solve_darcy()
    ranges = get_colour_ranges(posterior.plot())
    rows = "[0] of field 0", "[1] of field 0", " of field 1"
    assert set(ranges) == {name + row for name in ("mean", "std") for row in rows}
    potential = posterior.split()[1].mean()
    np.testing.assert_allclose(ranges["mean of field 1"], (potential.min(), potential.max()))


@pytest.mark.slow
def test_a_tensor_has_a_row_for_each_component():
    gradients = get_posterior("vector").derived(lambda u, _: u.grad)
    ranges = get_colour_ranges(gradients.plot())
    assert len(ranges) == 8
    # The second component of the load is twice the first.
    np.testing.assert_allclose(ranges["mean[1][0]"], 2 * np.array(ranges["mean[0][0]"]))
