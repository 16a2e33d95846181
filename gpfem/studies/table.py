"""A study as columns, as text and as CSV."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from .level import StudyLevel

type Table = list[tuple[str, ...]]  # rows of text; the first is the heading

_NORMS = "L2", "energy"
_STUDY_LABELS = {"dofs", "h", "seconds", "coverage"} | {
    f"{norm} {label}" for norm in _NORMS for label in ("error", "order", "true error")
}
_FUNCTIONAL_SUFFIXES = (
    "",
    " lower",
    " upper",
    " order",
    " extrapolated",
    " gci",
    " sequence",
    " true error",
)
# Significant digits of a functional: at least three, and at most those of a double.
_MIN_DIGITS, _MAX_DIGITS = 3, 16
# The start of a cell that a spreadsheet evaluates, also after an earlier escape.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")


def label_functionals(names: Iterable[str]) -> dict[str, str]:
    """Return each functional's column label: its name, after "functional " if that is in use."""
    used, labels = set(_STUDY_LABELS), {}
    for name in names:
        label = name
        while not used.isdisjoint(own := {label + suffix for suffix in _FUNCTIONAL_SUFFIXES}):
            label = f"functional {label}"
        used |= own
        labels[name] = label
    return labels


def write_csv(path: Path, columns: Mapping[str, list]) -> None:
    """Write `columns`, with an apostrophe before each label that would be read as a formula."""
    labels = [f"'{label}" if _FORMULA.match(label) else label for label in columns]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([labels, *zip(*columns.values(), strict=True)])


def build_tables(columns: Mapping[str, list], levels: Sequence[StudyLevel]) -> list[Table]:
    """Return a table for the norms, and one for each functional."""

    def format_columns(*selection: tuple[str, str, str]) -> Table:
        cells = [
            [heading, *("" if x is None else format(x, spec) for x in columns[key])]
            for heading, key, spec in (("DOFs", "dofs", ","), *selection)
            if key in columns
        ]
        return list(zip(*cells, strict=True))

    norms = [
        (heading or f"{norm} error", f"{norm} {key}", spec)
        for norm in _NORMS
        for heading, key, spec in (
            ("", "error", ".2e"),
            ("true", "true error", ".2e"),
            ("order", "order", ".2f"),
        )
    ]
    size = ("h", "h", "#.3g"), ("seconds", "seconds", ".2f")
    tables = [format_columns(*size, *norms, ("coverage", "coverage", ".0%"))]
    for name, label in label_functionals(levels[0].functionals).items():
        # Enough digits to resolve the narrowest interval.
        ratio = max(abs(level.values[name]) / level.errors[name] for level in levels)
        digits = f"#.{int(np.clip(np.log10(ratio + 1) + _MIN_DIGITS, _MIN_DIGITS, _MAX_DIGITS))}g"
        tables.append(
            format_columns(
                (name, label, digits),
                ("95% from", f"{label} lower", digits),
                ("to", f"{label} upper", digits),
                ("true error", f"{label} true error", ".2e"),
                ("sequence", f"{label} sequence", ""),
                ("order", f"{label} order", ".2f"),
                ("Richardson", f"{label} extrapolated", digits),
                ("GCI", f"{label} gci", ".4%"),
            )
        )
    return tables


def format_text(table: Table) -> str:
    """Return `table` with right-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths, strict=True)).rstrip() for row in table)
