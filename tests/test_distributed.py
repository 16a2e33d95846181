"""Error bars on distributed meshes, against exact solutions and the serial posterior.

Run with any number of ranks, so that a failure on one rank ends all:

    mpiexec -n 2 python -m mpi4py -m pytest -x tests/test_distributed.py
"""

import logging
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad
from skfem.models import laplace, mass, unit_load

import gpfem
from gpfem.meshes.partition import Partition, get_partition
from gpfem.meshes.refine import grade, refine
from gpfem.testing.catalog import PROBLEM_GROUPS
from gpfem.testing.domains import create_lshape, create_unstructured_square
from gpfem.testing.engineering import assemble_heat, create_square_with_core
from gpfem.testing.equations import elasticity_form, force_form
from gpfem.testing.scoring import build_quadrature_basis

pytest.importorskip("petsc4py")
pytest.importorskip("pymetis")
COMM = pytest.importorskip("mpi4py.MPI").COMM_WORLD
LAST_RANK = COMM.size - 1
STD_RTOL = 0.03  # against the serial posterior
REFUSAL = partial(pytest.raises, gpfem.EstimationError)
BLOCKING_SCRIPT = """
import gpfem, gpfem.distributed.calls, skfem, skfem.models
gpfem.distributed.calls._MIN_TIMEOUT = 1
def system(basis):
    A = skfem.models.mass.assemble(basis)
    if hasattr(A, "comm") and A.comm.rank:
        raise KeyError("with PETSc only")
    return A, skfem.models.unit_load.assemble(basis)
mesh = skfem.MeshTri().refined(2).distributed()
gpfem.solve(system, basis=skfem.Basis(mesh, skfem.ElementTriP1()))
"""


@pytest.fixture
def iterative_solvers(monkeypatch, caplog):
    """The code paths of a large problem: multigrid, several chunks, and several batches."""
    monkeypatch.setattr("gpfem.distributed.solvers._MAX_CHEAP_DIRECT_UNKNOWNS", {2: 0, 3: 0})
    monkeypatch.setattr("gpfem.distributed.assembly._CHUNK_CELL_DOFS", 3000)
    monkeypatch.setattr("gpfem.gp.gaussian._PROBE_COUNTS", (16, 16))
    caplog.set_level(logging.DEBUG, "gpfem.distributed")


@pytest.fixture
def output_directory(tmp_path):
    return Path(COMM.bcast(tmp_path))


def create_square(n=8):
    return skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2).with_defaults()


def create_bases(mesh, element=None):
    """The serial basis and the distributed one."""
    element = element or mesh.elem()
    return skfem.Basis(mesh, element), skfem.Basis(mesh.distributed(), element)


def solve_both(system, mesh, element=None, **options):
    """The serial posterior and the distributed one."""
    return [gpfem.solve(system, basis=b, **options).posterior for b in create_bases(mesh, element)]


def solve_distributed(system, mesh=None, element=None, **options):
    return gpfem.solve(system, basis=create_bases(mesh or create_square(), element)[1], **options)


def evaluate_sine(x):
    return np.sin(np.pi * x[0]) * np.sin(np.pi * x[1])


def assemble_sine(basis):
    load = skfem.LinearForm(lambda v, w: 2 * np.pi**2 * evaluate_sine(w.x) * v)
    return skfem.condense(laplace.assemble(basis), load.assemble(basis), D=basis.get_dofs())


def assemble_unit_load(basis):
    return skfem.enforce(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())


def assemble_cantilever(basis):
    """Its weight is 1 a unit volume."""
    weight = np.multiply.outer(-np.eye(basis.mesh.dim())[1], np.ones_like(basis.dx))
    A, b = elasticity_form.assemble(basis, lam=1.5, mu=1), force_form.assemble(basis, f=weight)
    return skfem.condense(A, b, D=basis.get_dofs("left"))


def find_problem(name, degree, dim):
    problems = (problem for group in PROBLEM_GROUPS.values() for problem in group)
    matches = (p for p in problems if p.name == name and p.degree == degree)
    return next(p for p in matches if p.mesh(p.sizes[0]).dim() == dim)


