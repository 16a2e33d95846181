"""Refinement keeps the domain, its groups and its geometry, and conforms."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import skfem
from skfem import Basis, EdgeBasis, FacetBasis, Functional, Mesh
from skfem.helpers import dot

from gpfem.errors import EstimationError
from gpfem.meshes.refine import Refinement, extract_submesh, grade, refine, refine_by_pattern
from gpfem.meshes.topology import build_entities, ensure_topology

SIMPLICES = ["Line1", "Tri1", "Tri2", "Tet1", "Tet2"]
KINDS = [*SIMPLICES, "Quad1", "Quad2", "Hex1", "Hex2"]


def build_box(kind, n=3):
    """The unit box, with its vertices numbered and its cells rotated at random."""
    linear = getattr(skfem, f"Mesh{kind[:-1]}1")
    mesh = linear.init_tensor(*[np.linspace(0, 1, n + 1)] * linear.elem.refdom.dim())
    rng, p, t = np.random.default_rng(0), mesh.refdom.p, mesh.t.copy()
    for cell in t.T if kind[:-1] in ("Quad", "Hex") else []:
        rotated = np.abs(rng.integers(2, size=(len(p), 1)) - rng.permutation(p))
        cell[:] = cell[(rotated[:, :, None] == p[:, None]).all(axis=0).argmax(axis=1)]
    order = rng.permutation(mesh.nvertices)
    mesh = linear(np.ascontiguousarray(mesh.p[:, order]), np.argsort(order)[t])
    return mesh if kind[-1] == "1" else getattr(skfem, f"Mesh{kind}").from_mesh(mesh)


def add_random_groups(mesh, rng):
    """Random overlapping groups, inside and on the boundary, plain and oriented."""
    cells = {name: np.flatnonzero(rng.random(mesh.nelements) < 0.6) for name in "ab"}
    if mesh.dim() == 3:
        plain = rng.permutation(mesh.nedges)[: mesh.nedges // 3]
        oriented = mesh.edges_satisfying(lambda x: x[0] < 0.6, tangent=rng.normal(size=3))
        mesh = mesh.with_paths({"plain": plain, "oriented": oriented})
    return mesh.with_subdomains(cells).with_boundaries(
        {
            "outside": mesh.boundary_facets(),
            "scattered": rng.permutation(mesh.nfacets)[: mesh.nfacets // 2],
            "around": mesh.facets_around(cells["a"]),
        }
    )


def bend_mesh(mesh):
    x = mesh.doflocs
    return replace(mesh, doflocs=x + 0.1 * np.roll(x, 1, axis=0) * x)


def integrate_groups(mesh):
    """Measures and moments of every group; the flux tells the sides of a facet apart."""
    order = 4 if mesh.refdom.nnodes == 4 and mesh.dim() == 3 else 7
    values = []
    for cells in [None, *mesh.subdomains.values()]:
        values.append(Basis(mesh, mesh.elem(), elements=cells, intorder=order).dx.sum())
    for facets in mesh.boundaries.values():
        basis = FacetBasis(mesh, mesh.elem(), facets=facets, intorder=8)
        values += [basis.dx.sum(), Functional(lambda w: dot(w.x + 1, w.n)).assemble(basis)]
    for name in mesh.paths or {}:
        basis = EdgeBasis(mesh, mesh.elem(), edges=name, intorder=12)
        values += [basis.dx.sum(), Functional(lambda w: dot(w.x + 1, w.t)).assemble(basis)]
    return values


def check_refinement(old, refinement):
    new = refinement.mesh
    assert type(new) is type(old)
    assert new.nelements > old.nelements
    np.testing.assert_array_equal(new.p[:, : old.nvertices], old.p[:, : old.nvertices])
    np.testing.assert_allclose(integrate_groups(new), integrate_groups(old), rtol=1e-8, atol=1e-10)
    # A hanging node would show as a one-sided facet that is not part of the old boundary.
    np.testing.assert_array_equal(new.boundaries["outside"], new.boundary_facets())
    assert np.bincount(new.t2f.ravel()).max() == 2
    assert np.unique(new.p, axis=1).shape == new.p.shape
    x = old.mapping().F(refinement.corners.transpose(0, 2, 1), tind=refinement.parents)
    np.testing.assert_allclose(x.transpose(0, 2, 1), new.p[:, new.t], atol=1e-14)


def compute_quality(mesh):
    """The least ratio of a cell's measure to that of the cube on its longest edge."""
    x = mesh.p[:, mesh.t]
    return np.min(
        np.abs(np.linalg.det((x[:, 1:] - x[:, :1]).T)) / compute_diameters(mesh) ** mesh.dim()
    )


