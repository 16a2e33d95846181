"""Collective operations that raise one rank's exception on all ranks."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cloudpickle
import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

logger = logging.getLogger(__name__)

# Seconds that a rank whose call of a user's function raised waits for the other ranks' calls to
# return. They never do if they are blocked in a collective operation of that function.
_DEFAULT_TIMEOUT = 60.0
_POLL_INTERVAL = 0.001  # seconds
_ATTRIBUTE_KEY = MPI.Comm.Create_keyval(delete_fn=lambda _, __, value: value.mpi.Free())


class Communicator:
    """A duplicate of the mesh's communicator.

    Every collective operation starts with `check_errors`. A rank that has left a `share_errors`
    block by an exception answers that call with the exception, so no rank waits for it.
    """

    def __init__(self, parent: MPI.Intracomm) -> None:
        self._parent, self.mpi = parent, parent.Dup()
        self.rank, self.size = self.mpi.rank, self.mpi.size
        self._depth = 0  # of nested `share_errors` blocks

    @classmethod
    def from_parent(cls, parent: MPI.Intracomm) -> Communicator:
        """The one instance for `parent`."""
        if parent.Get_attr(_ATTRIBUTE_KEY) is None:
            parent.Set_attr(_ATTRIBUTE_KEY, cls(parent))
        return parent.Get_attr(_ATTRIBUTE_KEY)

    @contextmanager
    def share_errors(self) -> Iterator[None]:
        """If the block raises on any rank, raise the lowest such rank's exception on all."""
        self._depth += 1
        error = None
        try:
            yield
        except Exception as local_error:
            error = local_error
        finally:
            self._depth -= 1
        self._raise_shared_error(error)

    def check_errors(self) -> None:
        """Wait for all ranks; raise the exception of any that has left the enclosing block."""
        self._raise_shared_error(None)

    def call_function[T](
        self, function: Callable[..., T], *arguments: object, timeout: float = _DEFAULT_TIMEOUT
    ) -> T:
        """Call a user's function, which may be collective. Its exception stays on this rank.

        The job is aborted if another rank's call has not returned `timeout` seconds after that.
        """
        try:
            result = function(*arguments)
        except Exception:
            self._raise_shared_error(None, timeout)
            raise
        self.check_errors()
        return result

    def reduce_value[T](self, value: T, operation: Callable) -> T:
        """Combine the ranks' numbers or small arrays by a NumPy ufunc."""
        self.check_errors()
        return self.mpi.allreduce(value, operation)

    def gather_values[T](self, value: T) -> list[T]:
        """Every rank's small `value`, on all ranks."""
        self.check_errors()
        return self.mpi.allgather(value)

    def exchange_values[T](self, values: list[T]) -> list[T]:
        """Send ``values[q]`` to rank q, and return what each rank sent."""
        self.check_errors()
        return self.mpi.alltoall(values)

    def destroy_garbage(self) -> None:
        """Free the PETSc objects that all ranks have dropped; petsc4py only queues them."""
        self.check_errors()
        for comm in self._parent, self.mpi:
            PETSc.garbage_cleanup(comm)

    def _raise_shared_error(self, error: Exception | None, timeout: float | None = None) -> None:
        """Synchronize until no rank is in a more deeply nested block than this one."""
        while True:
            state = np.array([self._depth, self.size - self.rank if error else 0], np.int64)
            self._wait_for_request(self.mpi.Iallreduce(MPI.IN_PLACE, state, MPI.MAX), timeout)
            if state[1]:
                error = self._broadcast_error(error, self.size - int(state[1]))
            elif state[0] > self._depth:
                error = RuntimeError("The ranks made different calls. Make each on all ranks.")
            if state[0] == self._depth:
                break
        if error is not None:
            raise error

    def _wait_for_request(self, request: MPI.Request, timeout: float | None) -> None:
        if timeout is None:
            request.Wait()
            return
        deadline = time.monotonic() + timeout
        while not request.Test():
            if time.monotonic() > deadline:
                logger.exception(
                    "A function raised on rank %d, and after %.0f s another rank is still in its "
                    "call of that function. Aborting all ranks.",
                    *(self.rank, timeout),
                )
                self.mpi.Abort(1)
            time.sleep(_POLL_INTERVAL)

    def _broadcast_error(self, error: Exception | None, root: int) -> Exception:
        data = _serialize_error(error) if error and self.rank == root else None
        shared = pickle.loads(self.mpi.bcast(data, root))
        if error and self.rank == root and type(error) is type(shared):
            return error
        if not any(note.startswith("Raised on rank") for note in getattr(shared, "__notes__", ())):
            shared.add_note(f"Raised on rank {root} of {self.size}.")
        return shared


def _serialize_error(error: Exception) -> bytes:
    """An `error` that does not survive pickling is replaced by one with its type's name."""
    try:
        data = cloudpickle.dumps(error)
        pickle.loads(data)
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return data
