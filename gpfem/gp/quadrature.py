"""Functionals that integrate: over boxes, and through scikit-fem's forms."""

import math
from functools import reduce
from itertools import combinations_with_replacement

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from skfem import AbstractBasis, BilinearForm, DiscreteField, LinearForm
from skfem.assembly.form.form import FormExtraParams

from .functionals import Functionals, at
from .functions import Function, evaluate_function, evaluate_scalar
from .operators import Derivative

_TOTAL_NODES = 1000  # by default; the covariance of two integrals takes their square
_MIN_CELL_NODES = 4  # per cell and axis; exact to degree 7


def integral(
    *edges: ArrayLike, test: Function = 1.0, per_cell: bool = False, nodes: int | None = None
) -> Functionals:
    """Integrals ∫ ψ u over a box, by Gauss-Legendre quadrature on a grid of cells.

    Parameters
    ----------
    *edges
        For each axis, the increasing edges of the cells. A single number fixes that coordinate,
        which gives an integral over a face.
    test
        The weight ψ, or a family of `m` test functions, which gives `m` functionals.
    per_cell
        Give a functional for each cell, as the subdomain method does; the last axis runs fastest.
    nodes
        Quadrature nodes per cell and axis. The default makes about 1,000 in all.
    """
    from scipy.special import roots_legendre

    axes = [np.atleast_1d(np.asarray(axis, dtype=float)) for axis in edges]
    dim = sum(len(e) > 1 for e in axes)
    if not dim or not all(e.ndim == 1 and e.size and (np.diff(e) > 0).all() for e in axes):
        raise ValueError(f"Give increasing edges per axis, as in integral([0, 1]), not {edges}.")
    points, weights = [], []
    for e in axes:
        if len(e) == 1:
            points.append(e)
            weights.append(sp.csr_array([[1.0]]))
            continue
        t, w = roots_legendre(
            nodes or max(_MIN_CELL_NODES, math.ceil(_TOTAL_NODES ** (1 / dim) / (len(e) - 1)))
        )
        half = np.diff(e) / 2
        points.append((e[:-1, None] + half[:, None] * (t + 1)).ravel())
        weights.append(sp.kron(sp.diags_array(half), w[None]))
    x = np.reshape(np.meshgrid(*points, indexing="ij"), (len(axes), -1))
    cells = sp.csr_array(reduce(sp.kron, weights))
    if per_cell:
        return at(x, weights=cells * evaluate_scalar(test, x))
    return at(x, weights=evaluate_function(test, x) * cells.sum(axis=0))


def weak(form: BilinearForm | LinearForm, basis: AbstractBasis) -> Functionals:
    """Weak observations with no trial space (Example 5), by the quadrature of a scikit-fem basis.

    A ``BilinearForm`` gives u ↦ form(u, ψᵢ) for each function ψᵢ of `basis`; a ``LinearForm``
    gives the one functional u ↦ form(u). The form may use the value, gradient and Hessian of the
    scalar u.
    """
    w = FormExtraParams(basis.default_parameters())
    dim, shape = len(w.x), basis.dx.shape
    x, linear = np.reshape(w.x, (dim, -1)), isinstance(form, LinearForm)
    tests = [()] if linear else basis.basis
    rows = np.repeat(np.zeros(shape[0], int) if linear else basis.element_dofs, shape[1])
    columns = np.tile(np.arange(x.shape[1]), len(tests))
    total = Functionals(1 if linear else basis.N, ())
    for order in range(3):
        for axes in combinations_with_replacement(range(dim), order):
            # The form is linear, so a u with this derivative alone reads off its coefficient.
            jet = [np.zeros((dim,) * i + shape) for i in range(3)]
            jet[order][axes] = jet[order][axes[::-1]] = 1.0
            u = DiscreteField(jet[0], grad=jet[1], hess=jet[2])
            data = [evaluate_scalar((form.form(u, *v, w) * basis.dx).ravel(), x) for v in tests]
            if np.any(data):
                weights = sp.coo_array((np.ravel(data), (rows, columns)), (len(total), x.shape[1]))
                total += at(x, weights=weights) @ Derivative(*axes)
    return total
