"""The operations that involve other MPI ranks, as they are for a mesh in one process: trivial.

The estimator passes each sum, maximum and decision over the whole mesh through a `Partition`, so
that the same code runs on every part of a distributed mesh. `gpfem.distributed` overrides these
methods with collective ones, which all ranks must call in the same order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import skfem


class Layout:
    """Vertices, edges or nodes, of which ranks share those on the interfaces between their parts.

    The items are the last axis of every array.
    """

    def sum_shared(self, values: np.ndarray) -> np.ndarray:
        """`values`, with each shared item's summed over its ranks."""
        return values

    def max_shared(self, values: np.ndarray) -> np.ndarray:
        """`values`, with the largest of each shared item's; for a mask, the union."""
        return values

    def select_owned(self, values: np.ndarray) -> np.ndarray:
        """This rank's `values`, such that each item is on exactly one rank."""
        return values

    def compute_sum(self, values: np.ndarray) -> float:
        """The sum over the whole mesh, in which a shared item counts once."""
        return values.sum()

    def compute_mean(self, values: np.ndarray) -> float:
        """The mean over the whole mesh."""
        return values.mean()

    def count_items(self, local_count: int) -> int:
        """The number of items, or of their components, in the whole mesh, given that on this rank.

        This is not collective.
        """
        return local_count

    def find_argmax(self, values: np.ndarray) -> int:
        """The index of one item with the largest value of all; -1 on the ranks without it."""
        return int(np.argmax(values))


class Partition:
    """The division of a mesh's cells between ranks.

    Attributes
    ----------
    cells, vertices, edges
        Their layouts. The edges of a 2D mesh are its facets.
    is_interface
        A mask of the facets between this rank's part and another's.
    """

    cells = vertices = edges = Layout()
    is_interface: np.ndarray | np.bool = np.False_
    is_distributed = False

    def reduce_sum[T](self, value: T) -> T:
        """The sum over the ranks of a number, or of a small array."""
        return value

    def reduce_max[T](self, value: T) -> T:
        """The maximum over the ranks, likewise."""
        return value

    def reduce_min(self, value: Any) -> Any:
        """The minimum over the ranks, likewise."""
        return -self.reduce_max(-value)

    def reduce_any(self, condition: object) -> bool:
        """Whether `condition` is true on any rank."""
        return bool(self.reduce_max(bool(condition)))

    def compute_quantile(self, values: np.ndarray, fraction: float) -> float:
        """``np.quantile`` of all ranks' `values`, (n,)."""
        return np.quantile(values, fraction)

    def find_threshold(self, values: np.ndarray, weights: np.ndarray, total: float) -> float:
        """The largest of all ranks' `values` at and above which the `weights` sum to `total`.

        If they sum to less, this is the least value.
        """
        order = np.argsort(values)[::-1]
        return values[order[np.searchsorted(np.cumsum(weights[order[:-1]]), total)]]

    def build_node_layout(self, space: Any) -> Layout:
        """The layout of the nodes of a `fem.space.Space` on this mesh."""
        return self.vertices

    def evaluate_at_vertices(
        self, function: Callable[..., np.ndarray], space: Any, mask: np.ndarray, *data: np.ndarray
    ) -> np.ndarray:
        """``function(space, mask, *data)``, (vertices,), with all cells around each vertex.

        The result must be non-negative, and depend at each vertex only on the cells that hold it.
        `mask` is on the DOFs of `space`, and `data` are on its cells, (..., cells).
        """
        return function(space, mask, *data)

    def attach_to_refinement(
        self, mesh: skfem.Mesh, parents: np.ndarray, corners: np.ndarray
    ) -> None:
        """Give the `mesh` of a `Refinement` of this mesh its partition."""


_SINGLE_PROCESS = Partition()


def get_partition(mesh: skfem.Mesh) -> Partition:
    """The partition that `mesh` is a part of; by default the trivial one."""
    return getattr(mesh, "gpfem_partition", _SINGLE_PROCESS)
