"""Refinement studies of -Δu = f with u = sin(πx) sin(πy), and of problems that go wrong."""

import csv
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
import skfem
from skfem.helpers import ddot, div, dot, grad

import gpfem

MEAN = 4 / np.pi**2


def evaluate_exact(x):
    return np.sin(np.pi * x[0]) * np.sin(np.pi * x[1])


@skfem.BilinearForm
def laplace_form(u, v, _):
    return dot(grad(u), grad(v))


@skfem.LinearForm
def load_form(v, w):
    return 2 * np.pi**2 * evaluate_exact(w.x) * v


@skfem.LinearForm
def mean_form(v, _):
    return v


def assemble_system(basis, load=load_form):
    return skfem.condense(laplace_form.assemble(basis), load.assemble(basis), D=basis.get_dofs())


def create_square(n):
    return skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2)


def create_p1_basis(mesh):
    return skfem.Basis(mesh, skfem.ElementTriP1())


def compute_exact_errors(mesh):
    basis = skfem.Basis(mesh, skfem.ElementTriP1(), intorder=10)
    u, x = (
        basis.interpolate(skfem.solve(*assemble_system(create_p1_basis(mesh)))),
        basis.global_coordinates(),
    )
    gradient = np.pi * np.cos(np.pi * x) * np.sin(np.pi * x[::-1])
    return [np.sqrt(np.sum(basis.dx * e**2)) for e in (evaluate_exact(x) - u, gradient - u.grad)]


@pytest.fixture(scope="module")
def result():
    exact_value = {"solution": evaluate_exact, "mean": MEAN}
    return gpfem.study(
        assemble_system,
        create_p1_basis(create_square(4)),
        levels=4,
        functionals={"mean": mean_form},
        exact=exact_value,
    )


def test_each_level_has_its_size_errors_and_interval(result):
    assert not result.failures and not result.conflicts
    for level, n in zip(result.levels, (4, 8, 16, 32), strict=True):
        assert level.dofs == (n + 1) ** 2 and level.h == pytest.approx(0.5**0.5 / n)
        assert level.seconds > 0 and level.coverage > 0.95
        for norm, true in zip(
            ("L2", "energy"), compute_exact_errors(create_square(n)), strict=True
        ):
            assert level.true_errors[norm] == pytest.approx(true, rel=0.02)
            assert 0.95 < level.errors[norm] / true < 1.25
        low, high = level.functionals["mean"].interval(0.95)
        assert low < MEAN < high and level.errors["mean"] == pytest.approx((high - low) / 2)
        assert level.true_errors["mean"] == pytest.approx(MEAN - (low + high) / 2)
    norms = {"L2": 0.5, "energy": np.pi / 2**0.5, "mean": MEAN}
    assert level.values == pytest.approx(norms, rel=0.01)


def test_orders_and_extrapolation_follow_theory(result):
    for quantity, order in ("L2", 2), ("energy", 1), ("mean", 2):
        first, *others = result.orders(quantity)
        assert np.isnan(first) and others == pytest.approx([order] * 3, abs=0.15)
    assert result.richardson("mean").order == pytest.approx(2, abs=0.05)
    assert result.richardson("mean").extrapolated == pytest.approx(MEAN, abs=3e-5)


def test_a_wrong_exact_solution_is_not_covered():
    (level,) = gpfem.study(
        assemble_system, create_p1_basis(create_square(16)), levels=1, exact=lambda x: 0 * x[0]
    ).levels
    assert level.coverage < 0.1 and level.true_errors["L2"] == pytest.approx(level.values["L2"])


@pytest.mark.parametrize("tolerance", [{"atol": 2e-4}, {"atol": 1e-2}, {"rtol": 1e-3}])
def test_the_predicted_mesh_just_meets_the_tolerance(result, tolerance):
    h, dofs = result.mesh_size("L2", **tolerance)
    n = int(np.ceil(0.5**0.5 / h))
    assert 0.8 < compute_exact_errors(create_square(n))[0] / tolerance.get("atol", 0.5e-3) <= 1
    assert dofs == pytest.approx((n + 1) ** 2, rel=0.15)


