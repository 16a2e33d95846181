"""`transfer_field`, against polynomials and scikit-fem's own interpolation."""

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad
from skfem.models import unit_load

import gpfem
from gpfem.fem.curved import reconstruct_domain
from gpfem.meshes.refine import grade, refine
from gpfem.testing import domains
from gpfem.testing.scoring import compute_scores

MESH = domains.create_unstructured_square(4)
SOURCE = skfem.Basis(MESH, skfem.ElementTriP2())
CELLS = SOURCE.with_element(skfem.ElementTriP0())
TARGETS = {
    "higher degree": skfem.Basis(MESH, skfem.ElementTriP3()),
    "refined": skfem.Basis(refine(MESH).mesh, skfem.ElementTriP1()),
    "graded": skfem.Basis(grade(MESH, [0, 12], 8).mesh, skfem.ElementTriP1()),
    "submesh": skfem.Basis(MESH.restrict(np.arange(5, 15)), skfem.ElementTriP1()),
    "subdomain": skfem.Basis(MESH, skfem.ElementTriP1(), elements=np.arange(5, 15)),
    "boundary": skfem.Basis(refine(MESH).mesh, skfem.ElementTriP1()).boundary(),
    "interior facets": skfem.InteriorFacetBasis(MESH, skfem.ElementTriP1(), side=1),
    "another mesh": skfem.Basis(domains.create_quad_square(5), skfem.ElementQuad2()),
}


def evaluate_quadratic(x):
    return x[0] ** 2 - 3j * x[0] * x[1]


@pytest.mark.parametrize("name", TARGETS)
def test_quadratic_and_its_gradient_are_exact(name):
    field = gpfem.transfer_field(evaluate_quadratic(SOURCE.doflocs), SOURCE, TARGETS[name])
    x = np.asarray(TARGETS[name].global_coordinates())
    np.testing.assert_allclose(field, evaluate_quadratic(x), atol=1e-12)
    np.testing.assert_allclose(field.grad, [2 * x[0] - 3j * x[1], -3j * x[0]], atol=1e-11)


def test_cell_values_follow_their_parents_and_sides():
    values, step = np.arange(MESH.nelements), refine(MESH)
    for side in 0, 1:
        facets = skfem.InteriorFacetBasis(step.mesh, skfem.ElementTriP1(), side=side)
        field = np.asarray(gpfem.transfer_field(values, CELLS, facets))
        assert (field == step.parents[facets.tind, None]).all()


@pytest.mark.parametrize(
    "element",
    [
        skfem.ElementTriRT1() * skfem.ElementTriP0(),
        skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriMorley(),
    ],
)
def test_mixed_elements_match_interpolate(element):
    source = skfem.Basis(MESH, element)
    target = skfem.Basis(
        MESH.translated([0, 0]), skfem.ElementTriP1(), quadrature=source.quadrature
    )
    u = np.random.default_rng(0).normal(size=source.N)
    pairs = zip(gpfem.transfer_field(u, source, target), source.interpolate(u), strict=True)
    for field, expected in pairs:
        for a, b in zip(field.astuple, expected.astuple, strict=True):
            assert (a is b is None) or np.allclose(a, b)


def test_curved_cells_keep_their_material():
    mesh = skfem.MeshTri.init_circle(2)
    step = refine(mesh)
    curved = reconstruct_domain(mesh).build_curved_mesh(step)
    source, target = (
        skfem.Basis(mesh, skfem.ElementTriP0()),
        skfem.Basis(curved, skfem.ElementTriP4()),
    )
    field = gpfem.transfer_field(np.arange(source.N), source, target)
    assert (np.asarray(field) == step.parents[:, None]).all()


def test_finer_mesh_of_a_disc_is_extrapolated():
    source, target = (skfem.Basis(skfem.MeshTri.init_circle(k), SOURCE.elem) for k in (2, 4))
    field = gpfem.transfer_field(evaluate_quadratic(source.doflocs), source, target)
    np.testing.assert_allclose(field, evaluate_quadratic(target.global_coordinates()), atol=1e-12)


def test_system_with_a_material_array_has_calibrated_bars():
    basis = skfem.Basis(domains.create_square(8), skfem.ElementTriP1())
    cells = basis.with_element(skfem.ElementTriP0())
    conductivity = np.where(cells.doflocs[0] < 0.5, 1.0, 4.0)

    def system(basis):
        form = skfem.BilinearForm(lambda u, v, w: w.k * dot(grad(u), grad(v)))
        A = form.assemble(basis, k=gpfem.transfer_field(conductivity, cells, basis))
        return skfem.condense(A, unit_load.assemble(basis), D=basis.get_dofs(lambda x: x[0] == 0))

    def evaluate_exact(x):
        integral = x[0] - x[0] ** 2 / 2
        return np.where(x[0] < 0.5, integral, 3 / 8 + (integral - 3 / 8) / 4)

    scores = compute_scores(gpfem.solve(system, basis=basis), evaluate_exact)
    assert scores.coverage >= 0.95 and 0.8 < scores.effectivity < 1.5


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="one for each DOF of source_basis"):
        gpfem.transfer_field(np.ones(MESH.nelements), SOURCE, SOURCE)
    with pytest.raises(TypeError, match="piecewise constant basis"):
        gpfem.transfer_field(np.ones(MESH.nelements), MESH, SOURCE)
    with pytest.raises(ValueError, match="outside the mesh of source_basis"):
        gpfem.transfer_field(SOURCE.ones(), SOURCE, skfem.Basis(MESH.scaled(1000.0), SOURCE.elem))
