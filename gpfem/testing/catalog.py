"""The reference problems by group and by name."""

from collections.abc import Sequence

from .elastic import ELASTIC_PROBLEMS
from .engineering import ENGINEERING_PROBLEMS, EngineeringProblem
from .equations import ScalarProblem
from .scalar import COARSE_PROBLEMS, SCALAR_PROBLEMS

PROBLEM_GROUPS: dict[str, Sequence[ScalarProblem | EngineeringProblem]] = {
    "Scalar": SCALAR_PROBLEMS,
    "Elastic": ELASTIC_PROBLEMS,
    "Parts": [part for part in ENGINEERING_PROBLEMS if not part.coarse],
    "Too coarse": COARSE_PROBLEMS + [part for part in ENGINEERING_PROBLEMS if part.coarse],
}


def find_problem(name: str, degree: int = 1) -> ScalarProblem:
    """The first problem of this degree whose name starts with `name`."""
    return next(
        p
        for p in SCALAR_PROBLEMS + ELASTIC_PROBLEMS
        if p.name.startswith(name) and p.degree == degree
    )
