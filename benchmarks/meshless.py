"""2D Poisson by collocation, against the bare linear algebra of the same size.

Run ``python benchmarks/meshless.py``. The target is a ratio of at most 2.
"""

import time
from collections.abc import Callable

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from gpfem import GaussianProcess, Laplacian, Matern, SquaredExponential, TensorProduct

SIDE, QUERIES = 60, 1000
KERNELS = {
    "Matérn-5/2 product": TensorProduct(
        Matern(2.5, lengthscale=1, scale=2), Matern(2.5, lengthscale=1)
    ),
    "Matérn-7/2": Matern(3.5, lengthscale=1, scale=2),
    "squared exponential": SquaredExponential(lengthscale=0.3, scale=2),
}


def measure_cpu_seconds(run: Callable[[], object]) -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    rng = np.random.default_rng(0)
    axis = np.linspace(-1, 1, SIDE)
    inside = np.reshape(np.meshgrid(axis, axis), (2, -1))
    boundary = inside[:, np.abs(inside).max(axis=0) == 1]
    points = rng.uniform(-1, 1, (2, QUERIES))
    exact = np.sin(np.pi * points).prod(axis=0)
    load = 2 * np.pi**2 * np.sin(np.pi * inside).prod(axis=0)

    n = inside.shape[1] + boundary.shape[1]
    gram, right = (np.eye(n) + 0.5).T, rng.random((QUERIES + 1, n)).T

    def factorize_and_solve() -> None:
        factor = cholesky(gram, lower=True, check_finite=False)
        solve_triangular(factor, right, lower=True, check_finite=False)

    print(f"{n} observations, std at {QUERIES} points; CPU seconds")
    print(f"{'kernel':22}{'gpfem':>7}{'bare':>7}{'ratio':>7}{'max error':>11}{'95% coverage':>13}")
    for name, kernel in KERNELS.items():

        def solve_collocation(kernel=kernel) -> tuple[GaussianProcess, np.ndarray]:
            gp = GaussianProcess(kernel).condition(boundary, 0.0)
            gp = gp.condition(inside, load, operator=-Laplacian())
            return gp, gp.std(points)

        elapsed, baseline = (
            measure_cpu_seconds(solve_collocation),
            measure_cpu_seconds(factorize_and_solve),
        )
        gp, std = solve_collocation()
        error = np.abs(gp.mean(points) - exact)
        print(
            f"{name:22}{elapsed:7.2f}{baseline:7.2f}{elapsed / baseline:7.2f}{error.max():11.1e}"
            f"{np.mean(error <= 1.96 * std):13.0%}"
        )


if __name__ == "__main__":
    main()