def assert_same_std(serial, distributed, rtol=STD_RTOL):
    """At the quadrature points of this rank's cells, in the 2-norm."""
    points = build_quadrature_basis(distributed.basis, 2)[1]
    points = points.reshape(len(points), -1)
    expected, actual = serial.std(points), distributed.std(points)
    squares = COMM.allreduce(np.array([np.sum((actual - expected) ** 2), np.sum(expected**2)]))
    assert np.sqrt(squares[0] / squares[1]) < rtol


def assert_same_distribution(expected, actual):
    assert actual.mean() == pytest.approx(expected.mean(), abs=STD_RTOL * expected.std())
    assert actual.std() == pytest.approx(expected.std(), rel=STD_RTOL)
    assert len(set(COMM.allgather((actual.mean(), actual.std())))) == 1


def assert_calibrated(problem, size=None):
    mesh = problem.mesh(size or problem.sizes[0])
    element = problem.create_basis(problem.sizes[0]).elem
    serial, posterior = solve_both(problem.assemble_system, mesh, element)
    assert_same_std(serial, posterior)
    fine, points = build_quadrature_basis(posterior.basis)
    error = problem.exact(points) - np.asarray(fine.interpolate(posterior.mean()))
    std = posterior.std(points.reshape(len(points), -1)).reshape(error.shape)
    integrands = abs(error) <= 1.96 * std, np.ones_like(std), std**2, error**2
    covered, volume, variance, square = COMM.allreduce(
        np.array([np.sum(fine.dx * integrand) for integrand in integrands])
    )
    assert covered / volume >= 0.95
    assert 0.8 <= np.sqrt(variance / square) <= 1.5
    assert posterior.error() == pytest.approx(serial.error(), rel=STD_RTOL)


@pytest.mark.parametrize(
    ("name", "degree", "dim"),
    [
        ("Sine, unstructured, enforce", 1, 2),
        ("Neumann and Robin", 2, 2),
        ("Anisotropic", 1, 2),
        ("Smooth k", 1, 2),
        ("Helmholtz, k = 12", 2, 2),
        ("L-shape (NIST 2)", 1, 2),
        ("L-shape (NIST 2)", 2, 2),
        ("Slit (NIST 2)", 1, 2),
        ("Kellogg 0.25 (NIST 11)", 1, 2),
        ("Wave front (NIST 9)", 1, 2),
        ("Quadrilaterals, L-shape", 1, 2),
        ("Re-entrant edge", 1, 3),
        ("Tetrahedra, Robin", 2, 3),
        ("Elastic, two materials", 1, 2),
        ("Elastic, tractions", 2, 2),
        ("Elastic solid", 2, 3),
    ],
)
def test_band_is_calibrated_and_equals_the_serial_one(name, degree, dim):
    assert_calibrated(find_problem(name, degree, dim))


@pytest.mark.parametrize(
    ("name", "degree", "dim"),
    [
        ("Sine", 1, 3),
        ("Rotating flow", 1, 2),
        ("L-shape (NIST 2)", 2, 2),
        ("Re-entrant edge", 1, 3),
        ("Elastic, clamped", 1, 2),
    ],
)
def test_multigrid_gives_the_same_band(name, degree, dim, iterative_solvers, caplog):
    assert_calibrated(find_problem(name, degree, dim))
    assert "Solve in the enriched space" in caplog.text
    assert "factorising" not in caplog.text
    assert "not a sum over cells" not in caplog.text


def test_factorisation_replaces_a_diverging_iteration(iterative_solvers, caplog):
    assert_calibrated(find_problem("Helmholtz, k = 12", 2, 2))
    assert "factorising" in caplog.text


def test_diverging_iteration_is_refused_past_the_limit(iterative_solvers, monkeypatch):
    monkeypatch.setattr("gpfem.distributed.solvers._MAX_DIRECT_UNKNOWNS", {2: 10})
    monkeypatch.setattr("gpfem.distributed.solvers._MAX_ITERATIONS", 1)
    with REFUSAL(match="Multigrid does not solve"):
        _ = solve_distributed(assemble_sine, create_square(24)).posterior


def test_ranks_of_unequal_size_use_the_same_batches(monkeypatch):
    monkeypatch.setattr("gpfem.linalg.chunks.CHUNK_SIZE", 20_000)
    assert_same_std(*solve_both(assemble_unit_load, create_lshape(8)), rtol=1e-6)


