"""Which DOFs of one field are constrained on a refined mesh, and to which values."""

import numpy as np
from scipy.linalg import lstsq

from ...meshes.refine import Refinement
from ..identified import UnrecognisedError
from .boundary import Boundary, get_facet_dofs, has_adjacent_vertices, label_dofs
from .fields import FieldBasis
from .polynomials import Polynomials

_DEGREES = 0, 1, 2, 3, 4, 6, 8, 11, 14  # of the data on a flat piece of the boundary
_SPARE_NODES = 2  # beyond the coefficients, to check a fit
_EXACT_RTOL = 1e-10  # of the data; a smaller misfit is a rounding error
_NEGLIGIBLE_MISFIT = 0.05  # over the cube of the nodes along a piece: far below the mesh error


class DirichletConditions:
    """Each DOF name is constrained on whole facets; other DOFs only at isolated vertices.

    Parameters
    ----------
    mask, x
        The constrained DOFs of the `field` and their values, (n,) each.

    Attributes
    ----------
    is_fixed
        For each DOF name and each facet of the `boundary`, whether it is constrained there.
    """

    def __init__(
        self, field: FieldBasis, boundary: Boundary, mask: np.ndarray, x: np.ndarray
    ) -> None:
        dofs, names = get_facet_dofs(field, boundary.facets), label_dofs(field)
        is_named = names[dofs] == np.arange(names.max() + 1)[:, None, None]
        self.is_fixed = is_named.any(axis=1) & (mask[dofs] | ~is_named).all(axis=1)
        is_pinned = mask.copy()
        is_pinned[dofs[(is_named & self.is_fixed[:, None]).any(axis=0)]] = False
        if has_adjacent_vertices(field, is_pinned):
            raise UnrecognisedError(
                "it constrains DOFs that are not on boundary facets or vertices"
            )
        vertex_dofs = field.basis.nodal_dofs
        self._boundary, self._vertex_mask, self._vertex_x = (
            boundary,
            mask[vertex_dofs],
            x[vertex_dofs],
        )
        self._data: list[tuple[int, np.ndarray, Polynomials, np.ndarray]] = []
        if boundary.mesh.dim() == 1 or not x[mask & ~is_pinned].any():
            return
        points = field.compute_dof_locations(boundary.mesh)
        if not field.has_nodal_dofs or not np.isfinite(points[:, dofs]).all():
            raise UnrecognisedError("it has nonzero Dirichlet data for DOFs that are not values")
        for name, is_fixed in enumerate(self.is_fixed):
            pieces, is_flat = boundary.find_pieces(is_fixed)
            members = [np.unique(dofs[is_named[name] & (pieces == p)]) for p in range(len(is_flat))]
            is_rim = np.bincount(np.hstack(members), minlength=len(x)) > 1
            for piece in np.unique(pieces[is_fixed]):
                own = members[piece]
                fit = _fit_data(points[:, own], x[own], is_rim[own], is_flat[piece], abs(x).max())
                self._data.append((name, pieces == piece, *fit))

    def find_constraints(
        self, field: FieldBasis, refinement: Refinement
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mask and the values of the constrained DOFs of `field`, on a `refinement`."""
        facets, parents = self._boundary.find_children(refinement)
        dofs, names = get_facet_dofs(field, facets), label_dofs(field)
        mask, x = np.zeros(len(names), bool), np.zeros(len(names), self._vertex_x.dtype)
        mask[dofs[self.is_fixed[names[dofs], parents]]] = True
        if self._data:
            points = field.compute_dof_locations(refinement.mesh)
            for name, is_member, polynomials, coefficients in self._data:
                own = dofs[(names[dofs] == name) & is_member[parents]]
                x[own] = polynomials.evaluate_series(coefficients, points[:, own])
        if self._vertex_mask.size:  # vertices keep their numbers
            kept = field.basis.nodal_dofs[:, : self._vertex_mask.shape[1]][self._vertex_mask]
            mask[kept], x[kept] = True, self._vertex_x[self._vertex_mask]
        return mask, x


def _fit_data(
    points: np.ndarray, values: np.ndarray, is_rim: np.ndarray, is_flat: bool, scale: float
) -> tuple[Polynomials, np.ndarray]:
    """A polynomial through the `values` on one piece, whose rim may hold its neighbours' data.

    On a curved piece, only a constant says how the data continue to the exact boundary.
    """
    best = None
    tolerance = _NEGLIGIBLE_MISFIT * len(values) ** (-3 / (len(points) - 1))
    for degree in _DEGREES if is_flat else _DEGREES[:1]:
        polynomials = Polynomials.from_points(points, degree)
        design = polynomials.evaluate_basis(points)
        for used in np.ones(len(values), bool), ~is_rim:
            if used.sum() < len(polynomials) + _SPARE_NODES and not (degree == 0 and used.all()):
                continue
            coefficients, _, rank, _ = lstsq(design[used], values[used], cond=_EXACT_RTOL)
            misfit = abs(design[used] @ coefficients - values[used]).max() / scale
            if rank == len(polynomials) and misfit < _EXACT_RTOL:
                return polynomials, coefficients
            if rank == len(polynomials) and misfit < tolerance and used.all():
                best, tolerance = (polynomials, coefficients), misfit
    if best is None:
        raise UnrecognisedError(
            "its Dirichlet data are not smooth on each flat, named piece of the boundary and "
            "constant on each curved one, or the mesh has too few nodes to show it"
        )
    return best
