"""Mesh files load completely and with their groups, or are refused with the cause."""

import json
import shutil
import sys
from pathlib import Path

import meshio
import numpy as np
import pytest
import pyvista
import skfem
from skfem import Basis, FacetBasis
from skfem.models import laplace, unit_load

from gpfem import load_mesh
from gpfem.meshes.refine import refine

DATA = Path(__file__).parent / "data"
TRUTH = json.loads((DATA / "truth.json").read_text())
# Names that these files do not hold: they have only the numbers.
NUMBERS = {"bottom": "#11", "right": "#12", "top": "#13", "left": "#14", "plate": "#21"}
GROUPS = ("boundaries", "subdomains")
SQUARE = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
TRUNCATED_FILES = [
    name
    for name in TRUTH
    if name.startswith("rect") and not name.startswith(("rect_abaqus_", "rect_medit", "rect_struc"))
]
HALVES = [("triangle", [[0, 1, 2], [0, 2, 3]])]


def import_gmsh():
    try:
        import gmsh
    except ImportError, OSError:
        pytest.skip("needs gpfem[gmsh]")
    return gmsh


def measure_groups(mesh):
    """The measure of the mesh, and the count and measure of each boundary and subdomain."""
    cells = Basis(mesh, mesh.elem(), intorder=4).dx.sum(axis=1)

    def measure_facets(facets):
        return FacetBasis(mesh, mesh.elem(), facets=facets, intorder=6).dx.sum()

    boundaries = {name: [len(f), measure_facets(f)] for name, f in (mesh.boundaries or {}).items()}
    subdomains = {name: [len(c), cells[c].sum()] for name, c in (mesh.subdomains or {}).items()}
    return cells.sum(), boundaries, subdomains


def assert_groups(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name] == pytest.approx(expected[name], rel=1e-7), name


def skip_without_extras(name):
    if "_42_" in name:
        import_gmsh()
    if "_hdf" in name:
        pytest.importorskip("h5py")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in TRUTH if "cp1252" not in name])
def test_sample_files_give_their_cells_measure_and_groups(name, capfd):
    skip_without_extras(name)
    merge_nodes = False if "unmerged" in name else None
    truth, mesh = TRUTH[name], load_mesh(DATA / name, merge_nodes=merge_nodes)
    count, boundaries, subdomains = sum(truth["cells"].values()), *map(truth.get, GROUPS)
    if "no names" in truth["note"]:
        boundaries, subdomains = ({NUMBERS[k]: v for k, v in truth[g].items()} for g in GROUPS)
    if name == "tri_quad_mix_41.msh":
        count, subdomains = count + 16, subdomains | {"copper": [32, 1.0]}
    if name == "box_wedges_41.msh":
        count, subdomains = 3 * count, {"solid": [3 * count, 2.0]}
    measure, *actual = measure_groups(mesh)
    assert mesh.nelements == count
    assert measure == pytest.approx(truth["measure"], rel=1e-7)
    assert_groups(actual[0], boundaries)
    assert_groups(actual[1], subdomains)
    assert np.unique(mesh.dofs.element_dofs).size == mesh.doflocs.shape[1]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "element", "tolerance"),
    [
        ("disc_orphan_centre_41.msh", skfem.ElementTriP1(), 2e-2),
        ("disc_order2_41.msh", skfem.ElementTriP3(), 2e-4),
    ],
)
def test_discs_solve_poissons_equation(name, element, tolerance):
    basis = Basis(load_mesh(DATA / name), element)
    system = laplace.assemble(basis), unit_load.assemble(basis)
    u = skfem.solve(*skfem.condense(*system, D=basis.get_dofs()))
    np.testing.assert_allclose(u, (1 - (basis.doflocs**2).sum(axis=0)) / 4, atol=tolerance)


def test_far_quadrilaterals_keep_their_position_and_integrate_after_refinement():
    mesh = refine(load_mesh(DATA / "rect_mm_far_quads_41.msh")).mesh
    np.testing.assert_array_equal(mesh.p.min(axis=1), [250_000, 1_200_000])
    assert measure_groups(mesh)[1]["top"] == pytest.approx([16, 20])