@pytest.mark.parametrize("n", [2, 3])
def test_ranks_without_free_dofs(n):
    assert_same_std(*solve_both(assemble_sine, create_square(n)))


def test_data_that_cut_cells_are_found():
    problem = find_problem("Source in a box", 2, 2)
    assert_same_std(*solve_both(problem.assemble_system, problem.mesh(8), skfem.ElementTriP2()))


@pytest.mark.parametrize("solver", [None, skfem.solver_petsc("cg", "gamg", 1e-12)])
def test_solution_is_that_of_scikit_fem(solver):
    basis = create_bases(create_square())[1]
    expected = skfem.solve(*assemble_sine(basis), solver=solver)
    for arguments in [assemble_sine], assemble_sine(basis):
        np.testing.assert_allclose(gpfem.solve(*arguments, solver=solver, basis=basis), expected)
    u = gpfem.solve(*assemble_sine(basis), solver=solver)
    np.testing.assert_allclose(u, expected)
    with REFUSAL(match=r"gpfem.solve\(system, basis=basis\).*serial mesh"):
        _ = u.posterior


def test_values_at_dofs_need_no_other_rank():
    u = solve_distributed(assemble_sine)
    posterior = u.posterior
    if COMM.rank == LAST_RANK:
        lower, upper = u.posterior.interval(0.9)
        np.testing.assert_array_equal(posterior.mean(), u)
        np.testing.assert_allclose(upper - lower, 2 * 1.6448536 * posterior.std(), atol=1e-12)
        assert f"rank {LAST_RANK} of {COMM.size}" in repr(posterior)


def test_points_may_lie_in_any_part():
    element = skfem.ElementVector(skfem.ElementTriP1())
    posteriors = solve_both(assemble_cantilever, create_square(4), element)
    points = np.random.default_rng(COMM.rank).uniform(
        size=(2, 20 * (COMM.rank < max(LAST_RANK, 1)))
    )
    for serial, posterior in posteriors, [p.derived(lambda u, w: grad(u)) for p in posteriors]:
        expected = serial.interval(points=points)
        np.testing.assert_allclose(posterior.interval(points=points), expected, atol=1e-6)
    with pytest.raises(ValueError, match="outside the mesh on all ranks"):
        posterior.mean([0.5, 0.5 + (COMM.rank == LAST_RANK)])


def test_norms_are_those_of_the_whole_mesh():
    serial, posterior = solve_both(assemble_sine, create_unstructured_square(8))
    for norm in "L2", "H1", "energy":
        assert posterior.error(norm) == pytest.approx(serial.error(norm), rel=1e-6)
        errors = posterior.error(norm, per_cell=True)
        assert len(errors) == posterior.basis.nelems
        assert COMM.allreduce(errors @ errors) == pytest.approx(serial.error(norm) ** 2, rel=1e-6)


def assemble_top_average(basis):
    """The area is a sum over all ranks."""
    side = basis.boundary("top")
    return unit_load.assemble(side) / skfem.Functional(lambda w: 1 + 0 * w.x[0]).assemble(side)


def assemble_insulated_bar(basis):
    """Its solution is 3 x - x³."""
    A, b = laplace.assemble(basis), skfem.LinearForm(lambda v, w: 6 * w.x[0] * v).assemble(basis)
    return skfem.condense(A, b, D=basis.get_dofs("left"))


@pytest.mark.parametrize(
    ("system", "form", "exact"),
    [
        (assemble_sine, unit_load, 4 / np.pi**2),
        (assemble_sine, skfem.Functional(lambda w: w.u**2), 1 / 4),
        (assemble_insulated_bar, lambda basis: unit_load.assemble(basis.boundary("top")), 5 / 4),
        (assemble_insulated_bar, assemble_top_average, 5 / 4),
    ],
)
def test_functional(system, form, exact):
    mesh = create_unstructured_square(8).with_defaults()
    expected, actual = (posterior.functional(form) for posterior in solve_both(system, mesh))
    assert_same_distribution(expected, actual)
    assert abs(actual.mean() - exact) <= 1.96 * actual.std()


