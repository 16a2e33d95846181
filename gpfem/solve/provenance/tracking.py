"""Record each solve, and refuse the posterior of one that depends on an earlier one."""

import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial, wraps
from types import FrameType
from typing import NamedTuple

import numpy as np
import skfem

from ...errors import EstimationError
from ...fem.field import get_member_bases
from ...fem.types import Basis
from ...linalg.memo import compute_digest
from ..solution import LazyPosterior, Solution, replace_posterior
from .evidence import Step, is_linear_time_step
from .tracing import Site, Tracer, get_site, has_source, list_user_frames

_MAX_CALL_STACKS = 64  # the most recent distinct ones are kept
_HISTORY_LENGTH = 3  # solves for each; a third-order multistep method reads as many
_FINGERPRINT_SIZE = 61  # entries of a solution; a prime, so that they do not follow a grid's rows

_REFUSAL = (
    "The data of this solve were built from an earlier result of gpfem.solve, as in a "
    "time loop, Newton's method or a coupled problem. A band for this step alone would miss the "
    "error that it inherits. Move the whole computation into a function simulate(basis, dt) that "
    "returns the solution, and call gpfem.run_simulation(simulate, basis=basis, steps={'dt': dt}); "
    "without a time step, leave out dt and steps=."
)


class _Record(NamedTuple):
    """A finished solve. `mesh` is None without a basis; `step` is None if there is source.

    `constraints` is a digest of the free DOFs.
    """

    mesh: weakref.ref | None
    fingerprint: bytes
    constraints: bytes
    step: Step | None


_records: dict[tuple[Site, ...], deque[_Record]] = {}
_lock = threading.Lock()


def track_provenance[**P, T](solve: Callable[P, T]) -> Callable[P, T]:
    """Decorate `gpfem.solve`."""

    @wraps(solve)
    def solve_and_record(*args: P.args, **kwargs: P.kwargs) -> T:
        result, basis = solve(*args, **kwargs), kwargs.get("basis")
        frames = list_user_frames(inspect.currentframe())
        members = result if isinstance(result, tuple) else (result,)
        if not frames or not (solutions := [u for u in members if isinstance(u, Solution)]):
            return result
        step = None if has_source(frames[0]) else _copy_step(solutions[-1], args)
        free_dofs = args[3] if len(args) > 3 else kwargs.get("I")
        constraints = compute_digest(free_dofs) if isinstance(free_dofs, np.ndarray) else b""
        mesh = None if basis is None else weakref.ref(_get_mesh(basis))
        if mesh is not None:
            records = _list_records()
            # A loop may keep its Dirichlet data in the last solution, which has not changed them.
            others = [
                (sites, r)
                for sites, r in records
                if r.mesh is not None and constraints and r.constraints != constraints
            ]
            is_dependent = _depends_on_records(frames, records, False) or (
                _depends_on_records(frames, others, True) and _has_varying_data(args)
            )
            earlier = [
                r.step
                for _, r in records
                if step and r.step and len(r.step.u) == len(step.u)
                if r.mesh is None or r.mesh() is mesh()
            ]
            for u in solutions:
                if is_dependent:
                    replace_posterior(u, lambda _: LazyPosterior.from_refusal(_REFUSAL))
                elif step and earlier:
                    replace_posterior(
                        u, partial(_guard_posterior, basis, step, earlier[-_HISTORY_LENGTH:])
                    )
        _record_solve(frames, _Record(mesh, _compute_fingerprint(solutions[-1]), constraints, step))
        return result

    return solve_and_record


def _record_solve(frames: list[FrameType], record: _Record) -> None:
    sites = tuple(get_site(frame) for frame in frames)
    with _lock:
        _records[sites] = _records.pop(sites, deque(maxlen=_HISTORY_LENGTH))
        _records[sites].append(record)
        if len(_records) > _MAX_CALL_STACKS:
            del _records[next(iter(_records))]


def _list_records() -> list[tuple[tuple[Site, ...], _Record]]:
    """The earlier solves, the latest last."""
    with _lock:
        return [(sites, record) for sites, records in _records.items() for record in records]


def _has_varying_data(args: tuple) -> bool:
    """Whether the Dirichlet data of ``solve(A, b, x, I)`` are other than one constant."""
    if len(args) < 4 or args[2] is None:
        return False
    is_fixed = np.ones(len(args[2]), bool)
    is_fixed[args[3]] = False
    data = np.asarray(args[2])[is_fixed]
    return bool(np.any(data != data[:1]))


def _depends_on_records(
    frames: list[FrameType], records: list[tuple[tuple[Site, ...], _Record]], has_data: bool
) -> bool:
    sites = {site for stack, _ in records for site in stack}
    fingerprints = {record.fingerprint for _, record in records} - {b""}

    def is_result(array: np.ndarray) -> bool:
        return _compute_fingerprint(array) in fingerprints

    return bool(records) and Tracer(frames, sites, is_result, has_data).trace_system()


def _guard_posterior(
    basis: Basis, step: Step, earlier: list[Step], lazy: LazyPosterior
) -> LazyPosterior:
    def build_posterior() -> object:
        if is_linear_time_step(basis, step, earlier):
            raise EstimationError(_REFUSAL)
        return lazy.get_posterior()

    return LazyPosterior(build_posterior)


def _copy_step(u: np.ndarray, args: tuple) -> Step | None:
    """The solution and load of ``solve(A, b)`` or ``solve(A, b, x, I)``; None for other calls."""
    b, free_dofs = (args[1] if len(args) > 1 else None), (args[3] if len(args) > 3 else ...)
    if not isinstance(b, np.ndarray) or (u.ndim, b.ndim) != (1, 1) or isinstance(free_dofs, tuple):
        return None
    load = np.full(len(u), np.nan, np.result_type(b, float))
    if load[free_dofs].shape != b.shape:
        return None
    load[free_dofs] = b
    return Step(u.copy(), load)


def _compute_fingerprint(array: np.ndarray) -> bytes:
    """Some entries; none for a constant, which any array may equal."""
    if array.size < 2:
        return b""
    sample = array.flat[np.linspace(0, array.size - 1, _FINGERPRINT_SIZE).astype(int)]
    return b"" if (sample == sample[0]).all() else sample.tobytes()


def _get_mesh(basis: Basis) -> skfem.Mesh:
    return get_member_bases(basis)[0].mesh
