"""The kinds of uncertain input. To add one, define it here and discretise it in `system`."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..fem.types import Form
from ..gp.functions import Function
from ..gp.kernels import Kernel, Parametric, require_covariance


class Uniform:
    """The bounded series Σ γᵢ ξᵢ φᵢ(x), with independent ξᵢ uniform on [-1, 1].

    It takes the place of an input's kernel. Samples are exact, and so are means and variances.

    Parameters
    ----------
    features
        Maps (dim, n) points to the (m, n) values of the φᵢ.
    scales
        The γᵢ: a number, or (m,).
    """

    def __init__(self, features: Callable, scales: ArrayLike = 1.0) -> None:
        variances = _validate_numbers(scales, np.size(scales), "scales", 0) ** 2 / 3
        self.kernel = Parametric(features, variances if np.ndim(scales) else variances[0])


@dataclass(frozen=True, eq=False)
class Distributed:
    """A Gaussian process on part of the mesh.

    Parameters
    ----------
    kernel
        Its covariance, or a `Uniform` series. A `scale` left out is fitted to the sensors.
    mean
        A number, or a function of (dim, n) points.
    on
        The name of a subdomain or boundary, or several; by default all of it.
    component
        For a vector problem, the component that it acts on.
    """

    kernel: Any
    _: KW_ONLY
    mean: Function = 0.0
    on: str | Sequence[str] | None = None
    component: int | None = None
    bounded: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        if isinstance(self.kernel, Uniform):
            vars(self).update(kernel=self.kernel.kernel, bounded=True)
        if not isinstance(self.kernel, Kernel) or not (
            callable(self.mean) or np.ndim(self.mean) == 0
        ):
            raise TypeError(
                f"{type(self).__name__} takes a kernel, such as Matern(1.5, lengthscale=0.3), and "
                f"a mean that is a number or a function; not {self.kernel!r} and {self.mean!r}."
            )
        if self.kernel.missing not in ((), ("scale",)):
            raise ValueError(
                f"{self.kernel} leaves out {self.kernel.missing}, but only one scale of an input "
                "is fitted. Give the lengthscale; log_marginal_likelihood compares candidates."
            )


class Source(Distributed):
    """A source f on the domain or a subdomain: it adds ∫ f v to the load."""


class Flux(Distributed):
    """A flux g into the domain, through a boundary: it adds ∫ g v there to the load."""


class Dirichlet(Distributed):
    """Boundary values. It constrains its boundary itself, so the system leaves that out of `D`."""


@dataclass(frozen=True, eq=False)
class Amplitudes:
    """Known loads with uncertain amplitudes a: it adds Σ aᵢ loadsᵢ to the load.

    Parameters
    ----------
    loads
        Each is a ``LinearForm``, or a function from a basis to a vector.
    mean, std
        A number, or one for each load.
    cov
        The covariance of the amplitudes, in place of `std`.
    """

    loads: Sequence[Form]
    _: KW_ONLY
    mean: ArrayLike = 0.0
    std: ArrayLike | None = None
    cov: ArrayLike | None = None

    def __post_init__(self) -> None:
        loads = tuple(self.loads) if isinstance(self.loads, Sequence) else (self.loads,)
        if not loads or not all(callable(getattr(load, "assemble", load)) for load in loads):
            raise TypeError(
                "Each load must be a LinearForm, or a function from a basis to a vector."
            )
        if (self.std is None) == (self.cov is None):
            raise TypeError("Give Amplitudes either std= or cov=.")
        n = len(loads)
        cov = (
            np.diag(_validate_numbers(self.std, n, "std", 0) ** 2) if self.cov is None else self.cov
        )
        cov = np.array(cov, float)
        if cov.shape != (n, n):
            raise ValueError(f"cov must have shape {(n, n)} for {n} loads, not {cov.shape}.")
        require_covariance(cov, "cov")
        vars(self).update(
            loads=loads, mean=_validate_numbers(self.mean, n, "mean"), std=None, cov=cov
        )


@dataclass(frozen=True, kw_only=True)
class Level:
    """The average of u, for a problem that fixes u only up to a constant, such as pure Neumann.

    A steady state then needs loads that sum to zero, so the other inputs are conditioned on that.
    """

    mean: float
    std: float

    def __post_init__(self) -> None:
        _validate_numbers(self.mean, 1, "mean"), _validate_numbers(self.std, 1, "std", 0)


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """A number that reaches the user's function as a keyword, under the input's name.

    Parameters
    ----------
    mean, std
        Of the number itself.
    positive
        If true it is log-normal, and otherwise normal.
    """

    mean: float
    std: float
    positive: bool = False


@dataclass(frozen=True, eq=False)
class Coefficient:
    """A random field. The user's function gets it by name, as a function of points (dim, ...).

    Parameters
    ----------
    kernel
        Its covariance; with `positive`, that of its logarithm.
    mean
        Of the field itself: a number, or a function of (dim, n) points.
    positive
        If true it is log-normal, and otherwise Gaussian.
    """

    kernel: Kernel
    _: KW_ONLY
    mean: Function
    positive: bool = False


type Input = Distributed | Amplitudes | Level | Parameter | Coefficient


def check_parametric_input(name: str, input: Parameter | Coefficient) -> None:
    """Refuse invalid moments. This waits for `solve`, so that the error can give the `name`."""
    if not (isinstance(input, Coefficient) and callable(input.mean)):
        mean = _validate_numbers(input.mean, 1, f"The mean of input {name!r}")
        if input.positive and mean <= 0:
            raise ValueError(f"Input {name!r} is positive, so its mean cannot be {input.mean}.")
    if isinstance(input, Parameter):
        if _validate_numbers(input.std, 1, f"The std of input {name!r}") <= 0:
            raise ValueError(
                f"The std of input {name!r} must be positive, not {input.std}. Bind a value that "
                "is known exactly with functools.partial."
            )
    elif not isinstance(input.kernel, Kernel) or input.kernel.missing:
        raise TypeError(
            f"Input {name!r} needs a kernel with all its parameters, such as "
            f"Matern(1.5, lengthscale=0.3, scale=0.5); not {input.kernel!r}."
        )


def _validate_numbers(
    values: object, count: int, name: str, minimum: float = -np.inf
) -> np.ndarray:
    array = np.asarray(values)
    if not (
        array.dtype.kind in "fiu"
        and array.shape in ((), (count,))
        and np.all(np.isfinite(array) & (array >= minimum))
    ):
        raise ValueError(
            f"{name} must be one finite number or {count} of them"
            f"{'' if minimum < 0 else ', none negative'}; not {values!r}."
        )
    return np.full(count, array, float)
