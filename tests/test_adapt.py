"""`adapt` against exact solutions, and `corrected()` against the same."""

import pickle

import numpy as np
import pytest
import skfem
from skfem.models import laplace, unit_load

import gpfem
from gpfem.studies.common import compute_solution_norm
from gpfem.studies.indicators import mark_dorfler
from gpfem.testing.adaptivity import (
    LSHAPE_ENERGY_NORM,
    assemble_lshape,
    compare_intervals,
    compute_correction_scores,
    measure_adapted_error,
    measure_convergence_rate,
)
from gpfem.testing.catalog import find_problem
from gpfem.testing.domains import create_lshape
from gpfem.testing.exact_error import compute_exact_error, compute_exact_moment, moment_form
from gpfem.testing.scalar import build_corner_solution


def create_p1_basis(mesh):
    return skfem.Basis(mesh, skfem.ElementTriP1())


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("Rod", 1, 4, "L2", 1e-4),
        ("Rod, quadratic, layers", 2, 4, "energy", 1e-4),
        ("Rod", 1, 4, "moment", 1e-4),
        ("Sine", 2, 2, "L2", 2e-4),
        ("Peak", 1, 4, "L2", 1e-3),
        ("Boundary layer", 1, 4, "moment", 2e-3),
        ("L-shape", 1, 2, "L2", 1e-3),
        ("L-shape", 1, 2, "moment", 1e-3),
        ("Kellogg 0.1", 1, 2, "energy", 0.25),
        ("Kirsch plate", 1, 4, "energy", 0.6),
        ("Elastic, clamped", 1, 4, "moment", 2e-3),
        ("Fichera", 1, 2, "L2", 4e-2),
    ],
    ids=str,
)
def test_the_exact_error_ends_just_inside_the_tolerance(case):
    assert 0.3 <= measure_adapted_error(*case)[1] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name, degree, atol", [("L-shape", 1, 0.02), ("L-shape", 2, 2e-3)])
def test_the_rate_is_optimal_at_a_corner(name, degree, atol):
    """Uniform refinement gives 1/3 at either degree."""
    assert measure_convergence_rate(name, degree, atol)[1] > 0.9 * degree / 2


def test_a_goal_is_refined_for_upstream():
    problem, point = find_problem("Boundary layer"), np.array([[-0.5], [-0.5]])
    sizes = []
    u = gpfem.adapt(
        problem.assemble_system,
        problem.create_basis(8),
        functional=lambda basis: basis.probes(point),
        atol=2e-3,
        callback=lambda u: sizes.append(len(u)),
    )
    assert abs(u.posterior.mean(point) - problem.exact(point)) < 2e-3 and len(u) in sizes
    # The flow runs from the point to the layers, where the error is largest and does no harm.
    p = u.posterior.basis.mesh.p
    assert np.sum((p < 0).all(axis=0)) > 3 * np.sum((p > 0).all(axis=0))


def assemble_by_position(basis):
    """The L-shape, with no call of get_dofs."""
    (x, y), values = basis.doflocs, build_corner_solution(2 / 3)(basis.doflocs)
    edge = (abs(basis.doflocs).max(axis=0) > 1 - 1e-12) | (x > -1e-12) & (y < 1e-12)
    return skfem.condense(
        3 * laplace.assemble(basis), basis.zeros(), x=values, D=np.flatnonzero(edge)
    )


@pytest.mark.parametrize(
    "system, k, rel", [(assemble_lshape, 1, 0.003), (assemble_by_position, 3, 0.03)]
)
def test_rtol_in_energy_counts_the_dirichlet_data(system, k, rel):
    """The norm comes from the whole matrix if get_dofs chooses the DOFs, and is else estimated."""
    u = gpfem.adapt(system, create_p1_basis(create_lshape(2)), rtol=0.05, norm="energy")
    assert (
        0.6
        < compute_exact_error(find_problem("L-shape"), u.posterior.basis, u, "energy")
        / LSHAPE_ENERGY_NORM
        / 0.05
        < 1
    )
    assert compute_solution_norm(system, u.posterior, "energy") == pytest.approx(
        k**0.5 * LSHAPE_ENERGY_NORM, rel=rel
    )


def test_rtol_in_l2_and_of_a_functional():
    problem = find_problem("Sine")
    u = gpfem.adapt(problem.assemble_system, problem.create_basis(4), rtol=0.01, atol=1e-9)
    assert 0.3 < compute_exact_error(problem, u.posterior.basis, u, "L2") / (0.01 * 0.5) < 1
    u = gpfem.adapt(
        problem.assemble_system, problem.create_basis(4), rtol=0.01, functional=moment_form
    )
    tolerance = 0.01 * compute_exact_moment(problem, u.posterior.basis)
    assert 0.3 < compute_exact_error(problem, u.posterior.basis, u, "moment") / tolerance < 1


def test_named_groups_survive_and_the_arguments_do_not_change():
    mesh = create_lshape(4).with_boundaries({"left": lambda p: p[0] == -1})
    mesh = mesh.with_subdomains({"top": lambda p: p[1] > 0})

    def assemble_system(basis):
        b = unit_load.assemble(skfem.Basis(basis.mesh, basis.elem, elements="top"))
        return skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs("left"))

    u = gpfem.adapt(assemble_system, create_p1_basis(mesh), atol=0.1, norm="H1")
    basis = u.posterior.basis
    assert mesh.nelements == 24 < basis.nelems and u.posterior.error("H1") <= 0.1
    assert (
        basis.boundary("left").dx.sum()
        == skfem.Basis(basis.mesh, basis.elem, elements="top").dx.sum()
        == pytest.approx(2)
    )
    assert u == pytest.approx(skfem.solve(*assemble_system(basis)))


