"""Continue multipoint constraints to the new nodes of a refined mesh."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.spatial import cKDTree

from ...fem.constraints import Ties
from ...meshes.refine import Refinement
from ..identified import UnrecognisedError
from .boundary import Boundary, get_facet_dofs, has_adjacent_vertices, label_dofs
from .fields import FieldBasis

_DECIMALS = 9  # of a position over the size of the mesh, and of a weight; equal ones agree to these
_POSITION_RTOL = 1e-8  # of the size of the mesh; a closer node is the one that is sought


class _Rule(NamedTuple):
    """u = `constant` + Σ weight · master, for `masters` (name, weight, *position).

    The position is from the slave if `is_relative`, as for periodic conditions and rollers.
    """

    is_relative: bool
    constant: complex
    masters: tuple[tuple, ...]


class TieRules:
    """The `ties` between the DOFs of one `field`, as rules on facets and at vertices.

    `dirichlet_mask` and `is_fixed` are the DOFs and facets of `DirichletConditions`.

    Attributes
    ----------
    tied_facets
        A mask of the facets of the `boundary` with a tied DOF.
    """

    def __init__(
        self,
        field: FieldBasis,
        boundary: Boundary,
        ties: Ties,
        dirichlet_mask: np.ndarray,
        is_fixed: np.ndarray,
    ) -> None:
        self._boundary, self._size = boundary, np.ptp(boundary.mesh.p, axis=1).max()
        dofs, names = get_facet_dofs(field, boundary.facets), label_dofs(field)
        is_slave, is_master = ties.slave_mask & ~dirichlet_mask, ties.weights.getnnz(axis=0) > 0
        self.tied_facets = ((ties.slave_mask | is_master | dirichlet_mask)[dofs]).sum(axis=0) > 1
        self.tied_facets &= (ties.slave_mask | is_master)[dofs].any(axis=0)
        self._facet_rules: list[tuple[int, int, _Rule]] = []
        self._vertex_rules: list[tuple[int, int, _Rule]] = []
        if not is_slave.any():
            return
        if not field.has_nodal_dofs:
            raise UnrecognisedError("its multipoint constraints are on DOFs that are not values")
        points = field.compute_dof_locations(boundary.mesh) / self._size
        rules, counts = _find_rules(ties, is_slave, names, points)
        is_left, is_constrained = is_slave.copy(), ties.slave_mask | dirichlet_mask
        for facet in np.flatnonzero(is_slave[dofs].any(axis=0)):
            for name in np.unique(names[dofs[is_slave[dofs[:, facet]], facet]]):
                own = dofs[names[dofs[:, facet]] == name, facet]
                rule = max((rules[dof] for dof in own[is_slave[own]]), key=counts.__getitem__)
                is_tied = is_constrained[own] | (is_master[own] & (not rule.is_relative))
                if is_tied.all() and not is_fixed[name, facet]:
                    if len(own) > 1 and counts[rule] == 1:
                        raise UnrecognisedError(
                            "its multipoint constraints are not a translation, a straight roller "
                            "or a tie to one node"
                        )
                    self._facet_rules.append((facet, name, rule))
                    is_left[own] = False
        if has_adjacent_vertices(field, is_left):
            raise UnrecognisedError("it ties DOFs that are not on boundary facets or vertices")
        vertex_dofs = field.basis.nodal_dofs
        for row, vertex in np.argwhere(is_slave[vertex_dofs]):
            self._vertex_rules.append((row, vertex, rules[vertex_dofs[row, vertex]]))

    def find_ties(self, field: FieldBasis, refinement: Refinement) -> Ties:
        """The ties between the DOFs of `field`, on a `refinement`.

        Raises
        ------
        numpy.linalg.LinAlgError
            If a node has no partner, as after a local refinement of one side.
        """
        size = field.basis.N
        rules: dict = {}
        facets, parents = self._boundary.find_children(refinement)
        dofs, names = get_facet_dofs(field, facets), label_dofs(field)
        for facet, name, rule in self._facet_rules:
            own = dofs[:, parents == facet]
            rules |= dict.fromkeys(own[names[own] == name], rule)
        for row, vertex, rule in self._vertex_rules:
            rules[field.basis.nodal_dofs[row, vertex]] = rule
        if not rules:
            return Ties(sp.csr_matrix((size, size)), np.zeros(size))
        points = np.nan_to_num(field.compute_dof_locations(refinement.mesh) / self._size, nan=1e9)
        entries = [
            (dof, weight, name, *(position + rule.is_relative * points[:, dof]))
            for dof, rule in rules.items()
            for name, weight, *position in rule.masters
        ]
        slaves, weights, *keys = map(np.array, zip(*entries, strict=True))
        distances, masters = cKDTree(np.vstack([names, points]).T).query(np.transpose(keys))
        if distances.max() > _POSITION_RTOL:
            raise np.linalg.LinAlgError("A tied node has no partner on the refined mesh.")
        constants = np.array([rule.constant for rule in rules.values()])
        offsets = np.zeros(size, constants.dtype)
        offsets[list(rules)] = constants
        kept = slaves != masters  # the master of a tie to one node lies on the tied facets
        return Ties(
            sp.csr_matrix((weights[kept], (slaves[kept], masters[kept])), (size, size)), offsets
        )


def _find_rules(
    ties: Ties, is_slave: np.ndarray, names: np.ndarray, points: np.ndarray
) -> tuple[dict[int, _Rule], Counter[_Rule]]:
    """For each slave, whichever of its two readings more slaves share; and how many share each."""
    readings: dict = {}
    counts = Counter[_Rule]()
    scale = abs(ties.offsets).max() or 1.0
    for dof in np.flatnonzero(is_slave):
        row = slice(*ties.weights.indptr[dof : dof + 2])
        masters, weights = ties.weights.indices[row], ties.weights.data[row].round(_DECIMALS + 3)
        constant = scale * np.round(ties.offsets[dof] / scale, _DECIMALS + 3)
        readings[dof] = []
        for is_relative in True, False:
            positions = (points[:, masters] - is_relative * points[:, [dof]]).round(_DECIMALS)
            terms = zip(names[masters], weights, *positions, strict=True)
            readings[dof].append(_Rule(is_relative, constant, tuple(terms)))
        counts.update(readings[dof])
    return {dof: max(pair, key=counts.__getitem__) for dof, pair in readings.items()}, counts
