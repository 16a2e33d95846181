"""Figure 1 of Pförtner et al.: learning the solution of -u'' = f from uncertain physics and data.

The paper gives no numbers for this figure, so the problem here is our own.
Run ``python docs/examples/paper_poisson.py [output_directory]``; the default is ``output``.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from gpfem import Derivative, GaussianProcess, Laplacian, Matern
from gpfem.gp import Field, Projection, at, integral, splines
from gpfem.priors import RecoveryPrior


def evaluate_exact(x):
    return np.sin(np.pi * x[0]) + 0.5 * x[0]


def evaluate_source(x):
    return np.pi**2 * np.sin(np.pi * x[0])


def simulate_observations(function, points, noise_std):
    """The arguments of `condition` for noisy observations of a function."""
    return points, function([points]) + rng.normal(0, noise_std, len(points)), noise_std


rng = np.random.default_rng(4)
x, ends, collocation = np.linspace(-1, 1, 201), np.array([-1.0, 1.0]), np.linspace(-0.95, 0.95, 15)

# The boundary values and the source are known only through noisy observations.
u = GaussianProcess(Matern(3.5, lengthscale=0.8, scale=1.2))
f = GaussianProcess(Matern(2.5, lengthscale=0.7, scale=10.0))
boundary, sensors = (
    simulate_observations(evaluate_exact, ends, 0.2),
    simulate_observations(evaluate_exact, np.array([-0.6, 0, 0.6]), 0.05),
)
prior = GaussianProcess.joint(u, f)
with_boundary = prior.condition(*boundary)
with_pde = with_boundary.condition(
    *simulate_observations(evaluate_source, np.linspace(-0.9, 0.9, 6), 1.5), Field(1)
)
with_pde = with_pde.condition(collocation, 0.0, operator=-Laplacian() - Field(1))
stages = {
    "Prior": prior,
    "Boundary conditions": with_boundary,
    "PDE": with_pde,
    "Measurements": with_pde.condition(*sensors),
}

# Under the recovery prior, the weak form with hat functions gives the finite-element solution.
nodes = np.linspace(-1, 1, 7)
hats = splines(1, nodes)
P = Projection(hats, integral(nodes, test=hats))
stiffness = integral(nodes, test=lambda x: hats(x, derivative=(0,))) @ Derivative(0)
load = integral(nodes, test=hats)(evaluate_source)
elements = RecoveryPrior(GaussianProcess(Matern(1.5, lengthscale=0.5, scale=1.2)), P).process
elements = elements.condition(ends, evaluate_exact).condition(at(ends) @ P, evaluate_exact([ends]))
elements = elements.condition(stiffness[1:-1] @ P, load[1:-1])

figure, axes = plt.subplot_mosaic("0123;bbcc", figsize=(12, 6.5), layout="constrained")
panels = {str(i): (f"(a) {name}", gp) for i, (name, gp) in enumerate(stages.items())}
for key, (title, gp) in (panels | {"c": ("(c) Finite elements as the mean", elements)}).items():
    color = "C4" if key == "c" else f"C{key}"
    axes[key].fill_between(x, *gp.interval(0.95, x), color=color, alpha=0.25, label="95% interval")
    axes[key].plot(x, gp.mean(x), color=color, label="mean")
    axes[key].plot(x, evaluate_exact([x]), "k--", label="true solution")
    axes[key].set(title=title, xlabel="x", ylim=(-1.7, 1.7) if key == "c" else (-2.6, 2.6))
for key, (points, values, noise_std) in {"1": boundary, "3": sensors}.items():
    axes[key].errorbar(points, values, 1.96 * noise_std, fmt="k.", capsize=3)
axes["2"].plot(collocation, np.full(len(collocation), -2.4), "k|")
for name, gp in stages.items():
    axes["b"].semilogy(x, gp.std(x), label=name)
axes["b"].set(title="(b) Standard deviation", xlabel="x")
axes["b"].legend(loc=(0.35, 0.17))
axes["c"].legend()

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
output_directory.mkdir(parents=True, exist_ok=True)
figure.savefig(output_directory / "figure_1.png")
