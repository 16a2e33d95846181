"""Abaqus and CalculiX input files load with their sets and surfaces."""

import numpy as np
import pytest
from skfem import FacetBasis
from test_load import DATA, assert_groups, measure_groups

from gpfem import load_mesh

CAE = """\
*Heading
*Part, name=Plate
*Node
 10, 0., 0.
 20, 1., 0.
** a comment within the data
 30, 2., 0.
*Node
 40, 0., 1.
 50, 1., 1.
 60, 2., 1.
*Element, type=cpe3h
7, 10, 20, 50
*Include, input=rest.inp
*Elset, elset=Steel
7,
*Elset, elset=Steel, generate
8, 8, 1
*Elset, elset=Both
steel, Copper
*Elset, elset=_Picked, internal
7,
*Nset, nset=Everything
10, 20, 30, 40, 50, 60
*End Part
*Assembly, name=Assembly
*Instance, name=Plate-1, part=Plate
*End Instance
*Node
 10, 5., 5., 0.
*Nset, nset=Reference
 10,
*Nset, nset="Cold side", instance=Plate-1
 10, 20, 30
*End Assembly
"""


def test_an_abaqus_assembly_of_one_part(tmp_path):
    (tmp_path / "job.inp").write_text(CAE)
    (tmp_path / "rest.inp").write_text(
        "*Element, type=DC2D3\n8, 10, 50, 40\n*Element, type=CAX4R, elset=Copper\n9, 20,30,60,50\n"
    )
    measure, boundaries, subdomains = measure_groups(load_mesh(tmp_path / "job.inp"))
    assert measure == pytest.approx(2)
    assert_groups(boundaries, {"Cold side": [2, 2]})
    assert_groups(subdomains, {"Steel": [2, 1], "Copper": [2, 1], "Both": [4, 2]})


def load_text(text, tmp_path, **options):
    (tmp_path / "job.inp").write_text(text, encoding="utf-8")
    return load_mesh(tmp_path / "job.inp", **options)


CUBE = "*Node\n" + "".join(
    f"{1 + k}, {x}., {y}., {k // 4}D0\n"
    for k, (x, y) in enumerate([(0, 0), (1, 0), (1, 1), (0, 1)] * 2)
)


@pytest.mark.parametrize(
    ("element", "nodes", "centres"),
    [
        (
            "C3D8R",
            "1,2,3,4,\n5,6,7,8,",
            [(3, 3, 0), (3, 3, 6), (3, 0, 3), (6, 3, 3), (3, 6, 3), (0, 3, 3)],
        ),
        ("C3D6", "1,2,4,5,6,8", [(2, 2, 0), (2, 2, 6), (3, 0, 3), (3, 3, 3), (0, 3, 3)]),
        ("C3D4", "1,2,4,5", [(2, 2, 0), (2, 0, 2), (2, 2, 2), (0, 2, 2)]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*nodes are unused")
def test_face_labels_of_solids(element, nodes, centres, tmp_path):
    """The centres are in sixths, from the face definitions in Abaqus's element library."""
    surfaces = "".join(f"*Surface, name=F{k}\nALL, S{k + 1}\n" for k in range(len(centres)))
    surfaces += "*Surface, name=free\nall,\n"
    text = f"{CUBE}*Element, type={element}, elset=all\n1,{nodes}\n{surfaces}"
    mesh = load_text(text, tmp_path)
    for k, centre in enumerate(centres):
        vertices = np.unique(mesh.facets[:, mesh.boundaries[f"F{k}"]])
        np.testing.assert_allclose(6 * mesh.p[:, vertices].mean(axis=1), centre)
    np.testing.assert_array_equal(mesh.boundaries["free"], mesh.boundary_facets())


def test_an_interior_surface_points_out_of_its_elements(tmp_path):
    text = (DATA / "rect_abaqus_mass.inp").read_text()
    mesh = load_text(text + "*Surface, name=A\n1, S2\n5, S2\n*Surface, name=B\n2, S4\n", tmp_path)
    for name, sign in ("A", 1), ("B", -1):
        np.testing.assert_allclose(FacetBasis(mesh, mesh.elem(), facets=name).normals[0], sign)


def test_a_translated_instance_is_moved():
    np.testing.assert_array_equal(
        load_mesh(DATA / "rect_abaqus_translated.inp").p.min(axis=1), [10, 5]
    )


def test_instances_are_translated_then_rotated_and_keep_their_sets_apart(tmp_path):
    second = (
        "*Instance, name=B, part=body\n0., -1., 0.\n0., 0., 0., 0., 0., 1., 180.\n*End Instance\n"
    )
    text = (DATA / "rect_abaqus_set_scopes.inp").read_text()
    text = text.replace("*End Assembly", second + "*Nset, nset=far\nb.5, B.10, B.15\n*End Assembly")
    with pytest.warns(UserWarning, match="3 pairs of coincident nodes"):
        load_text(text, tmp_path)
    mesh = load_text(text.replace("1, 6, 11\n", "5, 10\n"), tmp_path, merge_nodes=True)
    _, boundaries, subdomains = measure_groups(mesh)
    assert_groups(subdomains, {"Body-1.PLATE": [8, 2], "B.PLATE": [8, 2]})
    assert_groups(boundaries, {"Set-1": [1, 0.5], "far": [2, 1]})
    np.testing.assert_allclose(mesh.p[0, mesh.facets[:, mesh.boundaries["far"]]], -2)
    assert FacetBasis(mesh, mesh.elem()).dx.sum() == pytest.approx(10)


def test_a_node_set_that_covers_a_corner_cell_is_a_boundary(tmp_path):
    nodes = "*Node\n" + "".join(f"{1 + k}, {k % 3}, {k // 3}\n" for k in range(9))
    cells = "1,1,2,4\n2,2,5,4\n3,2,3,5\n4,3,6,5\n5,4,5,7\n6,5,8,7\n7,5,6,8\n8,6,9,8\n"
    sets = "*Nset, nset=corner\n1, 2, 3, 4, 7\n*Nset, nset=region\n1, 2, 4, 5\n"
    mesh = load_text(f"{nodes}*Element, type=CPS3\n{cells}{sets}", tmp_path)
    assert_groups(measure_groups(mesh)[1], {"corner": [4, 4]})


def test_a_name_must_be_utf_8_but_a_comment_need_not(tmp_path):
    original = (DATA / "rect_abaqus_cp1252.inp").read_bytes()
    with pytest.raises(ValueError, match=r"line 26 .*UTF-8 encoding"):
        load_mesh(DATA / "rect_abaqus_cp1252.inp")
    (tmp_path / "job.inp").write_bytes(b"** \xb0C\n" + original.decode("cp1252").encode())
    assert_groups(
        measure_groups(load_mesh(tmp_path / "job.inp"))[1], {"Tür": [2, 1], "Tör": [2, 1]}
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("type=CPS4", "type=U7", "line 20 has TYPE=U7"),
        ("3, 1, 0\n", "** comment\n3, <width>, 0\n", "line 8 has '<width>'"),
        ("8, 9, 10, 15, 14", "8, 9, 10, 15, 99", "line 20 refers to node 99"),
        ("1, 6, 11", "LEFT", "line 36 refers to the NSET 'LEFT'"),
        ("*End Part", "*Include, input=job.inp", "circular"),
    ],
)
def test_errors_name_the_construct_and_its_line(old, new, cause, tmp_path):
    text = (DATA / "rect_abaqus_set_scopes.inp").read_text().replace(old, new)
    with pytest.raises(ValueError, match=cause) as error:
        load_text(text, tmp_path)
    assert "damaged" not in str(error.value)
