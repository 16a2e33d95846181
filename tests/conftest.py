"""Fixtures shared by all tests."""

import pytest

from gpfem.linalg.cache import solver_cache


@pytest.fixture(autouse=True)
def clear_solver_cache():
    """Otherwise a test could reuse an earlier test's solver, and bypass its own patches."""
    solver_cache.__init__()
