"""The ownership and the global numbers of vertices, edges or nodes."""

from functools import cached_property

import numpy as np

from ..meshes.partition import Layout
from .communicator import Communicator


class SharedLayout(Layout):
    """Each item is owned by the lowest rank that has it. A rank's items have consecutive numbers.

    Parameters
    ----------
    size
        The number of items on this rank.
    candidates, keys
        The items (n,) that other ranks may have too, and integers (n, k) that identify them there.

    Attributes
    ----------
    is_owned, owners, numbers
        For each item: whether this rank owns it, the rank that does, and its global number.
    total_size
        The number of items on all ranks.
    """

    def __init__(
        self, communicator: Communicator, size: int, candidates: np.ndarray, keys: np.ndarray
    ) -> None:
        self.communicator, self.size = communicator, size
        self.owners = np.full(size, communicator.rank, np.int32)
        self.owners[candidates], remote_indices = _find_owners(communicator, candidates, keys)
        self.is_owned = self.owners == communicator.rank
        # By rank: the items that it owns and this one has, and those of this one that it has.
        is_ghost = ~self.is_owned[candidates]
        groups = group_indices(self.owners[candidates[is_ghost]], communicator.size)
        self._ghosts = [candidates[is_ghost][group] for group in groups]
        self._exports = communicator.exchange_values([remote_indices[is_ghost][g] for g in groups])
        counts = communicator.gather_values(int(self.is_owned.sum()))
        self.total_size, self.first_number = sum(counts), sum(counts[: communicator.rank])
        self.numbers = self.copy_from_owners(self.first_number - 1 + np.cumsum(self.is_owned))

    @cached_property
    def is_shared(self) -> np.ndarray:
        """A mask of the items that another rank has too."""
        mask = ~self.is_owned
        mask[np.concatenate(self._exports)] = True
        return mask

    def copy_from_owners(self, values: np.ndarray) -> np.ndarray:
        """Overwrite the `values` of the items that other ranks own with theirs, in place."""
        received = self.communicator.exchange_values([values[..., i] for i in self._exports])
        for indices, part in zip(self._ghosts, received, strict=True):
            values[..., indices] = part
        return values

    def sum_shared(self, values: np.ndarray) -> np.ndarray:
        return self._combine_shared(values, np.add)

    def max_shared(self, values: np.ndarray) -> np.ndarray:
        return self._combine_shared(values, np.maximum)

    def select_owned(self, values: np.ndarray) -> np.ndarray:
        return values[..., self.is_owned]

    def compute_sum(self, values: np.ndarray) -> float:
        return self.communicator.reduce_value(self.select_owned(values).sum(), np.add)

    def compute_mean(self, values: np.ndarray) -> float:
        return self.compute_sum(values) / self.count_items(values.size)

    def count_items(self, local_count: int) -> int:
        return local_count // self.size * self.total_size

    def find_argmax(self, values: np.ndarray) -> int:
        index = np.argmax(values)
        _, number = max(self.communicator.gather_values((values[index], self.numbers[index])))
        return int(np.flatnonzero(self.numbers == number).max(initial=-1))

    def _combine_shared(self, values: np.ndarray, operation: np.ufunc) -> np.ndarray:
        received = self.communicator.exchange_values([values[..., i] for i in self._ghosts])
        out = values.copy(order="K")
        for indices, part in zip(self._exports, received, strict=True):
            out[..., indices] = operation(out[..., indices], part)
        return self.copy_from_owners(out)


def group_indices(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of ``range(count)``, the indices at which `labels` equals it, ascending."""
    ends = np.cumsum(np.bincount(labels, minlength=count))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def _find_owners(communicator: Communicator, indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The lowest rank that has each of the `keys`, and its index there, (2, n).

    Equal keys meet on the rank that their hash selects, so no rank holds them all.
    """
    hashes = (keys % np.iinfo(np.int32).max).sum(axis=1)
    groups = group_indices(hashes % communicator.size, communicator.size)
    table = np.column_stack([np.full(len(keys), communicator.rank), indices, keys])
    received = communicator.exchange_values([table[group] for group in groups])
    table = np.vstack(received)
    _, first, inverse = np.unique(table[:, 2:], axis=0, return_index=True, return_inverse=True)
    ends = np.cumsum([len(part) for part in received])
    replies = communicator.exchange_values(np.split(table[first[inverse], :2], ends[:-1]))
    out = np.empty((len(keys), 2), int)
    out[np.concatenate(groups)] = np.vstack(replies)
    return out.T
