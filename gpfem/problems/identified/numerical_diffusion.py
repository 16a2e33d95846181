"""Find diffusion in a fitted operator that belongs to the discretisation, not to the equation.

Upwinding adds a multiple of |β| h to the diffusion, and a lumped mass a multiple of c h². Where h
is uniform, the matrix is exactly that of another equation. The evidence is then in the numbers:
the diffusion of an equation is usually a short decimal, and its sum with such a term is not.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ...fem.assembly import assemble_operator, build_cell_matrices
from ...fem.embedding import Embedding
from ...fem.space import Space
from ...linalg.scatter import take_columns
from .errors import UnrecognisedError
from .load_rules import has_uniform_cells
from .operator import Operator

_SAMPLED_CELLS = 500  # in each region
_DEGENERACY_RTOL = 1e-9  # diffusion or advection below this fraction of the other terms is absent
_STREAMLINE_COSINE, _ANISOTROPY_RTOL = 0.999, 1e-6  # extra diffusion that is aligned with the flow
_UNIFORM_RTOL = 1e-6  # cell volumes that differ by less are equal
_DECIMAL_RTOL, _MAX_DIGITS = 1e-9, 3  # the precision of a fit, and the length of a short decimal
_UPWIND_FACTORS = 1 / 4, 1 / 2, 1  # of |β| h, in the usual choices of artificial diffusion
# The fitted diffusion over |β| h that these give where upwinding is needed, at Péclet numbers ≥ 1.
_UPWIND_RANGE = 0.24, 1.01
_AFFINE_RTOL = 1e-3  # of the diffusion; the misfit of a fitted k = ε + δ |β|
_MAX_LUMPED_FRACTION = 0.3  # of the diffusion; a larger change does not have a linear effect


@dataclass(frozen=True, eq=False)
class CoefficientSample:
    """The coefficients of the first component at the centres of some `cells`.

    The last of `diffusion` (n, dim, dim), `velocity` (n, dim) and `reaction` (n,) is at the vertex
    nearest to the origin instead, where a formula is likeliest to give a short decimal.
    """

    space: Space
    cells: np.ndarray
    diffusion: np.ndarray
    velocity: np.ndarray
    reaction: np.ndarray

    @classmethod
    def from_operator(cls, operator: Operator) -> CoefficientSample:
        space, labels = operator.regions.space, operator.regions.labels
        cells = np.arange(len(labels))
        if operator.groups is None:
            cells = np.hstack(
                [c[:: len(c) // _SAMPLED_CELLS + 1] for c in operator.regions.members]
            )
        distances = take_columns(abs(space.points).sum(axis=0), space.cells)
        node, cell = np.divmod([np.argmin(distances)], len(labels))
        X = space.shapes.nodes
        fields = [
            operator.evaluate_coefficients(space.geometry[where], points, labels[where])[:, 0]
            for where, points in ((cells, X.mean(axis=1, keepdims=True)), (cell, X[:, node]))
        ]
        C = np.einsum("tc,tiaib->cab", np.hstack(fields), operator.terms) / space.component_count
        return cls(space, np.append(cells, cell), C[:, 1:, 1:], C[:, 0, 1:].real, C[:, 0, 0])


def check_diffusion(operator: Operator) -> Operator:
    """Refuse an operator that fits, but that is probably not the user's equation."""
    sample = CoefficientSample.from_operator(operator)
    space, K, beta = sample.space, sample.diffusion, sample.velocity
    trace = np.trace(K, axis1=1, axis2=2)
    h = space.volumes[sample.cells] ** (1 / space.mesh.dim())
    phase = np.sign(trace if np.iscomplexobj(K) else np.median(trace)).conj()
    values, vectors = np.linalg.eigh((K.T * phase).T.real)
    scale = abs(sample.reaction) * h**2 + abs(beta).sum(axis=1) * h
    if np.any(values[:-1, 0] <= _DEGENERACY_RTOL * scale[:-1]):
        raise UnrecognisedError("the fitted operator is not elliptic everywhere")
    speeds = np.linalg.norm(beta, axis=1)
    is_advected = speeds * h > _DEGENERACY_RTOL * abs(trace)
    is_aligned = abs(np.sum(vectors[:, :, -1] * beta, axis=1)) > _STREAMLINE_COSINE * speeds
    is_anisotropic = values[:, -1] > (1 + _ANISOTROPY_RTOL) * values[:, 0]
    if np.mean(is_advected & is_aligned & is_anisotropic) > 0.5:
        raise UnrecognisedError("A has extra diffusion along the flow, as SUPG adds")
    if is_advected.any() and _may_be_upwinded(sample, values[:, -1], speeds):
        raise UnrecognisedError(
            f"the diffusion {values[-1, -1]:.6g} in A may include an artificial one, in proportion "
            "to the cell size, which the matrix cannot tell from the equation's"
        )
    return operator


