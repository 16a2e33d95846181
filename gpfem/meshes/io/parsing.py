"""Numbers, labels and records in mesh files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .contents import MeshReadError

# Table entries per label: a look-up table is faster than a search while labels are this dense.
_MAX_TABLE_RATIO = 8
# Records compared in the first pass over a run; each later pass doubles the count.
_INITIAL_RUN_LENGTH = 16
# Characters of an invalid value that an error message quotes.
_MAX_QUOTED_LENGTH = 40


@dataclass(frozen=True)
class Text:
    """Part of a text file, with the number of its first line and, if it is included, its file."""

    content: str
    line: int = 1
    included_file: str = ""

    @property
    def location(self) -> str:
        return f"line {self.line}" + (f" of {self.included_file}" if self.included_file else "")

    def split_lines(self) -> Iterator[Text]:
        """Yield the lines that are not blank."""
        for offset, content in enumerate(self.content.split("\n")):
            if content.strip():
                yield Text(content, self.line + offset, self.included_file)

    def parse_numbers(self, dtype: type = float) -> np.ndarray:
        """Return all the numbers, which whitespace separates."""
        if self.content.isspace():
            return np.empty(0, dtype)
        try:
            return np.fromstring(self.content, dtype, sep=" ")
        except ValueError:
            return np.array(
                [
                    line.parse_number(token, dtype)
                    for line in self.split_lines()
                    for token in line.content.split()
                ]
            )

    def parse_number(self, token: str, dtype: type = float) -> float:
        """Convert a `token` of this line, in C's or Fortran's notation (1.5D-3, 1.5-3)."""
        try:
            return dtype(re.sub(r"(?<=[\d.])(?:[Dd]|(?=[+-]))", "e", token))
        except ValueError, OverflowError:
            expected = "a number" if dtype is float else "an integer"
            raise MeshReadError(
                f"{self.location} has {token.strip()[:_MAX_QUOTED_LENGTH]!r} where {expected} is "
                "expected. Correct it, or save the file again"
            ) from None

    def replace_commas(self) -> Text:
        """Return the text with spaces for commas."""
        return replace(self, content=self.content.replace(",", " "))


def read_text(path: Path) -> str:
    """Decode a file. Bytes that are not UTF-8 are harmless in comments; see `check_name`."""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def check_name(name: str, location: str) -> str:
    """Return `name`, unless it has bytes that are not UTF-8."""
    if re.search("[\udc80-\udcff]", name):
        raise MeshReadError(
            f"the name {name.encode(errors='surrogateescape')!r} on {location} is not in the "
            "UTF-8 encoding. Convert the file to UTF-8; on Windows it is usually Windows-1252"
        )
    return name


class LabelIndex:
    """The index of each integer label in a file's list of nodes or elements."""

    def __init__(self, labels: np.ndarray) -> None:
        self._labels = labels = labels.astype(np.int64, copy=False)
        self._largest = int(labels.max(initial=0))
        self._table = None
        if labels.min(initial=0) >= 0 and self._largest <= _MAX_TABLE_RATIO * len(labels):
            # The first and the last entry answer for labels that are out of range.
            self._table = np.full(self._largest + 3, -1, dtype=np.int32)
            self._table[labels + 1] = np.arange(len(labels))
        else:
            self._order = np.argsort(labels, kind="stable")

    def find_indices(self, labels: np.ndarray) -> np.ndarray:
        """Return the index of the last definition of each of `labels`, or -1."""
        labels = labels.astype(np.int64, copy=False)
        if self._table is not None:
            return self._table.take(labels + 1, mode="clip")
        indices = self._order[np.searchsorted(self._labels, labels, "right", self._order) - 1]
        return np.where(self._labels[indices] == labels, indices, -1)

    def find_nodes(self, labels: np.ndarray, referrer: str) -> np.ndarray:
        """Do as `find_indices`, but refuse an undefined node, which `referrer` lists."""
        indices = self.find_indices(labels)
        if indices.min(initial=0) < 0:
            raise MeshReadError(
                f"{referrer} refers to node {labels[indices < 0][0]}, which the file does not "
                "define. Save it again"
            )
        return indices


def take_run(values: np.ndarray, width: int, header: slice) -> np.ndarray:
    """Return the leading (n, width) records of `values` that agree in the `header` columns."""
    records = values[: len(values) // width * width].reshape(-1, width)
    if not len(records):
        raise MeshReadError("its last cell is incomplete, so it is damaged. Save it again")
    count = _INITIAL_RUN_LENGTH
    while True:
        differs = (records[:count, header] != records[0, header]).any(axis=1)
        if differs.any():
            return records[: differs.argmax()]
        if count >= len(records):
            return records
        count *= 2