def test_it_prints_saves_and_plots(result, tmp_path):
    lines = repr(result).splitlines()
    assert lines[0].split()[:3] == ["DOFs", "h", "seconds"] and lines[4].startswith("1,089")
    assert "monotone" in lines[-1] and "0.4053" in lines[-1]
    html = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    assert [len(table) for table in html.iter("table")] == [5, 5]

    result.save(tmp_path / "study.csv")
    rows = list(csv.DictReader((tmp_path / "study.csv").read_text().splitlines()))
    assert [row["dofs"] for row in rows] == ["25", "81", "289", "1089"]
    assert float(rows[3]["mean lower"]) < MEAN < float(rows[3]["mean upper"])
    assert rows[0]["L2 order"] == "" and float(rows[3]["mean gci"]) == result.richardson("mean").gci

    result.save(tmp_path / "study.pvd")
    steps = ElementTree.parse(tmp_path / "study.pvd").findall(".//DataSet")
    sizes = [gpfem.load_mesh(tmp_path / step.get("file")).nvertices for step in steps]
    assert sizes == [25, 81, 289, 1089]

    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    norms, functional = result.plot().axes
    plt.close("all")
    assert norms.get_xscale() == norms.get_yscale() == "log" and len(norms.collections) == 2
    interval = functional.collections[0].get_paths()[0]
    assert interval.contains_point((result.levels[1].h, MEAN))


def test_meshes_need_be_neither_nested_nor_sorted():
    meshes = [create_square(11), create_square(5), create_square(7).morphed(lambda p: p[0] ** 1.1)]
    result = gpfem.study(
        assemble_system, create_p1_basis(meshes[0]), levels=meshes, functionals={"mean": mean_form}
    )
    assert [level.dofs for level in result.levels] == [36, 64, 144] and not result.conflicts
    assert result.richardson("mean").extrapolated == pytest.approx(MEAN, abs=2e-3)


def test_equal_meshes_get_no_order():
    result = gpfem.study(
        assemble_system,
        create_p1_basis(create_square(4)),
        levels=[create_square(4)] * 3,
        functionals={"m": mean_form},
    )
    assert result.columns["L2 order"] == result.columns["m gci"] == [None] * 3
    with pytest.raises(ValueError, match="different cell sizes"):
        result.richardson("m")
    with pytest.raises(ValueError, match="error falls"):
        result.mesh_size(atol=1e-3)


def test_a_moving_boundary_is_a_contradiction_and_a_fixed_polygon_is_not():
    discs, torsion = (
        [skfem.MeshTri.init_circle(n) for n in (2, 4)],
        partial(assemble_system, load=mean_form),
    )
    with pytest.warns(UserWarning, match="contradict.*intervals of J.*domain's size changes"):
        result = gpfem.study(
            torsion,
            create_p1_basis(discs[0]),
            levels=discs,
            functionals={"J": mean_form},
            geometry="mesh",
        )
    assert result.conflicts[0] in repr(result) and "contradict" in result._repr_html_()
    assert not gpfem.study(
        torsion, create_p1_basis(discs[0]), functionals={"J": mean_form}
    ).conflicts


def assemble_or_raise(basis, cells, error):
    if basis.nelems == cells:
        raise error
    return assemble_system(basis)


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("error, kept", [(MemoryError(), [81, 169]), (KeyboardInterrupt(), [81])])
def test_a_failure_or_ctrl_c_keeps_the_finished_levels(error, kept, threads):
    meshes, broken = (
        [create_square(8), create_square(10), create_square(12)],
        partial(assemble_or_raise, cells=200, error=error),
    )
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="is left out"):
        result = gpfem.study(
            broken, create_p1_basis(meshes[0]), levels=meshes, executor=(threads and pool) or None
        )
    # A pool may finish its next level before the interruption is seen.
    assert [level.dofs for level in result.levels] in (kept, [81, 169] if threads else kept)
    assert "200 cells" in result.failures[0] and type(error).__name__ in repr(result)
    with pytest.raises(type(error)):
        gpfem.study(broken, create_p1_basis(meshes[1]), levels=1)


def check_remote(executor, result):
    functionals = {"mean": mean_form, "twice": lambda basis: 2 * mean_form.assemble(basis)}
    remote = gpfem.study(
        assemble_system,
        create_p1_basis(create_square(4)),
        functionals=functionals,
        executor=executor,
    )
    assert not remote.failures
    for there, here in zip(remote.levels, result.levels[:3], strict=True):
        assert there.errors == pytest.approx({**here.errors, "twice": 2 * here.errors["mean"]})
        assert there.posterior.std() == pytest.approx(here.posterior.std())


