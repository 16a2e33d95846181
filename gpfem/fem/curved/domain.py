"""The exact domain of a mesh, as ``geometry=`` specifies it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import skfem

from ...errors import EstimationError
from ...meshes.curved.boundary import ExactBoundary, reconstruct_boundary
from ...meshes.curved.mesh import curve_mesh
from ...meshes.geometry import Geometry
from ...meshes.mapping import attach_mapping
from ...meshes.refine import Refinement
from ...meshes.shapes import get_lagrange_shapes
from ...meshes.topology import ensure_topology
from ..embedding import Embedding
from ..field import build_broken_space, get_member_bases
from ..types import Basis, GeometrySpec
from .displacement import compute_displacement

logger = logging.getLogger(__name__)


def check_geometry(geometry: object, basis: Basis | None) -> None:
    """Refuse a value of ``geometry=`` that is malformed, or names no boundary of the mesh."""
    if isinstance(geometry, CurvedDomain):
        return
    if not isinstance(geometry, Mapping):
        if not (isinstance(geometry, str) and geometry in ("auto", "mesh")):
            raise ValueError(
                "geometry= takes 'auto', 'mesh', or a dict from boundary names to functions that "
                f"project points onto them, not {geometry!r}."
            )
        return
    for name, function in geometry.items():
        if not callable(function):
            raise TypeError(
                f"geometry[{name!r}] must be a function that maps points (dim, n) onto that "
                f"boundary, not {function!r}."
            )
    if basis is not None:
        _check_names(geometry, get_member_bases(basis)[0].mesh)


def _check_names(geometry: Mapping, mesh: skfem.Mesh) -> None:
    boundaries = mesh.boundaries or {}
    for name in geometry:
        if not len(boundaries.get(name, ())):
            raise EstimationError(
                f"geometry= names {name!r}, but the mesh has no such boundary, or it is empty; it "
                f"has {list(boundaries)}. Name one with mesh.with_boundaries, and an interface "
                "with boundaries_only=False."
            )


def reconstruct_domain(
    mesh: skfem.Mesh,
    geometry: GeometrySpec | CurvedDomain = "auto",
    regions: np.ndarray | None = None,
) -> CurvedDomain | None:
    """The exact domain of `mesh`; None if that is the mesh itself.

    `regions` (cells,) labels materials that the mesh has no subdomains for.
    """
    check_geometry(geometry, None)
    if isinstance(geometry, CurvedDomain):
        if not np.array_equal(geometry.mesh.t, mesh.t):
            raise ValueError("geometry= is the domain of another mesh. Use its own, domain.mesh.")
        return geometry
    if geometry == "mesh":
        return None
    projections = {} if isinstance(geometry, str) else geometry
    _check_names(projections, mesh)
    if (boundary := reconstruct_boundary(mesh, projections, regions)) is None:
        return None
    logger.info("Geometry: %d curves and surfaces reconstructed", len(boundary.models))
    domain = CurvedDomain(boundary, Refinement.identity(ensure_topology(mesh)))
    return domain if domain.get_displacement().nodes.any() else None


@dataclass(frozen=True, eq=False)
class CurvedDomain:
    """The exact `boundary` of an original mesh, and the current mesh as a refinement of that one.

    Where a method takes a `degree`, it is that of the displacement: by default twice the mesh's,
    since odd degrees gain little on an arc. `use_alternative` selects a lower-order reconstruction,
    whose difference from the best one measures how well the vertices determine the curve.
    """

    boundary: ExactBoundary
    origin: Refinement
    _displacements: dict[tuple[int, bool], Geometry] = field(default_factory=dict, repr=False)

    @property
    def mesh(self) -> skfem.Mesh:
        return self.origin.mesh

    @property
    def is_exact(self) -> bool:
        """Whether the boundary is given or recognised to rounding, so it has no alternative."""
        return self.boundary.is_exact

    @cached_property
    def relative_uncertainty(self) -> float:
        """The distance between the two reconstructions, over that of the mesh from the best one."""
        if self.is_exact:
            return 0.0
        best, other = (self.get_displacement(None, flag).nodes for flag in (False, True))
        return float(np.linalg.norm(other - best) / (np.linalg.norm(best) or np.inf))

    @cached_property
    def is_at_interface(self) -> np.ndarray:
        """A mask of the cells next to a curved interface of the original mesh."""
        return np.isin(self.origin.parents, self.boundary.interface_cells)

    @cached_property
    def mesh_degree(self) -> int:
        return 1 if len(self.mesh.elem.doflocs) == self.mesh.refdom.nnodes else 2

    def get_displacement(
        self, degree: int | None = None, use_alternative: bool = False
    ) -> Geometry:
        """The map from each reference cell to the vector from the mesh to the exact domain."""
        key = degree or 2 * self.mesh_degree, use_alternative
        if key not in self._displacements:
            self._displacements[key] = compute_displacement(self.origin, self.boundary, *key)
        return self._displacements[key]

    def build_curved_mesh(
        self,
        refinement: Refinement | None = None,
        degree: int | None = None,
        use_alternative: bool = False,
    ) -> skfem.Mesh:
        """The mesh, or a `refinement` of it, with the same topology and cells that are curved."""
        refinement = refinement or Refinement.identity(self.mesh)
        displacement = self.get_displacement(degree, use_alternative)
        shapes, linear = displacement.shapes, get_lagrange_shapes(self.mesh.refdom, 1)
        embedding = Embedding(build_broken_space(self.mesh, linear), refinement)
        local = displacement.nodes[..., refinement.parents]
        nodes = embedding.transfer_to_children(shapes, local, slice(None))
        nodes = nodes + Geometry.from_mesh(refinement.mesh).map_points(shapes.nodes)
        return curve_mesh(refinement.mesh, Geometry(shapes, nodes))

    def snap_refinement(self, refinement: Refinement) -> CurvedDomain:
        """The same domain for a `refinement` of the mesh, with nodes moved onto the boundary."""
        origin, mesh = self.origin.then(refinement), refinement.mesh
        displacement = compute_displacement(origin, self.boundary, self.mesh_degree)
        offsets = np.zeros_like(mesh.doflocs)
        offsets[:, mesh.dofs.element_dofs] = displacement.map_points(mesh.elem.doflocs.T)
        snapped = replace(mesh, doflocs=mesh.doflocs + offsets, sort_t=False, validate=False)
        snapped.sort_t, snapped.validate = mesh.sort_t, mesh.validate
        snapped = attach_mapping(ensure_topology(snapped))
        return CurvedDomain(self.boundary, replace(origin, mesh=snapped))
