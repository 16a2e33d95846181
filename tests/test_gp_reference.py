"""Every stage of the paper's problems, against its authors' code (see reference/README.md)."""

import json
from pathlib import Path

import numpy as np
import pytest
from skfem import Basis, ElementLineP1, MeshLine
from skfem.models import laplace

from gpfem import GaussianProcess, Laplacian, Matern, TensorProduct
from gpfem.gp import Field, Heat, NormalDerivative, Projection, at, integral, splines, weak
from gpfem.priors.recovery import RecoveryPrior


def load_reference(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def assert_matches_reference(gp, x, expected, mean=1e-6, std=1e-6):
    np.testing.assert_allclose(gp.mean(x), expected["mean"], rtol=0, atol=mean)
    np.testing.assert_allclose(gp.std(x), expected["std"], rtol=0, atol=std)


def build_matern_prior(spec, mean):
    kernel = Matern(spec["nu"], lengthscale=spec["lengthscale"], scale=spec["variance"] ** 0.5)
    return GaussianProcess(kernel, mean)


def build_product_prior(spec):
    factors = zip(spec["nu"], spec["lengthscales"], strict=True)
    kernel = TensorProduct(*(Matern(nu, lengthscale=length, scale=1) for nu, length in factors))
    return GaussianProcess(spec["variance"] * kernel)


def create_grid(*axes):
    return np.reshape(np.meshgrid(*axes, indexing="ij"), (len(axes), -1))


CPU = load_reference("cpu1d")
DIE = CPU["problem"]
CONDUCTION, FLUX = -DIE["kappa"] * Laplacian(), DIE["kappa"] * NormalDerivative([[-1, 1]])
SENSORS = DIE["X_dts"], DIE["y_dts"], DIE["dts_noise_std"]


def test_cpu_with_a_known_source():
    stages, x = CPU["known_source"]["stages"], CPU["x"]
    gp = build_matern_prior(DIE["prior_u"], DIE["prior_u"]["mean"])
    assert_matches_reference(gp, x, stages["prior"])
    source = np.interp(DIE["X_pde"], DIE["q_V"]["knots"], DIE["q_V"]["values"])
    gp = gp.condition(DIE["X_pde"], source, operator=CONDUCTION)
    assert_matches_reference(gp, x, stages["PDE"])
    assert_matches_reference(
        gp.condition(DIE["domain"], DIE["dirichlet_values"]), x, stages["PDE+DBC"]
    )
    gp = gp.condition(DIE["domain"], DIE["q_A"], operator=FLUX)
    assert_matches_reference(gp, x, stages["PDE+NBC"])
    assert_matches_reference(gp.condition(*SENSORS), x, stages["PDE+NBC+DTS"])


def test_cpu_with_an_uncertain_source_and_flux():
    prior, x, ends = CPU["uncertain_source"]["prior"], CPU["x"], DIE["domain"]
    knots = prior["q_V"]["mean_knots"]
    gp = GaussianProcess.joint(
        build_matern_prior(DIE["prior_u"], DIE["prior_u"]["mean"]),
        build_matern_prior(
            prior["q_V"], lambda x: np.interp(x[0], knots, prior["q_V"]["mean_values"])
        ),
        build_matern_prior(prior["q_A"], prior["q_A"]["mean"]),
    )
    edges = np.unique(np.concatenate([knots, x, DIE["X_pde"]]))
    balance = integral(edges, nodes=64) @ Field(1) + at(ends, weights=[1, 1]) @ Field(2)
    steps = {
        "PDE": (DIE["X_pde"], 0, 0, CONDUCTION - Field(1)),
        "PDE+NBC": (ends, 0, 0, FLUX - Field(2)),
        "PDE+NBC+DTS": SENSORS,
        "PDE+NBC+DTS+STAT": (balance, 0),
    }
    for name, expected in CPU["uncertain_source"]["stages"].items():
        gp = gp.condition(*steps[name])
        u, source, flux = gp.split()
        assert_matches_reference(u, x, expected["u"])
        assert_matches_reference(source, x, expected["q_V"])
        assert_matches_reference(flux, ends, expected["q_A_at_boundary"])


def test_heat_equation():
    data = load_reference("heat1d")
    points, stages = np.transpose(data["points"]), data["stages"]
    gp = build_product_prior(data["problem"]["prior"])
    start = create_grid([0], np.linspace(-1 + 1e-6, 1 - 1e-6, 5))
    gp = gp.condition(start, lambda x: np.cos(np.pi * x[1] / 2))
    assert_matches_reference(gp, points, stages["IC"])
    gp = gp.condition(create_grid(np.linspace(0, 5, 50), [-1, 1]), 0)
    assert_matches_reference(gp, points, stages["IC+BC"], mean=1e-4, std=1e-3)
    gp = gp.condition(
        create_grid(np.linspace(0, 5, 100), np.linspace(-1, 1, 20)), 0, operator=Heat(0.1)
    )
    assert_matches_reference(gp, points, stages["IC+BC+PDE"], mean=1e-4, std=1e-3)


def test_poisson_on_a_square():
    data = load_reference("poisson2d")
    points, stages, axis = np.transpose(data["points"]), data["stages"], np.linspace(-1, 1, 20)
    gp = build_product_prior(data["problem"]["prior"]).condition(
        np.transpose(data["problem"]["X_bc"]), 0
    )
    assert_matches_reference(gp, points, stages["BC"], mean=1e-7, std=1e-4)
    gp = gp.condition(create_grid(axis, axis), 2, operator=-Laplacian())
    assert_matches_reference(gp, points, stages["BC+PDE"], mean=1e-7, std=1e-4)


@pytest.mark.parametrize("panel", ["plain_prior", "recovery_prior"])
def test_figure_9(panel):
    data = load_reference("fig9")
    problem, x = data["problem"], data["x"]
    nodes, ends = np.array(problem["grid"]), problem["dirichlet"]
    hats = splines(1, nodes)
    P = Projection(hats, integral(nodes, test=hats))
    gp = GaussianProcess(Matern(1.5, lengthscale=0.75, scale=1))
    if panel == "recovery_prior":
        gp = RecoveryPrior(gp, P).process
        np.testing.assert_allclose(gp.std(x), data[panel]["prior_std"], rtol=0, atol=1e-6)
        gp = gp.condition(at(ends["x"]) @ P, ends["u"])
    equations = weak(laplace, Basis(MeshLine(nodes), ElementLineP1()))[1:-1] @ P
    assert_matches_reference(
        gp.condition(ends["x"], ends["u"]).condition(equations, problem["load_b"]), x, data[panel]
    )
