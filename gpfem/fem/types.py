"""Names for scikit-fem's objects, whose own annotations lack most attributes in use."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..meshes.geometry import PointFunction

type Basis = Any  # a skfem.CellBasis; for a mixed problem also a tuple or a product of them
type Form = Any  # a skfem.LinearForm, or a function from a basis to a vector
type MatrixLike = Any  # what skfem.solve takes as A: sparse, dense, COOData or a LinearOperator
type Index = Any  # what skfem.solve takes as I: indices, a mask, or the pair that mpc returns
type GeometrySpec = str | Mapping[str, PointFunction]  # the geometry= of gpfem.solve
type SystemFunction = Callable[..., tuple]  # the user's system(basis)
type Assembler = Callable[[Basis], np.ndarray | sp.spmatrix]  # a linear functional
