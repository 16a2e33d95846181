"""Heavy and optional libraries are imported lazily."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_importing_loads_no_heavy_library():
    code = (
        "import sys, skfem; before = set(sys.modules); import gpfem; "
        "print(*set(sys.modules) - before)"
    )
    added = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    assert "gpfem.solve" in added
    assert not added & {"pyvista", "matplotlib", "meshio", "pyamg", "scipy.stats", "scipy.optimize"}
    assert not added & {"h5py", "sympy", "gpfem.testing"}
