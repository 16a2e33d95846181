"""Every export is read back by VTK, or by ParaView, and compared with scikit-fem's own values."""

import json
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import meshio
import numpy as np
import pytest
import pyvista as pv
import skfem
from scipy.stats import norm
from skfem.helpers import grad, inner
from vtkmodules.vtkIOXdmf2 import vtkXdmfReader

import gpfem
from gpfem.posterior import get_estimate
from gpfem.testing.domains import create_lshape, create_slit_square

NAMES = ['"hot" <side> & it\'s', "résumé 温度", "50%20 a:b/c", "error"]
UNIT = np.linspace(0, 1, 5)


def solve_posterior(mesh, element, load=1.0):
    """The posterior of -Δu + u = load * f, with u = 0 on the boundary."""
    dtype = np.result_type(load)

    def source(v, w):
        f = 10 * (1 + np.sin(2 * np.pi * w.x[0]))
        return load * f * (v if v.ndim == 2 else sum((c + 1) * v[c] for c in range(len(v))))

    def system(basis):
        form = skfem.BilinearForm(
            lambda u, v, _: inner(grad(u), grad(v)) + inner(u, v), dtype=dtype
        )
        b = skfem.LinearForm(source, dtype=dtype).assemble(basis)
        return skfem.condense(form.assemble(basis), b, D=basis.get_dofs())

    return gpfem.solve(system, basis=skfem.Basis(mesh, element)).posterior


def create_square():
    return skfem.MeshTri.init_tensor(UNIT, UNIT)


def create_named_square():
    groups = {name: lambda x, i=i: x[0] < (i + 1) / 4 for i, name in enumerate(NAMES)}
    return create_square().with_subdomains(groups)


def create_mirrored_box(kind, dim):
    return kind.init_tensor(*[UNIT] * dim).morphed(lambda p: 1 - p[0])


CASES = {
    "line 1": lambda: solve_posterior(skfem.MeshLine(UNIT[::-1].copy()), skfem.ElementLineP1()),
    "line 2": lambda: solve_posterior(skfem.MeshLine().refined(3), skfem.ElementLineP2()),
    "tri 1": lambda: solve_posterior(create_square(), skfem.ElementTriP1()),
    "tri 2": lambda: solve_posterior(create_square(), skfem.ElementTriP2()),
    "tri 3": lambda: solve_posterior(create_square(), skfem.ElementTriP3()),
    "tri 4": lambda: solve_posterior(create_square(), skfem.ElementTriP4()),
    "quad 1": lambda: solve_posterior(create_mirrored_box(skfem.MeshQuad, 2), skfem.ElementQuad1()),
    "quad 2": lambda: solve_posterior(skfem.MeshQuad().refined(2), skfem.ElementQuad2()),
    "tet 1": lambda: solve_posterior(skfem.MeshTet().refined(2), skfem.ElementTetP1()),
    "tet 2": lambda: solve_posterior(create_mirrored_box(skfem.MeshTet, 3), skfem.ElementTetP2()),
    "hex 1": lambda: solve_posterior(create_mirrored_box(skfem.MeshHex, 3), skfem.ElementHex1()),
    "hex 2": lambda: solve_posterior(skfem.MeshHex().refined(1), skfem.ElementHex2()),
    "vector": lambda: solve_posterior(create_square(), skfem.ElementVector(skfem.ElementTriP2())),
    "complex": lambda: solve_posterior(create_square(), skfem.ElementTriP1(), 1 + 2j),
    "named": lambda: solve_posterior(create_named_square(), skfem.ElementTriP1()),
    "disc": lambda: solve_posterior(skfem.MeshTri2.init_circle(2), skfem.ElementTriP1()),
}
CELLS = list(CASES)[:12]
NEEDS_H5PY = pytest.mark.skipif(not find_spec("h5py"), reason="needs gpfem[xdmf]")
SUFFIXES = [".vtu", ".vtk", ".xdmf"]
FORMATS = [".vtu", ".vtk", pytest.param(".xdmf", marks=NEEDS_H5PY)]


