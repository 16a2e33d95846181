"""A scikit-fem basis that evaluates its shape functions only when a form asks for them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import skfem


class LazyBasis(skfem.CellBasis):
    """A boundary integral, or a selection of DOFs, then costs nothing in the cells.

    Attributes
    ----------
    max_cached_numbers
        The size of the shape functions that are kept between uses. A linear form uses each once.
    """

    max_cached_numbers = np.inf

    def __init__(
        self,
        mesh: skfem.Mesh,
        elem: skfem.Element,
        mapping: skfem.Mapping | None = None,
        elements: object = None,
        **options: object,
    ) -> None:
        skfem.AbstractBasis.__init__(self, mesh, elem, mapping, refdom=mesh.refdom, **options)
        self.tind = None if elements is None else mesh.normalize_elements(elements)
        self.nelems = mesh.nelements if self.tind is None else len(self.tind)

    @cached_property
    def basis(self) -> Sequence:
        size = self.nelems * len(self.W) * self.mesh.gdim()
        return _ShapeFunctions(self, self.max_cached_numbers / max(size, 1))

    @cached_property
    def dx(self) -> np.ndarray:
        return abs(self.mapping.detDF(self.X, tind=self.tind)) * self.W

    @cached_property
    def element_dofs(self) -> np.ndarray:
        """As in scikit-fem, but assignable."""
        return super().element_dofs


class _ShapeFunctions(Sequence):
    """The fields of each shape function. The first `cached_count` that are used are kept."""

    def __init__(self, basis: LazyBasis, cached_count: float) -> None:
        self._element, self._count = basis.elem, basis.Nbfun
        self._points, self._cells = (basis.mapping, basis.X), basis.tind
        self._cached_count = cached_count
        self._cache: dict[int, tuple] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple:  # type: ignore[override]
        index = range(self._count)[index]
        fields = self._cache.get(index)
        if fields is None:
            fields = self._element.gbasis(*self._points, index, tind=self._cells)
        if len(self._cache) < self._cached_count:
            self._cache[index] = fields
        return fields
