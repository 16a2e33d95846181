"""Elastic parts with a known peak stress and a known reaction.

Kirsch's and Lamé's values are exact, and LE1's and LE10's are NAFEMS's, to three digits. Those of
the fillet and the lug are from NGSolve 6.2, at degree 6 on exactly curved meshes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np
import skfem
from skfem.helpers import dot, eye, sym_grad, trace
from skfem.models.elasticity import lame_parameters, linear_elasticity

from ..fem.types import PointFunction
from ..posterior import Posterior
from ..quantities.peaks import Peak
from . import curved_domains as domains
from .curved import PLANE_STRESS, compute_radii, evaluate_kirsch

_ATOL = 1e-9  # of a coordinate on a flat side
_STEEL = lame_parameters(210e3, 0.3)  # in MPa
LUG_LOAD = 1000.0


@dataclass(frozen=True, eq=False)
class StressCase:
    """A part whose `quantity` of the stress has the `peak` value on the boundary named "notch".

    Attributes
    ----------
    boundaries
        By name, a test of a facet's vertices (dim, n). A support is named "x", "y" or "z" after the
        component that it fixes, or "clamp"; `traction` acts on "load".
    peak, peak_atol
        The reference value, and its own uncertainty. A negative one is a minimum.
    reaction
        A support, a component, and the force there.
    """

    name: str
    add_shape: Callable[[ModuleType], None]
    dim: int
    sizes: tuple[float, ...]
    boundaries: Mapping[str, PointFunction]
    lame: tuple[float, float]
    traction: Callable[[np.ndarray, np.ndarray], np.ndarray] | None
    quantity: Callable[[np.ndarray], np.ndarray]
    peak: float
    peak_atol: float
    reaction: tuple[str, int, float]
    displacement: PointFunction | None = field(default=None, kw_only=True)

    def create_basis(self, size: float, order: int = 1, degree: int = 2) -> skfem.CellBasis:
        mesh = domains.generate_mesh(self.add_shape, size, self.dim, order)
        facets = mesh.boundary_facets()
        vertices = mesh.p[:, mesh.facets[:, facets]]
        groups = {
            name: facets[test(vertices).all(axis=0)] for name, test in self.boundaries.items()
        }
        element = getattr(skfem, f"Element{'Tri' if self.dim == 2 else 'Tet'}P{degree}")
        return skfem.Basis(mesh.with_boundaries(groups), skfem.ElementVector(element()))

    def assemble_system(self, basis: skfem.CellBasis) -> tuple:
        A, b, x = linear_elasticity(*self.lame).assemble(basis), basis.zeros(), basis.zeros()
        if traction := self.traction:
            form = skfem.LinearForm(lambda v, w: dot(traction(w.x, w.n), v))
            b = form.assemble(basis.boundary("load"))
        supports = {name: f"u^{k + 1}" for k, name in enumerate("xyz")} | {"clamp": None}
        D = [basis.get_dofs(n).all(dofs) for n, dofs in supports.items() if n in self.boundaries]
        if "rim" in self.boundaries:  # LE10's outer face, whose middle line alone is fixed in z
            rim = basis.get_dofs("rim")
            vertical = rim.all("u^3")
            D += [rim.all(["u^1", "u^2"]), vertical[abs(basis.doflocs[2, vertical]) < _ATOL]]
        if self.displacement:
            for k in range(self.dim):
                dofs = basis.get_dofs("clamp").all(f"u^{k + 1}")
                x[dofs] = self.displacement(basis.doflocs[:, dofs])[k]
        return skfem.condense(A, b, x=x, D=np.concatenate(D))

    def evaluate_quantity(self, u: skfem.DiscreteField, w: object) -> np.ndarray:
        strain = sym_grad(u)
        return self.quantity(
            2 * self.lame[1] * strain + self.lame[0] * eye(trace(strain), self.dim)
        )

    def find_peak(self, posterior: Posterior) -> Peak:
        stress = posterior.derived(self.evaluate_quantity)
        return (stress.find_maximum if self.peak > 0 else stress.find_minimum)(on="notch")


def compute_von_mises(stress: np.ndarray) -> np.ndarray:
    """Of a 3D stress, or of a plane one."""
    return np.sqrt(1.5 * np.sum(stress**2, axis=(0, 1)) - trace(stress) ** 2 / 2)


def compute_principal_stress(stress: np.ndarray) -> np.ndarray:
    """The larger one in the plane."""
    return trace(stress) / 2 + np.hypot((stress[0, 0] - stress[1, 1]) / 2, stress[0, 1])


def add_shoulder(occ: ModuleType) -> None:
    """Half of a bar that narrows from 1.5 to 1 at x = 0, with a fillet of radius 0.3."""
    parts = [(2, occ.addRectangle(-2, 0, 0, 2, 1.5)), (2, occ.addRectangle(0, 0, 0, 3, 1))]
    fillet = occ.cut(
        [(2, occ.addRectangle(0, 1, 0, 0.3, 0.3))], [(2, occ.addDisk(0.3, 1.3, 0, 0.3, 0.3))]
    )
    occ.fuse(parts, fillet[0])


def add_lug(occ: ModuleType) -> None:
    """Half of a plate 0.8 thick, with an end of radius 1 around a hole of radius 0.5."""
    body = occ.fuse(
        [(3, occ.addBox(-1.5, -1, 0, 1.5, 2, 0.4))], [(3, occ.addCylinder(0, 0, 0, 0, 0, 0.4, 1))]
    )
    occ.cut(body[0], [(3, occ.addCylinder(0, 0, 0, 0, 0, 0.4, 0.5))])


def add_thick_plate(occ: ModuleType) -> None:
    """NAFEMS LE10: LE1's membrane, 0.6 thick, in two layers so that its middle line has nodes."""
    domains.add_elliptic_membrane(occ)
    face = occ.getEntities(2)
    occ.extrude(face, 0, 0, 0.3)
    occ.extrude(face, 0, 0, -0.3)