@pytest.mark.slow
def test_heat_sink_has_the_measures_of_its_drawing():
    mesh = load_mesh(Path(__file__).parents[1] / "meshes" / "heat_sink.msh")
    _, boundaries, subdomains = measure_groups(mesh)
    assert subdomains["chip"][1] == pytest.approx(12 * 12 * 1.5)
    assert subdomains["sink"][1] == pytest.approx(40 * 40 * 4 + 6 * 2 * 40 * 16)
    air = 2 * 40 * 40 + 4 * 40 * 4 + 6 * 2 * (40 + 2) * 16 - 12 * 12
    assert boundaries["air"][1] == pytest.approx(air)
    # If the contact did not conform, both of its sides would count as boundary.
    assert FacetBasis(mesh, mesh.elem()).dx.sum() == pytest.approx(air + 12 * 12 + 4 * 12 * 1.5)


@pytest.mark.parametrize("kind", [skfem.MeshTri, skfem.MeshQuad, skfem.MeshTet, skfem.MeshHex])
def test_groups_saved_by_scikit_fem_are_read(kind, tmp_path):
    mesh = kind().refined(2).with_defaults().with_subdomains({"low": lambda x: x[1] < 0.25})
    mesh.save_vtk(tmp_path / "saved.vtu")
    for actual, expected in zip(
        measure_groups(load_mesh(tmp_path / "saved.vtu"))[1:], measure_groups(mesh)[1:], strict=True
    ):
        assert_groups(actual, expected)


def test_only_tags_become_groups(tmp_path):
    grid = skfem.MeshTri().refined(2)
    data = {"material": np.arange(32) // 8 % 2, "id": np.arange(32), "stress": np.ones(32)}
    points = np.pad(grid.p.T, [(0, 0), (0, 1)])
    cell_data = {key: [values] for key, values in data.items()}
    meshio.Mesh(points, [("triangle", grid.t.T)], cell_data=cell_data).write(tmp_path / "a.vtu")
    assert_groups(
        measure_groups(load_mesh(tmp_path / "a.vtu"))[2], {"#0": [16, 0.5], "#1": [16, 0.5]}
    )


def test_a_concave_quadrilateral_is_split_inside(tmp_path):
    points = np.vstack([SQUARE, [0.2, 0.2, 0]])
    for shift in range(4):
        cells = [("quad", [np.roll([0, 1, 4, 3], shift)]), ("triangle", [[1, 2, 4], [2, 3, 4]])]
        meshio.Mesh(points, cells).write(tmp_path / "dart.vtu")
        assert measure_groups(load_mesh(tmp_path / "dart.vtu"))[0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("points", "cells", "cause"),
    [
        (SQUARE, [("vertex", [[0]])], "no cells"),
        (SQUARE, [("triangle", [[0, 1, 7]])], "nodes that it does not define"),
        (SQUARE * np.nan, HALVES, "not finite"),
        (SQUARE, [*HALVES, ("line", [[1, 3]])], "'#1' are not sides of any cell"),
        (SQUARE, [("line3", [[0, 1, 2]])], "no mesh of line3 cells"),
        (np.vstack([SQUARE, [0.5, 2, 0]]), [("polygon", [[0, 1, 2, 4, 3]])], "VTK_POLYGON of 5"),
    ],
)
def test_cells_that_make_no_mesh_are_refused(points, cells, cause, tmp_path):
    tags = {"tag": [np.ones(len(rows), dtype=int) for _, rows in cells]}
    meshio.Mesh(points, cells, cell_data=tags).write(tmp_path / "bad.vtu")
    with pytest.raises(ValueError, match=rf"bad\.vtu.*{cause}"):
        load_mesh(tmp_path / "bad.vtu")


@pytest.mark.parametrize("name", TRUNCATED_FILES)
def test_truncated_files_are_refused_by_name(name, tmp_path):
    skip_without_extras(name)
    shutil.copy(DATA / "rect_hdf.h5", tmp_path)
    original = (DATA / name).read_bytes()
    # Abaqus files have no end marker, so a cut shows only while nodes are still unused.
    for fraction in [0, 0.1, 0.3, 0.5] + [0.7, 0.9, 0.99] * (not name.endswith(".inp")):
        (tmp_path / name).write_bytes(original[: int(fraction * len(original))])
        with pytest.raises(ValueError, match=name):
            load_mesh(tmp_path / name)


def test_an_abaqus_file_cut_within_its_sets_warns(tmp_path):
    text = (DATA / "rect_abaqus.inp").read_text()
    (tmp_path / "cut.inp").write_text(text[: text.index("ELSET=plate") + 30])
    with pytest.warns(UserWarning, match="cut short"):
        load_mesh(tmp_path / "cut.inp")


@pytest.mark.parametrize(
    "suffix", ["msh", "inp", "mesh", "meshb", "vtu", "vtk", "xdmf", "bdf", "docx"]
)
def test_foreign_and_missing_files_are_refused_by_name(suffix, tmp_path):
    path = tmp_path / f"letter.{suffix}"
    with pytest.raises(FileNotFoundError, match=path.name):
        load_mesh(path)
    for content in b"Dear reader,\n", np.random.default_rng(0).bytes(500):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=path.name):
            load_mesh(path)