def test_a_mesh_within_the_tolerance_is_kept():
    basis = create_p1_basis(create_lshape(8))
    assert gpfem.adapt(assemble_lshape, basis, atol=0.1).posterior.basis is basis


@pytest.mark.parametrize("gradient", [0, 1])
@pytest.mark.parametrize("goal", [{}, {"norm": "energy"}, {"functional": unit_load}])
def test_an_exact_solution_is_not_refined(gradient, goal):
    def assemble_system(basis):
        x = gradient * basis.doflocs[0]
        return skfem.condense(laplace.assemble(basis), basis.zeros(), x=x, D=basis.get_dofs())

    assert (
        len(
            gpfem.adapt(
                assemble_system, create_p1_basis(create_lshape(4)), rtol=1e-8, max_dofs=99, **goal
            )
        )
        == 21
    )


def test_quadrilaterals_are_refined_uniformly():
    problem = find_problem("Quadrilaterals")
    u = gpfem.adapt(problem.assemble_system, problem.create_basis(4), atol=5e-3)
    assert len(u) == 17**2 and compute_exact_error(problem, u.posterior.basis, u, "L2") < 5e-3


def test_the_limit_raises_with_the_best_solution():
    with pytest.raises(gpfem.ToleranceError, match="max_dofs=300") as caught:
        gpfem.adapt(assemble_lshape, create_p1_basis(create_lshape(2)), atol=1e-9, max_dofs=300)
    u = caught.value.solution
    assert 100 < len(u) <= 300
    true = compute_exact_error(find_problem("L-shape"), u.posterior.basis, u, "L2")
    assert u.posterior.error() == pytest.approx(true, rel=0.2)
    assert np.array_equal(pickle.loads(pickle.dumps(caught.value)).solution, u)


def test_refinement_stops_above_rounding():
    """Far from the origin, coordinates have few digits to spare."""

    def assemble_system(basis):
        b = unit_load.assemble(basis)
        return skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs())

    basis = skfem.Basis(skfem.MeshLine(2.0**30 + np.arange(5)), skfem.ElementLineP1())
    with pytest.raises(gpfem.ToleranceError, match="as small as rounding"):
        gpfem.adapt(assemble_system, basis, atol=1e-9)


def test_dorflers_set_is_the_smallest_with_its_fraction():
    rng = np.random.default_rng(0)
    for _ in range(100):
        fractions, theta = rng.lognormal(0, 2, rng.integers(1, 30)), rng.uniform(0.01, 1)
        marked = mark_dorfler(fractions, theta)
        fewer = np.sort(fractions)[::-1][: len(marked) - 1]
        assert fewer.sum() < theta * fractions.sum() <= fractions[marked].sum()


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "positive atol"),
        ({"atol": 0}, "positive atol"),
        ({"atol": 1, "rtol": -1}, "positive atol"),
        ({"rtol": np.nan}, "positive atol"),
        ({"atol": 1, "norm": "max"}, "norm must be"),
        ({"atol": 1, "norm": "L2", "functional": moment_form}, "not both"),
        ({"atol": 1, "functional": np.ones(8)}, "LinearForm"),
        ({"atol": 1, "theta": 0}, "theta"),
        ({"atol": 1, "max_dofs": 5}, "8 DOFs"),
    ],
)
def test_invalid_input_is_reported(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gpfem.adapt(assemble_lshape, create_p1_basis(create_lshape(2)), **options)


def test_matrices_and_meshes_are_not_a_system_and_a_basis():
    basis = create_p1_basis(create_lshape(2))
    with pytest.raises(TypeError, match="weak form"):
        gpfem.adapt(assemble_lshape(basis), basis, atol=1)
    with pytest.raises(TypeError, match="Basis"):
        gpfem.adapt(assemble_lshape, basis.mesh, atol=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, degree, form",
    [
        ("Rod, layers", 1, "function"),
        ("Neumann", 1, "function"),
        ("L-shape", 1, "function"),
        ("L-shape", 1, "matrices"),
        ("Sine", 2, "function"),
        ("Elastic, tractions", 1, "function"),
    ],
)
def test_the_corrected_mean_is_better_and_has_calibrated_intervals(name, degree, form):
    problem = find_problem(name, degree)
    missed = compute_correction_scores(
        problem, problem.create_basis(problem.sizes[0]), form
    ).list_missed_targets(problem)
    assert not missed


@pytest.mark.parametrize("name", ["Rod, layers", "Neumann"])
def test_the_corrected_band_from_matrices_also_covers_a_nodal_load(name):
    """So for a load that was integrated, it misses the effectivity target of 4."""
    problem = find_problem(name)
    scores = compute_correction_scores(problem, problem.create_basis(problem.sizes[0]), "matrices")
    assert scores.list_missed_targets(problem) == ["effectivity"]
    assert scores.effectivity < scores.gain  # the band is still narrower than the original error


def test_one_mesh_covers_a_functional_where_the_gci_of_three_does_not():
    plain, gci, corrected = compare_intervals("Sine, unstructured", 1, 6)
    assert plain[0] < plain[1] and corrected[0] < corrected[1] < gci[1] / 2 and gci[0] > gci[1]