def _on_plane(axis: int, value: float = 0.0) -> PointFunction:
    return lambda x: abs(x[axis] - value) < _ATOL


def _on_ellipse(a: float, b: float, centre: tuple[float, float] = (0, 0)) -> PointFunction:
    return lambda x: abs(np.hypot((x[0] - centre[0]) / a, (x[1] - centre[1]) / b) - 1) < 1e-6


def _apply_bearing_pressure(x: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """A pressure that goes as cos² on the half x > 0 of the lug's hole, and sums to `LUG_LOAD`."""
    return -LUG_LOAD / (0.5 * 0.4 * 4 / 3) * (x[0].clip(0) / compute_radii(x)) ** 2 * normal


_ROLLERS = {"x": _on_plane(0), "y": _on_plane(1)}
STRESS_CASES = [
    StressCase(
        "Kirsch's plate",
        domains.add_plate_with_hole,
        2,
        (0.25, 0.12, 0.06),
        {**_ROLLERS, "notch": _on_ellipse(0.5, 0.5), "clamp": lambda x: x.max(axis=0) > 2 - _ATOL},
        (1.5, 1.0),
        None,
        compute_principal_stress,
        3.0,
        0.0,
        ("x", 0, -(2 - 0.5**2 / 4 - 0.5**4 / 16)),  # the integral of σ_xx over the ligament
        displacement=evaluate_kirsch,
    ),
    StressCase(
        "Lamé's cylinder",
        domains.add_quarter_ring,
        2,
        (0.3, 0.15, 0.07),
        {**_ROLLERS, "notch": _on_ellipse(1, 1), "load": _on_ellipse(1, 1)},
        _STEEL,
        lambda x, n: -n,
        compute_principal_stress,
        5 / 3,
        0.0,
        ("y", 1, -1.0),
    ),
    StressCase(
        "NAFEMS LE1",
        domains.add_elliptic_membrane,
        2,
        (0.3, 0.15, 0.07),
        {**_ROLLERS, "notch": _on_ellipse(2, 1), "load": _on_ellipse(3.25, 2.75)},
        PLANE_STRESS,
        lambda x, n: 10 * n,
        lambda s: s[1, 1],
        92.7,
        0.05,
        ("y", 1, -32.5),
    ),
    StressCase(
        "Shoulder fillet",
        add_shoulder,
        2,
        (0.15, 0.08, 0.04),
        {
            "x": _on_plane(0, -2),
            "y": _on_plane(1),
            "load": _on_plane(0, 3),
            "notch": _on_ellipse(0.3, 0.3, (0.3, 1.3)),
        },
        PLANE_STRESS,
        lambda x, n: n,
        compute_von_mises,
        2.027275,
        1e-6,
        ("x", 0, -1.0),
    ),
    StressCase(
        "NAFEMS LE10",
        add_thick_plate,
        3,
        (0.6, 0.3, 0.24),
        {
            **_ROLLERS,
            "notch": _on_ellipse(2, 1),
            "rim": _on_ellipse(3.25, 2.75),
            "load": _on_plane(2, 0.3),
        },
        _STEEL,
        lambda x, n: -n,
        lambda s: s[1, 1],
        -5.38,
        0.005,
        ("rim", 2, np.pi / 4 * (3.25 * 2.75 - 2)),
    ),
    StressCase(
        "Lug",
        add_lug,
        3,
        (0.35, 0.27, 0.2),
        {
            "clamp": _on_plane(0, -1.5),
            "z": _on_plane(2),
            "notch": _on_ellipse(0.5, 0.5),
            "load": _on_ellipse(0.5, 0.5),
        },
        _STEEL,
        _apply_bearing_pressure,
        compute_von_mises,
        8597.6,
        1.0,
        ("clamp", 0, -LUG_LOAD),
    ),
]