def test_reaction_balances_the_load():
    element = skfem.ElementVector(skfem.ElementTriP2())
    posterior = solve_distributed(assemble_cantilever, create_square(4), element).posterior
    reaction = posterior.compute_reaction("left", component=1)
    assert reaction.mean() == pytest.approx(1, rel=1e-6)
    assert reaction.std() < 1e-5
    with pytest.raises(ValueError, match="not constrained on 'right'"):
        posterior.compute_reaction("right", component=0)


@pytest.mark.parametrize("boundary", ["left", "top"])
def test_reaction_beside_other_supports(boundary):
    posteriors = solve_both(assemble_sine, create_square(12))
    expected, actual = (posterior.compute_reaction(boundary) for posterior in posteriors)
    assert abs(actual.mean() + 2) <= 1.96 * actual.std()
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.1 * expected.std())
    assert actual.std() == pytest.approx(expected.std(), rel=0.1)


def test_reaction_needs_dofs_from_get_dofs():
    def assemble_system(basis):
        D = np.flatnonzero(basis.doflocs[0] == 0)
        return skfem.condense(laplace.assemble(basis), unit_load.assemble(basis), D=D)

    with REFUSAL(match="get_dofs.*serial mesh"):
        solve_distributed(assemble_system).posterior.compute_reaction("left")


@pytest.mark.parametrize("on", [None, "corner", lambda x: x[0] < 0.25])
def test_maximum(on):
    mesh = create_square().with_subdomains({"corner": lambda x: (x > 0.75).all(axis=0)})
    expected, actual = (posterior.find_maximum(on) for posterior in solve_both(assemble_sine, mesh))
    assert_same_distribution(expected, actual)
    np.testing.assert_allclose(actual.location, expected.location, atol=1e-6)
    np.testing.assert_allclose(actual.interval(0.5), expected.interval(0.5), rtol=1e-4)
    exact = 1 if on is None else 0.5 if on == "corner" else 0.5**0.5
    assert actual.interval()[0] <= exact <= actual.interval()[1]


def test_peaks_of_derived_fields():
    serial, posterior = solve_both(assemble_sine, create_unstructured_square(8))
    for function in lambda u, w: grad(u)[0], lambda u, w: dot(grad(u), grad(u)):
        peaks = (each.derived(function).find_maximum() for each in (serial, posterior))
        assert_same_distribution(*peaks)
    lower, upper = posterior.derived(lambda u, w: grad(u)[0]).find_minimum().interval()
    assert lower < -np.pi < upper
    with pytest.raises(ValueError, match="selects some"):
        posterior.find_maximum(lambda x: x[0] > 2)
    with pytest.raises(ValueError, match="names no boundary"):
        posterior.find_maximum("unknown")


def test_infinite_maximum_is_refused():
    serial, posterior = solve_both(assemble_unit_load, create_lshape(8))
    slopes = [each.derived(lambda u, w: dot(grad(u), grad(u))) for each in (serial, posterior)]
    with REFUSAL(match=r"singular at \(0, 0\)"):
        slopes[1].find_maximum()
    assert_same_distribution(*(each.find_maximum(lambda x: x[0] < -0.5) for each in slopes))


@pytest.mark.parametrize("function", [lambda u, w: grad(u), lambda u, w: dot(grad(u), grad(u))])
def test_derived_field_averages_over_all_ranks_cells(function):
    posteriors = solve_both(assemble_sine, create_unstructured_square(8))
    serial, derived = (posterior.derived(function) for posterior in posteriors)
    whole, part = (posterior.basis.mesh.p for posterior in posteriors)
    vertices = abs(whole[:, None] - part[..., None]).sum(axis=0).argmin(axis=1)
    np.testing.assert_allclose(derived.mean(), serial.mean()[..., vertices], atol=1e-6)
    np.testing.assert_allclose(derived.std(), serial.std()[..., vertices], rtol=1e-4, atol=1e-12)
    np.testing.assert_allclose(
        derived.interval(), np.array(serial.interval())[..., vertices], atol=1e-4
    )


