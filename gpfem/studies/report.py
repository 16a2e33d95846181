"""A finished study: orders, extrapolation, the mesh that a tolerance needs, and their display."""

import os
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..export.report import Section, render_tables
from ..export.staging import stage_output
from ..export.write import save_series
from ..posterior.posterior import write_posterior_report
from .common import Z95, validate_tolerances
from .conflicts import find_conflict
from .level import StudyLevel
from .problem import get_mesh
from .richardson import Richardson, richardson
from .table import build_tables, format_text, label_functionals, write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_ORDER = 0.01  # of convergence; below it the error is constant, and predicts no mesh size
_MIN_SIZE_RATIO = 1 + 1e-9  # of consecutive cell sizes; below it they differ by rounding only
_PANELS_PER_ROW = 3
_PANEL_WIDTH, _PANEL_HEIGHT = 4.6, 3.8  # inches


class MeshSize(NamedTuple):
    """A mean cell size, and the corresponding number of unknowns."""

    h: float
    dofs: int


@dataclass(frozen=True, eq=False)
class Study:
    """What `gpfem.study` returns. It prints as a table.

    Attributes
    ----------
    levels
        The finished levels, from coarse to fine.
    failures
        Why each of the others is omitted.
    """

    levels: tuple[StudyLevel, ...]
    failures: tuple[str, ...] = ()

    @cached_property
    def conflicts(self) -> tuple[str, ...]:
        """For each level whose error estimate contradicts a finer level's, how they do."""
        messages: dict[StudyLevel, str] = {}
        for coarse, fine in reversed(list(combinations(self.levels, 2))):
            if coarse not in messages and (message := find_conflict(coarse, fine)):
                messages[coarse] = message
        return tuple(reversed(messages.values()))

    def orders(self, quantity: str = "L2") -> np.ndarray:
        """The order in h of the estimated error, from the level before to each; NaN at first."""
        h, errors = self._get_series("h"), self._get_errors(quantity)
        with np.errstate(all="ignore"):
            orders = np.diff(np.log(errors), prepend=np.nan) / np.diff(np.log(h), prepend=np.nan)
        return np.where(np.isfinite(orders), orders, np.nan)

    def richardson(self, functional: str) -> Richardson:
        """Richardson extrapolation and the GCI, from the three finest levels."""
        if functional not in self.levels[0].functionals:
            names = list(self.levels[0].functionals)
            raise ValueError(f"The study's functionals are {names}, and not {functional!r}.")
        result = self._extrapolate_levels(functional)[-1]
        if result is None:
            raise ValueError("The GCI needs three levels of different cell sizes. Add a level.")
        return result

    def mesh_size(
        self, quantity: str = "L2", *, atol: float | None = None, rtol: float | None = None
    ) -> MeshSize:
        """Predict the mesh, of the same family as the levels, that just meets a tolerance.

        Parameters
        ----------
        quantity
            "L2", "energy" or the name of a functional.
        atol, rtol
            As for `gpfem.adapt`.
        """
        errors, (atol, rtol) = self._get_errors(quantity), validate_tolerances(atol, rtol)
        tolerance = max(atol, rtol * abs(self.levels[-1].values[quantity]))
        # Between the levels that bracket the tolerance, or extrapolated from the nearest two.
        i = min(int(np.flatnonzero(errors > tolerance).max(initial=0)) + 1, len(errors) - 1)
        order, level = self.orders(quantity)[i], self.levels[i]
        if not (order > _MIN_ORDER and tolerance > 0):
            raise ValueError(
                f"A prediction needs a tolerance above zero, here {tolerance:.3g}, and two levels "
                f"over which the error falls; that of {quantity} is {errors}. Add finer levels."
            )
        factor = (tolerance / errors[i]) ** (1 / order)
        dim = get_mesh(level.posterior.basis).dim()
        return MeshSize(float(level.h * factor), int(np.ceil(level.dofs / factor**dim)))

    @property
    def columns(self) -> dict[str, list]:
        """The table, with None for unknown values; ``pandas.DataFrame`` takes it.

        A functional whose labels are in use, such as "h", has "functional " before them.
        """
        table: dict[str, np.ndarray | list] = {
            name: self._get_series(name) for name in ("dofs", "h", "seconds")
        }
        first = self.levels[0]
        labels = label_functionals(first.functionals)
        for name in first.errors:
            errors, label = self._get_errors(name), labels.get(name, name)
            if name in labels:
                values = np.array([level.values[name] for level in self.levels])
                table[label] = values
                table[f"{label} lower"], table[f"{label} upper"] = values - errors, values + errors
                results = self._extrapolate_levels(name)
                for attribute in "order", "extrapolated", "gci":
                    table[f"{label} {attribute}"] = [r and getattr(r, attribute) for r in results]
                table[f"{label} sequence"] = [r and r.kind for r in results]
            else:
                table[f"{label} error"], table[f"{label} order"] = errors, self.orders(name)
            if name in first.true_errors:
                table[f"{label} true error"] = [level.true_errors[name] for level in self.levels]
        if first.coverage is not None:
            table["coverage"] = self._get_series("coverage")
        return {
            label: [None if x != x else x for x in np.array(column, object).tolist()]
            for label, column in table.items()
        }

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the table as ``.csv``, a report as ``.html``, or the posteriors as a ``.pvd``.

        The report is that of `Posterior.save_report` for the finest level, with the convergence
        tables. The `options` of a ``.pvd`` are those of `Posterior.save`.
        """
        path = Path(path)
        if path.suffix.lower() == ".pvd":
            return save_series(path, [level.posterior for level in self.levels], **options)
        if options:
            raise TypeError(f"Only a .pvd takes options. Remove {', '.join(options)}.")
        if path.suffix.lower() == ".html":
            finest, figures = self.levels[-1], {"Convergence under refinement": self.plot()}
            section = self._build_section("Convergence study")._replace(figures=figures)
            return write_posterior_report(finest.posterior, path, finest.functionals, section)
        with stage_output(path, ".csv", ".pvd", ".html") as temporary_path:
            write_csv(temporary_path, self.columns)

    def plot(self) -> Figure:
        """Draw the errors against h on log-log axes, and each functional; return the figure."""
        import matplotlib.pyplot as plt

        first, h = self.levels[0], self._get_series("h")
        count = 1 + len(first.functionals)
        rows, columns = ceil(count / _PANELS_PER_ROW), min(count, _PANELS_PER_ROW)
        size = _PANEL_WIDTH * columns, _PANEL_HEIGHT * rows
        figure = plt.figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
        for name in [name for name in first.errors if name not in first.functionals]:
            errors = self._get_errors(name)
            colour = axes[0].loglog(h, errors, "o-", label=f"{name}, estimated")[0].get_color()
            label = f"{name}, size of 95% band"
            axes[0].fill_between(
                h, errors, Z95 * errors, color=colour, alpha=0.2, lw=0, label=label
            )
            if name in first.true_errors:
                true = [level.true_errors[name] for level in self.levels]
                axes[0].loglog(h, true, "kx", label="true" if name == "L2" else None)
        axes[0].set_ylabel("error")
        for ax, name in zip(axes[1:], first.functionals, strict=True):
            values, half_width = (
                np.array([level.values[name] for level in self.levels]),
                self._get_errors(name),
            )
            ax.semilogx(h, values, "o-", label="finite elements")
            ax.fill_between(
                h, values - half_width, values + half_width, alpha=0.2, lw=0, label="95% interval"
            )
            gci = np.array([r.half_width if r else np.nan for r in self._extrapolate_levels(name)])
            if np.isfinite(gci).any():
                ax.errorbar(h, values, gci, fmt="none", color="k", capsize=4, label="GCI")
            ax.set_ylabel(name, parse_math=False, usetex=False)
        for ax in axes:
            ax.set_xlabel("h")
            ax.set_xticks(h, [f"{size:.2g}" for size in h])
            ax.set_xticks([], minor=True)
            ax.legend(fontsize="small")
        return figure

    def __repr__(self) -> str:
        tables = map(format_text, build_tables(self.columns, self.levels))
        return "\n\n".join([*tables, *self.failures, *self.conflicts])

    def _repr_html_(self) -> str:
        return render_tables([self._build_section("")])

    def _build_section(self, title: str) -> Section:
        tables = build_tables(self.columns, self.levels)
        return Section(title, [*self.failures, *self.conflicts], tables)

    def _get_series(self, attribute: str) -> np.ndarray:
        return np.array([getattr(level, attribute) for level in self.levels])

    def _get_errors(self, quantity: str) -> np.ndarray:
        if quantity not in self.levels[0].errors:
            raise ValueError(f"Choose one of {list(self.levels[0].errors)}, not {quantity!r}.")
        return np.array([level.errors[quantity] for level in self.levels])

    def _extrapolate_levels(self, name: str) -> list[Richardson | None]:
        """Extrapolate from each level and the two before it."""
        h, values = self._get_series("h"), [level.values[name] for level in self.levels]
        return [
            richardson(h[i - 2 : i + 1], values[i - 2 : i + 1])
            if i >= 2 and (h[i - 2 : i] > _MIN_SIZE_RATIO * h[i - 1 : i + 1]).all()
            else None
            for i in range(len(h))
        ]
