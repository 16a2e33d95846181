"""What p-enrichment computes from the basis alone: while a matrix is factorised, and only once.

A factorisation starts with an ordering, which takes over half of its time and uses one core.
"""

import logging
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from ...fem.assembly import assemble_mass_matrix
from ...fem.embedding import Embedding
from ...fem.norms import assemble_laplace_diagonal
from ...fem.overlap import check_overlap
from ...fem.space import Space
from ...fem.types import Basis
from ...meshes.refine import Refinement

logger = logging.getLogger(__name__)

# Cells: with fewer there is no time to use, and with more the memory may be needed for the factors.
_MIN_PREPARED_CELLS, _MAX_PREPARED_CELLS = 2000, 2_500_000

# For the most recent basis only, with a copy of its mesh's coordinates.
_embeddings: WeakKeyDictionary[Basis, tuple[np.ndarray, Embedding]] = WeakKeyDictionary()


def get_space(basis: Basis) -> Space:
    """``Space.from_basis(basis)``, which keeps its caches for the next solve on this `basis`."""
    return _get_entry(basis).trial


def get_unrefined_embedding(basis: Basis, space: Space) -> Embedding:
    """The `space` in its enrichment on the same mesh; the cached one, if `get_space` gave it."""
    entry = _embeddings.get(basis)
    if entry and entry[1].trial is space:
        return entry[1]
    return Embedding(space, Refinement.identity(space.mesh))


def prepare_enrichment(basis: Basis, should_stop: Callable[[], bool]) -> None:
    """Fill the caches of the `basis`, step by step, until `should_stop` is true."""
    if (
        should_stop()
        or not _MIN_PREPARED_CELLS <= getattr(basis, "nelems", 0) <= _MAX_PREPARED_CELLS
    ):
        return
    try:
        for _ in _fill_caches(basis):
            if should_stop():
                return
    except Exception as error:  # the posterior raises it again, if it applies there
        logger.debug("The enriched space was not prepared: %r", error)


def _get_entry(basis: Basis) -> Embedding:
    entry, mesh = _embeddings.get(basis), basis.mesh
    if not (entry and entry[1].trial.mesh is mesh and np.array_equal(entry[0], mesh.doflocs)):
        _embeddings.clear()
        embedding = Embedding(Space.from_basis(basis), Refinement.identity(mesh))
        _embeddings[basis] = entry = mesh.doflocs.copy(), embedding
    return entry[1]


def _fill_caches(basis: Basis) -> Iterator[object]:
    embedding = _get_entry(basis)
    yield (trial := embedding.trial)
    yield check_overlap(trial)
    yield (space := embedding.space)
    yield embedding.prolongation
    yield embedding.restriction
    yield space.node_hashes
    yield assemble_laplace_diagonal(space)
    yield space.valences, space.on_boundary
    yield trial.scalar.points, trial.scalar.node_volumes, trial.scalar.valences
    yield trial.geometry.order, trial.geometry.aspect
    yield embedding.scalar.prolongation, embedding.scalar.restriction
    yield assemble_mass_matrix(trial.scalar).diagonal()