def test_a_missing_companion_file_is_named(tmp_path):
    pytest.importorskip("h5py")
    with pytest.raises(FileNotFoundError, match=r"rect_hdf\.xdmf.*rect_hdf\.h5"):
        load_mesh(shutil.copy(DATA / "rect_hdf.xdmf", tmp_path))


def test_every_piece_of_a_vtu_file_is_read(tmp_path):
    path = tmp_path / "pieces.vtu"
    meshio.Mesh(SQUARE, HALVES).write(path, binary=False)
    text = path.read_text()
    piece = text[text.index("<Piece") : text.index("</UnstructuredGrid>")]
    meshio.Mesh(SQUARE + np.array([1, 0, 0]), HALVES).write(path, binary=False)
    path.write_text(path.read_text().replace("</UnstructuredGrid>", piece + "</UnstructuredGrid>"))
    mesh = load_mesh(path, merge_nodes=True)
    assert (mesh.nelements, mesh.nvertices) == (4, 6)


@pytest.mark.parametrize("line", ["*Node, system=C", "*System\n1., 0., 0.\n*Node", "*Ngen"])
def test_abaqus_nodes_that_are_not_listed_explicitly_are_refused(line, tmp_path):
    (tmp_path / "job.inp").write_text((DATA / "rect_abaqus.inp").read_text().replace("*NODE", line))
    with pytest.raises(ValueError, match="in global axes"):
        load_mesh(tmp_path / "job.inp")


def test_without_gmsh_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gmsh", None)
    with pytest.raises(ImportError, match=r"rect_42_ascii\.msh.*gpfem\[gmsh\]"):
        load_mesh(DATA / "rect_42_ascii.msh")
    assert load_mesh(DATA / "rect_saveall_41.msh").nelements == 50


def test_without_h5py_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"rect_hdf\.xdmf.*gpfem\[xdmf\]"):
        load_mesh(DATA / "rect_hdf.xdmf")
    assert load_mesh(DATA / "rect_inline.xdmf").nelements == 50


def test_coincident_nodes_warn_and_can_be_merged():
    path = DATA / "two_squares_unmerged_41.msh"
    with pytest.warns(UserWarning, match="6 pairs of coincident nodes.*merge_nodes=True"):
        cracked = load_mesh(path)
    merged = load_mesh(path, merge_nodes=True)
    assert merged.nvertices == cracked.nvertices - 6
    perimeters = [FacetBasis(mesh, mesh.elem()).dx.sum() for mesh in (cracked, merged)]
    assert perimeters == pytest.approx([8, 6])
    assert_groups(measure_groups(merged)[2], TRUTH[path.name]["subdomains"])


@pytest.mark.parametrize("kind", [skfem.MeshTri, skfem.MeshTet, skfem.MeshHex])
@pytest.mark.parametrize("gap", [0, 0.01])
def test_parts_with_different_nodes_on_their_contact_are_reported(kind, gap, tmp_path):
    dim = kind.elem.refdom.dim()
    large = kind.init_tensor([0, 1], *[np.linspace(0, 1, 4)] * (dim - 1))
    small = kind.init_tensor([1 + gap, 2], *[np.linspace(0.1, 0.8, 3)] * (dim - 1))
    (large + small).save_vtk(path := tmp_path / "parts.vtu")
    if gap:
        assert load_mesh(path, merge_nodes=True).nvertices == large.nvertices + small.nvertices
        return
    with pytest.warns(UserWarning, match="nodes do not match"):
        load_mesh(path)
    with pytest.raises(ValueError, match="nodes do not match"):
        load_mesh(path, merge_nodes=True)


def test_a_tilted_surface_keeps_three_coordinates(tmp_path):
    cells = [*HALVES, ("line", [[0, 1]])]
    meshio.Mesh(SQUARE[:, [0, 1, 1]], cells, cell_data={"tag": [[1, 1], [2]]}).write(
        tmp_path / "tilted.vtu"
    )
    mesh = load_mesh(tmp_path / "tilted.vtu")
    assert (mesh.dim(), mesh.gdim()) == (2, 3)
    assert measure_groups(mesh)[:2] == (pytest.approx(2**0.5), {"#2": [1, pytest.approx(1)]})


