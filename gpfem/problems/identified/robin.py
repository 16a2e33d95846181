"""Fit a Robin term ∫ h u v to what the cells leave unexplained in the matrix."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

from ...fem.embedding import Embedding
from ...fem.facets import Facets
from .boundary import SmoothPieces
from .errors import UnrecognisedError

_MIN_SIZE = 1e-10  # of a matrix row; a smaller boundary term is a rounding error
_CONSTANT_RTOL, _SMOOTH_RTOL = 1e-6, 0.02  # the misfit allowed for a constant and a smooth h
_JUMP_RTOL = 1e-3  # of the largest h; a smaller difference between facets is no jump
_RIDGE = 1e-13  # relative; keeps the normal equations regular


class Robin:
    """h on the `facets`: constant on each if that is exact, else smooth on each piece.

    Parameters
    ----------
    facets, labels
        As for `SmoothPieces`.
    boundary_misfit
        What h must explain, between the nodes.
    scale
        As `compute_entry_scale`, and zero at constrained nodes.
    tolerance
        The misfit that counts as none.

    Attributes
    ----------
    pieces
        On which h has no jumps.
    matrix
        ∫ h u v between the nodes.
    """

    def __init__(
        self,
        facets: Facets,
        labels: np.ndarray,
        boundary_misfit: sp.csr_matrix,
        scale: np.ndarray,
        tolerance: float,
    ) -> None:
        self._facets, self._scale = facets, sp.diags(scale)
        self._boundary_misfit = self._scale @ boundary_misfit @ self._scale
        self._smooth, self._h = False, np.zeros(len(facets.cells))
        self.matrix = sp.csr_matrix(boundary_misfit.shape)
        size = abs(self._boundary_misfit).max()
        if size > _MIN_SIZE:
            n = len(facets.owners)
            misfit = self._fit_coefficient(
                sp.csr_matrix((np.ones(n), facets.owners, np.arange(n + 1)))
            )
            if misfit.max() > tolerance + _CONSTANT_RTOL * size:
                self._smooth, self.pieces = True, SmoothPieces(facets, labels)
                misfit = self._fit_coefficient(
                    self.pieces.build_evaluation_matrix(facets.owners, facets.points[1])
                )
            if misfit.max() > tolerance + _SMOOTH_RTOL * size:
                raise UnrecognisedError("A has boundary terms that are not of Robin's kind")
        if not self._smooth:
            noise = abs(self._h).max() * (_JUMP_RTOL + 2 * tolerance / max(size, tolerance))
            self.pieces = SmoothPieces(facets, labels, self._h, noise)

    def assemble_on_embedding(self, embedding: Embedding) -> sp.csr_matrix:
        """∫ h u v on V⁺."""
        facets, owners = self._facets.find_subfacets(embedding)
        owners, X = owners[facets.owners], embedding.map_to_trial(*facets.points)[1]
        smooth = self._smooth
        return facets.assemble_mass(
            self.pieces.build_evaluation_matrix(owners, X) @ self._h if smooth else self._h[owners]
        )

    def _fit_coefficient(self, candidates: sp.csr_matrix) -> sp.csr_matrix:
        """Least squares among functions given at the facets' points, (points, k); the misfit."""
        values = self._facets.values @ self._scale
        weighted = sp.diags(self._facets.weights) @ candidates
        # The normal equations need no design matrix, since ⟨φφᵀ, ψψᵀ⟩ = (φ·ψ)².
        normal = weighted.T @ (values @ values.T).power(2) @ weighted
        b = weighted.T @ np.ravel((values @ self._boundary_misfit).multiply(values).sum(axis=1))
        ridge = sp.diags(_RIDGE * normal.diagonal() + (normal.diagonal() == 0))
        self._h = np.atleast_1d(spsolve((normal + ridge).tocsc().astype(b.dtype), b))
        self.matrix = self._facets.assemble_mass(candidates @ self._h)
        return abs(self._boundary_misfit - self._scale @ self.matrix @ self._scale)
