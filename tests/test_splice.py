"""Assembly on a refined patch, against scikit-fem's assembly on the whole refined mesh."""

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad
from skfem.models import laplace, mass, unit_load
from skfem.models.elasticity import linear_elasticity
from test_diagonal import build_problem

from gpfem.fem.embedding import Embedding
from gpfem.fem.system import System
from gpfem.meshes.refine import Refinement, grade
from gpfem.problems import diagonal, splice
from gpfem.problems.form import FormModel
from gpfem.testing.domains import create_cube, create_lshape

P1 = skfem.ElementTriP1()
LSHAPE = create_lshape(32).with_boundaries(
    {"held": lambda x: x[1] == 0, "open": lambda x: x[1] != 0}
)
diffusion = skfem.BilinearForm(lambda u, v, w: (2 + w.x[0]) * dot(grad(u), grad(v)))
source = skfem.LinearForm(lambda v, w: np.exp(w.x[0]) * v)


def assemble_robin(basis):
    A = diffusion.assemble(basis) + mass.assemble(basis.boundary("open"))
    b = source.assemble(basis) + source.assemble(basis.boundary("open"))
    return skfem.condense(A, b, x=np.cos(basis.doflocs[0]), D=basis.get_dofs("held"))


def assemble_nodal_load(basis):
    b = mass.assemble(basis) @ np.sin(basis.doflocs[0])
    return skfem.enforce(laplace.assemble(basis), b, x=basis.doflocs[1], D=basis.get_dofs())


def assemble_elastic(basis):
    b = skfem.LinearForm(lambda v, w: w.x[0] * v[1]).assemble(basis)
    return skfem.condense(linear_elasticity().assemble(basis), b, D=basis.get_dofs())


def assemble_normalized(basis):
    b = unit_load.assemble(basis)
    return skfem.condense(laplace.assemble(basis), b / b.sum(), D=basis.get_dofs())


def assemble_small_heater(basis):
    """Its area lies inside the patch, but changes with the quadrature points."""
    b = skfem.LinearForm(lambda v, w: (np.hypot(w.x[0] + 1 / 16, w.x[1]) < 0.08) * v).assemble(
        basis
    )
    return laplace.assemble(basis) + mass.assemble(basis), b / b.sum()


def assemble_distant_point(basis):
    b = basis.point_source(np.array([-0.6, 0.6]))
    return skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs())


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize(
    ("function", "element", "mesh", "is_local"),
    [
        (assemble_robin, P1, LSHAPE, True),
        (assemble_robin, skfem.ElementTriP2(), LSHAPE, True),
        (assemble_nodal_load, P1, LSHAPE, True),
        (assemble_elastic, skfem.ElementVector(skfem.ElementTetP1()), create_cube(6), True),
        (assemble_normalized, P1, LSHAPE, False),
        (assemble_small_heater, P1, LSHAPE, False),
        (assemble_distant_point, P1, LSHAPE, False),
    ],
)
def test_the_system_equals_that_of_the_whole_mesh(
    function, element, mesh, is_local, matrix_free, monkeypatch
):
    monkeypatch.setattr(splice, "_MIN_CELLS", 0)
    monkeypatch.setattr(diagonal, "_MIN_ASSEMBLY_WORK", 0)
    problem, cell_counts = build_problem(function, element, mesh), []
    model = FormModel(
        lambda basis: cell_counts.append(basis.mesh.nelements) or function(basis),
        problem,
        matrix_free,
    )
    model.assemble_system(Embedding(problem.space, Refinement.identity(mesh)))
    cell_counts.clear()
    embedding = Embedding(problem.space, grade(mesh, [abs(mesh.p).sum(axis=0).argmin()], 3))
    actual = model.assemble_system(embedding)[0]
    basis = embedding.space.build_basis(at_least=problem.basis.quadrature)
    assert System.from_arguments(*function(basis)).find_difference(actual, 1e-10) is None
    assert (max(cell_counts) < mesh.nelements / 4) == is_local
