"""Problems with uncertain coefficients, whose exact solutions are known for every value."""

import numpy as np
import skfem
from skfem.helpers import dot, grad
from skfem.models import laplace, mass

from ..fem.types import PointFunction


def evaluate_mode(x: np.ndarray) -> np.ndarray:
    return np.sin(np.pi * x[0]) * np.sin(np.pi * x[1])


def assemble_fin(basis: skfem.CellBasis, k: float = 1.0, c: float = 0.0, q: float = 1.0) -> tuple:
    """-k Δu + c u = 20 q sin πx sin πy on the unit square, with u = 0 on its boundary."""
    b = skfem.LinearForm(lambda v, w: 20 * q * evaluate_mode(w.x) * v).assemble(basis)
    A = k * laplace.assemble(basis) + c * mass.assemble(basis)
    return skfem.condense(A, b, D=basis.get_dofs())


def evaluate_fin(
    x: np.ndarray,
    k: np.ndarray | float = 1.0,
    c: np.ndarray | float = 0.0,
    q: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Its solution at points (2, n), for parameters of shape (...): (..., n)."""
    return np.multiply.outer(20 * q / (2 * np.pi**2 * k + c), evaluate_mode(x))


def assemble_darcy(basis: skfem.CellBasis, K: PointFunction) -> tuple:
    """Flow from pressure 1 at x = 0 to 0 at x = 1, with uniform recharge and permeability K(x)."""
    A = skfem.BilinearForm(lambda u, v, w: w.K * dot(grad(u), grad(v))).assemble(
        basis, K=K(np.asarray(basis.global_coordinates()))
    )
    b = skfem.LinearForm(lambda v, _: 2 * v).assemble(basis)
    D = basis.get_dofs(lambda x: abs(x[0] - 0.5) > 0.5 - 1e-9)
    return skfem.condense(A, b, x=1 - basis.doflocs[0], D=D)


def draw_permeability(rng: np.random.Generator, lengthscale: float, scale: float) -> PointFunction:
    """A log-normal field of mean 1 with a Matérn-5/2 logarithm, from random Fourier features."""
    frequencies = (
        rng.standard_normal((500, 2)) / np.sqrt(rng.chisquare(5, (500, 1)) / 5) / lengthscale
    )
    phases = rng.uniform(0, 2 * np.pi, 500)

    def evaluate_field(x: np.ndarray) -> np.ndarray:
        waves = np.cos(np.moveaxis(x, 0, -1) @ frequencies.T + phases)
        return np.exp(scale * np.sqrt(2 / 500) * waves.sum(axis=-1) - scale**2 / 2)

    return evaluate_field


def create_square_basis(n: int, degree: int = 1) -> skfem.CellBasis:
    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2)
    return skfem.Basis(mesh, (skfem.ElementTriP1, skfem.ElementTriP2)[degree - 1]())