def test_save_writes_one_file_set(output_directory):
    import pyvista

    mesh = create_square().with_subdomains({"a < b": lambda x: x[0] < 0.25})
    serial, posterior = solve_both(assemble_sine, mesh, skfem.ElementTriP2())
    options = {"derived": {"flux": lambda u, w: -grad(u)}}
    posterior.save(output_directory / "u.pvtu", **options)
    actual, expected = pyvista.read(output_directory / "u.pvtu"), serial.to_pyvista(**options)
    assert (actual.n_cells, actual.area) == (mesh.nelements, pytest.approx(1))
    assert actual["subdomain:a < b"].sum() == mesh.nelements / 4
    for name in expected.array_names:
        np.testing.assert_allclose(
            np.sort(actual[name], axis=0), np.sort(expected[name], axis=0), atol=1e-6
        )
    with pytest.raises(ValueError, match=r"ends in \.pvtu"):
        posterior.save(output_directory / "u.vtu")


def test_failed_save_replaces_no_file(output_directory):
    posterior = solve_distributed(assemble_sine).posterior
    blocker = output_directory / f"u_rank{LAST_RANK:04}.vtu"
    blocker.mkdir(exist_ok=True)
    with pytest.raises(ValueError, match=blocker.name):
        posterior.save(output_directory / "u.pvtu")
    assert list(output_directory.iterdir()) == [blocker]


def test_function_that_is_not_a_sum_over_cells(caplog):
    """The load has a total of 1, and the Dirichlet data are projected over the whole mesh."""

    def assemble_system(basis):
        area = skfem.Functional(lambda w: 1 + 0 * w.x[0]).assemble(basis)
        x = np.zeros(basis.N) + basis.project(lambda x: 0 * x[0] + 2)
        A, b = laplace.assemble(basis), unit_load.assemble(basis) / area
        return skfem.condense(A, b, x=x, D=basis.get_dofs())

    caplog.set_level(logging.INFO, "gpfem.distributed")
    assert_same_std(*solve_both(assemble_system, create_lshape(8)))
    assert "not a sum over cells" in caplog.text or COMM.size == 1


def test_function_may_call_allreduce():
    def assemble_system(basis):
        assert skfem.allreduce(1) == COMM.size
        return assemble_sine(basis)

    serial = gpfem.solve(assemble_sine, basis=create_bases(create_square(24))[0]).posterior
    assert_same_std(serial, solve_distributed(assemble_system, create_square(24)).posterior)


@pytest.mark.parametrize("least_degree", [1, 2])
@pytest.mark.parametrize("is_in_form", [False, True])
def test_error_in_system_raises_on_all_ranks(least_degree, is_in_form):
    def assemble_system(basis):
        def check_rank(is_selected):
            if is_selected and COMM.rank == LAST_RANK and basis.elem.maxdeg >= least_degree:
                raise ZeroDivisionError("one rank")

        A = laplace.assemble(basis)
        b = skfem.LinearForm(lambda v, w: check_rank(is_in_form) or v).assemble(basis)
        check_rank(not is_in_form)
        return skfem.enforce(A, b, D=basis.get_dofs())

    with pytest.raises(ZeroDivisionError, match="one rank"):
        _ = solve_distributed(assemble_system).posterior
    assert solve_distributed(assemble_sine).posterior.error() > 0


def test_error_in_a_quantity_raises_on_all_ranks():
    class UnpicklableError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def evaluate_or_raise(u, *_):
        if COMM.rank == LAST_RANK:
            raise UnpicklableError("one", "rank")
        return u

    posterior = solve_distributed(assemble_sine).posterior
    calls = (
        partial(posterior.derived, evaluate_or_raise),
        partial(posterior.functional, skfem.LinearForm(evaluate_or_raise)),
        partial(posterior.find_maximum, lambda x: evaluate_or_raise(x[0] > 0)),
    )
    for call in calls:
        with pytest.raises(RuntimeError, match="UnpicklableError: one rank"):
            call()


