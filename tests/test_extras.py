"""A call that needs a missing optional dependency names the extra that installs it."""

import sys

import pytest
from skfem import Basis, MeshTet, MeshTri, condense
from skfem.models import laplace, unit_load

import gpfem
from gpfem.linalg import solvers


def solve_poisson(mesh):
    basis = Basis(mesh, mesh.elem())
    arguments = condense(laplace.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())
    return gpfem.solve(*arguments, basis=basis)


def test_a_large_3d_system_names_the_amg_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyamg", None)
    assert solve_poisson(MeshTet().refined(3)).max() > 0
    monkeypatch.setattr(solvers, "_MAX_DIRECT_UNKNOWNS_3D", 1)
    with pytest.raises(ImportError, match=r"pyamg.*gpfem\[amg\]"):
        solve_poisson(MeshTet().refined(2))


def test_saving_xdmf_names_the_xdmf_extra_and_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "h5py", None)
    posterior = solve_poisson(MeshTri().refined(2)).posterior
    with pytest.raises(ImportError, match=r"h5py.*gpfem\[xdmf\]"):
        posterior.save(tmp_path / "u.xdmf")
    assert not list(tmp_path.iterdir())