@cache
def get_posterior(name):
    return CASES[name]()


def read_grid(path):
    if path.suffix != ".xdmf":
        return pv.read(path)
    reader = vtkXdmfReader()  # pyvista's wrapper fails on a file without time steps
    reader.SetFileName(str(path))
    reader.Update()
    return pv.wrap(reader.GetOutputDataObject(0))


def export_grid(posterior, path, **options):
    posterior.save(path, **options)
    return read_grid(path)


def compute_sizes(grid, dim):
    """Signed in 3D."""
    return grid.compute_cell_sizes()[["Length", "Area", "Volume"][dim - 1]]


def interpolate_in_cells(grid, dim):
    """A point in each cell and the mean there, by VTK's own shape functions."""
    x, values = [], []
    for i in range(0, grid.n_cells, 1 + grid.n_cells // 50):
        cell = grid.GetCell(i)
        ids = [cell.GetPointId(k) for k in range(cell.GetNumberOfPoints())]
        weights = np.zeros(len(ids))
        cell.InterpolateFunctions([0.13, 0.22, 0.41], weights)
        x.append(weights @ grid.points[ids, :dim])
        values.append(weights @ grid["mean"][ids])
    return np.transpose(x), np.array(values)


def evaluate_solution(posterior, x):
    return posterior.basis.probes(np.clip(x, 1e-13, 1 - 1e-13)) @ posterior.mean()


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("extra_order", [0, 1, 2])
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.slow
def test_vtk_reads_the_solution_on_cells_that_fill_the_domain(name, extra_order, suffix, tmp_path):
    posterior, order = get_posterior(name), int(name[-1]) + extra_order
    mesh = posterior.basis.mesh
    dim = mesh.dim()
    grid = export_grid(
        posterior, tmp_path / f"u{suffix}", **({"order": order} if extra_order else {})
    )
    cut = suffix == ".xdmf" and order > (1 if "hex" in name else 2)
    assert grid.n_cells == mesh.nelements * (order**dim if cut else 1)
    assert len(np.unique(grid.points.round(9), axis=0)) == grid.n_points
    assert compute_sizes(grid, dim).min() > 0
    assert compute_sizes(grid, dim).sum() == pytest.approx(1)
    if dim == 2:
        a, b, c = grid.points[grid.cell_connectivity.reshape(grid.n_cells, -1).T[:3]]
        assert np.cross(b - a, c - a)[:, 2].min() > 0

    subset = slice(None, None, 1 + grid.n_points // 100)
    x = np.array(grid.points[subset, :dim].T)
    np.testing.assert_allclose(grid["mean"][subset], evaluate_solution(posterior, x), atol=1e-10)
    np.testing.assert_allclose(grid["std"][subset], posterior.std(x), atol=1e-12)
    ends = grid["lower"][subset], grid["upper"][subset]
    np.testing.assert_allclose(ends, posterior.interval(0.95, x), atol=1e-12)
    errors = grid["error"].reshape(mesh.nelements, -1)
    assert (posterior.error(per_cell=True) == errors.T).all()
    if not cut:
        x, values = interpolate_in_cells(grid, dim)
        np.testing.assert_allclose(values, evaluate_solution(posterior, x), atol=1e-10)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", ["named", "tet 1", "hex 1"])
def test_a_linear_solution_keeps_the_vertices_and_cells_in_order(name, suffix, tmp_path):
    posterior = get_posterior(name)
    mesh = posterior.basis.mesh
    posterior.save(str(tmp_path / f"u{suffix}"))
    file = meshio.read(tmp_path / f"u{suffix}")
    np.testing.assert_array_equal(file.points[:, : mesh.dim()], mesh.p.T)
    np.testing.assert_array_equal(np.sort(file.cells[0].data), np.sort(mesh.t.T))
    np.testing.assert_allclose(file.point_data["mean"], posterior.mean(), atol=1e-14)


def test_a_higher_order_shows_the_band_between_vertices():
    # -u'' = 2 has u = x(1 - x). P1 is exact at the vertices, and h²/4 low between them.
    def system(basis):
        A = skfem.BilinearForm(lambda u, v, _: inner(grad(u), grad(v))).assemble(basis)
        b = skfem.LinearForm(lambda v, _: 2 * v).assemble(basis)
        return skfem.condense(A, b, D=basis.get_dofs())

    basis = skfem.Basis(skfem.MeshLine(UNIT), skfem.ElementLineP1())
    grid = gpfem.solve(system, basis=basis).posterior.to_pyvista(order=2)
    x = grid.points[:, 0]
    between = ~np.isin(x, UNIT)
    assert between.sum() == 4 and grid["std"][~between].max() < 1e-8
    np.testing.assert_allclose((x * (1 - x) - grid["mean"])[between], 1 / 64)
    assert (grid["upper"] > x * (1 - x))[between].all() and grid["std"].max() < 2 / 64


@pytest.mark.parametrize("suffix", FORMATS)
def test_curved_cells_stay_curved(suffix, tmp_path):
    grid = export_grid(get_posterior("disc"), tmp_path / f"u{suffix}")
    assert set(grid.celltypes) == {pv.CellType.QUADRATIC_TRIANGLE}
    # 16 quadratic edges have 32 nodes on the circle, and VTK measures their polygon.
    assert compute_sizes(grid, 2).sum() == pytest.approx(16 * np.sin(np.pi / 16))


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_a_periodic_mesh_is_opened_at_its_seams(axes, order):
    mesh = skfem.MeshTri1DG.init_tensor(*[np.linspace(0, 1, 7)] * 2, periodic=axes)
    grid = solve_posterior(mesh, skfem.ElementTriP1()).to_pyvista(order=order)
    assert grid.n_points == (6 * order + 1) ** 2
    np.testing.assert_allclose(compute_sizes(grid, 2), 1 / 72)
    table = grid["mean"][np.lexsort(grid.points.round(9).T)].reshape(6 * order + 1, -1)
    assert np.ptp(table) > 0.1
    np.testing.assert_allclose(table[:, 0], table[:, -1])


@pytest.mark.parametrize("mesh", [create_lshape(8), create_slit_square(8)], ids=["corner", "slit"])
def test_a_singular_problem_is_shown_on_the_users_cells(mesh):
    def system(basis):
        A = skfem.BilinearForm(lambda u, v, _: inner(grad(u), grad(v))).assemble(basis)
        D = basis.get_dofs(lambda x: abs(x[1]) == 1)
        return skfem.condense(A, basis.zeros(), x=basis.doflocs[1].copy(), D=D)

    posterior = gpfem.solve(system, basis=skfem.Basis(mesh, skfem.ElementTriP1())).posterior
    grid = posterior.to_pyvista(order=2)
    assert get_estimate(posterior).space.mesh.nelements > grid.n_cells == mesh.nelements
    # The sides of the slit coincide, and differ in value.
    u = posterior.mean()
    np.testing.assert_allclose(grid["mean"], [*u, *u[mesh.facets].mean(axis=0)], atol=1e-12)


@pytest.mark.parametrize("suffix", FORMATS)
def test_vectors_can_be_warped(suffix, tmp_path):
    posterior = get_posterior("vector")
    grid = export_grid(posterior, tmp_path / f"u{suffix}")
    moved = grid.warp_by_vector("mean").points - grid.points
    np.testing.assert_allclose(moved[:, :2].ravel(), posterior.mean(), atol=1e-6)
    np.testing.assert_allclose(grid["std"][:, :2].ravel(), posterior.std(), atol=1e-12)
    assert not moved[:, 2].any()


def test_more_than_three_components_are_scalars(tmp_path):
    posterior = solve_posterior(create_square(), skfem.ElementVector(skfem.ElementTriP1(), 4))
    grid = export_grid(posterior, tmp_path / "u.vtu")
    np.testing.assert_allclose(grid["mean_3"], 4 * get_posterior("tri 1").mean(), atol=1e-12)


@pytest.mark.parametrize("suffix", FORMATS)
def test_complex_fields_are_written_in_parts(suffix, tmp_path):
    grid = export_grid(get_posterior("complex"), tmp_path / f"u{suffix}", samples=1)
    for part, factor in {"real": 1, "imag": 2, "abs": 5**0.5}.items():
        np.testing.assert_allclose(
            grid[f"mean_{part}"], factor * get_posterior("tri 1").mean(), atol=1e-12
        )
    np.testing.assert_allclose(grid["std"], get_posterior("complex").std())
    assert "sample_0_imag" in grid.point_data and "lower" not in grid.point_data


@pytest.mark.parametrize("suffix", FORMATS)
def test_subdomains_may_overlap_and_their_names_stay_text(suffix, tmp_path):
    grid = export_grid(get_posterior("named"), tmp_path / f"é t{suffix}")
    x = grid.cell_centers().points[:, 0]
    for i, name in enumerate(NAMES):
        np.testing.assert_array_equal(grid.cell_data[f"subdomain:{name}"], x < (i + 1) / 4)


def test_level_samples_and_exceedance_agree(tmp_path):
    posterior = get_posterior("tri 1")
    threshold = posterior.mean().max() + posterior.std()[posterior.mean().argmax()]
    options = {"level": 0.5, "samples": 400, "seed": 3, "threshold": threshold}
    grid = export_grid(posterior, tmp_path / "u.vtu", **options)
    draws = np.array([grid[f"sample_{i}"] for i in range(400)])
    np.testing.assert_allclose(draws, posterior.sample(400, seed=3), atol=1e-12)
    assert grid["exceedance"][posterior.mean().argmax()] == pytest.approx(norm.sf(1))
    np.testing.assert_allclose(grid["exceedance"], (draws > threshold).mean(axis=0), atol=0.06)
    assert ((grid["lower"] < draws) & (draws < grid["upper"])).mean() == pytest.approx(
        0.5, abs=0.06
    )


def test_a_certain_value_does_not_exceed_itself():
    grid = solve_posterior(create_square(), skfem.ElementTriP1(), 0.0).to_pyvista(threshold=0)
    assert not grid["exceedance"].any()


def test_to_pyvista_is_the_file_and_shares_nothing_with_the_posterior(tmp_path):
    posterior = get_posterior("tri 3")
    for _ in range(2):
        grid, file = posterior.to_pyvista(), export_grid(get_posterior("tri 3"), tmp_path / "u.vtu")
        assert grid.active_scalars_name == "mean" and grid.bounds == (0, 1, 0, 1, 0, 0)
        np.testing.assert_array_equal(grid.cells, file.cells)
        for name in file.array_names:
            np.testing.assert_array_equal(grid[name], file[name])
        grid.points[:], grid["mean"][:], grid["error"][:] = 7, 7, 7
    assert posterior.mean().max() < 7


def test_a_series_steps_through_meshes(tmp_path):
    names = ["tri 1", "quad 2", "tri 3"]
    path = tmp_path / "a & é.pvd"
    gpfem.save_series(path, map(get_posterior, names), times=[0, 1e-7, 1 / 3], samples=1)
    reader = pv.get_reader(path)
    assert reader.time_values == [0, 1e-7, 1 / 3]
    for step, name in enumerate(names):
        reader.set_active_time_point(step)
        np.testing.assert_allclose(reader.read()[0]["mean"], get_posterior(name).mean(), atol=1e-12)
    assert len(list(tmp_path.iterdir())) == 4


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_write_that_runs_out_of_space_leaves_the_old_file(suffix, tmp_path):
    resource = pytest.importorskip("resource")
    get_posterior("tri 1").save(tmp_path / f"u{suffix}")
    before, limits = read_directory(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    posterior = get_posterior("tet 2")
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError):
            posterior.save(tmp_path / f"u{suffix}", order=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("steps", "times", "error", "message"),
    [
        (["tri 2", None], None, TypeError, "u.posterior"),
        (["tri 2"], [0, 1], ValueError, "1 posteriors and 2 times"),
        (["tri 2", "tri 2"], [1, 1], ValueError, "increasing"),
        ([], None, ValueError, "at least one"),
    ],
)
def test_a_failed_series_leaves_the_old_one(steps, times, error, message, tmp_path):
    gpfem.save_series(tmp_path / "u.pvd", [get_posterior("tri 1")])
    before = read_directory(tmp_path)
    with pytest.raises(error, match=message):
        steps = [get_posterior(name) if name else np.zeros(3) for name in steps]
        gpfem.save_series(tmp_path / "u.pvd", steps, times=times)
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "file", "options", "error", "message"),
    [
        ("tri 1", "u.png", {}, ValueError, r"\.vtu or \.vtk or \.xdmf"),
        ("tri 1", "u.pvd", {}, ValueError, "save_series"),
        ("tri 1", "missing/u.vtu", {}, FileNotFoundError, "create the directory"),
        ("tri 1", "u.vtu", {"order": 0}, ValueError, "order"),
        ("tri 1", "u.vtu", {"order": 1.5}, ValueError, "order"),
        ("tri 1", "u.vtu", {"level": 95}, ValueError, "0.95"),
        ("tri 1", "u.vtu", {"samples": -1}, ValueError, "samples"),
        ("tri 1", "u.vtu", {"samples": 10**7}, ValueError, "limit of 10,000"),
        ("vector", "u.vtu", {"samples": 10**4, "order": 20}, ValueError, "GB.*samples=10000"),
        ("tri 1", "u.vtu", {"threshold": np.nan}, ValueError, "finite"),
        ("tri 1", "u.vtu", {"treshold": 1}, TypeError, "treshold"),
        ("complex", "u.vtu", {"threshold": 1}, ValueError, "complex"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(name, file, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        get_posterior(name).save(tmp_path / file, **options)
    assert not read_directory(tmp_path)


PARAVIEW = """
import json, os, sys
from paraview import simple, servermanager

out = {}
for path in sys.argv[1:]:
    full = os.path.abspath(path)
    reader = simple.Xdmf3ReaderS(FileName=[full]) if "xdmf" in path else simple.OpenDataFile(full)
    times = list(reader.TimestepValues) if "pvd" in path else [0]
    total = simple.IntegrateVariables(Input=reader)
    total.UpdatePipeline(times[-1])
    sums = servermanager.Fetch(total)
    size = next(filter(None, map(sums.GetCellData().GetArray, ["Volume", "Area", "Length"])))
    mean = sums.GetPointData().GetArray("mean").GetTuple(0)
    out[path] = size.GetValue(0), mean, reader.CellData.keys(), times
print(json.dumps(out))
"""


@NEEDS_H5PY
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pvpython"), reason="needs ParaView")
def test_paraview_integrates_the_exports(tmp_path):
    files = {f"{name}{suffix}": name for name in [*CELLS, "vector", "named"] for suffix in SUFFIXES}
    for file, name in files.items():
        get_posterior(name).save(tmp_path / file)
    gpfem.save_series(
        tmp_path / "run.pvd", [get_posterior("line 1"), get_posterior("tri 1")], times=[0.5, 2]
    )
    files["run.pvd"] = "tri 1"
    (tmp_path / "check.py").write_text(PARAVIEW)
    run = subprocess.run(["pvpython", "check.py", *files], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    results = json.loads(run.stdout.splitlines()[-1])
    for file, name in files.items():
        size, mean, arrays, _ = results[file]
        basis = get_posterior(name).basis
        exact = (np.asarray(basis.interpolate(get_posterior(name).mean())) * basis.dx).sum(
            axis=(-2, -1)
        )
        assert size == pytest.approx(1), file
        # ParaView integrates over linear pieces of each cell.
        tolerance = 1e-6 if name in ("line 1", "tri 1", "tet 1") else 0.25
        assert mean[: exact.size] == pytest.approx(np.ravel(exact), rel=tolerance), file
        assert name != "named" or set(arrays) == {"error", *(f"subdomain:{n}" for n in NAMES)}
    assert results["run.pvd"][3] == [0.5, 2]


@cache
def solve_darcy():
    """σ = ∇u and -div σ = 1, in fields that jump between cells."""

    def system(basis):
        form = skfem.BilinearForm(lambda s, u, t, v, _: inner(s, t) + s.div * v + t.div * u)
        return form.assemble(basis), skfem.LinearForm(lambda t, v, _: -v).assemble(basis)

    element = skfem.ElementTriRT1() * skfem.ElementTriP0()
    return gpfem.solve(system, basis=skfem.Basis(create_square(), element)).posterior


def interpolate_at_centres(basis, dofs):
    rule = np.full((2, 1), 1 / 3), np.ones(1)
    return skfem.Basis(basis.mesh, basis.elem, quadrature=rule).interpolate(dofs)


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_cell_of_a_discontinuous_mixed_field_has_its_own_values(suffix, tmp_path):
    posterior = solve_darcy()
    grid = export_grid(posterior, tmp_path / f"u{suffix}")
    flux, potential = interpolate_at_centres(posterior.basis, posterior.mean())
    cells = grid.cell_connectivity.reshape(32, 3)
    assert grid.n_points == 96 and compute_sizes(grid, 2).sum() == pytest.approx(1)
    np.testing.assert_allclose(grid["mean"][cells].mean(axis=1).T[:2], flux[..., 0], atol=1e-12)
    np.testing.assert_allclose(grid["field1_mean"][cells], np.tile(potential, 3))
    np.testing.assert_allclose(
        grid["field1_upper"] - grid["field1_mean"], 1.96 * grid["field1_std"], 1e-4
    )


def test_continuous_mixed_fields_share_their_points_and_take_names():
    def system(basis):
        form = skfem.BilinearForm(lambda u, p, v, q, _: inner(u, v) + p * q)
        load = skfem.LinearForm(lambda v, q, w: inner(w.x**2, v) + w.x[1] * q)
        return form.assemble(basis), load.assemble(basis)

    element = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
    posterior = gpfem.solve(system, basis=skfem.Basis(create_square(), element)).posterior
    grid = posterior.to_pyvista(names=["velocity", "pressure"])
    assert grid.n_points == 81
    np.testing.assert_allclose(grid["velocity_mean"], grid.points**2, atol=1e-12)
    np.testing.assert_allclose(grid["pressure_mean"], grid.points[:, 1], atol=1e-12)
    with pytest.raises(ValueError, match="list of 2"):
        posterior.to_pyvista(names=["velocity"])
    with pytest.raises(ValueError, match="its own name"):
        posterior.to_pyvista(derived={"field1": lambda u, p, w: p})


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_derived_tensor_has_nine_components_by_rows(suffix, tmp_path):
    posterior = get_posterior("vector")
    grid = export_grid(posterior, tmp_path / f"u{suffix}", derived={"slope": lambda u, _: grad(u)})
    corners = grid.cell_connectivity.reshape(32, 6)[:, :3]
    written = grid["slope_mean"][corners].mean(axis=1).T.reshape(3, 3, 32)
    expected = interpolate_at_centres(posterior.basis, posterior.mean()).grad[..., 0]
    np.testing.assert_allclose(written[:2, :2], expected, atol=1e-12)
    assert not written[2].any() and not written[:, 2].any()
    assert grid["slope_std"][:, [0, 1, 3, 4]].mean(axis=0).min() > 0
    with pytest.raises(TypeError, match="derived must be like"):
        posterior.to_pyvista(derived=grad)


@NEEDS_H5PY
def test_an_unrelated_h5_file_is_not_overwritten(tmp_path):
    import h5py

    get_posterior("tri 1").save(tmp_path / "u.xdmf")
    get_posterior("tri 2").save(tmp_path / "u.xdmf")
    assert set(read_directory(tmp_path)) == {"u.xdmf", "u.h5"}
    with h5py.File(tmp_path / "u.h5", "w") as store:
        store["measurements"] = [1, 2, 3]
    before = (tmp_path / "u.h5").read_bytes()
    for name in "tri 2", "tri 1":
        grid = export_grid(get_posterior(name), tmp_path / "u.xdmf")
    np.testing.assert_allclose(grid["mean"], get_posterior("tri 1").mean(), atol=1e-12)
    assert set(read_directory(tmp_path)) == {"u.xdmf", "u.h5", "u.1.h5"}
    assert (tmp_path / "u.h5").read_bytes() == before


def test_a_series_replaces_its_own_steps_only(tmp_path):
    (tmp_path / "u_0001.vtu").write_text("measurements")
    for name in "tri 2", "tri 1":
        gpfem.save_series(tmp_path / "u.pvd", [get_posterior(name)] * 2)
    assert set(read_directory(tmp_path)) == {"u.pvd", "u_0000.vtu", "u_0001.vtu", "u_0001.1.vtu"}
    assert (tmp_path / "u_0001.vtu").read_text() == "measurements"
    assert 'file="u_0001.1.vtu"' in (tmp_path / "u.pvd").read_text()


@pytest.mark.parametrize("failing_name", ["u_0001.vtu", "u_0002.vtu", "u.pvd"])
def test_a_failed_rename_restores_the_old_files(failing_name, monkeypatch, tmp_path):
    gpfem.save_series(tmp_path / "u.pvd", [get_posterior("tri 1")] * 2)
    before, replace = read_directory(tmp_path), Path.replace

    def replace_or_fail(source, target):
        if target == tmp_path / failing_name:
            raise PermissionError(target)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(PermissionError):
        gpfem.save_series(tmp_path / "u.pvd", [get_posterior("tri 2")] * 3)
    assert read_directory(tmp_path) == before


def test_a_directory_is_not_replaced_by_a_step(tmp_path):
    gpfem.save_series(tmp_path / "u.pvd", [get_posterior("tri 1")])
    (tmp_path / "u_0000.vtu").unlink()
    (tmp_path / "u_0000.vtu").mkdir()
    with pytest.raises(FileExistsError, match="not a regular file"):
        gpfem.save_series(tmp_path / "u.pvd", [get_posterior("tri 1")])
    assert (tmp_path / "u_0000.vtu").is_dir()


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_save_keeps_a_symbolic_link_and_the_file_mode(suffix, tmp_path):
    (tmp_path / "results").mkdir()
    target, link = tmp_path / "results" / f"target{suffix}", tmp_path / f"u{suffix}"
    target.touch(mode=0o600)
    link.symlink_to(target)
    grid = export_grid(get_posterior("tri 1"), link)
    assert link.is_symlink() and target.stat().st_size > 0 and grid.n_points == 25
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("u.*")} == {0o600}
    assert list(target.parent.iterdir()) == [target]


def test_a_huge_solution_has_finite_arrays():
    grid = solve_posterior(create_square(), skfem.ElementTriP1(), 1e200).to_pyvista()
    for name in "std", "error":
        expected = get_posterior("tri 1").to_pyvista()[name]
        np.testing.assert_allclose(grid[name] / 1e200, expected, rtol=1e-6, atol=1e-12)
