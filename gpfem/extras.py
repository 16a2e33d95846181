"""Optional dependencies."""

from importlib.util import find_spec

_MODULES = {"amg": "pyamg", "xdmf": "h5py"}  # by the name of the extra that installs each


def require_extra(extra: str, purpose: str) -> None:
    """Raise an `ImportError` if the module of `extra`, which `purpose` needs, is not installed."""
    module = _MODULES[extra]
    if find_spec(module) is None:
        raise ImportError(
            f"{purpose} needs {module}, from the extra gpfem[{extra}]. In gpfem's clone, run "
            f'pip install ".[{extra}]". If {module} has no wheel for this Python, use Python 3.14.',
            name=module,
        )
