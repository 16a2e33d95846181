"""Figures 3 to 6 of Pförtner et al.: the temperature along a CPU die, -κ u'' = q.

The numbers are those of the authors' code, linpde-gp, whose κ is 100 times that of silicon.
Run ``python docs/examples/paper_cpu.py [output_directory]``; the default is ``output``.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import cumulative_trapezoid

from gpfem import GaussianProcess, Laplacian, Matern
from gpfem.gp import Field, NormalDerivative, at, integral

WIDTH, HEIGHT, DEPTH, KAPPA, POWER = 16.28, 9.19, 0.37, 15.6, 95.0  # mm, W / (mm K), W
INFLOW = -POWER / (WIDTH * HEIGHT + 2 * HEIGHT * DEPTH)  # W / mm², through the cooled faces
KNOTS = (np.array([[1.95], [4.8], [7.65]]) + np.array([-7 / 60, 0, 2.5, 2.5 + 7 / 60])).ravel()


def build_heat_source(loads):
    """The heat source for the relative loads of three pairs of cores, less the heat sink."""
    shape = np.outer(loads, [0, 1, 1, 0]).ravel()
    density = POWER / (DEPTH * HEIGHT) * shape / np.trapezoid(shape, KNOTS)
    return lambda x: np.interp(x[0], KNOTS, density) + INFLOW / DEPTH


x, ends, source = np.linspace(0, WIDTH, 400), [0, WIDTH], build_heat_source([0.9, 0.75, 1.0])
collocation = np.linspace(0.03, 0.97, 17) * WIDTH
sensors = [3.2, 6.05, 8.9], [60.046, 60.828, 58.587], 0.5
conduction, flux = -KAPPA * Laplacian(), KAPPA * NormalDerivative([[-1, 1]])
gradient = -(INFLOW + cumulative_trapezoid(source([x]), x, initial=0)) / KAPPA
temperature = 60 + cumulative_trapezoid(gradient, x, initial=0)

prior = GaussianProcess(Matern(2.5, lengthscale=0.75 * WIDTH, scale=3.0), mean=57.0)
pde = prior.condition(collocation, source, operator=conduction)
neumann = pde.condition(ends, INFLOW, operator=flux)
measured = neumann.condition(*sensors)

# Now the source and the flux are uncertain too, but the heat that is made must leave.
rough = Matern(0.5, lengthscale=WIDTH, scale=0.9)
balance = integral(ends) @ Field(1) + at(ends, weights=[1, 1]) @ Field(2)
joint = (
    GaussianProcess.joint(
        prior, GaussianProcess(rough, build_heat_source([1, 1, 1])), GaussianProcess(rough, INFLOW)
    )
    .condition(balance, 0.0)
    .condition(collocation, 0.0, operator=conduction - Field(1))
    .condition(ends, 0.0, operator=flux - Field(2))
    .condition(*sensors)
)

# Each panel has a title, a process, and the operator that gives a heat source from it, if any.
FIGURES = {
    3: [("u", prior, None), ("-κΔu", prior, conduction)],
    4: [("u | PDE", pde, None), ("-κΔu | PDE", pde, conduction)],
    5: [("u | PDE, flux", neumann, None), ("u | PDE, flux, sensors", measured, None)],
    6: [
        ("u | PDE, flux, sensors, balance", joint, None),
        ("q | PDE, flux, sensors, balance", joint, Field(1)),
    ],
}
output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
output_directory.mkdir(parents=True, exist_ok=True)
for number, panels in FIGURES.items():
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for ax, (title, gp, D) in zip(axes, panels, strict=True):
        ax.fill_between(x, *gp.interval(0.95, x, operator=D), alpha=0.25, label="95% interval")
        ax.plot(x, gp.sample(3, x, seed=0, operator=D).T, "C0", linewidth=0.5, alpha=0.6)
        ax.plot(x, gp.mean(x, operator=D), "C0", label="mean")
        ax.plot(x, source([x]) if D else temperature, "k--", label="exact")
        if D and gp is pde:
            ax.plot(collocation, source([collocation]), "C1o", label="collocation points")
        if not D and gp in (measured, joint):
            ax.errorbar(*sensors[:2], 1.96 * sensors[2], fmt="C1o", capsize=3, label="sensors")
        ylabel = "heat source (W/mm³)" if D else "temperature (°C)"
        ax.set(title=title, xlabel="x (mm)", ylabel=ylabel)
        ax.legend()
    figure.savefig(output_directory / f"figure_{number}.png")
