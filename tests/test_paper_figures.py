"""The examples draw the paper's figures."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "numbers", "final", "exact_value"),
    [
        ("paper_poisson.py", [1], "elements", lambda names: names["evaluate_exact"]([names["x"]])),
        ("paper_cpu.py", [3, 4, 5, 6], "joint", lambda names: names["temperature"]),
        ("paper_elements.py", [9], "plain", lambda names: names["evaluate_exact"](names["x"])),
    ],
)
def test_example_draws_intervals_that_cover(
    script, numbers, final, exact_value, tmp_path, monkeypatch
):
    plt.switch_backend("agg")
    monkeypatch.setattr("sys.argv", [script, str(tmp_path)])
    names = runpy.run_path(str(DOCS / "examples" / script))
    plt.close("all")
    assert sorted(f.name for f in tmp_path.iterdir()) == [f"figure_{n}.png" for n in numbers]
    lower, upper = names[final].interval(0.95, names["x"])
    assert np.mean((lower <= exact_value(names)) & (exact_value(names) <= upper)) > 0.95