def test_a_plane_curve_keeps_two_coordinates(tmp_path):
    pyvista.lines_from_points(SQUARE).save(tmp_path / "lines.vtp")
    pyvista.MultipleLines(SQUARE).save(tmp_path / "polyline.vtp")
    for name in "lines.vtp", "polyline.vtp":
        mesh = load_mesh(tmp_path / name)
        assert (mesh.dim(), mesh.gdim()) == (1, 2)
        assert measure_groups(mesh)[0] == pytest.approx(3)


@pytest.mark.parametrize("seed", range(5))
def test_mixed_solids_become_conforming_tetrahedra(seed, tmp_path):
    """A hexahedron, two wedges above it, and a pyramid and a tetrahedron beside it."""
    points = np.vstack(
        [*(SQUARE + np.array([0, 0, z]) for z in (0, 1)), [[0.5, 0, 2], [0.5, 1, 2]]]
    )
    points = np.vstack([points, [[2, 0.5, 0.5], [1, -1, 0.5], [0.5, 2, 2], [0, 2, 1], [1, 2, 1]]])
    cells = {
        "hexahedron": [range(8)],
        "wedge": [[4, 5, 8, 7, 6, 9], [6, 9, 7, 14, 12, 13]],
        "pyramid": [[1, 2, 6, 5, 10]],
        "tetra": [[1, 5, 10, 11]],
    }
    order = np.random.default_rng(seed).permutation(len(points))
    blocks = [(name, np.argsort(order)[np.array(rows)]) for name, rows in cells.items()]
    blocks.append(("quad", np.argsort(order)[[[0, 1, 2, 3]]]))
    tags = [[1], [2, 2], [3], [4], [5]]
    data = {"tag": tags, "k": [np.divide(values, 2) for values in tags]}
    meshio.Mesh(points[order], blocks, cell_data=data).write(tmp_path / "solid.vtu")
    mesh, data = load_mesh(tmp_path / "solid.vtu", return_data=True)
    _, boundaries, subdomains = measure_groups(mesh)
    assert_groups(subdomains, {"#1": [6, 1], "#2": [6, 1], "#3": [2, 1 / 3], "#4": [1, 1 / 6]})
    assert_groups(boundaries, {"#5": [2, 1]})
    # The cells have 9 quadrilateral and 8 triangular faces that they do not share.
    assert len(mesh.boundary_facets()) == 2 * 9 + 8
    assert (data.cell["k"][mesh.subdomains["#3"]] == 1.5).all()


@pytest.mark.parametrize("suffix", ["vtu", "vtk", "xdmf", "msh", "med"])
@pytest.mark.parametrize("cell_type", ["triangle", "quad8"])
def test_arrays_follow_the_numbering_of_the_mesh(suffix, cell_type, tmp_path):
    if suffix in ("xdmf", "med"):
        pytest.importorskip("h5py")
    grid = skfem.MeshQuad2().refined(2) if cell_type == "quad8" else skfem.MeshTri().refined(2)
    nodes = grid.dofs.element_dofs[:8].T
    order = np.random.default_rng(0).permutation(grid.p.shape[1] + 1)
    points = np.pad(grid.p.T, [(0, 1), (0, 1)])[order]  # with an unused point
    nodes = np.argsort(order)[nodes]
    file = meshio.Mesh(
        points,
        [(cell_type, nodes)],
        {"xy": points[:, 0] * points[:, 1], "position": points},
        {"k": [points[nodes, 0].mean(axis=1)]},
    )
    file.write(path := tmp_path / f"data.{suffix}", "gmsh22" if suffix == "msh" else None)
    mesh, data = load_mesh(path, return_data=True)
    np.testing.assert_allclose(data.cell["k"], mesh.p[0, mesh.t].mean(axis=0))
    np.testing.assert_allclose(data.point["xy"], mesh.p.prod(axis=0), atol=1e-15)
    np.testing.assert_allclose(data.point["position"][:, :2], mesh.p.T, atol=1e-15)


@pytest.mark.parametrize("suffix", ["vti", "vtr", "vts", "vtk"])
def test_structured_grids_load(suffix, tmp_path):
    grid = pyvista.ImageData(dimensions=(4, 3, 2), spacing=(1, 2, 3))
    grid.cell_data["material"] = np.arange(6) % 3 // 2 + 1
    grid = {"vtr": grid.cast_to_rectilinear_grid(), "vts": grid.cast_to_structured_grid()}.get(
        suffix, grid
    )
    grid.save(path := tmp_path / f"grid.{suffix}")
    assert_groups(measure_groups(load_mesh(path))[2], {"#1": [4, 24], "#2": [2, 12]})
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"damaged|cut short"):
        load_mesh(path)