@pytest.mark.slow
def test_a_process_pool(result):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        check_remote(pool, result)
        local = gpfem.study(
            lambda b: assemble_system(b), create_p1_basis(create_square(4)), levels=1, executor=pool
        )
    assert local.levels[0].errors["L2"] == pytest.approx(result.levels[0].errors["L2"])


@pytest.mark.slow
def test_a_dask_cluster(result):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": True}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        check_remote(client.get_executor(), result)
        check_remote(client, result)


@pytest.mark.parametrize(
    ("delay", "is_terminal", "options", "is_shown"),
    [
        (0, True, {}, True),
        (1e6, True, {}, False),
        (0, False, {}, False),
        (0, True, {"progress": False}, False),
    ],
)
def test_progress_is_shown_only_for_long_work_on_a_terminal(
    delay, is_terminal, options, is_shown, capsys, monkeypatch
):
    monkeypatch.setattr("gpfem.progress._PROGRESS_DELAY", delay)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    gpfem.study(assemble_system, create_p1_basis(create_square(4)), levels=1, **options)
    output = capsys.readouterr()
    assert output.out == ""
    assert "mesh" in output.err if is_shown else output.err == ""


@pytest.mark.slow
def test_a_mixed_problem_on_a_tuple_of_bases():
    """The pinned pressure absorbs the interpolated data's net inflow, so refining there harms."""

    def evaluate_flow(x):
        return np.array([np.sin(x[0]) * np.exp(x[1]), -np.cos(x[0]) * np.exp(x[1])])

    def evaluate_pressure(x):
        return x[0] * x[1]

    def assemble_stokes(bases):
        u, p = bases
        A = skfem.BilinearForm(lambda u, v, _: ddot(grad(u), grad(v))).assemble(u)
        B = skfem.BilinearForm(lambda u, q, _: -div(u) * q).assemble(u, p)
        b = skfem.LinearForm(lambda v, w: dot(w.x[::-1], v)).assemble(u)
        x = np.append(evaluate_flow(u.doflocs[:, ::2]).T, p.zeros())
        D = np.append(u.get_dofs(), u.N + np.flatnonzero(~p.doflocs.any(axis=0)))
        return skfem.condense(
            skfem.bmat([[A, B.T], [B, None]], "csr"), np.append(b, p.zeros()), x=x, D=D
        )

    u = skfem.Basis(create_square(3), skfem.ElementVector(skfem.ElementTriP2()))
    bases = u, u.with_element(skfem.ElementTriP1())
    result = gpfem.study(assemble_stokes, bases, levels=2, exact=(evaluate_flow, evaluate_pressure))
    assert not result.conflicts and "energy" not in repr(result)
    for level in result.levels:
        assert 0.9 < level.errors["L2"] / level.true_errors["L2"] < 2
    tolerance = level.errors["L2"]
    final = gpfem.adapt(assemble_stokes, bases, atol=tolerance).posterior.basis
    (level,) = gpfem.study(
        assemble_stokes, final, levels=1, exact=(evaluate_flow, evaluate_pressure)
    ).levels
    assert 0.3 < level.true_errors["L2"] / tolerance < 1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"levels": 0}, "count such as 3"),
        ({"levels": 2.5}, "count such as 3"),
        ({"levels": []}, "at least one mesh"),
        ({"levels": [skfem.MeshQuad()]}, "same kind of cell"),
        ({"levels": 40}, "at most 9 levels"),
        ({"functionals": mean_form}, "Name each"),
        ({"functionals": {"L2": mean_form}}, "Rename"),
        ({"functionals": {"a": laplace_form}}, "not a BilinearForm"),
        ({"exact": 0.4}, "function of points"),
        ({"exact": {"mean": 0.4}}, "cannot use 'mean'"),
        ({"exact": lambda x: x, "levels": 1}, r"values \(n,\)"),
        ({"executor": 4}, "ProcessPoolExecutor"),
    ],
)
def test_invalid_input_is_reported(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gpfem.study(assemble_system, create_p1_basis(create_square(4)), **options)


def test_invalid_queries_are_reported(result, tmp_path):
    with pytest.raises(ValueError, match="Choose one of"):
        result.orders("H2")
    with pytest.raises(ValueError, match="functionals are"):
        result.richardson("L2")
    with pytest.raises(ValueError, match="positive atol"):
        result.mesh_size()
    with pytest.raises(ValueError, match=r"\.csv or \.pvd"):
        result.save(tmp_path / "study.txt")
