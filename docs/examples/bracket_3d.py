"""From a Gmsh file to a verification report: the peak stress and the reaction of a steel bracket.

Run ``python docs/examples/bracket_3d.py [output_directory]``; the default is ``output``.
"""

import sys
from pathlib import Path

import numpy as np
from skfem import Basis, ElementTetP2, ElementVector, LinearForm, condense
from skfem.helpers import ddot, eye, sym_grad, trace
from skfem.models.elasticity import lame_parameters, linear_elasticity, linear_stress

import gpfem

MESH = Path(__file__).resolve().parents[2] / "meshes" / "bracket_3d.msh"  # in millimetres
STEEL = lame_parameters(210e3, 0.3)  # MPa
TRACTION = 5.0  # MPa, downwards on the 120 mm² of the tip


def compute_von_mises(u, w):
    stress = linear_stress(*STEEL)(sym_grad(u))
    deviator = stress - eye(trace(stress) / 3, 3)
    return np.sqrt(1.5 * ddot(deviator, deviator))


def main(output_directory):
    basis = Basis(gpfem.load_mesh(MESH), ElementVector(ElementTetP2()))
    K = linear_elasticity(*STEEL).assemble(basis)
    f = LinearForm(lambda v, w: -TRACTION * v[1]).assemble(basis.boundary("tip"))
    posterior = gpfem.solve(*condense(K, f, D=basis.get_dofs("wall")), basis=basis).posterior

    peak = posterior.derived(compute_von_mises).find_maximum(on="fillet")
    reaction = posterior.compute_reaction("wall", component=1)
    print(peak, "Reaction: {:.2f} to {:.2f} N".format(*reaction.interval(0.95)), sep="\n")

    output_directory.mkdir(parents=True, exist_ok=True)
    quantities = {"von Mises stress in the fillet, MPa": peak, "Vertical reaction, N": reaction}
    posterior.save_report(output_directory / "bracket_3d.html", quantities=quantities)
    posterior.save(output_directory / "bracket_3d.vtu", derived={"von_mises": compute_von_mises})
    return peak, reaction


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
