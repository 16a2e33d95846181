"""Inference under a kernel prior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..conditioning.observations import Observations
from ..errors import EstimationError
from ..estimators.select import estimate_error
from ..fem.field import assemble_weights
from ..fem.system import System
from ..fem.types import Basis, Form, SystemFunction
from ..fem.views import SOLUTION, FieldSet, View
from ..gp.distribution import Distribution
from ..gp.gaussian import MESH
from ..gp.kernels import Kernel
from ..gp.process import GaussianProcess, get_kernel_and_mean
from ..linalg.solvers import LinearSolver
from ..mwr.projections import Projector
from ..priors.kernel.exact import DenseProcess
from ..priors.kernel.fitting import fit_kernel
from ..priors.kernel.model import KernelModel
from ..priors.kernel.rows import KernelField, Rows, get_kernel_space
from ..problems.base import Problem


def check_prior(prior: Kernel | GaussianProcess, projection: str) -> None:
    """Refuse anything but a kernel prior that is smooth enough for the `projection`."""
    kernel = get_kernel_and_mean(prior)[0]
    if projection == "galerkin" and kernel.smoothness < 1:
        raise ValueError(
            f"{kernel} is too rough: it has smoothness 0, and the Galerkin projection applies the "
            "weak form to it, which needs smoothness 1. Use Matern with nu >= 1.5, or "
            "projection='l2'."
        )


def infer_with_kernel(
    prior: Kernel | GaussianProcess,
    projection: str,
    basis: Basis,
    function: SystemFunction | None,
    system: System,
    get_solver: Callable[[], LinearSolver],
    u: np.ndarray | None,
) -> KernelInference:
    """Condition `prior` on `system`, whose solution is `u`; None if it has too few equations."""
    (kernel, mean), space = get_kernel_and_mean(prior), get_kernel_space(basis)
    if np.iscomplexobj(system.x):
        raise EstimationError(
            "A kernel prior is real, and this problem is complex. Leave out prior=."
        )
    problem = None
    if projection == "galerkin" or kernel.missing:
        if u is None:
            raise EstimationError(
                f"{len(system.b)} equations do not determine {system.A.shape[1]} unknowns, so "
                "there is no Galerkin projection, and no estimated error to fit a kernel to. Pass "
                "projection='l2' or 'nodal', and give the kernel's lengthscale and scale."
            )
        problem = Problem(basis, space, system, get_solver(), u)
    projector = Projector(projection, space, problem, function)
    model = KernelModel(kernel, mean, projector, KernelField.from_basis(basis, space), system, u)
    if problem and kernel.missing:
        estimate = estimate_error(basis, function, system, problem.solver, problem.u)
        model = replace(model, kernel=fit_kernel(model, estimate))
    return KernelInference(model, model.process)


@dataclass(frozen=True, eq=False)
class KernelInference:
    """An `Inference` that evaluates the kernel of its `model` wherever it is queried.

    Attributes
    ----------
    observations
        The rows, values and noise of each call of `condition`.
    is_corrected
        Whether the prior is the kernel itself (Proposition 3), and not its recovery prior.
    """

    model: KernelModel
    distribution: Distribution
    observations: tuple[tuple[Rows, np.ndarray, np.ndarray], ...] = ()
    is_corrected: bool = False

    estimate = None
    scale = 1.0
    is_real = is_gaussian = True

    @cached_property
    def fields(self) -> FieldSet:
        return FieldSet({SOLUTION: self.model.field})

    @property
    def fem_solution(self) -> np.ndarray | None:
        return None if self.observations or self.is_corrected else self.model.u

    @property
    def kernel(self) -> Kernel:
        return self.model.kernel

    @property
    def fitted(self) -> Mapping[str, float]:
        return {}

    def add_observations(self, observations: Observations, rows: Rows) -> KernelInference:
        if observations.noise is None:
            raise ValueError("Under a kernel prior the noise is not fitted. Give noise_std.")
        added = rows, observations.values, observations.noise
        process = self._get_exact_process().add_observations(*added)
        return replace(self, distribution=process, observations=(*self.observations, added))

    def correct_mean(self) -> KernelInference:
        process = self.model.plain
        for observation in self.observations:
            process = process.add_observations(*observation)
        return replace(self, distribution=process, is_corrected=True)

    def compute_log_likelihood(self) -> float:
        if not self.observations:
            return 0.0
        before = self.model.plain if self.is_corrected else self.model.exact
        after = self._get_exact_process()
        return (
            after.conditioning.log_marginal_likelihood - before.conditioning.log_marginal_likelihood
        )

    def compute_leave_one_out(self) -> np.ndarray:
        count = sum(len(values) for _, values, _ in self.observations)
        return (
            self._get_exact_process().conditioning.leave_one_out()[-count:]
            if count
            else np.empty(0)
        )

    def split_variance(self, rows: Rows) -> dict[str, np.ndarray]:
        if self.observations:
            raise NotImplementedError(
                "After condition(), variance_split needs the default prior. Leave out prior=."
            )
        return {MESH: self.distribution.compute_variance(rows)}

    def compute_energy_errors(self) -> np.ndarray:
        raise ValueError("A kernel prior has no energy norm. Use 'H1', or leave out prior=.")

    def compute_functional(self, rows: Rows, view: View, form: Form) -> tuple[float, float]:
        std = np.sqrt(self.distribution.compute_variance(rows)[0])
        if self.fem_solution is None or isinstance(form, dict):
            return self.distribution.compute_mean(rows)[0], std
        return assemble_weights(self.model.field.basis, form) @ self.fem_solution, std

    def _get_exact_process(self) -> DenseProcess:
        """The distribution with dense matrices, which conditioning needs."""
        return (
            self.distribution if isinstance(self.distribution, DenseProcess) else self.model.exact
        )
