"""The coverage of a posterior that is conditioned on sensors, under an uncertain source."""

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.models import laplace, mass

import gpfem

from ..inputs import Source


def create_square_basis(
    n: int, element: type[skfem.Element] = skfem.ElementTriP1
) -> skfem.CellBasis:
    return skfem.Basis(skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2), element())


def assemble_homogeneous(basis: skfem.CellBasis) -> tuple:
    return skfem.condense(laplace.assemble(basis), basis.zeros(), D=basis.get_dofs())


def solve_for_sources(basis: skfem.CellBasis, sources: np.ndarray) -> np.ndarray:
    """The solutions of -Δu = f for nodal sources (N, k), by scikit-fem and SciPy alone."""
    A, _, _, free = assemble_homogeneous(basis)
    u = np.zeros(sources.shape)
    u[free] = sp.linalg.splu(A.tocsc()).solve((mass.assemble(basis) @ sources)[free])
    return u


def compute_sensor_coverage(
    cells: int = 6, sensors: int = 12, noise: float = 0.002, draws: int = 200
) -> dict[str, float]:
    """The coverage of the 95% intervals of u and f, with and without the mesh error."""
    rng, kernel = np.random.default_rng(0), gpfem.Matern(1.5, lengthscale=0.3, scale=10.0)
    positions, points = rng.uniform(0.1, 0.9, (2, sensors)), rng.uniform(0, 1, (2, 100))
    fine, coarse = create_square_basis(24, skfem.ElementTriP2), create_square_basis(cells)
    f = np.linalg.cholesky(kernel(fine.doflocs)) @ rng.normal(size=(fine.N, draws))
    u = solve_for_sources(fine, f)
    observations = fine.probes(positions) @ u + noise * rng.normal(size=(sensors, draws))
    exact = {"u": fine.probes(points) @ u, "f": fine.probes(points) @ f}

    prior = gpfem.solve(assemble_homogeneous, basis=coarse, inputs={"f": Source(kernel)}).posterior
    inside: dict[str, list[np.ndarray]] = {"u": [], "f": []}
    for i in range(draws):
        posterior = prior.condition(positions, observations[:, i], noise)
        for name, field in (("u", posterior), ("f", posterior.inputs["f"])):
            lower, upper = field.interval(0.95, points)
            inside[name].append((lower <= exact[name][:, i]) & (exact[name][:, i] <= upper))
    coverage = {name: np.mean(hits) for name, hits in inside.items()}

    # The same inference, as if the coarse mesh were exact.
    S, K = solve_for_sources(coarse, np.eye(coarse.N)), kernel(coarse.doflocs)
    H, probes = coarse.probes(positions) @ S, coarse.probes(points).toarray()
    for name, rows in (("u", probes @ S), ("f", probes)):
        gain = np.linalg.solve(H @ K @ H.T + noise**2 * np.eye(sensors), H @ K @ rows.T).T
        std = np.sqrt(np.diag((rows - gain @ H) @ K @ rows.T).clip(0))
        coverage[f"{name}, no mesh error"] = np.mean(
            1.96 * std >= abs(gain @ observations - exact[name]).T
        )
    return coverage