def test_xdmf_cell_tags_in_a_grid_of_their_own(tmp_path):
    tags = """<Grid Name="cell_tags"><Topology TopologyType="Mixed">
    <DataItem Dimensions="8" NumberType="Int">4 0 1 6 4 3 4 9</DataItem></Topology>
    <Attribute Name="cell_tags" Center="Cell">
    <DataItem Dimensions="2" NumberType="Int">5 5</DataItem></Attribute></Grid></Domain>"""
    text = (DATA / "rect_two_grids.xdmf").read_text().replace("</Domain>", tags)
    (tmp_path / "tags.xdmf").write_text(text)
    mesh, data = load_mesh(tmp_path / "tags.xdmf", return_data=True)
    assert (mesh.nelements, list(mesh.boundaries)) == (16, ["#11", "#12"])
    assert_groups(measure_groups(mesh)[2], {"#5": [2, 0.25]})
    assert np.isfinite(data.cell["cell_tags"]).sum() == 2


@pytest.mark.parametrize("name", ["rect_41_ascii.msh", "rect_medit_no_end.mesh", "rect_abaqus.inp"])
def test_a_byte_order_mark_and_windows_line_ends_are_read(name, tmp_path):
    (tmp_path / name).write_text((DATA / name).read_text(), "utf-8-sig", newline="\r\n")
    assert measure_groups(load_mesh(tmp_path / name)) == measure_groups(load_mesh(DATA / name))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Quadrilaterals 8", "Quadrilaterals 9", "Quadrilaterals on line 19 needs .* 9 rows"),
        ("Quadrilaterals", "QuadrilateralsQ3", "QuadrilateralsQ3 on line 19 is not supported"),
        ("1.5 0 0", "1,5 0 0", "line 7 has '1,5'"),
    ],
)
def test_medit_errors_name_their_line(old, new, cause, tmp_path):
    text = (DATA / "rect_medit_whitespace.mesh").read_text().replace(old, new)
    (tmp_path / "bad.mesh").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_mesh(tmp_path / "bad.mesh")


BULK_DATA = """\
SOL 101
CEND
BEGIN BULK
$ small, free and large fields
GRID           1              0.      0.      0.
grid,2,,2.+0,0.,0.
GRID*                  3                             2.0           10.-1
*                     0.
INCLUDE 'nodes.dat'
CQUAD4         1       7       1       2       3       4     30.      0.+A
+A                            .1      .1      .1      .1
CTRIA3,2,8,2,5,3
CONM2          9       5              1.
ENDDATA
"""


def test_nastran_bulk_data(tmp_path):
    (tmp_path / "nodes.dat").write_text("GRID,4,,0.,1.\nGRID,5,0,3.D0\n")
    (path := tmp_path / "job.bdf").write_text(BULK_DATA)
    assert_groups(measure_groups(load_mesh(path))[2], {"#7": [2, 2], "#8": [1, 0.5]})
    for old, new, cause in ("grid,2,", "grid,2,4", "line 6 .* CP=4"), ("ENDDATA", "", "cut short"):
        path.write_text(BULK_DATA.replace(old, new))
        with pytest.raises(ValueError, match=cause):
            load_mesh(path)


@pytest.mark.parametrize("shift", range(4))
def test_a_hexahedron_is_split_to_match_adjacent_tetrahedra(shift, tmp_path):
    points = np.vstack([SQUARE, SQUARE + np.array([0, 0, 1]), [[0.5, 0.5, 2]]])
    a, b, c, d = np.roll([4, 5, 6, 7], shift)
    cells = [("hexahedron", [range(8)]), ("tetra", [[a, b, c, 8], [a, c, d, 8]])]
    meshio.Mesh(points, cells, {"z": points[:, 2]}).write(tmp_path / "solid.vtu")
    mesh, data = load_mesh(tmp_path / "solid.vtu", return_data=True)
    assert measure_groups(mesh)[0] == pytest.approx(4 / 3)
    assert len(mesh.boundary_facets()) == 2 * 5 + 4
    np.testing.assert_array_equal(data.point["z"], mesh.p[2])


def test_a_closed_surface_loads(tmp_path):
    pyvista.Cube().save(tmp_path / "cube.vtp")
    mesh = load_mesh(tmp_path / "cube.vtp", merge_nodes=True)
    assert (mesh.nvertices, len(mesh.boundary_facets())) == (8, 0)
    assert measure_groups(mesh)[0] == pytest.approx(6)
