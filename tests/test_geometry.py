"""The geometry error in the posterior, against exact solutions on curved domains."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad

import gpfem
from gpfem.estimators.geometry import layer, solutions
from gpfem.fem.curved import reconstruct_domain
from gpfem.meshes.refine import refine
from gpfem.testing import curved, curved_domains, domains
from gpfem.testing.curved import build_diffusion, compute_radii, evaluate_paraboloid
from gpfem.testing.field_scoring import compute_field_scores
from gpfem.testing.scoring import (
    CALL_FORMS,
    build_quadrature_basis,
    compute_derived_coverage,
    compute_scores,
    solve_in_form,
)

P1, P2 = skfem.ElementTriP1(), skfem.ElementTriP2()
DISC = skfem.MeshTri.init_circle(3).with_boundaries({"rim": lambda x: x[0] < 2})
POISSON = build_diffusion(4)
INTEGRAL = skfem.LinearForm(lambda v, _: v)


def project_to_circle(x):
    return x / np.linalg.norm(x, axis=0)


def solve_disc(**options):
    return gpfem.solve(POISSON, basis=skfem.Basis(DISC, P2), **options)


def assert_calibrated(u, exact, form="function"):
    scores = compute_scores(u, exact)
    assert not scores.list_missed_targets(form), scores


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize(
    ("mesh", "element"),
    [
        (DISC, P1),
        (DISC, P2),
        (skfem.MeshTri2.init_circle(3), P2),
        (skfem.MeshTri.init_circle(2).refined(2), P2),
    ],
)
def test_the_band_covers_the_disc(mesh, element, form):
    assert_calibrated(
        solve_in_form(POISSON, skfem.Basis(mesh, element), form), evaluate_paraboloid, form
    )


def test_the_mesh_as_the_domain_misses_the_disc_and_has_no_geometry_error():
    u = solve_disc(geometry="mesh")
    assert compute_scores(u, evaluate_paraboloid).coverage < 0.2
    assert "geometry" not in u.posterior.variance_split([0, 0])
    split = solve_disc().posterior.variance_split([0, 0])
    assert split["geometry"] > 100 * split["mesh"]


@pytest.mark.parametrize("element", [P1, P2])
def test_the_band_covers_the_polygon_too(element):
    mesh = skfem.MeshTri.init_circle(2)
    fine = skfem.Basis(mesh.refined(3), P2)
    expected = skfem.solve(*POISSON(fine))[: mesh.refined(2).nvertices]
    posterior, x = (
        gpfem.solve(POISSON, basis=skfem.Basis(mesh, element)).posterior,
        mesh.refined(2).p,
    )
    assert np.mean(abs(expected - posterior.mean(x)) <= 1.96 * posterior.std(x)) > 0.95


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("mesh", [domains.create_lshape(4), skfem.MeshTri.init_circle(1).refined()])
def test_a_polygon_keeps_its_band_bit_for_bit(mesh, form):
    basis = skfem.Basis(mesh, P2)
    arguments = (POISSON,) if form == "function" else POISSON(basis)
    stds = [
        gpfem.solve(*arguments, basis=basis, geometry=g).posterior.std() for g in ("auto", "mesh")
    ]
    assert np.array_equal(*stds)


def test_a_given_projection_curves_an_octagon():
    mesh = skfem.MeshTri.init_circle(1).refined(2).with_boundaries({"rim": lambda x: x[0] < 2})
    u = gpfem.solve(POISSON, basis=skfem.Basis(mesh, P2), geometry={"rim": project_to_circle})
    assert_calibrated(u, evaluate_paraboloid)


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"hole": project_to_circle}, "names 'hole'.*'rim'"),
        ({"rim": lambda x: x * np.nan}, r"geometry\['rim'\] returned NaN"),
        ({"rim": lambda x: x.T}, r"geometry\['rim'\] must map.*same shape"),
        ({"rim": lambda x: 0.5 * project_to_circle(x)}, r"geometry\['rim'\].*folds"),
        ({"rim": lambda x: -x}, r"geometry\['rim'\].*folds"),
        (
            {"rim": lambda x: x * np.where(compute_radii(x) < 0.9999, 0.6, 1)},
            r"geometry\['rim'\].*folds",
        ),
        ({"rim": 1.0}, r"geometry\['rim'\] must be a function"),
        ("curved", "geometry= takes 'auto'"),
    ],
)
def test_a_bad_geometry_is_named(geometry, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve_disc(geometry=geometry).posterior.std()


def test_points_between_the_mesh_and_the_circle_are_evaluated():
    posterior, angles = solve_disc().posterior, np.linspace(0.01, 6, 40)
    x = np.array([np.cos(angles), np.sin(angles)])
    assert np.all(abs(posterior.mean(x)) <= 1.96 * posterior.std(x))
    assert abs(posterior.corrected().mean(x)).max() < 1e-4
    with pytest.raises(ValueError, match="outside the mesh"):
        posterior.mean(1.02 * x)


@pytest.mark.parametrize("form", CALL_FORMS)
def test_corrected_removes_the_geometry_error(form):
    u = solve_in_form(POISSON, skfem.Basis(DISC, P2), form)
    corrected = pickle.loads(pickle.dumps(u.posterior)).corrected()
    expected = evaluate_paraboloid(u.posterior.basis.doflocs)
    errors = abs(corrected.mean() - expected)
    assert errors.max() < abs(u - expected).max() / 100
    assert np.mean(errors <= 1.96 * corrected.std()) > 0.95


def test_functionals_are_those_of_the_exact_domain():
    """With u = 350 + 1 - r², the missing area is nearly all of the error."""
    posterior = gpfem.solve(build_diffusion(4, 350), basis=skfem.Basis(DISC, P2)).posterior
    flux = skfem.LinearForm(lambda v, w: dot(grad(v), w.n))
    cases = [
        (INTEGRAL, 350.5 * np.pi),
        (lambda basis: INTEGRAL.assemble(basis.boundary()), 700 * np.pi),
        (lambda basis: flux.assemble(basis.boundary()), -4 * np.pi),
    ]
    for form, expected in cases:
        plain, corrected = (p.functional(form) for p in (posterior, posterior.corrected()))
        assert abs(plain.mean() - expected) <= 1.96 * plain.std() < 0.02 * abs(expected)
        assert abs(corrected.mean() - expected) <= 1.96 * corrected.std() < 0.1 * plain.std()


def test_a_function_that_builds_on_its_own_mesh_is_covered():
    def system(basis):
        A, b = build_diffusion(lambda x: 4 + evaluate_paraboloid(x), None, reaction=1)(basis)
        return A, b - 2 * INTEGRAL.assemble(skfem.FacetBasis(DISC, basis.elem))

    assert_calibrated(
        gpfem.solve(system, basis=skfem.Basis(DISC, P2)), evaluate_paraboloid, "matrices"
    )


def test_a_point_load_is_found_on_the_curved_mesh():
    def system(basis):
        A = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v))).assemble(basis)
        return skfem.condense(A, basis.point_source(np.zeros(2)), D=basis.get_dofs())

    posterior, x = (
        gpfem.solve(system, basis=skfem.Basis(DISC, P2)).posterior,
        np.array([[0.6, 0.9], [0.3, 0]]),
    )
    errors = abs(posterior.mean(x) + np.log(compute_radii(x)) / (2 * np.pi))
    assert errors / posterior.std(x) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("form", CALL_FORMS)
def test_an_interface_without_a_name_is_found(form):
    ring = domains.map_to_annulus(domains.create_square(9))

    def system(basis):
        is_inner = compute_radii(basis.mesh.p[:, basis.mesh.t].mean(axis=1)) < 1
        k = np.where(is_inner, 8.0, 1.0)[:, None]
        A = skfem.BilinearForm(lambda u, v, _: k * dot(grad(u), grad(v))).assemble(basis)
        fixed = basis.get_dofs(curved.find_facets(basis, curved.is_off_axes))
        return skfem.condense(
            A,
            basis.zeros(),
            np.log(2) * np.where(compute_radii(basis.doflocs) < 1, -1 / 8, 1),
            D=fixed,
        )

    def exact(x):
        return np.log(compute_radii(x)) / np.where(compute_radii(x) < 1, 8, 1)

    assert compute_scores(solve_in_form(system, skfem.Basis(ring, P2), form), exact).coverage > 0.95


@pytest.mark.parametrize("form", CALL_FORMS)
def test_the_stress_in_a_cylinder_under_pressure_is_covered(form):
    mesh = domains.map_to_annulus(domains.create_square(6), inner=(1, 1))
    u = solve_in_form(curved.assemble_lame, skfem.Basis(mesh, skfem.ElementVector(P2)), form)
    assert_calibrated(u, curved.evaluate_lame)
    stress = u.posterior.derived(lambda u, _: curved.compute_stress(u)[1, 1])
    assert abs(stress.mean([1, 0]) - 5 / 3) <= 1.96 * stress.std([1, 0]) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("form", CALL_FORMS)
def test_assembling_the_curved_layer_alone_gives_the_same_band(form, monkeypatch):
    system = build_diffusion(lambda x: np.exp(x[0]), 1, lambda x: x[0] > 0, flux=2, robin=1)
    basis, changes = skfem.Basis(skfem.MeshTri.init_circle(5), P1), []

    def record_change(*arguments):
        changes.append(layer.assemble_layer_change(*arguments))
        return changes[-1]

    monkeypatch.setattr(solutions, "assemble_layer_change", record_change)
    actual = solve_in_form(system, basis, form).posterior.variance_split([0.3, 0.2])
    monkeypatch.setattr(solutions, "assemble_layer_change", lambda *_: None)
    expected = solve_in_form(system, basis, form).posterior.variance_split([0.3, 0.2])
    assert changes[0] is not None
    assert actual["geometry"] == pytest.approx(expected["geometry"], rel=0.01)


@pytest.mark.slow
def test_a_load_that_depends_on_the_whole_mesh_is_assembled_on_all_of_it():
    def system(basis):
        return build_diffusion(4 * np.pi / basis.dx.sum())(basis)

    u = gpfem.solve(system, basis=skfem.Basis(skfem.MeshTri.init_circle(5), P2))
    assert abs(u[0] - 1) <= 1.96 * u.posterior.std([0, 0]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "exact", "basis", "atol"),
    [
        (POISSON, evaluate_paraboloid, skfem.Basis(skfem.MeshTri.init_circle(2), P1), 3e-3),
        (POISSON, evaluate_paraboloid, skfem.Basis(skfem.MeshTri.init_circle(2), P2), 5e-4),
        (
            curved.assemble_lame,
            curved.evaluate_lame,
            skfem.Basis(
                domains.map_to_annulus(domains.create_square(4), inner=(1, 1)),
                skfem.ElementVector(P2),
            ),
            2e-3,
        ),
    ],
)
def test_adapt_meets_its_tolerance_on_the_curved_domain(system, exact, basis, atol):
    u = gpfem.adapt(system, basis, norm="L2", atol=atol)
    fine, x = build_quadrature_basis(u.posterior.basis)
    error = np.sqrt(np.sum(fine.dx * (fine.interpolate(np.asarray(u)) - exact(x)) ** 2))
    assert 0.1 * atol < error < atol


@pytest.mark.slow
def test_adapt_refuses_a_tolerance_below_the_uncertainty_of_a_free_curve():
    mesh = skfem.MeshTri.init_circle(2)
    mesh = replace(mesh, doflocs=mesh.p * (1 + 0.1 * curved.evaluate_harmonic(mesh.p)))
    with pytest.raises(gpfem.ToleranceError, match="geometry="):
        gpfem.adapt(POISSON, skfem.Basis(mesh, P2), norm="L2", atol=1e-5)


def test_snapped_refinements_converge_to_the_disc():
    domain, errors = reconstruct_domain(skfem.MeshTri.init_circle(2)), []
    for _ in range(2):
        domain = domain.snap_refinement(refine(domain.mesh))
        u = gpfem.solve(POISSON, basis=skfem.Basis(domain.mesh, P2), geometry=domain)
        assert_calibrated(u, evaluate_paraboloid)
        errors.append(abs(u[0] - 1))
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.1)


def test_a_periodic_mesh_has_its_wavy_side_curved():
    """u = 0 on y = 1 + cos(2πx)/20, and natural on y = 0."""

    def get_height(x):
        return 1 + np.cos(2 * np.pi * x) / 20

    def exact(x):
        return get_height(x[0]) ** 2 - x[1] ** 2

    def source(x):
        angle = 2 * np.pi * x[0]
        return 2 + 4 * np.pi**2 * (np.cos(angle) / 10 + np.cos(2 * angle) / 200)

    mesh = domains.create_periodic_square(16)
    mesh = replace(mesh, doflocs=mesh.doflocs * [1 + 0 * mesh.p[0], get_height(mesh.p[0])])

    def system(basis):
        A, b = build_diffusion(source, None)(basis)
        fixed = basis.get_dofs().all()
        return skfem.condense(A, b, D=fixed[basis.doflocs[1, fixed] > 0.5])

    assert compute_scores(gpfem.solve(system, basis=skfem.Basis(mesh, P2)), exact).coverage > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("element", [P1, P2])
def test_laplace_beltrami_on_a_sphere(element):
    exact = curved.evaluate_spherical
    system = build_diffusion(lambda x: 7 * exact(x), None, reaction=1)
    u = gpfem.solve(system, basis=skfem.Basis(skfem.MeshTri.init_sphere(2), element))
    assert_calibrated(u, exact)

    def gradient(x):
        return (np.array([x[1], x[0], 0 * x[0]]) - 2 * x * exact(x)) / np.sum(x**2, axis=0)

    assert compute_derived_coverage(u, lambda u, _: grad(u), gradient) > 0.95
    x = project_to_circle(np.random.default_rng(0).normal(size=(3, 100)))
    assert np.mean(abs(u.posterior.mean(x) - exact(x)) <= 1.96 * u.posterior.std(x)) > 0.95


def test_an_arc_in_space_has_the_length_of_its_circle():
    angles = np.linspace(0, np.pi, 11)
    p = np.array([np.cos(angles), 0.6 * np.sin(angles), 0.8 * np.sin(angles)])
    mesh = replace(domains.create_line(10), doflocs=p)

    def exact(x):
        return (s := np.arccos(project_to_circle(x)[0])) * (np.pi - s)

    assert_calibrated(
        gpfem.solve(build_diffusion(2), basis=skfem.Basis(mesh, skfem.ElementLineP2())), exact
    )


@pytest.mark.slow
@pytest.mark.parametrize("problem", curved.CURVED_PROBLEMS, ids=lambda p: f"{p.name} P{p.degree}")
def test_the_reference_problems_are_covered(problem):
    pytest.importorskip("gmsh")
    basis = problem.create_basis(problem.sizes[0])
    form = "function" if basis.mesh.gdim() > basis.mesh.dim() else CALL_FORMS[problem.degree > 1]
    scores = compute_scores(solve_in_form(problem.system, basis, form), problem.exact)
    is_ambiguous = form == "matrices" and problem.name in (
        "Disc, data by formula",
        "Disc, varying flux",
    )
    assert not scores.list_missed_targets("matrices", coarse=is_ambiguous), scores


@pytest.mark.slow
@pytest.mark.parametrize("problem", curved.ELEMENT_PROBLEMS, ids=lambda p: p.name)
def test_other_elements_are_covered(problem):
    pytest.importorskip("gmsh")
    mesh = curved_domains.generate_mesh(problem.add_shape, problem.sizes[0])
    posterior = gpfem.solve(problem.system, basis=skfem.Basis(mesh, problem.element)).posterior
    scores = compute_field_scores(posterior.split()[problem.part], problem.exact)
    assert not scores.list_missed_targets("function"), scores


@pytest.mark.slow
@pytest.mark.parametrize("form", CALL_FORMS)
def test_nafems_le1_on_a_first_order_mesh(form):
    pytest.importorskip("gmsh")
    mesh = curved_domains.generate_mesh(curved_domains.add_elliptic_membrane, 0.12)
    posterior = solve_in_form(
        curved.assemble_le1, skfem.Basis(mesh, skfem.ElementVector(P2)), form
    ).posterior
    for each, width in (posterior, 15), (posterior.corrected(), 1.5):
        stress = each.derived(lambda u, _: curved.compute_stress(u, lame=curved.PLANE_STRESS)[1, 1])
        assert abs(stress.mean([2, 0]) - curved.LE1_STRESS) <= 1.96 * stress.std([2, 0]) < width


@pytest.mark.slow
def test_the_band_of_a_box_with_filleted_edges_holds_the_solution_on_the_exact_box():
    """Its fillets have few vertices each, so the reconstructed gap is 30% off."""
    pytest.importorskip("gmsh", exc_type=(ImportError, OSError))
    radius, core = 0.3, np.array([[0.5], [0.4], [0.3]])

    def add_box(occ):
        box = occ.addBox(-0.8, -0.7, -0.6, 1.6, 1.4, 1.2)
        occ.synchronize()
        occ.fillet([box], [tag for _, tag in occ.getEntities(1)], [radius])

    def project_to_box(x):
        nearest = x.clip(-core, core)
        return nearest + radius * project_to_circle(x - nearest)

    mesh = curved_domains.generate_mesh(add_box, 0.2, 3).with_boundaries(
        {"all": lambda x: x[0] < 1}
    )
    basis = skfem.Basis(mesh, skfem.ElementTetP2())
    exact = solve_in_form(POISSON, basis, "matrices", {"all": project_to_box}).posterior.corrected()
    u = solve_in_form(POISSON, basis, "matrices")
    scores = compute_scores(u, lambda x: exact.mean(x.reshape(3, -1)).reshape(x.shape[1:]))
    assert scores.list_missed_targets("matrices") == []
