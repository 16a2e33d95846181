"""The names of functionals replace no column of a study, and stay text in its outputs."""

import csv

import matplotlib.pyplot as plt
import numpy as np
import pytest
from skfem import Basis, ElementLineP1, LinearForm, MeshLine, condense
from skfem.models import laplace, unit_load

import gpfem

COLLIDING_NAMES = ["h", "dofs", "seconds", "L2 error", "x", "x lower", "functional h", "coverage"]
MARKUP_NAMES = ["=1+1", "'=1+1", "+a", "-a", "@a", r"$\bad$"]


def run_study(names):
    """The functional at index i is i + 1 times the integral of u, for -u'' = 1."""

    def assemble_system(basis):
        return condense(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())

    forms = {name: LinearForm(lambda v, _, i=i: (i + 1) * v) for i, name in enumerate(names)}
    basis = Basis(MeshLine().refined(2), ElementLineP1())
    return gpfem.study(assemble_system, basis, levels=2, functionals=forms, progress=False)


def test_no_functional_replaces_a_column():
    study, plain = run_study(COLLIDING_NAMES), run_study(["x"]).columns
    columns = study.columns
    assert len(columns) == len(plain) + 7 * (len(COLLIDING_NAMES) - 1)
    for label in "h", "dofs", "L2 error":
        assert columns[label] == plain[label]
    # The trapezoidal rule gives (1 - h²) / 12 for the integral of x(1 - x) / 2.
    integral = (1 - np.array([1 / 4, 1 / 8]) ** 2) / 12
    for label, factor in ("functional h", 1), ("x", 5), ("functional x lower", 6):
        np.testing.assert_allclose(columns[label], factor * integral)
    assert columns["x lower"][0] < columns["x"][0]
    assert "0.250" in repr(study) and "0.0781" in repr(study)


def test_csv_labels_are_not_formulas(tmp_path):
    run_study(MARKUP_NAMES).save(tmp_path / "study.csv")
    with (tmp_path / "study.csv").open(encoding="utf-8") as file:
        labels = next(csv.reader(file))
    assert not [label for label in labels if label[0] in "=+-@"]
    assert len(set(labels)) == len(labels) and {"'=1+1", "''=1+1", "'-a lower"} <= set(labels)


@pytest.mark.slow
def test_a_name_with_dollar_signs_is_plotted_as_text():
    plt.switch_backend("agg")
    figure = run_study(MARKUP_NAMES[-1:]).plot()
    figure.canvas.draw()
    assert figure.axes[1].get_ylabel() == MARKUP_NAMES[-1]
    plt.close(figure)
