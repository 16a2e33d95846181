"""What is kept from one solve on a basis for the next."""

import gc
import weakref

import numpy as np
import pytest
import skfem
from skfem.models import laplace, unit_load

import gpfem
from gpfem.estimators.p_enrichment.preparation import get_space, prepare_enrichment
from gpfem.fem.embedding import Embedding
from gpfem.fem.space import Space
from gpfem.meshes.refine import Refinement
from gpfem.testing.domains import create_unstructured_square


def create_basis(size=40):
    return skfem.Basis(create_unstructured_square(size), skfem.ElementTriP1())


def solve_poisson(basis, frequency=1, boundary=None):
    load = skfem.LinearForm(lambda v, w: np.sin(frequency * w.x[0] + 1) * v).assemble(basis)
    arguments = skfem.condense(laplace.assemble(basis), load, D=basis.get_dofs(boundary))
    return gpfem.solve(*arguments, basis=basis)


def test_an_earlier_problem_on_the_basis_leaves_no_trace():
    basis, problem = create_basis(), {"frequency": 5, "boundary": lambda x: x[0] == 0}
    solve_poisson(basis).posterior.std()
    reused = solve_poisson(basis, **problem).posterior.std()
    assert np.array_equal(reused, solve_poisson(create_basis(), **problem).posterior.std())


def test_a_prepared_basis_needs_no_new_enriched_space(monkeypatch):
    basis = create_basis()
    prepare_enrichment(basis, lambda: False)
    monkeypatch.setattr(Space, "enrich_on_mesh", None)
    assert solve_poisson(basis).posterior.std().max() > 0


def test_a_mesh_that_changed_in_place_since_then_is_refused():
    basis = create_basis()
    solve_poisson(basis).posterior.std()
    u = solve_poisson(basis, frequency=2)
    basis.mesh.doflocs[0] *= 2
    with pytest.raises(gpfem.EstimationError, match="the mesh changed in place"):
        u.posterior  # noqa: B018


def test_boundaries_that_were_renamed_since_then_are_used():
    def assemble_system(basis):
        b = unit_load.assemble(basis.boundary("heated"))
        return skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs(lambda x: x[0] == 0))

    basis = create_basis(8)
    for is_heated in lambda x: x[1] == 1, lambda x: x[0] == 1:
        basis.mesh = basis.mesh.with_boundaries({"heated": is_heated})
        posterior = gpfem.solve(assemble_system, basis=basis).posterior
    assert posterior.std().max() < 1e-10  # the last solution is u = x


def test_only_the_last_living_basis_is_kept():
    first, second = create_basis(4), create_basis(4)
    spaces = [weakref.ref(get_space(basis)) for basis in (first, second)]
    assert [space() is None for space in spaces] == [True, False]
    del second
    gc.collect()
    assert spaces[1]() is None


def test_a_scalar_space_is_freed_without_the_garbage_collector():
    basis = create_basis(4)
    embedding = Embedding(Space.from_basis(basis), Refinement.identity(basis.mesh))
    references = weakref.ref(embedding.scalar), weakref.ref(embedding.trial.scalar)
    del embedding
    assert [reference() for reference in references] == [None, None]


def test_an_element_that_cannot_be_prepared_has_bars_all_the_same():
    basis = skfem.Basis(create_unstructured_square(40), skfem.ElementTriCR())
    prepare_enrichment(basis, lambda: False)
    assert solve_poisson(basis).posterior.std().max() > 0
