"""A second-order operator whose coefficients are polynomials on each region of the mesh."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import scipy.sparse as sp
from numpy.polynomial.chebyshev import chebvander

from ...fem.assembly import assemble_operator, build_cell_matrices
from ...fem.space import Space
from ...linalg.matrix_free import CellMatrices, MatrixFreeOperator
from ...meshes.geometry import Geometry
from ...meshes.shapes import Rule


@dataclass(frozen=True, eq=False)
class Regions:
    """A label for each cell, (cells,), and coordinates that map each region into [-1, 1]."""

    space: Space
    labels: np.ndarray

    @cached_property
    def members(self) -> list[np.ndarray]:
        order = np.argsort(self.labels, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.labels))[:-1])

    @cached_property
    def _boxes(self) -> np.ndarray:
        nodes = [self.space.geometry[cells].nodes for cells in self.members]
        return np.array([[x.min(axis=(1, 2)), x.max(axis=(1, 2))] for x in nodes])

    def evaluate_chebyshev(self, label: int, x: np.ndarray, degree: int) -> np.ndarray:
        """The polynomials of each coordinate at `x` (dim, n), as (dim, n, degree + 1)."""
        low, high = self._boxes[label, :, :, None]
        return chebvander((2 * x - low - high) / (high - low), degree)


@dataclass(frozen=True, eq=False)
class Operator:
    """Terms as in `build_cell_matrices`, each with a polynomial coefficient on each region.

    `series[t]` has shape (regions, degree + 1, ..., degree + 1), an axis for each coordinate. If
    each cell is a region, the data may jump only between the cells' `groups`.
    """

    regions: Regions
    terms: np.ndarray
    series: list[np.ndarray]
    groups: np.ndarray | None = None

    @property
    def data_labels(self) -> np.ndarray:
        """The label of each cell's part of the domain, on which the data are smooth."""
        return self.regions.labels if self.groups is None else self.groups

    def evaluate_coefficients(
        self, geometry: Geometry, X: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """The coefficients at `X` in cells with these labels, (t, q or 1, cells)."""
        degree = max(series.shape[1] for series in self.series) - 1
        out = np.array([series.reshape(len(series), -1)[labels, 0] for series in self.series])
        if degree == 0:
            return out[:, None]
        out, x = np.repeat(out[:, None], X.shape[1], axis=1), geometry.map_points(X)
        for label in np.unique(labels):
            mask = labels == label
            axes = self.regions.evaluate_chebyshev(label, x[:, :, mask].reshape(len(x), -1), degree)
            for t, series in enumerate(self.series):
                if series.shape[1] > 1:
                    values = np.tensordot(axes[0], series[label], 1)
                    for axis in axes[1:]:
                        values = np.einsum("ni...,ni->n...", values, axis)
                    out[t][:, mask] = values.reshape(X.shape[1], -1)
        return out

    def assemble_matrix(
        self, space: Space, rule: Rule, labels: np.ndarray, stored: np.ndarray | bool = False
    ) -> MatrixFreeOperator:
        """On a space whose cells lie in the regions `labels`; see `assemble_operator`."""
        return assemble_operator(space, self.build_cell_matrices(space, rule, labels), stored)

    def build_cell_matrices(self, space: Space, rule: Rule, labels: np.ndarray) -> CellMatrices:
        """The same, before assembly."""

        def evaluate_fields(part: slice) -> np.ndarray:
            return self.evaluate_coefficients(space.geometry[part], rule[0], labels[part])

        return build_cell_matrices(space.shapes, space.geometry, rule, self.terms, evaluate_fields)

    def assemble_trial_matrix(
        self, rule: Rule, stored: np.ndarray, lumped: bool
    ) -> MatrixFreeOperator:
        """On its own space, with the reaction's rows summed onto the diagonal if `lumped`."""
        space, labels = self.regions.space, self.regions.labels
        reaction = self.terms[:, 0, 0, 0, 0] != 0
        if not (lumped and reaction.any()):
            cells = self.build_cell_matrices(space, rule, labels)
            return assemble_operator(space, cells, stored, is_reused=False)
        mass = self._select_terms(reaction).assemble_matrix(space, rule, labels)
        diagonal = sp.diags(mass @ np.ones(mass.shape[0]), format="csr")
        if reaction.all():
            return MatrixFreeOperator(diagonal)
        return self._select_terms(~reaction).assemble_matrix(space, rule, labels, stored) + diagonal

    def _select_terms(self, kept: np.ndarray) -> Operator:
        return Operator(self.regions, self.terms[kept], list(compress(self.series, kept)))


def label_groups(groups: dict[str, np.ndarray] | None, count: int) -> np.ndarray:
    """A label for each of `count` cells or facets; equal if they are in the same named `groups`."""
    labels = np.zeros(count, int)
    for members in (groups or {}).values():
        labels[np.asarray(members)] += labels.max() + 1
        labels = np.unique(labels, return_inverse=True)[1]
    return labels
