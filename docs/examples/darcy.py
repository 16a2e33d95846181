"""Recover a log-normal permeability from 50 pressure readings.

Run ``python docs/examples/darcy.py [output_directory]``; the default is ``output``.
"""

import sys
from pathlib import Path

import numpy as np
import skfem
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import gpfem
from gpfem.inputs import Coefficient
from gpfem.testing.parameters import assemble_darcy, create_square_basis, draw_permeability

LENGTHSCALE, SCALE = 0.4, 0.5  # of the permeability's logarithm
NOISE_STD = 0.002


def main(output_directory):
    rng, fine = np.random.default_rng(5), create_square_basis(24, degree=2)
    exact, sensors = draw_permeability(rng, LENGTHSCALE, SCALE), rng.random((2, 50))
    readings = fine.probes(sensors) @ skfem.solve(*assemble_darcy(fine, exact))
    readings += rng.normal(0, NOISE_STD, len(readings))

    kernel = gpfem.Matern(2.5, lengthscale=LENGTHSCALE, scale=SCALE)
    inputs = {"K": Coefficient(kernel, mean=1.0, positive=True)}
    prior = gpfem.solve(assemble_darcy, basis=create_square_basis(16), inputs=inputs).posterior
    permeability = prior.condition(sensors, readings, NOISE_STD).inputs["K"]

    points = np.reshape(np.meshgrid(*[np.linspace(0, 1, 60)] * 2), (2, -1))
    truth, mean = exact(points), permeability.mean(points)
    lower, upper = permeability.interval(0.95, points)
    coverage = np.mean((lower < truth) & (truth < upper))
    print(f"The 95% band holds the permeability on {coverage:.0%} of the domain.")

    figure, norm = Figure((11, 3.2), layout="constrained"), LogNorm(truth.min(), truth.max())
    panels = {
        "True permeability": (truth, {"norm": norm}),
        "Recovered, with the sensors": (mean, {"norm": norm}),
        "Upper over lower end of the 95% band": (upper / lower, {"cmap": "magma"}),
    }
    for ax, (title, (values, style)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        image = ax.imshow(values.reshape(60, 60), origin="lower", extent=(0, 1, 0, 1), **style)
        figure.colorbar(image, format="%.1f").ax.yaxis.set_minor_formatter("{x:.1f}")
        ax.set_title(title, fontsize=10)
    figure.axes[1].plot(*sensors, "w.", markeredgecolor="k")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "darcy.png", dpi=100)
    return coverage, np.linalg.norm(np.log(mean / truth)) / np.linalg.norm(np.log(truth))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
