"""Draw the README's picture: the error and its credible interval on a line through an L-shape."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from skfem import Basis, ElementTriP1, MeshTri, condense
from skfem.models import laplace

import gpfem


def evaluate_exact(x):
    angle = (np.arctan2(x[1], x[0]) - np.pi / 2) % (2 * np.pi)
    return np.hypot(*x) ** (2 / 3) * np.sin(2 * angle / 3)


basis = Basis(MeshTri.init_lshaped().refined(3), ElementTriP1())
A, D = laplace.assemble(basis), basis.get_dofs()
u = gpfem.solve(*condense(A, basis.zeros(), x=evaluate_exact(basis.doflocs), D=D), basis=basis)

line = np.array([np.linspace(-1, 1, 1000), np.full(1000, -0.1)])
half = 1.96 * u.posterior.std(line)
figure, (left, right) = plt.subplots(
    1, 2, figsize=(9, 3.2), width_ratios=(1, 2), layout="constrained"
)
left.tripcolor(*basis.mesh.p, basis.mesh.t.T, u, shading="gouraud")
left.triplot(*basis.mesh.p, basis.mesh.t.T, color="white", linewidth=0.3)
left.plot(*line, "C3")
left.set(aspect="equal", title="Solution", xlabel="x", ylabel="y")
right.fill_between(line[0], -half, half, alpha=0.25, label="95% band")
right.plot(line[0], evaluate_exact(line) - u.posterior.mean(line), "C3", label="true error")
right.set(title="Error along the red line", xlabel="x")
right.legend(loc="lower left", frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
