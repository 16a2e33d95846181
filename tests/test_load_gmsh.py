"""Whatever Gmsh writes loads with the measures of its geometry."""

import numpy as np
import pytest
from skfem import EdgeBasis, FacetBasis
from test_load import DATA, import_gmsh, measure_groups

from gpfem import load_mesh

KINDS = ("Line", "Surface", "Volume")
FORMATS = {
    "2.2": ("msh", {"MshFileVersion": 2.2}),
    "2.2 binary": ("msh", {"MshFileVersion": 2.2, "Binary": 1}),
    "2.2 parametric": ("msh", {"MshFileVersion": 2.2, "SaveParametric": 1}),
    "4.0": ("msh", {"MshFileVersion": 4.0}),
    "4.1": ("msh", {"MshFileVersion": 4.1}),
    "4.1 binary all": ("msh", {"MshFileVersion": 4.1, "Binary": 1, "SaveAll": 1}),
    "4.1 parametric": ("msh", {"MshFileVersion": 4.1, "SaveParametric": 1}),
    "default": ("msh", {}),
    "default binary all parametric": ("msh", {"Binary": 1, "SaveAll": 1, "SaveParametric": 1}),
    "abaqus": ("inp", {"SaveGroupsOfNodes": 1}),
}


@pytest.fixture
def gmsh():
    gmsh = import_gmsh()
    gmsh.initialize(readConfigFiles=False, interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    yield gmsh
    gmsh.finalize()


def save_model(gmsh, path, **options):
    for option, value in options.items():
        gmsh.option.setNumber(f"Mesh.{option}", value)
    gmsh.write(str(path))
    return path


def mesh_ring(gmsh, cells, order=1, incomplete=False):
    """Mesh a quarter of the ring 1 < r < 3, of height 1 in 3D, and return its groups' measures.

    The groups overlap, include an interface, and share names and numbers across dimensions.
    """
    geo, dim = gmsh.model.geo, 2 if cells in ("tri", "quad", "mixed") else 3
    centre = geo.addPoint(0, 0, 0)
    x, y = ([geo.addPoint(r * c, r * s, 0) for r in (1, 2, 3)] for c, s in ((1, 0), (0, 1)))
    arcs = [geo.addCircleArc(a, centre, b) for a, b in zip(x, y, strict=True)]
    sides, parts = list(arcs), []
    for k in (0, 1):
        loop = [geo.addLine(x[k], x[k + 1]), arcs[k + 1], geo.addLine(y[k + 1], y[k]), -arcs[k]]
        parts.append(geo.addPlaneSurface([geo.addCurveLoop(loop)]))
        if cells in ("quad", "hex") or (cells, k) == ("mixed", 1):
            geo.mesh.setRecombine(2, parts[k])
    for arc in arcs:
        geo.mesh.setTransfiniteCurve(arc, 13)
    for part in parts:
        geo.mesh.setTransfiniteSurface(part)
    if dim == 3:
        layers = {} if cells == "tet" else {"numElements": [2], "recombine": True}
        extruded = [tag for _, tag in geo.extrude([(2, part) for part in parts], 0, 0, 1, **layers)]
        parts, sides = [extruded[1], extruded[7]], [extruded[5], extruded[3], extruded[9]]
    geo.synchronize()
    add = gmsh.model.addPhysicalGroup
    add(dim, parts[:1], 1, "core"), add(dim, parts[1:], 2, "outer"), add(dim, parts, 3)
    add(dim - 1, sides[:1], 1, "bore"), add(dim - 1, sides[1:2], 2, "interface")
    add(dim - 1, sides[2:], 5, "rim"), add(dim - 1, sides[::2], 3), add(0, x[:1], 1, "probe")
    gmsh.option.setNumber("Mesh.SecondOrderIncomplete", incomplete)
    gmsh.model.mesh.generate(dim)
    gmsh.model.mesh.setOrder(order)
    # Gmsh's own quadrature is the reference, as the cells only approximate the arcs.
    expected = {dim - 1: {}, dim: {}}
    for d, actual in expected.items():
        for _, tag in gmsh.model.getPhysicalGroups(d):
            name = gmsh.model.getPhysicalName(d, tag) or f"#{tag}"
            entities = gmsh.model.getEntitiesForPhysicalGroup(d, tag)
            actual[name] = sum(integrate_entity(gmsh, d, entity) for entity in entities)
    return expected[dim - 1], expected[dim]


def integrate_entity(gmsh, dim, entity):
    total = 0
    for kind in gmsh.model.mesh.getElementTypes(dim, entity):
        points, weights = gmsh.model.mesh.getIntegrationPoints(kind, "Gauss8")
        determinants = gmsh.model.mesh.getJacobians(kind, points, entity)[1]
        total += np.sum(np.abs(determinants).reshape(-1, len(weights)) @ weights)
    return total


def assert_loads(path, expected):
    for actual, groups in zip(measure_groups(load_mesh(path))[1:], expected, strict=True):
        assert {name: size for name, (_, size) in actual.items()} == pytest.approx(groups, rel=1e-6)


@pytest.mark.parametrize(("cells", "order"), [("mixed", 2), ("tet", 2)])
@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.slow
def test_every_format(gmsh, version, cells, order, tmp_path):
    expected, (suffix, options) = mesh_ring(gmsh, cells, order), FORMATS[version]
    if suffix == "inp":
        for groups, kind in zip(expected, KINDS[cells == "tet" :], strict=False):
            groups[f"Physical{kind}3"] = groups.pop("#3")
    assert_loads(save_model(gmsh, tmp_path / f"ring.{suffix}", **options), expected)


@pytest.mark.parametrize(("order", "incomplete"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("cells", ["tri", "quad", "mixed", "tet", "hex", "wedge"])
def test_every_kind_of_cell(gmsh, cells, order, incomplete, tmp_path):
    expected = mesh_ring(gmsh, cells, order, incomplete)
    path = save_model(gmsh, tmp_path / "ring.msh", MshFileVersion=4.1)
    if (cells, order) == ("wedge", 2):
        with pytest.raises(ValueError, match=r"ring\.msh"):
            load_mesh(path)
    else:
        assert_loads(path, expected)


@pytest.mark.parametrize("suffix", ["mesh", "vtk", "bdf"])
@pytest.mark.parametrize(
    ("cells", "order"), [("mixed", 1), ("tet", 2), ("hex", 1), ("hex", 2), ("wedge", 1)]
)
def test_formats_with_one_number_for_each_cell(gmsh, cells, order, suffix, tmp_path):
    if (cells, order, suffix) == ("hex", 2, "mesh"):
        cells = "tri"  # second-order hexahedra are not read from Medit files
    boundaries, subdomains = mesh_ring(gmsh, cells, order, incomplete=True)
    gmsh.model.removePhysicalGroups(
        [group for group in gmsh.model.getPhysicalGroups() if group[1] == 3]
    )
    path = save_model(gmsh, tmp_path / f"ring.{suffix}", SaveElementTagType=2, BdfFieldFormat=2)
    numbered = {"#1": boundaries["bore"], "#2": boundaries["interface"], "#5": boundaries["rim"]}
    assert_loads(path, [numbered, {"#1": subdomains["core"], "#2": subdomains["outer"]}])


@pytest.mark.parametrize("version", [2.2, 4.1, 4.2])
def test_partitioned_meshes(gmsh, version, tmp_path):
    expected = mesh_ring(gmsh, "tet")
    gmsh.model.mesh.partition(3)
    assert_loads(save_model(gmsh, tmp_path / "ring.msh", MshFileVersion=version), expected)


@pytest.mark.parametrize("cells", ["tri", "tet", "hex"])
def test_an_interface_has_consistent_normals(gmsh, cells, tmp_path):
    mesh_ring(gmsh, cells)
    mesh = load_mesh(save_model(gmsh, tmp_path / "ring.msh", MshFileVersion=4.1))
    basis = FacetBasis(mesh, mesh.elem(), facets="interface")
    assert ((basis.normals * basis.global_coordinates())[:2].sum(axis=0) > 1.9).all()


@pytest.mark.parametrize("version", [2.2, 4.1, 4.2])
def test_reversed_curves_and_names_used_in_two_dimensions(gmsh, version, tmp_path):
    _, subdomains = mesh_ring(gmsh, "tri")
    path = save_model(gmsh, tmp_path / "ring.msh", MshFileVersion=version)
    gmsh.model.addPhysicalGroup(1, [-2], 9, "reversed")
    path.write_text(save_model(gmsh, path).read_text().replace("reversed", "core"))
    mesh = load_mesh(path)
    assert measure_groups(mesh)[2]["core"][1] == pytest.approx(subdomains["core"])
    basis = FacetBasis(mesh, mesh.elem(), facets="core")
    assert ((basis.normals * basis.global_coordinates()).sum(axis=0) < -1.9).all()


@pytest.mark.parametrize("version", [4.1, 4.2])
def test_cells_in_no_group_are_kept(gmsh, version, tmp_path):
    _, subdomains = mesh_ring(gmsh, "tri")
    gmsh.model.removePhysicalGroups([(2, 2), (2, 3)])
    mesh = load_mesh(save_model(gmsh, tmp_path / "all.msh", MshFileVersion=version, SaveAll=1))
    assert measure_groups(mesh)[0] == pytest.approx(subdomains["#3"])
    assert list(mesh.subdomains) == ["core"]
    with pytest.raises(ValueError, match="give those a physical group"):
        load_mesh(save_model(gmsh, tmp_path / "part.msh", SaveAll=0))


def test_groups_that_msh_2_drops_are_reported(gmsh, tmp_path):
    mesh_ring(gmsh, "tri")
    with pytest.warns(UserWarning, match="SaveAll"):
        load_mesh(save_model(gmsh, tmp_path / "ring.msh", MshFileVersion=2.2, SaveAll=1))


def test_a_rod_with_named_ends(gmsh, tmp_path):
    geo = gmsh.model.geo
    geo.addLine(geo.addPoint(0, 1, 5), geo.addPoint(0, 4, 5))
    geo.synchronize()
    gmsh.model.addPhysicalGroup(0, [2], name="tip")
    gmsh.model.addPhysicalGroup(1, [1], name="rod")
    gmsh.model.mesh.generate(1)
    mesh = load_mesh(save_model(gmsh, tmp_path / "rod.msh", MshFileVersion=4.1))
    assert measure_groups(mesh)[2]["rod"][1] == pytest.approx(3)
    assert mesh.p[:, mesh.facets[0, mesh.boundaries["tip"]]].tolist() == [[4]]


def test_the_callers_gmsh_model_is_unchanged(gmsh):
    mesh_ring(gmsh, "tri")
    before = gmsh.model.list(), gmsh.model.getEntities()
    load_mesh(DATA / "rect_42_ascii.msh")
    assert (gmsh.model.list(), gmsh.model.getEntities()) == before


def test_damage_within_a_file_is_refused_by_name(gmsh, tmp_path):
    mesh_ring(gmsh, "tet")
    for binary in 0, 1:
        path = save_model(gmsh, tmp_path / "ring.msh", Binary=binary)
        original = path.read_bytes()
        path.write_bytes(original[: len(original) * 3 // 4] + b"\n$EndElements\n")
        with pytest.raises(ValueError, match=r"ring\.msh"):
            load_mesh(path)


@pytest.mark.parametrize(("cells", "order"), [("mixed", 1), ("tet", 2), ("hex", 2)])
def test_med_files(gmsh, cells, order, tmp_path):
    pytest.importorskip("h5py")
    boundaries, subdomains = mesh_ring(gmsh, cells, order)
    actual = measure_groups(load_mesh(save_model(gmsh, tmp_path / "ring.med")))
    assert actual[1]["bore"][1] == pytest.approx(boundaries["bore"], rel=1e-6)
    assert actual[2]["outer"][1] == pytest.approx(subdomains["outer"], rel=1e-6)


@pytest.mark.parametrize("version", [2.2, 4.1, 4.2])
@pytest.mark.parametrize("cells", ["tet", "hex", "wedge"])
def test_lines_in_a_solid_become_paths(gmsh, cells, version, tmp_path):
    mesh_ring(gmsh, cells)
    # Curve 4 runs from x = 1 to 2.
    gmsh.model.addPhysicalGroup(1, [4], 8, "wire"), gmsh.model.addPhysicalGroup(1, [-4], 9, "back")
    mesh = load_mesh(save_model(gmsh, tmp_path / "ring.msh", MshFileVersion=version))
    for name, sign in ("wire", 1), ("back", -1):
        basis = EdgeBasis(mesh, mesh.elem(), edges=name)
        assert (basis.tangents[0] * basis.dx).sum() == pytest.approx(sign)


@pytest.mark.parametrize("order", [1, 2])
def test_a_cylindrical_shell_has_its_area_and_an_oriented_interface(gmsh, order, tmp_path):
    mesh_ring(gmsh, "tet", order)
    gmsh.model.removePhysicalGroups()
    faces = [tag for _, tag in gmsh.model.getEntitiesInBoundingBox(-4, -4, -1, 4, 4, 0.1, 2)]
    bore = [tag for _, tag in gmsh.model.getEntitiesInBoundingBox(-1, -1, -1, 1.1, 1.1, 2, 2)]
    gmsh.model.addPhysicalGroup(2, faces + bore, name="shell")
    gmsh.model.addPhysicalGroup(1, [2], name="seam")
    mesh = load_mesh(save_model(gmsh, tmp_path / "shell.msh", MshFileVersion=4.1))
    area = sum(integrate_entity(gmsh, 2, tag) for tag in faces + bore)
    assert (mesh.gdim(), measure_groups(mesh)[0]) == (3, pytest.approx(area, rel=1e-6))
    basis = FacetBasis(mesh, mesh.elem(), facets="seam")
    assert ((basis.normals * basis.global_coordinates()).sum(axis=0) > 1.9).all()


@pytest.mark.parametrize(("suffix", "version"), [("msh", 4.1), ("msh", 4.2), ("med", 4.1)])
def test_views_are_returned_as_data(gmsh, suffix, version, tmp_path):
    if suffix == "med":
        pytest.importorskip("h5py")
    gmsh.model.add("plate")
    gmsh.model.occ.addRectangle(0, 0, 0, 2, 1)
    gmsh.model.occ.synchronize()
    gmsh.model.mesh.generate(2)
    gmsh.option.setNumber("Mesh.MshFileVersion", version)
    labels, coordinates, _ = gmsh.model.mesh.getNodes()
    view = gmsh.view.add("x")
    gmsh.view.addHomogeneousModelData(
        view, 0, "plate", "NodeData", labels, coordinates, numComponents=3
    )
    gmsh.view.write(view, str(path := tmp_path / f"view.{suffix}"))
    mesh, data = load_mesh(path, return_data=True)
    np.testing.assert_allclose(data.point["x"][:, :2], mesh.p.T, atol=1e-14)
