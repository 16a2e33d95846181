"""The showcase's interval holds the answer of a solve with fifty times the unknowns."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import pyvista as pv

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "heat_sink.py"

# The chip's mean temperature in °C, without gpfem: meshio read the mesh, the chip was z < 0 and the
# air the other outer facets, scikit-fem 12.0.2 assembled, and pyamg with CG solved to 1e-9.
COARSE = 73.28304  # P1, 20,436 unknowns
FINE = 73.45332  # P2 on mesh.refined(), 1,004,577 unknowns; unrefined, it gives 73.44100


@pytest.mark.slow
def test_the_interval_contains_a_much_finer_solve(tmp_path, capsys):
    plt.switch_backend("agg")
    main = runpy.run_path(str(EXAMPLE))["main"]
    assert not capsys.readouterr().out
    chip = main(tmp_path / "output")
    plt.close("all")
    low, high = chip.interval(0.95)
    assert chip.mean() == pytest.approx(COARSE, abs=1e-4)
    assert low < FINE < high and chip.std() < 2 * (FINE - COARSE)
    assert f"{low:.2f} to {high:.2f}" in capsys.readouterr().out

    assert (tmp_path / "output" / "heat_sink.png").is_file()
    grid = pv.read(tmp_path / "output" / "heat_sink.vtu")
    total = grid.extract_cells(np.flatnonzero(grid["subdomain:chip"])).integrate_data()
    assert total["Volume"] == pytest.approx(12 * 12 * 1.5)
    assert total["mean"] / total["Volume"] == pytest.approx(COARSE, abs=1e-4)
