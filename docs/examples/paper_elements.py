"""Figure 9 of Pförtner et al.: four linear elements, under a plain prior and its recovery prior.

Run ``python docs/examples/paper_elements.py [output_directory]``; the default is ``output``.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from skfem import Basis, ElementLineP1, LinearForm, MeshLine, condense
from skfem.models import laplace

import gpfem


def evaluate_exact(x):
    """Of -u'' = 3, 0 and 2, with breaks at -0.3 and 0.1."""
    ramps = np.maximum(x[:, None] - [-1, -0.3, 0.1], 0) ** 2 / 2
    return -0.5 + 3 * (x + 1) - ramps @ [3, -3, 2]


@LinearForm
def load_form(v, w):
    return np.select([w.x[0] < -0.3, w.x[0] < 0.1], [3, 0], 2) * v


# Two Gauss points on each fifth of a cell integrate across the breaks exactly.
points = (np.arange(5)[:, None] + 0.5 + np.array([-1, 1]) / 12**0.5).reshape(1, -1) / 5
mesh = MeshLine(np.linspace(-1, 1, 5))
basis = Basis(mesh, ElementLineP1(), quadrature=(points, np.full(10, 0.1)))
A, b, ends = laplace.assemble(basis), load_form.assemble(basis), np.array([-1.0, 1.0])
kernel = gpfem.Matern(1.5, lengthscale=0.75, scale=1.0)
model = {"basis": basis, "prior": kernel, "projection": "l2"}

# (a) Three equations for five coefficients. The boundary values are observed of u alone.
plain = (
    gpfem.solve(A[1:-1], b[1:-1], **model)
    .posterior.corrected()
    .condition(ends, evaluate_exact(ends))
)
# (b) The usual finite-element call.
system = condense(A, b, x=evaluate_exact(basis.doflocs[0]), D=basis.get_dofs())
recovery = gpfem.solve(*system, **model).posterior

x = np.linspace(-1, 1, 201)
panels = {"(a) Matérn-3/2 prior": plain, "(b) Its recovery prior": recovery}
figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (title, posterior) in zip(axes, panels.items(), strict=True):
    ax.fill_between(x, *posterior.interval(0.95, x), alpha=0.25, label="95% band")
    ax.plot(x, posterior.sample(5, x).T, "C0", linewidth=0.5, alpha=0.6)
    ax.plot(x, posterior.mean(x), "C0", linewidth=2, label="mean")
    ax.plot(x, evaluate_exact(x), "k--", label="true solution")
    ax.set(title=title, xlabel="x", xticks=mesh.p[0])
axes[0].set(ylabel="u")
axes[1].legend(loc="lower right")

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
output_directory.mkdir(parents=True, exist_ok=True)
figure.savefig(output_directory / "figure_9.png")