def _may_be_upwinded(sample: CoefficientSample, k: np.ndarray, speeds: np.ndarray) -> bool:
    """Whether an artificial diffusion is at least as plausible as the fitted diffusion `k`."""
    space = sample.space
    # scikit-fem's w.h and mesh.param(); the shortest edge equals w.h on a square grid.
    jacobians = space.volumes / space.quadrature[1].sum()
    sizes = np.array([jacobians.max() ** (1 / space.mesh.dim()), space.mesh.param()])
    scales = {1.0, speeds[-1], speeds.max(), abs(sample.velocity).max()}
    added = np.outer(np.outer(_UPWIND_FACTORS, list(scales)), sizes).ravel()
    if abs(2 * k[-1] - speeds.max() * sizes).min() < _DECIMAL_RTOL * k[-1]:  # max(ε, |β| h / 2)
        return True
    digits = _count_digits(k[-1], k[-1])
    is_short = np.isfinite(digits)
    for part in added[added > 0]:
        is_needed = _DECIMAL_RTOL < 1 - part / k[-1] < 1 / 2  # and so wins a tie
        is_tie = is_short and _count_digits(k[-1] - part, k[-1]) == digits
        if _is_simpler(k[-1] - part, k[-1]) or (is_needed and is_tie):
            return True
    if is_short or space.shapes.degree > 1 or not has_uniform_cells(space):
        return False
    design = np.column_stack([np.ones(len(k)), speeds / speeds.max()])
    follows_speed = abs(design @ np.linalg.lstsq(design, k)[0] - k).max() < _AFFINE_RTOL * k.max()
    ratios = k.max() / (speeds.max() * sizes)
    return follows_speed and ratios[0] > _UPWIND_RANGE[0] and ratios[1] < _UPWIND_RANGE[1]


def _is_simpler(value: float, fitted: float) -> bool:
    """Whether `value` is a shorter decimal than the `fitted` diffusion, and not negative."""
    is_valid = value > -_DECIMAL_RTOL * fitted
    return is_valid and _count_digits(value, fitted) < _count_digits(fitted, fitted)


def _count_digits(value: float, scale: float) -> float:
    """The significant digits of `value`, up to the precision of a fit of size `scale`.

    A power of ten counts as 0, twice or five times one as 0.5, and a long decimal as infinite.
    """
    tolerance = _DECIMAL_RTOL * scale
    if abs(value) <= tolerance:
        return 0
    for count in range(1, _MAX_DIGITS + 1):
        text = f"{abs(value):.{count - 1}e}"
        if abs(float(text) - abs(value)) <= tolerance:
            return {"1e": 0, "2e": 0.5, "5e": 0.5}.get(text[:2], count)
    return np.inf


@dataclass(frozen=True, eq=False)
class LumpedReading:
    """The same matrix with a lumped mass, and a diffusion that is less by c `moments`.

    Attributes
    ----------
    moments
        Of each cell, (dim, dim, cells).
    is_likely
        Whether that diffusion is the shorter decimal.
    fraction
        The largest relative change of the diffusion.
    """

    operator: Operator
    moments: np.ndarray
    is_likely: bool
    fraction: float

    @classmethod
    def find_in_operator(cls, operator: Operator) -> LumpedReading | None:
        """None, if the mesh or the numbers rule a lumped mass out."""
        space, labels = operator.regions.space, operator.regions.labels
        if space.shapes.degree > 1 or not operator.terms[:, 0, 0, 0, 0].any():
            return None
        is_varying = any(series.shape[1] > 1 for series in operator.series)
        dim, volumes = space.mesh.dim(), space.volumes
        means = np.bincount(labels, volumes) / np.bincount(labels)
        is_uniform = abs(volumes / means[labels] - 1).max() < _UNIFORM_RTOL
        if not (is_uniform or (is_varying and dim == 1)) or not space.geometry.affine:
            return None
        sample = CoefficientSample.from_operator(operator)
        edges = np.array([a - b for a, b in combinations(space.geometry.nodes.swapaxes(0, 1), 2)])
        moments = np.einsum("eic,ejc->ijc", edges, edges) / ((dim + 1) * (dim + 2))
        fitted, added = sample.diffusion, (sample.reaction * moments[..., sample.cells]).T
        if _is_isotropic(fitted) and not _is_isotropic(added.mean(axis=0, keepdims=True)):
            return None
        changes = np.linalg.eigvals(np.linalg.solve(fitted[:-1], added[:-1]))
        own, other = abs(fitted[-1, 0, 0]), abs(fitted[-1, 0, 0] - added[-1, 0, 0])
        if changes.real.max() >= 1 or _count_digits(own, own) < _count_digits(other, own):
            return None
        return cls(operator, moments, _is_simpler(other, own), abs(changes).max())

    def check_linear(self) -> None:
        """Refuse a reading whose effect is too large for `assemble_load`."""
        if self.fraction > _MAX_LUMPED_FRACTION:
            raise UnrecognisedError(
                f"A fits both a consistent and a lumped mass, with diffusions that differ by "
                f"{self.fraction:.0%}. Refine the mesh"
            )

    def assemble_load(self, embedding: Embedding, u: np.ndarray) -> np.ndarray:
        """The load on V⁺, (N⁺,), that has the effect of this reading on the solution `u`."""
        space, parents, operator = embedding.space, embedding.refinement.parents, self.operator
        dim, rule = space.mesh.dim(), space.quadrature
        pairs = np.eye(dim + 1)[1:, None, :, None] * np.eye(dim + 1)[1:, None]
        terms = np.einsum(
            "ij,tab->tiajb", np.eye(space.component_count), pairs.reshape(dim**2, dim + 1, -1)
        )

        def evaluate_fields(part: slice) -> np.ndarray:
            labels = operator.regions.labels[parents[part]]
            fields = operator.evaluate_coefficients(space.geometry[part], rule[0], labels)
            reaction = np.tensordot(operator.terms[:, 0, 0, 0, 0], fields, 1)
            return reaction * self.moments[..., parents[part]].reshape(dim**2, 1, -1)

        cells = build_cell_matrices(space.shapes, space.geometry, rule, terms, evaluate_fields)
        return assemble_operator(space, cells) @ (embedding.prolongation @ u)


def _is_isotropic(tensors: np.ndarray) -> bool:
    """Whether all `tensors`, (n, dim, dim), are multiples of the identity."""
    deviations = tensors - tensors[:, :1, :1] * np.eye(tensors.shape[1])
    return bool(abs(deviations).max() <= _ANISOTROPY_RTOL * abs(tensors).max())
