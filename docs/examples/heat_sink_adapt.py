"""Refine the heat sink's mesh until the chip's mean temperature is known to 0.1 K.

Run ``python docs/examples/heat_sink_adapt.py [output_directory]``; the default is ``output``.
"""

import sys
from pathlib import Path

from heat_sink import MESH, assemble_chip_average, assemble_system
from skfem import Basis, ElementTetP1

import gpfem


def print_step(temperature):
    chip = temperature.posterior.functional(assemble_chip_average)
    print(f"{len(temperature):>7,} unknowns: {chip.mean():.3f} ± {1.96 * chip.std():.3f} °C")


def main(output_directory):
    basis = Basis(gpfem.load_mesh(MESH), ElementTetP1())
    print("Mean chip temperature, with its 95% interval:", flush=True)
    temperature = gpfem.adapt(
        assemble_system,
        basis,
        functional=assemble_chip_average,
        atol=0.1,
        callback=print_step,
        progress=False,
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    temperature.posterior.save(output_directory / "heat_sink_adapted.vtu")
    print(f"Wrote heat_sink_adapted.vtu to {output_directory}.")
    return temperature


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
