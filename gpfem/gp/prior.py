"""A prior as a sum of independent sources, each seen through a linear map (Corollary 2)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .functionals import Functionals
from .functions import Function
from .kernels import Kernel

# A linear map T of processes, given by what it does to functionals: L -> L T.
Pullback = Callable[[Functionals], Functionals]


def identity_pullback(L: Functionals) -> Functionals:
    """The pullback of a process that is not mapped."""
    return L


class Data(NamedTuple):
    functionals: Functionals
    values: np.ndarray
    noise: np.ndarray | None  # None: one standard deviation, to be fitted


class Source(NamedTuple):
    kernel: Kernel
    mean: Function
    pullback: Pullback


@dataclass(frozen=True, eq=False)
class Prior:
    """Σ Tᵢ uᵢ for independent uᵢ ~ GP(meanᵢ, kernelᵢ), with `fields` outputs."""

    sources: tuple[Source, ...]
    fields: int = 1

    def mapped(self, pullback: Pullback, fields: int) -> Prior:
        def compose_pullback(inner: Pullback) -> Pullback:
            return lambda L: inner(self.validate_fields(pullback(L)))

        return Prior(
            tuple(s._replace(pullback=compose_pullback(s.pullback)) for s in self.sources), fields
        )

    def fill_parameters(self, value: Callable[[str], float]) -> Prior:
        """Fill in the parameters left out. Sources that share a kernel share its parameters."""
        kernels = {id(kernel): kernel.fill_parameters(value) for kernel in self.kernels}
        sources = tuple(s._replace(kernel=kernels[id(s.kernel)]) for s in self.sources)
        return replace(self, sources=sources)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple({id(s.kernel): s.kernel for s in self.sources}.values())

    def validate_fields(self, L: Functionals) -> Functionals:
        if unknown := L.fields - set(range(self.fields)):
            raise ValueError(
                f"There is no Field({min(unknown)}): the process has {self.fields}, counted from "
                "0. Build several with GaussianProcess.joint."
            )
        return L

    def compute_mean(self, L: Functionals) -> np.ndarray:
        total = np.zeros(len(L))
        for source in self.sources:
            if callable(source.mean) or source.mean:
                values = source.pullback(L)(source.mean)
                if values.size != len(L):
                    raise ValueError("The prior mean must map (dim, n) points to n values.")
                total += values.ravel()
        return total

    def compute_covariance(
        self, rows: list[Functionals], M: Functionals, lower: bool = False
    ) -> np.ndarray:
        """Between the stacked `rows` and M. With `lower`, the upper triangle may be wrong."""
        out = np.zeros((sum(map(len, rows)), len(M)))
        for source in self.sources:
            start, columns = 0, source.pullback(M)
            for L in rows:
                block = out[start : start + len(L)]
                source.pullback(L).add_covariance(source.kernel, columns, block, lower)
                start += len(L)
        return out

    def compute_variance(self, L: Functionals) -> np.ndarray:
        return np.sum([s.pullback(L).compute_variance(s.kernel) for s in self.sources], axis=0)

    def compute_magnitude(self, L: Functionals) -> np.ndarray:
        """The variance of the parts of L before they cancel, as they do under I - P."""
        total = np.zeros(len(L))
        for source in self.sources:
            parts = source.pullback(L).parts
            for part in parts if len(parts) > 1 else ():
                total += Functionals(len(L), (part,)).compute_variance(source.kernel)
        return total
