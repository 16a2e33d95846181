"""How hot does a chip run under its heat sink, and how far can the mesh be trusted?

Run ``python docs/examples/heat_sink.py [output_directory]``; the default is ``output``.
"""

import sys
from pathlib import Path

import numpy as np
from skfem import Basis, BilinearForm, ElementTetP1, LinearForm
from skfem.helpers import dot, grad

import gpfem

MESH = Path(__file__).resolve().parents[2] / "meshes" / "heat_sink.msh"  # in millimetres
SILICON, ALUMINIUM = 0.148, 0.205  # conductivities, W/(mm K)
COOLING = 50e-6  # a fan's 50 W/(m² K), in W/(mm² K)
POWER = 25.0  # W
AIR = 25.0  # °C


@BilinearForm
def conduction_form(u, v, w):
    return w.k * dot(grad(u), grad(v))


@BilinearForm
def convection_form(u, v, _):
    return COOLING * u * v


@LinearForm
def integral_form(v, _):
    return v


def assemble_chip_average(basis):
    """The weights that average a field over the chip."""
    chip = Basis(basis.mesh, basis.elem, elements="chip")
    weights = integral_form.assemble(chip)
    return weights / weights.sum()


def assemble_system(basis):
    """Steady conduction. gpfem calls this on enriched bases too, so all comes from `basis`."""
    k = np.full((basis.mesh.nelements, 1), ALUMINIUM)
    k[basis.mesh.subdomains["chip"]] = SILICON
    air = basis.boundary("air")
    A = conduction_form.assemble(basis, k=k) + convection_form.assemble(air)
    b = POWER * assemble_chip_average(basis) + COOLING * AIR * integral_form.assemble(air)
    return A, b


def main(output_directory):
    mesh = gpfem.load_mesh(MESH)
    print(f"Solving on {mesh.nelements:,} tetrahedra...", flush=True)
    temperature = gpfem.solve(assemble_system, basis=Basis(mesh, ElementTetP1()))

    print("Estimating the error, which takes longer...", flush=True)
    posterior = temperature.posterior
    chip = posterior.functional(assemble_chip_average)
    low, high = chip.interval(0.95)
    print(f"Mean chip temperature: {chip.mean():.2f} °C, 95% interval {low:.2f} to {high:.2f} °C")

    print(f"Writing heat_sink.vtu and heat_sink.png to {output_directory}...", flush=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    posterior.save(output_directory / "heat_sink.vtu")
    posterior.plot().savefig(output_directory / "heat_sink.png", dpi=150)
    return chip


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
