"""Is a six-core CPU overheating between its sensors? After Pförtner et al., section 3.2.

The power of each core and the cooling are known roughly, and all heat that is made must leave.
Run ``python docs/examples/cpu_die.py [output_directory]``; the default is ``output``.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import skfem
from skfem import Basis, BilinearForm, ElementTriP1, ElementTriP2, LinearForm
from skfem.helpers import dot, grad

import gpfem
from gpfem.inputs import Amplitudes, Flux, Level, Source

MESH = Path(__file__).resolve().parents[2] / "meshes" / "cpu_die.msh"  # in millimetres
WIDTH, HEIGHT, DEPTH = 16.28, 9.19, 0.37
# Heat spreads through the silicon, 0.156 W/(mm K), and through a 2 mm copper lid, 0.39 W/(mm K).
CONDUCTANCE = 0.156 * DEPTH + 0.39 * 2.0  # W/K
POWER = 95.0  # W
COOLING = POWER / (WIDTH * HEIGHT + 2 * (WIDTH + HEIGHT) * DEPTH)  # W/mm², from the top and edge
LIMIT = 90.0  # °C
SENSORS = np.array([[2.0, 4.85, 10.1, 2.0, 7.25, 10.1, 15.0], [3.9, 3.9, 3.9, 5.3, 5.3, 5.3, 4.6]])
NOISE = 0.5  # K


@BilinearForm
def conduction_form(u, v, _):
    return CONDUCTANCE * dot(grad(u), grad(v))


@LinearForm
def integral_form(v, _):
    return v


def assemble_unit_power(core, basis):
    """The load of one watt, spread evenly over a core."""
    load = integral_form.assemble(Basis(basis.mesh, basis.elem, elements=f"core{core}"))
    return load / load.sum()


def assemble_system(basis):
    """Conduction alone: every load is an input. No temperature is fixed, so it is singular."""
    return conduction_form.assemble(basis), basis.zeros()


INPUTS = {
    "power": Amplitudes(
        [partial(assemble_unit_power, i) for i in range(6)], mean=POWER / 6, std=4.0
    ),
    "top": Source(gpfem.Matern(1.5, lengthscale=6.0, scale=0.1 * COOLING), mean=-COOLING),
    "edge": Flux(
        gpfem.Matern(1.5, lengthscale=6.0, scale=0.3 * COOLING * DEPTH),
        mean=-COOLING * DEPTH,
        on="edge",
    ),
    "level": Level(mean=70.0, std=20.0),
}


def simulate_chip(mesh):
    """A chip to measure, without gpfem: uneven cores and cooling, solved on a far finer space."""
    basis = Basis(mesh.refined(), ElementTriP2())
    powers = [13.0, 22.0, 17.0, 12.0, 15.0, 19.0]
    cooling = LinearForm(lambda v, w: (1.05 - 0.1 * w.x[0] / WIDTH) * v).assemble(basis)
    cooling += DEPTH * integral_form.assemble(basis.boundary())
    load = sum(power * assemble_unit_power(i, basis) for i, power in enumerate(powers))
    load -= sum(powers) * cooling / cooling.sum()
    u = skfem.solve(*skfem.condense(conduction_form.assemble(basis), load, D=np.array([0])))
    u += 79.0 - np.average(u, weights=integral_form.assemble(basis))
    return powers, basis, u


def main(output_directory):
    mesh = gpfem.load_mesh(MESH)
    powers, fine, reference = simulate_chip(mesh)
    observations = fine.probes(SENSORS) @ reference + NOISE * np.random.default_rng(0).normal(
        size=7
    )

    prior = gpfem.solve(assemble_system, basis=Basis(mesh, ElementTriP1()), inputs=INPUTS).posterior
    posterior = prior.condition(SENSORS, observations, noise_std=NOISE)

    power = posterior.inputs["power"]
    for i, (mean, std) in enumerate(zip(power.mean, np.sqrt(np.diag(power.cov)), strict=True)):
        print(f"Core {i}: {mean:.1f} ± {1.96 * std:.1f} W (simulated: {powers[i]:.0f})")
    hottest = mesh.p[:, [np.argmax(posterior.mean())]]
    mean, std = posterior.mean(hottest)[0], posterior.std(hottest)[0]
    print(f"Hottest sensor: {observations.max():.1f} °C")
    print(f"Hottest point: {mean:.1f} ± {1.96 * std:.1f} °C (simulated: {reference.max():.1f})")
    fractions = {
        cause: fraction[0] / std**2 for cause, fraction in posterior.variance_split(hottest).items()
    }
    print(
        "Its variance:",
        ", ".join(f"{cause} {fraction:.0%}" for cause, fraction in fractions.items()),
    )
    x, y = posterior.next_sensor(mesh.p, noise_std=NOISE)[:, 0]
    print(f"Best position for another sensor: ({x:.1f}, {y:.1f}) mm")

    output_directory.mkdir(parents=True, exist_ok=True)
    posterior.save(output_directory / "cpu_die.vtu", threshold=LIMIT)
    print(f"Wrote {output_directory / 'cpu_die.vtu'}")
    print(
        f"Probability of more than {LIMIT:.0f} °C: {posterior.exceedance(LIMIT, anywhere=True):.0%}"
    )
    return posterior


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