def compute_diameters(mesh):
    x = mesh.p[:, mesh.t]
    return np.linalg.norm(x[:, :, None] - x[:, None], axis=0).max(axis=(0, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_topology_is_scikit_fems(kind):
    mesh = build_box(kind)
    fast, slow = ensure_topology(replace(mesh)), replace(mesh)
    names = ["facets", "t2f", "f2t"] + ["edges", "t2e"] * (mesh.dim() == 3)
    for name in names + ["f2e"] * (kind[:3] in ("Tet", "Hex")):
        np.testing.assert_array_equal(vars(fast)[f"_{name}"], getattr(slow, name), strict=True)


def test_topology_survives_vertex_numbers_that_overflow_one_key():
    mesh = build_box("Hex1")
    t = mesh.t * 30_000_000
    for actual, expected in zip(
        build_entities(t, mesh.refdom.facets),
        Mesh.build_entities(t, mesh.refdom.facets),
        strict=True,
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_uniform_refinement_keeps_the_problem(kind):
    mesh = add_random_groups(bend_mesh(build_box(kind, 2)), np.random.default_rng(1))
    refinement = refine(mesh)
    check_refinement(mesh, refinement)
    assert (np.bincount(refinement.parents) == 2 ** mesh.dim()).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", SIMPLICES)
def test_repeated_local_refinement_keeps_the_problem(kind, seed):
    rng = np.random.default_rng(seed)
    mesh = add_random_groups(bend_mesh(build_box(kind, 2 if "Tet" in kind else 5)), rng)
    total = Refinement.identity(mesh)
    for _ in range(3):
        marked = rng.choice(total.mesh.nelements, 2)
        step = refine(total.mesh, marked)
        assert (np.bincount(step.parents)[marked] == 2 ** mesh.dim()).all()
        total = total.then(step)
    check_refinement(mesh, total)


@pytest.mark.parametrize("fraction", [0.1, 0.4, 0.7])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_grading_keeps_the_problem(kind, fraction):
    rng = np.random.default_rng(2)
    mesh = build_box(kind, 2 if kind[:3] in ("Tet", "Hex") else 5)
    # Slanted cuts follow curved sides of quadrilaterals, but not warped faces of hexahedra.
    mesh = add_random_groups(mesh if "Hex" in kind else bend_mesh(mesh), rng)
    vertices = rng.choice(mesh.nvertices, 1 + int(fraction * mesh.nvertices), replace=False)
    refinement = grade(mesh, vertices, 2)
    check_refinement(mesh, refinement)
    untouched = ~np.isin(mesh.t, vertices).any(axis=0)
    assert (np.bincount(refinement.parents)[untouched] == 1).all()


@pytest.mark.parametrize("kind", ["Line1", "Tri1", "Quad1", "Tet1", "Hex1"])
def test_grading_halves_the_cells_at_a_vertex_each_level(kind):
    mesh = build_box(kind, 2)
    (centre,) = np.flatnonzero((mesh.p == 0.5).all(axis=0))
    new = grade(mesh, [centre], 30).mesh
    before, after = (
        np.sort(compute_diameters(m)[(m.t == centre).any(axis=0)]) for m in (mesh, new)
    )
    np.testing.assert_allclose(after, before / 2**30, rtol=1e-6)
    added = {"Line1": 1, "Tri1": 2, "Quad1": 2, "Tet1": 3, "Hex1": 3}[kind]
    assert new.nelements == mesh.nelements + 30 * added * len(before)


@pytest.mark.parametrize("kind", ["Tet1", "Hex1"])
def test_grading_towards_an_edge_refines_only_across_it(kind):
    mesh = build_box(kind, 2)
    new = grade(mesh, (mesh.p[:2] == 0).all(axis=0), 6).mesh
    on_axis = (new.p[:2] == 0).all(axis=0)
    assert on_axis.sum() == 3
    assert new.p[:2, new.t[:, on_axis[new.t].any(axis=0)]].max() == 0.5 / 2**6


def test_hexahedra_keep_the_mark_where_three_edges_meet():
    mesh = build_box("Hex1", 2)
    new = grade(mesh, (mesh.p == 0).sum(axis=0) >= 2, 4).mesh
    at_origin = (new.p[:, new.t] == 0).all(axis=0).any(axis=0)
    assert new.p[:, new.t[:, at_origin]].max() == 0.5 / 2**4


@pytest.mark.parametrize("kind", ["Tri1", "Tet1"])
def test_shapes_stay_bounded_under_local_refinement(kind):
    rng = np.random.default_rng(3)
    mesh = build_box(kind, 2)
    mesh = start = replace(mesh, doflocs=mesh.p + rng.uniform(-0.08, 0.08, mesh.p.shape))
    for _ in range(14):
        distance = np.linalg.norm(mesh.p[:, mesh.t].mean(axis=1) - 0.37, axis=0)
        mesh = refine(mesh, np.argsort(distance)[:4]).mesh
    assert compute_diameters(mesh).min() < 2.0**-11
    assert compute_quality(mesh) > compute_quality(start) / 10


def test_tetrahedra_do_not_flatten_under_uniform_refinement():
    mesh = start = skfem.MeshTet1(np.random.default_rng(4).random((3, 4)), np.arange(4)[:, None])
    for _ in range(4):
        mesh = refine(mesh).mesh
    assert compute_quality(mesh) > 0.99 * min(
        compute_quality(start), compute_quality(refine(start).mesh)
    )


@pytest.mark.parametrize("kind", ["Tri1", "Tet1"])
def test_positive_cells_have_positive_children(kind):
    mesh = build_box(kind).oriented()
    for refinement in refine(mesh), refine(mesh, [0, 5]), grade(mesh, [0, 1, 2], 3):
        assert (refinement.mesh.orientation() == 1).all()


def test_cubic_elements_stay_continuous_on_curved_triangles():
    mesh = refine(skfem.MeshTri2.init_circle(1), [0, 3]).mesh
    u = np.random.default_rng(5).random(Basis(mesh, skfem.ElementTriP3()).N)
    sides = [skfem.InteriorFacetBasis(mesh, skfem.ElementTriP3(), side=k) for k in (0, 1)]
    np.testing.assert_allclose(*[side.interpolate(u) for side in sides], atol=1e-9)


@pytest.mark.parametrize("kind", ["Quad1", "Tri2"])
def test_facets_of_tiny_cells_can_be_integrated_over(kind):
    mesh = bend_mesh(build_box(kind))
    meshes = mesh, grade(mesh, [mesh.p.sum(axis=0).argmax()], 25).mesh
    before, after = (FacetBasis(m, m.elem()).dx.sum() for m in meshes)
    assert after == pytest.approx(before)


def test_flat_sides_stay_exactly_flat():
    mesh = skfem.MeshTri2.from_mesh(skfem.MeshTri.init_tensor([0.1, 0.3], [0.1, 0.7]))
    x = grade(refine(mesh).mesh, [0, 3], 5).mesh.doflocs[0]
    np.testing.assert_array_equal(x == 0.3, np.abs(x - 0.3) < 1e-12)


@pytest.mark.parametrize("kind", ["Tri1", "Tet2"])
def test_marking_nothing_changes_nothing(kind):
    mesh = build_box(kind)
    for refinement in refine(mesh, []), grade(mesh, [], 3), grade(mesh, [0], 0):
        np.testing.assert_array_equal(refinement.mesh.t, mesh.t)
        np.testing.assert_allclose(refinement.mesh.doflocs, mesh.doflocs)


def test_refusals_name_the_remedy():
    with pytest.raises(NotImplementedError, match="to_meshtri"):
        refine(build_box("Quad1"), [0])
    with pytest.raises(ValueError, match="cells must be integers below 18"):
        refine(build_box("Tri1"), [18])


@pytest.mark.parametrize("kind", ["Line1", "Tri1", "Quad1", "Hex1"])
def test_a_periodic_mesh_stays_closed(kind):
    cls = getattr(skfem, f"Mesh{kind}DG")
    dim = cls.elem.refdom.dim()
    mesh = cls.init_tensor(*[np.linspace(0, 1, 4)] * dim, periodic=list(range(dim)))
    steps = [refine(mesh), refine_by_pattern(mesh), grade(mesh, [0, mesh.nvertices - 1], 2)]
    for step in steps + ([refine(mesh, [0, 2])] if kind in SIMPLICES else []):
        new = step.mesh
        assert new.nelements > mesh.nelements and not len(new.boundary_facets())
        np.testing.assert_allclose(Basis(new, new.elem()).dx.sum(), 1)
        # The copies of a vertex are whole periods apart.
        x, one = new.doflocs[:, new.dofs.element_dofs], np.empty((dim, new.nvertices))
        one[:, new.t] = x
        np.testing.assert_allclose(np.sin(np.pi * (x - one[:, new.t])), 0, atol=1e-12)


@pytest.mark.parametrize("kind", ["Tri1", "Tri2", "Quad2", "Tet2"])
def test_a_restricted_mesh_keeps_its_shape(kind):
    mesh, cells = bend_mesh(build_box(kind)), np.array([1, 4, 5])
    part, vertices = extract_submesh(mesh, cells)
    np.testing.assert_array_equal(vertices[part.t], mesh.t[:, cells])
    np.testing.assert_allclose(Basis(part, part.elem()).dx, Basis(mesh, mesh.elem()).dx[cells])


def embed_mesh(mesh):
    """Bend a curve or a surface into three dimensions."""
    x = mesh.doflocs
    return replace(mesh, doflocs=np.array([x[0], x[-1] + 0.5 * x[0], 0.1 * x[0] * x[-1]]))


@pytest.mark.parametrize("kind", ["Line1", "Tri1", "Tri2", "Quad1", "Quad2"])
def test_embedded_meshes_keep_their_geometry_and_groups(kind):
    mesh = add_random_groups(embed_mesh(build_box(kind, 5)), np.random.default_rng(6))
    local = [refine(mesh, [0, 3]), grade(mesh, [1], 2)] if kind in SIMPLICES else []
    for refinement in refine(mesh), refine_by_pattern(mesh), *local:
        check_refinement(mesh, refinement)
    part, _ = extract_submesh(mesh, mesh.subdomains["a"])
    # "around" is the outward boundary of subdomain "a".
    np.testing.assert_array_equal(part.boundaries["around"], part.boundary_facets())
    assert not part.boundaries["around"].ori.any()


def test_facets_of_a_distant_surface_can_be_integrated_over():
    near = refine(embed_mesh(build_box("Tri1"))).mesh
    far = refine(embed_mesh(build_box("Tri1")).translated((1e7, 1e7, 1e7))).mesh
    lengths = [FacetBasis(mesh, mesh.elem()).dx.sum() for mesh in (near, far)]
    assert lengths[1] == pytest.approx(lengths[0], rel=1e-6)


@pytest.mark.parametrize("kind", ["Tet1", "Hex2"])
def test_a_submesh_keeps_the_groups_inside_it(kind):
    mesh = build_box(kind, 2).with_paths({"wire": lambda x: (x[0] == 0) & (x[1] == 0)})
    inner = mesh.facets_satisfying(lambda x: x[0] == 0.5, normal=np.array([-1.0, 0, 0]))
    mesh = mesh.with_boundaries({"inner": inner})
    part, _ = extract_submesh(mesh, mesh.elements_satisfying(lambda x: x[2] > 0.5))
    assert EdgeBasis(part, part.elem(), edges="wire").dx.sum() == pytest.approx(0.5)
    flux = Functional(lambda w: w.n[0]).assemble(FacetBasis(part, part.elem(), facets="inner"))
    assert flux == pytest.approx(-0.5)


def test_an_unknown_mesh_attribute_is_refused():
    @dataclass(repr=False)
    class TaggedMesh(skfem.MeshTri1):
        vertex_tags: np.ndarray | None = None

    assert refine(TaggedMesh()).mesh.nelements == 8
    mesh = TaggedMesh(vertex_tags=np.arange(4))
    with pytest.raises(EstimationError, match="vertex_tags"):
        refine(mesh)
    with pytest.raises(EstimationError, match="vertex_tags"):
        extract_submesh(mesh, np.array([0]))
