"""Copies of a rank's part of a mesh, on which forms assemble either locally or into PETSc.

scikit-fem keeps a part's `DistributedMesh` in the field ``Mesh._dist``, and has no accessor for
it.
"""

import copy
from functools import partial

import numpy as np
import skfem
from skfem.assembly import Dofs
from skfem.distributed import DistributedMesh

from ..fem.types import Basis
from ..meshes.topology import ensure_topology
from .communicator import Communicator

# The attributes that refer to the mesh's other ranks, directly or through its DOFs.
_DISTRIBUTED_ATTRIBUTES = "_dofs", "boundary_facets", "gpfem_partition"


def get_distribution(mesh: skfem.Mesh) -> DistributedMesh:
    """The relation of a distributed `mesh` to the whole mesh."""
    return mesh._dist


def get_communicator(mesh: skfem.Mesh) -> Communicator:
    """That of a distributed `mesh`."""
    return Communicator.from_parent(mesh._dist.comm.tompi4py())


def copy_mesh(mesh: skfem.Mesh, distribution: DistributedMesh | None = None) -> skfem.Mesh:
    """The same cells as a serial mesh, or else with this `distribution`. Arrays are shared."""
    other = copy.copy(ensure_topology(mesh))
    other._dist = distribution
    for name in _DISTRIBUTED_ATTRIBUTES:
        vars(other).pop(name, None)
    return other


def restrict_boundary(mesh: skfem.Mesh, facets: np.ndarray) -> skfem.Mesh:
    """Make `facets` the boundary of a serial `mesh`, whose other outer facets are cuts."""
    mesh.boundary_facets = partial(np.array, facets, np.int32)
    return mesh


def clear_caches(mesh: skfem.Mesh) -> None:
    """Drop the caches that refer back to `mesh`, and so keep it until a garbage collection."""
    for name in "_dofs", "_cached_mapping":
        vars(mesh).pop(name, None)


def copy_basis(basis: Basis, mesh: skfem.Mesh) -> Basis:
    """The same `basis` on a copy of its mesh."""
    other = copy.copy(basis)
    other.mesh, other.dofs = mesh, Dofs(mesh, basis.elem)
    return other


def build_local_basis(basis: Basis) -> Basis:
    """A distributed `basis` as one whose forms assemble this rank's cells into SciPy matrices."""
    return copy_basis(basis, restrict_boundary(copy_mesh(basis.mesh), basis.mesh.boundary_facets()))
