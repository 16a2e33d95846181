"""The curves and surfaces that are reconstructed from a mesh, against the exact ones."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import skfem
from scipy.spatial import Delaunay

from gpfem.fem.curved import find_sharp_vertices, reconstruct_domain
from gpfem.meshes.refine import refine
from gpfem.testing import curved_domains as parts
from gpfem.testing import domains
from gpfem.testing.curved import compute_radii, create_subdivided


def create_fan(outline):
    """Triangles from the center to a star-shaped `outline` (2, n)."""
    count = outline.shape[1]
    t = np.array([np.zeros(count, int), 1 + np.arange(count), 1 + (1 + np.arange(count)) % count])
    return skfem.MeshTri(np.column_stack([outline.mean(axis=1), outline]), t)


def get_arc(center, radius, angles):
    return np.array(center)[:, None] + radius * np.array([np.cos(angles), np.sin(angles)])


def create_polygon(count):
    return create_fan(get_arc([0, 0], 1, 2 * np.pi * np.arange(count) / count))


def create_filleted_rectangle(segments):
    """4 × 2 with fillets of radius 0.4."""
    angles = np.linspace(0, np.pi / 2, segments + 1)
    centers = [1.6, 0.6], [-1.6, 0.6], [-1.6, -0.6], [1.6, -0.6]
    return create_fan(
        np.hstack([get_arc(c, 0.4, angles + k * np.pi / 2) for k, c in enumerate(centers)])
    )


def create_prism(count):
    """Hexahedra over a polygon with twice `count` sides."""
    rim = 1 + (2 * np.arange(count) + np.arange(3)[:, None]) % (2 * count)
    base = skfem.MeshQuad(create_polygon(2 * count).p, np.vstack([np.zeros(count, int), rim]))
    return parts.extrude_quadrilaterals(base, 3)


def get_boundary_points(domain, degree=6):
    """Points inside the curved boundary facets, (gdim, n)."""
    basis = skfem.FacetBasis(
        domain.build_curved_mesh(degree=degree), domain.mesh.elem(), intorder=3
    )
    return np.asarray(basis.global_coordinates()).reshape(domain.mesh.gdim(), -1)


def compute_volume(mesh):
    return skfem.Basis(mesh, mesh.elem(), intorder=8).dx.sum()


def get_snapped_vertices(mesh):
    domain = reconstruct_domain(mesh).snap_refinement(refine(mesh))
    return domain.mesh.p[:, domain.mesh.boundary_nodes()]


COOK = domains.create_square(8).morphed(
    lambda p: 48 * p[0], lambda p: 44 * p[0] + p[1] * (44 - 28 * p[0])
)
POLYGONS = {
    "square": domains.create_unstructured_square(6),
    "L-shape": domains.create_lshape(4),
    "octagon": create_polygon(8),
    "refined octagon": create_polygon(8).refined(2),
    "hexagon": create_polygon(6).refined(),
    "Cook's membrane": COOK,
    "taper": domains.create_square(8).morphed(None, lambda p: p[1] * (1 + 0.2 * abs(p[0] - 0.5))),
    "staircase": domains.create_centered_square(16).with_subdomains(
        {"core": lambda p: compute_radii(p) < 0.6}
    ),
    "jagged interface": domains.create_unstructured_square(20).with_subdomains(
        {"a": lambda p: p[0] < 0.43}
    ),
    "cube": domains.create_perturbed_cube(3),
    "Fichera": domains.create_fichera(4),
    "hexahedra": domains.create_hex_cube(3),
    "periodic": domains.create_periodic_square(4),
    "second order": skfem.MeshTri2.from_mesh(domains.create_lshape(4)),
    "line": domains.create_line(4),
}


@pytest.mark.parametrize("name", POLYGONS)
def test_a_polygon_is_its_own_domain(name):
    assert reconstruct_domain(POLYGONS[name]) is None


@pytest.mark.parametrize("seed", range(5))
def test_an_unevenly_divided_circle_is_exact_at_any_position_and_scale(seed):
    rng = np.random.default_rng(seed)
    scale, center = 10.0 ** rng.integers(-4, 4), 50 * rng.normal(size=2)
    steps = rng.uniform(1, 2, 20)
    mesh = create_fan(scale * get_arc(center, 1, 2 * np.pi * steps.cumsum() / steps.sum()))
    x = get_snapped_vertices(create_subdivided(mesh, seed % 3))
    assert compute_radii(x / scale - center[:, None]) == pytest.approx(1, abs=1e-11)


@pytest.mark.parametrize("subdivisions", [0, 2])
@pytest.mark.parametrize("segments", [2, 3, 5])
def test_a_fillet_ends_at_its_straight_sides(segments, subdivisions):
    mesh = create_subdivided(create_filleted_rectangle(segments), subdivisions)
    distances = compute_radii((abs(get_snapped_vertices(mesh)) - [[1.6], [0.6]]).clip(0))
    assert distances == pytest.approx(0.4, abs=1e-12)
    assert not find_sharp_vertices(mesh, reconstruct_domain(mesh)).any()


def test_the_corners_of_a_flat_on_a_shaft_stay_sharp():
    mesh = create_fan(get_arc([0, 0], 1, np.linspace(0.5, 2 * np.pi - 0.5, 40)))
    domain = reconstruct_domain(mesh)
    area = compute_volume(domain.build_curved_mesh(degree=4))
    assert area == pytest.approx(np.pi - 0.5 + np.sin(1) / 2, rel=1e-8)
    assert np.flatnonzero(find_sharp_vertices(mesh, domain)).tolist() == [1, 40]


def test_an_ellipse_is_exact():
    x = get_snapped_vertices(create_polygon(30).scaled([2, 1]))
    assert x[0] ** 2 / 4 + x[1] ** 2 == pytest.approx(1, abs=1e-11)


def test_a_free_curve_is_nearer_than_its_stated_uncertainty():
    def get_radius(angles):
        return 1 + 0.15 * np.cos(3 * angles)

    angles = np.linspace(0, 2 * np.pi, 31)[:-1]
    mesh = create_fan(get_arc([0, 0], get_radius(angles), angles))
    domain = reconstruct_domain(mesh)
    chords = np.asarray(skfem.FacetBasis(mesh, mesh.elem(), intorder=3).global_coordinates())
    curved, straight = (
        np.linalg.norm(compute_radii(x) - get_radius(np.arctan2(x[1], x[0])))
        for x in (get_boundary_points(domain), chords)
    )
    assert not domain.is_exact
    assert curved / straight < domain.relative_uncertainty < 0.2


def test_a_thin_boundary_layer_moves_with_a_hole():
    """The gap at the hole is twenty times the thickness of the first layer."""
    mesh = domains.map_to_annulus(domains.create_square(6), power=5)
    curved = reconstruct_domain(mesh).build_curved_mesh()
    assert compute_volume(curved) == pytest.approx(np.pi / 4 * (4 - 0.25), rel=1e-4)


@pytest.mark.parametrize("taper", [0, 0.4])
def test_a_cylinder_and_a_cone_are_exact_with_sharp_rims(taper):
    mesh = create_prism(7)
    mesh = replace(
        mesh, doflocs=mesh.p * [1 - taper * mesh.p[2], 1 - taper * mesh.p[2], 1 + 0 * mesh.p[2]]
    )
    x = get_snapped_vertices(mesh)
    is_side = compute_radii(x) > 0.9 * (1 - taper * x[2])
    assert compute_radii(x[:, is_side]) == pytest.approx(1 - taper * x[2, is_side], abs=1e-11)
    assert abs(x[2, ~is_side] - 0.5) == pytest.approx(0.5, abs=1e-13)
    assert find_sharp_vertices(mesh, reconstruct_domain(mesh)).sum() == 28


def test_a_sphere_through_scattered_points_is_exact():
    x = skfem.MeshTri.init_sphere(2).p + 0.04 * np.random.default_rng(0).normal(size=(3, 1))
    x = x + 0.03 * np.random.default_rng(1).normal(size=x.shape)
    x /= np.linalg.norm(x, axis=0)
    t = np.vstack([Delaunay(x.T).convex_hull.T, np.full(2 * x.shape[1] - 4, x.shape[1])])
    mesh = skfem.MeshTet(np.column_stack([x, np.zeros(3)]), t)
    assert np.linalg.norm(get_snapped_vertices(mesh), axis=0) == pytest.approx(1, abs=1e-11)


def test_a_curved_mesh_survives_new_names_and_pickling():
    curved = reconstruct_domain(create_polygon(16)).build_curved_mesh(degree=4)
    named = pickle.loads(pickle.dumps(curved.with_boundaries({"top": lambda x: x[1] > 0})))
    length = skfem.FacetBasis(named, named.elem(), facets="top", intorder=8).dx.sum()
    assert length == pytest.approx(np.pi, rel=1e-6)


def add_drilled_shaft(occ):
    occ.cut(
        [(3, occ.addCylinder(0, 0, 0, 0, 0, 2, 0.8))],
        [(3, occ.addCylinder(-2, 0, 1, 4, 0, 0, 0.4))],
    )


def add_filleted_plate(occ):
    plate = [(2, occ.addRectangle(0, 0, 0, 3, 2, roundedRadius=0.3))]
    occ.extrude(occ.cut(plate, [(2, occ.addDisk(1, 1, 0, 0.2, 0.2))])[0], 0, 0, 0.3)


def add_capsule(occ):
    occ.fuse(
        [(3, occ.addCylinder(0, 0, 0, 0, 0, 1, 0.6))], [(3, occ.addSphere(0, 0, 1, 0.6, angle1=0))]
    )


def add_flat_shaft(occ):
    occ.cut([(3, occ.addCylinder(0, 0, 0, 0, 0, 1, 1))], [(3, occ.addBox(0.93, -1, 0, 1, 2, 1))])


@pytest.mark.slow
@pytest.mark.parametrize(
    "add_shape",
    [add_drilled_shaft, add_filleted_plate, add_capsule, add_flat_shaft, parts.add_torus],
)
def test_a_part_gains_the_volume_that_gmsh_s_own_curved_mesh_has(add_shape):
    pytest.importorskip("gmsh")
    straight, exact = (parts.generate_mesh(add_shape, 0.3, 3, order) for order in (1, 2))
    volumes = [compute_volume(m) for m in (reconstruct_domain(straight).build_curved_mesh(), exact)]
    base = compute_volume(straight)
    assert volumes[0] - base == pytest.approx(volumes[1] - base, rel=0.03)


@pytest.mark.parametrize("digits", [5, 7, None])
def test_coordinates_with_few_digits_keep_their_fillets_and_corners(digits):
    def round_mesh(mesh):
        p = np.array([[0.8, -0.6], [0.6, 0.8]]) @ (mesh.p * np.pi / 3)
        return replace(mesh, doflocs=p.round(digits) if digits else p.astype("f4").astype(float))

    mesh = round_mesh(create_filleted_rectangle(3).refined(2))
    area = compute_volume(reconstruct_domain(mesh).build_curved_mesh())
    assert area == pytest.approx((8 - (4 - np.pi) * 0.16) * (np.pi / 3) ** 2, rel=1e-4)
    assert reconstruct_domain(round_mesh(create_polygon(8).refined(3))) is None
