"""Error bars for scikit-fem."""

from . import inputs
from .errors import EstimationError
from .export.write import save_series
from .fem.transfer import transfer_field
from .gp.kernels import Parametric, TensorProduct
from .gp.operators import Derivative, Laplacian
from .gp.process import GaussianProcess
from .gp.radial import Matern, SquaredExponential, Wendland
from .meshes.io.load import load_mesh
from .posterior.posterior import Posterior
from .simulation import run_simulation
from .solve import solve
from .studies.adapt import ToleranceError, adapt
from .studies.report import Study
from .studies.richardson import richardson
from .studies.study import study

__all__ = [
    "Derivative",
    "EstimationError",
    "GaussianProcess",
    "Laplacian",
    "Matern",
    "Parametric",
    "Posterior",
    "SquaredExponential",
    "Study",
    "TensorProduct",
    "ToleranceError",
    "Wendland",
    "adapt",
    "inputs",
    "load_mesh",
    "richardson",
    "run_simulation",
    "save_series",
    "solve",
    "study",
    "transfer_field",
]