@pytest.mark.skipif(COMM.size > 1, reason="starts its own ranks")
def test_job_aborts_if_ranks_are_blocked_in_the_function(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(BLOCKING_SCRIPT)
    environment = {name: value for name, value in os.environ.items() if "PMI" not in name}
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-iface", "lo"]
    command = [*mpiexec, "-n", "2", sys.executable, script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert "Aborting all ranks" in result.stderr
    assert "KeyError: 'with PETSc only'" in result.stderr


def test_solver_that_does_not_converge_is_an_error():
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        solve_distributed(assemble_sine, solver=skfem.solver_petsc("cg", "none", maxiter=1))


def test_error_of_a_loose_solver_is_in_the_band():
    """The mesh's own error is below 0.01."""
    solver = skfem.solver_petsc("richardson", "jacobi", rtol=0.5)
    u = solve_distributed(assemble_sine, create_square(16), solver=solver)
    error = abs(evaluate_sine(u.posterior.basis.doflocs) - u)
    assert COMM.allreduce(error.max(), max) > 0.1
    assert (error <= 1.96 * u.posterior.std() + 1e-12).all()


@pytest.mark.parametrize("is_iterative", [False, True])
def test_singular_system_is_an_error(is_iterative, request):
    if is_iterative:
        request.getfixturevalue("iterative_solvers")

    def assemble_system(basis):
        load = skfem.LinearForm(lambda v, w: (w.x[0] - 0.5) * v)
        return laplace.assemble(basis), load.assemble(basis)

    u = solve_distributed(assemble_system, solver=skfem.solver_petsc("cg", "jacobi", 1e-6))
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        _ = u.posterior


def create_unlabelled_inclusion():
    mesh = create_square_with_core(12)
    return skfem.MeshTri(mesh.p, mesh.t)


def assemble_inclusion(basis):
    centres = basis.mesh.p[:, basis.mesh.t].mean(axis=1)
    return assemble_heat(basis, k=1 + 20 * (np.hypot(*(centres - 0.5)) < 0.2)[:, None], f=1)


@pytest.mark.parametrize(
    ("create_mesh", "system"),
    [
        (skfem.MeshTri.init_circle, assemble_unit_load),
        (partial(skfem.MeshTet.init_ball, 2), assemble_unit_load),
        (partial(create_square_with_core, 12), assemble_unit_load),
        (create_unlabelled_inclusion, assemble_inclusion),
    ],
)
def test_curves_are_refused(create_mesh, system):
    with REFUSAL(match="may be curved.*serial mesh"):
        _ = solve_distributed(system, create_mesh()).posterior


def test_polygon_has_error_bars_on_request():
    mesh = skfem.MeshTri.init_circle(2)
    assert_same_std(*solve_both(assemble_unit_load, mesh, geometry="mesh"))


def assemble_stabilised(basis):
    form = skfem.BilinearForm(lambda u, v, w: w.h * dot(grad(u), grad(v)) + grad(u)[0] * v)
    return skfem.condense(form.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())


def assemble_projected_load(basis):
    linear = basis.with_element(skfem.ElementTriP1())
    f = linear.interpolate(linear.project(evaluate_sine))
    b = skfem.LinearForm(lambda v, w: w.f * v).assemble(basis, f=f)
    return skfem.condense(laplace.assemble(basis), b, D=basis.get_dofs())


@pytest.mark.parametrize("n", [4, 16])
@pytest.mark.parametrize("system", [assemble_stabilised, assemble_projected_load])
def test_mesh_dependent_equations_are_refused(system, n):
    with REFUSAL(match="depend on the size of the cells.*serial mesh"):
        _ = solve_distributed(system, create_square(n)).posterior


def test_unresolved_problem_is_refused(monkeypatch):
    monkeypatch.setattr("gpfem.estimators.p_enrichment.convergence._AFFORDABLE_CELLS", 0)
    monkeypatch.setattr("gpfem.estimators.p_enrichment.convergence._MAX_CELL_GROWTH", 1)
    system = partial(assemble_heat, k=1e-7, c=1, f=1)
    with REFUSAL(match="too coarse"):
        _ = solve_distributed(system).posterior


def test_folded_cells_are_refused():
    mesh = create_square()
    mesh.p[:, 40] += 0.3
    with REFUSAL(match="Cells overlap"):
        _ = solve_distributed(assemble_unit_load, mesh).posterior


def test_changed_function_is_refused():
    data = {"f": 1}
    u = solve_distributed(lambda basis: assemble_heat(basis, **data))
    data["f"] += COMM.rank == LAST_RANK
    with REFUSAL(match="the load vector b has changed"):
        _ = u.posterior


def test_function_that_ignores_its_argument_is_refused():
    basis = create_bases(create_square())[1]
    arguments = assemble_sine(basis)
    with REFUSAL(match="from the argument"):
        _ = gpfem.solve(lambda _: arguments, basis=basis).posterior


def test_time_step_is_refused():
    basis = create_bases(create_square())[1]
    u = basis.zeros()
    for _ in range(2):

        def assemble_step(basis, previous=u):
            b = skfem.LinearForm(lambda v, w: (1 + w.u) * v).assemble(basis, u=previous)
            return laplace.assemble(basis) + mass.assemble(basis), b

        u = gpfem.solve(assemble_step, basis=basis)
    with REFUSAL(match="earlier result"):
        _ = u.posterior


@pytest.mark.parametrize(
    "options",
    [
        {"prior": gpfem.Matern(2.5)},
        {"projection": "l2"},
        {"geometry": {"left": lambda x: x}},
        {"inputs": {}},
        {"element": skfem.ElementTriCR()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_unsupported_option_names_the_serial_route(options):
    with REFUSAL(match="distributed mesh.*serial mesh"):
        _ = solve_distributed(assemble_sine, **options).posterior


def test_unsupported_call_names_the_serial_route():
    posterior = solve_distributed(assemble_sine).posterior
    basis = posterior.basis
    calls = (
        lambda: posterior.corrected(),
        lambda: posterior.sample(2),
        lambda: posterior.save("unused.pvtu", samples=1),
        lambda: pickle.dumps(posterior),
        lambda: gpfem.adapt(assemble_sine, basis, rtol=0.01),
        lambda: gpfem.study(assemble_sine, basis),
        lambda: (
            gpfem.run_simulation(lambda b: skfem.solve(*assemble_sine(b)), basis=basis).posterior
        ),
        lambda: gpfem.solve(laplace.assemble(basis), mass.assemble(basis), basis=basis),
    )
    for call in calls:
        with REFUSAL(match="distributed mesh.*serial mesh"):
            call()


@pytest.mark.parametrize("mesh", [skfem.MeshTri().refined(3), skfem.MeshTet().refined(2)])
def test_refined_parts_form_the_serial_refinement(mesh):
    from gpfem.distributed.partition import build_local_mesh

    part = build_local_mesh(mesh.distributed())
    for seed in range(3):
        centre = np.random.default_rng(seed).uniform(size=(mesh.dim(), 1))

        def refine_near_centre(mesh, centre=centre):
            is_near = np.linalg.norm(mesh.p - centre, axis=0) < 0.22
            refined = refine(mesh, is_near[mesh.t].all(axis=0)).mesh
            return grade(refined, np.flatnonzero(is_near), 2).mesh

        expected, actual = refine_near_centre(mesh), refine_near_centre(part)
        partition = get_partition(actual)
        layouts = partition.cells, partition.facets, partition.vertices
        sizes = expected.nelements, expected.nfacets, expected.nvertices
        assert tuple(layout.total_size for layout in layouts) == sizes
        assert COMM.allreduce(len(actual.boundary_facets())) == len(expected.boundary_facets())


def test_order_statistics_are_those_of_all_ranks():
    from gpfem.distributed.partition import build_local_mesh

    partition = get_partition(build_local_mesh(create_square().distributed()))
    values = np.random.default_rng(0).lognormal(0, 3, 41).round(1)
    local = np.array_split(values, max(LAST_RANK, 1))[COMM.rank - 1] if COMM.rank else values[:0]
    local = local if LAST_RANK else values
    for fraction in 0, 0.33, 0.5, 1:
        assert partition.compute_quantile(local, fraction) == pytest.approx(
            np.quantile(values, fraction)
        )
        total = (fraction + 0.01) * values.sum()
        assert partition.find_threshold(local, local, total) == Partition().find_threshold(
            values, values, total
        )


def test_manual_page_runs(output_directory, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "distributed.md").read_text("utf-8")
    monkeypatch.chdir(output_directory)
    exec(page.split("```python\n")[1].split("```")[0], {})
    assert (output_directory / "u.pvtu").is_file()
