"""One prior over the solution and its uncertain inputs.

The solution is a sum of independent parts: the finite-element solution for the mean inputs with
its mesh error, and the response to each input's deviation from its mean. A part's coefficients
are that response, followed by the input's own coefficients.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from ..conditioning.joint import Joint
from ..conditioning.observations import Observations
from ..conditioning.state import JointPrior
from ..estimators.base import ErrorEstimate
from ..fem.views import SOLUTION, FieldSet
from ..gp.gaussian import MESH, Gaussian
from ..linalg.solvers import create_solver
from .fields import build_input_field, lift_field
from .kinds import Distributed, Level
from .mesh_error import PilotSampleModel, build_mesh_error, get_enrichment
from .priors import build_covariance_root, fold_covariance_roots, propagate_input
from .system import InputSystem, build_selection_matrix

_DIRECT_BELOW = 100_000  # DOFs of V⁺ up to which the inputs are propagated by its own factorisation
_SAMPLE_COUNT = 8  # of the inputs' mesh error; more move its std by under 25%
_ENRICHED_FRACTION = 1 / 3  # of that error, which remains after propagating them in V⁺
_IMBALANCE_RTOL = 1e-4  # of the known loads; attributed to quadrature if no input can absorb it


def build_joint_prior(
    estimate: ErrorEstimate,
    model: PilotSampleModel,
    trial: InputSystem,
    build_corrected: Callable[[], JointPrior],
    error_scale: float,
) -> JointPrior:
    """The prior and its constraints. `trial` is the problem that `estimate` enriches.

    The numerical error is that of the inputs' deviations, times `error_scale`.
    """
    enrichment = get_enrichment(estimate)
    inputs, fine, size = model.inputs, model.get_input_system(enrichment), len(enrichment.system.x)
    if size <= _DIRECT_BELOW:
        system, solver = fine, create_solver(fine.A.tocsr(), fine.space.mesh.dim())
        prolongation, fraction = sp.eye(size).tocsr(), _ENRICHED_FRACTION
    else:
        system, solver = trial, enrichment.problem.solver
        prolongation, fraction = enrichment.embedding.prolongation, 1.0
    nodal = prolongation[:: fine.space.component_count, :: fine.space.component_count]
    roots, transfers = {}, {}  # a transfer takes an input's coefficients from `system` to `fine`
    for name, each in system.inputs.items():
        roots[name] = build_covariance_root(name, inputs[name], system.space.points[:, each.nodes])
        transfer = nodal[fine.inputs[name].nodes][:, each.nodes]
        transfers[name] = transfer if len(each.nodes) else sp.eye(len(each.mean), format="csr")

    samples = [
        {name: error_scale * (transfers[name] @ values) for name, values in sample.items()}
        for sample in fold_covariance_roots(roots, _SAMPLE_COUNT)
    ]
    parts = {MESH: build_mesh_error(estimate, model, trial, samples, fraction)}

    lifts, columns = [sp.eye(size, len(parts[MESH].mean), format="csr")], {}
    for name, input in inputs.items():
        if isinstance(input, Level):
            mean, std = np.array([[input.mean], [input.std]], float)
            parts[name] = Gaussian(mean, std[None], aslinearoperator(sp.csr_matrix((1, 1))))
            lifts.append(sp.csr_matrix(np.ones((size, 1))))
        else:
            mean = np.concatenate([np.zeros(prolongation.shape[1]), system.inputs[name].mean])
            response = system.build_response(name, solver)
            parts[name] = propagate_input(input, response, roots[name], mean)
            lifts += [prolongation, sp.csr_matrix((size, roots[name].shape[0]))]
        end = sum(lift.shape[1] for lift in lifts)
        columns[name] = np.arange(end - lifts[-1].shape[1], end)

    distribution = Joint(parts)
    rows = {
        n: build_selection_matrix(c, len(distribution.mean)).T.tocsr() for n, c in columns.items()
    }
    # A geometry error has coefficients past those of V⁺, which only the "mesh" part sets.
    extra = sp.eye(len(parts[MESH].mean) - size, len(distribution.mean), size)
    solution_lift = sp.vstack([sp.hstack(lifts), extra], "csr")
    fields = {SOLUTION: lift_field(estimate.field, solution_lift)}
    for name, input in inputs.items():
        if isinstance(input, Distributed):
            nodes = build_selection_matrix(fine.inputs[name].nodes, fine.space.size)
            lift = nodes @ transfers[name] @ rows[name]
            fields[name] = build_input_field(estimate.field, input, lift)
    field_set = FieldSet(fields, {name: rows[name] for name in rows if name not in fields})
    balance = (_build_balance(system, fine, trial, rows),) if fine.has_constant_null_space else ()
    return JointPrior(
        estimate, field_set, distribution, build_corrected, balance, lift=solution_lift
    )


def _build_balance(
    system: InputSystem, fine: InputSystem, trial: InputSystem, rows: dict[str, sp.csr_matrix]
) -> Observations:
    """The loads sum to zero (equation 3.6), as exactly as the known ones were integrated."""
    row = sp.csr_matrix((1, next(iter(rows.values())).shape[1]))
    for name, each in system.inputs.items():
        row = row + sp.csr_matrix(each.loads.sum(axis=0)) @ rows[name]
    total, size = fine.base.b.sum(), abs(fine.base.b).sum()
    std = abs(total - trial.base.b.sum()) + (0 if row.nnz else _IMBALANCE_RTOL * size)
    return Observations(lambda _: row, np.array([-total]), np.array([std**2]))
